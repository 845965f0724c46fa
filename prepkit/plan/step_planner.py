"""Laying a job's steps out in lanes, and giving every result its key.

A step's key is the same for all of a lane's slices, and a slice's own key names its folder. Only a
Compare has a key for each slice. Where that looks only back, a file that is added at the end leaves
every other key as it was.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import asdict, replace

from prepkit.errors import InputError
from prepkit.plan.edits import Edits, Salts
from prepkit.plan.inputs import Input
from prepkit.plan.lanes import NAME_LENGTH, Counter, Lane, PlannedStep, SliceTask, Slot
from prepkit.sources.records import SizedSlice, Slice
from prepkit.steps import STEPS
from prepkit.steps.base import ColumnStep, Compare, Measure, Rewrite, Role, Step
from prepkit.store.keys import key_of
from prepkit.store.manifest import BUILD_VERSION

_CIRCULAR = (
    "An option reads a column that is only known after its own step, as token_count is after "
    "--dedup lines. Give it one of the data's own columns."
)


def source_key(slice_: Slice, salts: Salts) -> str:
    return key_of("read", BUILD_VERSION, slice_.identity(), salts)


def folder_name(key: str, slice_: Slice, freshness: object, rebuild_salts: Iterable[str]) -> str:
    """Return the name of a slice's folder.

    It also changes with what only *may* mean other records. A part's receipt can tell whether it
    does, but a cached file is simply made again.
    """
    return key_of("folder", key, slice_.change_times(), freshness, list(rebuild_salts))[
        :NAME_LENGTH
    ]


def rewrite_keys(steps: Iterable[Step]) -> list[str]:
    """Return the key of each rewrite's result."""
    keys: list[str] = []
    for step in steps:
        if isinstance(step, Rewrite):
            keys.append(step.key(keys[-1:]))
    return keys


def freshness_of(steps: Iterable[Step]) -> list[str]:
    return [step.freshness for step in steps if isinstance(step, Rewrite)]


def _reads(step: Step) -> tuple[str, ...]:
    return step.reads if isinstance(step, ColumnStep) else ()


def _provides(step: Step, columns: Iterable[str]) -> bool:
    return isinstance(step, ColumnStep) and not set(step.columns.names or ()).isdisjoint(columns)


def _waits_for(step: Step, other: Step) -> bool:
    return isinstance(step, ColumnStep) and _provides(other, (*step.reads, *step.follows))


def steps_for(
    steps: list[Step], split: str, role: Role, stored: Iterable[str] = ()
) -> list[tuple[Step, bool]]:
    """Return a split's steps in order, each with whether its conditions apply.

    They include those that have the `stored` columns.
    """
    applied = [step.for_split(split, role) for step in steps]
    wanted = {*stored, *(column for step in applied if step for column in _reads(step))}
    for _ in steps:  # a step that is only read may read others
        wanted |= {
            column
            for step, own in zip(steps, applied, strict=True)
            if _provides(step, wanted)
            for column in _reads(own or step)
        }
    waiting = [
        (own or step, isinstance(own, ColumnStep) and own.has_conditions)
        for step, own in zip(steps, applied, strict=True)
        if own or _provides(step, wanted)
    ]
    ordered: list[tuple[Step, bool]] = []
    while waiting:  # a step goes as early as the steps that it reads allow
        free = (e for e in waiting if not any(_waits_for(e[0], other) for other, _ in waiting))
        if (ready := next(free, None)) is None:
            raise InputError(_CIRCULAR)
        waiting = [entry for entry in waiting if entry is not ready]
        ordered.append(ready)
    return ordered


def _slot_for(step: Step) -> Slot:
    if isinstance(step, Compare):
        return Slot(compare=step.tag())
    alone = step.tag() if step.is_alone else ""
    return Slot(gpus=step.resources.gpus, needs_tokenizer=step.needs_tokenizer, alone=alone)


def slots_of(datasets: Iterable[Input]) -> list[Slot]:
    """Return a slot for each Compare, and around each, room for measures of any needs.

    A slot that no step takes makes no stage.
    """
    steps = sorted(
        (step for given in datasets for step in given.steps), key=lambda s: STEPS.index(type(s))
    )
    needs = [slot for slot in map(_slot_for, steps) if slot != Slot()]
    around = [Slot()]
    for slot in dict.fromkeys(slot for slot in needs if not slot.compare):
        around += [slot, Slot()]
    slots = around * 2  # a step that waits for another's column may come after it in any order
    for slot in dict.fromkeys(slot for slot in needs if slot.compare):
        slots += [slot, *around * 2]
    return slots


