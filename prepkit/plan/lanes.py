"""The steps of a plan: what is applied to each split, and the names of what it stores."""

from pathlib import Path
from typing import NamedTuple, get_args

from msgspec import Struct

from prepkit.recipes import AnyRecipe
from prepkit.sources.documents import ReadOptions
from prepkit.sources.records import Slice
from prepkit.sources.rewritten import rewrite_receipt
from prepkit.steps import AnyStep
from prepkit.steps.base import ColumnStep, Compare, Rewrite, Role
from prepkit.store.column_files import ColumnFile
from prepkit.store.keys import key_of
from prepkit.store.paths import SaveDir

NAME_LENGTH = 24  # of a key in a file's name


class Slot(Struct, frozen=True, omit_defaults=True):
    """A place in the order of a run's steps. Neighbours with the same needs share one."""

    compare: str = ""  # the tag of the Compare that has it to itself
    gpus: int = 0
    needs_tokenizer: bool = False
    alone: str = ""  # the tag of the measures that have it to themselves


class PlannedStep(Struct, frozen=True, omit_defaults=True):
    """A step of a lane. Its keys hold for every slice, whose own key names its folder."""

    step: AnyStep
    slot: int
    key: str  # of its values
    selection_key: str = ""  # of the documents that it is given, if those are not all
    filters: bool = False  # if not, it is there only for the steps that read its columns
    text_compares: int = 0  # so many of the lane's first Compares decide the text that it is given


class Counter(Struct, frozen=True):
    """What counts a lane's tokens."""

    recipe: AnyRecipe
    tokenizer: str  # a key of Plan.tokenizers


class Lane(Struct, frozen=True, omit_defaults=True):
    """One split of a dataset, or of an earlier output, with its steps in order."""

    dataset: str
    split: str
    role: Role
    reader: AnyRecipe
    options: ReadOptions
    steps: list[PlannedStep]
    counter: Counter | None = None
    is_rewritten: bool = False
    decoder: str | None = None  # a staged tokenizer, if an earlier output's texts come from its ids
    stored_columns: tuple[str, ...] = ()  # those of its steps that its parts hold

    @property
    def precedence(self) -> int:
        """A copy stays where it is surest to be used, so a sampled dataset comes last."""
        is_sampled = any(planned.filters and planned.step.is_sample for planned in self.steps)
        return 2 * get_args(Role).index(self.role) + is_sampled

    @property
    def removers(self) -> list[int]:
        """The places of the steps that take stretches out of its texts."""
        steps = enumerate(planned.step for planned in self.steps)
        return [
            place
            for place, step in steps
            if isinstance(step, ColumnStep) and step.removes_text and self.reader.document_column
        ]

    @property
    def keeps_fields(self) -> bool:
        steps = (planned.step for planned in self.steps)
        return all(step.keeps_fields for step in steps if isinstance(step, Rewrite))

    @property
    def last_rewrite(self) -> int | None:
        rewrites = (
            at for at, planned in enumerate(self.steps) if isinstance(planned.step, Rewrite)
        )
        return max(rewrites, default=None)

    def has_result(self, place: int) -> bool:
        """Return whether a Compare writes columns here. Its documents may only be others' match."""
        steps = [planned.step for planned in self.steps]
        step = steps[place]
        assert isinstance(step, Compare)
        read = {name for other in steps if isinstance(other, ColumnStep) for name in other.reads}
        return step.has_conditions or not read.isdisjoint(step.columns.names or ())

    def provider_of(self, column: str) -> int:
        """Return the place of the step that has a column."""
        return next(
            place
            for place, planned in enumerate(self.steps)
            if isinstance(planned.step, ColumnStep) and column in (planned.step.columns.names or ())
        )


class SliceTask(Struct, frozen=True, array_like=True, gc=False):
    """One slice in one lane."""

    lane: int
    slice: Slice
    weight: int
    folder: str  # of all that is stored for it
    compare_keys: tuple[str, ...] = ()  # for each Compare of its lane: all that it is compared with
    earlier_part: str | None = None  # the folder of the part whose kept documents it stands for
    steps_needed: int = 0  # so many of the lane's first steps must have their results


def documents_name(tag: str, key: str) -> str:
    return f"{tag}-{key[:NAME_LENGTH]}.arrow"


class SliceFiles(NamedTuple):
    """Where a slice's results are."""

    save_dir: SaveDir
    lane: Lane
    folder: str
    compare_keys: tuple[str, ...]

    def prefix(self, place: int) -> str:
        """Return how the files start that hold a step's values, for any selection."""
        planned = self.lane.steps[place]
        return f"{planned.step.tag()}-{planned.key[:NAME_LENGTH]}"

    def prefix_for_text(self, place: int) -> str:
        """Return how those start of them whose step was given the texts that it is given now."""
        if not (compares := self.compare_keys[: self.lane.steps[place].text_compares]):
            return self.prefix(place)
        return f"{self.prefix(place)}-{key_of('text', compares)[:NAME_LENGTH]}"

    def name(self, place: int) -> str:
        planned = self.lane.steps[place]
        if isinstance(planned.step, Rewrite):
            return documents_name(planned.step.tag(), planned.key)
        if not planned.selection_key:
            return f"{self.prefix_for_text(place)}.columns"
        compares = sum(isinstance(other.step, Compare) for other in self.lane.steps[: place + 1])
        given = key_of("given", planned.selection_key, self.compare_keys[:compares])
        return f"{self.prefix_for_text(place)}-{given[:NAME_LENGTH]}.columns"

    def path(self, place: int) -> Path:
        return self.save_dir.slice_folder(self.folder) / self.name(place)

    def is_complete(self, place: int) -> bool:
        if isinstance(self.lane.steps[place].step, Rewrite):
            return rewrite_receipt(self.path(place)) is not None
        return ColumnFile.if_complete(self.path(place)) is not None


class Stored(Struct, frozen=True, array_like=True, gc=False):
    """Where a bundle lies in its run's file of them."""

    offset: int = 0
    size: int = 0


class TaskBundle(Struct, frozen=True, array_like=True, gc=False):
    """Neighbouring slices, as one item of a stage."""

    stored: Stored
    slices: int
    weight: int
    outputs: int  # a place in StepsPlan.output_sets
    label: str


class Comparison(Struct, frozen=True):
    """Slices that one Compare takes together."""

    name: str  # of all that decides the files of its rounds
    step: AnyStep
    groups: list[TaskBundle]


class StepsPlan(Struct, frozen=True):
    lanes: list[Lane] = []
    slots: list[Slot] = []
    measured: dict[int, list[TaskBundle]] = {}  # by slot
    compared: dict[int, list[Comparison]] = {}
    output_sets: list[list[str]] = []
