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
from prepkit.launch.overlap import with_snapshots
from prepkit.launch.run import Run
from prepkit.stages import STAGES
from prepkit.store.commit import discard
from prepkit.store.index import earlier_versions, part_names, sealed_version
from prepkit.store.paths import PART_NAME, OutputDir, PartDir, SaveDir, damage_mark
from prepkit.store.switch import indexed_parts, last_manifest
from prepkit.store.users import is_being_planned, recorded_uses

_TEMPORARY = re.compile(r"\.tmp-[0-9a-f]{16}")
# Planning downloads and stages before it has a run that could vouch for its temporary files.
_PLANNING_SECONDS = 3600
_SECONDS_PER_DAY = 86400
_MAX_DEPTH = 3  # parts lie in SAVE_DIR/<model>/<task>/<split>
_EARLIER_VERSION = "earlier version"

_Candidate = tuple[str, Path]  # the kind of leftover, in the words that the user sees, and its path


class Leftover(NamedTuple):
    """A file or folder that no current output and no live run needs."""

    kind: str
    path: Path
    size: int
    inodes: int
    is_due: bool  # whether it has been out of use for long enough

    @property
    def is_of_version(self) -> bool:
        """Whether a sealed version holds it. A training run may be reading that at any age."""
        return self.kind.startswith(_EARLIER_VERSION)


def _stat_tree(path: Path) -> list[os.stat_result]:
    """Return the status of a file, or of a folder and all that is in it."""
    paths = [path]
    if path.is_dir():
        paths += path.rglob("*")
    return [entry.lstat() for entry in paths]


def _is_only_a_part(path: Path) -> bool:
    """Return whether a part's folder has no other files, such as `datasets.map` puts there."""
    part = PartDir(path)
    part_files = {part.data, part.receipt, part.origins, part.drops, damage_mark(part.data)}
    return set(path.iterdir()) <= part_files


def _is_damaged(run: Run) -> bool:
    """Return whether a run's record cannot be read, though it is no longer being written."""
    try:
        run.launch()
        _ = run.plan
    except DamagedError:
        return not run.is_being_written()
    return False


def _live_runs(save_dir: SaveDir, cutoff: float) -> list[Run]:
    """Return the runs that are at work or queued, or were planned after `cutoff` and may yet be."""
    return [
        run
        for run, jobs in with_snapshots(Run.all(save_dir))
        if jobs.is_live
        or any(not element.ended for element in jobs.elements)
        or (jobs.is_unqueued and jobs.launch.created >= cutoff)
    ]


def _outputs_of(runs: list[Run]) -> set[Path]:
    return {run.plan.output_dir(output).root for run in runs for output in run.plan.outputs}


def busy_outputs(save_dir: SaveDir) -> set[Path]:
    """Return the folders of the outputs that a run is working on, or may yet work on."""
    return _outputs_of([run for run in _live_runs(save_dir, cutoff=0) if not _is_damaged(run)])


def _version_kind(output: OutputDir, version: str) -> str:
    return f"{_EARLIER_VERSION} {version[:16]} of {output.root.parent.name}/{output.root.name}"


def _unused_in_index(output: OutputDir, current: str) -> Iterator[_Candidate]:
    """Yield the files in an output's index that are not named after its current version."""
    versions = earlier_versions(output)
    for path in output.index.glob("*.*"):
        if current[:16] in path.name:
            continue
        version = next((name for name in versions if name[:16] in path.name), None)
        kind = _version_kind(output, version) if version else "unused packings"
        yield kind, path


def _current_parts(output: OutputDir, split: str) -> set[str]:
    """Return the names of the parts that a split has in the output's current version."""
    manifest = last_manifest(output)
    if manifest is None:  # it may be lost, and be sealed again from these
        return indexed_parts(output, split)
    if split not in manifest.splits:
        return set()
    return {part.name for part in manifest.splits[split].parts}


def _unused_parts(output: OutputDir, split: str, parts: list[Path]) -> Iterator[_Candidate]:
    """Yield those of a split's part folders that the current version does not hold."""
    in_use = _current_parts(output, split)
    # A part that several earlier versions hold goes with the latest of them.
    kind_by_part = {
        name: _version_kind(output, version)
        for version in earlier_versions(output)
        for name in part_names(output, version, split)
    }
    for path in parts:
        if path.name not in in_use and not path.is_symlink() and _is_only_a_part(path):
            yield kind_by_part.get(path.name, "unused parts"), path


def _unused_in_outputs(save_dir: SaveDir, busy: set[Path]) -> Iterator[_Candidate]:
    """Walk through the outputs, but for the `busy` ones, and yield what they no longer need."""
    for parent, subfolders, files in os.walk(save_dir.root):
        folder = Path(parent)
        depth = len(folder.relative_to(save_dir.root).parts)
        is_another_save_dir = depth > 0 and ".prepkit" in subfolders
        if folder in busy or is_another_save_dir:
            subfolders.clear()  # so that the walk does not enter them
            continue
        for name in subfolders + files:
            if _TEMPORARY.fullmatch(name):
                yield "temporary files", folder / name
        if ".index" in subfolders and (current := sealed_version(OutputDir(folder))):
            yield from _unused_in_index(OutputDir(folder), current)
        parts = [folder / name for name in subfolders if PART_NAME.fullmatch(name)]
        if parts:
            with suppress(InputError, PermissionError):  # what cannot be read is left alone
                yield from _unused_parts(OutputDir(folder.parent), folder.name, parts)
        subfolders[:] = [
            name
            for name in subfolders
            if depth < _MAX_DEPTH and not name.startswith(".") and not PART_NAME.fullmatch(name)
        ]


