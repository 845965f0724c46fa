"""Opening an output in a few calls at any size, and opening its earlier versions.

A manifest of 300,000 parts is 80 MB. So a large one is also kept in brief, its parts in a table.
"""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from prepkit.errors import InputError
from prepkit.kernels.columns import Array
from prepkit.store.commit import new_file, read_json, write_json
from prepkit.store.digest import is_whole_array
from prepkit.store.manifest import Manifest, SplitInfo, read_manifest
from prepkit.store.network import refresh
from prepkit.store.paths import OutputDir

MANY_PARTS = 1000
# A row for each record batch, or one of no rows for a part that has none.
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
    if not info.parts:  # of a manifest in brief
        return np.asarray(np.load(_table_path(output, info, version)))
    rows = []
    for part in info.parts:
        file = bytes.fromhex(part.name), bytes.fromhex(part.sha256), part.size
        stored = part.chunks or [(0, 0)]
        for place, chunk in enumerate(part.repeated_chunks or stored):
            rows.append((*file, *chunk, not place, *(stored[place] if info.repeats else ())))
    return np.array(rows, _REPEATED_CHUNKS if info.repeats else CHUNKS)


def keep_version(output: OutputDir, manifest: Manifest) -> None:
    splits = dict(manifest.splits)
    for split, info in splits.items():
        if len(info.parts) >= MANY_PARTS:
            with (
                new_file(_table_path(output, info, manifest.fingerprint)) as path,
                path.open("wb") as file,
            ):
                np.save(file, chunks_of(output, info, manifest.fingerprint))
            splits[split] = replace(info, parts=[])
    write_json(output.index / f"{manifest.fingerprint}.json", replace(manifest, splits=splits))


def keep_command(output: OutputDir, version: str, command: str) -> None:
    """It is no part of the manifest, which is the same whichever command made it."""
    if command and not stored_command(output, version):
        write_json(output.index / f"{version}.command", command)


def stored_command(output: OutputDir, version: str) -> str:
    return read_json(output.index / f"{version}.command", str) or ""


def is_large(manifest: Manifest) -> bool:
    return any(len(info.parts) >= MANY_PARTS for info in manifest.splits.values())


def sealed_version(output: OutputDir) -> str | None:
    """The current fingerprint, from the manifest's first lines."""
    with suppress(FileNotFoundError, NotADirectoryError), output.manifest.open("rb") as file:
        match = _FINGERPRINT.search(file.read(256))
        return match[1].decode() if match else None
    return None


def kept_version(output: OutputDir, version: str | None) -> Manifest | None:
    brief = read_json(output.index / f"{version}.json", Manifest) if version else None
    tables = [] if brief is None else [i for i in brief.splits.values() if not i.parts]
    is_whole = all(is_whole_array(_table_path(output, info, str(version))) for info in tables)
    return brief if is_whole else None


def earlier_versions(output: OutputDir) -> list[str]:
    """Return the fingerprints of the versions that rebuilds have replaced, oldest first."""
    retired = {}
    for path in output.index.glob("[!.]*.json"):
        with suppress(FileNotFoundError):
            retired[path.stem] = path.stat().st_mtime_ns
    retired.pop(sealed_version(output) or "", None)
    return sorted(retired, key=retired.__getitem__)


def part_names(output: OutputDir, version: str, split: str) -> set[str]:
    manifest = kept_version(output, version)
    if manifest is None or split not in manifest.splits:
        return set()
    chunks = chunks_of(output, manifest.splits[split], version)
    return {bytes(name).hex() for name in chunks["name"]}


def brief_manifest(output: OutputDir, version: str | None = None) -> Manifest:
    """As `read_manifest`, but a large split lists no parts. `version` starts a fingerprint."""
    refresh(output.manifest)  # or this host might open the version that it opened last
    current = sealed_version(output)
    if version is None or (len(version) >= 8 and current and current.startswith(version)):
        is_long = current and output.manifest.stat().st_size > 100 * MANY_PARTS
        return (kept_version(output, current) if is_long else None) or read_manifest(output)
    known = sorted({path.stem for path in output.index.glob("[!.]*.json")} | {current or ""} - {""})
    named = [name for name in known if len(version) >= 8 and name.startswith(version)]
    if found := kept_version(output, named[0] if len(named) == 1 else None):
        return found
    raise InputError(
        f"{output.root} has no version {version!r}: `clean --versions` removes earlier ones. Give "
        f"8 or more characters of one of: {', '.join(name[:16] for name in known) or 'none'}."
    )
