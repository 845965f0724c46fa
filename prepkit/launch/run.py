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
from typing import TypeVar

from prepkit.errors import DamagedError, InputError, is_disk_full
from prepkit.launch.node import is_running
from prepkit.launch.records import (
    Attempt,
    Launch,
    RunOptions,
    SlurmJob,
    StageInterval,
    damaged_run,
    job_id_of,
)
from prepkit.launch.run_options import save_options
from prepkit.plan.bundles import BundleWriter, in_bundles
from prepkit.plan.plan import Failure, Plan
from prepkit.plan.planner import Draft
from prepkit.stages import stages_of
from prepkit.stages.base import Item, Stage, outputs_of
from prepkit.store.commit import discard, new_file, read_json, write_json
from prepkit.store.digest import digest, has_size
from prepkit.store.manifest import BUILD_VERSION
from prepkit.store.network import make_folder, names_in, refresh
from prepkit.store.ownership import OWNER_WRITES, open_trusted
from prepkit.store.paths import SaveDir
from prepkit.store.users import CacheUse, record_use
from prepkit.store.versioned import decode_versioned, read_versioned

EVERY_STAGE = "all"  # the step of a job that does them all
LOCAL = "local"  # in place of a job's id
START_MARK = ".started"
HEARTBEAT_SECONDS = 3
_MAX_SILENT_SECONDS = 45
_MAX_WRITING_SECONDS = 20

T = TypeVar("T")
ItemsByStage = dict[Stage, list[Item]]


def short_path(path: str | Path) -> str:
    """Return a path as it is best shown: relative, if it lies in the working folder."""
    relative = os.path.relpath(path)
    return str(path) if relative.startswith(("..", "-")) else relative


def _read_start_mark(path: Path) -> Attempt | None:
    """Read the file that a plain script writes as it starts, before prepkit does."""
    try:
        lines = path.read_text(errors="replace").removesuffix("\n")
        step, elements, job_name, log = lines.split("\n", 3)
        job = SlurmJob(step, job_id_of(path.stem), job_name, int(elements))
        stat = path.stat()
    except (OSError, ValueError):
        return None
    return Attempt(job, path.stem, stat.st_uid, stat.st_mtime, "RUNNING", script_log=log)


def store_draft(draft: Draft, folder: Path) -> None:
    """Write the files that a plan's stages read, and record which caches the plan uses."""
    plan = draft.stored_plan
    draft.bundles.write(folder)
    for path, content in draft.pinned_files.items():
        if not has_size(path, len(content)):
            with new_file(path) as temporary:
                temporary.write_bytes(content)
    versions = {output.path: output.description.fingerprint for output in plan.outputs}
    pinned = [path.name for path in draft.pinned_files]
    record_use(plan.save_dir, CacheUse(versions, draft.cached_folders, pinned))


