"""Why a run failed: each failure's cause, its log and the command that mends it."""

import os
import shlex
from collections import defaultdict
from pathlib import Path

from msgspec import Struct

from prepkit.launch import scheduler
from prepkit.launch.run import Run, SlurmJob
from prepkit.launch.survey import Survey
from prepkit.plan.plan import Failure
from prepkit.store.paths import SaveDir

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


class Problem(Struct, frozen=True):
    where: list[str]  # outputs, or elements of a job
    cause: str
    message: str
    log: str | None
    remedy: str


def command_for(verb: str, run: Run) -> str:
    """A command on this run, as short as the working folder allows."""
    root = run.plan.save_dir
    if root == SaveDir.at(None):
        return f"prepkit {verb} {run.name}"
    return f"prepkit {verb} {run.name} --save-dir {shlex.quote(short_path(root.root))}"


def short_path(path: str | Path) -> str:
    relative = os.path.relpath(path)
    return str(path) if relative.startswith(("..", "-")) else relative


def _remedy(run: Run, cause: str, job: SlurmJob | None) -> str:
    extra = {"bad record": " --skip-bad"}
    if job:
        extra["time limit"] = f" --time {2 * job.minutes or 120}"
        extra["out of memory"] = f" --mem {-(-2 * job.megabytes // 1024) or 16}G"
    else:
        extra["out of memory"] = " --workers 1"
    return command_for("retry", run) + extra.get(cause, "")


def element_states(survey: Survey, *, use_accounting: bool = False) -> dict[str, str]:
    """Each element's state in Slurm's words: its own where it has ended, else Slurm's."""
    listed = survey.elements
    if use_accounting and {job.id for job in survey.jobs} - {element.job for element in listed}:
        listed = [*scheduler.history([job.id for job in survey.jobs]), *listed]
    states = {e.id: e.state for e in listed if e.ended or survey.is_live}
    for name, attempt in survey.attempts.items():
        slurms = states.get(name)
        if attempt.state in ("COMPLETED", "FAILED", "TIMEOUT"):
            states[name] = attempt.state
        elif slurms == "FAILED" or (slurms is None and not survey.is_live):
            was_last = attempt.job.step in ("check", "all") or survey.launch.kind == "manual"
            if not (survey.phase == "done" and was_last and slurms is None):
                states[name] = "CANCELLED" if attempt.state == "CANCELLED" else "KILLED"
        elif slurms is None or (slurms == "PENDING" and attempt.state == "RUNNING"):
            states[name] = "RUNNING"
    return states


def find_problems(
    run: Run, survey: Survey, states: dict[str, str], failures: dict[str, Failure]
) -> list[Problem]:
    """`failures` are the recorded ones, by output. Elements that left none speak for themselves."""
    by_id = {job.id: job for job in survey.jobs}
    outputs = defaultdict(list)
    for path, failure in failures.items():
        outputs[failure.message].append(path)
    problems = []
    for message, paths in outputs.items():
        failure = failures[paths[0]]
        job = by_id.get(Path(failure.log or "").name.partition("_")[0])
        problems.append(
            Problem(paths, failure.cause, message, failure.log, _remedy(run, failure.cause, job))
        )
    ended = defaultdict(list)
    for name, state in states.items():
        attempt = survey.attempts.get(name)
        is_explained = (
            attempt and attempt.state == "FAILED" and (failures or attempt.job.step != "tokenize")
        )
        if state in _ENDINGS and not is_explained and survey.phase != "cancelled":
            ended[name.partition("_")[0], state].append(name)
    for (job_id, state), names in ended.items():
        cause, message = _ENDINGS[state]
        log = str(run.log(names[0])) if run.log(names[0]).exists() else None
        where = [f"job {name}" for name in names]
        problems.append(Problem(where, cause, message, log, _remedy(run, cause, by_id[job_id])))
    return problems
