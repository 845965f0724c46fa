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
from prepkit.recipes import OFFERED, OPTIONS, takers
from prepkit.sources.records import Format
from prepkit.steps import STEPS
from prepkit.store.manifest import MAX_SEQ_LEN

T = TypeVar("T", "Data", "Job", "Slurm")
C = TypeVar("C")


def _json_object(_: type, tokens: Any) -> dict[str, Any]:
    try:
        return dict(json.loads(tokens[0].value))
    except (ValueError, TypeError):  # the parser's own message would repeat the secret
        raise UsageError('--storage-options takes a JSON object, such as {"anon": true}.') from None


JSON_OBJECT = Parameter(converter=_json_object, n_tokens=1, accepts_keys=False)


# The help's sections, in order.
GROUPS = (_USUAL, _SLURM, _FINDING, _READING, _MAKING, _CURATING, _TOKENIZER, _TASKS, _OUTPUTS) = [
    Group(title, sort_key=order)
    for order, title in enumerate(
        (
            *("What most runs need", "Slurm", "Finding the data", "Reading files", "Making rows"),
            *("Curating", "The tokenizer", "Benchmark tasks", "Outputs, the cache and checks"),
        )
    )
]
_MAX_NEEDED = {
    *("data", "dataset", "recipe", "name", "text_column", "seq_len", "limit"),
    *("all", "tasks", "models", "save_dir", "format"),
}


def _grouped(name: str, hint: Any, group: Group) -> Any:
    return Annotated[hint, Parameter(group=_USUAL if name in _MAX_NEEDED else group)]


def _under(group: Group) -> Callable[[type[C]], type[C]]:
    """Puts the options that a class adds into a section of the help."""

    def put(kind: type[C]) -> type[C]:
        kind.__annotations__ = {
            n: _grouped(n, hint, group) for n, hint in kind.__annotations__.items()
        }
        return kind

    return put


def _at_least(least: float | None) -> Any:
    return field(default=None, metadata={"least": least})


def _declared(option: Option) -> tuple[str, Any, Any]:
    names = takers(option.name)
    others = [name for name in OFFERED if name not in names]
    which = (
        f"For {', '.join(names)}" if len(names) <= len(others) else f"Not for {', '.join(others)}"
    )
    told = Parameter(help=option.help + f" {which}." * bool(others))
    hint = _grouped(option.name, Annotated[option.kind | None, told], _MAKING)
    return option.name, hint, _at_least(option.least)


def _of_step(option: Option, group: Group) -> tuple[str, Any, Any]:
    told = Parameter(help=option.help, consume_multiple=option.takes_many or None)
    return (
        option.name,
        _grouped(option.name, Annotated[option.kind | None, told], group),
        _at_least(option.least),
    )


if TYPE_CHECKING:

    class _OfRecipes: ...

    class _OfSteps: ...

else:
    _OfRecipes = make_dataclass(
        "_OfRecipes", map(_declared, OPTIONS.values()), frozen=True, kw_only=True
    )
    _OfSteps = make_dataclass(
        "_OfSteps",
        [
            _of_step(option, _CURATING if kind.is_curation else _MAKING)
            for kind in STEPS
            for option in kind.options
        ],
        frozen=True,
        kw_only=True,
    )


@dataclass(frozen=True, kw_only=True)
@_under(_FINDING)
class _Source:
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
@_under(_READING)
class _Files:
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
@_under(_MAKING)
class _Rows:
    seq_len: int | None = _at_least(2)
    """Tokens in a row. Default: that of the task or recipe, as `prepkit list` shows."""
    limit: int | None = _at_least(1)
    """Take only the first N records of each split."""
    keep_columns: list[str] | None = None
    """Columns to store beside the ids, as A,B, such as an id, a score or a list of numbers."""


@dataclass(frozen=True, kw_only=True)
@_under(_TOKENIZER)
class _TokenChanges:
    add_tokens: list[str] | None = None
    """Tokens to add to the tokenizer, as A,B. Those shaped like <a> or [a] become special."""
    eos_token: str | None = None
    """The tokenizer's end token, which is added if it is new."""
    pad_token: str | None = None
    """The tokenizer's padding token, which is added if it is new."""


@dataclass(frozen=True, kw_only=True)
class Data(_TokenChanges, _Rows, _Files, _OfSteps, _OfRecipes, _Source):
    """One dataset of the user's own."""


@dataclass(frozen=True, kw_only=True)
@_under(_TASKS)
class _Tasks:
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
@_under(_TOKENIZER)
class _Models:
    models: list[str] | None = None
    """Aliases, Hub names or folders, as A,B or NAME=PATH, or "all". Default: bert."""
    tokenizer: str | None = None
    """One tokenizer: an alias, a Hub name or a folder."""


@dataclass(frozen=True, kw_only=True)
@_under(_FINDING)
class _Fetching:
    data_root: str | None = None
    """A mirror to read in place of the Hub. Default: $PREPKIT_DATA_ROOT."""
    storage_options: Annotated[dict[str, Any] | None, JSON_OBJECT] = field(default=None, repr=False)
    """fsspec's options for URLs, as JSON. They are written to no file."""
    download: bool | None = None
    """Copy URLs to the save folder first, for nodes with no network."""
    stream: bool | None = None
    """Have the jobs read --dataset from the Hub themselves, and keep no copy of it."""


@dataclass(frozen=True, kw_only=True)
@_under(_OUTPUTS)
class Job(_Fetching, _Models, _Tasks, Data):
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
    datasets: Annotated[list[Data] | None, Parameter(parse=False)] = None


@dataclass(frozen=True, kw_only=True)
@_under(_SLURM)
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
    """`base`, with whatever `top` says about its fields."""
    given = {f.name: getattr(top, f.name, None) for f in fields(base)}
    return replace(base, **{name: value for name, value in given.items() if value is not None})


def split_and_path(entry: str) -> tuple[str | None, str]:
    """Read [SPLIT=]PATH. A path that exists is never taken for a split, as in `lang=en/a.json`."""
    match = re.fullmatch(r"(\w+)=(.+)", entry, re.DOTALL)
    return (match[1], match[2]) if match and not os.path.exists(entry) else (None, entry)  # noqa: PTH110


def given_options(options: Data | Slurm) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if value is not None}


def check_ranges(options: Data | Slurm) -> None:
    for option in fields(options):
        least, value = option.metadata.get("least"), getattr(options, option.name)
        if None not in (least, value) and not least <= value < 2**53:
            with blaming(option.name):
                raise InputError(f"{flag(option.name)} must be at least {least:g}, not {value}.")
    if (seq_len := getattr(options, "seq_len", None) or 0) > MAX_SEQ_LEN:
        with blaming("seq_len"):
            raise InputError(f"--seq-len must be at most {MAX_SEQ_LEN:,}, not {seq_len:,}.")
