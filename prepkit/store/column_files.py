"""Files of fixed-width rows, written as a stream and read in any order.

The rows are followed by a receipt as JSON, and by its length, so a file that is cut short has none.
The files are read and never mapped, as mapped pages count towards a job's memory.
"""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np
from msgspec import Struct

from prepkit.errors import NotReadyError
from prepkit.kernels.columns import Array
from prepkit.store.commit import new_file
from prepkit.store.network import refresh

Notes = dict[str, Any]  # what goes with the rows and has no fixed width, as JSON

_LENGTH_BYTES = 8
_MAX_GAP_BYTES = 8192  # reading over a shorter gap costs less than another call
_MAX_READ_BYTES = 8 << 20


class _Footer(Struct):
    """The receipt at the end of a file, which says how to read the rest."""

    fields: list[list[Any]]  # as numpy describes a structured type
    rows: int
    notes: Notes
    detail_bytes: int = 0


class ColumnWriter:
    """Appends rows to a new file. Its `notes` and `details` are written after the last row."""

    def __init__(self, file: IO[bytes], dtype: np.dtype[Any]) -> None:
        self._file = file
        self.dtype = dtype
        self.rows = 0
        self.notes: Notes = {}
        self.details: list[Array] = []  # rows of another type, of which a document has any number

    def write(self, rows: Array) -> None:
        self._file.write(np.ascontiguousarray(rows, self.dtype).view(np.uint8).data)
        self.rows += len(rows)


@contextmanager
def new_column_file(path: Path, dtype: np.dtype[Any]) -> Iterator[ColumnWriter]:
    """Yield a writer for rows of a structured type. The file appears whole or not at all."""
    with new_file(path) as draft, draft.open("wb") as file:
        writer = ColumnWriter(file, dtype)
        yield writer
        detail_bytes = sum(file.write(rows.tobytes()) for rows in writer.details)
        fields = [list(field) for field in dtype.descr]
        footer = msgspec.json.encode(_Footer(fields, writer.rows, writer.notes, detail_bytes))
        file.write(footer + len(footer).to_bytes(_LENGTH_BYTES, "little"))


class ColumnFile:
    """An open column file, which stays readable even if it is removed.

    Opening one that is missing or cut short raises NotReadyError.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except (FileNotFoundError, NotADirectoryError):
            raise self._not_ready() from None
        weakref.finalize(self, os.close, self._descriptor)
        footer = self._read_footer()
        self.dtype = np.dtype(
            [(name, kind, *map(tuple, shape)) for name, kind, *shape in footer.fields]
        )
        self.notes = footer.notes
        self._rows = footer.rows
        self._detail_bytes = footer.detail_bytes

    def _read_footer(self) -> _Footer:
        end = os.fstat(self._descriptor).st_size - _LENGTH_BYTES
        length = int.from_bytes(self._read_bytes(end, _LENGTH_BYTES), "little")
        try:
            return msgspec.json.decode(self._read_bytes(end - length, length), type=_Footer)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise self._not_ready() from None

    @classmethod
    def awaited(cls, path: Path) -> "ColumnFile":
        """Open a file that another node may only just have written."""
        try:
            return cls(path)
        except NotReadyError:
            refresh(path)
            return cls(path)

    @classmethod
    def if_complete(cls, path: Path) -> "ColumnFile | None":
        """Open a file, or return None if it is missing or cut short."""
        try:
            return cls(path)
        except NotReadyError:
            return None

    def _not_ready(self) -> NotReadyError:
        return NotReadyError(f"{self._path} is not there, or is cut short.")

    def _read_bytes(self, offset: int, size: int) -> bytes:
        if offset < 0:
            raise self._not_ready()
        data = os.pread(self._descriptor, size, offset)
        if len(data) < size:
            raise self._not_ready()
        return data

    def __len__(self) -> int:
        return self._rows

    def read(self, start: int = 0, stop: int | None = None) -> Array:
        stop = self._rows if stop is None else min(stop, self._rows)
        width = self.dtype.itemsize
        return np.frombuffer(self._read_bytes(start * width, (stop - start) * width), self.dtype)

    def details(self, dtype: np.dtype[Any]) -> Array:
        """Return the rows of another type that follow the columns: any number for a document."""
        start = self._rows * self.dtype.itemsize
        return np.frombuffer(self._read_bytes(start, self._detail_bytes), dtype)

    def batches(self, start: int = 0, stop: int | None = None) -> Iterator[Array]:
        stop = self._rows if stop is None else stop
        step = max(_MAX_READ_BYTES // self.dtype.itemsize, 1)
        for first in range(start, stop, step):
            yield self.read(first, min(first + step, stop))

    def take(self, indices: Array) -> Array:
        """Return the rows at any indices. Those that lie close together come in one read."""
        width = self.dtype.itemsize
        if len(indices) == 1:
            return self.read(int(indices[0]), int(indices[0]) + 1)
        if not len(indices):
            return np.empty(0, self.dtype)
        distinct, inverse = np.unique(indices, return_inverse=True)
        starts_new_read = np.diff(distinct) * width > _MAX_GAP_BYTES
        starts_new_read |= np.diff(distinct * width // _MAX_READ_BYTES) > 0
        edges = [0, *(np.flatnonzero(starts_new_read) + 1).tolist(), len(distinct)]
        rows = np.empty((len(distinct), width), np.uint8)
        for start, stop in pairwise(edges):
            first = int(distinct[start])
            last = int(distinct[stop - 1])
            data = self._read_bytes(first * width, (last + 1 - first) * width)
            block = np.frombuffer(data, np.uint8).reshape(-1, width)
            rows[start:stop] = block[distinct[start:stop] - first]
        return rows[inverse].view(self.dtype).reshape(-1)
