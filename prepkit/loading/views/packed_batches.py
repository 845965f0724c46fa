"""The columns of packed rows, which all follow from their ids and their documents' lengths."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from prepkit.kernels.columns import IGNORE, Array, id_dtype
from prepkit.loading.padding import Batch, boundary_columns
from prepkit.loading.views.base import shifted


@lru_cache(maxsize=2)
def _columns_of_tokens(rows: int, width: int) -> Array:
    """Return the column of each token of a matrix, row after row."""
    return np.tile(np.arange(width, dtype=id_dtype(width)), rows)


class PackedBatch(NamedTuple):
    """Packed rows as they have been read, without the columns that can be worked out.

    A loader's thread hands them over in this form. It is small, and each column is later written
    once, in the type that the model takes. A row's padding counts as one more document.
    """

    ids: Array  # a matrix, with the padding
    labels: Array | None  # a matrix of the stored labels, or None if the labels are the ids
    padded_rows: list[tuple[int, int]]  # each row that has padding, and where that starts
    # These three have a value for each document.
    lengths: Array
    starts_in_row: Array
    segment_ids: Array | None
    edges: Array  # where each document starts among all the tokens, and where the last one ends
    longest: int
    shift: bool

    def columns(self, *, wide: bool, boundaries: bool) -> Batch:
        """Return the batch that a model takes.

        Args:
            wide: Give new int64 arrays, in place of the narrowest ones.
            boundaries: Add the columns with which attention keeps the documents apart.
        """
        dtype = np.int64 if wide else np.int32
        ids = self.ids
        shape = ids.shape
        positions: Array = self.starts_in_row.repeat(self.lengths)
        np.subtract(_columns_of_tokens(*shape), positions, out=positions)
        positions = positions.reshape(shape)
        if wide:
            positions = positions.astype(dtype)
            ids = ids.astype(dtype)

        if self.labels is None:
            labels = self.ids.astype(dtype)
            for row, start in self.padded_rows:
                labels[row, start:] = IGNORE
        else:
            labels = self.labels.astype(dtype)
        # A document's first token would be predicted from the document before it.
        labels.put(self.edges[:-1], IGNORE)
        if self.shift:
            labels = shifted(labels).astype(dtype, copy=False)

        batch = {"input_ids": ids, "position_ids": positions, "labels": labels}
        if self.segment_ids is not None:
            batch["segment_ids"] = (
                self.segment_ids.astype(dtype).repeat(self.lengths).reshape(shape)
            )
        if boundaries:
            batch |= boundary_columns(self.edges, self.lengths, self.longest, shape)
        return batch
