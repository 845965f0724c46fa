"""The keys by which ranks and --prefer order floats."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from prepkit.kernels.sorting import sortable_bits


@settings(max_examples=50, derandomize=True)
@given(st.lists(st.floats(allow_nan=False, width=32), max_size=8), st.sampled_from(["f4", "f8"]))
def test_bits_compare_as_their_floats_do(values, dtype):
    floats = np.array([*values, 0.0, -0.0], dtype)
    bits = sortable_bits(floats)
    assert np.array_equal(bits[:, None] < bits, floats[:, None] < floats)
