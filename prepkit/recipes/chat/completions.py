"""What dpo, kto and reward share: a prompt with completions that are judged, and not imitated.

A long prompt loses its oldest text, because its end leads into the answers. A long completion loses
its end, and with it its end token.
"""

from typing import ClassVar, NamedTuple, Self

import numpy as np
from msgspec.structs import replace

from prepkit.declarations import Option
from prepkit.errors import InputError, RecordError
from prepkit.kernels.columns import Array
from prepkit.recipes.base import TOO_LONG
from prepkit.recipes.chat import column_names
from prepkit.recipes.chat.base import CHAT_OPTIONS, PROMPT_LEN, ChatRecipe
from prepkit.recipes.chat.documents import ChatDocument
from prepkit.recipes.chat.forms import ChatRecord
from prepkit.recipes.chat.messages import Chat, is_answer
from prepkit.recipes.chat.pairs import Pair, Turns, as_messages
from prepkit.recipes.chat.passages import Passage, TokenizedPassage
from prepkit.recipes.chat.shortening import shorter_prompt
from prepkit.recipes.prompted import shared_length
from prepkit.sources.fields.lookup import is_null
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.staged import StagedTokenizer

IDENTICAL = "chosen and rejected are the same tokens"
IDENTICAL_WHEN_CUT = "chosen and rejected are the same once cut"
NO_PROMPT = "no token of prompt"
COMPLETION_LEN = Option("completion_len", int, "The most tokens in a completion.", least=1)


class Answered(NamedTuple):
    chat: Chat
    first: int  # the first message of its completion


class Side(NamedTuple):
    """A prompt with one completion."""

    passage: Passage
    answered: Answered | None  # what was rendered, unless it is plain text


class Fitted(NamedTuple):
    """Sides that share a prompt, within their limits."""

    prompt: Array
    completions: list[Array]
    lost: int  # tokens
    passages: list[Passage]
    tokens: list[TokenizedPassage]


