"""Preference pairs: a prompt, and a chosen and a rejected completion."""

from typing import ClassVar

import numpy as np
import pyarrow as pa

from prepkit.kernels.columns import Array, tokens_per_row
from prepkit.recipes.base import TOO_LONG
from prepkit.recipes.chat import column_names
from prepkit.recipes.chat.base import OMIT_REASONING, count_unknown_tokens
from prepkit.recipes.chat.completions import NO_PROMPT, Answered, Completions, Side
from prepkit.recipes.chat.documents import ChatDocument
from prepkit.recipes.chat.forms import ChatRecord
from prepkit.recipes.chat.marks import TemplateError
from prepkit.recipes.chat.messages import Chat, Message, is_answer
from prepkit.recipes.chat.passages import Passage
from prepkit.recipes.chat.simple_forms import SimpleForm
from prepkit.recipes.encoded import Encoded
from prepkit.store.manifest import INPUT_IDS, ColumnInfo, Columns, Layout, TokenizerInfo
from prepkit.tokenize.encoder import Encoder

_PIECES = ("prompt_ids", "chosen_ids", "rejected_ids")


class Dpo(Completions, frozen=True, kw_only=True, tag="dpo"):
    layout: ClassVar[Layout] = "preferences"
    summary: ClassVar = "A prompt with a chosen and a rejected answer"
    options: ClassVar = (*Completions.options, OMIT_REASONING)
    simple_forms: ClassVar = (
        SimpleForm(roles=(("prompt", "chat"), ("chosen", "chosen"), ("rejected", "rejected"))),
    )

    def columns(self, tokenizer: TokenizerInfo) -> Columns:
        return INPUT_IDS | dict.fromkeys(_PIECES, ColumnInfo("ids", in_batch=False))

    def parse(self, record: ChatRecord) -> list[Answered | Passage] | None:
        if (pair := self.pair(record)) is None:
            return None
        sides = zip(column_names.PAIR_COLUMNS, pair[1:], strict=True)
        return [self.completed(record, pair.prompt, name, side) for name, side in sides]

    def parse_simple(self, columns: list[list[Message]]) -> list[Answered] | None:
        prompt, chosen, rejected = columns
        are_answers = all(map(is_answer, chosen + rejected))
        if is_answer(prompt[-1]) or not are_answers or chosen == rejected:
            return None
        return [Answered(Chat(prompt + side), len(prompt)) for side in (chosen, rejected)]

    def document(self, parsed: list[Answered | Passage]) -> ChatDocument:
        return self.document_of(dict(zip(column_names.PAIR_COLUMNS, parsed, strict=True)))

    def side_lengths(self, rows: pa.RecordBatch, tokenizer: TokenizerInfo) -> list[Array]:
        prompt, *sides = (tokens_per_row(rows[name]) for name in _PIECES)
        return [prompt + side for side in sides]

    def longest_row(self, rows: pa.RecordBatch, tokenizer: TokenizerInfo) -> int:
        return int(np.max(self.side_lengths(rows, tokenizer), initial=0))

    def render(self, parsed: list[Answered | Passage]) -> list[Side]:
        sides = list(map(self.rendered, parsed))
        chosen, rejected = (side.passage for side in sides)
        seam = min(chosen.answers[0][0], rejected.answers[0][0])
        if chosen.text[:seam] != rejected.text[:seam]:
            raise TemplateError("renders the prompt differently before each of the two answers")
        return sides

    def encode(self, examples: list[list[Side]], encoder: Encoder) -> Encoded:
        passages = [side.passage for sides in examples for side in sides]
        tokenized = self.tokenized(passages, encoder).rows()
        stored_ids = []
        result = Encoded()
        for index, sides in enumerate(examples):
            fitted = self.fitted(sides, tokenized[2 * index : 2 * index + 2], encoder)
            if fitted is None:
                result.dropped[index] = TOO_LONG
                continue
            fault = self.fault(fitted.completions, fitted.lost)
            if fault or not len(fitted.prompt):
                result.dropped[index] = fault or NO_PROMPT
                continue
            encoder.tally.shorten(fitted.lost)
            chosen, rejected = fitted.tokens
            answer = fitted.passages[1].answers[0][0]  # the prompt is counted with the chosen side
            typed_tokens = chosen.typed_tokens + [
                s for s in rejected.typed_tokens if s[0] >= answer
            ]
            self.count_row(encoder, len(typed_tokens), fitted.passages)
            prompt_ids = fitted.prompt
            chosen_ids, rejected_ids = fitted.completions
            stored_ids += [prompt_ids, chosen_ids, rejected_ids]
            result.add(
                index,
                [prompt_ids, chosen_ids],
                prompt_ids=[prompt_ids],
                chosen_ids=[chosen_ids],
                rejected_ids=[rejected_ids],
            )
        count_unknown_tokens(encoder, stored_ids)
        return result
