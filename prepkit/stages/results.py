"""Reading what a slice's steps have stored: its documents, its columns and their selection."""

from typing import Any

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
    """The stored results of one slice in one lane. Steps are known by their index in the lane."""

    def __init__(self, files: SliceFiles, slice_: Slice) -> None:
        self.files = files
        self.lane = files.lane
        self._slice = slice_
        self._open_files: dict[int, ColumnFile] = {}

    def file(self, step_index: int) -> ColumnFile:
        """Return a step's column file, which is opened only once."""
        if step_index not in self._open_files:
            self._open_files[step_index] = ColumnFile.awaited(self.files.path(step_index))
        return self._open_files[step_index]

    def column_steps(self, before: int | None = None) -> dict[int, ColumnStep]:
        """Return the lane's steps that have columns, by index, up to the index `before`."""
        steps = enumerate(planned.step for planned in self.lane.steps[:before])
        return {index: step for index, step in steps if isinstance(step, ColumnStep)}

    def reader(
        self, rewrite: int | None, fields: list[str] | None, of_originals: list[str]
    ) -> DocumentReader:
        """Open the documents that the step at index `rewrite` wrote, or with None, the source's.

        `fields` are those to read of the source, or None for all. `of_originals` are the fields
        that rewritten documents are to take from their original records.
        """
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
        """Apply the steps' conditions to the slice's `count` documents, up to the index `before`.

        If `findings` is given, each step adds to it what its report will need to know.
        """
        selection = Selection(count)
        for index, step in self.column_steps(before).items():
            filters = self.lane.steps[index].filters
            has_findings = findings is not None and step.public
            if not (filters or has_findings):
                continue
            file = self.file(index)
            columns = file.read()
            if findings is not None:
                reached = selection.is_selected & columns[HAS_VALUE]
                findings[step.label_in_receipts] = step.findings(columns, file.notes, reached)
            if filters:
                selection.apply(step, columns, file.notes)
        return selection

    def removals(self, before: int | None = None) -> dict[int, Array]:
        """Return what each step takes out of the texts, by index, up to the index `before`."""
        indices = (index for index in self.lane.removers if before is None or index < before)
        return {index: self.file(index).details(REMOVAL) for index in indices}

    def public_columns(self) -> dict[str, int]:
        """Return the index of the step that has each public column."""
        return {
            name: index
            for index, step in self.column_steps().items()
            for name in step.columns.names or ()
            if name in step.public
        }

    def rows_of(self, step_index: int, rows: Array) -> Array:
        """Return a step's columns for the documents at these positions in the slice."""
        return self.file(step_index).take(rows)
