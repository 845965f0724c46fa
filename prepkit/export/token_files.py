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
from prepkit.loading.order import permute
from prepkit.loading.stored import Column
from prepkit.loading.views import View
from prepkit.store.commit import new_file

_MAGIC = b"MMIDIDX\0\0"
_CODES = {"<u2": 8, "<i4": 4}
_NARROW_VOCABULARY = 65_500  # Megatron's own limit for uint16


_DOCUMENTS_PER_RUN = 1 << 16
_TOKENS_PER_READ = 1 << 25


class Shard(NamedTuple):
    view: View
    documents: range  # their places in the split, or in its shuffle if there is a seed
    tokens: int
    seed: int | None = None
    tokenizer: str = ""  # what a trainer loads the tokenizer by


def shards_of(view: View, tokens: int | None) -> list[Shard]:
    """Divide a split. Each shard starts with the document that holds a multiple of `tokens`."""
    stored = view.stored
    starts = map(stored.row_at, range(tokens, stored.info.tokens, tokens)) if tokens else ()
    return [
        Shard(view, range(start, stop), stored.token_at_row(stop) - stored.token_at_row(start))
        for start, stop in pairwise([*sorted({0, *starts}), stored.info.rows])
    ]


def _shuffled_rows(view: View, places: range, seed: int) -> Iterator[Array]:
    for start in range(places.start, places.stop, _DOCUMENTS_PER_RUN):
        run = np.arange(start, min(start + _DOCUMENTS_PER_RUN, places.stop))
        yield permute(run, view.stored.info.rows, seed, epoch=0)


def shuffled_shards_of(view: View, tokens: int | None, seed: int) -> list[Shard]:
    """Divide a split as `shards_of` does, after a shuffle of all its documents."""
    info = view.stored.info
    size = tokens or info.tokens + 1
    edges = {0: 0}  # each shard's first document, and the tokens before it
    documents_before = 0
    tokens_before = 0
    for rows in _shuffled_rows(view, range(info.rows), seed):
        offsets = tokens_before + offsets_of(view.stored.lengths[rows])
        holds_multiple = (offsets[1:] - 1) // size > (offsets[:-1] - 1) // size
        for place in np.flatnonzero(holds_multiple).tolist():
            edges[documents_before + place] = int(offsets[place])
        documents_before += len(rows)
        tokens_before = int(offsets[-1])
    return [
        Shard(view, range(start, stop), last - first, seed)
        for (start, first), (stop, last) in pairwise([*edges.items(), (info.rows, info.tokens)])
    ]


def _write_shuffled_ids(shard: Shard, seed: int, path: Path, dtype: str) -> list[Array]:
    stored = shard.view.stored
    lengths = []
    with path.open("wb") as file:
        for run in _shuffled_rows(shard.view, shard.documents, seed):
            lengths.append(stored.lengths[run])
            reads = offsets_of(lengths[-1])[:-1] // _TOKENS_PER_READ
            for rows in np.split(run, np.flatnonzero(np.diff(reads)) + 1):
                ascending = np.sort(rows)  # so that each part is opened once
                documents = stored.cells(ascending, "input_ids")["input_ids"]
                ids = np.concatenate([documents[at] for at in np.searchsorted(ascending, rows)])
                file.write(ids.astype(dtype, copy=False).data)
    return lengths


def _write_ids(shard: Shard, path: Path, dtype: str) -> list[Array]:
    """Write a shard's ids end to end, and return its documents' lengths, in runs."""
    if shard.seed is not None:
        return _write_shuffled_ids(shard, shard.seed, path, dtype)
    stored, wanted, lengths = shard.view.stored, shard.documents, []
    at = stored.part_at(wanted.start)[1] if wanted.start else 0
    with path.open("wb") as file:
        for batch in stored.record_batches(wanted.start):
            if at >= wanted.stop:
                break
            column, skipped = Column(batch["input_ids"]), max(wanted.start - at, 0)
            if len(edges := column.levels[0][skipped : wanted.stop - at + 1]):
                file.write(column.values[edges[0] : edges[-1]].astype(dtype, copy=False).data)
                lengths.append(np.diff(edges).astype(np.int32))
            at += batch.num_rows
    return lengths


def _offsets(lengths: list[Array]) -> Iterator[Array]:
    tokens = 0
    for run in lengths:
        yield (offsets := tokens + offsets_of(run))
        tokens = offsets[-1]


def write_index(file: BinaryIO, lengths: list[Array], dtype: str) -> None:
    """Megatron's, in which each document is one sequence."""
    count = sum(map(len, lengths))
    file.write(_MAGIC + struct.pack("<QBQQ", 1, _CODES[dtype], count, count + 1))
    for run in lengths:
        file.write(run.astype("<i4").data)
    for offsets in _offsets(lengths):
        file.write((offsets[:-1] * np.dtype(dtype).itemsize).astype("<i8").data)
    for start in range(0, count + 1, 1 << 20):
        file.write(np.arange(start, min(start + (1 << 20), count + 1), dtype="<i8").data)


def _megatron(shard: Shard, data: Path, index: Path) -> None:
    dtype = "<u2" if shard.view.manifest.tokenizer.vocab_size < _NARROW_VOCABULARY else "<i4"
    with new_file(index) as index_path, new_file(data) as data_path:
        with index_path.open("wb") as file:
            write_index(file, _write_ids(shard, data_path, dtype), dtype)
        index.unlink(missing_ok=True)  # a kill must not leave an old index beside new ids


def _width(shard: Shard) -> int:
    return 2 if shard.view.manifest.tokenizer.vocab_size <= 1 << 16 else 4


def _nanotron(shard: Shard, data: Path, index: Path, about: Path) -> None:
    with new_file(about) as about_path, new_file(index) as index_path, new_file(data) as data_path:
        with index_path.open("wb") as file:
            for offsets in _offsets(_write_ids(shard, data_path, f"<u{_width(shard)}")):
                file.write(offsets[1:].astype("<u8").data)
        about_path.write_text(f"{shard.tokenizer}|{_width(shard)}\n{shard.tokens}\n", "utf-8")
        index.unlink(missing_ok=True)


def _olmo(shard: Shard, data: Path, index: Path) -> None:
    """Its .npy files have no header, so it takes their type from the vocabulary's size."""
    width = 1 if shard.view.manifest.tokenizer.vocab_size <= 1 << 8 else _width(shard)
    with new_file(index) as index_path, new_file(data) as data_path:
        with index_path.open("wb") as raw, gzip.GzipFile("", "wb", 1, raw, mtime=0) as file:
            for offsets in _offsets(_write_ids(shard, data_path, f"<u{width}")):
                file.write(b"".join(b"%d,%d\n" % ends for ends in pairwise(offsets.tolist())))
        index.unlink(missing_ok=True)


def olmo_config(shard: Shard) -> str:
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
    "megatron": _megatron,
    "nanotron": _nanotron,
    "olmo": _olmo,
}
