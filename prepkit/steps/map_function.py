"""--map: a user's own function over records. Its source identifies it; it is never pickled."""

import importlib
import importlib.util
import inspect
import logging
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from copy import deepcopy
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, ClassVar, Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from prepkit.declarations import Option
from prepkit.errors import InputError, RecordError, unknown
from prepkit.sources.documents import Omitted
from prepkit.sources.records import Fields
from prepkit.sources.rewritten import Rewriter
from prepkit.sources.sampling import SAMPLED_RECORDS
from prepkit.steps.base import Options, Resources, Rewrite
from prepkit.steps.context import StepContext
from prepkit.steps.map_source import (
    data_checksum,
    file_of_module,
    forget_edited_modules,
    imported_packages,
    source_digest_of,
)
from prepkit.steps.opened_files import FileWatch
from prepkit.store.digest import digest
from prepkit.store.manifest import Description

log = logging.getLogger("prepkit")

FILTERED = "filtered"
UserFunction = Callable[[Fields], Any]
# Makes two results of the user's function comparable, whatever objects they hold.
_comparable = msgspec.msgpack.Encoder(enc_hook=lambda value: type(value).__name__).encode


class Mapper(Struct, frozen=True, omit_defaults=True):
    """Where a --map function is, and the versions of all that decides what it returns."""

    root: str  # the folder that `module` is imported from
    module: str
    function: str
    source_digest: str
    data_files: tuple[tuple[str, str], ...] = ()  # of --map-file, with their checksums
    packages: tuple[str, ...] = ()  # the installed ones that it imports, each as NAME==VERSION
    # A digest of the files that it read for the first records. It names caches, and no part: a
    # part's receipt lists all that was read for it.
    opened: str = ""

    @property
    def identity(self) -> tuple[str, ...]:
        """What identifies the function in keys and manifests. It holds no path."""
        checksums = [file_checksum for _, file_checksum in self.data_files]
        data = [digest(checksums)] if checksums else []
        return self.function, self.source_digest, *data, *self.packages


def name_of(function: UserFunction) -> str:
    """Return a function as --map would name it. Raise InputError if a job cannot import it."""
    file = inspect.getsourcefile(function) if inspect.isfunction(function) else None
    if not file or not Path(file).is_file() or not function.__qualname__.isidentifier():
        raise InputError(
            "The map function must be defined at the top level of a .py file, because jobs "
            "import it. A lambda, a closure or a notebook cell cannot be imported."
        )
    is_in_package = "." in function.__module__
    location = function.__module__ if is_in_package else file
    return f"{location}:{function.__name__}"


def _search_folders(module: str) -> list[Path]:
    """Return the folders that a module may be imported from, the working folder first."""
    folders = [Path(entry).resolve() for entry in (".", *sys.path)]
    top_package = module.partition(".")[0]
    if not PathFinder.find_spec(top_package):  # an editable install is not on sys.path
        spec = importlib.util.find_spec(top_package)
        if spec and spec.submodule_search_locations:
            folders += [Path(location).parent for location in spec.submodule_search_locations]
    return folders


def find_mapper(choice: str, data_files: Iterable[str] = ()) -> Mapper:
    """Resolve `module:function` from the working folder or sys.path, or `file.py:function`."""
    module, _, function = choice.rpartition(":")
    if not module or not function.isidentifier():
        raise InputError(f"--map takes module:function or file.py:function, not {choice!r}.")
    if module.endswith(".py"):
        path = Path(module).expanduser().resolve()
        roots = [path.parent]
        module = path.stem
    else:
        roots = _search_folders(module)
    root = next((root for root in roots if file_of_module(root, module)), None)
    if root is None:
        raise InputError(f"--map {choice}: there is no module {module!r} in {roots[0]}.")
    paths = [Path(name).expanduser().resolve() for name in data_files]
    mapper = Mapper(
        root=str(root),
        module=module,
        function=function,
        data_files=tuple((str(path), data_checksum(path)) for path in paths),
        packages=imported_packages(root, module),
        source_digest=source_digest_of(root, module),
    )
    log.info("Trying --map %s", choice)  # so that the user knows why, if it hangs
    _import_mapper.cache_clear()  # it may read files as it is imported
    load_mapper(mapper)
    return mapper


def _tried_on(mapper: Mapper, sample: list[Fields]) -> Mapper:
    """Refuse a function that is not pure, and note the files that it reads for these records."""
    function = load_mapper(mapper)

    def result_for(fields: Fields) -> bytes | None:
        try:
            return _comparable(function(deepcopy(fields)))
        except (RecordError, UnicodeError, OverflowError, TypeError):  # reading it will say so
            return None

    for number, fields in enumerate(sample, 1):
        if result_for(fields) != result_for(fields):
            raise InputError(
                f"The --map function gave two results for record {number}. Jobs call it in any "
                "order, and again after a kill, so its result must depend on the record alone. "
                "Seed random choices by the record, as in random.Random(record['text']). To drop "
                "copies or take a sample, use --dedup or --sample."
            )
    return replace(mapper, opened=digest(function.opened_files()))


@contextmanager
def _importing_from(root: str) -> Iterator[None]:
    """Put a folder first on the import path for a while, and last on it afterwards."""
    # Bytecode is trusted by size and whole seconds, so it could run an older text than was hashed.
    previous = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    sys.path.insert(0, root)
    try:
        yield
    finally:
        sys.path.remove(root)
        sys.dont_write_bytecode = previous
        sys.path.append(root)  # for imports inside the function


