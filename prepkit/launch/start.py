"""Starting a job: plan it, then run it here or queue it. The command line and Python share this."""

import logging
import shlex
import tempfile
import weakref
from collections.abc import Callable
from contextlib import chdir, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from prepkit.errors import InputError
from prepkit.job.job_file import from_mapping, naming, with_profile
from prepkit.job.options import Data, Job, Slurm, given_options, overlay
from prepkit.job.urls import with_public_urls
from prepkit.launch.command_line import command_of, flags_of
from prepkit.launch.local import heartbeat, run_here
from prepkit.launch.overlap import (
    Overlapping,
    earlier_overlapping,
    is_sound,
    refuse_loss_to_come,
    same_work,
    surveyed,
)
from prepkit.launch.run import Launch, Run, RunOptions, store_draft
from prepkit.launch.slurm import scheduler
from prepkit.launch.slurm.requests import Site, check_options
from prepkit.plan.costs import fetch_inputs, slices_to_read
from prepkit.plan.inputs import PlanContext
from prepkit.plan.plan import Plan
from prepkit.plan.planner import Draft, make_plan
from prepkit.sources.storage import remote
from prepkit.stages import STAGES, stages_of
from prepkit.stages.base import Stage
from prepkit.stages.encoders import is_worth_an_engine
from prepkit.store.commit import discard, require_writable, write_json
from prepkit.store.paths import SaveDir
from prepkit.store.users import mark_planning
from prepkit.tokenize.staging import with_engines

log = logging.getLogger("prepkit")


def _given(options: Data | Slurm) -> dict[str, Any]:
    """Return the options that were given, less the storage options, which may be secret."""
    given = given_options(options)
    given.pop("storage_options", None)

    if "datasets" in given:
        given["datasets"] = list(map(_given, given["datasets"]))
    return given


@dataclass(frozen=True)
class PlannedJob:
    draft: Draft
    asked: RunOptions
    credentials: remote.Secrets = field(repr=False)
    slurm: Slurm
    site: Site | None  # None: on this machine
    end_planning: Callable[[], object] = lambda: None  # after which `clean` goes by the run

    @property
    def plan(self) -> Plan:
        return self.draft.plan

    @property
    def secrets(self) -> dict[str, str]:
        return self.credentials.environment()

    @cached_property
    def stages(self) -> list[Stage]:
        return stages_of(self.draft.stored_plan, Run.next(self.plan.save_dir).folder)

    def build_in_process(self) -> None:
        """Carry out the stages up to the seal here, with no run and no worker."""
        with (
            tempfile.TemporaryDirectory(prefix="prepkit-") as local,
            remote.using(self.credentials),
        ):
            (folder := Path(local, "run-0")).mkdir()
            store_draft(self.draft, folder)
            for stage in stages_of(self.draft.stored_plan, folder):
                for item in () if stage.is_check else stage.items:
                    stage.run(item)
        self.end_planning()

    def _create(self, **launch: Any) -> Run:
        require_writable(self.plan.save_dir.runs)
        fetch_inputs(self.draft)
        launch["offline"] = not self.asked.job.get("stream")
        if self.site:
            launch |= {"slurm_tmp": self.site.tmp, "cluster": self.site.cluster}
        run = Run.create(self.draft, self.asked, Launch(local_dir=self.slurm.local_dir, **launch))
        self.end_planning()
        return run

    def _admit(self, run: Run) -> Overlapping:
        """The earlier runs that overlap a new one, which is withdrawn if it would undo theirs."""
        others = earlier_overlapping(run)
        try:
            refuse_loss_to_come(self.plan, others)
        except InputError:
            discard(run.folder)
            raise
        for output in self.plan.stale if self.asked.job.get("rebuild") else []:
            salt = output.description.options["rebuild"]  # so that it can be resumed
            write_json(self.plan.output_dir(output).rebuild_mark, salt)
        return others

    @property
    def has_work(self) -> bool:
        return any(stage.items for stage in self.stages if not stage.is_check)

    def latest_run(self, *, or_live: bool = False) -> Run | None:
        """With nothing to build, the latest run stays the latest if it made just these outputs."""
        for run, survey in surveyed([] if self.has_work else Run.all(self.plan.save_dir)[-1:]):
            with suppress(InputError):  # it is damaged
                is_usable = or_live if survey.is_live else not (run.needed() or run.plan.refused)
                if is_usable and same_work(run.plan, self.plan):
                    return run
        return None

    def run_here(
        self, workers: int | None, *, check: bool, on_tick: Callable[[Run], object] = lambda _: None
    ) -> Run:
        if done := self.latest_run():
            self.end_planning()
            return done
        run = self._create(kind="local", checks=check and self.has_work)
        after = [other for other, survey in self._admit(run) if survey.is_surely_building]
        run_here(
            run,
            after,
            workers,
            self.secrets,
            lambda: on_tick(run),
        )
        return run

    def queue(self) -> tuple[Run, bool]:
        """The run that does this work, and whether it is a new one."""
        from prepkit.launch.slurm.submit import Submission

        assert self.site
        if not self.has_work:  # its check may still be waiting for a GPU
            return self.latest_run(or_live=True) or self.run_here(None, check=False), False
        submission = Submission(self.stages, self.slurm, self.site)
        run = self._create(kind="slurm", checks=True, no_gpu=submission.no_gpu)
        with heartbeat(run):
            others = self._admit(run)
            joined = next(
                (o for o, s in others if same_work(o.plan, self.plan) and is_sound(o, s)), None
            )
            if joined is None:
                for other, _ in others:
                    log.warning(
                        "%s is building some of the same outputs, and goes first.", other.name
                    )
                after = [job.id for _, survey in others for job in survey.building_jobs]
                submission.queue(run, after, self.secrets)
        if joined:
            discard(run.folder)
        return joined or run, joined is None

    def hand_over(self) -> Run:
        """A run for someone's own sbatch scripts."""
        files = (piece.file for slice_ in slices_to_read(self.draft) for piece in slice_.pieces)
        if self.secrets and any(file.is_remote and not (file.copy or file.hub) for file in files):
            raise InputError(
                "A script cannot hold --storage-options or a signed URL. Add --download, or give "
                "the job its credentials through the environment."
            )
        run = self._create(kind="manual")
        self._admit(run)
        run.heartbeat.unlink()
        return run


