"""A packing: which pieces of which documents each row holds. A large one is stored, and mapped.

It is one array: the start and length of every piece, row by row; where each row's pieces start;
and the number of rows.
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
from prepkit.loading.packing import PACKERS, pieces_of
from prepkit.loading.stored import StoredSplit
from prepkit.store.arrays import write_array
from prepkit.store.commit import STALE_SECONDS, discard, lock, temporary_folder
from prepkit.store.digest import array_bytes, digest, is_whole_array
from prepkit.store.network import refresh
from prepkit.store.paths import users_cache

log = logging.getLogger("prepkit")

_POLL_SECONDS = 0.25
STORED_FROM = 20_000  # documents; fewer are packed in milliseconds
_AT_ONCE = 1 << 21  # pieces in memory


def _joined(runs: Iterator[Array]) -> Iterator[Array]:
    """Runs of a useful size, however small the parts are."""
    pending, size = [np.empty(0, np.int64)], 0
    for run in runs:
        pending.append(run)
        if (size := size + len(run)) >= _AT_ONCE // 2:
            yield np.concatenate(pending)
            pending, size = pending[:1], 0
    yield np.concatenate(pending)


def _by_row(pieces: Array) -> tuple[Array, Array]:
    """Return pieces in their rows' order, and how many each row has."""
    counts = np.bincount(pieces[:, 0] - pieces[:, 0].min()) if len(pieces) else np.empty(0, int)
    return pieces[np.argsort(pieces[:, 0], kind="stable"), 1:].ravel(), counts


class PackedPieces:
    """A packing of any runs of tokens, in memory."""

    def __init__(self, starts: Array, stops: Array, packer: str, width: int) -> None:
        lengths = pieces_of(stops - starts, width)
        skipped = offsets_of(stops - starts)[:-1] - starts
        piece_starts = offsets_of(lengths)[:-1] - skipped.repeat(-((starts - stops) // width))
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
    """Of a range of a split's documents."""

    stored: StoredSplit
    documents: range
    packer: str
    width: int
    folder: Path  # the output's index
    version: str

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_whole"}

    def _lengths(self) -> Iterator[Array]:
        for lengths in _joined(self.stored.length_runs(self.documents.start, self.documents.stop)):
            pieces = (-(-lengths // self.width)).sum()
            for some in np.array_split(lengths, pieces // _AT_ONCE + 1):
                yield pieces_of(some, self.width)

    def _placed(self) -> Iterator[Array]:
        """Each piece's row, start and length, in the documents' order."""
        start = self.stored.token_at_row(self.documents.start)
        placed = PACKERS[self.packer](self._lengths, self.width)
        for lengths, rows in zip(self._lengths(), placed, strict=True):
            starts = start + offsets_of(lengths)
            yield np.stack([rows, starts[:-1], lengths], axis=1)
            start = starts[-1]

    def _through_files(self, scratch: Path) -> Iterator[Array]:
        """The pieces are dealt into files by their rows, so that few are in memory at once."""
        tokens = np.diff(
            list(map(self.stored.token_at_row, (self.documents.start, self.documents.stop)))
        )
        pieces_a_row = len(self.documents) * self.width / max(int(tokens[0]), 1) + 1
        rows_a_file = max(int(_AT_ONCE / pieces_a_row), 1)
        for pieces in self._placed():
            order = np.argsort(
                files := (pieces[:, 0] // rows_a_file).astype(np.uint32), kind="stable"
            )
            numbers, starts = np.unique(files[order], return_index=True)
            for number, own in zip(numbers.tolist(), np.split(order, starts[1:]), strict=False):
                with (scratch / f"{number:09d}.pieces").open("ab") as file:
                    file.write(pieces[own].data)
        paths, before, rows = sorted(scratch.glob("*.pieces")), 0, 0
        for path in paths:
            ordered, counts = _by_row(np.fromfile(path, np.int64).reshape(-1, 3))
            yield ordered
            (before + offsets_of(counts)[:-1]).tofile(path)
            before, rows = before + int(counts.sum()), rows + len(counts)
        yield from (np.fromfile(path, np.int64) for path in paths)
        yield np.array([before, rows])

    def _pack_into(self, path: Path) -> None:
        log.info("Packing %s documents, once, into %s", f"{len(self.documents):,}", path)
        with temporary_folder(path) as scratch:
            write_array(path, np.dtype("<i8"), self._through_files(scratch))

    def _store(self, path: Path) -> None:
        """Of a thousand ranks, one does the work. The others wait for its file, not for a turn."""

        def is_stored() -> bool:
            return refresh(path) and is_whole_array(path)

        def needs_packing() -> bool:
            """A file that is listed and cannot be opened yet is only hidden by a stale name."""
            return not refresh(path) or (path.exists() and not is_whole_array(path))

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
    def _whole(self) -> Array:
        if len(self.documents) < STORED_FROM:
            ordered, counts = _by_row(np.concatenate(list(self._placed())))
            return np.concatenate([ordered, offsets_of(counts), [len(counts)]])
        own = digest(self.stored.info.fingerprint, self.documents.start, self.documents.stop)
        name = f"packing-{self.version[:16]}-{own[:16]}-{self.packer}-{self.width}.npy"
        paths, fault = (self.folder / name, users_cache() / "packings" / name), None
        sizes = {path: array_bytes(path) for path in paths}
        for path in [path for path in paths if sizes[path]] or paths:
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
        return int(self._whole[-1])

    def pieces(self, rows: Array) -> Ragged:
        """Return the start and the length of each piece of each of these rows."""
        edges_start = -len(self) - 2
        pieces = self._whole[:edges_start].reshape(-1, 2)
        edges = self._whole[edges_start:-1]
        if self.stored.is_slow:
            for row in rows.tolist():
                touch(edges[row : row + 2])
                touch(pieces[edges[row] : edges[row + 1]])
        firsts = edges[rows]
        return Ragged.gathered(pieces, firsts, edges[rows + 1] - firsts)
