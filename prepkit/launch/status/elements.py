"""Each array element: where it runs, for how long, and whether it has stalled."""

import time
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from prepkit.launch.records import Attempt, ElementProgress, SlurmJob, job_id_of
from prepkit.launch.run import EVERY_STAGE, LOCAL, Run
from prepkit.launch.slurm.scheduler import Element, parse_seconds
from prepkit.launch.survey import JobsSnapshot
from prepkit.sources.storage.files import natural_sort_key
from prepkit.store.commit import read_json


class ElementStatus(Struct, frozen=True, kw_only=True):
    """How one element of a job stands. A local run counts as one element."""

    id: str
    step: str
    state: str  # in Slurm's words
    node: str | None
    elapsed_seconds: int | None
    limit_seconds: int | None = None
    seconds_since_part: int | None = None  # or since its start, before it has finished one
    working_on: list[str] = []  # the oldest first
    stalled: bool = False
    log: str | None


def _with_progress(run: Run, status: ElementStatus, started: float) -> ElementStatus:
    """Add what a running element's progress file says."""
    now = time.time()
    progress = read_json(run.progress_path(status.id), ElementProgress) or ElementProgress(None, [])
    # A killed attempt leaves its file to the next.
    active = [item for item in progress.working if item.since >= started]
    last_finished = max(progress.last_finished or 0, started)
    return replace(
        status,
        seconds_since_part=max(round(now - last_finished), 0),
        working_on=[item.label for item in active],
        stalled=any(now > item.overdue for item in active),
    )


def _elapsed_seconds(
    state: str, attempt: Attempt | None, listed: Element | None, listed_at: float | None
) -> int | None:
    """Return how long an element has run, by Slurm's clock if its listing is up to date."""
    if state == "PENDING":
        return None
    now = time.time()
    if listed and listed.state == state:
        seconds = parse_seconds(listed.elapsed)
        if seconds is not None:
            if state == "RUNNING" and listed_at:
                seconds += round(now - listed_at)
            return seconds
    if attempt is None:
        return None
    stopped = now if state == "RUNNING" else attempt.stopped
    return max(round(stopped - attempt.started), 0) if stopped else None


def _element_status(
    run: Run, snapshot: JobsSnapshot, name: str, state: str, job: SlurmJob, listed: Element | None
) -> ElementStatus:
    attempt = None if state == "PENDING" else snapshot.attempts.get(name)
    listed_node = listed.nodes if listed else None
    listed_limit = parse_seconds(listed.limit) if listed else None
    status = ElementStatus(
        id=name,
        step=job.step,
        state=state,
        node=listed_node or None,
        elapsed_seconds=_elapsed_seconds(state, attempt, listed, snapshot.listed_at),
        limit_seconds=listed_limit or job.minutes * 60 or None,
        log=None,
    )
    if attempt is None:
        return status
    log = attempt.script_log or str(run.log(name))
    status = replace(status, node=attempt.node or status.node, log=log)
    return _with_progress(run, status, attempt.started) if state == "RUNNING" else status


def element_statuses(
    run: Run, snapshot: JobsSnapshot, states: dict[str, str], history: Sequence[Element]
) -> list[ElementStatus]:
    """Return the status of each element in `states`, in the order of their ids.

    Args:
        history: What accounting says of the elements that squeue has forgotten.
    """
    launch = snapshot.launch
    if launch.kind == "local" and snapshot.is_live:
        local = ElementStatus(
            id=LOCAL,
            step=EVERY_STAGE,
            state="RUNNING",
            node=launch.host,
            elapsed_seconds=round(time.time() - launch.created),
            log=str(run.log()),
        )
        return [_with_progress(run, local, launch.created)]
    jobs = {job.id: job for job in snapshot.jobs}
    listed = {element.id: element for element in (*history, *snapshot.elements)}
    return [
        _element_status(run, snapshot, name, states[name], jobs[job_id_of(name)], listed.get(name))
        for name in sorted(states, key=natural_sort_key)
    ]
