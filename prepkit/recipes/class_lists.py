"""The ways in which a record lists its several classes."""

import re
from collections import Counter
from collections.abc import Collection
from typing import Any

from prepkit.recipes.labels import as_number, label_key, several_labels
from prepkit.recipes.list_cells import parse_cell
from prepkit.sources.fields.lookup import is_null

FLAG_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
# Marks that may join classes, and may also be part of a name, so the data must show which.
SEPARATORS = {
    "line breaks": r"[\r\n]+",
    "angle brackets": "[<>]",
    "'/'": "/",
    "'+'": r"\+",
    "'&'": "&",
    "'#'": "#",
    "spaces": r"\s+",
}


def items_in(value: Any, separator: str = "") -> list[Any]:
    """Return the items of a list, of a cell that joins several, or of a single value.

    A cell is split at commas, semicolons and bars, or at the one of SEPARATORS that is named.
    """
    value = parse_cell(value)
    if isinstance(value, dict) and "choices" in value:  # Label Studio's
        value = value["choices"]
    if isinstance(value, str) and separator:
        return [item for item in re.split(SEPARATORS[separator], value) if item.strip()]
    if isinstance(value, str):
        return several_labels(value.strip())
    if isinstance(value, list):
        return value
    return [] if is_null(value) else [value]


def flags_by_name(value: Any) -> dict[str, Any] | None:
    """Return a mapping of classes to their flags, as spaCy's `cats` is. None: it is no mapping."""
    value = parse_cell(value)
    if not isinstance(value, dict) or isinstance(value.get("choices"), list):
        return None
    # Parquet gives every record the keys of all, with nulls.
    return {label_key(name) or "": flag for name, flag in value.items() if not is_null(flag)}


def class_names(value: Any, separator: str = "") -> list[str]:
    """Return the classes that a value names. A mapping also names those whose flag is 0."""
    mapping = flags_by_name(value)
    if mapping is not None:
        return list(mapping)
    return [name for name in map(label_key, items_in(value, separator)) if name]


def as_flag(value: Any) -> float | None:
    """Return a class's 0 or 1, or a soft label between them. None: the value is neither."""
    key = (label_key(value) or "").casefold()
    number = FLAG_WORDS.get(key, as_number(key, "."))
    return number if number is not None and 0 <= number <= 1 else None


def vector_width(lists: list[list[Any]], class_count: int) -> int:
    """Return the lists' length if each holds a flag for every class, and else 0."""
    widths = set(map(len, lists))
    if len(widths) != 1 or any(as_flag(item) is None for items in lists for item in items):
        return 0
    # [0, 1] may also name the classes 0 and 1, unless --labels says that there are only two.
    if class_count != 2 and all(sorted(map(str, items)) == ["0", "1"] for items in lists):
        return 0
    width = widths.pop()
    return width if width >= 2 else 0


def are_names(values: list[Any], labels: tuple[str, ...]) -> bool:
    """Return whether the values of several label columns name classes, and are not their flags."""
    keys = [key for key in map(label_key, values) if key not in (None, "-1")]
    names = [key for key in keys if as_flag(key) is None]
    if len(names) <= len(keys) / 2:
        return False
    # One or two distinct words, such as Y and N, are flags that are spelled in another way.
    return len(set(names)) > 2 or set(names) <= set(labels)


def find_separator(cells: Collection[str], labels: tuple[str, ...]) -> str:
    """Return the one of SEPARATORS that joins the classes in these distinct cells, or "".

    The pieces must be numbers or the `labels` of --labels. With none, most must recur elsewhere.
    """
    cells = [cell for cell in cells if cell not in labels]
    for separator in SEPARATORS:
        lists = [set(class_names(cell, separator)) for cell in cells]
        pieces = [name for names in lists if len(names) > 1 for name in names]
        occurrences = Counter(name for names in lists for name in names)
        if labels:
            is_shown = all(name in labels or name.isdecimal() for name in pieces)
        else:
            is_shown = sum(occurrences[name] > 1 for name in pieces) > len(pieces) / 2
        if pieces and is_shown:
            return separator
    return ""
