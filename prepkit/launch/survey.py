"""Which of a run's jobs live, from its files and from Slurm."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from prepkit.errors import PrepkitError
from prepkit.launch.lookup import RunsOfJobs
from prepkit.launch.run import Attempt, Launch, Run, SlurmJob
from prepkit.launch.slurm import scheduler
from prepkit.launch.slurm.requests import kind_of
from prepkit.launch.slurm.scheduler import Element
from prepkit.stages import STAGES
from prepkit.store.network import refresh

log = logging.getLogger("prepkit")

SCHEDULER_SECONDS = 30  # sites ask not to be polled more often


class Queue:
    """Slurm's list of a user's jobs: one call, then the same answer for 30 s."""

    def __init__(self) -> None:
        self._answers: dict[tuple[int, str | None], tuple[float, list[Element] | None]] = {}

    def elements(self, uid: int, cluster: str | None) -> tuple[float, list[Element] | None]:
        """When Slurm was asked, and its answer if it gave one."""
        key = uid, cluster
        if key not in self._answers or time.time() - self._answers[key][0] >= SCHEDULER_SECONDS:
            self._answers[key] = time.time(), scheduler.queue(uid, cluster)
        return self._answers[key]

    def forget(self) -> None:
        self._answers.clear()


@dataclass(frozen=True)
class Survey:
    launch: Launch
    jobs: list[SlurmJob]
    attempts: dict[str, Attempt]
    elements: list[Element]  # as Slurm lists them
    asked: float | None  # when Slurm gave that list; None if it did not
    live_jobs: list[SlurmJob]
    is_starting: bool  # its starter is queueing it, or doing it

    @property
    def is_live(self) -> bool:
        return self.is_starting or bool(self.live_jobs)

    @property
    def is_unqueued(self) -> bool:
        """It was planned for plain sbatch, and nothing is known of any job."""
        return self.launch.kind == "manual" and not self.jobs

    @property
    def building_jobs(self) -> list[SlurmJob]:
        return [job for job in self.live_jobs if not kind_of(job.step).is_check]

    @property
    def is_building(self) -> bool:
        return self.is_starting or bool(self.building_jobs)

    @property
    def is_surely_building(self) -> bool:
        """Nothing waits for, or is refused for, jobs that Slurm does not vouch for."""
        return self.is_starting or (self.is_building and self.asked is not None)

    def states(self, history: Sequence[Element] = ()) -> dict[str, str]:
        """Each element's state in Slurm's words: its own where it has ended, else Slurm's."""
        live = {job.id for job in self.live_jobs}
        states = {e.id: e.state for e in (*history, *self.elements) if e.ended or e.job in live}
        for name, attempt in self.attempts.items():
            slurms = states.get(name)
            if attempt.ended:
                states[name] = attempt.state
            elif slurms == "FAILED" or (slurms is None and attempt.job.id not in live):
                was_told = attempt.state in ("CANCELLED", "PREEMPTED")
                states[name] = attempt.state if was_told else "KILLED"
            elif slurms is None or (slurms == "PENDING" and attempt.started > (self.asked or 0)):
                states[name] = "RUNNING"
        return states


