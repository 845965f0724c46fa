"""Removing what prepkit itself left and nothing needs: old parts, temporary folders, old runs."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from prepkit.errors import DamagedError, InputError
from prepkit.launch.overlap import surveyed
from prepkit.launch.run import Run
from prepkit.stages import STAGES
from prepkit.store.commit import discard
from prepkit.store.index import earlier_versions, part_names, sealed_version
from prepkit.store.paths import PART_NAME, OutputDir, PartDir, SaveDir, damage_mark
from prepkit.store.switch import indexed_parts, last_manifest
from prepkit.store.users import is_being_planned, uses

_TEMPORARY = re.compile(r"\.tmp-[0-9a-f]{16}")
# Planning downloads and stages before it has a run that could vouch for its temporary files.
_PLANNING_SECONDS = 3600
_VERSION = "earlier version"


class Leftover(NamedTuple):
    kind: str
    path: Path
    size: int
    inodes: int
    is_due: bool  # it has been out of use for long enough

    @property
    def is_of_version(self) -> bool:
        """Whether a sealed version holds it. A training run may be reading that at any age."""
        return self.kind.startswith(_VERSION)


def _tree(path: Path) -> list[os.stat_result]:
    return [entry.lstat() for entry in (path, *(path.rglob("*") if path.is_dir() else ()))]


def _is_only_a_part(path: Path) -> bool:
    """False if someone has put other files in it, as `datasets.map` does."""
    part = PartDir(path)
    ours = {part.data, part.receipt, part.origins, part.drops, damage_mark(part.data)}
    return set(path.iterdir()) <= ours


def _is_damaged(run: Run) -> bool:
    try:
        run.launch(), run.plan
    except DamagedError:
        return not run.is_being_written()
    return False


def _live_runs(save_dir: SaveDir, cutoff: float) -> list[Run]:
    return [
        run
        for run, survey in surveyed(Run.all(save_dir))
        if survey.is_live
        or any(not element.ended for element in survey.elements)
        or (survey.is_unqueued and survey.launch.created >= cutoff)
    ]


def busy_outputs(save_dir: SaveDir) -> set[Path]:
    plans = [run.plan for run in _live_runs(save_dir, 0) if not _is_damaged(run)]
    return {plan.output_dir(output).root for plan in plans for output in plan.outputs}


def _in_index(output: OutputDir, current: str) -> Iterator[tuple[str, Path]]:
    versions = earlier_versions(output)
    for path in output.index.glob("*.*"):
        if current[:16] not in path.name:
            version = next((name for name in versions if name[:16] in path.name), None)
            yield _version_kind(output, version) if version else "unused packings", path


def _version_kind(output: OutputDir, version: str) -> str:
    return f"{_VERSION} {version[:16]} of {output.root.parent.name}/{output.root.name}"


def _earlier_users(output: OutputDir, split: str) -> dict[str, str]:
    """Return each part that earlier versions hold, with the latest of those."""
    return {
        name: _version_kind(output, version)
        for version in earlier_versions(output)
        for name in part_names(output, version, split)
    }


def _in_outputs(save_dir: SaveDir, busy: set[Path]) -> Iterator[tuple[str, Path]]:
    for parent, folders, files in os.walk(save_dir.root):
        here, depth = Path(parent), len(Path(parent).relative_to(save_dir.root).parts)
        if here in busy or (depth and ".prepkit" in folders):  # or another save folder
            folders.clear()
            continue
        yield from (
            ("temporary files", here / n) for n in folders + files if _TEMPORARY.fullmatch(n)
        )
        if ".index" in folders and (current := sealed_version(OutputDir(here))):
            yield from _in_index(OutputDir(here), current)
        parts = [here / name for name in folders if PART_NAME.fullmatch(name)]
        folders[:] = [
            n for n in folders if depth < 3 and not (n[0] == "." or PART_NAME.fullmatch(n))
        ]
        with suppress(InputError, PermissionError):  # what cannot be read is left alone
            manifest = last_manifest(OutputDir(here.parent)) if parts else None
            info = manifest.splits.get(here.name) if manifest else None
            used = {part.name for part in info.parts} if info else set()
            if parts and not manifest:  # it may be lost, and be sealed again from these
                used = indexed_parts(OutputDir(here.parent), here.name)
            earlier = _earlier_users(OutputDir(here.parent), here.name) if parts else {}
            yield from (
                (earlier.get(p.name, "unused parts"), p)
                for p in parts
                if p.name not in used and not p.is_symlink() and _is_only_a_part(p)
            )


def _unused_results(save_dir: SaveDir) -> Iterator[Path]:
    """Yield what steps have stored, and no current output rests on."""
    prefixes = defaultdict[str, set[str]](set)
    for path, use in uses(save_dir):
        if use is None:
            yield path
            continue
        for folder, names in use.folders.items():
            prefixes[folder].update(names)
        prefixes.update({name: {""} for name in use.pinned})
    for path in save_dir.curation.glob("*/*"):
        if path.parent == save_dir.users:
            continue
        if path.name not in prefixes:
            yield path
        elif path.is_dir():
            used = tuple(prefixes[path.name])
            yield from (file for file in path.iterdir() if not file.name.startswith(used))


def _in_private(
    save_dir: SaveDir, live: list[Run], damaged: list[Run]
) -> Iterator[tuple[str, Path]]:
    needed = {path for run in live if run not in damaged for path in run.scratch_files()}
    scratch = {name: save_dir.private / k.scratch for name, k in STAGES.items() if k.scratch}
    for name, folder in scratch.items():
        yield from ((f"{name} files", path) for path in set(folder.glob("[!.]*")) - needed)
    yield from (("label scans", path) for path in save_dir.scans.glob("[!.]*.*"))
    if not live:
        yield from (("results of steps", path) for path in _unused_results(save_dir))
    yield from (("damaged runs", run.folder) for run in damaged if run not in live)
    sound = [run for run in Run.all(save_dir) if run not in damaged and run.exists()]
    yield from (("old runs and logs", run.folder) for run in sound[:-1] if run not in live)
    yield from (("temporary files", path) for path in save_dir.runs.glob(".tmp-*") if not live)
    if not live:
        yield from (("locks", path) for path in save_dir.locks.glob("*"))
        caches = save_dir.downloads, save_dir.tokenizers, save_dir.models, save_dir.scans
        for folder in (*caches, *scratch.values()):
            found = (path for path in folder.rglob(".tmp-*") if _TEMPORARY.fullmatch(path.name))
            yield from (("unfinished downloads", path) for path in found)


def find_leftovers(save_dir: SaveDir, days: float) -> list[Leftover]:
    now = time.time()
    cutoff = now - days * 86400
    # Two walks: the first leaves out what a run starting now writes, and the second what a run
    # ending now has sealed.
    in_outputs = list(_in_outputs(save_dir, set()))
    live = _live_runs(save_dir, cutoff)
    damaged = list(filter(_is_damaged, Run.all(save_dir)))
    plans = [run.plan for run in live if run not in damaged]
    busy = {plan.output_dir(output).root for plan in plans for output in plan.outputs}
    # A live run whose plan is lost could be writing anywhere.
    still = set(_in_outputs(save_dir, busy)) if len(plans) == len(live) else set()
    cutoffs = {
        "temporary files": now,
        "locks": now,
        "damaged runs": now,
        "unfinished downloads": now - _PLANNING_SECONDS,
    }
    leftovers = []
    for kind, path in [
        *(found for found in in_outputs if found in still),
        *_in_private(save_dir, live, damaged),
    ]:
        with suppress(FileNotFoundError):
            stats = _tree(path)
            # A switch touches the parts that it retires, so their age counts from then.
            is_due = max(stat.st_mtime for stat in stats) < cutoffs.get(kind, cutoff)
            size = sum(stat.st_size for stat in stats)
            leftovers.append(Leftover(kind, path, size, len(stats), is_due))
    return leftovers


def removable(leftovers: list[Leftover], *, versions: bool) -> list[Leftover]:
    """Choose what is old enough. A version goes whole or not at all, and its manifest first."""
    in_use = {item.kind for item in leftovers if item.is_of_version and not item.is_due}
    return [
        item
        for item in leftovers
        if item.is_due and (not item.is_of_version or (versions and item.kind not in in_use))
    ]


def last_run_number(save_dir: SaveDir) -> int:
    return max((run.number for run in Run.all(save_dir)), default=0)


def remove_all(
    save_dir: SaveDir, leftovers: list[Leftover], last_run: int
) -> tuple[list[Leftover], int]:
    """Return those that went, and how many were left because a new run may be counting on them.

    `last_run` is the number of the latest run from before the leftovers were looked for.
    """
    removed: list[Leftover] = []
    for place, leftover in enumerate(leftovers):
        is_planning = is_being_planned(save_dir)  # first, as its mark goes once it has a run
        if is_planning or last_run_number(save_dir) > last_run:
            return removed, len(leftovers) - place
        with suppress(PermissionError):  # another user's
            discard(leftover.path)
            removed.append(leftover)
    return removed, 0
