"""`prepkit.loader`: this rank's share of each global batch, and a state that resumes anywhere."""

import logging
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import msgspec

from prepkit.errors import InputError, counted, require_at_least
from prepkit.loading.changes import differences
from prepkit.loading.dataset import IndexedDataset, Tensors
from prepkit.loading.iterable_mixture import IterableMixture
from prepkit.loading.order import Shuffle
from prepkit.loading.origins import RecordOrigin, origins_of
from prepkit.loading.padding import Batch, PendingBatch
from prepkit.loading.prefetch import prefetched
from prepkit.loading.progress import ResumePoint
from prepkit.loading.rank_reader import RankReader
from prepkit.loading.ranks import RankAndSize, require_same_rank, resolve_rank
from prepkit.loading.sampler import EpochSteps, RowIndices

log = logging.getLogger("prepkit")

STATE_VERSION = 1
CHANGED_VERSION = 2  # of a run that has changed, whose state means more than its step
RESIZED_VERSION = 3  # of a run whose seq_len has changed, which an older prepkit would misread


class _HostTransfer:
    """Takes the place of a transfer to a device, for batches of numpy arrays."""

    @staticmethod
    def send(batch: PendingBatch) -> PendingBatch:
        return batch

    @staticmethod
    def receive(batch: PendingBatch) -> Batch:
        return batch(True)


class _EpochStart(NamedTuple):
    """An epoch, and how many steps all the earlier ones had."""

    epoch: int
    steps_before: int


class Loader:
    """An iterable of batches. Each pass is the next epoch, or the rest of the one that was resumed.

    Args:
        reader_for: Makes this rank's reader for an epoch's steps.
        transfer: Has `send`, which a reading thread calls, and `receive`, which the consumer does.
        detected_rank: The rank and world size, if they were detected and not given.
    """

    def __init__(
        self,
        steps: EpochSteps,
        reader_for: Callable[[EpochSteps], RankReader],
        transfer: Any,
        workers: int,
        detected_rank: RankAndSize | None,
    ) -> None:
        reader_for(steps)  # which may refuse them
        self._usual_steps = steps
        self._reader_for = reader_for
        self._transfer = transfer
        self._workers = workers
        self._detected_rank = detected_rank
        self._changed_epochs: dict[int, EpochSteps] = {}  # at most the one that was resumed
        self._known_start = _EpochStart(epoch=0, steps_before=0)
        # These two say which batch is consumed next.
        self._epoch = 0
        self._step = 0
        self._open_pass: object | None = None  # a token for the pass that moves them

    def _steps_of(self, epoch: int) -> EpochSteps:
        return self._changed_epochs.get(epoch, self._usual_steps)

    @property
    def _steps(self) -> EpochSteps:
        return self._steps_of(self._epoch)

    def _go_to(self, epoch: int, step: int = 0) -> None:
        self._epoch = epoch
        self._step = step
        self._open_pass = None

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
            self._go_to(operator.index(epoch))

    def __iter__(self) -> Iterator[Tensors]:
        """Start a pass. It begins with its first batch, so an unused iterator costs nothing."""
        if self._detected_rank:
            require_same_rank(self._detected_rank)
        if self._open_pass and self._steps.count is not None:  # the last one was left early
            self._go_to(self._epoch + 1)
        self._open_pass = object()
        yield from self._batches(self._open_pass, self._epoch, self._step)

    def _batches(self, this_pass: object, epoch: int, first_step: int) -> Iterator[Tensors]:
        steps = self._steps
        step_count = steps.count
        reader = self._reader_for(steps)

        def read_and_send(global_batches: list[RowIndices]) -> list[Any]:
            return list(map(self._transfer.send, reader.read(global_batches)))

        def set_slow(is_slow: bool) -> None:
            for view in steps.sampler.views:
                view.stored.is_slow = is_slow

        sent_batches = prefetched(
            read_and_send,
            steps.from_step(epoch, first_step),
            threads=self._workers,
            items_per_task=reader.steps_per_handover,
            set_slow=set_slow,
        )
        for next_step, batch in enumerate(sent_batches, first_step + 1):
            if self._open_pass is this_pass:
                self._step = next_step
                if next_step == step_count:
                    self._go_to(epoch + 1)
            yield self._transfer.receive(batch)

    def _settings(self) -> dict[str, Any]:
        """Return what decides the global batches, under the names that a state has for it."""
        steps = self._steps
        return {
            "data": steps.sampler.fingerprint[:32],
            "global_batch_size": steps.batch_size,
            "shuffle": steps.shuffle.enabled,
            "seed": steps.shuffle.seed,
            "shuffle_block": steps.shuffle.block,
            "drop_last": steps.drop_last,
            "group_by_length": steps.group_by_length,
        }

    def state_dict(self) -> dict[str, Any]:
        """Return the position, as a few JSON values a source that are the same on every rank.

        Batches that have only been read ahead do not count.
        """
        steps = self._steps
        details = {
            "mix": steps.sampler.settings(),
            "read": steps.progress(self._epoch, self._step),
            "counted": (self._epoch, self._steps_before(self._epoch)),
        }
        version = STATE_VERSION
        if point := steps.sampler.resume_point:
            details["since"] = point
            is_resized = any(progress.before_resize for progress in point.sources.values())
            version = RESIZED_VERSION if is_resized else CHANGED_VERSION
        return {
            "version": version,
            **self._settings(),
            "epoch": self._epoch,
            "step": self._step,
            **msgspec.json.decode(msgspec.json.encode(details)),
        }

    def _steps_before(self, epoch: int) -> int:
        """Return how many steps all the epochs before this one have."""
        known_epoch, steps_before = self._known_start
        usual_count = self._usual_steps.count or 0
        if epoch <= known_epoch:
            return steps_before - (known_epoch - epoch) * usual_count
        known_count = self._steps_of(known_epoch).count or 0
        return steps_before + known_count + (epoch - known_epoch - 1) * usual_count

    def _resume_point_after_changes(
        self, state: Mapping[str, Any], *, allow_changes: bool
    ) -> ResumePoint:
        """Return where the sources go on from another loader's state, or raise why they cannot."""
        settings = self._settings()
        if "read" not in state:
            name = next(name for name, value in settings.items() if state.get(name) != value)
            raise InputError(
                f"Cannot resume: the state has {name}={state.get(name)!r}, and this loader "
                f"{settings[name]!r}. The state does not say where each source was. "
                "Load it into a loader like its own, on the data of that time, and take that "
                "one's state_dict(), which allows changes."
            )
        saved_point = msgspec.convert(state["read"], ResumePoint)
        allowed, refused, point = differences(
            state, saved_point, settings, self._usual_steps.sampler
        )
        if refused:
            raise InputError(f"Cannot resume: {'; '.join(refused)}.")
        changes = "; ".join(allowed) or "the sources are in another order"
        if not allow_changes:
            raise InputError(
                f"Cannot resume: {changes}. To go on all the same, give allow_changes=True."
            )
        log.warning("Going on from step %d with changes: %s.", point.step, changes)
        return point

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
        is_unchanged = all(state.get(name) == value for name, value in self._settings().items())
        try:
            point = msgspec.convert(state.get("since"), ResumePoint | None)
            if not is_unchanged:
                point = self._resume_point_after_changes(state, allow_changes=allow_changes)
            known_start = msgspec.convert(state.get("counted", (0, 0)), _EpochStart)
        except msgspec.ValidationError as error:
            raise InputError(f"Cannot resume: the state is damaged ({error}).") from None
        steps = self._usual_steps
        if point:
            steps = replace(steps, sampler=steps.sampler.resumed_at(point, steps.shuffle))

        epoch = state["epoch"]
        step = state["step"]
        are_counts = all(isinstance(value, int) and value >= 0 for value in (epoch, step))
        is_past_end = are_counts and steps.count is not None and step >= max(steps.count, 1)
        # A change may have shortened the epoch. Without one, a step past its end is a mistake.
        if not are_counts or step < steps.first or (is_past_end and is_unchanged):
            raise InputError(f"Cannot resume: there is no step {step!r} of epoch {epoch!r}.")
        self._reader_for(steps)  # which may refuse them
        self._changed_epochs = {epoch: steps} if point else {}
        self._known_start = known_start
        if is_past_end:
            self._go_to(epoch + 1)
        else:
            self._go_to(epoch, step)

    def origins(self, step: int) -> list[RecordOrigin]:
        """Return every record in the global batch of a step, counted from 0 over all epochs."""
        require_at_least(0, step=step)
        usual_count = self._usual_steps.count
        epoch = self._known_start.epoch if self._changed_epochs or usual_count is None else 0
        steps = self._steps_of(epoch)
        step_in_epoch = step - self._steps_before(epoch)
        if steps.count is not None and step_in_epoch >= steps.count and usual_count:
            later_epochs, step_in_epoch = divmod(step_in_epoch - steps.count, usual_count)
            epoch += 1 + later_epochs
            steps = self._usual_steps
        epoch_lengths_changed = self._steps_before(0) != 0
        is_in_earlier_epoch = step < self._known_start.steps_before
        if step_in_epoch < steps.first or (epoch_lengths_changed and is_in_earlier_epoch):
            raise InputError(
                f"Step {step} was before this run changed. Load a state from that time."
            )
        return origins_of(steps.sampler, next(steps.from_step(epoch, step_in_epoch)))


