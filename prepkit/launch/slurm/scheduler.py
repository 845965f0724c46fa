"""Questions to Slurm. Progress is on disk; Slurm is asked only to explain it."""

import os
import re
import shutil
import subprocess
import time
from typing import NamedTuple

from prepkit.errors import InputError, PrepkitError

_TIMEOUT_SECONDS = 60
_LOOKUP_DELAYS = (1, 4, 10)
_TRIAL = "prepkit-trial"
_ENDED = (
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY",
    "PREEMPTED", "TIMEOUT",
)  # fmt: skip
_NO_ANSWER = re.compile(
    r"TimeoutExpired|timed out|Unable to contact|temporarily unable|Zero Bytes", re.IGNORECASE
)
# Users' names, comments and paths may hold a bar or a line break, but not these.
_FIELD, _RECORD = "\x1f", "\x1e"
_SQUEUE_FIELDS = (
    "JobArrayID", "State", "Reason", "Name", "NodeList", "TimeUsed", "TimeLimit", "PreemptTime",
    "Comment", "WorkDir", "Command",
)  # fmt: skip
_SACCT_FIELDS = ("JobID", "State", "Reason", "JobName", "NodeList", "Elapsed", "Timelimit")


class UnansweredError(PrepkitError):
    """Slurm has not said whether it has queued a job."""


class Partition(NamedTuple):
    is_default: bool
    minutes: int | None
    cpus: int
    megabytes: int


class Element(NamedTuple):
    """A job, or an element of an array, as Slurm lists it."""

    id: str
    state: str
    reason: str
    name: str
    nodes: str = ""
    elapsed: str = ""
    limit: str = ""
    preempted: str = ""  # when
    comment: str = ""
    workdir: str = ""
    command: str = ""  # the script; in an older Slurm, with its arguments

    @property
    def job(self) -> str:
        return self.id.partition("_")[0]

    @property
    def ended(self) -> bool:
        return self.state in _ENDED or self.reason == "DependencyNeverSatisfied"


def available() -> bool:
    return bool(shutil.which("sbatch") and shutil.which("srun"))


def call(
    tool: str, *arguments: str, script: str | None = None, cluster: str | None = None
) -> subprocess.CompletedProcess[str]:
    # SQUEUE_PARTITION and its kin would silently filter the answer, or ask another cluster.
    hidden = ("SQUEUE_", "SINFO_", "SACCT_", "SCANCEL_", "SCONTROL_", "SLURM_CLUSTERS")
    command = [tool, *[f"--clusters={cluster}"] * bool(cluster), *arguments]
    env = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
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
    """Slurm's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    match = re.fullmatch(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})", text.strip())
    if not match:
        return None
    parts = list(map(int, match[2].split(":")))
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + int(sum(map(int.__mul__, parts, units)))


def parse_minutes(text: str) -> int:
    if seconds := parse_seconds(text):
        return -(-seconds // 60)
    raise InputError(f"--time {text!r} is not a time limit. Give minutes, or [D-]HH:MM:SS.")


def config(cluster: str | None) -> dict[str, str]:
    """Empty if Slurm does not say."""
    shown = call("scontrol", "show", "config", cluster=cluster).stdout
    return dict(re.findall(r"^(\w+) += (.*)$", shown, re.MULTILINE))


def partitions(cluster: str | None) -> dict[str, Partition]:
    """Each partition, with the size of its largest nodes."""
    found: dict[str, Partition] = {}
    options = ("--all", "--noheader", "--exact", "--format=%P|%l|%c|%m")
    for line in call("sinfo", *options, cluster=cluster).stdout.splitlines():
        if match := re.fullmatch(r"([^|*]+)(\*?)\|([^|]+)\|(\d+)\+?\|(\d+)\+?", line):
            minutes = parse_minutes(match[3]) if match[3][0].isdigit() else None
            partition = Partition(bool(match[2]), minutes, int(match[4]), int(match[5]))
            found[match[1]] = max(partition, found.get(match[1], partition))
    return found


def _reason(result: subprocess.CompletedProcess[str]) -> str:
    lines = (re.sub(r"^(s\w+: )?(error: )?", "", line) for line in result.stderr.splitlines())
    return "; ".join(filter(None, lines)) or "no reason given"


def _job_id(result: subprocess.CompletedProcess[str]) -> str | None:
    """A site's wrapper may print a banner around it."""
    ids = re.findall(r"(?m)^(?:Submitted batch job )?([0-9]+)(?:;\S+)?\s*$", result.stdout)
    return ids[-1] if ids and not result.returncode else None


