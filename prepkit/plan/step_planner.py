"""Laying a job's steps out in lanes, one for each split, and giving every result its key.

A step's key is the same for all of a lane's slices, and a slice's own key names its folder. Only a
Compare has a key for each slice. Where that looks only back, a file that is added at the end leaves
every other key as it was.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import asdict, replace

from prepkit.plan.edits import EditDetector
from prepkit.plan.inputs import DatasetInput
from prepkit.plan.lanes import NAME_LENGTH, Lane, PlannedStep, SliceTask, TokenCounter
from prepkit.plan.slice_keys import freshness_of, rewrite_keys, slice_folder_name, source_key
from prepkit.plan.step_order import (
    columns_read,
    first_slot_for,
    provides_any,
    slots_of,
    steps_for,
    steps_of_split,
)
from prepkit.sources.records import SizedSlice
from prepkit.steps.base import ColumnStep, Compare, Measure, Rewrite, Step
from prepkit.store.keys import key_of

SplitId = tuple[str, str]  # the names of a dataset and of one of its splits


@dataclass
class LanePlan:
    """A lane as it is planned, with what is known of each of its slices."""

    lane: Lane
    slices: list[SizedSlice]
    selection_key: str  # of all in the lane's steps that decides which documents stay
    source_keys: list[str]  # of each slice
    folders: list[str]  # of each slice
    earlier_parts: list[str] = field(default_factory=list)  # in the lane of an earlier output
    # For each Compare, each slice's key as it enters the name of a part. Only a change in what is
    # compared gives a new one.
    part_keys: list[list[str]] = field(default_factory=list)
    # The same for the names of cached files, which also change whenever a slice's folder does.
    cache_keys: list[list[str]] = field(default_factory=list)
    number: int = 0  # among the plan's lanes that have steps

    def compare_keys(self, slice_index: int) -> tuple[str, ...]:
        """Return a slice's key in the cache for each Compare of the lane."""
        return tuple([keys[slice_index] for keys in self.cache_keys])

    def task(self, slice_index: int, steps_needed: int) -> SliceTask:
        sized = self.slices[slice_index]
        return SliceTask(
            lane=self.number,
            slice=sized.slice,
            weight=sized.weight,
            folder=self.folders[slice_index],
            compare_keys=self.compare_keys(slice_index),
            earlier_part=self.earlier_parts[slice_index] if self.earlier_parts else None,
            steps_needed=steps_needed,
        )


class EarlierSplit(NamedTuple):
    """A split of an earlier output, which the job is compared with. Its lane has no steps yet."""

    lane: Lane
    slices: list[SizedSlice]
    parts: list[str]  # their folders, if the slices are those of the output's source
    keys: list[str]  # of each slice


class CompareSet(NamedTuple):
    """The lanes that one Compare takes together."""

    slot: int
    members: list[tuple[LanePlan, int]]  # each lane, with the Compare's index among its steps

    @property
    def step(self) -> Compare:
        plan, step_index = self.members[0]
        step = plan.lane.steps[step_index].step
        assert isinstance(step, Compare)
        return step


def _add_compare_keys(compare_set: CompareSet) -> None:
    """Give each slice its keys for a Compare. Each key rests on that of the slice before it."""
    part_key = ""
    cache_key = ""
    for plan, step_index in compare_set.members:
        planned = plan.lane.steps[step_index]
        lane_key = key_of("lane", planned.key, planned.selection_key, plan.lane.role)
        names = (plan.lane.dataset, plan.lane.split)  # a cached result may mention these
        part_keys = []
        cache_keys = []
        for index, (key, folder) in enumerate(zip(plan.source_keys, plan.folders, strict=True)):
            earlier_compares = [keys[index] for keys in plan.part_keys]
            part_key = key_of(part_key, lane_key, key, earlier_compares)
            cache_key = key_of(cache_key, part_key, folder, names, plan.compare_keys(index))
            cache_key = cache_key[:NAME_LENGTH]
            part_keys.append(part_key)
            cache_keys.append(cache_key)
        plan.part_keys.append(part_keys)
        plan.cache_keys.append(cache_keys)

    if not compare_set.step.looks_only_back:
        # Each result then depends on all the slices, which the last slice's keys stand for.
        for plan, _ in compare_set.members:
            plan.part_keys[-1] = [part_key + key for key in plan.part_keys[-1]]
            plan.cache_keys[-1] = [
                key_of(cache_key, key)[:NAME_LENGTH] for key in plan.cache_keys[-1]
            ]


