"""The columns of a memory-mapped record batch, as numpy views that copy no values."""

from typing import Any

import numpy as np
import pyarrow as pa

from prepkit.kernels.columns import Array, as_numpy, offsets_of, touch


def join_views(views: list[memoryview]) -> Array:
    """Copy views of one type into one array."""
    # Not np.concatenate: it gives the GIL up for each view, and then waits to get it back.
    return np.frombuffer(bytearray().join(views), views[0].format if views else np.int32)


class MappedColumn:
    """A column of numbers, of lists of numbers, or of lists of those.

    `levels` has the offsets of each level of lists, from the outermost. `values` has the numbers.
    """

    def __init__(self, column: pa.Array) -> None:
        self.levels: list[Array] = []
        while pa.types.is_large_list(column.type):
            self.levels.append(as_numpy(column.offsets))
            column = column.values
        if pa.types.is_boolean(column.type):
            column = column.cast(pa.int8())
        self.values = as_numpy(column)
        self.memory = self.values.data  # several times quicker than an array to slice and to join

    def cell(self, row: int, level: int = 0) -> Any:
        """Return a row's value: a number, an array, or a list of arrays."""
        if level == len(self.levels):
            return self.values[row]
        start, stop = self.levels[level][row : row + 2].tolist()
        if level + 1 == len(self.levels):
            return self.values[start:stop]
        return [self.cell(inner, level + 1) for inner in range(start, stop)]

    def touch(self, row: int) -> None:
        """Bring a row into memory, without holding the GIL while the storage answers."""
        start = row
        stop = row + 1
        for offsets in self.levels:
            touch(offsets[start : stop + 1])
            start = offsets[start]
            stop = offsets[stop]
        touch(self.values[start:stop])

    def lengths(self) -> Array:
        """Return each row's length, or that of its longest choice."""
        lengths = np.diff(self.levels[-1])
        if len(self.levels) == 1:
            return lengths
        return np.maximum.reduceat(lengths, self.levels[0][:-1])


class _RepeatedTokens:
    """Stands for the tokens of a column's repeated rows, end to end. Only slices are ever made."""

    def __init__(self, column: MappedColumn, rows: Array, offsets: Array) -> None:
        self._memory = column.memory
        self._offsets = offsets
        self._stored_starts = column.levels[-1][rows]

    def __getitem__(self, span: slice) -> memoryview:
        start = span.start
        stop = min(span.stop, int(self._offsets[-1]))
        first_row, last_row = self._offsets.searchsorted([start, stop - 1], "right") - 1
        edges = self._offsets[first_row : last_row + 2]
        shifts = self._stored_starts[first_row : last_row + 1] - edges[:-1]
        starts = (np.maximum(edges[:-1], start) + shifts).tolist()
        stops = (np.minimum(edges[1:], stop) + shifts).tolist()
        joined = b"".join(self._memory[a:b] for a, b in zip(starts, stops, strict=True))
        return np.frombuffer(joined, self._memory.format).data


class RepeatedColumn(MappedColumn):
    """Another column's rows in a given order, in which some come several times."""

    def __init__(self, column: MappedColumn, rows: Array) -> None:
        self._column = column
        self._rows = rows
        if len(column.levels) == 1:
            self.levels = [offsets_of(column.lengths()[rows])]
            self.memory = _RepeatedTokens(column, rows, self.levels[0])  # type: ignore[assignment]

    def cell(self, row: int, level: int = 0) -> Any:
        return self._column.cell(int(self._rows[row]))

    def touch(self, row: int) -> None:
        self._column.touch(int(self._rows[row]))
