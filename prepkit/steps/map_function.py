"""--map: a user's own function over records. Its source identifies it; it is never pickled."""

import ast
import importlib
import importlib.util
import inspect
import logging
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from copy import deepcopy
from functools import cache
from importlib import metadata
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
from prepkit.steps.base import Options, Resources, Rewrite, StepContext
from prepkit.steps.opened_files import FileWatch
from prepkit.store.digest import checksum, digest
from prepkit.store.manifest import Description

log = logging.getLogger("prepkit")

FILTERED = "filtered"
UserFunction = Callable[[Fields], Any]
_comparable = msgspec.msgpack.Encoder(enc_hook=lambda value: type(value).__name__).encode


class Mapper(Struct, frozen=True, omit_defaults=True):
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
        data = [digest([content for _, content in self.data_files])] if self.data_files else []
        return self.function, self.source_digest, *data, *self.packages


def _file_of(root: Path, module: str) -> Path | None:
    base = root.joinpath(*module.split("."))
    return next((p for p in (base / "__init__.py", Path(f"{base}.py")) if p.is_file()), None)


def _imports(path: Path, module: str) -> Iterator[str]:
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError as error:
        raise InputError(f"{path}, line {error.lineno}: {error.msg}.") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def _own_modules(root: Path, module: str) -> dict[str, Path]:
    """The module, and the user's modules beside it that it imports, at any depth."""
    installed = root.name in ("site-packages", "dist-packages")
    sources: dict[str, Path] = {}
    pending = [module]
    while pending:
        name = pending.pop()
        top = name.partition(".")[0]
        is_own = top != "prepkit" and (top == module.partition(".")[0] or not installed)
        if name not in sources and is_own and (path := _file_of(root, name)):
            sources[name] = path
            pending += [*_imports(path, name), name.rpartition(".")[0] or name]
    return sources


def _source_digest(root: Path, module: str) -> str:
    return digest({name: checksum(path) for name, path in _own_modules(root, module).items()})


def _imported_packages(root: Path, module: str) -> tuple[str, ...]:
    modules = _own_modules(root, module)
    imported = {
        name.partition(".")[0] for own, path in modules.items() for name in _imports(path, own)
    }
    installed = imported - modules.keys() - sys.stdlib_module_names - {"prepkit"}
    if not installed:
        return ()
    distributions = metadata.packages_distributions()
    names = {name for package in installed for name in distributions.get(package, [])}
    return tuple(f"{name}=={metadata.version(name)}" for name in sorted(names))


def _data_checksum(path: Path) -> str:
    try:
        if path.is_dir():
            inside = sorted(file for file in path.rglob("*") if file.is_file())
            return digest([(str(file.relative_to(path)), checksum(file)) for file in inside])
        return checksum(path)
    except OSError as error:
        raise InputError(f"Cannot read --map-file {path}: {error.strerror}.") from None


def _forget_edited(root: Path, module: str) -> None:
    """Python would go on with a helper as it first imported it, and not as it was hashed."""
    ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    own = _own_modules(root, module)
    edited = [path for path in own.values() if path.stat().st_ctime > time.time() - age - 1]
    for path in edited:
        with suppress(OSError):
            Path(importlib.util.cache_from_source(str(path))).unlink()
    for name, path in own.items() if edited else ():  # any of them may hold on to an edited one
        loaded = getattr(sys.modules.get(name), "__file__", None)
        if loaded and Path(loaded).resolve() == path.resolve():
            del sys.modules[name]
    importlib.invalidate_caches()


def name_of(function: UserFunction) -> str:
    """`module:function` for a function that a job can import."""
    file = inspect.getsourcefile(function) if inspect.isfunction(function) else None
    if not file or not Path(file).is_file() or not function.__qualname__.isidentifier():
        raise InputError(
            "The map function must be defined at the top level of a .py file, because jobs "
            "import it. A lambda, a closure or a notebook cell cannot be imported."
        )
    return f"{function.__module__ if '.' in function.__module__ else file}:{function.__name__}"


def find_mapper(choice: str, data_files: Iterable[str] = ()) -> Mapper:
    """Resolve `module:function` from the working folder or sys.path, or `file.py:function`."""
    module, _, function = choice.rpartition(":")
    if not module or not function.isidentifier():
        raise InputError(f"--map takes module:function or file.py:function, not {choice!r}.")
    if module.endswith(".py"):
        path = Path(module).expanduser().resolve()
        roots, module = [path.parent], path.stem
    else:
        roots = [Path(entry).resolve() for entry in (".", *sys.path)]
        top = module.partition(".")[0]
        if not PathFinder.find_spec(top) and (spec := importlib.util.find_spec(top)):
            # An editable install is not on sys.path.
            roots += [Path(place).parent for place in spec.submodule_search_locations or ()]
    root = next((root for root in roots if _file_of(root, module)), None)
    if root is None:
        raise InputError(f"--map {choice}: there is no module {module!r} in {roots[0]}.")
    paths = [Path(name).expanduser().resolve() for name in data_files]
    data = tuple((str(path), _data_checksum(path)) for path in paths)
    packages = _imported_packages(root, module)
    mapper = Mapper(str(root), module, function, _source_digest(root, module), data, packages)
    log.info("Trying --map %s", choice)  # so that a function that hangs is not a silence
    _import_mapper.cache_clear()  # it may read files as it is imported
    load_mapper(mapper)
    return mapper


def tried_on(mapper: Mapper, sample: list[Fields]) -> Mapper:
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
    # Bytecode is trusted by size and whole seconds, so it could run an older text than was hashed.
    previous, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    sys.path.insert(0, root)
    try:
        yield
    finally:
        sys.path.remove(root)
        sys.dont_write_bytecode = previous
        sys.path.append(root)  # for imports inside the function


_loading: list[Mapper] = []


def refuse_reentry() -> None:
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
    return _import_mapper(replace(mapper, opened=""))


@cache
def _import_mapper(mapper: Mapper) -> LoadedMapper:
    root = Path(mapper.root)
    path = _file_of(root, mapper.module)
    if path is None or _source_digest(root, mapper.module) != mapper.source_digest:
        raise InputError(
            f"The --map module {mapper.module} in {root} changed after the run was planned, or "
            "this node does not see it. Run the same command again."
        )
    for name, content in mapper.data_files:
        if _data_checksum(Path(name)) != content:
            raise InputError(f"{name} changed after the run was planned. Run the command again.")
    _forget_edited(root, mapper.module)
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
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    return f"{type(error).__name__}: {error} ({frame.f_code.co_filename}, line {line})"


def _apply(function: UserFunction, fields: Fields) -> list[Fields]:
    # Standard output is prepkit's: scripts read it. This is cheaper than a context manager.
    stdout, sys.stdout = sys.stdout, sys.stderr
    try:
        result = function(fields)
        many = isinstance(result, Iterable) and not isinstance(result, Mapping | str)
        records = [] if result is None else list(result) if many else [result]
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
        named = options["map"], tuple(options.get("map_file", ()))
        if named not in context.job_cache:
            context.job_cache[named] = find_mapper(*named)
        sample = context.data.first_records(everywhere=True)[:SAMPLED_RECORDS]
        return cls(mapper=tried_on(context.job_cache[named], sample))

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
