"""What dpo, kto and reward share: a prompt with completions that are judged, and not imitated.

A prompt with one of its completions is a *side*. A long prompt loses its oldest text, because its
end leads into the answers. A long completion loses its end, and with it its end token.
"""

from typing import ClassVar, NamedTuple, Self

import numpy as np
from msgspec.structs import replace

from prepkit.declarations import Option
from prepkit.errors import InputError, RecordError
from prepkit.kernels.columns import Array
from prepkit.recipes.base import TOO_LONG
from prepkit.recipes.chat.base import ChatRecipe
from prepkit.recipes.chat.column_names import PAIR_COLUMNS
from prepkit.recipes.chat.documents import ChatDocument
from prepkit.recipes.chat.messages import Chat, Turns, as_messages, is_answer
from prepkit.recipes.chat.options import CHAT_OPTIONS, PROMPT_LEN
from prepkit.recipes.chat.pair_forms import find_pair_columns, read_pair
from prepkit.recipes.chat.pairs import PreferencePair
from prepkit.recipes.chat.passages import Passage, TokenizedPassage
from prepkit.recipes.chat.record import ChatRecord
from prepkit.recipes.chat.shortening import shorter_prompt
from prepkit.recipes.prompted import common_prefix_length
from prepkit.sources.fields.lookup import is_null
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.staged import StagedTokenizer

IDENTICAL = "chosen and rejected are the same tokens"
IDENTICAL_WHEN_CUT = "chosen and rejected are the same once cut"
NO_PROMPT = "no token of prompt"
COMPLETION_LEN = Option("completion_len", int, "The most tokens in a completion.", least=1)


class ChatSide(NamedTuple):
    """A chat that is a prompt and one completion."""

    chat: Chat
    completion_start: int  # the index of a message


Side = ChatSide | Passage  # the latter for plain text


class RenderedSide(NamedTuple):
    """A side's text, with the chat that is rendered again if the prompt must be shorter."""

    passage: Passage
    source: ChatSide | None  # None for plain text


class TruncatedSides(NamedTuple):
    """The ids of sides that share a prompt, within their limits."""

    prompt: Array
    completions: list[Array]
    cut_tokens: int
    passages: list[Passage]  # with the prompt as it has been shortened
    tokens: list[TokenizedPassage]  # of those passages


def document_of_sides(sides: dict[str, Side], **labels: object) -> ChatDocument:
    """Return the document of a prompt with its completions, which come by their columns."""
    turns: dict[str, Turns] = {}
    chat = None
    for column, side in sides.items():
        whole: Turns
        if isinstance(side, Passage):
            whole = side.text
            completion_start, _ = side.answers[0]
        else:
            chat, completion_start = side
            whole = chat.messages
        turns["prompt"] = whole[:completion_start]
        turns[column] = whole[completion_start:]
    return ChatDocument(turns, chat, labels)


def _end_of_prompt(prompt: Array, length: int, encoder: Encoder) -> Array:
    """Cut a prompt's ids to their last `length`, but keep a BOS at their start."""
    prefix = encoder.staged.single.prefix
    if len(prefix) < length and np.array_equal(prompt[: len(prefix)], prefix):
        return np.concatenate([prompt[: len(prefix)], prompt[len(prefix) - length :]])
    return prompt[-length:]


