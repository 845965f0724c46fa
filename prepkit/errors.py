"""The errors that users see: one message each, with the cause and the remedy."""

import difflib
import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from numbers import Integral
from pathlib import Path

_MAX_CHOICES = 20
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# A URL that has been through Path has one slash for its two.
_URL_START = r"(\b[a-z][a-z0-9+.-]{0,20}://|\b(?:https?|s3|gs):/)"
# A password may hold a slash. What follows a colon is a port instead if it is a number.
_URL_USER = re.compile(_URL_START + r"(?:[^/\s]*|[^/\s:]+:(?!\d+/)\S*)@")
_URL_QUERY = re.compile(r"(\bhttps?:/[^\s?]*)\?[^\s'\"]*[^\s'\".,:;)]")
_SECRET_VARIABLE = re.compile(r"\b([A-Z0-9_]*(?:TOKEN|SECRET|PASSWORD|KEY)[A-Z0-9_]*)=[^\s$]\S*")


def without_secrets(text: str) -> str:
    """Hide URLs' passwords and queries, and the values of variables such as HF_TOKEN."""
    text = _URL_QUERY.sub(r"\1", _URL_USER.sub(r"\1", text))
    return _SECRET_VARIABLE.sub(r"\1=...", text)


class PrepkitError(Exception):
    """Work failed."""

    exit_status = 1

    def __init__(self, message: str) -> None:
        super().__init__(without_secrets(message))  # messages quote what the user has typed


class InputError(PrepkitError, ValueError):
    """The request or the data is at fault, so trying again unchanged cannot help."""

    exit_status = 2
    cause = "bad input"  # as status names it
    option: str | None = None  # the option at fault, so that its line in a job file can be named


@contextmanager
def blaming(option: str | None) -> Iterator[None]:
    """Blame an option for any InputError in the block that does not name one already."""
    try:
        yield
    except InputError as error:
        error.option = error.option or option
        raise


@cache
def require_extra(extra: str, user: str, *packages: str) -> str:
    """Return the version of the first of an extra's packages, or say how to install them.

    Args:
        user: What needs the extra, such as a flag, for the message.
    """
    from importlib.metadata import PackageNotFoundError, version

    try:
        versions = list(map(version, packages))
    except PackageNotFoundError:
        raise InputError(f"{user} needs an extra: pip install '.[{extra}]'.") from None
    return versions[0]


class NotReadyError(PrepkitError):
    """Work needs what an earlier stage has not made, so the fault is that stage's."""


class UsageError(PrepkitError):
    """Bad usage that must not be a ValueError, which the flag parser would reword."""

    exit_status = 2


class UnreachableError(InputError):
    """A source cannot be reached: the one failure that synthetic rows may stand in for."""

    cause = "unreachable"


class DamagedError(InputError):
    """A file that prepkit stored is lost, cut short or overwritten."""

    cause = "damaged file"


class LossError(InputError):
    """A new version would replace data that it does not hold."""

    cause = "would replace"


class RecordError(InputError):
    """One record is unusable. Whoever knows its file and line adds them."""

    cause = "bad record"


class SkippableError(RecordError):
    """One record is unusable, and --skip-bad would be a sound way past it."""

    def __init__(self, message: str) -> None:
        super().__init__(f"{message} Fix it, or add --skip-bad.")


class SyntheticDataWarning(UserWarning):
    """The rows at hand are made up."""


def suggest(value: str, choices: Iterable[str]) -> str:
    """Return a sentence with the choice nearest to a wrong value, and one with all the choices."""
    names = list(choices)
    if not names:
        return "There is nothing to choose from."
    by_folded = {name.casefold(): name for name in names}
    nearest = difflib.get_close_matches(value.casefold(), by_folded, n=1, cutoff=0.5)
    guess = f"Did you mean {by_folded[nearest[0]]!r}? " if nearest else ""
    listed = ", ".join(names[:_MAX_CHOICES])
    if len(names) > _MAX_CHOICES:
        listed += ", ..."
    return f"{guess}Choices: {listed}."


def unknown(kind: str, value: str, choices: Iterable[str]) -> InputError:
    """Return the error for a value that is not among the choices. `kind` is a noun for it."""
    return InputError(f"Unknown {kind} {value!r}. {suggest(value, choices)}")


def require_at_least(least: int, **values: int | None) -> None:
    """Refuse any of the named values that is too small or not whole. None is allowed."""
    for name, value in values.items():
        if value is None:
            continue
        if not isinstance(value, Integral):
            raise InputError(f"{name} must be at least {least} and whole, not {value!r}.")
        if value < least:
            raise InputError(f"{name} must be at least {least}, not {value!r}.")


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError)


def _full_disk_remedy(error: OSError, path: str | None) -> str:
    """Say what to do, which depends on whether bytes, inodes or a quota ran out."""
    with suppress(OSError, StopIteration, TypeError):
        disk = os.statvfs(next(folder for folder in Path(path or "").parents if folder.exists()))
        if disk.f_files and not disk.f_favail:
            return "No inode is left, so remove some files"
        free_bytes = disk.f_bavail * disk.f_frsize
        if error.errno == errno.EDQUOT or free_bytes > 1 << 30:
            return "The disk has room, so a quota of bytes or of files is reached. Free some space"
    return "Free some space"


def explain(error: BaseException) -> str:
    """Return any error as one message for the user, with no traceback and no secrets."""
    if isinstance(error, PrepkitError):
        return str(error)
    if is_out_of_memory(error):
        detail = f" ({error})" if isinstance(error, MemoryError) and str(error) else ""
        return (
            f"prepkit ran out of memory{detail}. Use fewer --workers, or give a Slurm job more "
            "with --mem. A login node may limit each user's memory, so from there run the command "
            "inside a job, as with `srun --mem 16G`. Finished parts are kept."
        )
    if isinstance(error, OSError) and error.strerror:
        path = error.filename2 or error.filename
        message = f"{path}: {error.strerror}" if path else error.strerror
        if is_disk_full(error):
            remedy = _full_disk_remedy(error, path)
            message += f". {remedy} (see `prepkit clean`); what was sealed before is intact."
    else:
        message = f"{type(error).__name__}: {error}"
    return without_secrets(message)


def printable(text: str) -> str:
    """Escape what could drive a terminal. Line breaks stay."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """Return a number with its noun, such as "1 output" or "2,500 outputs".

    Give `plural` where adding an s is wrong: `counted(n, "copy", "copies")`, or with a verb,
    `counted(n, "file is", "files are")`.
    """
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {plural or noun + 's'}"
