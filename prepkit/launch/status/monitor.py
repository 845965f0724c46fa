"""How a run stands: the record that `status --json` prints."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from prepkit.launch.run import Run, Usage
from prepkit.launch.slurm import scheduler
from prepkit.launch.slurm.requests import kind_of
from prepkit.launch.status.elements import ElementStatus, element_statuses
from prepkit.launch.status.problems import Problem, find_problems, unexplained
from prepkit.launch.survey import JobWatcher, Queue, Survey
from prepkit.plan.plan import Failure, OutputPlan
from prepkit.stages.base import Item, Messages, Stage, outputs_of
from prepkit.store.index import MANY_PARTS
from prepkit.store.manifest import BenchmarkInfo
from prepkit.store.network import refresh, through_outages
from prepkit.store.reports import CheckReport

State = Literal["pending", "running", "done", "failed", "cancelled"]
Left = dict[Stage, list[Item]]

_POLL_SECONDS = 1
# Limits on one job's own request, which no other job's end can lift.
_NEVER_STARTS = re.compile(
    r"QOSMin|(QOS|Assoc)Max\w*Per(Job|Node)|Partition(Time|Node)Limit|Invalid(QOS|Account)"
)


class OutputStatus(Struct, frozen=True):
    path: str
    state: State
    model: str
    task: str
    synthetic: bool = False
    cached: bool = False
    parts: int = 0
    parts_done: int = 0
    error: str | None = None
    warnings: list[str] = []
    notices: list[str] = []
    dropped: dict[str, int] = {}  # by curation, for each rule
    benchmarks: dict[str, BenchmarkInfo] = {}


class StageStatus(Struct, frozen=True):
    name: str
    items: int
    done: int


class JobStatus(Struct, frozen=True):
    step: str
    id: str
    elements: int
    states: dict[str, int]  # in Slurm's words
    reason: str | None  # why it is pending
    megabytes: int  # that each element asked for, or 0 if that is not known
    usage: Usage | None  # of the elements that have ended


class Status(Struct, frozen=True, kw_only=True):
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
    check: str
    logs: str

    @property
    def ended(self) -> bool:
        return self.state not in ("pending", "running")


def _check_line(survey: Survey, report: CheckReport | None, built: bool) -> str:
    launch = survey.launch
    checks = launch.checks or any(kind_of(job.step).needs_gpu for job in survey.jobs)
    for step, why in launch.unqueued.items():
        if report is None and kind_of(step).needs_gpu:
            return f"GPU not checked: the check was not run. {why}. Use `prepkit check OUTPUT`."
    if report is None and checks and survey.is_live:
        return "The loader check has not run yet."
    if report is None or not report.outputs:
        if not built:
            return "GPU not checked: this run built nothing."
        why = "the check job gave no result" if checks else "no check was asked for"
        return f"GPU not checked: {why}. Use `prepkit check OUTPUT`."
    result = f"The loader check {'passed' if report.passed else 'failed'} on {report.device}."
    return result + f" GPU not checked: {report.gpu_not_checked}." * bool(report.gpu_not_checked)


def _warnings(survey: Survey, state: State) -> list[str]:
    jobs = defaultdict(list)
    for attempt in survey.attempts.values():
        for warning in attempt.warnings:
            jobs[warning].append(attempt.id)
    lines = [
        f"{warning} in job {min(ids)}{f' and {len(ids) - 1} more' * (len(ids) > 1)}: see its log."
        for warning, ids in jobs.items()
    ]
    limits = {e.job: e.reason for e in survey.elements if _NEVER_STARTS.match(e.reason)}
    lines += [
        f"Job {job} will never start: it asks for more or less than Slurm allows it ({reason}). "
        "Cancel the run, and submit it again with another --qos or --partition, or with --cpus, "
        "--mem or --time to suit the limit. To give every job a GPU, add --sbatch gpus=1."
        for job, reason in limits.items()
    ]
    if survey.live_jobs and survey.asked is None:
        lines.append("Slurm does not answer, so this is what the run's files say.")
    elif survey.is_unqueued and state == "pending":
        lines.append(
            "No job of this run is queued or running. If you submitted one, it ended before "
            "prepkit started: see slurm-*.out in the folder where you called sbatch."
        )
    return lines


def _total(usages: list[Usage]) -> Usage | None:
    if not usages:
        return None
    return Usage(
        cpu_seconds=sum(usage.cpu_seconds for usage in usages),
        held_cpu_seconds=sum(usage.held_cpu_seconds for usage in usages),
        peak_megabytes=max(usage.peak_megabytes for usage in usages),
        idle_gpus=max(usage.idle_gpus for usage in usages),
    )


def _job_statuses(survey: Survey, states: dict[str, str]) -> list[JobStatus]:
    jobs = []
    for job in survey.jobs:
        own = Counter(state for name, state in states.items() if name.partition("_")[0] == job.id)
        waiting = (
            e.reason for e in survey.elements if e.job == job.id and states.get(e.id) == "PENDING"
        )
        reason = next((reason for reason in waiting if reason != "None"), None)
        usage = _total(
            [a.usage for a in survey.attempts.values() if a.job.id == job.id and a.usage]
        )
        jobs.append(
            JobStatus(job.step, job.id, job.elements, dict(own), reason, job.megabytes, usage)
        )
    return jobs


def _pace(survey: Survey, left: Left) -> tuple[float | None, float | None]:
    """Megabytes a second so far, and the seconds of the main stage left at that pace."""
    planned, waiting = next((stage.items, items) for stage, items in left.items() if stage.is_main)
    if not survey.is_live or not 0 < len(waiting) < len(planned):
        return None, None
    starts = [attempt.started for attempt in survey.attempts.values()]
    elapsed = max(time.time() - min(starts, default=survey.launch.created), 1)
    built = sum(item.size for item in planned) - sum(item.size for item in waiting)
    cost, cost_left = (sum(item.seconds for item in items) for items in (planned, waiting))
    return built / 1e6 / elapsed, elapsed * cost_left / max(cost - cost_left, 1e-9)


class Monitor:
    """Reads a run's status again and again, and asks Slurm at most every 30 s."""

    def __init__(self, run: Run, queue: Queue | None = None, *, explains: bool = True) -> None:
        self.run, self._explains = run, explains
        self._surveyor = JobWatcher(run, queue)

    def _outputs(self, left: Left, failures: dict[str, Failure], run: State) -> list[OutputStatus]:
        plan, root = self.run.plan, self.run.plan.root
        unbuilt = Counter[str]()
        for item in next(items for stage, items in left.items() if stage.is_main):
            unbuilt[item.outputs[0]] += item.parts
        waits_for = {o: s for s in reversed(left) if not s.is_check for o in outputs_of(left[s])}
        remarks = [stage.remarks() for stage in left]

        def of(output: OutputPlan) -> OutputStatus:
            path, described, parts = output.path, output.description, output.part_count
            error = failures[path].message if path in failures else None
            state: State = "failed" if error else run if path in waits_for else "done"
            if state == "failed" and not error:
                missing = f" {unbuilt[path]} of {parts} parts are missing."
                error = f"Its {waits_for[path].name} stage did not finish."
                error += missing if unbuilt[path] else ""
            elif state in ("pending", "running"):
                has_begun = unbuilt[path] < output.missing_count
                state = "running" if has_begun or not unbuilt[path] else "pending"
            told = [found.get(path, Messages()) for found in remarks]
            return OutputStatus(
                path=str(plan.output_dir(output).root),
                state=state,
                model=described.model,
                task=described.task,
                synthetic=described.synthetic,
                cached=not output.reason,
                parts=parts,
                parts_done=parts - unbuilt[path],
                error=error,
                warnings=[line for found in told for line in found.warnings],
                notices=[line for found in told for line in found.notices],
                dropped={rule: n for found in told for rule, n in found.dropped.items()},
                benchmarks={name: b for found in told for name, b in found.benchmarks.items()},
            )

        return [*map(of, plan.outputs)] + [
            OutputStatus(f"{root}/{r.path}", "failed", r.model, r.task, error=r.failure.message)
            for r in plan.refused
        ]

    def _failures(self, left: Left) -> dict[str, Failure]:
        unfinished = set[str]().union(*map(outputs_of, left.values()))
        plan = self.run.plan
        names = self.run.failure_names()
        found = {
            output.path: self.run.failure(output.path, names)
            for output in plan.outputs
            if output.path in unfinished
        }
        for stage in left:
            found |= stage.failures()
        found |= {refused.path: refused.failure for refused in plan.refused}
        return {path: failure for path, failure in found.items() if failure}

    def _state(self, survey: Survey, states: dict[str, str], is_complete: bool) -> State:
        if survey.is_live:
            has_begun = survey.launch.kind == "local" or set(states.values()) - {"PENDING"}
            return "running" if has_begun or survey.attempts else "pending"
        if is_complete:
            return "done"
        # If only some elements were cancelled, the last job ran, and the run has failed.
        last = survey.attempts.get(survey.jobs[-1].id) if survey.jobs else None
        was_cancelled = "CANCELLED" in states.values() and not (last and last.ended)
        if was_cancelled or self.run.cancel_mark.exists():
            return "cancelled"
        return "pending" if survey.is_unqueued else "failed"

    def _look_again(self) -> None:
        """Before any verdict, and before anyone opens the outputs."""
        for output in self.run.plan.stale:
            folder = self.run.plan.output_dir(output)
            for path in (
                folder.manifest,
                *map(folder.state, {} if output.part_count >= MANY_PARTS else output.splits),
            ):
                refresh(path)

    def status(self) -> Status:
        return through_outages(self._status)

    def _status(self) -> Status:
        run, survey = self.run, self._surveyor.survey()
        if self._explains and not (survey.is_live or survey.is_unqueued):
            self._look_again()
        left = run.unfinished()
        failures, needed = self._failures(left), run.needed(left)
        is_unexplained = not survey.is_live and bool(needed - failures.keys())
        history = []
        if is_unexplained and self._explains:
            survey = self._surveyor.survey(explain=True)
            if {job.id for job in survey.jobs} - {element.job for element in survey.elements}:
                history = scheduler.history([job.id for job in survey.jobs], survey.launch.cluster)
                history = [
                    e for e in history if (e.job, e.name) in {(j.id, j.name) for j in survey.jobs}
                ]
        states = survey.states(history)
        state = self._state(survey, states, not needed and not failures)
        outputs = self._outputs(left, failures, state)
        speaking = {} if state in ("done", "cancelled") else states
        problems = find_problems(run, survey, speaking, failures)
        if state == "failed" and not problems:
            message = next((o.error for o in outputs if o.error), "Its last job gave no result.")
            problems = [unexplained(run, message)]
        is_bad_input = not is_unexplained and {f.exit_status for f in failures.values()} == {2}
        counts = [StageStatus(s.name, len(s.items), len(s.items) - len(left[s])) for s in left]
        pace = _pace(survey, left)
        report = next(filter(None, (stage.report() for stage in left)), None)
        has_built = any(o.state == "done" and not o.cached for o in outputs)
        return Status(
            run=run.name,
            state=state,
            exit_status={"failed": 2 if is_bad_input else 1, "cancelled": 1}.get(state, 0),
            outputs=outputs,
            stages=[stage for stage in counts if stage.items],
            jobs=_job_statuses(survey, states),
            elements=element_statuses(run, survey, states, history),
            failures=problems,
            warnings=_warnings(survey, state),
            megabytes_per_second=pace[0],
            seconds_left=pace[1],
            gpu_checked=bool(report and report.outputs and not report.gpu_not_checked),
            check=_check_line(survey, report, has_built or state in ("pending", "running")),
            logs=str(run.logs),
        )

    def wait(self, on_status: Callable[[Status], object] = lambda status: None) -> Status:
        while not (status := self.status()).ended:
            on_status(status)
            time.sleep(_POLL_SECONDS)
        return status
