"""Which steps a split gets, in which order, and the slots of a run in which they are done."""

from collections.abc import Iterable
from typing import NamedTuple

from prepkit.errors import InputError
from prepkit.plan.inputs import DatasetInput
from prepkit.plan.lanes import Slot
from prepkit.steps import STEPS
from prepkit.steps.base import ColumnStep, Compare, Role, Step

_CIRCULAR = (
    "An option reads a column that is only known after its own step, as token_count is after "
    "--dedup lines. Give it one of the data's own columns."
)


class SplitStep(NamedTuple):
    """A step as it applies to one split."""

    step: Step
    filters: bool  # whether its conditions apply. If not, it only adds columns or rewrites


def columns_read(step: Step) -> tuple[str, ...]:
    """Return the other steps' columns that a step needs."""
    return step.reads if isinstance(step, ColumnStep) else ()


def provides_any(step: Step, columns: Iterable[str]) -> bool:
    return isinstance(step, ColumnStep) and not set(step.columns.names or ()).isdisjoint(columns)


def _waits_for(step: Step, other: Step) -> bool:
    return isinstance(step, ColumnStep) and provides_any(other, (*step.reads, *step.follows))


def _in_dependency_order(steps: list[SplitStep]) -> list[SplitStep]:
    """Keep the steps' order, but hold each back until those whose columns it needs have come."""
    waiting = list(steps)
    ordered = []
    while waiting:
        for index, candidate in enumerate(waiting):
            if not any(_waits_for(candidate.step, other.step) for other in waiting):
                ordered.append(waiting.pop(index))
                break
        else:
            raise InputError(_CIRCULAR)
    return ordered


def steps_for(
    steps: list[Step], split: str, role: Role, stored_columns: Iterable[str]
) -> list[SplitStep]:
    """Return the steps that a split gets, of its dataset's `steps`, in order.

    A step that leaves the split alone is still included if its columns are stored or read.
    """
    # Each step, with its form for this split: None if it does not apply there.
    pairs = [(step, step.for_split(split, role)) for step in steps]
    needed_columns = set(stored_columns)
    for _, applied in pairs:
        if applied:
            needed_columns.update(columns_read(applied))
    # A step that is included for its columns may need others. No chain is longer than the list.
    for _ in steps:
        for step, applied in pairs:
            if provides_any(step, needed_columns):
                needed_columns.update(columns_read(applied or step))

    included = []
    for step, applied in pairs:
        if applied:
            filters = isinstance(applied, ColumnStep) and applied.has_conditions
            included.append(SplitStep(applied, filters))
        elif provides_any(step, needed_columns):
            included.append(SplitStep(step, filters=False))
    return _in_dependency_order(included)


def steps_of_split(dataset: DatasetInput, split: str) -> list[SplitStep]:
    return steps_for(dataset.steps, split, dataset.role_of(split), dataset.stored_columns(split))


def _slot_for(step: Step) -> Slot:
    """Return the kind of slot that a step needs."""
    if isinstance(step, Compare):
        return Slot(compare=step.tag())
    alone = step.tag() if step.is_alone else ""
    return Slot(gpus=step.resources.gpus, needs_tokenizer=step.needs_tokenizer, alone=alone)


def first_slot_for(step: Step, slots: list[Slot], earliest: int) -> int:
    """Return the number of the first slot that suits a step, from number `earliest` on."""
    slot = _slot_for(step)
    if slot not in slots[earliest:]:
        raise InputError(_CIRCULAR)
    return slots.index(slot, earliest)


def slots_of(datasets: Iterable[DatasetInput]) -> list[Slot]:
    """Return a slot for each Compare, and before and after each, room for measures of any needs.

    A slot that no step takes makes no stage.
    """
    steps = [step for dataset in datasets for step in dataset.steps]
    steps.sort(key=lambda step: STEPS.index(type(step)))
    needed = dict.fromkeys(_slot_for(step) for step in steps)
    ordinary = Slot()

    measure_slots = [ordinary]
    for slot in needed:
        if slot != ordinary and not slot.compare:
            measure_slots += [slot, ordinary]
    # Twice over, as a step that waits for another's column may need them in either order.
    measure_slots *= 2

    slots = list(measure_slots)
    for slot in needed:
        if slot.compare:
            slots += [slot, *measure_slots]
    return slots
