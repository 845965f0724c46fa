"""A dataset made concrete: its files pinned and sliced, whatever the tokenizer."""

from dataclasses import dataclass, field
from pathlib import Path

from prepkit.errors import InputError
from prepkit.job.options import Job
from prepkit.recipes import AnyRecipe
from prepkit.sources.documents import ReadOptions
from prepkit.sources.pieces import text_bytes_of
from prepkit.sources.records import Fields, File, Piece, SizedSlice, Slice
from prepkit.sources.sampling import SlicedData
from prepkit.sources.slicing import DEFAULT_SLICE_BYTES, slice_files
from prepkit.steps.base import ColumnStep, Options, Role, Step
from prepkit.store.manifest import FieldUsage, SourceInfo
from prepkit.store.paths import SaveDir
from prepkit.tokenize.aliases import TokenizerChanges

_TYPICAL_RECORD_BYTES = 4096


@dataclass(frozen=True)
class DatasetInput:
    """A task or a user's dataset, ready to be planned for any tokenizer."""

    name: str
    source: SourceInfo
    recipe: AnyRecipe
    seq_len: int | None  # None: the recipe's own for each tokenizer
    data: SlicedData
    steps: list[Step] = field(default_factory=list)
    step_options: Options = field(default_factory=dict)
    document: str = "line"
    is_task: bool = True
    synthetic: bool = False
    changes: TokenizerChanges = field(
        default_factory=TokenizerChanges
    )  # what flags change in the tokenizer
    reading: FieldUsage | None = None  # what became of the fields of the first records
    held_out: set[str] = field(default_factory=set)  # by their names; not one that is drawn
    drawn: set[str] = field(default_factory=set)  # from another split, by a step
    sample: list[Fields] = field(default_factory=list)  # the first records of a user's data
    kept_step_columns: tuple[str, ...] = ()  # what --keep-columns names and the data does not have

    def stored_columns(self, split: str) -> tuple[str, ...]:
        """Return the steps' columns that a split's parts must hold."""
        role = self.role_of(split)
        names = list(self.kept_step_columns)
        for step in self.steps:
            if not isinstance(step, ColumnStep):
                continue
            if step.is_always_stored:  # but only in the splits that it applies to
                names = [name for name in names if name not in step.public]
                if step.for_split(split, role):
                    names += step.public
            elif self.recipe.layout == "text" and step.is_stored_in_text and role != "held_out":
                names += step.public
        return tuple(dict.fromkeys(names))

    @property
    def kept_column_names(self) -> list[str]:
        """All that --keep-columns names, be they the data's columns or the steps'."""
        return [*(column.name for column in self.read_options.kept), *self.kept_step_columns]

    @property
    def splits(self) -> dict[str, list[SizedSlice]]:
        return self.data.splits

    @property
    def read_options(self) -> ReadOptions:
        return self.data.read_options

    def role_of(self, split: str) -> Role:
        if split in self.held_out:
            return "held_out"
        return "drawn" if split in self.drawn else "train"


@dataclass(frozen=True)
class PlanContext:
    """Where a job reads and writes, and how finely it slices."""

    save_dir: SaveDir
    mirror: Path | None
    slice_bytes: int
    rebuild: bool = False
    streams: bool = False
    is_dry_run: bool = False  # then nothing is written under the save folder

    @classmethod
    def of(
        cls, job: Job, scratch: Path | None = None, *, is_dry_run: bool = False
    ) -> "PlanContext":
        mirror = Path(job.data_root).expanduser().resolve() if job.data_root else None
        if mirror and not mirror.is_dir() and not (job.synthetic or job.synthetic_fallback):
            raise InputError(
                f"The mirror {mirror} (--data-root, or its default) is not a folder. "
                "Make one with `prepkit fetch`, or use --synthetic."
            )
        slice_bytes = DEFAULT_SLICE_BYTES
        if job.slice_mb:
            slice_bytes = max(int(job.slice_mb * 2**20), 1)
        return cls(
            save_dir=SaveDir(SaveDir.at(job.save_dir).root, scratch),
            mirror=mirror,
            slice_bytes=slice_bytes,
            rebuild=bool(job.rebuild),
            streams=bool(job.stream),
            is_dry_run=is_dry_run,
        )

    def slice(self, files: list[File], limit: int | None, document: str) -> list[SizedSlice]:
        """Divide a split's files into slices. With a `limit`, there is only one."""
        if limit:  # the first N records can be found only by reading from the start
            whole = Slice(tuple(map(Piece, files)), document=document, limit=limit)
            weight = min(sum(map(text_bytes_of, files)), limit * _TYPICAL_RECORD_BYTES)
            return [SizedSlice(whole, weight)]
        return slice_files(files, document, self.slice_bytes)
