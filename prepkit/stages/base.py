"""The interface of a stage. The launchers, status and clean know a stage by this alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from msgspec import Struct

from prepkit.plan.plan import Failure, Plan
from prepkit.steps.base import Resources
from prepkit.store.manifest import BenchmarkInfo
from prepkit.store.reports import CheckReport


@dataclass(frozen=True)
class Item:
    """One piece of a stage's work, which one process does."""

    name: str  # unique in its stage, and fit for a file's name
    label: str  # for logs and status
    outputs: list[str]  # those that need it, and fail with it
    seconds: float  # a cautious guess, which sizes requests and never decides a result
    work: Any  # whatever the stage needs to do it
    size: int = 0  # bytes of input
    parts: int = 1  # more in a bundle


def outputs_of(items: list[Item]) -> set[str]:
    return {output for item in items for output in item.outputs}


class Messages(Struct, frozen=True):
    """What the user is told about one output when its run ends."""

    warnings: list[str] = []
    notices: list[str] = []
    dropped: dict[str, int] = {}  # by steps, for each rule
    benchmarks: dict[str, BenchmarkInfo] = {}


class Stage(ABC):
    """One kind of work, for one plan. An item commits by rename, so it is safe to kill."""

    name: str
    verb: ClassVar[str] = "Finished"  # for the log
    is_array: ClassVar[bool] = True  # if not, one process does every item, and may import torch
    is_main: ClassVar[bool] = False  # it makes the parts
    is_final: ClassVar[bool] = False  # once it has done an output, no earlier item is needed
    is_check: ClassVar[bool] = False  # it changes no output, and runs only where asked for
    is_optional: ClassVar[bool] = False  # a later stage makes for itself what it lacks of this one
    needs_gpu: ClassVar[bool] = False  # or else it says that it had none
    scratch: ClassVar[str] = ""  # a private folder, for files that only later stages read

    cpus_an_item = 1  # more where a worker has fewer items than CPUs

    def __init__(self, plan: Plan, folder: Path, no_gpu: str | None = None) -> None:
        self.plan = plan
        self.folder = folder  # the run's
        self.no_gpu = no_gpu  # why Slurm gave the run no GPU, if it gave none
        self.job = self.name  # neighbours with the same one share a Slurm job
        self.on_progress: Callable[[], None] = lambda: None  # within an item that commits in steps

    @classmethod
    def stages(cls, plan: Plan, folder: Path, no_gpu: str | None = None) -> list["Stage"]:
        """Return the stages of this kind that a plan has. Most kinds have just one."""
        return [cls(plan, folder, no_gpu)]

    @abstractmethod
    def list_items(self) -> list[Item]: ...

    @abstractmethod
    def is_done(self, item: Item) -> bool: ...

    @abstractmethod
    def run(self, item: Item) -> None: ...

    def adopt(self, item: Item) -> bool:
        """Return whether an item needs no work. If another run has done it, it is done here too."""
        return self.is_done(item)

    @cached_property
    def items(self) -> list[Item]:
        return self.list_items()

    def unfinished(self, items: list[Item]) -> list[Item]:
        """Return the items that are not done. A stage may check them all in one go."""
        return [item for item in items if not self.is_done(item)]

    def resources(self) -> Resources:
        return Resources()

    @property
    def uses_gpus(self) -> bool:
        resources = self.resources()
        return self.needs_gpu or resources.gpus > 0 or resources.may_use_gpus

    def scratch_file(self, item: Item) -> Path:
        return self.plan.save_dir.private / self.scratch / item.name

    def messages(self) -> dict[str, Messages]:
        """Return what the user should be told, by the path of each output."""
        return {}

    def failures(self) -> dict[str, Failure]:
        """Return the faults that the stage found and did not raise, by the path of each output."""
        return {}

    def report(self) -> CheckReport | None:
        """Return the result of the loader check, if this stage has made one."""
        return None
