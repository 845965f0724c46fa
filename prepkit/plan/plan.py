"""A plan: outputs with their inputs pinned and cut into named parts. It is plain JSON."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, field

from prepkit.errors import DamagedError, InputError, explain, is_disk_full
from prepkit.plan.lanes import StepsPlan, Stored
from prepkit.recipes import AnyRecipe
from prepkit.sources.documents import ReadOptions
from prepkit.sources.records import File, Slice
from prepkit.steps import AnyStep
from prepkit.store import older
from prepkit.store.manifest import FORMAT_VERSION, Description, FieldUsage, Manifest
from prepkit.store.paths import OutputDir, PartDir, SaveDir
from prepkit.tokenize.staged import StagedTokenizer


class Failure(Struct, frozen=True):
    message: str
    exit_status: int = 1
    cause: str = "error"
    log: str | None = None
    stage: str = ""
    job: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, InputError):
            return cls(str(error), 1 if isinstance(error, DamagedError) else 2, error.cause)
        if isinstance(error, MemoryError):
            return cls("It ran out of memory.", cause="out of memory")
        return cls(explain(error), cause="disk full" if is_disk_full(error) else "error")


class PartPlan(Struct, frozen=True, omit_defaults=True):
    name: str
    slice: Slice
    weight: int
    missing: bool
    folder: str = ""  # of what steps store for its slice
    compare_keys: tuple[str, ...] = ()
    earlier: str | None = None  # a part that will do in its place, if the input's hash is the same


class Bundle(Struct, frozen=True, array_like=True, gc=False):
    """Neighbouring parts of a split, as one item."""

    number: int
    parts: int
    weight: int
    missing: int
    missing_weight: int
    stored: Stored = Stored()
    label: str = ""  # of a single part


class Cutting(Struct, frozen=True):
    """A file that the cut stage takes."""

    file: File
    document: str
    outputs: list[str]


class SplitPlan(Struct, frozen=True):
    options: ReadOptions = field(name="selection")
    parts: list[PartPlan] = []  # while it is planned or sealed
    bundles: list[Bundle] = []  # in their place, as a run stores it
    held_out_recipe: AnyRecipe | None = None  # in place of the output's, if it is held out by name
    is_drawn: bool = False
    lane: int | None = None  # if it has steps


class OutputPlan(Struct, frozen=True, kw_only=True):
    path: str  # under the save folder
    description: Description
    recipe: AnyRecipe
    tokenizer: str  # a key of Plan.tokenizers, but for a text output
    splits: dict[str, SplitPlan]
    steps: list[AnyStep] = []  # its dataset's
    pt: bool
    exports: list[str] = []  # the formats other than Arrow and .pt
    reading: FieldUsage | None = None  # of the first records of a user's own data
    changes_tokenizer: bool = False  # flags have, so the output holds it
    reason: str | None  # why it is built; None if it is cached

    @property
    def formats(self) -> frozenset[str]:
        return frozenset(self.exports + ["pt"] * self.pt)

    def is_sealed_by(self, manifest: Manifest | None) -> bool:
        """Whether a manifest is of this version, with every format that was asked for."""
        if manifest is None or manifest.fingerprint != self.description.fingerprint:
            return False
        has_tokenizer = bool(manifest.tokenizer_files) or not self.changes_tokenizer
        return manifest.formats >= self.formats and has_tokenizer

    @property
    def parts(self) -> list[PartPlan]:
        return [part for split in self.splits.values() for part in split.parts]

    @property
    def bundles(self) -> list[Bundle]:
        return [bundle for split in self.splits.values() for bundle in split.bundles]

    @property
    def part_count(self) -> int:
        return len(self.parts) + sum(bundle.parts for bundle in self.bundles)

    @property
    def missing_count(self) -> int:
        return sum(own.missing for own in self.parts) + sum(own.missing for own in self.bundles)

    @property
    def weight(self) -> int:
        return sum(own.weight for own in self.parts) + sum(own.weight for own in self.bundles)


class Refused(Struct, frozen=True):
    """An output whose source was found at fault while planning."""

    path: str
    model: str
    task: str
    failure: Failure


class PartTask(NamedTuple):
    """One part to build."""

    output: OutputPlan
    split: str
    part: PartPlan

    @property
    def recipe(self) -> AnyRecipe:
        return self.output.splits[self.split].held_out_recipe or self.output.recipe


class Plan(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    build_version: int = 1  # only code of the same one can carry it out
    root: str
    batch_size: int
    overwrite: bool
    tokenizers: dict[str, StagedTokenizer]
    outputs: list[OutputPlan]
    refused: list[Refused]
    stages: tuple[str, ...] = older.STAGES
    steps: StepsPlan = StepsPlan()
    command: str = ""
    cuts: list[Cutting] | None = None  # the files that several bundles read

    @property
    def save_dir(self) -> SaveDir:
        return SaveDir(Path(self.root))

    @property
    def stale(self) -> list[OutputPlan]:
        return [output for output in self.outputs if output.reason]

    def output_dir(self, output: OutputPlan) -> OutputDir:
        return OutputDir(Path(self.root, output.path))

    def part_dir(self, unit: PartTask) -> PartDir:
        return self.output_dir(unit.output).part(unit.split, unit.part.name)

    def missing_parts(self) -> Iterator[PartTask]:
        """The parts that were missing when the plan was made."""
        for output in self.stale:
            for split, planned in output.splits.items():
                yield from (PartTask(output, split, part) for part in planned.parts if part.missing)
