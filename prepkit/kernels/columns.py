"""Between numpy and Arrow columns, through buffers: `pa.array` would import pandas (0.5 s)."""

import ctypes
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa

Array: TypeAlias = npt.NDArray[Any]

IGNORE = -100  # the label that torch's losses skip
UNLABELLED = -1  # a stored class label that is no class, as on the Hub


def id_dtype(vocab_size: int) -> type[np.integer[Any]]:
    """Return the type in which a vocabulary's ids are stored."""
    return np.uint16 if vocab_size <= 2**16 else np.int32


def offsets_of(lengths: npt.ArrayLike) -> Array:
    """Return running totals from 0. They are 64-bit, as one part may pass 2**31 tokens."""
    return np.concatenate([[0], np.cumsum(np.asarray(lengths, np.int64))])


def scalars(values: npt.ArrayLike, dtype: npt.DTypeLike) -> pa.Array:
    """Return a column of numbers, which shares their memory if they have that type already."""
    data = np.ascontiguousarray(values, dtype)
    buffers = [None, pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.from_numpy_dtype(data.dtype), len(data), buffers)


def strings(texts: Sequence[str]) -> pa.Array:
    encoded = [text.encode() for text in texts]
    offsets = offsets_of(list(map(len, encoded)))
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.large_string(), len(texts), buffers)


def from_numpy(values: Array, is_valid: Array) -> pa.Array:
    """Return a column of numbers, flags or short texts, with nulls."""
    if values.dtype.kind == "S":
        column = strings([text.decode() for text in values.tolist()])
    elif values.dtype.kind == "b":
        column = scalars(values, np.int8).cast(pa.bool_())
    else:
        column = scalars(values, values.dtype)
    valid = pa.py_buffer(np.packbits(is_valid, bitorder="little"))
    return pa.Array.from_buffers(column.type, len(column), [valid, *column.buffers()[1:]])


def nest(values: pa.Array, lengths: npt.ArrayLike) -> pa.Array:
    """Cut a flat column into lists of the given lengths."""
    return pa.LargeListArray.from_arrays(scalars(offsets_of(lengths), np.int64), values)


def lists(rows: Sequence[Sequence[Array]], dtype: npt.DTypeLike) -> pa.Array:
    """Return a list column. Each row comes as its segments, and is copied only here."""
    segments = [segment for row in rows for segment in row] or [np.empty(0)]
    values = np.concatenate(segments, dtype=dtype, casting="unsafe")
    return nest(scalars(values, dtype), [sum(map(len, row)) for row in rows])


def spans(pairs: Array) -> pa.Array:
    """Return a column of [start, end] from an (n, 2) array. A negative start becomes null."""
    valid = pa.py_buffer(np.packbits(pairs[:, 0] >= 0, bitorder="little"))
    children = [scalars(pairs.ravel(), np.int32)]
    return pa.Array.from_buffers(pa.list_(pa.int32(), 2), len(pairs), [valid], children=children)


def as_numpy(column: pa.Array) -> Array:
    """Return a read-only view of a numeric column."""
    dtype = np.dtype(column.type.to_pandas_dtype())
    if not len(column):
        return np.empty(0, dtype)
    return np.frombuffer(column.buffers()[1], dtype, len(column), column.offset * dtype.itemsize)


def count_tokens(column: pa.Array) -> int:
    """Return how many values a list column holds, at any depth."""
    while pa.types.is_large_list(column.type):
        column = column.values
    return len(column)


def tokens_per_row(column: pa.Array) -> Array:
    """Return how many values each row of a list column holds, at any depth."""
    edges = np.arange(len(column) + 1)
    while pa.types.is_large_list(column.type) and len(column):
        edges = as_numpy(column.offsets)[edges]
        column = column.values
    return np.diff(edges)


def longest_list(column: pa.Array) -> int:
    """Return the length of the longest of a column's innermost lists."""
    while pa.types.is_large_list(column.type.value_type):
        column = column.values
    return int(np.diff(as_numpy(column.offsets)).max(initial=0))


def touch(values: Array) -> None:
    """Bring mapped values into memory. A page fault holds the GIL, but not inside this call."""
    ctypes.memmove(ctypes.create_string_buffer(values.nbytes), values.ctypes.data, values.nbytes)
