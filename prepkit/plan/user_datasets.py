"""A user's own dataset as a plan's input: its files, and its recipe as fitted to the data."""

import dataclasses
import logging
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from prepkit.errors import InputError, RecordError
from prepkit.job.choices import changes_of, output_name, recipe_from_options
from prepkit.job.options import DatasetOptions, given_options
from prepkit.plan.advice import with_advice, with_records_option
from prepkit.plan.dataset_steps import DatasetSteps, step_options
from prepkit.plan.file_options import with_file_options
from prepkit.plan.inputs import DatasetInput, PlanContext
from prepkit.plan.splits import choose_splits, parse_splits, settle_splits
from prepkit.plan.user_files import user_files
from prepkit.recipes.base import Recipe
from prepkit.recipes.reader import FittedRecipe
from prepkit.sources.documents import ReadOptions
from prepkit.sources.fields.kept import kept_columns
from prepkit.sources.fields.lookup import has_column, split_commas
from prepkit.sources.fields.usage import FieldTracker
from prepkit.sources.formats.tables import with_one_class_order
from prepkit.sources.records import Fields, File, Files
from prepkit.sources.sampling import SAMPLED_RECORDS, SlicedData
from prepkit.sources.split_column import SPLIT_COLUMN
from prepkit.sources.split_names import held_out_splits, in_usual_order
from prepkit.steps.base import Step
from prepkit.store.manifest import FieldUsage

log = logging.getLogger("prepkit")

# The fraction of sampled records whose target may equal their input. Data for correcting text has
# many pairs that need no change, but never so many.
_MAX_ECHO_FRACTION = 0.95


def _slice_and_rewrite(
    data: DatasetOptions,
    pinned: Files,
    options: ReadOptions,
    context: PlanContext,
    steps: DatasetSteps,
) -> tuple[SlicedData, list[Step]]:
    """Slice the files and plan their rewrites. Return the data as those leave it, and the steps."""
    files = with_file_options(pinned, data)
    recipe = recipe_from_options(data)
    for column in recipe.class_columns:
        files = with_one_class_order(files, column)
    document = data.document or "line"
    user_options = given_options(data) | {"rebuild": context.rebuild}
    splits = {split: context.slice(files[split], data.limit, document) for split in files}
    sliced = SlicedData(user_options, files, splits, options, context.save_dir, context.mirror)
    return steps.with_rewrites(output_name(data), step_options(data), sliced, recipe)


def _with_kept_columns(
    data: DatasetOptions, sliced: SlicedData
) -> tuple[SlicedData, tuple[str, ...]]:
    """Return the data with its kept columns, and the names that only a step can have."""
    if not data.keep_columns:
        return sliced, ()
    sample = sliced.first_records(everywhere=True)
    if sliced.rewrites:  # a column that they leave out is kept from the record itself
        before_rewrites = dataclasses.replace(
            sliced, rewrites=None, read_options=ReadOptions(skip_bad=True)
        )
        sample += before_rewrites.first_records(everywhere=True)
    data_columns = []
    step_columns = []
    for name in split_commas(data.keep_columns):
        is_in_sample = any(has_column(fields, name) for fields in sample)
        if is_in_sample or not sample or name.endswith(":text"):
            data_columns.append(name)
        else:
            step_columns.append(name)
    options = replace(sliced.read_options, kept=kept_columns(data_columns, sample))
    return dataclasses.replace(sliced, read_options=options), tuple(step_columns)


def _refuse_echoes(recipe: Recipe, sample: list[Fields], split: str) -> None:
    """Raise InputError if nearly every sampled record has a target that equals its input."""
    echoes = []
    for fields in sample:
        with suppress(RecordError):
            if recipe.read(fields):
                echoes.append(recipe.echoes(fields))
    if echoes and sum(echoes) >= _MAX_ECHO_FRACTION * len(echoes):
        raise InputError(
            f"In the {split} split, the first records' targets are the same as their inputs, so a "
            "model would only learn to copy. Name two different columns."
        )


def _fit_recipe(
    data: DatasetOptions, sliced: SlicedData
) -> tuple[FittedRecipe, FieldUsage, list[Fields]]:
    """Fit the recipe to the data. Return it, the fields that it uses, and the first records."""
    fitted = recipe_from_options(data).learn(sliced)
    tracker = FieldTracker(sliced.read_options.roles)
    read = fitted.recipe.accounted(tracker)
    sample = list[Fields]()
    for split, files in sliced.files.items():
        records = sliced.peek(files, read)
        _refuse_echoes(fitted.recipe, records, split)
        sample += records
    return fitted, tracker.reading(), sample


