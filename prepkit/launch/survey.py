"""What is known of a run's jobs at one moment, from its files and from Slurm."""

import time
from dataclasses import dataclass
from typing import Literal

from prepkit.launch import scheduler
from prepkit.launch.run import Attempt, Launch, Run, SlurmJob
from prepkit.launch.scheduler import Element

State = Literal["pending", "running", "done", "failed", "cancelled"]

SCHEDULER_SECONDS = 30  # sites ask not to be polled more often


class Queue:
    """Slurm's list of a user's jobs: one call, then the same answer for 30 s."""

    def __init__(self) -> None:
        self._answers: dict[int, tuple[float, list[Element] | None]] = {}

    def elements(self, uid: int) -> tuple[float, list[Element] | None]:
        """When Slurm was asked, and its answer if it gave one."""
        if uid not in self._answers or time.time() - self._answers[uid][0] >= SCHEDULER_SECONDS:
            self._answers[uid] = time.time(), scheduler.queue(uid)
        return self._answers[uid]


@dataclass(frozen=True)
class Survey:
    launch: Launch
    jobs: list[SlurmJob]
    attempts: dict[str, Attempt]
    elements: list[Element]
    phase: State  # of the processes: "done" if they ran to their end, however the outputs fared

    @property
    def is_live(self) -> bool:
        return self.phase in ("pending", "running")


class Surveyor:
    def __init__(self, run: Run, queue: Queue | None = None) -> None:
        self._run, self._queue = run, queue or Queue()
        self._attempts: dict[str, Attempt] = {}
        self._first_seen: dict[str, float] = {}

    def _is_finished(self, launch: Launch) -> bool:
        return bool(self._run.check() if launch.checks else self._run.sealing())

    def _ask(self, launch: Launch, jobs: list[SlurmJob]) -> list[Element] | None:
        """The jobs' elements, or None while Slurm has given no answer that could include them."""
        seen = time.time() if self._first_seen else launch.created
        self._first_seen = {job.id: seen for job in jobs} | self._first_seen
        uid = next((attempt.uid for attempt in self._attempts.values()), launch.uid)
        asked, listed = self._queue.elements(uid)
        if listed is None or asked < max(self._first_seen.values()):
            return None
        ours = {(job.id, job.name) for job in jobs}
        return [element for element in listed if (element.job, element.name) in ours]

    def survey(self, *, explain: bool = False) -> Survey:
        """With `explain`, Slurm is asked about a run that has finished too."""
        run = self._run
        is_queueing = run.starter_lives(run.launch())  # first: the job ids come before its end
        launch = run.launch()
        self._attempts = attempts = run.attempts(self._attempts)
        jobs = launch.jobs or list({a.job.id: a.job for a in attempts.values()}.values())
        is_finished = self._is_finished(launch)
        elements = self._ask(launch, jobs) if jobs and (explain or not is_finished) else []
        states = {element.state for element in elements or []}
        phase: State
        if is_finished or self._is_finished(launch):  # it may finish while Slurm is asked
            phase = "done"
        elif run.cancel_mark.exists():
            phase = "cancelled"
        elif launch.kind == "local":
            phase = "running" if is_queueing else "failed"
        elif is_queueing or elements is None or not all(e.ended for e in elements):
            phase = "running" if attempts or states - {"PENDING"} else "pending"
        elif launch.kind == "manual" and not jobs:
            phase = "pending"
        else:
            # An element hears SIGTERM for a time limit too, so Slurm's word comes first.
            listed = {element.id for element in elements}
            states |= {attempt.state for name, attempt in attempts.items() if name not in listed}
            phase = "cancelled" if "CANCELLED" in states else "failed"
        return Survey(launch, jobs, attempts, elements or [], phase)
