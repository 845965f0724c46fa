"""A field's value as files store it: missing, as a flag in words, or as JSON inside a text."""

import json
import math
from typing import Any

from prepkit.errors import RecordError
from prepkit.sources.fields.lookup import is_null

FLAG_WORDS = {"true": True, "yes": True, "false": False, "no": False}


def is_absent(value: object) -> bool:
    """Return whether a value stands for a missing one: null in a table, or empty in a CSV file."""
    return is_null(value) or value == "" or value == []


def as_number(value: Any) -> float | None:
    """Return a number or a flag as a float, however it is written, or None if it is neither."""
    if isinstance(value, str):
        value = FLAG_WORDS.get(value.strip().casefold(), value)
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def from_json(value: Any, what: str) -> Any:
    """Parse a text as JSON, and return any other value as it is. `what` names it in an error."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise RecordError(f"{what} is text, but not valid JSON: {value[:40]!r}") from None


def as_objects(value: Any, what: str) -> list[dict[str, Any]]:
    """Return one object or several as a list of dicts. `what` names the value in an error."""
    if isinstance(value, dict):
        # `datasets` stores a Sequence of objects as one object of lists.
        if value and all(isinstance(column, list) for column in value.values()):
            rows = zip(*value.values(), strict=False)
            return [dict(zip(value, row, strict=True)) for row in rows]
        return [value]
    if isinstance(value, list):
        items = [from_json(item, what) if is_json_object(item) else item for item in value]
        if all(isinstance(item, dict) for item in items):
            return items
    raise RecordError(f"{what} is not a list of objects")


def is_json_object(value: Any) -> bool:
    """Return whether a value is a text that starts as a JSON object does."""
    return isinstance(value, str) and value.startswith("{")


def is_list_of_texts(value: Any) -> bool:
    """Return whether a value is a list of ordinary texts, and not of objects written as JSON."""
    if not isinstance(value, list):
        return False
    return all(isinstance(item, str) and not is_json_object(item) for item in value)


def surrogate_error(error: UnicodeEncodeError) -> RecordError:
    character = error.object[error.start]
    return RecordError(
        f"it holds half of a surrogate pair ({character!a}), which UTF-8 cannot write"
    )
