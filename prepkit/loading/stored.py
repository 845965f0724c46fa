"""A split's parts as one sequence of rows and of tokens, mapped as they are first read.

A part is a file, and holds one or more *chunks*, which are Arrow record batches. A *position*
counts the tokens of all the split's rows, laid end to end.
"""

import hashlib
import math
import weakref
from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from prepkit.errors import DamagedError
from prepkit.kernels.columns import Array, as_numpy, offsets_of, scalars, touch
from prepkit.kernels.repeats import repeated_order
from prepkit.loading.mapped_columns import MappedColumn, RepeatedColumn, join_views
from prepkit.loading.spooling import spooled
from prepkit.store.index import MANY_PARTS, chunks_of
from prepkit.store.manifest import SplitInfo
from prepkit.store.parts import map_part
from prepkit.store.paths import OutputDir, PartDir, damage_mark


class _MappedPart(NamedTuple):
    """A part's chunks, and those of their columns that have been read, by chunk and name."""

    batches: list[pa.RecordBatch]
    columns: dict[tuple[int, str], MappedColumn]


# Of all splits together, as Linux allows a process some 65,000 mappings. The oldest goes first.
MAX_MAPPED = 8192
_parts_in_mapping_order = deque[tuple["weakref.ref[StoredSplit]", int]]()


