"""A catalogue dataset's files: from the Hub, or in a mirror as the Hub or a publisher has them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from prepkit.errors import InputError, UnreachableError
from prepkit.sources.benchmarks.publishers import pin_folder
from prepkit.sources.records import File, Format, OnHub
from prepkit.sources.storage.downloads import (
    download_all,
    file_cache,
    hub_path,
    to_download,
    whole_copy,
)
from prepkit.sources.storage.files import natural_sort_key, pin_local
from prepkit.sources.storage.hub_datasets import pin_entry
from prepkit.store.commit import discard, read_json, write_json
from prepkit.store.copies import is_downloaded, new_copy, renew_note
from prepkit.store.digest import digest
from prepkit.store.hub import RepoEntry, dataset_commit, list_dataset

# Written before the downloads, so that a fetch that was killed cannot pass for a smaller dataset.
_LISTING = ".listing.json"
_SHARD = re.compile(r"(?:c4-)?(?P<split>\w+)[-.](?P<index>\d+)-of-(?P<of>\d+)\.(parquet|json\.gz)")
_EXPORTED_SHARD = re.compile(r"(?P<split>\w+)/(?P<index>\d+)\.parquet")  # refs/convert/parquet


class HubFolder(Struct, frozen=True):
    """The folder of a Hub repository that holds a task's files."""

    repo: str
    revision: str
    folder: str

    @property
    def name(self) -> str:
        return f"{self.repo}/{self.folder}"


class _MirrorListing(Struct, frozen=True):
    """The files that a mirror's folder has once it is complete."""

    revision: str
    files: list[str]


def by_split(folder: Path, names: list[str], shards: int | None) -> dict[str, list[Path]]:
    """Return each split's first `shards` files, or all of them, among the names in a folder."""
    paths_by_index: dict[str, dict[int, Path]] = defaultdict(dict)
    totals: dict[str, int] = {}
    for name in names:
        if match := _SHARD.fullmatch(name) or _EXPORTED_SHARD.fullmatch(name):
            split = match["split"]
            paths_by_index[split][int(match["index"])] = folder / name
            totals[split] = int(match.groupdict().get("of") or len(paths_by_index[split]))
    splits = {}
    for split, paths in paths_by_index.items():
        needed = range(min(totals[split], shards or totals[split]))
        absent = [index for index in needed if index not in paths]
        # --c4-shards asks for "up to" so many of a small split, but for all of train's.
        if absent and (shards is None or split == "train" or absent[0] == 0):
            raise InputError(
                f"{folder} lacks shard {absent[0]} of {totals[split]} of the {split} split. "
                "Complete it with `prepkit fetch`."
            )
        splits[split] = [paths[index] for index in needed if index in paths]
    return splits


def from_mirror(source: HubFolder, mirror: Path, shards: int | None) -> dict[str, list[Path]]:
    """Return each split's files in a mirror, or raise InputError if any is missing."""
    folder = mirror / source.name
    if listing := read_json(folder / _LISTING, _MirrorListing):
        names = listing.files
    else:
        names = [str(path.relative_to(folder)) for path in folder.rglob("*.*")]
    splits = by_split(folder, names, shards)
    if not splits:
        raise UnreachableError(
            f"The mirror has no {source.name}: {folder} holds no data. Fill the --data-root with "
            "`prepkit fetch`, or use --synthetic."
        )
    for path in chain.from_iterable(splits.values()):
        if not is_downloaded(path):
            raise InputError(
                f"{path} has not been downloaded whole. Complete it with `prepkit fetch`."
            )
    return splits


def _listed(source: HubFolder) -> list[RepoEntry]:
    """Ask the Hub which files a folder has."""
    dataset_commit(source.repo, source.revision, is_task=True)  # it explains a failure best
    return list_dataset(source.repo, source.revision, source.folder)


def _names(source: HubFolder, entries: list[RepoEntry]) -> list[str]:
    return sorted(entry.path.removeprefix(f"{source.folder}/") for entry in entries)


def _pinned(
    source: HubFolder, entries: list[RepoEntry], cache: Path, shards: int | None
) -> dict[str, list[File]]:
    """Return each split's files among the Hub's entries, to be downloaded into `cache`."""
    by_path = {Path(source.repo, entry.path): entry for entry in entries}
    on_hub = OnHub(source.repo, source.revision, str(cache))
    splits = by_split(Path(source.name), _names(source, entries), shards)
    return {split: [pin_entry(by_path[path], on_hub) for path in splits[split]] for split in splits}


