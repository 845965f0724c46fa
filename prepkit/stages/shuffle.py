"""The files through which the groups of a Compare talk, and the slices that each group holds.

A group commits one folder in each round. What it sends lies there in one file, sorted by the group
that it goes to, so a round opens as many files as there are pairs of groups.
"""

import resource
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from prepkit.errors import NotReadyError
from prepkit.kernels.columns import Array
from prepkit.plan.lanes import SliceFiles, SliceTask
from prepkit.plan.plan import Plan
from prepkit.stages.results import SliceResults
from prepkit.steps.base import Compare
from prepkit.steps.selection import HAS_VALUE, stored_type, with_gaps
from prepkit.store.column_files import ColumnFile, ColumnWriter, Notes, new_column_file
from prepkit.store.commit import read_json
from prepkit.store.digest import digest
from prepkit.store.drops import Cause
from prepkit.store.network import refresh
from prepkit.store.spill import Spill

_ROWS_PER_BATCH = 1 << 14
_MAX_OPEN_FILES = 1 << 16
CONTENTS = "contents.json"  # of a group's folder: the names of its other files


def is_complete(folder: Path) -> bool:
    """Return whether a group's folder of one round still has every file that it lists."""
    names = read_json(folder / CONTENTS, list[str])
    if names is None:
        return False
    return all(ColumnFile.if_complete(folder / name) is not None for name in names)


