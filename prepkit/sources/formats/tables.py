"""Parquet and Arrow files."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import accumulate, chain
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from prepkit.errors import InputError
from prepkit.sources.blocks import BLOCK_BYTES, MAX_BLOCK_RECORDS, TableBlock
from prepkit.sources.fields.lookup import change_value, columns_holding, fold, paths_to_column
from prepkit.sources.records import Fields, File, Origin, Piece, Record
from prepkit.sources.storage.streams import is_streamed, local_path, open_raw
from prepkit.store.network import is_outage

_MAX_BATCH_BYTES = 32 << 20
_MAX_FETCHED_BYTES = 128 << 20
_ROWS_AT_A_TIME = 512
# A buffer makes it read page by page, so a giant row group takes no more memory.
_BY_PAGE = {"buffer_size": BLOCK_BYTES, "pre_buffer": False}


@contextmanager
def _reporting_damage(file: File) -> Iterator[None]:
    """Turn Arrow's errors about a file into one that names it."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, PermissionError | MemoryError) or is_outage(error):
            raise
        raise InputError(
            f"{file.path} is damaged or is not {file.format.title()} ({error}). "
            "Copy or download it again."
        ) from error


@contextmanager
def _open_parquet(file: File) -> Iterator[tuple[Any, Any]]:
    import pyarrow.parquet as pq

    with open_raw(file, remote_block=1 << 20) as raw, _reporting_damage(file):
        yield pq.ParquetFile(raw, **_BY_PAGE), raw


@contextmanager
def open_parquet(file: File) -> Iterator[Any]:
    with _open_parquet(file) as (parquet, _):
        yield parquet


def count_rows(file: File) -> int:
    with open_parquet(file) as parquet:
        return int(parquet.metadata.num_rows)


def row_groups(parquet: Any) -> list[tuple[int, int, int]]:
    """Return the first row, the end row and the uncompressed bytes of each row group."""
    groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
    ends = accumulate(group.num_rows for group in groups)
    return [(end - g.num_rows, end, g.total_byte_size) for end, g in zip(ends, groups, strict=True)]


