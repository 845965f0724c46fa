"""What every step is, and its three kinds.

A Rewrite changes documents. A Measure and a Compare add columns, and their conditions on those
columns choose the documents that stay. A step's fields are its parameters.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict

from prepkit.declarations import Option
from prepkit.errors import RecordError
from prepkit.kernels.columns import Array
from prepkit.sources.documents import Documents, bad_record
from prepkit.sources.fields.usage import Roles
from prepkit.sources.parts import DocumentPart, prose_of
from prepkit.sources.rewritten import Rewriter
from prepkit.steps.context import StepContext
from prepkit.steps.groups import SliceGroup
from prepkit.store.column_files import Notes
from prepkit.store.keys import key_of
from prepkit.store.manifest import BenchmarkInfo, Description, SplitInfo

Options = dict[str, Any]  # the step options that the user gave, by name
# What a split is to the steps, in the order in which documents are compared: part of an earlier
# output; held out by its name; drawn from another split; or trained on.
Role = Literal["earlier", "held_out", "drawn", "train"]

# Two reasons that drop nothing. Later steps skip such a document.
OTHER_SPLIT = "(other split)"  # it is not of this split at all
LEFT_TO_RECIPE = "(left to the recipe)"  # it gives no row, and the recipe will say why


class Resources(NamedTuple):
    """What each worker of a step or a stage needs."""

    megabytes: int = 1024
    gpus: int = 0
    may_use_gpus: bool = False  # it needs none, and gets those that the user asks for


class Condition(NamedTuple):
    """The documents that a step drops for one reason, and what `prepkit dropped` says of them."""

    reason: str
    fails: Array  # True for each document to drop
    # One explanation for all, or a function from some rows to an explanation for each.
    because: str | Callable[[Array], list[str]] = ""
    values: Array | None = None  # what was measured, to show before `because`
    # For a duplicate: its original's position in the slice that `because` names.
    original_positions: Array | None = None
    is_quoted: bool = True  # whether an excerpt of the text helps to understand it
    applies_to_all: bool = False  # also to the documents that have no value, whose rows are zero


class StepReport(NamedTuple):
    """What a step tells the user about one output, and adds to its manifest."""

    warnings: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
    benchmarks: tuple[tuple[str, BenchmarkInfo], ...] = ()
    originals: tuple[tuple[str, int], ...] = ()  # the copies dropped, by where their originals are
    scores: tuple[tuple[str, dict[str, int]], ...] = ()  # each one's histogram


class Step(Struct, frozen=True, kw_only=True, tag_field="step"):
    """The base of all steps. Its tag, version and fields make the key of what it stores.

    So a field's name is part of that key, and a new name makes users' results be computed again.
    """

    version: ClassVar[int] = 1  # raise it when the same input gives another result
    options: ClassVar[tuple[Option, ...]] = ()
    # Whether --help lists it under curation. The catalogue's tasks take only such steps' options,
    # and no Rewrite's.
    is_curation: ClassVar[bool] = True
    rules: ClassVar[dict[str, str]] = {}  # each reason that it drops for, with that reason's rule
    thresholds: ClassVar[tuple[str, ...]] = ()  # the fields that only its conditions use
    not_in_key: ClassVar[tuple[str, ...]] = ()  # the fields that change no result
    # Whether it keeps a random subset. Datasets that are kept whole then come first as originals.
    is_sample: ClassVar[bool] = False
    sees_step_columns: ClassVar[bool] = False  # if so, it is planned after all the others
    needs_tokenizer: ClassVar[bool] = False
    is_alone: ClassVar[bool] = False  # whether it needs a stage with no other kind of step
    megabytes_per_second: ClassVar[float] = 20  # a cautious guess, which sizes Slurm requests

    @classmethod
    def tag(cls) -> str:
        """Return the name under which plans, keys and files know this kind of step."""
        return str(cls.__struct_config__.tag)

    @classmethod
    def check(cls, options: Options) -> None:
        """Raise InputError for options that no data could make right."""

    @classmethod
    def reads_pages(cls, options: Options) -> bool:
        """Return whether, with these options, the HTML files in a data folder are read too."""
        return False

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        """Return the step for a dataset, or None if it is not asked for.

        By default, it is asked for by any of its options, which are its fields.
        """
        names = [option.name for option in cls.options if option.name in options]
        if not names:
            return None
        return cls(**{name: options[name] for name in names})

    @classmethod
    def plan_all(cls, options: Options, context: StepContext) -> list[Self]:
        """Return a dataset's steps of this kind, of which most kinds have at most one."""
        step = cls.plan(options, context)
        return [step] if step else []

    @property
    def label_in_receipts(self) -> str:
        """The name under which a part's receipt holds this step's findings."""
        return self.tag()

    def for_split(self, split: str, role: Role) -> Self | None:
        """Return the step as it applies to a split, or None if it leaves the split whole.

        Its columns are still measured there if another step reads them.
        """
        return self if role in ("drawn", "train") else None

    def require_fit(self, output: Path, row_length: int | None) -> None:
        """Raise InputError if the step does not suit an output whose rows end at `row_length`."""

    @property
    def resources(self) -> Resources:
        return Resources()

    @property
    def fields_used(self) -> Roles:
        """The fields of a record that the step reads, each with what it uses that field for."""
        return ()

    @property
    def new_splits(self) -> dict[str, str]:
        """The splits that it draws, each with the one that it is drawn from."""
        return {}

    def parameters(self) -> object:
        """Return the settings that decide what the step stores, which go into its key."""
        left_out = (*self.thresholds, *self.not_in_key)
        return {name: value for name, value in asdict(self).items() if name not in left_out}

    def key(self, *inputs: object) -> str:
        """Return the key of the step's result, given the keys of its inputs."""
        return key_of(self.tag(), self.version, self.parameters(), *inputs)

    def describe(self, description: Description) -> Description:
        """Return an output's description, with what the step knows beyond the user's options."""
        return description

    @classmethod
    def loss(cls, old: Description, new: Description) -> str | None:
        """Say what would be lost if a new version of an output replaced the old, if anything."""
        return None

    def report(self, findings: list[Any], splits: dict[str, SplitInfo]) -> StepReport:
        """Sum up an output, from each part's `findings`. Raise InputError if it is unsound."""
        return StepReport()


