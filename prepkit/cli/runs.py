"""prepkit status, runs, logs and cancel"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from json import dumps
from pathlib import Path

import msgspec
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from prepkit.cli import status_view as view
from prepkit.cli.results_view import ready_outputs
from prepkit.cli.terminal import INTERRUPTED, say, show, table
from prepkit.errors import DamagedError
from prepkit.launch.lookup import find_run
from prepkit.launch.run import Run
from prepkit.launch.status.monitor import Monitor, Status
from prepkit.launch.survey import QueueCache, cancel_run
from prepkit.store.paths import SaveDir


def _watch_live(
    monitor: Monitor, console: Console, details: Callable[[Status], list[Text]]
) -> Status:
    """Redraw a run's status on a terminal until it ends. `details` gives further lines."""
    with Live(console=console, auto_refresh=False, transient=True) as live:

        def redraw(current: Status) -> None:
            trouble = [*view.failures(current, wrap=True), *view.alarms(current)]
            jobs = [*view.jobs(current), *details(current)]
            body = [*view.grid(current), *jobs, *trouble]
            if len(console.render_lines(Group(*body))) >= console.height:
                # On a short screen it is the finished outputs that run off the end.
                body = [*trouble, *jobs, *view.grid(view.urgent_first(current))]
            live.update(Group(view.headline(current), *body), refresh=True)

        return monitor.wait(redraw)


def _watch_piped(monitor: Monitor) -> Status:
    """Print each line of a run's status when it changes, until the run ends."""
    previous: set[str] = set()

    def print_changes(current: Status) -> None:
        nonlocal previous
        # Times change at every look, so they are no reason to print a line again.
        headline = view.headline(current, with_times=False).plain
        if headline not in previous:
            show([view.headline(current)])
        lines = [
            *view.jobs(current, with_times=False),
            *view.failures(current),
            *view.alarms(current, with_times=False),
        ]
        show(text for text in lines if text.plain not in previous)
        previous = {headline, *(text.plain for text in lines)}

    return monitor.wait(print_changes)


def status(
    run: str | None = None,
    /,
    *,
    save_dir: str | None = None,
    watch: bool = False,
    elements: bool = False,
    json: bool = False,
) -> int:
    """Show a run's tasks × tokenizers. The exit status is not 0 if it failed or was cancelled.

    Example: prepkit status --watch --save-dir /scratch/prepared

    Args:
        run: A run's name, or any id that squeue shows for it. Default: the latest run.
        save_dir: The run's save folder. Default: ./prepared_benchmark_data.
        watch: Follow it until it ends.
        elements: Show each array element: its node, its time and what it is working on.
        json: Print JSON, for scripts; with --watch, once it has ended.
    """

    def details(current: Status) -> list[Text]:
        """Return a table of every element, or else of the one whose id was given."""
        return view.element_table([each for each in current.elements if elements or each.id == run])

    monitor = Monitor(find_run(save_dir, run))
    console = Console()
    if not (json or save_dir) and monitor.run.save_dir != SaveDir.at(None):
        say(f"In {monitor.run.save_dir.root}")
    try:
        if not watch:
            result = monitor.status()
        elif json:
            result = monitor.wait()
        elif console.is_terminal:
            result = _watch_live(monitor, console, details)
        else:
            result = _watch_piped(monitor)
    except KeyboardInterrupt:  # it ends the watch, not the run
        return INTERRUPTED
    if json:
        print(dumps(msgspec.to_builtins(result), indent=2))
        return result.exit_status
    show([*view.overview(result), *view.usage(result), *details(result)])
    if watch:
        show(ready_outputs(result, monitor.run.plan.root))
    show(view.failures(result))
    return result.exit_status


def _row_of_run(run: Run, queue: QueueCache) -> tuple[str, ...]:
    try:
        current = Monitor(run, queue, explains=False).status()
        launch = run.launch()
    except DamagedError:
        return run.name, "", "damaged", "", "`prepkit clean` removes it", ""
    done = sum(output.state == "done" for output in current.outputs)
    return (
        run.name,
        f"{datetime.fromtimestamp(launch.created):%Y-%m-%d %H:%M}",
        current.state,
        f"{done}/{len(current.outputs)}",
        " ".join(job.id for job in current.jobs) or launch.kind,
        run.plan.command,
    )


def runs(*, save_dir: str | None = None) -> None:
    """List the runs in a save folder, the latest last.

    Example: prepkit runs --save-dir /scratch/prepared

    Args:
        save_dir: The save folder. Default: ./prepared_benchmark_data.
    """

    find_run(save_dir, None)  # it raises if there is no run
    queue = QueueCache()
    all_runs = Run.all(SaveDir.at(save_dir))
    rows = [_row_of_run(run, queue) for run in all_runs if not run.is_being_written()]
    table([("run", "started", "state", "outputs", "jobs", "command"), *rows])


def logs(run: str | None = None, /, *, save_dir: str | None = None, lines: int = 20) -> None:
    """Show the end of each of a run's logs, those of failed elements first.

    Example: prepkit logs --lines 100

    Args:
        run: A run's name, or any id that squeue shows for it. Default: the latest run.
        save_dir: The run's save folder. Default: ./prepared_benchmark_data.
        lines: Lines to show of each log. Default: 20.
    """

    chosen_run = find_run(save_dir, run)
    causes: dict[Path, str] = {}
    with suppress(DamagedError):  # its logs may still tell something
        failures = Monitor(chosen_run).status().failures
        causes = {Path(failure.log): failure.cause for failure in failures if failure.log}
    failed_first = dict.fromkeys([*causes, *sorted(chosen_run.logs.glob("*.out"))])
    paths = [path for path in failed_first if path.exists()]
    if not paths:
        say(f"{chosen_run.name} has no logs yet.")
    for path in paths:
        note = f" (failed: {causes[path]})" if path in causes else ""
        say(f"==> {path}{note}")
        with path.open(errors="replace") as file:
            last_lines = deque(file, maxlen=max(lines, 0))
        say("".join(last_lines).expandtabs())


def cancel(run: str | None = None, /, *, save_dir: str | None = None) -> None:
    """End a run's jobs. Finished parts are kept.

    Example: prepkit cancel run-3

    Args:
        run: A run's name, or any id that squeue shows for it. Default: the latest run.
        save_dir: The run's save folder. Default: ./prepared_benchmark_data.
    """

    chosen_run = find_run(save_dir, run)
    job_ids = cancel_run(chosen_run)
    if job_ids is None:
        say(f"{chosen_run.name} has already ended.")
        return
    cancelled = chosen_run.name
    if job_ids:
        noun = "job" if len(job_ids) == 1 else "jobs"
        cancelled += f" ({noun} {', '.join(sorted(job_ids))})"
    say(f"Cancelled {cancelled}. To go on: {chosen_run.command('retry')}")
