"""The one place that writes sbatch text: for `submit`, for the templates and for `doctor`."""

import os
import shlex
import subprocess
import sys
from collections.abc import Iterable, Iterator

from prepkit.errors import InputError
from prepkit.job.options import Slurm
from prepkit.launch.slurm.requests import Directives, Request, directives

_SETUP_STATUSES = "PREPKIT_SETUP"


def _is_complete(text: str) -> bool:
    """Whether shell text ends where a command does. bash -n runs none of it."""
    parsed = subprocess.run(["bash", "-n"], input=f"{text}\n".encode(), capture_output=True)
    return not (parsed.returncode or b"here-document" in parsed.stderr or text.endswith("\\"))


def _watched(setup: list[str]) -> Iterator[str]:
    """The user's lines. The status of each is passed on, but not its text: it may be secret."""
    if setup and not _is_complete("\n".join(setup)):  # bash would quote it in the job's log
        raise InputError("The --setup lines are not valid shell. Check their quotes and brackets.")
    start = 0
    for number, text in enumerate(setup, 1):
        yield text
        if _is_complete("\n".join(setup[start:number])):
            earlier = f"${_SETUP_STATUSES} " if start else ""
            yield f'export {_SETUP_STATUSES}="{earlier}{number}:$?"'
            start = number


def python_of(slurm: Slurm) -> list[str]:
    """Return the words that start Python in a job. No shell expands them."""
    try:
        return shlex.split(slurm.python or "") or [sys.executable]
    except ValueError as error:
        raise InputError(f"--python is not a command ({error}). Check its quotes.") from None


def setup_failures() -> list[str]:
    """In a job: which of the --setup lines that ran before it failed."""
    statuses = (entry.partition(":") for entry in os.environ.get(_SETUP_STATUSES, "").split())
    return [f"--setup line {n} failed with status {code}" for n, _, code in statuses if code != "0"]


def render(
    name: str,
    request: Request,
    slurm: Slurm,
    command: str,
    options: Directives,
    *,
    about: Iterable[str] = (),
    first: Iterable[str] = (),
) -> str:
    """`first` runs before the user's setup lines. `options` are laid over the request's."""
    chosen: Directives = {"job-name": name, **directives(request, slurm), **options}
    flags = (
        f"#SBATCH --{flag}" + ("" if value is True else f"={shlex.quote(str(value))}")
        for flag, value in chosen.items()
        if flag not in request.omitted
    )
    head = ["#!/bin/bash", *(f"# {line}" for line in about), *flags]
    return "\n".join([*head, *first, *_watched(slurm.setup or []), command, ""])


def step_options(request: Request, slurm: Slurm, *, is_array: bool, to: str = "") -> Directives:
    """Near the time limit, the signal makes an element requeue itself. `to` is B: without srun."""
    throttle = f"%{slurm.throttle}" if slurm.throttle else ""
    array: Directives = {"array": f"0-{request.elements - 1}{throttle}"} if is_array else {}
    return array | {"signal": f"{to}USR2@{request.warning_seconds}", "open-mode": "append"}
