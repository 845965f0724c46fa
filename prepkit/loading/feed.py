"""Which rows a loader reads: a function of the data, the seed and the global batch size."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from typing import Any, NamedTuple, Self

import numpy as np

from prepkit.kernels.columns import Array
from prepkit.loading.order import Shuffle, permute
from prepkit.loading.padding import Batch
from prepkit.loading.progress import Content, Order, Progress, ResumePoint, rows_at
from prepkit.loading.resizing import view_for
from prepkit.loading.views import View


class RowIndices(NamedTuple):
    """Rows to read: each one's view, its index there, the key of its noise, and its cursor."""

    sources: Array
    rows: Array
    keys: Array
    cursors: Array

    def at(self, places: Array | slice) -> "RowIndices":
        sources, rows, keys, cursors = self
        return RowIndices(sources[places], rows[places], keys[places], cursors[places])


class RowSampler:
    """One view, in order or shuffled. Positions count from the run's last change."""

    names: Sequence[str] = ("",)
    block_size = 1  # positions within which the sources' turns are shuffled

    def __init__(self, views: Sequence[View], fingerprint: str, *, flatten: bool) -> None:
        self.views, self.fingerprint, self.flatten = views, fingerprint, flatten
        self.padding, self._own_views = views[0].padding, views
        self.since: ResumePoint | None = None

    def for_steps_of(self, rows: int) -> "RowSampler":
        """This feed, where a training step takes that many rows."""
        return self

    def going_on(self, since: ResumePoint, shuffle: Shuffle) -> Self:
        """This feed for the rest of an epoch in which the run changed."""
        other = copy(self)
        for name in ("size", "interleaving"):
            vars(other).pop(name, None)
        pairs = zip(self.names, self._own_views, strict=True)
        other.views = [view_for(since.sources[name], view, shuffle) for name, view in pairs]
        other.since = since
        return other

    def mix_arguments(self) -> dict[str, Any] | None:
        return None

    def settings(self) -> dict[str, Any]:
        """What decides the sources' turns, for a message that says what has changed."""
        return {}

    def order(self, source: int, epoch: int) -> Order:
        return 0, epoch, None

    @cached_property
    def contents(self) -> list[Content]:
        return list(map(Content.of, self.views))

    def start(self, source: int, epoch: int) -> Progress:
        if self.since:
            return self.since.sources[self.names[source]]
        return Progress(self.contents[source], self.order(source, epoch), len(self.views[source]))

    def drawn(self, source: int) -> int:
        return self.since.sources[self.names[source]].drawn if self.since else 0

    @cached_property
    def size(self) -> int | None:
        """Rows in an epoch, or in the rest of it; None where there is no end."""
        rows = len(self.views[0])
        return rows * (self.start(0, 0).passes + 1) - self.drawn(0) if self.since else rows

    def turns(self, start: int, stop: int, epoch: int) -> tuple[Array, Array]:
        """For each position: its source, and how many rows that source gave before it."""
        return np.zeros(stop - start, np.int64), np.arange(start, stop)

    def drawn_before(self, position: int) -> Array:
        """By source, at the start of a block."""
        return np.array([position])

    def picks(self, start: int, stop: int, epoch: int, shuffle: Shuffle) -> RowIndices:
        sources, cursors = self.turns(start, stop, epoch)
        rows, keys = np.empty(len(cursors), np.int64), np.empty(len(cursors), np.uint64)
        for source in np.bincount(sources).nonzero()[0].tolist():
            view, order = self.views[source], self.order(source, epoch)
            (mine,) = (sources == source).nonzero()
            if not self.since:
                passes, places = np.divmod(cursors[mine], len(view))
                rows[mine], keys[mine] = rows_at(view, order, passes, places, len(view), shuffle)
                continue
            own = self.start(source, epoch)
            cursors[mine] = own.cursors(cursors[mine])
            # A cursor is below 0 where the unread tokens were packed into more rows than all are.
            passes, places = np.divmod(np.maximum(cursors[mine], 0), own.size)
            found, noise = rows_at(view, order, passes + own.passes, places, own.size, shuffle)
            first = passes == 0
            found[first], noise[first] = own.rows_under_way(view, cursors[mine][first], shuffle)
            rows[mine], keys[mine] = found, noise
        return RowIndices(sources, rows, keys, cursors)

    def _by_source(self, picks: RowIndices) -> list[tuple[View, Array]]:
        sources = sorted(set(picks.sources.tolist()))
        return [(self.views[source], (picks.sources == source).nonzero()[0]) for source in sources]

    def lengths(self, picks: RowIndices) -> Array:
        lengths = np.empty(len(picks.rows), np.int64)
        for view, places in self._by_source(picks):
            lengths[places] = view.lengths(picks.rows[places])
        return lengths

    def read(self, picks: RowIndices) -> Batch:
        if len(self.views) == 1:
            return self.views[0].batch(picks.rows, picks.keys)
        groups = self._by_source(picks)
        batches = [view.batch(picks.rows[at], picks.keys[at]) for view, at in groups]
        return self.padding.merge(batches, [places for _, places in groups])


