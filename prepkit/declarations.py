"""How a recipe or a step declares an option."""

from typing import Any, NamedTuple


class Option(NamedTuple):
    """An option. Its flag, job file key, Python argument and docs all come from this."""

    name: str
    kind: Any
    help: str
    least: int | None = None
    is_path: bool = False  # in a job file, it starts at that file
    is_shared: bool = False  # given for a whole job, it is for the datasets and tasks that take it
    takes_table: bool = False  # its NAME=VALUE pairs may be a table in a job file
    takes_many: bool = False  # several values may follow its flag
    names_models: bool = False  # as [NAME=]MODEL[:LABEL], where a path starts at the job file
    runs_code: bool = False  # so a run that has it is repeated only for those who trust its owner


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
