"""Several documents in one row, kept apart by position ids that start again."""

from bisect import bisect_left
from collections.abc import Iterator
from copy import copy
from itertools import accumulate, islice, pairwise
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa

from prepkit.errors import InputError, unknown
from prepkit.kernels.columns import Array, id_dtype, offsets_of
from prepkit.kernels.ragged import Ragged
from prepkit.loading.mapped_columns import join_views
from prepkit.loading.packed_rows import InMemoryPacking, Packing
from prepkit.loading.packing import PACKERS
from prepkit.loading.padding import Batch
from prepkit.loading.views.base import TOKEN_LABELS, View, positions_within
from prepkit.loading.views.packed_batches import PackedBatch


def _token_labels(view: View) -> str | None:
    """Return the name of the stored column that has a label for each token, if there is one."""
    for name in view.stored_columns_meaning("token_labels"):
        if name in view.batch_columns:
            return name
    return None


def why_not_packable(view: View) -> str | None:
    """Return the reason why a view's rows cannot be packed, or None if they can."""
    manifest = view.manifest
    if manifest.tokenizer.family != "causal":
        return (
            f"{manifest.tokenizer.name} is no causal model's tokenizer. Other models attend across "
            "position ids that start again, and RoBERTa counts its positions from 2"
        )
    if view.padding.named("verdict"):
        return "each of its rows has a verdict of its own"
    if manifest.layout != "blocks" and not (manifest.layout == "rows" and _token_labels(view)):
        return f"its recipe, {manifest.recipe['name']}, has no label for each token"
    return None


