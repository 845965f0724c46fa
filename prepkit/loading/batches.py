"""`prepkit.loader`: this rank's share of each global batch, and a state that resumes anywhere."""

import logging
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import msgspec
import numpy as np

from prepkit.errors import InputError, require_at_least
from prepkit.loading.changes import differences
from prepkit.loading.dataset import Indexed, Tensors
from prepkit.loading.feed import RowIndices, Steps
from prepkit.loading.mixture import Streams
from prepkit.loading.order import Shuffle
from prepkit.loading.origins import Origin, origins_of
from prepkit.loading.padding import Batch, PendingBatch, as_one_row, keep_documents_apart, pending
from prepkit.loading.prefetch import prefetched
from prepkit.loading.progress import ResumePoint
from prepkit.loading.ranks import Place, place, require_same_place
from prepkit.loading.views.packed import PackedView
from prepkit.loading.views.packed_batches import PackedRows

log = logging.getLogger("prepkit")

# The state of a run that has changed has a version of its own, as it means more than its step.
# So has one whose seq_len has changed, which an earlier release would misread.
STATE_VERSION, CHANGED_VERSION, RESIZED_VERSION = 1, 2, 3
_TOKENS_PER_HANDOVER = 1 << 18


class _HostTransfer:
    @staticmethod
    def send(batch: PendingBatch) -> PendingBatch:
        return batch

    @staticmethod
    def receive(batch: PendingBatch) -> Batch:
        return batch(True)


