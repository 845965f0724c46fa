"""Rows of any shape as JSONL or Parquet shards that all have one schema."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from prepkit.export.for_trainers import Row

_ROWS_PER_BATCH = 1000
_ROW_GROUP_BYTES = 32 << 20

_encode_json = msgspec.json.Encoder(enc_hook=str).encode


def _batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    stream = iter(rows)
    while batch := list(islice(stream, _ROWS_PER_BATCH)):
        yield batch


class ShardLayout:
    """What a first pass over the rows finds: one schema for all, and where each shard ends."""

    def __init__(self, shard_bytes: float) -> None:
        self._shard_bytes = shard_bytes
        self._types: dict[str, pa.DataType] = {}
        self.mixed_columns = set[str]()  # no one type holds their values, so they are JSON text
        self.shard_rows: dict[str, list[int]] = {}  # by split, how many rows each shard has

    def _widen_types(self, batch: list[Row]) -> None:
        """Widen each column's type so that it also holds this batch's values."""
        for name in dict.fromkeys(name for row in batch for name in row):
            values = [row.get(name) for row in batch]
            known_type = self._types.setdefault(name, pa.null())
            try:
                schemas = [pa.schema({name: kind}) for kind in (known_type, pa.infer_type(values))]
                self._types[name] = pa.unify_schemas(schemas, promote_options="permissive")[0].type
                pa.array(values, self._types[name])  # which fails if a value does not fit
            except (pa.ArrowException, OverflowError, TypeError):
                self.mixed_columns.add(name)

    def add_split(self, split: str, rows: Iterable[Row]) -> None:
        row_counts: list[int] = []
        shard_size = 0
        for batch in _batches(rows):
            self._widen_types(batch)
            for row in batch:
                line_size = len(_encode_json(row)) + 1
                if not row_counts or shard_size + line_size > self._shard_bytes:
                    row_counts.append(0)
                    shard_size = 0
                row_counts[-1] += 1
                shard_size += line_size
        self.shard_rows[split] = row_counts

    @property
    def schema(self) -> pa.Schema:
        fields = []
        for name, kind in self._types.items():
            is_text = name in self.mixed_columns or pa.types.is_null(kind)
            fields.append((name, pa.string() if is_text else kind))
        return pa.schema(fields)

    def conformed(self, row: Row) -> Row:
        """Return a row as the schema holds it: with every column, and the mixed ones as text."""
        row = {name: row.get(name) for name in self._types}
        for name in self.mixed_columns:
            if not isinstance(row[name], str | None):
                row[name] = json.dumps(row[name], ensure_ascii=False, default=str)
        return row


def write_jsonl(path: Path, rows: Iterable[Row], schema: pa.Schema) -> None:
    with path.open("wb") as file:
        file.writelines(_encode_json(row) + b"\n" for row in rows)


def write_parquet(path: Path, rows: Iterable[Row], schema: pa.Schema) -> None:
    with pq.ParquetWriter(path, schema, compression="zstd") as writer:
        row_group: list[pa.RecordBatch] = []
        for batch in _batches(rows):
            row_group.append(pa.RecordBatch.from_pylist(batch, schema))
            if sum(each.nbytes for each in row_group) >= _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(row_group))
                row_group = []
        if row_group:
            writer.write_table(pa.Table.from_batches(row_group))
