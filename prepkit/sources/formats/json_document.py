"""JSON that is not a record a line: an array, or records somewhere inside an object.

It is read a record at a time and with line numbers, whatever its size.
"""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

from prepkit.errors import InputError
from prepkit.sources.formats.lines import skip_bom
from prepkit.sources.records import MAX_RECORD_BYTES, File, Origin, Record, too_long
from prepkit.sources.storage.streams import open_bytes

WHOLE = "$"  # as --records: each object of the file is a record
MEMBERS = "*"  # the members of the file's one object are
_BLOCK_CHARS = 1 << 16
_SEARCHED_CHARS = 16 << 20
_SEARCHED_DEPTH = 3
_SEARCHED_MEMBERS = 20  # of each object
_MAX_PLACES = 20
_MAX_TOKEN_CHARS = 16  # a fault this near the window's end may be only a value that goes on
_CONTAINERS = ("[", "{")
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_decode = json.JSONDecoder(parse_int=str).raw_decode  # only to find ends; int() has a size limit


def is_array(file: File) -> bool:
    """Return whether a JSON file starts with a bracket."""
    with open_bytes(file) as stream:
        skip_bom(stream, file.path)
        return stream.read(4096).lstrip().startswith(b"[")


class _Cursor:
    """A position in JSON text, of which only a window is in memory."""

    def __init__(self, text: io.TextIOWrapper, origin: Origin) -> None:
        self._text = text
        self._origin = origin
        self._window = ""
        self._index = 0  # in the window
        self.line = 1
        self.chars_passed = 0
        self._shape = "array" if self.peek() == "[" else "document"

    def _extend_window(self) -> bool:
        """Read more text, and return whether there was any that a record has room for."""
        rest = self._window[self._index :]
        if len(rest) > MAX_RECORD_BYTES:
            return False
        more = self._text.read(max(_BLOCK_CHARS, len(rest)))
        self._window = rest + more
        self._index = 0
        return bool(more)

    def advance(self, chars: int) -> None:
        self.line += self._window.count("\n", self._index, self._index + chars)
        self._index += chars
        self.chars_passed += chars

    def peek(self) -> str:
        """Move to the next character that is no space, and return it; "" at the end."""
        while not (match := _NOT_SPACE.search(self._window, self._index)):
            self.advance(len(self._window) - self._index)
            if not self._extend_window():
                return ""
        self.advance(match.start() - self._index)
        return match[0]

    def take_value(self) -> str:
        """Move past the value that starts here, and return its JSON."""
        while True:
            try:
                _, end = _decode(self._window, self._index)
            except RecursionError:
                raise self.broken("it is nested too deeply") from None
            except json.JSONDecodeError as error:
                chars_to_fault = error.pos - self._index
                is_near_end = len(self._window) - error.pos < _MAX_TOKEN_CHARS
                may_go_on = is_near_end or error.msg.startswith("Unterminated")
                if may_go_on and self._extend_window():
                    continue
                if may_go_on and len(self._window) - self._index > MAX_RECORD_BYTES:
                    raise too_long(self._origin.describe(self.line)) from None
                self.advance(chars_to_fault)
                raise self.broken(error.msg) from None
            if end == len(self._window) and self._window[-1].isdigit() and self._extend_window():
                continue  # the number may go on
            source = self._window[self._index : end]
            if len(source) > MAX_RECORD_BYTES:
                raise too_long(self._origin.describe(self.line))
            self.advance(len(source))
            return source

    def items(self) -> Iterator[str]:
        """Yield each key or index of the object or array that starts here.

        The cursor is then before that item's value, which the caller must take or skip.
        """
        closing = "]" if self.peek() == "[" else "}"
        self.advance(1)
        for index in count():
            if self.peek() == closing:
                break
            key = str(index) if closing == "]" else self._key()
            yield key
            if self.peek() == ",":
                self.advance(1)
            elif self.peek() != closing:
                raise self.broken(f"expected , or {closing}")
        self.advance(1)

    def _key(self) -> str:
        """Move past a member's name and its colon, and return the name."""
        key = json.loads(self.take_value()) if self.peek() == '"' else None
        if key is None or self.peek() != ":":
            raise self.broken("expected a name and a colon")
        self.advance(1)
        self.peek()
        return str(key)

    def skip(self) -> None:
        """Move past a value, which may be a list of any size."""
        if self.peek() == "[":
            for _ in self.items():
                self.take_value()
        else:
            self.take_value()

    def take_record(self) -> Record:
        line = self.line
        return Record(self.take_value().encode(errors="surrogateescape"), self._origin, line)

    def broken(self, cause: str) -> InputError:
        """Return the error for JSON that cannot be parsed here."""
        return InputError(
            f"{self._origin.describe(self.line)}: the JSON {self._shape} is broken or cut short "
            f"({cause}). Fix the file there."
        )


@contextmanager
def _opened(file: File) -> Iterator[_Cursor]:
    with open_bytes(file) as stream:
        # Bytes that are not UTF-8 pass through, to be reported with their record.
        text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline="")
        yield _Cursor(text, Origin(file.path))


def read_json_array(file: File) -> Iterator[Record]:
    with _opened(file) as cursor:
        yield from (cursor.take_record() for _ in cursor.items())
        if cursor.peek():
            raise cursor.broken("more follows its end, and a record must be an object")


