"""Carrying out one slice's rewrites and measures. The measures share one read of it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from prepkit.errors import NotReadyError, RecordError
from prepkit.kernels.columns import Array
from prepkit.plan.lanes import SliceFiles, SliceTask
from prepkit.plan.plan import Plan
from prepkit.sources.documents import Documents, bad_record
from prepkit.sources.kept_documents import KeptDocuments
from prepkit.sources.parts import DocumentPart
from prepkit.sources.removals import REMOVAL, remove
from prepkit.sources.rewritten import write_rewritten
from prepkit.stages.encoders import with_encoder
from prepkit.stages.results import SliceResults
from prepkit.stages.rows import count_tokens
from prepkit.steps.base import Measure, MeasureBatch, Rewrite
from prepkit.steps.selection import HAS_VALUE, Selection, stored_type, with_gaps
from prepkit.store.column_files import ColumnFile, ColumnWriter, new_column_file
from prepkit.store.network import names_in
from prepkit.store.paths import PartDir
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.references import load_reference
from prepkit.tokenize.staged import read_staged


def _decoder(folder: str) -> Callable[[Documents], Documents]:
    """Return a function that turns stored ids back into text, with the tokenizer in `folder`."""
    staged = read_staged(Path(folder))
    if staged is None:
        raise NotReadyError(f"A file of {folder} is lost.")
    decode = load_reference(staged).decode
    prefix = staged.single.prefix.tolist()

    def decode_documents(documents: Documents) -> Documents:
        for record in documents.records:
            assert isinstance(record.payload, dict)
            ids = record.payload["input_ids"]
            if ids[: len(prefix)] == prefix:
                ids = ids[len(prefix) :]
            record.payload = {"text": decode(ids[:-1])}  # the last id is the end token
        return documents

    return decode_documents


def _has_fields(documents: Documents, skip_bad: bool) -> Array:
    """Return True for each document that is neither blank nor bad. A bad one may raise an error."""
    has_fields = np.ones(len(documents), bool)
    if documents.clean_fields:
        return has_fields
    for index, content in enumerate(documents.contents):
        has_fields[index] = isinstance(content, dict)
        if isinstance(content, RecordError):
            bad_record(documents.records[index], content, skip_bad=skip_bad)
    return has_fields


class _MeasuringPass:
    """Takes a slice's documents through some of its measures, a batch at a time.

    Each batch goes through all the lane's steps in order. The results of the other steps are read
    back where a measure needs their columns, their selection or the text that they leave. Every
    dict here is by the step's index in the lane.
    """

    def __init__(
        self,
        results: SliceResults,
        measures: dict[int, Measure],
        writers: dict[int, ColumnWriter],
        encoder: Encoder | None,
    ) -> None:
        lane = results.lane
        self._lane = lane
        self._results = results
        self._measures = measures
        self._writers = writers
        self._encoder = encoder
        self._start = 0  # the position in the slice of the batch at hand
        self._parts: dict[
            int, list[DocumentPart]
        ] = {}  # of its documents, as far as they are known

        self._reusable = {index: self._files_of_other_selections(index) for index in measures}
        for index, files in self._reusable.items():
            for file in files:
                writers[index].notes |= file.notes

        # Only a measure that gets the selected documents needs the results of the steps before it.
        self._last_selective = max(
            (index for index in measures if lane.steps[index].selection_key), default=0
        )
        providers = {lane.provider_of(name) for step in measures.values() for name in step.reads}
        self._read_back = {
            index
            for index in results.column_steps(before=self._last_selective)
            if index not in measures and (lane.steps[index].filters or index in providers)
        }
        self._removers = [index for index in lane.removers if index < max(measures)]
        self._removals = {
            index: results.file(index).details(REMOVAL)
            for index in self._removers
            if index not in measures
        }

    def _files_of_other_selections(self, step_index: int) -> list[ColumnFile]:
        """Return the files in which a step has measured this slice under other filters."""
        if not self._lane.steps[step_index].selection_key:
            return []
        folder = self._results.files.path(step_index).parent
        prefix = self._results.files.prefix_for_text(step_index)
        names = sorted(name for name in names_in(folder) if name.startswith(prefix))
        files = (ColumnFile.if_complete(folder / name) for name in names)
        return [file for file in files if file is not None]

    def _parts_of(self, documents: Documents, index: int) -> list[DocumentPart]:
        """Return a document's parts. It has none if the recipe cannot read it."""
        if index not in self._parts:
            self._parts[index] = []
            with suppress(RecordError):  # if no step drops it, its recipe will say what is wrong
                self._parts[index] = self._lane.reader.parts(documents.contents[index])  # type: ignore[arg-type]
        return self._parts[index]

    def _count_tokens(self, documents: Documents) -> Array:
        assert self._encoder and self._lane.counter
        return count_tokens(self._lane.counter.recipe, documents, self._encoder)

    def _measure(
        self, step_index: int, documents: Documents, indices: Array, columns: dict[int, Array]
    ) -> Array:
        """Measure the documents at `indices`. Return a row for each of the batch, with gaps."""
        step = self._measures[step_index]
        writer = self._writers[step_index]
        parts = []
        if step.reads_parts:
            parts = [self._parts_of(documents, index) for index in indices.tolist()]
            has_parts = np.array(list(map(bool, parts)), bool)
            indices = indices[has_parts]
            parts = list(filter(None, parts))
        if not len(indices):
            return np.zeros(len(documents), stored_type(step))
        columns_read = {}
        for name in step.reads:
            rows = columns[self._lane.provider_of(name)][indices]
            columns_read[name] = (rows[name], rows[HAS_VALUE])
        batch = MeasureBatch(
            documents=documents.take(indices),
            parts=parts,
            columns=columns_read,
            notes=writer.notes,
            skip_bad=self._lane.options.skip_bad,
            count_tokens=self._count_tokens,
            details=writer.details,
        )
        return with_gaps(step, len(documents), indices, step.measure(batch))

    def _measure_and_write(
        self, step_index: int, documents: Documents, is_needed: Array, columns: dict[int, Array]
    ) -> Array:
        """Write and return a step's rows for the batch. What was measured before is reused."""
        writer = self._writers[step_index]
        known = np.zeros(len(documents), stored_type(self._measures[step_index]))
        for file in self._reusable[step_index]:
            stored = file.read(self._start, self._start + len(documents))
            known[stored[HAS_VALUE]] = stored[stored[HAS_VALUE]]
        is_known = known[HAS_VALUE]

        details_before = len(writer.details)
        rows = self._measure(step_index, documents, np.flatnonzero(is_needed & ~is_known), columns)
        rows[is_known] = known[is_known]
        writer.write(rows)
        if step_index in self._removers:
            new_details = writer.details[details_before:]
            self._removals[step_index] = np.concatenate([np.empty(0, REMOVAL), *new_details])
        return rows

    def add_batch(self, documents: Documents) -> None:
        """Measure the slice's next documents."""
        lane = self._lane
        stop = self._start + len(documents)
        self._parts = {}
        has_fields = _has_fields(documents, lane.options.skip_bad)
        selection = Selection(len(documents))
        columns: dict[int, Array] = {}
        for index, step in self._results.column_steps().items():
            planned = lane.steps[index]
            notes = {}
            if index in self._read_back:
                file = self._results.file(index)
                columns[index] = file.read(self._start, stop)
                notes = file.notes
            elif index in self._measures:
                is_needed = has_fields
                if planned.selection_key:
                    is_needed = has_fields & selection.is_selected
                columns[index] = self._measure_and_write(index, documents, is_needed, columns)
                notes = self._writers[index].notes
            if index in self._removers:
                remove(documents, self._removals[index], lane.reader.document_column or "")
                self._parts = {}  # the texts have changed
            if planned.filters and index in columns and index < self._last_selective:
                selection.apply(step, columns[index], notes)
        self._start = stop


