"""Switching an output from one version to the next.

Parts never change, so only the *entry points* are switched: the files that readers open by a fixed
name, which are the manifest, the index for `datasets`, the exports and the tokenizer.
"""

import os
import secrets
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
from msgspec import Struct

from prepkit.errors import DamagedError
from prepkit.store.column_info import Columns
from prepkit.store.commit import discard, read_json, sync, write_json
from prepkit.store.digest import has_size, is_complete_array
from prepkit.store.index import is_large, keep_version
from prepkit.store.integrity import find_damage
from prepkit.store.manifest import Manifest
from prepkit.store.network import is_name_taken
from prepkit.store.parts import map_part
from prepkit.store.paths import README_MARK, OutputDir, damage_mark
from prepkit.store.versioned import read_versioned

_PATIENCE_SECONDS = 2  # a switch takes milliseconds


def _feature(kind: pa.DataType) -> dict[str, Any]:
    if pa.types.is_large_list(kind):
        return {"_type": "LargeList", "feature": _feature(kind.value_type)}
    if pa.types.is_fixed_size_list(kind):
        return {"_type": "Sequence", "feature": _feature(kind.value_type), "length": kind.list_size}
    name = f"float{kind.bit_width}" if pa.types.is_floating(kind) else str(kind)
    return {"_type": "Value", "dtype": name}


def features(schema: pa.Schema, columns: Columns, label_names: list[str]) -> dict[str, Any]:
    """Describe the columns as `datasets` does in its JSON, with the names of any classes."""
    described = {field.name: _feature(field.type) for field in schema}
    for name, column in columns.items():
        if column.meaning == "class" and label_names and name in described:
            described[name] = {"_type": "ClassLabel", "names": label_names}
    return described


def write_index(draft: OutputDir, output: OutputDir, manifest: Manifest) -> None:
    """Write into `draft` the files with which `datasets` opens the parts in `output`."""
    for split, info in manifest.splits.items():
        first = output.part(split, info.parts[0].name).data
        schema, _ = map_part(first, info.parts[0].chunks)
        dataset_info = {
            "description": "SYNTHETIC rows made by prepkit." if manifest.synthetic else "",
            "features": features(schema, manifest.columns, manifest.label_names),
        }
        state: dict[str, Any] = {
            "_data_files": [{"filename": f"{part.name}/{first.name}"} for part in info.parts],
            # Derived from the content, or a user's `.map` would return an older version's rows.
            "_fingerprint": info.fingerprint[:16],
            "_format_columns": None,
            "_format_kwargs": {},
            "_format_type": None,
            "_output_all_columns": False,
            "_split": None,
        }
        write_json(draft.info(split), dataset_info)
        write_json(draft.state(split), state)
    write_json(draft.dataset_dict, {"splits": list(manifest.splits)})


def last_manifest(output: OutputDir) -> Manifest | None:
    """Return the manifest of the latest sealed version, even after a switch that was killed."""
    for path in (output.manifest, output.retired_manifest):
        with suppress(FileNotFoundError, NotADirectoryError, DamagedError):
            return read_versioned(path, Manifest)
    return None


class _State(Struct, rename=lambda name: f"_{name}"):
    """What is read back of a split's state.json, whose keys start with an underscore."""

    fingerprint: str
    data_files: list[dict[str, str]]


def indexed_parts(output: OutputDir, split: str) -> set[str]:
    """Return the parts that `datasets` would read, which show what a lost manifest had sealed."""
    state = read_json(output.state(split), _State)
    if state is None:
        return set()
    return {file["filename"].partition("/")[0] for file in state.data_files}


def _readme_bytes(output: OutputDir) -> bytes:
    with suppress(FileNotFoundError):
        return output.readme.read_bytes()
    return b""


def _is_prepkits(readme: bytes) -> bool:
    """Return whether a README is prepkit's, or what a purge has left of that."""
    return README_MARK.encode().startswith(readme[: len(README_MARK)])


def _lacks_readme(output: OutputDir) -> bool:
    """Return whether the README is missing or cut short. One that a user wrote is left alone."""
    readme = _readme_bytes(output)
    return _is_prepkits(readme) and readme.count(README_MARK.encode()) < 2


def is_complete(output: OutputDir, manifest: Manifest) -> bool:
    """Return whether every file of this version is in place."""
    for split, info in manifest.splits.items():
        state = read_json(output.state(split), _State)
        is_indexed = state and state.fingerprint == info.fingerprint[:16]
        if not (is_indexed and read_json(output.info(split), msgspec.Raw)):
            return False
    for name, size in manifest.tokenizer_files.items():
        if not has_size(output.tokenizer / name, size):
            return False
    if manifest.has_words and not is_complete_array(output.words(manifest.tokenizer.digest)):
        return False
    if manifest.build_version > 1 and _lacks_readme(output):  # the first builds have none
        return False
    is_switched = not (output.switching.exists() or output.retired_manifest.exists())
    splits = read_json(output.dataset_dict, dict[str, Any])
    return (
        is_switched
        and bool(splits)
        and output.manifest.is_file()
        and not find_damage(output, manifest)
    )


