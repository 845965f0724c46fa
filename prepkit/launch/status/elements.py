"""Each array element: where it runs, for how long, and whether it has stalled."""

import time
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from prepkit.launch.run import EVERY_STAGE, LOCAL, Attempt, Progress, Run, SlurmJob
from prepkit.launch.slurm.scheduler import Element, parse_seconds
from prepkit.launch.survey import Survey
from prepkit.sources.storage.files import natural
from prepkit.store.commit import read_json


class ElementStatus(Struct, frozen=True, kw_only=True):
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


def _running(run: Run, found: ElementStatus, started: float) -> ElementStatus:
    now = time.time()
    progress = read_json(run.progress_path(found.id), Progress) or Progress(None, [])
    # A killed attempt leaves its file to the next.
    working = [item for item in progress.working if item.since >= started]
    last = max(progress.last_finished or 0, started)
    return replace(
        found,
        seconds_since_part=max(round(now - last), 0),
        working_on=[item.label for item in working],
        stalled=any(now > item.overdue for item in working),
    )


def _elapsed(
    state: str, attempt: Attempt | None, listed: Element | None, asked: float | None
) -> int | None:
    now = time.time()
    if listed and listed.state == state and (seconds := parse_seconds(listed.elapsed)) is not None:
        return seconds + round(now - (asked or now)) * (state == "RUNNING")
    stop = now if state == "RUNNING" else attempt and attempt.stopped
    return max(round(stop - attempt.started), 0) if attempt and stop else None


def _of_element(
    run: Run, survey: Survey, name: str, state: str, job: SlurmJob, listed: Element | None
) -> ElementStatus:
    attempt = None if state == "PENDING" else survey.attempts.get(name)
    found = ElementStatus(
        id=name,
        step=job.step,
        state=state,
        node=(attempt and attempt.node) or (listed and listed.nodes) or None,
        elapsed_seconds=None
        if state == "PENDING"
        else _elapsed(state, attempt, listed, survey.asked),
        limit_seconds=(listed and parse_seconds(listed.limit)) or job.minutes * 60 or None,
        log=(attempt.script_log or str(run.log(name))) if attempt else None,
    )
    return _running(run, found, attempt.started) if attempt and state == "RUNNING" else found


def element_statuses(
    run: Run, survey: Survey, states: dict[str, str], history: Sequence[Element]
) -> list[ElementStatus]:
    launch = survey.launch
    if launch.kind == "local" and survey.is_live:
        elapsed, log = round(time.time() - launch.created), str(run.log())
        local = ElementStatus(
            id=LOCAL,
            step=EVERY_STAGE,
            state="RUNNING",
            node=launch.host,
            elapsed_seconds=elapsed,
            log=log,
        )
        return [_running(run, local, launch.created)]
    jobs, listed = (
        {job.id: job for job in survey.jobs},
        {e.id: e for e in (*history, *survey.elements)},
    )
    return [
        _of_element(run, survey, name, states[name], jobs[name.partition("_")[0]], listed.get(name))
        for name in sorted(states, key=natural)
    ]
