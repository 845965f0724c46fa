"""Files that decide what code a job runs. In a group's save folder, others could replace them."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from prepkit.errors import InputError
from prepkit.store.commit import temporary_folder

PRIVATE = 0o600  # for what may hold a secret
OWNER_WRITES = 0o644


def _is_only_mine(status: os.stat_result) -> bool:
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _keeps_owners(folder: Path) -> bool:
    """Return whether a file system keeps owners and modes. Some give all files the same ones."""
    with suppress(OSError), temporary_folder(folder / "probe") as scratch:
        probe = scratch / "probe"
        probe.touch(PRIVATE)
        return _is_only_mine(probe.stat())
    return True


@contextmanager
def open_trusted(path: Path) -> Iterator[BinaryIO]:
    """Open a file that only this user can have written, or raise InputError.

    It is the open file that is checked, so it cannot be swapped afterwards.
    """
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
        status = os.fstat(file.fileno())
        if not _is_only_mine(status) and _keeps_owners(path.parent):
            is_mine = status.st_uid == os.getuid()
            fault = "others can write to it" if is_mine else f"user {status.st_uid} owns it"
            raise InputError(
                f"{path} decides what code runs under your name, and {fault}, so it is refused. "
                "Give the command that prepares the data again yourself."
            )
        yield file
