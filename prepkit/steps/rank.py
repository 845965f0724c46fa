"""Each score's rank: the share of the split's other documents that score lower. It is exact.

A score's first 16 bits are its *range*. One group counts within each range, and every group
publishes how many of its documents each range has.
"""

from typing import Any, ClassVar, Self

import numpy as np

from prepkit.kernels.columns import Array, offsets_of
from prepkit.kernels.sorting import sortable_bits
from prepkit.steps.base import Compare, Options
from prepkit.steps.context import StepContext
from prepkit.steps.groups import ComparedSlice, SliceGroup
from prepkit.steps.key_totals import ANSWER, ASK, QUERY, ROUNDS, KeyTotals, queries_of, totals_of
from prepkit.steps.score import RANK_SUFFIX, scores_in

_RANGE_BITS = 16
_SCORE_BITS = 32  # of a key. Above them is the score's number among the step's scores


def _ranges_of(keys: Array) -> Array:
    """Return the first key of each key's range."""
    return np.asarray((keys >> np.uint64(_RANGE_BITS)) << np.uint64(_RANGE_BITS))


def _counted_below(totals: Array, keys: Array) -> Array:
    """Return, for each key, the sum of the counts of all lower keys in `totals`."""
    return np.asarray(offsets_of(totals["count"])[totals["key"].searchsorted(keys)])


class Rank(Compare, frozen=True, kw_only=True, tag="rank"):
    """Adds the column NAME_rank, from 0 to 1, for each NAME of --score."""

    rounds: ClassVar = ROUNDS
    megabytes_per_second: ClassVar = 1000

    scores: tuple[str, ...]

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        names = tuple(score.name for score in scores_in(options))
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
        """Return the selected rows, and keys that sort as their scores do, score after score."""
        rows, columns = slice_.all_selected(*self.scores)
        keys = []
        for number, name in enumerate(self.scores):
            bits = sortable_bits(columns[name]).astype(np.uint64)
            keys.append(bits | np.uint64(number << _SCORE_BITS))
        return rows, np.concatenate(keys)

    def _publish_ranges(self, group: SliceGroup) -> None:
        """Publish how many of the group's scores are in each range."""
        ranges = np.empty(0, QUERY)
        for slice_ in group.slices():
            _, keys = self._keys(slice_)
            ranges = totals_of(np.concatenate([ranges, queries_of(_ranges_of(keys))]))
        with group.publish("ranges", QUERY) as writer:
            writer.write(ranges)

    def _write_ranks(self, exchange: KeyTotals, documents: int) -> None:
        for slice_, answers_for in exchange.answers():
            rows, keys = self._keys(slice_)
            lower_keys = answers_for(keys).reshape(len(self.scores), len(rows))
            columns = np.empty(len(rows), self.columns)
            for number, name in enumerate(self.public):
                # All the keys of the earlier scores are lower too.
                lower_documents = lower_keys[number] - number * documents
                columns[name] = lower_documents / max(documents - 1, 1)
            slice_.write(rows, columns, notes={})

    def compare(self, round_name: str, group: SliceGroup) -> None:
        exchange = KeyTotals(group, shared_bits=_RANGE_BITS)
        if round_name == ASK:
            exchange.send(queries_of(self._keys(slice_)[1]) for slice_ in group.slices())
            self._publish_ranges(group)
            return
        ranges = np.empty(0, QUERY)
        for number in range(group.count):
            ranges = totals_of(np.concatenate([ranges, group.published("ranges", number).read()]))

        def count_lower_keys(queries: Array, totals: Array) -> Array:
            starts = _ranges_of(queries["key"])
            in_same_range = _counted_below(totals, queries["key"]) - _counted_below(totals, starts)
            return np.asarray(_counted_below(ranges, starts) + in_same_range)

        if round_name == ANSWER:
            exchange.answer(count_lower_keys)
        else:
            self._write_ranks(exchange, documents=int(ranges["count"].sum()) // len(self.scores))
