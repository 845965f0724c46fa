"""Whole-batch operations equal the same on Python lists."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from prepkit.kernels.ragged import Ragged

ROW = st.lists(st.integers(0, 99), max_size=5) | st.just(list(range(900)))


def ragged(rows):
    return Ragged.of([np.array(row) for row in rows])


def lists(found):
    assert found.column(np.int32).to_pylist() == [row.tolist() for row in found.rows()]
    return [row.tolist() for row in found.rows()]


@given(st.lists(st.tuples(ROW, ROW, st.booleans(), st.integers(0, 1000)), max_size=6))
def test_joining_taking_cutting_and_merging(cases):
    firsts, seconds = ([case[side] for case in cases] for side in (0, 1))
    mask = np.array([case[2] for case in cases], bool)
    joined = Ragged.joined([7, ragged(firsts), 8, ragged(seconds)])
    assert lists(joined) == [[7, *a, 8, *b] for a, b, *_ in cases]
    assert lists(joined.take(mask)) == [[7, *a, 8, *b] for a, b, taken, _ in cases if taken]
    assert lists(joined.take(~mask).merged(joined.take(mask), mask)) == lists(joined)
    lengths = np.array([min(len(a), most) for a, _, _, most in cases], np.int64)
    assert lists(ragged(firsts).shortened(lengths)) == [a[:most] for a, _, _, most in cases]
    ends = ragged(firsts).shortened(lengths, keep_end=True)
    assert lists(ends) == [a[max(len(a) - most, 0) :] for a, _, _, most in cases]
