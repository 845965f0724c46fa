"""What each job of a run asks Slurm for: the user's options, else estimates from the input."""

import logging
import os
import re
from dataclasses import dataclass, replace
from math import ceil

from prepkit.errors import unknown
from prepkit.job.options import Slurm
from prepkit.launch.slurm import scheduler
from prepkit.launch.slurm.options import (
    Directives,
    cluster_of,
    format_megabytes,
    gpu_count,
    gpu_gres,
    joined_gres,
    omitted_options,
    other_gres,
    parse_megabytes,
    passed_through,
    requested_gpus,
)
from prepkit.launch.slurm.scheduler import Partition
from prepkit.stages import STAGES
from prepkit.stages.base import Stage

log = logging.getLogger("prepkit")

DEFAULT_CPUS = 4
DEFAULT_MAX_JOBS = 64
_MIN_SECONDS_PER_CPU = 10  # below this, another element costs more to start than it saves
_MIN_MINUTES = 15
_TIME_SAFETY_FACTOR = 3
_SLOWDOWN_WITHOUT_GPU = 50
_BASE_MEGABYTES = 1024  # for the process that holds the workers
_TORCH_MEGABYTES = 4096
_UNLIMITED_MEGABYTES = 1 << 30
# For a script that is written before there is a plan.
_UNPLANNED_ELEMENTS = 8
_UNPLANNED_MINUTES = 120
_UNPLANNED_MEGABYTES_PER_CPU = 1024
_USUAL_ARRAY_LIMIT = 1001  # Slurm's default


@dataclass(frozen=True, kw_only=True)
class JobRequest:
    """What one job asks Slurm for. The CPUs, memory and time are those of each element."""

    step: str
    elements: int = 1
    partition: str | None
    constraint: str | None
    gres: str | None = None
    cpus: int = 1
    megabytes: int
    minutes: int
    omitted: frozenset[str] = frozenset()  # the options of sbatch that its script leaves out
    uses_gpus: bool = False  # so it cannot do without those that it asks for

    @property
    def warning_seconds(self) -> int:
        """How long before the time limit the job is told to requeue itself."""
        return min(90, self.minutes * 10)


def kind_of(step: str) -> type[Stage]:
    """Return the class of the stage that a job is for, or the main one's if it does them all."""
    main_kind = next(kind for kind in STAGES.values() if kind.is_main)
    name = step.partition("-")[0]  # a stage's further jobs have a number, as in "curate-2"
    return STAGES.get(name, main_kind)


def directives(request: JobRequest, slurm: Slurm) -> Directives:
    """Return a job's sbatch options, by their long names."""
    passed = passed_through(slurm)
    has_gpus = gpu_gres(request.gres) or any(name.startswith("gpus") for name in passed)
    if not has_gpus:  # sbatch would refuse such options as --mem-per-gpu
        passed = {name: value for name, value in passed.items() if "gpu" not in name}
    user_sets_memory = any(name.startswith("mem-per-") for name in passed)
    options = {
        "clusters": cluster_of(slurm),
        "partition": request.partition,
        "account": slurm.account,
        "qos": slurm.qos,
        "constraint": request.constraint,
        "gres": request.gres,
        "cpus-per-task": request.cpus,
        "mem": None if user_sets_memory else format_megabytes(request.megabytes),
        "time": request.minutes,
        "requeue": None if "no-requeue" in passed else True,
    }
    return {name: value for name, value in options.items() if value is not None} | passed


