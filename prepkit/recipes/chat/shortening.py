"""Shortening a chat's prompt inside its messages, so that the template around them stays whole.

The oldest exchanges go first. The last question and the system message go last, and only in part.
"""

from prepkit.kernels.columns import Array
from prepkit.recipes.chat.messages import SYSTEM_ROLES, Message, content_text
from prepkit.tokenize.encoder import Encoder


def _with_message_cut(
    prompt: list[Message], index: int, token_starts: Array, tokens: int
) -> list[Message]:
    """Return a prompt in which the message at `index` has lost so many tokens.

    A system message loses its end. Any other loses its start, as its end leads to the answer.
    At least one character goes, so that cutting again and again comes to an end.
    """
    message = prompt[index]
    text = content_text(message)
    if message["role"] in SYSTEM_ROLES:
        text = text[: min(token_starts[-tokens], len(text) - 1)]
    else:
        text = text[max(token_starts[tokens], 1) :]
    return [*prompt[:index], message | {"content": text}, *prompt[index + 1 :]]


def _without_oldest(prompt: list[Message], token_starts: list[Array], excess: int) -> list[Message]:
    """Cut the oldest question if that is enough, and else drop the oldest exchanges whole."""
    oldest, *later_questions = (
        index for index, message in enumerate(prompt) if message["role"] == "user"
    )
    if len(token_starts[oldest]) > excess:
        return _with_message_cut(prompt, oldest, token_starts[oldest], excess)
    first_kept = later_questions[0]
    for question in later_questions[1:]:
        dropped_tokens = sum(map(len, token_starts[oldest:question]))
        # Headers and end tokens go with an exchange too, so half leaves room for a finer cut.
        if 2 * dropped_tokens > excess:
            break
        first_kept = question
    system = [message for message in prompt[oldest:first_kept] if message["role"] in SYSTEM_ROLES]
    return [*prompt[:oldest], *system, *prompt[first_kept:]]


def shorter_prompt(
    prompt: list[Message], excess: int, room: int, encoder: Encoder
) -> list[Message] | None:
    """Return the prompt with up to about `excess` tokens less, or None if nothing can go.

    `room` is how many tokens the prompt may have in the end.
    """
    _, offsets = encoder.locate(list(map(content_text, prompt)), exactly=False, count=False)
    token_starts = [spans[:, 0] for spans in offsets.rows()]
    if sum(message["role"] == "user" for message in prompt) > 1:
        return _without_oldest(prompt, token_starts, excess)
    system = [index for index, message in enumerate(prompt) if message["role"] in SYSTEM_ROLES]
    others = [index for index in range(len(prompt)) if index not in system]
    # A long system message must not leave the question with nothing, so at first the question
    # keeps a quarter of the room.
    for indexes, min_tokens in ((others, max(room // 4, 1)), (system, 1), (others, 1)):
        for index in indexes:
            spare = len(token_starts[index]) - min_tokens
            if spare > 0:
                return _with_message_cut(prompt, index, token_starts[index], min(spare, excess))
    return None
