"""What differs between a loader's state and a loader, and where each source then goes on."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from prepkit.loading.feed import RowSampler
from prepkit.loading.order import Shuffle
from prepkit.loading.progress import Content, Progress, ResumePoint
from prepkit.loading.resizing import resized
from prepkit.loading.views import View

# The order of every pass depends on these.
_FIXED = ("shuffle", "seed", "shuffle_block")
_FREE = ("global_batch_size", "drop_last", "group_by_length")


class Differences(NamedTuple):
    allowed: list[str]
    refused: list[str]
    since: ResumePoint


def _called(name: str) -> str:
    return f"the source {name!r}" if name else "the data"


def _earlier(name: str, feed: RowSampler, source: int, known: dict[str, Progress]) -> str | None:
    """The name that a source had. A dataset that is read alone has none, so its content tells."""
    if name in known:
        return name
    others = (
        n for n in known if (not n or not name) and known[n].content.is_start_of(feed.views[source])
    )
    return next(others, None)


def _compare_source(
    name: str, old: Progress, view: View, shuffle: Shuffle, found: Differences
) -> Progress:
    was, now = old.content.options, view.options.stated() | {"layout": view.manifest.layout}
    for option in was | now:
        if option != "seq_len" and now.get(option) != was.get(option):
            found.refused.append(
                f"{_called(name)} was loaded with {option}={was.get(option)!r}, and now has "
                f"{now.get(option)!r}, which makes other data of it"
            )
    if was["seq_len"] == now["seq_len"]:
        return _compare_rows(name, old, view, found)
    found.allowed.append(
        f"the seq_len of {_called(name)} was {was['seq_len']}, and is {now['seq_len']}"
    )
    old_view = view.with_seq_len(was["seq_len"]) if view.joins_rows else view
    progress = _compare_rows(name, old, old_view, found)
    return progress if found.refused else resized(progress, view, shuffle)


def _compare_rows(name: str, old: Progress, view: View, found: Differences) -> Progress:
    was, now = old.content, Content.of(view)
    if was.fingerprint == now.fingerprint or found.refused:
        return replace(old, content=now)
    if was.is_start_of(view) and view.options.shuffle_documents:
        found.refused.append(
            f"{_called(name)} has changed, so shuffle_documents gives it another order. Open what "
            f"it was, with load version={was.version!r}, and mix the new files in as a source"
        )
        return old
    if was.is_start_of(view):
        found.allowed.append(
            f"{_called(name)} has grown from {was.documents:,} to {now.documents:,} stored rows"
        )
        return old.grown(view) if now.documents > was.documents else replace(old, content=now)
    found.refused.append(
        f"{_called(name)} is other data than it was, and not the same with more at its end. "
        f"To open what it was, give load version={was.version!r}"
    )
    return old


def differences(
    state: Mapping[str, Any], read: ResumePoint, settings: dict[str, Any], feed: RowSampler
) -> Differences:
    """`feed` is the new loader's, as it starts an epoch."""
    known = dict(read.sources)  # one that has been removed is remembered, and may come back
    found = Differences([], [], replace(read, sources=known))
    for name in (name for name in _FIXED + _FREE if state.get(name) != settings[name]):
        told = f"the state has {name}={state.get(name)!r}, and this loader {settings[name]!r}"
        (found.refused if name in _FIXED else found.allowed).append(told)
    was, now = dict(state.get("mix", {})), feed.settings()
    shuffle = Shuffle(*(settings[name] for name in _FIXED))
    active = set(was.pop("sources", [""]))
    for source, name in enumerate(feed.names):
        if (old := _earlier(name, feed, source, known)) is None:
            known[name] = feed.start(source, state["epoch"])
            if not name:
                found.refused.append("the data is other data than any source of the state")
        else:
            known[name] = _compare_source(name, known.pop(old), feed.views[source], shuffle, found)
        if old not in active:
            found.allowed.append(f"{_called(name)} is added")
        active.discard(str(old))
    found.allowed.extend(f"{_called(name)} is removed" for name in sorted(active))
    for name in (name for name in was if name in now and was[name] != now[name]):
        told = f"{name} was {was[name]!r}, and is {now[name]!r}"
        found.allowed.append("the weights or their schedule differ" if name == "schedule" else told)
    return found
