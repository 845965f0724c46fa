"""Why a run failed: each failure's cause, its log and the command that fixes it."""

import errno
import os
from collections import defaultdict
from functools import cache
from math import ceil
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from prepkit.errors import is_disk_full
from prepkit.launch.records import SlurmJob, job_id_of
from prepkit.launch.run import Run
from prepkit.launch.slurm import scheduler
from prepkit.launch.slurm.options import format_megabytes
from prepkit.launch.survey import JobsSnapshot
from prepkit.plan.plan import Failure
from prepkit.store.commit import temporary_folder

# The cause and the message for each state in which an element can end badly.
_BAD_ENDINGS = {
    "TIMEOUT": ("time limit", "It ran out of time."),
    "DEADLINE": ("time limit", "It ran out of time."),
    "OUT_OF_MEMORY": ("out of memory", "It ran out of memory."),
    "NODE_FAIL": ("dead node", "Its node went down."),
    "BOOT_FAIL": ("dead node", "Its node did not start."),
    "PREEMPTED": ("preempted", "It was preempted, and not requeued."),
    "CANCELLED": ("cancelled", "It was cancelled."),
    "KILLED": ("killed", "It was killed before it finished."),
    "FAILED": ("error", "It failed; its log says why."),
}
_VAGUE_CAUSES = ("killed", "did not start", "error")  # a full disk may lie behind these
_ask_slurm_for_log = cache(scheduler.log_of)


class Problem(Struct, frozen=True):
    """One cause of failure, with everything that it struck and the command that fixes it."""

    where: list[str]  # outputs, or elements of a job
    cause: str
    message: str
    log: str | None
    remedy: str


class _Remedy(NamedTuple):
    flags: str = ""  # for `prepkit retry`
    advice: str = ""  # where flags cannot help


def _more_time(job: SlurmJob) -> _Remedy:
    """Double a job's time, within its partition's limit."""
    if not job.minutes:  # what it had is not known
        return _Remedy()
    minutes = 2 * job.minutes
    if job.max_minutes:
        minutes = min(minutes, job.max_minutes)
    if minutes > job.minutes:
        return _Remedy(f"--time {minutes}")
    return _Remedy(
        advice="That was the partition's limit: a --partition with a longer one may be needed."
    )


def _more_memory(job: SlurmJob) -> _Remedy:
    """Double a job's memory within its partition's limit, or else give it all to one worker."""
    megabytes = ceil(2 * job.megabytes / 1024) * 1024
    if job.max_megabytes:
        megabytes = min(megabytes, job.max_megabytes)
    if megabytes > job.megabytes:
        return _Remedy(f"--mem {format_megabytes(megabytes)}")
    return _Remedy(f"--cpus 1 --mem {job.megabytes}M" if job.megabytes else "--cpus 1")


def _remedy(cause: str, job: SlurmJob | None) -> _Remedy:
    match cause:
        case "bad record":
            return _Remedy("--skip-bad")
        case "would replace":
            return _Remedy("--overwrite")
        case "out of memory":
            return _more_memory(job) if job else _Remedy("--workers 1")
        case "time limit" if job:
            return _more_time(job)
    return _Remedy()


def _problem(run: Run, where: list[str], failure: Failure, job: SlurmJob | None) -> Problem:
    flags, advice = _remedy(failure.cause, job)
    message = f"{failure.message} {advice}" if advice else failure.message
    command = f"{run.command('retry')} {flags}" if flags else run.command("retry")
    return Problem(where, failure.cause, message, failure.log, command)


def _is_or_was_full(run: Run) -> bool:
    try:
        if run.full_disk_mark.exists():
            return True
        with temporary_folder(run.heartbeat) as folder:
            (folder / "probe").write_bytes(b".")
    except OSError as error:
        return is_disk_full(error)
    return False


def _full_disk(run: Run) -> Failure | None:
    """Return a failure if the disk is full: there, no job could write down why it ended."""
    if not _is_or_was_full(run):
        return None
    return Failure.of(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(run.save_dir.root)))


def _element_failure(run: Run, snapshot: JobsSnapshot, name: str, state: str) -> Failure | None:
    """Return why an element ended badly, or None if it did not, or if an item says why."""
    if state not in _BAD_ENDINGS:
        return None
    attempt = snapshot.attempts.get(name)
    if attempt and attempt.state == "FAILED" and not attempt.error:
        return None  # it ran to its end, and failed for an item's sake or an earlier stage's
    log = str(run.log(name)) if run.log(name).exists() else None
    if state in ("KILLED", "FAILED") and (attempt is None or attempt.script_log):
        message = "It ended before prepkit started; its log says why."
        return Failure(message, cause="did not start", log=attempt.script_log if attempt else log)
    cause, message = _BAD_ENDINGS[state]
    if attempt and attempt.error:
        message = attempt.error
    return Failure(message, cause=cause, log=log)


def _element_problems(run: Run, snapshot: JobsSnapshot, states: dict[str, str]) -> list[Problem]:
    """Return a problem for each group of a job's elements that ended in the same bad way."""
    groups: dict[tuple[str, str, str], list[tuple[str, Failure]]] = defaultdict(list)
    for name, state in states.items():
        if failure := _element_failure(run, snapshot, name, state):
            groups[job_id_of(name), failure.cause, failure.message].append((name, failure))

    jobs = {job.id: job for job in snapshot.jobs}
    problems = []
    for group in groups.values():
        first_name, failure = group[0]
        if failure.cause == "did not start" and not failure.log:
            failure = replace(failure, log=_ask_slurm_for_log(first_name, snapshot.launch.cluster))
        if failure.cause in _VAGUE_CAUSES and (full_disk := _full_disk(run)):
            failure = replace(full_disk, log=failure.log)
        where = [f"job {name}" for name, _ in group]
        problems.append(_problem(run, where, failure, jobs[job_id_of(first_name)]))
    return problems


def find_problems(
    run: Run, snapshot: JobsSnapshot, states: dict[str, str], failures: dict[str, Failure]
) -> list[Problem]:
    """Return a run's problems: its outputs' failures, and then its elements' bad endings.

    Args:
        states: Each element's state, in Slurm's words.
        failures: Those that are on record, by output.
    """
    paths_by_message = defaultdict(list)
    for path, failure in failures.items():
        paths_by_message[failure.message].append(path)
    jobs = {job.id: job for job in snapshot.jobs}
    problems = []
    for paths in paths_by_message.values():
        failure = failures[paths[0]]
        problems.append(_problem(run, paths, failure, jobs.get(failure.job)))
    return problems + _element_problems(run, snapshot, states)


def unexplained(run: Run, message: str) -> Problem:
    """Return the problem of a run that failed, though no item and no element says why."""
    failure = _full_disk(run) or Failure(message, cause="killed")
    log = str(run.log()) if run.log().exists() else None
    return _problem(run, [run.name], replace(failure, log=log), None)
