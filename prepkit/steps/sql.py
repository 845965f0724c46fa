"""A user's expression in DuckDB's SQL. It reads no file and runs no code.

It is parsed once into a template. Documents whose values have the same types are then evaluated
together, so that a document's result never depends on its neighbours.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from prepkit.errors import InputError
from prepkit.store.digest import digest

Node = dict[str, Any]  # of the syntax tree that DuckDB gives as JSON
# What a column's place in the expression suggests that it holds. A column that is cast
# or given to a function is to stay `unchanged`.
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
_NUMBER_FUNCTIONS = ("abs", "round", "floor", "ceil", "greatest", "least")
# It lists the functions that give the same result for the same record at any time.
_PURE_FUNCTIONS = """
    SELECT DISTINCT function_name FROM duckdb_functions() WHERE function_name <> 'age' AND (
        (function_type = 'scalar' AND stability = 'CONSISTENT') OR (function_type = 'macro'
        AND NOT regexp_matches(macro_definition, '(?i)current|now\\(|select|random|sleep|getv')))
"""
# It stands for a column in a template, and is in no text that a user would write.
_PLACEHOLDER = f"column_{digest('placeholder')[:12]}_"


class EvaluationError(InputError):
    """DuckDB refused a query. The message is DuckDB's own."""


class Expression(NamedTuple):
    """A parsed expression, whose template has a numbered placeholder for each of its columns."""

    template: str  # the same for any spacing, case of keywords or comments
    columns: list[tuple[str, Hint]]


class InputColumn(NamedTuple):
    """The values for one placeholder of a template."""

    values: pa.Array
    cast: str = ""  # a type that DuckDB is to read its texts as


def shortened(written: str) -> str:
    return written if len(written) <= _SHOWN_CHARACTERS else f"{written[:_SHOWN_CHARACTERS]}..."


@cache
def _database() -> Any:
    """Return this process's connection, which can reach no file and load no extension."""
    import duckdb

    database = duckdb.connect(
        config={
            "enable_external_access": False,
            "autoload_known_extensions": False,
            "autoinstall_known_extensions": False,
            "threads": 1,
            "memory_limit": "512MB",
            "temp_directory": "",
        }
    )
    with suppress(duckdb.Error):  # with no ICU there is only UTC
        database.execute("SET TimeZone = 'UTC'")  # and not that of whichever node runs it
    return database


@contextmanager
def _explained() -> Iterator[None]:
    """Turn DuckDB's errors into EvaluationErrors of one line."""
    import duckdb

    try:
        yield
    except duckdb.Error as error:
        first_line = str(error).partition("\n")[0]
        cause = first_line.partition("Error: ")[2].rstrip(".")
        raise EvaluationError(shortened(cause)) from None


def _query_values(query: str, *parameters: str) -> list[Any]:
    """Run a query, and return its first column."""
    with _explained():
        return [row[0] for row in _database().execute(query, list(parameters)).fetchall()]


@cache
def _pure_functions() -> set[str]:
    return set(_query_values(_PURE_FUNCTIONS))


def _parsed(query: str) -> Node:
    return dict(json.loads(_query_values("SELECT json_serialize_sql(?)", query)[0]))


def _children(value: Any) -> Iterator[Node]:
    """Yield the nearest expression nodes inside a node, or inside a list or dict of its parts."""
    for inner in value.values() if isinstance(value, dict) else value:
        if isinstance(inner, dict) and "class" in inner:
            yield inner
        elif isinstance(inner, dict | list):
            yield from _children(inner)


def _hint_for_children(node: Node, children: list[Node]) -> Hint:
    """Return what a node expects of its operands, as `x > 3` expects a number."""
    if node["class"] == "CONJUNCTION" or node["type"] == "OPERATOR_NOT":
        return "flag"
    if node["type"].startswith("COMPARE") or node.get("is_operator"):
        constants = (child["literal"]["kind"] for child in children if child["class"] == "CONSTANT")
        return next(filter(None, map(_HINTS.get, constants)), None)
    if node["type"] in ("ARRAY_EXTRACT", "STRUCT_EXTRACT"):
        return "indexed"
    if node["class"] == "CAST":
        return "unchanged"
    is_function = node["class"] == "FUNCTION" and node["function_name"] not in _NUMBER_FUNCTIONS
    return "unchanged" if is_function else None


