"""From a dataset's options to its steps. Bad ones are refused here, before anything is queued."""

import dataclasses
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from prepkit.declarations import flag
from prepkit.errors import InputError, UnreachableError, blaming, suggest
from prepkit.job.choices import catalogue, find_task
from prepkit.job.options import DatasetOptions, Job, given_options
from prepkit.plan.file_options import with_file_options
from prepkit.plan.inputs import DatasetInput, PlanContext
from prepkit.plan.lanes import documents_name
from prepkit.plan.slice_keys import (
    NO_SALTS,
    freshness_of,
    rewrite_keys,
    slice_folder_name,
    source_key,
)
from prepkit.plan.task_inputs import task_input
from prepkit.plan.user_files import user_files
from prepkit.recipes.base import Recipe
from prepkit.sources.documents import DocumentReader, SourceDocuments
from prepkit.sources.fields.lookup import names_in
from prepkit.sources.records import Piece, Slice
from prepkit.sources.rewritten import RewrittenDocuments, rewrite_receipt, write_rewritten
from prepkit.sources.sampling import Rewrites, SlicedData
from prepkit.sources.slicing import uncut
from prepkit.sources.split_names import held_out_splits, in_usual_order
from prepkit.sources.storage.files import names_hub_dataset
from prepkit.steps import STEP_OPTIONS, STEPS
from prepkit.steps.base import ColumnStep, Options, Rewrite, Step
from prepkit.steps.context import Benchmark, StepContext
from prepkit.steps.opened_files import version_of
from prepkit.store.keys import key_of
from prepkit.store.manifest import DOCUMENT_LAYOUTS


def step_options(data: DatasetOptions) -> Options:
    """Return the options that the user gave for a dataset's steps."""
    return {name: value for name, value in given_options(data).items() if name in STEP_OPTIONS}


def _option_to_blame(kind: type[Step], options: Options) -> str | None:
    """Return the first of a step's options that the user gave, to name in an error."""
    return next((option.name for option in kind.options if option.name in options), None)


def check_steps(options: Options) -> None:
    """Raise InputError for steps' options that no data could make right."""
    for name, value in options.items():
        if value in ("", [], [""]):
            with blaming(name):
                raise InputError(f"{flag(name)} cannot be empty.")
    for kind in STEPS:
        with blaming(_option_to_blame(kind, options)):
            kind.check(options)


def _require_distinct_columns(steps: list[Step]) -> None:
    column_steps = (step for step in steps if isinstance(step, ColumnStep))
    names = Counter(name for step in column_steps for name in step.columns.names or ())
    for name, count in names.most_common():
        if count > 1:
            raise InputError(f"Two steps would have a column {name!r}. Give it another name.")


def _require_kept_columns(dataset: DatasetInput, step_columns: list[str]) -> None:
    """Raise InputError if --keep-columns names a column that neither the data nor a step has."""
    for name in dataset.kept_step_columns:
        if name not in step_columns:
            data_columns = [column for fields in dataset.sample for column in names_in(fields)]
            choices = dict.fromkeys([*data_columns, *step_columns])
            with blaming("keep_columns"):
                raise InputError(
                    f"The data has no column {name!r} for --keep-columns. {suggest(name, choices)}"
                )


