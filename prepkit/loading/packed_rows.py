"""A packing: which pieces of which documents each row holds. A large one is stored, and mapped.

It is one array: the start and length of every piece, row by row; then the number of each row's
first piece, and the count of all pieces; and last the number of rows.
"""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from prepkit.errors import InputError
from prepkit.kernels.columns import Array, offsets_of, touch
from prepkit.kernels.ragged import Ragged
from prepkit.loading.packing import PACKERS, piece_counts, pieces_of
from prepkit.loading.stored import StoredSplit
from prepkit.store.arrays import write_array
from prepkit.store.commit import STALE_SECONDS, discard, lock, temporary_folder
from prepkit.store.digest import array_bytes, digest, is_complete_array
from prepkit.store.network import refresh
from prepkit.store.paths import users_cache

log = logging.getLogger("prepkit")

_POLL_SECONDS = 0.25
STORED_FROM = 20_000  # documents; fewer are packed in milliseconds
_PIECES_IN_MEMORY = 1 << 21


def _in_large_arrays(arrays: Iterator[Array]) -> Iterator[Array]:
    """Join arrays into ones of a useful size, however small the parts are."""
    empty = np.empty(0, np.int64)
    pending = [empty]
    size = 0
    for values in arrays:
        pending.append(values)
        size += len(values)
        if size >= _PIECES_IN_MEMORY // 2:
            yield np.concatenate(pending)
            pending = [empty]
            size = 0
    yield np.concatenate(pending)


def _by_row(pieces: Array) -> tuple[Array, Array]:
    """Sort pieces, each a row, a start and a length, by their rows.

    Return the starts and lengths in turn, and how many pieces each row has.
    """
    rows = pieces[:, 0]
    counts = np.bincount(rows - rows.min()) if len(pieces) else np.empty(0, int)
    return pieces[np.argsort(rows, kind="stable"), 1:].ravel(), counts


class InMemoryPacking:
    """A packing of any runs of tokens, each of which counts as a document."""

    def __init__(self, starts: Array, stops: Array, packer: str, width: int) -> None:
        run_lengths = stops - starts
        lengths = pieces_of(run_lengths, width)
        gaps_before = starts - offsets_of(run_lengths)[:-1]
        piece_gaps = gaps_before.repeat(piece_counts(run_lengths, width))
        piece_starts = offsets_of(lengths)[:-1] + piece_gaps
        rows = np.concatenate(list(PACKERS[packer](lambda: [lengths], width)))
        pieces, counts = _by_row(np.stack([rows, piece_starts, lengths], axis=1))
        self._rows = Ragged(pieces.reshape(-1, 2), offsets_of(counts))

    def __len__(self) -> int:
        return len(self._rows)

    def pieces(self, rows: Array) -> Ragged:
        """Return the start and the length of each piece of each of these rows."""
        return self._rows.take(rows)


