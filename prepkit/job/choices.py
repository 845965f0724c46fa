"""The catalogue of tasks, and which datasets and tokenizers a job means."""

import re
from dataclasses import fields, replace
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from prepkit.declarations import flag
from prepkit.errors import InputError, blaming, unknown
from prepkit.job.job_file import naming_job_file
from prepkit.job.options import (
    DatasetOptions,
    Job,
    check_ranges,
    given_options,
    overlay,
    split_and_path,
)
from prepkit.recipes import OFFERED, OPTIONS, AnyRecipe, recipe_named, recipes_with_option
from prepkit.recipes.base import Recipe
from prepkit.sources.benchmarks.mirror import HubFolder, PublisherDownload
from prepkit.sources.fields.lookup import split_commas
from prepkit.sources.records import Shape, Synthetic
from prepkit.sources.storage.files import COMPRESSIONS, normalise
from prepkit.steps import STEPS
from prepkit.steps.base import Rewrite
from prepkit.store.paths import EXPORT_SUFFIXES, TEXT_FOLDER, folder_name
from prepkit.tokenize.aliases import (
    ALIASES,
    DEFAULT_FOR_ALL,
    TokenizerChanges,
    TokenizerChoice,
    parse_model,
)

DEFAULT_TASKS = ("sst2", "mrpc", "qnli")
DEFAULT_SEQ_LEN = 128


