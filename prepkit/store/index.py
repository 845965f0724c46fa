"""Opening an output in a few calls at any size, and opening its earlier versions.

A manifest of 300,000 parts is 80 MB. So a large one also gets a *brief* copy in the output's index,
which lists no parts and has them in a numpy table beside it.
"""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from prepkit.errors import InputError
from prepkit.kernels.columns import Array
from prepkit.store.commit import new_file, read_json, write_json
from prepkit.store.digest import is_complete_array
from prepkit.store.manifest import Manifest, SplitInfo, read_manifest
from prepkit.store.network import refresh
from prepkit.store.paths import OutputDir

MANY_PARTS = 1000
_MIN_BYTES_PER_PART = 100  # in a manifest
_MIN_VERSION_CHARACTERS = 8
# The table has an entry for each record batch. An empty part gets one entry, of no rows.
CHUNKS = np.dtype(
    [
        ("name", "V32"),
        ("sha256", "V32"),
        ("size", "<i8"),
        ("rows", "<i8"),
        ("tokens", "<i8"),
        ("is_first", "?"),
    ]
)
# Where rows come several times, `rows` and `tokens` count each time.
_REPEATED_CHUNKS = np.dtype([*CHUNKS.descr, ("stored_rows", "<i8"), ("stored_tokens", "<i8")])
_FINGERPRINT = re.compile(rb'"fingerprint": ?"([0-9a-f]{64})"')


def _table_path(output: OutputDir, info: SplitInfo, version: str) -> Path:
    return output.index / f"{version}-{info.fingerprint[:16]}.npy"


def chunks_of(output: OutputDir, info: SplitInfo, version: str) -> Array:
    """Return the table of a split's record batches, whose type is CHUNKS."""
    if not info.parts:  # the manifest is a brief one
        return np.asarray(np.load(_table_path(output, info, version)))
    entries = []
    for part in info.parts:
        file = (bytes.fromhex(part.name), bytes.fromhex(part.sha256), part.size)
        stored_chunks = part.chunks or [(0, 0)]
        for index, (rows, tokens) in enumerate(part.repeated_chunks or stored_chunks):
            is_first = index == 0
            stored_counts = stored_chunks[index] if info.repeats else ()
            entries.append((*file, rows, tokens, is_first, *stored_counts))
    return np.array(entries, _REPEATED_CHUNKS if info.repeats else CHUNKS)


def keep_version(output: OutputDir, manifest: Manifest) -> None:
    """Write a manifest into the output's index, with the parts of large splits in tables."""
    splits = dict(manifest.splits)
    for split, info in splits.items():
        if len(info.parts) >= MANY_PARTS:
            table_path = _table_path(output, info, manifest.fingerprint)
            with new_file(table_path) as draft, draft.open("wb") as file:
                np.save(file, chunks_of(output, info, manifest.fingerprint))
            splits[split] = replace(info, parts=[])
    write_json(output.index / f"{manifest.fingerprint}.json", replace(manifest, splits=splits))


def keep_command(output: OutputDir, version: str, command: str) -> None:
    """Record the first command that made a version.

    It stays out of the manifest, which must be the same whichever command made it.
    """
    if command and not stored_command(output, version):
        write_json(output.index / f"{version}.command", command)


def stored_command(output: OutputDir, version: str) -> str:
    return read_json(output.index / f"{version}.command", str) or ""


def is_large(manifest: Manifest) -> bool:
    return any(len(info.parts) >= MANY_PARTS for info in manifest.splits.values())


def sealed_version(output: OutputDir) -> str | None:
    """Return the current fingerprint, if there is one. It reads only the manifest's first lines."""
    with suppress(FileNotFoundError, NotADirectoryError), output.manifest.open("rb") as file:
        match = _FINGERPRINT.search(file.read(256))
        return match[1].decode() if match else None
    return None


def kept_version(output: OutputDir, version: str | None) -> Manifest | None:
    """Return a version's manifest from the index, or None if it or one of its tables is lost."""
    if not version:
        return None
    manifest = read_json(output.index / f"{version}.json", Manifest)
    if manifest is None:
        return None
    for info in manifest.splits.values():
        if not info.parts and not is_complete_array(_table_path(output, info, version)):
            return None
    return manifest


def earlier_versions(output: OutputDir) -> list[str]:
    """Return the fingerprints of the versions that rebuilds have replaced, oldest first."""
    time_replaced = {}
    for path in output.index.glob("[!.]*.json"):
        with suppress(FileNotFoundError):
            time_replaced[path.stem] = path.stat().st_mtime_ns
    time_replaced.pop(sealed_version(output) or "", None)
    return sorted(time_replaced, key=lambda version: time_replaced[version])


def part_names(output: OutputDir, version: str, split: str) -> set[str]:
    """Return the names of the parts that a split has in one of the index's versions."""
    manifest = kept_version(output, version)
    if manifest is None or split not in manifest.splits:
        return set()
    chunks = chunks_of(output, manifest.splits[split], version)
    return {bytes(name).hex() for name in chunks["name"]}


def _is_start_of(prefix: str, fingerprint: str) -> bool:
    return len(prefix) >= _MIN_VERSION_CHARACTERS and fingerprint.startswith(prefix)


def brief_manifest(output: OutputDir, version: str | None = None) -> Manifest:
    """Return an output's manifest, in which a large split may list no parts.

    `version` is the start of a fingerprint. By default it is the current one.
    """
    refresh(output.manifest)  # or this host might open the version that it opened last
    current = sealed_version(output)
    if version is None or (current and _is_start_of(version, current)):
        brief = None
        if current and output.manifest.stat().st_size > _MIN_BYTES_PER_PART * MANY_PARTS:
            brief = kept_version(output, current)
        return brief or read_manifest(output)

    fingerprints = {path.stem for path in output.index.glob("[!.]*.json")}
    if current:
        fingerprints.add(current)
    matches = [name for name in fingerprints if _is_start_of(version, name)]
    if len(matches) == 1 and (manifest := kept_version(output, matches[0])):
        return manifest
    choices = ", ".join(name[:16] for name in sorted(fingerprints)) or "none"
    raise InputError(
        f"{output.root} has no version {version!r}: `clean --versions` removes earlier ones. Give "
        f"{_MIN_VERSION_CHARACTERS} or more characters of one of: {choices}."
    )
