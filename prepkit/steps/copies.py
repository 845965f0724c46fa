"""The column `copies`: how many of a split's documents each one that stays stands for."""

from typing import Any, ClassVar, Self

import numpy as np

from prepkit.kernels.columns import Array
from prepkit.steps.base import Compare, ComparedSlice, Group, Options, Role, StepContext
from prepkit.steps.duplicate_search import ORIGINAL_HASH, RECORD_HASH
from prepkit.steps.duplicates import copy_mode
from prepkit.steps.key_totals import ANSWER, ASK, ROUNDS, KeyTotals, questions_of, total_for

COPIES = "copies"


class Copies(Compare, frozen=True, kw_only=True, tag=COPIES):
    """A later file changes it, so it is worked out only where it is read or stored."""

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
        """Return the rows that stay. The keys are their own hashes, then the copies' originals'."""
        rows, columns = slice_.all_selected(RECORD_HASH)
        return rows, np.concatenate([columns[RECORD_HASH], slice_.values(ORIGINAL_HASH)])

    def compare(self, round_name: str, group: Group) -> None:
        exchange = KeyTotals(group)
        if round_name == ASK:
            exchange.ask(questions_of(self._keys(slice_)[1]) for slice_ in group.slices())
        elif round_name == ANSWER:
            exchange.answer(lambda questions, totals: total_for(questions, totals)["count"])
        else:
            for slice_, answers_for in exchange.answers():
                rows, keys = self._keys(slice_)
                slice_.write(rows, answers_for(keys)[: len(rows)].view(self.columns), {})
