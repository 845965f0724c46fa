"""Parquet and Arrow files."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, chain, count
from typing import Any

import pyarrow as pa
from msgspec.structs import replace

from prepkit.errors import InputError
from prepkit.sources.fields.lookup import change_value, columns_holding, fold, ways_in
from prepkit.sources.records import Fields, File, Origin, Piece, Record
from prepkit.sources.storage.streams import is_streamed, local_path, open_raw
from prepkit.store.network import is_outage

_BATCH_BYTES, _MAX_BATCH_BYTES = 1 << 20, 32 << 20
_MAX_FETCHED_BYTES = 128 << 20
# A buffer makes it read page by page, so a giant row group takes no more memory.
_BY_PAGE = {"buffer_size": _BATCH_BYTES, "pre_buffer": False}


@contextmanager
def _readable(file: File) -> Iterator[None]:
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

    with open_raw(file, remote_block=1 << 20) as raw, _readable(file):
        yield pq.ParquetFile(raw, **_BY_PAGE), raw


@contextmanager
def open_parquet(file: File) -> Iterator[Any]:
    with _open_parquet(file) as (parquet, _):
        yield parquet


def count_rows(file: File) -> int:
    with open_parquet(file) as parquet:
        return int(parquet.metadata.num_rows)


def row_groups(parquet: Any) -> list[tuple[int, int, int]]:
    """The first row, end row and uncompressed bytes of each row group."""
    groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
    ends = accumulate(group.num_rows for group in groups)
    return [(end - g.num_rows, end, g.total_byte_size) for end, g in zip(ends, groups, strict=True)]


def _rows_a_batch(rows: int, size: int) -> int:
    return max(1, min(1024, rows * _BATCH_BYTES // max(size, 1)))


def _wanted(names: list[str], columns: list[str] | None) -> list[str]:
    """All columns if one is missing, so that the error can list them."""
    found = [columns_holding(names, column) for column in columns or []]
    return list(dict.fromkeys(chain(*found))) if found and all(found) else names


Convert = Callable[[Any], Any]


def _inside(convert: Convert) -> Convert:
    """Applies to a value, or to every item of its lists at any depth."""

    def apply(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(apply, value))
        return None if value is None else convert(value)

    return apply


def _json_decoder(kind: pa.DataType) -> Convert | None:
    """`datasets` stores a value of mixed types as JSON text, at any depth, and reads it back."""
    if isinstance(kind, pa.JsonType):
        return _inside(_loads)
    if pa.types.is_struct(kind):
        inner = {f.name: decode for f in kind if (decode := _json_decoder(f.type))}
        return _inside(lambda v: v | {n: inner[n](v[n]) for n in inner}) if inner else None
    return _json_decoder(kind.value_type) if hasattr(kind, "value_type") else None


def _loads(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _reordering(file: File) -> dict[str, Convert]:
    """By column: from the file's own numbers for its classes to the dataset's."""

    def converter(column: str, names: tuple[str, ...]) -> Convert:
        places = dict(enumerate(map(names.index, _declared_classes(file, column) or [])))
        return _inside(lambda number: places.get(number, number))

    return {column: converter(column, names) for column, names in file.classes}


def _rows(batch: pa.RecordBatch, reordering: dict[str, Convert]) -> list[Fields]:
    rows: list[Fields] = batch.to_pylist()
    if decode := _json_decoder(pa.struct(batch.schema)):
        rows = decode(rows)
    for column, convert in reordering.items():
        for row in rows:
            change_value(row, column, convert)
    return rows


def _longest_in_dictionary(values: pa.Array) -> int:
    import pyarrow.compute as pc

    if pa.types.is_dictionary(values.type):
        return int(pc.max(pc.binary_length(values.dictionary)).as_py() or 0)
    if pa.types.is_struct(values.type):
        return max(map(_longest_in_dictionary, map(values.field, range(values.type.num_fields))))
    return _longest_in_dictionary(values.values) if hasattr(values, "values") else 0


def _longest_repeated(parquet: Any, raw: Any, index: int, names: list[str]) -> int:
    """A dictionary can give one long text to every row, which no size in the file shows."""
    import pyarrow.parquet as pq

    group = parquet.metadata.row_group(index)
    paths = [
        column.path_in_schema
        for column in map(group.column, range(group.num_columns))
        if column.has_dictionary_page
        and column.physical_type == "BYTE_ARRAY"
        and column.total_uncompressed_size * group.num_rows > _MAX_BATCH_BYTES
    ]
    if not paths:
        return 0
    probe = pq.ParquetFile(raw, metadata=parquet.metadata, read_dictionary=paths, **_BY_PAGE)
    wanted = [name for name in names if any(path.startswith(name) for path in paths)]
    first = next(probe.iter_batches(1, [index], wanted, use_threads=False), None)
    return sum(map(_longest_in_dictionary, first.columns)) if first else 0


def _chunk_spans(parquet: Any, groups: list[int], names: list[str]) -> list[tuple[int, int]]:
    """Return where some columns of some row groups lie, with near neighbours joined."""
    spans: list[tuple[int, int]] = []
    for group in map(parquet.metadata.row_group, groups):
        for column in map(group.column, range(group.num_columns)):
            if not column.path_in_schema.startswith(tuple(names)):
                continue
            start = column.dictionary_page_offset or column.data_page_offset
            stop = start + column.total_compressed_size
            if spans and 0 <= start - spans[-1][1] <= _BATCH_BYTES:
                start = spans.pop()[0]
            spans.append((start, stop))
    return spans


def parquet_batches(
    piece: Piece, columns: list[str] | None
) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Each with the number of rows before it."""
    with _open_parquet(piece.file) as (parquet, raw):
        start, stop = piece.span or (0, parquet.metadata.num_rows)
        names = _wanted(parquet.schema_arrow.names, columns)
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
            most = _MAX_BATCH_BYTES // max(_longest_repeated(parquet, raw, index, names), 1)
            batch_size = min(_rows_a_batch(end - row, size), max(most, 1))
            for batch in parquet.iter_batches(batch_size, [index], names, use_threads=False):
                if row + batch.num_rows > (first := max(start, row)):
                    yield first, batch[first - row : stop - row]
                row += batch.num_rows
                if row >= stop:
                    return


