"""Which of a run's jobs are live, from its files and from Slurm."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from prepkit.errors import PrepkitError
from prepkit.launch.lookup import JobOwners
from prepkit.launch.records import Attempt, Launch, SlurmJob
from prepkit.launch.run import Run
from prepkit.launch.slurm import scheduler
from prepkit.launch.slurm.requests import kind_of
from prepkit.launch.slurm.scheduler import Element
from prepkit.stages import STAGES
from prepkit.store.network import refresh

log = logging.getLogger("prepkit")

SCHEDULER_SECONDS = 30  # sites ask not to be polled more often


class QueueListing(NamedTuple):
    """What squeue said of a user's jobs."""

    asked_at: float
    elements: list[Element] | None  # None if Slurm did not answer


class QueueCache:
    """Slurm's list of a user's jobs: one call, then the same answer for 30 s."""

    def __init__(self) -> None:
        self._listings: dict[tuple[int, str | None], QueueListing] = {}

    def listing(self, uid: int, cluster: str | None) -> QueueListing:
        listing = self._listings.get((uid, cluster))
        if listing is None or time.time() - listing.asked_at >= SCHEDULER_SECONDS:
            listing = QueueListing(time.time(), scheduler.queue(uid, cluster))
            self._listings[uid, cluster] = listing
        return listing

    def forget(self) -> None:
        self._listings.clear()


@dataclass(frozen=True)
class JobsSnapshot:
    """The state of a run's jobs at one moment."""

    launch: Launch
    jobs: list[SlurmJob]
    attempts: dict[str, Attempt]  # by element
    elements: list[Element]  # as Slurm lists them
    listed_at: float | None  # when Slurm gave that list; None if it did not
    live_jobs: list[SlurmJob]
    is_starting: bool  # the process that created the run is queueing it, or doing it

    @property
    def is_live(self) -> bool:
        return self.is_starting or bool(self.live_jobs)

    @property
    def is_unqueued(self) -> bool:
        """Whether it was planned for plain sbatch, and nothing is known of any job."""
        return self.launch.kind == "manual" and not self.jobs

    @property
    def building_jobs(self) -> list[SlurmJob]:
        return [job for job in self.live_jobs if not kind_of(job.step).is_check]

    @property
    def is_building(self) -> bool:
        return self.is_starting or bool(self.building_jobs)

    @property
    def is_surely_building(self) -> bool:
        """Whether Slurm confirms that it is building. Only then does another run wait for it."""
        return self.is_starting or (self.is_building and self.listed_at is not None)

    def states(self, history: Sequence[Element] = ()) -> dict[str, str]:
        """Return each element's state in Slurm's words. Its own report wins once it has ended.

        Args:
            history: What accounting says of the elements that squeue has forgotten.
        """
        live_ids = {job.id for job in self.live_jobs}
        states = {
            element.id: element.state
            for element in (*history, *self.elements)
            if element.ended or element.job in live_ids
        }
        for element_id, attempt in self.attempts.items():
            listed_state = states.get(element_id)
            has_vanished = listed_state is None and attempt.job.id not in live_ids
            started_since_listing = attempt.started > (self.listed_at or 0)
            if attempt.ended:
                states[element_id] = attempt.state
            elif listed_state == "FAILED" or has_vanished:
                was_warned = attempt.state in ("CANCELLED", "PREEMPTED")
                states[element_id] = attempt.state if was_warned else "KILLED"
            elif listed_state is None or (listed_state == "PENDING" and started_since_listing):
                states[element_id] = "RUNNING"
        return states