def _with_needed_engines(draft: Draft, save_dir: SaveDir, *, is_preview: bool) -> Draft:
    """Give an engine to each tokenizer that has enough text to use one.

    Engines are tried here, before any worker starts, so every node gets the same one from the
    plan. A preview tries them all, as it says which one a whole run will use.
    """
    plan = draft.plan
    if not plan.stale:
        return draft
    needed = {
        key: staged
        for key, staged in plan.tokenizers.items()
        if is_preview or is_worth_an_engine(plan, key)
    }
    tokenizers = plan.tokenizers | with_engines(needed, save_dir)
    return draft._replace(
        plan=msgspec.structs.replace(plan, tokenizers=tokenizers),
        stored_plan=msgspec.structs.replace(draft.stored_plan, tokenizers=tokenizers),
    )


def plan_job(
    job: Job,
    slurm: Slurm | None = None,
    *,
    job_file: Path | None = None,
    model_folders: bool = True,
    scratch: Path | None = None,
    is_dry_run: bool = False,
    command: str = "",
) -> PlannedJob:
    """Plan a job. With `slurm`, a bad partition or option is refused before any download.

    Args:
        scratch: Throwaway caches, from `scratch_caches`, in place of the save folder's.
        is_dry_run: The plan will only be shown, so nothing is written under the save folder.
        command: For the records, if it is other than these options say.
    """
    as_given = job
    job, settings = with_profile(job, slurm or Slurm())
    job = replace(job, save_dir=str(SaveDir.at(job.save_dir).root))
    site = None
    if slurm is not None and scheduler.available():
        with naming(job_file, settings):
            check_options(settings, job.save_dir or "")
        site = Site(settings)
    elif slurm is not None:
        log.warning("Slurm was not found (no sbatch and srun), so this runs on this machine.")
    if site is None:  # a site's node-local folder may exist only in its jobs
        settings = replace(settings, local_dir=slurm.local_dir if slurm else None)
    secrets = remote.Secrets(job.storage_options or {})
    mark = None if is_dry_run else mark_planning(SaveDir.at(job.save_dir))

    def remove_mark() -> None:
        with suppress(OSError):
            if mark:
                mark.unlink()

    try:
        with remote.using(secrets):
            job = with_public_urls(job)
            verb = "run" if slurm is None else "submit"
            command = command or command_of(verb, with_public_urls(as_given), job_file)
            places = PlanContext.of(job, scratch, is_dry_run=is_dry_run)
            draft = make_plan(
                job, places, tuple(STAGES), job_file, model_folders=model_folders, command=command
            )
        is_preview = scratch is not None and not is_dry_run
        draft = _with_needed_engines(draft, places.save_dir, is_preview=is_preview)
    except BaseException:
        remove_mark()
        raise
    asked_of_slurm = None if slurm is None else _given(slurm)
    asked = RunOptions(_given(job), asked_of_slurm, str(Path.cwd()), model_folders)
    planned = PlannedJob(draft, asked, secrets, settings, site, remove_mark)
    weakref.finalize(planned, remove_mark)  # it may never become a run
    return planned


def plan_again(run: Run, changes: Job, slurm_changes: Slurm, **options: Any) -> PlannedJob:
    """Plan a run's job anew, so that a file fixed since then is read as it is now."""
    asked = run.asked()
    job = from_mapping(Job, asked.job, run.name)
    datasets = [overlay(data, changes) for data in job.datasets or []] or None
    job = overlay(
        replace(job, datasets=datasets, save_dir=str(run.save_dir.root), rebuild=None), changes
    )
    slurm = None
    if asked.slurm is not None or slurm_changes != Slurm():
        slurm = overlay(from_mapping(Slurm, asked.slurm or {}, run.name), slurm_changes)
    with suppress(InputError), remote.using(remote.Secrets({})):  # its plan may be damaged
        if run.plan.command.startswith("prepkit "):
            flags = shlex.join(flags_of(with_public_urls(changes)))
            options["command"] = f"{run.plan.command} {flags}".strip()
    with chdir(asked.cwd if Path(asked.cwd).is_dir() else "."):
        return plan_job(job, slurm, model_folders=asked.model_folders, **options)
