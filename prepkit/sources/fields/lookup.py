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
    """A name without its case and its spacing: ` Review Text` is `review_text`."""
    return "_".join(unicodedata.normalize("NFC", str(name)).casefold().replace("_", " ").split())


def _flag_for(column: str) -> str:
    usual = {"text": "--text-column", "label": "--label-column", "target": "--target-column"}
    return usual.get(column, "the flag for it: --text-column, --label-column or --target-column")


@lru_cache(maxsize=64)  # the records of a file have few different sets of names
def ways_in(column: str, names: tuple[str, ...]) -> list[tuple[str, str | None]]:
    """The names that may lead to a column, each with what is left to look up inside it."""
    steps, ways = column.split("."), list[tuple[str, str | None]]()
    for depth in range(len(steps), 0, -1):
        head, rest = ".".join(steps[:depth]), ".".join(steps[depth:]) or None
        found = [head] if head in names else [name for name in names if fold(name) == fold(head)]
        if len(found) > 1:
            raise RecordError(
                f"{head!r} may mean {' or '.join(map(repr, found))}. Name one exactly, with "
                f"{_flag_for(column)}"
            )
        ways += [(name, rest) for name in found]
    return ways


def _find(value: object, column: str) -> Any:
    if isinstance(value, list):
        value = {str(index): item for index, item in enumerate(value)}
    if not hasattr(value, "keys"):
        return None if is_null(value) else _ABSENT
    fields: Any = value
    for name, rest in ways_in(column, tuple(fields)):
        found = fields[name] if rest is None else _find(fields[name], rest)
        if found is not _ABSENT:
            return found
    return _ABSENT


def change_value(value: Any, column: str, change: Callable[[Any], Any]) -> None:
    """In place, wherever a record has that column."""
    for item in value if isinstance(value, list) else ():
        change_value(item, column, change)
    for name, rest in ways_in(column, tuple(value))[:1] if isinstance(value, dict) else ():
        if rest is None:
            value[name] = change(value[name])
        else:
            change_value(value[name], rest, change)


def columns_holding(names: Iterable[str], column: str) -> list[str]:
    """Those of a table's columns that a look-up of `column` may touch."""
    stored = tuple(names)
    try:
        return [column] if column in stored else [name for name, _ in ways_in(column, stored)]
    except RecordError:  # each record will say so, with its row
        return list(stored)


def names_in(fields: Fields) -> Iterator[str]:
    """The columns to offer in a message, with one level of nested ones."""
    for name, value in fields.items():
        inner = value if isinstance(value, dict) else ()
        yield from [f"{name}.{key}" for key in inner] or [str(name)]


def optional_value(fields: Fields, column: str, default: Any = None) -> Any:
    value = fields.get(column, _ABSENT)
    if value is _ABSENT:
        value = _find(fields, column)
    return default if value is _ABSENT else value


def has_column(fields: Fields, column: str) -> bool:
    return optional_value(fields, column, _ABSENT) is not _ABSENT


def require_column(flag: str, column: str, sample: list[Fields]) -> None:
    if sample and not any(has_column(fields, column) for fields in sample):
        names = dict.fromkeys(name for fields in sample for name in names_in(fields))
        raise InputError(f"The data has no column {column!r} for {flag}. {suggest(column, names)}")


def value_of(fields: Fields, column: str) -> Any:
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
    """The text of one column, or those of A,B with a blank line between them."""
    if "," not in columns or has_column(fields, columns):
        return text_of(fields, columns)
    return "\n\n".join(filter(None, (text_of(fields, name) for name in split_commas([columns]))))


def each_column(columns: str) -> list[str]:
    """What `joined_text` may look at."""
    return [columns, *split_commas([columns])] if "," in columns else [columns]


def split_commas(values: list[str] | None) -> list[str]:
    items = (item.strip() for value in values or [] for item in value.split(","))
    return list(dict.fromkeys(filter(None, items)))


def strings_in(value: Any) -> Iterator[str]:
    """Every text in a value, at any depth."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)
