"""Shortening a chat's prompt inside its messages, so that the template around them stays whole.

The oldest exchanges go first. The last question and the system message go last, and only in part.
"""

from prepkit.kernels.columns import Array
from prepkit.recipes.chat.messages import SYSTEM_ROLES, Message, content_text
from prepkit.tokenize.encoder import Encoder


def _cut(message: Message, offsets: Array, tokens: int) -> Message:
    """A system message loses its end. Any other loses its start, as its end leads to the answer."""
    text = content_text(message)
    if message["role"] in SYSTEM_ROLES:
        kept = text[: min(offsets[len(offsets) - tokens, 0], len(text) - 1)]
    else:
        kept = text[max(offsets[tokens, 0], 1) :]
    return message | {"content": kept}


def _without_oldest(prompt: list[Message], offsets: list[Array], excess: int) -> list[Message]:
    """Drop whole exchanges while their texts are no more than the excess; else cut the oldest."""
    starts = [at for at, message in enumerate(prompt) if message["role"] == "user"]
    first = starts[0]
    if len(offsets[first]) > excess:
        return [*prompt[:first], _cut(prompt[first], offsets[first], excess), *prompt[first + 1 :]]
    stop = starts[1]
    for start in starts[2:]:
        # Headers and end tokens go with an exchange too, so half leaves room for a finer cut.
        if 2 * sum(map(len, offsets[first:start])) > excess:
            break
        stop = start
    system = [message for message in prompt[first:stop] if message["role"] in SYSTEM_ROLES]
    return [*prompt[:first], *system, *prompt[stop:]]


def shorter_prompt(
    prompt: list[Message], excess: int, room: int, encoder: Encoder
) -> list[Message] | None:
    """Return the prompt with up to about `excess` tokens less, or None if nothing can go."""
    texts = list(map(content_text, prompt))
    offsets = encoder.locate(texts, exactly=False, count=False)[1].rows()
    if sum(message["role"] == "user" for message in prompt) > 1:
        return _without_oldest(prompt, offsets, excess)
    system = [at for at, message in enumerate(prompt) if message["role"] in SYSTEM_ROLES]
    others = [at for at in range(len(prompt)) if at not in system]
    # A long system message must not leave the question with nothing.
    for places, floor in ((others, max(room // 4, 1)), (system, 1), (others, 1)):
        for at in places:
            if (spare := len(offsets[at]) - floor) > 0:
                shorter = _cut(prompt[at], offsets[at], min(spare, excess))
                return [*prompt[:at], shorter, *prompt[at + 1 :]]
    return None