_loading: list[Mapper] = []  # those whose modules are being imported


def refuse_reentry() -> None:
    """Raise InputError if prepkit is being started by the import of a --map module."""
    if _loading:
        raise InputError('it starts prepkit itself. Put that under `if __name__ == "__main__":`')


class LoadedMapper(Rewriter):
    """The user's function, as one that returns a list of records."""

    def __init__(self, function: UserFunction, watch: FileWatch) -> None:
        self._function = function
        self._watch = watch

    def __call__(self, fields: Fields) -> list[Fields] | Omitted:
        with self._watch:
            results = _apply(self._function, dict(fields))  # it may change what it is given
        return results or Omitted(FILTERED, "--map gave nothing for it")

    def opened_files(self) -> dict[str, str]:
        return self._watch.take()


def load_mapper(mapper: Mapper) -> LoadedMapper:
    """Return the user's function. Its module is imported only once in each process."""
    return _import_mapper(replace(mapper, opened=""))


@cache
def _import_mapper(mapper: Mapper) -> LoadedMapper:
    """Import the user's function, after checking that its files are as they were planned."""
    root = Path(mapper.root)
    path = file_of_module(root, mapper.module)
    if path is None or source_digest_of(root, mapper.module) != mapper.source_digest:
        raise InputError(
            f"The --map module {mapper.module} in {root} changed after the run was planned, or "
            "this node does not see it. Run the same command again."
        )
    for name, planned_checksum in mapper.data_files:
        if data_checksum(Path(name)) != planned_checksum:
            raise InputError(f"{name} changed after the run was planned. Run the command again.")
    forget_edited_modules(root, mapper.module)
    spec = importlib.util.spec_from_file_location(mapper.module, path)
    assert spec
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(mapper.module, module)
    _loading.append(mapper)
    watch = FileWatch()
    try:
        code = compile(path.read_bytes(), path, "exec")
        with _importing_from(mapper.root), redirect_stdout(sys.stderr), watch:
            exec(code, vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot import {path}: {_describe(error)}.") from error
    finally:
        _loading.pop()
    function = getattr(module, mapper.function, None)
    if not callable(function):
        names = [name for name, value in vars(module).items() if inspect.isfunction(value)]
        raise unknown(f"function in {path}:", mapper.function, names)
    return LoadedMapper(function, watch)


def _describe(error: BaseException) -> str:
    """Return an error's type and message, with the file and line that raised it."""
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    return f"{type(error).__name__}: {error} ({frame.f_code.co_filename}, line {line})"


def _apply(function: UserFunction, fields: Fields) -> list[Fields]:
    """Call the user's function on one record, and return the records that it gives."""
    # Standard output is prepkit's: scripts read it. This is cheaper than a context manager.
    stdout = sys.stdout
    sys.stdout = sys.stderr
    try:
        result = function(fields)
        if result is None:
            records = []
        elif isinstance(result, Iterable) and not isinstance(result, Mapping | str):
            records = list(result)
        else:
            records = [result]
    except Exception as error:
        raise RecordError(f"the --map function raised {_describe(error)}") from error
    except SystemExit as error:
        raise InputError(
            f"The --map function tried to end the program: {_describe(error)}. "
            "To leave a record out, return None."
        ) from error
    finally:
        sys.stdout = stdout
    for record in records:
        if not isinstance(record, Mapping):
            raise InputError(
                f"The --map function gave a {type(record).__name__}. It must return a dict, "
                "None, or several dicts."
            )
    return records


class MapFunction(Rewrite, frozen=True, kw_only=True, tag="map"):
    """Passes each record through the user's own function."""

    options: ClassVar = (
        Option(
            "map",
            str,
            "MODULE:FUNCTION or FILE.py:FUNCTION, which turns a record into none, one or many.",
            runs_code=True,
        ),
        Option(
            "map_file",
            list[str],
            "Files that the --map function reads through a C library, so that an edit rebuilds.",
            is_path=True,
            takes_many=True,
        ),
    )
    is_curation: ClassVar = False
    megabytes_per_second: ClassVar = 5

    mapper: Mapper

    @classmethod
    def check(cls, options: Options) -> None:
        refuse_reentry()
        if "map_file" in options and "map" not in options:
            raise InputError("--map-file goes with --map.")

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        if "map" not in options:
            return None
        map_and_files = options["map"], tuple(options.get("map_file", ()))
        if map_and_files not in context.job_cache:
            context.job_cache[map_and_files] = find_mapper(*map_and_files)
        sample = context.data.first_records(everywhere=True)[:SAMPLED_RECORDS]
        return cls(mapper=_tried_on(context.job_cache[map_and_files], sample))

    @property
    def resources(self) -> Resources:
        return Resources(may_use_gpus=True)

    def parameters(self) -> object:
        return self.mapper.identity

    @property
    def freshness(self) -> str:
        return self.mapper.opened

    def describe(self, description: Description) -> Description:
        options = {name: value for name, value in description.options.items() if name != "map_file"}
        return replace(description, options=options | {"map": ":".join(self.mapper.identity)})

    def load(self) -> LoadedMapper:
        return load_mapper(self.mapper)
