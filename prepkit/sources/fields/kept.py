"""--keep-columns: fields that are stored beside the ids, with one type in all of the parts."""

import json
from typing import Any

import pyarrow as pa
from msgspec import Struct

from prepkit.errors import RecordError
from prepkit.sources.fields.lookup import is_null, optional_value, require_column
from prepkit.sources.records import Fields

_TYPES = {"bool": pa.bool_(), "int": pa.int64(), "float": pa.float64(), "text": pa.large_string()}
_KINDS = [*_TYPES, *(f"{kind}s" for kind in _TYPES), "intss", "floatss", "intsss", "floatsss"]


def _arrow_type(kind: str) -> pa.DataType:
    return _TYPES.get(kind) or pa.large_list(_arrow_type(kind[:-1]))


def _fits(value: Any, kind: str) -> bool:
    """Return whether a column of some kind can hold a value exactly."""
    if is_null(value):
        return True
    if kind.endswith("s"):
        return isinstance(value, list) and all(_fits(item, kind[:-1]) for item in value)
    if type(value) is int:
        return abs(value) < {"int": 2**63, "float": 2**53}.get(kind, 0)
    return kind == {bool: "bool", float: "float", str: "text"}.get(type(value))


def _as_text(value: Any) -> str:
    is_json = isinstance(value, list | dict | bool)
    text = json.dumps(value, ensure_ascii=False, default=str) if is_json else str(value)
    return text.encode(errors="backslashreplace").decode()


class KeptColumn(Struct, frozen=True):
    """A field that is stored beside the ids."""

    name: str
    kind: str  # a key of _TYPES, with an s for each level of lists. Anything can be kept as text.

    @classmethod
    def of_type(cls, name: str, stored: pa.DataType) -> "KeptColumn":
        """Return a column as an output has stored it."""
        return cls(name, next(kind for kind in _KINDS if _arrow_type(kind) == stored))

    def cell(self, fields: Fields) -> Any:
        """Return a record's value for this column, or raise RecordError if its type is another."""
        return self.converted(optional_value(fields, self.name))

    def converted(self, value: Any) -> Any:
        """Return a value as this column stores it, or raise RecordError if it cannot."""
        if is_null(value):
            return None
        if self.kind == "text":
            return _as_text(value)
        if not _fits(value, self.kind):
            raise RecordError(
                f"its {self.name!r} is {str(value)[:40]!r}, and the first records' are of the type "
                f"{self.kind}. To keep them all as text, give --keep-columns {self.name}:text"
            )
        if self.kind == "texts":
            return [None if is_null(item) else _as_text(item) for item in value]
        return value

    def column(self, cells: list[Any]) -> pa.Array:
        return pa.array(cells, _arrow_type(self.kind), from_pandas=True)


def kept_columns(written: list[str], sample: list[Fields]) -> tuple[KeptColumn, ...]:
    """Return each entry of --keep-columns, with the narrowest type that holds its first values."""
    columns = []
    for entry in written:
        name = entry.removesuffix(":text")
        require_column("--keep-columns", name, sample)
        values = [optional_value(fields, name) for fields in sample]
        values = [value for value in values if not is_null(value)]
        kind = "text"
        if entry == name and any(value != [] for value in values):
            fitting = (kind for kind in _KINDS if all(_fits(value, kind) for value in values))
            kind = next(fitting, "text")
        columns.append(KeptColumn(name, kind))
    return tuple(columns)
