"""A user's expression in DuckDB's SQL. It reads no file and runs no code.

It is parsed once into a template. Documents whose values have the same types are then evaluated
together, so that a document's result never depends on its neighbours.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from prepkit.errors import InputError
from prepkit.store.digest import digest

Node = dict[str, Any]
# What a column's place in the expression suggests that it holds.
Hint = Literal["number", "text", "flag", "unchanged", "indexed"] | None

MAX_CHARACTERS = 100_000
_SHOWN_CHARACTERS = 200
_HINTS: dict[str, Hint] = {
    "INTEGER": "number",
    "NUMERIC": "number",
    "STRING": "text",
    "BOOLEAN": "flag",
}
_ALLOWED_NODES = {
    *("BETWEEN", "CASE", "CAST", "COLLATE", "COLUMN_REF", "COMPARISON", "CONJUNCTION"),
    *("CONSTANT", "FUNCTION", "OPERATOR", "TYPE"),
}
_OF_NUMBERS = ("abs", "round", "floor", "ceil", "greatest", "least")
# Those that give the same result for the same record at any time.
_PURE_FUNCTIONS = """
    SELECT DISTINCT function_name FROM duckdb_functions() WHERE function_name <> 'age' AND (
        (function_type = 'scalar' AND stability = 'CONSISTENT') OR (function_type = 'macro'
        AND NOT regexp_matches(macro_definition, '(?i)current|now\\(|select|random|sleep|getv')))
"""
# It stands for a column in a template, and is in no text that a user would write.
_PLACEHOLDER = f"column_{digest('placeholder')[:12]}_"


class EvaluationError(InputError):
    """DuckDB's own words."""


class Expression(NamedTuple):
    template: str  # the same for any spacing, case of keywords or comments
    columns: list[tuple[str, Hint]]


class Column(NamedTuple):
    values: pa.Array
    cast: str = ""  # a type that DuckDB is to read its texts as


def shortened(written: str) -> str:
    return written if len(written) <= _SHOWN_CHARACTERS else f"{written[:_SHOWN_CHARACTERS]}..."


@cache
def _database() -> Any:
    import duckdb

    closed = ("enable_external_access", "autoload_known_extensions", "autoinstall_known_extensions")
    limits = {"threads": 1, "memory_limit": "512MB", "temp_directory": ""}
    database = duckdb.connect(config=dict.fromkeys(closed, False) | limits)
    with _explained(ignored=True):  # with no ICU there is only UTC
        database.execute("SET TimeZone = 'UTC'")  # and not that of whichever node runs it
    return database


@contextmanager
def _explained(*, ignored: bool = False) -> Iterator[None]:
    import duckdb

    try:
        yield
    except duckdb.Error as error:
        if not ignored:
            cause = str(error).partition("\n")[0].partition("Error: ")[2].rstrip(".")
            raise EvaluationError(shortened(cause)) from None


def _ask(query: str, *values: str) -> list[Any]:
    with _explained():
        return [row[0] for row in _database().execute(query, list(values)).fetchall()]


@cache
def _pure_functions() -> set[str]:
    return set(_ask(_PURE_FUNCTIONS))


def _parsed(query: str) -> Node:
    return dict(json.loads(_ask("SELECT json_serialize_sql(?)", query)[0]))


def _children(value: Any) -> Iterator[Node]:
    for inner in value.values() if isinstance(value, dict) else value:
        if isinstance(inner, dict) and "class" in inner:
            yield inner
        elif isinstance(inner, dict | list):
            yield from _children(inner)


def _hint_for_children(node: Node, children: list[Node]) -> Hint:
    if node["class"] == "CONJUNCTION" or node["type"] == "OPERATOR_NOT":
        return "flag"
    if node["type"].startswith("COMPARE") or node.get("is_operator"):
        constants = (child["literal"]["kind"] for child in children if child["class"] == "CONSTANT")
        return next(filter(None, map(_HINTS.get, constants)), None)
    if node["type"] in ("ARRAY_EXTRACT", "STRUCT_EXTRACT"):
        return "indexed"
    if node["class"] == "CAST":
        return "unchanged"
    is_function = node["class"] == "FUNCTION" and node["function_name"] not in _OF_NUMBERS
    return "unchanged" if is_function else None


