"""Which source each position of a mixture draws from, in closed form.

Source i has had floor(W_i(t) + phase_i) rows by time t, where W_i adds up its share. That never
falls, is within one row of W_i however rare the source, and needs no earlier position. The shares
add up to 1, so a time is a position to within one row for each source.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral, Real
from typing import Any

import numpy as np

from prepkit.errors import InputError, unknown
from prepkit.kernels.columns import Array
from prepkit.loading.order import permute

Weights = Mapping[str, float]

# Each maps the fraction of the way from one entry's step to the next to that of their weights.
_CURVES: dict[str, Any] = {
    "step": np.zeros_like,
    "linear": np.asarray,
    "cosine": lambda progress: (1 - np.cos(np.pi * progress)) / 2,
}
# Past this many steps between two entries, neighbouring steps share their weights.
_MAX_INTERVALS = 1 << 14
_NEVER = 1 << 50  # a time


def _shares(weights: Weights, names: Sequence[str], where: str) -> list[float]:
    """Check weights, and scale them to add up to 1. `where` names them in a message."""
    if not isinstance(weights, Mapping):
        raise InputError(f"{where} must map each source's name to a number.")
    for name, weight in weights.items():
        if name not in names:
            raise unknown(f"source in {where}:", str(name), names)
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise InputError(f"In {where}, {name!r} has the weight {weight!r}. Give 0 or more.")
    for name in names:
        if name not in weights:
            raise InputError(f"In {where}, {name!r} has no weight. Give 0 to leave it out.")
    total = math.fsum(weights.values())
    if not total:
        raise InputError(f"In {where}, every weight is 0.")
    return [float(weights[name]) / total for name in names]


@dataclass(frozen=True)
class Schedule:
    """The sources' shares at some training steps, and how they go from one to the next."""

    steps: list[int]
    shares: list[list[float]]
    interpolation: str

    @classmethod
    def of(
        cls,
        names: Sequence[str],
        weights: Weights | None,
        schedule: Mapping[int, Weights] | None,
        interpolation: str,
    ) -> "Schedule":
        """Check these arguments of `prepkit.mix`, and return the schedule that they describe."""
        if interpolation not in _CURVES:
            raise unknown("interpolation", interpolation, _CURVES)
        if (weights is None) == (schedule is None):
            raise InputError("Give a mixture weights= or schedule=, and not both.")
        if schedule is None:
            return cls([0], [_shares(weights or {}, names, "weights")], "step")
        are_steps = all(isinstance(step, Integral) and step >= 0 for step in schedule)
        if not are_steps or 0 not in schedule:
            raise InputError("A schedule's keys are whole training steps, and one of them is 0.")
        steps = sorted(map(int, schedule))
        shares = [_shares(schedule[step], names, f"step {step} of the schedule") for step in steps]
        return cls(steps, shares, interpolation)

    def intervals(self) -> tuple[Array, Array]:
        """Return the steps at which the shares change, and the shares from each of them on."""
        shares = np.array(self.shares)
        first_steps = []
        interval_shares = []
        for entry, (start, stop) in enumerate(pairwise(self.steps)):
            count = 1 if self.interpolation == "step" else min(stop - start, _MAX_INTERVALS)
            edges = np.arange(count + 1) * (stop - start) // count
            middles = (edges[:-1] + edges[1:] - 1) / 2 / (stop - start)
            progress = _CURVES[self.interpolation](middles)[:, None]
            first_steps.append(start + edges[:-1])
            interval_shares.append(shares[entry] * (1 - progress) + shares[entry + 1] * progress)
        first_steps.append(np.array(self.steps[-1:]))
        interval_shares.append(shares[-1:])
        return np.concatenate(first_steps), np.concatenate(interval_shares)


