"""Adding up by key over all slices, in the three rounds of a Compare.

Each slice asks about its distinct keys. The group that a key falls to adds up what was asked, and
answers. A key that a million documents have is therefore sent once for each slice.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from math import ceil

import numpy as np

from prepkit.kernels.columns import Array
from prepkit.kernels.words import mixed
from prepkit.steps.base import ComparedSlice, Group
from prepkit.store.spill import Spill

ROUNDS = ASK, ANSWER, WRITE = "ask", "answer", "write"
# `asker` is a group, a slice of it and a key of that, so a lower one is earlier in the data.
QUESTION = np.dtype([("key", "<u8"), ("count", "<i8"), ("asker", "<i8"), ("note", "<u8")])
_ANSWER = np.dtype([("asker", "<i8"), ("value", "<i8")])
_GROUP_SHIFT, _SLICE_SHIFT, _SLICE_MASK = 48, 32, 0xFFFF
_ROWS_PER_BUCKET = 1 << 20

# It is given some questions and the totals of their bucket, and returns a number for each.
Answering = Callable[[Array, Array], Array]


def questions_of(keys: Array, counts: Array | int = 1, notes: Array | int = 0) -> Array:
    questions = np.zeros(len(keys), QUESTION)
    questions["key"] = keys
    questions["count"] = counts
    questions["note"] = notes
    return questions


def totals_of(questions: Array) -> Array:
    """Return each key's first question, in the order of the keys, with the counts of all."""
    order = np.argsort(questions["key"], kind="stable")
    keys = questions["key"][order]
    firsts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1])[: len(keys)])
    totals: Array = questions.take(order[firsts])
    if len(totals):
        totals["count"] = np.add.reduceat(questions["count"][order], firsts)
    return totals


class KeyTotals:
    """Keys that differ only in their lowest `shared_bits` are answered together."""

    def __init__(self, group: Group, shared_bits: int = 0) -> None:
        self._group = group
        self._shared_bits = np.uint64(shared_bits)

    def _spread(self, questions: Array) -> Array:
        return mixed(questions["key"] >> self._shared_bits)

    def ask(self, questions_of_slices: Iterable[Array]) -> None:
        group = self._group
        with group.send("questions", QUESTION) as outbox:
            for number, questions in enumerate(questions_of_slices):
                totals = totals_of(questions)
                first = group.number << _GROUP_SHIFT | number << _SLICE_SHIFT
                totals["asker"] = first + np.arange(len(totals))
                outbox.add(totals, self._spread(totals) % np.uint64(group.count))

    def answer(self, answering: Answering) -> None:
        count, received = self._group.received("questions")
        buckets = max(ceil(count / _ROWS_PER_BUCKET), 1)
        with (
            closing(Spill(QUESTION, buckets)) as spill,
            self._group.send("answers", _ANSWER) as outbox,
        ):
            for rows in received:
                spill.add(rows, (self._spread(rows) >> np.uint64(32)) % np.uint64(buckets))
            for bucket in range(buckets):
                pending = [np.empty(0, QUESTION)]
                for rows in spill.read(bucket):
                    pending.append(rows)
                    if sum(map(len, pending[1:])) > _ROWS_PER_BUCKET:
                        pending = [totals_of(np.concatenate(pending))]
                totals = totals_of(np.concatenate(pending))
                for rows in spill.read(bucket):
                    answers = np.empty(len(rows), _ANSWER)
                    answers["asker"] = rows["asker"]
                    answers["value"] = answering(rows, totals)
                    outbox.add(answers, answers["asker"] >> _GROUP_SHIFT)

    def answers(self) -> Iterator[tuple[ComparedSlice, Callable[[Array], Array]]]:
        """Yield each slice that needs a result, with the function from its keys to their answers.

        The function must be given all the keys that the slice asked about.
        """
        slices = sum(1 for _ in self._group.slices())
        with closing(Spill(_ANSWER, slices)) as spill:
            for rows in self._group.received("answers")[1]:
                spill.add(rows, rows["asker"] >> _SLICE_SHIFT & _SLICE_MASK)
            for number, slice_ in enumerate(self._group.slices()):
                if slice_.needs_result:
                    rows = np.concatenate(list(spill.read(number)))
                    values = rows["value"][np.argsort(rows["asker"])]
                    yield slice_, lambda keys, v=values: v[np.unique(keys, return_inverse=True)[1]]  # type: ignore[misc]


def total_for(questions: Array, totals: Array) -> Array:
    """Return the row of `totals` that each question's key has."""
    return totals.take(np.ascontiguousarray(totals["key"]).searchsorted(questions["key"]))
