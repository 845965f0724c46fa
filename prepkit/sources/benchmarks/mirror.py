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
from prepkit.sources.storage.files import natural, pin_local
from prepkit.sources.storage.hub_datasets import pin_entry
from prepkit.store.commit import discard, read_json, write_json
from prepkit.store.copies import is_kept, new_copy, renew_note
from prepkit.store.digest import digest
from prepkit.store.hub import Entry, dataset_commit, list_dataset

# Written before the downloads, so that a fetch that was killed cannot pass for a smaller dataset.
_LISTING = ".listing.json"
_SHARD = re.compile(r"(?:c4-)?(?P<split>\w+)[-.](?P<index>\d+)-of-(?P<of>\d+)\.(parquet|json\.gz)")
_EXPORTED_SHARD = re.compile(r"(?P<split>\w+)/(?P<index>\d+)\.parquet")  # refs/convert/parquet


class HubFolder(Struct, frozen=True):
    repo: str
    revision: str
    folder: str

    @property
    def name(self) -> str:
        return f"{self.repo}/{self.folder}"


class _Listing(Struct, frozen=True):
    revision: str
    files: list[str]


def by_split(place: Path, names: list[str], shards: int | None) -> dict[str, list[Path]]:
    """Each split's first `shards` files, or all of them."""
    found: dict[str, dict[int, Path]] = defaultdict(dict)
    totals: dict[str, int] = {}
    for name in names:
        if match := _SHARD.fullmatch(name) or _EXPORTED_SHARD.fullmatch(name):
            split = match["split"]
            found[split][int(match["index"])] = place / name
            totals[split] = int(match.groupdict().get("of") or len(found[split]))
    for split, files in found.items():
        wanted = range(min(totals[split], shards or totals[split]))
        absent = [index for index in wanted if index not in files]
        # --c4-shards asks for "up to" so many of a small split, but for all of train's.
        if absent and (shards is None or split == "train" or absent[0] == 0):
            raise InputError(
                f"{place} lacks shard {absent[0]} of {totals[split]} of the {split} split. "
                "Complete it with `prepkit fetch`."
            )
        found[split] = {index: files[index] for index in wanted if index in files}
    return {split: list(files.values()) for split, files in found.items()}


def from_mirror(source: HubFolder, mirror: Path, shards: int | None) -> dict[str, list[Path]]:
    place = mirror / source.name
    if listing := read_json(place / _LISTING, _Listing):
        names = listing.files
    else:
        names = [str(path.relative_to(place)) for path in place.rglob("*.*")]
    splits = by_split(place, names, shards)
    if not splits:
        raise UnreachableError(
            f"The mirror has no {source.name}: {place} holds no data. Fill the --data-root with "
            "`prepkit fetch`, or use --synthetic."
        )
    for path in (path for paths in splits.values() for path in paths if not is_kept(path)):
        raise InputError(f"{path} has not been downloaded whole. Complete it with `prepkit fetch`.")
    return splits


def _listed(source: HubFolder) -> list[Entry]:
    dataset_commit(source.repo, source.revision, is_task=True)
    return list_dataset(source.repo, source.revision, source.folder)


def _names(source: HubFolder, entries: list[Entry]) -> list[str]:
    return sorted(entry.path.removeprefix(f"{source.folder}/") for entry in entries)


def _pinned(
    source: HubFolder, entries: list[Entry], cache: Path, shards: int | None
) -> dict[str, list[File]]:
    by_path = {Path(source.repo, entry.path): entry for entry in entries}
    place = OnHub(source.repo, source.revision, str(cache))
    splits = by_split(Path(source.name), _names(source, entries), shards)
    return {split: [pin_entry(by_path[path], place) for path in splits[split]] for split in splits}


def from_hub(source: HubFolder, downloads: Path, shards: int | None) -> dict[str, list[File]]:
    """Download what the cache lacks. With nothing missing, this makes no network call."""
    listing = downloads / "listings" / f"{digest(source)[:32]}.json"
    known = read_json(listing, list[Entry])
    if not (entries := known):
        write_json(listing, entries := _listed(source), indent=-1)
    splits = _pinned(source, entries, file_cache(downloads), shards)
    missing = to_download(chain.from_iterable(splits.values()))
    if missing and known:  # so that a node with no network says so at once
        dataset_commit(source.repo, source.revision, is_task=True)
    download_all(missing)
    return splits


