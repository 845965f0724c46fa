"""What every step is, and its three kinds.

A Rewrite changes documents. A Measure and a Compare add columns, and their conditions on those
columns choose the documents that stay. A step's fields are its parameters.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict

from prepkit.declarations import Option, flag
from prepkit.errors import InputError, RecordError
from prepkit.kernels.columns import Array
from prepkit.sources.documents import Documents, bad_record
from prepkit.sources.fields.usage import Roles
from prepkit.sources.parts import Part, prose_of
from prepkit.sources.records import Fields, Slice
from prepkit.sources.rewritten import Rewriter
from prepkit.sources.sampling import SlicedData
from prepkit.store.column_files import ColumnFile, ColumnWriter, Notes
from prepkit.store.keys import key_of
from prepkit.store.manifest import BenchmarkInfo, Description, SplitInfo
from prepkit.store.spill import Spill

Options = dict[str, Any]  # those that were given, by name
# What a split is to the steps, in the order in which documents are compared: part of an earlier
# output; held out by its name; drawn from another split; or trained on.
Role = Literal["earlier", "held_out", "drawn", "train"]

# Two reasons that drop nothing. Later steps pass such a document by.
OTHER_SPLIT = "(other split)"  # it is not of this split at all
LEFT_TO_RECIPE = "(left to the recipe)"  # it gives no row, and the recipe will say why


class Resources(NamedTuple):
    """What each worker of a step or a stage needs."""

    megabytes: int = 1024
    gpus: int = 0
    may_use_gpus: bool = False  # it needs none, and gets those that the user asks for


class Benchmark(NamedTuple):
    """Test items, as planning has found them for a name that the user gave."""

    slices: list[Slice]
    text_fields: list[str]  # those of a task. None are known of a user's files


@dataclass(frozen=True, kw_only=True)
class StepContext:
    """What a step may know and do as it is planned for one dataset, on the head node."""

    dataset: str
    data: SlicedData
    job_options: list[Options]  # of each of the job's datasets
    find_benchmark: Callable[[str], Benchmark]
    job_cache: dict[Any, Any]  # for what the job's datasets need work out only once
    pinned_files: dict[Path, bytes]  # a step adds those that the run must write before it starts
    has_text: bool
    text_column: str | None  # the column that is all of a document, if its recipe has one
    has_offsets: bool  # whether the recipe's labels point into its text
    has_linked_rows: bool  # whether a row counts on where others lie
    # A rewrite is planned before the recipe has met the data, and knows none of the rest.
    sample: list[Fields] = field(default_factory=list)
    parts_of: Callable[[Fields], list[Part]] = lambda _: []
    recipe_fields: list[str] = field(default_factory=list)
    recipe_key: str = ""
    may_give_no_row: bool = False  # whether the recipe can drop a document that has text
    step_columns: dict[str, np.dtype[Any]] = field(default_factory=dict)  # the public ones

    def require_text(self, option: str) -> None:
        if not self.has_text:
            raise InputError(f"{flag(option)} judges text, and {self.dataset} holds only ids.")

    def require_documents(self, written: str) -> None:
        if not self.text_column:
            raise InputError(
                f"{written} removes lines from plain documents, so it goes with the recipes lm, "
                f"clm, mlm, span and text. {self.dataset} has another."
            )


class Condition(NamedTuple):
    """Which documents fail for one reason."""

    reason: str
    fails: Array
    because: str | Callable[[Array], list[str]] = ""  # for all, or for the rows that it is given
    values: Array | None = None  # what was measured, to show before `because`
    places: Array | None = None  # for a copy: its original's position, in the Cause `because`
    is_quoted: bool = True  # whether an excerpt of the text helps to understand it
    applies_to_all: bool = False  # also to the documents that have no value, whose rows are zero


class Report(NamedTuple):
    """What the makers of an output are told of a step."""

    warnings: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
    benchmarks: tuple[tuple[str, BenchmarkInfo], ...] = ()
    originals: tuple[tuple[str, int], ...] = ()  # the copies dropped, by where their originals are
    scores: tuple[tuple[str, dict[str, int]], ...] = ()  # each one's histogram


class Step(Struct, frozen=True, kw_only=True, tag_field="step"):
    version: ClassVar[int] = 1  # raise it when the same input gives another result
    options: ClassVar[tuple[Option, ...]] = ()
    is_curation: ClassVar[bool] = True  # if not, or if it rewrites, tasks do not take it
    rules: ClassVar[dict[str, str]] = {}  # each of its reasons, with the rule that has it
    thresholds: ClassVar[tuple[str, ...]] = ()  # the fields that only its conditions use
    not_in_key: ClassVar[tuple[str, ...]] = ()  # the fields that decide nothing
    is_sample: ClassVar[bool] = False  # it draws at random, so its dataset yields to whole ones
    sees_step_columns: ClassVar[bool] = False  # so it is planned after all the others
    needs_tokenizer: ClassVar[bool] = False
    is_alone: ClassVar[bool] = False  # it shares its stage with no other kind of step
    megabytes_per_second: ClassVar[float] = 20  # a cautious guess, which sizes requests

    @classmethod
    def tag(cls) -> str:
        return str(cls.__struct_config__.tag)

    @classmethod
    def check(cls, options: Options) -> None:
        """Raise InputError for options that no data could make right."""

    @classmethod
    def reads_pages(cls, options: Options) -> bool:
        """Return whether these options make data of a folder's HTML files."""
        return False

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        """Return the step for a dataset, or None if it is not asked for.

        By default, it is asked for by any of its options, which are its fields.
        """
        given = {
            option.name: options[option.name] for option in cls.options if option.name in options
        }
        return cls(**given) if given else None

    @classmethod
    def plan_all(cls, options: Options, context: StepContext) -> list[Self]:
        """Return a dataset's steps of this kind, of which most kinds have at most one."""
        return [step] if (step := cls.plan(options, context)) else []

    @property
    def label_in_receipts(self) -> str:
        return self.tag()

    def for_split(self, split: str, role: Role) -> Self | None:
        """Return the step as it applies to a split, or None if it leaves the split whole.

        Its columns are still measured there if another step reads them.
        """
        return self if role in ("drawn", "train") else None

    def require_fit(self, output: Path, row_length: int | None) -> None:
        """Raise InputError if it makes no sense for an output, whose rows may have a limit."""

    @property
    def resources(self) -> Resources:
        return Resources()

    @property
    def fields_used(self) -> Roles:
        """The records' fields that it reads beside the recipe's, and as what."""
        return ()

    @property
    def new_splits(self) -> dict[str, str]:
        """The splits that it draws, each with the one that it is drawn from."""
        return {}

    def parameters(self) -> object:
        """Return all of its own that decides what it stores."""
        left_out = (*self.thresholds, *self.not_in_key)
        return {name: value for name, value in asdict(self).items() if name not in left_out}

    def key(self, *inputs: object) -> str:
        return key_of(self.tag(), self.version, self.parameters(), *inputs)

    def describe(self, description: Description) -> Description:
        """Return an output's description, with whatever the given options do not say."""
        return description

    @classmethod
    def loss(cls, old: Description, new: Description) -> str | None:
        """Say what would be lost if one version of an output took the place of another."""
        return None

    def report(self, findings: list[Any], splits: dict[str, SplitInfo]) -> Report:
        """Sum up an output, from each part's `findings`. Raise InputError if it is unsound."""
        return Report()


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
        """What may change its result, and is known only for the first records."""
        return ""

    def load(self) -> Rewriter:
        raise NotImplementedError


