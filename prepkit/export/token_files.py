"""Formats that hold documents' ids alone, end to end: Megatron's, nanotron's and OLMo-core's."""

import gzip
import json
import struct
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from prepkit.kernels.columns import Array, offsets_of
from prepkit.loading.mapped_columns import MappedColumn
from prepkit.loading.order import permute
from prepkit.loading.views import View
from prepkit.store.commit import new_file

_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_TYPE_CODES = {"<u2": 8, "<i4": 4}
_MEGATRON_UINT16_LIMIT = 65_500  # of a vocabulary's size
_DOCUMENTS_PER_BATCH = 1 << 16
_TOKENS_PER_READ = 1 << 25
_INDICES_PER_WRITE = 1 << 20


class TokenShard(NamedTuple):
    """Consecutive documents of a split, which go into one file."""

    view: View
    documents: range  # their positions in the split, or in its shuffle if there is a seed
    tokens: int
    seed: int | None = None
    tokenizer: str = ""  # the name or the folder by which a trainer loads the tokenizer


def shards_of(view: View, shard_tokens: int | None) -> list[TokenShard]:
    """Divide a split. A shard starts with each document that holds a multiple of `shard_tokens`."""
    stored = view.stored
    starts = {0}
    if shard_tokens:
        starts.update(map(stored.row_at, range(shard_tokens, stored.info.tokens, shard_tokens)))
    return [
        TokenShard(view, range(start, stop), stored.token_at_row(stop) - stored.token_at_row(start))
        for start, stop in pairwise([*sorted(starts), stored.info.rows])
    ]


def _shuffled_rows(view: View, positions: range, seed: int) -> Iterator[Array]:
    """Yield, in batches, the rows that a shuffle of the split puts at these positions."""
    for start in range(positions.start, positions.stop, _DOCUMENTS_PER_BATCH):
        batch = np.arange(start, min(start + _DOCUMENTS_PER_BATCH, positions.stop))
        yield permute(batch, view.stored.info.rows, seed, epoch=0)


def shuffled_shards_of(view: View, shard_tokens: int | None, seed: int) -> list[TokenShard]:
    """Divide a split as `shards_of` does, after a shuffle of all its documents."""
    info = view.stored.info
    size = shard_tokens or info.tokens + 1
    first_tokens = {0: 0}  # by each shard's first document, the tokens before it
    documents_before = 0
    tokens_before = 0
    for rows in _shuffled_rows(view, range(info.rows), seed):
        offsets = tokens_before + offsets_of(view.stored.lengths[rows])
        holds_multiple = (offsets[1:] - 1) // size > (offsets[:-1] - 1) // size
        for index in np.flatnonzero(holds_multiple).tolist():
            first_tokens[documents_before + index] = int(offsets[index])
        documents_before += len(rows)
        tokens_before = int(offsets[-1])
    edges = [*first_tokens.items(), (info.rows, info.tokens)]
    return [
        TokenShard(view, range(start, stop), stop_token - start_token, seed)
        for (start, start_token), (stop, stop_token) in pairwise(edges)
    ]


def _write_shuffled_ids(shard: TokenShard, seed: int, path: Path, dtype: str) -> list[Array]:
    stored = shard.view.stored
    lengths = []
    with path.open("wb") as file:
        for batch in _shuffled_rows(shard.view, shard.documents, seed):
            lengths.append(stored.lengths[batch])
            read_of_row = offsets_of(lengths[-1])[:-1] // _TOKENS_PER_READ
            for rows in np.split(batch, np.flatnonzero(np.diff(read_of_row)) + 1):
                ascending = np.sort(rows)  # so that each part is opened once
                documents = stored.cells(ascending, "input_ids")["input_ids"]
                order = np.searchsorted(ascending, rows)
                ids = np.concatenate([documents[index] for index in order])
                file.write(ids.astype(dtype, copy=False).data)
    return lengths


def _write_ids(shard: TokenShard, path: Path, dtype: str) -> list[Array]:
    """Write a shard's ids end to end, and return its documents' lengths, in batches."""
    if shard.seed is not None:
        return _write_shuffled_ids(shard, shard.seed, path, dtype)
    stored = shard.view.stored
    rows = shard.documents
    lengths = []
    # The batches start with the part that holds the shard's first row.
    batch_start = stored.part_at(rows.start)[1] if rows.start else 0
    with path.open("wb") as file:
        for batch in stored.record_batches(rows.start):
            if batch_start >= rows.stop:
                break
            column = MappedColumn(batch["input_ids"])
            first_row = max(rows.start - batch_start, 0)
            offsets = column.levels[0][first_row : rows.stop - batch_start + 1]
            if len(offsets):
                file.write(column.values[offsets[0] : offsets[-1]].astype(dtype, copy=False).data)
                lengths.append(np.diff(offsets).astype(np.int32))
            batch_start += batch.num_rows
    return lengths