class CompletionRecipe(ChatRecipe, frozen=True, kw_only=True):
    """The base of the recipes that store a prompt and its completions apart."""

    options: ClassVar[tuple[Option, ...]] = (*CHAT_OPTIONS, PROMPT_LEN, COMPLETION_LEN)

    prompt_len: int | None = None
    completion_len: int | None = None

    def for_tokenizer(self, seq_len: int, staged: StagedTokenizer) -> Self:
        self.require_room(seq_len)
        return super().for_tokenizer(seq_len, staged)

    def require_room(self, seq_len: int) -> None:
        """Refuse a limit on the prompt or the completion that leaves nothing for the other."""
        limits = {"--prompt-len": self.prompt_len, "--completion-len": self.completion_len}
        for flag, limit in limits.items():
            if limit and limit >= seq_len:
                raise InputError(
                    f"{flag} {limit} leaves no room in --seq-len {seq_len}, which holds a "
                    "prompt and a completion. Raise --seq-len."
                )

    def for_held_out(self, limit: int) -> Self:
        return replace(super().for_held_out(limit), prompt_len=None)

    @property
    def has_own_limits(self) -> bool:
        return bool(self.prompt_len or self.completion_len)

    def parse_pair(self, record: ChatRecord) -> PreferencePair | None:
        """Return a record's pair, or None if both of its sides are empty."""
        if not find_pair_columns(record):
            missing = next(column for column in PAIR_COLUMNS if column not in record.fields)
            raise RecordError(
                f"it has no column {missing!r}, only {', '.join(map(str, record.raw))}. "
                "Rename yours to chosen and rejected with --map"
            )
        if not record.first_filled(PAIR_COLUMNS):
            return None
        for column in PAIR_COLUMNS:
            if is_null(record.fields[column]):
                raise RecordError(f"its {column!r} is null, and a pair needs both sides")
        pair = read_pair(record, self.text_column)
        if pair.chosen == pair.rejected:
            raise RecordError("its chosen and rejected answers are equal, so it prefers nothing")
        return pair

    def make_side(self, record: ChatRecord, prompt: Turns, completion: Turns, column: str) -> Side:
        """Join a prompt and a completion. `column` names the completion in an error."""
        if not prompt:
            raise RecordError(
                "it has no prompt: no such column, and chosen and rejected share no start. "
                "Name the prompt's column with --text-column"
            )
        if isinstance(prompt, str) and isinstance(completion, str):
            if self.form == "chat":
                raise RecordError(
                    "it is plain text with no prompt's column, so it cannot be made a chat"
                )
            return Passage.plain(prompt, completion)
        prompt = as_messages(prompt, "user")
        completion = as_messages(completion, "assistant")
        if not (is_answer(completion[0]) and is_answer(completion[-1])):
            raise RecordError(
                f"after the prompt that both sides share, {column!r} must start and end with "
                "a message of the assistant's"
            )
        return ChatSide(record.make_chat(prompt + completion), len(prompt))

    def parse_sides(self, record: ChatRecord) -> list[Side] | None:
        """Return the chosen and the rejected side of a record's pair, or None if it is empty."""
        pair = self.parse_pair(record)
        if pair is None:
            return None
        return [
            self.make_side(record, pair.prompt, pair.chosen, "chosen"),
            self.make_side(record, pair.prompt, pair.rejected, "rejected"),
        ]

    def render_side(self, side: Side) -> RenderedSide:
        if isinstance(side, Passage):
            return RenderedSide(side, source=None)
        return RenderedSide(self.render_answers(side.chat, side.completion_start), side)

    def prompt_length(self, tokens: list[TokenizedPassage]) -> int:
        """Return how many tokens the sides share as their prompt.

        A token that joins the prompt to an answer is the answer's.
        """
        length = min([side.answers[0][0] for side in tokens])
        for other in tokens[1:]:
            prompt = tokens[0].ids[:length]
            if prompt.tobytes() != other.ids[:length].tobytes():
                length = common_prefix_length(prompt, other.ids)
        return length

    def _prompt_room(self, tokens: list[TokenizedPassage], prompt_length: int) -> int:
        """Return how many tokens the prompt may have.

        If it and a completion are both too long, each gets half of the row. A held-out prompt gets
        three quarters.
        """
        width = self.seq_len
        longest_completion = max([len(side.ids) for side in tokens]) - prompt_length
        longest_completion = min(longest_completion, self.completion_len or width)
        fair_share = width - width // 4 if self.is_held_out else width // 2
        return min(max(width - longest_completion, fair_share), self.prompt_len or width)

    def _with_shorter_prompt(
        self, sides: list[RenderedSide], excess: int, room: int, encoder: Encoder
    ) -> list[RenderedSide] | None:
        """Render chats again with less of their prompt. Return None if that cannot be done."""
        sources = [side.source for side in sides if side.source]
        if not sources:
            return None
        first_chat, prompt_end = sources[0]
        prompt = shorter_prompt(first_chat.messages[:prompt_end], excess, room, encoder)
        if prompt is None:
            return None
        shorter_sides = [
            ChatSide(chat._replace(messages=prompt + chat.messages[start:]), len(prompt))
            for chat, start in sources
        ]
        try:
            return list(map(self.render_side, shorter_sides))
        except RecordError:
            return None

    def truncate(
        self, sides: list[RenderedSide], tokens: list[TokenizedPassage], encoder: Encoder
    ) -> TruncatedSides | None:
        """Cut tokenized sides to their limits. Return None if a chat's prompt cannot fit."""
        length = self.prompt_length(tokens)
        room = self._prompt_room(tokens, length)
        tokens_before = length + sum([len(side.ids) - length for side in tokens])
        while length > room and self.overlong != "drop":
            shorter_sides = self._with_shorter_prompt(sides, length - room, room, encoder)
            if shorter_sides is None:
                break
            sides = shorter_sides
            tokens = self.tokenize([side.passage for side in sides], encoder).rows()
            length = self.prompt_length(tokens)
            room = self._prompt_room(tokens, length)

        prompt = tokens[0].ids[:length]
        if length > room:
            # Cutting a chat's ids breaks its template, but a held-out split loses no record.
            if sides[0].source and not self.is_held_out:
                return None
            prompt = _end_of_prompt(prompt, room, encoder)
        completion_room = min(self.completion_len or self.seq_len, self.seq_len - len(prompt))
        completions = [side.ids[length : length + completion_room] for side in tokens]
        cut_tokens = max(tokens_before - len(prompt) - sum(map(len, completions)), 0)
        passages = [side.passage for side in sides]
        return TruncatedSides(prompt, completions, cut_tokens, passages, tokens)

    def reason_to_drop(self, chosen: Array, rejected: Array, cut_tokens: int) -> str | None:
        """Return why a pair with these ids is dropped, or None if it is kept."""
        if self.is_held_out:
            return None
        if cut_tokens and self.overlong == "drop":
            return TOO_LONG
        if np.array_equal(chosen, rejected):
            return IDENTICAL_WHEN_CUT if cut_tokens else IDENTICAL
        return None
