"""The stages that carry out a plan's steps. They know the three kinds of step, and no step.

A slot of rewrites and measures is one stage, and each round of a Compare is one. Neighbouring
stages of one kind share a Slurm job, unless they differ in their GPUs.
"""

from collections import defaultdict
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from prepkit.plan.bundles import STEP_MARKS, read_bundle
from prepkit.plan.lanes import Comparison, SliceTask, TaskBundle
from prepkit.plan.plan import Plan
from prepkit.stages.base import Item, Stage
from prepkit.stages.measuring import SliceMeasurer
from prepkit.stages.shuffle import CONTENTS, ShuffleGroup, is_complete
from prepkit.steps.base import Compare, Resources, Step
from prepkit.store.commit import commit_draft, leave_mark, temporary_folder, write_json
from prepkit.store.network import names_in

_SECONDS_PER_SLICE = 0.05
_TOKENIZING_SPEED = 1  # megabytes a second, for the slowest recipes


def _numbered(name: str, number: int) -> str:
    return f"{name}-{number}" if number > 1 else name


class Curate(Stage):
    """An item leaves a mark in the run's folder, so that one listing tells how a stage stands."""

    name = "curate"
    scratch = "shuffles"

    def __init__(self, plan: Plan, folder: Path, slot: int, name: str) -> None:
        super().__init__(plan, folder)
        self.slot = slot
        self.name = name

    @classmethod
    def stages(cls, plan: Plan, folder: Path, no_gpu: str | None = None) -> list[Stage]:
        stages: list[Curate] = []
        for slot in sorted({*plan.steps.measured, *plan.steps.compared}):
            if slot in plan.steps.measured:
                number = 1 + sum(isinstance(stage, MeasureStage) for stage in stages)
                stages.append(MeasureStage(plan, folder, slot, _numbered("measure", number)))
                continue
            step = plan.steps.compared[slot][0].step
            assert isinstance(step, Compare)
            stages += [CompareRound(plan, folder, slot, step, name) for name in step.rounds]
        jobs = groupby(stages, lambda stage: (type(stage), stage.resources().gpus))
        for number, (_, of_job) in enumerate(jobs, 1):
            for stage in of_job:
                stage.job = _numbered(Curate.name, number)
        return list(stages)

    @cached_property
    def steps(self) -> list[Step]:
        lanes = self.plan.steps.lanes
        return [
            planned.step for lane in lanes for planned in lane.steps if planned.slot == self.slot
        ]

    def resources(self) -> Resources:
        needs = [step.resources for step in self.steps]
        return Resources(*map(max, zip(*needs, strict=True)))

    def item(
        self, name: str, bundle: TaskBundle, work: object, seconds_per_megabyte: float
    ) -> Item:
        seconds = bundle.slices * _SECONDS_PER_SLICE + bundle.weight / 1e6 * seconds_per_megabyte
        outputs = self.plan.steps.output_sets[bundle.outputs]
        return Item(name, bundle.label, outputs, seconds, work, bundle.weight, bundle.slices)

    def tasks(self, bundle: TaskBundle) -> list[SliceTask]:
        return read_bundle(self.folder, bundle.stored, SliceTask)

    @property
    def _marks(self) -> Path:
        return self.folder / STEP_MARKS / self.name

    def unfinished(self, items: list[Item]) -> list[Item]:
        done = names_in(self._marks) if items else set()
        return [item for item in items if item.name not in done]

    def is_done(self, item: Item) -> bool:
        return False  # a marked item may have lost a file, and running it again makes only that

    def run(self, item: Item) -> None:
        self.make_missing(item)
        leave_mark(self._marks / item.name)

    def make_missing(self, item: Item) -> None:
        raise NotImplementedError


class MeasureStage(Curate):
    verb = "Measured"
    scratch = ""

    def list_items(self) -> list[Item]:
        speeds = {
            step.label_in_receipts: _TOKENIZING_SPEED
            if step.needs_tokenizer
            else step.megabytes_per_second
            for step in self.steps
        }
        pace = sum(1 / speed for speed in speeds.values())
        bundles = enumerate(self.plan.steps.measured[self.slot])
        return [self.item(str(number), bundle, bundle, pace) for number, bundle in bundles]

    def make_missing(self, item: Item) -> None:
        for task in self.tasks(item.work):
            if (measurer := SliceMeasurer(self.plan, task, self.slot)).missing:
                measurer.run()
                self.on_progress()


class _GroupOf(NamedTuple):
    comparison: Comparison
    number: int


class CompareRound(Curate):
    verb = "Compared"

    def __init__(self, plan: Plan, folder: Path, slot: int, step: Compare, round_name: str) -> None:
        super().__init__(plan, folder, slot, f"{step.tag()}-{round_name}")
        self._rounds = step.rounds
        self._round = round_name
        self._memories = defaultdict[str, dict[Any, Any]](dict)  # by comparison

    @staticmethod
    def _name(comparison: Comparison, round_name: str, group: int) -> str:
        return f"{comparison.name}-{round_name}-{group}"

    def list_items(self) -> list[Item]:
        return [
            self.item(
                self._name(comparison, self._round, number),
                bundle,
                _GroupOf(comparison, number),
                1 / comparison.step.megabytes_per_second,
            )
            for comparison in self.plan.steps.compared[self.slot]
            for number, bundle in enumerate(comparison.groups)
        ]

    def make_missing(self, item: Item) -> None:
        comparison, number = item.work
        target = self.scratch_file(item)
        is_last = self._round == self._rounds[-1]
        if not is_last and is_complete(target):
            return
        earlier_rounds = self._rounds[: self._rounds.index(self._round)]
        earlier = [
            [target.with_name(self._name(comparison, name, group)) for name in earlier_rounds]
            for group in range(len(comparison.groups))
        ]
        with temporary_folder(target) as draft:
            group = ShuffleGroup(
                self.plan, self.tasks(comparison.groups[number]), self.slot, number, earlier, draft
            )
            group.memory = self._memories[comparison.name]
            if is_last and all(s.has_result() for s in group.slices() if s.needs_result):
                return
            comparison.step.compare(self._round, group)
            if not is_last:
                write_json(draft / CONTENTS, sorted(names_in(draft)))
                commit_draft(draft, target, lambda: is_complete(target))
