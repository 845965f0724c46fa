"""Turning documents into rows, a batch at a time."""

from collections.abc import Sequence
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


class RowsOfDocuments(NamedTuple):
    batch: pa.RecordBatch
    documents: Array  # each row's, as an index into those that were given


class _Examples(NamedTuple):
    """What a recipe has read of a batch of documents."""

    examples: Sequence[Any]
    documents: Array  # each example's, as an index into the batch
    kept_cells: list[list[Any]]  # for each kept column, a cell for every document


def _without_blanks(examples: list[Any], kept_cells: list[list[Any]]) -> _Examples:
    """Leave out the documents that gave None in place of an example."""
    present = [example for example in examples if example is not None]
    if len(present) == len(examples):
        return _Examples(examples, np.arange(len(examples)), kept_cells)
    documents = np.flatnonzero([example is not None for example in examples])
    return _Examples(present, documents, kept_cells)


class RowMaker:
    """Makes a recipe's rows. Every document that it is given gives a row, or is dropped."""

    def __init__(
        self, recipe: Recipe, encoder: Encoder, options: ReadOptions, *, tracks_fields: bool = False
    ) -> None:
        self._recipe = recipe
        self._encoder = encoder
        self._options = options
        self._tracker = FieldTracker(options.roles) if tracks_fields else None
        self._read = recipe.accounted(self._tracker) if self._tracker else recipe.read
        self._dropped: list[DroppedDocument] = []

    def _read_by_column(self, documents: Documents) -> _Examples | None:
        """Read a batch with no visit to each record, if the recipe and the records allow it."""
        columns = documents.columns() if self._recipe.reads_columns else None
        if not columns or any(kept.name not in columns for kept in self._options.kept):
            return None
        examples = self._recipe.read_columns(columns)
        if examples is None:
            return None
        cells = [list(map(kept.converted, columns[kept.name])) for kept in self._options.kept]
        if self._tracker:
            self._tracker.account_columns(columns, self._recipe.roles)
        return _Examples(examples, np.arange(len(documents)), cells)

    def _read_by_record(self, documents: Documents) -> _Examples | None:
        """Read a batch in which every record could be parsed."""
        if not documents.clean_fields:
            return None
        cells = [
            [kept.cell(documents.holder_of(index, kept.name)) for index in range(len(documents))]
            for kept in self._options.kept
        ]
        return _without_blanks(self._recipe.read_all(documents.clean_fields, self._tracker), cells)

    def _read_with_care(self, documents: Documents) -> _Examples:
        """Read a batch that may have bad records, and drop or report each of those."""
        examples: list[Any] = [None] * len(documents)
        cells: list[list[Any]] = [[None] * len(documents) for _ in self._options.kept]
        for index, content in enumerate(documents.contents):
            row = int(documents.rows[index])
            try:
                if isinstance(content, RecordError):
                    raise content
                if isinstance(content, Omitted):
                    self._dropped.append(DroppedDocument(row, *content))
                    continue
                for kept, column in zip(self._options.kept, cells, strict=True):
                    column[index] = kept.cell(documents.holder_of(index, kept.name))
                examples[index] = self._read(content)
            except RecordError as error:
                record = documents.records[index]
                message = bad_record(record, error, skip_bad=self._options.skip_bad)
                self._dropped.append(DroppedDocument(row, MALFORMED, cause_of(error), message))
        return _without_blanks(examples, cells)

    def _read_all(self, documents: Documents) -> _Examples:
        """Read a batch in the quickest way that its records allow."""
        try:
            if read := self._read_by_column(documents) or self._read_by_record(documents):
                return read
        except RecordError:
            self.take_field_usage()  # or the records before the bad one would be counted twice
        return self._read_with_care(documents)

    def _encode(self, examples: Sequence[Any]) -> tuple[pa.RecordBatch, Array, dict[int, str]]:
        """Return the rows, each row's example, and the reason for each example that gave none."""
        tokenizer = self._encoder.staged.info
        encoded = self._recipe.encode(examples, self._encoder)  # type: ignore[arg-type]
        batch = encoded.batch(self._recipe.columns(tokenizer), tokenizer)
        return batch, np.asarray(encoded.origins, np.int64), encoded.dropped

    def _with_kept(
        self, batch: pa.RecordBatch, kept_cells: list[list[Any]], owners: Array
    ) -> pa.RecordBatch:
        """Append the kept columns to rows whose documents are `owners`."""
        for kept, cells in zip(self._options.kept, kept_cells, strict=True):
            column = kept.column([cells[index] for index in owners.tolist()])
            batch = batch.append_column(kept.name, column)
        return batch

    def empty_batch(self) -> pa.RecordBatch:
        """Return no rows, with the columns that all rows have."""
        batch, owners, _ = self._encode([])
        return self._with_kept(batch, [[] for _ in self._options.kept], owners)

    def make(self, documents: Documents) -> tuple[list[RowsOfDocuments], list[DroppedDocument]]:
        """Return the rows of a batch of documents, and the documents that gave none."""
        self._dropped = []
        examples, document_of, kept_cells = self._read_all(documents)
        batches = []
        reasons: dict[int, str] = {}
        has_rows = np.zeros(len(documents), bool)
        for start in range(0, len(examples), _EXAMPLES_PER_CALL):
            batch, origins, dropped = self._encode(examples[start : start + _EXAMPLES_PER_CALL])
            owners = document_of[start + origins]
            has_rows[owners] = True
            for index, reason in dropped.items():
                reasons[int(document_of[start + index])] = reason
            batches.append(RowsOfDocuments(self._with_kept(batch, kept_cells, owners), owners))
        self._encoder.tally.kept += int(np.count_nonzero(has_rows))
        explained = {dropped.row for dropped in self._dropped}
        for index in np.flatnonzero(~has_rows).tolist():
            row = int(documents.rows[index])
            if row not in explained:
                self._dropped.append(DroppedDocument(row, reasons.get(index, EMPTY)))
        return batches, self._dropped

    def take_field_usage(self) -> FieldUsage | None:
        """Return the field usage so far, and reset the counts of chat forms."""
        if not self._tracker:
            return None
        usage = self._tracker.reading()
        self._tracker.forms.clear()
        return usage

    def sample_other_columns(self, slice_: Slice, cuts: Path) -> FieldUsage | None:
        """Return the field usage of tables' first rows, as their unused columns are not read."""
        if not self._tracker:
            return None
        for piece in slice_.pieces[:_MAX_SAMPLED_PIECES]:
            if piece.file.format in ("parquet", "arrow"):
                rows = min(slice_.limit or _SAMPLED_ROWS, _SAMPLED_ROWS)
                for record in first_records(Slice((piece,)), cuts, rows):
                    with suppress(RecordError):
                        self._read(fields_of(record))
        return self.take_field_usage()


def count_tokens(recipe: Recipe, documents: Documents, encoder: Encoder) -> Array:
    """Return each document's tokens in all, and those of its shortest and its longest side."""
    encoder.tally = PartCounts()
    batches, _ = RowMaker(recipe, encoder, ReadOptions(skip_bad=True)).make(documents)
    counts = np.zeros((len(documents), 3), np.int64)
    for batch, owners in batches:
        sides = [
            np.bincount(owners, lengths, len(documents)).astype(np.int64)
            for lengths in recipe.side_lengths(batch, encoder.staged.info)
        ]
        counts += np.stack([np.sum(sides, 0), np.min(sides, 0), np.max(sides, 0)], axis=1)
    return counts
