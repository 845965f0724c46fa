"""A run's folder: its plan, jobs, failures and logs. Progress lives here and in the outputs."""

import getpass
import os
import secrets
import socket
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from prepkit.errors import InputError, unknown
from prepkit.plan.plan import Failure, Plan
from prepkit.store.commit import write_json
from prepkit.store.digest import digest
from prepkit.store.manifest import FORMAT_VERSION, read_versioned
from prepkit.store.paths import SaveDir
from prepkit.store.reports import CheckReport

Step = Literal["cut", "tokenize", "seal", "check"]
T = TypeVar("T")


class SlurmJob(Struct, frozen=True):
    step: Step
    id: str
    elements: int


class Launch(Struct, frozen=True, kw_only=True):
    """Who started the run, and how."""

    format_version: int = FORMAT_VERSION
    user: str = msgspec.field(default_factory=getpass.getuser)
    host: str = msgspec.field(default_factory=socket.gethostname)
    pid: int = msgspec.field(default_factory=os.getpid)
    jobs: list[SlurmJob] = []
    checks: bool = False
    no_gpu: str | None = None  # why the check job has no GPU
    slurm_tmp: str | None = None  # the cluster's TmpFS


class Remarks(Struct, frozen=True):
    warnings: list[str] = []
    notices: list[str] = []


class Sealing(Struct, frozen=True):
    """The outputs that were sealed, with what their makers should know, and the others."""

    sealed: dict[str, Remarks]
    incomplete: dict[str, str]


def _read(path: Path, kind: type[T]) -> T | None:
    return msgspec.json.decode(path.read_bytes(), type=kind) if path.is_file() else None


@dataclass(frozen=True)
class Run:
    folder: Path

    @classmethod
    def named_now(cls, save_dir: SaveDir) -> "Run":
        """Names sort by time."""
        now = datetime.now(UTC)
        return cls(
            save_dir.runs
            / f"{now:%Y%m%d-%H%M%S}-{now.microsecond // 1000:03d}{secrets.token_hex(2)}"
        )

    @classmethod
    def all(cls, save_dir: SaveDir) -> list["Run"]:
        return [cls(path.parent) for path in sorted(save_dir.runs.glob("*/launch.json"))]

    @classmethod
    def find(cls, save_dir: SaveDir, name: str | None) -> "Run":
        """A run by its name or by one of its job ids; by default the latest."""
        runs = cls.all(save_dir)
        if not runs:
            raise InputError(f"There is no run in {save_dir.root}. Give its --save-dir.")
        for run in reversed(runs):
            if name in (None, run.name) or any(job.id == name for job in run.launch().jobs):
                return run
        raise unknown("run", str(name), [run.name for run in reversed(runs)])

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def logs(self) -> Path:
        return self.folder / "logs"

    @property
    def heartbeat(self) -> Path:
        return self.folder / "heartbeat"

    @property
    def cancel_mark(self) -> Path:
        return self.folder / "cancelled"

    @cached_property
    def plan(self) -> Plan:
        return read_versioned(self.folder / "plan.json", Plan)

    def create(self, plan: Plan, launch: Launch) -> None:
        write_json(self.folder / "plan.json", plan, indent=-1)
        vars(self)["plan"] = plan
        self.heartbeat.touch()
        self.save_launch(launch)

    def launch(self) -> Launch:
        return read_versioned(self.folder / "launch.json", Launch)

    def save_launch(self, launch: Launch) -> None:
        write_json(self.folder / "launch.json", launch)

    def sealing(self) -> Sealing | None:
        return _read(self.folder / "sealing.json", Sealing)

    def save_sealing(self, sealing: Sealing) -> None:
        write_json(self.folder / "sealing.json", sealing)

    def check(self) -> CheckReport | None:
        return _read(self.folder / "check.json", CheckReport)

    def save_check(self, report: CheckReport) -> None:
        write_json(self.folder / "check.json", report)

    def fail(self, output_path: str, failure: Failure, position: int = 0) -> None:
        """Record why an output failed. Of several causes, the earliest in its input is shown."""
        name = f"{digest(output_path)[:16]}-{position:09d}.json"
        write_json(self.folder / "failures" / name, failure)

    def failure(self, output_path: str) -> Failure | None:
        found = sorted(self.folder.glob(f"failures/{digest(output_path)[:16]}-*.json"))
        return _read(found[0], Failure) if found else None
