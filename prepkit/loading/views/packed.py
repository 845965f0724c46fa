"""Several documents in one row, kept apart by position ids that start again."""

from copy import copy
from itertools import accumulate, pairwise
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa

from prepkit.errors import InputError, unknown
from prepkit.kernels.columns import Array
from prepkit.kernels.ragged import Ragged
from prepkit.loading.mapped_columns import join_views
from prepkit.loading.packed_rows import InMemoryPacking, Packing
from prepkit.loading.packing import PACKERS
from prepkit.loading.padding import Batch
from prepkit.loading.views.base import TOKEN_LABELS, View
from prepkit.loading.views.packed_batches import PackedRows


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

    def _stored_column(self, name: str, pieces: Ragged, padding: Array) -> Array:
        """Copy the rows' pieces of a stored column into a matrix, with each row's padding."""
        starts, lengths = pieces.values.T
        views = self.stored.token_views(starts, starts + lengths, name)
        filler = np.full(padding.max(), self.padding.fill(name), views[0].format).data
        padded_rows = padding.nonzero()[0][::-1]  # from the last, so that no place moves
        row_ends = pieces.offsets[padded_rows + 1].tolist()
        for row_end, places in zip(row_ends, padding[padded_rows].tolist(), strict=True):
            views.insert(row_end, filler[:places])
        return join_views(views).reshape(-1, self.seq_len)

    def read(self, indices: Array) -> PackedRows:
        """Read the stored columns of these rows, and leave the other columns for later."""
        pieces = self._pieces(indices)
        lengths = Ragged(pieces.values[:, 1].copy(), pieces.offsets)
        padding = self.seq_len - np.add.reduceat(lengths.values, lengths.offsets[:-1])
        ids = self._stored_column("input_ids", pieces, padding)
        labels = self._stored_column(self._labels, pieces, padding) if self._labels else None
        return PackedRows(ids, labels, lengths, padding, self.options)

    def batch(self, indices: Array, keys: Array) -> Batch:
        return self.read(indices).batch(0, len(indices), wide=False, boundaries=False)

    def _flat(self, indices: Array) -> tuple[Batch, Array]:
        """Return the rows' columns end to end, without padding, and the rows' lengths."""
        rows = self.read(indices)
        batch = rows.batch(0, len(indices), wide=False, boundaries=False)
        is_real = np.arange(self.seq_len) < rows.row_lengths[:, None]
        return {name: values[is_real] for name, values in batch.items()}, rows.row_lengths

    def table(self, epoch: int) -> pa.Table:
        return self.flat_table(self._flat)