class JobWatcher:
    """Takes snapshots of one run's jobs, and remembers enough to ask Slurm seldom."""

    def __init__(self, run: Run, queue: QueueCache | None = None) -> None:
        self._run = run
        self._queue = queue or QueueCache()
        self._attempts: dict[str, Attempt] = {}
        self._first_seen: dict[str, float] = {}  # when each job was first known to exist
        self._was_live = False
        self._owners = JobOwners()

    def _read_attempts(self) -> None:
        refresh(self._run.heartbeat)
        self._attempts = self._run.attempts(self._attempts)

    def _started_jobs(self) -> dict[str, SlurmJob]:
        """Return the jobs of which some element has reported, by their ids."""
        return {attempt.job.id: attempt.job for attempt in self._attempts.values()}

    def _ask_slurm(self, launch: Launch) -> QueueListing:
        uid = next((attempt.uid for attempt in self._attempts.values()), launch.uid)
        return self._queue.listing(uid, launch.cluster)

    def _manual_jobs(self, listing: QueueListing, cluster: str | None) -> list[SlurmJob]:
        """Return a manual run's jobs: those that have started, and those whose command names it."""
        # The name keeps out other jobs that are given the folder, such as one that watches it.
        names = {f"prepkit-{name}" for name in STAGES}
        candidates = [
            element
            for element in listing.elements or []
            if element.name in names or element.comment == str(self._run.folder)
        ]
        elements = self._owners.elements_of(self._run, candidates, listing.asked_at, cluster)
        sizes = Counter(element.job for element in elements)
        jobs = {}
        for element in elements:
            step = kind_of(element.name.removeprefix("prepkit-")).name
            jobs[element.job] = SlurmJob(step, element.job, element.name, sizes[element.job])
        jobs |= self._started_jobs()
        return sorted(jobs.values(), key=lambda job: int(job.id))

    def _known_jobs(self, launch: Launch) -> list[SlurmJob]:
        """Return the jobs that were queued with the run, after any others that have worked on it.

        Someone may have given its folder to a plain script too.
        """
        started = self._started_jobs()
        other_ids = sorted(started.keys() - {job.id for job in launch.jobs})
        return [*(started[job_id] for job_id in other_ids), *launch.jobs]

    def _not_reported_ended(self, launch: Launch, jobs: list[SlurmJob]) -> list[SlurmJob]:
        """Return the jobs of which some element has not reported its end."""
        ended = Counter(attempt.job.id for attempt in self._attempts.values() if attempt.ended)
        unended = [job for job in jobs if ended[job.id] < job.elements]
        if launch.jobs and jobs[-1] not in unended:  # the last job waited for all the others
            return []
        return unended

    def _possibly_queued(self, elements: list[Element], asked_at: float) -> set[str]:
        """Return the ids of the jobs that a listing shows as live, or that it is too old for."""
        ended = {name for name, attempt in self._attempts.items() if attempt.ended}
        live = {each.job for each in elements if not each.ended and each.id not in ended}
        unlisted = self._first_seen.keys() - {element.job for element in elements}
        return live | {job_id for job_id in unlisted if self._first_seen[job_id] > asked_at}

    def _take_snapshot(self, *, ask_if_ended: bool) -> JobsSnapshot:
        self._read_attempts()
        # In this order, as the starter stores the jobs' ids before it ends.
        is_starting = self._run.starter_lives(self._run.launch())
        launch = self._run.launch()

        is_manual = launch.kind == "manual"
        may_be_live = is_manual or self._not_reported_ended(launch, self._known_jobs(launch))
        listing = QueueListing(0, None)
        if may_be_live or (launch.jobs and ask_if_ended):
            listing = self._ask_slurm(launch)
            self._read_attempts()  # an element may end while Slurm is asked
        jobs = self._manual_jobs(listing, launch.cluster) if is_manual else self._known_jobs(launch)
        elements = elements_of_jobs(listing.elements or [], jobs)

        is_first_look = not (self._first_seen or self._was_live)
        seen_at = launch.created if is_first_look else time.time()
        self._first_seen = {job.id: seen_at for job in jobs} | self._first_seen
        live_jobs = self._not_reported_ended(launch, jobs)
        listed_at = None
        if listing.elements is not None:
            listed_at = listing.asked_at
            queued_ids = self._possibly_queued(elements, listed_at)
            live_jobs = [job for job in live_jobs if job.id in queued_ids]
        return JobsSnapshot(
            launch, jobs, self._attempts, elements, listed_at, live_jobs, is_starting
        )

    def snapshot(self, *, ask_if_ended: bool = False, ignore_cancel: bool = False) -> JobsSnapshot:
        """Return the state of the run's jobs now.

        Args:
            ask_if_ended: Ask Slurm even if the files show that the run has ended, to learn why.
            ignore_cancel: Count the jobs of a cancelled run as live until they are gone.
        """
        snapshot = self._take_snapshot(ask_if_ended=ask_if_ended)
        if self._was_live and not snapshot.is_live and snapshot.launch.kind == "manual":
            self._queue.forget()  # its next job may have been queued since
            snapshot = self._take_snapshot(ask_if_ended=ask_if_ended)
        self._was_live = snapshot.is_live
        if self._run.cancel_mark.exists() and not ignore_cancel:
            return replace(snapshot, live_jobs=[], is_starting=False)
        return snapshot


def elements_of_jobs(elements: list[Element], jobs: list[SlurmJob]) -> list[Element]:
    """Return the elements that belong to some jobs. Ids are reused, so the name must agree too."""
    ids_and_names = {(job.id, job.name) for job in jobs}
    return [element for element in elements if (element.job, element.name) in ids_and_names]


def cancel_run(run: Run) -> list[str] | None:
    """Cancel a run. Return the ids of its live jobs, or None if it had already ended."""
    snapshot = JobWatcher(run).snapshot(ignore_cancel=True)
    may_start = (snapshot.is_starting or snapshot.is_unqueued) and not run.cancel_mark.exists()
    if not snapshot.live_jobs and not may_start:
        return None
    # The last goes first, or each job would start as the one that it waits for ends.
    names_by_id = {job.id: job.name for job in reversed(snapshot.live_jobs)}
    refusal = scheduler.cancel(names_by_id, snapshot.launch.cluster)
    if refusal and snapshot.listed_at:
        raise PrepkitError(f"scancel failed: {refusal}")
    run.leave_mark(run.cancel_mark)  # workers watch for it, on whichever host they are
    if refusal:
        log.warning("Slurm does not answer (%s), so each job ends by itself.", refusal)
    return list(names_by_id)
