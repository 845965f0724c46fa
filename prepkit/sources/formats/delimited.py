"""CSV and TSV. Every value stays text: no `007` becomes 7, no `NA` nothing."""

import csv
import io
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import chain

from prepkit.errors import InputError, counted
from prepkit.sources.formats.lines import skip_bom
from prepkit.sources.formats.table_rows import (
    TOTALS,
    UNITS,
    NumberedRow,
    TotalsFinder,
    column_names,
    find_units,
    take_header,
    undecodable,
)
from prepkit.sources.records import MAX_RECORD_BYTES, File, Origin, Quoting, Record, too_long
from prepkit.sources.storage.streams import open_bytes

log = logging.getLogger("prepkit")

_DELIMITERS = ",;\t|"
_OPEN = r'(?<![^\t\r\n]) ?"((?:[^"]++|"")*+)'
_ENCLOSED = re.compile(_OPEN + r'"(?![^\t\r\n])')
_STILL_OPEN = re.compile(_OPEN + r"\Z")
_BREAK = re.compile(r"[\t\r\n]")
_UNLIKE_ROWS = re.compile(r'""|\n[\t\n]')  # a doubled quote, an indented line or a blank one


def shown(delimiter: str) -> str:
    return "tab" if delimiter == "\t" else repr(delimiter)


def _width(line: str, delimiter: str) -> int:
    with suppress(csv.Error):
        if delimiter != "\t":
            return len(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
    return line.count(delimiter) + 1


def find_delimiter(file: File, line: str, where: str) -> str:
    """The one that splits a header, or that gives a first record as many fields as --columns."""
    usual = "\t" if file.format == "tsv" else ","
    widths = {mark: _width(line, mark) for mark in _DELIMITERS}
    found = [mark for mark, width in widths.items() if width > 1]
    if file.columns:
        found = [mark for mark in found if widths[mark] == len(file.columns)]
    # Text is full of commas, so in a record they prove less than in a header.
    if not found or (usual in found and (usual == "\t" or not file.columns)):
        return usual
    if len(found) > 1:
        raise InputError(
            f"{where}: {' or '.join(map(shown, found))} may separate the fields. "
            "Say which with --delimiter."
        )
    return found[0]


@cache  # planning reads the start of a file more than once
def _warn_of_pair(where: str) -> None:
    log.warning(
        "%s: quotes pair up across whole rows, and are kept as text. If they enclose one field, "
        "give --quoting csv.",
        where,
    )


def judge_quotes(
    lines: list[str], where: str, *, width: int, in_header: bool, strays_before: bool, more: bool
) -> Quoting | None:
    """What quotes mean in tab-separated lines, the first of which opens a field with one.

    A program that quotes doubles the quotes inside a field, and leaves none outside. None: both
    readings fit.
    """
    text = "".join(lines)
    enclosed, outside = _ENCLOSED.findall(text), _ENCLOSED.sub("", text)
    strays = strays_before or '"' in (_STILL_OPEN.sub("", outside) if more else outside)
    simple = [field for field in enclosed if not _BREAK.search(field)]
    whole_rows = all(line.count("\t") + 1 == width for line in lines if line.strip())
    if (
        (in_header and _ENCLOSED.search(lines[0]))
        or any('""' in field for field in simple)
        or (len(simple) < len(enclosed) and not whole_rows)
    ):
        return None if strays else "csv"
    if enclosed and not strays:
        if simple or width == 1 or any(map(_UNLIKE_ROWS.search, enclosed)):
            return None
        _warn_of_pair(where)
    return "none"


_LOOKAHEAD_CHARS = 1 << 20
_EXCEL_HINT = re.compile(r'"?sep=([^"\r\n])"?\s*')
_OPENING_QUOTE = re.compile(r'(?:^|\t) ?"')


def _lines(file: File) -> Iterator[str]:
    with open_bytes(file) as stream:
        skip_bom(stream, file.path)
        # Bytes that are not UTF-8 pass through, to be reported with their record.
        text = io.TextIOWrapper(stream, "utf-8", "surrogateescape", newline="")
        for number, line in enumerate(iter(partial(text.readline, MAX_RECORD_BYTES + 1), ""), 1):
            if len(line) > MAX_RECORD_BYTES:
                raise too_long(f"{file.path}, line {number}")
            yield line.replace("\r\n", "\n")


class _Table:
    """The rows of a file, from its first line that is neither skipped nor empty."""

    def __init__(self, file: File, lines: Iterator[str]) -> None:
        self._file, self._lines, self._first = file, lines, ""
        self.line, delimiter = 1, file.delimiter
        for number, line in enumerate(lines, 1):
            self.line = number
            if hint := _EXCEL_HINT.fullmatch(line):
                delimiter = delimiter or hint[1]
            elif number > file.skip_lines and line.strip(None if file.columns else ' \t\r\n,;"'):
                self._first = line
                break
        self.delimiter = delimiter or find_delimiter(file, self._first, self._where())
        # `a, b, c` as a header means that the space belongs to the delimiter.
        spaces = self._first.count(f"{self.delimiter} ")
        self._spaced = not file.columns and 0 < spaces == self._first.count(self.delimiter)

    def _where(self) -> str:
        return f"{self._file.path}, line {self.line}"

    def _parse(self, lines: Iterable[str], quoting: Quoting) -> Iterator[NumberedRow]:
        reader = csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if quoting == "csv" else csv.QUOTE_NONE,
            quotechar=self._file.quote_char or '"',
            skipinitialspace=self._spaced,
            strict=True,
        )
        start = self.line
        try:
            for values in reader:
                yield self.line, values
                self.line = start + reader.line_num
        except csv.Error as error:
            raise InputError(
                f"{self._where()}: broken {self._file.format.upper()} ({error}). Fix the quotes "
                "there, or give --quoting none if quotes are plain text in this file."
            ) from error

    def _parse_tabs(self, lines: Iterator[str]) -> Iterator[NumberedRow]:
        """Until a field opens with a quote, both readings agree. The lines from there decide."""
        ahead, strays, top = list[str](), False, self.line

        def undisputed() -> Iterator[str]:
            nonlocal strays
            for line in lines:
                if '"' in line:
                    if _OPENING_QUOTE.search(line):
                        ahead.append(line)
                        return
                    strays = True
                yield line

        yield from self._parse(undisputed(), "none")
        size = 0
        while size < _LOOKAHEAD_CHARS and (line := next(lines, "")):
            ahead.append(line)
            size += len(line)
        if not ahead:
            return
        quoting = judge_quotes(
            ahead,
            self._where(),
            width=len(self._file.columns) or self._first.count("\t") + 1,
            in_header=self.line == top and not self._file.columns,
            strays_before=strays,
            more=size >= _LOOKAHEAD_CHARS,
        )
        if quoting is None and self._file.format == "tsv":
            raise InputError(
                f"{self._where()}: a field starts with a quote, which may enclose it or be part of "
                "its text. Give --quoting csv if a spreadsheet or pandas wrote the file, or "
                "--quoting none to keep the quotes."
            )
        yield from self._parse(chain(ahead, lines), quoting or "csv")

    def refuse_apostrophes(self, values: list[str], width: int, where: str) -> None:
        """Skipping the rows that single quotes explain would lose a share of the file."""
        if not (self._file.quote_char or self._file.quoting):
            with suppress(csv.Error):
                line = self.delimiter.join(values)
                (again,) = csv.reader([line], delimiter=self.delimiter, quotechar="'", strict=True)
                if len(again) == width:
                    raise InputError(
                        f"{where}: single quotes seem to enclose a field. If they do, give "
                        "--quote-char \"'\"; if not, --quote-char '\"'."
                    )

    def rows(self) -> Iterator[NumberedRow]:
        lines = chain([self._first] if self._first else [], self._lines)
        if not (self._file.quoting or self._file.quote_char) and self.delimiter == "\t":
            return self._parse_tabs(lines)
        return self._parse(lines, self._file.quoting or "csv")


