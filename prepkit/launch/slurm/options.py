"""Reading and checking the user's Slurm options. A `gres` is the text of sbatch's --gres."""

import math
import os
import re
from dataclasses import fields

from prepkit.declarations import flag
from prepkit.errors import InputError, unknown
from prepkit.job.options import Slurm, check_ranges, given_options
from prepkit.launch.slurm import scheduler
from prepkit.sources.fields.lookup import split_commas

Directives = dict[str, str | int]  # sbatch's options by their long names; True takes no value

_KILOBYTES = {"K": 1, "M": 1 << 10, "G": 1 << 20, "T": 1 << 30}
# The options of sbatch that prepkit sets, each with the flag that a user gives instead, if any.
_RESERVED_OPTIONS = {
    "partition": "partition",
    "account": "account",
    "qos": "qos",
    "constraint": "constraint",
    "gres": "gres",
    "mem": "mem",
    "time": "time",
    "output": None,
    "error": None,
    "signal": None,
    "job-name": None,
    "wrap": None,
    "wait": None,
    "test-only": None,
    "nodes": None,
    "ntasks-per-node": None,
    "cpus-per-task": "cpus",
    "array": "max-jobs",
}
# What prepkit requests by default, each with the option by which a user requests it, if any.
_OMITTABLE_OPTIONS = {
    "mem": "mem",
    "time": "time",
    "cpus-per-task": "cpus",
    "gres": "gres",
    "nodes": None,
    "ntasks-per-node": None,
    "requeue": None,
    "signal": None,
    "open-mode": None,
}
# It captures "gpu" or "gpu:TYPE" from such entries as gpu, gpu:2, gpu:a100:2 and gres/gpu:2.
_GPU_ENTRY = re.compile(r"(?:^|,)(?:gres[:/])?(gpu(?::(?![0-9]+(?:,|$))[^:,]+)?)(?:[:,]|$)")


def parse_megabytes(mem: str) -> int:
    """Return the megabytes in a value of --mem, rounded up."""
    match = re.fullmatch(r"([0-9]+)(?:([KMGT])B?)?", mem.upper())
    if not match:
        raise InputError(f"--mem {mem!r} is not a size. Give one such as 8G or 1500M.")
    number, unit = match.groups(default="M")
    return math.ceil(int(number) * _KILOBYTES[unit] / 1024)


def format_megabytes(megabytes: int) -> str:
    """Return a value for --mem, in gigabytes if it is a whole number of them."""
    return f"{megabytes}M" if megabytes % 1024 else f"{megabytes // 1024}G"


def _refuse_reserved(name: str) -> None:
    for reserved, replacement in _RESERVED_OPTIONS.items():
        if reserved.startswith(name):  # sbatch takes any unambiguous start of an option's name
            remedy = f" Use --{replacement}." if replacement else ""
            raise InputError(f"prepkit sets sbatch's --{reserved} itself.{remedy}")


def passed_through(slurm: Slurm) -> Directives:
    """Return the options that the user hands straight to sbatch, with --sbatch."""
    options: Directives = {}
    for text in slurm.sbatch or []:
        match = re.fullmatch(r"(?:--)?([a-z][a-z0-9-]+)(?:[= ]([^\x00-\x1f\x7f\\]*))?", text)
        if not match:
            raise InputError(
                f"--sbatch takes a long option on one line, as NAME=VALUE, not {text!r}."
            )
        name, value = match.groups()
        _refuse_reserved(name)
        if name == "cluster":
            name = "clusters"
        options[name] = True if value is None else value
    return options


def _is_one_cluster(name: str | int) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"[\w.-]+", name)) and name != "all"


def cluster_of(slurm: Slurm) -> str | None:
    """Return the cluster that every call names, or None for the one that this machine is in."""
    name = (
        passed_through(slurm).get("clusters")
        or os.environ.get("SBATCH_CLUSTERS")
        or os.environ.get("SLURM_CLUSTERS")
    )
    return str(name) if name and _is_one_cluster(name) else None


def omitted_options(slurm: Slurm) -> frozenset[str]:
    """Return the options of sbatch that --omit names, less those that the user sets."""
    names = {
        "cpus-per-task" if name == "cpus" else name.lstrip("-") for name in split_commas(slurm.omit)
    }
    if unknown_names := names - _OMITTABLE_OPTIONS.keys():
        raise unknown("request to --omit:", min(unknown_names), _OMITTABLE_OPTIONS)
    set_by_user = set(given_options(slurm))
    if slurm.gpus:
        set_by_user.add("gres")
    return frozenset(name for name in names if _OMITTABLE_OPTIONS[name] not in set_by_user)


def check_options(slurm: Slurm, save_dir: str) -> None:
    """Refuse options that are malformed, or that could not stay text in an #SBATCH line."""
    check_ranges(slurm)
    for field in fields(slurm):
        value = getattr(slurm, field.name)
        if isinstance(value, str) and re.search(r"[\x00-\x1f\x7f\\]", value):
            raise InputError(
                f"{flag(field.name)} {value!r} holds a line break, control character or backslash."
            )
    if re.search(r"[\x00-\x1f\x7f\\%]", save_dir):
        raise InputError(
            f"Slurm cannot write logs under {save_dir!r}. Choose a --save-dir with no %, "
            "backslash or control character."
        )
    # Each of these raises InputError on a value that it cannot read.
    if slurm.time:
        scheduler.parse_minutes(slurm.time)
    if slurm.mem:
        parse_megabytes(slurm.mem)
    omitted_options(slurm)
    clusters = passed_through(slurm).get("clusters")
    if clusters is not None and not _is_one_cluster(clusters):
        raise InputError("A run's jobs wait for one another, so --sbatch clusters= takes one name.")
    if slurm.gpus and gpu_gres(slurm.gres):
        raise InputError("Ask for GPUs with --gpus or with --gres, not both.")


def joined_gres(*entries: str | None) -> str | None:
    return ",".join(filter(None, entries)) or None


def gpu_gres(gres: str | None) -> str | None:
    """Return a request for one GPU of the kind that a gres names, or None if it names none."""
    match = _GPU_ENTRY.search(gres or "")
    return f"{match[1]}:1" if match else None


def other_gres(gres: str | None) -> str | None:
    """Return what a gres names besides GPUs, such as scratch space, which every job needs."""
    return joined_gres(*(entry for entry in (gres or "").split(",") if not gpu_gres(entry)))


def requested_gpus(slurm: Slurm) -> str | None:
    """Return the GPUs that --gpus or --gres asks for, as a gres."""
    if slurm.gpus:
        return f"gpu:{slurm.gpus}"
    return joined_gres(*(entry for entry in (slurm.gres or "").split(",") if gpu_gres(entry)))


def gpu_count(gres: str) -> int:
    """Return how many GPUs a gres asks for. An entry without a number asks for one."""
    return sum(int(count or 1) for count in re.findall(r"gpu[^,]*?(?::(\d+))?(?:,|$)", gres))