class Rewrite(Step, frozen=True, kw_only=True):
    """Documents in, documents out. It may drop or split them, and its result is stored."""

    @property
    def keeps_fields(self) -> bool:
        """Whether its documents have every field that a later reader may want of their records."""
        return False

    def for_split(self, split: str, role: Role) -> Self | None:
        return None if role == "earlier" else self

    @property
    def freshness(self) -> str:
        """A digest of the outside files that it read for the first records, if it reads any."""
        return ""

    def load(self) -> Rewriter:
        """Return the function that rewrites each record in a worker."""
        raise NotImplementedError


class ColumnStep(Step, frozen=True, kw_only=True):
    """A step that adds columns, with a row for each document."""

    public: ClassVar[tuple[str, ...]] = ()  # the columns that --where sees, and text outputs hold
    is_always_stored: ClassVar[bool] = False  # whether every output holds its public columns
    is_stored_in_text: ClassVar[bool] = False  # whether a text output holds them unasked

    @property
    def removes_text(self) -> bool:
        """Whether it stores spans of text, which are taken out for later steps and the recipe."""
        return False

    @property
    def columns(self) -> np.dtype[Any]:
        """The names and types of the step's columns. No other step may use those names."""
        raise NotImplementedError

    @property
    def reads(self) -> tuple[str, ...]:
        """The other steps' columns that it needs."""
        return ()

    @property
    def follows(self) -> tuple[str, ...]:
        """The columns whose steps must come before it, though it reads none of them."""
        return ()

    @property
    def has_conditions(self) -> bool:
        """Whether it may drop documents."""
        return True

    def conditions(self, columns: Array, notes: Notes) -> Iterable[Condition]:
        """Say which of a slice's documents to drop. The first condition that one fails counts."""
        return ()

    def findings(self, columns: Array, notes: Notes, reached: Array) -> Any:
        """Return what `report` needs to know of a part, as JSON's types.

        `reached` marks the documents that no earlier step has dropped.
        """
        return None


@dataclass(frozen=True)
class MeasureBatch:
    """The documents that a Measure is given."""

    documents: Documents
    parts: list[list[DocumentPart]]  # of each document, if the step reads them
    # For each column that the step reads: its values, and True for each document that has one.
    columns: dict[str, tuple[Array, Array]]
    notes: Notes  # stored with the slice's columns, unless the step is costly
    skip_bad: bool
    # Gives each document's tokens in all, and those of its shortest and longest side.
    count_tokens: Callable[[Documents], Array]
    # Rows of which a document may have any number, such as spans to remove. Stored as `notes` are.
    details: list[Array] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.documents)

    @cached_property
    def texts(self) -> list[str]:
        """The prose of each document, with its parts joined."""
        return list(map(prose_of, self.parts))

    def refuse(self, index: int, error: RecordError) -> None:
        """Raise the error with a document's file and line, unless --skip-bad was given."""
        bad_record(self.documents.records[index], error, skip_bad=self.skip_bad)


class Measure(ColumnStep, frozen=True, kw_only=True):
    """Documents in, columns out, row for row."""

    reads_parts: ClassVar[bool] = True  # then it gets no document that is blank or bad
    # A costly one gets only the documents that are still selected and have no value yet.
    is_costly: ClassVar[bool] = False

    def measure(self, batch: MeasureBatch) -> Array:
        """Return a row of `columns` for each document."""
        raise NotImplementedError


class Compare(ColumnStep, frozen=True, kw_only=True):
    """All slices' columns in, columns out for each slice, in rounds over groups of slices."""

    rounds: ClassVar[tuple[str, ...]]  # the last one writes the columns
    spans_datasets: ClassVar[bool] = False  # if not, each split is compared with itself alone

    @property
    def looks_only_back(self) -> bool:
        """Whether a slice's result depends on no later slice."""
        return False

    @property
    def earlier_outputs(self) -> tuple[str, ...]:
        """The outputs whose documents come before the job's own."""
        return ()

    @property
    def is_lenient(self) -> bool:
        """Whether earlier outputs' texts will do even if decoding changes case or spacing."""
        return False

    def compare(self, round_name: str, group: SliceGroup) -> None:
        """Do one group's work in one round."""
        raise NotImplementedError
