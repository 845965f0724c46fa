"""Preference pairs: a prompt, and a chosen and a rejected completion."""

from typing import ClassVar

import numpy as np
import pyarrow as pa

from prepkit.kernels.columns import Array, tokens_per_row
from prepkit.recipes.base import TOO_LONG
from prepkit.recipes.chat.base import count_unknown_tokens
from prepkit.recipes.chat.completions import (
    NO_PROMPT,
    ChatSide,
    CompletionRecipe,
    RenderedSide,
    Side,
    TruncatedSides,
    document_of_sides,
)
from prepkit.recipes.chat.documents import ChatDocument
from prepkit.recipes.chat.marks import TemplateError
from prepkit.recipes.chat.messages import Chat, Message, is_answer
from prepkit.recipes.chat.options import OMIT_REASONING
from prepkit.recipes.chat.record import ChatRecord
from prepkit.recipes.chat.simple_forms import SimpleForm
from prepkit.recipes.encoded import Encoded
from prepkit.store.column_info import INPUT_IDS, ColumnInfo, Columns
from prepkit.store.manifest import Layout, TokenizerInfo
from prepkit.tokenize.encoder import Encoder

_PIECES = ("prompt_ids", "chosen_ids", "rejected_ids")


def _count_typed_tokens(pair: TruncatedSides) -> int:
    """Return how many special tokens were typed in a pair. Those in its prompt count once."""
    chosen, rejected = pair.tokens
    completion_start, _ = pair.passages[1].answers[0]
    in_rejected = [start for start, _ in rejected.typed_tokens if start >= completion_start]
    return len(chosen.typed_tokens) + len(in_rejected)


class Dpo(CompletionRecipe, frozen=True, kw_only=True, tag="dpo"):
    """Stores each pair's prompt and two completions, and its chosen side as `input_ids`."""

    layout: ClassVar[Layout] = "preferences"
    summary: ClassVar = "A prompt with a chosen and a rejected answer"
    options: ClassVar = (*CompletionRecipe.options, OMIT_REASONING)
    simple_forms: ClassVar = (
        SimpleForm("prompt", (("chosen", "chosen"), ("rejected", "rejected"), ("prompt", "chat"))),
    )

    def columns(self, tokenizer: TokenizerInfo) -> Columns:
        return INPUT_IDS | dict.fromkeys(_PIECES, ColumnInfo("ids", in_batch=False))

    def parse(self, record: ChatRecord) -> list[Side] | None:
        return self.parse_sides(record)

    def parse_simple(self, columns: list[list[Message]]) -> list[Side] | None:
        chosen, rejected, prompt = columns
        are_answers = all(map(is_answer, chosen + rejected))
        if is_answer(prompt[-1]) or not are_answers or chosen == rejected:
            return None
        return [ChatSide(Chat(prompt + side), len(prompt)) for side in (chosen, rejected)]

    def document(self, parsed: list[Side]) -> ChatDocument:
        chosen, rejected = parsed
        return document_of_sides({"chosen": chosen, "rejected": rejected})

    def side_lengths(self, rows: pa.RecordBatch, tokenizer: TokenizerInfo) -> list[Array]:
        prompt, chosen, rejected = (tokens_per_row(rows[name]) for name in _PIECES)
        return [prompt + chosen, prompt + rejected]

    def longest_row(self, rows: pa.RecordBatch, tokenizer: TokenizerInfo) -> int:
        return int(np.max(self.side_lengths(rows, tokenizer), initial=0))

    def render(self, parsed: list[Side]) -> list[RenderedSide]:
        sides = list(map(self.render_side, parsed))
        chosen = sides[0].passage
        rejected = sides[1].passage
        prompt_end = min(chosen.answers[0][0], rejected.answers[0][0])
        if chosen.text[:prompt_end] != rejected.text[:prompt_end]:
            raise TemplateError("renders the prompt differently before each of the two answers")
        return sides

    def encode(self, examples: list[list[RenderedSide]], encoder: Encoder) -> Encoded:
        passages = [side.passage for sides in examples for side in sides]
        tokens = self.tokenize(passages, encoder).rows()
        result = Encoded()
        stored_ids = []
        for index, sides in enumerate(examples):
            pair = self.truncate(sides, tokens[2 * index : 2 * index + 2], encoder)
            if pair is None:
                result.dropped[index] = TOO_LONG
                continue
            prompt = pair.prompt
            chosen, rejected = pair.completions
            reason = self.reason_to_drop(chosen, rejected, pair.cut_tokens)
            if reason or not len(prompt):
                result.dropped[index] = reason or NO_PROMPT
                continue
            encoder.tally.shorten(pair.cut_tokens)
            self.count_row(encoder, _count_typed_tokens(pair), pair.passages)
            stored_ids += [prompt, chosen, rejected]
            result.add(
                index,
                input_ids=[prompt, chosen],
                prompt_ids=[prompt],
                chosen_ids=[chosen],
                rejected_ids=[rejected],
            )
        count_unknown_tokens(encoder, stored_ids)
        return result