@dataclass
class Packing:
    """A packing of a range of a split's documents, which is made or mapped at its first use."""

    stored: StoredSplit
    documents: range
    packer: str
    width: int
    folder: Path  # the output's index
    version: str

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_array"}

    def _piece_lengths(self) -> Iterator[Array]:
        by_chunk = self.stored.lengths_by_chunk(self.documents.start, self.documents.stop)
        for lengths in _in_large_arrays(by_chunk):
            pieces = piece_counts(lengths, self.width).sum()
            for section in np.array_split(lengths, pieces // _PIECES_IN_MEMORY + 1):
                yield pieces_of(section, self.width)

    def _placed_pieces(self) -> Iterator[Array]:
        """Yield each piece's row, start and length, in the documents' order."""
        start = self.stored.token_at_row(self.documents.start)
        placed = PACKERS[self.packer](self._piece_lengths, self.width)
        for lengths, rows in zip(self._piece_lengths(), placed, strict=True):
            starts = start + offsets_of(lengths)
            yield np.stack([rows, starts[:-1], lengths], axis=1)
            start = starts[-1]

    def _write_partitioned(self, scratch: Path) -> list[Path]:
        """Write the pieces into a file for each range of rows, and return the files in order."""
        first_token = self.stored.token_at_row(self.documents.start)
        tokens = self.stored.token_at_row(self.documents.stop) - first_token
        pieces_per_row = len(self.documents) * self.width / max(tokens, 1) + 1
        rows_per_file = max(int(_PIECES_IN_MEMORY / pieces_per_row), 1)
        for pieces in self._placed_pieces():
            file_of_piece = (pieces[:, 0] // rows_per_file).astype(np.uint32)
            order = np.argsort(file_of_piece, kind="stable")
            numbers, starts = np.unique(file_of_piece[order], return_index=True)
            for number, members in zip(numbers.tolist(), np.split(order, starts[1:]), strict=False):
                with (scratch / f"{number:09d}.pieces").open("ab") as file:
                    file.write(pieces[members].data)
        return sorted(scratch.glob("*.pieces"))

    def _array_in_sections(self, scratch: Path) -> Iterator[Array]:
        """Yield the packing's array bit by bit. It sorts through files, to use little memory."""
        paths = self._write_partitioned(scratch)
        piece_count = 0
        row_count = 0
        for path in paths:
            ordered, counts = _by_row(np.fromfile(path, np.int64).reshape(-1, 3))
            yield ordered
            # Each row's first piece comes later in the array, so it waits in the same file.
            (piece_count + offsets_of(counts)[:-1]).tofile(path)
            piece_count += int(counts.sum())
            row_count += len(counts)
        for path in paths:
            yield np.fromfile(path, np.int64)
        yield np.array([piece_count, row_count])

    def _pack_into(self, path: Path) -> None:
        log.info("Packing %s documents, once, into %s", f"{len(self.documents):,}", path)
        with temporary_folder(path) as scratch:
            write_array(path, np.dtype("<i8"), self._array_in_sections(scratch))

    def _store(self, path: Path) -> None:
        """See that the file exists. One rank packs; the others wait for its file, not the lock."""

        def is_stored() -> bool:
            return refresh(path) and is_complete_array(path)

        def needs_packing() -> bool:
            # A file that is listed and cannot be opened yet is only hidden by a stale name.
            return not refresh(path) or (path.exists() and not is_complete_array(path))

        locks = path.with_name(f".locks-{path.stem}-{os.getuid()}")
        next_try = 0.0
        while not is_stored():
            if time.monotonic() < next_try:
                time.sleep(_POLL_SECONDS)
                continue
            try:
                with lock(locks, path.name, waits=False) as is_held:
                    if is_held and needs_packing():
                        self._pack_into(path)
            except OSError:
                if not is_stored():  # else another rank has cleared the lock away
                    raise
            next_try = time.monotonic() + STALE_SECONDS  # in case the one that packs is killed
        with suppress(OSError):
            discard(locks)

    @cached_property
    def _array(self) -> Array:
        if len(self.documents) < STORED_FROM:
            ordered, counts = _by_row(np.concatenate(list(self._placed_pieces())))
            return np.concatenate([ordered, offsets_of(counts), [len(counts)]])
        key = digest(self.stored.info.fingerprint, self.documents.start, self.documents.stop)
        name = f"packing-{self.version[:16]}-{key[:16]}-{self.packer}-{self.width}.npy"
        paths = [self.folder / name, users_cache() / "packings" / name]
        sizes = {path: array_bytes(path) for path in paths}
        complete_paths = [path for path in paths if sizes[path]]
        fault = None
        for path in complete_paths or paths:
            try:
                if not sizes[path]:
                    self._store(path)
                size = sizes[path] or np.load(path, mmap_mode="r").nbytes
                with pa.memory_map(str(path)) as file:  # whose buffer holds no descriptor
                    file.seek(file.size() - size)
                    return np.frombuffer(file.read_buffer(), np.int64)
            except OSError as error:  # a read-only output
                fault = error
        raise InputError(
            f"Cannot store the packing in {paths[0].parent} or {paths[1].parent} ({fault}). "
            "Set PREPKIT_CACHE to a folder with room."
        )

    def __len__(self) -> int:
        return int(self._array[-1])

    def pieces(self, rows: Array) -> Ragged:
        """Return the start and the length of each piece of each of these rows."""
        edges_start = -len(self) - 2
        pieces = self._array[:edges_start].reshape(-1, 2)
        edges = self._array[edges_start:-1]
        if self.stored.is_slow:
            for row in rows.tolist():
                touch(edges[row : row + 2])
                touch(pieces[edges[row] : edges[row + 1]])
        firsts = edges[rows]
        return Ragged.gathered(pieces, firsts, edges[rows + 1] - firsts)
