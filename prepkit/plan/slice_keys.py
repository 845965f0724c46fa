"""The keys that name a slice's records, its rewritten documents and its folder in the cache."""

from collections.abc import Iterable
from typing import NamedTuple

from prepkit.plan.lanes import NAME_LENGTH
from prepkit.sources.records import Slice
from prepkit.steps.base import Rewrite, Step
from prepkit.store.keys import key_of
from prepkit.store.manifest import BUILD_VERSION


class Salts(NamedTuple):
    """What gives a slice new keys after an edit that names, sizes and times do not show."""

    source: str  # for edits to the slice's own files
    rewrites: str  # for edits to the files that its rewrites have read


NO_SALTS = Salts("", "")


def source_key(slice_: Slice, salts: Salts) -> str:
    """Return the key of a slice's records, as they are read from its files."""
    return key_of("read", BUILD_VERSION, slice_.identity(), salts)


def slice_folder_name(
    key: str, slice_: Slice, freshness: list[str], rebuild_salts: list[str]
) -> str:
    """Return the name of the folder for what steps store for the slice with this source key.

    The name also changes with what only *may* mean other records, such as a file's change time. A
    part's receipt can tell whether it does, but a cached file is simply made again.
    """
    folder_key = key_of("folder", key, slice_.change_times(), freshness, rebuild_salts)
    return folder_key[:NAME_LENGTH]


def rewrite_keys(steps: Iterable[Step]) -> list[str]:
    """Return the key of each rewrite's result, which rests on that of the rewrite before it."""
    keys: list[str] = []
    for step in steps:
        if isinstance(step, Rewrite):
            keys.append(step.key(keys[-1:]))
    return keys


def freshness_of(steps: Iterable[Step]) -> list[str]:
    """Return, for each rewrite, what may change its result though its key stays the same."""
    return [step.freshness for step in steps if isinstance(step, Rewrite)]
