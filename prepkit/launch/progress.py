"""An element's progress file, from which status tells work from a hang."""

import time

from prepkit.launch.node import node_name
from prepkit.launch.records import ActiveItem, ElementProgress, StageInterval
from prepkit.launch.run import Run
from prepkit.stages.base import Stage
from prepkit.store.commit import write_json

# An item has stalled after this long, and this many times its estimate and the slowest so far.
STALL_SECONDS = 60
_STALL_FACTOR = 10
_REPORT_SECONDS = 2


class ProgressReporter:
    """Keeps an element's progress file during one stage, and then records the time that took."""

    def __init__(
        self, run: Run, element_id: str, stage: Stage, intervals: list[StageInterval]
    ) -> None:
        """`intervals` are those of this process so far. Closing adds this stage's to them."""
        self._run = run
        self._element_id = element_id
        self._stage = stage
        self._intervals = intervals
        self._path = run.progress_path(element_id)
        self._started = time.time()
        self._active: dict[int, ActiveItem] = {}
        self._last_finished: float | None = None
        self._slowest_seconds = 0.0
        self._written: ElementProgress | None = None
        self._written_at = 0.0

    def update(self, positions: list[int]) -> None:
        """Note which of the stage's items are in hand now."""
        now = time.time()
        for position in self._active.keys() - positions:
            seconds = now - self._active.pop(position).since
            self._slowest_seconds = max(self._slowest_seconds, seconds)
            self._last_finished = now
        for position in positions - self._active.keys():
            item = self._stage.items[position]
            patience = max(_STALL_FACTOR * max(item.seconds, self._slowest_seconds), STALL_SECONDS)
            self._active[position] = ActiveItem(item.label, since=now, overdue=now + patience)
        progress = ElementProgress(self._last_finished, list(self._active.values()))
        # A stage in one process calls only between items, so it has no later chance.
        is_due = now - self._written_at >= _REPORT_SECONDS or not self._stage.is_array
        if is_due and progress != self._written:
            self._written = progress
            self._written_at = now
            with self._run.ignoring_write_errors():
                write_json(self._path, progress)

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        if self._written:
            interval = StageInterval(
                self._stage.name, self._element_id, node_name(), self._started, time.time()
            )
            self._intervals.append(interval)
            self._run.save_intervals(self._intervals)
