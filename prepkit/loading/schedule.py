"""Which source each position of a mixture draws from, in closed form.

Source i has had floor(W_i(t) + phase_i) rows by time t, where W_i adds up its share. That never
falls, is within one row of W_i however rare the source, and needs no earlier position.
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

_CURVES: dict[str, Any] = {
    "step": np.zeros_like,
    "linear": np.asarray,
    "cosine": lambda progress: (1 - np.cos(np.pi * progress)) / 2,
}
# Past this many steps between two entries, neighbouring steps share their weights.
_PIECES = 1 << 14
_LAST_TIME = 1 << 50


def _shares(weights: Weights, names: Sequence[str], where: str) -> list[float]:
    if not isinstance(weights, Mapping):
        raise InputError(f"{where} must map each source's name to a number.")
    for name, weight in weights.items():
        if name not in names:
            raise unknown(f"source in {where}:", str(name), names)
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise InputError(f"In {where}, {name!r} has the weight {weight!r}. Give 0 or more.")
    if missing := [name for name in names if name not in weights]:
        raise InputError(f"In {where}, {missing[0]!r} has no weight. Give 0 to leave it out.")
    if not (total := math.fsum(weights.values())):
        raise InputError(f"In {where}, every weight is 0.")
    return [float(weights[name]) / total for name in names]


@dataclass(frozen=True)
class Schedule:
    """Shares at some training steps, and how they go from one to the next."""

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
        if interpolation not in _CURVES:
            raise unknown("interpolation", interpolation, _CURVES)
        if (weights is None) == (schedule is None):
            raise InputError("Give a mixture weights= or schedule=, and not both.")
        if schedule is None:
            return cls([0], [_shares(weights or {}, names, "weights")], "step")
        if 0 not in schedule or not all(isinstance(s, Integral) and s >= 0 for s in schedule):
            raise InputError("A schedule's keys are whole training steps, and one of them is 0.")
        steps = sorted(map(int, schedule))
        shares = [_shares(schedule[step], names, f"step {step} of the schedule") for step in steps]
        return cls(steps, shares, interpolation)

    def pieces(self) -> tuple[Array, Array]:
        """The steps at which the shares change, and the shares from each on."""
        shares, firsts, values = np.array(self.shares), [], []
        for at, (start, stop) in enumerate(pairwise(self.steps)):
            count = 1 if self.interpolation == "step" else min(stop - start, _PIECES)
            edges = np.arange(count + 1) * (stop - start) // count
            middles = (edges[:-1] + edges[1:] - 1) / 2 / (stop - start)
            progress = _CURVES[self.interpolation](middles)[:, None]
            firsts.append(start + edges[:-1])
            values.append(shares[at] * (1 - progress) + shares[at + 1] * progress)
        return np.concatenate([*firsts, self.steps[-1:]]), np.concatenate([*values, shares[-1:]])


class Interleaving:
    def __init__(
        self, schedule: Schedule, rows_a_step: int, row_sizes: Array, seed: int, first_step: int = 0
    ) -> None:
        """The schedule's shares are of rows that weigh `row_sizes`: 1, or their mean tokens."""
        steps, shares = schedule.pieces()
        first = steps.searchsorted(first_step, "right") - 1
        shares = shares[first:] / row_sizes
        self._starts = np.maximum(steps[first:] - first_step, 0) * rows_a_step
        self._shares = shares / shares.sum(axis=1, keepdims=True)
        self.sources = shares.shape[1]
        self._totals = np.zeros_like(shares)
        self._add_up(0)
        # Evenly spread, so that sources of one weight take turns; and on no simple fraction.
        turns = permute(np.arange(self.sources), self.sources, seed, 0)
        self._phases = (turns + math.sqrt(0.3)) / self.sources
        self.end: int | None = None  # where no source is left

    def _add_up(self, piece: int) -> None:
        added = self._shares[piece:-1] * np.diff(self._starts[piece:])[:, None]
        self._totals[piece + 1 :] = self._totals[piece] + np.cumsum(added, axis=0)

    def _times_of(self, rows: Array) -> Array:
        """For each source: when it has given so many rows, or _LAST_TIME."""
        low, high = np.zeros(self.sources, np.int64), np.full(self.sources, _LAST_TIME)
        sources = np.arange(self.sources)
        while (low < high).any():
            piece = self._starts.searchsorted(middle := (low + high) // 2, "right") - 1
            due = self._totals[piece, sources] + self._shares[piece, sources] * (
                middle - self._starts[piece]
            )
            is_there = np.floor(due + self._phases) >= rows
            low, high = (
                np.where(is_there, low, np.minimum(middle + 1, high)),
                np.where(is_there, middle, high),
            )
        return high

    def limit(self, most_rows: Array) -> None:
        """Each source drops out once it has given so many rows, and the others share its weight."""
        waiting = most_rows.astype(np.float64)
        while (time := int((times := self._times_of(waiting)).min())) < _LAST_TIME:
            piece = int(self._starts.searchsorted(time, "right"))
            due = self._totals[piece - 1] + self._shares[piece - 1] * (
                time - self._starts[piece - 1]
            )
            self._starts = np.insert(self._starts, piece, time)
            self._shares = np.insert(self._shares, piece, self._shares[piece - 1], axis=0)
            self._totals = np.insert(self._totals, piece, due, axis=0)
            waiting[times == time], self._shares[piece:, times == time] = np.inf, 0
            left = self._shares[piece:].sum(axis=1, keepdims=True)
            is_over = np.logical_or.accumulate(left == 0)
            self._shares[piece:] /= np.where(is_over, np.inf, left)
            self._add_up(piece)
        if not self._shares[-1].any():
            self.end = int(self._counts(self._starts[-1:]).sum())

    def _counts(self, times: Array) -> Array:
        piece = np.searchsorted(self._starts, times, "right") - 1
        due = self._totals[piece] + self._shares[piece] * (times - self._starts[piece])[:, None]
        return np.asarray(np.floor(due + self._phases), np.int64)

    def outlook(self, times: Array) -> tuple[Array, Array]:
        """At each of these positions, to within a row a source: its share, and its rows so far."""
        return self._shares[np.searchsorted(self._starts, times, "right") - 1], self._counts(times)

    def draws(self, start: int, stop: int) -> tuple[Array, Array]:
        """For each position: its source, and how many rows that source gave before it."""
        margin = self.sources + 2  # each count is within one row of what is due
        counts = self._counts(np.arange(max(start - margin, 0), stop + margin))
        added = np.diff(counts, axis=0)
        ticks, sources = np.nonzero(added)
        times = added[ticks, sources]  # 1, unless rounding fell just short on the tick before
        again = np.arange(times.sum()) - (np.cumsum(times) - times).repeat(times)
        wanted = slice(start - counts[0].sum(), stop - counts[0].sum())
        return sources.repeat(times)[wanted], (counts[ticks, sources].repeat(times) + again)[wanted]

    def at(self, positions: Array) -> tuple[Array, Array]:
        """`draws`, for positions that lie near each other, in any order."""
        low = int(positions.min())
        sources, before = self.draws(low, int(positions.max()) + 1)
        return sources[positions - low], before[positions - low]

    def drawn_before(self, position: int) -> Array:
        """Each source's rows among the first `position`."""
        counts = self._counts(np.array([max(position - self.sources - 2, 0)]))[0]
        sources, _ = self.draws(int(counts.sum()), position)
        return np.asarray(counts + np.bincount(sources, minlength=self.sources))

    def end_of(self, rows: Array, *, of_all: bool) -> int | None:
        """The position after which one source, or every one, has given its `rows`.

        A source that the schedule never takes that far is not waited for.
        """
        times = self._times_of(rows)
        if not len(reached := times[times < _LAST_TIME]):
            return None
        if not (time := reached.max() if of_all else reached.min()):
            return 0
        start, stop = self._counts(np.array([time - 1, time])).sum(axis=1).tolist()
        sources, before = self.draws(start, stop)
        lasts = np.flatnonzero((times[sources] == time) & (before == rows[sources] - 1))
        return int(start + lasts[-1 if of_all else 0] + 1)
