"""Why a run failed: each failure's cause, its log and the command that fixes it."""

import errno
import os
from collections import defaultdict
from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from prepkit.errors import is_disk_full
from prepkit.launch.run import Run, SlurmJob
from prepkit.launch.slurm import scheduler
from prepkit.launch.survey import Survey
from prepkit.plan.plan import Failure
from prepkit.store.commit import temporary_folder

_ENDINGS = {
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
_UNEXPLAINED = ("killed", "did not start", "error")
_slurms_log = cache(scheduler.log_of)


class Problem(Struct, frozen=True):
    where: list[str]  # outputs, or elements of a job
    cause: str
    message: str
    log: str | None
    remedy: str


def _more_time(job: SlurmJob) -> tuple[str, str]:
    minutes = min(2 * job.minutes, job.most_minutes or 2 * job.minutes)
    if minutes > job.minutes or not job.minutes:
        return f" --time {minutes}" * bool(minutes), ""
    return "", " That was the partition's limit: a --partition with a longer one may be needed."


def _more_memory(job: SlurmJob) -> tuple[str, str]:
    megabytes = min(-(-2 * job.megabytes // 1024) * 1024, job.most_megabytes or 1 << 40)
    if megabytes > job.megabytes:
        return f" --mem {megabytes}M" if megabytes % 1024 else f" --mem {megabytes // 1024}G", ""
    return " --cpus 1" + f" --mem {job.megabytes}M" * bool(job.megabytes), ""


def _problem(run: Run, where: list[str], failure: Failure, job: SlurmJob | None) -> Problem:
    """Its remedy keeps within the limits of the job's partition."""
    remedies = {
        "bad record": (" --skip-bad", ""),
        "would replace": (" --overwrite", ""),
        "out of memory": _more_memory(job) if job else (" --workers 1", ""),
        "time limit": _more_time(job) if job else ("", ""),
    }
    flags, advice = remedies.get(failure.cause, ("", ""))
    remedy = run.command("retry") + flags
    return Problem(where, failure.cause, failure.message + advice, failure.log, remedy)


def _full_disk(run: Run) -> Failure | None:
    """On a full disk, a job cannot write why it ended, and Slurm cannot open its log."""
    try:
        if not run.full_disk_mark.exists():
            with temporary_folder(run.heartbeat) as folder:
                (folder / "probe").write_bytes(b".")
            return None
    except OSError as error:
        if not is_disk_full(error):
            return None
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(run.save_dir.root))
    return Failure.of(full)


def _ending(run: Run, survey: Survey, name: str, state: str) -> Failure:
    """Why an element ended, when no item of its own says so."""
    attempt, (cause, message) = survey.attempts.get(name), _ENDINGS[state]
    log = str(run.log(name)) if run.log(name).exists() else None
    if state in ("KILLED", "FAILED") and (attempt is None or attempt.script_log):
        message = "It ended before prepkit started; its log says why."
        log = (attempt and attempt.script_log) or log
        return Failure(message, cause="did not start", log=log)
    return Failure((attempt and attempt.error) or message, cause=cause, log=log)


def find_problems(
    run: Run, survey: Survey, states: dict[str, str], failures: dict[str, Failure]
) -> list[Problem]:
    """`failures` are the recorded ones, by output. Elements that left none speak for themselves."""
    by_id = {job.id: job for job in survey.jobs}
    outputs = defaultdict(list)
    for path, failure in failures.items():
        outputs[failure.message].append(path)
    problems = [
        _problem(run, paths, failures[paths[0]], by_id.get(failures[paths[0]].job))
        for paths in outputs.values()
    ]
    ended, endings = defaultdict(list), {}
    for name, state in states.items():
        attempt = survey.attempts.get(name)
        # One that ran to its end failed for an item's sake, or for an earlier stage's.
        if state in _ENDINGS and not (attempt and attempt.state == "FAILED" and not attempt.error):
            ending = endings[name] = _ending(run, survey, name, state)
            ended[name.partition("_")[0], ending.cause, ending.message].append(name)
    for (job, _, _), names in ended.items():
        ending = endings[names[0]]
        if ending.cause == "did not start" and not ending.log:
            ending = replace(ending, log=_slurms_log(names[0], survey.launch.cluster))
        if ending.cause in _UNEXPLAINED and (full := _full_disk(run)):
            ending = replace(full, log=ending.log)
        problems.append(_problem(run, [f"job {name}" for name in names], ending, by_id[job]))
    return problems


def unexplained(run: Run, message: str) -> Problem:
    """For a run that failed, though no item and no element says why."""
    failure = _full_disk(run) or Failure(message, cause="killed")
    log = str(run.log()) if run.log().exists() else None
    return _problem(run, [run.name], replace(failure, log=log), None)
