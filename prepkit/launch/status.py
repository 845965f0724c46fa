"""How a run stands, from its files and, while jobs may be alive, one question to Slurm."""

import os
import socket
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct

from prepkit.errors import InputError
from prepkit.launch import scheduler
from prepkit.launch.run import Launch, Remarks, Run, Sealing, Step
from prepkit.launch.scheduler import Element
from prepkit.plan.plan import Failure, OutputPlan
from prepkit.store.manifest import read_manifest
from prepkit.store.reports import CheckReport

State = Literal["pending", "running", "done", "failed", "cancelled"]

HEARTBEAT_SECONDS = 10
SCHEDULER_SECONDS = 30  # sites ask not to be polled more often
_POLL_SECONDS = 1
_ENDINGS = {
    "TIMEOUT": "A job ran out of time: raise --time.",
    "OUT_OF_MEMORY": "A job ran out of memory: raise --mem.",
    "NODE_FAIL": "A node failed.",
}


class OutputStatus(Struct, frozen=True, kw_only=True):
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


class JobStatus(Struct, frozen=True):
    step: Step
    id: str
    elements: int
    states: dict[str, int]  # Slurm's names; empty once it has forgotten the job
    reason: str | None


class Status(Struct, frozen=True, kw_only=True):
    run: str
    state: State
    exit_status: int
    outputs: list[OutputStatus]
    jobs: list[JobStatus]
    gpu_checked: bool
    check: str
    logs: str

    @property
    def ended(self) -> bool:
        return self.state not in ("pending", "running")


def _starter_lives(run: Run, launch: Launch) -> bool:
    try:
        if launch.host == socket.gethostname():
            with suppress(PermissionError):
                os.kill(launch.pid, 0)
        return time.time() - run.heartbeat.stat().st_mtime < 9 * HEARTBEAT_SECONDS
    except (ProcessLookupError, FileNotFoundError):
        return False


def parts_done(run: Run, output: OutputPlan) -> int:
    """One listing a split, however many parts it has."""
    done = 0
    for split, planned in output.splits.items():
        with suppress(FileNotFoundError, NotADirectoryError):
            present = set(os.listdir(run.plan.output_dir(output).split(split)))  # noqa: PTH208
            done += sum(part.name in present for part in planned.parts)
    return done


def is_sealed(run: Run, output: OutputPlan) -> bool:
    try:
        manifest = read_manifest(run.plan.output_dir(output))
    except (InputError, OSError):
        return False
    is_same = manifest.fingerprint == output.description.fingerprint
    return is_same and (manifest.has_pt or not output.pt)


def _check_line(launch: Launch, report: CheckReport | None, phase: State, built: bool) -> str:
    if report is None and launch.checks and phase in ("pending", "running"):
        return "The loader check has not run yet."
    if report is None or not report.outputs:
        if not built:
            return "GPU not checked: this run built nothing."
        why = "the check job ended without a result" if launch.checks else "no check was asked for"
        return f"GPU not checked: {why}. Use `prepkit check OUTPUT`."
    result = f"The loader check {'passed' if report.passed else 'failed'} on {report.device}."
    return result + (
        f" GPU not checked: {report.gpu_not_checked}." if report.gpu_not_checked else ""
    )


