"""Reading the JSON records that carry a format version: manifests, plans and runs."""

from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from prepkit.errors import DamagedError, InputError

FORMAT_VERSION = 1

T = TypeVar("T")


class _Versioned(Struct):
    """The one field that is read first, as a later release may have changed all the others."""

    format_version: int


def read_versioned(path: Path, kind: type[T]) -> T:
    """Read a stored record, and refuse one from a later release."""
    return decode_versioned(path.read_bytes(), path, kind)


def decode_versioned(raw: bytes, path: Path, kind: type[T]) -> T:
    """Decode the bytes of the record at `path`, and refuse one from a later release."""
    try:
        version = msgspec.json.decode(raw, type=_Versioned).format_version
        if version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this prepkit reads up to "
                f"{FORMAT_VERSION}. Upgrade prepkit."
            )
        return msgspec.json.decode(raw, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedError(
            f"{path} is damaged or was not written by prepkit ({error}). "
            "Run the command that made it again."
        ) from error
