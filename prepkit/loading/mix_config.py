"""The arguments of a mixture, which prepared sources and plain iterables share."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

import numpy as np

from prepkit.errors import InputError, unknown
from prepkit.kernels.columns import Array
from prepkit.loading.order import permute_within, random_key
from prepkit.loading.schedule import Interleaving, Schedule

MAX_BLOCK_SIZE = 1 << 16  # a block is ordered whole
_MAX_PASSES = 2**40


@dataclass(frozen=True)
class MixConfig:
    """The arguments of `prepkit.mix`, other than the sources. A loader's state has their names."""

    schedule: Schedule
    by: str
    stop: str
    seed: int
    block_size: int
    rows: int | None
    batch_size: int | None
    tokens: int | None = None
    passes: list[float | None] | None = None  # by source

    def interleaving(self, row_sizes: Array, first_step: int = 0) -> Interleaving:
        """Return the sources' turns. `row_sizes` is what a row of each counts for in its share."""
        if self.batch_size is None and len(self.schedule.steps) > 1:
            raise InputError(
                "A schedule counts training steps, so it needs the rows in a step. Give the "
                "mixture to prepkit.loader, or give mix() batch_size=, for all ranks together."
            )
        return Interleaving(self.schedule, self.batch_size or 1, row_sizes, self.seed, first_step)

    def positions(self, start: int, stop: int, size: int | None, epoch: int) -> Array:
        """Return where in the even interleaving each position reads, once blocks are shuffled."""
        positions = np.arange(start, stop)
        if self.block_size == 1:
            return positions
        tweaks = np.full(len(positions), random_key(self.seed, epoch, "blocks"))
        return permute_within(positions, size, self.block_size, tweaks)


def pass_limits(
    passes: float | Mapping[str, float] | None, names: list[str]
) -> list[float | None] | None:
    """Check the `passes` argument, and return each source's limit, which is None if it has none."""
    if passes is None:
        return None
    by_name = passes if isinstance(passes, Mapping) else dict.fromkeys(names, passes)
    for name, limit in by_name.items():
        if name not in names:
            raise unknown("source in passes:", str(name), names)
        if not (isinstance(limit, Real) and 0 < float(limit) < _MAX_PASSES):
            raise InputError(f"passes must be above 0, not {limit!r}.")
    return [float(by_name[name]) if name in by_name else None for name in names]
