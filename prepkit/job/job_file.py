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
from prepkit.job.options import Data, Job, Slurm, overlay, split_and_path
from prepkit.job.urls import refuse_urls
from prepkit.loading.schedule import Schedule
from prepkit.recipes import OPTIONS
from prepkit.recipes.options import TEMPLATE_SUFFIXES
from prepkit.sources.fields.lookup import split_commas
from prepkit.sources.storage.files import names_hub_dataset, split_places
from prepkit.steps import STEP_OPTIONS

_OF_LOAD = ("seq_len", "pack", "shift", "positions", "shuffle_documents")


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
        try:
            mix = msgspec.convert(table, cls, str_keys=True)
            if mix.weights is not None or mix.schedule is not None:
                Schedule.of(mix.names, mix.weights, mix.schedule, mix.interpolation)
        except (msgspec.ValidationError, InputError) as error:
            raise InputError(f"{where}: {str(error).replace('$.', '').rstrip('.')}.") from None
        return mix

    @property
    def names(self) -> list[str]:
        tables = [self.weights or {}, *(self.schedule or {}).values()]
        return list(dict.fromkeys(name for table in tables for name in table))

    @property
    def draws_rows(self) -> bool:
        """Whether it asks for anything other than each row once."""
        return bool(self.names or self.rows or self.tokens or self.passes)

    def load_arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _OF_LOAD}

    def arguments(self) -> dict[str, Any]:
        given = msgspec.structs.asdict(self)
        return {name: given[name] for name in given if name not in _OF_LOAD}


class _JobFileError(InputError):
    """It names its job file already."""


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


T = TypeVar("T", Data, Job, Slurm)

_DECLARED = OPTIONS | STEP_OPTIONS
_LISTS = {
    name
    for kind in (Job, Slurm)
    for name, hint in get_type_hints(kind).items()
    if hint == list[str] | None
}


def _plain(key: str, value: Any) -> Any:
    """Forms that mean the same: a path for its text, one item for a list, 30 for "30"."""
    if key == "data" and isinstance(value, dict):
        return [f"{split}={path}" for split in value for path in _plain(key, value[split])]
    if key == "splits" and isinstance(value, dict):
        return [f"{name}={split}" for name in value for split in _plain(key, value[name])]
    takes_table = key in _DECLARED and _DECLARED[key].takes_table
    if takes_table and isinstance(value, dict):
        return [f"{name}={json.dumps(item, default=str)}" for name, item in value.items()]
    if key in _LISTS and value is not None:
        items = value if isinstance(value, list | tuple) else [value]
        return [str(item) if isinstance(item, os.PathLike | int) else item for item in items]
    is_amount = key in ("time", "mem", "token_budget", "repeat") and isinstance(value, int | float)
    is_text = is_amount or isinstance(value, os.PathLike)
    return str(value) if is_text else value


def _converted(kind: type[T], given: dict[str, Any], where: Callable[[str], str]) -> T:
    """`where` says where a key is written."""
    names = [field.name for field in fields(kind)]
    values = {}
    for written, value in given.items():
        key = written.replace("-", "_")
        if key not in names:
            elsewhere = kind is not Slurm and key in (field.name for field in fields(Slurm))
            remedy = "It belongs under [slurm]." if elsewhere else suggest(key, names)
            raise InputError(f"{where(key)}: unknown key {written!r}. {remedy}")
        values[key] = _plain(key, value)
        try:
            msgspec.convert({key: values[key]}, kind)
        except msgspec.ValidationError as error:
            raise InputError(f"{where(key)}: {str(error).replace('$.', '')}.") from None
    return msgspec.convert(values, kind)


def from_mapping(
    kind: type[T], given: Any, where: str, lines: KeyLines | None = None, table: str = ""
) -> T:
    if not isinstance(given, dict):
        raise InputError(f"{where}: expected a table of keys and values.")

    def place_of(key: str) -> str:
        line = lines and lines.line_of(table, key)
        return f"{where}, line {line}" if line else where

    tables = given.get("datasets") if kind is Job else None
    keys = {key: value for key, value in given.items() if kind is not Job or key != "datasets"}
    options = _converted(kind, keys, place_of)
    listed: dict[str, Any] = {}
    if tables is not None:
        listed["datasets"] = [
            from_mapping(Data, inner, f"{where}, datasets", lines, f"datasets {number}")
            for number, inner in enumerate(tables)
        ]
    return replace(options, **listed)


def _beside(folder: Path, path: str) -> str:
    return path if "://" in path else str(folder / Path(path).expanduser())


def _rebase_classifier(folder: Path, entry: str) -> str:
    name, equals, model = entry.replace('"', "").rpartition("=")
    place, colon, label = model.partition(":")
    if "://" not in model and (place.startswith(".") or (folder / place).exists()):
        place = _beside(folder, place)
    return f"{name}{equals}{place}{colon}{label}"


def _rebase_benchmark(folder: Path, entry: str) -> str:
    is_path = re.search("[./]", entry) or (folder / entry).exists()
    return _beside(folder, entry) if is_path and not names_hub_dataset(entry, folder) else entry


