"""The one place that writes sbatch text: for `submit`, for the templates and for `doctor`."""

import os
import shlex
import subprocess
import sys
from collections.abc import Iterable, Iterator

from prepkit.errors import InputError
from prepkit.job.options import Slurm
from prepkit.launch.slurm.options import Directives
from prepkit.launch.slurm.requests import JobRequest, directives

_SETUP_STATUSES = "PREPKIT_SETUP"


def _is_complete(text: str) -> bool:
    """Return whether shell text ends where a command does. bash -n runs none of it."""
    parsed = subprocess.run(["bash", "-n"], input=f"{text}\n".encode(), capture_output=True)
    return not (parsed.returncode or b"here-document" in parsed.stderr or text.endswith("\\"))


def _with_status_records(setup: list[str]) -> Iterator[str]:
    """Yield the user's setup lines, each command followed by a line that exports its status.

    The status goes by the line's number and not its text, which may be secret.
    """
    if setup and not _is_complete("\n".join(setup)):  # bash would quote it in the job's log
        raise InputError("The --setup lines are not valid shell. Check their quotes and brackets.")
    command_start = 0
    for number, text in enumerate(setup, 1):
        yield text
        if _is_complete("\n".join(setup[command_start:number])):
            earlier = f"${_SETUP_STATUSES} " if command_start else ""
            yield f'export {_SETUP_STATUSES}="{earlier}{number}:$?"'
            command_start = number


def python_of(slurm: Slurm) -> list[str]:
    """Return the words that start Python in a job. No shell expands them."""
    try:
        return shlex.split(slurm.python or "") or [sys.executable]
    except ValueError as error:
        raise InputError(f"--python is not a command ({error}). Check its quotes.") from None


def setup_failures() -> list[str]:
    """In a job, return a message for each of its --setup lines that failed."""
    failures = []
    for entry in os.environ.get(_SETUP_STATUSES, "").split():
        number, _, status = entry.partition(":")
        if status != "0":
            failures.append(f"--setup line {number} failed with status {status}")
    return failures


def _directive_line(name: str, value: str | int) -> str:
    if value is True:
        return f"#SBATCH --{name}"
    return f"#SBATCH --{name}={shlex.quote(str(value))}"


def render(
    name: str,
    request: JobRequest,
    slurm: Slurm,
    command: str,
    options: Directives,
    *,
    about: Iterable[str] = (),
    first: Iterable[str] = (),
) -> str:
    """Return the text of the script for a job of this name, which ends with `command`.

    Args:
        options: More of sbatch's options, which win over the request's.
        about: Lines for the comment at its top.
        first: Lines that run before the user's setup lines.
    """
    all_options: Directives = {"job-name": name, **directives(request, slurm), **options}
    lines = ["#!/bin/bash", *(f"# {line}" for line in about)]
    lines += [
        _directive_line(option, value)
        for option, value in all_options.items()
        if option not in request.omitted
    ]
    lines += [*first, *_with_status_records(slurm.setup or []), command]
    return "\n".join(lines) + "\n"


def step_options(request: JobRequest, slurm: Slurm, *, is_array: bool, to: str = "") -> Directives:
    """Return the options for an array, and for the signal on which an element requeues itself.

    Args:
        to: "B:" sends the signal to the batch shell, for a script that does not use srun.
    """
    options: Directives = {}
    if is_array:
        throttle = f"%{slurm.throttle}" if slurm.throttle else ""
        options["array"] = f"0-{request.elements - 1}{throttle}"
    return options | {"signal": f"{to}USR2@{request.warning_seconds}", "open-mode": "append"}
