"""Building one part: read its documents, apply its selection, tokenize, write, commit."""

import io
import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from prepkit.errors import RecordError
from prepkit.kernels.columns import Array, from_numpy
from prepkit.plan.lanes import Lane, SliceFiles
from prepkit.plan.plan import PartTask, Plan
from prepkit.sources.documents import (
    MALFORMED,
    DocumentReader,
    Documents,
    SourceDocuments,
    bad_record,
)
from prepkit.sources.fields.usage import merged
from prepkit.sources.parts import excerpt_of
from prepkit.sources.read import content_hash
from prepkit.sources.removals import remove
from prepkit.stages.encoders import with_encoder
from prepkit.stages.helpers import shared_map
from prepkit.stages.results import SliceResults
from prepkit.stages.rows import DroppedDocument, RowMaker
from prepkit.steps.selection import HAS_VALUE, Selection
from prepkit.store.cleaning import Cleaning, all_cleaning
from prepkit.store.column_info import REPEATS
from prepkit.store.commit import commit_draft, sync, temporary_folder, write_synced
from prepkit.store.drops import Drops
from prepkit.store.manifest import DOCUMENT_LAYOUTS, FieldUsage, step_column_name
from prepkit.store.parts import PartCounts, PartWriter, Receipt, read_receipt
from prepkit.store.paths import PartDir
from prepkit.tokenize.encoder import Encoder

_MAX_LISTED = 100  # malformed records in a receipt


class _BatchResult(NamedTuple):
    """What one batch of documents gave. It may come from another process."""

    rows: list[tuple[pa.RecordBatch, Array]]  # with the position of each row's record
    dropped: list[DroppedDocument]
    skipped: list[tuple[int, str]]  # the rows of malformed documents, with what to say of them
    counts: PartCounts
    field_usage: FieldUsage | None
    excerpts: dict[int, str]
    positions: Array  # of all of its documents
    pieces: Array
    cleaning: dict[str, Cleaning]


def _columns(task: PartTask) -> list[str] | None:
    """Return the columns that a part reads of a table, or None for all."""
    return task.output.splits[task.split].options.columns(task.recipe.fields)


@dataclass
class _Totals:
    """What a part's batches have given so far, beside their rows."""

    drops: Drops
    counts: PartCounts = field(default_factory=PartCounts)
    field_usage: list[FieldUsage | None] = field(default_factory=list)
    cleanings: list[dict[str, Cleaning]] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    positions: list[Array] = field(default_factory=list)  # of every document
    pieces: list[Array] = field(default_factory=list)
    record_of_row: list[Array] = field(default_factory=list)
    longest_row: int = 0

    def add(self, result: _BatchResult) -> None:
        self.counts.add(result.counts)
        self.field_usage.append(result.field_usage)
        self.cleanings.append(result.cleaning)
        self.positions.append(result.positions)
        self.pieces.append(result.pieces)
        self.record_of_row += [records for _, records in result.rows]
        self.skipped += [message for _, message in result.skipped]
        del self.skipped[_MAX_LISTED:]
        self.drops.excerpts |= result.excerpts
        for reason in dict.fromkeys(document.reason for document in result.dropped):
            dropped = [document for document in result.dropped if document.reason == reason]
            rows = np.array([document.row for document in dropped])
            self.drops.add(rows, reason, [document.because for document in dropped])


def _joined(arrays: list[Array]) -> Array:
    return np.concatenate([np.empty(0, np.int64), *arrays])


def _write_origins(part: PartDir, record_of_row: Array) -> int:
    """Store each row's record, unless they go one for one. Return the file's size."""
    if np.array_equal(record_of_row, np.arange(len(record_of_row))):
        return 0
    saved = io.BytesIO()
    np.save(saved, record_of_row.astype(np.min_scalar_type(record_of_row[-1])))
    return write_synced(part.origins, saved.getvalue())