def _rebase_data(folder: Path, options: Any) -> Any:
    entries = list(map(split_and_path, options.data or []))
    data = [f"{split}=" * bool(split) + _beside(folder, path) for split, path in entries]
    module = (options.map or "").rpartition(":")[0]
    mapping = options.map
    if module.endswith(".py"):
        mapping = _beside(folder, options.map)
    elif module and (folder / f"{module}.py").is_file():
        mapping = f"{folder / module}.py:{options.map.rpartition(':')[2]}"
    paths = {name: getattr(options, name) for name, option in OPTIONS.items() if option.is_path}
    # One with no suffix that is not there is a name, such as a model's.
    paths = {
        name: _beside(folder, path)
        for name, path in paths.items()
        if path and (Path(_beside(folder, path)).exists() or path.endswith(TEMPLATE_SUFFIXES))
    }
    for name in (name for name, option in STEP_OPTIONS.items() if option.is_path):
        paths[name] = [_beside(folder, path) for path in getattr(options, name) or []] or None
    for name in (name for name, option in STEP_OPTIONS.items() if option.names_models):
        if isinstance(models := getattr(options, name), list):
            paths[name] = [_rebase_classifier(folder, entry) for entry in split_commas(models)]
        elif models:
            paths[name] = _rebase_classifier(folder, models)
    paths["decontaminate"] = [
        _rebase_benchmark(folder, entry) for entry in split_places(options.decontaminate)
    ] or None
    return replace(options, data=data or None, map=mapping, **paths)


def _rebase_model(folder: Path, choice: str) -> str:
    label, equals, name = choice.rpartition("=")
    is_path = name.startswith(".") or ("/" in name and (folder / name).is_dir())
    return f"{label}{equals}{_beside(folder, name)}" if is_path else choice


def read_toml(path: Path, kind: str) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the {kind} {path}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{path} is not a TOML {kind}: {error}.") from None


def read_job_file(path: Path) -> tuple[Job, Slurm]:
    """Relative paths in the file are relative to the file."""
    table = read_toml(path, "job file")
    lines = KeyLines(path)
    slurm = from_mapping(Slurm, table.pop("slurm", {}), f"{path}, [slurm]", lines, "slurm")
    if "mix" in table:  # it is for training, but a mistake in it is better known now
        MixTable.of(table.pop("mix"), f"{path}, [mix]")
    folder = path.resolve().parent
    job = _rebase_data(folder, from_mapping(Job, table, str(path), lines))
    return replace(
        job,
        datasets=[_rebase_data(folder, data) for data in job.datasets or []] or None,
        models=[_rebase_model(folder, model) for model in job.models or []] or None,
        tokenizer=job.tokenizer and _rebase_model(folder, job.tokenizer),
        save_dir=job.save_dir and _beside(folder, job.save_dir),
        data_root=job.data_root and _beside(folder, job.data_root),
    ), slurm


def combine(path: Path | None, flags: Job, slurm_flags: Slurm) -> tuple[Job, Slurm]:
    """Flags over the job file. Flags that choose data or tokenizers replace the file's choice."""
    if path is None:
        return flags, slurm_flags
    job, slurm = read_job_file(path)
    if flags.all or flags.tasks or flags.data or flags.dataset or flags.datasets:
        job = replace(job, all=None, tasks=None, data=None, dataset=None, datasets=None)
    if flags.models or flags.tokenizer:
        job = replace(job, models=None, tokenizer=None)
    job = replace(job, datasets=[overlay(data, flags) for data in job.datasets or []] or None)
    return overlay(job, flags), overlay(slurm, slurm_flags)


def _line_of(job_file: Path, options: Data | Slurm, option: str) -> int | None:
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
def naming(job_file: Path | None, options: Data | Slurm) -> Iterator[None]:
    """Around checks of options, which know a value but not that it was written in a file."""
    try:
        yield
    except (RecordError, _JobFileError):
        raise
    except InputError as error:
        if job_file is None:
            raise
        line = error.option and _line_of(job_file, options, error.option)
        raise _JobFileError(f"With {job_file}{f', line {line}' if line else ''}: {error}") from None


SYSTEM_PROFILE = Path("/etc/prepkit/site.toml")


def profile_paths() -> list[Path]:
    """Weakest first."""
    if named := os.environ.get("PREPKIT_PROFILE"):
        return [Path(named)]
    home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return [path for path in (SYSTEM_PROFILE, home / "prepkit" / "site.toml") if path.is_file()]


def with_profile(job: Job, slurm: Slurm) -> tuple[Job, Slurm]:
    """What was asked for, over the environment, over the profiles."""
    site, mirror = Slurm(), None
    for path in profile_paths():
        table = read_toml(path, "site profile")
        if (root := table.pop("data_root", None)) is not None:
            if not isinstance(root, str):
                raise InputError(f"{path}: data_root must be a path in quotes.")
            mirror = _beside(path.parent, root)
        section = table.pop("slurm", {})
        for settings in (table, section):
            site = overlay(site, from_mapping(Slurm, settings, str(path)))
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