def _unused_results(save_dir: SaveDir) -> Iterator[Path]:
    """Yield what steps have stored, and no current output rests on."""
    # For each slice's folder and each pinned name: the prefixes of the files in use there.
    prefixes = defaultdict[str, set[str]](set)
    for path, use in recorded_uses(save_dir):
        if use is None:
            yield path
            continue
        for folder, folder_prefixes in use.folders.items():
            prefixes[folder].update(folder_prefixes)
        for name in use.pinned:
            prefixes[name] = {""}  # all of it is in use
    for path in save_dir.curation.glob("*/*"):
        if path.parent == save_dir.users:
            continue
        if path.name not in prefixes:
            yield path
        elif path.is_dir():
            in_use = tuple(prefixes[path.name])
            yield from (file for file in path.iterdir() if not file.name.startswith(in_use))


def _unused_in_private(
    save_dir: SaveDir, live: list[Run], damaged: list[Run]
) -> Iterator[_Candidate]:
    """Yield what is no longer needed in the save folder's own folder, .prepkit."""
    needed = {path for run in live if run not in damaged for path in run.scratch_files()}
    scratch_folders = {
        name: save_dir.private / stage.scratch for name, stage in STAGES.items() if stage.scratch
    }
    for stage_name, folder in scratch_folders.items():
        for path in set(folder.glob("[!.]*")) - needed:
            yield f"{stage_name} files", path
    for path in save_dir.scans.glob("[!.]*.*"):
        yield "label scans", path
    if not live:
        for path in _unused_results(save_dir):
            yield "results of steps", path
    for run in damaged:
        if run not in live:
            yield "damaged runs", run.folder
    sound_runs = [run for run in Run.all(save_dir) if run not in damaged and run.exists()]
    for run in sound_runs[:-1]:  # the latest stays, for `status`
        if run not in live:
            yield "old runs and logs", run.folder

    if live:  # any of the rest may be a live run's
        return
    for path in save_dir.runs.glob(".tmp-*"):
        yield "temporary files", path
    for path in save_dir.locks.glob("*"):
        yield "locks", path
    caches = [save_dir.downloads, save_dir.tokenizers, save_dir.models, save_dir.scans]
    for folder in [*caches, *scratch_folders.values()]:
        for path in folder.rglob(".tmp-*"):
            if _TEMPORARY.fullmatch(path.name):
                yield "unfinished downloads", path


def find_leftovers(save_dir: SaveDir, days: float) -> list[Leftover]:
    """Find all that nothing needs. Most kinds are due once they have been unused for `days`."""
    now = time.time()
    cutoff = now - days * _SECONDS_PER_DAY
    # The outputs are walked twice, and only what both walks find counts. The first leaves out what
    # a run starting now writes, and the second what a run ending now has sealed.
    first_walk = list(_unused_in_outputs(save_dir, busy=set()))
    live = _live_runs(save_dir, cutoff)
    damaged = [run for run in Run.all(save_dir) if _is_damaged(run)]
    if any(run in damaged for run in live):  # with its plan lost, it could be writing anywhere
        second_walk = set()
    else:
        second_walk = set(_unused_in_outputs(save_dir, busy=_outputs_of(live)))
    candidates = [candidate for candidate in first_walk if candidate in second_walk]
    candidates += _unused_in_private(save_dir, live, damaged)

    special_cutoffs = {
        "temporary files": now,
        "locks": now,
        "damaged runs": now,
        "unfinished downloads": now - _PLANNING_SECONDS,
    }
    leftovers = []
    for kind, path in candidates:
        with suppress(FileNotFoundError):
            stats = _stat_tree(path)
            # A switch touches the parts that it retires, so their age counts from then.
            is_due = max(stat.st_mtime for stat in stats) < special_cutoffs.get(kind, cutoff)
            size = sum(stat.st_size for stat in stats)
            leftovers.append(Leftover(kind, path, size, inodes=len(stats), is_due=is_due))
    return leftovers


def removable(leftovers: list[Leftover], *, versions: bool) -> list[Leftover]:
    """Choose the leftovers that are old enough, and those of earlier versions only if asked to.

    A version goes whole or not at all, and its manifest first.
    """
    too_recent = {leftover.kind for leftover in leftovers if not leftover.is_due}
    chosen = []
    for leftover in leftovers:
        if leftover.is_of_version:
            if versions and leftover.kind not in too_recent:
                chosen.append(leftover)
        elif leftover.is_due:
            chosen.append(leftover)
    return chosen


def last_run_number(save_dir: SaveDir) -> int:
    return max((run.number for run in Run.all(save_dir)), default=0)


def remove_all(
    save_dir: SaveDir, leftovers: list[Leftover], last_run: int
) -> tuple[list[Leftover], int]:
    """Remove leftovers until a new run appears, which may be counting on the rest of them.

    `last_run` is the number of the latest run from before the leftovers were looked for. Return
    those that were removed, and how many were left for the new run.
    """
    removed: list[Leftover] = []
    for index, leftover in enumerate(leftovers):
        is_planning = is_being_planned(save_dir)  # first, as its mark goes once it has a run
        if is_planning or last_run_number(save_dir) > last_run:
            return removed, len(leftovers) - index
        with suppress(PermissionError):  # it is another user's
            discard(leftover.path)
            removed.append(leftover)
    return removed, 0
