"""Sorting rows into buckets in bounded memory, by way of the node's own disk."""

import os
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from prepkit.kernels.columns import Array, offsets_of

MAX_BUFFERED_BYTES = 48 << 20


class Spill:
    """Takes rows with their buckets, and then gives each bucket's rows in the order they came.

    Whenever the buffer is full, it is sorted by bucket and written to a temporary file as a *run*.
    """

    def __init__(self, dtype: np.dtype[Any], buckets: int) -> None:
        self._dtype = dtype
        self._buckets = buckets
        self._pending: list[tuple[Array, Array]] = []
        self._pending_bytes = 0
        self._file: IO[bytes] | None = None
        self._runs: list[Array] = []  # for each sorted run in the file, where its buckets start
        self._last_run: tuple[Array, Array] | None = None  # it stays in memory

    def add(self, rows: Array, bucket_of_row: Array) -> None:
        self._pending.append((rows, bucket_of_row.astype(np.min_scalar_type(self._buckets))))
        self._pending_bytes += rows.nbytes
        if self._pending_bytes >= MAX_BUFFERED_BYTES:
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="prepkit-")  # noqa: SIM115
            run, starts = self._sort_pending()
            self._runs.append(self._file.tell() + starts * self._dtype.itemsize)
            self._file.write(run.view(np.uint8).data)
            self._file.flush()

    def _sort_pending(self) -> tuple[Array, Array]:
        """Empty the buffer. Return its rows sorted by bucket, and where each bucket starts."""
        rows = np.concatenate([np.empty(0, self._dtype), *(rows for rows, _ in self._pending)])
        buckets = np.concatenate([np.empty(0, np.uint8), *(ids for _, ids in self._pending)])
        self._pending = []
        self._pending_bytes = 0
        starts = offsets_of(np.bincount(buckets, minlength=self._buckets))
        return rows.take(np.argsort(buckets, kind="stable")), starts

    def read(self, bucket: int) -> Iterator[Array]:
        """Yield a bucket's rows, in pieces. Nothing may be added after the first read."""
        if self._last_run is None:
            self._last_run = self._sort_pending()
        for starts in self._runs:
            assert self._file
            start, stop = starts[bucket : bucket + 2].tolist()
            yield np.frombuffer(os.pread(self._file.fileno(), stop - start, start), self._dtype)
        rows, starts = self._last_run
        yield rows[starts[bucket] : starts[bucket + 1]]

    def close(self) -> None:
        if self._file:
            self._file.close()
