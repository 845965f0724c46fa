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
from prepkit.job.options import Data, Job, given_options
from prepkit.plan.inputs import Input, PlanContext
from prepkit.plan.lanes import documents_name
from prepkit.plan.step_planner import folder_name, freshness_of, rewrite_keys, source_key
from prepkit.plan.task_inputs import task_input
from prepkit.plan.user_files import user_files, with_reading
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
from prepkit.steps.base import Benchmark, ColumnStep, Options, Rewrite, Step, StepContext
from prepkit.steps.opened_files import version_of
from prepkit.store.keys import key_of
from prepkit.store.manifest import DOCUMENT_LAYOUTS


def step_options(data: Data) -> Options:
    return {name: value for name, value in given_options(data).items() if name in STEP_OPTIONS}


def _first_given(kind: type[Step], options: Options) -> str | None:
    return next((option.name for option in kind.options if option.name in options), None)


def check_steps(options: Options) -> None:
    for name, value in options.items():
        if value in ("", [], [""]):
            with blaming(name):
                raise InputError(f"{flag(name)} cannot be empty.")
    for kind in STEPS:
        with blaming(_first_given(kind, options)):
            kind.check(options)


def _require_distinct_columns(steps: list[Step]) -> None:
    with_columns = (step for step in steps if isinstance(step, ColumnStep))
    names = Counter(name for step in with_columns for name in step.columns.names or ())
    for name, count in names.most_common(1):
        if count > 1:
            raise InputError(f"Two steps would have a column {name!r}. Give it another name.")


