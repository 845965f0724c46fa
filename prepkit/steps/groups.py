"""What a Compare step works with: groups of slices, which exchange rows through files."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from prepkit.kernels.columns import Array
from prepkit.store.column_files import ColumnFile, ColumnWriter, Notes
from prepkit.store.spill import Spill

if TYPE_CHECKING:
    from prepkit.steps.base import Role


class ComparedSlice(Protocol):
    """One slice of a group: its documents' columns, and the place for its result."""

    step: Any  # the Compare step, as it applies to the slice's split
    dataset: str
    role: "Role"
    precedence: int  # of its split. Of two duplicates, the one with the lower precedence stays
    needs_result: bool  # False if it is there only for other slices to be compared with

    def __len__(self) -> int: ...

    def selected(self, *names: str) -> Iterator[tuple[Array, dict[str, Array]]]:
        """Yield, in batches, the rows that are still selected and have these columns' values."""

    def all_selected(self, *names: str) -> tuple[Array, dict[str, Array]]:
        """Return the rows that are still selected, and their values in these columns, at once."""

    def values(self, name: str) -> Array:
        """Return all the values that a column has, also those of documents that are dropped."""

    def details(self, name: str, dtype: np.dtype[Any]) -> Array:
        """Return the details of the step that has a column."""

    def source_hash(self) -> int:
        """Return 32 bits that only slices with the same records and the same role share."""

    def cause(self) -> str:
        """Return the JSON by which a dropped duplicate says that its original is here."""

    def write(self, rows: Array, columns: Array, notes: Notes, *details: Array) -> None:
        """Store the step's columns. The slice's other rows get no value."""


class SliceGroup(Protocol):
    """Some neighbouring slices in a round of a Compare. Groups talk through files alone.

    What a group sends or publishes in one round, any group can read in the later ones.
    """

    number: int
    count: int  # of groups. It sizes the work, and must never change a result
    memory: dict[Any, Any]  # what this process's earlier groups of the round left, to save work

    def slices(self) -> Iterator[ComparedSlice]:
        """Yield the group's slices, in the order of the data."""

    def publish(self, name: str, dtype: np.dtype[Any]) -> AbstractContextManager[ColumnWriter]:
        """Open a file of rows that every group can read in later rounds."""

    def published(self, name: str, group: int) -> ColumnFile:
        """Return the file that a group published under this name in an earlier round."""

    def send(self, name: str, dtype: np.dtype[Any]) -> AbstractContextManager[Spill]:
        """Open a shuffle, whose buckets are the groups that the rows go to."""

    def received(self, name: str) -> tuple[int, Iterator[Array]]:
        """Return the number of rows sent to this group, and the rows, in their senders' order."""