class JobWatcher:
    def __init__(self, run: Run, queue: Queue | None = None) -> None:
        self._run, self._queue = run, queue or Queue()
        self._attempts: dict[str, Attempt] = {}
        self._first_seen: dict[str, float] = {}
        self._was_live = False
        self._runs_of_jobs = RunsOfJobs()

    def _read_attempts(self) -> None:
        refresh(self._run.heartbeat)
        self._attempts = self._run.attempts(self._attempts)

    def _ask(self, launch: Launch) -> tuple[float, list[Element] | None]:
        uid = next((attempt.uid for attempt in self._attempts.values()), launch.uid)
        return self._queue.elements(uid, launch.cluster)

    def _own_jobs(self, listed: list[Element], asked: float, cluster: str | None) -> list[SlurmJob]:
        """A manual run's jobs: those that have spoken, and those whose command names the run."""
        # The name keeps out other jobs that are given the folder, such as one that watches it.
        names = {f"prepkit-{name}" for name in STAGES}
        ours = [e for e in listed if e.name in names or e.comment == str(self._run.folder)]
        ours = self._runs_of_jobs.elements_of(self._run, ours, asked, cluster)
        sizes = Counter(element.job for element in ours)
        jobs = {
            e.job: SlurmJob(
                kind_of(e.name.removeprefix("prepkit-")).name, e.job, e.name, sizes[e.job]
            )
            for e in ours
        }
        jobs |= {attempt.job.id: attempt.job for attempt in self._attempts.values()}
        return sorted(jobs.values(), key=lambda job: int(job.id))

    def _other_jobs(self, launch: Launch) -> list[SlurmJob]:
        """The jobs that have worked on a run, and that its starter did not queue."""
        spoken = {attempt.job.id: attempt.job for attempt in self._attempts.values()}
        return [spoken[job] for job in sorted(spoken.keys() - {job.id for job in launch.jobs})]

    def _not_over(self, launch: Launch, jobs: list[SlurmJob]) -> list[SlurmJob]:
        """The jobs that have not said themselves that they have ended."""
        ended = Counter(attempt.job.id for attempt in self._attempts.values() if attempt.ended)
        left = [job for job in jobs if ended[job.id] < job.elements]
        return [] if launch.jobs and jobs[-1] not in left else left  # each waits for the last

    def _survey(self, *, explain: bool) -> Survey:
        run = self._run
        self._read_attempts()
        is_starting = run.starter_lives(run.launch())  # first: the job ids come before its end
        launch = run.launch()
        jobs, asked, listed = launch.jobs, 0.0, None
        known_jobs = [*self._other_jobs(launch), *jobs]
        if launch.kind == "manual" or self._not_over(launch, known_jobs) or (jobs and explain):
            asked, listed = self._ask(launch)
            self._read_attempts()  # one may end while Slurm is asked
        if launch.kind == "manual":
            jobs = self._own_jobs(listed or [], asked, launch.cluster)
        else:  # someone may have given its folder to a plain script too
            jobs = [*self._other_jobs(launch), *jobs]
        ours = {(job.id, job.name) for job in jobs}
        elements = [element for element in listed or [] if (element.job, element.name) in ours]
        seen = time.time() if self._first_seen or self._was_live else launch.created
        self._first_seen = {job.id: seen for job in jobs} | self._first_seen
        ended = {name for name, attempt in self._attempts.items() if attempt.ended}
        known = {element.job for element in elements}
        queued = {e.job for e in elements if not e.ended and e.id not in ended}
        # An answer from before a job was there says nothing of it.
        queued |= {job for job in self._first_seen.keys() - known if self._first_seen[job] > asked}
        live = [job for job in self._not_over(launch, jobs) if listed is None or job.id in queued]
        answered = None if listed is None else asked
        return Survey(launch, jobs, self._attempts, elements, answered, live, is_starting)

    def survey(self, *, explain: bool = False, past_cancel: bool = False) -> Survey:
        """With `explain`, Slurm is asked about a run that has ended too."""
        found = self._survey(explain=explain)
        if self._was_live and not found.is_live and found.launch.kind == "manual":
            self._queue.forget()  # its next job may have been queued since
            found = self._survey(explain=explain)
        self._was_live = found.is_live
        if self._run.cancel_mark.exists() and not past_cancel:
            return replace(found, live_jobs=[], is_starting=False)
        return found


def cancel_run(run: Run) -> list[str] | None:
    """The ids of the jobs that were cancelled, or None if the run had already ended."""
    survey = JobWatcher(run).survey(past_cancel=True)
    is_waiting = survey.is_starting or survey.is_unqueued
    if not (survey.live_jobs or (is_waiting and not run.cancel_mark.exists())):
        return None
    # Last first, or each job would start as the one that it waits for ends.
    jobs = {job.id: job.name for job in reversed(survey.live_jobs)}
    refusal = scheduler.cancel(jobs, survey.launch.cluster)
    if refusal and survey.asked:
        raise PrepkitError(f"scancel failed: {refusal}")
    run.leave_mark(run.cancel_mark)  # workers watch for it, on whichever host they are
    if refusal:
        log.warning("Slurm does not answer (%s), so each job ends by itself.", refusal)
    return list(jobs)