def _column_nodes(root: Node, named: str, hint: Hint) -> Iterator[tuple[Node, Hint]]:
    pending = [(root, hint)]
    while pending:
        node, hint = pending.pop()
        kind = node["class"]
        function = node.get("function_name", "")
        if kind not in _ALLOWED_NODES or (function and function not in _pure_functions()):
            what = f"the function {function}" if function else f"a {kind.lower().replace('_', ' ')}"
            raise InputError(f"{named} cannot use {what}. It takes only a record's columns.")
        if kind == "COLUMN_REF":
            yield node, hint
        children = list(_children(node))
        hint = _hint_for_children(node, children)
        pending += [(child, hint) for child in reversed(children)]


def parse_expression(written: str, flag: str, example: str, wanted: Hint) -> Expression:
    """Raise InputError unless it is one expression over columns."""
    named = f"{flag} {shortened(written)!r}"
    shorter = "For a long list of values, use --map with a set that it reads from a file."
    if len(written) > MAX_CHARACTERS:
        raise InputError(
            f"{flag} has {len(written):,} characters, over its limit of {MAX_CHARACTERS:,}. "
            + shorter
        )
    try:
        tree = _parsed(f"SELECT {written}\n")
    except RecursionError:
        raise InputError(f"{named} is nested past the limit of its depth. {shorter}") from None
    if tree["error"]:
        raise InputError(
            f"{named} is not valid SQL: {shortened(tree['error_message'])}. "
            f'An example: "{example}".'
        )
    bare = _parsed("SELECT 1")["statements"][0]["node"]
    statement = tree["statements"][0]["node"]
    root, *more = statement.get("select_list", [{}, {}])
    has_clauses = statement | {"select_list": bare["select_list"]} != bare
    if more or len(tree["statements"]) > 1 or has_clauses or root["alias"]:
        what = "condition" if wanted == "flag" else "expression"
        raise InputError(f'{named} must be one {what}, such as "{example}".')
    columns: dict[tuple[str, Hint], int] = {}
    for node, hint in _column_nodes(root, named, wanted):
        number = columns.setdefault((".".join(node["column_names"]), hint), len(columns))
        node["column_names"] = [f"{_PLACEHOLDER}{number}"]
    query = _ask("SELECT json_deserialize_sql(?)", json.dumps(tree))[0]
    return Expression(query.removeprefix("SELECT "), list(columns))


def _holds_only_nulls(kind: pa.DataType, depth: int) -> bool:
    """Return whether values of this type can have only nulls so many lists deep."""
    if depth and pa.types.is_list(kind):
        return _holds_only_nulls(kind.value_type, depth - 1)
    return bool(pa.types.is_null(kind))


def _filled(template: str, columns: list[Column], rows: int) -> str:
    def reference(match: re.Match[str]) -> str:
        column = columns[int(match[1])]
        indexes = match[2]
        # An item of an empty list is a null of no type. DuckDB would take it for a text.
        if _holds_only_nulls(column.values.type, depth=indexes.count("[")):
            return f"CAST(NULL AS {column.cast})" if column.cast else "NULL"
        if column.cast:
            return f"CAST(c{match[1]} AS {column.cast}){indexes}"
        return f"c{match[1]}{indexes}"

    cells = {f"c{number}": column.values for number, column in enumerate(columns)}
    with _explained():
        _database().register(
            "records", pa.table(cells | {"row": pa.array(range(rows), pa.int32())})
        )
    return re.sub(rf"{_PLACEHOLDER}(\d+)((?:\[[-\d()]+\])*)", reference, template)


def evaluate(template: str, columns: list[Column], rows: int) -> list[Any]:
    """Return each row's value. Raises EvaluationError."""
    return _ask(f"SELECT ({_filled(template, columns, rows)}) FROM records ORDER BY row")


def result_type(template: str, columns: list[Column], rows: int) -> str:
    """Return DuckDB's name for it. Raises EvaluationError if no such values could be evaluated."""
    query = _filled(template, columns, rows)
    return str(_ask(f"SELECT column_type FROM (DESCRIBE SELECT ({query}) FROM records)")[0])
