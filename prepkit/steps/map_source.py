"""The source of a --map function: its modules, packages and data files, and their digests."""

import ast
import importlib
import importlib.util
import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from prepkit.errors import InputError
from prepkit.store.digest import checksum, digest


def file_of_module(root: Path, module: str) -> Path | None:
    """Return the file that a dotted module name stands for under a folder, if it is there."""
    base = root.joinpath(*module.split("."))
    for path in (base / "__init__.py", Path(f"{base}.py")):
        if path.is_file():
            return path
    return None


def _imports(path: Path, module: str) -> Iterator[str]:
    """Yield the full name of all that a module's file imports, without running it."""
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


def _user_modules(root: Path, module: str) -> dict[str, Path]:
    """Return the files of a module, and of the user's modules that it imports, at any depth."""
    is_installed = root.name in ("site-packages", "dist-packages")
    sources: dict[str, Path] = {}
    pending = [module]
    while pending:
        name = pending.pop()
        top_package = name.partition(".")[0]
        # What lies beside an installed package is other people's code.
        is_library = is_installed and top_package != module.partition(".")[0]
        if name in sources or top_package == "prepkit" or is_library:
            continue
        if path := file_of_module(root, name):
            sources[name] = path
            parent = name.rpartition(".")[0] or name
            pending += [*_imports(path, name), parent]
    return sources


def source_digest_of(root: Path, module: str) -> str:
    """Return a digest that changes when the module, or a user's module that it imports, does."""
    return digest({name: checksum(path) for name, path in _user_modules(root, module).items()})


def imported_packages(root: Path, module: str) -> tuple[str, ...]:
    """Return the installed packages that the user's modules import, each as NAME==VERSION."""
    modules = _user_modules(root, module)
    imported = set[str]()
    for user_module, path in modules.items():
        imported.update(name.partition(".")[0] for name in _imports(path, user_module))
    installed = imported - modules.keys() - sys.stdlib_module_names - {"prepkit"}
    if not installed:
        return ()
    distributions = metadata.packages_distributions()
    names = {name for package in installed for name in distributions.get(package, [])}
    return tuple(f"{name}=={metadata.version(name)}" for name in sorted(names))


def data_checksum(path: Path) -> str:
    """Return the checksum of a file or a folder that --map-file names."""
    try:
        if path.is_dir():
            inside = sorted(file for file in path.rglob("*") if file.is_file())
            return digest([(str(file.relative_to(path)), checksum(file)) for file in inside])
        return checksum(path)
    except OSError as error:
        raise InputError(f"Cannot read --map-file {path}: {error.strerror}.") from None


def _process_start_time() -> float:
    fields_after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    seconds_after_boot = int(fields_after_name[19]) / os.sysconf("SC_CLK_TCK")
    boot_time = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return boot_time + seconds_after_boot


def forget_edited_modules(root: Path, module: str) -> None:
    """Make Python import the user's modules again, if one was edited while this process ran.

    It would otherwise go on with a helper as it first imported it, and not as it was hashed.
    """
    modules = _user_modules(root, module)
    since = _process_start_time() - 1
    edited = [path for path in modules.values() if path.stat().st_ctime > since]
    for path in edited:
        with suppress(OSError):
            Path(importlib.util.cache_from_source(str(path))).unlink()
    if edited:
        for name, path in modules.items():  # any of them may hold on to an edited one
            loaded = getattr(sys.modules.get(name), "__file__", None)
            if loaded and Path(loaded).resolve() == path.resolve():
                del sys.modules[name]
    importlib.invalidate_caches()
