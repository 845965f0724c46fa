"""Runs that share a save folder: which are live, and which build the same outputs."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

from prepkit.errors import InputError
from prepkit.launch.run import Run
from prepkit.launch.survey import JobsSnapshot, JobWatcher, QueueCache
from prepkit.plan.plan import Plan
from prepkit.plan.replacement import loss_by, loss_error

_RECENT_RUNS = 200
_HEALTHY_STATES = {"PENDING", "CONFIGURING", "RUNNING", "COMPLETED"}

RunSnapshots = list[tuple[Run, JobsSnapshot]]


def with_snapshots(runs: Iterable[Run]) -> Iterator[tuple[Run, JobsSnapshot]]:
    """Yield each readable run with the state of its jobs. Slurm is asked once for each user."""
    queue = QueueCache()
    for run in runs:
        with suppress(FileNotFoundError, InputError):
            yield run, JobWatcher(run, queue).snapshot()


def others_building(run: Run, *, or_unqueued: bool = False, or_later: bool = False) -> RunSnapshots:
    """Return the earlier runs in a run's save folder that are building something.

    Args:
        or_unqueued: Include those that wait for their owner to call sbatch.
        or_later: Include those that were created after this one.
    """
    others = [
        other
        for other in Run.all(run.save_dir)
        if other.number < run.number or (or_later and other != run)
    ]
    building = []
    for other, snapshot in with_snapshots(others[-_RECENT_RUNS:]):
        is_waiting = or_unqueued and snapshot.is_unqueued and not other.cancel_mark.exists()
        with suppress(InputError):  # its plan is damaged
            if (snapshot.is_building or is_waiting) and other.plan.stale:
                building.append((other, snapshot))
    return building


def is_same_work(first: Plan, second: Plan) -> bool:
    """Return whether two plans lead to the same versions and formats of the same outputs."""

    def results(plan: Plan) -> set[tuple[str, str, frozenset[str]]]:
        return {
            (output.path, output.description.fingerprint, output.formats) for output in plan.outputs
        }

    return results(first) == results(second) and first.refused == second.refused


def _is_being_queued(run: Run) -> bool:
    try:
        if run.is_being_written():
            return True
        launch = run.launch()
        return launch.kind == "slurm" and run.starter_lives(launch)
    except InputError:  # it joined another run and withdrew, or is damaged
        return False


def earlier_overlapping(run: Run) -> RunSnapshots:
    """Return the earlier runs that are building some of a run's outputs.

    Joining or awaiting one only saves work. Both would be correct side by side.
    """
    paths = {output.path for output in run.plan.stale}
    if not paths:
        return []
    for other in Run.all(run.save_dir)[-_RECENT_RUNS:]:
        while other.number < run.number and _is_being_queued(other):
            time.sleep(0.1)
    return [
        (other, snapshot)
        for other, snapshot in others_building(run)
        if any(output.path in paths for output in other.plan.stale)
    ]


def refuse_loss_to_come(plan: Plan, earlier: RunSnapshots) -> None:
    """Refuse now what the seal would refuse once an earlier run has sealed."""
    if plan.overwrite:
        return
    new_outputs = {output.path: output for output in plan.stale}
    for run, snapshot in earlier:
        if not snapshot.is_surely_building:
            continue
        for output in run.plan.stale:
            if output.path not in new_outputs:
                continue
            if loss := loss_by(output.description, new_outputs[output.path]):
                raise loss_error(plan.output_dir(output), f"{loss}, once {run.name} has built that")


def is_on_course(run: Run, snapshot: JobsSnapshot) -> bool:
    """Return whether a run is on Slurm, and nothing of it has failed or been stopped."""
    states = set(snapshot.states().values())
    if snapshot.launch.kind != "slurm" or not states or not states <= _HEALTHY_STATES:
        return False
    return not any(run.failure(output.path) for output in run.plan.stale)
