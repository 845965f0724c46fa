"""The types that a document's values have in SQL: those that DuckDB would give the same file.

A file with a schema says them. In JSON a value has its own type. A CSV file has only texts, so a
column's *reading* says whether they stand for numbers, flags or times.
"""

import json
import re
from datetime import date, datetime
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from prepkit.sources.fields.lookup import is_null, paths_to_column
from prepkit.steps.sql import Hint

# With `own`, each value keeps its JSON type.
# A `decimal` column's whole numbers are doubles too, as some of its first values have a fraction.
# With `nested`, lists and objects keep their structure too, at any depth.
TextReading = Literal["own", "nested", "text", "number", "decimal", "flag", "time"]

_FLAGS = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}
_TIME = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d(:?\d\d)?)?)?")


class SqlType(NamedTuple):
    """The type in which a value is handed to DuckDB."""

    arrow: pa.DataType
    cast: str = ""  # the SQL type that DuckDB is then to convert it to, if any

    @property
    def is_known(self) -> bool:
        """Whether the value shows all of its type, which a null or an empty list does not."""
        return _is_known(self.arrow)


def _is_known(kind: pa.DataType) -> bool:
    if pa.types.is_list(kind):
        return _is_known(kind.value_type)
    if pa.types.is_struct(kind):
        return kind.num_fields > 0 and all(_is_known(field.type) for field in kind)
    return not pa.types.is_null(kind)


NULL = SqlType(pa.null())
_TEXT = SqlType(pa.string())
_FLAG = SqlType(pa.bool_())
_DOUBLE = SqlType(pa.float64())
_BIGINT = SqlType(pa.int64())
_HUGEINT = SqlType(pa.string(), "HUGEINT")
_DATE = SqlType(pa.string(), "DATE")
_TIMESTAMP = SqlType(pa.string(), "TIMESTAMP")


@lru_cache(maxsize=256)
def type_in(schema: pa.DataType, column: str) -> pa.DataType | None:
    """Return the type of a column, nested or not, in a file's struct of all its columns."""
    if not pa.types.is_struct(schema):
        return None
    for name, rest in paths_to_column(column, tuple(field.name for field in schema)):
        field_type = schema.field(name).type
        kind = type_in(field_type, rest) if rest else field_type
        if kind:
            return kind.value_type if pa.types.is_dictionary(kind) else kind
    return None


def is_text_type(kind: pa.DataType) -> bool:
    """Return whether a declared type is text or JSON, and so does not say what a value means."""
    is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
    return is_text or isinstance(kind, pa.BaseExtensionType)


def _number(value: Any) -> int | float:
    """Return a value or a text as an int if it is written as one, and otherwise as a float."""
    if isinstance(value, str):
        return int(value) if re.fullmatch(r"\s*[+-]?\d{1,38}\s*", value) else float(value)
    return value if type(value) is int else float(value)


def _as_number(value: Any, reading: TextReading) -> tuple[Any, SqlType]:
    number = _number(value)
    if is_null(number):
        return None, NULL
    if reading == "decimal" or isinstance(number, float) or abs(number) >= 2**127:
        return float(number), _DOUBLE
    if abs(number) >= 2**63:
        return str(number), _HUGEINT
    return number, _BIGINT


def _as_list(items: list[Any], reading: TextReading) -> tuple[Any, SqlType]:
    """Return a list with its type. Items that have no type in common become JSON texts."""
    item_reading: TextReading = "text" if reading == "time" else reading
    typed = [as_sql(item, item_reading) for item in items]
    kinds = {kind for _, kind in typed} - {NULL}
    if kinds == {_BIGINT, _DOUBLE}:
        kinds = {_DOUBLE}
    if len(kinds) > 1 or any(kind.cast for kind in kinds):
        return [json.dumps(item, default=str) for item in items], SqlType(pa.list_(pa.string()))
    item_type = kinds.pop() if kinds else NULL
    return [item for item, _ in typed], SqlType(pa.list_(item_type.arrow))


def _as_nested(value: Any) -> tuple[Any, SqlType]:
    """Return a JSON value with the type that Arrow infers for all its levels."""
    if not isinstance(value, list | dict):
        return as_sql(value, "own")
    if value == {}:  # SQL has no struct without fields
        return None, NULL
    try:
        return value, SqlType(pa.scalar(value).type)
    except (ValueError, TypeError, OverflowError):  # a list mixes types, as [0, 13, "en"] does
        return as_sql(value, "text")


def as_sql(value: Any, reading: TextReading) -> tuple[Any, SqlType]:
    """Return a value that has no declared type, with its type. Raises ValueError."""
    if reading == "nested":
        return _as_nested(value)
    if is_null(value) or (value == "" and reading not in ("own", "text")):
        return None, NULL
    if isinstance(value, list):
        return _as_list(value, reading)
    try:
        if reading in ("number", "decimal"):
            return _as_number(value, reading)
        if reading == "flag":
            return _FLAGS[str(value).strip().lower()], _FLAG
    except (KeyError, TypeError, OverflowError):
        raise ValueError from None
    if reading == "time" or isinstance(value, date):
        text = value.isoformat() if isinstance(value, date | datetime) else str(value)
        match = _TIME.fullmatch(text)
        if not match:
            raise ValueError
        has_time_of_day = bool(match[1])
        return text, (_TIMESTAMP if has_time_of_day else _DATE)
    if reading == "own" and isinstance(value, bool):
        return value, _FLAG
    if reading == "own" and isinstance(value, int | float):
        return _as_number(value, "number")
    text = json.dumps(value, default=str) if isinstance(value, dict | bool) else str(value)
    if not text.isascii():
        text = text.encode(errors="replace").decode()  # Arrow takes no lone surrogate
    return text, _TEXT


def reading_of(sample: list[Any], hint: Hint) -> TextReading:
    """Choose how to read a column, from its first values and its place in the expression."""
    values = []
    for value in sample:
        values += value if isinstance(value, list) else [value]
    values = [value for value in values if not is_null(value) and value != ""]
    texts = [value for value in values if isinstance(value, str)]
    if any(isinstance(value, list) for value in values):
        return "nested"
    if hint == "indexed" and all(isinstance(value, dict) for value in values):
        return "nested"
    if hint == "flag":
        return "flag"
    if texts and hint != "number" and all(map(_TIME.fullmatch, texts)):
        return "time"
    if texts and hint in ("text", "unchanged"):
        return "text"
    try:
        numbers = [_number(value) for value in values if not isinstance(value, bool)]
    except (ValueError, TypeError):
        return "number" if hint == "number" else "text"
    if any(isinstance(number, float) for number in numbers):
        return "decimal"
    return "number" if numbers or hint == "number" else "own"