class _PartBuilder:
    """Writes one part's files. `warnings` are there if its engine has failed on it before."""

    def __init__(self, plan: Plan, task: PartTask, encoder: Encoder, warnings: list[str]) -> None:
        self._plan = plan
        self._task = task
        self._encoder = encoder
        self._warnings = warnings
        split = task.output.splits[task.split]
        self._options = split.options
        recipe = task.recipe.without_shortcuts() if warnings else task.recipe
        self._maker = RowMaker(
            recipe, encoder, split.options, tracks_fields=bool(task.output.reading)
        )

        # These stay empty for a split that has no curation steps.
        self._results: SliceResults | None = None
        self._rewrite: int | None = None  # the index of the last step that rewrites documents
        self._selection: Selection | None = None
        self._is_read: Array = np.empty(0, bool)  # by row: whether it goes to the recipe
        self._is_quoted: Array = np.empty(0, bool)  # whether its text is kept for `dropped`
        self._untestable: dict[int, str] = {}  # why a step could not read a row
        self._findings: dict[str, Any] = {}
        self._removals: dict[str, Array] = {}  # by their steps' tags
        self._step_columns: dict[str, int] = {}  # those that the part holds, with their steps
        self._repeats_column = ""
        if split.lane is not None:
            self._load_step_results(plan.steps.lanes[split.lane])

    def _load_step_results(self, lane: Lane) -> None:
        """Read what the curation steps have found out about this part's slice."""
        part = self._task.part
        files = SliceFiles(self._plan.save_dir, lane, part.folder, part.compare_keys)
        self._results = SliceResults(files, part.slice)
        self._rewrite = lane.last_rewrite
        for index, rows in self._results.removals().items():
            self._removals[lane.steps[index].step.tag()] = rows
        public = self._results.public_columns()
        names = public if self._task.recipe.layout == "text" else lane.stored_columns
        self._step_columns = {name: public[name] for name in names}
        if REPEATS in names:
            self._repeats_column = self._name_of(REPEATS)
        filtering = [index for index, planned in enumerate(lane.steps) if planned.filters]
        # Any step's file has a row for each document.
        steps_with_files = filtering or list(public.values())
        if steps_with_files:
            documents = len(self._results.file(steps_with_files[0]))
            self._selection = self._results.selection(documents, findings=self._findings)
            self._is_read = self._selection.for_recipe()
            self._is_quoted = self._selection.quoted()
            self._untestable = self._selection.failing(MALFORMED)

    def _reader(self) -> DocumentReader:
        if self._results is None:
            return SourceDocuments(
                self._task.part.slice, _columns(self._task), self._plan.save_dir.cuts
            )
        kept = [column.name for column in self._options.kept]
        return self._results.reader(self._rewrite, _columns(self._task), kept)

    def _name_of(self, step_column: str) -> str:
        """Return the name under which a step's column is stored, clear of the kept columns."""
        return step_column_name(step_column, [column.name for column in self._options.kept])

    def _with_step_columns(self, batch: pa.RecordBatch, rows: Array) -> pa.RecordBatch:
        """Append the steps' columns to a batch whose documents are these `rows` of the slice."""
        if self._results is None:
            return batch
        steps = set(self._step_columns.values())
        stored = {step: self._results.rows_of(step, rows) for step in steps}
        for name, step in self._step_columns.items():
            values = from_numpy(stored[step][name], stored[step][HAS_VALUE])
            batch = batch.append_column(self._name_of(name), values)
        return batch

    def _excerpts(self, documents: Documents, dropped: list[DroppedDocument]) -> dict[int, str]:
        """Return the start of each dropped document's text, which its source cannot show."""
        rows = [document.row for document in dropped if document.reason != MALFORMED]
        if self._selection:
            rows += documents.rows[self._is_quoted[documents.rows]].tolist()
        reader = self._task.recipe.as_reader()
        excerpts = {}
        for row in rows:
            with suppress(RecordError):
                fields = documents.contents[row - documents.rows[0]]
                if isinstance(fields, dict):
                    excerpts[row] = excerpt_of(reader.parts(fields))
        return excerpts

    def _skipped_by_steps(self, documents: Documents) -> list[tuple[int, str]]:
        """Return the row and the message of each document that a step found malformed."""
        if not self._untestable:
            return []
        skipped = []
        for record, row in zip(documents.records, documents.rows.tolist(), strict=True):
            if cause := self._untestable.get(row):
                message = bad_record(record, RecordError(cause), skip_bad=self._options.skip_bad)
                skipped.append((row, message))
        return skipped

    def _build_batch(self, documents: Documents) -> _BatchResult:
        self._encoder.tally = PartCounts()
        selected = documents
        if self._selection:
            selected = documents.take(np.flatnonzero(self._is_read[documents.rows]))
        skipped = self._skipped_by_steps(documents)
        column = self._task.recipe.document_column or ""
        cleaning = {tag: remove(selected, rows, column) for tag, rows in self._removals.items()}
        batches, dropped = self._maker.make(selected)
        skipped += [(document.row, document.message) for document in dropped if document.message]
        return _BatchResult(
            rows=[
                (self._with_step_columns(batch, selected.rows[owners]), selected.positions[owners])
                for batch, owners in batches
            ],
            dropped=dropped,
            skipped=sorted(skipped)[:_MAX_LISTED],
            counts=self._encoder.tally,
            field_usage=self._maker.take_field_usage(),
            excerpts=self._excerpts(documents, dropped) if self._rewrite is not None else {},
            positions=documents.positions,
            pieces=documents.pieces,
            cleaning=cleaning,
        )

    def _cached_files(self) -> tuple[str | None, dict[str, str], list[str]]:
        """Return where the documents, the public columns and the removals are, from the part."""
        results = self._results
        if results is None:
            return None, {}, []

        def relative(step: int) -> str:
            return os.path.relpath(results.files.path(step), self._plan.part_dir(self._task).root)

        columns = {name: relative(step) for name, step in results.public_columns().items()}
        documents = None if self._rewrite is None else relative(self._rewrite)
        return documents, columns, list(map(relative, results.lane.removers))

    def _write_rows(self, reader: DocumentReader, writer: PartWriter, processes: int) -> _Totals:
        task = self._task
        totals = _Totals(self._selection.drops() if self._selection else Drops())
        tracks_longest = task.recipe.is_held_out and task.recipe.layout not in DOCUMENT_LAYOUTS
        for result in shared_map(self._build_batch, reader.batches(), processes):
            totals.add(result)
            for rows, _ in result.rows:
                writer.write(rows)
                if tracks_longest:
                    longest = task.recipe.longest_row(rows, self._encoder.staged.info)
                    totals.longest_row = max(totals.longest_row, longest)
        if self._rewrite is None and _columns(task):
            usage = self._maker.sample_other_columns(task.part.slice, self._plan.save_dir.cuts)
            totals.field_usage.append(usage)
        return totals

    def write(self, draft: Callable[[], PartDir], processes: int) -> None:
        """Write the rows, their origins, the drops and the receipt into the folder of `draft`."""
        task = self._task
        reader = self._reader()
        schema = self._with_step_columns(self._maker.empty_batch(), np.empty(0, np.int64)).schema
        writer = PartWriter(lambda: draft().data, schema, self._repeats_column)
        totals = self._write_rows(reader, writer, processes)
        data = writer.finish()
        part = draft()
        origins_size = _write_origins(part, _joined(totals.record_of_row))
        dropped = totals.drops.counts()
        drops_size = 0
        if dropped:
            listed = totals.drops.as_file(_joined(totals.positions), _joined(totals.pieces))
            drops_size = write_synced(part.drops, listed)

        counts = totals.counts
        cleanings = totals.cleanings
        source = reader.receipt()
        documents, step_columns, removals = self._cached_files()
        # A drawn split's slices are another's too, which counts what was read and rewritten.
        is_drawn = task.output.splits[task.split].is_drawn
        receipt = Receipt(
            slice=msgspec.to_builtins(task.part.slice.as_stored()),
            input_sha256=source.input_sha256,
            change_times=task.part.slice.change_times(),
            opened_files=source.opened_files,
            engine=self._encoder.name,
            records=counts.kept + sum(dropped.values()),
            kept=counts.kept,
            dropped=dropped,
            counts=dict(+counts.counts),
            label_counts=dict(counts.labels),
            warnings=self._warnings,
            skipped=totals.skipped,
            chunks=writer.chunks,
            size=data.size,
            sha256=data.sha256,
            longest_row=totals.longest_row,
            origins_size=origins_size,
            lines=source.lines,
            drops_size=drops_size,
            reading=merged(filter(None, totals.field_usage)) if task.output.reading else None,
            source_records=source.records,
            findings=self._findings,
            documents=documents,
            step_columns=step_columns,
            removals=removals,
            repeats_column=self._repeats_column,
            repeated_chunks=writer.repeated_chunks,
            cleaning=all_cleaning(cleanings if is_drawn else [source.cleaning, *cleanings]),
            passed_over={} if is_drawn else source.passed_over,
        )
        write_synced(part.receipt, msgspec.json.encode(receipt))