class Task(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One benchmark of the catalogue, as catalogue.toml describes it."""

    output: str  # the name of its output's folder
    summary: str
    source: HubFolder
    original: PublisherDownload
    splits: tuple[str, ...]
    unlabelled: tuple[str, ...] = ()  # the splits that have no labels
    recipe: AnyRecipe
    seq_len: int = DEFAULT_SEQ_LEN
    articles: bool = False  # whether its rows are lines, to be joined into articles
    shards: int | None = None  # of each split, by default. None: all
    subjects: bool = False  # whether --subjects chooses among its records
    records: tuple[int, ...] = ()  # of each split, where the revision is no commit and could move
    synthetic_shape: Shape = "texts"

    def synthetic(self, split: str, limit: int | None) -> Synthetic:
        """Describe the made-up rows that stand in for a split."""
        seed = f"{self.output}-{split}"
        default_rows = 1000 if split == "train" else 200
        rows = limit or default_rows
        recipe = self.recipe
        classes = len(recipe.label_names)
        if self.synthetic_shape != "texts":
            return Synthetic(seed, rows, self.synthetic_shape, classes=classes)
        label = next((name for name in recipe.fields if name not in recipe.text_fields), None)
        labelled = split not in self.unlabelled
        return Synthetic(seed, rows, "texts", tuple(recipe.text_fields), label, classes, labelled)


@cache
def catalogue() -> dict[str, Task]:
    text = resources.files(__package__).joinpath("catalogue.toml").read_bytes()
    return msgspec.toml.decode(text, type=dict[str, Task])


def find_task(name: str) -> Task:
    """Return a task by its name or by its output's, in any case."""
    for key, task in catalogue().items():
        if name.lower() in (key, task.output):
            return task
    raise unknown("task", name, catalogue())


FORMATS = ("arrow", *EXPORT_SUFFIXES)
# Options of recipes that a job gives once, for whichever of its datasets can take them.
_SHARED_OPTIONS = [name for name, option in OPTIONS.items() if option.is_shared]
_TOKEN_OPTIONS = ("add_tokens", "eos_token", "pad_token")
_FOR_ANY_DATASET = (
    *("splits", "seq_len", "limit", "skip_bad", "keep_columns", *_TOKEN_OPTIONS, *_SHARED_OPTIONS),
    *(
        option.name
        for step in STEPS
        if step.is_curation and not issubclass(step, Rewrite)
        for option in step.options
    ),
)
_FOR_ONE_TASK = {"subjects": "mmlu", "c4_shards": "c4"}


def _above_wildcards(pattern: Path) -> Path:
    """Return the folder above a pattern's first wildcard, or a plain path as it is."""
    path = pattern
    for part in (pattern, *pattern.parents):
        if part.exists():
            break
        if re.search(r"[*?\[]", part.name):
            path = part.parent
    return path


def output_name(data: DatasetOptions) -> str:
    """Return --name, or else the name of the first file, folder or dataset."""
    if data.name is not None:
        return folder_name("--name", data.name)
    _, first_path = split_and_path(data.data[0] if data.data else "")
    path = _above_wildcards(Path(data.dataset or normalise(first_path)))
    if path.suffix.lower() in COMPRESSIONS:
        path = path.with_suffix("")
    if data.dataset or path.is_dir():
        return folder_name("--name", path.name)
    return folder_name("--name", path.stem.removesuffix(".warc"))  # as of a .warc.wet file


def recipe_from_options(data: DatasetOptions) -> Recipe:
    """Return the recipe that the options describe, or raise InputError if they do not fit."""
    if data.data and data.dataset:
        raise InputError("Give --data or --dataset, not both.")
    if data.recipe is None:
        raise InputError(
            "Say what to make of your data: --recipe lm or --recipe classify, for instance. "
            f"Choices: {', '.join(OFFERED)}."
        )
    if data.recipe not in OFFERED:
        with blaming("recipe"):
            raise unknown("recipe", data.recipe, OFFERED)
    options = {name: value for name, value in given_options(data).items() if name in OPTIONS}
    for name in options:
        if data.recipe not in recipes_with_option(name):
            with blaming(name):
                raise InputError(
                    f"{flag(name)} goes with --recipe {' or '.join(recipes_with_option(name))}, "
                    f"not {data.recipe}."
                )
    return recipe_named(data.recipe, options)


def changes_of(data: DatasetOptions) -> TokenizerChanges:
    """Return the changes to the tokenizer that a dataset's options ask for."""
    options = given_options(data)
    for name in ("eos_token", "pad_token"):
        if name in options and not options[name].strip():
            raise InputError(f"{flag(name)} cannot be blank.")
    changes = {
        name: options[name] for name in TokenizerChanges.__struct_fields__ if name in options
    }
    changes["add_tokens"] = tuple(split_commas(data.add_tokens))
    return TokenizerChanges(**changes)


def for_tasks(job: Job) -> DatasetOptions:
    """Return those of a job's options that go with the catalogue's tasks too."""
    return DatasetOptions(**{name: getattr(job, name) for name in _FOR_ANY_DATASET})


def output_labels(data: DatasetOptions, models: list[TokenizerChoice]) -> list[str]:
    """Return the folders that hold a dataset's outputs."""
    if data.recipe and not OFFERED[data.recipe].needs_tokenizer:
        return [TEXT_FOLDER]
    return [model.label for model in models]


def _with_job_defaults(job: Job) -> list[DatasetOptions]:
    """Return a job's datasets, with the job's own options as the defaults of those it lists."""
    job_options = overlay(DatasetOptions(), job)
    listed = job.datasets or []
    # The job's own data is a dataset too, unless it is the default of some that name none.
    is_default = any(not (data.data or data.dataset) for data in listed)
    datasets = [job_options] if (job.data or job.dataset) and not is_default else []
    for data in listed:
        defaults = replace(job_options, name=None)
        if data.data or data.dataset:
            defaults = replace(defaults, data=None, dataset=None)
        datasets.append(overlay(defaults, data))
    return datasets


def _refuse_token_options(datasets: list[DatasetOptions]) -> None:
    """Raise InputError for an option about tokens, in a job that makes only text."""
    for name in ("seq_len", *_TOKEN_OPTIONS):
        if any(getattr(data, name) is not None for data in datasets):
            with blaming(name):
                raise InputError(f"{flag(name)} is about tokens, and --recipe text makes none.")


def _shared_options_of(job: Job) -> list[str]:
    return [name for name in _SHARED_OPTIONS if getattr(job, name) is not None]


def _without_options_for_others(data: DatasetOptions, job: Job) -> DatasetOptions:
    """Return a dataset without those of the job's shared options that its recipe does not take."""
    unset: dict[str, Any] = {
        name: None
        for name in _shared_options_of(job)
        if data.recipe not in recipes_with_option(name)
    }
    return replace(data, **unset)


def user_datasets(job: Job, job_file: Path | None = None) -> list[DatasetOptions]:
    """Return the user's own datasets, or raise InputError if their options do not fit."""
    datasets = _with_job_defaults(job)
    has_tasks = job.all or job.tasks
    if not has_tasks and all(data.recipe == "text" for data in datasets):
        _refuse_token_options(datasets)
    if has_tasks or job.datasets:  # a lone dataset must take every option that is given
        datasets = [_without_options_for_others(data, job) for data in datasets]
    for data in datasets:
        if not (data.data or data.dataset):
            raise InputError("Each of a job's [[datasets]] needs `data` or `dataset`.")
        if (data.config or data.revision) and not data.dataset:
            raise InputError("--config and --revision go with --dataset.")
        with naming_job_file(job_file, data):
            check_ranges(data)
            recipe_from_options(data)
    if datasets and job.synthetic:
        raise InputError("--synthetic makes up rows for catalogue tasks, not for your own data.")
    for field in fields(DatasetOptions):
        if not datasets and field.name not in _FOR_ANY_DATASET and getattr(job, field.name):
            raise InputError(f"{flag(field.name)} goes with your own data: --data or --dataset.")
    return datasets


def _require_use_for(name: str, tasks: list[Task], datasets: list[DatasetOptions]) -> None:
    """Raise InputError unless some task or dataset takes a shared option."""
    fitting = {key: t for key, t in catalogue().items() if OPTIONS[name] in t.recipe.options}
    if any(task in tasks for task in fitting.values()):
        return
    if any(getattr(data, name) is not None for data in datasets):
        return
    uses = [f"the task {key}" for key in list(fitting)[:3]]
    uses += [f"--recipe {recipe}" for recipe in recipes_with_option(name)]
    raise InputError(f"{flag(name)} goes with {', or with '.join(uses)}.")


def chosen_tasks(job: Job, datasets: list[DatasetOptions]) -> list[Task]:
    """Return the catalogue's tasks that a job names, or the usual ones if it names no data."""
    names = split_commas(job.tasks)
    if job.all and names:
        raise InputError("Give --all or --tasks, not both.")
    if job.all or names == ["all"]:
        names = list(catalogue())
    elif not names and not datasets:
        names = list(DEFAULT_TASKS)
    tasks = list(dict.fromkeys(map(find_task, names)))
    for option, name in _FOR_ONE_TASK.items():
        if getattr(job, option) is not None and find_task(name) not in tasks:
            raise InputError(f"{flag(option)} goes with the task {name}.")
    for name in _shared_options_of(job):
        _require_use_for(name, tasks, datasets)
    return tasks


def chosen_models(job: Job) -> list[TokenizerChoice]:
    """Return the tokenizers that --models and --tokenizer name, or the default ones."""
    choices = split_commas(job.models)
    if job.tokenizer:
        choices.append(job.tokenizer)
    if not choices:
        choices = list(DEFAULT_FOR_ALL) if job.all else ["bert"]
    models = [parse_model(choice) for choice in choices if choice != "all"]
    if "all" in choices:  # `all,llama=PATH` gives that alias another home
        labels = {model.label for model in models}
        models = [parse_model(alias) for alias in ALIASES if alias not in labels] + models
    models = list(dict.fromkeys(models))
    _require_distinct([model.label for model in models], "Name them: --models A=PATH,B=PATH.")
    return models


def _require_distinct(names: list[str], remedy: str) -> None:
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"Two choices would share the folder {name!r}. {remedy}")


def require_distinct_names(tasks: list[Task], datasets: list[DatasetOptions]) -> None:
    names = [task.output for task in tasks] + list(map(output_name, datasets))
    _require_distinct(names, "Give each dataset its own name.")


def exports(job: Job, is_task: bool) -> set[str]:
    """Return the formats to write beside Arrow. By default that is .pt, for a task alone."""
    formats = split_commas(job.format)
    for name in formats:
        if name not in FORMATS:
            raise unknown("format", name, FORMATS)
    if is_task and not formats:
        return {"pt"}
    return set(formats) - {"arrow"}
