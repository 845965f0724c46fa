"""--where: a condition in DuckDB's SQL on a record's columns. It reads no file and runs no code.

Each column's type is settled before the run, so a record's fate does not depend on its neighbours.
"""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from msgspec import Struct

from prepkit.errors import InputError, RecordError, suggest
from prepkit.kernels.columns import Array
from prepkit.sources.fields.lookup import has_column, is_null, names_in, optional_value
from prepkit.sources.records import Fields

Node = dict[str, Any]

_MOST_CHARACTERS = 100_000
_TYPES = {"number": pa.float64(), "text": pa.string(), "flag": pa.bool_()}
_OF_CONSTANTS = {"INTEGER": "number", "NUMERIC": "number", "STRING": "text", "BOOLEAN": "flag"}
_FLAGS = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}
_PLAIN_NODES = {"BETWEEN", "CASE", "CAST", "COLUMN_REF", "COMPARISON", "CONJUNCTION", "CONSTANT"}
# Those that give the same result for the same record at any time.
_PURE_FUNCTIONS = """
    SELECT DISTINCT function_name FROM duckdb_functions() WHERE function_name <> 'age' AND (
        (function_type = 'scalar' AND stability = 'CONSISTENT') OR (function_type = 'macro'
        AND NOT regexp_matches(macro_definition, '(?i)current|now\\(|select|random|sleep|getv')))
"""


@cache
def _database() -> Any:
    import duckdb

    closed = ("enable_external_access", "autoload_known_extensions", "autoinstall_known_extensions")
    limits = {"threads": 1, "memory_limit": "512MB", "temp_directory": ""}
    return duckdb.connect(config=dict.fromkeys(closed, False) | limits)


def _ask(query: str, *values: str) -> list[Any]:
    return [row[0] for row in _database().execute(query, list(values)).fetchall()]


@contextmanager
def _explained(written: str, kind: type[InputError] = InputError) -> Iterator[None]:
    import duckdb

    try:
        yield
    except duckdb.Error as error:
        cause = str(error).partition("\n")[0].partition("Error: ")[2].rstrip(".")
        raise kind(f"--where {written!r} cannot be worked out: {cause}.") from None


@lru_cache(maxsize=64)
def folder_columns(path: str) -> Fields:
    """What Hive's folders, such as lang=en/, say of a file's records."""
    pairs = (folder.partition("=") for folder in path.split("/")[:-1])
    found = {unquote(name): unquote(value) for name, equals, value in pairs if equals}
    return {n: None if v == "__HIVE_DEFAULT_PARTITION__" else v for n, v in found.items()}


def _as(kind: str, value: Any) -> Any:
    """Raises ValueError. A table's cells are all text, so a number may be written as one."""
    if is_null(value) or (value == "" and kind != "text"):
        return None
    if isinstance(value, list) != kind.endswith("s"):
        raise ValueError
    if isinstance(value, list):
        return [_as(kind[:-1], item) for item in value]
    if kind == "text":
        text = json.dumps(value, default=str) if isinstance(value, dict | bool) else str(value)
        return text if text.isascii() else text.encode(errors="replace").decode()
    try:
        found = _FLAGS[str(value).strip().lower()] if kind == "flag" else float(value)
    except (KeyError, TypeError, OverflowError):
        raise ValueError from None
    return None if math.isnan(found) else found


class Condition(Struct, frozen=True):
    written: str
    query: str  # over the table `records`, whose columns are c0, c1 and so on
    columns: tuple[tuple[str, str], ...]  # each one's name and kind

    def values(self, fields: Fields) -> list[Any]:
        found = []
        for name, kind in self.columns:
            try:
                found.append(_as(kind, value := optional_value(fields, name)))
            except ValueError:
                raise RecordError(
                    f"its {name!r} is {str(value)[:40]!r}, and --where takes it for a {kind}"
                ) from None
        return found

    def holds(self, rows: list[list[Any]]) -> Array:
        """For rows of `values`: 1 where it is true, 0 where false, and -1 where null."""
        cells = {"row": pa.array(range(len(rows)), pa.int32())}
        for place, (_, kind) in enumerate(self.columns):
            type_ = _TYPES.get(kind) or pa.list_(_TYPES[kind[:-1]])
            cells[f"c{place}"] = pa.array([row[place] for row in rows], type_)
        with _explained(self.written):
            _database().register("records", pa.table(cells))
            found = _ask(f"SELECT coalesce(({self.query})::INT, -1) FROM records ORDER BY row")
        return np.array(found, np.int8)


