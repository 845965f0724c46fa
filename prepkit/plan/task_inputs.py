"""A catalogue task as a plan's input: from a mirror, its publisher or the Hub, or made up."""

import dataclasses
import logging
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from msgspec.structs import replace

from prepkit.errors import UnreachableError, unknown
from prepkit.job.choices import Task, changes_of
from prepkit.job.options import Job, given_options
from prepkit.plan.inputs import DatasetInput, PlanContext
from prepkit.plan.splits import choose_splits, parse_splits
from prepkit.sources.benchmarks.articles import slice_articles
from prepkit.sources.benchmarks.mirror import find_original, from_hub, from_mirror
from prepkit.sources.documents import ReadOptions
from prepkit.sources.fields.kept import kept_columns
from prepkit.sources.fields.lookup import split_commas
from prepkit.sources.fields.parsing import fields_of
from prepkit.sources.formats.tables import count_rows, read_parquet
from prepkit.sources.records import File, Files, Piece, SizedSlice, Slice
from prepkit.sources.sampling import SlicedData
from prepkit.sources.slicing import uncut
from prepkit.sources.split_names import held_out_splits, in_usual_order
from prepkit.sources.storage.files import pin_local
from prepkit.store.manifest import SourceInfo

log = logging.getLogger("prepkit")

ORIGINAL = "original"  # the revision of an output that was made from its publisher's files

_TYPICAL_RECORD_BYTES = 512

Slices = dict[str, list[SizedSlice]]  # by split


def _pinned(paths: dict[str, list[Path]]) -> Files:
    return {split: list(map(pin_local, paths[split])) for split in paths}


def _from_data_root(task: Task, mirror: Path, shards: int | None) -> tuple[Files, str | None]:
    """Return a task's files in a mirror, with the revision ORIGINAL if they are the publisher's."""
    try:
        return _pinned(from_mirror(task.source, mirror, shards)), None
    except UnreachableError as error:
        original = find_original(task.original, mirror, shards)
        if original is None:
            raise UnreachableError(
                f"{error} The publisher's own download would do too, as "
                f"{mirror / task.original.folders[0]}."
            ) from None
    folder, files = original
    log.info("%s is read from the publisher's files in %s", task.output, folder)
    is_glue_test = any(file.path.endswith("/test.tsv") for file in files.get("test", []))
    if is_glue_test and "test" not in task.unlabelled:
        _, labelled_file, *_ = task.original.files[-1]
        log.warning("The test split of %s has no labels without %s.", task.output, labelled_file)
    return files, ORIGINAL


def _warn_if_changed(task: Task, files: Files) -> None:
    """Warn of each split that does not have the number of records that was published."""
    for split, published in zip(task.splits, task.records, strict=False):
        records = sum(count_rows(file) for file in files.get(split, []))
        if records != published:
            log.warning(
                "The Hub's %s has changed: its %s split has %s records, not the published %s. "
                "For the published data, give --data-root the publisher's files.",
                task.source.name,
                split,
                f"{records:,}",
                f"{published:,}",
            )


def _task_files(task: Task, context: PlanContext, shards: int | None) -> tuple[Files, str | None]:
    """Return each split's files, from the mirror or else the Hub, and their revision."""
    if context.mirror:
        files, revision = _from_data_root(task, context.mirror, shards)
    else:
        files = from_hub(task.source, context.save_dir.downloads, shards)
        revision = task.source.revision
        _warn_if_changed(task, files)
    if absent := [split for split in task.splits if split not in files]:
        log.warning("The source of %s has no %s split.", task.output, " or ".join(absent))
    return {split: files[split] for split in in_usual_order(list(files))}, revision


def _pieces_by_subject(file: File) -> Iterator[tuple[str, Piece, int]]:
    """Yield each stretch of a file that has one subject: the subject, the piece and its bytes."""
    if file.form:  # a publisher has a file for each subject
        yield file.tag, Piece(file), file.weight
        return
    records = read_parquet(Piece(file), ["subject"])
    for subject, stretch in groupby(records, lambda record: fields_of(record).get("subject")):
        numbers = [record.number for record in stretch]  # from 1
        piece = Piece(file, (numbers[0] - 1, numbers[-1]))
        yield subject or "", piece, len(numbers) * _TYPICAL_RECORD_BYTES


