"""Jobs from Python: `prepare`, `submit` and `source`."""

import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import fields
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec

from prepkit.errors import InputError, PrepkitError, RecordError, require_at_least, unknown
from prepkit.job.choices import recipe_from_options
from prepkit.job.job_file import combine, from_mapping, with_profile
from prepkit.job.options import Job, Slurm, check_ranges, given_options
from prepkit.launch.run import Run
from prepkit.launch.start import plan_job
from prepkit.launch.status.monitor import Monitor, Status
from prepkit.plan.file_options import with_file_options
from prepkit.plan.inputs import PlanContext
from prepkit.plan.splits import settle_splits
from prepkit.plan.user_files import user_files
from prepkit.sources.documents import Omitted, bad_record
from prepkit.sources.fields.parsing import fields_of
from prepkit.sources.read import SliceReader
from prepkit.sources.records import Fields, File, Piece, Slice
from prepkit.sources.rewritten import Rewriter
from prepkit.sources.storage import remote
from prepkit.sources.storage.hub_datasets import save_object
from prepkit.steps.map_function import find_mapper, load_mapper, name_of
from prepkit.store.paths import SaveDir

log = logging.getLogger("prepkit")

PathLike = str | os.PathLike[str]

_SLURM_OPTIONS = [field.name for field in fields(Slurm)]
# The options that `source` takes.
_SOURCE_OPTIONS = {
    "data",
    "dataset",
    "config",
    "revision",
    "splits",
    "data_root",
    "save_dir",
    "storage_options",
    "input_format",
    "records",
    "document",
    "encoding",
    "delimiter",
    "quoting",
    "quote_char",
    "columns",
    "skip_lines",
    "map",
    "limit",
    "skip_bad",
    "download",
    # The recipe says which files belong together, such as train.en and train.de.
    "recipe",
    "source_lang",
    "target_lang",
}


def _without_objects(options: Mapping[str, Any], save_dir: SaveDir) -> dict[str, Any]:
    """Replace the functions and `datasets` objects in some options by names that a job can find."""
    plain = dict(options)
    if callable(plain.get("map")):
        plain["map"] = name_of(plain["map"])
    data = plain.get("data")
    splits = dict(data) if isinstance(data, Mapping) else {"train": data}
    objects = {split: value for split, value in splits.items() if hasattr(value, "features")}
    if objects:
        if plain.get("recipe") and not plain.get("name"):
            raise InputError("A datasets object has no name of its own. Give name=.")
        saved = {split: save_object(value, save_dir.downloads) for split, value in objects.items()}
        paths = {str(split): path for split, path in (splits | saved).items()}
        plain["data"] = paths if isinstance(data, Mapping) else paths["train"]
    if plain.get("datasets"):
        plain["datasets"] = [_without_objects(table, save_dir) for table in plain["datasets"]]
    return plain


def _read_options(job_file: PathLike | None, options: Mapping[str, Any]) -> tuple[Job, Slurm]:
    """Return the options of a call from Python, laid over those of its job file."""
    path = Path(job_file) if job_file else None
    save_dir = options.get("save_dir")
    if not save_dir:
        job_in_file, _ = combine(path, Job(), Slurm())
        save_dir = job_in_file.save_dir
    plain = _without_objects(options, SaveDir.at(save_dir))
    for_slurm = {name: value for name, value in plain.items() if name in _SLURM_OPTIONS}
    for_job = {name: value for name, value in plain.items() if name not in _SLURM_OPTIONS}
    where = "In the arguments"
    return combine(path, from_mapping(Job, for_job, where), from_mapping(Slurm, for_slurm, where))


def finished(status: Status) -> dict[str, Path]:
    """Log an ended run's warnings. Return its outputs by `<model>/<task>`, or raise its error."""
    for output in status.outputs:
        for notice in (*output.warnings, *output.notices):
            log.warning("%s/%s: %s", output.model, output.task, notice)
    for warning in status.warnings:
        log.warning("%s", warning)
    if status.state != "done":
        errors = [f"{', '.join(failure.where)}: {failure.message}" for failure in status.failures]
        kind = InputError if status.exit_status == InputError.exit_status else PrepkitError
        raise kind("\n".join(errors) or f"Run {status.run} {status.state}. {status.check}")
    return {f"{output.model}/{output.task}": Path(output.path) for output in status.outputs}


