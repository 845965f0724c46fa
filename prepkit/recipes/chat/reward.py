"""Pairs for a reward model, which scores each whole chat. An encoder gets prompt and answer."""

from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from msgspec.structs import replace

from prepkit.errors import RecordError
from prepkit.kernels.columns import Array
from prepkit.recipes.base import TOO_LONG, require_room
from prepkit.recipes.chat.base import count_unknown_tokens
from prepkit.recipes.chat.column_names import PAIR_COLUMNS
from prepkit.recipes.chat.completions import Answered, Completions, Side
from prepkit.recipes.chat.documents import ChatDocument
from prepkit.recipes.chat.forms import ChatRecord
from prepkit.recipes.chat.messages import Chat, content_text, truth_of
from prepkit.recipes.chat.pairs import Turns, as_messages
from prepkit.recipes.chat.passages import Passage, TokenizedPassage
from prepkit.recipes.encoded import Encoded, Row, framed_inputs
from prepkit.recipes.prompted import shared_length
from prepkit.sources.records import Fields
from prepkit.store.manifest import ColumnInfo, Columns, TokenizerInfo
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.framing import TemplateFiller
from prepkit.tokenize.staged import StagedTokenizer


class Comparison(NamedTuple):
    prompt: str  # for an encoder that takes no template
    sides: list[Any]  # chats or passages; or that encoder's answers
    margin: float | None


def _as_text(turns: Turns) -> str:
    if isinstance(turns, str):
        return turns
    if any("tool_calls" in message for message in turns):
        raise RecordError("it has tool calls, which only a --chat-template can write as text")
    return "\n\n".join(filter(None, map(content_text, turns)))


