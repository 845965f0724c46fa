"""Which sheets of a user's Excel workbook are read, and for which split."""

import logging

from msgspec.structs import replace

from prepkit.errors import InputError, suggest
from prepkit.sources.fields.lookup import fold, split_commas
from prepkit.sources.formats.excel import sheet_tops
from prepkit.sources.records import File, Files
from prepkit.sources.split_names import TRAIN, splits_named_in

log = logging.getLogger("prepkit")


def named_sheets(file: File, written: str) -> tuple[str, ...]:
    """Return the sheets that --records names, as NAME or A,B."""
    sheets = sheet_tops(file)
    if written in sheets:
        return (written,)
    by_bare_name = {sheet.strip(): sheet for sheet in sheets}
    names = split_commas([written])
    for name in names:
        if name not in by_bare_name:
            raise InputError(
                f"{file.path} has no sheet {name!r} with data. {suggest(name, sheets)}"
            )
    return tuple(by_bare_name[name] for name in names)


def unrelated_sheets(file: File, data_sheets: list[str]) -> list[str]:
    """Return the sheets that have none of the data's columns, as one of notes has."""
    tops = sheet_tops(file)
    columns = {fold(name) for sheet in data_sheets for name in tops[sheet][0] if name.strip()}

    # A header may be below a title, so any row that is mostly those names counts too.
    def is_related(rows: list[list[str]]) -> bool:
        if not columns.isdisjoint(map(fold, rows[0])):
            return True
        return any(
            len(columns.intersection(map(fold, row))) >= min(len(columns), 2) for row in rows
        )

    return [sheet for sheet, rows in tops.items() if not is_related(rows)]


def warn_of_left_out(file: File, sheets: list[str]) -> None:
    for sheet in sheets:
        log.warning(
            "%s: the sheet %r is left out, as it has none of the data's columns. --records "
            "chooses the sheets.",
            file.path,
            sheet,
        )


def _sheets_by_split(file: File) -> dict[str, list[str]]:
    """Return the sheets of each split, or nothing unless a name says that one is held out."""
    named = {sheet: splits_named_in(sheet) for sheet in sheet_tops(file)}
    if len(named) < 2 or set().union(*named.values()) <= {TRAIN}:
        return {}
    left_out = unrelated_sheets(file, [sheet for sheet, splits in named.items() if splits])
    warn_of_left_out(file, left_out)
    sheets: dict[str, list[str]] = {}
    for sheet, splits in named.items():
        if len(splits) > 1:
            raise InputError(
                f"{file.path}: the name of the sheet {sheet!r} says two splits. Rename it, or "
                "choose the sheets with --records."
            )
        if sheet not in left_out:
            sheets.setdefault(min(splits, default=TRAIN), []).append(sheet)
    return sheets


def split_by_sheets(splits: Files) -> Files:
    """Move sheets with names such as `test` out of the training split, and into their own."""
    result = {split: list(files) for split, files in splits.items() if split != TRAIN}
    for file in splits.get(TRAIN, []):
        sheets = _sheets_by_split(file) if file.format == "xlsx" else {}
        if not sheets:
            result.setdefault(TRAIN, []).append(file)
        for split, names in sheets.items():
            result.setdefault(split, []).append(replace(file, sheets=tuple(names)))
    return result
