"""Excel workbooks. Each sheet is a table with a header of its own, and every value is text."""

import logging
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import date, datetime, time
from functools import cache, lru_cache
from itertools import chain, dropwhile, islice
from typing import IO, Any

from prepkit.errors import InputError, PrepkitError
from prepkit.sources.formats.table_rows import (
    MAX_TITLE_ROWS,
    TOTALS,
    UNITS,
    NumberedRow,
    TotalsFinder,
    column_names,
    find_units,
    take_header,
)
from prepkit.sources.records import File, Origin, Record
from prepkit.sources.storage.streams import expansion_limit, open_raw
from prepkit.store.network import is_outage

log = logging.getLogger("prepkit")

_ADVICE = (
    "The sheet's first row was taken as its header. If a title comes before the header, give "
    "--skip-lines N; if there is no header, --columns A,B; and to choose sheets, --records A,B."
)
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-F])_")  # XML cannot hold these characters
# What openpyxl, and the zip and XML readers below it, raise for a damaged file.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, SyntaxError, NotImplementedError),
    *(LookupError, ValueError, TypeError, AttributeError),
)


@cache  # planning reads the start of a file more than once
def _warn_of_errors(path: str, sheet: str) -> None:
    log.warning(
        "%s, sheet %r: cells that show an error, such as #N/A, count as empty.", path, sheet
    )


def _cell_text(cell: Any) -> str:
    """Return a cell's value as text, with numbers as Excel shows them in full and ISO dates."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        text = _ESCAPED_CONTROL.sub(lambda match: chr(int(match[1], 16)), value)
        return text.replace("\r\n", "\n")
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, int | float):
        text = str(value) if isinstance(value, int) else f"{value:.15g}"
        has_leading_zeros = set(cell.number_format) == {"0"}  # as for the code 007
        return text.zfill(len(cell.number_format)) if has_leading_zeros else text
    if isinstance(value, datetime):
        return value.date().isoformat() if value.time() == time() else value.isoformat(" ")
    return value.isoformat() if isinstance(value, date | time) else str(value)


class _Workbook:
    """An open workbook, whose sheets are read a row at a time."""

    def __init__(self, file: File, opened: ExitStack) -> None:
        self._file = file
        self._opened = opened
        raw = opened.enter_context(open_raw(file))
        with zipfile.ZipFile(raw) as archive:
            if sum(member.file_size for member in archive.infolist()) > expansion_limit(file):
                raise InputError(f"{file.path} expands too far for its size. Save it as CSV.")
            # A program that cannot calculate stores 0 for each formula, and asks Excel to do it.
            self._zeros_may_be_unset = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
        self._values = self._load(raw, data_only=True)
        self.sheet_names: list[str] = [sheet.title for sheet in self._values.worksheets]
        self.uncalculated: dict[tuple[str, int], str] = {}  # a cell, by its sheet and its row

    @staticmethod
    def _load(raw: IO[bytes], *, data_only: bool) -> Any:
        from openpyxl import load_workbook

        return load_workbook(raw, read_only=True, data_only=data_only, keep_links=False)

    @staticmethod
    def _cells(workbook: Any, sheet_name: str) -> Iterator[tuple[int, Any]]:
        sheet = workbook[sheet_name]
        sheet.reset_dimensions()  # some programs store a size that is too small
        return enumerate(sheet.iter_rows(), 1)

    def _formulas(self, sheet_name: str) -> Iterator[tuple[int, Any]]:
        """Yield a sheet's rows with formulas in place of results, which takes a second reader."""
        raw = self._opened.enter_context(open_raw(self._file))
        yield from self._cells(self._load(raw, data_only=False), sheet_name)

    def _may_lack_result(self, cell: Any) -> bool:
        is_stored = hasattr(cell, "coordinate")  # openpyxl fills the gaps with cells that are not
        is_unset = cell.value is None or (self._zeros_may_be_unset and cell.value == 0)
        return is_stored and cell.data_type == "n" and is_unset

    def rows(self, sheet_name: str) -> Iterator[NumberedRow]:
        """Yield a sheet's rows that are not empty, and note the formulas that have no result."""
        formulas = self._formulas(sheet_name)
        for number, cells in self._cells(self._values, sheet_name):
            values = list(map(_cell_text, cells))
            for column, cell in enumerate(cells):
                if cell.data_type == "e":
                    _warn_of_errors(self._file.path, sheet_name)
                    values[column] = ""
            doubtful = [column for column, cell in enumerate(cells) if self._may_lack_result(cell)]
            if doubtful:
                written = next(row for row_number, row in formulas if row_number == number)
                for column in doubtful:
                    if written[column].data_type == "f":
                        self.uncalculated[sheet_name, number] = written[column].coordinate
            while values and not values[-1]:
                values.pop()
            if any(map(str.strip, values)) or (sheet_name, number) in self.uncalculated:
                yield number, values


