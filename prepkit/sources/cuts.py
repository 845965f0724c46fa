"""Cutting: sharing out a large file that can be read only from its start.

Such a file (compressed, recoded, CSV, an array or a giant row group) is first cut into compressed
blocks of whole records. Each slice is then a share of the blocks, which depends on the file alone.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from prepkit.kernels.columns import offsets_of
from prepkit.sources.formats.tables import parquet_batches, parquet_records
from prepkit.sources.pieces import read_piece, require_unchanged
from prepkit.sources.records import (
    File,
    Origin,
    Piece,
    Record,
)
from prepkit.store.commit import new_file
from prepkit.store.digest import digest

_BLOCK_BYTES = 1 << 18
_pack = msgspec.msgpack.Encoder().encode
BLOCK_SCHEMA = pa.schema([("record", pa.large_binary())])


def cut_path(folder: Path, file: File, document: str) -> Path:
    """Return where the blocks of a file are stored."""
    return folder / f"{digest(file.identity(), file.change_time, document)[:32]}.arrow"


def block_of(records: list[bytes]) -> pa.RecordBatch:
    """Return encoded records as one Arrow batch, built from buffers so as not to import pandas."""
    offsets = pa.py_buffer(offsets_of(list(map(len, records))))
    contents = pa.py_buffer(b"".join(records))
    column = pa.Array.from_buffers(pa.large_binary(), len(records), [None, offsets, contents])
    return pa.record_batch([column], schema=BLOCK_SCHEMA)


def open_blocks(path: Path) -> pa.NativeFile | None:
    """Open a file of blocks, or return None if it is lost or cut short.

    Once it is open, it can be read even if another process removes it.
    """
    try:
        source = pa.OSFile(str(path))
        pa.ipc.open_file(source)
    except (OSError, pa.ArrowInvalid):
        return None
    return source


def _entries(file: File, document: str) -> Iterator[bytes]:
    """Yield a file's records, each encoded with its unit and its number.

    An entry of a Parquet file is a batch of rows as an Arrow stream, which keeps every type.
    """
    if file.format != "parquet":
        for record in read_piece(Piece(file), document, None):
            yield _pack((record.origin.unit, record.number, record.payload))
        return
    for first_row, batch in parquet_batches(Piece(file), None):
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        yield _pack(("row", first_row, memoryview(sink.getvalue())))


def _blocks(entries: Iterator[bytes]) -> Iterator[pa.RecordBatch]:
    """Gather entries into blocks. The last may be empty."""
    pending = []
    size = 0
    for entry in entries:
        pending.append(entry)
        size += len(entry)
        if size >= _BLOCK_BYTES:
            yield block_of(pending)
            pending = []
            size = 0
    yield block_of(pending)


def write_cut(folder: Path, file: File, document: str) -> pa.NativeFile:
    """Cut a file, and open the result."""
    require_unchanged(file)
    # Compressing must not hold up decompressing, so it is light, and on a thread of its own.
    options = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", -1), use_threads=False)
    with new_file(cut_path(folder, file, document)) as path:
        with (
            pa.ipc.new_file(str(path), BLOCK_SCHEMA, options=options) as writer,
            ThreadPoolExecutor(1) as thread,
        ):
            last_write = thread.submit(lambda: None)
            for block in _blocks(_entries(file, document)):
                last_write.result()  # so that at most one block waits in memory
                last_write = thread.submit(writer.write_batch, block)
            last_write.result()
        require_unchanged(file)
        return pa.OSFile(str(path))


def _entries_of_share(folder: Path, piece: Piece, document: str) -> Iterator[tuple[str, int, Any]]:
    """Yield the unit, number and payload of each entry, after cutting the file if need be."""
    assert piece.share
    share, shares = piece.share
    stored = open_blocks(cut_path(folder, piece.file, document))
    with stored or write_cut(folder, piece.file, document) as source:
        blocks = pa.ipc.open_file(source, options=pa.ipc.IpcReadOptions(use_threads=False))
        total = blocks.num_record_batches
        for index in range(share * total // shares, (share + 1) * total // shares):
            yield from map(msgspec.msgpack.decode, blocks.get_batch(index)[0].to_pylist())


def read_share(
    folder: Path, piece: Piece, document: str, columns: list[str] | None
) -> Iterator[Record]:
    """Yield the records of a piece that is a share of a cut file."""
    entries = _entries_of_share(folder, piece, document)
    if piece.file.format == "parquet":
        batches = (
            (first_row, pa.ipc.open_stream(stream).read_next_batch())
            for _, first_row, stream in entries
        )
        yield from parquet_records(piece.file, batches, columns)
        return
    origin = Origin(piece.file.path)
    for unit, number, payload in entries:
        if unit != origin.unit:
            origin = Origin(origin.path, unit)
        yield Record(payload, origin, number)
