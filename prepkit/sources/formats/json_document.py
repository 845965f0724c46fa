"""JSON that is not a record a line: an array, or records somewhere inside an object.

It is read a record at a time and with line numbers, whatever its size.
"""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count, repeat
from typing import Any

from prepkit.errors import InputError
from prepkit.sources.formats.lines import skip_bom
from prepkit.sources.records import MAX_RECORD_BYTES, File, Origin, Record, too_long
from prepkit.sources.storage.streams import open_bytes

WHOLE = "$"  # as --records: each object of the file is a record
MEMBERS = "*"  # the members of the file's one object are
_BLOCK_CHARS = 1 << 20
_SEARCHED_CHARS = 16 << 20
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_decode = json.JSONDecoder(parse_int=str).raw_decode  # only to find ends; int() has a size limit


def is_array(file: File) -> bool:
    with open_bytes(file) as stream:
        skip_bom(stream, file.path)
        return stream.read(4096).lstrip().startswith(b"[")


class _Cursor:
    """A position in a window on the text."""

    def __init__(self, text: io.TextIOWrapper, origin: Origin) -> None:
        self._text, self._origin = text, origin
        self._window, self._at = "", 0
        self.line, self.passed = 1, 0
        self._shape = "array" if self.next_mark() == "[" else "document"

    def _extend(self) -> bool:
        rest = self._window[self._at :]
        if len(rest) > MAX_RECORD_BYTES:
            return False
        more = self._text.read(max(_BLOCK_CHARS, len(rest)))
        self._window, self._at = rest + more, 0
        return bool(more)

    def advance(self, chars: int) -> None:
        self.line += self._window.count("\n", self._at, self._at + chars)
        self._at += chars
        self.passed += chars

    def next_mark(self) -> str:
        """Move to the next character that is no space, and return it; "" at the end."""
        while not (match := _NOT_SPACE.search(self._window, self._at)):
            self.advance(len(self._window) - self._at)
            if not self._extend():
                return ""
        self.advance(match.start() - self._at)
        return match[0]

    def element(self) -> str:
        while True:
            try:
                end = _decode(self._window, self._at)[1]
            except RecursionError:
                raise self.broken("it is nested too deeply") from None
            except json.JSONDecodeError as error:
                fault_at = error.pos - self._at
                ran_out = error.msg.startswith("Unterminated") or len(self._window) - error.pos < 16
                if ran_out and self._extend():
                    continue
                if ran_out and len(self._window) - self._at > MAX_RECORD_BYTES:
                    raise too_long(self._origin.describe(self.line)) from None
                self.advance(fault_at)
                raise self.broken(error.msg) from None
            if end == len(self._window) and self._window[-1].isdigit() and self._extend():
                continue  # the number may go on
            source = self._window[self._at : end]
            if len(source) > MAX_RECORD_BYTES:
                raise too_long(self._origin.describe(self.line))
            self.advance(len(source))
            return source

    def items(self) -> Iterator[str]:
        """Stops before each value of the array or object that starts here, with its key."""
        closing = "]" if self.next_mark() == "[" else "}"
        self.advance(1)
        for index in count():
            if self.next_mark() == closing:
                break
            key = str(index) if closing == "]" else self._key()
            yield key
            if self.next_mark() == ",":
                self.advance(1)
            elif self.next_mark() != closing:
                raise self.broken(f"expected , or {closing}")
        self.advance(1)

    def _key(self) -> str:
        key = json.loads(self.element()) if self.next_mark() == '"' else None
        if key is None or self.next_mark() != ":":
            raise self.broken("expected a name and a colon")
        self.advance(1)
        self.next_mark()
        return str(key)

    def skip(self) -> None:
        """Pass a value, which may be a list of any size."""
        for _ in self.items() if self.next_mark() == "[" else [None]:
            self.element()

    def record(self) -> Record:
        line = self.line
        return Record(self.element().encode(errors="surrogateescape"), self._origin, line)

    def broken(self, cause: str) -> InputError:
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
        yield from (cursor.record() for _ in cursor.items())
        if cursor.next_mark():
            raise cursor.broken("more follows its end, and a record must be an object")


