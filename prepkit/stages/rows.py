"""Turning documents into rows, a batch at a time."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from prepkit.errors import RecordError
from prepkit.kernels.columns import Array
from prepkit.recipes.base import Recipe
from prepkit.sources.documents import (
    MALFORMED,
    Documents,
    Omitted,
    ReadOptions,
    bad_record,
    cause_of,
)
from prepkit.sources.fields.parsing import fields_of
from prepkit.sources.fields.usage import FieldTracker
from prepkit.sources.read import first_records
from prepkit.sources.records import Slice
from prepkit.store.manifest import FieldUsage
from prepkit.store.parts import PartCounts
from prepkit.tokenize.encoder import Encoder

EMPTY = "empty"
_EXAMPLES_PER_CALL = 4096
_MAX_SAMPLED_PIECES = 16
_SAMPLED_ROWS = 256


class DroppedDocument(NamedTuple):
    row: int  # among its slice's documents
    reason: str
    because: str = ""
    message: str = ""  # for a malformed one: with its file and line


class Rows(NamedTuple):
    batch: pa.RecordBatch
    documents: Array  # each row's, as an index into those that were given


class RowMaker:
    """Every document that it is given gives a row, or is dropped."""

    def __init__(
        self, recipe: Recipe, encoder: Encoder, options: ReadOptions, *, tracks_fields: bool = False
    ) -> None:
        self._recipe = recipe
        self._encoder = encoder
        self._options = options
        self._tracker = FieldTracker(options.roles) if tracks_fields else None
        self._read = recipe.accounted(self._tracker) if self._tracker else recipe.read
        self._dropped: list[DroppedDocument] = []

    def _drop_bad(self, documents: Documents, index: int, error: RecordError) -> None:
        message = bad_record(documents.records[index], error, skip_bad=self._options.skip_bad)
        row = int(documents.rows[index])
        self._dropped.append(DroppedDocument(row, MALFORMED, cause_of(error), message))

    def _kept_cells(self, documents: Documents, index: int) -> list[Any]:
        return [kept.cell(documents.holder_of(index, kept.name)) for kept in self._options.kept]

    def _read_all(self, documents: Documents) -> tuple[list[Any], list[list[Any]]]:
        """Return each document's example or None, and its cells of the kept columns."""
        kept = self._options.kept
        if documents.clean_fields:
            try:
                cells = (
                    [self._kept_cells(documents, at) for at in range(len(documents))]
                    if kept
                    else []
                )
                return self._recipe.read_all(documents.clean_fields, self._tracker), cells
            except RecordError:
                self.take_reading()  # they are read again, one by one, to find the bad ones
        examples: list[Any] = [None] * len(documents)
        cells = [[]] * len(documents)
        for index, content in enumerate(documents.contents):
            try:
                if isinstance(content, RecordError):
                    raise content
                if isinstance(content, Omitted):
                    self._dropped.append(DroppedDocument(int(documents.rows[index]), *content))
                else:
                    cells[index] = self._kept_cells(documents, index)
                    examples[index] = self._read(content)
            except RecordError as error:
                self._drop_bad(documents, index, error)
        return examples, cells

    def _encode(self, examples: list[Any]) -> tuple[pa.RecordBatch, Array, dict[int, str]]:
        tokenizer = self._encoder.staged.info
        encoded = self._recipe.encode(examples, self._encoder)
        batch = encoded.batch(self._recipe.columns(tokenizer), tokenizer)
        return batch, np.array(encoded.origins, np.int64), encoded.dropped

    def _with_kept(self, batch: pa.RecordBatch, cells: list[list[Any]]) -> pa.RecordBatch:
        for place, kept in enumerate(self._options.kept):
            batch = batch.append_column(kept.name, kept.column([row[place] for row in cells]))
        return batch

    def empty_batch(self) -> pa.RecordBatch:
        return self._with_kept(self._encode([])[0], [])

    def make(self, documents: Documents) -> tuple[list[Rows], list[DroppedDocument]]:
        self._dropped = []
        examples, cells = self._read_all(documents)
        indices = np.flatnonzero([example is not None for example in examples])
        if len(indices) < len(examples):
            examples = [example for example in examples if example is not None]
        made = []
        reasons: dict[int, str] = {}
        has_rows = np.zeros(len(documents), bool)
        for start in range(0, len(examples), _EXAMPLES_PER_CALL):
            batch, origins, dropped = self._encode(examples[start : start + _EXAMPLES_PER_CALL])
            owners = indices[start + origins]
            has_rows[owners] = True
            reasons |= {int(indices[start + at]): reason for at, reason in dropped.items()}
            if self._options.kept:
                batch = self._with_kept(batch, [cells[index] for index in owners.tolist()])
            made.append(Rows(batch, owners))
        self._encoder.tally.kept += int(np.count_nonzero(has_rows))
        explained = {dropped.row for dropped in self._dropped}
        for index in np.flatnonzero(~has_rows).tolist():
            if (row := int(documents.rows[index])) not in explained:
                self._dropped.append(DroppedDocument(row, reasons.get(index, EMPTY)))
        return made, self._dropped

    def take_reading(self) -> FieldUsage | None:
        """Return the field usage so far, and reset the counts of chat forms."""
        if not self._tracker:
            return None
        reading = self._tracker.reading()
        self._tracker.forms.clear()
        return reading

    def sample_other_columns(self, slice_: Slice, cuts: Path) -> FieldUsage | None:
        """Of a table only the columns in use are read, so the others are seen in its first rows."""
        for piece in slice_.pieces[:_MAX_SAMPLED_PIECES] if self._tracker else ():
            if piece.file.format in ("parquet", "arrow"):
                rows = min(slice_.limit or _SAMPLED_ROWS, _SAMPLED_ROWS)
                for record in first_records(Slice((piece,)), cuts, rows):
                    with suppress(RecordError):
                        self._read(fields_of(record))
        return self.take_reading()


def count_tokens(recipe: Recipe, documents: Documents, encoder: Encoder) -> Array:
    """Return each document's tokens in all, and those of its shortest and its longest side."""
    encoder.tally = PartCounts()
    made, _ = RowMaker(recipe, encoder, ReadOptions(skip_bad=True)).make(documents)
    counts = np.zeros((len(documents), 3), np.int64)
    for batch, owners in made:
        sides = [
            np.bincount(owners, lengths, len(documents)).astype(np.int64)
            for lengths in recipe.side_lengths(batch, encoder.staged.info)
        ]
        counts += np.stack([np.sum(sides, 0), np.min(sides, 0), np.max(sides, 0)], axis=1)
    return counts
