"""A run's folder: its plan, jobs, failures and logs. Progress lives here and in the outputs."""

import os
import shlex
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from prepkit.errors import DamagedError, InputError, is_disk_full
from prepkit.plan.bundles import BundleWriter, in_bundles
from prepkit.plan.plan import Failure, Plan
from prepkit.plan.planner import Draft
from prepkit.stages import stages_of
from prepkit.stages.base import Item, Stage, outputs_of
from prepkit.steps import STEP_OPTIONS
from prepkit.store.commit import discard, new_file, read_json, write_json
from prepkit.store.digest import digest, has_size
from prepkit.store.manifest import BUILD_VERSION, FORMAT_VERSION, decode_versioned, read_versioned
from prepkit.store.network import make_folder, names_in, refresh
from prepkit.store.ownership import OWNER_WRITES, PRIVATE, open_trusted
from prepkit.store.paths import SaveDir
from prepkit.store.users import CacheUse, record_use

EVERY_STAGE = "all"  # the step of a job that does them all
LOCAL = "local"  # in place of a job's id
START_MARK = ".started"
HEARTBEAT_SECONDS = 3
_SILENCE_SECONDS = 45
_WRITING_SECONDS = 20
_PRIVATE_OPTIONS = ("setup", "sbatch", "python")  # people put tokens into them

T = TypeVar("T")


class SlurmJob(Struct, frozen=True):
    step: str  # a stage's name, or EVERY_STAGE
    id: str
    name: str  # ids are reused, so a job is ours only if its name agrees too
    elements: int
    minutes: int = 0
    megabytes: int = 0
    most_minutes: int | None = None  # its partition's limits, which a remedy must keep to
    most_megabytes: int | None = None


class RunOptions(Struct, frozen=True):
    """The options of a run, for `retry`. They hold no credentials for its data."""

    job: dict[str, Any]
    slurm: dict[str, Any] | None
    cwd: str
    model_folders: bool
    has_private: bool = False  # some of `slurm` is stored apart, for its owner alone

    @property
    def runs_code(self) -> bool:
        """Whether doing the same again would run a function or a shell line that it names."""
        tables = [self.job, *self.job.get("datasets", []), self.slurm or {}]
        names = [name for name, option in STEP_OPTIONS.items() if option.runs_code]
        return any(name in table for table in tables for name in (*names, *_PRIVATE_OPTIONS))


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
    unqueued: dict[str, str] = {}  # the stages that Slurm would not take, and why
    cluster: str | None = None
    local_dir: str | None = None
    slurm_tmp: str | None = None  # the cluster's TmpFS
    offline: bool = True  # its jobs never ask the Hub


class Usage(Struct, frozen=True):
    """What one or more elements used, beside what they held."""

    cpu_seconds: float
    held_cpu_seconds: float
    peak_megabytes: int  # of the largest process
    idle_gpus: int  # of an element


class Attempt(Struct, frozen=True):
    """An element's own word on how it is doing, which outlasts Slurm's memory of it."""

    job: SlurmJob
    id: str  # as Slurm names the element
    uid: int
    started: float
    state: Literal[
        "RUNNING",
        "COMPLETED",
        "FAILED",
        "OUT_OF_MEMORY",
        "TIMEOUT",
        "CANCELLED",
        "REQUEUED",
        "PREEMPTED",
    ]
    error: str | None = None  # if it failed outside any item
    node: str | None = None
    stopped: float | None = None
    warnings: list[str] = []
    script_log: str | None = None  # if only its script has spoken, and prepkit has not started
    usage: Usage | None = None

    @property
    def ended(self) -> bool:
        """SIGTERM, which it notes as CANCELLED, also comes before a requeue."""
        return self.state in ("COMPLETED", "FAILED", "OUT_OF_MEMORY", "TIMEOUT")


class StageInterval(Struct, frozen=True):
    """A time for which an element, or a local run, worked on a stage."""

    stage: str
    element: str
    node: str
    started: float
    stopped: float


class ActiveItem(Struct, frozen=True):
    label: str
    since: float
    overdue: float  # from then on, it counts as stalled


