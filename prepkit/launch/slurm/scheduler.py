"""Questions to Slurm. Progress is on disk; Slurm is asked only to explain it."""

import math
import os
import re
import shutil
import subprocess
import time
from typing import NamedTuple

from prepkit.errors import InputError, PrepkitError
from prepkit.launch.records import job_id_of

_TIMEOUT_SECONDS = 60
_LOOKUP_DELAYS = (1, 4, 10)
_TRIAL_JOB_NAME = "prepkit-trial"
_ENDED_STATES = (
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY",
    "PREEMPTED", "TIMEOUT",
)  # fmt: skip
_NO_ANSWER = re.compile(
    r"TimeoutExpired|timed out|Unable to contact|temporarily unable|Zero Bytes", re.IGNORECASE
)
# Users' names, comments and paths may hold a bar or a line break, but not these.
_FIELD = "\x1f"
_RECORD = "\x1e"
# Such variables as SQUEUE_PARTITION would silently filter an answer, or ask another cluster.
_HIDDEN_VARIABLES = ("SQUEUE_", "SINFO_", "SACCT_", "SCANCEL_", "SCONTROL_", "SLURM_CLUSTERS")
# Both of these are in the order of Element's fields.
_SQUEUE_FIELDS = (
    "JobArrayID", "State", "Reason", "Name", "NodeList", "TimeUsed", "TimeLimit", "PreemptTime",
    "Comment", "WorkDir", "Command",
)  # fmt: skip
_SACCT_FIELDS = ("JobID", "State", "Reason", "JobName", "NodeList", "Elapsed", "Timelimit")


class UnansweredError(PrepkitError):
    """Slurm has not said whether it has queued a job."""


class Partition(NamedTuple):
    """A partition's time limit, if it has one, and the size of its nodes."""

    is_default: bool
    minutes: int | None
    cpus: int
    megabytes: int

    def capped_minutes(self, minutes: int) -> int:
        return min(minutes, self.minutes) if self.minutes else minutes


class Element(NamedTuple):
    """A job, or an element of an array, as Slurm lists it."""

    id: str
    state: str
    reason: str
    name: str
    nodes: str = ""
    elapsed: str = ""
    limit: str = ""
    preempt_time: str = ""  # a date, or a word such as "N/A"
    comment: str = ""
    workdir: str = ""
    command: str = ""  # the script; in an older Slurm, with its arguments

    @property
    def job(self) -> str:
        return job_id_of(self.id)

    @property
    def was_preempted(self) -> bool:
        return self.preempt_time[:1].isdigit()

    @property
    def ended(self) -> bool:
        return self.state in _ENDED_STATES or self.reason == "DependencyNeverSatisfied"


def available() -> bool:
    return bool(shutil.which("sbatch") and shutil.which("srun"))


def call(
    tool: str, *arguments: str, script: str | None = None, cluster: str | None = None
) -> subprocess.CompletedProcess[str]:
    """Run one of Slurm's commands. One that hangs or is missing gives a failed result."""
    cluster_option = [f"--clusters={cluster}"] if cluster else []
    command = [tool, *cluster_option, *arguments]
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(_HIDDEN_VARIABLES)
    }
    try:
        return subprocess.run(
            command,
            input=script or "",
            env=env,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
            check=False,
        )
    except (subprocess.TimeoutExpired, FileNotFoundError) as error:
        return subprocess.CompletedProcess(command, 1, "", f"{tool}: {type(error).__name__}")


def parse_seconds(text: str) -> int | None:
    """Read a time as M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. Return None for any other text."""
    match = re.fullmatch(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})", text.strip())
    if not match:
        return None
    days, clock = match.groups()
    numbers = list(map(int, clock.split(":")))
    starts_with_hours = days is not None or len(numbers) == 3
    units = (3600, 60, 1) if starts_with_hours else (60, 1)
    seconds = sum(number * unit for number, unit in zip(numbers, units, strict=False))
    return int(days or 0) * 86400 + seconds


def parse_minutes(text: str) -> int:
    """Read a time limit, and round it up to whole minutes as Slurm does."""
    if seconds := parse_seconds(text):
        return math.ceil(seconds / 60)
    raise InputError(f"--time {text!r} is not a time limit. Give minutes, or [D-]HH:MM:SS.")


def config(cluster: str | None) -> dict[str, str]:
    """Return the cluster's settings, or an empty dict if Slurm does not say."""
    shown = call("scontrol", "show", "config", cluster=cluster).stdout
    return dict(re.findall(r"^(\w+) += (.*)$", shown, re.MULTILINE))


def partitions(cluster: str | None) -> dict[str, Partition]:
    """Return each partition by its name, with the size of its largest nodes."""
    largest: dict[str, Partition] = {}
    options = ("--all", "--noheader", "--exact", "--format=%P|%l|%c|%m")
    for line in call("sinfo", *options, cluster=cluster).stdout.splitlines():
        if match := re.fullmatch(r"([^|*]+)(\*?)\|([^|]+)\|(\d+)\+?\|(\d+)\+?", line):
            name, default_mark, limit, cpus, megabytes = match.groups()
            minutes = parse_minutes(limit) if limit[0].isdigit() else None  # or "infinite"
            partition = Partition(bool(default_mark), minutes, int(cpus), int(megabytes))
            largest[name] = max(partition, largest.get(name, partition))
    return largest


def _reason(result: subprocess.CompletedProcess[str]) -> str:
    """Return a command's error output on one line, without such prefixes as "sbatch: error: "."""
    lines = (re.sub(r"^(s\w+: )?(error: )?", "", line) for line in result.stderr.splitlines())
    return "; ".join(filter(None, lines)) or "no reason given"


