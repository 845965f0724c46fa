"""URLs among a job's options: which options take one, and keeping their secrets out of a job."""

from dataclasses import replace
from typing import Any, TypeVar

from prepkit.errors import InputError
from prepkit.job.options import Data, Job, Slurm, flag, split_and_path
from prepkit.recipes import OPTIONS
from prepkit.sources.storage.remote import public_url

T = TypeVar("T", Data, Job)

# These name something on disk or on the Hub. A URL would be taken for a strange local name.
_WITHOUT_URLS = (
    *("dataset", "config", "revision", "name", "against", "map", "map_file"),
    *("models", "tokenizer", "data_root", "save_dir", "local_dir"),
    *(name for name, option in OPTIONS.items() if option.is_path),
)


def refuse_urls(options: Data | Slurm) -> None:
    for name in _WITHOUT_URLS:
        if "://" in str(getattr(options, name, None)):
            raise InputError(
                f"{flag(name)} takes no URL. Only --data and --decontaminate do. Give a path on "
                "this machine, or a name."
            )
    for data in getattr(options, "datasets", None) or []:
        refuse_urls(data)


def split_places(entries: list[str] | None) -> list[str]:
    """Split A,B into names, paths and URLs. A comma inside a URL is part of it."""
    places = []
    for entry in entries or []:
        pieces = list[str]()
        for piece in entry.split(","):
            if pieces and "://" in pieces[-1] and "://" not in piece:
                pieces[-1] += f",{piece}"
            else:
                pieces.append(piece)
        places += [piece.strip() for piece in pieces if piece.strip()]
    return list(dict.fromkeys(places))


def _public(place: str) -> str:
    return public_url(place) if "://" in place else place


def _public_entry(entry: str) -> str:
    split, place = split_and_path(entry)
    return f"{split}={_public(place)}" if split else _public(place)


def with_public_urls(options: T) -> T:
    """Take the password and the query off each URL. They stay in the `Secrets` that are in use."""
    changes: dict[str, Any] = {}
    if options.data:
        changes["data"] = list(map(_public_entry, options.data))
    if options.decontaminate:
        changes["decontaminate"] = list(map(_public, split_places(options.decontaminate)))
    if isinstance(options, Job) and options.datasets:
        changes["datasets"] = list(map(with_public_urls, options.datasets))
    return replace(options, **changes)
