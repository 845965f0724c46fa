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
from prepkit.cli.outputs_view import made
from prepkit.cli.terminal import INTERRUPTED, say, show, table
from prepkit.errors import DamagedError
from prepkit.launch.lookup import find_run
from prepkit.launch.run import Run
from prepkit.launch.status.monitor import Monitor, Status
from prepkit.launch.survey import Queue, cancel_run
from prepkit.store.paths import SaveDir

Details = Callable[[Status], list[Text]]


def _watch_live(monitor: Monitor, console: Console, details: Details) -> Status:
    with Live(console=console, auto_refresh=False, transient=True) as live:

        def redraw(found: Status) -> None:
            amiss = [*view.failures(found, wrap=True), *view.alarms(found)]
            rest = [*view.jobs(found), *details(found)]
            body = [*view.grid(found), *rest, *amiss]
            if len(console.render_lines(Group(*body))) >= console.height:
                # On a short screen it is the finished outputs that run off the end.
                body = [*amiss, *rest, *view.grid(view.urgent_first(found))]
            live.update(Group(view.headline(found), *body), refresh=True)

        return monitor.wait(redraw)


def _watch_piped(monitor: Monitor) -> Status:
    shown: set[str] = set()

    def print_changes(found: Status) -> None:
        lines = [view.headline(found, with_pace=False), *view.jobs(found, with_pace=False)]
        lines += [*view.failures(found), *view.alarms(found, with_pace=False)]
        plain = [text.plain for text in lines]
        lines[0] = view.headline(found)
        show(text for text, words in zip(lines, plain, strict=True) if words not in shown)
        shown.clear()
        shown.update(plain)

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

    def details(found: Status) -> list[Text]:
        return view.elements([e for e in found.elements if elements or e.id == run])

    monitor, console = Monitor(find_run(save_dir, run)), Console()
    if not (json or save_dir) and monitor.run.save_dir != SaveDir.at(None):
        say(f"In {monitor.run.save_dir.root}")
    try:
        if not watch or json:
            found = monitor.wait() if watch else monitor.status()
        else:
            found = (
                _watch_live(monitor, console, details)
                if console.is_terminal
                else _watch_piped(monitor)
            )
    except KeyboardInterrupt:  # it ends the watch, not the run
        return INTERRUPTED
    if json:
        print(dumps(msgspec.to_builtins(found), indent=2))
    else:
        ready = made(found, monitor.run.plan.root) if watch else []
        show([*view.overview(found), *view.usage(found), *details(found), *ready])
        show(view.failures(found))
    return found.exit_status


def runs(*, save_dir: str | None = None) -> None:
    """List the runs in a save folder, the latest last.

    Example: prepkit runs --save-dir /scratch/prepared

    Args:
        save_dir: The save folder. Default: ./prepared_benchmark_data.
    """

    root, queue = SaveDir.at(save_dir), Queue()
    find_run(save_dir, None)
    rows = []
    for run in (run for run in Run.all(root) if not run.is_being_written()):
        try:
            status, launch = Monitor(run, queue, explains=False).status(), run.launch()
        except DamagedError:
            rows.append((run.name, "", "damaged", "", "`prepkit clean` removes it", ""))
            continue
        done = sum(output.state == "done" for output in status.outputs)
        started = f"{datetime.fromtimestamp(launch.created):%Y-%m-%d %H:%M}"
        where = " ".join(job.id for job in status.jobs) or launch.kind
        outputs = f"{done}/{len(status.outputs)}"
        rows.append((run.name, started, status.state, outputs, where, run.plan.command))
    table([("run", "started", "state", "outputs", "jobs", "command"), *rows])


def logs(run: str | None = None, /, *, save_dir: str | None = None, lines: int = 20) -> None:
    """Show the end of each of a run's logs, those of failed elements first.

    Example: prepkit logs --lines 100

    Args:
        run: A run's name, or any id that squeue shows for it. Default: the latest run.
        save_dir: The run's save folder. Default: ./prepared_benchmark_data.
        lines: Lines to show of each log. Default: 20.
    """

    found = find_run(save_dir, run)
    causes: dict[Path, str] = {}
    with suppress(DamagedError):  # its logs may still tell something
        causes = {Path(f.log): f.cause for f in Monitor(found).status().failures if f.log}
    paths = [
        path
        for path in dict.fromkeys([*causes, *sorted(found.logs.glob("*.out"))])
        if path.exists()
    ]
    if not paths:
        say(f"{found.name} has no logs yet.")
    for path in paths:
        say(f"==> {path}{f' (failed: {causes[path]})' if path in causes else ''}")
        with path.open(errors="replace") as file:
            say("".join(deque(file, max(lines, 0))).expandtabs())


def cancel(run: str | None = None, /, *, save_dir: str | None = None) -> None:
    """End a run's jobs. Finished parts are kept.

    Example: prepkit cancel run-3

    Args:
        run: A run's name, or any id that squeue shows for it. Default: the latest run.
        save_dir: The run's save folder. Default: ./prepared_benchmark_data.
    """

    found = find_run(save_dir, run)
    jobs = cancel_run(found)
    if jobs is None:
        say(f"{found.name} has already ended.")
    else:
        named = f" (jobs {', '.join(sorted(jobs))})" if jobs else ""
        say(f"Cancelled {found.name}{named}. To go on: {found.command('retry')}")
