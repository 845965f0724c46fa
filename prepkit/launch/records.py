"""What is stored in a run's folder. The field names are on disk."""

import os
import socket
import time
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, field

from prepkit.errors import DamagedError
from prepkit.steps import STEP_OPTIONS
from prepkit.store.versioned import FORMAT_VERSION

PRIVATE_OPTIONS = ("setup", "sbatch", "python")  # people put tokens into them

AttemptState = Literal[
    "RUNNING",
    "COMPLETED",
    "FAILED",
    "OUT_OF_MEMORY",
    "TIMEOUT",
    "CANCELLED",
    "REQUEUED",
    "PREEMPTED",
]


def damaged_run(path: Path) -> DamagedError:
    """Return the error for a file in a run's folder that cannot be read."""
    return DamagedError(
        f"{path.parent.name} is damaged: {path} is lost or cut short. Run the command that "
        "started it again, which goes on from the finished parts. `prepkit clean` removes this "
        "run."
    )


def job_id_of(element_id: str) -> str:
    """Return "4319" for the array element "4319_2", and for the single job "4319"."""
    return element_id.partition("_")[0]


class SlurmJob(Struct, frozen=True):
    """One of a run's jobs, and what each of its elements asked for. A 0 means unknown."""

    step: str  # a stage's name, or "all" for a job that does every stage
    id: str
    name: str  # ids are reused, so a job is the run's only if its name agrees too
    elements: int
    minutes: int = 0
    megabytes: int = 0
    # Its partition's limits, which a remedy must keep to.
    max_minutes: int | None = field(default=None, name="most_minutes")
    max_megabytes: int | None = field(default=None, name="most_megabytes")


class RunOptions(Struct, frozen=True):
    """The options of a run, for `retry`. They hold no credentials for its data."""

    job: dict[str, Any]
    slurm: dict[str, Any] | None
    cwd: str
    model_folders: bool  # each tokenizer's outputs have a folder of their own
    has_private: bool = False  # some of `slurm` is stored apart, for its owner alone

    @property
    def runs_code(self) -> bool:
        """Whether doing the same again would run a function or a shell line that it names."""
        tables = [self.job, *self.job.get("datasets", []), self.slurm or {}]
        names = [name for name, option in STEP_OPTIONS.items() if option.runs_code]
        return any(name in table for table in tables for name in (*names, *PRIVATE_OPTIONS))


class Launch(Struct, frozen=True, kw_only=True):
    """Who started the run, and how. A manual run's jobs come from someone's own sbatch."""

    format_version: int = FORMAT_VERSION
    kind: Literal["local", "slurm", "manual"]
    created: float = field(default_factory=time.time)
    uid: int = field(default_factory=os.getuid)
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    jobs: list[SlurmJob] = []
    checks: bool = False  # its outputs are to be checked once they are sealed
    no_gpu: str | None = None  # why the check job has no GPU
    unqueued: dict[str, str] = {}  # the stages that Slurm would not take, and why
    cluster: str | None = None
    local_dir: str | None = None
    slurm_tmp: str | None = None  # the cluster's TmpFS
    offline: bool = True  # its jobs never ask the Hub


class ResourceUsage(Struct, frozen=True):
    """What one or more elements used, beside what they held."""

    cpu_seconds: float
    held_cpu_seconds: float
    peak_megabytes: int  # of the largest process
    idle_gpus: int  # of an element


class Attempt(Struct, frozen=True):
    """An element's own report of how it is doing, which outlasts Slurm's memory of it."""

    job: SlurmJob
    id: str  # as Slurm names the element
    uid: int
    started: float
    state: AttemptState
    error: str | None = None  # if it failed outside any item
    node: str | None = None
    stopped: float | None = None
    warnings: list[str] = []
    script_log: str | None = None  # if its script has started, and prepkit has not
    usage: ResourceUsage | None = None

    @property
    def ended(self) -> bool:
        """Whether it has surely ended. CANCELLED is not sure, as SIGTERM precedes a requeue too."""
        return self.state in ("COMPLETED", "FAILED", "OUT_OF_MEMORY", "TIMEOUT")


class StageInterval(Struct, frozen=True):
    """A time for which an element, or a local run, worked on a stage."""

    stage: str
    element: str
    node: str
    started: float
    stopped: float


class ActiveItem(Struct, frozen=True):
    """An item that a worker has in hand."""

    label: str
    since: float
    overdue: float  # from this time on, it counts as stalled


class ElementProgress(Struct, frozen=True):
    """What an element or a local run is doing. Its file is there only while that works."""

    last_finished: float | None  # when it last finished an item
    working: list[ActiveItem]