def parquet_records(
    file: File, batches: Iterable[tuple[int, pa.RecordBatch]], columns: list[str] | None = None
) -> Iterator[Record]:
    origin, reordering = Origin(file.path, "row"), _reordering(file)
    with _readable(file):
        for first, batch in batches:
            origin.schema = batch.schema
            rows = _rows(
                batch.select(_wanted(batch.schema.names, columns)) if columns else batch, reordering
            )
            yield from map(Record, rows, [origin] * len(rows), count(first + 1))


def read_parquet(piece: Piece, columns: list[str] | None) -> Iterator[Record]:
    return parquet_records(piece.file, parquet_batches(piece, columns))


@contextmanager
def _open_arrow(file: File) -> Iterator[tuple[Any, Any]]:
    path = local_path(file)
    with _readable(file), pa.memory_map(path) if path else open_raw(file) as source:
        is_file_format = source.read(6) == b"ARROW1"
        source.seek(0)
        yield source, (pa.ipc.open_file if is_file_format else pa.ipc.open_stream)(source)


def _arrow_batches(piece: Piece) -> Iterator[tuple[int, pa.RecordBatch]]:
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


def read_arrow(piece: Piece, columns: list[str] | None) -> Iterator[Record]:
    reordering = _reordering(piece.file)
    for index, whole in _arrow_batches(piece):
        origin = Origin(piece.file.path, f"record batch {index + 1}, row", schema=whole.schema)
        with _readable(piece.file):
            batch = whole.select(_wanted(whole.schema.names, columns))
            batch.validate(full=True)  # Arrow trusts a file's offsets, and bad ones crash it
            step = _rows_a_batch(batch.num_rows, batch.nbytes)
            for start in range(0, batch.num_rows, step):
                rows = _rows(batch[start : start + step], reordering)
                yield from map(Record, rows, [origin] * len(rows), count(start + 1))


def _item_feature(feature: Any) -> Any:
    """Of the items of a list, as any version of `datasets` describes one."""
    if isinstance(feature, list):
        return _item_feature(feature[0])
    is_list = isinstance(feature, dict) and feature.keys() >= {"_type", "feature"}
    return _item_feature(feature["feature"]) if is_list else feature


def _declared_classes(file: File, column: str) -> list[str] | None:
    """The names of a `datasets.ClassLabel` column, from its card or the file's schema."""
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
        ways = ways_in(column, tuple(feature))
        feature, column = (feature[ways[0][0]], ways[0][1] or "") if ways else (None, "")
        feature = _item_feature(feature)
    return feature.get("names") if isinstance(feature, dict) else None


def class_names(file: File, column: str) -> list[str] | None:
    """What the numbers in a column stand for, as the file is read."""
    return list(dict(file.classes).get(column, ())) or _declared_classes(file, column)


def with_one_order(splits: dict[str, list[File]], column: str) -> dict[str, list[File]]:
    """Files that declare other classes or another order are mapped to the first one's, by name."""
    declared = {file: _declared_classes(file, column) for file in chain(*splits.values())}
    names = list(dict.fromkeys(chain(*filter(None, declared.values()))))

    def mapped(file: File) -> File:
        is_same = declared[file] in (None, names)
        return file if is_same else replace(file, classes=(*file.classes, (column, tuple(names))))

    return {split: list(map(mapped, files)) for split, files in splits.items()}
