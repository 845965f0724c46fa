"""What each job of a run asks Slurm for: the user's options, else estimates from the input."""

import logging
import os
import re
from dataclasses import dataclass, fields, replace
from math import ceil

from prepkit.errors import InputError, unknown
from prepkit.job.options import Slurm, check_ranges, given_options
from prepkit.launch.slurm import scheduler
from prepkit.sources.fields.lookup import split_commas
from prepkit.stages import STAGES
from prepkit.stages.base import Stage

log = logging.getLogger("prepkit")

DEFAULT_CPUS = 4
DEFAULT_MAX_JOBS = 64
_MIN_SECONDS_PER_CPU = 10  # below this, another element costs more to start than it saves
_MIN_MINUTES = 15
_SAFETY = 3
_SLOWER_WITHOUT_GPU = 50
_TORCH_MEGABYTES = 4096
_UNPLANNED_ELEMENTS, _UNPLANNED_MINUTES = 8, 120
_OWN_OPTIONS = {
    **{name: name for name in ("partition", "account", "qos", "constraint", "gres", "mem", "time")},
    **dict.fromkeys(("output", "error", "signal", "job-name", "wrap", "wait", "test-only"), ""),
    **dict.fromkeys(("nodes", "ntasks-per-node"), ""),
    "cpus-per-task": "cpus",
    "array": "max-jobs",
}
_USUAL_ARRAY_LIMIT = 1001  # Slurm's default
# What prepkit asks for unasked, with the option by which a user does ask for it.
_OMITTABLE = {
    **{"mem": "mem", "time": "time", "cpus-per-task": "cpus", "gres": "gres"},
    **dict.fromkeys(("nodes", "ntasks-per-node", "requeue", "signal", "open-mode"), ""),
}

Directives = dict[str, str | int]


@dataclass(frozen=True, kw_only=True)
class Request:
    step: str
    elements: int = 1
    partition: str | None
    constraint: str | None
    gres: str | None = None
    cpus: int = 1
    megabytes: int
    minutes: int
    omitted: frozenset[str] = frozenset()  # by sbatch's names
    uses_gpus: bool = False  # so it cannot do without those that it asks for

    @property
    def warning_seconds(self) -> int:
        """How long before the time limit the job is told to requeue itself."""
        return min(90, self.minutes * 10)


def kind_of(step: str) -> type[Stage]:
    """A job that does every stage asks for what the main one does."""
    main = next(kind for kind in STAGES.values() if kind.is_main)
    return STAGES.get(step.partition("-")[0], main)  # a kind's further jobs have a number


def _megabytes(mem: str) -> int:
    match = re.fullmatch(r"([0-9]+)(?:([KMGT])B?)?", mem.upper())
    if not match:
        raise InputError(f"--mem {mem!r} is not a size. Give one such as 8G or 1500M.")
    return -(-(int(match[1]) << 10 * "KMGT".index(match[2] or "M")) // 1024)


def _passed_through(slurm: Slurm) -> Directives:
    options: Directives = {}
    for written in slurm.sbatch or []:
        match = re.fullmatch(r"(?:--)?([a-z][a-z0-9-]+)(?:[= ]([^\x00-\x1f\x7f\\]*))?", written)
        if not match:
            raise InputError(
                f"--sbatch takes a long option on one line, as NAME=VALUE, not {written!r}."
            )
        # sbatch takes any unambiguous start of an option's name.
        if owned := next((name for name in _OWN_OPTIONS if name.startswith(match[1])), None):
            flag = _OWN_OPTIONS[owned]
            raise InputError(
                f"prepkit sets sbatch's --{owned} itself." + f" Use --{flag}." * bool(flag)
            )
        name = "clusters" if match[1] == "cluster" else match[1]
        options[name] = True if match[2] is None else match[2]
    return options


def _is_one_cluster(name: str | int) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"[\w.-]+", name)) and name != "all"


def cluster_of(slurm: Slurm) -> str | None:
    """The cluster that every call names; None for the one that this machine belongs to."""
    env = os.environ
    chosen = _passed_through(slurm).get("clusters")
    chosen = chosen or env.get("SBATCH_CLUSTERS") or env.get("SLURM_CLUSTERS")
    return str(chosen) if chosen and _is_one_cluster(chosen) else None


def omitted(slurm: Slurm) -> frozenset[str]:
    """What --omit names, but for what the user does ask for."""
    names = {"cpus-per-task" if n == "cpus" else n.lstrip("-") for n in split_commas(slurm.omit)}
    for name in names - _OMITTABLE.keys():
        raise unknown("request to --omit:", name, _OMITTABLE)
    asked = given_options(slurm).keys() | ({"gres"} if slurm.gpus else set())
    return frozenset(name for name in names if _OMITTABLE[name] not in asked)


