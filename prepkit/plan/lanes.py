"""The steps of a plan: what is applied to each split, and the names of what it stores.

A *lane* is one split with its steps in order, and a step is known by its index there. A *slot* is a
position in the order of the whole run: the steps of all lanes that share one are done in one stage.
"""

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
    """A position in the order of a run's steps. Neighbours with the same needs share one."""

    compare: str = ""  # the tag of the Compare that has it to itself
    gpus: int = 0
    needs_tokenizer: bool = False
    alone: str = ""  # the tag of the measures that have it to themselves


class PlannedStep(Struct, frozen=True, omit_defaults=True):
    """A step of a lane. Its keys hold for every slice, whose own key names its folder."""

    step: AnyStep
    slot: int  # an index into StepsPlan.slots
    key: str  # of its values
    selection_key: str = ""  # of the documents that it gets, unless it gets all of them
    filters: bool = False  # if not, it is there only for the steps that read its columns
    text_compares: int = 0  # how many of the lane's first Compares decide the text that it gets


class TokenCounter(Struct, frozen=True):
    """The recipe and the tokenizer with which steps count a lane's tokens."""

    recipe: AnyRecipe
    tokenizer: str  # a key of Plan.tokenizers


class Lane(Struct, frozen=True, omit_defaults=True):
    """One split of a dataset, or of an earlier output, with its steps in order."""

    dataset: str
    split: str
    role: Role
    reader: AnyRecipe  # the recipe, with only the options that decide how it reads a record
    options: ReadOptions
    steps: list[PlannedStep]
    counter: TokenCounter | None = None
    is_rewritten: bool = False
    decoder: str | None = None  # a staged tokenizer, if an earlier output's texts come from its ids
    stored_columns: tuple[str, ...] = ()  # the steps' columns that its parts hold

    @property
    def precedence(self) -> int:
        """Its rank among the lanes. Of two duplicates, the one of lower rank stays.

        That should be the one that is surest to be used, so within a role, a sampled lane is last.
        """
        is_sampled = any(planned.filters and planned.step.is_sample for planned in self.steps)
        rank = 2 * get_args(Role).index(self.role)
        return rank + 1 if is_sampled else rank

    @property
    def removers(self) -> list[int]:
        """The indices of the steps that take stretches out of its texts."""
        if not self.reader.document_column:
            return []
        return [
            index
            for index, planned in enumerate(self.steps)
            if isinstance(planned.step, ColumnStep) and planned.step.removes_text
        ]

    @property
    def keeps_fields(self) -> bool:
        """Whether its rewritten documents still have every field of their records."""
        steps = (planned.step for planned in self.steps)
        return all(step.keeps_fields for step in steps if isinstance(step, Rewrite))

    @property
    def last_rewrite(self) -> int | None:
        """The index of its last rewrite, if it has any."""
        indices = (
            index for index, planned in enumerate(self.steps) if isinstance(planned.step, Rewrite)
        )
        return max(indices, default=None)

    def has_result(self, step_index: int) -> bool:
        """Return whether a Compare writes columns for this lane.

        If not, the lane's documents are only there for other lanes to be compared with.
        """
        steps = [planned.step for planned in self.steps]
        compare = steps[step_index]
        assert isinstance(compare, Compare)
        columns_read = {
            name for step in steps if isinstance(step, ColumnStep) for name in step.reads
        }
        return compare.has_conditions or not columns_read.isdisjoint(compare.columns.names or ())

    def provider_of(self, column: str) -> int:
        """Return the index of the step that has a column."""
        return next(
            index
            for index, planned in enumerate(self.steps)
            if isinstance(planned.step, ColumnStep) and column in (planned.step.columns.names or ())
        )


class SliceTask(Struct, frozen=True, array_like=True, gc=False):
    """One slice in one lane."""

    lane: int  # an index into StepsPlan.lanes
    slice: Slice
    weight: int  # about how many bytes of text it has
    folder: str  # of all that is stored for it
    compare_keys: tuple[str, ...] = ()  # for each Compare of its lane: all that it is compared with
    earlier_part: str | None = None  # the folder of the part whose kept documents it stands for
    steps_needed: int = 0  # how many of the lane's first steps must have their results


def documents_name(tag: str, key: str) -> str:
    """Return the name of the file that holds a rewrite's documents."""
    return f"{tag}-{key[:NAME_LENGTH]}.arrow"


class SliceFiles(NamedTuple):
    """The files that hold the results of a lane's steps for one slice.

    A column file is named TAG-KEY[-TEXT][-SELECTION].columns. TEXT is there if a Compare has
    changed the text before the step, and SELECTION if the step gets only the selected documents.
    """

    save_dir: SaveDir
    lane: Lane
    folder: str
    compare_keys: tuple[str, ...]

    def prefix(self, step_index: int) -> str:
        """Return how the names of all of a step's files start."""
        planned = self.lane.steps[step_index]
        return f"{planned.step.tag()}-{planned.key[:NAME_LENGTH]}"

    def prefix_for_text(self, step_index: int) -> str:
        """Return how the names of a step's files start for the present text, in any selection."""
        text_keys = self.compare_keys[: self.lane.steps[step_index].text_compares]
        if not text_keys:
            return self.prefix(step_index)
        return f"{self.prefix(step_index)}-{key_of('text', text_keys)[:NAME_LENGTH]}"

    def name(self, step_index: int) -> str:
        planned = self.lane.steps[step_index]
        if isinstance(planned.step, Rewrite):
            return documents_name(planned.step.tag(), planned.key)
        prefix = self.prefix_for_text(step_index)
        if not planned.selection_key:
            return f"{prefix}.columns"
        steps_so_far = self.lane.steps[: step_index + 1]
        compares = sum(isinstance(other.step, Compare) for other in steps_so_far)
        selection = key_of("given", planned.selection_key, self.compare_keys[:compares])
        return f"{prefix}-{selection[:NAME_LENGTH]}.columns"

    def path(self, step_index: int) -> Path:
        return self.save_dir.slice_folder(self.folder) / self.name(step_index)

    def is_complete(self, step_index: int) -> bool:
        path = self.path(step_index)
        if isinstance(self.lane.steps[step_index].step, Rewrite):
            return rewrite_receipt(path) is not None
        return ColumnFile.if_complete(path) is not None


class BundleLocation(Struct, frozen=True, array_like=True, gc=False):
    """Where a bundle lies in its run's file of bundles, in bytes."""

    offset: int = 0
    size: int = 0


class TaskBundle(Struct, frozen=True, array_like=True, gc=False):
    """The SliceTasks of neighbouring slices, as one item of a stage."""

    location: BundleLocation
    slices: int
    weight: int  # about how many bytes of text they have
    outputs: int  # an index into StepsPlan.output_sets
    label: str


class ComparePlan(Struct, frozen=True):
    """The slices that one Compare takes together, in groups."""

    name: str  # a key of all that decides the files of its rounds
    step: AnyStep
    groups: list[TaskBundle]


class StepsPlan(Struct, frozen=True):
    """The work that a run must do for its steps."""

    lanes: list[Lane] = []
    slots: list[Slot] = []
    measured: dict[int, list[TaskBundle]] = {}  # the rewrites and measures that are due, by slot
    compared: dict[int, list[ComparePlan]] = {}  # the compares that are due, by slot
    output_sets: list[list[str]] = []  # the paths of the outputs that wait for some bundle