class Reward(Completions, frozen=True, kw_only=True, tag="reward"):
    summary: ClassVar = "A chosen and a rejected chat, for a model that scores them"
    families: ClassVar = ("causal", "encoder")
    trains_answers: ClassVar = False
    head: ClassVar = "SequenceClassification"

    has_margin: bool = False
    as_pairs: bool = False  # each side is `tokenizer(prompt, answer)`

    def with_sample(self, sample: list[Fields]) -> Self:
        has_margin = any(ChatRecord(fields).first(["margin"]) for fields in sample)
        return Completions.with_sample(replace(self, has_margin=has_margin), sample)

    def for_tokenizer(self, seq_len: int, staged: StagedTokenizer) -> Self:
        has_template = self.form == "chat" and (self.template.source or staged.chat_templates)
        if staged.info.family != "encoder" or has_template:
            return super().for_tokenizer(seq_len, staged)
        require_room(seq_len, (staged.pair or staged.single).overhead, staged)
        self.require_room(seq_len)
        return replace(self, seq_len=seq_len, sample=(), as_pairs=True)

    @property
    def splits_special_tokens(self) -> bool:
        return self.as_pairs and self.control_tokens != "keep"

    def columns(self, tokenizer: TokenizerInfo) -> Columns:
        has_types = self.as_pairs and tokenizer.token_types
        found = framed_inputs(replace(tokenizer, token_types=has_types)) | {
            "chosen_ids": ColumnInfo("ids", in_batch=False),
            "rejected_ids": ColumnInfo("ids", mask="rejected_attention_mask"),
        }
        found |= {"rejected_token_type_ids": ColumnInfo("token_types")} if has_types else {}
        return found | ({"margin": ColumnInfo("margin")} if self.has_margin else {})

    def passage(self, chat: Chat) -> Passage:
        return self.template.prompted(chat, generation_prompt=False)

    def _margin(self, record: ChatRecord) -> float | None:
        if not self.has_margin:
            if record.first(["margin"]):
                raise RecordError("it has a margin, and the first records have none")
            return None
        if (margin := truth_of(record.fields.get("margin"))) is None:
            raise RecordError("it has no number as its margin, and the first records have")
        record.use("margin", "margin")
        return margin

    def parse(self, record: ChatRecord) -> Comparison | None:
        if (pair := self.pair(record)) is None:
            return None
        prompt, margin = pair.prompt, self._margin(record)
        if self.as_pairs:
            # So that their messages' other keys are named.
            record.chats += [Chat(turns) for turns in pair if isinstance(turns, list)]
            if isinstance(prompt, str) and not record.form_name:  # two whole texts
                return Comparison("", [prompt + _as_text(side) for side in pair[1:]], margin)
            return Comparison(_as_text(prompt), list(map(_as_text, pair[1:])), margin)
        if isinstance(prompt, str) and isinstance(pair.chosen, str):
            return Comparison("", [Passage.plain(prompt, _as_text(s)) for s in pair[1:]], margin)
        asked = as_messages(prompt, "user")
        chats = [record.chat(asked + as_messages(side, "assistant")) for side in pair[1:]]
        return Comparison("", [Answered(chat, len(asked)) for chat in chats], margin)

    def as_reader(self) -> Self:
        return replace(super().as_reader(), as_pairs=False)

    def document(self, parsed: Comparison) -> ChatDocument:
        margin = {} if parsed.margin is None else {"margin": parsed.margin}
        return self.document_of(dict(zip(PAIR_COLUMNS, parsed.sides, strict=True)), **margin)

    def rendered(self, side: Answered | Passage) -> Side:
        if isinstance(side, Passage):
            return Side(side, None)
        return Side(self.passage(side.chat), side)

    def render(self, parsed: Comparison) -> Comparison:
        if self.as_pairs:
            return parsed
        return parsed._replace(sides=list(map(self.rendered, parsed.sides)))

    def seam(self, tokens: list[TokenizedPassage]) -> int:
        chosen, rejected = (side.ids for side in tokens)
        return min(shared_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1)

    def _whole_chats(self, example: Comparison, encoder: Encoder) -> tuple[list[Row], int]:
        """Return each side's row, or none if they cannot fit; and the tokens that they lost."""
        tokens = self.tokenized([side.passage for side in example.sides], encoder).rows()
        if (fitted := self.fitted(example.sides, tokens, encoder)) is None:
            return [], 0
        self.count_row(encoder, len(fitted.tokens[0].typed_tokens), fitted.passages)
        count_unknown_tokens(encoder, [fitted.prompt, *fitted.completions])
        return [[fitted.prompt, side] for side in fitted.completions], fitted.lost

    def _pairs(self, example: Comparison, encoder: Encoder) -> tuple[list[Row], int]:
        staged = encoder.staged
        prompt, *whole = encoder.encode([example.prompt, *example.sides])
        framer = TemplateFiller(staged.pair if staged.pair and example.prompt else staged.single)
        room, rows, lost = self.seq_len - framer.overhead, [], 0
        for answer in whole:
            texts: tuple[Array, ...] = (answer[: self.completion_len],)
            if example.prompt:
                texts = (prompt[-(self.prompt_len or 0) :], *texts)
            kept = staged.truncation.fit(texts, room)
            lost += len(prompt) + len(answer) - sum(map(len, kept))
            rows.append(framer.fill(*kept))
        return rows, lost

    def encode(self, examples: list[Comparison], encoder: Encoder) -> Encoded:
        staged, result = encoder.staged, Encoded()
        has_types = "token_type_ids" in self.columns(staged.info)
        for index, example in enumerate(examples):
            rows, lost = (self._pairs if self.as_pairs else self._whole_chats)(example, encoder)
            if fault := self.fault(list(map(np.concatenate, rows)), lost) if rows else TOO_LONG:
                result.dropped[index] = fault
                continue
            encoder.tally.shorten(lost)
            cells: dict[str, Any] = {"chosen_ids": rows[0], "rejected_ids": rows[1]}
            if has_types:
                types = TemplateFiller(
                    staged.pair if staged.pair and example.prompt else staged.single
                ).types
                cells |= {
                    "token_type_ids": types(rows[0]),
                    "rejected_token_type_ids": types(rows[1]),
                }
            result.add(
                index, rows[0], **cells, **({"margin": example.margin} if self.has_margin else {})
            )
        return result