def _token_offsets(lengths: list[Array]) -> Iterator[Array]:
    """Yield for each batch of lengths where its documents start in the file, and where it ends."""
    tokens_before = 0
    for batch in lengths:
        offsets = tokens_before + offsets_of(batch)
        yield offsets
        tokens_before = offsets[-1]


def write_megatron_index(file: BinaryIO, lengths: list[Array], dtype: str) -> None:
    """Write an .idx file in which each document is one sequence. `lengths` come in batches."""
    count = sum(map(len, lengths))
    version = 1
    header = struct.pack("<QBQQ", version, _MEGATRON_TYPE_CODES[dtype], count, count + 1)
    file.write(_MEGATRON_MAGIC + header)
    for batch in lengths:
        file.write(batch.astype("<i4").data)
    for offsets in _token_offsets(lengths):
        file.write((offsets[:-1] * np.dtype(dtype).itemsize).astype("<i8").data)
    for start in range(0, count + 1, _INDICES_PER_WRITE):  # each document's first sequence
        file.write(np.arange(start, min(start + _INDICES_PER_WRITE, count + 1), dtype="<i8").data)


def _write_megatron(shard: TokenShard, data: Path, index: Path) -> None:
    dtype = "<u2" if shard.view.manifest.tokenizer.vocab_size < _MEGATRON_UINT16_LIMIT else "<i4"
    with new_file(index) as new_index, new_file(data) as new_data:
        lengths = _write_ids(shard, new_data, dtype)
        with new_index.open("wb") as file:
            write_megatron_index(file, lengths, dtype)
        index.unlink(missing_ok=True)  # a kill must not leave an old index beside new ids


def _bytes_per_id(shard: TokenShard) -> int:
    return 2 if shard.view.manifest.tokenizer.vocab_size <= 1 << 16 else 4


def _write_nanotron(shard: TokenShard, data: Path, index: Path, metadata: Path) -> None:
    id_bytes = _bytes_per_id(shard)
    with (
        new_file(metadata) as new_metadata,
        new_file(index) as new_index,
        new_file(data) as new_data,
    ):
        lengths = _write_ids(shard, new_data, f"<u{id_bytes}")
        with new_index.open("wb") as file:
            for offsets in _token_offsets(lengths):
                file.write(offsets[1:].astype("<u8").data)
        new_metadata.write_text(f"{shard.tokenizer}|{id_bytes}\n{shard.tokens}\n", "utf-8")
        index.unlink(missing_ok=True)


def _write_olmo(shard: TokenShard, data: Path, index: Path) -> None:
    # OLMo-core's .npy files have no header, so it takes their type from the vocabulary's size.
    id_bytes = 1 if shard.view.manifest.tokenizer.vocab_size <= 1 << 8 else _bytes_per_id(shard)
    with new_file(index) as new_index, new_file(data) as new_data:
        lengths = _write_ids(shard, new_data, f"<u{id_bytes}")
        with (
            new_index.open("wb") as raw,
            gzip.GzipFile(filename="", mode="wb", compresslevel=1, fileobj=raw, mtime=0) as file,
        ):
            for offsets in _token_offsets(lengths):
                file.write(b"".join(b"%d,%d\n" % ends for ends in pairwise(offsets.tolist())))
        index.unlink(missing_ok=True)


def olmo_config(shard: TokenShard) -> str:
    """Return the JSON of an OLMo-core TokenizerConfig that finds every document.

    Given a BOS id, it would end a document only where that id follows the end token.
    """
    tokenizer = shard.view.manifest.tokenizer
    config = {
        "vocab_size": tokenizer.vocab_size,
        "eos_token_id": tokenizer.end_id,
        "pad_token_id": tokenizer.pad_id,
        "bos_token_id": None,
        "identifier": shard.tokenizer,
    }
    return json.dumps(config, indent=2) + "\n"


WRITERS: dict[str, Callable[..., None]] = {
    "megatron": _write_megatron,
    "nanotron": _write_nanotron,
    "olmo": _write_olmo,
}
