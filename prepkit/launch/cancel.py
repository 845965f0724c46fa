"""Cancelling a run: its jobs, and nothing else."""

from prepkit.errors import PrepkitError
from prepkit.launch import scheduler
from prepkit.launch.run import Run
from prepkit.launch.survey import Surveyor


def cancel_run(run: Run) -> list[str] | None:
    """The ids of the jobs that were cancelled, or None if the run had already ended."""
    survey = Surveyor(run).survey()
    if not survey.is_live:
        return None
    if survey.jobs and not survey.elements:
        raise PrepkitError("Slurm does not answer, so nothing was cancelled. Try again.")
    live = {element.job for element in survey.elements if not element.ended}
    # Last first, or each job would start as the one that it waits for ends.
    ids = [job.id for job in reversed(survey.jobs) if job.id in live]
    if ids and (refusal := scheduler.cancel(ids)):
        raise PrepkitError(f"scancel failed: {refusal}")
    run.cancel_mark.touch()  # a local run watches for it, on whichever host it is
    return ids
