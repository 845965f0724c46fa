"""Who is using cached files, so that `clean` leaves them: outputs, and commands that plan."""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from prepkit.store.commit import read_json, write_json
from prepkit.store.digest import digest
from prepkit.store.index import sealed_version
from prepkit.store.network import make_folder
from prepkit.store.paths import OutputDir, SaveDir

# A mark that is older than this was left by a command that was killed.
_MAX_PLANNING_SECONDS = 6 * 3600


class CacheUse(Struct, frozen=True):
    """The stored results of steps that some outputs rest on."""

    versions: dict[str, str]  # each output's fingerprint, by its path under the save folder
    folders: dict[str, list[str]]  # for each slice's folder, the prefixes of the files in use
    pinned: list[str]  # the names of the pinned files in use


def record_use(save_dir: SaveDir, use: CacheUse) -> None:
    if use.folders:
        write_json(save_dir.users / f"{digest(use.versions)[:32]}.json", use, indent=-1)


def _is_current(save_dir: SaveDir, use: CacheUse) -> bool:
    """Return whether any of the outputs is still at the version that was recorded."""
    return any(
        sealed_version(OutputDir(save_dir.root / path)) == version
        for path, version in use.versions.items()
    )


def recorded_uses(save_dir: SaveDir) -> Iterator[tuple[Path, CacheUse | None]]:
    """Yield each record's path and its content, which is None if it is damaged or out of date."""
    for path in save_dir.users.glob("[!.]*.json"):
        use = read_json(path, CacheUse)
        if use and _is_current(save_dir, use):
            yield path, use
        else:
            yield path, None


def mark_planning(save_dir: SaveDir) -> Path | None:
    """Leave a mark that holds `clean` off. The caller removes it once its run is on disk."""
    if not save_dir.runs.exists():  # then there is nothing to clean
        return None
    mark = save_dir.planning / f"{os.uname().nodename}-{os.getpid()}-{secrets.token_hex(4)}"
    with suppress(OSError):  # planning will say what is wrong with the folder
        make_folder(mark.parent)
        mark.touch()
    return mark


def is_being_planned(save_dir: SaveDir) -> bool:
    """Return whether a command that may still be running has marked that it is planning."""
    for mark in save_dir.planning.glob("*-*-*"):
        host, pid, _ = mark.name.rsplit("-", 2)
        has_ended = host == os.uname().nodename and not Path("/proc", pid).exists()
        with suppress(FileNotFoundError):
            if not has_ended and time.time() - mark.stat().st_mtime < _MAX_PLANNING_SECONDS:
                return True
    return False
