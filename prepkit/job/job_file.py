"""Job files, Python's keyword arguments and the site profile, as a Job and its Slurm settings."""

import json
import os
import re
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Literal, TypeVar, get_type_hints

import msgspec
from msgspec import Struct

from prepkit.errors import InputError, RecordError, suggest
from prepkit.job.options import DatasetOptions, Job, Slurm, overlay, split_and_path
from prepkit.job.urls import refuse_urls
from prepkit.loading.schedule import Schedule
from prepkit.recipes import OPTIONS
from prepkit.recipes.options import TEMPLATE_SUFFIXES
from prepkit.sources.fields.lookup import split_commas
from prepkit.sources.storage.files import names_hub_dataset, split_paths_and_names
from prepkit.steps import STEP_OPTIONS

_LOAD_ARGUMENTS = ("seq_len", "pack", "shift", "positions", "shuffle_documents")


class MixTable(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A job file's [mix] table: how its outputs are to be mixed in training."""

    seq_len: int | None = None
    pack: str | None = None
    shift: bool = False
    positions: bool = False
    shuffle_documents: bool = False
    # The rest are arguments of `prepkit.mix`.
    weights: dict[str, float] | None = None
    schedule: dict[int, dict[str, float]] | None = None
    interpolation: Literal["step", "linear", "cosine"] = "step"
    by: Literal["rows", "tokens"] = "rows"
    stop: Literal["restart", "first", "all"] = "restart"
    seed: int = 0
    block_size: int = 1
    rows: int | None = None
    batch_size: int | None = None
    tokens: int | None = None
    passes: float | dict[str, float] | None = None

    @classmethod
    def of(cls, table: object, where: str) -> "MixTable":
        """Check and convert a TOML table. `where` names it in an error."""
        try:
            mix = msgspec.convert(table, cls, str_keys=True)
            if mix.weights is not None or mix.schedule is not None:
                Schedule.of(mix.names, mix.weights, mix.schedule, mix.interpolation)
        except (msgspec.ValidationError, InputError) as error:
            raise InputError(f"{where}: {str(error).replace('$.', '').rstrip('.')}.") from None
        return mix

    @property
    def names(self) -> list[str]:
        """The outputs to which it gives a weight at any step."""
        tables = [self.weights or {}, *(self.schedule or {}).values()]
        return list(dict.fromkeys(name for table in tables for name in table))

    @property
    def draws_rows(self) -> bool:
        """Whether it asks for anything other than each row once."""
        return bool(self.names or self.rows or self.tokens or self.passes)

    def load_arguments(self) -> dict[str, Any]:
        """Return the arguments for `prepkit.load`."""
        return {name: getattr(self, name) for name in _LOAD_ARGUMENTS}

    def arguments(self) -> dict[str, Any]:
        """Return the arguments for `prepkit.mix`."""
        values = msgspec.structs.asdict(self)
        return {name: value for name, value in values.items() if name not in _LOAD_ARGUMENTS}


class _JobFileError(InputError):
    """An error whose message already names its job file."""


class KeyLines:
    """The line of each key of a job file, which tomllib does not give."""

    def __init__(self, path: Path) -> None:
        self._lines: dict[tuple[str, str], int] = {}
        table = ""
        datasets = 0
        for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
            if re.match(r"\s*\[\[\s*datasets\s*\]\]", line):
                table = f"datasets {datasets}"
                datasets += 1
            elif header := re.match(r"\s*\[\s*([\w.-]+)\s*\]\s*(#|$)", line):
                table = header[1]
            elif key := re.match(r"""\s*["']?([\w-]+)["']?\s*[=.]""", line):
                self._lines.setdefault((table, key[1].replace("-", "_")), number)

    def line_of(self, table: str, key: str) -> int | None:
        return self._lines.get((table, key))


T = TypeVar("T", DatasetOptions, Job, Slurm)

_DECLARED_OPTIONS = OPTIONS | STEP_OPTIONS
_LIST_OPTIONS = {
    name
    for options_class in (Job, Slurm)
    for name, hint in get_type_hints(options_class).items()
    if hint == list[str] | None
}
_AMOUNT_OPTIONS = ("time", "mem", "token_budget", "repeat")  # texts that may be bare numbers


def _as_flag_value(key: str, value: Any) -> Any:
    """Return a value as its flag would give it: a path as text, one item as a list, 30 as "30"."""
    if key in ("data", "splits") and isinstance(value, dict):
        return [f"{split}={item}" for split in value for item in _as_flag_value(key, value[split])]
    takes_table = key in _DECLARED_OPTIONS and _DECLARED_OPTIONS[key].takes_table
    if takes_table and isinstance(value, dict):
        return [f"{name}={json.dumps(item, default=str)}" for name, item in value.items()]
    if key in _LIST_OPTIONS and value is not None:
        items = value if isinstance(value, list | tuple) else [value]
        return [str(item) if isinstance(item, os.PathLike | int) else item for item in items]
    is_amount = key in _AMOUNT_OPTIONS and isinstance(value, int | float)
    return str(value) if is_amount or isinstance(value, os.PathLike) else value


def _converted(options_class: type[T], table: dict[str, Any], where: Callable[[str], str]) -> T:
    """Check each key and value of a table, and return the options. `where` locates a key."""
    names = [field.name for field in fields(options_class)]
    values = {}
    for written_key, value in table.items():
        key = written_key.replace("-", "_")
        if key not in names:
            is_for_slurm = key in (field.name for field in fields(Slurm))
            remedy = "It belongs under [slurm]." if is_for_slurm else suggest(key, names)
            raise InputError(f"{where(key)}: unknown key {written_key!r}. {remedy}")
        values[key] = _as_flag_value(key, value)
        try:
            msgspec.convert({key: values[key]}, options_class)
        except msgspec.ValidationError as error:
            raise InputError(f"{where(key)}: {str(error).replace('$.', '')}.") from None
    return msgspec.convert(values, options_class)


def from_mapping(
    options_class: type[T], mapping: Any, where: str, lines: KeyLines | None = None, table: str = ""
) -> T:
    """Return the options in a job file's table, or in Python's keyword arguments.

    An error starts with `where`, and with the key's line if `lines` has it under `table`.
    """
    if not isinstance(mapping, dict):
        raise InputError(f"{where}: expected a table of keys and values.")

    def where_is(key: str) -> str:
        line = lines.line_of(table, key) if lines else None
        return f"{where}, line {line}" if line else where

    keys = dict(mapping)
    dataset_tables = keys.pop("datasets", None) if options_class is Job else None
    options = _converted(options_class, keys, where_is)
    nested: dict[str, Any] = {}
    if dataset_tables is not None:
        nested["datasets"] = [
            from_mapping(DatasetOptions, dataset, f"{where}, datasets", lines, f"datasets {number}")
            for number, dataset in enumerate(dataset_tables)
        ]
    return replace(options, **nested)


def _rebase(folder: Path, path: str) -> str:
    """Return a path that is relative to a job file's folder as one that works from anywhere."""
    return path if "://" in path else str(folder / Path(path).expanduser())


def _rebase_classifier(folder: Path, entry: str) -> str:
    """Rebase [NAME=]MODEL[:LABEL], if the model is a path and not a name on the Hub."""
    name, equals, model_and_label = entry.replace('"', "").rpartition("=")
    model, colon, label = model_and_label.partition(":")
    if "://" not in model_and_label and (model.startswith(".") or (folder / model).exists()):
        model = _rebase(folder, model)
    return f"{name}{equals}{model}{colon}{label}"


def _rebase_benchmark(folder: Path, entry: str) -> str:
    """Rebase an entry of `decontaminate`, unless it names a task or a Hub dataset."""
    is_path = re.search("[./]", entry) or (folder / entry).exists()
    return _rebase(folder, entry) if is_path and not names_hub_dataset(entry, folder) else entry


def _rebase_files(folder: Path, entry: str) -> str:
    """Rebase [SPLIT=]PATH."""
    split, path = split_and_path(entry)
    return f"{split}={_rebase(folder, path)}" if split else _rebase(folder, path)


def _rebase_function(folder: Path, entry: str) -> str:
    """Rebase MODULE:FUNCTION, if the module is a file and not an installed one."""
    module, _, function = entry.rpartition(":")
    if module.endswith(".py"):
        return _rebase(folder, entry)
    if module and (folder / f"{module}.py").is_file():
        return f"{folder / module}.py:{function}"
    return entry


def _rebase_data(folder: Path, options: Any) -> Any:
    """Return the options of a job or a dataset, with all their paths rebased."""
    rebased: dict[str, Any] = {}
    for name, option in OPTIONS.items():
        path = getattr(options, name) if option.is_path else None
        # One with no suffix that is not there is a name, such as a model's.
        if path and (Path(_rebase(folder, path)).exists() or path.endswith(TEMPLATE_SUFFIXES)):
            rebased[name] = _rebase(folder, path)
    for name, option in STEP_OPTIONS.items():
        value = getattr(options, name)
        if option.is_path:
            rebased[name] = [_rebase(folder, path) for path in value or []] or None
        if option.names_models and isinstance(value, list):
            rebased[name] = [_rebase_classifier(folder, entry) for entry in split_commas(value)]
        elif option.names_models and value:
            rebased[name] = _rebase_classifier(folder, value)
    if options.map:
        rebased["map"] = _rebase_function(folder, options.map)
    benchmarks = split_paths_and_names(options.decontaminate)
    rebased["decontaminate"] = [_rebase_benchmark(folder, entry) for entry in benchmarks] or None
    rebased["data"] = [_rebase_files(folder, entry) for entry in options.data or []] or None
    return replace(options, **rebased)


def _rebase_model(folder: Path, choice: str) -> str:
    """Rebase [NAME=]TOKENIZER, if the tokenizer is a folder and not an alias or a Hub name."""
    label, equals, name = choice.rpartition("=")
    is_path = name.startswith(".") or ("/" in name and (folder / name).is_dir())
    return f"{label}{equals}{_rebase(folder, name)}" if is_path else choice


def read_toml(path: Path, kind: str) -> dict[str, Any]:
    """Parse a TOML file. `kind` is what an error calls it, such as "job file"."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the {kind} {path}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{path} is not a TOML {kind}: {error}.") from None


def read_job_file(path: Path) -> tuple[Job, Slurm]:
    """Read a job file, whose relative paths start from its own folder."""
    table = read_toml(path, "job file")
    lines = KeyLines(path)
    slurm = from_mapping(Slurm, table.pop("slurm", {}), f"{path}, [slurm]", lines, "slurm")
    if "mix" in table:  # it is for training, but a mistake in it is better known now
        MixTable.of(table.pop("mix"), f"{path}, [mix]")
    folder = path.resolve().parent
    job = _rebase_data(folder, from_mapping(Job, table, str(path), lines))
    job = replace(
        job,
        datasets=[_rebase_data(folder, data) for data in job.datasets or []] or None,
        models=[_rebase_model(folder, model) for model in job.models or []] or None,
        tokenizer=job.tokenizer and _rebase_model(folder, job.tokenizer),
        save_dir=job.save_dir and _rebase(folder, job.save_dir),
        data_root=job.data_root and _rebase(folder, job.data_root),
    )
    return job, slurm


def combine(path: Path | None, flags: Job, slurm_flags: Slurm) -> tuple[Job, Slurm]:
    """Lay flags over a job file. Flags that choose data or tokenizers replace its whole choice."""
    if path is None:
        return flags, slurm_flags
    job, slurm = read_job_file(path)
    if flags.all or flags.tasks or flags.data or flags.dataset or flags.datasets:
        job = replace(job, all=None, tasks=None, data=None, dataset=None, datasets=None)
    if flags.models or flags.tokenizer:
        job = replace(job, models=None, tokenizer=None)
    job = replace(job, datasets=[overlay(data, flags) for data in job.datasets or []] or None)
    return overlay(job, flags), overlay(slurm, slurm_flags)


def _line_of(job_file: Path, options: DatasetOptions | Slurm, option: str) -> int | None:
    """Return the line that gave an option its value, unless a flag did."""
    job, slurm = read_job_file(job_file)
    tables = {f"datasets {number}": data for number, data in enumerate(job.datasets or [])}
    lines = KeyLines(job_file)
    for name, table in {**tables, "": job, "slurm": slurm}.items():
        value = getattr(table, option, None)
        if value is not None and value == getattr(options, option, None):
            return lines.line_of(name, option)
    return None


@contextmanager
def naming_job_file(job_file: Path | None, options: DatasetOptions | Slurm) -> Iterator[None]:
    """Add the job file, and the line of the option at fault, to an InputError from this block."""
    try:
        yield
    except (RecordError, _JobFileError):
        raise
    except InputError as error:
        if job_file is None:
            raise
        line = _line_of(job_file, options, error.option) if error.option else None
        where = f"{job_file}, line {line}" if line else str(job_file)
        raise _JobFileError(f"With {where}: {error}") from None


SYSTEM_PROFILE = Path("/etc/prepkit/site.toml")


def profile_paths() -> list[Path]:
    """Return the site profiles that apply. A later one overrides an earlier one."""
    if named := os.environ.get("PREPKIT_PROFILE"):
        return [Path(named)]
    home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return [path for path in (SYSTEM_PROFILE, home / "prepkit" / "site.toml") if path.is_file()]


def _read_profiles() -> tuple[Slurm, str | None]:
    """Return the Slurm settings and the mirror that the site profiles give."""
    site = Slurm()
    mirror = None
    for path in profile_paths():
        table = read_toml(path, "site profile")
        data_root = table.pop("data_root", None)
        if data_root is not None:
            if not isinstance(data_root, str):
                raise InputError(f"{path}: data_root must be a path in quotes.")
            mirror = _rebase(path.parent, data_root)
        slurm_table = table.pop("slurm", {})
        for settings in (table, slurm_table):
            site = overlay(site, from_mapping(Slurm, settings, str(path)))
    return site, mirror


def with_profile(job: Job, slurm: Slurm) -> tuple[Job, Slurm]:
    """Fill in what was not asked for: from the environment, or else from the site profiles."""
    site, mirror = _read_profiles()
    for name in ("partition", "account", "qos", "constraint"):
        if value := os.environ.get(f"SBATCH_{name.upper()}"):
            site = overlay(site, from_mapping(Slurm, {name: value}, "The environment"))
    if slurm.gpus is not None or slurm.gres is not None:  # either one replaces the site's GPUs
        others = [item for item in (site.gres or "").split(",") if item and "gpu" not in item]
        site = replace(site, gpus=None, gres=",".join(others) or None)
    mirror = job.data_root or os.environ.get("PREPKIT_DATA_ROOT") or mirror
    job = replace(job, data_root=mirror)
    slurm = overlay(site, slurm)
    refuse_urls(job)
    refuse_urls(slurm)
    return job, slurm
