"""JSON whose records are lists, such as ["a text", "its label"]. --columns names their items."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from prepkit.errors import InputError, counted
from prepkit.sources.fields.lookup import fold
from prepkit.sources.formats.json_document import is_array, read_json_array, read_json_document
from prepkit.sources.formats.lines import BARE_CR, read_json_lines
from prepkit.sources.records import File, Piece, Record

JSON_LISTS = "json_lists"  # as a file's form


def _value_of(record: Record) -> object:
    """Return a record's parsed JSON, or None if it is broken."""
    if isinstance(record.payload, bytes):
        with suppress(ValueError, RecursionError):
            return json.loads(record.payload.decode("utf-8-sig"))
    return None


def _first_lines(file: File, count: int) -> list[Record]:
    """Return a file's first lines, or none if one is too long, as a whole array may be."""
    try:
        return list(islice(read_json_lines(Piece(file)), count))
    except InputError:
        return []


def _has_a_list_a_line(file: File) -> bool:
    """Return whether a file that starts with `[` is JSON Lines, and not one array of records."""
    lines = _first_lines(file, 2)
    first = _value_of(lines[0]) if lines else None
    if isinstance(first, list) and first:
        return len(lines) > 1 or not isinstance(first[0], list | dict)
    return False


def _json_records(file: File) -> Iterator[Record]:
    if file.records:
        return read_json_document(file)
    if is_array(file) and not _has_a_list_a_line(file):
        return read_json_array(file)
    return read_json_lines(Piece(file))


def first_list(file: File) -> list[object] | None:
    """Return a JSON file's first record, if that is a list."""
    for line in _first_lines(file, 1):
        if isinstance(line.payload, bytes) and b"]\r[" in line.payload:  # never valid JSON
            raise InputError(f"{file.path}, line 1: {BARE_CR}.")
    with suppress(InputError):
        for record in islice(_json_records(file), 1):
            value = _value_of(record)
            return value if isinstance(value, list) else None
    return None


def read_json_lists(piece: Piece) -> Iterator[Record]:
    names = piece.file.columns
    for index, record in enumerate(_json_records(piece.file)):
        items = _value_of(record)
        if not isinstance(items, list):
            yield record  # an object has its own names, and parsing reports anything else
        elif len(items) != len(names):
            problem = f"it has {counted(len(items), 'item')}, and --columns names {len(names)}"
            yield Record(problem, record.origin, record.number)
        elif index > 0 or list(map(fold, items)) != list(map(fold, names)):  # else it is a header
            fields = dict(zip(names, items, strict=True))
            # As JSON, so that half of a surrogate pair is found as in any other record.
            yield Record(json.dumps(fields).encode(), record.origin, record.number)
