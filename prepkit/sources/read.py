"""Reading a slice: its records in order, parsed, with a hash of what was read."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import msgspec

from prepkit.sources.benchmarks.publishers import JOINERS
from prepkit.sources.benchmarks.synthetic import read_synthetic
from prepkit.sources.cuts import read_share
from prepkit.sources.formats.json_document import is_array
from prepkit.sources.formats.warc import WARC_FORMATS
from prepkit.sources.pieces import read_piece, require_unchanged
from prepkit.sources.records import (
    MAX_RECORD_BYTES,
    Piece,
    Record,
    Slice,
    too_long,
)
from prepkit.sources.split_column import SPLIT_COLUMN, of_split

_BATCH_BYTES, _BATCH_RECORDS = 1 << 20, 4096


_MAX_SAMPLED_BYTES = 16 << 20
_encode = msgspec.msgpack.Encoder(enc_hook=repr).encode


def _as_bytes(record: Record) -> bytes:
    try:
        return _encode(record.payload)
    except UnicodeEncodeError:  # as JSON it is read with care, and the fault is named
        record.payload = json.dumps(record.payload, default=str).encode()
        return record.payload


class Batch(NamedTuple):
    start: int  # its first record's position in the slice
    records: list[Record]


class SliceReader:
    """Iterates over a slice's records."""

    def __init__(self, slice_: Slice, columns: list[str] | None, cuts: Path) -> None:
        self._slice, self._columns, self._cuts = slice_, columns, cuts
        self._hash, self.size = hashlib.sha256(), 0  # of the records so far
        self.lines: tuple[int, int] | None = None  # of a share's first and last record so far
        self.passed_over = Counter[str]()  # a crawl's records that are no pages, by what they are

    def _only_pages(self, records: Iterator[Record]) -> Iterator[Record]:
        for record in records:
            if isinstance(kinds := record.payload, list):
                self.passed_over.update(kinds)
            else:
                yield record

    def _of_piece(self, piece: Piece) -> Iterator[Record]:
        columns = self._columns
        if piece.file.split and columns and SPLIT_COLUMN not in columns:
            columns = [*columns, SPLIT_COLUMN]
        if piece.needs_cut:
            records = read_share(self._cuts, piece, self._slice.document, columns)
        else:
            records = read_piece(piece, self._slice.document, columns)
        if piece.file.format in WARC_FORMATS:
            records = self._only_pages(records)
        return of_split(records, piece.file.split) if piece.file.split else records

    def _raw(self) -> Iterator[Record]:
        if self._slice.synthetic:
            yield from read_synthetic(self._slice.synthetic)
        for piece in self._slice.pieces:
            require_unchanged(piece.file)
            try:
                yield from self._of_piece(piece)
            except Exception:
                require_unchanged(piece.file)  # the better explanation, where it holds
                raise
            require_unchanged(piece.file)

    @cached_property
    def _is_by_line(self) -> bool:
        """Whether it is a share of a file in which no two records start on one line."""
        piece = next(iter(self._slice.pieces), None)
        if not (piece and piece.needs_cut) or piece.file.form or piece.file.records:
            return False
        if piece.file.split:  # its lines would count the other splits' records
            return False
        is_json_lines = piece.file.format == "json" and not is_array(piece.file)
        return is_json_lines or piece.file.format in ("text", "conll", "parquet")

    def _records(self) -> Iterator[Record]:
        join = JOINERS.get(self._slice.document)
        return islice(join(self._raw()) if join else self._raw(), self._slice.limit)

    def batches(self, most: int = _BATCH_RECORDS) -> Iterator[Batch]:
        """Their ends depend on the records alone, so any process finds the same."""
        stream, start = self._records(), 0
        while True:
            records, contents, size = list[Record](), list[bytes](), 0
            for record in islice(stream, most):
                payload = record.payload
                content = payload if type(payload) is bytes else _as_bytes(record)
                records.append(record)
                contents.append(content)
                size += len(content)
                if size >= _BATCH_BYTES:
                    if len(content) > MAX_RECORD_BYTES + 64:
                        raise too_long(record.origin.describe(record.number))
                    break
            if not records:
                return
            self._hash.update(b"".join(contents))
            self.size += size
            if self._is_by_line:
                self.lines = self.lines[0] if self.lines else records[0].number, records[-1].number
            yield Batch(start, records)
            start += len(records)

    def __iter__(self) -> Iterator[Record]:
        """It reads no further than it is asked to."""
        return (batch.records[0] for batch in self.batches(most=1))

    @property
    def sha256(self) -> str:
        return self._hash.hexdigest()


def first_records(slice_: Slice, cuts: Path, count: int) -> list[Record]:
    """Return a slice's first records with all their columns, or fewer if they are very large."""
    reader = SliceReader(slice_, None, cuts)
    records = []
    for record in islice(reader, count):
        records.append(record)
        if reader.size > _MAX_SAMPLED_BYTES:
            break
    return records


def content_hash(slice_: Slice, columns: list[str] | None, cuts: Path) -> str:
    """Return what a receipt would record as the hash of a slice's input."""
    reader = SliceReader(slice_, columns, cuts)
    for _ in reader.batches():
        pass
    return reader.sha256