class SliceMeasurer:
    """Makes the results that one slice lacks of the rewrites and measures in one slot."""

    def __init__(self, plan: Plan, task: SliceTask, slot: int) -> None:
        self._plan = plan
        self._task = task
        self._slot = slot
        self._lane = plan.steps.lanes[task.lane]
        self._files = SliceFiles(plan.save_dir, self._lane, task.folder, task.compare_keys)
        self._results = SliceResults(self._files, task.slice)

    @cached_property
    def missing(self) -> list[int]:
        """The indices of the lane's steps that are due in this slot, and have no result."""
        return [
            index
            for index, planned in enumerate(self._lane.steps[: self._task.steps_needed])
            if planned.slot == self._slot and not self._files.is_complete(index)
        ]

    def _batches(self, measures: list[Measure]) -> Iterator[Documents]:
        """Read the slice's documents as the rewrites left them, with the fields that are needed."""
        lane = self._lane
        if self._task.earlier_part:
            part = PartDir(Path(self._task.earlier_part))
            kept = KeptDocuments(part, is_rewritten=lane.is_rewritten)
            return kept.batches(self._plan.save_dir.cuts)
        step_fields = [name for step in measures for name, _ in step.fields_used]
        if lane.decoder:
            reader = self._results.reader(lane.last_rewrite, ["input_ids"], step_fields)
            return map(_decoder(lane.decoder), reader.batches())
        # A recipe that names no fields may read any.
        fields = [*lane.reader.fields, *step_fields] if lane.reader.fields else None
        return self._results.reader(lane.last_rewrite, fields, step_fields).batches()

    def _measure_all(self, measures: dict[int, Measure], encoder: Encoder | None) -> None:
        with ExitStack() as stack:
            writers = {}
            for index, step in measures.items():
                column_file = new_column_file(self._files.path(index), stored_type(step))
                writers[index] = stack.enter_context(column_file)
            measuring = _MeasuringPass(self._results, measures, writers, encoder)
            for documents in self._batches(list(measures.values())):
                measuring.add_batch(documents)

    def _rewrite(self, step_index: int, step: Rewrite) -> None:
        previous_rewrite = step_index - 1 if step_index else None  # rewrites come first in a lane
        reader = self._results.reader(previous_rewrite, None, [])
        skip_bad = self._lane.options.skip_bad
        write_rewritten(self._files.path(step_index), reader, step.load(), skip_bad)

    def run(self) -> None:
        measures = {}
        for index in self.missing:
            step = self._lane.steps[index].step
            if isinstance(step, Rewrite):
                self._rewrite(index, step)
            elif isinstance(step, Measure):
                measures[index] = step
        if any(step.needs_tokenizer for step in measures.values()):
            counter = self._lane.counter
            assert counter
            with_encoder(
                lambda encoder, _: self._measure_all(measures, encoder),
                self._plan,
                counter.tokenizer,
                counter.recipe,
                seed=self._task.folder,
            )
        elif measures:
            self._measure_all(measures, encoder=None)