class StoredSplit:
    """Random access to the rows and tokens of one split of an output.

    A row that is to come several times counts as so many rows, spread over its chunk.
    """

    def __init__(self, output: OutputDir, split: str, info: SplitInfo, version: str = "") -> None:
        self.info = info
        if info.repeats:
            self.info = replace(info, rows=info.repeats.rows, tokens=info.repeats.tokens)
        self._folder = output.split(split)
        self._chunks = chunks_of(output, info, version)
        # Each of these three has a last entry for the split's end.
        self._first_chunks = np.append(np.flatnonzero(self._chunks["is_first"]), len(self._chunks))
        self._row_starts = array("q", offsets_of(self._chunks["rows"]).tobytes())
        self._token_starts = array("q", offsets_of(self._chunks["tokens"]).tobytes())
        self._parts: dict[int, _MappedPart] = {}
        self._columns: dict[tuple[int, str], MappedColumn] = {}
        self.is_slow = False  # then reads wait without the GIL, so that threads can wait together

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_parts": {}, "_columns": {}}  # a worker process maps the files again

    def _chunk_of_row(self, row: int) -> int:
        return bisect_right(self._row_starts, row) - 1

    def _chunk_of_token(self, position: int) -> int:
        return bisect_right(self._token_starts, position) - 1

    @property
    def part_count(self) -> int:
        return len(self._first_chunks) - 1

    def part(self, number: int) -> PartDir:
        return PartDir(self._folder / bytes(self._chunks["name"][self._first_chunks[number]]).hex())

    def part_at(self, row: int) -> tuple[int, int]:
        """Return the number of the part that holds a row, and that part's first row."""
        part = bisect_right(self._first_chunks, self._chunk_of_row(row)) - 1
        return part, self.first_row_of(part)

    def first_row_of(self, part: int) -> int:
        return self._row_starts[int(self._first_chunks[part])]

    def checksums_before(self, part: int) -> str:
        """Return one hash of all the parts before this one."""
        checksums = self._chunks["sha256"][self._first_chunks[:part]]
        return hashlib.sha256(checksums.tobytes()).hexdigest()

    def checksums(self, parts: int) -> list[str]:
        """Return the SHA-256 of each of the first parts."""
        checksums = self._chunks["sha256"][self._first_chunks[:parts]]
        return [bytes(checksum).hex() for checksum in checksums]

    def chunk_sizes(self) -> tuple[Array, Array]:
        """Return the rows and the tokens of each chunk."""
        return self._chunks["rows"], self._chunks["tokens"]

    def _map(self, part: int) -> tuple[pa.Schema, list[pa.RecordBatch]]:
        """Map a part's file, and check it against the manifest. No row is repeated."""
        path = self.part(part).data
        if damage_mark(path).exists():
            raise DamagedError(
                f"{path} has the wrong checksum. Run the command that made it again."
            )
        chunks = self._chunks[self._first_chunks[part] : self._first_chunks[part + 1]]
        fields = ["stored_rows", "stored_tokens"] if self.info.repeats else ["rows", "tokens"]
        sizes = [(rows, tokens) for rows, tokens in chunks[fields].tolist() if rows]
        return map_part(path, sizes, int(chunks["size"][0]))

    @cached_property
    def schema(self) -> pa.Schema:
        schema, _ = self._map(0)
        if self.info.repeats:
            return schema.remove(schema.get_field_index(self.info.repeats.column))
        return schema

    def _repeated_rows(self, batch: pa.RecordBatch) -> Array:
        """Return a chunk's row numbers, each as often as the row is to come."""
        assert self.info.repeats
        return repeated_order(as_numpy(batch[self.info.repeats.column]))

    def record_batches(self, first_row: int = 0) -> Iterator[pa.RecordBatch]:
        """Yield the chunks from the part that holds a row on. Each is mapped only while in use."""
        first_part = self.part_at(first_row)[0] if first_row else 0
        for part in range(first_part, self.part_count):
            for batch in self._map(part)[1]:
                if self.info.repeats:
                    rows = scalars(self._repeated_rows(batch), np.int64)
                    yield batch.drop_columns([self.info.repeats.column]).take(rows)
                else:
                    yield batch

    def sample_of_parts(self, max_parts: int) -> list[pa.RecordBatch]:
        """Return the chunks of at most so many parts, evenly spread. No row is repeated."""
        filled_parts = np.flatnonzero(self._chunks["rows"][self._first_chunks[:-1]])
        stride = max(math.ceil(len(filled_parts) / max_parts), 1)
        return [batch for part in filled_parts[::stride].tolist() for batch in self._map(part)[1]]

    @property
    def can_be_mapped_whole(self) -> bool:
        return self.part_count <= MAX_MAPPED and not self.info.repeats

    def table(self) -> pa.Table:
        """Return all the rows: over the parts' own files if possible, or else over a copy."""
        if not self.can_be_mapped_whole:
            return spooled(self.record_batches(), self.schema)
        return pa.Table.from_batches(self.record_batches(), self.schema)

    def _unmap(self, part: int) -> None:
        mapped = self._parts.pop(part, None)
        if mapped is not None:
            for key in list(mapped.columns):  # a copy, as another thread may add one
                self._columns.pop(key, None)

    def _column(self, chunk: int, name: str) -> MappedColumn:
        """Return a chunk's column. Its part stays mapped until MAX_MAPPED newer ones are."""
        column = self._columns.get((chunk, name))
        if column is not None:
            return column
        part = int(self._first_chunks.searchsorted(chunk, "right")) - 1
        mapped = self._parts.get(part)
        if mapped is None:
            mapped = _MappedPart(self._map(part)[1], {})
            self._parts[part] = mapped
            _parts_in_mapping_order.append((weakref.ref(self), part))
        batch = mapped.batches[chunk - self._first_chunks[part]]
        column = MappedColumn(batch[name])
        if self.info.repeats:
            column = RepeatedColumn(column, self._repeated_rows(batch))
        self._columns[chunk, name] = column
        mapped.columns[chunk, name] = column
        while len(_parts_in_mapping_order) > MAX_MAPPED:
            owner, oldest_part = _parts_in_mapping_order.popleft()
            if split := owner():
                split._unmap(oldest_part)
        return column

    def _token_offsets(self, chunk: int) -> Array:
        """Return where each of a chunk's rows starts among its tokens, and where the last ends."""
        return self._column(chunk, "input_ids").levels[0]

    def cells(self, indices: Array, *names: str) -> dict[str, list[Any]]:
        """Return, for each named column of numbers, its values in these rows."""
        locations = []
        for row in indices.tolist():
            chunk = bisect_right(self._row_starts, row) - 1
            locations.append((chunk, row - self._row_starts[chunk]))
        if self.is_slow:
            for name in names:
                for chunk, row in locations:
                    self._column(chunk, name).touch(row)
        return {
            name: [self._column(chunk, name).cell(row) for chunk, row in locations]
            for name in names
        }

    def place_in_file(self, row: int) -> tuple[int, int]:
        """Return the part that holds a row, and the row's number in that part's file."""
        part, first_row = self.part_at(row)
        if not self.info.repeats:
            return part, row - first_row
        _, batches = self._map(part)
        starts = offsets_of([batch.num_rows for batch in batches])[:-1]
        file_rows = [
            start + self._repeated_rows(batch) for start, batch in zip(starts, batches, strict=True)
        ]
        return part, int(np.concatenate(file_rows)[row - first_row])

    def values(self, row: int, names: list[str]) -> dict[str, Any]:
        """Return one row's values in columns of any type, as Python objects."""
        part, file_row = self.place_in_file(row)
        table = pa.Table.from_batches(self._map(part)[1])
        return {name: table[name][file_row].as_py() for name in names}

    def lengths_by_chunk(self, start: int, stop: int) -> Iterator[Array]:
        """Yield the lengths of a range of rows. It reads the parts' offsets, and no token."""
        first_row = self.part_at(start)[1] if start else 0
        for batch in self.record_batches(start):
            if first_row >= stop:
                return
            lengths = MappedColumn(batch["input_ids"]).lengths()
            yield lengths[max(start - first_row, 0) : stop - first_row]
            first_row += batch.num_rows

    @cached_property
    def lengths(self) -> Array:
        """The length of every row."""
        by_chunk = self.lengths_by_chunk(0, self._row_starts[-1])
        return np.concatenate([np.empty(0), *by_chunk], dtype=np.int32, casting="unsafe")

    def lengths_at(self, indices: Array) -> Array:
        """Return the lengths of some rows. Of a large split, it maps only the parts with them."""
        if self.part_count < MANY_PARTS:
            return np.asarray(self.lengths[indices])
        cells = self.cells(indices, "input_ids")["input_ids"]
        # A cell that is a list holds several choices.
        return np.array(
            [max(map(len, cell)) if isinstance(cell, list) else len(cell) for cell in cells]
        )

    def tokens(self, start: int, stop: int, name: str = "input_ids") -> list[Array]:
        """Return a run of tokens, as one view for each chunk that it lies in."""
        views = []
        while start < stop:
            chunk = self._chunk_of_token(start)
            base = self._token_starts[chunk]
            views.append(np.asarray(self._column(chunk, name).memory[start - base : stop - base]))
            start = self._token_starts[chunk + 1]
        return views

    def tokens_to_end_of_chunk(self, start: int) -> Array:
        return self.tokens(start, self._token_starts[self._chunk_of_token(start) + 1])[0]

    def token_views(
        self, starts: Array, stops: Array, name: str = "input_ids"
    ) -> Iterator[memoryview]:
        """Return one view for each run of tokens, as it is asked for. No run may be empty."""
        edges = np.frombuffer(self._token_starts, np.int64)
        chunks = edges[1:].searchsorted(starts, "right")
        chunk_list = chunks.tolist()
        memory = {chunk: self._column(chunk, name).memory for chunk in set(chunk_list)}
        bases = edges[chunks]
        runs = zip(chunk_list, (starts - bases).tolist(), (stops - bases).tolist(), strict=True)
        views = (memory[chunk][start:stop] for chunk, start, stop in runs)
        if self.is_slow or (stops > edges[1:][chunks]).any():
            return map(partial(self._whole_run, name), views, starts.tolist(), stops.tolist())
        return views

    def _whole_run(
        self, name: str, in_first_chunk: memoryview, start: int, stop: int
    ) -> memoryview:
        """Return a run that may go on into later chunks, or that may have to wait for storage."""
        views = [in_first_chunk]
        if len(in_first_chunk) < stop - start:
            views = [piece.data for piece in self.tokens(start, stop, name)]
        if self.is_slow:
            for view in views:
                touch(np.asarray(view))
        return views[0] if len(views) == 1 else join_views(views).data

    def gather(self, starts: Array, stops: Array) -> Array:
        """Return a copy of several runs of tokens, end to end."""
        is_filled = starts < stops
        if not is_filled.all():
            return self.gather(starts[is_filled], stops[is_filled])
        return join_views(list(self.token_views(starts, stops)))

    def token_at_row(self, row: int) -> int:
        """Return the position of a row's first token."""
        if row >= self._row_starts[-1]:
            return self._token_starts[-1]
        chunk = self._chunk_of_row(row)
        offset = self._token_offsets(chunk)[row - self._row_starts[chunk]]
        return self._token_starts[chunk] + int(offset)

    def row_at(self, position: int) -> int:
        """Return the row that holds a token."""
        chunk = self._chunk_of_token(position)
        offset = position - self._token_starts[chunk]
        row_in_chunk = int(self._token_offsets(chunk).searchsorted(offset, "right")) - 1
        return self._row_starts[chunk] + row_in_chunk

    def extent_at(self, position: int) -> tuple[int, int]:
        """Return the positions at which the row that holds a token starts and ends."""
        chunk = self._chunk_of_token(position)
        row = self.row_at(position) - self._row_starts[chunk]
        start, stop = self._token_offsets(chunk)[row : row + 2].tolist()
        return self._token_starts[chunk] + start, self._token_starts[chunk] + stop

    def row_edges(self, chunk: int) -> Array:
        """Return the positions at which a chunk's rows start, and that at which it ends."""
        return np.asarray(self._token_starts[chunk] + self._token_offsets(chunk))

    def starts_row(self, start: int, stop: int) -> Array:
        """Return, for each token of a run, whether it is the first of its row."""
        is_first = np.zeros(stop - start, bool)
        position = start
        while position < stop:
            chunk = self._chunk_of_token(position)
            base = self._token_starts[chunk]
            offsets = self._token_offsets(chunk)
            first, last = offsets.searchsorted([position - base, stop - base])
            is_first[offsets[first:last] + base - start] = True
            position = self._token_starts[chunk + 1]
        return is_first
