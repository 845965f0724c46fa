"""What a user asks for. The same fields are flags, job file keys and Python arguments.

None means "not given", so that flags can be laid over a job file. The docstrings are the help.
"""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields, make_dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from cyclopts import Group, Parameter

from prepkit.declarations import Option, flag
from prepkit.errors import InputError, UsageError, blaming
from prepkit.recipes import OFFERED, OPTIONS, recipes_with_option
from prepkit.sources.records import Format
from prepkit.steps import STEPS
from prepkit.store.manifest import MAX_SEQ_LEN

T = TypeVar("T", "DatasetOptions", "Job", "Slurm")
C = TypeVar("C")


def _json_object(_: type, tokens: Any) -> dict[str, Any]:
    try:
        return dict(json.loads(tokens[0].value))
    except (ValueError, TypeError):  # the parser's own message would repeat the secret
        raise UsageError('--storage-options takes a JSON object, such as {"anon": true}.') from None


JSON_OBJECT = Parameter(converter=_json_object, n_tokens=1, accepts_keys=False)


_USUAL = Group("What most runs need", sort_key=0)
_SLURM = Group("Slurm", sort_key=1)
_FINDING = Group("Finding the data", sort_key=2)
_READING = Group("Reading files", sort_key=3)
_MAKING = Group("Making rows", sort_key=4)
_CURATING = Group("Curating", sort_key=5)
_TOKENIZER = Group("The tokenizer", sort_key=6)
_TASKS = Group("Benchmark tasks", sort_key=7)
_OUTPUTS = Group("Outputs, the cache and checks", sort_key=8)
# The help's sections, in order.
GROUPS = [_USUAL, _SLURM, _FINDING, _READING, _MAKING, _CURATING, _TOKENIZER, _TASKS, _OUTPUTS]

_USUAL_OPTIONS = {
    *("data", "dataset", "recipe", "name", "text_column", "seq_len", "limit"),
    *("all", "tasks", "models", "save_dir", "format"),
}
_MAX_NUMBER = 2**53  # above this, a float skips whole numbers


def _in_section(name: str, hint: Any, section: Group) -> Any:
    """Return an option's type, with the section of the help that lists it."""
    return Annotated[hint, Parameter(group=_USUAL if name in _USUAL_OPTIONS else section)]


def _help_section(section: Group) -> Callable[[type[C]], type[C]]:
    """Return a decorator that puts the options of a class into a section of the help."""

    def decorate(cls: type[C]) -> type[C]:
        hints = cls.__annotations__
        cls.__annotations__ = {name: _in_section(name, hints[name], section) for name in hints}
        return cls

    return decorate


def _at_least(least: float | None) -> Any:
    """Return a dataclass field with a lower bound, which `check_ranges` enforces."""
    return field(default=None, metadata={"least": least})


def _recipe_field(option: Option) -> tuple[str, Any, Any]:
    """Return the name, the type and the default of the field for an option of recipes."""
    with_it = recipes_with_option(option.name)
    without_it = [name for name in OFFERED if name not in with_it]
    help_text = option.help
    if len(with_it) <= len(without_it):
        help_text += f" For {', '.join(with_it)}."
    elif without_it:
        help_text += f" Not for {', '.join(without_it)}."
    parameter = Parameter(help=help_text)
    hint = _in_section(option.name, Annotated[option.kind | None, parameter], _MAKING)
    return option.name, hint, _at_least(option.least)


def _step_field(option: Option, section: Group) -> tuple[str, Any, Any]:
    """Return the name, the type and the default of the field for an option of a step."""
    parameter = Parameter(help=option.help, consume_multiple=option.takes_many or None)
    hint = _in_section(option.name, Annotated[option.kind | None, parameter], section)
    return option.name, hint, _at_least(option.least)


# Recipes and steps declare their own options, so these two classes are made from those.
if TYPE_CHECKING:

    class _RecipeFlags: ...

    class _StepFlags: ...

else:
    _RecipeFlags = make_dataclass(
        "_RecipeFlags", map(_recipe_field, OPTIONS.values()), frozen=True, kw_only=True
    )
    _StepFlags = make_dataclass(
        "_StepFlags",
        [
            _step_field(option, _CURATING if step.is_curation else _MAKING)
            for step in STEPS
            for option in step.options
        ],
        frozen=True,
        kw_only=True,
    )


