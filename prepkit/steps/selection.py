"""The selection: which documents stay, and for each of the others, the first reason that fails."""

from collections.abc import Callable
from typing import Any

import numpy as np

from prepkit.kernels.columns import Array
from prepkit.steps.base import LEFT_TO_RECIPE, OTHER_SPLIT, ColumnStep, Condition
from prepkit.store.column_files import Notes
from prepkit.store.drops import Drops

HAS_VALUE = "has_value"  # a column beside a step's own
_SELECTED = -1
_NOT_DROPS = (OTHER_SPLIT, LEFT_TO_RECIPE)


def stored_type(step: ColumnStep) -> np.dtype[Any]:
    """Return the type of a row in a step's column file."""
    return np.dtype([*step.columns.descr, (HAS_VALUE, "?")])


def with_gaps(step: ColumnStep, count: int, rows: Array, columns: Array) -> Array:
    """Return `count` stored rows, of which those at `rows` hold `columns` and the rest no value."""
    stored = np.zeros(count, stored_type(step))
    for name in step.columns.names or ():
        stored[name][rows] = columns[name]
    stored[HAS_VALUE][rows] = True
    return stored


class Selection:
    """Which documents of a slice or a batch are still selected, and why each other one is not.

    A document that has no value in a step's columns meets all that step's conditions. It is blank
    or malformed, so its recipe drops it or stops at it.
    """

    def __init__(self, count: int) -> None:
        self._conditions: list[Condition] = []  # those that some document has failed
        # For each document, an index into that list.
        self._first_failed = np.full(count, _SELECTED, np.int16)

    @property
    def is_selected(self) -> Array:
        return np.asarray(self._first_failed == _SELECTED)

    def apply(self, step: ColumnStep, columns: Array, notes: Notes) -> None:
        """Deselect the documents that fail a step's conditions, given its stored rows."""
        is_selected = self.is_selected
        has_value = columns[HAS_VALUE].copy()
        for condition in step.conditions(columns, notes):
            fails = condition.fails & is_selected & (has_value | condition.applies_to_all)
            if fails.any():
                self._first_failed[fails] = len(self._conditions)
                self._conditions.append(condition)
                is_selected &= ~fails

    def _failing_any(self, is_counted: Callable[[Condition], bool]) -> Array:
        """Return True for each document whose first failed condition is one that counts."""
        flags = [is_counted(condition) for condition in self._conditions]
        return np.array([*flags, False], bool)[self._first_failed]  # _SELECTED picks the last

    def for_recipe(self) -> Array:
        """Return True for each document that the recipe is to read."""
        return ~self._failing_any(lambda condition: condition.reason != LEFT_TO_RECIPE)

    def quoted(self) -> Array:
        """Return True for each dropped document that an excerpt helps to understand."""
        return self._failing_any(
            lambda condition: condition.is_quoted and condition.reason not in _NOT_DROPS
        )

    def failing(self, reason: str) -> dict[int, str]:
        """Return the explanation for each row that fails for a reason. It must be a fixed text."""
        return {
            row: str(condition.because)
            for number, condition in enumerate(self._conditions)
            if condition.reason == reason
            for row in np.flatnonzero(self._first_failed == number).tolist()
        }

    def drops(self) -> Drops:
        """Return the dropped documents, each with its reason and explanation."""
        drops = Drops()
        for number, condition in enumerate(self._conditions):
            if condition.reason in _NOT_DROPS:
                continue
            rows = np.flatnonzero(self._first_failed == number)
            because = condition.because
            positions = condition.original_positions
            drops.add(
                rows,
                condition.reason,
                because if isinstance(because, str) else because(rows),
                np.nan if condition.values is None else condition.values[rows],
                -1 if positions is None else positions[rows],
            )
        return drops
