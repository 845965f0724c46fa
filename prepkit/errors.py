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

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


# A Path has made one slash of a URL's two. A password may hold a slash, but a port is a number.
_URL_START = r"(\b[a-z][a-z0-9+.-]{0,20}://|\b(?:https?|s3|gs):/)"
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
    option: str | None = None  # the one at fault, so that its line in a job file can be named


@contextmanager
def blaming(option: str | None) -> Iterator[None]:
    """Put an InputError down to an option, unless it knows its own."""
    try:
        yield
    except InputError as error:
        error.option = error.option or option
        raise


@cache
def require_extra(extra: str, user: str, *packages: str) -> str:
    """Return the version of the first of an extra's packages, or say how to install them."""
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
    """A record is unusable, and others are not."""

    def __init__(self, message: str) -> None:
        super().__init__(f"{message} Fix it, or add --skip-bad.")


class SyntheticDataWarning(UserWarning):
    """The rows at hand are made up."""


def suggest(value: str, choices: Iterable[str]) -> str:
    """A sentence with the nearest valid choice, and one with the others."""
    names = list(choices)
    by_folded = {name.casefold(): name for name in names}
    nearest = difflib.get_close_matches(value.casefold(), by_folded, n=1, cutoff=0.5)
    guess = f"Did you mean {by_folded[nearest[0]]!r}? " if nearest else ""
    more = ", ..." if len(names) > 20 else ""
    return f"{guess}Choices: {', '.join(names[:20]) or 'none'}{more}."


def unknown(kind: str, value: str, choices: Iterable[str]) -> InputError:
    return InputError(f"Unknown {kind} {value!r}. {suggest(value, choices)}")


def require_at_least(least: int, **values: int | None) -> None:
    for name, value in values.items():
        if value is not None and not (isinstance(value, Integral) and value >= least):
            whole = "" if isinstance(value, Integral) else " and whole"
            raise InputError(f"{name} must be at least {least}{whole}, not {value!r}.")


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError)


def _what_is_full(error: OSError, path: str | None) -> str:
    with suppress(OSError, StopIteration, TypeError):
        disk = os.statvfs(next(folder for folder in Path(path or "").parents if folder.exists()))
        if disk.f_files and not disk.f_favail:
            return "No inode is left, so remove some files"
        if error.errno == errno.EDQUOT or disk.f_bavail * disk.f_frsize > 1 << 30:
            return "The disk has room, so a quota of bytes or of files is reached. Free some space"
    return "Free some space"


def explain(error: BaseException) -> str:
    """An error as one message, with no traceback."""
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
            message += (
                f". {_what_is_full(error, path)} (see `prepkit clean`); what was sealed before is "
                "intact."
            )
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