@dataclass
class LanePlan:
    """A lane as it is planned, with what is known of each of its slices."""

    lane: Lane
    slices: list[SizedSlice]
    selection_key: str  # of all in the lane's steps that decides which documents stay
    source_keys: list[str]
    folders: list[str]
    earlier_parts: list[str] = field(default_factory=list)
    # For each Compare, each slice's key: as parts' names take it, and as cached files' do.
    compared: list[list[str]] = field(default_factory=list)
    compared_files: list[list[str]] = field(default_factory=list)
    number: int = 0

    def compare_keys(self, index: int) -> tuple[str, ...]:
        return tuple([keys[index] for keys in self.compared_files])

    def task(self, index: int, steps_needed: int) -> SliceTask:
        part = self.earlier_parts[index] if self.earlier_parts else None
        keys = self.compare_keys(index)
        return SliceTask(
            self.number, *self.slices[index], self.folders[index], keys, part, steps_needed
        )


class EarlierSplit(NamedTuple):
    """A split of an earlier output. Its lane has no steps yet."""

    lane: Lane
    slices: list[SizedSlice]
    parts: list[str]  # their folders
    keys: list[str]


class CompareSet(NamedTuple):
    """The lanes that one Compare takes together, each with that step's place in it."""

    slot: int
    members: list[tuple[LanePlan, int]]