class Site:
    """The cluster's limits. Defaults are kept within them; what the user asks for is not."""

    def __init__(self, slurm: Slurm) -> None:
        self.cluster = cluster_of(slurm)
        if not self.cluster and os.environ.get("SLURM_CLUSTERS"):
            log.warning(
                "SLURM_CLUSTERS is %s, but a run needs one cluster, so it goes to this machine's. "
                "Name another with --sbatch clusters=NAME.",
                os.environ["SLURM_CLUSTERS"],
            )
        config = scheduler.config(self.cluster)
        self.tmp = config.get("TmpFS")
        self.has_accounting = "slurmdbd" in config.get("AccountingStorageType", "")
        self.array_limit = max(int(config.get("MaxArraySize", _USUAL_ARRAY_LIMIT)), 1)
        if tasks := re.search(r"max_array_tasks=(\d+)", config.get("SchedulerParameters", "")):
            self.array_limit = min(self.array_limit, int(tasks[1]))
        self._partitions = scheduler.partitions(self.cluster)
        for names in filter(None, (slurm.partition, slurm.check_partition)):
            for name in names.split(","):
                self._require_partition(name)

    def _require_partition(self, name: str) -> None:
        if not self._partitions or name in self._partitions:
            return
        # A site may keep from sinfo the partitions that are closed to a user, so ask sbatch too.
        trial = ("--test-only", f"--partition={name}", "--wrap=true")
        answer = scheduler.call("sbatch", *trial, cluster=self.cluster)
        if "invalid partition" in answer.stderr.lower():
            raise unknown("partition", name, self._partitions)

    def limits(self, names: str | None) -> Partition:
        """Return the tightest limits of some partitions, given as A,B, or of the default one."""
        if names:
            chosen = [self._partitions[name] for name in self._partitions.keys() & names.split(",")]
        else:
            chosen = [partition for partition in self._partitions.values() if partition.is_default]
        return Partition(
            is_default=not names,
            minutes=min((each.minutes for each in chosen if each.minutes), default=None),
            cpus=min((each.cpus for each in chosen), default=DEFAULT_CPUS),
            megabytes=min((each.megabytes for each in chosen), default=_UNLIMITED_MEGABYTES),
        )


def usual_request(step: str, slurm: Slurm) -> JobRequest:
    """Return a step's request from the options alone, with no plan to size it by."""
    kind = kind_of(step)
    partition = slurm.partition
    if kind.needs_gpu and slurm.check_partition:
        partition = slurm.check_partition
    # --constraint and the GPU type in --gres describe the nodes of --partition.
    is_main_partition = partition == slurm.partition

    gres = other_gres(slurm.gres)
    if kind.is_main:
        gres = joined_gres(gres, requested_gpus(slurm))
    if kind.needs_gpu:
        gpu = gpu_gres(slurm.gres) if is_main_partition else None
        gres = joined_gres(gres, gpu or "gpu:1")

    cpus = (slurm.cpus or DEFAULT_CPUS) if kind.is_array else 1
    default_megabytes = max(_BASE_MEGABYTES + _UNPLANNED_MEGABYTES_PER_CPU * cpus, _TORCH_MEGABYTES)
    return JobRequest(
        step=step,
        elements=(slurm.max_jobs or _UNPLANNED_ELEMENTS) if kind.is_array else 1,
        partition=partition,
        constraint=slurm.constraint if is_main_partition else None,
        gres=gres,
        cpus=cpus,
        megabytes=parse_megabytes(slurm.mem) if slurm.mem else default_megabytes,
        minutes=scheduler.parse_minutes(slurm.time) if slurm.time else _UNPLANNED_MINUTES,
        omitted=omitted_options(slurm),
    )


def _minutes_for(work_seconds: float, limits: Partition) -> int:
    return limits.capped_minutes(_MIN_MINUTES + int(_TIME_SAFETY_FACTOR * work_seconds / 60))


def _gpus_of(stages: list[Stage], slurm: Slurm) -> str | None:
    """Return the GPUs of an array's element, which holds none that it cannot use."""
    if slurm.gpus == 0 or not any(stage.uses_gpus for stage in stages):
        return None
    needed = max(stage.resources().gpus for stage in stages)
    return requested_gpus(slurm) or (f"gpu:{needed}" if needed else None)


