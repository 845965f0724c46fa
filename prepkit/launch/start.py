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
from prepkit.job.job_file import from_mapping, naming_job_file, with_profile
from prepkit.job.options import DatasetOptions, Job, Slurm, given_options, overlay
from prepkit.job.urls import with_public_urls
from prepkit.launch.command_line import command_of, flags_of
from prepkit.launch.local import heartbeat, run_here
from prepkit.launch.overlap import (
    RunSnapshots,
    earlier_overlapping,
    is_on_course,
    is_same_work,
    refuse_loss_to_come,
    with_snapshots,
)
from prepkit.launch.records import Launch, RunOptions
from prepkit.launch.run import Run, store_draft
from prepkit.launch.run_options import read_options
from prepkit.launch.slurm import scheduler
from prepkit.launch.slurm.options import check_options
from prepkit.launch.slurm.requests import Site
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


def _options_to_store(options: DatasetOptions | Slurm) -> dict[str, Any]:
    """Return the options that were given, less the storage options, which may be secret."""
    stored = given_options(options)
    stored.pop("storage_options", None)
    if "datasets" in stored:
        stored["datasets"] = list(map(_options_to_store, stored["datasets"]))
    return stored


@dataclass(frozen=True)
class PlannedJob:
    """A job that has its plan, and can now be carried out in one of several ways."""

    draft: Draft
    options: RunOptions
    credentials: remote.Secrets = field(repr=False)
    slurm: Slurm
    site: Site | None  # None if it runs on this machine
    # Until this is called, `clean` spares the caches, as no run says yet which ones are needed.
    end_planning: Callable[[], object] = lambda: None

    @property
    def plan(self) -> Plan:
        return self.draft.plan

    @property
    def secrets(self) -> dict[str, str]:
        """The environment variables that carry the data's credentials to the workers."""
        return self.credentials.environment()

    @cached_property
    def stages(self) -> list[Stage]:
        return stages_of(self.draft.stored_plan, Run.next(self.plan.save_dir).folder)

    @property
    def has_work(self) -> bool:
        return any(stage.items for stage in self.stages if not stage.is_check)

    def build_in_process(self) -> None:
        """Carry out the stages up to the seal here, with no run and no worker."""
        with (
            tempfile.TemporaryDirectory(prefix="prepkit-") as temporary,
            remote.using(self.credentials),
        ):
            folder = Path(temporary, "run-0")
            folder.mkdir()
            store_draft(self.draft, folder)
            for stage in stages_of(self.draft.stored_plan, folder):
                if not stage.is_check:
                    for item in stage.items:
                        stage.run(item)
        self.end_planning()

    def _create_run(self, **launch_fields: Any) -> Run:
        require_writable(self.plan.save_dir.runs)
        fetch_inputs(self.draft)
        launch = Launch(
            local_dir=self.slurm.local_dir,
            offline=not self.options.job.get("stream"),
            slurm_tmp=self.site.tmp if self.site else None,
            cluster=self.site.cluster if self.site else None,
            **launch_fields,
        )
        run = Run.create(self.draft, self.options, launch)
        self.end_planning()
        return run

    def _admit(self, run: Run) -> RunSnapshots:
        """Return the earlier runs that are building the same outputs as a new one.

        If the new run would replace their data with less, it is removed, and InputError is raised.
        """
        earlier = earlier_overlapping(run)
        try:
            refuse_loss_to_come(self.plan, earlier)
        except InputError:
            discard(run.folder)
            raise
        if self.options.job.get("rebuild"):
            for output in self.plan.stale:
                salt = output.description.options["rebuild"]  # so that it can be resumed
                write_json(self.plan.output_dir(output).rebuild_mark, salt)
        return earlier

    def _reusable_run(self, *, or_live: bool = False) -> Run | None:
        """Return the latest run, if there is nothing to build and it made just these outputs."""
        if self.has_work:
            return None
        for run, snapshot in with_snapshots(Run.all(self.plan.save_dir)[-1:]):
            with suppress(InputError):  # it is damaged
                if snapshot.is_live:
                    is_usable = or_live
                else:
                    is_usable = not run.outputs_with_work() and not run.plan.refused
                if is_usable and is_same_work(run.plan, self.plan):
                    return run
        return None

    def run_here(
        self, workers: int | None, *, check: bool, on_tick: Callable[[Run], object] = lambda _: None
    ) -> Run:
        """Do the work on this machine, and return its run. `on_tick` is called twice a second."""
        if finished_run := self._reusable_run():
            self.end_planning()
            return finished_run
        run = self._create_run(kind="local", checks=check and self.has_work)
        awaited = [other for other, snapshot in self._admit(run) if snapshot.is_surely_building]
        run_here(run, awaited, workers, self.secrets, on_tick=lambda: on_tick(run))
        return run

    def _run_to_join(self, earlier: RunSnapshots) -> Run | None:
        for run, snapshot in earlier:
            if is_same_work(run.plan, self.plan) and is_on_course(run, snapshot):
                return run
        return None

    def queue(self) -> tuple[Run, bool]:
        """Queue the work on Slurm. Return the run that does it, and whether that is a new one."""
        from prepkit.launch.slurm.submit import Submission

        assert self.site
        if not self.has_work:  # the latest run may be live, as its check may wait for a GPU
            return self._reusable_run(or_live=True) or self.run_here(None, check=False), False
        submission = Submission(self.stages, self.slurm, self.site)
        run = self._create_run(kind="slurm", checks=True, no_gpu=submission.no_gpu)
        with heartbeat(run):
            earlier = self._admit(run)
            joined = self._run_to_join(earlier)
            if joined is None:
                for other, _ in earlier:
                    log.warning(
                        "%s is building some of the same outputs, and goes first.", other.name
                    )
                awaited = [job.id for _, snapshot in earlier for job in snapshot.building_jobs]
                submission.queue(run, awaited, self.secrets)
                return run, True
        discard(run.folder)
        return joined, False

    def hand_over(self) -> Run:
        """Store a run for the user's own sbatch scripts to carry out."""
        pieces = (piece for slice_ in slices_to_read(self.draft) for piece in slice_.pieces)
        files = (file for piece in pieces for file in piece.file.with_companions())
        if self.secrets and any(file.is_remote and not (file.copy or file.hub) for file in files):
            raise InputError(
                "A script cannot hold --storage-options or a signed URL. Add --download, or give "
                "the job its credentials through the environment."
            )
        run = self._create_run(kind="manual")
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


