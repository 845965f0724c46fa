"""Any Hub dataset, and `datasets` objects, as files that jobs can read.

`datasets` decides which files make a config's splits. It does so in a process of its own
(`python -m` on this module) with caches on local disk, where its locks cannot hang.
"""

import json
import logging
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
from msgspec import Struct
from msgspec.structs import replace

from prepkit.errors import InputError, UnreachableError, explain
from prepkit.sources.records import File, OnHub
from prepkit.sources.storage.cards import Card, card_of
from prepkit.sources.storage.downloads import file_cache, hub_path
from prepkit.sources.storage.files import FormatChoice, pin, pin_local
from prepkit.starting import python_running
from prepkit.store.commit import read_json, temporary_folder, write_json
from prepkit.store.copies import is_downloaded, new_copy
from prepkit.store.digest import checksum, digest
from prepkit.store.hub import RepoEntry, dataset_commit, list_dataset, private_caches, read_file

log = logging.getLogger("prepkit")

_CARDS = ("README.md", ".huggingface.yaml", "dataset_infos.json")  # they name the configs
_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class _ConfigListing(Struct, frozen=True):
    """A config's files at one commit, as the cache stores them."""

    commit: str
    splits: dict[str, list[RepoEntry]]
    card: Card


class _ConfigFiles(Struct, frozen=True):
    """The answer of `datasets`: the paths of each split's files, and how to read them."""

    splits: dict[str, list[str]]
    card: Card


class HubDataset(NamedTuple):
    """A dataset's pinned files by split. One in a folder or a mirror has no commit."""

    files: dict[str, list[File]]
    commit: str | None
    card: Card


def _resolve(folder: Path, name: str, config: str | None) -> _ConfigFiles:
    """Ask `datasets`, in a process of its own, which files of a folder make a config."""
    with tempfile.TemporaryDirectory(prefix="prepkit-") as local:
        result = subprocess.run(
            [*python_running(__name__), json.dumps([str(folder.resolve()), config])],
            stdout=subprocess.PIPE,
            env=os.environ | private_caches(Path(local)) | {"HF_HUB_OFFLINE": "1"},
            check=False,
        )
    answer = json.loads(result.stdout.splitlines()[-1]) if result.stdout else "no answer"
    if not isinstance(answer, dict) and any(folder.rglob("*.zip")):
        raise InputError(
            f"The dataset {name} is in zip archives, which prepkit does not open. Open it with "
            "datasets.load_dataset, and give the result to prepkit.prepare(data=...); or unpack "
            "it, and give the folder to --data."
        )
    if not isinstance(answer, dict):
        # The folder may be a temporary one, which would mean nothing to the user.
        cause = f" {answer}".replace(f" {folder}", f" {name}")
        raise InputError(f"Cannot find the files of the dataset {name}:{cause}")
    return msgspec.convert(answer, _ConfigFiles)


def _list(repo: str, commit: str, config: str | None) -> _ConfigListing:
    """List a repository once, and have `datasets` choose among empty files of the same names."""
    entries = {entry.path: entry for entry in list_dataset(repo, commit)}
    with tempfile.TemporaryDirectory(prefix="prepkit-") as local:
        folder = Path(local, repo.rpartition("/")[2]).resolve()
        folder.mkdir()
        for name in entries:
            path = (folder / name).resolve()
            if not path.is_relative_to(folder):
                raise InputError(f"The dataset {repo} points outside its repository: {name}")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            if name in _CARDS:
                path.write_bytes(read_file(repo, "dataset", commit, name))
        resolved = _resolve(folder, repo, config)
    splits: dict[str, list[RepoEntry]] = {}
    for split, paths in resolved.splits.items():
        names = [path.removeprefix(f"{folder}/") for path in paths]
        for name in names:
            if name not in entries:
                raise InputError(f"The dataset {repo} points outside its repository: {name}")
        splits[split] = [entries[name] for name in names]
    return _ConfigListing(commit, splits, resolved.card)


def _listing(
    repo: str, config: str | None, revision: str | None, downloads: Path
) -> _ConfigListing:
    """Return a config's files, from the cache if the commit is the same or the Hub is down."""
    path = downloads / "listings" / f"{digest(repo, config, revision)[:32]}.json"
    earlier = read_json(path, _ConfigListing)
    try:
        commit = dataset_commit(repo, revision)
    except UnreachableError:
        if earlier is None:
            raise
        log.warning("The Hub cannot be reached, so %s is taken as it was last downloaded.", repo)
        return earlier
    if earlier and earlier.commit == commit:
        return earlier
    listing = _list(repo, commit, config)
    write_json(path, listing, indent=-1)
    return listing


def pin_entry(entry: RepoEntry, on_hub: OnHub, format_choice: FormatChoice = None) -> File:
    """Pin a file of the Hub by the hash of its content, or else by its commit."""
    stamp = entry.content if _HASH.fullmatch(entry.content) else on_hub.commit
    file = pin(hub_path(on_hub.repo, entry.path), (entry.size, stamp), format_choice)
    return replace(file, hub=on_hub)


def hub_dataset(
    name: str,
    config: str | None,
    revision: str | None,
    format_choice: FormatChoice,
    *,
    downloads: Path,
    mirror: Path | None,
    streams: bool,
) -> HubDataset:
    """Find each split's files in a folder, in a mirror or on the Hub."""
    folders = [Path(name), mirror / name] if mirror else [Path(name)]
    for folder in folders:
        if folder.is_dir():
            resolved = _resolve(folder, name, config)
            files = {
                split: [pin_local(Path(path), format_choice) for path in paths]
                for split, paths in resolved.splits.items()
            }
            return HubDataset(files, None, resolved.card)
    listing = _listing(name, config, revision, downloads)
    on_hub = OnHub(name, listing.commit, None if streams else str(file_cache(downloads)))
    files = {
        split: [pin_entry(entry, on_hub, format_choice) for entry in entries]
        for split, entries in listing.splits.items()
    }
    return HubDataset(files, listing.commit, listing.card)


def save_object(dataset: Any, downloads: Path) -> Path:
    """Write a `datasets.Dataset` to shared storage, under a name that its content decides."""
    if not hasattr(dataset, "__len__"):
        raise InputError("A streaming dataset cannot be shared among jobs. Name its files.")
    schema = dataset.features.arrow_schema
    with temporary_folder(downloads / "objects" / "new") as folder:
        path = folder / "data.arrow"
        with pa.ipc.new_file(str(path), schema) as writer:
            for table in dataset.with_format("arrow").iter(batch_size=1000):
                writer.write_table(table.combine_chunks().cast(schema))
        target = folder.with_name(f"{checksum(path)[:32]}.arrow")
        if not is_downloaded(target):  # one that is there keeps its time, and so its parts
            with new_copy(target) as copy:
                path.replace(copy)
    return target


def _main() -> None:
    """Print a config's files as JSON, or else the error as a JSON string."""
    from datasets import load_dataset_builder

    path, config = json.loads(sys.argv[1])
    try:
        builder = load_dataset_builder(path, config)
        splits = {str(split): list(names) for split, names in builder.config.data_files.items()}
        print(json.dumps(msgspec.to_builtins(_ConfigFiles(splits, card_of(builder)))))
    except Exception as error:
        print(json.dumps(explain(error)))


if __name__ == "__main__":
    _main()
