"""The column `copies`: how many of a split's documents each one that stays stands for."""

from typing import Any, ClassVar, Self

import numpy as np

from prepkit.kernels.columns import Array
from prepkit.steps.base import Compare, Options, Role
from prepkit.steps.context import StepContext
from prepkit.steps.duplicate_search import ORIGINAL_HASH, RECORD_HASH
from prepkit.steps.duplicates import copy_mode
from prepkit.steps.groups import ComparedSlice, SliceGroup
from prepkit.steps.key_totals import ANSWER, ASK, ROUNDS, KeyTotals, queries_of, total_for

COPIES = "copies"


class Copies(Compare, frozen=True, kw_only=True, tag=COPIES):
    """Counts each kept document together with its dropped duplicates.

    A later file changes the counts, so they are worked out only where they are read or stored.
    """

    rounds: ClassVar = ROUNDS
    public: ClassVar = (COPIES,)
    is_stored_in_text: ClassVar = True
    megabytes_per_second: ClassVar = 1000

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        return cls() if copy_mode(options) else None

    def for_split(self, split: str, role: Role) -> None:
        return None

    @property
    def columns(self) -> np.dtype[Any]:
        return np.dtype([(COPIES, "<i8")])

    @property
    def reads(self) -> tuple[str, ...]:
        return RECORD_HASH, ORIGINAL_HASH

    @staticmethod
    def _keys(slice_: ComparedSlice) -> tuple[Array, Array]:
        """Return the kept rows, and the keys to count: theirs, then each duplicate's original's."""
        rows, columns = slice_.all_selected(RECORD_HASH)
        return rows, np.concatenate([columns[RECORD_HASH], slice_.values(ORIGINAL_HASH)])

    def compare(self, round_name: str, group: SliceGroup) -> None:
        exchange = KeyTotals(group)
        if round_name == ASK:
            exchange.send(queries_of(self._keys(slice_)[1]) for slice_ in group.slices())
        elif round_name == ANSWER:
            exchange.answer(lambda queries, totals: total_for(queries, totals)["count"])
        else:
            for slice_, answers_for in exchange.answers():
                rows, keys = self._keys(slice_)
                counts = answers_for(keys)[: len(rows)]
                slice_.write(rows, counts.view(self.columns), notes={})