class StepPlanner:
    def __init__(
        self,
        datasets: list[Input],
        earlier: list[EarlierSplit],
        edits: Edits,
        rebuild_salts: dict[str, list[str]],
    ) -> None:
        """`rebuild_salts` are those of each dataset's outputs."""
        self._datasets = datasets
        self._earlier = earlier
        self._edits = edits
        self._rebuild_salts = rebuild_salts
        self._slice_keys: dict[tuple[str, str], tuple[list[str], list[str]]] = {}
        self._planned: dict[str, dict[tuple[str, str], LanePlan]] = {}
        self.slots = slots_of(datasets)
        self.lanes: list[LanePlan] = []
        self.compare_sets: list[CompareSet] = []

    def _with_steps(self, lane: Lane, steps: list[Step]) -> tuple[Lane, str]:
        """Return the lane with its steps' slots and keys, and the key of its selection."""
        ordered = steps_for(steps, lane.split, lane.role, lane.stored_columns)
        keys = iter(rewrite_keys(step for step, _ in ordered))
        reader_key = key_of("reader", lane.reader.version, lane.reader, bool(lane.decoder))
        planned: list[PlannedStep] = []
        documents_key = selection_key = ""
        documents_slot = text_compares = 0
        for step, filters in ordered:
            providers = [other for other in planned if _provides(other.step, _reads(step))]
            takes_all = isinstance(step, Measure) and not (step.is_costly or providers)
            # One that is given every document need not wait for the steps before it.
            earliest = documents_slot if takes_all else max((p.slot for p in planned), default=0)
            if _slot_for(step) not in self.slots[earliest:]:
                raise InputError(_CIRCULAR)
            slot = self.slots.index(_slot_for(step), earliest)
            if isinstance(step, Rewrite):
                documents_key = selection_key = next(keys)
                documents_slot = slot
                planned.append(PlannedStep(step, slot, documents_key))
                continue
            key = step.key(
                documents_key,
                [other.key for other in providers],
                reader_key if isinstance(step, Measure) and step.reads_parts else None,
                lane.counter if step.needs_tokenizer else None,
            )
            given = "" if takes_all else key_of("selected", selection_key)
            planned.append(PlannedStep(step, slot, key, given, filters, text_compares))
            if isinstance(step, ColumnStep) and step.removes_text:
                documents_key = key_of("removed", key, given)
                documents_slot = slot
                if isinstance(step, Compare):
                    text_compares = sum(isinstance(other.step, Compare) for other in planned)
            if filters:
                thresholds = [asdict(step)[name] for name in step.thresholds]
                selection_key = key_of("selection", selection_key, key, thresholds)
        counts = any(step.needs_tokenizer for step, _ in ordered)
        return replace(lane, steps=planned, counter=lane.counter if counts else None), selection_key

    def _keys_of_slices(self, given: Input, split: str) -> tuple[list[str], list[str]]:
        if (given.name, split) not in self._slice_keys:
            slices = [sized.slice for sized in given.splits[split]]
            rewrites = rewrite_keys(given.steps)
            keys = [source_key(slice_, self._edits.salts(slice_, rewrites)) for slice_ in slices]
            freshness = freshness_of(given.steps)
            salts = self._rebuild_salts[given.name]
            has_steps = bool(
                steps_for(given.steps, split, given.role_of(split), given.stored_columns(split))
            )
            folders = [
                folder_name(key, slice_, freshness, salts) if has_steps else ""
                for key, slice_ in zip(keys, slices, strict=True)
            ]
            self._slice_keys[given.name, split] = keys, folders
        return self._slice_keys[given.name, split]

    def _earlier_lanes(self) -> Iterator[LanePlan]:
        comparing = (
            given.steps
            for given in self._datasets
            if any(isinstance(step, Compare) and step.earlier_outputs for step in given.steps)
        )
        steps = next(comparing, [])
        for bare, slices, parts, keys in self._earlier:
            lane, selection_key = self._with_steps(bare, steps)
            yield LanePlan(
                lane, slices, selection_key, keys, [key[:NAME_LENGTH] for key in keys], parts
            )

    def _compare(self, slot: int, members: list[tuple[LanePlan, int]]) -> None:
        step = members[0][0].lane.steps[members[0][1]].step
        assert isinstance(step, Compare)
        stable = fresh = ""
        for plan, place in members:
            planned = plan.lane.steps[place]
            of_lane = key_of("lane", planned.key, planned.selection_key, plan.lane.role)
            names = plan.lane.dataset, plan.lane.split  # by which a result may name a slice
            stable_keys = []
            fresh_keys = []
            for index, (key, folder) in enumerate(zip(plan.source_keys, plan.folders, strict=True)):
                stable = key_of(stable, of_lane, key, [keys[index] for keys in plan.compared])
                fresh = key_of(fresh, stable, folder, names, plan.compare_keys(index))[:NAME_LENGTH]
                stable_keys.append(stable)
                fresh_keys.append(fresh)
            plan.compared.append(stable_keys)
            plan.compared_files.append(fresh_keys)
        if not step.looks_only_back:
            for plan, _ in members:
                plan.compared[-1] = [stable + key for key in plan.compared[-1]]
                plan.compared_files[-1] = [
                    key_of(fresh, key)[:NAME_LENGTH] for key in plan.compared_files[-1]
                ]
        self.compare_sets.append(CompareSet(slot, members))

    def plan(self, counters: dict[tuple[str, str], Counter]) -> dict[tuple[str, str], LanePlan]:
        """Return the lane of each dataset's split, for one tokenizer's ways to count tokens.

        Tokenizers share their lanes where no step counts tokens.
        """
        lanes = {}
        for given in self._datasets:
            for split in given.splits:
                bare = Lane(
                    *(given.name, split, given.role_of(split), given.recipe.as_reader()),
                    *(given.read_options, [], counters.get((given.name, split))),
                    is_rewritten=bool(rewrite_keys(given.steps)),
                    stored_columns=given.stored_columns(split),
                )
                lane, selection_key = self._with_steps(bare, given.steps)
                keys, folders = self._keys_of_slices(given, split)
                lanes[given.name, split] = LanePlan(
                    lane, given.splits[split], selection_key, keys, folders
                )
        variant = key_of("lanes", [plan.lane.counter for plan in lanes.values()])
        if variant in self._planned:
            return self._planned[variant]
        self._planned[variant] = lanes
        ordered = sorted([*self._earlier_lanes(), *lanes.values()], key=lambda p: p.lane.precedence)
        for plan in ordered:
            if plan.lane.steps:
                plan.number = len(self.lanes)
                self.lanes.append(plan)
        for slot in (number for number, slot in enumerate(self.slots) if slot.compare):
            sets: dict[int | None, list[tuple[LanePlan, int]]] = {}
            for plan in ordered:
                for place, planned in enumerate(plan.lane.steps):
                    if planned.slot == slot and isinstance(planned.step, Compare):
                        scope = None if planned.step.spans_datasets else plan.number
                        sets.setdefault(scope, []).append((plan, place))
            for members in sets.values():
                self._compare(slot, members)
        return lanes
