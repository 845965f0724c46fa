"""The files and folders that a --map function reads, which decide its rows as its code does.

Python's audit events show them. What a C library opens by itself raises no event.
"""

import os
import site
import stat
import sys
import threading
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from prepkit.store.digest import checksum, digest

Versions = dict[str, str]  # by path

_EVENTS = frozenset({"open", "os.listdir", "os.scandir", "sqlite3.connect"})
_MAX_HASHED_BYTES = 16 << 20
# A function may keep what it has read, so its first files count for every later part as well.
_MAX_REMEMBERED = 1000
_SYSTEM_FOLDERS = ("/proc", "/sys", "/dev", "/etc", "/run", "/usr")


def version_of(path: str) -> str:
    """Return a text that changes when a file's content or a folder's listing does."""
    try:
        status = Path(path).stat()
        if stat.S_ISDIR(status.st_mode):
            return digest(sorted(ascii(entry.name) for entry in Path(path).iterdir()))[:32]
        if not stat.S_ISREG(status.st_mode):
            return "no file"
        if status.st_size <= _MAX_HASHED_BYTES:
            return checksum(Path(path))[:32]
        return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
    except OSError:
        return "absent"


def _ignored_folders() -> tuple[str, ...]:
    """Return the folders of the system and of Python, which differ between nodes."""
    libraries = [f"{prefix}/lib" for prefix in (sys.prefix, sys.base_prefix)]
    folders = [*_SYSTEM_FOLDERS, *libraries, site.getusersitepackages()]
    return tuple(f"{folder}/" for folder in folders)


def _is_temporary(path: str) -> bool:
    return "/prepkit-job-" in path  # a job's own folder, with its Hugging Face caches


class _ThreadState(threading.local):
    """Holds the watch that is recording this thread's reads, if there is one."""

    watch: "FileWatch | None" = None


_thread = _ThreadState()


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    """Tell the thread's watch of a path that is being opened, unless an import opens it."""
    if event not in _EVENTS or _thread.watch is None:
        return
    is_import = sys._getframe(1).f_code.co_filename.startswith("<frozen importlib")
    if is_import or not isinstance(arguments[0], str | bytes | os.PathLike):
        return
    is_written = event == "open" and bool(arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_CREAT))
    watch = _thread.watch
    _thread.watch = None  # hashing the file opens it too
    try:
        watch.note(os.path.abspath(os.fsdecode(arguments[0])), is_written=is_written)  # noqa: PTH100
    finally:
        _thread.watch = watch


@cache  # a hook cannot be removed, so there is only ever one
def _install_hook() -> None:
    sys.addaudithook(_on_audit_event)


class FileWatch:
    """As a context manager, it notes what this thread reads."""

    def __init__(self) -> None:
        _install_hook()
        self._ignored = _ignored_folders()
        self._written = set[str]()
        self._remembered: Versions = {}
        self._recent: Versions = {}

    def __enter__(self) -> None:
        _thread.watch = self

    def __exit__(self, *_: object) -> None:
        _thread.watch = None

    def note(self, path: str, *, is_written: bool) -> None:
        """Record a path's version when it is first read."""
        if path.startswith(self._ignored) or _is_temporary(path) or not path.isprintable():
            return
        if is_written:  # the function's own log or cache
            self._written.add(path)
        elif path not in self._remembered and path not in self._recent:
            self._recent[path] = version_of(path)

    def take(self) -> Versions:
        """Return the first files that it read, and all that it has read since the last call."""
        versions = self._remembered | self._recent
        self._remembered = dict(islice(versions.items(), _MAX_REMEMBERED))
        self._recent = {}
        return {path: version for path, version in versions.items() if path not in self._written}