def _rows_of_columns(columns: dict[str, Any], path: str) -> Iterator[Record]:
    """Yield the rows of a table that is stored by column.

    That is {"text": [...]}, or pandas' {"text": {"0": ...}}, or its {"columns": ..., "data": ...}.
    """
    lengths = {len(column) for column in columns.values() if isinstance(column, list)}
    if isinstance(columns.get("columns"), list) and isinstance(columns.get("data"), list):
        rows = [dict(zip(columns["columns"], row, strict=False)) for row in columns["data"]]
    elif len(lengths) > 1:
        raise InputError(f"{path}: its lists cannot be columns, as their lengths differ.")
    else:
        indexed = {
            name: column if isinstance(column, dict) else dict(enumerate(column))
            for name, column in columns.items()
        }
        indices = dict.fromkeys(index for column in indexed.values() for index in column)
        rows = [{name: column.get(index) for name, column in indexed.items()} for index in indices]
    origin = Origin(path, "row")
    for number, row in enumerate(rows, 1):
        yield Record(row, origin, number)


def _as_column(key: str, source: bytes) -> Any:
    """Return a member's value if it is a list, or is keyed by row numbers; otherwise None."""
    try:
        value = json.loads(source)
    except ValueError:  # reading it as a record will say why
        return None
    is_indexed = isinstance(value, dict) and bool(value) and all(map(str.isdigit, value))
    is_column = isinstance(value, list) or (is_indexed and not key.isdigit())
    return value if is_column else None


def _with_key(key: str, source: bytes) -> bytes:
    """Return the JSON of an object with `_key` as a further member, and any other as it is."""
    rest = source[1:].lstrip()
    if not source.startswith(b"{") or rest == b"}":
        return source
    return b'{"_key": %s, %s' % (json.dumps(key).encode(), rest)


def _members(cursor: _Cursor, file: File) -> Iterator[Record]:
    """Yield an object's values as records, or its rows if its first value is a column."""
    columns: dict[str, Any] = {}
    for index, key in enumerate(cursor.items()):
        record = cursor.take_record()
        assert isinstance(record.payload, bytes)
        column = _as_column(key, record.payload) if columns or index == 0 else None
        if column is not None:
            columns[key] = column
        elif columns:
            raise cursor.broken(f"{key!r} is not a column, as the others are")
        else:
            yield Record(_with_key(key, record.payload), record.origin, record.number)
    if columns:
        yield from _rows_of_columns(columns, file.path)


def _records_at(cursor: _Cursor, path: str, file: File) -> Iterator[Record]:
    """Yield the records at a path, such as `a.b`, inside the value that starts at the cursor."""
    opening = cursor.peek()
    if not path and opening == "[":
        yield from (cursor.take_record() for _ in cursor.items())
        return
    if not path and opening == "{":
        yield from _members(cursor, file)
        return
    is_found = False
    if opening in _CONTAINERS:
        for key in cursor.items():
            if path == key or path.startswith(f"{key}."):
                is_found = True
                yield from _records_at(cursor, path[len(key) + 1 :], file)
            else:
                cursor.skip()
    if not is_found:
        places = ", ".join(record_places(file, with_lists=True)) or "none"
        raise InputError(
            f"{file.path} has no records at --records {file.records}. Places: {places}."
        )


def read_json_document(file: File) -> Iterator[Record]:
    """Yield the records at the place that --records names."""
    path = "" if file.records in (MEMBERS, ".") else str(file.records)
    with _opened(file) as cursor:
        while cursor.peek():  # several documents may follow one another
            if path == WHOLE:
                yield cursor.take_record()
            else:
                yield from _records_at(cursor, path, file)


def _places_in(cursor: _Cursor, path: str, depth: int, with_lists: bool) -> Iterator[str]:
    """Yield the paths, in the value at the cursor, of what may hold records.

    That is an array of objects, or an object whose members are all objects or all arrays.
    `with_lists` adds arrays of arrays.
    """
    opening = cursor.peek()
    if opening not in _CONTAINERS:
        cursor.take_value()
        return
    item_openings = set()
    inner_places: list[str] = []
    for index, key in enumerate(cursor.items()):
        item_openings.add(cursor.peek())
        if opening == "{" and depth > 0 and index < _SEARCHED_MEMBERS:
            inner_path = f"{path}.{key}" if path else key
            inner_places += _places_in(cursor, inner_path, depth - 1, with_lists)
        else:
            cursor.skip()
        if cursor.chars_passed > _SEARCHED_CHARS:
            break
    may_hold_arrays = opening == "{" or with_lists
    if item_openings == {"{"} or (may_hold_arrays and item_openings == {"["}):
        yield path or MEMBERS
    yield from inner_places


def record_places(file: File, *, with_lists: bool = False) -> list[str]:
    """Return the values of --records that might fit a file that starts with an object."""
    with suppress(InputError, ValueError), _opened(file) as cursor:
        if cursor.peek() == "{":
            inner_places = list(_places_in(cursor, "", _SEARCHED_DEPTH, with_lists))
            is_indented = cursor.line > 1  # so it is not JSON Lines
            is_only_object = cursor.chars_passed > _SEARCHED_CHARS or not cursor.peek()
            places = [WHOLE] if is_indented else []
            if is_only_object:
                places += inner_places[:_MAX_PLACES]
            return places
    return []