def fill_mirror(source: HubFolder, mirror: Path, shards: int | None) -> None:
    """Download into a mirror what it lacks. With nothing missing, this makes no network call."""
    place = mirror / source.name
    if (place / _LISTING).exists():
        with suppress(InputError):
            from_mirror(source, mirror, shards)
            return
    entries = _listed(source)
    write_json(place / _LISTING, _Listing(source.revision, _names(source, entries)))
    cache, folder = place / ".downloads", hub_path(source.repo, f"{source.folder}/")
    files = chain.from_iterable(_pinned(source, entries, cache, shards).values())
    targets = {file: place / file.path.removeprefix(folder) for file in files}
    missing = [file for file, target in targets.items() if not is_kept(target)]
    download_all(to_download(missing))
    for file in missing:
        with new_copy(targets[file]) as path:
            Path(str(whole_copy(file))).replace(path)
    for target in targets.values():
        renew_note(target)
    discard(cache)


_GLUE_FILES = (("train", "train.tsv"), ("validation", "dev.tsv"), ("test", "test.tsv"))
_FORMATS: dict[str | None, Format] = {"glue": "tsv", "mmlu": "csv", "squad": "json", None: "json"}


class Original(Struct, frozen=True, forbid_unknown_fields=True):
    """Where a download may lie. Of several folders or choices, the first that is there wins."""

    folders: tuple[str, ...]
    # Each is a split, then its choices of files: globs, with spaces between those read together.
    files: tuple[tuple[str, ...], ...] = _GLUE_FILES
    form: str | None = None  # none: the records are the Hub's already
    headless: tuple[str, ...] = ()  # the columns of the files that have labels and no header


def _places(folders: tuple[str, ...], mirror: Path) -> Iterator[Path]:
    for folder in folders:
        yield mirror / folder
        if Path(folder).parts[:1] == (mirror.name,):  # --data-root names the download itself
            yield mirror.parent / folder


def _matches(place: Path, choices: list[str]) -> list[Path]:
    for globs in choices:
        paths = [path for pattern in globs.split() for path in place.glob(pattern)]
        # `._name` is what macOS adds to an archive.
        if found := [path for path in paths if not path.name.startswith(".")]:
            return sorted(found, key=lambda path: natural(str(path)))
    return []


def _pin(original: Original, split: str, path: Path) -> File:
    """Whatever a file's name tells is kept with it, as its path may resolve to another name."""
    if original.form == "imdb":
        return replace(pin_folder(path), form="imdb", tag=path.name)
    file = replace(pin_local(path, _FORMATS.get(original.form, "text")), form=original.form)
    if original.form == "mmlu" and split != "auxiliary_train":
        return replace(file, tag=path.stem.rpartition("_")[0])
    return file if split == "test" else replace(file, columns=original.headless)


def find_original(
    original: Original, mirror: Path, shards: int | None
) -> tuple[Path, dict[str, list[File]]] | None:
    """The download's folder, and each split's files."""
    places = [place for place in _places(original.folders, mirror) if place.is_dir()]
    for place in places:
        found = {split: _matches(place, choices) for split, *choices in original.files}
        if shards:
            names = [path.name for path in place.iterdir()]
            found = by_split(place, names, shards) or {s: f[:shards] for s, f in found.items()}
        if any(found.values()):
            pinned = {s: [_pin(original, s, path) for path in found[s]] for s in found if found[s]}
            return place, pinned
    if original.form == "wikitext":
        _refuse_tokens(original, mirror)
    return None


def _refuse_tokens(original: Original, mirror: Path) -> None:
    folders = (*original.folders, *(folder.removesuffix("-raw") for folder in original.folders))
    for place in _places(folders, mirror):
        for path in sorted(place.glob("wiki.*.tokens")):
            raise UnreachableError(
                f"{path} is the word-level WikiText, with <unk> for rare words. That is another "
                f"dataset, never taken for the raw one. Unpack {original.folders[0]}-v1.zip in "
                f"{mirror}, or fill it with `prepkit fetch`."
            )