class Progress(Struct, frozen=True):
    """What an element or a local run is doing. It is there only while that works."""

    last_finished: float | None
    working: list[ActiveItem]


def short_path(path: str | Path) -> str:
    relative = os.path.relpath(path)
    return str(path) if relative.startswith(("..", "-")) else relative


def _is_running(pid: int) -> bool:
    with suppress(OSError):  # a zombie answers signals
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _read_start_mark(path: Path) -> Attempt | None:
    """What the first line of a plain script writes: the step, elements, job's name and log."""
    with suppress(OSError, ValueError):
        step, elements, name, log = (
            path.read_text(errors="replace").removesuffix("\n").split("\n", 3)
        )
        job, found = SlurmJob(step, path.stem.partition("_")[0], name, int(elements)), path.stat()
        return Attempt(job, path.stem, found.st_uid, found.st_mtime, "RUNNING", script_log=log)
    return None


def store_draft(draft: Draft, folder: Path) -> None:
    """Write what a plan's stages read, beside the plan itself."""
    plan = draft.stored_plan
    draft.bundles.write(folder)
    for path, content in draft.pinned_files.items():
        if not has_size(path, len(content)):
            with new_file(path) as new:
                new.write_bytes(content)
    versions = {output.path: output.description.fingerprint for output in plan.outputs}
    pinned = [path.name for path in draft.pinned_files]
    record_use(plan.save_dir, CacheUse(versions, draft.cached_folders, pinned))