class RankReader:
    """Reads one rank's rows of a global batch."""

    def __init__(self, steps: Steps, rank: int, ranks: int, *, filler: bool, indices: bool) -> None:
        self._feed, self._rank, self.ranks = steps.feed, rank, ranks
        self._filler, self._indices = filler, indices
        views = steps.feed.views
        has_one_width = len({view.seq_len for view in views}) == 1
        self._can_join_batches = has_one_width and all(view.can_join_batches for view in views)
        self._packed_view = None
        if len(views) == 1 and isinstance(views[0], PackedView) and not indices:
            self._packed_view = views[0]
        tokens_per_step = steps.batch_size // ranks * max(view.seq_len for view in views)
        # Packed rows are handed over without the columns that follow from their ids.
        tokens = 2 * _TOKENS_PER_HANDOVER if self._packed_view else _TOKENS_PER_HANDOVER
        self.steps_per_handover = min(max(tokens // tokens_per_step, 1), 16)
        needs_filler = filler and 0 < (steps.rows or 0) % steps.batch_size < ranks
        if needs_filler and steps.feed.padding.named("score", "class_flags"):
            raise InputError(
                "The last batch has fewer rows than there are ranks, and a regression or "
                "multi-label loss cannot skip a row of padding. Give drop_last=True, or "
                "filler=False."
            )

    def _without_rows(self, picks: RowIndices) -> tuple[Batch, RowIndices]:
        batch, rows = self._feed.read(picks.at(slice(1))), int(self._filler)
        none = np.full(rows, -1)
        blank = self._feed.padding.blank({name: values[:rows] for name, values in batch.items()})
        return blank, RowIndices(none, none, none, none)

    def _rows_of_rank(self, global_batch: RowIndices) -> RowIndices:
        if self.ranks == 1:
            return global_batch
        rows, spare = divmod(len(global_batch.rows), self.ranks)
        start = self._rank * rows + min(self._rank, spare)
        if self._rank < spare:
            rows += 1
        return global_batch.at(slice(start, start + rows))

    def _finish(self, batch: Batch, indices: RowIndices) -> PendingBatch:
        if self._indices:
            batch |= {"source": indices.sources, "row": indices.rows}
        return pending(keep_documents_apart(batch, flatten=self._feed.flatten))

    def _read_step(self, global_batch: RowIndices) -> PendingBatch:
        indices = self._rows_of_rank(global_batch)
        if not len(indices.rows):
            return self._finish(*self._without_rows(global_batch))
        return self._finish(self._feed.read(indices), indices)

    def _packed_batch(self, rows: PackedRows, start: int, stop: int, wide: bool) -> Batch:
        batch = rows.batch(start, stop, wide=wide, boundaries=True)
        return as_one_row(batch) if self._feed.flatten else batch

    def read(self, global_batches: list[RowIndices]) -> list[PendingBatch]:
        """Return this rank's batch for each of some steps.

        On arrays as short as one batch's indices, numpy's cost is that of the call. So where the
        views allow it, the rows of all the steps are read at once, and then divided.
        """
        steps = list(map(self._rows_of_rank, global_batches))
        sizes = [len(step.rows) for step in steps]
        if 0 in sizes or not self._can_join_batches:
            return list(map(self._read_step, global_batches))
        ranges = pairwise(accumulate(sizes, initial=0))
        if self._packed_view:
            rows = self._packed_view.read(np.concatenate([step.rows for step in steps]))
            return [partial(self._packed_batch, rows, start, stop) for start, stop in ranges]
        if len(steps) == 1:
            return [self._read_step(global_batches[0])]
        joined = self._feed.read(RowIndices(*map(np.concatenate, zip(*steps, strict=True))))
        return [
            self._finish({name: values[start:stop] for name, values in joined.items()}, step)
            for step, (start, stop) in zip(steps, ranges, strict=True)
        ]


class Loader:
    """Each pass is the next epoch, or the rest of the one that was resumed."""

    def __init__(
        self,
        steps: Steps,
        share_of: Callable[[Steps], RankReader],
        transfer: Any,
        workers: int,
        found_place: Place | None,
    ) -> None:
        self._plain = steps
        self._share_of = share_of
        self._transfer = transfer
        self._workers = workers
        self._found_place = found_place  # unless its rank was given
        self._changed: tuple[int, Steps] | None = None  # the epoch in which the run has changed
        self._counted = 0, 0  # an epoch, and the steps before it
        share_of(steps)  # which may refuse
        self._epoch = self._step = 0  # of the next batch to be consumed
        self._open_pass: object | None = None

    def _steps_of(self, epoch: int) -> Steps:
        return self._changed[1] if self._changed and self._changed[0] == epoch else self._plain

    @property
    def _steps(self) -> Steps:
        return self._steps_of(self._epoch)

    def __len__(self) -> int:
        if self._steps.count is None:
            raise TypeError("This mixture has no end, so its loader has no length.")
        return self._steps.count

    @property
    def epoch(self) -> int:
        """The epoch under way, or the one that the next pass belongs to."""
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch. A position just resumed within it is kept."""
        if epoch != self._epoch or self._open_pass:
            self._epoch, self._step, self._open_pass = operator.index(epoch), 0, None

    def __iter__(self) -> Iterator[Tensors]:
        """A pass begins with its first batch, so an iterator that is thrown away costs nothing."""
        if self._found_place:
            require_same_place(self._found_place)
        if self._open_pass and self._steps.count is not None:  # the last one was left early
            self._epoch, self._step = self._epoch + 1, 0
        self._open_pass = object()
        yield from self._batches(self._open_pass, self._epoch, self._step)

    def _batches(self, this_pass: object, epoch: int, first: int) -> Iterator[Tensors]:
        steps, last, share = self._steps, self._steps.count, self._share_of(self._steps)
        run = share.steps_per_handover

        def send(global_batches: list[RowIndices]) -> list[Any]:
            return list(map(self._transfer.send, share.read(global_batches)))

        def set_slow(is_slow: bool) -> None:
            for view in steps.feed.views:
                view.stored.is_slow = is_slow

        sent = prefetched(send, steps.since(epoch, first), self._workers, run, set_slow)
        for step, batch in enumerate(sent, first + 1):
            if self._open_pass is this_pass:
                self._step = step
                if step == last:
                    self._epoch, self._step, self._open_pass = epoch + 1, 0, None
            yield self._transfer.receive(batch)

    def _settings(self) -> dict[str, Any]:
        steps = self._steps
        return {
            "version": STATE_VERSION,
            "data": steps.feed.fingerprint[:32],
            "global_batch_size": steps.batch_size,
            "shuffle": steps.shuffle.enabled,
            "seed": steps.shuffle.seed,
            "shuffle_block": steps.shuffle.block,
            "drop_last": steps.drop_last,
            "group_by_length": steps.group_by_length,
        }

    def state_dict(self) -> dict[str, Any]:
        """A few JSON values a source, the same on every rank. Prefetched batches do not count."""
        steps, place = self._steps, {"epoch": self._epoch, "step": self._step}
        more = {"mix": steps.feed.settings(), "read": steps.progress(self._epoch, self._step)}
        more["counted"] = self._epoch, self._steps_before(self._epoch)
        if steps.feed.since:
            is_resized = any(progress.earlier for progress in steps.feed.since.sources.values())
            version = RESIZED_VERSION if is_resized else CHANGED_VERSION
            more |= {"since": steps.feed.since, "version": version}
        return self._settings() | place | dict(msgspec.json.decode(msgspec.json.encode(more)))

    def _steps_before(self, epoch: int) -> int:
        counted, before = self._counted
        if epoch <= counted:
            return before - (counted - epoch) * (self._plain.count or 0)
        return (
            before
            + (self._steps_of(counted).count or 0)
            + (epoch - counted - 1) * (self._plain.count or 0)
        )

    def _changes(self, state: Mapping[str, Any], *, are_allowed: bool) -> ResumePoint:
        """Where the sources go on. Raises InputError unless they can."""
        if "read" not in state:
            ours = self._settings()
            name = next(
                name for name in ours if name != "version" and state.get(name) != ours[name]
            )
            raise InputError(
                f"Cannot resume: the state has {name}={state.get(name)!r}, and this loader "
                f"{ours[name]!r}. The state does not say where each source was. "
                "Load it into a loader like its own, on the data of that time, and take that "
                "one's state_dict(), which allows changes."
            )
        read = msgspec.convert(state["read"], ResumePoint)
        allowed, refused, since = differences(state, read, self._settings(), self._plain.feed)
        if refused:
            raise InputError(f"Cannot resume: {'; '.join(refused)}.")
        told = "; ".join(allowed) or "the sources are in another order"
        if not are_allowed:
            raise InputError(
                f"Cannot resume: {told}. To go on all the same, give allow_changes=True."
            )
        log.warning("Going on from step %d with changes: %s.", since.step, told)
        return since

    def load_state_dict(self, state: Mapping[str, Any], *, allow_changes: bool = False) -> None:
        """Go on from a state, which may come from any world size.

        With `allow_changes`, also under other weights, sources, global batch or `seq_len`, and on
        a source that has grown. Each source goes on where it was.
        """
        if not isinstance(state, Mapping) or not state.keys() >= {"version", "epoch", "step"}:
            raise InputError("This is not the state_dict() of a prepkit loader.")
        versions = (CHANGED_VERSION, RESIZED_VERSION) if "since" in state else (STATE_VERSION,)
        if state["version"] not in versions:
            raise InputError(
                f"Cannot resume: the state has version={state['version']!r}. Upgrade prepkit."
            )
        epoch, step, ours = state["epoch"], state["step"], self._settings()
        is_same = all(state.get(name) == ours[name] for name in ours if name != "version")
        try:
            since = msgspec.convert(state.get("since"), ResumePoint | None)
            since = since if is_same else self._changes(state, are_allowed=allow_changes)
            counted = msgspec.convert(state.get("counted", (0, 0)), tuple[int, int])
        except msgspec.ValidationError as error:
            raise InputError(f"Cannot resume: the state is damaged ({error}).") from None
        steps = self._plain
        if since:
            steps = replace(steps, feed=steps.feed.going_on(since, steps.shuffle))
        is_counts = all(isinstance(value, int) and value >= 0 for value in (epoch, step))
        is_over = is_counts and steps.count is not None and step >= max(steps.count, 1)
        if not is_counts or step < steps.first or (is_over and is_same):
            raise InputError(f"Cannot resume: there is no step {step!r} of epoch {epoch!r}.")
        self._share_of(steps)
        self._changed, self._counted = (epoch, steps) if since else None, counted
        self._epoch, self._step = (epoch + 1, 0) if is_over else (epoch, step)
        self._open_pass = None

    def origins(self, step: int) -> list[Origin]:
        """Every record in the global batch of a step, which counts from 0 over all epochs."""
        require_at_least(0, step=step)
        epoch = self._counted[0] if self._changed or self._plain.count is None else 0
        within, own = step - self._steps_before(epoch), self._steps_of(epoch)
        if own.count is not None and within >= own.count and self._plain.count:
            later, within = divmod(within - own.count, self._plain.count)
            epoch, own = epoch + 1 + later, self._plain
        if within < own.first or step < self._steps_before(self._counted[0]) * (
            self._steps_before(0) != 0
        ):
            raise InputError(
                f"Step {step} was before this run changed. Load a state from that time."
            )
        return origins_of(own.feed, next(own.since(epoch, within)))


def _transfer(rows: Indexed, device: Any) -> Any:
    if not rows.is_numpy:
        from prepkit.loading.devices import DeviceTransfer

        return DeviceTransfer(device)
    if device is not None:
        raise InputError("Rows loaded with numpy=True stay on the host. Leave device out.")
    return _HostTransfer()


def loader(
    rows: Indexed,
    batch_size: int = 32,
    shuffle: bool = True,
    seed: int = 0,
    rank: int | None = None,
    world_size: int | None = None,
    device: Any = None,
    *,
    group: Any = None,
    global_batch_size: int | None = None,
    drop_last: bool = False,
    filler: bool = True,
    group_by_length: bool = False,
    shuffle_block: int | None = None,
    indices: bool = False,
    workers: int = 1,
) -> Loader:
    """Batches of what `prepkit.load` or `prepkit.mix` returns, padded to their longest row.

    Args:
        batch_size: Rows for each rank.
        rank: With `world_size`. Default: the data-parallel rank of Megatron, accelerate,
            torch.distributed or torchrun; or srun's, where its tasks train together.
        group: The data-parallel process group or mesh, in place of `rank` and `world_size`.
        device: Where the batches arrive.
        global_batch_size: Rows for all ranks together, in place of `batch_size`.
        drop_last: Leave out a last batch that is short.
        filler: A rank that the last batch has no row for gets a row of padding; else no row.
        group_by_length: Put rows of like length into one batch.
        shuffle_block: Shuffle blocks of this many neighbouring rows, to keep reads sequential.
        indices: Add each row's `source` and `row` number to the batch; -1 for the filler.
        workers: Threads that read ahead. Where storage is slow, up to 32 do.
    """
    if isinstance(rows, Streams):
        raise rows.refusal("resume or be shared among ranks, so a loader does not take it")
    if not isinstance(rows, Indexed):
        kind = type(rows).__name__
        raise InputError(f"loader takes what prepkit.load or prepkit.mix returns, not a {kind}.")
    require_at_least(1, batch_size=batch_size, global_batch_size=global_batch_size)
    require_at_least(1, shuffle_block=shuffle_block)
    require_at_least(0, workers=workers)
    is_found = rank is None and world_size is None and group is None
    rank, world_size = place(rank, world_size, group)
    size = int(global_batch_size or batch_size * world_size)
    if size % world_size:
        raise InputError(f"global_batch_size {size} does not divide among {world_size} ranks.")
    order = Shuffle(bool(shuffle), int(seed), shuffle_block and int(shuffle_block))
    steps = Steps(rows.feed.for_steps_of(size), size, order, drop_last, group_by_length)
    if steps.feed.size and not steps.count:
        raise InputError(
            f"drop_last leaves nothing of {steps.feed.size} rows in batches of {size}."
        )
    share_of = partial(RankReader, rank=rank, ranks=world_size, filler=filler, indices=indices)
    return Loader(
        steps, share_of, _transfer(rows, device), workers, (rank, world_size) if is_found else None
    )
