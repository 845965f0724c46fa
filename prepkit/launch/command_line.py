"""The command that does a job, for the records. It is made of options, so it holds no secret."""

import shlex
from pathlib import Path
from typing import Any

from prepkit.declarations import flag
from prepkit.job.job_file import read_job_file
from prepkit.job.options import Job, given_options

# Storage options may be secret, outputs may be moved, and --test changes nothing in them.
_LEFT_OUT = ("storage_options", "save_dir", "test")


def _recorded_options(job: Any) -> dict[str, Any]:
    return {name: value for name, value in given_options(job).items() if name not in _LEFT_OUT}


def flags_of(job: Job, already_given: Job | None = None) -> list[str]:
    """Return the flags that give a job's options, less those that `already_given` has alike."""
    words = []
    for name, value in _recorded_options(job).items():
        if name == "datasets" or value == getattr(already_given, name, None):
            continue
        items = value if isinstance(value, list) else [value]
        for item in items:
            if item is True:
                words.append(flag(name))
            elif item is False or str(item).startswith("-"):
                words.append(f"{flag(name)}={item}")
            else:
                words += [flag(name), str(item)]
    return words


def command_of(verb: str, job: Job, job_file: Path | None) -> str:
    """Return the command that does a job, or the Python call if no flags could say it.

    Slurm's options are left out: they change no row, and people put tokens into some.
    """
    if job_file:
        job_in_file, _ = read_job_file(job_file)
        flags = flags_of(job, already_given=job_in_file)
        return shlex.join(["prepkit", verb, str(job_file.resolve()), *flags])
    if not job.datasets:
        return shlex.join(["prepkit", verb, *flags_of(job)])
    options = _recorded_options(job) | {"datasets": list(map(_recorded_options, job.datasets))}
    arguments = ", ".join(f"{name}={value!r}" for name, value in options.items())
    function = "prepare" if verb == "run" else verb
    return f"prepkit.{function}({arguments})"
