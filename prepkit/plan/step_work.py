"""Which of the steps' results a run must make, in bundles for its stages."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from math import ceil, sqrt

from prepkit.errors import counted
from prepkit.kernels.columns import offsets_of
from prepkit.plan.bundles import MAX_BUNDLES, BundleWriter
from prepkit.plan.lanes import (
    NAME_LENGTH,
    ComparePlan,
    SliceFiles,
    SliceTask,
    StepsPlan,
    TaskBundle,
)
from prepkit.plan.plan import OutputPlan
from prepkit.plan.step_planner import CompareSet, LanePlan, StepPlanner
from prepkit.sources.records import Slice
from prepkit.steps.base import Compare
from prepkit.store.keys import key_of
from prepkit.store.network import names_in
from prepkit.store.paths import SaveDir


def _in_groups(tasks: list[SliceTask]) -> Iterator[list[SliceTask]]:
    """Split n slices into about √n groups of neighbours, each with about as much text.

    Every group reads a file of every other, so about n files are opened in all.
    """
    count = ceil(sqrt(len(tasks)))
    offsets = offsets_of([task.weight + 1 for task in tasks])  # + 1, so that empty slices count
    ideal_starts = [offsets[-1] * number / count for number in range(count)]
    starts = offsets.searchsorted(ideal_starts).tolist()
    for start, stop in pairwise([*starts, len(tasks)]):
        if start < stop:
            yield tasks[start:stop]


class StepWork:
    """Works back from the parts that are missing to the steps' results that are not yet stored."""

    def __init__(
        self,
        planner: StepPlanner,
        outputs: list[OutputPlan],
        save_dir: SaveDir,
        bundles: BundleWriter,
    ) -> None:
        self._planner = planner
        self._save_dir = save_dir
        self._bundles = bundles
        self._stored_folders = names_in(save_dir.slices) if planner.lanes else set()
        # Each set of outputs that some bundle is for, with its number.
        self._output_sets: dict[tuple[str, ...], int] = {}
        # By lane and slice: how many of the lane's first steps must have their results.
        self._steps_needed = [[0] * len(plan.slices) for plan in planner.lanes]
        # By dataset: the paths of the outputs that wait for its steps.
        self._waiting_outputs = defaultdict[str, set[str]](set)
        self.slices_to_read: dict[Slice, set[str]] = {}  # each with the outputs that wait for it
        for output in outputs:
            if output.reason:
                self._need_steps_for(output)

    def _need_steps_for(self, output: OutputPlan) -> None:
        """Note that each missing part of an output needs the results of all its steps."""
        self._waiting_outputs[output.description.task].add(output.path)
        for split in output.splits.values():
            if split.lane is None:
                continue
            step_count = len(self._planner.lanes[split.lane].lane.steps)
            for slice_index, part in enumerate(split.parts):
                if part.missing:
                    self._steps_needed[split.lane][slice_index] = step_count

    def _is_due(self, plan: LanePlan, slice_index: int, step_index: int) -> bool:
        """Return whether a step's result for a slice is needed, and is not stored."""
        if step_index >= self._steps_needed[plan.number][slice_index]:
            return False
        folder = plan.folders[slice_index]
        if folder not in self._stored_folders:
            return True
        files = SliceFiles(self._save_dir, plan.lane, folder, plan.compare_keys(slice_index))
        return not files.is_complete(step_index)

    def _bundle(self, tasks: list[SliceTask], outputs: set[str]) -> TaskBundle:
        lane = self._planner.lanes[tasks[0].lane].lane
        slice_count = len({task.folder for task in tasks})
        label = f"{lane.dataset} from {tasks[0].slice.describe()}"
        if slice_count > 1:
            label += f", and {counted(slice_count - 1, 'more slice')}"
        return TaskBundle(
            location=self._bundles.add(tasks),
            slices=slice_count,
            weight=sum(task.weight for task in tasks),
            outputs=self._output_sets.setdefault(tuple(sorted(outputs)), len(self._output_sets)),
            label=label,
        )

    def _plan_compare(self, compare_set: CompareSet) -> ComparePlan | None:
        """Return the work of one Compare, or None if every result that is needed is stored.

        Every slice that takes part then needs the results of the steps before the Compare.
        """
        step = compare_set.step
        members = compare_set.members
        slices = [
            (plan, step_index, slice_index)
            for plan, step_index in members
            for slice_index in range(len(plan.slices))
        ]
        lanes_with_results = {
            plan.number for plan, step_index in members if plan.lane.has_result(step_index)
        }
        due_positions = {
            position
            for position, (plan, step_index, slice_index) in enumerate(slices)
            if plan.number in lanes_with_results and self._is_due(plan, slice_index, step_index)
        }
        if not due_positions:
            return None
        if step.looks_only_back:
            slices = slices[: max(due_positions) + 1]

        tasks = []
        for position, (plan, step_index, slice_index) in enumerate(slices):
            steps_needed = self._steps_needed[plan.number]
            steps_needed[slice_index] = max(steps_needed[slice_index], step_index)
            if position in due_positions:
                tasks.append(plan.task(slice_index, steps_needed=step_index + 1))
            else:  # it is only there for the others to be compared with
                tasks.append(plan.task(slice_index, steps_needed=step_index))

        # An output that waits for one of these datasets now waits for all of them.
        datasets = {plan.lane.dataset for plan, _ in members}
        outputs = {path for dataset in datasets for path in self._waiting_outputs[dataset]}
        for dataset in datasets:
            self._waiting_outputs[dataset] |= outputs

        groups = [self._bundle(group, outputs) for group in _in_groups(tasks)]
        key = key_of(
            "shuffle", step.tag(), tasks[-1].compare_keys, sorted(due_positions), len(groups)
        )
        return ComparePlan(key[:NAME_LENGTH], step, groups)

    def _measure_tasks(self, slot: int) -> dict[tuple[str, str], list[SliceTask]]:
        """Return the tasks that are due in a slot, by their slice's folder and their tokenizer.

        Lanes that share a slice do it in one item, so that nothing is worked out twice.
        """
        needs_tokenizer = self._planner.slots[slot].needs_tokenizer
        tasks: dict[tuple[str, str], list[SliceTask]] = {}
        covered = set[tuple[str, str, tuple[str, ...]]]()  # the work that some task does in full
        for plan in self._planner.lanes:
            lane = plan.lane
            step_indices = [i for i, planned in enumerate(lane.steps) if planned.slot == slot]
            if not step_indices:
                continue
            steps = [lane.steps[index] for index in step_indices]
            steps_key = key_of("steps", [(planned.key, planned.selection_key) for planned in steps])
            tokenizer = lane.counter.tokenizer if needs_tokenizer and lane.counter else ""
            compares_before = sum(
                isinstance(planned.step, Compare) and planned.slot < slot for planned in lane.steps
            )
            for slice_index, steps_needed in enumerate(self._steps_needed[plan.number]):
                if not any(self._is_due(plan, slice_index, index) for index in step_indices):
                    continue
                slice_ = plan.slices[slice_index].slice
                self.slices_to_read.setdefault(slice_, self._waiting_outputs[lane.dataset])
                folder = plan.folders[slice_index]
                work = (folder, steps_key, plan.compare_keys(slice_index)[:compares_before])
                if work not in covered:
                    task = plan.task(slice_index, steps_needed)
                    tasks.setdefault((folder, tokenizer), []).append(task)
                if steps_needed > step_indices[-1]:
                    covered.add(work)
        return tasks

    def _measure_bundles(self, slot: int) -> list[TaskBundle]:
        """Return the work that is due in a slot of rewrites and measures."""
        tasks_by_slice = self._measure_tasks(slot)
        # A bundle holds one dataset's slices, so that a fault in them fails no other's outputs.
        slices_by_datasets = defaultdict(list)
        for (_, tokenizer), tasks in tasks_by_slice.items():
            datasets = frozenset(self._planner.lanes[task.lane].lane.dataset for task in tasks)
            slices_by_datasets[datasets, tokenizer].append(tasks)

        bundle_size = ceil(len(tasks_by_slice) / MAX_BUNDLES)
        bundles = []
        for (datasets, _), slices in slices_by_datasets.items():
            outputs = {path for dataset in datasets for path in self._waiting_outputs[dataset]}
            for start in range(0, len(slices), bundle_size):
                bundled = slices[start : start + bundle_size]
                tasks = [task for slice_tasks in bundled for task in slice_tasks]
                bundles.append(self._bundle(tasks, outputs))
        return bundles

    def plan(self) -> StepsPlan:
        # The last Compare comes first, as its work makes the results of earlier ones needed.
        compare_sets = sorted(self._planner.compare_sets, key=lambda each: -each.slot)
        compared: dict[int, list[ComparePlan]] = {}
        names = set[str]()
        for compare_set in compare_sets:
            compare_plan = self._plan_compare(compare_set)
            if compare_plan and compare_plan.name not in names:
                names.add(compare_plan.name)
                compared.setdefault(compare_set.slot, []).append(compare_plan)

        measured = {}
        for number, slot in enumerate(self._planner.slots):
            if not slot.compare and (bundles := self._measure_bundles(number)):
                measured[number] = bundles
        return StepsPlan(
            lanes=[plan.lane for plan in self._planner.lanes],
            slots=self._planner.slots,
            measured=measured,
            compared=compared,
            output_sets=[list(outputs) for outputs in self._output_sets],
        )

    def cached_folders(self) -> dict[str, list[str]]:
        """Return every slice's folder, with the prefixes of the files that are in use there."""
        in_use: dict[str, list[str]] = {}
        for plan in self._planner.lanes:
            files = SliceFiles(self._save_dir, plan.lane, folder="", compare_keys=())
            prefixes = [files.prefix(index) for index in range(len(plan.lane.steps))]
            for folder in plan.folders:
                if folder in in_use:
                    in_use[folder] = sorted({*in_use[folder], *prefixes})
                else:
                    in_use[folder] = prefixes
        return in_use
