"""From the rows of a CSV file or a sheet to records: the header, and the rows that are not data."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

from prepkit.errors import InputError
from prepkit.sources.fields.lookup import fold
from prepkit.sources.formats.lines import not_utf8
from prepkit.sources.records import Origin

NumberedRow = tuple[int, list[str]]  # with the line that it starts on

MAX_TITLE_ROWS = 10
_MAX_NAME_WORDS = 4
_ROWS_BELOW_UNITS = 20
_MAX_UNIT_CHARACTERS = 16
_MIN_ROWS_ABOVE_TOTALS = 2
_NUMBER = re.compile(r"[$€£¥]? ?([-+]?\d[\d,. ]*(?:[eE][-+]?\d+)?) ?[%$€£¥]?")
_NO_VALUE = re.compile(r"-*|\(.*\)|\[.*\]")  # beside units, in a column that has none
_MISSING = {"na", "n/a", "nan", "null", "none", "?"}
_TOTALS_WORDS = {
    *("total", "totals", "grand total", "subtotal", "sum", "average", "mean"),
    *("summe", "gesamt", "totale", "totaal", "итого", "合计", "总计", "合計"),
}
_MAX_TOTALS_WORD = max(map(len, _TOTALS_WORDS)) + 4  # with a colon and spaces


class TitleError(InputError):
    """A table starts with a title. The message says how many lines to skip."""


def undecodable(values: list[str]) -> str | None:
    """Return what to say of cells that hold bytes which are not UTF-8, if they do."""
    try:
        " ".join(values).encode(errors="surrogateescape").decode()
    except UnicodeDecodeError as error:
        return not_utf8(error)
    return None


def _filled(values: list[str]) -> list[str]:
    return [value.strip() for value in values if value.strip()]


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def could_be_header(values: list[str]) -> bool:
    """Return whether a row's cells are short, distinct and no numbers, as column names are."""
    names = _filled(values)
    are_short = all(len(name.split()) <= _MAX_NAME_WORDS for name in names)
    return are_short and len(set(names)) == len(names) > 1 and not any(map(_is_number, names))


def _header_below_title(first: list[str], later: list[NumberedRow]) -> int | None:
    """Return the line of a much fuller row of names, if one follows a sparse first row."""
    for line, values in later:
        if len(_filled(values)) >= 2 * len(_filled(first)) and could_be_header(values):
            return line
        if len(_filled(values)) > max(len(_filled(first)), 2):
            break
    return None


def take_header(
    rows: Iterator[NumberedRow], columns: tuple[str, ...], origin: Origin
) -> tuple[list[str], Iterator[NumberedRow]]:
    """Return a table's header, or else `columns`, and the rows that hold its data.

    A cell of the header is empty where its column has no name.
    """
    line, first = next(rows, (0, list[str]()))
    where = origin.describe(line)
    if columns:
        if len(first) > 1 and list(map(fold, first)) == list(map(fold, columns)):
            raise InputError(
                f"{where}: this is a header, and --columns is for files that have none. Leave it "
                f"out, or add --skip-lines {line}."
            )
        surplus = first[len(columns) :]  # it is empty where each line ends with a delimiter
        header = list(columns) if any(surplus) else [*columns, *surplus]
        return header, chain([(line, first)], rows)
    if problem := undecodable(first):
        raise InputError(f"{where}: {problem}.")
    names = [name for name in first if name]
    if len(set(names)) < len(names):
        raise InputError(f"{where}: the header names a column twice. {origin.advice}")
    # pandas leaves the first column, which is its index, without a name.
    if not all(first[1:]):
        later = list(islice(rows, MAX_TITLE_ROWS))
        if header_line := _header_below_title(first, later):
            raise TitleError(
                f"{where}: this looks like a title, as most columns have no name here. To start "
                f"at the header below it, give --skip-lines {header_line - 1}."
            )
        rows = chain(later, rows)
    return first, rows


def column_names(header: list[str]) -> list[str]:
    """Return a header with names such as `column_3` for the columns that have none."""
    return [name or f"column_{number}" for number, name in enumerate(header, 1)]


