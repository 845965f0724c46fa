"""Rewriting a slice's documents, and the file that stores the result.

The file is a list of compressed blocks, of which the last is its receipt. It is never a pickle,
because other users can write where it lies.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Struct
from msgspec.structs import replace

from prepkit.errors import NotReadyError, RecordError
from prepkit.sources.cuts import BLOCK_SCHEMA, block_of, open_blocks
from prepkit.sources.documents import (
    DocumentReader,
    Documents,
    Omitted,
    SourceReceipt,
    bad_record,
)
from prepkit.sources.read import SliceReader, first_records
from prepkit.sources.records import Fields, Origin, Record, Slice
from prepkit.store.cleaning import Cleaning
from prepkit.store.commit import new_file
from prepkit.store.network import refresh

_BLOCK_BYTES = 1 << 20
_BLOCK_DOCUMENTS = 4096


class Rewriter:
    """A rewrite that is ready to run."""

    def __call__(self, fields: Fields) -> list[Fields] | Omitted:
        """Return the documents that one becomes, or why there is none. Raises RecordError."""
        raise NotImplementedError

    def opened_files(self) -> dict[str, str]:
        """Return the files that it has read, each with its version."""
        return {}

    def cleaning(self) -> dict[str, Cleaning]:
        """Return what it has changed in the texts."""
        return {}


class OpaqueValue:
    """The text of a value that no file format holds. It can be a kept column, but no text."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def _as_builtin(value: Any) -> Any:
    """Return what msgpack can store for a value that a user's function has made."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # numpy's and torch's arrays and numbers
        return value.tolist()
    if isinstance(value, str):
        return str.__str__(value)  # its text, whatever the subclass would print
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value)
    if hasattr(value, "isoformat"):
        return value.isoformat()
    return msgspec.msgpack.Ext(1, str(value).encode(errors="replace"))


_pack = msgspec.msgpack.Encoder(enc_hook=_as_builtin).encode
_unpack = msgspec.msgpack.Decoder(ext_hook=lambda _, text: OpaqueValue(str(text, "utf-8"))).decode


def packed(payload: object) -> bytes:
    """Encode a document's fields, the reason that it was omitted, or what is wrong with it."""
    try:
        return _pack(payload)
    except (UnicodeEncodeError, OverflowError):
        # JSON holds half a surrogate pair or a huge number, and its reader names such a fault.
        if isinstance(payload, str):
            return _pack(payload.encode(errors="backslashreplace").decode())
        as_json = json.dumps(
            payload,
            default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value),
        )
        return _pack(as_json.encode())
    except RecursionError:
        return _pack("it is nested too deeply, or holds itself")


def unpacked(data: bytes) -> Any:
    """Decode what `packed` made."""
    payload = _unpack(data)
    return Omitted(*payload) if type(payload) is list else payload


def rewrite_record(record: Record, content: Any, rewriter: Rewriter, skip_bad: bool) -> list[bytes]:
    """Return the packed payloads of what one document becomes. There is always at least one."""
    if isinstance(content, Omitted):
        return [packed(content)]
    try:
        if isinstance(content, RecordError):
            raise content
        results = rewriter(content)
        return [packed(results)] if isinstance(results, Omitted) else list(map(packed, results))
    except RecordError as error:
        bad_record(record, error, skip_bad=skip_bad)
        return [packed(str(error))]


class RewriteReceipt(Struct, frozen=True):
    """What went into a rewrite of a slice, and what came out."""

    source: SourceReceipt
    documents_in: int
    documents_out: int
    bytes_out: int


class _Block(Struct):
    """Stored documents that are compressed together. A record's are never in two blocks."""

    origins: list[tuple[str, str, int, str]] = []  # path, unit, start and advice
    # For each document: its origin above, its number there, and its record's position.
    locations: list[tuple[int, int, int]] = msgspec.field(default_factory=list, name="places")
    payloads: list[bytes] = []

    @property
    def last_position(self) -> int:
        return self.locations[-1][2]

    def add(self, record: Record, position: int, payloads: list[bytes]) -> None:
        """Add the documents that were made of the record at a position of the slice."""
        origin = record.origin
        described = origin.path, origin.unit, origin.start, origin.advice
        if self.origins[-1:] != [described]:
            self.origins.append(described)
        self.locations += [(len(self.origins) - 1, record.number, position)] * len(payloads)
        self.payloads += payloads


