from unittest.mock import patch

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from prepkit.store import spill

ROW = np.dtype([("number", "<i8")])


@given(st.lists(st.lists(st.integers(0, 299), max_size=9), max_size=9), st.integers(8, 200))
def test_each_bucket_gives_its_rows_in_order_however_often_they_go_to_disk(batches, buffered):
    sorter, count = spill.Spill(ROW, 300), 0
    with patch.object(spill, "MAX_BUFFERED_BYTES", buffered):
        for buckets in batches:
            sorter.add(np.arange(count, count + len(buckets)).view(ROW), np.array(buckets, int))
            count += len(buckets)
    joined = [bucket for buckets in batches for bucket in buckets]
    for bucket in {0, *joined}:
        rows = np.concatenate(list(sorter.read(bucket)))["number"].tolist()
        assert rows == [number for number, its in enumerate(joined) if its == bucket]
    sorter.close()