class PackedView(View):
    """Rows that each hold several pieces. A piece is a document, or `seq_len` tokens of one."""

    added_columns: ClassVar = TOKEN_LABELS
    joins_rows = True

    def open(self) -> None:
        if self.options.pack not in PACKERS:
            raise unknown("packing", str(self.options.pack), PACKERS)
        if reason := why_not_packable(self):
            raise InputError(
                f"{self.output.root} cannot be packed: {reason}. Load it without pack=."
            )
        self._labels = _token_labels(self)
        if self._labels and self.seq_len < self.manifest.seq_len:
            by_chunk = self.stored.lengths_by_chunk(0, self.stored.info.rows)
            if any(lengths.max(initial=0) > self.seq_len for lengths in by_chunk):
                self.require_room()
        self._pack(())

    def _pack(self, breaks: tuple[int, ...]) -> None:
        """Pack the documents between each two breaks apart from the others."""
        self._packings: list[Packing | InMemoryPacking] = [
            Packing(
                self.stored,
                documents=range(start, stop),
                packer=str(self.options.pack),
                width=self.seq_len,
                folder=self.output.index,
                version=self.manifest.fingerprint,
            )
            for start, stop in pairwise((0, *breaks, self.stored.info.rows))
        ]
        self._first_rows = list(accumulate(map(len, self._packings), initial=0))

    def in_segments(self, breaks: tuple[int, ...]) -> Self:
        view = copy(self)
        view._pack(breaks)
        return view

    @property
    def can_join_batches(self) -> bool:
        return True

    def __len__(self) -> int:
        return self._first_rows[-1]

    def token_runs(self, indices: Array) -> tuple[Array, Array]:
        starts, lengths = self._pieces(indices).values.T
        order = np.argsort(starts)
        starts = starts[order]
        lengths = lengths[order]
        stops = starts + lengths
        # The pieces of a document that was longer than a row are joined again.
        goes_on = (starts[1:] == stops[:-1]) & (lengths[:-1] == self.seq_len)
        for piece in np.flatnonzero(goes_on).tolist():
            next_document_start, _ = self.stored.extent_at(int(stops[piece]))
            goes_on[piece] = next_document_start < stops[piece]
        return starts[np.append(True, ~goes_on)], stops[np.append(~goes_on, True)]

    def with_leftovers(self, starts: Array, stops: Array) -> Self:
        view = copy(self)
        leftovers = InMemoryPacking(starts, stops, str(self.options.pack), self.seq_len)
        view._packings = [*self._packings, leftovers]
        view.leftover_rows = len(leftovers)
        return view

    def _pieces(self, indices: Array) -> Ragged:
        """Return the start and the length of each piece of each of these rows."""
        if len(self._packings) == 1:
            return self._packings[0].pieces(indices)
        segments = np.searchsorted(self._first_rows, indices, "right") - 1
        pieces = self._packings[0].pieces(indices[segments == 0])
        for segment in range(1, len(self._packings)):
            is_in_segment = segments == segment
            rows = indices[is_in_segment] - self._first_rows[segment]
            is_new = is_in_segment[segments <= segment]
            pieces = pieces.merged(self._packings[segment].pieces(rows), is_new)
        return pieces

    def stored_rows(self, index: int, key: Array) -> list[int]:
        starts = self._pieces(np.array([index])).values[:, 0]
        return list(map(self.stored.row_at, starts.tolist()))

    @property
    def bytes_per_token(self) -> int:
        """How much of a `PackedBatch` each of its tokens takes."""
        id_bytes = np.dtype(id_dtype(self.manifest.tokenizer.vocab_size)).itemsize
        return id_bytes + 4 if self._labels else id_bytes

    def _padded_matrix(
        self, name: str, views: Iterator[memoryview], count: int, padding: list[tuple[int, int]]
    ) -> Array:
        """Copy the next `count` pieces of a stored column into a matrix.

        `padding` says, for each row that is not full, after how many pieces it ends, and where.
        """
        # Only one batch's views exist at a time. Thousands would set the garbage collector off.
        pieces = list(islice(views, count))
        if padding:
            filler = np.full(self.seq_len, self.padding.fill(name), pieces[0].format).data
            for pieces_before, row_length in reversed(padding):
                pieces.insert(pieces_before, filler[row_length:])
        return join_views(pieces).reshape(-1, self.seq_len)

    def read(self, indices: Array, sizes: list[int]) -> list[PackedBatch]:
        """Read these rows as several batches of these sizes. The arithmetic is done for all."""
        pieces = self._pieces(indices)
        starts, lengths = pieces.values.T
        stops = starts + lengths
        id_views = self.stored.token_views(starts, stops)
        if self._labels:
            label_views = self.stored.token_views(starts, stops, self._labels)

        # From here on, a row's padding counts as one more document.
        row_lengths = np.add.reduceat(lengths, pieces.offsets[:-1])
        (padded_rows,) = (row_lengths < self.seq_len).nonzero()
        row_ends = pieces.offsets[padded_rows + 1]
        lengths = np.insert(lengths, row_ends, self.seq_len - row_lengths[padded_rows])
        edges = offsets_of(lengths).astype(np.int32)
        starts_in_row = (edges % self.seq_len).astype(id_dtype(self.seq_len))
        segment_ids = None
        if self.options.segment_ids:
            segment_ids = np.insert(positions_within(pieces.lengths) + 1, row_ends, 0)

        first_pieces = pieces.offsets.tolist()
        padded_list = padded_rows.tolist()
        row_length_list = row_lengths.tolist()
        length_list = lengths.tolist()
        batches = []
        for start, stop in pairwise(accumulate(sizes, initial=0)):
            padded_before = bisect_left(padded_list, start)
            padded = padded_list[padded_before : bisect_left(padded_list, stop)]
            count = first_pieces[stop] - first_pieces[start]
            padding = [
                (first_pieces[row + 1] - first_pieces[start], row_length_list[row])
                for row in padded
            ]
            labels = None
            if self._labels:
                labels = self._padded_matrix(self._labels, label_views, count, padding)
            first = first_pieces[start] + padded_before  # its first document
            last = first + count + len(padded)
            batch = PackedBatch(
                ids=self._padded_matrix("input_ids", id_views, count, padding),
                labels=labels,
                padded_rows=[(row - start, row_length_list[row]) for row in padded],
                lengths=lengths[first:last],
                starts_in_row=starts_in_row[first:last],
                segment_ids=None if segment_ids is None else segment_ids[first:last],
                edges=edges[first : last + 1] - edges[first],
                longest=max(length_list[first:last]),
                shift=self.options.shift,
            )
            batches.append(batch)
        return batches

    def batch(self, indices: Array, keys: Array) -> Batch:
        (packed,) = self.read(indices, [len(indices)])
        return packed.columns(wide=False, boundaries=False)

    def _flat(self, indices: Array) -> tuple[Batch, Array]:
        """Return the rows' columns end to end, without padding, and the rows' lengths."""
        (packed,) = self.read(indices, [len(indices)])
        lengths = np.full(len(indices), self.seq_len)
        for row, length in packed.padded_rows:
            lengths[row] = length
        is_real = np.arange(self.seq_len) < lengths[:, None]
        batch = packed.columns(wide=False, boundaries=False)
        return {name: values[is_real] for name, values in batch.items()}, lengths

    def table(self, epoch: int) -> pa.Table:
        return self.flat_table(self._flat)
