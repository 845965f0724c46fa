"""The columns of packed rows, which all follow from their ids and their documents' lengths."""

from bisect import bisect_left

import numpy as np

from prepkit.kernels.columns import IGNORE, Array, id_dtype, offsets_of
from prepkit.kernels.ragged import Ragged
from prepkit.loading.padding import Batch, boundary_columns
from prepkit.loading.views.base import ViewOptions, positions_within, shifted


class PackedRows:
    """Packed rows that have been read, from which batches of neighbouring rows are made.

    A loader's thread hands the rows of several steps over in this form. It is small, and each
    column is later written once, in the type that the model takes.

    Args:
        ids: A matrix of the rows, with their padding.
        labels: A matrix of their stored labels, or None if the labels are the ids.
        piece_lengths: For each row, the lengths of the documents in it.
        padding: For each row, how many places follow its last document.
    """

    def __init__(
        self,
        ids: Array,
        labels: Array | None,
        piece_lengths: Ragged,
        padding: Array,
        options: ViewOptions,
    ) -> None:
        self._ids = ids
        self._labels = labels
        self._options = options
        width = ids.shape[1]
        self.row_lengths = width - padding

        # A row's padding counts as one more document.
        (padded_rows,) = padding.nonzero()
        self._padded_rows = padded_rows.tolist()
        row_ends = piece_lengths.offsets[padded_rows + 1]
        self._lengths = piece_lengths.values
        if self._padded_rows:
            self._lengths = np.insert(self._lengths, row_ends, padding[padded_rows])
        self._length_list = self._lengths.tolist()
        self._edges = offsets_of(self._lengths).astype(np.int32)
        starts_in_row = (self._edges % width).astype(id_dtype(width))
        # Each row's first document, and then the count of all documents.
        self._first_documents = (starts_in_row == 0).nonzero()[0].tolist()
        self._positions = starts_in_row[:-1].repeat(self._lengths).reshape(ids.shape)
        np.subtract(np.arange(width, dtype=id_dtype(width)), self._positions, out=self._positions)
        if options.segment_ids:
            self._segment_ids = np.insert(positions_within(piece_lengths.lengths) + 1, row_ends, 0)

    def batch(self, start: int, stop: int, *, wide: bool, boundaries: bool) -> Batch:
        """Return a range of the rows as a batch.

        Args:
            wide: Give new int64 arrays, in place of the narrowest ones.
            boundaries: Add the columns with which attention keeps the documents apart.
        """
        dtype = np.int64 if wide else np.int32
        ids = self._ids[start:stop]
        first = self._first_documents[start]
        last = self._first_documents[stop]
        lengths = self._lengths[first:last]
        length_list = self._length_list[first:last]
        edges = self._edges[first : last + 1] - self._edges[first]

        if self._labels is None:
            labels = ids.astype(dtype)
            padded = self._padded_rows
            for row in padded[bisect_left(padded, start) : bisect_left(padded, stop)]:
                labels[row - start, self.row_lengths[row] :] = IGNORE
        else:
            labels = self._labels[start:stop].astype(dtype)
        # A document's first token would be predicted from the document before it.
        labels.put(edges[:-1], IGNORE)
        if self._options.shift:
            labels = shifted(labels).astype(dtype, copy=False)

        positions = self._positions[start:stop]
        if wide:
            ids = ids.astype(dtype)
            positions = positions.astype(dtype)

        batch = {"input_ids": ids, "position_ids": positions, "labels": labels}
        if self._options.segment_ids:
            segment_ids = self._segment_ids[first:last].astype(dtype)
            batch["segment_ids"] = segment_ids.repeat(lengths).reshape(ids.shape)
        if boundaries:
            batch |= boundary_columns(edges, lengths, max(length_list), ids.shape)
        return batch
