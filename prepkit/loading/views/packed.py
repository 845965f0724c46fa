"""Several documents in one row, kept apart by position ids that start again."""

from copy import copy
from itertools import accumulate, pairwise
from typing import ClassVar

import numpy as np
import pyarrow as pa

from prepkit.errors import InputError, unknown
from prepkit.kernels.columns import Array
from prepkit.kernels.ragged import Ragged
from prepkit.loading.packed_rows import PackedPieces, Packing
from prepkit.loading.packing import PACKERS
from prepkit.loading.padding import Batch
from prepkit.loading.stored import join_views
from prepkit.loading.views.base import TOKEN_LABELS, View
from prepkit.loading.views.packed_batches import PackedRows


def _token_labels(view: View) -> str | None:
    return next((n for n in view.names if view.stored_columns[n].meaning == "token_labels"), None)


def why_not_packable(view: View) -> str | None:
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
    makes: ClassVar = TOKEN_LABELS
    joins_rows = True

    def open(self) -> None:
        if self.options.pack not in PACKERS:
            raise unknown("packing", str(self.options.pack), PACKERS)
        if why := why_not_packable(self):
            raise InputError(f"{self.output.root} cannot be packed: {why}. Load it without pack=.")
        self._labels = _token_labels(self)
        if self._labels and self.seq_len < self.manifest.seq_len:
            runs = self.stored.length_runs(0, self.stored.info.rows)
            if any(lengths.max(initial=0) > self.seq_len for lengths in runs):
                self.require_room()
        self._pack(())

    def _pack(self, breaks: tuple[int, ...]) -> None:
        shape = str(self.options.pack), self.seq_len, self.output.index, self.manifest.fingerprint
        spans = pairwise((0, *breaks, self.stored.info.rows))
        self._packings: list[Packing | PackedPieces] = [
            Packing(self.stored, range(*span), *shape) for span in spans
        ]
        self._first_rows = list(accumulate(map(len, self._packings), initial=0))

    def in_segments(self, breaks: tuple[int, ...]) -> "PackedView":
        other = copy(self)
        other._pack(breaks)
        return other

    @property
    def can_join_batches(self) -> bool:
        return True

    def __len__(self) -> int:
        return self._first_rows[-1]

    def token_runs(self, indices: Array) -> tuple[Array, Array]:
        starts, lengths = self._pieces(indices).values.T
        order = np.argsort(starts)
        starts, stops = starts[order], (starts + lengths)[order]
        # The pieces of a document that was longer than a row are joined again.
        goes_on = (starts[1:] == stops[:-1]) & (lengths[order][:-1] == self.seq_len)
        for place in np.flatnonzero(goes_on).tolist():
            goes_on[place] = self.stored.extent_at(int(stops[place]))[0] < stops[place]
        return starts[np.append(True, ~goes_on)], stops[np.append(~goes_on, True)]

    def with_rest(self, starts: Array, stops: Array) -> "PackedView":
        other = copy(self)
        rest = PackedPieces(starts, stops, str(self.options.pack), self.seq_len)
        other._packings = [*self._packings, rest]
        other.rest_rows = len(rest)
        return other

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