def prepare(
    job_file: PathLike | None = None, *, workers: int | None = None, **options: Any
) -> dict[str, Path]:
    """Do `prepkit run`, with its flags as options, and return the outputs by `<model>/<task>`."""
    require_at_least(1, workers=workers)
    job, _ = _read_options(job_file, options)
    for_slurm = [name for name in _SLURM_OPTIONS if options.get(name) is not None]
    if for_slurm:
        log.warning("prepare() runs here, so %s has no effect. See submit().", for_slurm[0])
    planned = plan_job(job, job_file=Path(job_file) if job_file else None)
    run = planned.run_here(workers, check=bool(job.test))
    return finished(Monitor(run).wait())


class Submitted:
    """A run that has been queued."""

    def __init__(self, run: Run) -> None:
        self._monitor = Monitor(run)
        self.name = run.name
        self.job_ids = [job.id for job in run.launch().jobs]

    def status(self) -> dict[str, Any]:
        """Return what `prepkit status --json` prints."""
        return dict(msgspec.to_builtins(self._monitor.status()))

    def wait(self) -> dict[str, Path]:
        """Wait for the run. Return its outputs by `<model>/<task>`, or raise its error."""
        return finished(self._monitor.wait())


def submit(job_file: PathLike | None = None, **options: Any) -> Submitted:
    """Do `prepkit submit`. Return once the jobs are queued, or without Slurm, once it is done."""
    job, slurm = _read_options(job_file, options)
    planned = plan_job(job, slurm, job_file=Path(job_file) if job_file else None)
    if planned.site:
        run, _ = planned.queue()
    else:
        run = planned.run_here(workers=None, check=True)
    return Submitted(run)


class RawRecords:
    """A dataset's records as dicts. Each file is a shard, which can be read alone."""

    def __init__(
        self,
        shards: dict[str, Slice],
        secrets: remote.Secrets,
        *,
        rewriter: Rewriter | None,
        limit: int | None,
        skip_bad: bool,
    ) -> None:
        self._shards = shards
        self._secrets = secrets
        self._rewriter = rewriter
        self._limit = limit
        self._skip_bad = skip_bad

    @property
    def shard_names(self) -> list[str]:
        return list(self._shards)

    def open_shard(self, name: str) -> Iterator[Fields]:
        if name not in self._shards:
            raise unknown("shard", name, self._shards)
        return self._read([self._shards[name]])

    def _read(self, shards: list[Slice]) -> Iterator[Fields]:
        records = chain.from_iterable(SliceReader(shard, None, cuts=Path()) for shard in shards)
        stream = islice(records, self._limit)
        while True:
            with remote.using(self._secrets):  # not across a yield: sources may be interleaved
                record = next(stream, None)
            if record is None:
                return
            try:
                parsed = fields_of(record)
                results = self._rewriter(parsed) if self._rewriter else [parsed]
                if not isinstance(results, Omitted):
                    yield from results
            except RecordError as error:
                log.warning("Skipped %s", bad_record(record, error, skip_bad=self._skip_bad))

    def __iter__(self) -> Iterator[Fields]:
        return self._read(list(self._shards.values()))


def _shard_name(file: File) -> str:
    return f"{file.path} ({file.split.split})" if file.split else file.path


def source(data: Any = None, split: str = "train", **options: Any) -> RawRecords:
    """Return the records of whatever `prepare` takes as `data` or `dataset`, as dicts."""
    job, slurm = _read_options(None, {"data": data, **options})
    if others := {*given_options(job), *given_options(slurm)} - _SOURCE_OPTIONS:
        raise InputError(f"source() gives records, so it takes no {min(others)}=. Leave it out.")
    check_ranges(job)
    job, _ = with_profile(job, slurm)
    if not (job.data or job.dataset):
        raise InputError("Give source() paths, a datasets object or dataset=.")
    if job.recipe or {"source_lang", "target_lang"} & given_options(job).keys():
        recipe_from_options(job)  # only to refuse options that do not fit
    secrets = remote.Secrets(job.storage_options or {})
    with remote.using(secrets):
        context = PlanContext.of(job)
        pinned, _, data_options = user_files(job, context, download=bool(job.download))
        files = with_file_options(settle_splits(pinned, data_options, context), data_options)
    if split not in files:
        raise unknown("split", split, files)
    document = data_options.document or "line"
    shards = {_shard_name(file): Slice((Piece(file),), document=document) for file in files[split]}
    function = given_options(job).get("map")
    rewriter = load_mapper(find_mapper(function)) if function else None
    return RawRecords(
        shards, secrets, rewriter=rewriter, limit=job.limit, skip_bad=bool(job.skip_bad)
    )