def from_hub(source: HubFolder, downloads: Path, shards: int | None) -> dict[str, list[File]]:
    """Download what the cache lacks. With nothing missing, this makes no network call."""
    listing = downloads / "listings" / f"{digest(source)[:32]}.json"
    cached_entries = read_json(listing, list[RepoEntry])
    entries = cached_entries or _listed(source)
    if not cached_entries:
        write_json(listing, entries, indent=-1)
    splits = _pinned(source, entries, file_cache(downloads), shards)
    missing = to_download(chain.from_iterable(splits.values()))
    if missing and cached_entries:  # so that a node with no network says so at once
        dataset_commit(source.repo, source.revision, is_task=True)
    download_all(missing)
    return splits


def fill_mirror(source: HubFolder, mirror: Path, shards: int | None) -> None:
    """Download into a mirror what it lacks. With nothing missing, this makes no network call."""
    folder = mirror / source.name
    if (folder / _LISTING).exists():
        with suppress(InputError):
            from_mirror(source, mirror, shards)
            return
    entries = _listed(source)
    write_json(folder / _LISTING, _MirrorListing(source.revision, _names(source, entries)))
    cache = folder / ".downloads"
    hub_folder = hub_path(source.repo, f"{source.folder}/")
    files = chain.from_iterable(_pinned(source, entries, cache, shards).values())
    targets = {file: folder / file.path.removeprefix(hub_folder) for file in files}
    missing = [file for file, target in targets.items() if not is_downloaded(target)]
    download_all(to_download(missing))
    for file in missing:
        with new_copy(targets[file]) as path:
            Path(str(whole_copy(file))).replace(path)
    for target in targets.values():
        renew_note(target)
    discard(cache)


_GLUE_FILES = (("train", "train.tsv"), ("validation", "dev.tsv"), ("test", "test.tsv"))
_FORMATS: dict[str | None, Format] = {"glue": "tsv", "mmlu": "csv", "squad": "json", None: "json"}


class PublisherDownload(Struct, frozen=True, forbid_unknown_fields=True):
    """Where a mirror may hold the download from a task's publisher.

    Of several folders or choices, the first that is there wins.
    """

    folders: tuple[str, ...]
    # Each is a split, then its choices of files: globs, with spaces between those read together.
    files: tuple[tuple[str, ...], ...] = _GLUE_FILES
    form: str | None = None  # none: the records are the Hub's already
    headless: tuple[str, ...] = ()  # the columns of the files that have labels and no header


def _possible_folders(names: tuple[str, ...], mirror: Path) -> Iterator[Path]:
    for name in names:
        yield mirror / name
        if Path(name).parts[:1] == (mirror.name,):  # --data-root names the download itself
            yield mirror.parent / name


def _first_matches(folder: Path, choices: list[str]) -> list[Path]:
    """Return the files of the first choice of globs that matches any."""
    for globs in choices:
        paths = [path for pattern in globs.split() for path in folder.glob(pattern)]
        # `._name` is what macOS adds to an archive.
        if visible := [path for path in paths if not path.name.startswith(".")]:
            return sorted(visible, key=lambda path: natural_sort_key(str(path)))
    return []


def _pin(original: PublisherDownload, split: str, path: Path) -> File:
    """Pin a publisher's file with what its name tells, as its path may resolve to another name."""
    if original.form == "imdb":
        return replace(pin_folder(path), form="imdb", tag=path.name)
    file = replace(pin_local(path, _FORMATS.get(original.form, "text")), form=original.form)
    if original.form == "mmlu" and split != "auxiliary_train":
        return replace(file, tag=path.stem.rpartition("_")[0])
    return file if split == "test" else replace(file, columns=original.headless)


def find_original(
    original: PublisherDownload, mirror: Path, shards: int | None
) -> tuple[Path, dict[str, list[File]]] | None:
    """Return the folder of a publisher's download and each split's files, if the mirror has it."""
    for folder in filter(Path.is_dir, _possible_folders(original.folders, mirror)):
        splits = {split: _first_matches(folder, choices) for split, *choices in original.files}
        if shards:
            numbered = by_split(folder, [path.name for path in folder.iterdir()], shards)
            splits = numbered or {split: paths[:shards] for split, paths in splits.items()}
        pinned = {
            split: [_pin(original, split, path) for path in paths]
            for split, paths in splits.items()
            if paths
        }
        if pinned:
            return folder, pinned
    if original.form == "wikitext":
        _refuse_word_level_wikitext(original, mirror)
    return None


def _refuse_word_level_wikitext(original: PublisherDownload, mirror: Path) -> None:
    names = (*original.folders, *(name.removesuffix("-raw") for name in original.folders))
    for folder in _possible_folders(names, mirror):
        if path := min(folder.glob("wiki.*.tokens"), default=None):
            raise UnreachableError(
                f"{path} is the word-level WikiText, with <unk> for rare words. That is another "
                f"dataset, never taken for the raw one. Unpack {original.folders[0]}-v1.zip in "
                f"{mirror}, or fill it with `prepkit fetch`."
            )
