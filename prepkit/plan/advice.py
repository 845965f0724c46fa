"""When data cannot be read as asked, other flags are tried. Only those that work are advised."""

import logging
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from prepkit.declarations import flag
from prepkit.errors import InputError, RecordError, SkippableError
from prepkit.job.options import Data
from prepkit.plan.user_files import with_reading
from prepkit.recipes import OFFERED
from prepkit.sources.fields.parsing import fields_of
from prepkit.sources.fields.usage import holds_prose
from prepkit.sources.formats.json_document import MEMBERS, WHOLE, record_places
from prepkit.sources.read import first_records
from prepkit.sources.records import Fields, File, Piece, Slice
from prepkit.sources.split_names import held_out_splits

log = logging.getLogger("prepkit")

Files = dict[str, list[File]]
Attempt = Callable[[Data], object]  # raises InputError unless the first records all read well
Flags = dict[str, Any]

_MAX_TRIALS, _MAX_SHOWN = 24, 3
_SPEAKER = ("role", "from")  # keys of a chat's message


@contextmanager
def _quiet() -> Iterator[None]:
    before, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = before


def _works(data: Data, flags: Flags, attempt: Attempt) -> bool:
    with suppress(InputError), _quiet():
        attempt(replace(data, **flags))
        return True
    return False


def _typed(flags: Flags) -> str:
    words = []
    for name, value in flags.items():
        words.append(flag(name))
        if value is not True:
            words += value if isinstance(value, list) else [value]
    return shlex.join(words)


def _first_file(data: Data, pinned: Files) -> File:
    split, files = next(iter(pinned.items()))
    with _quiet():
        return with_reading({split: files[:1]}, data)[split][0]


def only_place(data: Data, pinned: Files, attempt: Attempt) -> Data:
    """With --records, if the data is a JSON document that can be read in just one way."""
    file = _first_file(data, pinned)
    is_open = file.format == "json" and not (file.records or file.form)
    places = record_places(file) if is_open else []
    if not places or (WHOLE not in places and _works(data, {}, attempt)):
        return data
    working = [place for place in places if _works(data, {"records": place}, attempt)]
    # A list of messages, say, is part of the one record that holds it.
    if len(working) == 1 or WHOLE in working:
        log.info("%s is read with %s.", file.path, _typed({"records": working[0]}))
        return replace(data, records=working[0])
    if working or (WHOLE in places and len(places) > 2):
        choices = " or ".join(_typed({"records": place}) for place in working or places)
        raise InputError(
            f"{file.path} is one JSON document, not a record a line. Say where its records are: "
            f"{choices}."
        )
    # No reading works, so the likeliest one gets to say why.
    others = (
        [] if WHOLE in places else [v for n, v in _first_record(file).items() if n != places[0]]
    )
    is_wrapper = places != [MEMBERS] and len(places) == 1 and not holds_prose(others)
    return replace(data, records=places[-1]) if WHOLE in places or is_wrapper else data


def _text_paths(value: Any, path: str, depth: int = 3) -> Iterator[str]:
    if isinstance(value, str) and value.strip():
        yield path
    elif depth and isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value[:2])
        for key, item in (pair for pair in items if pair[0] not in _SPEAKER):
            yield from _text_paths(item, f"{path}.{key}" if path else str(key), depth - 1)


def _first_record(file: File) -> Fields:
    with suppress(InputError):
        for record in first_records(Slice((Piece(file),)), Path(), 1):
            return fields_of(record)
    return {}


def _candidates(data: Data, file: File, record: Fields) -> Iterator[Flags]:
    if file.format in ("text", "csv", "tsv", "conll") and not data.input_format:
        formats = ["tsv", "csv", *["conll"] * OFFERED[data.recipe or ""].takes_conll]
        yield from ({"input_format": name} for name in formats if name != file.format)
    firsts = [value[0] for value in record.values() if isinstance(value, list) and value]
    if any(isinstance(first, dict) and first.keys() & _SPEAKER for first in firsts):
        yield {"recipe": "sft"}
    yield from OFFERED[data.recipe or ""].remedies(record, list(_text_paths(record, "")))


def _readable_splits(data: Data, pinned: Files, attempt: Attempt) -> Iterator[Flags]:
    """Yield --splits with those that the recipe can read, if one for training is among them."""
    readable = [split for split in pinned if _works(data, {"splits": [split]}, attempt)]
    trained = [split for split in readable if split not in held_out_splits(pinned)]
    if len(trained) == 1 and "train" not in readable:
        readable[readable.index(trained[0])] = f"train={trained[0]}"
    if trained:
        yield {"splits": [",".join(readable)]}


def with_advice(
    error: InputError, data: Data, pinned: Files, attempt: Attempt, *, may_choose_splits: bool
) -> InputError:
    """The error, with the flags that read the first records if some do."""
    if isinstance(error, SkippableError) or _works(data, {}, attempt):  # some records are good
        return error
    try:
        file = _first_file(data, pinned)
    except InputError:
        return error
    candidates = islice(_candidates(data, file, _first_record(file)), _MAX_TRIALS)
    if may_choose_splits and len(pinned) > 1:
        # Flags that also fit a split of another kind would misread the good ones.
        candidates = islice(list(_readable_splits(data, pinned, attempt)) or candidates, None)
    working = list(islice((f for f in candidates if _works(data, f, attempt)), _MAX_SHOWN))
    if not working:
        return error
    kind = RecordError if isinstance(error, RecordError) else InputError
    return kind(f"{error} It can be read with {', or with '.join(map(_typed, working))}")