class Completions(ChatRecipe, frozen=True, kw_only=True):
    options: ClassVar[tuple[Option, ...]] = (*CHAT_OPTIONS, PROMPT_LEN, COMPLETION_LEN)

    prompt_len: int | None = None
    completion_len: int | None = None

    def for_tokenizer(self, seq_len: int, staged: StagedTokenizer) -> Self:
        self.require_room(seq_len)
        return super().for_tokenizer(seq_len, staged)

    def require_room(self, seq_len: int) -> None:
        for flag, limit in (("prompt", self.prompt_len), ("completion", self.completion_len)):
            if limit and limit >= seq_len:
                raise InputError(
                    f"--{flag}-len {limit} leaves no room in --seq-len {seq_len}, which holds a "
                    "prompt and a completion. Raise --seq-len."
                )

    def for_held_out(self, limit: int) -> Self:
        return replace(super().for_held_out(limit), prompt_len=None)

    @property
    def has_own_limits(self) -> bool:
        return bool(self.prompt_len or self.completion_len)

    def pair(self, record: ChatRecord) -> Pair | None:
        if not record.has_pair():
            missing = next(name for name in column_names.PAIR_COLUMNS if name not in record.fields)
            raise RecordError(
                f"it has no column {missing!r}, only {', '.join(map(str, record.raw))}. "
                "Rename yours to chosen and rejected with --map"
            )
        if not record.first(column_names.PAIR_COLUMNS):
            return None
        if nulls := [name for name in column_names.PAIR_COLUMNS if is_null(record.fields[name])]:
            raise RecordError(f"its {nulls[0]!r} is null, and a pair needs both sides")
        pair = record.pair(self.text_column)
        if pair.chosen == pair.rejected:
            raise RecordError("its chosen and rejected answers are equal, so it prefers nothing")
        return pair

    def completed(
        self, record: ChatRecord, prompt: Turns, name: str, side: Turns
    ) -> Answered | Passage:
        if not prompt:
            raise RecordError(
                "it has no prompt: no such column, and chosen and rejected share no start. "
                "Name the prompt's column with --text-column"
            )
        if isinstance(prompt, str) and isinstance(side, str):
            if self.form == "chat":
                raise RecordError(
                    "it is plain text with no prompt's column, so it cannot be made a chat"
                )
            return Passage.plain(prompt, side)
        asked, messages = as_messages(prompt, "user"), as_messages(side, "assistant")
        if not (is_answer(messages[0]) and is_answer(messages[-1])):
            raise RecordError(
                f"after the prompt that both sides share, {name!r} must start and end with "
                "a message of the assistant's"
            )
        return Answered(record.chat(asked + messages), len(asked))

    @staticmethod
    def document_of(sides: dict[str, Answered | Passage], **labels: object) -> ChatDocument:
        """Return the document of a prompt with its completions, which come by their columns."""
        turns: dict[str, Turns] = {}
        chat = None
        for column, side in sides.items():
            if isinstance(side, Passage):
                seam = side.answers[0][0]
                turns |= {"prompt": side.text[:seam], column: side.text[seam:]}
            else:
                chat = side.chat
                turns |= {
                    "prompt": chat.messages[: side.first],
                    column: chat.messages[side.first :],
                }
        return ChatDocument(turns, chat, labels)

    def rendered(self, side: Answered | Passage) -> Side:
        if isinstance(side, Passage):
            return Side(side, None)
        return Side(self.answered(*side), side)

    def seam(self, tokens: list[TokenizedPassage]) -> int:
        """Return the length of the prompt. A token that joins it to an answer is the answer's."""
        length = min([side.answers[0][0] for side in tokens])
        for other in tokens[1:]:
            prompt = tokens[0].ids[:length]
            if prompt.tobytes() != other.ids[:length].tobytes():
                length = shared_length(prompt, other.ids)
        return length

    def _prompt_room(self, tokens: list[TokenizedPassage], seam: int) -> int:
        """If the prompt and a completion are both too long, they get half of the row each."""
        width = self.seq_len
        longest = min(max(len(side.ids) for side in tokens) - seam, self.completion_len or width)
        fair = width - width // 4 if self.is_held_out else width // 2
        return min(max(width - longest, fair), self.prompt_len or width)

    def _with_shorter_prompt(
        self, sides: list[Side], excess: int, room: int, encoder: Encoder
    ) -> list[Side] | None:
        answered = [side.answered for side in sides if side.answered]
        if not answered:
            return None
        chat, first = answered[0]
        if (prompt := shorter_prompt(chat.messages[:first], excess, room, encoder)) is None:
            return None
        chats = (chat._replace(messages=prompt + chat.messages[first:]) for chat, first in answered)
        try:
            return [self.rendered(Answered(chat, len(prompt))) for chat in chats]
        except RecordError:
            return None

    def fitted(
        self, sides: list[Side], tokens: list[TokenizedPassage], encoder: Encoder
    ) -> Fitted | None:
        """Cut the sides to their limits. None if the template alone is over them."""
        seam = self.seam(tokens)
        whole = seam + sum(len(side.ids) - seam for side in tokens)
        while seam > (room := self._prompt_room(tokens, seam)) and self.overlong != "drop":
            if (shorter := self._with_shorter_prompt(sides, seam - room, room, encoder)) is None:
                break
            sides = shorter
            tokens = self.tokenized([side.passage for side in sides], encoder).rows()
            seam = self.seam(tokens)
        prompt = tokens[0].ids[:seam]
        if seam > room:
            if sides[0].answered and not self.is_held_out:
                return None
            start = encoder.staged.single.prefix
            has_start = len(start) < room and np.array_equal(prompt[: len(start)], start)
            kept = len(start) if has_start else 0
            prompt = np.concatenate([prompt[:kept], prompt[kept - room :]])
        longest = min(self.completion_len or self.seq_len, self.seq_len - len(prompt))
        completions = [side.ids[seam : seam + longest] for side in tokens]
        lost = max(whole - len(prompt) - sum(map(len, completions)), 0)
        return Fitted(prompt, completions, lost, [side.passage for side in sides], tokens)

    def fault(self, sides: list[Array], lost: int) -> str | None:
        """Why a pair is dropped."""
        if self.is_held_out:
            return None
        if lost and self.overlong == "drop":
            return TOO_LONG
        if np.array_equal(sides[0], sides[1]):
            return IDENTICAL_WHEN_CUT if lost else IDENTICAL
        return None
