"""How a recipe or a step declares an option."""

from typing import Any, NamedTuple


class Option(NamedTuple):
    """An option. Its flag, job file key, Python argument and docs all come from this."""

    name: str
    kind: Any  # the type of its value
    help: str
    least: int | None = None  # the smallest value that it takes
    is_path: bool = False  # in a job file, a relative path starts at that file's folder
    is_shared: bool = False  # given for a whole job, it is for the datasets and tasks that take it
    takes_table: bool = False  # its NAME=VALUE pairs may be a table in a job file
    takes_many: bool = False  # several values may follow its flag
    names_models: bool = False  # as [NAME=]MODEL[:LABEL], where a path starts at the job file
    runs_code: bool = False  # so a run that has it is repeated only for those who trust its owner


def flag(name: str) -> str:
    """Return an option's flag: "--seq-len" for "seq_len"."""
    return f"--{name.replace('_', '-')}"
