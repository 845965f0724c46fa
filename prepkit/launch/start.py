"""Starting a job: plan it, then run it here or queue it. The command line and Python share this."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace

from prepkit.launch import scheduler
from prepkit.launch.local import run_here
from prepkit.launch.requests import Site, check_options
from prepkit.launch.run import Run
from prepkit.launch.status import Monitor
from prepkit.plan.job import Job, Slurm
from prepkit.plan.plan import Plan
from prepkit.plan.planner import make_plan
from prepkit.sources import remote
from prepkit.store.paths import SaveDir

log = logging.getLogger("prepkit")

_RECENT_RUNS = 10


def _wanted(plan: Plan) -> set[tuple[str, str, bool]]:
    return {(output.path, output.description.fingerprint, output.pt) for output in plan.outputs}


@dataclass(frozen=True)
class Planned:
    plan: Plan
    secrets: dict[str, str]
    slurm: Slurm
    site: Site | None  # None: on this machine

    def __repr__(self) -> str:
        return f"Planned({self.plan.root!r})"

    def existing_run(self) -> Run | None:
        """A run that is already doing this work on Slurm, or the latest one if it has done it."""
        plan = self.plan
        recent = Run.all(plan.save_dir)[-_RECENT_RUNS:]
        for run in reversed(recent if plan.stale else recent[-1:]):
            if plan.stale and (run.sealing() or not (self.site and run.launch().jobs)):
                continue
            if _wanted(run.plan) != _wanted(plan) or run.plan.refused != plan.refused:
                continue
            status = Monitor(run).status()
            sound = not any(output.state == "failed" for output in status.outputs)
            if sound and (not status.ended or (status.state == "done" and not plan.stale)):
                return run
        return None

    def run_here(
        self, workers: int | None, *, check: bool, on_tick: Callable[[Run], object] = lambda _: None
    ) -> Run:
        check = check and bool(self.plan.stale)
        return run_here(self.plan, workers, self.secrets, check=check, on_tick=on_tick)

    def queue(self) -> Run:
        from prepkit.launch.slurm import Submission

        assert self.site
        submission = Submission(self.plan, self.slurm, self.site)
        submission.queue(self.secrets)
        return submission.run


def plan_job(job: Job, slurm: Slurm | None = None, *, model_folders: bool = True) -> Planned:
    """With `slurm`, a bad partition or option is refused before anything is downloaded."""
    site = None
    if slurm is not None and scheduler.available():
        slurm = replace(
            slurm,
            partition=slurm.partition or os.environ.get("SBATCH_PARTITION"),
            constraint=slurm.constraint or os.environ.get("SBATCH_CONSTRAINT"),
        )
        check_options(slurm, str(SaveDir.at(job.save_dir).root))
        site = Site(slurm)
    elif slurm is not None:
        log.warning("Slurm was not found (no sbatch and srun), so this runs on this machine.")
    secrets = remote.Secrets(job.storage_options or {})
    with remote.using(secrets):
        plan = make_plan(job, model_folders=model_folders)
    return Planned(plan, secrets.environment(), slurm or Slurm(), site)
