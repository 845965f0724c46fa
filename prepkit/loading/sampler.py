"""Which rows a loader reads: a function of the data, the seed and the global batch size.

A *position* counts the rows that an epoch has given, of all sources together. In an epoch in which
the run has changed, it counts from that change.
"""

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
from prepkit.loading.progress import (
    PassOrder,
    ResumePoint,
    SourceContent,
    SourceProgress,
    rows_and_keys,
)
from prepkit.loading.resizing import view_for
from prepkit.loading.views import View

STEPS_PER_GROUP = 64  # length grouping sorts the rows of this many steps
_ORDER_BATCH_SIZE = 1 << 14  # rows whose order is worked out at once


class RowIndices(NamedTuple):
    """Some rows to read. Each array has one value for each row."""

    sources: Array  # the number of its view
    rows: Array  # its index in that view
    keys: Array  # what seeds its noise
    cursors: Array  # how far into its source's passes it lies

    def select(self, which: Array | slice) -> "RowIndices":
        sources, rows, keys, cursors = self
        return RowIndices(sources[which], rows[which], keys[which], cursors[which])


class RowSampler:
    """Chooses and reads the rows of one view, in order or shuffled. A subclass mixes several."""

    names: Sequence[str] = ("",)  # of the sources; one that is read alone has none
    block_size = 1  # positions within which the sources' turns are shuffled

    def __init__(self, views: Sequence[View], fingerprint: str, *, flatten: bool) -> None:
        self.views = views
        self.fingerprint = fingerprint
        self.flatten = flatten
        self.padding = views[0].padding
        self.resume_point: ResumePoint | None = None
        self._loaded_views = views

    def for_steps_of(self, rows: int) -> "RowSampler":
        """Return this sampler for training steps of so many rows."""
        return self

    def resumed_at(self, point: ResumePoint, shuffle: Shuffle) -> Self:
        """Return this sampler for the rest of an epoch in which the run changed."""
        resumed = copy(self)
        for cached in ("size", "interleaving"):
            vars(resumed).pop(cached, None)
        resumed.views = [
            view_for(point.sources[name], view, shuffle)
            for name, view in zip(self.names, self._loaded_views, strict=True)
        ]
        resumed.resume_point = point
        return resumed

    def mix_arguments(self) -> dict[str, Any] | None:
        """Return the arguments of `prepkit.mix`, or None if this is no mixture."""
        return None

    def settings(self) -> dict[str, Any]:
        """Return what decides the sources' turns, for a message that says what has changed."""
        return {}

    def pass_order(self, source: int, epoch: int) -> PassOrder:
        """Return what seeds the order of a source's passes in an epoch."""
        return 0, epoch, None

    @cached_property
    def _contents(self) -> list[SourceContent]:
        return list(map(SourceContent.of, self.views))

    def progress_at_start(self, source: int, epoch: int) -> SourceProgress:
        """Return how far a source had been read at position 0."""
        if self.resume_point:
            return self.resume_point.sources[self.names[source]]
        order = self.pass_order(source, epoch)
        return SourceProgress(self._contents[source], order, size=len(self.views[source]))

    def drawn_at_start(self, source: int) -> int:
        """Return how many rows a source had given in this epoch before position 0."""
        if self.resume_point is None:
            return 0
        return self.resume_point.sources[self.names[source]].drawn

    @cached_property
    def size(self) -> int | None:
        """The rows in an epoch, or in the rest of it. It is None where there is no end."""
        rows = len(self.views[0])
        if self.resume_point is None:
            return rows
        progress = self.resume_point.sources[self.names[0]]
        return rows * (progress.passes + 1) - progress.drawn

    def turns(self, start: int, stop: int, epoch: int) -> tuple[Array, Array]:
        """Return each position's source, and how many rows that source gave before it."""
        return np.zeros(stop - start, np.int64), np.arange(start, stop)

    def drawn_before(self, position: int) -> Array:
        """Return how many rows each source gave before `position`, which must start a block."""
        return np.array([position])

    def indices_between(self, start: int, stop: int, epoch: int, shuffle: Shuffle) -> RowIndices:
        """Return each position's row, and the key that seeds its noise."""
        sources, cursors = self.turns(start, stop, epoch)
        rows = np.empty(len(cursors), np.int64)
        keys = np.empty(len(cursors), np.uint64)
        for source in np.bincount(sources).nonzero()[0].tolist():
            view = self.views[source]
            order = self.pass_order(source, epoch)
            (turns,) = (sources == source).nonzero()
            if self.resume_point:
                progress = self.progress_at_start(source, epoch)
                cursors[turns] = progress.cursors(cursors[turns])
                rows[turns], keys[turns] = progress.rows_at(view, cursors[turns], order, shuffle)
            else:
                passes, positions = np.divmod(cursors[turns], len(view))
                rows[turns], keys[turns] = rows_and_keys(
                    view, order, passes, positions, len(view), shuffle
                )
        return RowIndices(sources, rows, keys, cursors)

    def _by_source(self, indices: RowIndices) -> list[tuple[View, Array]]:
        """Return each view that has some of these rows, and which of them it has."""
        return [
            (self.views[source], (indices.sources == source).nonzero()[0])
            for source in sorted(set(indices.sources.tolist()))
        ]

    def lengths(self, indices: RowIndices) -> Array:
        lengths = np.empty(len(indices.rows), np.int64)
        for view, turns in self._by_source(indices):
            lengths[turns] = view.lengths(indices.rows[turns])
        return lengths

    def read(self, indices: RowIndices) -> Batch:
        if len(self.views) == 1:
            return self.views[0].batch(indices.rows, indices.keys)
        groups = self._by_source(indices)
        batches = [view.batch(indices.rows[turns], indices.keys[turns]) for view, turns in groups]
        return self.padding.merge(batches, [turns for _, turns in groups])