def _rows_of_columns(columns: dict[str, Any], record: Record) -> Iterator[Record]:
    """{"text": [...]}, or pandas' {"text": {"0": ...}}, or its {"columns": ..., "data": ...}."""
    if isinstance(columns.get("columns"), list) and isinstance(columns.get("data"), list):
        rows = [dict(zip(columns["columns"], row, strict=False)) for row in columns["data"]]
    elif len({len(column) for column in columns.values() if isinstance(column, list)}) > 1:
        raise InputError(
            f"{record.origin.path}: its lists are no columns, as their lengths differ."
        )
    else:
        cells = {n: c if isinstance(c, dict) else dict(enumerate(c)) for n, c in columns.items()}
        keys = dict.fromkeys(key for column in cells.values() for key in column)
        rows = [{name: column.get(key) for name, column in cells.items()} for key in keys]
    origin = Origin(record.origin.path, "row")
    return map(Record, rows, repeat(origin), count(1))


def _is_column(key: str, value: object) -> bool:
    is_indexed = isinstance(value, dict) and bool(value) and all(map(str.isdigit, value))
    return isinstance(value, list) or (is_indexed and not key.isdigit())


def _members(cursor: _Cursor) -> Iterator[Record]:
    """An object's values as records, each with its name as `_key`; or else as columns."""
    columns: dict[str, Any] = {}
    for index, key in enumerate(cursor.items()):
        record = cursor.record()
        assert isinstance(record.payload, bytes)
        with suppress(ValueError):  # reading it as a record will say why
            if (columns or not index) and _is_column(key, value := json.loads(record.payload)):
                columns[key] = value
                continue
        if columns:
            raise cursor.broken(f"{key!r} is not a column, as the others are")
        if record.payload.startswith(b"{") and (rest := record.payload[1:].lstrip()) != b"}":
            record.payload = b'{"_key": %s, %s' % (json.dumps(key).encode(), rest)
        yield record
    if columns:
        yield from _rows_of_columns(columns, record)


def _records_at(cursor: _Cursor, path: str, file: File) -> Iterator[Record]:
    mark, is_found = cursor.next_mark(), False
    if not path and mark in ("[", "{"):
        yield from (cursor.record() for _ in cursor.items()) if mark == "[" else _members(cursor)
        return
    for key in cursor.items() if mark in ("[", "{") else ():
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
    path = "" if file.records in (MEMBERS, ".") else str(file.records)
    with _opened(file) as cursor:
        while cursor.next_mark():  # several documents may follow one another
            yield from [cursor.record()] if path == WHOLE else _records_at(cursor, path, file)


def _places_in(cursor: _Cursor, path: str, depth: int, with_lists: bool) -> Iterator[str]:
    """Lists of objects, and objects whose members are all lists or all objects."""
    mark, marks, inner = cursor.next_mark(), set[str](), list[str]()
    if mark not in ("[", "{"):
        cursor.element()
        return
    for index, key in enumerate(cursor.items()):
        marks.add(cursor.next_mark())
        if mark == "{" and depth and index < 20:
            inner += _places_in(cursor, f"{path}.{key}" if path else key, depth - 1, with_lists)
        else:
            cursor.skip()
        if cursor.passed > _SEARCHED_CHARS:
            break
    if marks == {"{"} or ((mark == "{" or with_lists) and marks == {"["}):
        yield path or MEMBERS
    yield from inner


def record_places(file: File, *, with_lists: bool = False) -> list[str]:
    """Where a file that starts with an object might have its records."""
    with suppress(InputError, ValueError), _opened(file) as cursor:
        if cursor.next_mark() == "{":
            places = list(_places_in(cursor, "", 3, with_lists))[:20]
            is_indented = cursor.line > 1
            is_alone = cursor.passed > _SEARCHED_CHARS or not cursor.next_mark()
            return [WHOLE] * is_indented + places * is_alone
    return []