class Interleaving:
    """The turns of a mixture's sources, spread as evenly as their shares allow.

    Args:
        row_sizes: What a row of each source counts for in the schedule: 1, or its mean tokens.
        first_step: The training step at position 0.
    """

    def __init__(
        self,
        schedule: Schedule,
        rows_per_step: int,
        row_sizes: Array,
        seed: int,
        first_step: int = 0,
    ) -> None:
        steps, shares = schedule.intervals()
        first = steps.searchsorted(first_step, "right") - 1
        shares = shares[first:] / row_sizes
        self._source_count = shares.shape[1]
        # For each interval of constant shares: its first time, its shares of the rows, and the
        # rows that are due to each source when it starts.
        self._starts = np.maximum(steps[first:] - first_step, 0) * rows_per_step
        self._shares = shares / shares.sum(axis=1, keepdims=True)
        self._totals = np.zeros_like(shares)
        self._update_totals_after(0)
        # Evenly spread, so that sources of one weight take turns; and on no simple fraction.
        turns = permute(np.arange(self._source_count), self._source_count, seed, epoch=0)
        self._phases = (turns + math.sqrt(0.3)) / self._source_count
        self.end: int | None = None  # the position at which no source is left

    def _update_totals_after(self, interval: int) -> None:
        added = self._shares[interval:-1] * np.diff(self._starts[interval:])[:, None]
        self._totals[interval + 1 :] = self._totals[interval] + np.cumsum(added, axis=0)

    def _interval_at(self, times: Array) -> Array:
        return np.asarray(self._starts.searchsorted(times, "right") - 1)

    def _counts(self, times: Array) -> Array:
        """Return a matrix of how many rows each source has given by each time."""
        intervals = self._interval_at(times)
        elapsed = times - self._starts[intervals]
        due = self._totals[intervals] + self._shares[intervals] * elapsed[:, None]
        return np.asarray(np.floor(due + self._phases), np.int64)

    def _times_of(self, rows: Array) -> Array:
        """Return when each source has given so many rows, or _NEVER, by a binary search."""
        sources = np.arange(self._source_count)
        low = np.zeros(self._source_count, np.int64)
        high = np.full(self._source_count, _NEVER)
        while (low < high).any():
            middle = (low + high) // 2
            intervals = self._interval_at(middle)
            elapsed = middle - self._starts[intervals]
            due = self._totals[intervals, sources] + self._shares[intervals, sources] * elapsed
            is_reached = np.floor(due + self._phases) >= rows
            low = np.where(is_reached, low, np.minimum(middle + 1, high))
            high = np.where(is_reached, middle, high)
        return high

    def _start_interval_at(self, time: int) -> int:
        """Divide the interval that holds a time there, and return the second half's number."""
        old = int(self._starts.searchsorted(time, "right")) - 1
        due = self._totals[old] + self._shares[old] * (time - self._starts[old])
        self._starts = np.insert(self._starts, old + 1, time)
        self._shares = np.insert(self._shares, old + 1, self._shares[old], axis=0)
        self._totals = np.insert(self._totals, old + 1, due, axis=0)
        return old + 1

    def limit(self, max_rows: Array) -> None:
        """Make each source drop out after so many rows. The others then share its weight."""
        limits = max_rows.astype(np.float64)
        while True:
            times = self._times_of(limits)
            time = int(times.min())
            if time >= _NEVER:
                break
            interval = self._start_interval_at(time)
            drops_out = times == time
            limits[drops_out] = np.inf
            self._shares[interval:, drops_out] = 0
            remaining = self._shares[interval:].sum(axis=1, keepdims=True)
            is_over = np.logical_or.accumulate(remaining == 0)
            self._shares[interval:] /= np.where(is_over, np.inf, remaining)
            self._update_totals_after(interval)
        if not self._shares[-1].any():
            self.end = int(self._counts(self._starts[-1:]).sum())

    def forecast(self, positions: Array) -> tuple[Array, Array]:
        """Return each source's share at each position, and its rows so far to within one."""
        return self._shares[self._interval_at(positions)], self._counts(positions)

    def draws(self, start: int, stop: int) -> tuple[Array, Array]:
        """Return each position's source, and how many rows that source gave before it."""
        margin = self._source_count + 2  # each count is within one row of what is due
        counts = self._counts(np.arange(max(start - margin, 0), stop + margin))
        added = np.diff(counts, axis=0)
        ticks, sources = np.nonzero(added)
        rows = added[ticks, sources]  # 1, unless rounding fell just short on the tick before
        earlier_in_tick = np.arange(rows.sum()) - (np.cumsum(rows) - rows).repeat(rows)
        drawn_before = counts[ticks, sources].repeat(rows) + earlier_in_tick
        first_position = counts[0].sum()
        in_range = slice(start - first_position, stop - first_position)
        return sources.repeat(rows)[in_range], drawn_before[in_range]

    def at(self, positions: Array) -> tuple[Array, Array]:
        """Return what `draws` does, for positions in any order that lie near each other."""
        lowest = int(positions.min())
        sources, drawn_before = self.draws(lowest, int(positions.max()) + 1)
        return sources[positions - lowest], drawn_before[positions - lowest]

    def drawn_before(self, position: int) -> Array:
        """Return how many of the first `position` rows each source gives."""
        earlier_time = max(position - self._source_count - 2, 0)
        counts = self._counts(np.array([earlier_time]))[0]
        sources, _ = self.draws(int(counts.sum()), position)
        return np.asarray(counts + np.bincount(sources, minlength=self._source_count))

    def end_of(self, rows: Array, *, of_all: bool) -> int | None:
        """Return the position after which one source, or every one, has given its `rows`.

        A source that the schedule never takes that far is not waited for.
        """
        times = self._times_of(rows)
        reached = times[times < _NEVER]
        if not len(reached):
            return None
        time = reached.max() if of_all else reached.min()
        if time == 0:
            return 0
        start, stop = self._counts(np.array([time - 1, time])).sum(axis=1).tolist()
        sources, drawn_before = self.draws(start, stop)
        last_rows = np.flatnonzero((times[sources] == time) & (drawn_before == rows[sources] - 1))
        last_row = last_rows[-1] if of_all else last_rows[0]
        return int(start + last_row + 1)