def refusal(script: str, cluster: str | None) -> str | None:
    """Why sbatch would refuse a script. No answer is no refusal."""
    asked = re.findall(r"(?m)^#SBATCH (?!--hold$).*", script)  # a held job is hardly checked
    script = "\n".join(["#!/bin/sh", *asked, "true", ""])
    result = call("sbatch", "--test-only", script=script)
    if result.returncode and "node configuration is not available" in result.stderr:
        # It says so of drained nodes too, for which a real job waits. Only a real one can tell.
        trial = (
            "--begin=now+1day",
            f"--job-name={_TRIAL}",
            "--output=/dev/null",
            "--mail-type=NONE",
        )
        result = call("sbatch", "--parsable", *trial, script=script)
        if job := _job_id(result):
            cancel({job: _TRIAL}, cluster)
    is_refused = result.returncode and not _NO_ANSWER.search(result.stderr)
    return _reason(result) if is_refused else None


def _queued_as(name: str, cluster: str | None) -> str | None:
    """Return the job that has a name of its own. Raises PrepkitError if Slurm does not answer."""
    for delay in _LOOKUP_DELAYS:
        time.sleep(delay)
        if (listed := _listed(f"--name={name}", cluster)) is not None:
            return listed[0].job if listed else None
    raise UnansweredError(
        f"Slurm does not answer, so a job may have been queued. If `squeue --name={name}` lists "
        "one, it will end by itself, as its run is cancelled. Try again later."
    )


def submit(
    *arguments: str, script: str | None = None, name: str = "", cluster: str | None = None
) -> str:
    """Slurm may queue a job though its answer is lost. With a `name`, such a job is looked up."""
    result = call("sbatch", "--parsable", *arguments, script=script)
    job = _job_id(result)
    if not job and name and _NO_ANSWER.search(result.stderr):
        job = _queued_as(name, cluster)
    if not job:
        raise PrepkitError(f"sbatch failed: {_reason(result)}.")
    return job


def _listed(selection: str, cluster: str | None) -> list[Element] | None:
    # Without --all, jobs in a hidden partition are listed only for root.
    fields = ",".join(f"{name}:0{_FIELD}" for name in _SQUEUE_FIELDS) + _RECORD
    options = ("--all", "--noheader", "--array", "--states=all", selection, f"--Format={fields}")
    result = call("squeue", *options, cluster=cluster)
    rows = (record.split(_FIELD)[:-1] for record in result.stdout.split(_RECORD))
    found = [Element(row[0].split()[-1], *row[1:]) for row in rows if len(row) == 11]
    return None if result.returncode else found


def queue(uid: int, cluster: str | None) -> list[Element] | None:
    """A user's elements that Slurm still remembers, in one call; None if it does not answer."""
    return _listed(f"--user={uid}", cluster)  # --jobs fails once a job has been purged


def elements_of(job: str, cluster: str | None = None) -> list[Element] | None:
    return _listed(f"--jobs={job}", cluster)


def _accounted(jobs: list[str], fields: tuple[str, ...], cluster: str | None) -> list[list[str]]:
    options = ("--noheader", "--allocations", "--parsable2", f"--delimiter={_FIELD}")
    chosen = (f"--format={','.join(fields)}", f"--jobs={','.join(jobs)}")
    lines = call("sacct", *options, *chosen, cluster=cluster).stdout.split("\n")
    return [row for line in lines if len(row := line.split(_FIELD)) == len(fields)]


def history(jobs: list[str], cluster: str | None) -> list[Element]:
    """How purged jobs ended. Nothing, at a site without accounting."""
    rows = _accounted(jobs, _SACCT_FIELDS, cluster)
    # sacct says "CANCELLED by 0".
    return [Element(id_, state.partition(" ")[0], *rest) for id_, state, *rest in rows]


def as_submitted(jobs: list[str], cluster: str | None) -> list[Element]:
    """How jobs were submitted, where accounting keeps that."""
    rows = _accounted(jobs, ("JobID", "Comment", "WorkDir", "SubmitLine"), cluster)
    return [
        Element(job, "", "", "", comment=comment, workdir=workdir, command=line)
        for job, comment, workdir, line in rows
    ]


def log_of(element: str, cluster: str | None) -> str | None:
    shown = call("scontrol", "show", "job", element, cluster=cluster).stdout
    return next(iter(re.findall(r"(?m)^ *StdErr=(.+)$", shown)), None)


def cancel(jobs: dict[str, str], cluster: str | None) -> str | None:
    """Cancel jobs by id, if the name agrees too. Gives the reason if scancel refused."""
    results = [
        call("scancel", f"--name={name}", job, cluster=cluster) for job, name in jobs.items()
    ]
    return next((_reason(result) for result in results if result.returncode), None)


def requeue(element: str) -> bool:
    return not call("scontrol", "requeue", element).returncode