@dataclass
class DatasetSteps:
    """Plans the steps of a job's datasets."""

    job: Job
    context: PlanContext
    job_options: list[Options]
    pinned_files: dict[Path, bytes] = field(default_factory=dict)
    _job_cache: dict[Any, Any] = field(default_factory=dict)
    _scratch: tempfile.TemporaryDirectory[str] | None = None

    def _find_benchmark(self, name: str) -> Benchmark:
        tasks = {known for key, task in catalogue().items() for known in (key, task.output)}
        if name.lower() in tasks:
            try:
                task = task_input(find_task(name), Job(data_root=self.job.data_root), self.context)
            except UnreachableError as error:
                raise InputError(f"Cannot get the test items of {name}. {error}") from None
            held_out = [
                sized
                for split in task.splits
                if split in task.held_out
                for sized in task.splits[split]
            ]
            return Benchmark(uncut(held_out), task.recipe.text_fields)
        if not (Path(name).expanduser().exists() or set(name) & set("/*?.")):
            raise InputError(f"{name!r} is no task and no file. {suggest(name, catalogue())}")
        data = Data(data=[name], recipe="qa")  # which knows SQuAD's nested files
        if names_hub_dataset(name):
            dataset, _, config = name.partition(":")
            data = Data(dataset=dataset, config=config or None, recipe="qa")
        try:
            pinned, _, data = user_files(data, self.context)
        except InputError as error:
            if not data.dataset:
                raise
            raise InputError(
                f"--decontaminate {name} is no path, so it was taken for a Hub dataset, as "
                f"ORG/NAME or ORG/NAME:CONFIG. {error}"
            ) from None
        files = with_reading(pinned, data)
        splits = [split for split in files if split in held_out_splits(files)] or list(files)
        return Benchmark([Slice((Piece(file),)) for split in splits for file in files[split]], [])

    def _step_context(
        self, dataset: str, data: SlicedData, recipe: Recipe, **more: Any
    ) -> StepContext:
        return StepContext(
            has_text=recipe.has_text,
            text_column=recipe.document_column,
            has_offsets=recipe.points_into_text,
            has_linked_rows=recipe.layout == "sentence_pairs",
            dataset=dataset,
            data=data,
            job_options=self.job_options,
            find_benchmark=self._find_benchmark,
            job_cache=self._job_cache,
            pinned_files=self.pinned_files,
            **more,
        )

    def _read_rewritten(
        self, slice_: Slice, steps: list[Rewrite], skip_bad: bool
    ) -> DocumentReader:
        """Rewrite a whole slice for a scan, into the files that the run will look for."""
        save_dir = self.context.save_dir
        folder = save_dir.slice_folder(
            folder_name(source_key(slice_, ("", "")), slice_, freshness_of(steps), [])
        )
        names = [
            documents_name(s.tag(), key) for s, key in zip(steps, rewrite_keys(steps), strict=True)
        ]
        receipt = rewrite_receipt(folder / names[-1])
        opened = receipt.source.opened_files if receipt else {}
        is_stale = self.context.rebuild or any(version_of(path) != opened[path] for path in opened)
        cuts = save_dir.cuts
        if is_stale or (self.context.is_dry_run and not receipt):
            self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix="prepkit-")
            cuts = Path(self._scratch.name)
            folder = cuts / folder.name
        reader: DocumentReader = SourceDocuments(slice_, None, cuts)
        for step, name in zip(steps, names, strict=True):
            if rewrite_receipt(folder / name) is None:
                write_rewritten(folder / name, reader, step.load(), skip_bad)
            reader = RewrittenDocuments(folder / name, slice_, cuts)
        return reader

    def with_rewrites(
        self, dataset: str, options: Options, data: SlicedData, recipe: Recipe
    ) -> tuple[SlicedData, list[Step]]:
        """Return the data as its rewrites leave it, and those steps."""
        steps: list[Rewrite] = []
        for kind in STEPS:
            if not issubclass(kind, Rewrite):
                continue
            with blaming(_first_given(kind, options)):
                step = kind.plan(options, self._step_context(dataset, data, recipe))
            if step:
                steps = [*steps, step]
                rewrites = Rewrites(
                    [step.load() for step in steps],
                    key_of("rewrites", rewrite_keys(steps), freshness_of(steps)),
                    partial(self._read_rewritten, steps=steps, skip_bad=data.read_options.skip_bad),
                )
                data = dataclasses.replace(data, rewrites=rewrites)
        return data, list(steps)

    def with_steps(self, given: Input, options: Options) -> Input:
        """Return a dataset with its other steps, and with the splits that they draw."""
        reader = given.recipe.as_reader()
        context = self._step_context(
            given.name,
            given.data,
            reader,
            sample=given.sample,
            parts_of=reader.parts,
            recipe_fields=reader.fields,
            recipe_key=key_of("reader", reader.version, reader),
            may_give_no_row=reader.layout not in (*DOCUMENT_LAYOUTS, "text"),
        )
        steps = list(given.steps)
        for kind in sorted(STEPS, key=lambda kind: kind.sees_step_columns):
            if not issubclass(kind, ColumnStep):
                continue
            with blaming(_first_given(kind, options)):
                planned = kind.plan_all(options, context)
            for step in planned:
                steps.append(step)
                names = [name for name in step.columns.names or () if name in step.public]
                context.step_columns.update({name: step.columns[name] for name in names})
        steps.sort(key=lambda step: STEPS.index(type(step)))
        _require_distinct_columns(steps)
        for name in given.kept_of_steps:
            if name not in context.step_columns:
                known = [n for fields in given.sample for n in names_in(fields)]
                with blaming("keep_columns"):
                    raise InputError(
                        f"The data has no column {name!r} for --keep-columns. "
                        + suggest(name, dict.fromkeys([*known, *context.step_columns]))
                    )

        drawn = {new: source for step in steps for new, source in step.new_splits.items()}
        splits = given.splits | {new: given.splits[source] for new, source in drawn.items()}
        roles = (
            *given.read_options.other_roles,
            *(role for step in steps for role in step.fields_used),
        )
        data = dataclasses.replace(
            given.data,
            splits={split: splits[split] for split in in_usual_order(splits)} if drawn else splits,
            read_options=replace(given.read_options, other_roles=roles),
        )
        return dataclasses.replace(
            given, data=data, steps=steps, drawn=set(drawn), step_options=options
        )
