"""Which of the steps' results a run must make, in bundles for its stages."""

from collections import defaultdict
from collections.abc import Iterator
from math import ceil, sqrt

from prepkit.kernels.columns import offsets_of
from prepkit.plan.bundles import MAX_BUNDLES, BundleWriter
from prepkit.plan.lanes import Comparison, SliceFiles, SliceTask, StepsPlan, TaskBundle
from prepkit.plan.plan import OutputPlan
from prepkit.plan.step_planner import CompareSet, LanePlan, StepPlanner
from prepkit.sources.records import Slice
from prepkit.steps.base import Compare
from prepkit.store.keys import key_of
from prepkit.store.network import names_in
from prepkit.store.paths import SaveDir


def _in_groups(tasks: list[SliceTask]) -> Iterator[list[SliceTask]]:
    """Yield as many groups as each has slices, of about one weight.

    Every group reads a file of every other, so the files that are opened grow as the slices do.
    """
    count = ceil(sqrt(len(tasks)))
    totals = offsets_of([task.weight + 1 for task in tasks])
    edges = totals.searchsorted([totals[-1] * number / count for number in range(count)]).tolist()
    spans = zip(edges, [*edges[1:], len(tasks)], strict=True)
    return (tasks[start:stop] for start, stop in spans if start < stop)


class StepWork:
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
        self._output_sets: dict[tuple[str, ...], int] = {}
        # For each lane's slices: so many of its first steps must have their results.
        self._needed = [[0] * len(plan.slices) for plan in planner.lanes]
        self._users = defaultdict[str, set[str]](set)  # by dataset: the outputs that wait for it
        self.slices_to_read: dict[Slice, set[str]] = {}  # each with those outputs

        for output in (output for output in outputs if output.reason):
            self._users[output.description.task].add(output.path)
            for split in output.splits.values():
                for index, part in enumerate(split.parts if split.lane is not None else ()):
                    if part.missing:
                        self._needed[split.lane or 0][index] = len(
                            planner.lanes[split.lane or 0].lane.steps
                        )

    def _lacks(self, plan: LanePlan, index: int, place: int) -> bool:
        folder = plan.folders[index]
        if folder not in self._stored_folders:
            return True
        return not SliceFiles(
            self._save_dir, plan.lane, folder, plan.compare_keys(index)
        ).is_complete(place)

    def _bundle(self, tasks: list[SliceTask], outputs: set[str], weight: int) -> TaskBundle:
        lane = self._planner.lanes[tasks[0].lane].lane
        slices = len({task.folder for task in tasks})
        label = f"{lane.dataset} from {tasks[0].slice.describe()}"
        if slices > 1:
            label += f", and {slices - 1} more slices"
        number = self._output_sets.setdefault(tuple(sorted(outputs)), len(self._output_sets))
        return TaskBundle(self._bundles.add(tasks), slices, weight, number, label)

    def _comparison(self, members: list[tuple[LanePlan, int]]) -> Comparison | None:
        step = members[0][0].lane.steps[members[0][1]].step
        assert isinstance(step, Compare)
        slices = [
            (plan, place, index) for plan, place in members for index in range(len(plan.slices))
        ]
        has_result = {plan.number: plan.lane.has_result(place) for plan, place in members}
        missing = {
            at
            for at, (plan, place, index) in enumerate(slices)
            if self._needed[plan.number][index] > place
            and has_result[plan.number]
            and self._lacks(plan, index, place)
        }
        if not missing:
            return None
        if step.looks_only_back:
            slices = slices[: max(missing) + 1]
        outputs = {path for plan, _ in members for path in self._users[plan.lane.dataset]}
        tasks = []
        for at, (plan, place, index) in enumerate(slices):
            self._needed[plan.number][index] = max(self._needed[plan.number][index], place)
            tasks.append(plan.task(index, place + (at in missing)))
        for plan, _ in members:
            self._users[plan.lane.dataset] |= outputs
        groups = [self._bundle(g, outputs, sum(t.weight for t in g)) for g in _in_groups(tasks)]
        name = key_of("shuffle", step.tag(), tasks[-1].compare_keys, sorted(missing), len(groups))
        return Comparison(name[:24], step, groups)

    def _measured(self, slot: int) -> list[TaskBundle]:
        """Lanes that share a slice do it in one item, so that nothing is worked out twice."""
        needs_tokenizer = self._planner.slots[slot].needs_tokenizer
        by_slice: dict[tuple[str, str], list[SliceTask]] = {}
        claimed = set[tuple[str, str, tuple[str, ...]]]()
        for plan in self._planner.lanes:
            places = [at for at, planned in enumerate(plan.lane.steps) if planned.slot == slot]
            steps = [plan.lane.steps[at] for at in places]
            of_lane = key_of("steps", [(planned.key, planned.selection_key) for planned in steps])
            tokenizer = plan.lane.counter.tokenizer if needs_tokenizer and plan.lane.counter else ""
            compares = sum(isinstance(p.step, Compare) and p.slot < slot for p in plan.lane.steps)
            for index, needed in enumerate(self._needed[plan.number] if places else ()):
                if not any(place < needed and self._lacks(plan, index, place) for place in places):
                    continue
                sized = plan.slices[index]
                self.slices_to_read.setdefault(sized.slice, self._users[plan.lane.dataset])
                claim = plan.folders[index], of_lane, plan.compare_keys(index)[:compares]
                if claim not in claimed:
                    tasks = by_slice.setdefault((plan.folders[index], tokenizer), [])
                    tasks.append(plan.task(index, needed))
                if needed > places[-1]:
                    claimed.add(claim)

        # A bundle holds one dataset's slices, so that a fault in them fails no other's outputs.
        by_datasets = defaultdict(list)
        for (_, tokenizer), tasks in by_slice.items():
            datasets = frozenset(self._planner.lanes[task.lane].lane.dataset for task in tasks)
            by_datasets[datasets, tokenizer].append(tasks)
        size = ceil(len(by_slice) / MAX_BUNDLES)
        bundles = []
        for (datasets, _), slices in by_datasets.items():
            outputs = {path for dataset in datasets for path in self._users[dataset]}
            for start in range(0, len(slices), size):
                tasks = [task for of_slice in slices[start : start + size] for task in of_slice]
                bundles.append(self._bundle(tasks, outputs, sum(task.weight for task in tasks)))
        return bundles

    def plan(self) -> StepsPlan:
        compared = defaultdict(list)
        # A later Compare needs the results of an earlier one.
        sets: list[CompareSet] = sorted(self._planner.compare_sets, key=lambda found: -found.slot)
        names = set[str]()
        for slot, members in sets:
            if (comparison := self._comparison(members)) and comparison.name not in names:
                names.add(comparison.name)
                compared[slot].append(comparison)
        slots = self._planner.slots
        measured = {
            number: self._measured(number) for number, slot in enumerate(slots) if not slot.compare
        }
        return StepsPlan(
            lanes=[plan.lane for plan in self._planner.lanes],
            slots=slots,
            measured={slot: bundles for slot, bundles in measured.items() if bundles},
            compared=dict(compared),
            output_sets=list(map(list, self._output_sets)),
        )

    def cached_folders(self) -> dict[str, list[str]]:
        """Return every slice's folder, with how the names of the files in use there start."""
        used = defaultdict[str, list[str]](list)
        for plan in self._planner.lanes:
            files = SliceFiles(self._save_dir, plan.lane, "", ())
            prefixes = list(map(files.prefix, range(len(plan.lane.steps))))
            for folder in plan.folders:
                used[folder] = sorted({*used[folder], *prefixes}) if used[folder] else prefixes
        return used
