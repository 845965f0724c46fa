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
from prepkit.sources.parts import Part
from prepkit.sources.removals import REMOVAL, remove
from prepkit.sources.rewritten import write_rewritten
from prepkit.stages.encoders import with_encoder
from prepkit.stages.results import SliceResults
from prepkit.stages.rows import count_tokens
from prepkit.steps.base import Batch, Measure, Rewrite
from prepkit.steps.selection import HAS_VALUE, Selection, stored_type, with_gaps
from prepkit.store.column_files import ColumnFile, ColumnWriter, new_column_file
from prepkit.store.network import names_in
from prepkit.store.paths import PartDir
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.references import load_reference
from prepkit.tokenize.staged import read_staged


def _decoding(folder: str) -> Callable[[Documents], Documents]:
    if (staged := read_staged(Path(folder))) is None:
        raise NotReadyError(f"A file of {folder} is lost.")
    decode = load_reference(staged).decode
    prefix = staged.single.prefix.tolist()

    def decoded(documents: Documents) -> Documents:
        for record in documents.records:
            assert isinstance(record.payload, dict)
            ids = record.payload["input_ids"]
            if ids[: len(prefix)] == prefix:
                ids = ids[len(prefix) :]
            record.payload = {"text": decode(ids[:-1])}  # the last id is the end token
        return documents

    return decoded