def _are_units(values: list[str], below: list[list[str]]) -> bool:
    """Return whether a row has only words above columns of numbers, and nothing elsewhere."""
    has_unit = False
    for column, cell in enumerate(map(str.strip, values)):
        cells_below = _filled([row[column] for row in below if column < len(row)])
        holds_numbers = len(cells_below) > 1 and all(map(_is_number, cells_below))
        if holds_numbers and cell and not _is_number(cell) and cell.casefold() not in _MISSING:
            has_unit = True
        elif not _NO_VALUE.fullmatch(cell):
            return False
    return has_unit


def find_units(rows: Iterator[NumberedRow]) -> tuple[int | None, Iterator[NumberedRow]]:
    """Return the line of the first row if it gives its columns' units, and all of the rows."""
    ahead = list(islice(rows, 1))
    if not ahead or any(len(cell) > _MAX_UNIT_CHARACTERS for cell in ahead[0][1]):
        return None, chain(ahead, rows)
    line, values = ahead[0]
    if any(_NO_VALUE.fullmatch(cell.strip()) for cell in values):
        ahead += islice(rows, _ROWS_BELOW_UNITS)
    is_units = _are_units(values, [row for _, row in ahead[1:]])
    return line if is_units else None, chain(ahead, rows)


UNITS = "it looks like a row of units, as it has words above columns of numbers"
TOTALS = "it looks like a row of totals, which sums up the rows above it"


def _number_in(cell: str) -> float | None:
    """Return a cell's number. A comma is the decimal mark unless three digits follow it."""
    match = _NUMBER.fullmatch(cell.strip())
    if match is None:
        return None
    digits = re.sub(r" |,(?=\d{3}(?!\d))", "", match[1]).replace(",", ".")
    try:
        return float(digits)
    except ValueError:
        return None


def _is_headed_as_totals(values: list[str]) -> bool:
    """Return whether a row is a word such as `Total`, and then only numbers."""
    first = values[0] or next(filter(None, values), "")
    if len(first) > _MAX_TOTALS_WORD or first.strip(" :").casefold() not in _TOTALS_WORDS:
        return False
    return all(map(_is_number, _filled(values)[1:]))


class _ColumnSums:
    """The sum of each column over some rows, and the columns in which all of them have a value."""

    def __init__(self, width: int) -> None:
        self._rows = 0
        self._sums = [0.0] * width
        self._is_full = [True] * width

    def add(self, values: list[str]) -> None:
        self._rows += 1
        for column, cell in enumerate(values):
            self._sums[column] += _number_in(cell) or 0
            self._is_full[column] &= bool(cell.strip())

    def are_summed_up_by(self, values: list[str]) -> bool:
        """Return whether a row has a column's sum or mean, or a gap where no other row has one."""
        if self._rows < _MIN_ROWS_ABOVE_TOTALS:
            return False
        for cell, total, is_full in zip(values, self._sums, self._is_full, strict=True):
            if is_full and not cell.strip():
                return True
            number = _number_in(cell)
            if number and math.isclose(number, total, rel_tol=1e-6):
                return True
            # A whole number is too often the mean by chance, as a label may be.
            is_fraction = number is not None and not number.is_integer()
            if number and is_fraction and math.isclose(number, total / self._rows, rel_tol=2e-3):
                return True
        return False


class TotalsFinder:
    """Tells a table's rows of totals from records whose text happens to be `Total`.

    Adding up every table would slow them all. So a second reader does that, and it moves on only
    when a row is headed by such a word.
    """

    def __init__(self, read_again: Callable[[], Iterable[NumberedRow]], width: int) -> None:
        self._read_again = read_again
        self._width = width
        self._rows_above: Iterator[NumberedRow] | None = None
        self._whole_table = _ColumnSums(width)
        self._section = _ColumnSums(width)  # since the last row of totals

    def is_totals(self, line: int, values: list[str]) -> bool:
        """Judge a row, which must come after those that were judged before."""
        if not _is_headed_as_totals(values):
            return False
        if self._rows_above is None:
            self._rows_above = iter(self._read_again())
        for other_line, other in self._rows_above:
            if other_line >= line:
                break
            if len(other) == self._width and any(other):
                self._add(other)
        if self._whole_table.are_summed_up_by(values) or self._section.are_summed_up_by(values):
            self._section = _ColumnSums(self._width)
            return True
        self._add(values)
        return False

    def _add(self, values: list[str]) -> None:
        self._whole_table.add(values)
        self._section.add(values)