@dataclass
class DatasetSteps:
    """Plans the steps of a job's datasets."""

    job: Job
    context: PlanContext
    job_options: list[Options]  # the steps' options of each dataset
    pinned_files: dict[Path, bytes] = field(default_factory=dict)  # for the run to write first
    _job_cache: dict[Any, Any] = field(default_factory=dict)
    _scratch: tempfile.TemporaryDirectory[str] | None = None

    def _find_benchmark(self, name: str) -> Benchmark:
        """Find the test items that --decontaminate names: a task, a path or a Hub dataset."""
        tasks = catalogue()
        if name.lower() in tasks or any(name.lower() == task.output for task in tasks.values()):
            return self._benchmark_from_task(name)
        looks_like_path = any(character in name for character in "/*?.")
        if not (Path(name).expanduser().exists() or looks_like_path):
            raise InputError(f"{name!r} is neither a task nor a file. {suggest(name, tasks)}")
        return self._benchmark_from_files(name)

    def _benchmark_from_task(self, name: str) -> Benchmark:
        try:
            task = task_input(find_task(name), Job(data_root=self.job.data_root), self.context)
        except UnreachableError as error:
            raise InputError(f"Cannot get the test items of {name}. {error}") from None
        held_out_slices = []
        for split, slices in task.splits.items():
            if split in task.held_out:
                held_out_slices += slices
        return Benchmark(uncut(held_out_slices), task.recipe.text_fields)

    def _benchmark_from_files(self, name: str) -> Benchmark:
        """Take the held-out splits of a path or a Hub dataset, or all if none is held out."""
        # The recipe is qa because its reading knows SQuAD's nested files.
        if names_hub_dataset(name):
            repo, _, config = name.partition(":")
            data = DatasetOptions(dataset=repo, config=config or None, recipe="qa")
        else:
            data = DatasetOptions(data=[name], recipe="qa")
        try:
            pinned, _, data = user_files(data, self.context)
        except InputError as error:
            if not data.dataset:
                raise
            raise InputError(
                f"--decontaminate {name} is not a path, so it was taken for a Hub dataset, as "
                f"ORG/NAME or ORG/NAME:CONFIG. {error}"
            ) from None
        files = with_file_options(pinned, data)
        splits = [split for split in files if split in held_out_splits(files)] or list(files)
        slices = [Slice((Piece(file),)) for split in splits for file in files[split]]
        return Benchmark(slices, text_fields=[])

    def _step_context(self, name: str, data: SlicedData, recipe: Recipe) -> StepContext:
        """Return what a step may know of a dataset before the recipe has seen any record."""
        return StepContext(
            has_text=recipe.has_text,
            text_column=recipe.document_column,
            has_offsets=recipe.points_into_text,
            has_linked_rows=recipe.layout == "sentence_pairs",
            dataset=name,
            data=data,
            job_options=self.job_options,
            find_benchmark=self._find_benchmark,
            job_cache=self._job_cache,
            pinned_files=self.pinned_files,
        )

    def _scratch_folder(self) -> Path:
        """Return a temporary folder that lasts as long as this object."""
        if self._scratch is None:
            self._scratch = tempfile.TemporaryDirectory(prefix="prepkit-")
        return Path(self._scratch.name)

    def _read_rewritten(
        self, slice_: Slice, steps: list[Rewrite], skip_bad: bool
    ) -> DocumentReader:
        """Rewrite a whole slice for a scan, into the files that the run will look for."""
        save_dir = self.context.save_dir
        folder_name = slice_folder_name(
            source_key(slice_, NO_SALTS), slice_, freshness_of(steps), rebuild_salts=[]
        )
        folder = save_dir.slice_folder(folder_name)
        cuts = save_dir.cuts
        names = [
            documents_name(step.tag(), key)
            for step, key in zip(steps, rewrite_keys(steps), strict=True)
        ]
        receipt = rewrite_receipt(folder / names[-1])
        opened_files = receipt.source.opened_files if receipt else {}
        is_stale = self.context.rebuild or any(
            version_of(path) != version for path, version in opened_files.items()
        )
        # A stale result must not be read, and a dry run must not write to the save folder.
        if is_stale or (self.context.is_dry_run and not receipt):
            cuts = self._scratch_folder()
            folder = cuts / folder_name
        reader: DocumentReader = SourceDocuments(slice_, None, cuts)
        for step, name in zip(steps, names, strict=True):
            if rewrite_receipt(folder / name) is None:
                write_rewritten(folder / name, reader, step.load(), skip_bad)
            reader = RewrittenDocuments(folder / name, slice_, cuts)
        return reader

    def with_rewrites(
        self, name: str, options: Options, data: SlicedData, recipe: Recipe
    ) -> tuple[SlicedData, list[Step]]:
        """Plan a dataset's rewrites. Return the data as they leave it, and the steps."""
        steps: list[Rewrite] = []
        for kind in STEPS:
            if not issubclass(kind, Rewrite):
                continue
            with blaming(_option_to_blame(kind, options)):
                new_step = kind.plan(options, self._step_context(name, data, recipe))
            if new_step:
                steps = [*steps, new_step]  # a new list, as `data` so far holds on to the old one
                rewrites = Rewrites(
                    [step.load() for step in steps],
                    key_of("rewrites", rewrite_keys(steps), freshness_of(steps)),
                    partial(self._read_rewritten, steps=steps, skip_bad=data.read_options.skip_bad),
                )
                data = dataclasses.replace(data, rewrites=rewrites)
        return data, list(steps)

    def _plan_column_steps(self, dataset: DatasetInput, options: Options) -> list[Step]:
        """Return all of a dataset's steps in order: its rewrites, and those that add columns."""
        reader = dataset.recipe.as_reader()
        context = dataclasses.replace(
            self._step_context(dataset.name, dataset.data, reader),
            sample=dataset.sample,
            parts_of=reader.parts,
            recipe_fields=reader.fields,
            recipe_key=key_of("reader", reader.version, reader),
            may_give_no_row=reader.layout not in (*DOCUMENT_LAYOUTS, "text"),
        )
        steps = list(dataset.steps)
        # A step that can read other steps' columns is planned once those are known.
        for kind in sorted(STEPS, key=lambda kind: kind.sees_step_columns):
            if not issubclass(kind, ColumnStep):
                continue
            with blaming(_option_to_blame(kind, options)):
                new_steps = kind.plan_all(options, context)
            for step in new_steps:
                steps.append(step)
                for name in step.columns.names or ():
                    if name in step.public:
                        context.step_columns[name] = step.columns[name]
        steps.sort(key=lambda step: STEPS.index(type(step)))
        _require_distinct_columns(steps)
        _require_kept_columns(dataset, list(context.step_columns))
        return steps

    def with_steps(self, dataset: DatasetInput, options: Options) -> DatasetInput:
        """Return a dataset with the steps that follow its rewrites, and the splits they draw."""
        steps = self._plan_column_steps(dataset, options)
        drawn_from = {new: source for step in steps for new, source in step.new_splits.items()}
        splits = dict(dataset.splits)
        if drawn_from:
            splits |= {new: dataset.splits[source] for new, source in drawn_from.items()}
            splits = {split: splits[split] for split in in_usual_order(splits)}
        roles = dataset.read_options.other_roles
        for step in steps:
            roles = (*roles, *step.fields_used)
        data = dataclasses.replace(
            dataset.data,
            splits=splits,
            read_options=replace(dataset.read_options, other_roles=roles),
        )
        return dataclasses.replace(
            dataset, data=data, steps=steps, drawn=set(drawn_from), step_options=options
        )
