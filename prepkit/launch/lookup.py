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
from prepkit.launch.slurm.options import cluster_of
from prepkit.launch.slurm.scheduler import Element
from prepkit.store.paths import SaveDir

# Such as 4319, 4319_0, 4319_[2-7%2] and the step 4319_0.1. squeue cuts long ranges short.
_JOB_ID = re.compile(r"([0-9]+)([_.+].*)?")
_RUN_NAME = re.compile(r"\brun-[0-9]+(?=[/ ]|$)")


@cache
def _run_named_in(command: str, workdir: str) -> Run | None:
    """Return the run whose folder is an argument of a job's command.

    Slurm joins the words with spaces and no quotes, so a path may start after any space.
    """
    word_starts = [0, *(space.end() for space in re.finditer(" ", command))]
    for name in _RUN_NAME.finditer(command):
        paths = [command[start : name.end()] for start in word_starts if start <= name.start()]
        for path in paths:
            with suppress(OSError):
                run = Run(Path(workdir, path).resolve())
                if run.exists():
                    return run
    return None


def _run_of(element: Element) -> Run | None:
    return _run_named_in(f"{element.command} {element.comment}", element.workdir)


class JobOwners:
    """Tells which run a listed job works on.

    A current Slurm's squeue leaves a script's arguments out, and only accounting has them.
    """

    def __init__(self) -> None:
        self._from_accounting: dict[str, Run | None] = {}
        self._last_listed_at = 0.0

    def elements_of(
        self, run: Run, listed: list[Element], listed_at: float, cluster: str | None
    ) -> list[Element]:
        """Return those of some listed elements that work on a run."""
        unknown_jobs = {element.job for element in listed if not _run_of(element)}
        unknown_jobs -= self._from_accounting.keys()
        # Without accounting they stay unknown, so it is asked only once for each listing.
        if unknown_jobs and listed_at != self._last_listed_at:
            self._last_listed_at = listed_at
            for element in scheduler.as_submitted(sorted(unknown_jobs), cluster):
                self._from_accounting[element.job] = _run_of(element)
        return [
            element
            for element in listed
            if run == (_run_of(element) or self._from_accounting.get(element.job))
        ]


def _has_job(run: Run, job_id: str) -> bool:
    try:
        jobs = run.launch().jobs or [attempt.job for attempt in run.attempts({}).values()]
    except InputError:  # it is damaged
        return False
    return any(job.id == job_id for job in jobs)


def _first_run_of(elements: list[Element]) -> Run | None:
    return next(filter(None, map(_run_of, elements)), None)


def _ask_slurm_for_run(job_id: str) -> Run | None:
    _, slurm = with_profile(Job(), Slurm())
    cluster = cluster_of(slurm)
    run = _first_run_of(scheduler.elements_of(job_id, cluster) or [])
    return run or _first_run_of(scheduler.as_submitted([job_id], cluster))


def find_run(save_dir: str | None, name: str | None) -> Run:
    """Return the run with a name, a folder or a job's id; or with no `name`, the latest."""
    if name and "/" in name:
        folder = Path(name).resolve()
        if _RUN_NAME.fullmatch(folder.name) and folder.is_dir():
            return Run(folder)
    searched = SaveDir.at(save_dir)
    job_match = _JOB_ID.fullmatch(name or "")
    runs = [run for run in reversed(Run.all(searched)) if not run.is_being_written()]
    for run in runs:
        if name in (None, run.name) or (job_match and _has_job(run, job_match[1])):
            return run

    if job_match:
        owner = _ask_slurm_for_run(job_match[1])
        if owner is None:
            raise InputError(
                f"No run in {searched.root} has the job {name}, and Slurm does not say whose it "
                "is. Give the run's --save-dir."
            )
        if save_dir is not None and owner.save_dir != searched:
            raise InputError(
                f"Job {name} belongs to a run in {owner.save_dir.root}, not in {searched.root}."
            )
        return owner
    if not runs:
        raise InputError(f"There is no run in {searched.root}. Give its --save-dir.")
    raise unknown("run", str(name), [run.name for run in runs])
