"""Reading one rank's share of the global batches."""

from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from prepkit.errors import InputError
from prepkit.loading.padding import Batch, PendingBatch, as_one_row, keep_documents_apart, pending
from prepkit.loading.sampler import EpochSteps, RowIndices
from prepkit.loading.views.packed import PackedView
from prepkit.loading.views.packed_batches import PackedBatch

# A thread hands several steps over at once. Packed ones may be more, as they come without the
# columns that follow from their ids.
_TOKENS_PER_HANDOVER = 1 << 18
_MAX_STEPS_PER_HANDOVER = 16
_PACKED_BYTES_PER_HANDOVER = 4 << 20
_MAX_PACKED_STEPS_PER_HANDOVER = 64


class RankReader:
    """Reads one rank's rows of each global batch.

    Args:
        filler: Give a row of padding where the last batch has no row for this rank.
        indices: Add each row's `source` and `row` number to its batch.
    """

    def __init__(
        self, steps: EpochSteps, rank: int, world_size: int, *, filler: bool, indices: bool
    ) -> None:
        self._sampler = steps.sampler
        self._rank = rank
        self._world_size = world_size
        self._has_filler = filler
        self._adds_indices = indices

        last_batch_rows = (steps.rows or 0) % steps.batch_size
        needs_filler = filler and 0 < last_batch_rows < world_size
        if needs_filler and steps.sampler.padding.named("score", "class_flags"):
            raise InputError(
                "The last batch has fewer rows than there are ranks, and a regression or "
                "multi-label loss cannot skip a row of padding. Give drop_last=True, or "
                "filler=False."
            )

        views = steps.sampler.views
        widths = {view.seq_len for view in views}
        self._can_join_batches = len(widths) == 1 and all(view.can_join_batches for view in views)
        self._packed_view = None
        tokens = _TOKENS_PER_HANDOVER
        max_steps = _MAX_STEPS_PER_HANDOVER
        if len(views) == 1 and isinstance(views[0], PackedView) and not indices:
            self._packed_view = views[0]
            tokens = _PACKED_BYTES_PER_HANDOVER // views[0].bytes_per_token
            max_steps = _MAX_PACKED_STEPS_PER_HANDOVER
        tokens_per_step = steps.batch_size // world_size * max(widths)
        self.steps_per_handover = min(max(tokens // tokens_per_step, 1), max_steps)

    def _rows_of_rank(self, global_batch: RowIndices) -> RowIndices:
        if self._world_size == 1:
            return global_batch
        rows, spare = divmod(len(global_batch.rows), self._world_size)
        start = self._rank * rows + min(self._rank, spare)
        if self._rank < spare:
            rows += 1
        return global_batch.select(slice(start, start + rows))

    def _filler(self, global_batch: RowIndices) -> tuple[Batch, RowIndices]:
        """Return a batch for a rank that gets no row: one row of padding, or else none."""
        example = self._sampler.read(global_batch.select(slice(1)))
        rows = 1 if self._has_filler else 0
        blank = self._sampler.padding.blank(
            {name: values[:rows] for name, values in example.items()}
        )
        no_index = np.full(rows, -1)
        return blank, RowIndices(no_index, no_index, no_index, no_index)

    def _finish(self, batch: Batch, indices: RowIndices) -> PendingBatch:
        if self._adds_indices:
            batch |= {"source": indices.sources, "row": indices.rows}
        return pending(keep_documents_apart(batch, flatten=self._sampler.flatten))

    def _read_step(self, global_batch: RowIndices) -> PendingBatch:
        indices = self._rows_of_rank(global_batch)
        if not len(indices.rows):
            return self._finish(*self._filler(global_batch))
        return self._finish(self._sampler.read(indices), indices)

    def _packed_batch(self, packed: PackedBatch, wide: bool) -> Batch:
        batch = packed.columns(wide=wide, boundaries=True)
        return as_one_row(batch) if self._sampler.flatten else batch

    def read(self, global_batches: list[RowIndices]) -> list[PendingBatch]:
        """Return this rank's batch for each of some steps.

        On arrays as short as one batch's indices, numpy's cost is that of the call. So where the
        views allow it, the rows of all the steps are read at once, and then divided.
        """
        steps = list(map(self._rows_of_rank, global_batches))
        sizes = [len(step.rows) for step in steps]
        if 0 in sizes or not self._can_join_batches:
            return list(map(self._read_step, global_batches))
        if self._packed_view is not None:
            batches = self._packed_view.read(np.concatenate([step.rows for step in steps]), sizes)
            return [partial(self._packed_batch, packed) for packed in batches]
        if len(steps) == 1:
            return [self._read_step(global_batches[0])]
        joined = self._sampler.read(RowIndices(*map(np.concatenate, zip(*steps, strict=True))))
        ranges = pairwise(accumulate(sizes, initial=0))
        return [
            self._finish({name: values[start:stop] for name, values in joined.items()}, step)
            for step, (start, stop) in zip(steps, ranges, strict=True)
        ]
