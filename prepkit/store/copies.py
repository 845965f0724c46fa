"""Downloaded files, each with a hidden note of its size, checksum and modification time.

The note shows when a copy has been cut short. It also lets a file that is downloaded again get its
first modification time back, which matters because that time enters the names of its parts.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from prepkit.store.commit import new_file, read_json, write_json
from prepkit.store.digest import checksum


class _Note(Struct, frozen=True):
    """What a copy was like when it was downloaded."""

    size: int
    sha256: str
    mtime_ns: int

    @classmethod
    def of(cls, path: Path) -> "_Note":
        status = path.stat()
        return cls(status.st_size, checksum(path), status.st_mtime_ns)


def _note_path(copy: Path) -> Path:
    return copy.with_name(f".{copy.name}.note")


def is_downloaded(copy: Path) -> bool:
    """Return whether a copy is there, and has the size that its note gives, if it has a note."""
    note = read_json(_note_path(copy), _Note)
    return copy.is_file() and (note is None or note.size == copy.stat().st_size)


def renew_note(copy: Path) -> None:
    """Write a note for a copy that has none."""
    if not read_json(_note_path(copy), _Note):
        with suppress(OSError):  # it may lie in someone else's mirror
            write_json(_note_path(copy), _Note.of(copy))


@contextmanager
def new_copy(target: Path) -> Iterator[Path]:
    """Yield a path to download to. It becomes `target`, with a note, if the block succeeds."""
    with new_file(target) as path:
        yield path
        note = _Note.of(path)
        earlier = read_json(_note_path(target), _Note)
        if earlier and earlier.sha256 == note.sha256:
            os.utime(path, ns=(earlier.mtime_ns, earlier.mtime_ns))
        else:
            write_json(_note_path(target), note)
