"""Several documents in one row, kept apart by position ids that start again."""

from bisect import bisect_right
from copy import copy
from itertools import accumulate, pairwise
from typing import ClassVar

import numpy as np
import pyarrow as pa

from prepkit.errors import InputError, unknown
from prepkit.kernels.columns import IGNORE, Array, offsets_of
from prepkit.loading.packed_rows import PackedPieces, Packing
from prepkit.loading.packing import PACKERS
from prepkit.loading.padding import Batch
from prepkit.loading.views.base import TOKEN_LABELS, View, counting, shifted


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

    def __len__(self) -> int:
        return self._first_rows[-1]

    def token_runs(self, indices: Array) -> tuple[Array, Array]:
        starts, lengths, _ = self._pieces(indices)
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

    def _pieces(self, indices: Array) -> tuple[Array, Array, Array]:
        """The starts and lengths of the rows' pieces, in order, and how many each row has."""
        segments = ((bisect_right(self._first_rows, at) - 1, at) for at in indices.tolist())
        found = [self._packings[n].pieces(at - self._first_rows[n]) for n, at in segments]
        starts, lengths = np.frombuffer(b"".join(found), np.int64).reshape(-1, 2).T
        return starts, lengths, np.array(list(map(len, found)), np.int64) // 2

    def stored_rows(self, index: int, key: Array) -> list[int]:
        return list(map(self.stored.row_at, self._pieces(np.array([index]))[0].tolist()))

    def _flat(self, indices: Array) -> tuple[Batch, Array]:
        """The rows' columns end to end, and the rows' lengths."""
        starts, lengths, counts = self._pieces(indices)
        ids, positions = self.stored.gather(starts, starts + lengths), counting(lengths)
        labels = self.stored.gather(starts, starts + lengths, self._labels) if self._labels else ids
        # A document's first token would be predicted from the document before it.
        labels = np.where(positions == 0, IGNORE, labels.astype(np.int32))
        labels = shifted(labels) if self.options.shift else labels
        flat = {"input_ids": ids, "position_ids": positions, "labels": labels}
        if self.options.segment_ids:
            flat["segment_ids"] = (counting(counts) + 1).repeat(lengths)
        return flat, np.add.reduceat(lengths, offsets_of(counts)[:-1])

    def batch(self, indices: Array, keys: Array) -> Batch:
        return self.padded(*self._flat(indices))

    def table(self, epoch: int) -> pa.Table:
        return self.flat_table(self._flat)
