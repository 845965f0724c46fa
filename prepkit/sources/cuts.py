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
    return folder / f"{digest(file.identity(), file.change_time, document)[:32]}.arrow"


def block_of(records: list[bytes]) -> pa.RecordBatch:
    buffers = map(pa.py_buffer, (offsets_of(list(map(len, records))), b"".join(records)))
    column = pa.Array.from_buffers(pa.large_binary(), len(records), [None, *buffers])
    return pa.record_batch([column], schema=BLOCK_SCHEMA)


def open_blocks(path: Path) -> pa.NativeFile | None:
    """None if it is lost or cut short. Once open, it can be read whoever removes it."""
    try:
        source = pa.OSFile(str(path))
        pa.ipc.open_file(source)
    except (OSError, pa.ArrowInvalid):
        return None
    return source


def _entries(file: File, document: str) -> Iterator[bytes]:
    """Records; or of a Parquet file, batches of rows as Arrow streams, which keep every type."""
    if file.format != "parquet":
        records = read_piece(Piece(file), document, None)
        yield from (_pack((r.origin.unit, r.number, r.payload)) for r in records)
        return
    for first, batch in parquet_batches(Piece(file), None):
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batch.schema) as writer:
            writer.write_batch(batch)
        yield _pack(("row", first, memoryview(sink.getvalue())))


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
            pending, size, written = list[bytes](), 0, thread.submit(int)
            for entry in _entries(file, document):
                pending.append(entry)
                if (size := size + len(entry)) >= _BLOCK_BYTES:
                    written.result()
                    written = thread.submit(writer.write_batch, block_of(pending))
                    pending, size = [], 0
            written.result()
            writer.write_batch(block_of(pending))
        require_unchanged(file)
        return pa.OSFile(str(path))


def _entries_of_share(folder: Path, piece: Piece, document: str) -> Iterator[tuple[str, int, Any]]:
    assert piece.share
    share, shares = piece.share
    found = open_blocks(cut_path(folder, piece.file, document))
    with found or write_cut(folder, piece.file, document) as source:
        blocks = pa.ipc.open_file(source, options=pa.ipc.IpcReadOptions(use_threads=False))
        total = blocks.num_record_batches
        for index in range(share * total // shares, (share + 1) * total // shares):
            yield from map(msgspec.msgpack.decode, blocks.get_batch(index)[0].to_pylist())


def read_share(
    folder: Path, piece: Piece, document: str, columns: list[str] | None
) -> Iterator[Record]:
    entries, origin = _entries_of_share(folder, piece, document), Origin(piece.file.path)
    if piece.file.format == "parquet":
        batches = ((first, pa.ipc.open_stream(own).read_next_batch()) for _, first, own in entries)
        yield from parquet_records(piece.file, batches, columns)
        return
    for unit, number, payload in entries:
        origin = origin if origin.unit == unit else Origin(origin.path, unit)
        yield Record(payload, origin, number)
