"""How long the runs that built some outputs took, by stage and by element."""

from collections import defaultdict
from contextlib import suppress
from itertools import islice
from statistics import median
from typing import NamedTuple

from prepkit.errors import InputError
from prepkit.launch.run import Run, StageInterval
from prepkit.store.paths import OutputDir, SaveDir

_MAX_RUNS, _RUNS_SEARCHED, _MAX_SPELLS = 3, 30, 16


class StageTime(NamedTuple):
    name: str
    elements: int
    wall: float
    usual: float  # the median element's
    slowest: float
    spells: list[StageInterval]  # the longest, in order
    more: int


class Timing(NamedTuple):
    run: str
    started: float
    wall: float
    stages: list[StageTime]


def _stage(name: str, spells: list[StageInterval]) -> StageTime:
    seconds = defaultdict[str, float](float)
    for spell in spells:
        seconds[spell.element] += spell.stopped - spell.started
    longest = set(sorted(spells, key=lambda spell: spell.started - spell.stopped)[:_MAX_SPELLS])
    wall = max(spell.stopped for spell in spells) - spells[0].started
    shown, each = [spell for spell in spells if spell in longest], seconds.values()
    return StageTime(
        name, len(each), wall, median(each), max(each), shown, len(spells) - len(shown)
    )


def _timing(run: Run, wanted: set[OutputDir]) -> Timing | None:
    with suppress(InputError, OSError):  # a run's record is no part of an output
        # By their paths under the save folder, which may have been moved.
        built = {OutputDir(run.save_dir.root / output.path) for output in run.plan.stale}
        if built & wanted and (spells := run.spells()):
            by_stage = defaultdict(list)
            for spell in spells:
                by_stage[spell.stage].append(spell)
            wall = max(spell.stopped for spell in spells) - spells[0].started
            stages = [_stage(name, own) for name, own in by_stage.items()]
            return Timing(run.name, spells[0].started, wall, stages)
    return None


def timings_of(outputs: list[OutputDir]) -> list[Timing]:
    """The latest first."""
    roots = dict.fromkeys(root for output in outputs for root in output.root.parents[:2])
    runs = (run for root in roots for run in Run.all(SaveDir(root))[::-1][:_RUNS_SEARCHED])
    return list(islice(filter(None, (_timing(run, set(outputs)) for run in runs)), _MAX_RUNS))