@dataclass(frozen=True)
class Run:
    folder: Path

    @classmethod
    def all(cls, save_dir: SaveDir) -> list["Run"]:
        """Every run, oldest first, even one that is damaged or still being written."""
        folders = (path for path in save_dir.runs.glob("run-*") if path.name[4:].isdigit())
        return sorted(map(cls, folders), key=lambda run: run.number)

    @classmethod
    def next(cls, save_dir: SaveDir) -> "Run":
        last = max((run.number for run in cls.all(save_dir)), default=0)
        return cls(save_dir.runs / f"run-{last + 1}")

    @classmethod
    def create(cls, draft: Draft, asked: RunOptions, launch: Launch) -> "Run":
        """mkdir gives runs one order that every user and host agrees on, with no lock or clock."""
        plan = draft.stored_plan
        make_folder(plan.save_dir.runs)
        while True:
            run = cls.next(plan.save_dir)
            with suppress(FileExistsError):
                run.folder.mkdir()
                break
        try:
            run.heartbeat.touch()
            run.logs.mkdir()
            (run.folder / "spare").touch()
            store_draft(draft, run.folder)
            write_json(run.folder / "plan.json", plan, indent=-1, mode=OWNER_WRITES)
            run._save_asked(asked)
            run.save_launch(launch)
        except BaseException:
            discard(run.folder)
            raise
        vars(run)["plan"] = plan
        return run

    def exists(self) -> bool:
        return (self.folder / "launch.json").is_file()

    def is_being_written(self) -> bool:
        """It has its number, and is about to have its plan."""
        with suppress(FileNotFoundError):
            is_new = self.heartbeat.exists() or not any(self.folder.iterdir())
            age = time.time() - max(
                p.stat().st_mtime for p in (self.folder, *self.folder.glob("bundles"))
            )
            return is_new and age < _WRITING_SECONDS and not self.exists()
        return False

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def number(self) -> int:
        return int(self.name.removeprefix("run-"))

    @property
    def save_dir(self) -> SaveDir:
        return SaveDir(self.folder.parents[2])

    def command(self, verb: str) -> str:
        """A command on this run, as short as the working folder allows."""
        root = self.save_dir.root
        where = ["--save-dir", short_path(root)] * (root != SaveDir.at(None).root)
        return shlex.join(["prepkit", verb, self.name, *where])

    @property
    def logs(self) -> Path:
        return self.folder / "logs"

    def log(self, element_id: str = LOCAL) -> Path:
        return self.logs / f"{element_id}_0_log.out"  # as submitit names it

    @property
    def heartbeat(self) -> Path:
        """There while the starting process is queueing the run, or doing it."""
        return self.folder / "heartbeat"

    def starter_lives(self, launch: Launch) -> bool:
        if launch.host == socket.gethostname() and not _is_running(launch.pid):
            return False
        if not refresh(self.heartbeat):
            return False
        try:
            with self.heartbeat.open() as file:  # opening it gets past NFS's cached times
                return time.time() - os.fstat(file.fileno()).st_mtime < _SILENCE_SECONDS
        except FileNotFoundError:
            return False

    @property
    def cancel_mark(self) -> Path:
        return self.folder / "cancelled"

    @property
    def full_disk_mark(self) -> Path:
        return self.folder / "disk-full"

    def leave_mark(self, mark: Path) -> None:
        """On a full disk too, where no file can be made but one can be renamed."""
        try:
            mark.touch()
        except OSError as error:
            if not is_disk_full(error):
                raise
            with suppress(OSError):
                (self.folder / "spare").rename(mark)

    @contextmanager
    def ignoring_write_errors(self) -> Iterator[None]:
        """For writing what only explains a run, which is never a reason to stop it."""
        try:
            yield
        except OSError as error:
            if is_disk_full(error):
                self.leave_mark(self.full_disk_mark)

    def _damaged(self, name: str) -> DamagedError:
        return DamagedError(
            f"{self.name} is damaged: {self.folder / name} is lost or cut short. Run the command "
            "that started it again, which goes on from the finished parts. `prepkit clean` "
            "removes this run."
        )

    def _read(self, name: str, kind: type[T]) -> T:
        try:
            return read_versioned(self.folder / name, kind)
        except (FileNotFoundError, DamagedError):
            raise self._damaged(name) from None

    @cached_property
    def plan(self) -> Plan:
        plan = self._read("plan.json", Plan)
        is_bundled = not any(output.parts for output in plan.outputs)
        return plan if is_bundled else in_bundles(plan, BundleWriter(), {})

    def prepare_to_work(self) -> None:
        """Read the plan for carrying out, which takes more than showing it does."""
        path = self.folder / "plan.json"
        if self.plan.build_version != BUILD_VERSION:
            raise InputError(
                f"Another release of prepkit planned {self.name}, so this one cannot carry it "
                f"out. Submit it again: {self.command('retry')}"
            )
        with open_trusted(path) as file:  # it may name a user's function
            vars(self)["plan"] = decode_versioned(file.read(), path, Plan)

    def _save_asked(self, asked: RunOptions) -> None:
        slurm = dict(asked.slurm or {})
        private = {name: slurm.pop(name) for name in _PRIVATE_OPTIONS if name in slurm}
        if private:
            write_json(self.folder / "private.json", private, mode=PRIVATE)
            asked = replace(asked, slurm=slurm, has_private=True)
        write_json(self.folder / "asked.json", asked, mode=OWNER_WRITES)

    def _read_trusted(self, name: str, kind: type[T]) -> T:
        try:
            with open_trusted(self.folder / name) as file:
                return msgspec.json.decode(file.read(), type=kind)
        except (FileNotFoundError, msgspec.DecodeError):
            raise self._damaged(name) from None
        except PermissionError:
            raise InputError(
                f"{self.name} has --setup, --sbatch or --python values that only its owner can "
                "read. Give the command that prepares the data yourself: it keeps the finished "
                "parts."
            ) from None

    def asked(self) -> RunOptions:
        """Return the options, if it is safe for this user to run them."""
        asked = read_json(self.folder / "asked.json", RunOptions)
        if asked is None or asked.runs_code:
            asked = self._read_trusted("asked.json", RunOptions)
        if asked.has_private:
            private = self._read_trusted("private.json", dict[str, Any])
            asked = replace(asked, slurm=(asked.slurm or {}) | private, has_private=False)
        return asked

    def launch(self) -> Launch:
        return self._read("launch.json", Launch)

    def save_launch(self, launch: Launch) -> None:
        write_json(self.folder / "launch.json", launch, mode=OWNER_WRITES)

    def attempts(self, known: dict[str, Attempt]) -> dict[str, Attempt]:
        """By element. Those that `known` shows as completed are not read again."""
        found = {name: attempt for name, attempt in known.items() if attempt.state == "COMPLETED"}
        for path in self.folder.glob("attempts/[!.]*.json"):
            if path.stem not in found and (attempt := read_json(path, Attempt)):
                found[path.stem] = attempt
        marks = map(_read_start_mark, self.logs.glob(f"*{START_MARK}"))
        return {attempt.id: attempt for attempt in marks if attempt} | found

    def save_attempt(self, attempt: Attempt) -> None:
        with self.ignoring_write_errors():
            write_json(self.folder / "attempts" / f"{attempt.id}.json", attempt)
            (self.logs / f"{attempt.id}{START_MARK}").unlink(missing_ok=True)

    def save_spells(self, spells: list[StageInterval]) -> None:
        """Store all that one process has worked on so far."""
        with self.ignoring_write_errors():
            write_json(self.folder / "times" / f"{digest(spells[0])[:16]}.json", spells)

    def spells(self) -> list[StageInterval]:
        """Return when each element worked, in order.

        Where no such record is left, each element's last attempt stands for its work.
        """
        spells: list[StageInterval] = []
        for path in self.folder.glob("times/[!.]*.json"):
            recorded: Any = read_json(path, list[StageInterval]) or [read_json(path, StageInterval)]
            spells += filter(None, recorded)
        if not spells:
            spells = [
                StageInterval(last.job.step, last.id, last.node or "", last.started, last.stopped)
                for last in self.attempts({}).values()
                if last.stopped
            ]
        return sorted(spells, key=lambda spell: spell.started)

    def progress_path(self, element: str) -> Path:
        return self.folder / f"progress-{element}.json"

    @cached_property
    def stages(self) -> list[Stage]:
        return stages_of(self.plan, self.folder, self.launch().no_gpu)

    def unfinished(self, only: Stage | None = None) -> dict[Stage, list[Item]]:
        """Return the items that each stage has left, in the stages' order, or that one has."""
        left, finished = {}, set[str]()
        for stage in reversed(self.stages):
            if only not in (None, stage) and not stage.is_final:
                continue
            left[stage] = stage.unfinished([i for i in stage.items if set(i.outputs) - finished])
            if stage.is_final:
                finished = outputs_of(stage.items) - outputs_of(left[stage])
        return dict(reversed(left.items()))

    def still_to_do(self, stage: Stage, items: list[Item]) -> list[Item]:
        """Return those of some items that have no mark, and whose outputs are not all sealed."""
        if not (unmarked := stage.unfinished(items)):
            return []
        refresh(self.heartbeat)
        left = {item.name for item in self.unfinished(stage)[stage]}
        return [item for item in unmarked if item.name in left]

    def needed(self, left: dict[Stage, list[Item]] | None = None) -> set[str]:
        """The outputs that have work left. A check counts only if one was asked for."""
        launch, left = self.launch(), left or self.unfinished()
        asked = [
            s for s in left if not s.is_check or (launch.checks and s.name not in launch.unqueued)
        ]
        return outputs_of([item for stage in asked for item in left[stage]])

    def scratch_files(self) -> dict[Path, set[str]]:
        """Each with the outputs that need it."""
        stages = (stage for stage in self.stages if stage.scratch)
        return {s.scratch_file(item): set(item.outputs) for s in stages for item in s.items}

    def failure_path(self, output: str, stage: Stage, position: int) -> Path:
        order = [other.name for other in self.stages].index(stage.name)
        return self.folder / "failures" / f"{digest(output)[:16]}-{order:02d}-{position:09d}.json"

    def failure_names(self) -> set[str]:
        return names_in(self.folder / "failures")

    def failure(self, output: str, names: set[str] | None = None) -> Failure | None:
        """Why an output failed. Of several causes, the earliest in the run and in its input."""
        names = self.failure_names() if names is None else names
        prefix = f"{digest(output)[:16]}-"
        first = min((name for name in names if name.startswith(prefix)), default=None)
        return read_json(self.folder / "failures" / first, Failure) if first else None