@dataclass(frozen=True, kw_only=True)
@_help_section(_FINDING)
class _SourceFlags:
    data: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None
    """Your files, as [SPLIT=]PATH: files, folders, globs or URLs. Their names may say a split."""
    dataset: str | None = None
    """Any Hub dataset, as ORG/NAME."""
    config: str | None = None
    """The config of --dataset."""
    revision: str | None = None
    """The branch, tag or commit of --dataset."""
    splits: list[str] | None = None
    """Prepare only these splits, or rename them, as train=train_sft,validation=test_sft."""
    recipe: str | None = None
    """What to make of your data, such as lm, classify or sft. `prepkit list` shows them all."""
    name: str | None = None
    """The output's folder. Default: the data's own name."""


@dataclass(frozen=True, kw_only=True)
@_help_section(_READING)
class _FileFlags:
    input_format: Format | None = None
    """The files' format. Default: by their extension."""
    records: str | None = None
    """Where the records are: a path in a JSON document, such as a.b, or a workbook's sheets."""
    document: Literal["line", "paragraph", "file"] | None = None
    """What a document is in plain text. Default: line."""
    encoding: str | None = None
    """The text files' encoding, such as cp1252 or utf-16. Default: UTF-8."""
    delimiter: str | None = None
    """What separates the fields of a CSV file, such as ";" or tab. Default: by its header."""
    quoting: Literal["csv", "none"] | None = None
    """Whether quotes enclose the fields of a CSV or TSV file, or are plain text."""
    quote_char: str | None = None
    """The character that encloses the fields of a CSV or TSV file. Default: the double quote."""
    columns: list[str] | None = None
    """The names of the columns, as A,B,C, for CoNLL, a table with no header, or JSON lists."""
    skip_lines: int | None = _at_least(0)
    """Lines above the header of a table, such as a title."""
    skip_bad: bool | None = None
    """Go on past malformed records, and count and list them."""


@dataclass(frozen=True, kw_only=True)
@_help_section(_MAKING)
class _RowFlags:
    seq_len: int | None = _at_least(2)
    """Tokens in a row. Default: that of the task or recipe, as `prepkit list` shows."""
    limit: int | None = _at_least(1)
    """Take only the first N records of each split."""
    keep_columns: list[str] | None = None
    """Columns to store beside the ids, as A,B, such as an id, a score or a list of numbers."""


@dataclass(frozen=True, kw_only=True)
@_help_section(_TOKENIZER)
class _TokenFlags:
    add_tokens: list[str] | None = None
    """Tokens to add to the tokenizer, as A,B. Those shaped like <a> or [a] become special."""
    eos_token: str | None = None
    """The tokenizer's end token, which is added if it is new."""
    pad_token: str | None = None
    """The tokenizer's padding token, which is added if it is new."""


@dataclass(frozen=True, kw_only=True)
class DatasetOptions(_TokenFlags, _RowFlags, _FileFlags, _StepFlags, _RecipeFlags, _SourceFlags):
    """One dataset of the user's own."""


@dataclass(frozen=True, kw_only=True)
@_help_section(_TASKS)
class _TaskFlags:
    all: bool | None = None
    """Every task, by default with bert, roberta, t5 and gpt2."""
    tasks: list[str] | None = None
    """Tasks from `prepkit list`, as A,B. Default: sst2,mrpc,qnli."""
    subjects: list[str] | None = None
    """MMLU's subjects, as A,B. Default: all."""
    c4_shards: int | None = _at_least(1)
    """Shards of each split of C4. Default: 1."""
    synthetic: bool | None = None
    """Make up the tasks' rows; the aliases then need no network."""
    synthetic_fallback: bool | None = None
    """Make up rows only for tasks that cannot be reached."""


@dataclass(frozen=True, kw_only=True)
@_help_section(_TOKENIZER)
class _ModelFlags:
    models: list[str] | None = None
    """Aliases, Hub names or folders, as A,B or NAME=PATH, or "all". Default: bert."""
    tokenizer: str | None = None
    """One tokenizer: an alias, a Hub name or a folder."""


@dataclass(frozen=True, kw_only=True)
@_help_section(_FINDING)
class _FetchingFlags:
    data_root: str | None = None
    """A mirror to read in place of the Hub. Default: $PREPKIT_DATA_ROOT."""
    storage_options: Annotated[dict[str, Any] | None, JSON_OBJECT] = field(default=None, repr=False)
    """fsspec's options for URLs, as JSON. They are written to no file."""
    download: bool | None = None
    """Copy URLs to the save folder first, for nodes with no network."""
    stream: bool | None = None
    """Have the jobs read --dataset from the Hub themselves, and keep no copy of it."""


