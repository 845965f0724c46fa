"""Pairs for a reward model, which scores each whole chat. An encoder gets prompt and answer."""

from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from msgspec.structs import replace

from prepkit.errors import RecordError
from prepkit.kernels.columns import Array
from prepkit.recipes.base import TOO_LONG, require_room
from prepkit.recipes.chat.base import count_unknown_tokens
from prepkit.recipes.chat.completions import (
    ChatSide,
    CompletionRecipe,
    RenderedSide,
    Side,
    document_of_sides,
)
from prepkit.recipes.chat.documents import ChatDocument
from prepkit.recipes.chat.messages import Chat, Turns, as_messages, content_text
from prepkit.recipes.chat.pairs import PreferencePair
from prepkit.recipes.chat.passages import Passage, TokenizedPassage
from prepkit.recipes.chat.record import ChatRecord
from prepkit.recipes.chat.values import as_number
from prepkit.recipes.encoded import Encoded, Row, framed_inputs
from prepkit.recipes.prompted import common_prefix_length
from prepkit.sources.records import Fields
from prepkit.store.column_info import ColumnInfo, Columns
from prepkit.store.manifest import TokenizerInfo
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.framing import TemplateFiller
from prepkit.tokenize.staged import StagedTokenizer


class RewardExample(NamedTuple):
    """A pair, either as two sides or, for an encoder with no chat template, as three texts."""

    sides: list[Any]  # each is a Side, then a RenderedSide; or the text of an answer
    margin: float | None
    prompt: str = ""  # only beside texts, and empty if those hold it themselves


def _text_without_template(turns: Turns) -> str:
    if isinstance(turns, str):
        return turns
    if any("tool_calls" in message for message in turns):
        raise RecordError("it has tool calls, which only a --chat-template can write as text")
    return "\n\n".join(filter(None, map(content_text, turns)))


def _as_texts(record: ChatRecord, pair: PreferencePair, margin: float | None) -> RewardExample:
    # No chat is rendered, but the further keys of its messages must still be accounted for.
    record.chats += [Chat(turns) for turns in pair if isinstance(turns, list)]
    prompt, chosen, rejected = map(_text_without_template, pair)
    were_two_whole_texts = isinstance(pair.prompt, str) and not record.prompt_column
    if were_two_whole_texts:
        return RewardExample([prompt + chosen, prompt + rejected], margin)
    return RewardExample([chosen, rejected], margin, prompt)


def _framer(example: RewardExample, staged: StagedTokenizer) -> TemplateFiller:
    """Return what puts an encoder's special tokens around the one or two texts of a side."""
    return TemplateFiller(staged.pair if staged.pair and example.prompt else staged.single)