def _rows_per_batch(rows: int, size: int) -> int:
    """Return how many of some rows, which have `size` bytes in all, make a batch."""
    return max(1, min(MAX_BLOCK_RECORDS, rows * BLOCK_BYTES // max(size, 1)))


def _columns_to_read(names: list[str], columns: list[str] | None) -> list[str]:
    """Return the names that hold `columns`; or all if one is missing, for the error to list."""
    holders = [columns_holding(names, column) for column in columns or []]
    return list(dict.fromkeys(chain(*holders))) if holders and all(holders) else names


Convert = Callable[[Any], Any]


def _inside(convert: Convert) -> Convert:
    """Return a function that converts a value, or every item of its lists at any depth."""

    def apply(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(apply, value))
        return None if value is None else convert(value)

    return apply


def _json_decoder(kind: pa.DataType) -> Convert | None:
    """Return a function that parses the JSON text in values of a type, if they hold any.

    `datasets` stores a value of mixed types as JSON text, at any depth, and reads it back.
    """
    if isinstance(kind, pa.JsonType):
        return _inside(_loads)
    if pa.types.is_struct(kind):
        decoders = {field.name: decode for field in kind if (decode := _json_decoder(field.type))}

        def decode_fields(value: Fields) -> Fields:
            return value | {name: decode(value[name]) for name, decode in decoders.items()}

        return _inside(decode_fields) if decoders else None
    return _json_decoder(kind.value_type) if hasattr(kind, "value_type") else None


def _loads(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _reordering(file: File) -> dict[str, Convert]:
    """Return, by column, a function from the file's numbers for its classes to the dataset's."""

    def converter(column: str, names: tuple[str, ...]) -> Convert:
        new_numbers = dict(enumerate(map(names.index, _declared_classes(file, column) or [])))
        return _inside(lambda number: new_numbers.get(number, number))

    return {column: converter(column, names) for column, names in file.classes}


def _blocks(
    batch: pa.RecordBatch, origin: Origin, rows_before: int, reordering: dict[str, Convert]
) -> Iterator[TableBlock]:
    """Yield a record batch as Python values, about a megabyte at a time."""
    step = _rows_per_batch(batch.num_rows, batch.nbytes)
    for start in range(0, batch.num_rows, step):
        yield _block(batch[start : start + step], origin, rows_before + start, reordering)


def _block(
    batch: pa.RecordBatch, origin: Origin, rows_before: int, reordering: dict[str, Convert]
) -> TableBlock:
    columns = {}
    for field, values in zip(batch.schema, batch.columns, strict=True):
        columns[field.name] = values.to_pylist()
        if decode := _json_decoder(field.type):
            columns[field.name] = decode(columns[field.name])
    for column, convert in reordering.items():
        change_value(columns, column, convert)
    return TableBlock(origin, range(rows_before + 1, rows_before + batch.num_rows + 1), columns)


def _longest_in_dictionary(values: pa.Array) -> int:
    """Return the bytes of the longest value in a column's dictionaries, at any depth."""
    if pa.types.is_dictionary(values.type):
        # By its offsets, as pyarrow.compute is slow to import.
        entries = values.dictionary
        if not len(entries):
            return 0
        width = np.int64 if entries.type in (pa.large_string(), pa.large_binary()) else np.int32
        offsets = np.frombuffer(entries.buffers()[1], width, entries.offset + len(entries) + 1)
        return int(np.diff(offsets).max())
    if pa.types.is_struct(values.type):
        return max(map(_longest_in_dictionary, map(values.field, range(values.type.num_fields))))
    return _longest_in_dictionary(values.values) if hasattr(values, "values") else 0


@lru_cache(maxsize=16)
def _probe_results(file: File) -> dict[tuple[int, tuple[str, ...]], int]:
    """Return where a file's probes are kept, as planning samples the same rows several times."""
    return {}


def _longest_repeated(file: File, parquet: Any, raw: Any, index: int, names: list[str]) -> int:
    """Return the most bytes that a row of a row group can take from dictionaries.

    A dictionary can give one long text to every row, which no size in the file shows.
    """
    import pyarrow.parquet as pq

    group = parquet.metadata.row_group(index)
    paths = [
        column.path_in_schema
        for column in map(group.column, range(group.num_columns))
        if column.has_dictionary_page
        and column.physical_type == "BYTE_ARRAY"
        and column.total_uncompressed_size * group.num_rows > _MAX_BATCH_BYTES
    ]
    probed = tuple(name for name in names if any(path.startswith(name) for path in paths))
    if not probed:
        return 0
    results = _probe_results(file)
    if (index, probed) not in results:
        probe = pq.ParquetFile(raw, metadata=parquet.metadata, read_dictionary=paths, **_BY_PAGE)
        first = next(probe.iter_batches(1, [index], probed, use_threads=False), None)
        results[index, probed] = sum(map(_longest_in_dictionary, first.columns)) if first else 0
    return results[index, probed]


def _chunk_spans(parquet: Any, groups: list[int], names: list[str]) -> list[tuple[int, int]]:
    """Return where some columns of some row groups lie, with near neighbours joined."""
    spans: list[tuple[int, int]] = []
    for group in map(parquet.metadata.row_group, groups):
        for column in map(group.column, range(group.num_columns)):
            if not column.path_in_schema.startswith(tuple(names)):
                continue
            start = column.dictionary_page_offset or column.data_page_offset
            stop = start + column.total_compressed_size
            if spans and 0 <= start - spans[-1][1] <= BLOCK_BYTES:
                start = spans.pop()[0]
            spans.append((start, stop))
    return spans


def parquet_batches(
    piece: Piece, columns: list[str] | None
) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yield a piece's record batches, each with the number of the file's rows before it."""
    with _open_parquet(piece.file) as (parquet, raw):
        start, stop = piece.span or (0, parquet.metadata.num_rows)
        names = _columns_to_read(parquet.schema_arrow.names, columns)
        groups = {
            index: (row, end, size)
            for index, (row, end, size) in enumerate(row_groups(parquet))
            if end > start and row < stop
        }
        # A server limits requests, so a slice takes few. A sample of a large file reads by page.
        if is_streamed(piece.file) and (piece.span or piece.file.size <= _MAX_BATCH_BYTES):
            spans = _chunk_spans(parquet, list(groups), names)
            if sum(last - first for first, last in spans) <= _MAX_FETCHED_BYTES:
                raw.raw.expect(spans)
        for index, (row, end, size) in groups.items():
            longest = _longest_repeated(piece.file, parquet, raw, index, names)
            max_rows = _MAX_BATCH_BYTES // max(longest, 1)
            batch_size = min(_rows_per_batch(end - row, size), max(max_rows, 1))
            for batch in parquet.iter_batches(batch_size, [index], names, use_threads=False):
                first = max(start, row)
                if row + batch.num_rows > first:
                    yield first, batch[first - row : stop - row]
                row += batch.num_rows
                if row >= stop:
                    return


def _parquet_blocks(
    file: File, batches: Iterable[tuple[int, pa.RecordBatch]], columns: list[str] | None = None
) -> Iterator[TableBlock]:
    origin = Origin(file.path, "row")
    reordering = _reordering(file)
    with _reporting_damage(file):
        for rows_before, batch in batches:
            origin.schema = batch.schema
            if columns:
                batch = batch.select(_columns_to_read(batch.schema.names, columns))
            yield from _blocks(batch, origin, rows_before, reordering)


def parquet_records(
    file: File, batches: Iterable[tuple[int, pa.RecordBatch]], columns: list[str] | None = None
) -> Iterator[Record]:
    """Yield the records of a file's batches, each of which comes with the rows before it."""
    # Few rows are turned into Python values at a time, as a sample takes only the first ones.
    short_batches = (
        (rows_before + start, batch[start : start + _ROWS_AT_A_TIME])
        for rows_before, batch in batches
        for start in range(0, batch.num_rows, _ROWS_AT_A_TIME)
    )
    for block in _parquet_blocks(file, short_batches, columns):
        yield from block


def read_parquet(piece: Piece, columns: list[str] | None) -> Iterator[Record]:
    return parquet_records(piece.file, parquet_batches(piece, columns))


@contextmanager
def _open_arrow(file: File) -> Iterator[tuple[Any, Any]]:
    path = local_path(file)
    with _reporting_damage(file), pa.memory_map(path) if path else open_raw(file) as source:
        is_file_format = source.read(6) == b"ARROW1"
        source.seek(0)
        yield source, (pa.ipc.open_file if is_file_format else pa.ipc.open_stream)(source)


def _arrow_batches(piece: Piece) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yield the record batches of a piece's share of its file, each with its index."""
    share, shares = piece.share or (0, 1)
    with _open_arrow(piece.file) as (source, reader):
        if isinstance(reader, pa.ipc.RecordBatchFileReader):
            total = reader.num_record_batches
            for index in range(share * total // shares, (share + 1) * total // shares):
                yield index, reader.get_batch(index)
            return
        position = source.tell()
        for index, batch in enumerate(reader):
            owner = position * shares // piece.file.size
            if owner > share:
                return
            if owner == share:
                yield index, batch
            position = source.tell()
        if source.tell() == position:  # no end mark: cut between two record batches
            raise pa.ArrowInvalid("the stream ends early")


def _arrow_blocks(piece: Piece, columns: list[str] | None) -> Iterator[TableBlock]:
    reordering = _reordering(piece.file)
    for index, whole in _arrow_batches(piece):
        origin = Origin(piece.file.path, f"record batch {index + 1}, row", schema=whole.schema)
        with _reporting_damage(piece.file):
            batch = whole.select(_columns_to_read(whole.schema.names, columns))
            batch.validate(full=True)  # Arrow trusts a file's offsets, and bad ones crash it
            yield from _blocks(batch, origin, 0, reordering)


def read_arrow(piece: Piece, columns: list[str] | None) -> Iterator[Record]:
    for block in _arrow_blocks(piece, columns):
        yield from block


def table_blocks(piece: Piece, columns: list[str] | None) -> Iterator[TableBlock]:
    """Yield the records of a piece of a Parquet or Arrow file in blocks."""
    if piece.file.format == "arrow":
        return _arrow_blocks(piece, columns)
    return _parquet_blocks(piece.file, parquet_batches(piece, columns))


def _item_feature(feature: Any) -> Any:
    """Return the feature of a list's items, as any version of `datasets` describes one."""
    if isinstance(feature, list):
        return _item_feature(feature[0])
    is_list = isinstance(feature, dict) and feature.keys() >= {"_type", "feature"}
    return _item_feature(feature["feature"]) if is_list else feature


def _declared_classes(file: File, column: str) -> list[str] | None:
    """Return the names of a `datasets.ClassLabel` column, from its card or the file's schema."""
    for name, names in file.card_classes:
        if fold(name) == fold(column):
            return list(names)
    if file.format == "parquet":
        with open_parquet(file) as parquet:
            metadata = parquet.schema_arrow.metadata
    elif file.format == "arrow":
        with _open_arrow(file) as (_, reader):
            metadata = reader.schema.metadata
    else:
        return None
    described = json.loads((metadata or {}).get(b"huggingface", "{}"))
    feature = described.get("info", {}).get("features", {})
    while column and isinstance(feature, dict):
        ways = paths_to_column(column, tuple(feature))
        if not ways:
            return None
        name, rest = ways[0]
        feature = _item_feature(feature[name])
        column = rest or ""
    return feature.get("names") if isinstance(feature, dict) else None


def class_names(file: File, column: str) -> list[str] | None:
    """Return what the numbers in a column stand for, as the file is read."""
    return list(dict(file.classes).get(column, ())) or _declared_classes(file, column)


def with_one_class_order(splits: dict[str, list[File]], column: str) -> dict[str, list[File]]:
    """Return the files, set to number a column's classes by name as the first of them does."""
    declared = {file: _declared_classes(file, column) for file in chain(*splits.values())}
    names = list(dict.fromkeys(chain(*filter(None, declared.values()))))

    def mapped(file: File) -> File:
        is_same = declared[file] in (None, names)
        return file if is_same else replace(file, classes=(*file.classes, (column, tuple(names))))

    return {split: list(map(mapped, files)) for split, files in splits.items()}