class SliceMeasurer:
    def __init__(self, plan: Plan, task: SliceTask, slot: int) -> None:
        self._plan = plan
        self._task = task
        self._slot = slot
        self._lane = plan.steps.lanes[task.lane]
        self._files = SliceFiles(plan.save_dir, self._lane, task.folder, task.compare_keys)
        self._results = SliceResults(self._files, task.slice)
        self._parts: dict[int, list[Part]] = {}  # of the batch at hand

    @cached_property
    def missing(self) -> list[int]:
        """The places of the steps that are due here, and have no result."""
        steps = enumerate(self._lane.steps[: self._task.steps_needed])
        due = [place for place, planned in steps if planned.slot == self._slot]
        return [place for place in due if not self._files.is_complete(place)]

    def _batches(self, steps: list[Measure]) -> Iterator[Documents]:
        lane = self._lane
        if self._task.earlier_part:
            part = PartDir(Path(self._task.earlier_part))
            return KeptDocuments(part, is_rewritten=lane.is_rewritten).batches(
                self._plan.save_dir.cuts
            )
        used = [name for step in steps for name, _ in step.fields_used]
        fields = (
            ["input_ids"] if lane.decoder else lane.reader.fields and [*lane.reader.fields, *used]
        )
        batches = self._results.reader(lane.last_rewrite, fields or None, used).batches()
        return map(_decoding(lane.decoder), batches) if lane.decoder else batches

    def _earlier_values(self, place: int) -> list[ColumnFile]:
        """Return the files in which a step has measured this slice for other selections."""
        if not self._lane.steps[place].selection_key:
            return []
        folder, prefix = self._files.path(place).parent, self._files.prefix_for_text(place)
        names = sorted(n for n in names_in(folder) if n.startswith(prefix))
        files = (ColumnFile.if_complete(folder / name) for name in names)
        return [file for file in files if file is not None]

    def _parts_of(self, documents: Documents, index: int) -> list[Part]:
        if index not in self._parts:
            self._parts[index] = []
            with suppress(RecordError):  # if no step drops it, its recipe will say what is wrong
                self._parts[index] = self._lane.reader.parts(documents.contents[index])  # type: ignore[arg-type]
        return self._parts[index]

    def _measure(
        self,
        step: Measure,
        documents: Documents,
        indices: Array,
        columns: dict[int, Array],
        writer: ColumnWriter,
        encoder: Encoder | None,
    ) -> Array:
        parts = []
        if step.reads_parts:
            parts = [self._parts_of(documents, index) for index in indices.tolist()]
            indices = indices[np.array(list(map(bool, parts)), bool)]
            parts = list(filter(None, parts))
        if not len(indices):
            return np.zeros(len(documents), stored_type(step))
        provided = {name: columns[self._lane.provider_of(name)][indices] for name in step.reads}

        def count(some: Documents) -> Array:
            assert encoder and self._lane.counter
            return count_tokens(self._lane.counter.recipe, some, encoder)

        batch = Batch(
            documents.take(indices),
            parts,
            {name: (rows[name], rows[HAS_VALUE]) for name, rows in provided.items()},
            writer.notes,
            self._lane.options.skip_bad,
            count,
            writer.details,
        )
        return with_gaps(step, len(documents), indices, step.measure(batch))

    def _measure_all(self, steps: dict[int, Measure], encoder: Encoder | None = None) -> None:
        lane = self._lane
        earlier = {place: self._earlier_values(place) for place in steps}
        # Only a step that is given the selected documents needs the results of those before it.
        last = max((place for place in steps if lane.steps[place].selection_key), default=0)
        wanted = {name for step in steps.values() for name in step.reads}
        stored = {
            place
            for place in self._results.column_steps(last)
            if lane.steps[place].filters or place in map(lane.provider_of, wanted)
        } - steps.keys()
        removers = [place for place in lane.removers if place < max(steps)]
        removals = {
            at: self._results.file(at).details(REMOVAL) for at in removers if at not in steps
        }

        with ExitStack() as stack:
            writers = {
                place: stack.enter_context(
                    new_column_file(self._files.path(place), stored_type(step))
                )
                for place, step in steps.items()
            }
            for place, files in earlier.items():
                for file in files:
                    writers[place].notes |= file.notes
            start = 0
            for documents in self._batches(list(steps.values())):
                stop = start + len(documents)
                self._parts = {}
                has_fields = np.ones(len(documents), bool)
                for index, content in enumerate(
                    () if documents.clean_fields else documents.contents
                ):
                    has_fields[index] = isinstance(content, dict)
                    if isinstance(content, RecordError):
                        bad_record(
                            documents.records[index], content, skip_bad=lane.options.skip_bad
                        )
                selection = Selection(len(documents))
                columns: dict[int, Array] = {}
                for place, step in self._results.column_steps().items():
                    if place in stored:
                        columns[place] = self._results.file(place).read(start, stop)
                    elif place in steps:
                        known = np.zeros(len(documents), stored_type(step))
                        for rows in (file.read(start, stop) for file in earlier[place]):
                            known[rows[HAS_VALUE]] = rows[rows[HAS_VALUE]]
                        is_due = has_fields & ~known[HAS_VALUE]
                        if lane.steps[place].selection_key:
                            is_due &= selection.is_selected
                        details = len(writers[place].details)
                        new = self._measure(
                            steps[place],
                            documents,
                            np.flatnonzero(is_due),
                            columns,
                            writers[place],
                            encoder,
                        )
                        new[known[HAS_VALUE]] = known[known[HAS_VALUE]]
                        columns[place] = new
                        writers[place].write(new)
                        if place in removers:
                            fresh = writers[place].details[details:]
                            removals[place] = np.concatenate([np.empty(0, REMOVAL), *fresh])
                    if place in removers:
                        remove(documents, removals[place], lane.reader.document_column or "")
                        self._parts = {}
                    if place < last and place in columns and lane.steps[place].filters:
                        notes = (
                            writers[place].notes
                            if place in steps
                            else self._results.file(place).notes
                        )
                        selection.apply(step, columns[place], notes)
                start = stop

    def run(self) -> None:
        measures = {}
        for place in self.missing:
            step = self._lane.steps[place].step
            if isinstance(step, Rewrite):
                reader = self._results.reader(place - 1 if place else None, None, [])
                write_rewritten(
                    self._files.path(place), reader, step.load(), self._lane.options.skip_bad
                )
            elif isinstance(step, Measure):
                measures[place] = step
        if any(step.needs_tokenizer for step in measures.values()):
            counter = self._lane.counter
            assert counter
            with_encoder(
                lambda encoder, _: self._measure_all(measures, encoder),
                *(self._plan, counter.tokenizer, counter.recipe, self._task.folder),
            )
        elif measures:
            self._measure_all(measures)