def _allow_many_open_files() -> None:
    """Raise this process's limit, which is usually 1,024: a few files of every group stay open."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    is_unlimited = hard_limit <= 0
    soft_limit = _MAX_OPEN_FILES if is_unlimited else min(hard_limit, _MAX_OPEN_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))


class GroupSlice:
    """One slice as a Compare sees it: its stored columns, and a place to write the result.

    The protocol `steps.groups.ComparedSlice` describes each method.
    """

    def __init__(self, plan: Plan, task: SliceTask, slot: int) -> None:
        self._task = task
        self._lane = plan.steps.lanes[task.lane]
        self._results = SliceResults(
            SliceFiles(plan.save_dir, self._lane, task.folder, task.compare_keys), task.slice
        )
        self._step_index = next(
            index for index, planned in enumerate(self._lane.steps) if planned.slot == slot
        )
        self.step: Any = self._lane.steps[self._step_index].step
        self.dataset = self._lane.dataset
        self.role = self._lane.role
        self.precedence = self._lane.precedence
        self.needs_result = task.steps_needed > self._step_index

    def has_result(self) -> bool:
        return self._results.files.is_complete(self._step_index)

    def __len__(self) -> int:
        return len(self._file(self.step.reads[0]))

    def _file(self, column: str) -> ColumnFile:
        return self._results.file(self._lane.provider_of(column))

    def selected(self, *names: str) -> Iterator[tuple[Array, dict[str, Array]]]:
        is_selected = self._results.selection(len(self), before=self._step_index).is_selected
        providers = {name: self._lane.provider_of(name) for name in names}
        for start in range(0, len(self), _ROWS_PER_BATCH):
            stop = start + _ROWS_PER_BATCH
            rows_by_step = {
                index: self._results.file(index).read(start, stop)
                for index in set(providers.values())
            }
            takes_part = is_selected[start:stop]
            for rows in rows_by_step.values():
                takes_part = takes_part & rows[HAS_VALUE]
            if takes_part.any():
                columns = {name: rows_by_step[providers[name]][name][takes_part] for name in names}
                yield start + np.flatnonzero(takes_part), columns

    def all_selected(self, *names: str) -> tuple[Array, dict[str, Array]]:
        # An empty batch comes first, to give the types even if no row is selected.
        positions = [np.empty(0, np.int64)]
        batches = [{name: self._file(name).read(0, 0)[name] for name in names}]
        for batch_positions, batch in self.selected(*names):
            positions.append(batch_positions)
            batches.append(batch)
        columns = {name: np.concatenate([batch[name] for batch in batches]) for name in names}
        return np.concatenate(positions), columns

    def values(self, name: str) -> Array:
        stored = self._file(name).read()
        return np.asarray(stored[name][stored[HAS_VALUE]])

    def details(self, name: str, dtype: np.dtype[Any]) -> Array:
        return self._file(name).details(dtype)

    def source_hash(self) -> int:
        return int(digest(self._task.slice.identity(), self.role)[:8], 16)

    def cause(self) -> str:
        lane = self._lane
        is_as_in_file = not (lane.is_rewritten or lane.decoder)
        reader = msgspec.to_builtins(lane.reader) if is_as_in_file else None
        slice_ = msgspec.to_builtins(self._task.slice.as_stored())
        return msgspec.json.encode(Cause(lane.dataset, lane.split, slice_, reader)).decode()

    def write(self, rows: Array, columns: Array, notes: Notes, *details: Array) -> None:
        step: Compare = self.step
        with new_column_file(
            self._results.files.path(self._step_index), stored_type(step)
        ) as writer:
            writer.write(with_gaps(step, len(self), rows, columns))
            writer.notes = notes
            writer.details += details


class ShuffleGroup:
    """One group of slices in one round, with its ways to talk to the other groups.

    The protocol `steps.groups.SliceGroup` describes each method.
    """

    def __init__(
        self,
        plan: Plan,
        tasks: list[SliceTask],
        slot: int,
        number: int,
        earlier: list[list[Path]],
        draft: Path,
    ) -> None:
        """`earlier` has each group's folders of the earlier rounds. This one writes to `draft`."""
        self._plan = plan
        self._tasks = tasks
        self._slot = slot
        self._earlier = earlier
        self._draft = draft
        self._open: dict[tuple[str, int], ColumnFile] = {}
        self.number = number
        self.memory: dict[Any, Any] = {}
        self.count = len(earlier)
        _allow_many_open_files()

    def slices(self) -> Iterator[GroupSlice]:
        return (GroupSlice(self._plan, task, self._slot) for task in self._tasks)

    def has_all_results(self) -> bool:
        return all(slice_.has_result() for slice_ in self.slices() if slice_.needs_result)

    def publish(self, name: str, dtype: np.dtype[Any]) -> AbstractContextManager[ColumnWriter]:
        return new_column_file(self._draft / name, dtype)

    @cached_property
    def _round_of(self) -> dict[str, int]:
        """The round in which each name was published, as this group's own folders show."""
        rounds: dict[str, int] = {}
        for number, folder in enumerate(self._earlier[self.number]):
            if not (folder / CONTENTS).exists():
                refresh(folder / CONTENTS)
            names = read_json(folder / CONTENTS, list[str])
            if names is None:
                raise NotReadyError(f"{folder} is not there, or is cut short.")
            rounds |= dict.fromkeys(names, number)
        return rounds

    def _file(self, name: str, group: int) -> ColumnFile:
        return ColumnFile.awaited(self._earlier[group][self._round_of[name]] / name)

    def published(self, name: str, group: int) -> ColumnFile:
        if (name, group) not in self._open:
            self._open[name, group] = self._file(name, group)
        return self._open[name, group]

    @contextmanager
    def send(self, name: str, dtype: np.dtype[Any]) -> Iterator[Spill]:
        with closing(Spill(dtype, self.count)) as spill, self.publish(name, dtype) as writer:
            yield spill
            starts = [0]  # the row at which each group's bucket starts
            for group in range(self.count):
                for rows in spill.read(group):
                    writer.write(rows)
                starts.append(writer.rows)
            writer.notes = {"starts": starts}

    def received(self, name: str) -> tuple[int, Iterator[Array]]:
        files = [self._file(name, group) for group in range(self.count)]
        spans = [file.notes["starts"][self.number : self.number + 2] for file in files]
        pieces = (
            rows for file, span in zip(files, spans, strict=True) for rows in file.batches(*span)
        )
        return sum(stop - start for start, stop in spans), pieces
