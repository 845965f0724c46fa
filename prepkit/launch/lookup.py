"""Finding a run: by its name, its folder, or any id that squeue prints for one of its jobs."""

import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from prepkit.errors import InputError, unknown
from prepkit.job.job_file import with_profile
from prepkit.job.options import Job, Slurm
from prepkit.launch.run import Run
from prepkit.launch.slurm import scheduler
from prepkit.launch.slurm.requests import cluster_of
from prepkit.store.paths import SaveDir

# Such as 4319, 4319_0, 4319_[2-7%2] and the step 4319_0.1. squeue cuts long ranges short.
_JOB_ID = re.compile(r"([0-9]+)([_.+].*)?")
_RUN_END = re.compile(r"\brun-[0-9]+(?=[/ ]|$)")


@cache
def run_named_in(text: str, workdir: str) -> Run | None:
    """The run whose folder is in a job's command. Slurm joins its words with spaces, unquoted."""
    starts = [0, *(space.end() for space in re.finditer(" ", text))]
    for end in _RUN_END.finditer(text):
        for start in (start for start in starts if start <= end.start()):
            with suppress(OSError):
                if (run := Run(Path(workdir, text[start : end.end()]).resolve())).exists():
                    return run
    return None


def run_of(element: scheduler.Element) -> Run | None:
    return run_named_in(f"{element.command} {element.comment}", element.workdir)


class RunsOfJobs:
    """Tells whose a listed job is.

    A current Slurm's squeue leaves a script's arguments out, and only accounting has them.
    """

    def __init__(self) -> None:
        self._accounted: dict[str, Run | None] = {}
        self._last_asked = 0.0

    def elements_of(
        self, run: Run, listed: list[scheduler.Element], asked: float, cluster: str | None
    ) -> list[scheduler.Element]:
        unknown_jobs = {e.job for e in listed if not run_of(e)} - self._accounted.keys()
        # Without accounting they stay unknown, and Slurm must not be asked at every tick.
        if unknown_jobs and asked != self._last_asked:
            self._last_asked = asked
            for element in scheduler.as_submitted(sorted(unknown_jobs), cluster):
                self._accounted[element.job] = run_of(element)
        return [e for e in listed if (run_of(e) or self._accounted.get(e.job)) == run]


def _has_job(run: Run, job: str) -> bool:
    with suppress(InputError):
        jobs = run.launch().jobs or [attempt.job for attempt in run.attempts({}).values()]
        return any(found.id == job for found in jobs)
    return False


def _from_slurm(job: str) -> Run | None:
    cluster = cluster_of(with_profile(Job(), Slurm())[1])
    found = next(filter(None, map(run_of, scheduler.elements_of(job, cluster) or [])), None)
    return found or next(filter(None, map(run_of, scheduler.as_submitted([job], cluster))), None)


def find_run(save_dir: str | None, name: str | None) -> Run:
    """By default the latest."""
    folder = Path(name or "").resolve()
    if name and "/" in name and _RUN_END.fullmatch(folder.name) and folder.is_dir():
        return Run(folder)
    root, job = SaveDir.at(save_dir), _JOB_ID.fullmatch(name or "")
    runs = [run for run in reversed(Run.all(root)) if not run.is_being_written()]
    for run in runs:
        if name in (None, run.name) or (job and _has_job(run, job[1])):
            return run
    if job and (found := _from_slurm(job[1])):
        if save_dir is None or found.save_dir == root:
            return found
        raise InputError(
            f"Job {name} belongs to a run in {found.save_dir.root}, not in {root.root}."
        )
    if job:
        raise InputError(
            f"No run in {root.root} has the job {name}, and Slurm does not say whose it is. "
            "Give the run's --save-dir."
        )
    if not runs:
        raise InputError(f"There is no run in {root.root}. Give its --save-dir.")
    raise unknown("run", str(name), [run.name for run in runs])
