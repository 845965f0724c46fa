"""A user's own files: found, pinned, and each with the flags that say how to read it."""

import codecs
import io
import logging
from collections import Counter
from os.path import commonprefix
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from prepkit.declarations import flag
from prepkit.errors import InputError, printable
from prepkit.job.options import Data, given_options, overlay, split_and_path
from prepkit.plan.inputs import PlanContext
from prepkit.recipes import OFFERED
from prepkit.recipes.base import Recipe
from prepkit.sources.benchmarks.publishers import PUBLISHERS
from prepkit.sources.formats.tables import count_rows
from prepkit.sources.formats.warc import WARC_FORMATS, WARC_START
from prepkit.sources.records import File
from prepkit.sources.split_names import TRAIN, in_usual_order, splits_of_paths
from prepkit.sources.storage.cards import as_in_card, options_of
from prepkit.sources.storage.downloads import download_all, file_cache, to_download, with_copy
from prepkit.sources.storage.files import (
    CONLL_SUFFIXES,
    HTML_SUFFIXES,
    Listing,
    find_files,
    holds_json,
    normalise,
    pin_local,
    saved_dataset,
    starts_with,
)
from prepkit.sources.storage.hub_datasets import hub_dataset
from prepkit.steps import STEPS
from prepkit.store.manifest import SourceInfo
from prepkit.store.paths import folder_name

log = logging.getLogger("prepkit")

Files = dict[str, list[File]]

_MAX_FOLDERS_APART = 2
_MAX_LISTED_FILES = 1000
_TABLES = ("csv", "tsv")
_TABLE_OPTIONS = ("delimiter", "quoting", "quote_char", "columns", "skip_lines")
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " "}


def _encoding(name: str | None) -> str | None:
    try:
        io.TextIOWrapper(io.BytesIO(), name or "utf-8")  # it refuses codecs such as hex too
    except (LookupError, ValueError):
        raise InputError(
            f"Unknown --encoding {name!r}. Give one of Python's names, such as cp1252 or utf-16."
        ) from None
    usual = codecs.lookup(name or "utf-8").name
    return None if usual in ("utf-8", "utf-8-sig") else usual


def _delimiter(written: str | None) -> str | None:
    mark = written and _DELIMITER_NAMES.get(written.lower(), written)
    if mark is not None and (len(mark) != 1 or mark in '"\r\n' or not mark.isascii()):
        raise InputError(f"--delimiter takes one ASCII character or `tab`, not {written!r}.")
    return mark


def _quote_char(data: Data) -> str | None:
    mark = data.quote_char
    if mark is not None and (len(mark) != 1 or mark.isspace() or mark == data.delimiter):
        raise InputError(f"--quote-char takes one character that is no delimiter, not {mark!r}.")
    if mark and data.quoting == "none":
        raise InputError("--quoting none says that nothing is quoted, so it takes no --quote-char.")
    return mark


def _columns(written: list[str] | None) -> tuple[str, ...]:
    names = tuple(name.strip() for entry in written or [] for name in entry.split(","))
    for name in filter(None, names):
        if names.count(name) > 1:
            raise InputError(f"--columns names {name!r} twice.")
    return names


def with_reading(splits: dict[str, list[File]], data: Data) -> dict[str, list[File]]:
    """Each file with those of the flags that bear on its format."""
    encoding, delimiter = _encoding(data.encoding), _delimiter(data.delimiter)
    columns, quote_char = _columns(data.columns), _quote_char(data)
    kind = OFFERED.get(data.recipe or "", Recipe)
    if kind.takes_conll and not data.input_format:
        splits = {
            split: [
                replace(f, format="conll") if f.format == "text" and not holds_json(f) else f
                for f in files
            ]
            for split, files in splits.items()
        }
    formats = {file.format for files in splits.values() for file in files}
    for name in _TABLE_OPTIONS:
        if getattr(data, name) and "text" in formats and formats.isdisjoint(_TABLES):
            raise InputError(
                f"{flag(name)} goes with tables, and these files are taken as plain text. "
                "Add --input-format csv or tsv."
            )
    by_name_only = not (data.input_format or data.document)
    mistitled, forms = [], kind.file_forms

    def read_so(file: File) -> File:
        if file.format in ("parquet", "arrow", *WARC_FORMATS):
            return file
        file = replace(file, encoding=encoding)
        if file.form or file.format == "html":
            return file
        if by_name_only and file.format != "json" and holds_json(file):
            mistitled.append(file.path)
            file = replace(file, format="json")
        if file.format == "json" and data.records:
            return replace(file, records=data.records)
        if file.format == "conll":
            return replace(file, columns=columns)
        for form in forms:
            if PUBLISHERS[form].recognises(file):
                return replace(file, form=form)
        if file.format not in _TABLES:
            return file
        return replace(
            file,
            delimiter=delimiter,
            quoting=data.quoting,
            quote_char=quote_char,
            columns=columns,
            skip_lines=data.skip_lines or 0,
        )

    result = {split: list(map(read_so, files)) for split, files in splits.items()}
    if data.records and not any(file.records for files in result.values() for file in files):
        raise InputError("--records goes with JSON files, and these are none.")
    if mistitled:
        log.info("%s holds JSON, and is read as such. --input-format overrides.", mistitled[0])
    return result


def _paths_for_splits(listings: list[Listing]) -> tuple[list[str], str]:
    """Return each file's path as far as it may say a split, and the folder that they start from.

    The folders above what the user named, such as /home/dev, say nothing.
    """
    roots = [listing.root.split("/") for listing in listings]
    shared = len(commonprefix(roots))  # noqa: RUF071
    paths = []
    for root, listing in zip(roots, listings, strict=True):
        is_cheap_to_read = len(root) - shared <= _MAX_FOLDERS_APART
        paths += [
            "/".join([*(root[shared:] if is_cheap_to_read else []), name]) for name in listing.files
        ]
    return paths, "/".join(roots[0][:shared]) or listings[0].root


