"""All that a network file system may get wrong, and what to do about it.

A client remembers for up to a minute that a name was missing, which file a name stood for, and that
a file was there. Listing a folder is always answered by the server, and fixes the first two. While
the servers are down, any call may fail.
"""

import errno
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

log = logging.getLogger("prepkit")

T = TypeVar("T")

OUTAGE_SECONDS = 600  # how long a call is tried again while the file server is down
RETRY_SECONDS = 2
REMEMBERED_SECONDS = 65  # a little longer than a client remembers a missing name
_OUTAGE_ERRORS = (errno.ESTALE, errno.EIO, errno.ENOTCONN, errno.ETIMEDOUT, errno.EHOSTDOWN)


def names_in(folder: Path) -> set[str]:
    """List a folder, which always asks the server. A missing folder counts as empty."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return set(os.listdir(folder))  # noqa: PTH208
    return set()


def refresh(path: Path) -> bool:
    """Have this host forget what it remembers of a name. Return whether the name is there now."""
    if not path.parent.exists() and not refresh(path.parent):
        return False
    try:
        return path.name in names_in(path.parent)
    except PermissionError:  # a folder that may be entered and not listed
        return path.exists()


def make_folder(folder: Path) -> None:
    """Make a folder and its parents. Another host may have made any of them a moment ago."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, FileNotFoundError):
        if folder.parent == folder:
            raise
        if not (refresh(folder) and folder.is_dir()):
            make_folder(folder.parent)
            try:
                folder.mkdir(exist_ok=True)
            except FileExistsError:
                if not (refresh(folder) and folder.is_dir()):
                    raise


def create(path: Path, make: Callable[[Path], object]) -> None:
    """Call `make` to create a file or folder, and make its parent only if that is missing."""
    with suppress(FileNotFoundError, NotADirectoryError):
        make(path)
        return
    deadline = time.monotonic() + REMEMBERED_SECONDS
    while True:
        make_folder(path.parent)
        try:
            make(path)
        except FileNotFoundError:  # this host may still remember the new folder as missing
            if time.monotonic() > deadline:
                raise
            refresh(path.parent)
            time.sleep(RETRY_SECONDS)
        else:
            return


def is_race_for_name(error: OSError) -> bool:
    """Return whether making a name failed because another host was making or removing it."""
    return error.errno in (errno.EEXIST, errno.ENOENT)


def is_name_taken(error: OSError, target: Path) -> bool:
    """Return whether a folder could not be renamed because its new name stands for something."""
    if error.errno == errno.EPERM:  # all that sshfs can say of a failure
        return refresh(target)
    return error.errno in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR)


def is_outage(error: BaseException | None) -> bool:
    """Return whether an error says that the file server failed, and nothing about the files."""
    return isinstance(error, OSError) and error.errno in _OUTAGE_ERRORS


def through_outages(action: Callable[[], T]) -> T:
    """Call `action`, which must be safe to repeat, until the file server answers or time is up."""
    deadline = None
    while True:
        try:
            return action()
        except OSError as error:
            if not is_outage(error) or (deadline and time.monotonic() > deadline):
                raise
            if deadline is None:
                log.warning("The file system does not answer (%s). Trying again.", error.strerror)
                deadline = time.monotonic() + OUTAGE_SECONDS
        time.sleep(RETRY_SECONDS)
