"""A part: its Arrow stream, and the receipt that says what went in and what came out."""

import hashlib
import io
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
from msgspec import Struct

from prepkit.errors import DamagedError
from prepkit.kernels.columns import as_numpy, count_tokens, tokens_per_row, touch
from prepkit.store.cleaning import Cleaning
from prepkit.store.commit import flush_to_disk, read_json
from prepkit.store.digest import has_size
from prepkit.store.manifest import FieldUsage, FileInfo
from prepkit.store.paths import PartDir, damage_mark

# Most parts are one record batch, so that mapping one touches a single page.
CHUNK_BYTES = 32 << 20


class _HashedFile(io.RawIOBase):
    """A new file that hashes and counts what is written to it."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("wb")
        self.hash = hashlib.sha256()
        self.size = 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.hash.update(data)
        self.size += memoryview(data).nbytes
        return self._file.write(data)

    def sync(self) -> None:
        flush_to_disk(self._file)

    def close(self) -> None:
        super().close()
        self._file.close()


def _has_ids(batch: pa.RecordBatch) -> bool:
    """Return whether a batch holds token ids, which those of a text output do not."""
    return bool(batch.schema.names[0] == "input_ids")


class PartWriter:
    """Gathers small batches of rows into large record batches.

    It asks for its path only when it first writes, so that a kill seldom leaves a file behind.
    """

    def __init__(self, path: Callable[[], Path], schema: pa.Schema, repeats: str = "") -> None:
        """`repeats` names the column that says how often each row comes, if there is one."""
        self.chunks: list[tuple[int, int]] = []
        self.repeated_chunks: list[tuple[int, int]] = []
        self._repeats = repeats
        self._path = path
        self._schema = schema
        self._pending: list[pa.RecordBatch] = []
        self._pending_bytes = 0

    @cached_property
    def _file(self) -> _HashedFile:
        return _HashedFile(self._path())

    @cached_property
    def _stream(self) -> Any:
        return pa.ipc.new_stream(pa.PythonFile(self._file, "w"), self._schema)

    def write(self, batch: pa.RecordBatch) -> None:
        if batch.num_rows:
            self._pending.append(batch)
            self._pending_bytes += batch.get_total_buffer_size()
        if self._pending_bytes >= CHUNK_BYTES:
            self._flush()

    def _flush(self) -> None:
        """Write the pending rows as one record batch, and note its rows and tokens."""
        if not self._pending:
            return
        chunk = pa.concat_batches(self._pending)
        self._pending = []
        self._pending_bytes = 0
        self._stream.write_batch(chunk)
        tokens = count_tokens(chunk["input_ids"]) if _has_ids(chunk) else 0
        self.chunks.append((chunk.num_rows, tokens))
        if self._repeats:
            times = as_numpy(chunk[self._repeats]).astype("<i8")
            repeated_tokens = int(tokens_per_row(chunk["input_ids"]) @ times) if tokens else 0
            self.repeated_chunks.append((int(times.sum()), repeated_tokens))

    def finish(self) -> FileInfo:
        """Write the rest, and sync the file."""
        with self._file:
            with self._stream:
                self._flush()
            self._file.sync()
        return FileInfo(self._file.size, self._file.hash.hexdigest())


def mark_damaged(path: Path) -> str:
    """Tell the next run, whose planning trusts sizes, and give the remedy."""
    try:
        damage_mark(path).touch()
    except OSError:
        return "Remove it, and run the command that made it again."
    return "Run the command that made it again: it rebuilds only that."


def _last_offset(ids: pa.Array) -> int:
    """Return how many ids a list column holds, as its last offset on the disk says."""
    if pa.types.is_large_list(ids.type.value_type):
        return _last_offset(ids.values)
    last = as_numpy(ids.offsets)[-1:]
    touch(last)
    return int(last[0])


def map_part(
    path: Path, chunks: list[tuple[int, int]], size: int | None = None
) -> tuple[pa.Schema, list[pa.RecordBatch]]:
    """Memory-map a part. The buffers outlive the closed file and hold no descriptor."""
    try:
        with pa.memory_map(str(path)) as file:
            if size not in (None, file.size()):
                raise DamagedError(
                    f"{path} has {file.size():,} bytes, not {size:,}. "
                    "Run the command that made it again."
                )
            stream = pa.ipc.open_stream(file)
            batches = list(stream)
        # Zeros read as the end of a stream, or as empty rows.
        tokens = [_last_offset(batch["input_ids"]) if _has_ids(batch) else 0 for batch in batches]
        rows = [batch.num_rows for batch in batches]
        if chunks == list(zip(rows, tokens, strict=True)):
            return stream.schema, batches
    except FileNotFoundError:
        raise DamagedError(f"{path} is missing. Run the command that made it again.") from None
    except (pa.ArrowException, OSError, KeyError, IndexError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):  # not the file's fault
            raise
    raise DamagedError(f"{path} is damaged. {mark_damaged(path)}")


class Receipt(Struct, frozen=True, kw_only=True):
    """What a part was built from, and what it holds."""

    slice: dict[str, Any]
    input_sha256: str
    change_times: list[int] = []  # of the slice's files, which show an edit that hid its time
    opened_files: dict[str, str] = {}  # what rewrites had read, each with its version
    engine: str
    records: int  # always kept + the sum of dropped
    kept: int
    dropped: dict[str, int]
    counts: dict[str, int]
    label_counts: dict[str, int]
    warnings: list[str]
    skipped: list[str]  # the first malformed records' files, lines and causes
    chunks: list[tuple[int, int]]
    size: int
    sha256: str
    longest_row: int = 0  # in a held-out split
    origins_size: int = 0
    reading: FieldUsage | None = None
    drops_size: int = 0
    lines: tuple[int, int] | None = None  # of a share of a cut file: its first and last record's
    source_records: int | None = None  # in the slice. `records` counts this split's documents
    findings: dict[str, Any] = {}  # by step: what its report needs to know
    # Cached files, by their paths from the part's folder. The rows need none of them.
    documents: str | None = None  # as the last rewrite left them
    step_columns: dict[str, str] = {}  # for each public column, the file that has it
    removals: list[str] = []  # the files that say what steps took out of the documents, in order
    repeats_column: str = ""
    repeated_chunks: list[tuple[int, int]] = []
    cleaning: dict[str, Cleaning] = {}
    passed_over: dict[str, int] = {}


def read_receipt(part: PartDir) -> Receipt | None:
    """Return a part's receipt, if the part is there, has its full size and has failed no check."""
    receipt = read_json(part.receipt, Receipt)
    if not (receipt and has_size(part.data, receipt.size)) or damage_mark(part.data).exists():
        return None
    others = {part.origins: receipt.origins_size, part.drops: receipt.drops_size}
    return receipt if all(has_size(path, size) for path, size in others.items() if size) else None


@dataclass
class PartCounts:
    """The counts that a part collects while it is built."""

    kept: int = 0  # records that gave a row
    counts: Counter[str] = field(default_factory=Counter)  # what was cut, unknown or unlabelled
    labels: Counter[str] = field(default_factory=Counter)

    def shorten(self, tokens: int) -> None:
        """Count one shortened row."""
        if tokens:
            self.counts["shortened_rows"] += 1
            self.counts["cut_tokens"] += tokens

    def add(self, other: "PartCounts") -> None:
        self.kept += other.kept
        self.counts.update(other.counts)
        self.labels.update(other.labels)
