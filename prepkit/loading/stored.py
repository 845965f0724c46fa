"""A split's parts as one sequence of rows and of tokens, mapped as they are first read."""

import hashlib
import tempfile
import weakref
from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from prepkit.errors import DamagedError
from prepkit.kernels.columns import Array, as_numpy, offsets_of, scalars, touch
from prepkit.kernels.repeats import repeated_order
from prepkit.store.index import MANY_PARTS, chunks_of
from prepkit.store.manifest import SplitInfo
from prepkit.store.parts import map_part
from prepkit.store.paths import OutputDir, PartDir, damage_mark


def spooled(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> pa.Table:
    """A table of any size, over a temporary file that lasts as long as the table does."""
    with tempfile.NamedTemporaryFile(prefix="prepkit-") as file:
        with pa.ipc.new_stream(file.name, schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
        with pa.memory_map(file.name) as mapped:
            return pa.ipc.open_stream(mapped).read_all()


def join_views(views: list[memoryview]) -> Array:
    """Copy views of one type into one array."""
    # Not np.concatenate: it gives the GIL up for each view, and then waits to get it back.
    return np.frombuffer(bytearray().join(views), views[0].format if views else np.int32)


class Column:
    """Numbers, lists of numbers or lists of those, as views of the mapped file."""

    def __init__(self, column: pa.Array) -> None:
        self.levels: list[Array] = []
        while pa.types.is_large_list(column.type):
            self.levels.append(as_numpy(column.offsets))
            column = column.values
        is_bits = pa.types.is_boolean(column.type)
        self.values = as_numpy(column.cast(pa.int8()) if is_bits else column)
        self.memory = self.values.data  # several times quicker than an array to slice and to join

    def cell(self, row: int, level: int = 0) -> Any:
        if level == len(self.levels):
            return self.values[row]
        start, stop = self.levels[level][row : row + 2].tolist()
        if level + 1 == len(self.levels):
            return self.values[start:stop]
        return [self.cell(inner, level + 1) for inner in range(start, stop)]

    def touch(self, row: int) -> None:
        start, stop = row, row + 1
        for offsets in self.levels:
            touch(offsets[start : stop + 1])
            start, stop = offsets[start], offsets[stop]
        touch(self.values[start:stop])

    def lengths(self) -> Array:
        """Each row's length, or that of its longest choice."""
        lengths = np.diff(self.levels[-1])
        if len(self.levels) == 1:
            return lengths
        return np.maximum.reduceat(lengths, self.levels[0][:-1])


class _RepeatedTokens:
    """Stands for the tokens of a column's repeated rows, end to end. Only slices are made."""

    def __init__(self, stored: Column, rows: Array, offsets: Array) -> None:
        self._memory = stored.memory
        self._offsets = offsets
        self._starts = stored.levels[-1][rows]

    def __getitem__(self, span: slice) -> memoryview:
        start, stop = span.start, min(span.stop, int(self._offsets[-1]))
        first, last = self._offsets.searchsorted([start, stop - 1], "right") - 1
        edges = self._offsets[first : last + 2]
        shifts = self._starts[first : last + 1] - edges[:-1]
        starts = (np.maximum(edges[:-1], start) + shifts).tolist()
        stops = (np.minimum(edges[1:], stop) + shifts).tolist()
        joined = b"".join(self._memory[a:b] for a, b in zip(starts, stops, strict=True))
        return np.frombuffer(joined, self._memory.format).data


class _RepeatedColumn(Column):
    """A column whose rows come in an order that has some several times. It copies no values."""

    def __init__(self, stored: Column, rows: Array) -> None:
        self._stored = stored
        self._rows = rows
        if len(stored.levels) == 1:
            self.levels = [offsets_of(stored.lengths()[rows])]
            self.memory = _RepeatedTokens(stored, rows, self.levels[0])  # type: ignore[assignment]

    def cell(self, row: int, level: int = 0) -> Any:
        return self._stored.cell(int(self._rows[row]))

    def touch(self, row: int) -> None:
        self._stored.touch(int(self._rows[row]))


class _Mapped(NamedTuple):
    batches: list[pa.RecordBatch]
    columns: dict[tuple[int, str], Column]


# Of all splits together, as Linux allows a process some 65,000 mappings. The oldest goes first.
MAX_MAPPED = 8192
_in_order_mapped = deque[tuple["weakref.ref[StoredSplit]", int]]()


class StoredSplit:
    """A row that is to come several times counts as so many rows, spread over its record batch."""

    def __init__(self, output: OutputDir, split: str, info: SplitInfo, version: str = "") -> None:
        self.info, self._folder = info, output.split(split)
        if info.repeats:
            self.info = replace(info, rows=info.repeats.rows, tokens=info.repeats.tokens)
        self._chunks = chunks_of(output, info, version)
        self._firsts = np.append(np.flatnonzero(self._chunks["is_first"]), len(self._chunks))
        self._row_starts = array("q", offsets_of(self._chunks["rows"]).tobytes())
        self._token_starts = array("q", offsets_of(self._chunks["tokens"]).tobytes())
        self._parts: dict[int, _Mapped] = {}
        self._columns: dict[tuple[int, str], Column] = {}
        self.is_slow = False  # then reads wait without the GIL, so that threads can wait together

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_parts": {}, "_columns": {}}  # a worker process maps the files again

    @property
    def part_count(self) -> int:
        return len(self._firsts) - 1

    def part(self, number: int) -> PartDir:
        return PartDir(self._folder / bytes(self._chunks["name"][self._firsts[number]]).hex())

    def part_at(self, row: int) -> tuple[int, int]:
        """The part that holds a row, and that part's first row."""
        number = bisect_right(self._firsts, bisect_right(self._row_starts, row) - 1) - 1
        return number, self._row_starts[self._firsts[number]]

    def checksums_before(self, part: int) -> str:
        """One hash of all the earlier parts."""
        return hashlib.sha256(self._chunks["sha256"][self._firsts[:part]].tobytes()).hexdigest()

    def checksums(self, parts: int) -> list[str]:
        """Return the SHA-256 of each of the first parts."""
        return [bytes(sha256).hex() for sha256 in self._chunks["sha256"][self._firsts[:parts]]]

    def first_row_of(self, part: int) -> int:
        return self._row_starts[int(self._firsts[part])]

    def token_at_row(self, row: int) -> int:
        """Where a row starts among all the tokens."""
        if row >= self._row_starts[-1]:
            return self._token_starts[-1]
        chunk = bisect_right(self._row_starts, row) - 1
        offsets = self._column(chunk, "input_ids").levels[0]
        return self._token_starts[chunk] + int(offsets[row - self._row_starts[chunk]])

    @cached_property
    def schema(self) -> pa.Schema:
        schema = self._map(0)[0]
        if self.info.repeats:
            return schema.remove(schema.get_field_index(self.info.repeats.column))
        return schema

    def _order(self, batch: pa.RecordBatch) -> Array:
        assert self.info.repeats
        return repeated_order(as_numpy(batch[self.info.repeats.column]))

    def _batches(self, part: int) -> list[pa.RecordBatch]:
        batches = self._map(part)[1]
        if not (repeats := self.info.repeats):
            return batches
        return [
            batch.drop_columns([repeats.column]).take(scalars(self._order(batch), np.int64))
            for batch in batches
        ]

    def place_in_file(self, row: int) -> tuple[int, int]:
        """Return the part that holds a row, and where the part's file has it."""
        part, first = self.part_at(row)
        if not self.info.repeats:
            return part, row - first
        batches = self._map(part)[1]
        starts = offsets_of([batch.num_rows for batch in batches])
        orders = [start + self._order(batch) for start, batch in zip(starts, batches, strict=False)]
        return part, int(np.concatenate(orders)[row - first])

    def _map(self, part: int) -> tuple[pa.Schema, list[pa.RecordBatch]]:
        own, path = self._chunks[self._firsts[part] : self._firsts[part + 1]], self.part(part).data
        counts = ["stored_rows", "stored_tokens"] if self.info.repeats else ["rows", "tokens"]
        chunks = [chunk for chunk in own[counts].tolist() if chunk[0]]
        if damage_mark(path).exists():
            raise DamagedError(
                f"{path} has the wrong checksum. Run the command that made it again."
            )
        return map_part(path, chunks, int(own["size"][0]))

    def record_batches(self, first_row: int = 0) -> Iterator[pa.RecordBatch]:
        """From the part that holds a row on. They are mapped only while they are in use."""
        parts = range(self.part_at(first_row)[0] if first_row else 0, self.part_count)
        return (batch for part in parts for batch in self._batches(part))

    def spread(self, most: int) -> list[pa.RecordBatch]:
        """Return the rows of at most so many parts, evenly spread. Each is there only once."""
        filled = np.flatnonzero(self._chunks["rows"][self._firsts[:-1]])
        parts = filled[:: max(-(-len(filled) // most), 1)].tolist()
        return [batch for part in parts for batch in self._map(part)[1]]

    @property
    def can_be_mapped_whole(self) -> bool:
        return self.part_count <= MAX_MAPPED and not self.info.repeats

    def table(self) -> pa.Table:
        if not self.can_be_mapped_whole:
            return spooled(self.record_batches(), self.schema)
        return pa.Table.from_batches(self.record_batches(), self.schema)

    def _forget(self, part: int) -> None:
        for key in tuple(self._parts.pop(part, _Mapped([], {})).columns):
            self._columns.pop(key, None)

    def _column(self, chunk: int, name: str) -> Column:
        if (found := self._columns.get((chunk, name))) is None:
            part = int(self._firsts.searchsorted(chunk, "right")) - 1
            if (mapped := self._parts.get(part)) is None:
                mapped = self._parts[part] = _Mapped(self._map(part)[1], {})
                _in_order_mapped.append((weakref.ref(self), part))
            batch = mapped.batches[chunk - self._firsts[part]]
            found = Column(batch[name])
            if self.info.repeats:
                found = _RepeatedColumn(found, self._order(batch))
            mapped.columns[chunk, name] = self._columns[chunk, name] = found
            while len(_in_order_mapped) > MAX_MAPPED:
                owner, oldest = _in_order_mapped.popleft()
                if split := owner():
                    split._forget(oldest)
        return found

    def cells(self, indices: Array, *names: str) -> dict[str, list[Any]]:
        rows = indices.tolist()
        chunks = [bisect_right(self._row_starts, row) - 1 for row in rows]
        places = [(c, row - self._row_starts[c]) for c, row in zip(chunks, rows, strict=True)]
        for name in names if self.is_slow else ():
            for chunk, row in places:
                self._column(chunk, name).touch(row)
        return {name: [self._column(c, name).cell(row) for c, row in places] for name in names}

    def values(self, row: int, names: list[str]) -> dict[str, Any]:
        """Of any type, as Python's."""
        part, place = self.place_in_file(row)
        table = pa.Table.from_batches(self._map(part)[1])
        return {name: table[name][place].as_py() for name in names}

    def length_runs(self, start: int, stop: int) -> Iterator[Array]:
        """The tokens of each row in a range. It reads the parts' offsets, and no token."""
        at = self.part_at(start)[1] if start else 0
        for batch in self.record_batches(start):
            if at >= stop:
                return
            yield Column(batch["input_ids"]).lengths()[max(start - at, 0) : stop - at]
            at += batch.num_rows

    @cached_property
    def lengths(self) -> Array:
        runs = self.length_runs(0, self._row_starts[-1])
        return np.concatenate([np.empty(0), *runs], dtype=np.int32, casting="unsafe")

    def lengths_at(self, indices: Array) -> Array:
        if self.part_count < MANY_PARTS:
            return np.asarray(self.lengths[indices])
        cells = self.cells(indices, "input_ids")["input_ids"]
        return np.array([max(map(len, c)) if isinstance(c, list) else len(c) for c in cells])

    def tokens(self, start: int, stop: int, name: str = "input_ids") -> list[Array]:
        """Return a run of tokens, as one view for each chunk that it lies in."""
        views = []
        while start < stop:
            chunk = bisect_right(self._token_starts, start) - 1
            base = self._token_starts[chunk]
            views.append(np.asarray(self._column(chunk, name).memory[start - base : stop - base]))
            start = self._token_starts[chunk + 1]
        return views

    def token_views(self, starts: Array, stops: Array, name: str = "input_ids") -> list[memoryview]:
        """Return one view for each run of tokens. No run may be empty."""
        edges = np.frombuffer(self._token_starts, np.int64)
        next_chunks = edges.searchsorted(starts, "right")
        chunks = next_chunks - 1
        bases = edges[chunks]
        chunk_list = chunks.tolist()
        memory = {chunk: self._column(chunk, name).memory for chunk in set(chunk_list)}
        runs = zip(chunk_list, (starts - bases).tolist(), (stops - bases).tolist(), strict=True)
        views = [memory[chunk][start:stop] for chunk, start, stop in runs]
        if self.is_slow:
            for view in views:
                touch(np.asarray(view))
        # The few runs that go on into the next chunk are copied.
        for run in (stops > edges[next_chunks]).nonzero()[0].tolist():
            pieces = self.tokens(int(starts[run]), int(stops[run]), name)
            if self.is_slow:
                for piece in pieces:
                    touch(piece)
            views[run] = join_views([piece.data for piece in pieces]).data
        return views

    def gather(self, starts: Array, stops: Array) -> Array:
        """Return a copy of several runs of tokens, end to end. No run may be empty."""
        return join_views(self.token_views(starts, stops))

    def row_at(self, position: int) -> int:
        """The row that holds a token."""
        chunk = bisect_right(self._token_starts, position) - 1
        offsets = self._column(chunk, "input_ids").levels[0]
        within = position - self._token_starts[chunk]
        return self._row_starts[chunk] + int(np.searchsorted(offsets, within, "right")) - 1

    def extent_at(self, position: int) -> tuple[int, int]:
        """Where the row that holds a token starts and ends."""
        chunk = bisect_right(self._token_starts, position) - 1
        row = self.row_at(position) - self._row_starts[chunk]
        start, stop = self._column(chunk, "input_ids").levels[0][row : row + 2].tolist()
        return self._token_starts[chunk] + start, self._token_starts[chunk] + stop

    def chunk_sizes(self) -> tuple[Array, Array]:
        """Return the rows and the tokens of each record batch."""
        return self._chunks["rows"], self._chunks["tokens"]

    def row_edges(self, chunk: int) -> Array:
        """Return where a record batch's rows start among all the tokens, and where it ends."""
        return np.asarray(self._token_starts[chunk] + self._column(chunk, "input_ids").levels[0])

    def starts_row(self, start: int, stop: int) -> Array:
        """Mark the tokens of a run that are the first of their row."""
        marks = np.zeros(stop - start, bool)
        position = start
        while position < stop:
            chunk = bisect_right(self._token_starts, position) - 1
            base = self._token_starts[chunk]
            offsets = self._column(chunk, "input_ids").levels[0]
            first, last = offsets.searchsorted([position - base, stop - base])
            marks[offsets[first:last] + base - start] = True
            position = self._token_starts[chunk + 1]
        return marks

    def chunk_from(self, start: int) -> Array:
        """The tokens from a position to the end of its chunk."""
        return self.tokens(start, self._token_starts[bisect_right(self._token_starts, start)])[0]
