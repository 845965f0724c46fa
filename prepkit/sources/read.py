"""Reading a slice: its records in order, in batches, with a hash of what was read."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import xxhash

from prepkit.sources.benchmarks.publishers import JOINERS
from prepkit.sources.benchmarks.synthetic import read_synthetic
from prepkit.sources.blocks import BLOCK_BYTES, MAX_BLOCK_RECORDS, RecordBlock, to_msgpack
from prepkit.sources.cuts import read_share
from prepkit.sources.formats.json_document import is_array
from prepkit.sources.formats.lines import json_lines_blocks
from prepkit.sources.formats.tables import table_blocks
from prepkit.sources.formats.warc import WARC_FORMATS
from prepkit.sources.pieces import read_piece, require_unchanged
from prepkit.sources.records import MAX_RECORD_BYTES, File, Piece, Record, Slice, too_long
from prepkit.sources.split_column import SPLIT_COLUMN, of_split

_MAX_SAMPLED_BYTES = 16 << 20
_FRAMING_BYTES = 64  # what serializing may add to a record that is just within the limit


def _as_bytes(record: Record) -> bytes:
    """Return a record's content, for the input's hash."""
    if type(record.payload) is bytes:
        return record.payload
    try:
        return to_msgpack(record.payload)
    except UnicodeEncodeError:  # as JSON it is read with care, and the fault is named
        record.payload = json.dumps(record.payload, default=str).encode()
        return record.payload


def _require_within_limit(record: Record, content: bytes) -> None:
    if len(content) > MAX_RECORD_BYTES + _FRAMING_BYTES:
        raise too_long(record.origin.describe(record.number))


@contextmanager
def _unchanged_while_read(file: File) -> Iterator[None]:
    require_unchanged(file)
    try:
        yield
    except Exception:
        require_unchanged(file)  # an edit is the better explanation of the error
        raise
    require_unchanged(file)


def _is_json_lines(file: File) -> bool:
    return file.format == "json" and not (file.form or file.records or is_array(file))


class NumberedBatch(NamedTuple):
    start: int  # its first record's position in the slice
    records: Sequence[Record]


class SliceReader:
    """Iterates over a slice's records. Of a table it reads only `columns`, if they are given."""

    def __init__(self, slice_: Slice, columns: list[str] | None, cuts: Path) -> None:
        self._slice = slice_
        self._columns = columns
        self._cuts = cuts
        self._hash = xxhash.xxh3_128()
        self.size = 0  # the bytes of the records so far
        self.lines: tuple[int, int] | None = None  # of a share's first and last record so far
        self.passed_over = Counter[str]()  # a crawl's records that are no pages, by what they are

    def _only_pages(self, records: Iterator[Record]) -> Iterator[Record]:
        for record in records:
            if isinstance(kinds := record.payload, list):
                self.passed_over.update(kinds)
            else:
                yield record

    def _records_of_piece(self, piece: Piece) -> Iterator[Record]:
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

    def _stored_records(self) -> Iterator[Record]:
        if self._slice.synthetic:
            yield from read_synthetic(self._slice.synthetic)
        for piece in self._slice.pieces:
            with _unchanged_while_read(piece.file):
                yield from self._records_of_piece(piece)

    @cached_property
    def _tracks_lines(self) -> bool:
        """Whether the slice is a share of a file in which no two records start on one line."""
        piece = next(iter(self._slice.pieces), None)
        if not (piece and piece.needs_cut) or piece.file.form or piece.file.records:
            return False
        if piece.file.split:  # its lines would count the other splits' records
            return False
        return _is_json_lines(piece.file) or piece.file.format in ("text", "conll", "parquet")

    def _gathered(self, max_records: int) -> Iterator[tuple[Sequence[Record], bytes]]:
        """Read the records one by one, and yield them in batches, each with its content."""
        stream = self._stored_records()
        if join := JOINERS.get(self._slice.document):
            stream = join(stream)
        stream = islice(stream, self._slice.limit)
        while True:
            records = []
            contents = []
            size = 0
            for record in islice(stream, max_records):
                content = _as_bytes(record)
                records.append(record)
                contents.append(content)
                size += len(content)
                if size >= BLOCK_BYTES:
                    _require_within_limit(record, content)
                    break
            if not records:
                return
            if self._tracks_lines:
                first_line = self.lines[0] if self.lines else records[0].number
                self.lines = first_line, records[-1].number
            yield records, b"".join(contents)

    def _whole_blocks(self) -> Iterator[RecordBlock] | None:
        """Return the slice as blocks, if it is one stretch of a file whose format gives them."""
        slice_ = self._slice
        if len(slice_.pieces) != 1 or slice_.limit is not None or slice_.document in JOINERS:
            return None
        (piece,) = slice_.pieces
        file = piece.file
        if piece.needs_cut or file.split or file.form:
            return None
        if file.format in ("parquet", "arrow"):
            return table_blocks(piece, self._columns)
        require_unchanged(file)  # before its first bytes are looked at
        if file.format == "json" and (piece.span or _is_json_lines(file)):
            return json_lines_blocks(piece)
        return None

    def _in_blocks(self, blocks: Iterator[RecordBlock]) -> Iterator[tuple[Sequence[Record], bytes]]:
        with _unchanged_while_read(self._slice.pieces[0].file):
            for block in blocks:
                try:
                    content = block.content()
                except UnicodeEncodeError:
                    content = b"".join(map(_as_bytes, block))
                if len(content) > MAX_RECORD_BYTES:
                    for record in block:
                        _require_within_limit(record, _as_bytes(record))
                yield block, content

    def _numbered(
        self, batches: Iterator[tuple[Sequence[Record], bytes]]
    ) -> Iterator[NumberedBatch]:
        start = 0
        for records, content in batches:
            self._hash.update(content)
            self.size += len(content)
            yield NumberedBatch(start, records)
            start += len(records)

    def batches(self) -> Iterator[NumberedBatch]:
        """Yield the records in batches, which end at the same records in any process."""
        if blocks := self._whole_blocks():
            yield from self._numbered(self._in_blocks(blocks))
        else:
            yield from self._numbered(self._gathered(MAX_BLOCK_RECORDS))

    def __iter__(self) -> Iterator[Record]:
        """Yield the records one by one, and read no further than the caller asks."""
        return (batch.records[0] for batch in self._numbered(self._gathered(1)))

    @property
    def content_hash(self) -> str:
        """The hash of the batches that have been read."""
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
    return reader.content_hash
