"""Writing and mapping a part's Arrow stream."""

from pathlib import Path

import pyarrow as pa

from prepkit.store.columns import count_tokens

# Most parts are one record batch, so that mapping one touches a single page.
CHUNK_BYTES = 32 << 20


class PartWriter:
    """Gathers small batches of rows into large record batches."""

    def __init__(self, path: Path, schema: pa.Schema) -> None:
        self.chunks: list[tuple[int, int]] = []
        self._file = pa.OSFile(str(path), "wb")
        self._stream = pa.ipc.new_stream(self._file, schema)
        self._pending: list[pa.RecordBatch] = []
        self._pending_bytes = 0

    def write(self, batch: pa.RecordBatch) -> None:
        if batch.num_rows:
            self._pending.append(batch)
            self._pending_bytes += batch.get_total_buffer_size()
        if self._pending_bytes >= CHUNK_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._pending:
            chunk = pa.concat_batches(self._pending)
            self._pending, self._pending_bytes = [], 0
            self._stream.write_batch(chunk)
            self.chunks.append((chunk.num_rows, count_tokens(chunk["input_ids"])))

    def close(self) -> None:
        with self._file, self._stream:
            self._flush()


def map_part(path: Path) -> tuple[pa.Schema, list[pa.RecordBatch]]:
    """Memory-map a part. The buffers outlive the closed file and hold no descriptor."""
    with pa.memory_map(str(path)) as file:
        stream = pa.ipc.open_stream(file)
        return stream.schema, list(stream)
