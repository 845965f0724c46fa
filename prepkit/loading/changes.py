"""What differs between a loader's state and a loader, and where each source then goes on."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from prepkit.loading.order import Shuffle
from prepkit.loading.progress import ResumePoint, SourceContent, SourceProgress, saved_options
from prepkit.loading.resizing import resized
from prepkit.loading.sampler import RowSampler
from prepkit.loading.views import View

# The order of every pass depends on these.
_FIXED_SETTINGS = ("shuffle", "seed", "shuffle_block")
_CHANGEABLE_SETTINGS = ("global_batch_size", "drop_last", "group_by_length")


class Differences(NamedTuple):
    """The changes that a run can and cannot go on with, in words, and where it would go on."""

    allowed: list[str]
    refused: list[str]
    resume_point: ResumePoint


def _described(name: str) -> str:
    return f"the source {name!r}" if name else "the data"


def _saved_name(name: str, view: View, saved: dict[str, SourceProgress]) -> str | None:
    """Return the name that a source has in the state, or None if it is new.

    A dataset that is read alone has the name "", so it is recognised by its content.
    """
    if name in saved:
        return name
    for saved_name, progress in saved.items():
        is_either_unnamed = not name or not saved_name
        if is_either_unnamed and progress.content.is_start_of(view):
            return saved_name
    return None


def _compare_source(
    name: str, saved: SourceProgress, view: View, shuffle: Shuffle, changes: Differences
) -> SourceProgress:
    """Add to `changes` how a source's options and rows differ, and return where it goes on."""
    old = saved.content.options
    new = saved_options(view)
    for option in old | new:
        if option != "seq_len" and new.get(option) != old.get(option):
            changes.refused.append(
                f"{_described(name)} was loaded with {option}={old.get(option)!r}, and now has "
                f"{new.get(option)!r}, which makes other data of it"
            )
    if old["seq_len"] == new["seq_len"]:
        return _compare_rows(name, saved, view, changes)
    changes.allowed.append(
        f"the seq_len of {_described(name)} was {old['seq_len']}, and is {new['seq_len']}"
    )
    old_view = view.with_seq_len(old["seq_len"]) if view.joins_rows else view
    progress = _compare_rows(name, saved, old_view, changes)
    return progress if changes.refused else resized(progress, view, shuffle)


def _compare_rows(
    name: str, saved: SourceProgress, view: View, changes: Differences
) -> SourceProgress:
    """Add to `changes` how a source's stored rows differ, and return where it goes on."""
    old = saved.content
    new = SourceContent.of(view)
    if old.fingerprint == new.fingerprint or changes.refused:
        return replace(saved, content=new)
    if not old.is_start_of(view):
        changes.refused.append(
            f"{_described(name)} is other data than it was, and not the same with more at its end. "
            f"To open what it was, give load version={old.version!r}"
        )
        return saved
    if view.options.shuffle_documents:
        changes.refused.append(
            f"{_described(name)} has changed, so shuffle_documents gives it another order. Open "
            f"what it was, with load version={old.version!r}, and mix the new files in as a source"
        )
        return saved
    changes.allowed.append(
        f"{_described(name)} has grown from {old.documents:,} to {new.documents:,} stored rows"
    )
    return saved.grown(view) if new.documents > old.documents else replace(saved, content=new)


def differences(
    state: Mapping[str, Any],
    saved_point: ResumePoint,
    settings: dict[str, Any],
    sampler: RowSampler,
) -> Differences:
    """Compare a saved state with a new loader.

    Args:
        saved_point: How far the state's sources had been read.
        settings: The new loader's arguments, under the names that a state has for them.
        sampler: The new loader's sampler, as it starts an epoch.
    """
    sources = dict(saved_point.sources)  # one that is removed is remembered, and may come back
    changes = Differences([], [], replace(saved_point, sources=sources))
    for name in _FIXED_SETTINGS + _CHANGEABLE_SETTINGS:
        if state.get(name) != settings[name]:
            messages = changes.refused if name in _FIXED_SETTINGS else changes.allowed
            messages.append(
                f"the state has {name}={state.get(name)!r}, and this loader {settings[name]!r}"
            )

    old_mix = dict(state.get("mix", {}))
    unmatched_names = set(old_mix.pop("sources", [""]))
    shuffle = Shuffle(settings["shuffle"], settings["seed"], settings["shuffle_block"])
    for source, (name, view) in enumerate(zip(sampler.names, sampler.views, strict=True)):
        saved_name = _saved_name(name, view, sources)
        if saved_name is None:
            sources[name] = sampler.progress_at_start(source, state["epoch"])
            if not name:
                changes.refused.append("the data is other data than any source of the state")
        else:
            sources[name] = _compare_source(name, sources.pop(saved_name), view, shuffle, changes)
        if saved_name in unmatched_names:
            unmatched_names.remove(saved_name)
        else:
            changes.allowed.append(f"{_described(name)} is added")
    changes.allowed.extend(f"{_described(name)} is removed" for name in sorted(unmatched_names))

    new_mix = sampler.settings()
    for name, old_value in old_mix.items():
        if name not in new_mix or new_mix[name] == old_value:
            continue
        if name == "schedule":  # a state has only its hash
            changes.allowed.append("the weights or their schedule differ")
        else:
            changes.allowed.append(f"{name} was {old_value!r}, and is {new_mix[name]!r}")
    return changes
