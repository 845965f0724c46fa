"""A catalogue task as an Input: from a mirror, its publisher's files or the Hub, or made up."""

import dataclasses
import logging
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from msgspec.structs import replace

from prepkit.errors import UnreachableError, unknown
from prepkit.job.choices import Task, changes_of
from prepkit.job.options import Job, given_options
from prepkit.plan.inputs import Input, PlanContext
from prepkit.plan.splits import choose_splits, parse_splits
from prepkit.sources.benchmarks.articles import slice_articles
from prepkit.sources.benchmarks.mirror import find_original, from_hub, from_mirror
from prepkit.sources.documents import ReadOptions
from prepkit.sources.fields.kept import kept_columns
from prepkit.sources.fields.lookup import split_commas
from prepkit.sources.fields.parsing import fields_of
from prepkit.sources.formats.tables import count_rows, read_parquet
from prepkit.sources.records import File, Piece, SizedSlice, Slice
from prepkit.sources.sampling import SlicedData
from prepkit.sources.slicing import uncut
from prepkit.sources.split_names import held_out_splits, in_usual_order
from prepkit.sources.storage.files import pin_local
from prepkit.store.manifest import SourceInfo

log = logging.getLogger("prepkit")

ORIGINAL = "original"  # the revision of an output that was made from its publisher's files

Files = dict[str, list[File]]
Slices = dict[str, list[SizedSlice]]


def _pinned(paths: dict[str, list[Path]]) -> Files:
    return {split: list(map(pin_local, paths[split])) for split in paths}


def _from_data_root(task: Task, mirror: Path, shards: int | None) -> tuple[Files, str | None]:
    try:
        return _pinned(from_mirror(task.source, mirror, shards)), None
    except UnreachableError as error:
        found = find_original(task.original, mirror, shards)
        if found is None:
            raise UnreachableError(
                f"{error} The publisher's own download would do too, as "
                f"{mirror / task.original.folders[0]}."
            ) from None
    log.info("%s is read from the publisher's files in %s", task.output, found[0])
    is_glue_test = any(file.path.endswith("/test.tsv") for file in found[1].get("test", []))
    if is_glue_test and "test" not in task.unlabelled:
        labelled = task.original.files[-1][1]
        log.warning("The test split of %s has no labels without %s.", task.output, labelled)
    return found[1], ORIGINAL


def _check_records(task: Task, files: Files) -> None:
    for split, published in zip(task.splits, task.records, strict=False):
        if (found := sum(map(count_rows, files.get(split, [])))) != published:
            log.warning(
                "The Hub's %s has changed: its %s split has %s records, not the published %s. "
                "For the published data, give --data-root the publisher's files.",
                *(task.source.name, split, f"{found:,}", f"{published:,}"),
            )


def _task_files(task: Task, places: PlanContext, shards: int | None) -> tuple[Files, str | None]:
    """Each split's files, and their revision."""
    if places.mirror:
        files, revision = _from_data_root(task, places.mirror, shards)
    else:
        files = from_hub(task.source, places.save_dir.downloads, shards)
        revision = task.source.revision
        _check_records(task, files)
    if absent := [split for split in task.splits if split not in files]:
        log.warning("The source of %s has no %s split.", task.output, " or ".join(absent))
    return {split: files[split] for split in in_usual_order(list(files))}, revision


def _subject_runs(file: File) -> Iterator[tuple[str, Piece, int]]:
    """Each run of one subject in a file, with its weight."""
    if file.form:
        yield file.tag, Piece(file), file.weight
        return
    records = read_parquet(Piece(file), ["subject"])
    for subject, run in groupby(records, lambda record: fields_of(record).get("subject")):
        numbers = [record.number for record in run]
        yield subject or "", Piece(file, (numbers[0] - 1, numbers[-1])), len(numbers) * 512


def _by_subject(files: Files, job: Job) -> Slices:
    """The rows of the chosen subjects. A split that has none of them is left out."""
    chosen, known, splits = split_commas(job.subjects), set[str](), {}
    for split, split_files in files.items():
        runs = [run for file in split_files for run in _subject_runs(file)]
        known.update(subject for subject, _, _ in runs)
        if kept := [(piece, weight) for subject, piece, weight in runs if subject in chosen]:
            pieces, weights = zip(*kept, strict=True)
            splits[split] = [SizedSlice(Slice(pieces, limit=job.limit), sum(weights))]
    for subject in chosen:
        if subject not in known:
            raise unknown("subject", subject, sorted(known - {""}))
    return splits


def _sliced(task: Task, files: list[File], job: Job, places: PlanContext) -> list[SizedSlice]:
    weight = sum(file.weight for file in files)
    if files[0].form and len(files) > 1 and weight <= places.slice_bytes and not job.limit:
        return [SizedSlice(Slice(tuple(map(Piece, files))), weight)]  # not one for each subject
    if task.articles and not job.limit:
        return slice_articles(files, places.slice_bytes)
    return places.slice(files, job.limit, "article" if task.articles else "line")


def _real(task: Task, job: Job, places: PlanContext) -> tuple[SourceInfo, Slices]:
    shards = task.shards and (job.c4_shards or task.shards)
    files, revision = _task_files(task, places, shards)
    source = SourceInfo(name=task.source.name, revision=revision, limit=job.limit, shards=shards)
    if job.subjects and task.subjects:
        return replace(source, subjects=sorted(split_commas(job.subjects))), _by_subject(files, job)
    return source, {split: _sliced(task, files[split], job, places) for split in files}


def _sliced_data(job: Job, splits: Slices, places: PlanContext) -> SlicedData:
    options = ReadOptions(skip_bad=bool(job.skip_bad))
    data = SlicedData(given_options(job), {}, splits, options, places.save_dir)
    if not job.keep_columns:
        return data
    contents = data.sample_of(uncut(slices[:1])[0] for slices in splits.values()).contents
    sample = [fields for fields in contents if isinstance(fields, dict)]
    kept = kept_columns(split_commas(job.keep_columns), sample)
    return dataclasses.replace(data, read_options=replace(options, kept=kept))


def task_input(task: Task, job: Job, places: PlanContext) -> Input:
    given = given_options(job)
    shared = {o.name: given[o.name] for o in task.recipe.options if o.is_shared and o.name in given}
    recipe = task.recipe.with_shared(shared)
    seq_len = job.seq_len or task.seq_len
    changes = replace(changes_of(job), source_lang=None, target_lang=None)

    def as_input(source: SourceInfo, splits: Slices, *, is_synthetic: bool) -> Input:
        splits = choose_splits(splits, job.splits)
        renamed = {source: name for name, source in parse_splits(job.splits)}
        return Input(
            task.output,
            replace(source, splits=renamed),
            recipe,
            seq_len,
            _sliced_data(job, splits, places),
            synthetic=is_synthetic,
            changes=changes,
            held_out=held_out_splits(splits),
        )

    if not job.synthetic:
        try:
            return as_input(*_real(task, job, places), is_synthetic=False)
        except UnreachableError as error:
            if not job.synthetic_fallback:
                raise
            log.warning("%s gets SYNTHETIC rows, not real data. %s", task.output, error)
    specs = {split: task.synthetic(split, job.limit) for split in task.splits}
    splits = {
        split: [SizedSlice(Slice(synthetic=spec), spec.rows * 512)] for split, spec in specs.items()
    }
    return as_input(SourceInfo(name=task.source.name, limit=job.limit), splits, is_synthetic=True)