def _parsed(query: str) -> Node:
    return dict(json.loads(_ask("SELECT json_serialize_sql(?)", query)[0]))


def _children(value: Any) -> Iterator[Node]:
    for inner in value.values() if isinstance(value, dict) else value:
        if isinstance(inner, dict) and "class" in inner:
            yield inner
        elif isinstance(inner, dict | list):
            yield from _children(inner)


def _columns_in(node: Node, written: str, hint: str | None) -> Iterator[tuple[Node, str | None]]:
    """Each with the kind that its place in the expression suggests."""
    kind, name = node["class"], node.get("function_name", "")
    if kind not in (*_PLAIN_NODES, "OPERATOR", "FUNCTION") or (name and name not in _pure()):
        what = f"the function {name}" if name else f"a {kind.lower().replace('_', ' ')}"
        raise InputError(
            f"--where {written!r} cannot use {what}. It takes only a record's columns."
        )
    if kind == "COLUMN_REF":
        yield node, hint
    children, hint = list(_children(node)), None
    if kind == "CONJUNCTION" or node["type"] == "OPERATOR_NOT":
        hint = "flag"
    elif node["type"].startswith("COMPARE") or node.get("is_operator"):
        constants = (c["literal"]["kind"] for c in children if c["class"] == "CONSTANT")
        hint = next(filter(None, map(_OF_CONSTANTS.get, constants)), None)
    elif kind == "FUNCTION" and name not in ("abs", "round", "floor", "ceil", "greatest", "least"):
        hint = "as it is"
    for child in children:
        yield from _columns_in(child, written, hint)


@cache
def _pure() -> set[str]:
    return set(_ask(_PURE_FUNCTIONS))


def _kind_of(values: list[Any], hint: str | None) -> str:
    if any(isinstance(value, list) for value in values):
        items = [item for value in values if isinstance(value, list) for item in value]
        return _kind_of([item for item in items if not isinstance(item, list)], "as it is") + "s"
    types = {type(value) for value in values if not is_null(value)}
    if hint in _TYPES or types == {bool}:
        return hint if hint in _TYPES else "flag"
    with suppress(ValueError):
        is_counted = any(_as("number", value) is not None for value in values)
        if is_counted and not (hint and str in types) and [_as("number", v) for v in values]:
            return "number"
    return "text"


def compile_condition(written: str, sample: list[Fields]) -> Condition:
    """Raises InputError unless it is a condition on columns that some record has."""
    tree, bare = _parsed(f"SELECT {written[:_MOST_CHARACTERS]}\n"), _parsed("SELECT 1")
    if tree["error"] or len(written) > _MOST_CHARACTERS:
        raise InputError(
            f"--where {written[:200]!r} is not valid SQL: {tree.get('error_message', 'too long')}. "
            "An example: \"score >= 3 and lang = 'en'\"."
        )
    statement = tree["statements"][0]["node"]
    rest = statement | {"select_list": bare["statements"][0]["node"]["select_list"]}
    root, *more = statement.get("select_list", [{}, {}])
    if (
        more
        or len(tree["statements"]) > 1
        or rest != bare["statements"][0]["node"]
        or root["alias"]
    ):
        raise InputError(f'--where {written!r} must be one condition, such as "score >= 3".')
    columns: dict[tuple[str, str], int] = {}
    for node, hint in _columns_in(root, written, "flag"):
        name = ".".join(node["column_names"])
        if sample and not any(has_column(fields, name) for fields in sample):
            names = dict.fromkeys(known for fields in sample for known in names_in(fields))
            raise InputError(
                f"The data has no column {name!r} for --where. {suggest(name, names)} "
                f"A text goes in single quotes: '{name}'."
            )
        kind = _kind_of([optional_value(fields, name) for fields in sample], hint)
        node["column_names"] = [f"c{columns.setdefault((name, kind), len(columns))}"]
    with _explained(written):
        query = re.sub("^SELECT ", "", _ask("SELECT json_deserialize_sql(?)", json.dumps(tree))[0])
        condition = Condition(written, query, tuple(columns))
        condition.holds([])
        kind = _ask(f"SELECT column_type FROM (DESCRIBE SELECT {query} FROM records)")[0]
    if kind != "BOOLEAN":
        raise InputError(f"--where {written!r} is no condition: it gives a {kind.lower()}.")
    return condition
