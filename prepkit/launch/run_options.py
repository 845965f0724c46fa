"""Storing a run's options for `retry`, so that nobody reads its secrets or slips code into it."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from prepkit.errors import InputError
from prepkit.launch.records import PRIVATE_OPTIONS, RunOptions, damaged_run
from prepkit.store.commit import read_json, write_json
from prepkit.store.ownership import OWNER_WRITES, PRIVATE, open_trusted

T = TypeVar("T")

_OPTIONS_FILE = "asked.json"
_PRIVATE_FILE = "private.json"


def save_options(options: RunOptions, run_folder: Path) -> None:
    """Store a run's options, with those that may hold a secret in a file for its owner alone."""
    slurm = dict(options.slurm or {})
    private = {name: slurm.pop(name) for name in PRIVATE_OPTIONS if name in slurm}
    if private:
        write_json(run_folder / _PRIVATE_FILE, private, mode=PRIVATE)
        options = replace(options, slurm=slurm, has_private=True)
    write_json(run_folder / _OPTIONS_FILE, options, mode=OWNER_WRITES)


def _read_trusted(path: Path, kind: type[T]) -> T:
    """Read a file that names code, which is refused if someone untrusted could have written it."""
    try:
        with open_trusted(path) as file:
            return msgspec.json.decode(file.read(), type=kind)
    except (FileNotFoundError, msgspec.DecodeError):
        raise damaged_run(path) from None
    except PermissionError:
        raise InputError(
            f"{path.parent.name} has --setup, --sbatch or --python values that only its owner can "
            "read. Give the command that prepares the data yourself: it keeps the finished parts."
        ) from None


def read_options(run_folder: Path) -> RunOptions:
    """Return a run's options, if it is safe for this user to run them."""
    options = read_json(run_folder / _OPTIONS_FILE, RunOptions)
    if options is None or options.runs_code:
        options = _read_trusted(run_folder / _OPTIONS_FILE, RunOptions)
    if options.has_private:
        private = _read_trusted(run_folder / _PRIVATE_FILE, dict[str, Any])
        options = replace(options, slurm=(options.slurm or {}) | private, has_private=False)
    return options