def _keep_earlier(plan: Plan, task: PartTask, draft: Callable[[], PartDir]) -> bool:
    """Link an earlier part's files into the draft, if its input has not been edited after all."""
    if task.part.earlier is None:
        return False
    earlier = plan.output_dir(task.output).part(task.split, task.part.earlier)
    receipt = read_receipt(earlier)
    slice_ = task.part.slice
    if not receipt:
        return False
    if receipt.input_sha256 != content_hash(slice_, _columns(task), plan.save_dir.cuts):
        return False
    for file in filter(Path.exists, (earlier.data, earlier.origins, earlier.drops)):
        try:
            (draft().root / file.name).hardlink_to(file)
        except OSError:  # the file system has no hard links, or the file is another user's
            sync(Path(shutil.copyfile(file, draft().root / file.name)))
    receipt = replace(receipt, change_times=slice_.change_times())
    write_synced(draft().receipt, msgspec.json.encode(receipt))
    return True


def build_part(plan: Plan, task: PartTask, *, processes: int = 1) -> None:
    """Build a part in a temporary folder, and rename that into place."""
    target = plan.part_dir(task)
    with ExitStack() as stack:
        # The folder is made only when it is first needed, so that a kill seldom leaves one behind.
        draft = cache(lambda: PartDir(stack.enter_context(temporary_folder(target.root))))

        def write(encoder: Encoder, warnings: list[str]) -> None:
            _PartBuilder(plan, task, encoder, warnings).write(draft, 1 if warnings else processes)

        if not _keep_earlier(plan, task, draft):
            with_encoder(write, plan, task.output.tokenizer, task.recipe, task.part.name)

        commit_draft(draft().root, target.root, lambda: read_receipt(target) is not None)
