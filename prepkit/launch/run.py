"""A run's folder: its plan, jobs, failures and logs. Progress lives here and in the outputs."""

import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct, field

from prepkit.errors import InputError, unknown
from prepkit.plan.plan import Failure, Plan
from prepkit.store.commit import write_json
from prepkit.store.digest import digest
from prepkit.store.manifest import FORMAT_VERSION, read_versioned
from prepkit.store.paths import SaveDir
from prepkit.store.reports import CheckReport

Step = Literal["cut", "tokenize", "seal", "check", "all"]
T = TypeVar("T")

HEARTBEAT_SECONDS = 3
_SILENCE_SECONDS = 45


class SlurmJob(Struct, frozen=True):
    step: Step
    id: str
    name: str  # ids are reused, so a job is ours only if its name agrees too
    elements: int
    minutes: int = 0
    megabytes: int = 0


class Asked(Struct, frozen=True):
    """The options of a run, without secrets, for `retry`."""

    job: dict[str, Any]
    slurm: dict[str, Any] | None
    cwd: str
    model_folders: bool


class Launch(Struct, frozen=True, kw_only=True):
    """Who started the run, and how. A manual run's jobs come from someone's own sbatch."""

    format_version: int = FORMAT_VERSION
    kind: Literal["local", "slurm", "manual"]
    created: float = field(default_factory=time.time)
    uid: int = field(default_factory=os.getuid)
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    jobs: list[SlurmJob] = []
    checks: bool = False
    no_gpu: str | None = None  # why the check job has no GPU
    local_dir: str | None = None
    slurm_tmp: str | None = None  # the cluster's TmpFS


class Attempt(Struct, frozen=True):
    """An element's own word on how it is doing, which outlasts Slurm's memory of it."""

    job: SlurmJob
    id: str  # as Slurm names the element
    uid: int
    started: float
    state: Literal["RUNNING", "COMPLETED", "FAILED", "TIMEOUT", "CANCELLED", "REQUEUED"]


class Remarks(Struct, frozen=True):
    warnings: list[str] = []
    notices: list[str] = []


class Sealing(Struct, frozen=True):
    """The outputs that were sealed, with what their makers should know, and the others."""

    sealed: dict[str, Remarks]
    incomplete: dict[str, str]


def _read(path: Path, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except FileNotFoundError:
        return None


def _is_running(pid: int) -> bool:
    with suppress(OSError):  # a zombie answers signals
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


@dataclass(frozen=True)
class Run:
    folder: Path

    @classmethod
    def numbered(cls, save_dir: SaveDir) -> list["Run"]:
        """Every run that has a number, oldest first, even if it is still being written."""
        folders = (path for path in save_dir.runs.glob("run-*") if path.name[4:].isdigit())
        return sorted(map(cls, folders), key=lambda run: run.number)

    @classmethod
    def all(cls, save_dir: SaveDir) -> list["Run"]:
        return [run for run in cls.numbered(save_dir) if run.exists()]

    @classmethod
    def next(cls, save_dir: SaveDir) -> "Run":
        last = max((run.number for run in cls.numbered(save_dir)), default=0)
        return cls(save_dir.runs / f"run-{last + 1}")

    @classmethod
    def create(cls, plan: Plan, asked: Asked, launch: Launch) -> "Run":
        """mkdir gives runs one order that every user and host agrees on, with no lock or clock."""
        while True:
            run = cls.next(plan.save_dir)
            with suppress(FileExistsError):
                run.folder.mkdir(parents=True)
                break
        run.heartbeat.touch()
        run.logs.mkdir()
        write_json(run.folder / "plan.json", plan, indent=-1)
        write_json(run.folder / "asked.json", asked)
        vars(run)["plan"] = plan
        run.save_launch(launch)
        return run

    @classmethod
    def find(cls, save_dir: SaveDir, name: str | None) -> "Run":
        """A run by its name, its folder or one of its job ids; by default the latest."""
        if name and "/" in name and cls(Path(name)).exists():
            return cls(Path(name).resolve())
        runs = cls.all(save_dir)
        if not runs:
            raise InputError(f"There is no run in {save_dir.root}. Give its --save-dir.")
        for run in reversed(runs):
            if name in (None, run.name) or any(job.id == name for job in run.launch().jobs):
                return run
        raise unknown("run", str(name), [run.name for run in reversed(runs)])

    def exists(self) -> bool:
        return (self.folder / "launch.json").is_file()

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def number(self) -> int:
        return int(self.name.removeprefix("run-"))

    @property
    def logs(self) -> Path:
        return self.folder / "logs"

    def log(self, element_id: str = "local") -> Path:
        return self.logs / f"{element_id}_0_log.out"  # as submitit names it

    @property
    def heartbeat(self) -> Path:
        """There while the starting process is queueing the run, or doing it."""
        return self.folder / "heartbeat"

    def starter_lives(self, launch: Launch) -> bool:
        if launch.host == socket.gethostname() and not _is_running(launch.pid):
            return False
        try:
            with self.heartbeat.open() as file:  # opening it gets past NFS's cached times
                return time.time() - os.fstat(file.fileno()).st_mtime < _SILENCE_SECONDS
        except FileNotFoundError:
            return False

    @property
    def cancel_mark(self) -> Path:
        return self.folder / "cancelled"

    @cached_property
    def plan(self) -> Plan:
        return read_versioned(self.folder / "plan.json", Plan)

    def asked(self) -> Asked:
        return msgspec.json.decode((self.folder / "asked.json").read_bytes(), type=Asked)

    def launch(self) -> Launch:
        return read_versioned(self.folder / "launch.json", Launch)

    def save_launch(self, launch: Launch) -> None:
        write_json(self.folder / "launch.json", launch)

    def attempts(self, known: dict[str, Attempt]) -> dict[str, Attempt]:
        """By element. Those that `known` shows as completed are not read again."""
        found = {name: attempt for name, attempt in known.items() if attempt.state == "COMPLETED"}
        for path in self.folder.glob("attempts/[!.]*.json"):
            if path.stem not in found and (attempt := _read(path, Attempt)):
                found[path.stem] = attempt
        return found

    def save_attempt(self, attempt: Attempt) -> None:
        write_json(self.folder / "attempts" / f"{attempt.id}.json", attempt)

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
        path = self.folder / "failures" / f"{digest(output_path)[:16]}-{position:09d}.json"
        with suppress(OSError):  # on a full disk its parts are still found missing
            write_json(path, failure)

    def failure(self, output_path: str) -> Failure | None:
        found = sorted(self.folder.glob(f"failures/{digest(output_path)[:16]}-*.json"))
        return _read(found[0], Failure) if found else None