@dataclass(frozen=True)
class Run:
    """One carrying out of a plan, known by its folder, SAVE_DIR/.prepkit/runs/run-N."""

    folder: Path

    @classmethod
    def all(cls, save_dir: SaveDir) -> list["Run"]:
        """Return every run, oldest first, even one that is damaged or still being written."""
        paths = save_dir.runs.glob("run-*")
        runs = [cls(path) for path in paths if path.name.removeprefix("run-").isdigit()]
        return sorted(runs, key=lambda run: run.number)

    @classmethod
    def next(cls, save_dir: SaveDir) -> "Run":
        """Return the run that would be created now."""
        last = max((run.number for run in cls.all(save_dir)), default=0)
        return cls(save_dir.runs / f"run-{last + 1}")

    @classmethod
    def create(cls, draft: Draft, options: RunOptions, launch: Launch) -> "Run":
        """Take the next number, and store a new run under it.

        mkdir gives runs one order that every user and host agrees on, with no lock or clock.
        """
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
            run._spare_file.touch()
            store_draft(draft, run.folder)
            write_json(run.folder / "plan.json", plan, indent=-1, mode=OWNER_WRITES)
            save_options(options, run.folder)
            run.save_launch(launch)
        except BaseException:
            discard(run.folder)
            raise
        run._cache_plan(plan)
        return run

    def exists(self) -> bool:
        return (self.folder / "launch.json").is_file()

    def is_being_written(self) -> bool:
        """Return whether it has its number, and is about to have its plan."""
        try:
            is_new = self.heartbeat.exists() or not any(self.folder.iterdir())
            folders = [self.folder, *self.folder.glob("bundles")]
            age = time.time() - max(folder.stat().st_mtime for folder in folders)
        except FileNotFoundError:
            return False
        return is_new and age < _MAX_WRITING_SECONDS and not self.exists()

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
        """Return a command on this run, such as `prepkit retry run-3`, for the user to type."""
        words = ["prepkit", verb, self.name]
        if self.save_dir.root != SaveDir.at(None).root:
            words += ["--save-dir", short_path(self.save_dir.root)]
        return shlex.join(words)

    @property
    def logs(self) -> Path:
        return self.folder / "logs"

    def log(self, element_id: str = LOCAL) -> Path:
        return self.logs / f"{element_id}_0_log.out"  # as submitit names it

    def progress_path(self, element_id: str) -> Path:
        return self.folder / f"progress-{element_id}.json"

    @property
    def heartbeat(self) -> Path:
        """The file that the starting process touches while it queues the run, or does it."""
        return self.folder / "heartbeat"

    def starter_lives(self, launch: Launch) -> bool:
        """Return whether the process that created the run is still queueing it, or doing it."""
        if launch.host == socket.gethostname() and not is_running(launch.pid):
            return False
        if not refresh(self.heartbeat):
            return False
        try:
            with self.heartbeat.open() as file:  # opening it gets past NFS's cached times
                return time.time() - os.fstat(file.fileno()).st_mtime < _MAX_SILENT_SECONDS
        except FileNotFoundError:
            return False

    @property
    def cancel_mark(self) -> Path:
        return self.folder / "cancelled"

    @property
    def full_disk_mark(self) -> Path:
        return self.folder / "disk-full"

    @property
    def _spare_file(self) -> Path:
        return self.folder / "spare"

    def leave_mark(self, mark: Path) -> None:
        """Make an empty file. A full disk allows no new one, so there a spare one is renamed."""
        try:
            mark.touch()
        except OSError as error:
            if not is_disk_full(error):
                raise
            with suppress(OSError):
                self._spare_file.rename(mark)

    @contextmanager
    def ignoring_write_errors(self) -> Iterator[None]:
        """Guard the writing of what only explains a run, which is never a reason to stop it."""
        try:
            yield
        except OSError as error:
            if is_disk_full(error):
                self.leave_mark(self.full_disk_mark)

    def _read(self, name: str, kind: type[T]) -> T:
        try:
            return read_versioned(self.folder / name, kind)
        except (FileNotFoundError, DamagedError):
            raise damaged_run(self.folder / name) from None

    @cached_property
    def plan(self) -> Plan:
        plan = self._read("plan.json", Plan)
        is_bundled = not any(output.parts for output in plan.outputs)
        return plan if is_bundled else in_bundles(plan, BundleWriter(), {})

    def _cache_plan(self, plan: Plan) -> None:
        vars(self)["plan"] = plan  # where cached_property keeps it

    def prepare_to_work(self) -> None:
        """Make sure that this release can carry out the plan, and that its file can be trusted."""
        if self.plan.build_version != BUILD_VERSION:
            raise InputError(
                f"Another release of prepkit planned {self.name}, so this one cannot carry it "
                f"out. Submit it again: {self.command('retry')}"
            )
        path = self.folder / "plan.json"
        with open_trusted(path) as file:  # it may name a user's function
            self._cache_plan(decode_versioned(file.read(), path, Plan))

    def launch(self) -> Launch:
        return self._read("launch.json", Launch)

    def save_launch(self, launch: Launch) -> None:
        write_json(self.folder / "launch.json", launch, mode=OWNER_WRITES)

    def attempts(self, known: dict[str, Attempt]) -> dict[str, Attempt]:
        """Return each element's last attempt. One that `known` has as completed is not reread."""
        attempts = {name: known[name] for name in known if known[name].state == "COMPLETED"}
        for path in self.folder.glob("attempts/[!.]*.json"):
            if path.stem not in attempts and (attempt := read_json(path, Attempt)):
                attempts[path.stem] = attempt
        starting = map(_read_start_mark, self.logs.glob(f"*{START_MARK}"))
        return {attempt.id: attempt for attempt in starting if attempt} | attempts

    def save_attempt(self, attempt: Attempt) -> None:
        with self.ignoring_write_errors():
            write_json(self.folder / "attempts" / f"{attempt.id}.json", attempt)
            (self.logs / f"{attempt.id}{START_MARK}").unlink(missing_ok=True)

    def save_intervals(self, intervals: list[StageInterval]) -> None:
        """Store all that one process has worked on so far, in a file named by its first entry."""
        with self.ignoring_write_errors():
            write_json(self.folder / "times" / f"{digest(intervals[0])[:16]}.json", intervals)

    def intervals(self) -> list[StageInterval]:
        """Return when each element worked, in order.

        Where no such record is left, each element's last attempt stands for its work.
        """
        intervals: list[StageInterval] = []
        for path in self.folder.glob("times/[!.]*.json"):
            if several := read_json(path, list[StageInterval]):
                intervals += several
            elif single := read_json(path, StageInterval):
                intervals.append(single)
        if not intervals:
            intervals = [
                StageInterval(last.job.step, last.id, last.node or "", last.started, last.stopped)
                for last in self.attempts({}).values()
                if last.stopped
            ]
        return sorted(intervals, key=lambda interval: interval.started)

    @cached_property
    def stages(self) -> list[Stage]:
        return stages_of(self.plan, self.folder, self.launch().no_gpu)

    def unfinished(self, only: Stage | None = None) -> ItemsByStage:
        """Return the items that each stage has left, in the stages' order.

        With `only`, other stages may be missing from the result.
        """
        left = {}
        sealed: set[str] = set()
        for stage in reversed(self.stages):  # a sealed output needs no item of an earlier stage
            if only is None or stage is only or stage.is_final:
                needed = [item for item in stage.items if not sealed.issuperset(item.outputs)]
                left[stage] = stage.unfinished(needed)
            if stage.is_final:
                sealed = outputs_of(stage.items) - outputs_of(left[stage])
        return dict(reversed(left.items()))

    def still_to_do(self, stage: Stage, items: list[Item]) -> list[Item]:
        """Return those of some items that have no mark, and whose outputs are not all sealed."""
        unmarked = stage.unfinished(items)
        if not unmarked:
            return []
        refresh(self.heartbeat)
        left = {item.name for item in self.unfinished(stage)[stage]}
        return [item for item in unmarked if item.name in left]

    def outputs_with_work(self, left: ItemsByStage | None = None) -> set[str]:
        """Return the outputs that have work left. A check counts only if one is to be made."""
        launch = self.launch()
        outputs: set[str] = set()
        for stage, items in (left or self.unfinished()).items():
            if not stage.is_check or (launch.checks and stage.name not in launch.unqueued):
                outputs |= outputs_of(items)
        return outputs

    def scratch_files(self) -> dict[Path, set[str]]:
        """Return the files that only later stages read, each with the outputs that need it."""
        return {
            stage.scratch_file(item): set(item.outputs)
            for stage in self.stages
            if stage.scratch
            for item in stage.items
        }

    def failure_path(self, output: str, stage: Stage, position: int) -> Path:
        """Return where an item's failure is stored. The names sort in the order of the work."""
        order = [other.name for other in self.stages].index(stage.name)
        return self.folder / "failures" / f"{digest(output)[:16]}-{order:02d}-{position:09d}.json"

    def failure_names(self) -> set[str]:
        return names_in(self.folder / "failures")

    def failure(self, output: str, names: set[str] | None = None) -> Failure | None:
        """Return why an output failed: of several causes, the earliest in the run and its input.

        Args:
            names: The result of `failure_names`, to spare a listing for each output.
        """
        if names is None:
            names = self.failure_names()
        prefix = f"{digest(output)[:16]}-"
        first = min((name for name in names if name.startswith(prefix)), default=None)
        return read_json(self.folder / "failures" / first, Failure) if first else None
