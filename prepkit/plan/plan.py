"""A plan: outputs with their inputs pinned and cut into named parts. It is plain JSON."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, field

from prepkit.errors import DamagedError, InputError, explain, is_disk_full
from prepkit.plan.lanes import BundleLocation, StepsPlan
from prepkit.recipes import AnyRecipe
from prepkit.sources.documents import ReadOptions
from prepkit.sources.records import File, Slice
from prepkit.steps import AnyStep
from prepkit.store import older
from prepkit.store.manifest import Description, FieldUsage, Manifest
from prepkit.store.paths import OutputDir, PartDir, SaveDir
from prepkit.store.versioned import FORMAT_VERSION
from prepkit.tokenize.staged import StagedTokenizer


class Failure(Struct, frozen=True):
    """Why some work failed, as a run stores it and status shows it."""

    message: str
    exit_status: int = 1
    cause: str = "error"
    log: str | None = None
    stage: str = ""
    job: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, InputError):
            # Running again makes a damaged file anew, so that does not count as bad input.
            exit_status = 1 if isinstance(error, DamagedError) else 2
            return cls(str(error), exit_status, error.cause)
        if isinstance(error, MemoryError):
            return cls("It ran out of memory.", cause="out of memory")
        return cls(explain(error), cause="disk full" if is_disk_full(error) else "error")


class PartPlan(Struct, frozen=True, omit_defaults=True):
    """One part of a split, and the slice that it is built from."""

    name: str
    slice: Slice
    weight: int  # about how many bytes of text the slice has
    missing: bool  # when the plan was made
    folder: str = ""  # of what steps store for its slice
    compare_keys: tuple[str, ...] = ()  # for each Compare of its lane: all that it is compared with
    earlier: str | None = None  # a part that will do in its place, if the input's hash is the same


class Bundle(Struct, frozen=True, array_like=True, gc=False):
    """Neighbouring parts of a split, as one item."""

    number: int  # among all of the plan's bundles
    parts: int
    weight: int  # about how many bytes of text their slices have
    missing: int  # how many of the parts were missing when the plan was made
    missing_weight: int
    location: BundleLocation = BundleLocation()
    label: str = ""  # if it is a single part


class FileToCut(Struct, frozen=True):
    """A file that the cut stage takes."""

    file: File
    document: str  # the setting of --document
    outputs: list[str]  # the paths of those that read it


class SplitPlan(Struct, frozen=True):
    """One split of an output, with its parts."""

    options: ReadOptions = field(name="selection")
    parts: list[PartPlan] = []  # while it is planned or sealed
    bundles: list[Bundle] = []  # in their place, as a run stores it
    held_out_recipe: AnyRecipe | None = None  # in place of the output's, if it is held out by name
    is_drawn: bool = False
    lane: int | None = None  # if it has steps: an index into StepsPlan.lanes


class OutputPlan(Struct, frozen=True, kw_only=True):
    """One output of a plan, whether it is to be built or is cached."""

    path: str  # under the save folder
    description: Description
    recipe: AnyRecipe
    tokenizer: str  # a key of Plan.tokenizers, or "" for a text output
    splits: dict[str, SplitPlan]
    steps: list[AnyStep] = []  # its dataset's
    pt: bool  # whether it is also written as .pt files
    exports: list[str] = []  # the formats other than Arrow and .pt
    reading: FieldUsage | None = None  # of the first records of a user's own data
    changes_tokenizer: bool = False  # if flags have changed it, the output holds a copy
    reason: str | None  # why it is built; None if it is cached

    @property
    def formats(self) -> frozenset[str]:
        """Every format that it is written in beside Arrow."""
        return frozenset([*self.exports, "pt"] if self.pt else self.exports)

    def is_sealed_by(self, manifest: Manifest | None) -> bool:
        """Return whether a manifest is of this version, with every format that was asked for."""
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
        in_bundles = sum(bundle.missing for bundle in self.bundles)
        return sum(part.missing for part in self.parts) + in_bundles

    @property
    def weight(self) -> int:
        """About how many bytes of text its input has."""
        in_bundles = sum(bundle.weight for bundle in self.bundles)
        return sum(part.weight for part in self.parts) + in_bundles


class RefusedOutput(Struct, frozen=True):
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
    """All that a run is to do."""

    format_version: int = FORMAT_VERSION
    build_version: int = 1  # only code of the same one can carry it out
    root: str  # the save folder
    batch_size: int  # for the loader check
    overwrite: bool
    tokenizers: dict[str, StagedTokenizer]  # by digest
    outputs: list[OutputPlan]
    refused: list[RefusedOutput]
    stages: tuple[str, ...] = older.STAGES
    steps: StepsPlan = StepsPlan()
    command: str = ""
    cuts: list[FileToCut] | None = None  # the files that several bundles read

    @property
    def save_dir(self) -> SaveDir:
        return SaveDir(Path(self.root))

    @property
    def stale(self) -> list[OutputPlan]:
        """The outputs that must be built."""
        return [output for output in self.outputs if output.reason]

    def output_dir(self, output: OutputPlan) -> OutputDir:
        return OutputDir(Path(self.root, output.path))

    def part_dir(self, task: PartTask) -> PartDir:
        return self.output_dir(task.output).part(task.split, task.part.name)

    def missing_parts(self) -> Iterator[PartTask]:
        """Yield the parts that were missing when the plan was made."""
        for output in self.stale:
            for split, planned in output.splits.items():
                for part in planned.parts:
                    if part.missing:
                        yield PartTask(output, split, part)