STEPS_PER_GROUP = 64  # length grouping sorts the rows of this many steps
_ORDER_BATCH_SIZE = 1 << 14


@dataclass(frozen=True)
class Steps:
    """The global batches of an epoch."""

    feed: RowSampler
    batch_size: int  # of all ranks together
    shuffle: Shuffle
    drop_last: bool
    group_by_length: bool

    @property
    def rows(self) -> int | None:
        size = self.feed.size
        return size - size % self.batch_size if size and self.drop_last else size

    @property
    def first(self) -> int:
        """The step that the feed's positions count from."""
        return self.feed.since.step if self.feed.since else 0

    @property
    def count(self) -> int | None:
        return None if self.rows is None else self.first - (-self.rows // self.batch_size)

    def _grouped(self, picks: RowIndices, epoch: int, group: int) -> RowIndices:
        order = np.argsort(-self.feed.lengths(picks), kind="stable")
        whole = len(order) // self.batch_size
        if self.shuffle.enabled:  # or every group would run from long to short
            tweaks = np.full(whole, group + 1, np.uint64)
            moved = permute(np.arange(whole), whole, self.shuffle.seed, epoch, tweaks)
            batches = order[: whole * self.batch_size].reshape(whole, self.batch_size)
            batches[:] = batches[moved]
        return picks.at(order)

    def since(self, epoch: int, step: int) -> Iterator[RowIndices]:
        """Each global batch from `step` to the epoch's end. Earlier ones cost nothing."""
        size, rows, step = self.batch_size, self.rows, step - self.first
        span = STEPS_PER_GROUP if self.group_by_length else max(_ORDER_BATCH_SIZE // size, 1)
        for group in count(step // span):
            start, stop = group * span * size, (group + 1) * span * size
            stop = stop if rows is None else min(stop, rows)
            if start >= stop:
                return
            picks = self.feed.picks(start, stop, epoch, self.shuffle)
            if self.group_by_length:
                picks = self._grouped(picks, epoch, group)
            for at in range(max(step * size - start, 0), stop - start, size):
                yield picks.at(slice(at, at + size))

    def progress(self, epoch: int, step: int) -> ResumePoint:
        """How far each source has been read before a step."""
        feed, size, done = self.feed, self.batch_size, step - self.first
        whole = done - done % STEPS_PER_GROUP * self.group_by_length  # steps, before any such group
        start = whole * size - whole * size % feed.block_size
        picks = list(islice(self.since(epoch, self.first + whole), done - whole))
        picks += (
            [feed.picks(start, whole * size, epoch, self.shuffle)] if start < whole * size else []
        )
        nothing = [np.empty(0, np.int64)]
        sources = np.concatenate(nothing + [own.sources for own in picks])
        cursors = np.concatenate(nothing + [own.cursors for own in picks])
        earlier = feed.since or ResumePoint(0, 0, 0, {})
        found, tokens = dict(earlier.sources), earlier.tokens
        for source, draws in enumerate(feed.drawn_before(start).tolist()):
            own, more, view = (
                feed.start(source, epoch),
                cursors[sources == source],
                feed.views[source],
            )
            found[feed.names[source]] = own.after(draws, more, feed.order(source, epoch))
            tokens += (draws + len(more)) * view.stored.info.tokens // max(len(view), 1)
        return ResumePoint(step, earlier.rows + done * size, tokens, found)
