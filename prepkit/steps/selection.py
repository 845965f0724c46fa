"""The selection: which documents stay, and for each of the others, the first reason that fails."""

from typing import Any

import numpy as np

from prepkit.kernels.columns import Array
from prepkit.steps.base import LEFT_TO_RECIPE, OTHER_SPLIT, ColumnStep, Condition
from prepkit.store.column_files import Notes
from prepkit.store.drops import Drops

HAS_VALUE = "has_value"  # a column beside a step's own
_SELECTED = -1


def stored_type(step: ColumnStep) -> np.dtype[Any]:
    return np.dtype([*step.columns.descr, (HAS_VALUE, "?")])


def with_gaps(step: ColumnStep, count: int, rows: Array, columns: Array) -> Array:
    """Return `count` stored rows, of which those at `rows` have these values."""
    stored = np.zeros(count, stored_type(step))
    for name in step.columns.names or ():
        stored[name][rows] = columns[name]
    stored[HAS_VALUE][rows] = True
    return stored


class Selection:
    """Of a slice's documents, or of a batch. One that has no value meets every condition.

    Such a document is blank or malformed, so its recipe drops it or stops at it.
    """

    def __init__(self, count: int) -> None:
        self._conditions: list[Condition] = []
        self._first_failed = np.full(count, _SELECTED, np.int16)

    @property
    def is_selected(self) -> Array:
        return np.asarray(self._first_failed == _SELECTED)

    def apply(self, step: ColumnStep, columns: Array, notes: Notes) -> None:
        is_open = self.is_selected
        has_value = columns[HAS_VALUE].copy()
        for condition in step.conditions(columns, notes):
            fails = condition.fails & is_open & (has_value | condition.applies_to_all)
            if fails.any():
                self._first_failed[fails] = len(self._conditions)
                self._conditions.append(condition)
                is_open &= ~fails

    def _by_condition(self, flags: list[bool], if_selected: bool) -> Array:
        return np.array([*flags, if_selected], bool)[self._first_failed]

    def for_recipe(self) -> Array:
        """Mark the documents that the recipe is to read."""
        return self._by_condition([c.reason == LEFT_TO_RECIPE for c in self._conditions], True)

    def quoted(self) -> Array:
        """Mark the dropped documents that an excerpt helps to understand."""
        flags = [
            c.is_quoted and c.reason not in (OTHER_SPLIT, LEFT_TO_RECIPE) for c in self._conditions
        ]
        return self._by_condition(flags, False)

    def failing(self, reason: str) -> dict[int, str]:
        """Return the rows that fail for a reason whose conditions say the same of all."""
        return {
            row: str(condition.because)
            for number, condition in enumerate(self._conditions)
            if condition.reason == reason
            for row in np.flatnonzero(self._first_failed == number).tolist()
        }

    def drops(self) -> Drops:
        drops = Drops()
        for number, (reason, _, because, values, places, *_) in enumerate(self._conditions):
            if reason not in (OTHER_SPLIT, LEFT_TO_RECIPE):
                rows = np.flatnonzero(self._first_failed == number)
                drops.add(
                    rows,
                    reason,
                    because if isinstance(because, str) else because(rows),
                    np.nan if values is None else values[rows],
                    -1 if places is None else places[rows],
                )
        return drops
