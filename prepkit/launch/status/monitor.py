"""How a run stands: the record that `status --json` prints."""

import time
from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct

from prepkit.errors import InputError
from prepkit.launch.run import ItemsByStage, Run
from prepkit.launch.slurm import scheduler
from prepkit.launch.slurm.requests import kind_of
from prepkit.launch.slurm.scheduler import Element
from prepkit.launch.status.elements import ElementStatus, element_statuses
from prepkit.launch.status.jobs import JobStatus, job_status, job_warnings
from prepkit.launch.status.outputs import OutputStatus, State, output_statuses
from prepkit.launch.status.problems import Problem, find_problems, unexplained
from prepkit.launch.survey import JobsSnapshot, JobWatcher, QueueCache, elements_of_jobs
from prepkit.plan.plan import Failure
from prepkit.stages.base import outputs_of
from prepkit.store.index import MANY_PARTS
from prepkit.store.network import refresh, through_outages
from prepkit.store.reports import CheckReport

_POLL_SECONDS = 1


class StageStatus(Struct, frozen=True):
    """How many items a stage has, and how many of them are done."""

    name: str
    items: int
    done: int


class Status(Struct, frozen=True, kw_only=True):
    """How a whole run stands."""

    run: str
    state: State
    exit_status: int
    outputs: list[OutputStatus]
    stages: list[StageStatus]
    jobs: list[JobStatus]
    elements: list[ElementStatus]
    failures: list[Problem]
    warnings: list[str]
    megabytes_per_second: float | None
    seconds_left: float | None
    gpu_checked: bool
    check: str  # a sentence on the loader check
    logs: str

    @property
    def ended(self) -> bool:
        return self.state not in ("pending", "running")


class _Pace(NamedTuple):
    megabytes_per_second: float | None = None
    seconds_left: float | None = None


def _check_sentence(snapshot: JobsSnapshot, report: CheckReport | None, *, builds: bool) -> str:
    """Say how the loader check went, or why there was none."""
    launch = snapshot.launch
    has_check = launch.checks or any(kind_of(job.step).needs_gpu for job in snapshot.jobs)
    if report is None:
        for step, why in launch.unqueued.items():
            if kind_of(step).needs_gpu:
                return f"GPU not checked: the check was not run. {why}. Use `prepkit check OUTPUT`."
        if has_check and snapshot.is_live:
            return "The loader check has not run yet."
    if report is None or not report.outputs:
        if not builds:
            return "GPU not checked: this run built nothing."
        why = "the check job gave no result" if has_check else "no check was asked for"
        return f"GPU not checked: {why}. Use `prepkit check OUTPUT`."
    sentence = f"The loader check {'passed' if report.passed else 'failed'} on {report.device}."
    if report.gpu_not_checked:
        sentence += f" GPU not checked: {report.gpu_not_checked}."
    return sentence


def _pace(snapshot: JobsSnapshot, unfinished: ItemsByStage) -> _Pace:
    """Return the main stage's speed so far, and the time that it has left at that speed."""
    stage = next(stage for stage in unfinished if stage.is_main)
    waiting = unfinished[stage]
    if not snapshot.is_live or not 0 < len(waiting) < len(stage.items):
        return _Pace()
    starts = [attempt.started for attempt in snapshot.attempts.values()]
    elapsed = max(time.time() - min(starts, default=snapshot.launch.created), 1)
    bytes_done = sum(item.size for item in stage.items) - sum(item.size for item in waiting)
    cost_left = sum(item.seconds for item in waiting)
    cost_done = sum(item.seconds for item in stage.items) - cost_left
    return _Pace(bytes_done / 1e6 / elapsed, elapsed * cost_left / max(cost_done, 1e-9))


def _history(snapshot: JobsSnapshot) -> list[Element]:
    """Return what accounting says of a run's jobs, if squeue has forgotten any of them."""
    job_ids = [job.id for job in snapshot.jobs]
    if {element.job for element in snapshot.elements}.issuperset(job_ids):
        return []
    return elements_of_jobs(scheduler.history(job_ids, snapshot.launch.cluster), snapshot.jobs)


def _exit_status(state: State, failures: dict[str, Failure], *, is_unexplained: bool) -> int:
    """Return 2 for a run that failed on bad input alone, 1 for any other bad end, or else 0."""
    statuses = {failure.exit_status for failure in failures.values()}
    if state == "failed" and not is_unexplained and statuses == {InputError.exit_status}:
        return InputError.exit_status
    return 1 if state in ("failed", "cancelled") else 0


