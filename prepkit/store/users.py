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
    versions: dict[str, str]  # of some outputs, by their paths under the save folder
    folders: dict[str, list[str]]  # of slices, with how the names of the files in use there start
    pinned: list[str]


def record_use(save_dir: SaveDir, use: CacheUse) -> None:
    if use.folders:
        write_json(save_dir.users / f"{digest(use.versions)[:32]}.json", use, indent=-1)


def uses(save_dir: SaveDir) -> Iterator[tuple[Path, CacheUse | None]]:
    """Yield each list's path, with the list if one of its outputs is still at that version."""
    for path in save_dir.users.glob("[!.]*.json"):
        use = read_json(path, CacheUse)
        versions = use.versions.items() if use else ()
        is_current = any(sealed_version(OutputDir(save_dir.root / o)) == v for o, v in versions)
        yield path, use if is_current else None


def mark_planning(save_dir: SaveDir) -> Path | None:
    """Leave a mark, which the caller removes once its run can speak for itself."""
    if not save_dir.runs.exists():  # then there is nothing to clean
        return None
    mark = save_dir.planning / f"{os.uname().nodename}-{os.getpid()}-{secrets.token_hex(4)}"
    with suppress(OSError):  # planning will say what is wrong with the folder
        make_folder(mark.parent)
        mark.touch()
    return mark


def is_being_planned(save_dir: SaveDir) -> bool:
    for mark in save_dir.planning.glob("*-*-*"):
        host, pid, _ = mark.name.rsplit("-", 2)
        has_ended = host == os.uname().nodename and not Path("/proc", pid).exists()
        with suppress(FileNotFoundError):
            if not has_ended and time.time() - mark.stat().st_mtime < _MAX_PLANNING_SECONDS:
                return True
    return False
