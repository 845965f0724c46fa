"""URLs among a job's options: which options take one, and keeping their secrets out of a job."""

from dataclasses import replace
from typing import Any, TypeVar

from prepkit.declarations import flag
from prepkit.errors import InputError
from prepkit.job.options import DatasetOptions, Job, Slurm, given_options, split_and_path
from prepkit.recipes import OPTIONS
from prepkit.sources.storage.files import split_paths_and_names
from prepkit.sources.storage.remote import public_url
from prepkit.steps import STEP_OPTIONS

T = TypeVar("T", DatasetOptions, Job)

# These name something on disk or on the Hub. A URL would be taken for a strange local name.
_WITHOUT_URLS = (
    *("dataset", "config", "revision", "name", "map"),
    *("models", "tokenizer", "data_root", "save_dir", "local_dir"),
    *(n for n, option in (OPTIONS | STEP_OPTIONS).items() if option.is_path or option.names_models),
)


def refuse_urls(options: DatasetOptions | Slurm) -> None:
    """Raise InputError if an option that takes only a path or a name has a URL."""
    for name in _WITHOUT_URLS:
        if "://" in str(getattr(options, name, None)):
            raise InputError(
                f"{flag(name)} takes no URL. Only --data and --decontaminate do. Give a path on "
                "this machine, or a name."
            )
    for data in getattr(options, "datasets", None) or []:
        refuse_urls(data)


def _public(path_or_url: str) -> str:
    return public_url(path_or_url) if "://" in path_or_url else path_or_url


def _public_entry(entry: str) -> str:
    split, path = split_and_path(entry)
    return f"{split}={_public(path)}" if split else _public(path)


def with_public_urls(options: T) -> T:
    """Take the password and the query off each URL. They stay in the `Secrets` that are in use."""
    changes: dict[str, Any] = {}
    if options.data:
        changes["data"] = list(map(_public_entry, options.data))
    if benchmarks := given_options(options).get("decontaminate"):
        changes["decontaminate"] = list(map(_public, split_paths_and_names(benchmarks)))
    if isinstance(options, Job) and options.datasets:
        changes["datasets"] = list(map(with_public_urls, options.datasets))
    return replace(options, **changes)
