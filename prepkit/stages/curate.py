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
from prepkit.plan.lanes import ComparePlan, SliceTask, TaskBundle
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
    """Return "name" for the first of its kind, and then "name-2", "name-3" and so on."""
    return f"{name}-{number}" if number > 1 else name


class Curate(Stage):
    """What the stages of steps have in common. `stages` makes those that a plan needs.

    An item leaves a mark in the run's folder, so that one listing tells how a stage stands.
    """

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
        jobs = groupby(stages, key=lambda stage: (type(stage), stage.resources().gpus))
        for number, (_, stages_of_job) in enumerate(jobs, start=1):
            for stage in stages_of_job:
                stage.job = _numbered(Curate.name, number)
        return list(stages)

    @cached_property
    def steps(self) -> list[Step]:
        """The steps of all lanes that lie in this stage's slot."""
        lanes = self.plan.steps.lanes
        return [
            planned.step for lane in lanes for planned in lane.steps if planned.slot == self.slot
        ]

    def resources(self) -> Resources:
        needs = [step.resources for step in self.steps]
        return Resources(
            megabytes=max(need.megabytes for need in needs),
            gpus=max(need.gpus for need in needs),
            may_use_gpus=any(need.may_use_gpus for need in needs),
        )

    def item(
        self, name: str, bundle: TaskBundle, work: object, seconds_per_megabyte: float
    ) -> Item:
        seconds = bundle.slices * _SECONDS_PER_SLICE + bundle.weight / 1e6 * seconds_per_megabyte
        return Item(
            name=name,
            label=bundle.label,
            outputs=self.plan.steps.output_sets[bundle.outputs],
            seconds=seconds,
            work=work,
            size=bundle.weight,
            parts=bundle.slices,
        )

    def tasks(self, bundle: TaskBundle) -> list[SliceTask]:
        return read_bundle(self.folder, bundle.location, SliceTask)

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
        """Make those of an item's files that are not there."""
        raise NotImplementedError


class MeasureStage(Curate):
    """The rewrites and measures of one slot. An item is a bundle of slices."""

    verb = "Measured"
    scratch = ""

    def list_items(self) -> list[Item]:
        speeds = {}  # by step, so that one that is in several lanes counts once
        for step in self.steps:
            speed = _TOKENIZING_SPEED if step.needs_tokenizer else step.megabytes_per_second
            speeds[step.label_in_receipts] = speed
        seconds_per_megabyte = sum(1 / speed for speed in speeds.values())
        return [
            self.item(str(number), bundle, work=bundle, seconds_per_megabyte=seconds_per_megabyte)
            for number, bundle in enumerate(self.plan.steps.measured[self.slot])
        ]

    def make_missing(self, item: Item) -> None:
        for task in self.tasks(item.work):
            measurer = SliceMeasurer(self.plan, task, self.slot)
            if measurer.missing:
                measurer.run()
                self.on_progress()


class _GroupWork(NamedTuple):
    """The work of one item of a round: which group of which comparison."""

    comparison: ComparePlan
    number: int


class CompareRound(Curate):
    """One round of a Compare. An item is a group of slices.

    In each round but the last, it commits a folder for later rounds to read. In the last, it
    writes its slices' columns.
    """

    verb = "Compared"

    def __init__(self, plan: Plan, folder: Path, slot: int, step: Compare, round_name: str) -> None:
        super().__init__(plan, folder, slot, f"{step.tag()}-{round_name}")
        self._rounds = step.rounds
        self._round = round_name
        self._memories = defaultdict[str, dict[Any, Any]](dict)  # `Group.memory`, by comparison

    @staticmethod
    def _item_name(comparison: ComparePlan, round_name: str, group: int) -> str:
        return f"{comparison.name}-{round_name}-{group}"

    def list_items(self) -> list[Item]:
        return [
            self.item(
                self._item_name(comparison, self._round, number),
                bundle,
                work=_GroupWork(comparison, number),
                seconds_per_megabyte=1 / comparison.step.megabytes_per_second,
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
        earlier_folders = [
            [target.with_name(self._item_name(comparison, name, group)) for name in earlier_rounds]
            for group in range(len(comparison.groups))
        ]
        with temporary_folder(target) as draft:
            tasks = self.tasks(comparison.groups[number])
            group = ShuffleGroup(self.plan, tasks, self.slot, number, earlier_folders, draft)
            group.memory = self._memories[comparison.name]
            if is_last and group.has_all_results():
                return
            comparison.step.compare(self._round, group)
            if not is_last:
                write_json(draft / CONTENTS, sorted(names_in(draft)))
                commit_draft(draft, target, lambda: is_complete(target))
