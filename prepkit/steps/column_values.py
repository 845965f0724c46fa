"""Looking up the values that documents have in a column which a user's SQL names."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from prepkit.sources.documents import Documents
from prepkit.sources.fields.lookup import optional_value
from prepkit.sources.read import SliceReader
from prepkit.sources.records import Fields
from prepkit.sources.rewritten import packed
from prepkit.sources.sampling import SlicedData
from prepkit.sources.slicing import uncut
from prepkit.steps.sql_values import is_text_type, type_in

_MAX_SEARCHED_BYTES = 32 << 20  # for a column that the first records lack
ABSENT = object()  # stands for a value that a document lacks, which is not the same as a null
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@lru_cache(maxsize=64)
def _folder_columns(path: str) -> Fields:
    """Return what Hive's folders, such as lang=en/, say of a file's records."""
    columns: Fields = {}
    for folder in path.split("/")[:-1]:
        if "=" in folder:
            name, value = map(unquote, folder.split("=", 1))
            columns[name] = None if value == _HIVE_NULL else value
    return columns


def _declared_type(schema: pa.Schema | None, column: str) -> pa.DataType | None:
    """Return a column's type in a file's schema, unless it is text, which may mean anything."""
    declared = type_in(pa.struct(schema), column) if schema else None
    return None if declared is None or is_text_type(declared) else declared


def values_in(documents: Documents, column: str) -> Iterator[tuple[Any, pa.DataType | None]]:
    """Yield each document's value, or ABSENT, with the type that its file declares for it."""
    schema = None
    declared = None
    for index, record in enumerate(documents.records):
        value = optional_value(documents.holder_of(index, column), column, ABSENT)
        if value is ABSENT:
            yield optional_value(_folder_columns(record.origin.path), column, ABSENT), None
            continue
        source = documents.originals[index] if documents.originals else record
        if source.origin.schema is not schema:
            schema = source.origin.schema
            declared = _declared_type(schema, column)
        if declared is not None and documents.originals:
            # The type holds only if no rewrite has changed the value.
            original = optional_value(documents.original(index), column)
            is_unchanged = packed(original) == packed(value)
            yield (original, declared) if is_unchanged else (value, None)
        else:
            yield value, declared


def with_fields(documents: Documents) -> Documents:
    """Return the documents that have fields, leaving out the malformed and the omitted."""
    has_fields = [isinstance(content, dict) for content in documents.contents]
    return documents.take(np.flatnonzero(has_fields))


def search_for_values(data: SlicedData, column: str) -> list[Any] | None:
    """Read on through the data, and return the first values that a column has.

    Return [] if no record has the column, or None if the data is too large or remote to tell.
    """
    size = 0
    for slice_ in (slice_ for slices in data.splits.values() for slice_ in uncut(slices)):
        if any(piece.file.is_remote for piece in slice_.pieces):
            return None
        reader = SliceReader(slice_, None, data.save_dir.cuts)
        for _, records in reader.batches():
            documents = data.rewrites.apply(records) if data.rewrites else Documents.of(records)
            values = [value for value, _ in values_in(with_fields(documents), column)]
            if present := [value for value in values if value is not ABSENT]:
                return present
            if size + reader.size > _MAX_SEARCHED_BYTES:
                return None
        size += reader.size
    return []