class Monitor:
    """Reads a run's status again and again, and asks Slurm at most every 30 s."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._elements: list[Element] | None = None
        self._asked: float | None = None
        self._in_queue = True

    def _ask(self, launch: Launch) -> None:
        if self._asked is None or time.monotonic() - self._asked >= SCHEDULER_SECONDS:
            self._asked = time.monotonic()
            jobs = [job.id for job in launch.jobs]
            found = scheduler.queue(launch.user, jobs)
            self._elements = scheduler.history(jobs) if found == [] else found or []
            self._in_queue = found is None or any(not element.ended for element in found)

    def _is_finished(self, launch: Launch) -> bool:
        return bool(self.run.check() if launch.checks else self.run.sealing())

    def _phase(self, launch: Launch) -> State:
        """The state of the run's processes; "done" if they ran to their end."""
        run = self.run
        if self._is_finished(launch):
            return "done"
        if launch.jobs:
            self._ask(launch)
        if run.cancel_mark.exists():
            return "cancelled"
        states = {element.state for element in self._elements or []}
        if launch.jobs and self._in_queue:  # also when Slurm does not answer
            return "running" if states - {"PENDING"} else "pending"
        if not launch.jobs and _starter_lives(run, launch):
            return "running"
        if self._is_finished(launch):  # it may have finished while Slurm was asked
            return "done"
        return "cancelled" if "CANCELLED" in states else "failed"

    def _unfinished(self, output: OutputPlan, sealing: Sealing | None) -> Failure:
        if self._elements is None and (launch := self.run.launch()).jobs:
            self._ask(launch)
        missing = sealing and sealing.incomplete.get(output.path)
        endings = {_ENDINGS.get(element.state) for element in self._elements or []}
        words = [missing or "The run ended before sealing it.", *sorted(filter(None, endings))]
        return Failure(" ".join([*words, "The same command does only what is missing."]))

    def _output(
        self, output: OutputPlan, phase: State, sealing: Sealing | None, problems: dict[str, str]
    ) -> tuple[OutputStatus, Failure | None]:
        run, path = self.run, str(self.run.plan.output_dir(output).root)
        is_sealed_here = sealing is not None and output.path in sealing.sealed
        done, failure = len(output.parts), None
        state: State = "done"
        if path in problems:
            state, failure = "failed", Failure(problems[path])
        elif output.reason and not is_sealed_here:
            done, failure = parts_done(run, output), run.failure(output.path)
            if failure:
                state = "failed"
            elif not sealing and done == len(output.parts) and is_sealed(run, output):
                state = "done"
            elif phase == "cancelled":
                state = "cancelled"
            elif sealing or phase == "failed":
                state, failure = "failed", self._unfinished(output, sealing)
            else:
                cached = sum(not part.missing for part in output.parts)
                state = "running" if done > cached else "pending"
        described = output.description
        remarks = sealing.sealed.get(output.path, Remarks()) if sealing else Remarks()
        return OutputStatus(
            path=path,
            state=state,
            model=described.model,
            task=described.task,
            synthetic=described.synthetic,
            cached=not output.reason,
            parts=len(output.parts),
            parts_done=done,
            error=failure.message if failure else None,
            warnings=remarks.warnings,
            notices=remarks.notices,
        ), failure

    def _jobs(self, launch: Launch, phase: State) -> list[JobStatus]:
        jobs = []
        for job in launch.jobs:
            # An answer from before the run's end would show its jobs as still running.
            own = [
                e for e in self._elements or [] if e.job == job.id and (e.ended or phase != "done")
            ]
            reason = next(
                (e.reason for e in own if e.state == "PENDING" and e.reason != "None"), None
            )
            jobs.append(
                JobStatus(
                    job.step, job.id, job.elements, dict(Counter(e.state for e in own)), reason
                )
            )
        return jobs

    def status(self) -> Status:
        run, plan, launch = self.run, self.run.plan, self.run.launch()
        phase = self._phase(launch)
        sealing, report = run.sealing(), run.check()
        problems = {o.path: o.problem for o in (report.outputs if report else []) if o.problem}
        found = [self._output(output, phase, sealing, problems) for output in plan.outputs]
        for refused in plan.refused:
            path, model, task = str(Path(plan.root, refused.path)), refused.model, refused.task
            error = refused.failure.message
            entry = OutputStatus(path=path, state="failed", model=model, task=task, error=error)
            found.append((entry, refused.failure))
        failures = [failure.exit_status for _, failure in found if failure]
        state = "failed" if phase == "done" and failures else phase
        if state == "pending" and any(entry.state == "running" for entry, _ in found):
            state = "running"
        return Status(
            run=run.name,
            state=state,
            exit_status=min(failures, default=1) if state in ("failed", "cancelled") else 0,
            outputs=[entry for entry, _ in found],
            jobs=self._jobs(launch, phase),
            gpu_checked=bool(report and report.outputs and not report.gpu_not_checked),
            check=_check_line(
                launch, report, phase, bool(sealing.sealed if sealing else plan.stale)
            ),
            logs=str(run.logs),
        )

    def wait(self, on_status: Callable[[Status], object] = lambda status: None) -> Status:
        while not (status := self.status()).ended:
            on_status(status)
            time.sleep(_POLL_SECONDS)
        return status