def _compare_sets(slot: int, plans: list[LanePlan]) -> list[CompareSet]:
    """Group the lanes that have a Compare in this slot: all together, or each on its own."""
    members_by_scope: dict[int | None, list[tuple[LanePlan, int]]] = {}
    for plan in plans:
        for step_index, planned in enumerate(plan.lane.steps):
            if planned.slot == slot and isinstance(planned.step, Compare):
                scope = None if planned.step.spans_datasets else plan.number
                members_by_scope.setdefault(scope, []).append((plan, step_index))
    return [CompareSet(slot, members) for members in members_by_scope.values()]


class StepPlanner:
    """Plans the lanes of a job, and gathers them in `lanes` and `compare_sets`."""

    def __init__(
        self,
        datasets: list[DatasetInput],
        earlier: list[EarlierSplit],
        edits: EditDetector,
        rebuild_salts: dict[str, list[str]],
    ) -> None:
        """`rebuild_salts` has, for each dataset, what --rebuild put into its outputs' names."""
        self._datasets = datasets
        self._earlier = earlier
        self._edits = edits
        self._rebuild_salts = rebuild_salts
        self._keys_and_folders: dict[SplitId, tuple[list[str], list[str]]] = {}
        self._lanes_by_counters: dict[str, dict[SplitId, LanePlan]] = {}
        self.slots = slots_of(datasets)
        self.lanes: list[LanePlan] = []
        self.compare_sets: list[CompareSet] = []

    def _with_steps(self, lane: Lane, steps: list[Step]) -> tuple[Lane, str]:
        """Return the lane with its steps' slots and keys, and the key of its selection."""
        ordered = steps_for(steps, lane.split, lane.role, lane.stored_columns)
        keys_of_rewrites = iter(rewrite_keys(step for step, _ in ordered))
        reader_key = key_of("reader", lane.reader.version, lane.reader, bool(lane.decoder))
        planned: list[PlannedStep] = []
        # These describe the documents as the steps so far leave them.
        documents_key = ""
        selection_key = ""
        documents_slot = 0  # the slot in which their text last changed
        text_compares = 0
        for step, filters in ordered:
            providers = [other for other in planned if provides_any(other.step, columns_read(step))]
            takes_every_document = isinstance(step, Measure) and not (step.is_costly or providers)
            if takes_every_document:  # then it need not wait for the filters before it
                earliest_slot = documents_slot
            else:
                earliest_slot = max((other.slot for other in planned), default=0)
            slot = first_slot_for(step, self.slots, earliest_slot)

            if isinstance(step, Rewrite):
                documents_key = next(keys_of_rewrites)
                selection_key = documents_key
                documents_slot = slot
                planned.append(PlannedStep(step, slot, documents_key))
                continue

            key = step.key(
                documents_key,
                [other.key for other in providers],
                reader_key if isinstance(step, Measure) and step.reads_parts else None,
                lane.counter if step.needs_tokenizer else None,
            )
            selected_key = "" if takes_every_document else key_of("selected", selection_key)
            planned.append(PlannedStep(step, slot, key, selected_key, filters, text_compares))
            if isinstance(step, ColumnStep) and step.removes_text:
                documents_key = key_of("removed", key, selected_key)
                documents_slot = slot
                if isinstance(step, Compare):
                    text_compares = sum(isinstance(other.step, Compare) for other in planned)
            if filters:
                thresholds = [asdict(step)[name] for name in step.thresholds]
                selection_key = key_of("selection", selection_key, key, thresholds)

        counts_tokens = any(step.needs_tokenizer for step, _ in ordered)
        counter = lane.counter if counts_tokens else None
        return replace(lane, steps=planned, counter=counter), selection_key

    def _slice_keys(self, dataset: DatasetInput, split: str) -> tuple[list[str], list[str]]:
        """Return the source key and the folder of each slice. With no steps, a folder is ""."""
        if (dataset.name, split) in self._keys_and_folders:
            return self._keys_and_folders[dataset.name, split]
        slices = [sized.slice for sized in dataset.splits[split]]
        rewrites = rewrite_keys(dataset.steps)
        keys = [source_key(slice_, self._edits.salts(slice_, rewrites)) for slice_ in slices]
        if steps_of_split(dataset, split):
            freshness = freshness_of(dataset.steps)
            rebuild_salts = self._rebuild_salts[dataset.name]
            folders = [
                slice_folder_name(key, slice_, freshness, rebuild_salts)
                for key, slice_ in zip(keys, slices, strict=True)
            ]
        else:
            folders = [""] * len(slices)
        self._keys_and_folders[dataset.name, split] = (keys, folders)
        return keys, folders

    def _lane_of(self, dataset: DatasetInput, split: str, counter: TokenCounter | None) -> LanePlan:
        lane = Lane(
            dataset=dataset.name,
            split=split,
            role=dataset.role_of(split),
            reader=dataset.recipe.as_reader(),
            options=dataset.read_options,
            steps=[],
            counter=counter,
            is_rewritten=bool(rewrite_keys(dataset.steps)),
            stored_columns=dataset.stored_columns(split),
        )
        lane, selection_key = self._with_steps(lane, dataset.steps)
        keys, folders = self._slice_keys(dataset, split)
        return LanePlan(lane, dataset.splits[split], selection_key, keys, folders)

    def _earlier_lanes(self) -> Iterator[LanePlan]:
        """Yield the earlier outputs' lanes, with the steps of the first dataset that names any."""
        steps: list[Step] = []
        for dataset in self._datasets:
            if any(isinstance(step, Compare) and step.earlier_outputs for step in dataset.steps):
                steps = dataset.steps
                break
        for earlier in self._earlier:
            lane, selection_key = self._with_steps(earlier.lane, steps)
            folders = [key[:NAME_LENGTH] for key in earlier.keys]
            yield LanePlan(
                lane, earlier.slices, selection_key, earlier.keys, folders, earlier.parts
            )

    def plan(self, counters: dict[SplitId, TokenCounter]) -> dict[SplitId, LanePlan]:
        """Return the lane of each dataset's split, given how one tokenizer counts their tokens.

        Tokenizers share their lanes where no step counts tokens.
        """
        lanes = {
            (dataset.name, split): self._lane_of(
                dataset, split, counters.get((dataset.name, split))
            )
            for dataset in self._datasets
            for split in dataset.splits
        }
        counters_key = key_of("lanes", [plan.lane.counter for plan in lanes.values()])
        if counters_key in self._lanes_by_counters:
            return self._lanes_by_counters[counters_key]
        self._lanes_by_counters[counters_key] = lanes

        plans = [*self._earlier_lanes(), *lanes.values()]
        plans.sort(key=lambda plan: plan.lane.precedence)
        for plan in plans:
            if plan.lane.steps:
                plan.number = len(self.lanes)
                self.lanes.append(plan)
        for number, slot in enumerate(self.slots):
            if slot.compare:
                for compare_set in _compare_sets(number, plans):
                    _add_compare_keys(compare_set)
                    self.compare_sets.append(compare_set)
        return lanes