class ColumnStep(Step, frozen=True, kw_only=True):
    """A step that adds columns, with a row for each document."""

    public: ClassVar[tuple[str, ...]] = ()  # the columns that --where sees, and text outputs hold
    is_always_stored: ClassVar[bool] = False  # every output holds them
    is_stored_in_text: ClassVar[bool] = False  # it is worked out for a text output, unasked

    @property
    def removes_text(self) -> bool:
        """Whether its details are stretches that later steps and the recipe do not get to see."""
        return False

    @property
    def columns(self) -> np.dtype[Any]:
        """Their names, which no other step uses, and their types."""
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
        return True

    def conditions(self, columns: Array, notes: Notes) -> Iterable[Condition]:
        return ()

    def findings(self, columns: Array, notes: Notes, reached: Array) -> Any:
        """Return what `report` needs to know of a part, as JSON's types.

        `reached` marks the documents that no earlier step has dropped.
        """
        return None


@dataclass(frozen=True)
class Batch:
    """The documents that a Measure is given."""

    documents: Documents
    parts: list[list[Part]]  # of each document, if the step reads them
    columns: dict[str, tuple[Array, Array]]  # those that it reads, and where they have a value
    notes: Notes  # stored with the slice's columns, unless the step is costly
    skip_bad: bool
    # Gives each document's tokens in all, and those of its shortest and longest side.
    count_tokens: Callable[[Documents], Array]
    details: list[Array] = field(default_factory=list)  # stored too, unless the step is costly

    def __len__(self) -> int:
        return len(self.documents)

    @cached_property
    def texts(self) -> list[str]:
        return list(map(prose_of, self.parts))

    def refuse(self, index: int, error: RecordError) -> None:
        """Stop at a bad document, unless such are skipped."""
        bad_record(self.documents.records[index], error, skip_bad=self.skip_bad)