def directives(request: Request, slurm: Slurm) -> Directives:
    """A job's sbatch options, by their long names."""
    size = request.megabytes
    passed = _passed_through(slurm)
    has_gpus = gpu_gres(request.gres) or any(name.startswith("gpus") for name in passed)
    if not has_gpus:  # sbatch would refuse such options as --mem-per-gpu
        passed = {name: value for name, value in passed.items() if "gpu" not in name}
    has_own_memory = any(name.startswith("mem-per-") for name in passed)
    options = {
        "clusters": cluster_of(slurm),
        "partition": request.partition,
        "account": slurm.account,
        "qos": slurm.qos,
        "constraint": request.constraint,
        "gres": request.gres,
        "cpus-per-task": request.cpus,
        "mem": None if has_own_memory else f"{size}M" if size % 1024 else f"{size // 1024}G",
        "time": request.minutes,
        "requeue": None if "no-requeue" in passed else True,
    }
    return {name: value for name, value in options.items() if value is not None} | passed


def check_options(slurm: Slurm, save_dir: str) -> None:
    """Refuse what could not stay text in an #SBATCH line."""
    check_ranges(slurm)
    for field in fields(slurm):
        value = getattr(slurm, field.name)
        if isinstance(value, str) and re.search(r"[\x00-\x1f\x7f\\]", value):
            flag = field.name.replace("_", "-")
            raise InputError(
                f"--{flag} {value!r} holds a line break, control character or backslash."
            )
    if re.search(r"[\x00-\x1f\x7f\\%]", save_dir):
        raise InputError(
            f"Slurm cannot write logs under {save_dir!r}. Choose a --save-dir with no %, "
            "backslash or control character."
        )
    if slurm.time:
        scheduler.parse_minutes(slurm.time)
    if slurm.mem:
        _megabytes(slurm.mem)
    omitted(slurm)
    if not _is_one_cluster(_passed_through(slurm).get("clusters", "any")):
        raise InputError("A run's jobs wait for one another, so --sbatch clusters= takes one name.")
    if slurm.gpus and gpu_gres(slurm.gres):
        raise InputError("Ask for GPUs with --gpus or with --gres, not both.")


def gpu_gres(gres: str | None) -> str | None:
    """One GPU of the kind that a --gres names, if it names any."""
    match = re.search(
        r"(?:^|,)(?:gres[:/])?(gpu(?::(?![0-9]+(?:,|$))[^:,]+)?)(?:[:,]|$)", gres or ""
    )
    return f"{match[1]}:1" if match else None


def other_gres(gres: str | None) -> str | None:
    """What a --gres names besides GPUs, such as scratch space, which every job needs."""
    return ",".join(item for item in (gres or "").split(",") if not gpu_gres(item)) or None


def asked_gpus(slurm: Slurm) -> str | None:
    """Return the GPUs that --gpus or --gres asks for, as generic resources."""
    if slurm.gpus:
        return f"gpu:{slurm.gpus}"
    return ",".join(item for item in (slurm.gres or "").split(",") if gpu_gres(item)) or None


def joined_gres(*gres: str | None) -> str | None:
    return ",".join(filter(None, gres)) or None


class Site:
    """The cluster's limits. Defaults are kept within them; what the user asks for is not."""

    def __init__(self, slurm: Slurm) -> None:
        self.cluster = cluster_of(slurm)
        if not self.cluster and (several := os.environ.get("SLURM_CLUSTERS")):
            log.warning(
                "SLURM_CLUSTERS is %s, but a run needs one cluster, so it goes to this machine's. "
                "Name another with --sbatch clusters=NAME.",
                several,
            )
        config = scheduler.config(self.cluster)
        self.tmp = config.get("TmpFS")
        self.has_accounting = "slurmdbd" in config.get("AccountingStorageType", "")
        self.array_limit = max(int(config.get("MaxArraySize", _USUAL_ARRAY_LIMIT)), 1)
        if tasks := re.search(r"max_array_tasks=(\d+)", config.get("SchedulerParameters", "")):
            self.array_limit = min(self.array_limit, int(tasks[1]))
        self._partitions = scheduler.partitions(self.cluster)
        for choice in filter(None, (slurm.partition, slurm.check_partition)):
            for name in choice.split(","):
                if self._partitions and name not in self._partitions and self._lacks(name):
                    raise unknown("partition", name, self._partitions)

    def _lacks(self, partition: str) -> bool:
        """A site may keep from sinfo the partitions that are closed to a user."""
        trial = ("--test-only", f"--partition={partition}", "--wrap=true")
        answer = scheduler.call("sbatch", *trial, cluster=self.cluster)
        return "invalid partition" in answer.stderr.lower()

    def limits(self, choice: str | None) -> scheduler.Partition:
        chosen = [
            partition
            for name, partition in self._partitions.items()
            if (name in choice.split(",") if choice else partition.is_default)
        ]
        return scheduler.Partition(
            is_default=not choice,
            minutes=min((p.minutes for p in chosen if p.minutes), default=None),
            cpus=min((p.cpus for p in chosen), default=DEFAULT_CPUS),
            megabytes=min((p.megabytes for p in chosen), default=1 << 30),
        )


