"""What each job of a run asks Slurm for: the user's options, else estimates from the input."""

import re
from dataclasses import dataclass, fields
from math import ceil

from prepkit.errors import InputError, unknown
from prepkit.launch import scheduler
from prepkit.launch.run import Step
from prepkit.launch.shares import CUT_SPEED, seconds
from prepkit.plan.job import Slurm, check_ranges
from prepkit.plan.plan import Plan

DEFAULT_CPUS = 4
DEFAULT_MAX_JOBS = 64
_LEAST_SECONDS_A_CPU = 10  # below this, another element costs more to start than it saves
_LEAST_MINUTES = 15
_SAFETY = 3
_TORCH_MEGABYTES = 4096  # to seal and to check


@dataclass(frozen=True, kw_only=True)
class Request:
    step: Step
    elements: int = 1
    partition: str | None
    constraint: str | None
    gres: str | None = None
    cpus: int = 1
    mem: str
    minutes: int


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
    if slurm.mem and not re.fullmatch(r"[0-9]+([KMGT]B?)?", slurm.mem, re.IGNORECASE):
        raise InputError(f"--mem {slurm.mem!r} is not a size. Give one such as 8G or 1500M.")
    if slurm.gpus and gpu_gres(slurm.gres):
        raise InputError("Ask for GPUs with --gpus or with --gres, not both.")


def gpu_gres(gres: str | None) -> str | None:
    """One GPU of the kind that a --gres names, if it names any."""
    match = re.search(
        r"(?:^|,)(?:gres[:/])?(gpu(?::(?![0-9]+(?:,|$))[^:,]+)?)(?:[:,]|$)", gres or ""
    )
    return f"{match[1]}:1" if match else None


class Site:
    """The cluster's limits. Defaults are kept within them; what the user asks for is not."""

    def __init__(self, slurm: Slurm) -> None:
        config = scheduler.config()
        self.tmp = config.get("TmpFS")
        self.array_limit = max(int(config.get("MaxArraySize", 1)), 1)
        if tasks := re.search(r"max_array_tasks=(\d+)", config.get("SchedulerParameters", "")):
            self.array_limit = min(self.array_limit, int(tasks[1]))
        self._partitions = scheduler.partitions()
        for choice in filter(None, (slurm.partition, slurm.check_partition)):
            for name in choice.split(","):
                if self._partitions and name not in self._partitions:
                    raise unknown("partition", name, self._partitions)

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


def _minutes(work_seconds: float, slurm: Slurm, limit: scheduler.Partition) -> int:
    if slurm.time:
        return scheduler.parse_minutes(slurm.time)
    estimate = _LEAST_MINUTES + int(_SAFETY * work_seconds / 60)
    return min(estimate, limit.minutes or estimate)


def _array(step: Step, costs: list[float], slurm: Slurm, site: Site) -> Request:
    limit = site.limits(slurm.partition)
    cpus = slurm.cpus or min(DEFAULT_CPUS, limit.cpus)
    worthwhile = max(ceil(sum(costs) / (cpus * _LEAST_SECONDS_A_CPU)), 2)
    wanted = slurm.max_jobs or min(worthwhile, ceil(len(costs) / cpus), DEFAULT_MAX_JOBS)
    elements = min(wanted, len(costs), site.array_limit)
    if not slurm.cpus or step == "cut":
        cpus = min(cpus, ceil(len(costs) / elements))
    gres = [slurm.gres, slurm.gpus and f"gpu:{slurm.gpus}"] if step == "tokenize" else []
    return Request(
        step=step,
        elements=elements,
        partition=slurm.partition,
        constraint=slurm.constraint,
        gres=",".join(item for item in gres if item) or None,
        cpus=cpus,
        mem=slurm.mem or f"{min(1024 * (cpus + 1), limit.megabytes)}M",
        minutes=_minutes(sum(costs) / (elements * cpus) + max(costs), slurm, limit),
    )


def _single(step: Step, partition: str | None, work: float, slurm: Slurm, site: Site) -> Request:
    limit, is_usual = site.limits(partition), partition == slurm.partition
    return Request(
        step=step,
        partition=partition,
        constraint=slurm.constraint if is_usual else None,
        gres=((is_usual and gpu_gres(slurm.gres)) or "gpu:1") if step == "check" else None,
        mem=f"{min(_TORCH_MEGABYTES, limit.megabytes)}M",
        minutes=_minutes(work, Slurm(), limit),
    )


def requests_for(plan: Plan, slurm: Slurm, site: Site) -> list[Request]:
    """The run's jobs, in the order in which they wait for each other."""
    arrays: dict[Step, list[float]] = {
        "cut": [file.weight / 1e6 / CUT_SPEED for file, _ in plan.cuts()],
        "tokenize": [seconds(plan, unit) for unit in plan.units()],
    }
    megabytes = [(o.pt, sum(part.weight for part in o.parts) / 1e6) for o in plan.stale]
    exporting = sum(size / 2 for has_pt, size in megabytes if has_pt)
    checking = exporting / 2 + sum(size / 200 for _, size in megabytes)
    return [
        *(_array(step, costs, slurm, site) for step, costs in arrays.items() if costs),
        _single("seal", slurm.partition, exporting, slurm, site),
        _single("check", slurm.check_partition or slurm.partition, checking, slurm, site),
    ]
