"""A part's bytes are those that Arrow writes for its batches joined."""

import tempfile
from pathlib import Path

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from prepkit.store.parts import PartWriter

ROWS = st.lists(st.lists(st.integers(0, 65535), max_size=5), min_size=2, max_size=5)


@given(st.lists(ROWS, min_size=1, max_size=4), st.sampled_from(["uint16", "int32"]), st.booleans())
def test_small_batches_become_one(batches_of_rows, dtype, has_labels):
    batches = []
    for rows in batches_of_rows:
        columns = {"input_ids": pa.array(rows, pa.large_list(pa.type_for_alias(dtype)))}
        if has_labels:
            columns["labels"] = pa.array(map(len, rows))
        batches.append(pa.record_batch(columns)[1:])  # a slice does not start at its buffers
    expected = pa.BufferOutputStream()
    with pa.ipc.new_stream(expected, batches[0].schema) as stream:
        stream.write_batch(pa.concat_batches(batches))

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "data.arrow")
        writer = PartWriter(lambda: path, batches[0].schema)
        for batch in batches:
            writer.write(batch)
        writer.finish()
        assert path.read_bytes() == expected.getvalue().to_pybytes()
