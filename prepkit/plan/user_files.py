"""A user's own files: found, pinned, and shared out among splits."""

import logging
from collections import Counter
from functools import partial
from os.path import commonprefix
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from prepkit.errors import InputError, counted, printable
from prepkit.job.options import DatasetOptions, given_options, overlay, split_and_path
from prepkit.plan.file_options import BINARY_FORMATS, parse_encoding, with_file_options
from prepkit.plan.inputs import PlanContext
from prepkit.plan.retrieval_files import RetrievalSet, announce_irrelevant
from prepkit.plan.sheets import split_by_sheets
from prepkit.plan.translation_files import (
    choose_languages,
    format_of_language_suffix,
    pair_text_files,
    takes_translations,
)
from prepkit.recipes import OFFERED
from prepkit.recipes.base import Recipe
from prepkit.sources.formats.tables import count_rows
from prepkit.sources.formats.warc import WARC_START
from prepkit.sources.records import File, Files
from prepkit.sources.split_names import TRAIN, in_usual_order, splits_of_paths
from prepkit.sources.storage.cards import as_in_card, options_of
from prepkit.sources.storage.downloads import download_all, file_cache, to_download, with_copy
from prepkit.sources.storage.files import (
    FormatChoice,
    Listing,
    conll_suffix,
    find_files,
    html_suffix,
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

_MAX_FOLDERS_APART = 2
_MAX_LISTED_FILES = 1000


class _DataEntry(NamedTuple):
    """One [SPLIT=]PATH of --data, with the files that it names."""

    split: str | None
    pattern: str
    listing: Listing


def _paths_for_splits(listings: list[Listing]) -> tuple[list[str], str]:
    """Return each file's path as far as it may say a split, and the folder that they start from.

    The folders above what the user named, such as /home/dev, say nothing.
    """
    roots = [listing.root.split("/") for listing in listings]
    shared_depth = len(commonprefix(roots))  # noqa: RUF071
    paths = []
    for root, listing in zip(roots, listings, strict=True):
        is_nearby = len(root) - shared_depth <= _MAX_FOLDERS_APART
        folders = root[shared_depth:] if is_nearby else []
        paths += ["/".join([*folders, name]) for name in listing.files]
    return paths, "/".join(roots[0][:shared_depth]) or listings[0].root


def _split_by_names(entries: list[_DataEntry], taken_paths: set[str]) -> Files:
    """Share out the files that were given no split, apart from those that are taken already."""
    listings = [entry.listing for entry in entries]
    are_folders = all(entry.listing.root == entry.pattern.rstrip("/") for entry in entries)
    paths, folder = _paths_for_splits(listings)
    files = [file for listing in listings for file in listing.files.values()]
    free = [(path, f) for path, f in zip(paths, files, strict=True) if f.path not in taken_paths]
    split_names = []
    if are_folders or len(free) > 1:
        split_names = splits_of_paths([path for path, _ in free], folder)
    # Files that were picked by name, and are all of one kind, are simply the data.
    if len(set(split_names)) < 2 and not are_folders:
        split_names = [TRAIN] * len(free)
    splits: Files = {}
    for split, (_, file) in zip(split_names, free, strict=True):
        splits.setdefault(split, []).append(file)
    return splits


def _format_choice(data: DatasetOptions) -> FormatChoice:
    """Return --input-format, or else what knows the further extensions that this job takes."""
    if data.input_format:
        return data.input_format
    if any(step.reads_pages(given_options(data)) for step in STEPS):
        return html_suffix
    if takes_translations(data):
        return partial(format_of_language_suffix, data)
    return conll_suffix if OFFERED.get(data.recipe or "", Recipe).takes_conll else None


def _resolved(pattern: str) -> str:
    return pattern if "://" in pattern else str(Path(pattern).resolve())


def _saved_splits(split: str | None, pattern: str) -> Files | None:
    """Return the files of a folder that `save_to_disk` wrote, or None for any other path."""
    saved = None if "://" in pattern else saved_dataset(Path(pattern))
    if saved is None:
        return None
    if split and saved and "" not in saved:
        raise InputError(f"{pattern} holds several splits. Name one: {split}={pattern}/{split}")
    return {name or split or TRAIN: list(map(pin_local, paths)) for name, paths in saved.items()}


def _refuse_repeats(splits: Files) -> None:
    for split, files in splits.items():
        for path, times in Counter(file.path for file in files).items():
            if times > 1:
                raise InputError(
                    f"{path} is named {times} times for the {split} split. Name it once."
                )


def _source_info(patterns: list[str], entries: list[_DataEntry]) -> SourceInfo:
    """Describe the files for the manifest, and warn of those that were left out."""
    left_out = [path for entry in entries for path in entry.listing.left_out]
    if left_out:
        files = counted(len(left_out), "file that is", "files that are")
        log.warning("Left out %s not data, such as %s", files, left_out[0])
    return SourceInfo(
        name="files",
        paths=patterns,
        left_out=[printable(path) for path in left_out[:_MAX_LISTED_FILES]],
        left_out_count=len(left_out),
    )


def _listed_files(data: DatasetOptions) -> tuple[Files, SourceInfo]:
    """Return the files that --data names, by split."""
    written = [(split, normalise(path)) for split, path in map(split_and_path, data.data or [])]
    split_of_path = {_resolved(pattern): split for split, pattern in written if split}
    format_choice = _format_choice(data)
    splits: Files = {}
    entries = []
    for split, pattern in written:
        if (saved := _saved_splits(split, pattern)) is not None:
            for name, files in saved.items():
                splits.setdefault(name, []).extend(files)
            continue
        listing = find_files(pattern, format_choice)
        entries.append(_DataEntry(split, pattern, listing))
        if split:  # a file that is named for another split is not also taken with its folder
            splits.setdefault(split, []).extend(
                file
                for file in listing.files.values()
                if file.path == _resolved(pattern) or split_of_path.get(file.path, split) == split
            )
    listed = {f"{e.listing.root}/{name}": f for e in entries for name, f in e.listing.files.items()}
    retrieval = RetrievalSet(listed, data)
    if unnamed := [entry for entry in entries if not entry.split]:
        taken = {file.path for split, files in splits.items() if split != TRAIN for file in files}
        taken |= {file.path for file in listed.values() if retrieval.holds_texts(file)}
        for name, files in _split_by_names(unnamed, taken).items():
            splits.setdefault(name, []).extend(files)
    splits = {
        split: [retrieval.joined(file) for file in files if not retrieval.holds_texts(file)]
        for split, files in splits.items()
    }
    _refuse_repeats(splits)
    source = _source_info([pattern for _, pattern in written], entries)
    return {split: files for split, files in splits.items() if files}, source


def _enough_for_limit(files: list[File], limit: int | None) -> list[File]:
    """Return the Hub's files that hold the first records, if they say how many they have."""
    if not limit or not all(file.hub and file.format == "parquet" for file in files):
        return files
    rows = 0
    for count, file in enumerate(files, 1):
        rows += count_rows(file)
        if rows >= limit:
            return files[:count]
    return files


class UserFiles(NamedTuple):
    """A dataset's files by split, and where they came from."""

    files: Files  # as they are pinned, before `with_file_options`
    source: SourceInfo
    options: DatasetOptions  # with those that a dataset's card or the files themselves add


def _hub_files(data: DatasetOptions, dataset: str, context: PlanContext) -> UserFiles:
    splits, commit, card = hub_dataset(
        dataset,
        data.config,
        data.revision,
        data.input_format,
        downloads=context.save_dir.downloads,
        mirror=context.mirror,
        streams=context.streams,
    )
    data = overlay(DatasetOptions(**options_of(card, dataset)), data)
    for split, files in splits.items():
        files = [as_in_card(file, card, has_document_flag=bool(data.document)) for file in files]
        splits[split] = _enough_for_limit(files, data.limit)
    name = f"{dataset}/{data.config}" if data.config else dataset
    return UserFiles(splits, SourceInfo(name=name, revision=commit), data)


def _downloaded(files: list[File], context: PlanContext) -> list[File]:
    """Download the files that are URLs, and return them all with the places of their copies."""
    cache = file_cache(context.save_dir.downloads)
    files = [with_copy(file, cache) for file in files]
    download_all(to_download(file for file in files if not file.hub))
    return files


def _refuse_crawl_archives(splits: Files) -> None:
    for first, *_ in splits.values():
        if first.format not in BINARY_FORMATS and starts_with(first, WARC_START):
            raise InputError(
                f"{first.path} is a WARC or WET file. Read as text, its headers would be trained "
                "on. Give --input-format warc, and --extract takes its pages' text."
            )


def user_files(data: DatasetOptions, context: PlanContext, *, download: bool = False) -> UserFiles:
    """Find and pin the files of --data or --dataset."""
    if data.dataset:
        splits, source, data = _hub_files(data, data.dataset, context)
    else:
        splits, source = _listed_files(data)
    if download and not context.is_dry_run:
        splits = {split: _downloaded(files, context) for split, files in splits.items()}
    _refuse_crawl_archives(splits)
    if takes_translations(data):
        splits = pair_text_files(splits, data)
        splits, data = choose_languages(splits, data, parse_encoding(data.encoding))
    if not (data.records or any(split_and_path(entry)[0] for entry in data.data or [])):
        splits = split_by_sheets(splits)
    if with_texts := {s: files for s, files in splits.items() if files[0].companions}:
        announce_irrelevant(with_file_options(with_texts, data))
    ordered = {folder_name("split", split): splits[split] for split in in_usual_order(splits)}
    return UserFiles(ordered, replace(source, limit=data.limit), data)
