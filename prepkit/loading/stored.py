"""A split's parts as one sequence of rows and of tokens, mapped as they are first read."""

from bisect import bisect_right
from itertools import accumulate
from typing import Any

import pyarrow as pa

from prepkit.store.columns import Array, as_numpy
from prepkit.store.manifest import SplitInfo
from prepkit.store.parts import map_part
from prepkit.store.paths import OutputDir

# The columns that a model takes. The others (ids, offsets, subjects) are for scoring.
MODEL_COLUMNS = ("input_ids", "token_type_ids", "labels", "start_positions", "end_positions")


class Column:
    """Numbers, lists of numbers or lists of those, as views of the mapped file."""

    def __init__(self, column: pa.Array) -> None:
        self.levels: list[Array] = []
        while pa.types.is_large_list(column.type):
            self.levels.append(as_numpy(column.offsets))
            column = column.values
        self.values = as_numpy(column)

    def cell(self, row: int, level: int = 0) -> Any:
        if level == len(self.levels):
            return self.values[row]
        start, stop = self.levels[level][row : row + 2].tolist()
        if level + 1 == len(self.levels):
            return self.values[start:stop]
        return [self.cell(inner, level + 1) for inner in range(start, stop)]


class StoredSplit:
    def __init__(self, output: OutputDir, split: str, info: SplitInfo) -> None:
        self.info = info
        self._paths = [output.part(split, part.name).data for part in info.parts]
        self._places = [
            (p, c) for p, part in enumerate(info.parts) for c in range(len(part.chunks))
        ]
        sizes = [size for part in info.parts for size in part.chunks]
        self._row_starts = list(accumulate((rows for rows, _ in sizes), initial=0))
        self._token_starts = list(accumulate((tokens for _, tokens in sizes), initial=0))
        self._chunks: dict[int, dict[str, Column]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_chunks": {}}  # a worker process maps the files again

    def schema(self) -> pa.Schema:
        return map_part(self._paths[0])[0]

    def record_batches(self) -> list[pa.RecordBatch]:
        return [batch for path in self._paths for batch in map_part(path)[1]]

    def _chunk(self, index: int) -> dict[str, Column]:
        if index not in self._chunks:
            part, within = self._places[index]
            for offset, batch in enumerate(map_part(self._paths[part])[1]):
                names = [name for name in MODEL_COLUMNS if name in batch.schema.names]
                self._chunks[index - within + offset] = {n: Column(batch[n]) for n in names}
        return self._chunks[index]

    def row(self, index: int) -> dict[str, Any]:
        chunk = bisect_right(self._row_starts, index) - 1
        row = index - self._row_starts[chunk]
        return {name: column.cell(row) for name, column in self._chunk(chunk).items()}

    def tokens(self, start: int, stop: int) -> list[Array]:
        """Tokens of all rows laid end to end, as one view for each chunk that they lie in."""
        views = []
        while start < stop:
            chunk = bisect_right(self._token_starts, start) - 1
            base = self._token_starts[chunk]
            views.append(self._chunk(chunk)["input_ids"].values[start - base : stop - base])
            start = self._token_starts[chunk + 1]
        return views

    def chunk_from(self, start: int) -> Array:
        """The tokens from a position to the end of its chunk."""
        return self.tokens(start, self._token_starts[bisect_right(self._token_starts, start)])[0]
