"""When data cannot be read as asked, other flags are tried. Only those that work are advised."""

import json
import logging
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec.structs import replace as replace_field

from prepkit.declarations import flag
from prepkit.errors import InputError, RecordError, SkippableError
from prepkit.job.options import DatasetOptions
from prepkit.plan.file_options import with_file_options
from prepkit.plan.sheets import unrelated_sheets, warn_of_left_out
from prepkit.plan.translation_files import takes_translations
from prepkit.recipes import OFFERED
from prepkit.sources.fields.parsing import fields_of
from prepkit.sources.fields.usage import holds_prose
from prepkit.sources.formats.excel import sheet_tops
from prepkit.sources.formats.json_document import MEMBERS, WHOLE, record_places
from prepkit.sources.formats.json_lists import first_list
from prepkit.sources.formats.table_rows import MAX_TITLE_ROWS, TitleError, could_be_header
from prepkit.sources.read import first_records
from prepkit.sources.records import Fields, File, Files, Piece, Slice
from prepkit.sources.split_names import held_out_splits

log = logging.getLogger("prepkit")

Attempt = Callable[
    [DatasetOptions], object
]  # raises InputError unless the first records all read well
Flags = dict[str, Any]

_MAX_TRIALS = 24
_MAX_SHOWN = 3
_SPEAKER_KEYS = ("role", "from")  # of a chat's message
_ID_COLUMN = re.compile(r"(.*[-_ ]|doc|[qpu]|uu)?id", re.IGNORECASE)
_DECIMAL = re.compile(r"-?\d+\.\d+")
_TABLES = ("csv", "tsv", "xlsx")


@contextmanager
def _quiet() -> Iterator[None]:
    was_disabled = log.disabled
    log.disabled = True
    try:
        yield
    finally:
        log.disabled = was_disabled


def _works(data: DatasetOptions, flags: Flags, attempt: Attempt) -> bool:
    with suppress(InputError), _quiet():
        attempt(replace(data, **flags))
        return True
    return False


def _as_typed(flags: Flags) -> str:
    """Return flags as they are written on a command line."""
    words = []
    for name, value in flags.items():
        words.append(flag(name))
        if isinstance(value, list):
            words += value
        elif value is not True:
            words.append(str(value))
    return shlex.join(words)


def _first_file(data: DatasetOptions, pinned: Files) -> File:
    split, files = next(iter(pinned.items()))
    with _quiet():
        return with_file_options({split: files[:1]}, data)[split][0]


def _first_record(file: File) -> Fields:
    """Return a file's first record, or an empty one if that cannot be read."""
    with suppress(InputError):
        for record in first_records(Slice((Piece(file),)), Path(), 1):
            return fields_of(record)
    return {}


def _with_data_sheets(data: DatasetOptions, file: File, attempt: Attempt) -> DatasetOptions:
    """Return the options with --records, if a workbook has sheets that are plainly not data."""
    sheets = list(sheet_tops(file))
    if len(sheets) < 2:
        return data
    readable = [sheet for sheet in sheets if _works(data, {"records": sheet}, attempt)]
    left_out = unrelated_sheets(file, readable) if readable else []
    # A sheet that has the data's columns is read even if it has a fault, which is then reported.
    kept = [sheet for sheet in sheets if sheet not in left_out]
    if readable:
        log.info("%s: the data is in the sheets %s.", file.path, ", ".join(map(repr, kept)))
    warn_of_left_out(file, left_out)
    return replace(data, records=",".join(kept)) if left_out else data


def _is_one_record(file: File) -> bool:
    """Return whether a JSON document has a text of its own, which its lists only annotate."""
    document = _first_record(replace_field(file, records=WHOLE))
    return isinstance(document.get("text"), str)


def _with_json_place(data: DatasetOptions, file: File, attempt: Attempt) -> DatasetOptions:
    """Return the options with --records, if a JSON document can be read in just one way."""
    places = record_places(file, with_lists=bool(data.columns))
    if not places or (WHOLE not in places and _works(data, {}, attempt)):
        return data
    if _is_one_record(file):
        return replace(data, records=WHOLE) if WHOLE in places else data
    working = [place for place in places if _works(data, {"records": place}, attempt)]
    # A list of messages, say, is part of the one record that holds it.
    if len(working) == 1 or WHOLE in working:
        log.info("%s is read with %s.", file.path, _as_typed({"records": working[0]}))
        return replace(data, records=working[0])
    if working or (WHOLE in places and len(places) > 2):
        choices = " or ".join(_as_typed({"records": place}) for place in working or places)
        raise InputError(
            f"{file.path} is one JSON document, not a record a line. Say where its records are: "
            f"{choices}."
        )
    # No reading works, so the likeliest one gets to say why.
    if WHOLE in places:
        return replace(data, records=places[-1])
    beside = [value for name, value in _first_record(file).items() if name != places[0]]
    is_wrapper = len(places) == 1 and places != [MEMBERS] and not holds_prose(beside)
    return replace(data, records=places[0]) if is_wrapper else data


