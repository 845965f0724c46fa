"""Rows of different lengths in one array, so that a whole batch is cut and joined at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from prepkit.kernels.columns import Array, offsets_of, scalars

_LONG_ROW = 200  # from here on, copying row by row beats an index for every value


def spread(starts: Array, lengths: Array) -> Array:
    """Return the numbers of several ranges, end to end."""
    numbers: Array = (starts - lengths.cumsum() + lengths).repeat(lengths)
    numbers += np.arange(len(numbers))
    return numbers


@dataclass(frozen=True)
class Ragged:
    """Rows of different lengths: all their values end to end, and where each row starts."""

    values: Array
    offsets: Array  # from 0, and one more than there are rows

    @classmethod
    def of(cls, rows: Sequence[Array], dtype: npt.DTypeLike = np.uint32) -> Self:
        values = np.concatenate(rows, dtype=dtype, casting="unsafe") if rows else np.empty(0, dtype)
        return cls(values, offsets_of(list(map(len, rows))))

    @classmethod
    def gathered(cls, values: Array, starts: Array, lengths: Array) -> Self:
        """Return a copy of several ranges of an array, each as one row."""
        offsets = offsets_of(lengths)
        if offsets[-1] <= _LONG_ROW * len(lengths):
            return cls(values.take(spread(starts, lengths), axis=0), offsets)
        spans = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
        return cls(np.concatenate([values[start:stop] for start, stop in spans]), offsets)

    @classmethod
    def joined(cls, parts: Sequence["Ragged | int"]) -> Self:
        """Join the parts' rows side by side. A part that is a number stands once in each row."""
        lengths = lengths_of(parts)
        offsets = offsets_of(lengths.sum(axis=1))
        values = np.empty(offsets[-1], np.uint32)
        part_numbers = np.tile(np.arange(len(parts), dtype=np.int8), len(lengths))
        part_of_value = part_numbers.repeat(lengths.ravel())
        starts = offsets[:-1].copy()
        for number, part in enumerate(parts):
            if isinstance(part, Ragged):
                values[part_of_value == number] = part.values
            else:
                values[starts] = part
            starts += lengths[:, number]
        return cls(values, offsets)

    @cached_property
    def lengths(self) -> Array:
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def row(self, index: int) -> Array:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    def rows(self) -> list[Array]:
        return [self.values[start:stop] for start, stop in pairwise(self.offsets.tolist())]

    def take(self, indices: Array) -> Self:
        """Return the rows at some indices, or those where a mask is set."""
        if indices.dtype == bool and indices.all():
            return self
        return self.gathered(self.values, self.offsets[:-1][indices], self.lengths[indices])

    def shortened(self, lengths: Array, *, keep_end: bool = False) -> Self:
        """Return each row truncated to a length. `keep_end` drops its start, and not its end."""
        if np.array_equal(lengths, self.lengths):
            return self
        starts = self.offsets[1:] - lengths if keep_end else self.offsets[:-1]
        return self.gathered(self.values, starts, lengths)

    def merged(self, others: "Ragged", is_other: Array) -> Self:
        """Interleave these rows with others. `is_other` says which of all the rows are those."""
        if not len(others):
            return self
        lengths = np.empty(len(is_other), np.int64)
        lengths[is_other] = others.lengths
        lengths[~is_other] = self.lengths
        mask = is_other.repeat(lengths)
        values = np.empty((len(mask), *self.values.shape[1:]), self.values.dtype)
        values[mask] = others.values
        values[~mask] = self.values
        return type(self)(values, offsets_of(lengths))

    def grouped(self, counts: npt.ArrayLike) -> Self:
        """Join neighbouring rows. Each count says how many rows make the next new one."""
        return type(self)(self.values, self.offsets[offsets_of(counts)])

    def column(self, dtype: npt.DTypeLike) -> pa.Array:
        """Return the rows as an Arrow column of lists."""
        offsets = scalars(self.offsets, np.int64)
        return pa.LargeListArray.from_arrays(offsets, scalars(self.values, dtype))


def lengths_of(parts: Sequence[Ragged | int]) -> Array:
    """Return a matrix of each row's length in each part. A part that is a number has length 1."""
    lengths = (part.lengths if isinstance(part, Ragged) else 1 for part in parts)
    return np.stack(np.broadcast_arrays(*lengths), axis=1)
