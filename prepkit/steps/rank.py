"""Each score's rank: the share of the split's other documents that score lower. It is exact.

A score's first 16 bits are its *range*. One group counts within each range, and every group
publishes how many of its documents each range has.
"""

from typing import Any, ClassVar, Self

import numpy as np

from prepkit.kernels.columns import Array, offsets_of
from prepkit.steps.base import Compare, ComparedSlice, Group, Options, StepContext
from prepkit.steps.key_totals import (
    ANSWER,
    ASK,
    QUESTION,
    ROUNDS,
    KeyTotals,
    questions_of,
    totals_of,
)
from prepkit.steps.score import RANK_SUFFIX, scores_in

_RANGE_BITS = 16
_SIGN = np.uint32(1 << 31)


def _ranges_of(keys: Array) -> Array:
    return np.asarray(keys >> np.uint64(_RANGE_BITS) << np.uint64(_RANGE_BITS))


def _counted_below(totals: Array, keys: Array) -> Array:
    return np.asarray(offsets_of(totals["count"])[totals["key"].searchsorted(keys)])


class Rank(Compare, frozen=True, kw_only=True, tag="rank"):
    rounds: ClassVar = ROUNDS
    megabytes_per_second: ClassVar = 1000

    scores: tuple[str, ...]

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        names = tuple(asked.name for asked in scores_in(options))
        return cls(scores=names) if names else None

    @property
    def public(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(name + RANK_SUFFIX for name in self.scores)

    @property
    def columns(self) -> np.dtype[Any]:
        return np.dtype([(name, "<f8") for name in self.public])

    @property
    def reads(self) -> tuple[str, ...]:
        return self.scores

    def _keys(self, slice_: ComparedSlice) -> tuple[Array, Array]:
        """Return its rows, and keys that sort as their scores do, one score after another."""
        rows, columns = slice_.all_selected(*self.scores)
        keys = []
        for number, name in enumerate(self.scores):
            bits = (columns[name] + np.float32(0)).view(np.uint32)  # which makes 0 of -0
            ordered = np.where(bits & _SIGN, ~bits, bits | _SIGN)
            keys.append(ordered.astype(np.uint64) | np.uint64(number << 32))
        return rows, np.concatenate(keys)

    def compare(self, round_name: str, group: Group) -> None:
        exchange = KeyTotals(group, _RANGE_BITS)
        ranges = np.empty(0, QUESTION)
        if round_name == ASK:
            exchange.ask(questions_of(self._keys(slice_)[1]) for slice_ in group.slices())
            for slice_ in group.slices():
                of_slice = questions_of(_ranges_of(self._keys(slice_)[1]))
                ranges = totals_of(np.concatenate([ranges, of_slice]))
            with group.publish("ranges", QUESTION) as writer:
                writer.write(ranges)
            return
        for number in range(group.count):
            ranges = totals_of(np.concatenate([ranges, group.published("ranges", number).read()]))

        def lower(questions: Array, totals: Array) -> Array:
            keys, starts = questions["key"], _ranges_of(questions["key"])
            within = _counted_below(totals, keys) - _counted_below(totals, starts)
            return np.asarray(_counted_below(ranges, starts) + within)

        if round_name == ANSWER:
            exchange.answer(lower)
            return
        documents = int(ranges["count"].sum()) // len(self.scores)
        for slice_, answers_for in exchange.answers():
            rows, keys = self._keys(slice_)
            counts = answers_for(keys).reshape(len(self.scores), len(rows))
            columns = np.empty(len(rows), self.columns)
            for number, name in enumerate(self.public):
                columns[name] = (counts[number] - number * documents) / max(documents - 1, 1)
            slice_.write(rows, columns, {})
