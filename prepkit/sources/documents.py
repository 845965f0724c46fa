"""Documents: a slice's records, as they were read or as a rewrite has left them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from msgspec import Struct

from prepkit.errors import RecordError, SkippableError
from prepkit.kernels.columns import Array
from prepkit.sources.blocks import TableBlock
from prepkit.sources.fields.columns import FieldColumns
from prepkit.sources.fields.kept import KeptColumn
from prepkit.sources.fields.lookup import NoColumnError, has_column
from prepkit.sources.fields.parsing import fields_of, fields_of_all
from prepkit.sources.fields.usage import KEPT, Roles
from prepkit.sources.read import SliceReader
from prepkit.sources.records import Fields, Record, Slice
from prepkit.store.cleaning import Cleaning

MALFORMED = "malformed"  # as a reason for dropping


class ReadOptions(Struct, frozen=True, omit_defaults=True):
    """How a split's records are read, beyond what its recipe says."""

    skip_bad: bool = False
    kept: tuple[KeptColumn, ...] = ()
    other_roles: Roles = ()  # the fields that steps and the splitting use

    @property
    def roles(self) -> Roles:
        return (*self.other_roles, *((column.name, KEPT) for column in self.kept))

    def columns(self, of_recipe: list[str]) -> list[str] | None:
        """Return the columns to read of a table, or None for all."""
        return [*of_recipe, *(name for name, _ in self.roles)] if of_recipe else None


class Omitted(NamedTuple):
    """What stands for a record of which a rewrite left nothing."""

    reason: str
    because: str


Content = Fields | RecordError | Omitted


def cause_of(error: RecordError) -> str:
    """Return an error's text with one full stop at its end."""
    return f"{str(error).removesuffix('.')}."


def bad_record(record: Record, error: RecordError, *, skip_bad: bool) -> str:
    """Return what to say of a bad record that is skipped. Without `skip_bad`, raise it."""
    where = record.origin.describe(record.number, quickly=skip_bad)
    message = f"{where}: {cause_of(error)}"
    if isinstance(error, NoColumnError) and record.origin.advice:
        message += f" {record.origin.advice}"
    if not skip_bad:
        raise SkippableError(message) from error
    return message


def _content_of(record: Record) -> Content:
    if isinstance(record.payload, Omitted):
        return record.payload
    try:
        return fields_of(record)
    except RecordError as error:
        return error


@dataclass
class Documents:
    """A batch of documents. The pieces of one record are never in two batches."""

    rows: Array  # among the slice's documents
    positions: Array  # of their records, among the slice's
    pieces: Array  # 0, but for the further documents that a rewrite made of a record
    records: Sequence[Record]
    originals: list[Record] | None = None  # as they were before any rewrite, if asked for

    @classmethod
    def of(cls, records: Sequence[Record], start: int = 0) -> "Documents":
        """Return a document for each record. `start` is the first one's position in its slice."""
        rows = np.arange(start, start + len(records))
        return cls(rows, rows, np.zeros(len(records), np.int64), records)

    def __len__(self) -> int:
        return len(self.records)

    @cached_property
    def clean_fields(self) -> list[Fields] | None:
        """Every document's fields, if all are objects whose texts are valid Unicode."""
        return fields_of_all(self.records)

    def columns(self) -> FieldColumns | None:
        """Return the fields by column, if all are clean and every document has the same ones."""
        block = self.records
        # Fields that have been handed out may have been edited since the table was read.
        if isinstance(block, TableBlock) and block.is_untouched and not self._is_parsed:
            return FieldColumns(block.columns)
        return FieldColumns.of_records(self.clean_fields) if self.clean_fields else None

    @property
    def _is_parsed(self) -> bool:
        return "clean_fields" in vars(self)

    @cached_property
    def contents(self) -> list[Content]:
        """Each document's fields, or why it has none."""
        return list(self.clean_fields or map(_content_of, self.records))

    def take(self, indices: Array) -> "Documents":
        """Return some of the documents, given in order. What has been parsed stays so."""
        if len(indices) == len(self):
            return self
        index_list = indices.tolist()

        def chosen(values: list[Any]) -> list[Any]:
            return [values[index] for index in index_list]

        taken = Documents(
            self.rows[indices],
            self.positions[indices],
            self.pieces[indices],
            chosen(list(self.records)),
            self.originals and chosen(self.originals),
        )
        for name in ("clean_fields", "contents"):
            if values := vars(self).get(name):
                vars(taken)[name] = chosen(values)
        return taken

    @cached_property
    def _original_fields(self) -> dict[int, Fields]:
        return {}

    def original(self, index: int) -> Fields:
        """Return the fields of a document's record, as the source has them."""
        if self.originals is None:
            content = self.contents[index]
            return content if isinstance(content, dict) else {}
        position = int(self.positions[index])
        if position not in self._original_fields:
            self._original_fields[position] = fields_of(self.originals[index])
        return self._original_fields[position]

    def holder_of(self, index: int, column: str) -> Fields:
        """Return a document's fields, or its record's where a rewrite has left the column out."""
        fields = self.contents[index]
        assert isinstance(fields, dict)
        if self.originals is None or has_column(fields, column):
            return fields
        return self.original(index)


class SourceReceipt(Struct, frozen=True):
    """What was read to make a slice's documents."""

    input_sha256: str
    records: int
    lines: tuple[int, int] | None = None  # of a share of a cut file: its first and last record's
    opened_files: dict[str, str] = {}  # those that rewrites have read, each with its version
    passed_over: dict[str, int] = {}
    cleaning: dict[str, Cleaning] = {}  # what rewrites have changed


class DocumentReader(Protocol):
    """Reads a slice's documents, from its source or from what a rewrite has stored."""

    def batches(self) -> Iterator[Documents]: ...

    def receipt(self) -> SourceReceipt:
        """Say what was read, once every batch has been."""


class SourceDocuments:
    """Reads a slice's records as documents, one for one."""

    def __init__(self, slice_: Slice, columns: list[str] | None, cuts: Path) -> None:
        self._reader = SliceReader(slice_, columns, cuts)
        self._records = 0

    def batches(self) -> Iterator[Documents]:
        for start, records in self._reader.batches():
            self._records += len(records)
            yield Documents.of(records, start)

    def receipt(self) -> SourceReceipt:
        reader = self._reader
        return SourceReceipt(
            reader.content_hash, self._records, reader.lines, passed_over=reader.passed_over
        )
