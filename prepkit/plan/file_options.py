"""Giving each of a user's files the flags that say how to read it."""

import codecs
import io
import logging

from msgspec.structs import replace

from prepkit.declarations import flag
from prepkit.errors import InputError
from prepkit.job.options import DatasetOptions, given_options, has_map_function
from prepkit.plan.sheets import named_sheets
from prepkit.recipes import OFFERED
from prepkit.recipes.base import Recipe
from prepkit.sources.formats.conll import require_tag_column
from prepkit.sources.formats.json_lists import JSON_LISTS, first_list
from prepkit.sources.formats.paired_text import PAIRED_TEXT
from prepkit.sources.formats.translation_xml import XML_FORMATS
from prepkit.sources.formats.warc import WARC_FORMATS
from prepkit.sources.pieces import FORMS
from prepkit.sources.records import File, Files
from prepkit.sources.storage.files import holds_json

log = logging.getLogger("prepkit")

BINARY_FORMATS = ("parquet", "arrow", *WARC_FORMATS)

_DELIMITED = ("csv", "tsv")
_TABLE_OPTIONS = ("delimiter", "quoting", "quote_char", "columns", "skip_lines")
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " "}


def parse_encoding(name: str | None) -> str | None:
    """Return Python's usual name for --encoding, or None for UTF-8."""
    try:
        io.TextIOWrapper(io.BytesIO(), name or "utf-8")  # it refuses codecs such as hex too
    except (LookupError, ValueError):
        raise InputError(
            f"Unknown --encoding {name!r}. Give one of Python's names, such as cp1252 or utf-16."
        ) from None
    usual_name = codecs.lookup(name or "utf-8").name
    return None if usual_name in ("utf-8", "utf-8-sig") else usual_name


def _parse_delimiter(written: str | None) -> str | None:
    if written is None:
        return None
    delimiter = _DELIMITER_NAMES.get(written.lower(), written)
    if len(delimiter) != 1 or delimiter in '"\r\n' or not delimiter.isascii():
        raise InputError(f"--delimiter takes one ASCII character or `tab`, not {written!r}.")
    return delimiter


def _parse_quote_char(data: DatasetOptions) -> str | None:
    quote = data.quote_char
    if quote is None:
        return None
    if len(quote) != 1 or quote.isspace() or quote == data.delimiter:
        raise InputError(f"--quote-char takes one character that is no delimiter, not {quote!r}.")
    if data.quoting == "none":
        raise InputError("--quoting none says that nothing is quoted, so it takes no --quote-char.")
    return quote


def _parse_columns(written: list[str] | None) -> tuple[str, ...]:
    names = tuple(name.strip() for entry in written or [] for name in entry.split(","))
    for name in names:
        if name and names.count(name) > 1:
            raise InputError(f"--columns names {name!r} twice.")
    return names


class _FileOptions:
    """A dataset's flags for reading files, checked and ready to be put on each file."""

    def __init__(self, data: DatasetOptions) -> None:
        self._data = data
        self._recipe = OFFERED.get(data.recipe or "", Recipe)
        self._encoding = parse_encoding(data.encoding)
        self._delimiter = _parse_delimiter(data.delimiter)
        self._columns = _parse_columns(data.columns)
        self._quote_char = _parse_quote_char(data)
        self.misnamed_json: list[str] = []  # the files that hold JSON under another extension

    def with_format(self, file: File) -> File:
        """Return a text file as CoNLL, if that is the only text that the recipe takes."""
        may_be_conll = self._recipe.takes_conll and not self._data.input_format
        if may_be_conll and file.format == "text" and not holds_json(file):
            return replace(file, format="conll")
        return file

    def _with_encoding(self, file: File) -> File:
        if file.format in (*BINARY_FORMATS, "xlsx"):
            return file
        companions = tuple(map(self._with_encoding, file.companions))
        return replace(file, encoding=self._encoding, companions=companions)

    def _for_delimited(self, file: File) -> File:
        return replace(
            file,
            delimiter=self._delimiter,
            quoting=self._data.quoting,
            quote_char=self._quote_char,
            columns=self._columns,
            skip_lines=self._data.skip_lines or 0,
        )

    def _for_workbook(self, file: File) -> File:
        records = self._data.records
        sheets = named_sheets(file, records) if records else file.sheets
        skip_lines = self._data.skip_lines or 0
        return replace(file, sheets=sheets, columns=self._columns, skip_lines=skip_lines)

    def _for_conll(self, file: File) -> File:
        names_tags = self._columns or "label_column" in given_options(self._data)
        if not (names_tags or has_map_function(self._data)):
            require_tag_column(file)
        return replace(file, columns=self._columns)

    def _for_json(self, file: File) -> File:
        file = replace(file, records=self._data.records or None)
        if self._columns and first_list(file) is not None:
            return replace(file, form=JSON_LISTS, columns=self._columns)
        for form in self._recipe.file_forms:
            if not file.records and FORMS[form].recognises(file):
                return replace(file, form=form)
        return file

    def apply(self, file: File) -> File:
        file = self._with_encoding(file)
        if file.companions and file.format in _DELIMITED:  # the judgments of a retrieval set
            return self._for_delimited(file)
        if file.form or file.format in (*BINARY_FORMATS, *XML_FORMATS, "html"):
            return file
        if file.format == "xlsx":
            return self._for_workbook(file)
        is_named_by_extension = not (self._data.input_format or self._data.document)
        if is_named_by_extension and file.format != "json" and holds_json(file):
            self.misnamed_json.append(file.path)
            file = replace(file, format="json")
        if file.format == "json":
            return self._for_json(file)
        if file.format == "conll":
            return self._for_conll(file)
        return self._for_delimited(file) if file.format in _DELIMITED else file


def _refuse_table_options(files: list[File], data: DatasetOptions) -> None:
    """Raise InputError if there is a flag for tables, and only plain text for it to apply to."""
    formats = {file.format for file in files}
    if "text" not in formats or not formats.isdisjoint((*_DELIMITED, "xlsx")):
        return
    is_paired = any(file.form == PAIRED_TEXT for file in files)
    remedy = "Leave it out." if is_paired else "Add --input-format csv or tsv."
    for name in _TABLE_OPTIONS:
        if getattr(data, name):
            raise InputError(
                f"{flag(name)} goes with tables, and these files are taken as plain text. {remedy}"
            )


def with_file_options(splits: Files, data: DatasetOptions) -> Files:
    """Return the files, each with those of the flags that bear on its format."""
    options = _FileOptions(data)
    splits = {split: list(map(options.with_format, files)) for split, files in splits.items()}
    _refuse_table_options([file for files in splits.values() for file in files], data)
    splits = {split: list(map(options.apply, files)) for split, files in splits.items()}
    if data.records and not any(f.records or f.sheets for files in splits.values() for f in files):
        raise InputError("--records goes with JSON files and Excel workbooks, and these are none.")
    if options.misnamed_json:
        log.info(
            "%s holds JSON, and is read as such. --input-format overrides.",
            options.misnamed_json[0],
        )
    return splits
