"""A user's own dataset as an Input: its files, and its recipe once that has met the data."""

import dataclasses
import logging
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from prepkit.errors import InputError, RecordError
from prepkit.job.choices import changes_of, output_name, recipe_from_options
from prepkit.job.options import Data, given_options
from prepkit.plan.advice import Files, only_place, with_advice
from prepkit.plan.dataset_steps import DatasetSteps, step_options
from prepkit.plan.inputs import Input, PlanContext
from prepkit.plan.splits import choose_splits, parse_splits, settle_splits
from prepkit.plan.user_files import user_files, with_reading
from prepkit.recipes.base import Recipe
from prepkit.recipes.reader import FittedRecipe
from prepkit.sources.documents import ReadOptions
from prepkit.sources.fields.kept import kept_columns
from prepkit.sources.fields.lookup import has_column, split_commas
from prepkit.sources.fields.usage import FieldTracker
from prepkit.sources.formats.tables import with_one_order
from prepkit.sources.records import Fields, File
from prepkit.sources.sampling import SAMPLED_RECORDS, SlicedData
from prepkit.sources.split_column import SPLIT_COLUMN
from prepkit.sources.split_names import held_out_splits, in_usual_order
from prepkit.steps.base import Step
from prepkit.store.manifest import FieldUsage

log = logging.getLogger("prepkit")

# Of a sample. Data for correcting text has many pairs that need no change, but never so many.
_MAX_ECHO_FRACTION = 0.95


def _sliced(
    data: Data, pinned: Files, options: ReadOptions, places: PlanContext, steps: DatasetSteps
) -> tuple[SlicedData, list[Step]]:
    """Return the data as its rewrites leave it, and those steps."""
    files = with_reading(pinned, data)
    recipe = recipe_from_options(data)
    for column in recipe.class_columns:
        files = with_one_order(files, column)
    document = data.document or "line"
    given = given_options(data) | {"rebuild": places.rebuild}
    splits = {split: places.slice(files[split], data.limit, document) for split in files}
    sliced = SlicedData(given, files, splits, options, places.save_dir, places.mirror)
    return steps.with_rewrites(output_name(data), step_options(data), sliced, recipe)


def _with_kept(data: Data, sliced: SlicedData) -> tuple[SlicedData, tuple[str, ...]]:
    """Return the data with its kept columns, and the names that only a step can have."""
    if not data.keep_columns:
        return sliced, ()
    sample = sliced.first_records(everywhere=True)
    if sliced.rewrites:  # a column that they leave out is kept from the record itself
        lenient = dataclasses.replace(
            sliced, rewrites=None, read_options=ReadOptions(skip_bad=True)
        )
        sample += lenient.first_records(everywhere=True)
    written = split_commas(data.keep_columns)
    of_steps = tuple(
        name
        for name in written
        if sample and not name.endswith(":text") and not any(has_column(f, name) for f in sample)
    )
    kept = kept_columns([name for name in written if name not in of_steps], sample)
    options = replace(sliced.read_options, kept=kept)
    return dataclasses.replace(sliced, read_options=options), of_steps


def _refuse_echoes(recipe: Recipe, sample: list[Fields], split: str) -> None:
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


def _fit_recipe(data: Data, sliced: SlicedData) -> tuple[FittedRecipe, FieldUsage, list[Fields]]:
    """Return the recipe, its reading of the first records, and those records."""
    learned = recipe_from_options(data).learn(sliced)
    ledger = FieldTracker(sliced.read_options.roles)
    read = learned.recipe.accounted(ledger)
    sample = list[Fields]()
    for split, files in sliced.files.items():
        records = sliced.peek(files, read)
        _refuse_echoes(learned.recipe, records, split)
        sample += records
    return learned, ledger.reading(), sample


def _as_format(file: File, data: Data) -> File:
    is_text = file.format not in ("parquet", "arrow")
    return replace(file, format=data.input_format) if is_text and data.input_format else file


def _trial(pinned: Files, places: PlanContext, steps: DatasetSteps) -> Callable[[Data], object]:
    """Reads a few records under other flags, and raises InputError unless all of them are good."""

    def attempt(data: Data) -> object:
        chosen = choose_splits(pinned, data.splits)
        firsts = {split: [_as_format(files[0], data)] for split, files in chosen.items()}
        small = dataclasses.replace(data, limit=SAMPLED_RECORDS)
        learned, reading, _ = _fit_recipe(
            small, _sliced(small, firsts, ReadOptions(), places, steps)[0]
        )
        if not reading.used:
            raise InputError("There are no records.")
        return learned

    return attempt


def _settled(
    data: Data, pinned: Files, places: PlanContext, steps: DatasetSteps
) -> tuple[Data, Files]:
    """Return the options with --records if one place has them, and the files of each split."""
    all_splits = dataclasses.replace(data, splits=None)
    if len(pinned) == 1:  # it may have a `split` column, which takes the records to find
        records = only_place(all_splits, pinned, _trial(pinned, places, steps)).records
        pinned = settle_splits(pinned, dataclasses.replace(data, records=records), places)
    else:
        pinned = settle_splits(pinned, data, places)
        records = only_place(all_splits, pinned, _trial(pinned, places, steps)).records
    return dataclasses.replace(all_splits, records=records), pinned


def _announce_splits(name: str, splits: list[str], held_out: set[str]) -> None:
    if splits != ["train"]:
        trained = ", ".join(split for split in splits if split not in held_out) or "none"
        others = ", ".join(split for split in splits if split in held_out) or "none"
        log.info("%s: splits for training: %s; held out: %s", name, trained, others)


def user_dataset(data: Data, places: PlanContext, steps: DatasetSteps, download: bool) -> Input:
    recipe_from_options(data)  # before any download
    renamed = {source: name for name, source in parse_splits(data.splits)}
    pinned, source, data = user_files(data, places, download=download)
    data, pinned = _settled(data, pinned, places, steps)
    has_split_column = any(files[0].split for files in pinned.values())
    roles = ((SPLIT_COLUMN, "split"),) if has_split_column else ()
    options = ReadOptions(bool(data.skip_bad), other_roles=roles)
    try:
        sliced, rewrites = _sliced(data, pinned, options, places, steps)
        sliced, kept_of_steps = _with_kept(data, sliced)
        learned, reading, sample = _fit_recipe(data, sliced)
    except InputError as error:
        attempt = _trial(pinned, places, steps)
        raise with_advice(error, data, pinned, attempt, may_choose_splits=not renamed) from None

    splits = {split: sliced.splits[split] for split in in_usual_order(sliced.splits)}
    held_out = held_out_splits(splits)
    _announce_splits(output_name(data), list(sliced.splits), held_out)
    return Input(
        output_name(data),
        replace(source, splits=renamed),
        learned.recipe,
        data.seq_len or learned.seq_len,
        dataclasses.replace(sliced, splits=splits),
        rewrites,
        document=data.document or "line",
        is_task=False,
        synthetic=learned.synthetic,
        changes=changes_of(data),
        reading=reading,
        held_out=held_out,
        sample=sample,
        kept_of_steps=kept_of_steps,
    )
