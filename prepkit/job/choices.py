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
from prepkit.job.job_file import naming
from prepkit.job.options import Data, Job, check_ranges, given_options, overlay, split_and_path
from prepkit.recipes import OFFERED, OPTIONS, AnyRecipe, recipe_named, takers
from prepkit.recipes.base import Recipe
from prepkit.sources.benchmarks.mirror import HubFolder, Original
from prepkit.sources.fields.lookup import split_commas
from prepkit.sources.records import Shape, Synthetic
from prepkit.sources.storage.files import COMPRESSIONS, normalise
from prepkit.steps import STEPS
from prepkit.steps.base import Rewrite
from prepkit.store.paths import EXPORT_SUFFIXES, TEXT_FOLDER, folder_name
from prepkit.tokenize.aliases import ALIASES, DEFAULT_FOR_ALL, Changes, Model, parse_model

DEFAULT_TASKS = ("sst2", "mrpc", "qnli")
DEFAULT_SEQ_LEN = 128


class Task(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    output: str
    summary: str
    source: HubFolder
    original: Original
    splits: tuple[str, ...]
    unlabelled: tuple[str, ...] = ()
    recipe: AnyRecipe
    seq_len: int = DEFAULT_SEQ_LEN
    articles: bool = False
    shards: int | None = None
    subjects: bool = False
    records: tuple[int, ...] = ()  # of each split, where the revision is no commit and could move
    synthetic_shape: Shape = "texts"

    def synthetic(self, split: str, limit: int | None) -> Synthetic:
        seed, rows = f"{self.output}-{split}", limit or (1000 if split == "train" else 200)
        recipe, classes = self.recipe, len(self.recipe.label_names)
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
    """A task by its name or by its output's, in any case."""
    for key, task in catalogue().items():
        if name.lower() in (key, task.output):
            return task
    raise unknown("task", name, catalogue())


FORMATS = ("arrow", *EXPORT_SUFFIXES)
_SHARED = [name for name, option in OPTIONS.items() if option.is_shared]
_TOKEN_OPTIONS = ("add_tokens", "eos_token", "pad_token")
_FOR_ANY_DATASET = (
    *("splits", "seq_len", "limit", "skip_bad", "keep_columns", *_TOKEN_OPTIONS, *_SHARED),
    *(
        option.name
        for kind in STEPS
        if kind.is_curation and not issubclass(kind, Rewrite)
        for option in kind.options
    ),
)
_FOR_ONE_TASK = {"subjects": "mmlu", "c4_shards": "c4"}


def output_name(data: Data) -> str:
    """`--name`, else the name of the first file, folder or dataset."""
    if data.name is not None:
        return folder_name("--name", data.name)
    first = data.dataset or normalise(split_and_path((data.data or [""])[0])[1])
    path = Path(first)
    for part in (path, *path.parents):  # the folder above a pattern's first wildcard
        if part.exists():
            break
        path = part.parent if re.search(r"[*?\[]", part.name) else path
    path = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    stem = path.stem.removesuffix(".warc")  # of a .warc.wet file
    return folder_name("--name", path.name if data.dataset or path.is_dir() else stem)


def recipe_from_options(data: Data) -> Recipe:
    """The recipe that the options describe, or InputError if they do not fit together."""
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
    given = {name: value for name, value in given_options(data).items() if name in OPTIONS}
    for name in given:
        if data.recipe not in takers(name):
            with blaming(name):
                raise InputError(
                    f"{flag(name)} goes with --recipe {' or '.join(takers(name))}, "
                    f"not {data.recipe}."
                )
    return recipe_named(data.recipe, given)


def changes_of(data: Data) -> Changes:
    given = given_options(data)
    if blank := [name for name in _TOKEN_OPTIONS[1:] if not given.get(name, "a").strip()]:
        raise InputError(f"{flag(blank[0])} cannot be blank.")
    named = {name: given[name] for name in Changes.__struct_fields__ if name in given}
    named["add_tokens"] = tuple(split_commas(data.add_tokens))
    return Changes(**named)


def for_tasks(job: Job) -> Data:
    """Return those of a job's options that go with the catalogue's tasks too."""
    return Data(**{name: getattr(job, name) for name in _FOR_ANY_DATASET})


def output_labels(data: Data, models: list[Model]) -> list[str]:
    """Return the folders that hold a dataset's outputs."""
    if data.recipe and not OFFERED[data.recipe].needs_tokenizer:
        return [TEXT_FOLDER]
    return [model.label for model in models]


def user_datasets(job: Job, job_file: Path | None = None) -> list[Data]:
    """Return the user's datasets. The job's own options are the defaults of those that it lists."""
    shared = overlay(Data(), job)
    listed = job.datasets or []
    # The job's own data is a dataset too, unless it is the default of some that name none.
    is_default = any(not (data.data or data.dataset) for data in listed)
    datasets = [shared] if (job.data or job.dataset) and not is_default else []
    for data in listed:
        has_source = data.data or data.dataset
        defaults = replace(shared, data=None, dataset=None) if has_source else shared
        datasets.append(overlay(replace(defaults, name=None), data))
    if datasets and not (job.all or job.tasks) and all(data.recipe == "text" for data in datasets):
        for name in ("seq_len", *_TOKEN_OPTIONS):
            if any(getattr(data, name) is not None for data in datasets):
                with blaming(name):
                    raise InputError(f"{flag(name)} is about tokens, and --recipe text makes none.")
    for name in filter(given_options(job).__contains__, _SHARED):
        unset: dict[str, Any] = {name: None}
        if job.all or job.tasks or job.datasets:  # else it is refused as for another recipe
            datasets = [d if d.recipe in takers(name) else replace(d, **unset) for d in datasets]
    for data in datasets:
        if not (data.data or data.dataset):
            raise InputError("Each of a job's [[datasets]] needs `data` or `dataset`.")
        if (data.config or data.revision) and not data.dataset:
            raise InputError("--config and --revision go with --dataset.")
        with naming(job_file, data):
            check_ranges(data)
            recipe_from_options(data)
    if datasets and job.synthetic:
        raise InputError("--synthetic makes up rows for catalogue tasks, not for your own data.")
    for field in fields(Data):
        if not datasets and field.name not in _FOR_ANY_DATASET and getattr(job, field.name):
            raise InputError(f"{flag(field.name)} goes with your own data: --data or --dataset.")
    return datasets


def chosen_tasks(job: Job, datasets: list[Data]) -> list[Task]:
    names = split_commas(job.tasks)
    if job.all and names:
        raise InputError("Give --all or --tasks, not both.")
    if job.all or names == ["all"]:
        names = list(catalogue())
    tasks = list(dict.fromkeys(map(find_task, names or ([] if datasets else DEFAULT_TASKS))))
    for option, name in _FOR_ONE_TASK.items():
        if getattr(job, option) is not None and find_task(name) not in tasks:
            raise InputError(f"{flag(option)} goes with the task {name}.")
    for name in filter(given_options(job).__contains__, _SHARED):
        fitting = {key: t for key, t in catalogue().items() if OPTIONS[name] in t.recipe.options}
        if not any(t in tasks for t in fitting.values()) and not any(
            getattr(d, name) is not None for d in datasets
        ):
            ways = [
                *(f"the task {key}" for key in list(fitting)[:3]),
                *(f"--recipe {r}" for r in takers(name)),
            ]
            raise InputError(f"{flag(name)} goes with {', or with '.join(ways)}.")
    return tasks


def chosen_models(job: Job) -> list[Model]:
    choices = split_commas(job.models) + ([job.tokenizer] if job.tokenizer else [])
    named = [parse_model(choice) for choice in choices if choice != "all"]
    if "all" in choices:  # `all,llama=PATH` gives that alias another home
        rest = [alias for alias in ALIASES if alias not in (model.label for model in named)]
        named = [*map(parse_model, rest), *named]
    models = list(
        dict.fromkeys(named or map(parse_model, DEFAULT_FOR_ALL if job.all else ["bert"]))
    )
    _require_distinct([model.label for model in models], "Name them: --models A=PATH,B=PATH.")
    return models


def _require_distinct(names: list[str], remedy: str) -> None:
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"Two choices would share the folder {name!r}. {remedy}")


def require_distinct_names(tasks: list[Task], datasets: list[Data]) -> None:
    names = [task.output for task in tasks] + list(map(output_name, datasets))
    _require_distinct(names, "Give each dataset its own name.")


def exports(job: Job, is_task: bool) -> set[str]:
    formats = split_commas(job.format)
    for name in formats:
        if name not in FORMATS:
            raise unknown("format", name, FORMATS)
    return set(formats or ["pt"] * is_task) - {"arrow"}
