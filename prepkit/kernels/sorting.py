"""Small operations on sorted arrays, and on values that are to be sorted."""

import numpy as np

from prepkit.kernels.columns import Array


def starts_of_runs(values: Array) -> Array:
    """Return True for each value that is the first, or that differs from the one before it."""
    is_start = np.ones(len(values), bool)
    is_start[1:] = values[1:] != values[:-1]
    return is_start


def sortable_bits(floats: Array) -> Array:
    """Return unsigned integers of the floats' width, which sort as the floats do."""
    unsigned = np.dtype(f"u{floats.itemsize}")
    bits = (floats + 0).view(unsigned)  # adding zero turns -0.0 into 0.0
    sign_bit = unsigned.type(1 << (8 * floats.itemsize - 1))
    return np.where(bits & sign_bit, ~bits, bits | sign_bit)