def _slices_of_subjects(files: Files, job: Job) -> Slices:
    """Return the rows of the chosen subjects, as one slice for each split that has any."""
    chosen = split_commas(job.subjects)
    known = set[str]()
    splits = {}
    for split, split_files in files.items():
        pieces = []
        text_bytes = 0
        for file in split_files:
            for subject, piece, piece_bytes in _pieces_by_subject(file):
                known.add(subject)
                if subject in chosen:
                    pieces.append(piece)
                    text_bytes += piece_bytes
        if pieces:
            splits[split] = [SizedSlice(Slice(tuple(pieces), limit=job.limit), text_bytes)]
    for subject in chosen:
        if subject not in known:
            raise unknown("subject", subject, sorted(known - {""}))
    return splits


def _slice_split(task: Task, files: list[File], job: Job, context: PlanContext) -> list[SizedSlice]:
    text_bytes = sum(file.weight for file in files)
    are_publishers_files = files[0].form and len(files) > 1
    if are_publishers_files and text_bytes <= context.slice_bytes and not job.limit:
        # One slice for all, and not one for each subject's small file.
        return [SizedSlice(Slice(tuple(map(Piece, files))), text_bytes)]
    if task.articles and not job.limit:
        return slice_articles(files, context.slice_bytes)
    return context.slice(files, job.limit, "article" if task.articles else "line")


def shard_count(task: Task, job: Job) -> int | None:
    """Return how many of a task's files to take, if it is too large to take them all."""
    if task.shards and job.c4_shards:
        return job.c4_shards
    return task.shards


def _real_slices(task: Task, job: Job, context: PlanContext) -> tuple[SourceInfo, Slices]:
    shards = shard_count(task, job)
    files, revision = _task_files(task, context, shards)
    source = SourceInfo(name=task.source.name, revision=revision, limit=job.limit, shards=shards)
    if job.subjects and task.subjects:
        source = replace(source, subjects=sorted(split_commas(job.subjects)))
        return source, _slices_of_subjects(files, job)
    return source, {split: _slice_split(task, files[split], job, context) for split in files}


def _synthetic_slices(task: Task, job: Job) -> tuple[SourceInfo, Slices]:
    splits = {}
    for split in task.splits:
        spec = task.synthetic(split, job.limit)
        splits[split] = [SizedSlice(Slice(synthetic=spec), spec.rows * _TYPICAL_RECORD_BYTES)]
    return SourceInfo(name=task.source.name, limit=job.limit), splits


def _sliced_data(job: Job, splits: Slices, context: PlanContext) -> SlicedData:
    """Return a task's slices with how to read them, which includes the columns to keep."""
    options = ReadOptions(skip_bad=bool(job.skip_bad))
    data = SlicedData(given_options(job), {}, splits, options, context.save_dir)
    if not job.keep_columns:
        return data
    contents = data.sample_of(uncut(slices[:1])[0] for slices in splits.values()).contents
    sample = [fields for fields in contents if isinstance(fields, dict)]
    kept = kept_columns(split_commas(job.keep_columns), sample)
    return dataclasses.replace(data, read_options=replace(options, kept=kept))


def task_input(task: Task, job: Job, context: PlanContext) -> DatasetInput:
    """Find and slice a task's data, or make rows up where the job asks for that."""
    job_options = given_options(job)
    shared_options = {
        option.name: job_options[option.name]
        for option in task.recipe.options
        if option.is_shared and option.name in job_options
    }
    recipe = task.recipe.with_shared(shared_options)
    seq_len = job.seq_len or task.seq_len
    changes = replace(changes_of(job), source_lang=None, target_lang=None)

    def as_input(source: SourceInfo, splits: Slices, *, is_synthetic: bool) -> DatasetInput:
        splits = choose_splits(splits, job.splits)
        new_names = {old_name: name for name, old_name in parse_splits(job.splits)}
        return DatasetInput(
            name=task.output,
            source=replace(source, splits=new_names),
            recipe=recipe,
            seq_len=seq_len,
            data=_sliced_data(job, splits, context),
            synthetic=is_synthetic,
            changes=changes,
            held_out=held_out_splits(splits),
        )

    if not job.synthetic:
        try:
            return as_input(*_real_slices(task, job, context), is_synthetic=False)
        except UnreachableError as error:
            if not job.synthetic_fallback:
                raise
            log.warning("%s gets SYNTHETIC rows, not real data. %s", task.output, error)
    return as_input(*_synthetic_slices(task, job), is_synthetic=True)
