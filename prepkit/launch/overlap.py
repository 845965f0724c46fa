"""Runs that share a save folder: which are live, and which build the same outputs."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

from prepkit.errors import InputError
from prepkit.launch.run import Run
from prepkit.launch.survey import JobWatcher, Queue, Survey
from prepkit.plan.plan import Plan
from prepkit.plan.replacement import loss_by, loss_error

_RECENT_RUNS = 200

Overlapping = list[tuple[Run, Survey]]


def surveyed(runs: Iterable[Run]) -> Iterator[tuple[Run, Survey]]:
    """Those that can be read, with one question to Slurm for each user."""
    queue = Queue()
    for run in runs:
        with suppress(FileNotFoundError, InputError):
            yield run, JobWatcher(run, queue).survey()


def others_building(run: Run, *, or_unqueued: bool = False, later: bool = False) -> Overlapping:
    others = [o for o in Run.all(run.save_dir) if o.number < run.number or (later and o != run)]
    found = []
    for other, survey in surveyed(others[-_RECENT_RUNS:]):
        is_waiting = or_unqueued and survey.is_unqueued and not other.cancel_mark.exists()
        with suppress(InputError):
            if (survey.is_building or is_waiting) and other.plan.stale:
                found.append((other, survey))
    return found


def same_work(one: Plan, other: Plan) -> bool:
    def wanted(plan: Plan) -> set[tuple[str, str, frozenset[str]]]:
        return {(o.path, o.description.fingerprint, o.formats) for o in plan.outputs}

    return wanted(one) == wanted(other) and one.refused == other.refused


def _is_being_queued(run: Run) -> bool:
    with suppress(InputError):  # it joined another run and withdrew, or is damaged
        return run.is_being_written() or (
            (launch := run.launch()).kind == "slurm" and run.starter_lives(launch)
        )
    return False


def earlier_overlapping(run: Run) -> Overlapping:
    """Runs that are building the same outputs. Joining or awaiting one only saves work."""
    if not (paths := {output.path for output in run.plan.stale}):
        return []
    for other in Run.all(run.save_dir)[-_RECENT_RUNS:]:
        while other.number < run.number and _is_being_queued(other):
            time.sleep(0.1)
    return [(o, s) for o, s in others_building(run) if paths & {out.path for out in o.plan.stale}]


def refuse_loss_to_come(plan: Plan, others: Overlapping) -> None:
    """Refuse now what the seal would refuse once an earlier run has sealed."""
    ours = {} if plan.overwrite else {output.path: output for output in plan.stale}
    for other in (run for run, survey in others if survey.is_surely_building):
        for theirs in (output for output in other.plan.stale if output.path in ours):
            if loss := loss_by(theirs.description, ours[theirs.path]):
                folder = plan.output_dir(theirs)
                raise loss_error(folder, f"{loss}, once {other.name} has built that")


def is_sound(run: Run, survey: Survey) -> bool:
    """Whether a run on Slurm is on course to finish all its work."""
    states = set(survey.states().values())
    healthy = states <= {"PENDING", "CONFIGURING", "RUNNING", "COMPLETED"}
    failed = any(run.failure(output.path) for output in run.plan.stale)
    return survey.launch.kind == "slurm" and bool(states) and healthy and not failed
