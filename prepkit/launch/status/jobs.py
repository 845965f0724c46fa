"""Each of a run's Slurm jobs: its elements' states, what they used, and warnings about them."""

import re
from collections import Counter, defaultdict

from msgspec import Struct

from prepkit.launch.records import ResourceUsage, SlurmJob, job_id_of
from prepkit.launch.survey import JobsSnapshot

# Limits on one job's own request, which no other job's end can lift.
_NEVER_STARTS = re.compile(
    r"QOSMin|(QOS|Assoc)Max\w*Per(Job|Node)|Partition(Time|Node)Limit|Invalid(QOS|Account)"
)


class JobStatus(Struct, frozen=True):
    """How one Slurm job stands."""

    step: str
    id: str
    elements: int
    states: dict[str, int]  # how many elements are in each, in Slurm's words
    reason: str | None  # why it is pending
    megabytes: int  # that each element asked for, or 0 if that is not known
    usage: ResourceUsage | None  # of the elements that have ended


def _total_usage(usages: list[ResourceUsage]) -> ResourceUsage | None:
    if not usages:
        return None
    return ResourceUsage(
        cpu_seconds=sum(usage.cpu_seconds for usage in usages),
        held_cpu_seconds=sum(usage.held_cpu_seconds for usage in usages),
        peak_megabytes=max(usage.peak_megabytes for usage in usages),
        idle_gpus=max(usage.idle_gpus for usage in usages),
    )


def job_status(job: SlurmJob, snapshot: JobsSnapshot, states: dict[str, str]) -> JobStatus:
    """Return how a job stands, given the state of every element of its run."""
    counts = Counter(state for name, state in states.items() if job_id_of(name) == job.id)
    reasons = (
        element.reason
        for element in snapshot.elements
        if element.job == job.id and states.get(element.id) == "PENDING"
    )
    attempts = [attempt for attempt in snapshot.attempts.values() if attempt.job.id == job.id]
    return JobStatus(
        step=job.step,
        id=job.id,
        elements=job.elements,
        states=dict(counts),
        reason=next((reason for reason in reasons if reason != "None"), None),
        megabytes=job.megabytes,
        usage=_total_usage([attempt.usage for attempt in attempts if attempt.usage]),
    )


def job_warnings(snapshot: JobsSnapshot, *, is_pending: bool) -> list[str]:
    """Return what is amiss with a run's jobs, short of a failure."""
    elements_by_warning = defaultdict(list)
    for attempt in snapshot.attempts.values():
        for warning in attempt.warnings:
            elements_by_warning[warning].append(attempt.id)
    warnings = []
    for warning, ids in elements_by_warning.items():
        others = f" and {len(ids) - 1} more" if len(ids) > 1 else ""
        warnings.append(f"{warning} in job {min(ids)}{others}: see its log.")

    stuck_jobs = {
        element.job: element.reason
        for element in snapshot.elements
        if _NEVER_STARTS.match(element.reason)
    }
    warnings += [
        f"Job {job} will never start: it asks for more or less than Slurm allows it ({reason}). "
        "Cancel the run, and submit it again with another --qos or --partition, or with --cpus, "
        "--mem or --time to suit the limit. To give every job a GPU, add --sbatch gpus=1."
        for job, reason in stuck_jobs.items()
    ]
    if snapshot.live_jobs and snapshot.listed_at is None:
        warnings.append("Slurm does not answer, so this is what the run's files say.")
    elif snapshot.is_unqueued and is_pending:
        warnings.append(
            "No job of this run is queued or running. If you submitted one, it ended before "
            "prepkit started: see slurm-*.out in the folder where you called sbatch."
        )
    return warnings
