"""The progress that `run` and `submit --wait` show while they wait."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from prepkit.cli.terminal import warn
from prepkit.errors import counted
from prepkit.launch.status.monitor import Status

_SECONDS_BETWEEN_LINES = 30


@contextmanager
def showing_progress() -> Iterator[Callable[[Status], None]]:
    """Yield the call that shows a status: as bars on a terminal, or a rare line in a pipe."""
    console = Console(stderr=True)
    bars = Progress(
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    parts_bar = bars.add_task("Parts", total=None)
    outputs_bar = bars.add_task("Outputs", total=None)
    last_line_at = time.monotonic()

    def show(status: Status) -> None:
        nonlocal last_line_at
        parts = sum(output.parts for output in status.outputs)
        parts_done = sum(output.parts_done for output in status.outputs)
        outputs = len(status.outputs)
        outputs_done = sum(output.state == "done" for output in status.outputs)
        bars.update(parts_bar, completed=parts_done, total=parts)
        bars.update(outputs_bar, completed=outputs_done, total=outputs)
        if not console.is_terminal and time.monotonic() - last_line_at >= _SECONDS_BETWEEN_LINES:
            last_line_at = time.monotonic()
            warn(
                f"{status.state}: {parts_done:,}/{counted(parts, 'part')}, "
                f"{outputs_done}/{counted(outputs, 'output')}"
            )

    with bars:
        yield show
