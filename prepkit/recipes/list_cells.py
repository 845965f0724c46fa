"""Lists that were saved in a table's cell, and so come as text."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NUMPY_ITEM = re.compile(rf"{_QUOTED}|-?[0-9.]+")
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def _with_commas(cell: str) -> str:
    """Put commas into a list as numpy prints it. Python would read ['a' 'b'] as ['ab']."""
    is_numpy = not _NUMPY_ITEM.sub("", cell[1:-1]).strip()
    return f"[{', '.join(_NUMPY_ITEM.findall(cell))}]" if is_numpy else cell


def parse_cell(value: Any) -> Any:
    """Return the list or the object that a text holds as JSON, or as Python or numpy prints it.

    Any other value is returned as it is.
    """
    if not isinstance(value, str):
        return value
    cell = value.strip()
    if cell[:1] + cell[-1:] not in ("[]", "{}"):
        return value
    with suppress(*_UNREADABLE):
        return json.loads(cell)
    with suppress(*_UNREADABLE):
        parsed = ast.literal_eval(_with_commas(cell) if cell.startswith("[") else cell)
        if isinstance(parsed, list | dict):
            return parsed
    return value