class Reward(CompletionRecipe, frozen=True, kw_only=True, tag="reward"):
    """Stores both sides of each pair whole, and its margin if the data has one."""

    summary: ClassVar = "A chosen and a rejected chat, for a model that scores them"
    families: ClassVar = ("causal", "encoder")
    trains_answers: ClassVar = False
    head: ClassVar = "SequenceClassification"

    has_margin: bool = False
    as_pairs: bool = False  # each side is `tokenizer(prompt, answer)`, with no chat template

    def with_sample(self, sample: list[Fields]) -> Self:
        has_margin = any(ChatRecord(fields).has("margin") for fields in sample)
        return CompletionRecipe.with_sample(replace(self, has_margin=has_margin), sample)

    def for_tokenizer(self, seq_len: int, staged: StagedTokenizer) -> Self:
        has_template = self.form == "chat" and (self.template.source or staged.chat_templates)
        if staged.info.family != "encoder" or has_template:
            return super().for_tokenizer(seq_len, staged)
        require_room(seq_len, (staged.pair or staged.single).overhead, staged)
        self.require_room(seq_len)
        return replace(self, seq_len=seq_len, sample=(), as_pairs=True)

    def as_reader(self) -> Self:
        return replace(super().as_reader(), as_pairs=False)

    @property
    def splits_special_tokens(self) -> bool:
        return self.as_pairs and self.control_tokens != "keep"

    def columns(self, tokenizer: TokenizerInfo) -> Columns:
        has_token_types = self.as_pairs and tokenizer.token_types
        columns = framed_inputs(replace(tokenizer, token_types=has_token_types))
        columns["chosen_ids"] = ColumnInfo("ids", in_batch=False)
        columns["rejected_ids"] = ColumnInfo("ids", mask="rejected_attention_mask")
        if has_token_types:
            columns["rejected_token_type_ids"] = ColumnInfo("token_types")
        if self.has_margin:
            columns["margin"] = ColumnInfo("margin")
        return columns

    def _margin(self, record: ChatRecord) -> float | None:
        """Return a record's margin. Either all records have one, or none has."""
        if not self.has_margin:
            if record.has("margin"):
                raise RecordError("it has a margin, and the first records have none")
            return None
        margin = as_number(record.fields.get("margin"))
        if margin is None:
            raise RecordError("it has no number as its margin, and the first records have")
        record.use("margin", "margin")
        return margin

    def parse(self, record: ChatRecord) -> RewardExample | None:
        pair = self.parse_pair(record)
        if pair is None:
            return None
        margin = self._margin(record)
        if self.as_pairs:
            return _as_texts(record, pair, margin)
        sides: list[Side] = []
        for completion in (pair.chosen, pair.rejected):
            if isinstance(pair.prompt, str) and isinstance(completion, str):
                sides.append(Passage.plain(pair.prompt, completion))
            else:
                prompt = as_messages(pair.prompt, "user")
                chat = record.make_chat(prompt + as_messages(completion, "assistant"))
                sides.append(ChatSide(chat, len(prompt)))
        return RewardExample(sides, margin)

    def document(self, parsed: RewardExample) -> ChatDocument:
        chosen, rejected = parsed.sides
        labels = {} if parsed.margin is None else {"margin": parsed.margin}
        return document_of_sides({"chosen": chosen, "rejected": rejected}, **labels)

    def render_chat(self, chat: Chat) -> Passage:
        return self.template.render_prompt(chat, generation_prompt=False)

    def render_side(self, side: Side) -> RenderedSide:
        if isinstance(side, Passage):
            return RenderedSide(side, source=None)
        return RenderedSide(self.render_chat(side.chat), side)

    def render(self, parsed: RewardExample) -> RewardExample:
        if self.as_pairs:
            return parsed
        return parsed._replace(sides=list(map(self.render_side, parsed.sides)))

    def prompt_length(self, tokens: list[TokenizedPassage]) -> int:
        """Return how many tokens the sides start with alike. Each keeps one as its completion."""
        chosen, rejected = (side.ids for side in tokens)
        return min(common_prefix_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1)

    def _rows_of_sides(self, example: RewardExample, encoder: Encoder) -> tuple[list[Row], int]:
        """Return each side's row, or none if they cannot fit, and how many tokens were cut."""
        tokens = self.tokenize([side.passage for side in example.sides], encoder).rows()
        pair = self.truncate(example.sides, tokens, encoder)
        if pair is None:
            return [], 0
        self.count_row(encoder, len(pair.tokens[0].typed_tokens), pair.passages)
        count_unknown_tokens(encoder, [pair.prompt, *pair.completions])
        return [[pair.prompt, completion] for completion in pair.completions], pair.cut_tokens

    def _rows_of_texts(self, example: RewardExample, encoder: Encoder) -> tuple[list[Row], int]:
        """Return each side's row for an encoder, and how many tokens were cut."""
        prompt, *answers = encoder.encode([example.prompt, *example.sides])
        end_of_prompt = prompt[-self.prompt_len :] if self.prompt_len else prompt
        framer = _framer(example, encoder.staged)
        rows = []
        cut_tokens = 0
        for answer in answers:
            texts: tuple[Array, ...] = (answer[: self.completion_len],)
            if example.prompt:
                texts = (end_of_prompt, *texts)
            kept = encoder.staged.truncation.fit(texts, self.seq_len - framer.overhead)
            cut_tokens += len(prompt) + len(answer) - sum(map(len, kept))
            rows.append(framer.fill(*kept))
        return rows, cut_tokens

    def encode(self, examples: list[RewardExample], encoder: Encoder) -> Encoded:
        result = Encoded()
        has_token_types = "token_type_ids" in self.columns(encoder.staged.info)
        rows_of = self._rows_of_texts if self.as_pairs else self._rows_of_sides
        for index, example in enumerate(examples):
            rows, cut_tokens = rows_of(example, encoder)
            if not rows:
                result.dropped[index] = TOO_LONG
                continue
            chosen, rejected = rows
            reason = self.reason_to_drop(
                np.concatenate(chosen), np.concatenate(rejected), cut_tokens
            )
            if reason:
                result.dropped[index] = reason
                continue
            encoder.tally.shorten(cut_tokens)
            cells: dict[str, Any] = {"chosen_ids": chosen, "rejected_ids": rejected}
            if has_token_types:
                framer = _framer(example, encoder.staged)
                cells["token_type_ids"] = framer.types(chosen)
                cells["rejected_token_type_ids"] = framer.types(rejected)
            if self.has_margin:
                cells["margin"] = example.margin
            result.add(index, input_ids=chosen, **cells)
        return result