class Monitor:
    """Reads a run's status again and again, and asks Slurm at most every 30 s."""

    def __init__(self, run: Run, queue: QueueCache | None = None, *, explains: bool = True) -> None:
        """Without `explains`, it spends no call on finding out why a run has failed."""
        self.run = run
        self._explains = explains
        self._watcher = JobWatcher(run, queue)

    def _failures(self, unfinished: ItemsByStage) -> dict[str, Failure]:
        """Return the failures that are on record, by output."""
        plan = self.run.plan
        paths = outputs_of([item for items in unfinished.values() for item in items])
        failure_names = self.run.failure_names()
        failures = {
            output.path: self.run.failure(output.path, failure_names)
            for output in plan.outputs
            if output.path in paths
        }
        for stage in unfinished:
            failures |= stage.failures()
        failures |= {refused.path: refused.failure for refused in plan.refused}
        return {path: failure for path, failure in failures.items() if failure}

    def _state(self, snapshot: JobsSnapshot, states: dict[str, str], *, is_complete: bool) -> State:
        if snapshot.is_live:
            has_begun = (
                snapshot.launch.kind == "local"
                or bool(snapshot.attempts)
                or any(state != "PENDING" for state in states.values())
            )
            return "running" if has_begun else "pending"
        if is_complete:
            return "done"
        # If only some elements were cancelled, the last job ran, and the run has failed.
        last = snapshot.attempts.get(snapshot.jobs[-1].id) if snapshot.jobs else None
        last_job_ended = last is not None and last.ended
        was_cancelled = "CANCELLED" in states.values() and not last_job_ended
        if was_cancelled or self.run.cancel_mark.exists():
            return "cancelled"
        return "pending" if snapshot.is_unqueued else "failed"

    def _refresh_outputs(self) -> None:
        """Get past a network file system's cache, before a verdict or a reader relies on it."""
        for output in self.run.plan.stale:
            folder = self.run.plan.output_dir(output)
            refresh(folder.manifest)
            if output.part_count < MANY_PARTS:
                for split in output.splits:
                    refresh(folder.state(split))

    def status(self) -> Status:
        return through_outages(self._status)

    def _status(self) -> Status:
        run = self.run
        snapshot = self._watcher.snapshot()
        if self._explains and not (snapshot.is_live or snapshot.is_unqueued):
            self._refresh_outputs()
        unfinished = run.unfinished()
        failures = self._failures(unfinished)
        with_work = run.outputs_with_work(unfinished)

        # It has ended with work left, and no failure is on record for that work.
        is_unexplained = not snapshot.is_live and bool(with_work - failures.keys())
        history = []
        if is_unexplained and self._explains:
            snapshot = self._watcher.snapshot(ask_if_ended=True)
            history = _history(snapshot)
        states = snapshot.states(history)
        state = self._state(snapshot, states, is_complete=not with_work and not failures)
        outputs = output_statuses(run.plan, unfinished, failures, state)

        states_to_explain = {} if state in ("done", "cancelled") else states
        problems = find_problems(run, snapshot, states_to_explain, failures)
        if state == "failed" and not problems:
            errors = (output.error for output in outputs if output.error)
            problems = [unexplained(run, next(errors, "Its last job gave no result."))]

        pace = _pace(snapshot, unfinished)
        report = next(filter(None, (stage.report() for stage in unfinished)), None)
        has_built = any(output.state == "done" and not output.cached for output in outputs)
        builds = has_built or state in ("pending", "running")
        return Status(
            run=run.name,
            state=state,
            exit_status=_exit_status(state, failures, is_unexplained=is_unexplained),
            outputs=outputs,
            stages=[
                StageStatus(stage.name, len(stage.items), done=len(stage.items) - len(items))
                for stage, items in unfinished.items()
                if stage.items
            ],
            jobs=[job_status(job, snapshot, states) for job in snapshot.jobs],
            elements=element_statuses(run, snapshot, states, history),
            failures=problems,
            warnings=job_warnings(snapshot, is_pending=state == "pending"),
            megabytes_per_second=pace.megabytes_per_second,
            seconds_left=pace.seconds_left,
            gpu_checked=bool(report and report.outputs and not report.gpu_not_checked),
            check=_check_sentence(snapshot, report, builds=builds),
            logs=str(run.logs),
        )

    def wait(self, on_status: Callable[[Status], object] = lambda status: None) -> Status:
        """Return the status with which the run ends. `on_status` gets one a second until then."""
        while not (status := self.status()).ended:
            on_status(status)
            time.sleep(_POLL_SECONDS)
        return status