def _in_input_format(file: File, data: DatasetOptions) -> File:
    """Apply --input-format, which is only for files of text."""
    is_text = file.format not in ("parquet", "arrow")
    if is_text and data.input_format:
        return replace(file, format=data.input_format)
    return file


def _trial(
    pinned: Files, context: PlanContext, steps: DatasetSteps
) -> Callable[[DatasetOptions], object]:
    """Return a function that tries other options on the first records of these files.

    It raises InputError unless all of those records are good.
    """

    def try_options(data: DatasetOptions) -> object:
        chosen = choose_splits(pinned, data.splits)
        first_files = {split: [_in_input_format(files[0], data)] for split, files in chosen.items()}
        limited = dataclasses.replace(data, limit=SAMPLED_RECORDS)
        sliced, _ = _slice_and_rewrite(limited, first_files, ReadOptions(), context, steps)
        fitted, field_usage, _ = _fit_recipe(limited, sliced)
        if not field_usage.used:
            raise InputError("There are no records.")
        return fitted

    return try_options


def _find_records_and_splits(
    data: DatasetOptions, pinned: Files, context: PlanContext, steps: DatasetSteps
) -> tuple[DatasetOptions, Files]:
    """Return the options and the files of each split, with --splits applied and taken out.

    The options gain --records where just one place in a JSON document holds usable records.
    """
    without_splits = dataclasses.replace(data, splits=None)
    if len(pinned) == 1:  # it may have a `split` column, so its records must be found first
        records = with_records_option(
            without_splits, pinned, _trial(pinned, context, steps)
        ).records
        pinned = settle_splits(pinned, dataclasses.replace(data, records=records), context)
    else:
        pinned = settle_splits(pinned, data, context)
        records = with_records_option(
            without_splits, pinned, _trial(pinned, context, steps)
        ).records
    return dataclasses.replace(without_splits, records=records), pinned


def _announce_splits(name: str, splits: list[str], held_out: set[str]) -> None:
    if splits != ["train"]:
        trained = ", ".join(split for split in splits if split not in held_out) or "none"
        others = ", ".join(split for split in splits if split in held_out) or "none"
        log.info("%s: splits for training: %s; held out: %s", name, trained, others)


def user_dataset(
    data: DatasetOptions, context: PlanContext, steps: DatasetSteps, download: bool
) -> DatasetInput:
    """Find and slice a user's files, plan their rewrites, and fit the recipe to the records."""
    recipe_from_options(data)  # only to refuse bad options before any download
    new_names = {old_name: name for name, old_name in parse_splits(data.splits)}
    pinned, source, data = user_files(data, context, download=download)
    data, pinned = _find_records_and_splits(data, pinned, context, steps)
    has_split_column = any(files[0].split for files in pinned.values())
    roles = ((SPLIT_COLUMN, "split"),) if has_split_column else ()
    options = ReadOptions(skip_bad=bool(data.skip_bad), other_roles=roles)
    try:
        sliced, rewrites = _slice_and_rewrite(data, pinned, options, context, steps)
        sliced, kept_step_columns = _with_kept_columns(data, sliced)
        fitted, field_usage, sample = _fit_recipe(data, sliced)
    except InputError as error:
        trial = _trial(pinned, context, steps)
        raise with_advice(error, data, pinned, trial, may_choose_splits=not new_names) from None

    splits = {split: sliced.splits[split] for split in in_usual_order(sliced.splits)}
    held_out = held_out_splits(splits)
    _announce_splits(output_name(data), list(sliced.splits), held_out)
    return DatasetInput(
        name=output_name(data),
        source=replace(source, splits=new_names),
        recipe=fitted.recipe,
        seq_len=data.seq_len or fitted.seq_len,
        data=dataclasses.replace(sliced, splits=splits),
        steps=rewrites,
        document=data.document or "line",
        is_task=False,
        synthetic=fitted.synthetic,
        changes=changes_of(data),
        reading=field_usage,
        held_out=held_out,
        sample=sample,
        kept_step_columns=kept_step_columns,
    )
