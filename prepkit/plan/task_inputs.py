"""A catalogue task as an Input: from a mirror, from the Hub, or made up."""

import logging
from itertools import groupby

from msgspec.structs import replace

from prepkit.errors import UnreachableError, unknown
from prepkit.plan.catalogue import Task
from prepkit.plan.inputs import Input, Places, in_usual_order
from prepkit.plan.job import Job, split_commas
from prepkit.recipes import ExtractiveQa, MultipleChoice
from prepkit.sources.files import pin_local
from prepkit.sources.mirror import from_hub, from_mirror
from prepkit.sources.read import fields_of
from prepkit.sources.records import File, Piece, Slice
from prepkit.sources.slicing import Sized
from prepkit.sources.tables import read_parquet
from prepkit.store.manifest import SourceInfo

log = logging.getLogger("prepkit")


def task_files(task: Task, places: Places, shards: int | None) -> dict[str, list[File]]:
    shards = task.shards and (shards or task.shards)
    if places.mirror:
        found = from_mirror(task.source, places.mirror, shards)
    else:
        found = from_hub(task.source, places.save_dir.downloads, shards)
    if absent := [split for split in task.splits if split not in found]:
        log.warning("The source of %s has no %s split.", task.output, " or ".join(absent))
    return {split: list(map(pin_local, found[split])) for split in in_usual_order(list(found))}


def _by_subject(files: dict[str, list[File]], job: Job) -> dict[str, list[Sized]]:
    """The rows of the chosen subjects. A split that has none of them is left out."""
    chosen, known, splits = split_commas(job.subjects), set[str](), {}
    for split, split_files in files.items():
        pieces, rows = [], 0
        for file in split_files:
            records = read_parquet(Piece(file), ["subject"])
            for subject, run in groupby(records, lambda record: fields_of(record).get("subject")):
                known.add(subject or "")
                numbers = [record.number for record in run]
                if subject in chosen:
                    pieces.append(Piece(file, (numbers[0] - 1, numbers[-1])))
                    rows += len(numbers)
        if pieces:
            splits[split] = [Sized(Slice(tuple(pieces), limit=job.limit), rows * 512)]
    for subject in chosen:
        if subject not in known:
            raise unknown("subject", subject, sorted(known - {""}))
    return splits


def _real_splits(task: Task, job: Job, places: Places) -> dict[str, list[Sized]]:
    files = task_files(task, places, job.c4_shards)
    if job.subjects and isinstance(task.recipe, MultipleChoice):
        return _by_subject(files, job)
    return {
        split: places.slice(split_files, job.limit, "article" if task.articles else "line")
        for split, split_files in files.items()
    }


def task_input(task: Task, job: Job, places: Places) -> Input:
    recipe = task.recipe
    if isinstance(recipe, ExtractiveQa):
        recipe = replace(recipe, stride=job.stride)
    seq_len = job.seq_len or task.seq_len
    if not job.synthetic:
        source = SourceInfo(
            name=task.source.name,
            revision=None if places.mirror else task.source.revision,
            limit=job.limit,
            shards=task.shards and (job.c4_shards or task.shards),
            subjects=sorted(split_commas(job.subjects))
            if isinstance(recipe, MultipleChoice)
            else [],
        )
        try:
            return Input(task.output, source, recipe, seq_len, _real_splits(task, job, places))
        except UnreachableError as error:
            if not job.synthetic_fallback:
                raise
            log.warning("%s gets SYNTHETIC rows, not real data. %s", task.output, error)
    specs = {split: task.synthetic(split, job.limit) for split in task.splits}
    splits = {
        split: [Sized(Slice(synthetic=spec), spec.rows * 512)] for split, spec in specs.items()
    }
    source = SourceInfo(name=task.source.name, limit=job.limit)
    return Input(task.output, source, recipe, seq_len, splits, synthetic=True)