def with_records_option(data: DatasetOptions, pinned: Files, attempt: Attempt) -> DatasetOptions:
    """Return the options with --records, where the data shows which part of its file to read."""
    file = _first_file(data, pinned)
    if file.records or file.sheets or file.form:
        return data
    if file.format == "json":
        return _with_json_place(data, file, attempt)
    # Among several workbooks, one's choice of sheets could drop data from another.
    is_only_file = sum(map(len, pinned.values())) == 1
    if file.format == "xlsx" and is_only_file:
        return _with_data_sheets(data, file, attempt)
    return data


def _text_columns(value: Any, path: str = "", depth: int = 3) -> Iterator[str]:
    """Yield the names, nested as `a.b`, of a record's texts, apart from ids and scores."""
    if isinstance(value, str) and value.strip() and not _DECIMAL.fullmatch(value):
        yield path
    elif depth and isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value[:2])
        for key, item in items:
            if key not in _SPEAKER_KEYS and not _ID_COLUMN.fullmatch(str(key)):
                yield from _text_columns(item, f"{path}.{key}" if path else str(key), depth - 1)


def _has_title_as_header(file: File, record: Fields) -> bool:
    """Return whether a table's one column starts with what looks like a whole header."""
    if file.format not in _TABLES or len(record) != 1:
        return False
    (value,) = record.values()
    return any(could_be_header(str(value).split(delimiter)) for delimiter in ";\t|")


def _other_readings(data: DatasetOptions, file: File) -> Iterator[Flags]:
    """Yield other formats, recipes and columns to try."""
    recipe = OFFERED[data.recipe or ""]
    record = _first_record(file)
    if file.format in ("text", "csv", "tsv", "conll") and not (data.input_format or file.form):
        formats = ["tsv", "csv", "conll"] if recipe.takes_conll else ["tsv", "csv"]
        yield from ({"input_format": name} for name in formats if name != file.format)
    first_items = [value[0] for value in record.values() if isinstance(value, list) and value]
    if any(isinstance(item, dict) and item.keys() & _SPEAKER_KEYS for item in first_items):
        yield {"recipe": "sft"}
    if not _has_title_as_header(file, record):
        yield from recipe.remedies(record, list(_text_columns(record)))


def _lines_to_skip(data: DatasetOptions, file: File, attempt: Attempt) -> Flags | None:
    """Return the least --skip-lines at which a table has the header that the recipe needs."""
    if file.format not in _TABLES or data.columns:  # with --columns, any row would do as the first
        return None
    for lines in range(1, MAX_TITLE_ROWS + 1):
        if _works(data, {"skip_lines": lines}, attempt):
            return {"skip_lines": lines}
    return None


def _readable_splits(data: DatasetOptions, pinned: Files, attempt: Attempt) -> Flags | None:
    """Return --splits with those that the recipe can read, if one for training is among them."""
    readable = [split for split in pinned if _works(data, {"splits": [split]}, attempt)]
    trained = [split for split in readable if split not in held_out_splits(pinned)]
    if len(trained) == 1 and "train" not in readable:
        readable[readable.index(trained[0])] = f"train={trained[0]}"
    return {"splits": [",".join(readable)]} if trained else None


def _advice_on_lists(data: DatasetOptions, file: File) -> InputError | None:
    """Return the error for a JSON file whose records are lists, of which no item has a name."""
    if file.format != "json" or file.form or data.columns:
        return None
    places = [file.records]
    if file.records in (None, WHOLE, MEMBERS):
        places = [None]
        # Lists beside a text, such as its spans, are part of one record.
        whole = _first_record(replace_field(file, records=WHOLE))
        if not any(isinstance(value, str) and holds_prose(value) for value in whole.values()):
            places += record_places(file, with_lists=True)
    for place in places:
        if items := first_list(replace_field(file, records=place)):
            flags = _as_typed({"records": place}) + " " if place else ""
            return RecordError(
                f"{file.path}: its records are lists, such as "
                f"{json.dumps(items, ensure_ascii=False)[:80]}. Name their items in order, as in "
                f"{flags}--columns text,label."
            )
    return None


def with_advice(
    error: InputError,
    data: DatasetOptions,
    pinned: Files,
    attempt: Attempt,
    *,
    may_choose_splits: bool,
) -> InputError:
    """Return the error, with the flags that read the first records if some do."""
    has_remedy = isinstance(error, SkippableError | TitleError)
    if has_remedy or _works(data, {}, attempt):  # then the fault is in a later record
        return error
    try:
        file = _first_file(data, pinned)
    except InputError:
        return error
    # Where one of these two works, a flag that names other columns would misread the data.
    sure_remedy = None
    if may_choose_splits and len(pinned) > 1:
        sure_remedy = _readable_splits(data, pinned, attempt)
    sure_remedy = sure_remedy or _lines_to_skip(data, file, attempt)
    if sure_remedy:
        working = [sure_remedy]
    else:
        candidates = islice(_other_readings(data, file), _MAX_TRIALS)
        working = list(islice((f for f in candidates if _works(data, f, attempt)), _MAX_SHOWN))
    kind = RecordError if isinstance(error, RecordError) else InputError
    if working:
        return kind(f"{error} It can be read with {', or with '.join(map(_as_typed, working))}")
    if takes_translations(data) and file.format == "text" and not file.form:
        return InputError(
            f"{file.path} has one text a line, and this recipe needs two. Files whose lines go "
            "together are read as a pair if their names differ only in a language or a side, as "
            "in train.en and train.de, or train.source and train.target."
        )
    return _advice_on_lists(data, file) or error