@contextmanager
def _open_workbook(file: File) -> Iterator[_Workbook]:
    # Its warnings are about styles and other features, which hold no data.
    warnings.filterwarnings("ignore", module="openpyxl")
    try:
        with ExitStack() as opened:
            yield _Workbook(file, opened)
    except _DAMAGE as error:
        if isinstance(error, PrepkitError | PermissionError) or is_outage(error):
            raise
        raise InputError(
            f"{file.path} is damaged, has a password or is not an Excel workbook ({error}). Save "
            "it again as .xlsx or as CSV."
        ) from error


@lru_cache(maxsize=64)
def sheet_tops(file: File) -> dict[str, list[list[str]]]:
    """Return the first rows of each sheet that is not empty, among which is its header."""
    with _open_workbook(file) as workbook:
        tops = {
            name: [values for _, values in islice(workbook.rows(name), MAX_TITLE_ROWS)]
            for name in workbook.sheet_names
        }
    return {name: rows for name, rows in tops.items() if rows}


def _table(
    workbook: _Workbook, file: File, sheet_name: str, origin: Origin
) -> tuple[list[str], Iterator[NumberedRow]]:
    """Return a sheet's header, and its other rows, none of which is narrower than that."""

    def padded(rows: Iterator[NumberedRow], width: int) -> Iterator[NumberedRow]:
        return ((number, values + [""] * (width - len(values))) for number, values in rows)

    rows = dropwhile(lambda row: row[0] <= file.skip_lines, workbook.rows(sheet_name))
    top = list(islice(rows, MAX_TITLE_ROWS))
    width = max((len(values) for _, values in top), default=0)
    header, data = take_header(padded(chain(top, rows), width), file.columns, origin)
    return header, padded(data, len(header))


def _read_sheet(workbook: _Workbook, file: File, sheet_name: str) -> Iterator[Record]:
    origin = Origin(file.path, f"sheet {sheet_name!r}, row", advice=_ADVICE)
    header, rows = _table(workbook, file, sheet_name, origin)
    names = column_names(header)
    units_row, rows = find_units(rows)
    totals = TotalsFinder(lambda: _table(workbook, file, sheet_name, origin)[1], len(header))
    for number, values in rows:
        if cell := workbook.uncalculated.get((sheet_name, number)):
            problem = (
                f"the formula in {cell} has never been calculated. Open the workbook in Excel or "
                "LibreOffice, and save it"
            )
            yield Record(problem, origin, number)
        elif not any(values):  # an empty sheet under --columns
            continue
        elif number == units_row:
            yield Record(UNITS, origin, number)
        elif values == header and len(header) > 1:
            yield Record("it repeats the header", origin, number)
        elif totals.is_totals(number, values[: len(header)]):
            yield Record(TOTALS, origin, number)
        else:
            if len(values) > len(names):  # a note beside the table
                names = column_names(header + [""] * (len(values) - len(header)))
            yield Record(dict(zip(names, values, strict=False)), origin, number)


def read_workbook(file: File) -> Iterator[Record]:
    """Yield the rows of the sheets that were chosen, or else of every sheet."""
    with _open_workbook(file) as workbook:
        for sheet_name in file.sheets or workbook.sheet_names:
            yield from _read_sheet(workbook, file, sheet_name)
