"""A dataset's splits: those that a `split` column gives, and those that --splits chooses."""

import logging
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from prepkit.errors import InputError, RecordError, UnreachableError, suggest
from prepkit.job.options import Data, split_and_path
from prepkit.plan.inputs import PlanContext
from prepkit.plan.user_files import with_reading
from prepkit.sources.fields.lookup import optional_value, split_commas
from prepkit.sources.fields.parsing import fields_of
from prepkit.sources.read import SliceReader, first_records
from prepkit.sources.records import File, Piece, Slice, SplitFilter
from prepkit.sources.sampling import SAMPLED_RECORDS
from prepkit.sources.split_column import SPLIT_COLUMN, split_of
from prepkit.sources.split_names import TRAIN, in_usual_order, is_usual
from prepkit.store.commit import read_json, write_json
from prepkit.store.digest import digest
from prepkit.store.paths import folder_name
from prepkit.store.waiting import still_working

log = logging.getLogger("prepkit")

T = TypeVar("T")
Files = dict[str, list[File]]

# More than this is not read for its splits before a run. The first records then stand for it.
MAX_SCANNED_BYTES = 2 << 30
_MAX_SCANNED_IN_PER_HURRY = 128 << 20  # over a network, or for a few records
_SAMPLED_FILES = 16
_SAMPLED_RECORDS = 1000
_MAX_SPLITS = 32


def parse_splits(written: list[str] | None) -> list[tuple[str, str]]:
    """Return each entry of --splits as its name in the output and its name in the data."""
    pairs = []
    for entry in split_commas(written):
        name, equals, source = (text.strip() for text in entry.partition("="))
        if equals and not source:
            raise InputError(f"--splits takes NAME or NAME=SPLIT, not {entry!r}.")
        pairs.append((folder_name("split", name), source or name))
    if written is not None and not pairs:
        raise InputError("--splits cannot be empty.")
    sources = [source for _, source in pairs]
    for source in sources:
        if sources.count(source) > 1:
            raise InputError(f"--splits names {source!r} twice. A row belongs to one split.")
    return pairs


def choose_splits(splits: dict[str, list[T]], written: list[str] | None) -> dict[str, list[T]]:
    """Keep and rename the splits that --splits names. Several may go under one name."""
    if written is None:
        return splits
    chosen: dict[str, list[T]] = {}
    pairs = parse_splits(written)
    for name, source in pairs:
        if source not in splits:
            raise InputError(
                f"--splits: the data has no split {source!r}. {suggest(source, splits)}"
            )
        chosen.setdefault(name, []).extend(splits[source])
    if others := splits.keys() - {source for _, source in pairs}:
        log.info("--splits leaves out %s.", ", ".join(in_usual_order(others)))
    return {name: chosen[name] for name in in_usual_order(chosen)}


def _has_split_column(file: File, places: PlanContext) -> bool:
    if file.format in ("text", "conll"):
        return False
    try:
        for record in first_records(Slice((Piece(file),)), places.save_dir.cuts, SAMPLED_RECORDS):
            with suppress(RecordError):
                value = optional_value(fields_of(record), SPLIT_COLUMN, default=False)
                if value is False:  # so that an ordinary file costs one record
                    return False
                if isinstance(value, str) and is_usual(value):
                    return True
    except UnreachableError:
        raise
    except InputError:  # reading it for the recipe will say what is wrong
        pass
    return False


def _splits_in(file: File, limit: int | None, places: PlanContext) -> list[str]:
    name = digest("splits", file.identity(), file.change_time, limit)
    cached = places.save_dir.scans / f"{name[:32]}.json"
    if not places.rebuild and (splits := read_json(cached, list[str])) is not None:
        return splits
    names = set[str]()
    reader = SliceReader(Slice((Piece(file),), limit=limit), [SPLIT_COLUMN], places.save_dir.cuts)
    for _, records in reader.batches():
        for record in records:
            with suppress(RecordError):
                names.add(split_of(fields_of(record)))
        if len(names) > _MAX_SPLITS:
            break
    write_json(cached, sorted(names))
    return sorted(names)


def _by_column(pinned: list[File], data: Data, places: PlanContext) -> Files | None:
    """Return the files of each split that their `split` column names, if they have one."""
    if not _has_split_column(with_reading({TRAIN: pinned[:1]}, data)[TRAIN][0], places):
        return None
    files = with_reading({TRAIN: pinned}, data)[TRAIN]
    is_hurried = data.limit or files[0].is_remote
    most_bytes = _MAX_SCANNED_IN_PER_HURRY if is_hurried else MAX_SCANNED_BYTES
    is_scanned = sum(file.weight for file in files) <= most_bytes
    with still_working("reading the split column"):
        if is_scanned:
            held = [set(_splits_in(file, None, places)) for file in files]
        else:
            sampled = files[:: -(-len(files) // _SAMPLED_FILES)]
            seen = {name for file in sampled for name in _splits_in(file, _SAMPLED_RECORDS, places)}
            held = [seen | {source for _, source in parse_splits(data.splits)}] * len(files)
    names = in_usual_order(set().union(*held))
    if len(names) > _MAX_SPLITS:
        raise InputError(
            f"The column {SPLIT_COLUMN!r} of {files[0].path} names splits, but has over "
            f"{_MAX_SPLITS} values. To train on all records, give --data {TRAIN}=PATH."
        )
    if is_scanned and names == [TRAIN]:
        return None
    known = () if is_scanned or data.splits else tuple(names)
    wanted = [source for _, source in parse_splits(data.splits)] or names
    splits: Files = {folder_name("split", name): [] for name in names}
    for file, its_splits in zip(pinned, held, strict=True):
        first = next((name for name in wanted if name in its_splits), None)
        for name in its_splits:
            splits[name].append(replace(file, split=SplitFilter(name, name == first, known)))
    log.info("The column %r gives the splits %s.", SPLIT_COLUMN, ", ".join(names))
    return splits


def settle_splits(pinned: Files, data: Data, places: PlanContext) -> Files:
    is_named = any(split_and_path(entry)[0] for entry in data.data or [])
    if list(pinned) == [TRAIN] and not is_named:
        pinned = _by_column(pinned[TRAIN], data, places) or pinned
    return choose_splits(pinned, data.splits)