class Measure(ColumnStep, frozen=True, kw_only=True):
    """Documents in, columns out, row for row."""

    reads_parts: ClassVar[bool] = True  # then it gets no document that is blank or bad
    # A costly one gets only the documents that are still selected and have no value yet.
    is_costly: ClassVar[bool] = False

    def measure(self, batch: Batch) -> Array:
        """Return a row of `columns` for each document."""
        raise NotImplementedError


class ComparedSlice(Protocol):
    """One slice of a group."""

    step: Any  # as it applies to the slice's split
    dataset: str
    role: Role
    precedence: int  # of its split: a copy stays where that is lowest
    needs_result: bool

    def __len__(self) -> int: ...

    def selected(self, *names: str) -> Iterator[tuple[Array, dict[str, Array]]]:
        """Yield, in batches, the rows that are still selected and have these columns' values."""

    def all_selected(self, *names: str) -> tuple[Array, dict[str, Array]]:
        """Return those batches as one."""

    def values(self, name: str) -> Array:
        """Return all the values that a column has, also those of documents that are dropped."""

    def details(self, name: str, dtype: np.dtype[Any]) -> Array:
        """Return the details of the step that has a column."""

    def source_hash(self) -> int:
        """Return 32 bits that only slices with the same records and the same role share."""

    def cause(self) -> str:
        """Return how a dropped copy names this slice."""

    def write(self, rows: Array, columns: Array, notes: Notes, *details: Array) -> None:
        """Store the step's columns. The slice's other rows get no value."""


class Group(Protocol):
    """A run of neighbouring slices in a round of a Compare. Groups talk through files alone.

    What a group sends or publishes in one round, any group can read in the later ones.
    """

    number: int
    count: int  # of groups. It sizes the work, and must never change a result
    memory: dict[Any, Any]  # what this process's earlier groups of the round left, to save work

    def slices(self) -> Iterator[ComparedSlice]: ...

    def publish(self, name: str, dtype: np.dtype[Any]) -> AbstractContextManager[ColumnWriter]: ...

    def published(self, name: str, group: int) -> ColumnFile: ...

    def send(self, name: str, dtype: np.dtype[Any]) -> AbstractContextManager[Spill]:
        """Open a shuffle, whose buckets are the groups that the rows go to."""

    def received(self, name: str) -> tuple[int, Iterator[Array]]:
        """Return the number of rows sent to this group, and the rows, in their senders' order."""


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
        """Whether their documents may come with other case or spacing than they had."""
        return False

    def compare(self, round_name: str, group: Group) -> None:
        raise NotImplementedError
