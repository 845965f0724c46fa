"""How long the runs that built some outputs took, by stage and by element."""

from collections import defaultdict
from statistics import median
from typing import NamedTuple

from prepkit.errors import InputError
from prepkit.launch.records import StageInterval
from prepkit.launch.run import Run
from prepkit.store.paths import OutputDir, SaveDir

_MAX_RUNS = 3
_MAX_RUNS_SEARCHED = 30  # in each save folder
_MAX_INTERVALS = 16  # that are drawn for a stage


class StageTime(NamedTuple):
    """How long one stage of a run took. Times are in seconds."""

    name: str
    elements: int
    wall: float  # from its first start to its last stop
    median: float  # of the elements' times
    slowest: float
    intervals: list[StageInterval]  # the longest, in the order of their starts
    intervals_left_out: int


class RunTime(NamedTuple):
    """How long one run took."""

    run: str
    started: float
    wall: float
    stages: list[StageTime]


def _seconds(interval: StageInterval) -> float:
    return interval.stopped - interval.started


def _wall_seconds(intervals: list[StageInterval]) -> float:
    """Return the time that intervals span, given in the order of their starts."""
    return max(interval.stopped for interval in intervals) - intervals[0].started


def _stage_time(name: str, intervals: list[StageInterval]) -> StageTime:
    seconds_by_element = defaultdict[str, float](float)
    for interval in intervals:
        seconds_by_element[interval.element] += _seconds(interval)
    longest = set(sorted(intervals, key=_seconds, reverse=True)[:_MAX_INTERVALS])
    shown = [interval for interval in intervals if interval in longest]
    return StageTime(
        name=name,
        elements=len(seconds_by_element),
        wall=_wall_seconds(intervals),
        median=median(seconds_by_element.values()),
        slowest=max(seconds_by_element.values()),
        intervals=shown,
        intervals_left_out=len(intervals) - len(shown),
    )


def _run_time(run: Run, outputs: set[OutputDir]) -> RunTime | None:
    """Return a run's times, if it built any of these outputs and its record can be read."""
    try:
        # By their paths under the save folder, which may have been moved.
        built = {OutputDir(run.save_dir.root / output.path) for output in run.plan.stale}
        intervals = run.intervals() if built & outputs else []
    except (InputError, OSError):  # the outputs are sound without a run's record
        return None
    if not intervals:
        return None
    by_stage = defaultdict(list)
    for interval in intervals:
        by_stage[interval.stage].append(interval)
    stages = [_stage_time(name, by_stage[name]) for name in by_stage]
    return RunTime(run.name, intervals[0].started, _wall_seconds(intervals), stages)


def timings_of(outputs: list[OutputDir]) -> list[RunTime]:
    """Return the times of the latest runs that built any of these outputs, the latest first."""
    # An output lies one or two levels below its save folder.
    roots = dict.fromkeys(root for output in outputs for root in output.root.parents[:2])
    timings = []
    for root in roots:
        latest_first = Run.all(SaveDir(root))[::-1]
        for run in latest_first[:_MAX_RUNS_SEARCHED]:
            if timing := _run_time(run, set(outputs)):
                timings.append(timing)
            if len(timings) == _MAX_RUNS:
                return timings
    return timings
