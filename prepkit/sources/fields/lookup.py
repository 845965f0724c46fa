"""Looking a column up in a record: by its exact name, else loosely, else as a nested `a.b`."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

from prepkit.errors import InputError, RecordError, suggest
from prepkit.sources.records import Fields

_ABSENT = object()


class NoColumnError(RecordError):
    """A record lacks a column, which may mean that its table's header was taken wrongly."""


def fold(name: object) -> str:
    """Return a name without its case and its spacing: ` Review Text` is `review_text`."""
    return "_".join(unicodedata.normalize("NFC", str(name)).casefold().replace("_", " ").split())


def _flag_for(column: str) -> str:
    """Return the flag by which a user names another column in place of this one."""
    usual = {"text": "--text-column", "label": "--label-column", "target": "--target-column"}
    return usual.get(column, "the flag for it: --text-column, --label-column or --target-column")


@lru_cache(maxsize=64)  # the records of a file have few different sets of names
def paths_to_column(column: str, names: tuple[str, ...]) -> list[tuple[str, str | None]]:
    """Return the names that may lead to a column, each with what is left to look up inside it."""
    steps = column.split(".")
    ways: list[tuple[str, str | None]] = []
    for depth in range(len(steps), 0, -1):
        head = ".".join(steps[:depth])
        rest = ".".join(steps[depth:]) or None
        matches = [head] if head in names else [name for name in names if fold(name) == fold(head)]
        if len(matches) > 1:
            raise RecordError(
                f"{head!r} may mean {' or '.join(map(repr, matches))}. Name one exactly, with "
                f"{_flag_for(column)}"
            )
        ways += [(name, rest) for name in matches]
    return ways


def _find(value: object, column: str) -> Any:
    """Return a column of a record or of a nested value, or _ABSENT. Inside a null, all is null."""
    if isinstance(value, list):
        value = {str(index): item for index, item in enumerate(value)}
    if not hasattr(value, "keys"):
        return None if is_null(value) else _ABSENT
    fields: Any = value
    for name, rest in paths_to_column(column, tuple(fields)):
        inner = fields[name] if rest is None else _find(fields[name], rest)
        if inner is not _ABSENT:
            return inner
    return _ABSENT


def change_value(value: Any, column: str, change: Callable[[Any], Any]) -> None:
    """Apply `change`, in place, wherever a record or a list of records has a column."""
    if isinstance(value, list):
        for item in value:
            change_value(item, column, change)
    elif isinstance(value, dict) and (ways := paths_to_column(column, tuple(value))):
        name, rest = ways[0]
        if rest is None:
            value[name] = change(value[name])
        else:
            change_value(value[name], rest, change)


def columns_holding(names: Iterable[str], column: str) -> list[str]:
    """Return those of a table's columns that a look-up of `column` may touch."""
    stored = tuple(names)
    try:
        return (
            [column] if column in stored else [name for name, _ in paths_to_column(column, stored)]
        )
    except RecordError:  # each record will say so, with its row
        return list(stored)


def names_in(fields: Fields) -> Iterator[str]:
    """Yield the columns to offer in a message, with one level of nested ones."""
    for name, value in fields.items():
        if isinstance(value, dict) and value:
            yield from (f"{name}.{key}" for key in value)
        else:
            yield str(name)


def optional_value(fields: Fields, column: str, default: Any = None) -> Any:
    """Return a record's value in a column, or `default` if it has no such column."""
    value = fields.get(column, _ABSENT)
    if value is _ABSENT:
        value = _find(fields, column)
    return default if value is _ABSENT else value


def has_column(fields: Fields, column: str) -> bool:
    return optional_value(fields, column, _ABSENT) is not _ABSENT


def require_column(flag: str, column: str, sample: list[Fields]) -> None:
    """Refuse a column, which `flag` named, that none of a dataset's first records has."""
    if sample and not any(has_column(fields, column) for fields in sample):
        names = dict.fromkeys(name for fields in sample for name in names_in(fields))
        raise InputError(f"The data has no column {column!r} for {flag}. {suggest(column, names)}")


def value_of(fields: Fields, column: str) -> Any:
    """Return a record's value in a column, or raise NoColumnError."""
    try:
        return fields[column]
    except KeyError:
        value = _find(fields, column)
    if value is _ABSENT:
        raise NoColumnError(
            f"it has no column {column!r}. {suggest(column, names_in(fields))} "
            f"Name yours with {_flag_for(column)}"
        )
    return value


def is_null(value: object) -> bool:
    return value is None or value != value  # pandas writes a missing value as NaN


def text_of(fields: Fields, column: str) -> str | None:
    """Return a column's text, or None for a null. Anything else raises RecordError."""
    text = value_of(fields, column)
    if not isinstance(text, str):
        if is_null(text):
            return None
        raise RecordError(f"{column!r} holds a value of type {type(text).__name__}, not text")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RecordError(
                f"{column!r} holds half of a surrogate pair ({text[error.start]!a}), "
                "which no tokenizer takes"
            ) from None
    return text


def joined_text(fields: Fields, columns: str) -> str | None:
    """Return the text of one column, or those of `A,B` with a blank line between them."""
    if "," not in columns or has_column(fields, columns):
        return text_of(fields, columns)
    return "\n\n".join(filter(None, (text_of(fields, name) for name in split_commas([columns]))))


def each_column(columns: str) -> list[str]:
    """Return every column that `joined_text` may look at, given `A` or `A,B`."""
    return [columns, *split_commas([columns])] if "," in columns else [columns]


def split_commas(values: list[str] | None) -> list[str]:
    """Return the distinct items of an option that is repeated, or joined by commas, or both."""
    items = (item.strip() for value in values or [] for item in value.split(","))
    return list(dict.fromkeys(filter(None, items)))


def strings_in(value: Any) -> Iterator[str]:
    """Yield every text in a value, at any depth."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)