def _by_their_names(listings: list[Listing], named: set[str], *, are_folders: bool) -> Files:
    """Share out the files that were given no split. `named` are those that were given one."""
    paths, place = _paths_for_splits(listings)
    files = [file for listing in listings for file in listing.files.values()]
    pairs = [(path, f) for path, f in zip(paths, files, strict=True) if f.path not in named]
    # Files that were picked by name, and are all of one kind, are simply the data.
    names = splits_of_paths([path for path, _ in pairs], place) if pairs[1:] or are_folders else []
    if len(set(names)) < 2 and not are_folders:
        names = [TRAIN] * len(pairs)
    splits: Files = {}
    for name, (_, file) in zip(names, pairs, strict=True):
        splits.setdefault(name, []).append(file)
    return splits


def _listed_files(data: Data) -> tuple[Files, SourceInfo]:
    more_suffixes = CONLL_SUFFIXES if OFFERED.get(data.recipe or "", Recipe).takes_conll else None
    if any(kind.reads_pages(given_options(data)) for kind in STEPS):
        more_suffixes = HTML_SUFFIXES
    entries = [(split, normalise(path)) for split, path in map(split_and_path, data.data or [])]
    files: Files = {}
    unnamed = list[Listing]()
    left_out = list[str]()
    by_name = {_resolved(pattern): split for split, pattern in entries if split}
    are_folders = True
    for split, pattern in entries:
        saved = None if "://" in pattern else saved_dataset(Path(pattern))
        if saved and split and "" not in saved:
            raise InputError(f"{pattern} holds several splits. Name one: {split}={pattern}/{split}")
        if saved is not None:
            for name, paths in saved.items():
                files.setdefault(name or split or TRAIN, []).extend(map(pin_local, paths))
            continue
        listing = find_files(pattern, data.input_format or more_suffixes)
        left_out += listing.left_out
        if split:  # a file that is named for another split is not also taken with its folder
            files.setdefault(split, []).extend(
                file
                for file in listing.files.values()
                if file.path == _resolved(pattern) or by_name.get(file.path, split) == split
            )
        else:
            unnamed.append(listing)
            are_folders &= listing.root == pattern.rstrip("/")
    if unnamed:
        named = {file.path for split, some in files.items() if split != TRAIN for file in some}
        for name, some in _by_their_names(unnamed, named, are_folders=are_folders).items():
            files.setdefault(name, []).extend(some)
    for split, pinned in files.items():
        for path, times in Counter(file.path for file in pinned).most_common(1):
            if times > 1:
                raise InputError(
                    f"{path} is named {times} times for the {split} split. Name it once."
                )
    if left_out:
        log.warning("Left out %d file(s) that are not data, such as %s", len(left_out), left_out[0])
    source = SourceInfo(
        name="files",
        paths=[pattern for _, pattern in entries],
        left_out=[printable(path) for path in left_out[:_MAX_LISTED_FILES]],
        left_out_count=len(left_out),
    )
    return {split: pinned for split, pinned in files.items() if pinned}, source


def _resolved(pattern: str) -> str:
    return pattern if "://" in pattern else str(Path(pattern).resolve())


def _refuse_crawl_archives(files: Files) -> None:
    for file in (pinned[0] for pinned in files.values()):
        if file.format not in ("parquet", "arrow", *WARC_FORMATS) and starts_with(file, WARC_START):
            raise InputError(
                f"{file.path} is a WARC or WET file. Read as text, its headers would be trained "
                "on. Give --input-format warc, and --extract takes its pages' text."
            )


def _downloaded(files: list[File], places: PlanContext) -> list[File]:
    cache = file_cache(places.save_dir.downloads)
    files = [with_copy(file, cache) if file.is_remote and not file.hub else file for file in files]
    download_all(to_download(file for file in files if file.copy))
    return files


def _enough(files: list[File], limit: int | None) -> list[File]:
    """The Hub's files that hold the first records, where they say how many they have."""
    if not limit or not all(file.hub and file.format == "parquet" for file in files):
        return files
    for count, file in enumerate(files, 1):
        if (limit := limit - count_rows(file)) <= 0:
            return files[:count]
    return files


class UserFiles(NamedTuple):
    files: Files  # as they are pinned, before `with_reading`
    source: SourceInfo
    options: Data  # with those that a dataset's card adds


def user_files(data: Data, places: PlanContext, *, download: bool = False) -> UserFiles:
    if data.dataset:
        named = data.dataset, data.config, data.revision, data.input_format
        files, commit, card = hub_dataset(
            *named,
            downloads=places.save_dir.downloads,
            mirror=places.mirror,
            streams=places.streams,
        )
        data = overlay(Data(**options_of(card, data.dataset)), data)
        assert data.dataset
        files = {
            split: [as_in_card(f, card, has_own_document=bool(data.document)) for f in pinned]
            for split, pinned in files.items()
        }
        files = {split: _enough(pinned, data.limit) for split, pinned in files.items()}
        name = "/".join(filter(None, (data.dataset, data.config)))
        source = SourceInfo(name=name, revision=commit)
    else:
        files, source = _listed_files(data)
    if download and not places.is_dry_run:
        files = {split: _downloaded(files[split], places) for split in files}
    _refuse_crawl_archives(files)
    ordered = {folder_name("split", split): files[split] for split in in_usual_order(files)}
    return UserFiles(ordered, replace(source, limit=data.limit), data)