@dataclass(frozen=True)
class EpochSteps:
    """The global batches of an epoch."""

    sampler: RowSampler
    batch_size: int  # of all ranks together
    shuffle: Shuffle
    drop_last: bool
    group_by_length: bool

    @property
    def rows(self) -> int | None:
        """How many rows the steps hold, or None where there is no end."""
        size = self.sampler.size
        if size and self.drop_last:
            return size - size % self.batch_size
        return size

    @property
    def first(self) -> int:
        """The step that positions count from."""
        return self.sampler.resume_point.step if self.sampler.resume_point else 0

    @property
    def count(self) -> int | None:
        """How many steps the whole epoch has, or None where there is no end."""
        if self.rows is None:
            return None
        return self.first + len(range(0, self.rows, self.batch_size))

    def _grouped_by_length(self, indices: RowIndices, epoch: int, group: int) -> RowIndices:
        """Return a group's rows in an order that gives each batch rows of like length."""
        order = np.argsort(-self.sampler.lengths(indices), kind="stable")
        full_batches = len(order) // self.batch_size
        if self.shuffle.enabled:  # or every group would run from long to short
            tweaks = np.full(full_batches, group + 1, np.uint64)
            moved = permute(np.arange(full_batches), full_batches, self.shuffle.seed, epoch, tweaks)
            batches = order[: full_batches * self.batch_size].reshape(-1, self.batch_size)
            batches[:] = batches[moved]
        return indices.select(order)

    def from_step(self, epoch: int, step: int) -> Iterator[RowIndices]:
        """Yield each global batch from `step` to the epoch's end. Earlier ones cost nothing."""
        size = self.batch_size
        end = self.rows
        first_position = (step - self.first) * size
        group_steps = STEPS_PER_GROUP if self.group_by_length else max(_ORDER_BATCH_SIZE // size, 1)
        group_rows = group_steps * size
        for group in count(first_position // group_rows):
            start = group * group_rows
            stop = start + group_rows if end is None else min(start + group_rows, end)
            if start >= stop:
                return
            indices = self.sampler.indices_between(start, stop, epoch, self.shuffle)
            if self.group_by_length:
                indices = self._grouped_by_length(indices, epoch, group)
            for offset in range(max(first_position - start, 0), stop - start, size):
                yield indices.select(slice(offset, offset + size))

    def progress(self, epoch: int, step: int) -> ResumePoint:
        """Return how far each source has been read before a step."""
        sampler = self.sampler
        steps_done = step - self.first
        settled_steps = steps_done
        if self.group_by_length:  # a group's rows are sorted together, so go back to its start
            settled_steps -= steps_done % STEPS_PER_GROUP
        settled_rows = settled_steps * self.batch_size
        block_start = settled_rows - settled_rows % sampler.block_size

        # From the block's start on, rows were not read in their sources' order. So list them.
        unsettled_steps = self.from_step(epoch, self.first + settled_steps)
        listed = list(islice(unsettled_steps, steps_done - settled_steps))
        if block_start < settled_rows:
            listed.append(sampler.indices_between(block_start, settled_rows, epoch, self.shuffle))
        empty = np.empty(0, np.int64)
        sources = np.concatenate([empty, *(indices.sources for indices in listed)])
        cursors = np.concatenate([empty, *(indices.cursors for indices in listed)])

        earlier = sampler.resume_point or ResumePoint.at_start()
        by_name = dict(earlier.sources)
        tokens = earlier.tokens
        for source, drawn in enumerate(sampler.drawn_before(block_start).tolist()):
            view = sampler.views[source]
            listed_cursors = cursors[sources == source]
            by_name[sampler.names[source]] = sampler.progress_at_start(source, epoch).after(
                drawn, listed_cursors, sampler.pass_order(source, epoch)
            )
            tokens += (drawn + len(listed_cursors)) * view.stored.info.tokens // max(len(view), 1)
        return ResumePoint(step, earlier.rows + steps_done * self.batch_size, tokens, by_name)
