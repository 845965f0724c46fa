"""Tables that may be larger than memory."""

import tempfile
from collections.abc import Iterable

import pyarrow as pa


def spooled(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> pa.Table:
    """Write batches to a temporary file, which lasts as long as the table that is returned."""
    with tempfile.NamedTemporaryFile(prefix="prepkit-") as file:
        with pa.ipc.new_stream(file.name, schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
        with pa.memory_map(file.name) as mapped:
            return pa.ipc.open_stream(mapped).read_all()
