"""Unpaired preferences: a prompt, a completion, and whether it is good. A pair gives two rows."""

from typing import ClassVar

import numpy as np

from prepkit.errors import RecordError
from prepkit.kernels.columns import IGNORE
from prepkit.recipes.base import TOO_LONG
from prepkit.recipes.chat import column_names
from prepkit.recipes.chat.base import OMIT_REASONING, count_unknown_tokens
from prepkit.recipes.chat.completions import NO_PROMPT, Answered, Completions, Side
from prepkit.recipes.chat.documents import ChatDocument
from prepkit.recipes.chat.forms import ChatRecord
from prepkit.recipes.chat.messages import is_answer, truth_of
from prepkit.recipes.chat.pairs import Turns, last_turn
from prepkit.recipes.chat.passages import Passage
from prepkit.recipes.encoded import Encoded, written_labels
from prepkit.recipes.options import LABEL_COLUMN, TARGET_COLUMN
from prepkit.sources.fields.lookup import has_column, value_of
from prepkit.store.manifest import INPUT_IDS, ColumnInfo, Columns, TokenizerInfo
from prepkit.tokenize.encoder import Encoder

_WORDS = {"good": 1, "desirable": 1, "chosen": 1, "bad": 0, "undesirable": 0, "rejected": 0}


class Kto(Completions, frozen=True, kw_only=True, tag="kto"):
    summary: ClassVar = "A prompt with one answer that is good or bad"
    options: ClassVar = (*Completions.options, TARGET_COLUMN, LABEL_COLUMN, OMIT_REASONING)

    target_column: str | None = None
    label_column: str = "label"

    def columns(self, tokenizer: TokenizerInfo) -> Columns:
        pieces = dict.fromkeys(("prompt_ids", "completion_ids"), ColumnInfo("ids", in_batch=False))
        return INPUT_IDS | written_labels(tokenizer) | pieces | {"label": ColumnInfo("verdict")}

    def _is_paired(self, record: ChatRecord) -> bool:
        return not has_column(record.fields, self.label_column) and record.has_pair()

    def _split(self, record: ChatRecord) -> tuple[Turns, Turns] | None:
        """The prompt and the completion. Of a whole chat, that is its last turn."""
        if (prompt := record.prompt(self.text_column)) is None:
            if not self.text_column:
                record.require_any(column_names.PROMPT_COLUMNS, "--text-column")
            return None
        if answer := record.answer(prompt, self.target_column):
            return prompt.turns, answer
        if isinstance(prompt.turns, str) or not is_answer(prompt.turns[-1]):
            raise RecordError("it has no answer to judge. Name that column with --target-column")
        first = last_turn(prompt.turns)
        return prompt.turns[:first], prompt.turns[first:]

    def _verdict(self, record: ChatRecord) -> bool:
        value = value_of(record.fields, self.label_column)
        if (truth := truth_of(_WORDS.get(str(value).strip().casefold(), value))) not in (0, 1):
            raise RecordError(f"its {self.label_column!r} is {value!r}, not true or false")
        record.use(self.label_column, "verdict")
        return bool(truth)

    def parse(self, record: ChatRecord) -> list[tuple[Answered | Passage, bool]] | None:
        if self._is_paired(record):
            if (pair := self.pair(record)) is None:
                return None
            sides = zip(column_names.PAIR_COLUMNS, pair[1:], strict=True)
            return [(self.completed(record, pair.prompt, n, s), n == "chosen") for n, s in sides]
        if (found := self._split(record)) is None:
            return None
        return [(self.completed(record, found[0], "completion", found[1]), self._verdict(record))]

    def document(self, parsed: list[tuple[Answered | Passage, bool]]) -> ChatDocument:
        sides = [side for side, _ in parsed]
        if len(sides) == 2:
            return self.document_of(dict(zip(column_names.PAIR_COLUMNS, sides, strict=True)))
        return self.document_of({"completion": sides[0]}, label=parsed[0][1])

    def render(self, parsed: list[tuple[Answered | Passage, bool]]) -> list[tuple[Side, bool]]:
        return [(self.rendered(side), is_good) for side, is_good in parsed]

    def encode(self, examples: list[list[tuple[Side, bool]]], encoder: Encoder) -> Encoded:
        passages = [side.passage for sides in examples for side, _ in sides]
        tokenized = iter(self.tokenized(passages, encoder).rows())
        stored_ids = []
        result = Encoded()
        for index, sides in enumerate(examples):
            fitted = [self.fitted([side], [next(tokenized)], encoder) for side, _ in sides]
            rows = [row for row in fitted if row]
            if len(rows) < len(sides):
                result.dropped[index] = TOO_LONG
            elif not all(len(row.prompt) for row in rows):
                result.dropped[index] = NO_PROMPT
            elif self.keeps(result, index, sum(row.lost for row in rows), encoder):
                for row, (_, is_good) in zip(rows, sides, strict=True):
                    prompt, rest = row.prompt, row.completions[0]
                    self.count_row(encoder, len(row.tokens[0].typed_tokens), row.passages)
                    stored_ids += [prompt, rest]
                    encoder.tally.labels[str(is_good).lower()] += 1
                    pieces = {"prompt_ids": [prompt], "completion_ids": [rest]}
                    labels = [np.full(len(prompt), IGNORE), rest]
                    result.add(index, [prompt, rest], labels=labels, **pieces, label=is_good)
        count_unknown_tokens(encoder, stored_ids)
        return result