def _job_id(result: subprocess.CompletedProcess[str]) -> str | None:
    """Return the id that sbatch printed, around which a site's wrapper may print a banner."""
    ids = re.findall(r"(?m)^(?:Submitted batch job )?([0-9]+)(?:;\S+)?\s*$", result.stdout)
    return ids[-1] if ids and not result.returncode else None


def refusal(script: str, cluster: str | None) -> str | None:
    """Return why sbatch would refuse a script, or None if it would take it or does not answer."""
    directives = re.findall(r"(?m)^#SBATCH (?!--hold$).*", script)  # a held job is hardly checked
    script = "\n".join(["#!/bin/sh", *directives, "true", ""])
    result = call("sbatch", "--test-only", script=script)
    if result.returncode and "node configuration is not available" in result.stderr:
        # It says so of drained nodes too, for which a real job waits. Only a real one can tell.
        trial = (
            "--begin=now+1day",
            f"--job-name={_TRIAL_JOB_NAME}",
            "--output=/dev/null",
            "--mail-type=NONE",
        )
        result = call("sbatch", "--parsable", *trial, script=script)
        if job := _job_id(result):
            cancel({job: _TRIAL_JOB_NAME}, cluster)
    is_refused = result.returncode and not _NO_ANSWER.search(result.stderr)
    return _reason(result) if is_refused else None


def _queued_as(name: str, cluster: str | None) -> str | None:
    """Return the id of the job with a unique name, if there is one, or raise UnansweredError."""
    for delay in _LOOKUP_DELAYS:
        time.sleep(delay)
        listed = _squeue(f"--name={name}", cluster)
        if listed is not None:
            return listed[0].job if listed else None
    raise UnansweredError(
        f"Slurm does not answer, so a job may have been queued. If `squeue --name={name}` lists "
        "one, it will end by itself, as its run is cancelled. Try again later."
    )


def submit(
    *arguments: str, script: str | None = None, name: str = "", cluster: str | None = None
) -> str:
    """Queue a job, and return its id.

    Slurm may queue a job though its answer is lost. With a `name`, such a job is looked up.
    """
    result = call("sbatch", "--parsable", *arguments, script=script)
    job = _job_id(result)
    if not job and name and _NO_ANSWER.search(result.stderr):
        job = _queued_as(name, cluster)
    if not job:
        raise PrepkitError(f"sbatch failed: {_reason(result)}.")
    return job


def _squeue(selection: str, cluster: str | None) -> list[Element] | None:
    """Return the elements that an option of squeue selects, or None if Slurm does not answer."""
    # Without --all, jobs in a hidden partition are listed only for root.
    fields = ",".join(f"{name}:0{_FIELD}" for name in _SQUEUE_FIELDS) + _RECORD
    options = ("--all", "--noheader", "--array", "--states=all", selection, f"--Format={fields}")
    result = call("squeue", *options, cluster=cluster)
    if result.returncode:
        return None
    elements = []
    for record in result.stdout.split(_RECORD):
        row = record.split(_FIELD)[:-1]
        if len(row) == len(_SQUEUE_FIELDS):
            element_id = row[0].split()[-1]  # a line break or a cluster's heading may come first
            elements.append(Element(element_id, *row[1:]))
    return elements


def queue(uid: int, cluster: str | None) -> list[Element] | None:
    """Return a user's elements that Slurm still remembers, or None if it does not answer."""
    return _squeue(f"--user={uid}", cluster)  # --jobs fails once a job has been purged


def elements_of(job: str, cluster: str | None = None) -> list[Element] | None:
    return _squeue(f"--jobs={job}", cluster)


def _sacct(jobs: list[str], fields: tuple[str, ...], cluster: str | None) -> list[list[str]]:
    """Return a row of these fields for each element of some jobs that accounting knows."""
    options = ("--noheader", "--allocations", "--parsable2", f"--delimiter={_FIELD}")
    selection = (f"--format={','.join(fields)}", f"--jobs={','.join(jobs)}")
    lines = call("sacct", *options, *selection, cluster=cluster).stdout.split("\n")
    rows = [line.split(_FIELD) for line in lines]
    return [row for row in rows if len(row) == len(fields)]


def history(jobs: list[str], cluster: str | None) -> list[Element]:
    """Return how purged jobs ended. A site without accounting gives nothing."""
    rows = _sacct(jobs, _SACCT_FIELDS, cluster)
    # sacct says "CANCELLED by 0".
    return [Element(id_, state.partition(" ")[0], *rest) for id_, state, *rest in rows]


def as_submitted(jobs: list[str], cluster: str | None) -> list[Element]:
    """Return how jobs were submitted, where accounting keeps that."""
    rows = _sacct(jobs, ("JobID", "Comment", "WorkDir", "SubmitLine"), cluster)
    return [
        Element(job, "", "", "", comment=comment, workdir=workdir, command=line)
        for job, comment, workdir, line in rows
    ]


def log_of(element: str, cluster: str | None) -> str | None:
    """Return the file to which Slurm sends an element's errors, if it remembers the element."""
    shown = call("scontrol", "show", "job", element, cluster=cluster).stdout
    match = re.search(r"(?m)^ *StdErr=(.+)$", shown)
    return match[1] if match else None


def cancel(jobs: dict[str, str], cluster: str | None) -> str | None:
    """Cancel jobs, given as names by id. Return the reason if scancel refused any."""
    results = [
        call("scancel", f"--name={name}", job, cluster=cluster) for job, name in jobs.items()
    ]
    return next((_reason(result) for result in results if result.returncode), None)


def requeue(element: str) -> bool:
    """Put an element back into the queue, and return whether Slurm allowed that."""
    return call("scontrol", "requeue", element).returncode == 0
