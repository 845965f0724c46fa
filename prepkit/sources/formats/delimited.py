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
_LOOKAHEAD_CHARS = 1 << 20
_EXCEL_HINT = re.compile(r'"?sep=([^"\r\n])"?\s*')
# These are for tab-separated text. The first matches a quote that opens a field, and its content.
_OPENED_FIELD = r'(?<![^\t\r\n]) ?"((?:[^"]++|"")*+)'
_QUOTED_FIELD = re.compile(_OPENED_FIELD + r'"(?![^\t\r\n])')
_UNCLOSED_FIELD = re.compile(_OPENED_FIELD + r"\Z")
_OPENING_QUOTE = re.compile(r'(?:^|\t) ?"')
_TAB_OR_LINE_END = re.compile(r"[\t\r\n]")
_UNLIKE_ROWS = re.compile(r'""|\n[\t\n]')  # a doubled quote, an indented line or a blank one


def _delimiter_name(delimiter: str) -> str:
    return "tab" if delimiter == "\t" else repr(delimiter)


def _count_fields(line: str, delimiter: str) -> int:
    with suppress(csv.Error):
        if delimiter != "\t":
            return len(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
    return line.count(delimiter) + 1


def _find_delimiter(file: File, line: str, where: str) -> str:
    """Return the delimiter that splits a header, or that splits a first record into --columns."""
    usual = "\t" if file.format == "tsv" else ","
    widths = {delimiter: _count_fields(line, delimiter) for delimiter in _DELIMITERS}
    candidates = [delimiter for delimiter, width in widths.items() if width > 1]
    if file.columns:
        candidates = [c for c in candidates if widths[c] == len(file.columns)]
    # Text is full of commas, so in a record they prove less than in a header.
    may_be_in_text = usual == "," and bool(file.columns)
    if not candidates or (usual in candidates and not may_be_in_text):
        return usual
    if len(candidates) > 1:
        raise InputError(
            f"{where}: {' or '.join(map(_delimiter_name, candidates))} may separate the fields. "
            "Say which with --delimiter."
        )
    return candidates[0]


@cache  # planning reads the start of a file more than once
def _warn_of_pair(where: str) -> None:
    log.warning(
        "%s: quotes pair up across whole rows, and are kept as text. If they enclose one field, "
        "give --quoting csv.",
        where,
    )


def _find_quoting(
    lines: list[str],
    where: str,
    *,
    width: int,
    starts_at_header: bool,
    had_stray_quotes: bool,
    more_follows: bool,
) -> Quoting | None:
    """Return what quotes mean in tab-separated lines, or None if both readings fit.

    The first line has a field that opens with a quote. A program that quotes fields doubles the
    quotes inside them, and leaves no stray ones outside.
    """
    text = "".join(lines)
    quoted_fields = _QUOTED_FIELD.findall(text)
    outside = _QUOTED_FIELD.sub("", text)
    if more_follows:
        outside = _UNCLOSED_FIELD.sub("", outside)
    has_stray_quotes = had_stray_quotes or '"' in outside
    one_cell_fields = [field for field in quoted_fields if not _TAB_OR_LINE_END.search(field)]
    lines_are_whole_rows = all(line.count("\t") + 1 == width for line in lines if line.strip())

    has_quoted_header = starts_at_header and _QUOTED_FIELD.search(lines[0])
    has_doubled_quotes = any('""' in field for field in one_cell_fields)
    rows_need_quoting = len(one_cell_fields) < len(quoted_fields) and not lines_are_whole_rows
    if has_quoted_header or has_doubled_quotes or rows_need_quoting:
        return None if has_stray_quotes else "csv"
    if quoted_fields and not has_stray_quotes:
        if one_cell_fields or width == 1 or any(map(_UNLIKE_ROWS.search, quoted_fields)):
            return None
        _warn_of_pair(where)
    return "none"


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
        self._file = file
        self._lines = lines
        self._first_line = ""
        self.line = 1  # the number of the line on which the next row starts
        delimiter = file.delimiter
        # A row of empty cells cannot be a header, but it can be a record.
        blank_characters = None if file.columns else ' \t\r\n,;"'
        for number, line in enumerate(lines, 1):
            self.line = number
            if hint := _EXCEL_HINT.fullmatch(line):
                delimiter = delimiter or hint[1]
            elif number > file.skip_lines and line.strip(blank_characters):
                self._first_line = line
                break
        self.delimiter = delimiter or _find_delimiter(file, self._first_line, self._where())
        # `a, b, c` as a header means that the space belongs to the delimiter.
        delimiters = self._first_line.count(self.delimiter)
        with_space = self._first_line.count(f"{self.delimiter} ")
        self._skips_spaces = not file.columns and delimiters > 0 and with_space == delimiters

    def _where(self) -> str:
        return f"{self._file.path}, line {self.line}"

    def _parse(self, lines: Iterable[str], quoting: Quoting) -> Iterator[NumberedRow]:
        reader = csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if quoting == "csv" else csv.QUOTE_NONE,
            quotechar=self._file.quote_char or '"',
            skipinitialspace=self._skips_spaces,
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
        """Parse tab-separated lines, whose quotes may enclose fields or be plain text.

        Until a field opens with a quote, both readings agree. The lines from there on decide.
        """
        header_line = self.line
        ahead: list[str] = []
        had_stray_quotes = False

        def lines_before_opening_quote() -> Iterator[str]:
            nonlocal had_stray_quotes
            for line in lines:
                if '"' in line:
                    if _OPENING_QUOTE.search(line):
                        ahead.append(line)
                        return
                    had_stray_quotes = True
                yield line

        yield from self._parse(lines_before_opening_quote(), "none")
        if not ahead:
            return
        size = 0
        while size < _LOOKAHEAD_CHARS and (line := next(lines, "")):
            ahead.append(line)
            size += len(line)
        quoting = _find_quoting(
            ahead,
            self._where(),
            width=len(self._file.columns) or self._first_line.count("\t") + 1,
            starts_at_header=self.line == header_line and not self._file.columns,
            had_stray_quotes=had_stray_quotes,
            more_follows=size >= _LOOKAHEAD_CHARS,
        )
        if quoting is None and self._file.format == "tsv":
            raise InputError(
                f"{self._where()}: a field starts with a quote, which may enclose it or be part of "
                "its text. Give --quoting csv if a spreadsheet or pandas wrote the file, or "
                "--quoting none to keep the quotes."
            )
        yield from self._parse(chain(ahead, lines), quoting or "csv")

    def refuse_apostrophes(self, values: list[str], width: int, where: str) -> None:
        """Raise InputError if a row of the wrong width would be right with single quotes.

        Such rows must not pass for bad ones, as skipping them would lose much of the file.
        """
        if self._file.quote_char or self._file.quoting:
            return
        line = self.delimiter.join(values)
        try:
            (fields,) = csv.reader([line], delimiter=self.delimiter, quotechar="'", strict=True)
        except csv.Error:
            return
        if len(fields) == width:
            raise InputError(
                f"{where}: single quotes seem to enclose a field. If they do, give "
                "--quote-char \"'\"; if not, --quote-char '\"'."
            )

    def rows(self) -> Iterator[NumberedRow]:
        lines = chain([self._first_line], self._lines) if self._first_line else self._lines
        if not (self._file.quoting or self._file.quote_char) and self.delimiter == "\t":
            return self._parse_tabs(lines)
        return self._parse(lines, self._file.quoting or "csv")


def _advice(table: _Table, file: File) -> str:
    """Say how the columns were found, for the message about a record that does not fit them."""
    split = f"split at {_delimiter_name(table.delimiter)} (--delimiter)"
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