def _column_nodes(root: Node, quoted_option: str, hint: Hint) -> Iterator[tuple[Node, Hint]]:
    """Yield each use of a column, with its hint. Raise InputError at anything that is not pure."""
    pending = [(root, hint)]
    while pending:
        node, hint = pending.pop()
        kind = node["class"]
        function = node.get("function_name", "")
        if kind not in _ALLOWED_NODES or (function and function not in _pure_functions()):
            what = f"the function {function}" if function else f"a {kind.lower().replace('_', ' ')}"
            raise InputError(
                f"{quoted_option} cannot use {what}. It takes only a record's columns."
            )
        if kind == "COLUMN_REF":
            yield node, hint
        children = list(_children(node))
        hint = _hint_for_children(node, children)
        pending += [(child, hint) for child in reversed(children)]


def _only_expression(statements: list[Node]) -> Node | None:
    """Return the expression of `SELECT expression`, or None if the statements have any more."""
    statement = statements[0]["node"]
    expressions: list[Node] = statement.get("select_list", [])
    if len(statements) > 1 or len(expressions) != 1 or expressions[0]["alias"]:
        return None
    bare = _parsed("SELECT 1")["statements"][0]["node"]
    has_clauses = (statement | {"select_list": bare["select_list"]}) != bare
    return None if has_clauses else expressions[0]


def parse_expression(written: str, flag: str, example: str, result_hint: Hint) -> Expression:
    """Parse a flag's SQL. Raise InputError unless it is one expression over columns."""
    quoted_option = f"{flag} {shortened(written)!r}"
    advice = "For a long list of values, use --map with a set that it reads from a file."
    if len(written) > MAX_CHARACTERS:
        raise InputError(
            f"{flag} has {len(written):,} characters, over its limit of {MAX_CHARACTERS:,}. "
            + advice
        )
    try:
        tree = _parsed(f"SELECT {written}\n")
    except RecursionError:
        raise InputError(
            f"{quoted_option} is nested past the limit of its depth. {advice}"
        ) from None
    if tree["error"]:
        raise InputError(
            f"{quoted_option} is not valid SQL: {shortened(tree['error_message'])}. "
            f'An example: "{example}".'
        )
    root = _only_expression(tree["statements"])
    if root is None:
        what = "condition" if result_hint == "flag" else "expression"
        raise InputError(f'{quoted_option} must be one {what}, such as "{example}".')
    columns: dict[tuple[str, Hint], int] = {}
    for node, hint in _column_nodes(root, quoted_option, result_hint):
        number = columns.setdefault((".".join(node["column_names"]), hint), len(columns))
        node["column_names"] = [f"{_PLACEHOLDER}{number}"]
    query = _query_values("SELECT json_deserialize_sql(?)", json.dumps(tree))[0]
    return Expression(query.removeprefix("SELECT "), list(columns))


def _holds_only_nulls(kind: pa.DataType, depth: int) -> bool:
    """Return whether values of this type can have only nulls so many lists deep."""
    if depth and pa.types.is_list(kind):
        return _holds_only_nulls(kind.value_type, depth - 1)
    return bool(pa.types.is_null(kind))


def _bind(template: str, columns: list[InputColumn], rows: int) -> str:
    """Register the columns as the table `records`, and return the template as SQL over it."""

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


def evaluate(template: str, columns: list[InputColumn], rows: int) -> list[Any]:
    """Return each row's value. Raises EvaluationError."""
    return _query_values(f"SELECT ({_bind(template, columns, rows)}) FROM records ORDER BY row")


def result_type(template: str, columns: list[InputColumn], rows: int) -> str:
    """Return DuckDB's name for the result's type. Raises EvaluationError if types do not fit."""
    query = _bind(template, columns, rows)
    return str(
        _query_values(f"SELECT column_type FROM (DESCRIBE SELECT ({query}) FROM records)")[0]
    )
