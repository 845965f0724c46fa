"""Progress bars on a terminal, and a line now and then in a pipe."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from prepkit.cli.terminal import warn
from prepkit.launch.status import Status

_LINE_SECONDS = 30


@contextmanager
def progress() -> Iterator[Callable[[Status], None]]:
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    bars = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    parts, outputs = bars.add_task("Parts", total=None), bars.add_task("Outputs", total=None)
    last_line = time.monotonic()

    def show(status: Status) -> None:
        nonlocal last_line
        done = sum(output.parts_done for output in status.outputs)
        total = sum(output.parts for output in status.outputs)
        sealed = sum(output.state == "done" for output in status.outputs)
        bars.update(parts, completed=done, total=total)
        bars.update(outputs, completed=sealed, total=len(status.outputs))
        if not console.is_terminal and time.monotonic() - last_line >= _LINE_SECONDS:
            last_line = time.monotonic()
            warn(f"{status.state}: {done}/{total} parts, {sealed}/{len(status.outputs)} outputs")

    with bars:
        yield show
