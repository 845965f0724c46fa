"""Writing beside others: commits that appear whole or not at all, and locks that only save work."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO, TypeVar

import msgspec

from prepkit.errors import InputError, is_disk_full
from prepkit.store.digest import digest
from prepkit.store.network import create, is_name_taken, is_race_for_name, make_folder, refresh

T = TypeVar("T")

HEARTBEAT_SECONDS = 3  # how often the holder of a lock shows that it is alive
STALE_SECONDS = 20  # after this long without that, others may take the lock


def _temporary_name() -> str:
    return f".tmp-{secrets.token_hex(8)}"


def _temporary_beside(target: Path) -> Path:
    # Not tempfile: its modes 0600 and 0700 would shut out the group on shared scratch.
    return target.with_name(_temporary_name())


def leave_mark(path: Path) -> None:
    """Make an empty file, whose name is all that it says."""
    create(path, lambda new: new.open("ab").close())


def flush_to_disk(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def write_synced(path: Path, content: bytes) -> int:
    """Write a file of a draft folder, and return its size."""
    with path.open("wb") as file:
        file.write(content)
        flush_to_disk(file)
    return len(content)


def sync(path: Path) -> None:
    """Make sure that a file's content, or a folder's list of names, has reached the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def new_file(target: Path, mode: int | None = None) -> Iterator[Path]:
    """Yield a path to write; it replaces `target` if the block succeeds."""
    temporary = _temporary_beside(target)
    make_folder(target.parent)
    try:
        if mode is not None:
            temporary.touch(mode, exist_ok=False)
        yield temporary
        sync(temporary)
        temporary.replace(target)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise


@contextmanager
def temporary_folder(beside: Path) -> Iterator[Path]:
    """Yield an empty folder on the file system of `beside`, and remove what is left of it."""
    folder = _temporary_beside(beside)
    create(folder, Path.mkdir)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def write_json(target: Path, value: object, *, indent: int = 2, mode: int | None = None) -> None:
    """Replace `target` with a value as JSON. An `indent` of -1 gives the most compact form."""
    with new_file(target, mode) as path:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(value), indent=indent) + b"\n")


def read_json(path: Path, kind: type[T]) -> T | None:
    """Return a file's value, or None if it is lost or cut short, as by a purge or a full quota."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError, UnicodeDecodeError):
        return None


def copy_files(source: Path, target: Path) -> None:
    """Copy a folder and sync its files. copytree would also copy modes that shut out the group."""
    make_folder(target)
    for path in source.iterdir():
        if path.is_dir():
            copy_files(path, target / path.name)
        else:
            sync(Path(shutil.copyfile(path, target / path.name)))


def commit_draft(
    draft: Path, target: Path, is_complete: Callable[[], bool], *, replaces: bool = True
) -> None:
    """Rename a finished folder, whose files are synced, to `target`. The first writer wins.

    `is_complete` says whether a `target` that is already there has all its files. If it does not,
    it is replaced, unless `replaces` is False.

    The rename itself is not synced: a folder that a crash takes back is only made again.
    """
    try:
        draft.rename(target)
    except OSError as error:
        # Another writer was first, or NFS reports a failure after a success.
        refresh(target)
        if is_complete():
            return
        if not (replaces and is_name_taken(error, target)):
            raise
        discard(target)  # it has lost a file
        commit_draft(draft, target, is_complete, replaces=False)


def commit_folder(source: Path, target: Path, is_complete: Callable[[], bool]) -> None:
    """Copy a finished folder from any file system to `target`. The first writer wins."""
    with temporary_folder(target) as draft:
        copy_files(source, draft)
        commit_draft(draft, target, is_complete, replaces=False)


def discard(path: Path) -> None:
    """Remove a folder or file so that nobody sees half of it. It needs no free space or inode."""
    try:
        path = path.rename(path.with_name(_temporary_name()))
    except FileNotFoundError:
        return
    except OSError as error:
        if not is_disk_full(error):
            raise
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def require_writable(folder: Path) -> None:
    """Make a folder if need be, and try writing to it. Raise an error if that fails."""
    try:
        with temporary_folder(folder / "probe"):
            pass
    except OSError as error:
        if is_disk_full(error):
            raise OSError(error.errno, error.strerror, str(folder)) from error
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Choose a folder that you can write to."
        ) from error


def require_access(folder: Path) -> None:
    """Check that a folder may be written to. It writes nothing, so it cannot see a full disk."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise InputError(f"Cannot write to {folder}. Choose a folder that you can write to.")


@contextmanager
def lock(folder: Path, name: str, *, waits: bool = True) -> Iterator[bool]:
    """Hold the lock `name`, whose files lie in `folder`, and yield whether to go on.

    It yields False only if another process holds the lock and `waits` is False.
    """
    from filelock import SoftReadWriteLock, Timeout  # slow to import, and most processes take none

    # flock hangs, fails or locks one node only on many shared file systems, and filelock's other
    # soft locks stay stuck there after a kill. This class needs only hard links.
    # Its folder has mode 0700, so each user has a lock of their own, outside the output.
    make_folder(folder)
    path = folder / f"{digest(name)[:16]}-{os.getuid()}"
    soft_lock = SoftReadWriteLock(
        path,
        is_singleton=False,
        heartbeat_interval=HEARTBEAT_SECONDS,
        stale_threshold=STALE_SECONDS,
    )
    with closing(soft_lock), ExitStack() as stack:
        try:
            stack.enter_context(soft_lock.write_lock(blocking=waits))
            is_taken = False
        except OSError as error:  # with no hard links, go on: a lock only saves work
            is_taken = isinstance(error, Timeout) or (not waits and is_race_for_name(error))
        yield not is_taken