def _take_turn(turn: Path, output: OutputDir) -> list[Manifest]:
    """Rename the folder `turn` to `.switching`, which only one sealer can hold at a time.

    A sealer that holds it for too long is taken for dead, and ousted. Return the manifests of the
    ousted versions, as some of their files may already be in the output.
    """
    ousted: list[Manifest] = []
    while True:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                turn.rename(output.switching)
                return ousted
            except OSError as error:
                if not turn.exists():  # NFS can report a failure after a success
                    return ousted
                if not is_name_taken(error, output.switching):
                    raise
            if time.monotonic() >= deadline:
                break
            time.sleep(0.02)
        for path in output.switching.glob("*/manifest.json"):
            if manifest := read_json(path, Manifest):
                ousted.append(manifest)
        discard(output.switching)


def _entry_points(output: OutputDir, versions: list[Manifest]) -> list[Path]:
    """Return every entry point that any of these versions may have, the manifest first."""
    paths = [output.manifest, output.dataset_dict]
    if any(version.tokenizer_files for version in versions):
        paths.append(output.tokenizer)
    for version in versions:
        for split, info in version.splits.items():
            exports = [output.export(split, suffix) for suffix in sorted({"pt", *info.files})]
            paths += [output.state(split), output.info(split), *exports, *map(damage_mark, exports)]
    return list(dict.fromkeys(paths))


def _move_in(held: OutputDir, output: OutputDir, new: Manifest, others: list[Manifest]) -> None:
    """Take every version's entry points out of `output`, and move those of `new` in.

    `held` is the draft, inside `.switching`. What is taken out goes there too.
    """

    def take_out(path: Path) -> None:
        with suppress(FileNotFoundError):
            path.replace(held.root / f".old-{secrets.token_hex(8)}")

    with suppress(FileNotFoundError):
        held.retired_manifest.replace(output.retired_manifest)
    for path in _entry_points(output, [*others, new]):
        take_out(path)
    if held.readme.exists() and _is_prepkits(_readme_bytes(output)):
        held.readme.replace(output.readme)
    for split, info in new.splits.items():
        held.info(split).replace(output.info(split))
        held.state(split).replace(output.state(split))
        sync(output.split(split))
        for suffix in info.files:
            held.export(split, suffix).replace(output.export(split, suffix))
    if new.tokenizer_files:
        held.tokenizer.replace(output.tokenizer)
    held.dataset_dict.replace(output.dataset_dict)
    held.manifest.replace(output.manifest)
    take_out(output.retired_manifest)


def _touch_retired_parts(output: OutputDir, old: Manifest, new: Manifest) -> None:
    """Touch the parts that only `old` holds, as `clean` counts a part's age from its last use."""
    staying = {part.name for info in new.splits.values() for part in info.parts}
    for split, info in old.splits.items():
        for name in {part.name for part in info.parts} - staying:
            with suppress(OSError):
                os.utime(output.part(split, name).root)


def switch(draft: OutputDir, output: OutputDir, new: Manifest, old: Manifest | None) -> bool:
    """Put a drafted version in place of `old`. Return False if another sealer got in between.

    The old version's entry points all go before any new one comes, and the manifest comes last,
    so whichever files a kill leaves belong to one version. Old parts stay for their readers.

    Sealers take turns with no lock. The draft, alone in its folder, becomes `.switching/<name>`,
    and every step is a rename into or out of it. So a sealer that seems dead can be ousted
    safely: if it does go on, each of its steps fails.
    """
    if old:
        _touch_retired_parts(output, old, new)
    if old and old.fingerprint != new.fingerprint:
        keep_version(output, old)
    if is_large(new):
        keep_version(output, new)
    if old:
        write_json(draft.retired_manifest, old)
    ousted = _take_turn(draft.root.parent, output)
    other_versions = [old, *ousted] if old else ousted
    held = output.switching / draft.root.name
    is_unchanged = last_manifest(output) == old
    try:
        if is_unchanged:
            _move_in(OutputDir(held), output, new, other_versions)
    except FileNotFoundError:
        if held.exists():
            raise
        return False  # this sealer was ousted
    shutil.rmtree(held, ignore_errors=True)
    with suppress(OSError):  # it is the next sealer's by now
        output.switching.rmdir()
    sync(output.root)
    return is_unchanged
