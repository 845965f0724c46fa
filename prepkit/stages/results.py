"""Reading what a slice's steps have stored: its documents, its columns and their selection."""

from functools import cache
from typing import Any

import numpy as np

from prepkit.kernels.columns import Array
from prepkit.plan.lanes import SliceFiles
from prepkit.sources.documents import DocumentReader, SourceDocuments
from prepkit.sources.records import Slice
from prepkit.sources.removals import REMOVAL
from prepkit.sources.rewritten import RewrittenDocuments
from prepkit.steps.base import ColumnStep
from prepkit.steps.selection import HAS_VALUE, Selection
from prepkit.store.column_files import ColumnFile


class SliceResults:
    def __init__(self, files: SliceFiles, slice_: Slice) -> None:
        self.files = files
        self.lane = files.lane
        self._slice = slice_
        self.file = cache(lambda place: ColumnFile.awaited(files.path(place)))

    def column_steps(self, before: int | None = None) -> dict[int, ColumnStep]:
        """Return the lane's steps that have columns, by their places."""
        steps = enumerate(planned.step for planned in self.lane.steps[:before])
        return {place: step for place, step in steps if isinstance(step, ColumnStep)}

    def reader(
        self, rewrite: int | None, fields: list[str] | None, of_originals: list[str]
    ) -> DocumentReader:
        """Open the documents as a rewrite left them, or else the source's, with these fields."""
        cuts = self.files.save_dir.cuts
        if rewrite is None:
            return SourceDocuments(self._slice, fields, cuts)
        has_types = any(piece.file.format in ("parquet", "arrow") for piece in self._slice.pieces)
        if self.lane.keeps_fields and not has_types:  # then the source has nothing more to say
            of_originals = []
        return RewrittenDocuments(self.files.path(rewrite), self._slice, cuts, of_originals)

    def selection(
        self, count: int, before: int | None = None, findings: dict[str, Any] | None = None
    ) -> Selection:
        """Apply the conditions of the steps before a place. `findings` gets each step's."""
        selection = Selection(count)
        for place, step in self.column_steps(before).items():
            filters = self.lane.steps[place].filters
            if not (filters or (findings is not None and step.public)):
                continue
            file = self.file(place)
            columns = file.read()
            if findings is not None:
                reached = selection.is_selected & columns[HAS_VALUE]
                findings[step.label_in_receipts] = step.findings(columns, file.notes, reached)
            if filters:
                selection.apply(step, columns, file.notes)
        return selection

    def removals(self, before: int | None = None) -> dict[int, Array]:
        """Return what each step before a place takes out of the texts, by its own place."""
        places = (place for place in self.lane.removers if before is None or place < before)
        return {place: self.file(place).details(REMOVAL) for place in places}

    def public_columns(self) -> dict[str, int]:
        """Return the place of the step that has each public column."""
        return {
            name: place
            for place, step in self.column_steps().items()
            for name in step.columns.names or ()
            if name in step.public
        }

    def rows_of(self, place: int, rows: Array) -> Array:
        stored = self.file(place)
        return stored.take(rows) if len(rows) else np.empty(0, stored.dtype)