def _find_site(slurm: Slurm, job: Job, job_file: Path | None) -> Site | None:
    """Check Slurm's options against this cluster. Return None if there is no Slurm here."""
    if not scheduler.available():
        log.warning("Slurm was not found (no sbatch and srun), so this runs on this machine.")
        return None
    with naming_job_file(job_file, slurm):
        check_options(slurm, job.save_dir or "")
    return Site(slurm)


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
        model_folders: Whether each tokenizer's outputs get a folder of their own.
        scratch: Throwaway caches, from `scratch_caches`, in place of the save folder's.
        is_dry_run: The plan will only be shown, so nothing is written under the save folder.
        command: The command to record, if it is other than these options say.
    """
    job_as_typed = job
    job, slurm_settings = with_profile(job, slurm or Slurm())
    job = replace(job, save_dir=str(SaveDir.at(job.save_dir).root))
    site = None if slurm is None else _find_site(slurm_settings, job, job_file)
    if site is None:  # the profile's node-local folder may exist only in the site's jobs
        slurm_settings = replace(slurm_settings, local_dir=slurm.local_dir if slurm else None)
    credentials = remote.Secrets(job.storage_options or {})
    planning_mark = None if is_dry_run else mark_planning(SaveDir.at(job.save_dir))

    def end_planning() -> None:
        if planning_mark:
            with suppress(OSError):
                planning_mark.unlink()

    try:
        with remote.using(credentials):
            job = with_public_urls(job)
            verb = "run" if slurm is None else "submit"
            command = command or command_of(verb, with_public_urls(job_as_typed), job_file)
            context = PlanContext.of(job, scratch, is_dry_run=is_dry_run)
            draft = make_plan(
                job, context, tuple(STAGES), job_file, model_folders=model_folders, command=command
            )
        is_preview = scratch is not None and not is_dry_run
        draft = _with_needed_engines(draft, context.save_dir, is_preview=is_preview)
    except BaseException:
        end_planning()
        raise
    options = RunOptions(
        job=_options_to_store(job),
        slurm=None if slurm is None else _options_to_store(slurm),
        cwd=str(Path.cwd()),
        model_folders=model_folders,
    )
    planned = PlannedJob(draft, options, credentials, slurm_settings, site, end_planning)
    weakref.finalize(planned, end_planning)  # it may never become a run
    return planned


def plan_again(run: Run, changes: Job, slurm_changes: Slurm, **arguments: Any) -> PlannedJob:
    """Plan a run's job anew, so that a file fixed since then is read as it is now.

    Args:
        arguments: More for `plan_job`.
    """
    options = read_options(run.folder)
    job = from_mapping(Job, options.job, run.name)
    datasets = [overlay(data, changes) for data in job.datasets or []]
    job = replace(job, datasets=datasets or None, save_dir=str(run.save_dir.root), rebuild=None)
    job = overlay(job, changes)
    slurm = None
    if options.slurm is not None or slurm_changes != Slurm():
        slurm = overlay(from_mapping(Slurm, options.slurm or {}, run.name), slurm_changes)
    with suppress(InputError), remote.using(remote.Secrets({})):  # its plan may be damaged
        if run.plan.command.startswith("prepkit "):
            flags = shlex.join(flags_of(with_public_urls(changes)))
            arguments["command"] = f"{run.plan.command} {flags}".strip()
    with chdir(options.cwd if Path(options.cwd).is_dir() else "."):
        return plan_job(job, slurm, model_folders=options.model_folders, **arguments)