def _blocks(batches: Iterable[Documents], rewriter: Rewriter, skip_bad: bool) -> Iterator[_Block]:
    block = _Block()
    size = 0
    for documents in batches:
        positions = documents.positions.tolist()
        for record, content, position in zip(
            documents.records, documents.contents, positions, strict=True
        ):
            is_full = size >= _BLOCK_BYTES or len(block.payloads) >= _BLOCK_DOCUMENTS
            if is_full and position != block.last_position:
                yield block
                block = _Block()
                size = 0
            payloads = rewrite_record(record, content, rewriter, skip_bad)
            block.add(record, position, payloads)
            size += sum(map(len, payloads))
    if block.payloads:
        yield block


def write_rewritten(path: Path, reader: DocumentReader, rewriter: Rewriter, skip_bad: bool) -> None:
    """Rewrite all the documents of a reader, and store the results with their receipt."""
    documents_in = 0
    documents_out = 0
    bytes_out = 0

    def counted_batches() -> Iterator[Documents]:
        nonlocal documents_in
        for documents in reader.batches():
            documents_in += len(documents)
            yield documents

    options = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", -1), use_threads=False)
    with (
        new_file(path) as draft,
        pa.ipc.new_file(str(draft), BLOCK_SCHEMA, options=options) as file,
    ):
        for block in _blocks(counted_batches(), rewriter, skip_bad):
            documents_out += len(block.payloads)
            bytes_out += sum(map(len, block.payloads))
            file.write_batch(block_of([msgspec.msgpack.encode(block)]))
        source = reader.receipt()
        source = replace(
            source,
            opened_files=source.opened_files | rewriter.opened_files(),
            cleaning=source.cleaning | rewriter.cleaning(),
        )
        receipt = RewriteReceipt(source, documents_in, documents_out, bytes_out)
        file.write_batch(block_of([msgspec.json.encode(receipt)]))


def _open(source: pa.NativeFile) -> Any:
    return pa.ipc.open_file(source, options=pa.ipc.IpcReadOptions(use_threads=False))


def _content(blocks: Any, index: int) -> bytes:
    """Return the bytes of a block, which is a batch with one row and one column."""
    content: bytes = blocks.get_batch(index)[0][0].as_py()
    return content


def _receipt_in(blocks: Any) -> RewriteReceipt:
    return msgspec.json.decode(_content(blocks, blocks.num_record_batches - 1), type=RewriteReceipt)


def rewrite_receipt(path: Path) -> RewriteReceipt | None:
    """Return the receipt of stored documents, or None if they are lost or cut short."""
    source = open_blocks(path)
    if source is None:
        return None
    with source:
        return _receipt_in(_open(source))


class RewrittenDocuments:
    """Reads stored documents. With `original_columns`, it reads the source beside them."""

    def __init__(
        self, path: Path, slice_: Slice, cuts: Path, original_columns: list[str] | None = None
    ) -> None:
        self._path = path
        self._slice = slice_
        self._cuts = cuts
        self._original_columns = original_columns
        self._receipt: RewriteReceipt | None = None

    @cached_property
    def _count_earlier(self) -> Callable[[], int]:
        """What counts the lines before the slice. Only its first piece can start inside a file."""
        return first_records(self._slice, self._cuts, 1)[0].origin.count_earlier

    def _origin(self, path: str, unit: str, start: int, advice: str) -> Origin:
        if start == 0:
            return Origin(path, unit, advice=advice)
        return Origin(path, unit, start, lambda: self._count_earlier(), advice)

    def _blocks(self) -> Iterator[_Block]:
        source = open_blocks(self._path)
        if source is None:  # a network file system may not show it yet
            refresh(self._path)
            source = open_blocks(self._path)
        if source is None:
            raise NotReadyError(f"{self._path} is not there, or is cut short.")
        with source:
            blocks = _open(source)
            self._receipt = _receipt_in(blocks)
            for index in range(blocks.num_record_batches - 1):
                yield msgspec.msgpack.decode(_content(blocks, index), type=_Block)

    def batches(self) -> Iterator[Documents]:
        reader = SliceReader(self._slice, self._original_columns, self._cuts)
        source = (record for batch in reader.batches() for record in batch.records)
        start = 0
        for block in self._blocks():
            origins = [self._origin(*origin) for origin in block.origins]
            records = [
                Record(unpacked(payload), origins[origin], number)
                for payload, (origin, number, _) in zip(
                    block.payloads, block.locations, strict=True
                )
            ]
            positions = np.array([position for *_, position in block.locations])
            # Each document's number among those of its record.
            pieces = np.arange(len(records)) - positions.searchsorted(positions)
            originals = None
            if self._original_columns:
                block_records = [next(source) for _ in range(positions[-1] - positions[0] + 1)]
                originals = [block_records[index] for index in (positions - positions[0]).tolist()]
            yield Documents(start + np.arange(len(records)), positions, pieces, records, originals)
            start += len(records)

    def receipt(self) -> SourceReceipt:
        assert self._receipt
        return self._receipt.source
