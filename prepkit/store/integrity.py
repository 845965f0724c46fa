"""Whether an output's files are those that its manifest lists: by size, or by checksum."""

from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from pathlib import Path

from prepkit.errors import DamagedError
from prepkit.store.digest import checksum
from prepkit.store.manifest import FileInfo, Manifest
from prepkit.store.parts import mark_damaged
from prepkit.store.paths import OutputDir, damage_mark

_HASHING_THREADS = 4


def listed_files(
    output: OutputDir, manifest: Manifest, *, exports: bool = True
) -> dict[Path, FileInfo]:
    """Return the data file of every part, and with `exports` every exported file too."""
    files: dict[Path, FileInfo] = {}
    for split, info in manifest.splits.items():
        for part in info.parts:
            files[output.part(split, part.name).data] = FileInfo(part.size, part.sha256)
        if exports:
            for suffix, file in info.files.items():
                files[output.export(split, suffix)] = file
    return files


def find_damage(output: OutputDir, manifest: Manifest, *, exports: bool = True) -> str | None:
    """Name the first file that is missing, has another size or failed a check. It reads no data."""
    # An Arrow stream cut between record batches reads without error, so sizes matter.
    for path, file in listed_files(output, manifest, exports=exports).items():
        if not path.is_file():
            return f"{path} is missing"
        if damage_mark(path).exists():
            return f"{path} has the wrong checksum"
        size = path.stat().st_size
        if size != file.size:
            return f"{path} has {size:,} bytes, not {file.size:,}"
    return None


def verify_checksums(files: dict[Path, FileInfo], threads: int = 1) -> None:
    """Hash the files. Mark those that are wrong for the next run, and raise DamagedError."""

    def is_wrong(path: Path) -> bool:
        return not path.is_file() or checksum(path) != files[path].sha256

    with ThreadPoolExecutor(threads) as pool:
        damaged = list(compress(files, pool.map(is_wrong, files)))
    if damaged:
        remedies = [mark_damaged(path) for path in damaged]
        more = f" and {len(damaged) - 1} more" if len(damaged) > 1 else ""
        raise DamagedError(f"Wrong checksum: {damaged[0]}{more}. {remedies[0]}")


def require_undamaged(output: OutputDir, manifest: Manifest) -> None:
    """Check the size and then the checksum of every file of an output."""
    if damage := find_damage(output, manifest):
        raise DamagedError(f"{damage}. Run the command that made it again: it rebuilds only that.")
    verify_checksums(listed_files(output, manifest), _HASHING_THREADS)