def _array_request(stages: list[Stage], slurm: Slurm, site: Site) -> JobRequest:
    """Return the request of an array whose elements share the items of some stages."""
    widest = max(stages, key=lambda stage: len(stage.items))
    item_count = len(widest.items)
    total_seconds = sum(item.seconds for stage in stages for item in stage.items)
    longest_seconds = sum(max(item.seconds for item in stage.items) for stage in stages)
    worker_megabytes = max(stage.resources().megabytes for stage in stages)

    gpus = _gpus_of(stages, slurm)
    request = usual_request(widest.job, slurm)
    request = replace(request, gres=joined_gres(other_gres(slurm.gres), gpus), uses_gpus=bool(gpus))
    if gpus and slurm.check_partition not in (None, slurm.partition):
        request = replace(request, partition=slurm.check_partition, constraint=None)
    limits = site.limits(request.partition)

    # An element has a worker for each CPU, or for each GPU if its stage runs on those.
    is_gpu_work = widest.resources().gpus > 0
    has_gpu_workers = is_gpu_work and bool(gpus)
    workers = slurm.cpus or min(DEFAULT_CPUS, limits.cpus)
    if is_gpu_work and gpus:
        workers = gpu_count(gpus)
    elif is_gpu_work:
        total_seconds *= _SLOWDOWN_WITHOUT_GPU
        longest_seconds *= _SLOWDOWN_WITHOUT_GPU

    worthwhile = max(ceil(total_seconds / (workers * _MIN_SECONDS_PER_CPU)), 2)
    elements = slurm.max_jobs or min(worthwhile, ceil(item_count / workers), DEFAULT_MAX_JOBS)
    elements = min(elements, item_count, site.array_limit)
    # The main stage can divide an item between CPUs, so it keeps all that the user asks for.
    keeps_spare_cpus = bool(slurm.cpus) and widest.is_main
    if not has_gpu_workers and not keeps_spare_cpus:
        workers = min(workers, ceil(item_count / elements))

    cpus = max(workers, slurm.cpus or 0) if has_gpu_workers else workers
    request = replace(request, elements=elements, cpus=cpus)
    if not slurm.mem:
        megabytes = _BASE_MEGABYTES + worker_megabytes * workers
        request = replace(request, megabytes=min(megabytes, limits.megabytes))
    if not slurm.time:
        seconds = total_seconds / (elements * workers) + longest_seconds
        request = replace(request, minutes=_minutes_for(seconds, limits))
    return request


def _single_request(stage: Stage, slurm: Slurm, site: Site) -> JobRequest:
    """Return the request of a stage in one process. --mem and --time only raise the estimates."""
    request = usual_request(stage.name, slurm)
    limits = site.limits(request.partition)
    minutes = _minutes_for(sum(item.seconds for item in stage.items), limits)
    if slurm.time:
        minutes = limits.capped_minutes(max(minutes, request.minutes))
    megabytes = max(request.megabytes, _TORCH_MEGABYTES, stage.resources().megabytes)
    return replace(request, megabytes=min(megabytes, limits.megabytes), minutes=minutes)


def request_for(stages: list[Stage], slurm: Slurm, site: Site) -> JobRequest:
    """Return the request of the job that some stages share."""
    if stages[0].is_array:
        return _array_request(stages, slurm, site)
    return _single_request(stages[0], slurm, site)


def requests_for(jobs: dict[str, list[Stage]], slurm: Slurm, site: Site) -> list[JobRequest]:
    """Return the request of each of a run's jobs.

    --mem and --time are sized for the arrays. The other jobs take them only where no array is
    left, as in the retry of a seal that ran out of memory.
    """
    has_arrays = any(stages[0].is_array and not stages[0].is_check for stages in jobs.values())
    for_singles = replace(slurm, mem=None, time=None) if has_arrays else slurm
    return [
        request_for(stages, slurm if stages[0].is_array else for_singles, site)
        for stages in jobs.values()
    ]


def by_job(stages: list[Stage]) -> dict[str, list[Stage]]:
    """Return the stages that have work, by their jobs."""
    jobs: dict[str, list[Stage]] = {}
    for stage in stages:
        if stage.items:
            jobs.setdefault(stage.job, []).append(stage)
    return jobs
