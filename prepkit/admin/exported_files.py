"""The .pt, Parquet and Megatron files inside outputs, which their Arrow parts can give again."""

from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from prepkit.admin.clean import Leftover, busy_outputs
from prepkit.errors import InputError
from prepkit.store.commit import lock, write_json
from prepkit.store.index import brief_manifest, is_large, keep_version
from prepkit.store.integrity import find_damage
from prepkit.store.manifest import read_manifest
from prepkit.store.paths import OutputDir, SaveDir, damage_mark


def find_exported(save_dir: SaveDir) -> list[Leftover]:
    """Return every exported file that the outputs' manifests list."""
    leftovers = []
    for output in save_dir.outputs():
        with suppress(InputError, PermissionError):  # what cannot be read is left alone
            for split, info in brief_manifest(output).splits.items():
                for suffix, file in info.files.items():
                    path = output.export(split, suffix)
                    kind = f".{suffix} files"
                    leftovers.append(Leftover(kind, path, file.size, inodes=1, is_due=True))
    return leftovers


def _remove_from(output: OutputDir) -> list[Path]:
    """Remove one output's exported files, unless its parts are damaged. Return their paths."""
    manifest = read_manifest(output)
    if find_damage(output, manifest, exports=False):  # then they may be all that is left
        return []
    splits = {name: replace(info, pt=None, exports={}) for name, info in manifest.splits.items()}
    new_manifest = replace(manifest, splits=splits)
    # The manifest is written first, so that after a kill it lists no file that has gone.
    if is_large(manifest):
        keep_version(output, new_manifest)
    write_json(output.manifest, new_manifest)
    paths = [
        output.export(split, suffix)
        for split, info in manifest.splits.items()
        for suffix in info.files
    ]
    for path in (*paths, *map(damage_mark, paths)):
        path.unlink(missing_ok=True)
    return paths


def remove_exported(save_dir: SaveDir, files: list[Leftover]) -> list[Leftover]:
    """Remove exported files, but not of outputs that a run is working on. Return those removed."""
    removed = set[Path]()
    for root in {file.path.parent for file in files} - busy_outputs(save_dir):
        with suppress(PermissionError), lock(save_dir.locks, str(root)):
            removed.update(_remove_from(OutputDir(root)))
    return [file for file in files if file.path in removed]
