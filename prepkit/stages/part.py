"""Building one part: read its documents, apply its selection, tokenize, write, commit."""

import io
import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from prepkit.errors import RecordError
from prepkit.kernels.columns import Array, from_numpy
from prepkit.plan.lanes import SliceFiles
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
from prepkit.store.commit import commit_draft, sync, temporary_folder, write_synced
from prepkit.store.drops import Drops
from prepkit.store.manifest import (
    DOCUMENT_LAYOUTS,
    REPEATS,
    Cleaning,
    FieldUsage,
    all_cleaning,
    step_column_name,
)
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
    reading: FieldUsage | None
    excerpts: dict[int, str]
    positions: Array  # of all of its documents
    pieces: Array
    cleaning: dict[str, Cleaning]


def _columns(task: PartTask) -> list[str] | None:
    return task.output.splits[task.split].options.columns(task.recipe.fields)


class _PartBuilder:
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

        self._results = self._rewrite = None
        self._selection: Selection | None = None
        self._findings: dict[str, Any] = {}
        self._removals: dict[str, Array] = {}  # by their steps' tags
        self._step_columns: dict[str, int] = {}  # those that the part holds, with their places
        self._repeats_column = ""
        if split.lane is not None:
            lane = plan.steps.lanes[split.lane]
            files = SliceFiles(plan.save_dir, lane, task.part.folder, task.part.compare_keys)
            self._results = SliceResults(files, task.part.slice)
            self._rewrite = lane.last_rewrite
            removals = self._results.removals().items()
            self._removals = {lane.steps[place].step.tag(): rows for place, rows in removals}
            public = self._results.public_columns()
            names = public if task.recipe.layout == "text" else lane.stored_columns
            self._step_columns = {name: public[name] for name in names}
            if REPEATS in names:
                self._repeats_column = self._name_of(REPEATS)
            filtering = [at for at, planned in enumerate(lane.steps) if planned.filters]
            if filtering := filtering or list(public.values()):
                count = len(self._results.file(filtering[0]))
                self._selection = self._results.selection(count, findings=self._findings)
        if self._selection:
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
        return step_column_name(step_column, [column.name for column in self._options.kept])

    def _with_step_columns(self, batch: pa.RecordBatch, rows: Array) -> pa.RecordBatch:
        if self._results is None:
            return batch
        places = set(self._step_columns.values())
        stored = {place: self._results.rows_of(place, rows) for place in places}
        for name, place in self._step_columns.items():
            values = from_numpy(stored[place][name], stored[place][HAS_VALUE])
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
                if isinstance(fields := documents.contents[row - documents.rows[0]], dict):
                    excerpts[row] = excerpt_of(reader.parts(fields))
        return excerpts

    def _make(self, documents: Documents) -> _BatchResult:
        self._encoder.tally = PartCounts()
        staying = documents
        skipped = []
        if self._selection:
            staying = documents.take(np.flatnonzero(self._is_read[documents.rows]))
            for index, row in enumerate(documents.rows.tolist() if self._untestable else ()):
                if cause := self._untestable.get(row):
                    record = documents.records[index]
                    message = bad_record(
                        record, RecordError(cause), skip_bad=self._options.skip_bad
                    )
                    skipped.append((row, message))
        column = self._task.recipe.document_column or ""
        cleaning = {tag: remove(staying, rows, column) for tag, rows in self._removals.items()}
        made, dropped = self._maker.make(staying)
        skipped += [(document.row, document.message) for document in dropped if document.message]
        return _BatchResult(
            [
                (self._with_step_columns(batch, staying.rows[owners]), staying.positions[owners])
                for batch, owners in made
            ],
            dropped,
            sorted(skipped)[:_MAX_LISTED],
            self._encoder.tally,
            self._maker.take_field_usage(),
            self._excerpts(documents, dropped) if self._rewrite is not None else {},
            documents.positions,
            documents.pieces,
            cleaning,
        )

    def _cached_files(self) -> tuple[str | None, dict[str, str], list[str]]:
        """Return where the documents, the public columns and the removals are, from the part."""
        if (results := self._results) is None:
            return None, {}, []

        def relative(place: int) -> str:
            return os.path.relpath(results.files.path(place), self._plan.part_dir(self._task).root)

        columns = {name: relative(place) for name, place in results.public_columns().items()}
        documents = None if self._rewrite is None else relative(self._rewrite)
        return documents, columns, list(map(relative, results.lane.removers))

    def write(self, draft: Callable[[], PartDir], processes: int) -> None:
        task = self._task
        recipe = task.recipe
        reader = self._reader()
        schema = self._with_step_columns(self._maker.empty_batch(), np.empty(0, np.int64)).schema
        writer = PartWriter(lambda: draft().data, schema, self._repeats_column)
        drops = self._selection.drops() if self._selection else Drops()
        counts = PartCounts()
        readings = []
        cleanings = []
        skipped = list[str]()
        origins, positions, pieces = ([np.empty(0, np.int64)] for _ in range(3))
        longest_row = 0
        for result in shared_map(self._make, reader.batches(), processes):
            counts.add(result.counts)
            readings.append(result.reading)
            cleanings.append(result.cleaning)
            positions.append(result.positions)
            pieces.append(result.pieces)
            skipped = [*skipped, *(message for _, message in result.skipped)][:_MAX_LISTED]
            drops.excerpts |= result.excerpts
            for reason in dict.fromkeys(document.reason for document in result.dropped):
                chosen = [document for document in result.dropped if document.reason == reason]
                drops.add(np.array([d.row for d in chosen]), reason, [d.because for d in chosen])
            for rows, of_records in result.rows:
                writer.write(rows)
                origins.append(of_records)
                if recipe.is_held_out and recipe.layout not in DOCUMENT_LAYOUTS:
                    longest_row = max(
                        longest_row, recipe.longest_row(rows, self._encoder.staged.info)
                    )
        if self._rewrite is None and _columns(task):
            readings.append(
                self._maker.sample_other_columns(task.part.slice, self._plan.save_dir.cuts)
            )

        data = writer.finish()
        part = draft()
        origins_size = drops_size = 0
        record_of_row = np.concatenate(origins)
        if not np.array_equal(record_of_row, np.arange(len(record_of_row))):
            saved = io.BytesIO()
            np.save(saved, record_of_row.astype(np.min_scalar_type(record_of_row[-1])))
            origins_size = write_synced(part.origins, saved.getvalue())
        if dropped := drops.counts():
            listed = drops.as_file(np.concatenate(positions), np.concatenate(pieces))
            drops_size = write_synced(part.drops, listed)
        source = reader.receipt()
        documents, step_columns, removals = self._cached_files()
        # A drawn split's slices are another's too, which counts what was read and rewritten.
        is_drawn = task.output.splits[task.split].is_drawn
        receipt = Receipt(
            slice=msgspec.to_builtins(task.part.slice.for_finding()),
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
            skipped=skipped,
            chunks=writer.chunks,
            size=data.size,
            sha256=data.sha256,
            longest_row=longest_row,
            origins_size=origins_size,
            lines=source.lines,
            drops_size=drops_size,
            reading=merged(filter(None, readings)) if task.output.reading else None,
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
    if not receipt or receipt.input_sha256 != content_hash(
        slice_, _columns(task), plan.save_dir.cuts
    ):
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
    target = plan.part_dir(task)
    with ExitStack() as stack:
        draft = cache(lambda: PartDir(stack.enter_context(temporary_folder(target.root))))

        def write(encoder: Encoder, warnings: list[str]) -> None:
            _PartBuilder(plan, task, encoder, warnings).write(draft, 1 if warnings else processes)

        if not _keep_earlier(plan, task, draft):
            with_encoder(write, plan, task.output.tokenizer, task.recipe, task.part.name)

        commit_draft(draft().root, target.root, lambda: read_receipt(target) is not None)
