"""Names, checksums and sizes."""

import hashlib
import math
import os
from pathlib import Path

import msgspec
import numpy as np


def digest(*values: object) -> str:
    """Return the SHA-256 of values as canonical JSON, which is the same on any machine."""
    return hashlib.sha256(msgspec.json.encode(values, order="sorted")).hexdigest()


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def vocabulary_digest(vocabulary: dict[str, int], size: int) -> str:
    """Return a digest of the ids below `size`, which tokens that are added later leave as it is."""
    return digest(sorted((index, token) for token, index in vocabulary.items() if index < size))


def has_size(path: Path, size: int) -> bool:
    try:
        return path.stat().st_size == size
    except (FileNotFoundError, NotADirectoryError):
        return False


def array_bytes(path: Path) -> int | None:
    """Return the size of a .npy file's values, or None unless it is as long as its header says."""
    try:
        with path.open("rb") as file:  # np.load would open it twice, and map it
            np.lib.format.read_magic(file)
            shape, _, kind = np.lib.format.read_array_header_1_0(file)
            size = math.prod(shape) * int(kind.itemsize)
            return size if file.tell() + size <= os.fstat(file.fileno()).st_size else None
    except (FileNotFoundError, NotADirectoryError, PermissionError, ValueError):
        return None


def is_complete_array(path: Path) -> bool:
    return array_bytes(path) is not None


def sizes_in(folder: Path) -> dict[str, int]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.stat().st_size for path in files}
