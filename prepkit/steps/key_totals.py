"""Adding up by key over all slices, in the three rounds of a Compare.

Each slice sends a query for each of its distinct keys. The group that a key is hashed to adds up
that key's queries, and answers each. A key that a million documents have is therefore sent only
once for each slice.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from math import ceil

import numpy as np

from prepkit.kernels.columns import Array
from prepkit.kernels.sorting import starts_of_runs
from prepkit.kernels.words import mix_bits
from prepkit.steps.groups import ComparedSlice, SliceGroup
from prepkit.store.spill import Spill

ASK = "ask"
ANSWER = "answer"
WRITE = "write"
ROUNDS = (ASK, ANSWER, WRITE)
# `asker` packs a group, a slice of it and the key's rank there, so a lower one is earlier in the
# data. `note` is for the step's own use.
QUERY = np.dtype([("key", "<u8"), ("count", "<i8"), ("asker", "<i8"), ("note", "<u8")])
_ANSWER = np.dtype([("asker", "<i8"), ("value", "<i8")])
_GROUP_SHIFT = 48
_SLICE_SHIFT = 32
_SLICE_MASK = 0xFFFF
_ROWS_PER_BUCKET = 1 << 20

# It is given some queries and the totals of their keys, and returns a number for each query.
AnswerFunction = Callable[[Array, Array], Array]


def queries_of(keys: Array, counts: Array | int = 1, notes: Array | int = 0) -> Array:
    """Return a row of QUERY for each key."""
    queries = np.zeros(len(keys), QUERY)
    queries["key"] = keys
    queries["count"] = counts
    queries["note"] = notes
    return queries


def totals_of(queries: Array) -> Array:
    """Return each key's first query, sorted by key, with the sum of all that key's counts."""
    order = np.argsort(queries["key"], kind="stable")
    firsts = np.flatnonzero(starts_of_runs(queries["key"][order]))
    totals: Array = queries.take(order[firsts])
    if len(totals):
        totals["count"] = np.add.reduceat(queries["count"][order], firsts)
    return totals


def _totals_of_batches(batches: Iterable[Array]) -> Array:
    """Return the totals of many queries, of which only a bucket's worth is in memory at once."""
    totals = np.empty(0, QUERY)
    pending: list[Array] = []
    for queries in batches:
        pending.append(queries)
        if sum(map(len, pending)) > _ROWS_PER_BUCKET:
            totals = totals_of(np.concatenate([totals, *pending]))
            pending = []
    return totals_of(np.concatenate([totals, *pending]))


def _answers_for(answers: Array, keys: Array) -> Array:
    """Return each key's answer, from one answer for each distinct key in sorted order."""
    _, inverse = np.unique(keys, return_inverse=True)
    return answers.take(inverse)


class KeyTotals:
    """One group's part in the exchange: `send`, `answer` and `answers`, one in each round.

    Keys that differ only in their lowest `shared_bits` are answered together.
    """

    def __init__(self, group: SliceGroup, shared_bits: int = 0) -> None:
        self._group = group
        self._shared_bits = np.uint64(shared_bits)

    def _hashes(self, queries: Array) -> Array:
        """Return the numbers that choose each query's group, and then its bucket there."""
        return mix_bits(queries["key"] >> self._shared_bits)

    def send(self, queries_of_slices: Iterable[Array]) -> None:
        """Send the queries of each of the group's slices, in order."""
        group = self._group
        with group.send("questions", QUERY) as outbox:
            for number, queries in enumerate(queries_of_slices):
                totals = totals_of(queries)
                first_asker = (group.number << _GROUP_SHIFT) | (number << _SLICE_SHIFT)
                totals["asker"] = first_asker + np.arange(len(totals))
                outbox.add(totals, self._hashes(totals) % np.uint64(group.count))

    def answer(self, answer_function: AnswerFunction) -> None:
        """Add up the queries that this group received, and send each one's answer back."""
        count, received = self._group.received("questions")
        buckets = max(ceil(count / _ROWS_PER_BUCKET), 1)
        with (
            closing(Spill(QUERY, buckets)) as spill,
            self._group.send("answers", _ANSWER) as outbox,
        ):
            for queries in received:
                spill.add(queries, (self._hashes(queries) >> np.uint64(32)) % np.uint64(buckets))
            for bucket in range(buckets):
                totals = _totals_of_batches(spill.read(bucket))
                for queries in spill.read(bucket):
                    answers = np.empty(len(queries), _ANSWER)
                    answers["asker"] = queries["asker"]
                    answers["value"] = answer_function(queries, totals)
                    outbox.add(answers, answers["asker"] >> _GROUP_SHIFT)

    def answers(self) -> Iterator[tuple[ComparedSlice, Callable[[Array], Array]]]:
        """Yield each slice that needs a result, with the function from its keys to their answers.

        The function must be given all the keys that the slice sent.
        """
        slice_count = sum(1 for _ in self._group.slices())
        _, received = self._group.received("answers")
        with closing(Spill(_ANSWER, slice_count)) as spill:
            for answers in received:
                spill.add(answers, (answers["asker"] >> _SLICE_SHIFT) & _SLICE_MASK)
            for number, slice_ in enumerate(self._group.slices()):
                if slice_.needs_result:
                    answers = np.concatenate(list(spill.read(number)))
                    values = answers["value"][np.argsort(answers["asker"])]
                    yield slice_, partial(_answers_for, values)


def total_for(queries: Array, totals: Array) -> Array:
    """Return, for each query, the row of `totals` that has its key."""
    return totals.take(np.ascontiguousarray(totals["key"]).searchsorted(queries["key"]))