def _advice(table: _Table, file: File) -> str:
    split = f"split at {shown(table.delimiter)} (--delimiter)"
    if file.columns:
        return f"Lines are {split} into the {len(file.columns)} fields of --columns."
    return (
        f"Line {table.line} was taken as the header, {split}. If a title comes before the header, "
        "give --skip-lines N; if there is no header, --columns A,B."
    )


def _data_rows(file: File, origin: Origin) -> Iterator[NumberedRow]:
    return take_header(_Table(file, _lines(file)).rows(), file.columns, origin)[1]


def read_delimited(file: File) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    table = _Table(file, _lines(file))
    origin = Origin(file.path, advice=_advice(table, file))
    header, rows = take_header(table.rows(), file.columns, origin)
    names = column_names(header)
    units_line, rows = find_units(rows)
    totals = TotalsFinder(partial(_data_rows, file, origin), len(header))
    for line, values in rows:
        if len(values) != len(header):
            if any(map(str.strip, values)):
                table.refuse_apostrophes(values, len(header), origin.describe(line))
                problem = (
                    f"it has {counted(len(values), 'field')}, and the header has {len(header)}."
                )
                yield Record(f"{problem} {origin.advice}", origin, line)
        elif not values:  # an empty file
            continue
        elif values == header and len(header) > 1:
            yield Record("it repeats the header, as where files were joined", origin, line)
        elif line == units_line:
            yield Record(UNITS, origin, line)
        elif totals.is_totals(line, values):
            yield Record(TOTALS, origin, line)
        else:
            yield Record(undecodable(values) or dict(zip(names, values, strict=True)), origin, line)
