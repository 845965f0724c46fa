"""A dataset's splits: those that a `split` column gives, and those that --splits chooses."""

import logging
from contextlib import suppress
from math import ceil
from typing import TypeVar

from msgspec.structs import replace

from prepkit.errors import InputError, RecordError, UnreachableError, suggest
from prepkit.job.options import DatasetOptions, split_and_path
from prepkit.plan.file_options import with_file_options
from prepkit.plan.inputs import PlanContext
from prepkit.sources.fields.lookup import optional_value, split_commas
from prepkit.sources.fields.parsing import fields_of
from prepkit.sources.read import SliceReader, first_records
from prepkit.sources.records import File, Files, Piece, Slice, SplitFilter
from prepkit.sources.sampling import SAMPLED_RECORDS
from prepkit.sources.split_column import SPLIT_COLUMN, split_of
from prepkit.sources.split_names import TRAIN, in_usual_order, is_usual
from prepkit.store.commit import read_json, write_json
from prepkit.store.digest import digest
from prepkit.store.paths import folder_name
from prepkit.store.waiting import still_working

log = logging.getLogger("prepkit")

T = TypeVar("T")

# More than this is not read for its splits before a run. The first records then stand for it.
MAX_SCANNED_BYTES = 2 << 30
_MAX_QUICKLY_SCANNED_BYTES = 128 << 20  # the same for remote files, and with --limit
_SAMPLED_FILES = 16
_SAMPLED_RECORDS = 1000
_MAX_SPLITS = 32


def parse_splits(entries: list[str] | None) -> list[tuple[str, str]]:
    """Return each entry of --splits as its name in the output and its name in the data."""
    pairs = []
    for entry in split_commas(entries):
        name, equals, source = (text.strip() for text in entry.partition("="))
        if equals and not source:
            raise InputError(f"--splits takes NAME or NAME=SPLIT, not {entry!r}.")
        pairs.append((folder_name("split", name), source or name))
    if entries is not None and not pairs:
        raise InputError("--splits cannot be empty.")
    sources = [source for _, source in pairs]
    for source in sources:
        if sources.count(source) > 1:
            raise InputError(f"--splits names {source!r} twice. A row belongs to one split.")
    return pairs


def choose_splits(splits: dict[str, list[T]], entries: list[str] | None) -> dict[str, list[T]]:
    """Keep and rename the splits that --splits names. Several may go under one name."""
    if entries is None:
        return splits
    chosen: dict[str, list[T]] = {}
    pairs = parse_splits(entries)
    for name, source in pairs:
        if source not in splits:
            raise InputError(
                f"--splits: the data has no split {source!r}. {suggest(source, splits)}"
            )
        chosen.setdefault(name, []).extend(splits[source])
    if left_out := splits.keys() - {source for _, source in pairs}:
        log.info("--splits leaves out %s.", ", ".join(in_usual_order(left_out)))
    return {name: chosen[name] for name in in_usual_order(chosen)}


def _has_split_column(file: File, context: PlanContext) -> bool:
    """Return whether a file's first records have a `split` column with a usual split's name."""
    if file.format in ("text", "conll"):
        return False
    try:
        for record in first_records(Slice((Piece(file),)), context.save_dir.cuts, SAMPLED_RECORDS):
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


def _splits_in(file: File, limit: int | None, context: PlanContext) -> list[str]:
    """Return the values of a file's `split` column, or of its first `limit` records. It caches."""
    key = digest("splits", file.identity(), file.change_time, limit)
    cache_path = context.save_dir.scans / f"{key[:32]}.json"
    if not context.rebuild:
        cached = read_json(cache_path, list[str])
        if cached is not None:
            return cached
    names = set[str]()
    reader = SliceReader(Slice((Piece(file),), limit=limit), [SPLIT_COLUMN], context.save_dir.cuts)
    for _, records in reader.batches():
        for record in records:
            with suppress(RecordError):
                names.add(split_of(fields_of(record)))
        if len(names) > _MAX_SPLITS:
            break
    write_json(cache_path, sorted(names))
    return sorted(names)


def _splits_in_sample(files: list[File], context: PlanContext) -> set[str]:
    """Return the splits in the first records of a few files, spread over the list."""
    names = set[str]()
    for file in files[:: ceil(len(files) / _SAMPLED_FILES)]:
        names.update(_splits_in(file, _SAMPLED_RECORDS, context))
    return names


def _split_by_column(
    pinned: list[File], data: DatasetOptions, context: PlanContext
) -> Files | None:
    """Return the files of each split that their `split` column names, if they have one."""
    first_file = with_file_options({TRAIN: pinned[:1]}, data)[TRAIN][0]
    if not _has_split_column(first_file, context):
        return None
    files = with_file_options({TRAIN: pinned}, data)[TRAIN]
    chosen = [source for _, source in parse_splits(data.splits)]
    must_be_quick = data.limit or files[0].is_remote
    max_bytes = _MAX_QUICKLY_SCANNED_BYTES if must_be_quick else MAX_SCANNED_BYTES
    is_read_in_full = sum(file.weight for file in files) <= max_bytes
    with still_working("reading the split column"):
        if is_read_in_full:
            splits_of_file = [set(_splits_in(file, None, context)) for file in files]
        else:  # then any file may hold any split
            splits_of_file = [_splits_in_sample(files, context) | set(chosen)] * len(files)
    names = in_usual_order(set().union(*splits_of_file))
    if len(names) > _MAX_SPLITS:
        raise InputError(
            f"The column {SPLIT_COLUMN!r} of {files[0].path} names splits, but has over "
            f"{_MAX_SPLITS} values. To train on all records, give --data {TRAIN}=PATH."
        )
    if is_read_in_full and names == [TRAIN]:
        return None

    # A split that the sample missed must stop the run, unless --splits leaves it out anyway.
    known = () if is_read_in_full or data.splits else tuple(names)
    splits: Files = {folder_name("split", name): [] for name in names}
    for file, its_splits in zip(pinned, splits_of_file, strict=True):
        # A bad record names no split, so the first that is read of its file reports it.
        first_read = next((name for name in chosen or names if name in its_splits), None)
        for name in its_splits:
            split_filter = SplitFilter(name, takes_bad_records=name == first_read, known=known)
            splits[name].append(replace(file, split=split_filter))
    log.info("The column %r gives the splits %s.", SPLIT_COLUMN, ", ".join(names))
    return splits


def settle_splits(pinned: Files, data: DatasetOptions, context: PlanContext) -> Files:
    """Return the files of each split, once a `split` column and --splits have had their say."""
    user_named_splits = any(split_and_path(entry)[0] for entry in data.data or [])
    if list(pinned) == [TRAIN] and not user_named_splits:
        pinned = _split_by_column(pinned[TRAIN], data, context) or pinned
    return choose_splits(pinned, data.splits)