def usual_request(step: str, slurm: Slurm) -> Request:
    """A step's request from the options alone."""
    kind = kind_of(step)
    partition = (kind.needs_gpu and slurm.check_partition) or slurm.partition
    is_usual = partition == slurm.partition
    cpus = (slurm.cpus or DEFAULT_CPUS) if kind.is_array else 1
    gres = other_gres(slurm.gres)
    if kind.is_main:
        gres = joined_gres(gres, asked_gpus(slurm))
    if kind.needs_gpu:
        gres = joined_gres(gres, (is_usual and gpu_gres(slurm.gres)) or "gpu:1")
    return Request(
        step=step,
        elements=(slurm.max_jobs or _UNPLANNED_ELEMENTS) if kind.is_array else 1,
        partition=partition,
        constraint=slurm.constraint if is_usual else None,
        gres=gres,
        cpus=cpus,
        megabytes=_megabytes(slurm.mem) if slurm.mem else max(1024 * (cpus + 1), _TORCH_MEGABYTES),
        minutes=scheduler.parse_minutes(slurm.time) if slurm.time else _UNPLANNED_MINUTES,
        omitted=omitted(slurm),
    )


def _minutes(work_seconds: float, limit: scheduler.Partition) -> int:
    estimate = _MIN_MINUTES + int(_SAFETY * work_seconds / 60)
    return min(estimate, limit.minutes or estimate)


def _gpus_of(stages: list[Stage], slurm: Slurm) -> str | None:
    """Return the GPUs of an array's element, which holds none that it cannot use."""
    if slurm.gpus == 0 or not any(stage.uses_gpus for stage in stages):
        return None
    needed = max(stage.resources().gpus for stage in stages)
    return asked_gpus(slurm) or (f"gpu:{needed}" if needed else None)


def _array(stages: list[Stage], slurm: Slurm, site: Site) -> Request:
    stage = max(stages, key=lambda stage: len(stage.items))
    costs = [item.seconds for item in stage.items]
    seconds = sum(item.seconds for other in stages for item in other.items)
    longest = sum(max(item.seconds for item in other.items) for other in stages)
    each_mb = max(other.resources().megabytes for other in stages)
    usual = usual_request(stage.job, slurm)
    gpus = _gpus_of(stages, slurm)
    usual = replace(usual, gres=joined_gres(other_gres(slurm.gres), gpus), uses_gpus=bool(gpus))
    if gpus and slurm.check_partition not in (None, slurm.partition):
        usual = replace(usual, partition=slurm.check_partition, constraint=None)
    limit = site.limits(usual.partition)
    cpus = slurm.cpus or min(DEFAULT_CPUS, limit.cpus)
    needs_gpus = stage.resources().gpus > 0
    if needs_gpus and gpus:  # it has a worker for each, and counts them as it would CPUs
        cpus = sum(int(count or 1) for count in re.findall(r"gpu[^,]*?(?::(\d+))?(?:,|$)", gpus))
    elif needs_gpus:
        seconds, longest = seconds * _SLOWER_WITHOUT_GPU, longest * _SLOWER_WITHOUT_GPU
    worthwhile = max(ceil(seconds / (cpus * _MIN_SECONDS_PER_CPU)), 2)
    wanted = slurm.max_jobs or min(worthwhile, ceil(len(costs) / cpus), DEFAULT_MAX_JOBS)
    elements = min(wanted, len(costs), site.array_limit)
    if not (needs_gpus and gpus) and (not slurm.cpus or not stage.is_main):
        cpus = min(cpus, ceil(len(costs) / elements))
    work = seconds / (elements * cpus) + longest
    return replace(
        usual,
        elements=elements,
        cpus=max(cpus, slurm.cpus or 0) if needs_gpus and gpus else cpus,
        megabytes=usual.megabytes if slurm.mem else min(1024 + each_mb * cpus, limit.megabytes),
        minutes=usual.minutes if slurm.time else _minutes(work, limit),
    )


def _single(stage: Stage, slurm: Slurm, site: Site) -> Request:
    """Return the request of a stage in one process. --mem and --time only raise the estimates."""
    usual, work = usual_request(stage.name, slurm), sum(item.seconds for item in stage.items)
    limit = site.limits(usual.partition)
    minutes = max(_minutes(work, limit), usual.minutes if slurm.time else 0)
    megabytes = min(
        max(usual.megabytes, _TORCH_MEGABYTES, stage.resources().megabytes), limit.megabytes
    )
    return replace(usual, megabytes=megabytes, minutes=min(minutes, limit.minutes or minutes))


def request_for(stages: list[Stage], slurm: Slurm, site: Site) -> Request:
    """Return the request of the job that some stages share."""
    return _array(stages, slurm, site) if stages[0].is_array else _single(stages[0], slurm, site)


def requests_for(jobs: dict[str, list[Stage]], slurm: Slurm, site: Site) -> list[Request]:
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