def _transfer_for(rows: IndexedDataset, device: Any) -> Any:
    if not rows.is_numpy:
        from prepkit.loading.devices import DeviceTransfer

        return DeviceTransfer(device)
    if device is not None:
        raise InputError("Rows loaded with numpy=True stay on the host. Leave device out.")
    return _HostTransfer()


def loader(
    rows: IndexedDataset,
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
    """Batch what `prepkit.load` or `prepkit.mix` returns, with padding to the longest row.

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
    if isinstance(rows, IterableMixture):
        raise rows.refusal("resume or be shared among ranks, so a loader does not take it")
    if not isinstance(rows, IndexedDataset):
        kind = type(rows).__name__
        raise InputError(f"loader takes what prepkit.load or prepkit.mix returns, not a {kind}.")
    require_at_least(1, batch_size=batch_size, global_batch_size=global_batch_size)
    require_at_least(1, shuffle_block=shuffle_block)
    require_at_least(0, workers=workers)
    is_detected = rank is None and world_size is None and group is None
    rank, world_size = resolve_rank(rank, world_size, group)
    size = int(global_batch_size or batch_size * world_size)
    if size % world_size:
        raise InputError(f"global_batch_size {size} does not divide among {world_size} ranks.")
    steps = EpochSteps(
        rows.sampler.for_steps_of(size),
        batch_size=size,
        shuffle=Shuffle(bool(shuffle), int(seed), int(shuffle_block) if shuffle_block else None),
        drop_last=drop_last,
        group_by_length=group_by_length,
    )
    if steps.sampler.size and not steps.count:
        all_rows = counted(steps.sampler.size, "row")
        raise InputError(f"drop_last leaves nothing of {all_rows} in batches of {size}.")
    return Loader(
        steps,
        partial(RankReader, rank=rank, world_size=world_size, filler=filler, indices=indices),
        _transfer_for(rows, device),
        workers,
        detected_rank=(rank, world_size) if is_detected else None,
    )