@dataclass(frozen=True, kw_only=True)
@_help_section(_OUTPUTS)
class Job(_FetchingFlags, _ModelFlags, _TaskFlags, DatasetOptions):
    """Datasets × tokenizers, and where the outputs go."""

    save_dir: str | None = None
    """Where the outputs go. Default: ./prepared_benchmark_data."""
    format: list[str] | None = None
    """arrow, and any of pt, parquet and megatron. Default: arrow,pt for tasks, else arrow."""
    batch_size: int | None = _at_least(1)
    """Rows in a batch of the loader check. Default: 16."""
    slice_mb: float | None = _at_least(1e-6)
    """Megabytes of text in a part. Default: 32."""
    verify_inputs: bool | None = None
    """Read cached inputs again, on a file system whose change times do not show an edit."""
    rebuild: bool | None = None
    """Build the outputs again, though nothing that prepkit can see has changed."""
    overwrite: bool | None = None
    """Allow replacing an output by a subset, synthetic rows, or another source or tokenizer."""
    test: bool | None = None
    """Print the loader check of the outputs at the end."""
    datasets: Annotated[list[DatasetOptions] | None, Parameter(parse=False)] = None


@dataclass(frozen=True, kw_only=True)
@_help_section(_SLURM)
class Slurm:
    """What to ask the scheduler for."""

    partition: str | None = None
    """Where the jobs run."""
    check_partition: str | None = None
    """Where the jobs run that use a GPU, such as the check. Default: --partition."""
    account: str | None = None
    """The account to charge."""
    qos: str | None = None
    """The quality of service."""
    constraint: str | None = None
    """Features that the nodes must have."""
    gres: str | None = None
    """Generic resources for each job, such as lscratch:20. Its GPUs count as --gpus."""
    gpus: int | None = _at_least(0)
    """GPUs for each array element that can use them, as for --score. Other jobs hold none."""
    cpus: int | None = _at_least(1)
    """CPUs for each array element. Default: up to 4."""
    mem: str | None = None
    """Memory for each array element, such as 8G. Default: 1G a CPU, and 1G more."""
    time: str | None = None
    """The time limit, as minutes or [D-]HH:MM:SS. Default: from the input's size."""
    max_jobs: int | None = _at_least(1)
    """The number of array elements. Default: from the input's size, up to 64."""
    setup: list[str] | None = None
    """A shell line to run first in each job, such as "module load python". Repeat it for more."""
    python: str | None = None
    """The command that starts Python in a job, such as "apptainer exec image.sif python"."""
    throttle: int | None = _at_least(1)
    """At most this many array elements run at once."""
    local_dir: str | None = None
    """The node-local folder for caches; $VARIABLES are read on the node. Default: found there."""
    sbatch: Annotated[list[str] | None, Parameter(allow_leading_hyphen=True)] = None
    """Any other sbatch option, such as exclude=n7. Repeat it for more."""
    omit: list[str] | None = None
    """Requests that prepkit must not make by itself, by sbatch's names, such as mem,time."""


def overlay(base: T, top: Any) -> T:
    """Return `base`, with each of its fields for which `top` has a value replaced by that."""
    values = {option.name: getattr(top, option.name, None) for option in fields(base)}
    return replace(base, **{name: value for name, value in values.items() if value is not None})


def split_and_path(entry: str) -> tuple[str | None, str]:
    """Read [SPLIT=]PATH. A path that exists is never taken for a split, as in `lang=en/a.json`."""
    match = re.fullmatch(r"(\w+)=(.+)", entry, re.DOTALL)
    if match and not os.path.exists(entry):  # noqa: PTH110
        return match[1], match[2]
    return None, entry


def given_options(options: DatasetOptions | Slurm) -> dict[str, Any]:
    """Return the options that have a value, by name."""
    return {name: value for name, value in vars(options).items() if value is not None}


def has_map_function(options: DatasetOptions) -> bool:
    """Return whether a user's function makes the records, whatever columns the files have."""
    return bool(given_options(options).get("map"))


def check_ranges(options: DatasetOptions | Slurm) -> None:
    """Raise InputError if a number among the options is out of its range."""
    for option in fields(options):
        least = option.metadata.get("least")
        value = getattr(options, option.name)
        if least is not None and value is not None and not least <= value < _MAX_NUMBER:
            with blaming(option.name):
                raise InputError(f"{flag(option.name)} must be at least {least:g}, not {value}.")
    seq_len = getattr(options, "seq_len", None)
    if seq_len is not None and seq_len > MAX_SEQ_LEN:
        with blaming("seq_len"):
            raise InputError(f"--seq-len must be at most {MAX_SEQ_LEN:,}, not {seq_len:,}.")
