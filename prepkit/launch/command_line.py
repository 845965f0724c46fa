"""The command that does a job, for the records. It is made of options, so it holds no secret."""

import shlex
from pathlib import Path
from typing import Any

from prepkit.declarations import flag
from prepkit.job.job_file import read_job_file
from prepkit.job.options import Job, given_options

# One may be secret, outputs may leave their save folder, and a check changes nothing in them.
_LEFT_OUT = ("storage_options", "save_dir", "test")


def _options(job: Any) -> dict[str, Any]:
    return {name: value for name, value in given_options(job).items() if name not in _LEFT_OUT}


def flags_of(job: Job, already_given: Job | None = None) -> list[str]:
    words = []
    for name, value in _options(job).items():
        if name == "datasets" or value == getattr(already_given, name, None):
            continue
        for item in value if isinstance(value, list) else [value]:
            if item is True:
                words.append(flag(name))
            elif item is False or str(item).startswith("-"):
                words.append(f"{flag(name)}={item}")
            else:
                words += [flag(name), str(item)]
    return words


def command_of(verb: str, job: Job, job_file: Path | None) -> str:
    """Slurm's options are left out: they change no row, and people put tokens into some."""
    if job_file:
        flags = flags_of(job, read_job_file(job_file)[0])
        return shlex.join(["prepkit", verb, str(job_file.resolve()), *flags])
    if not job.datasets:
        return shlex.join(["prepkit", verb, *flags_of(job)])
    options = _options(job) | {"datasets": list(map(_options, job.datasets))}
    arguments = ", ".join(f"{name}={value!r}" for name, value in options.items())
    return f"prepkit.{'prepare' if verb == 'run' else verb}({arguments})"
