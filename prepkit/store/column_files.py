"""Files of fixed-width rows, written as a stream and read in any order.

The rows are followed by a receipt as JSON, and by its length, so a file that is cut short has none.
They are read and never mapped, as mapped pages count towards a job's memory.
"""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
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


class _Receipt(Struct):
    fields: list[list[Any]]  # as numpy describes a structured type
    rows: int
    notes: Notes
    detail_bytes: int = 0


class ColumnWriter:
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
        receipt = msgspec.json.encode(
            _Receipt(list(map(list, dtype.descr)), writer.rows, writer.notes, detail_bytes)
        )
        file.write(receipt + len(receipt).to_bytes(_LENGTH_BYTES, "little"))


class ColumnFile:
    """An open file, which stays readable whoever removes it. Raises NotReadyError."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except (FileNotFoundError, NotADirectoryError):
            raise self._lost() from None
        weakref.finalize(self, os.close, self._descriptor)
        end = os.fstat(self._descriptor).st_size - _LENGTH_BYTES
        length = int.from_bytes(self._read_bytes(end, _LENGTH_BYTES), "little")
        try:
            receipt = msgspec.json.decode(self._read_bytes(end - length, length), type=_Receipt)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise self._lost() from None
        self.dtype = np.dtype(
            [(name, kind, *map(tuple, shape)) for name, kind, *shape in receipt.fields]
        )
        self.notes = receipt.notes
        self._rows = receipt.rows
        self._detail_bytes = receipt.detail_bytes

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
        try:
            return cls(path)
        except NotReadyError:
            return None

    def _lost(self) -> NotReadyError:
        return NotReadyError(f"{self._path} is not there, or is cut short.")

    def _read_bytes(self, offset: int, size: int) -> bytes:
        if offset < 0 or len(data := os.pread(self._descriptor, size, offset)) < size:
            raise self._lost()
        return data

    def __len__(self) -> int:
        return self._rows

    def read(self, start: int = 0, stop: int | None = None) -> Array:
        stop = self._rows if stop is None else min(stop, self._rows)
        width = self.dtype.itemsize
        return np.frombuffer(self._read_bytes(start * width, (stop - start) * width), self.dtype)

    def details(self, dtype: np.dtype[Any]) -> Array:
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
        wanted, place_of_index = np.unique(indices, return_inverse=True)
        is_far = np.diff(wanted) * width > _MAX_GAP_BYTES
        is_far |= np.diff(wanted * width // _MAX_READ_BYTES) > 0
        edges = [0, *(np.flatnonzero(is_far) + 1).tolist(), len(wanted)]
        rows = np.empty((len(wanted), width), np.uint8)
        for start, stop in zip(edges, edges[1:] if len(wanted) else [], strict=False):
            first = int(wanted[start])
            data = self._read_bytes(first * width, (int(wanted[stop - 1]) + 1 - first) * width)
            rows[start:stop] = np.frombuffer(data, np.uint8).reshape(-1, width)[
                wanted[start:stop] - first
            ]
        return rows[place_of_index].view(self.dtype).reshape(-1)
