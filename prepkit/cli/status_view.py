"""A run's status as lines that fit 80 columns."""

import textwrap
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from prepkit.cli.terminal import Cell, columns, line, warn
from prepkit.launch.run import LOCAL, short_path
from prepkit.launch.status.elements import ElementStatus
from prepkit.launch.status.monitor import OutputStatus, Status
from prepkit.review.durations import duration

WIDTH = 80
_MAX_NOTICES, _MAX_STALLED = 10, 3
_NODES_WIDTH = 24
_STYLES = {"done": "green", "failed": "bold red", "running": "yellow", "cancelled": "red"}
_REASONS = {
    "Dependency": "waiting for an earlier job",
    "Resources": "waiting for free nodes",
    "Priority": "behind other jobs",
    "JobArrayTaskLimit": "throttled",
    "BeginTime": "waiting for its start time",
}


def headline(status: Status, *, with_pace: bool = True) -> Text:
    outputs = status.outputs
    done = sum(output.state == "done" for output in outputs)
    facts = [f"{done} of {len(outputs)} outputs done"]
    if status.state != "done":
        facts.append(f"{sum(o.parts_done for o in outputs)}/{sum(o.parts for o in outputs)} parts")
    if with_pace and status.megabytes_per_second is not None and status.seconds_left is not None:
        facts += [
            f"{status.megabytes_per_second:.1f} MB/s",
            f"{duration(status.seconds_left)} left",
        ]
    return line(
        f"{status.run}: ", (status.state, _STYLES.get(status.state, "")), ", ", ", ".join(facts)
    )


def _cell(output: OutputStatus) -> Cell:
    text = f"{output.parts_done}/{output.parts}" if output.state == "running" else output.state
    return text + "*" * output.synthetic, _STYLES.get(output.state, "dim")


def grid(status: Status) -> list[Text]:
    """Tasks × tokenizers. Tokenizers that do not fit go into another grid below."""
    cells = {(output.task, output.model): _cell(output) for output in status.outputs}
    tasks, models = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))

    def of(some: list[str]) -> list[Text]:
        return columns([["", *some], *([task, *(cells[task, m] for m in some)] for task in tasks)])

    lines: list[Text] = []
    while models:
        fitting = (
            n for n in range(len(models), 1, -1) if all(t.cell_len <= WIDTH for t in of(models[:n]))
        )
        count = next(fitting, 1)
        lines, models = lines + of(models[:count]), models[count:]
    if any(output.synthetic for output in status.outputs):
        lines.append(line("* SYNTHETIC rows, not real data"))
    return lines


def _clock(element: ElementStatus) -> str:
    if element.elapsed_seconds is None:
        return ""
    limit = f" of {duration(element.limit_seconds)}" if element.limit_seconds else ""
    return duration(element.elapsed_seconds) + limit


def _under_way(elements: list[ElementStatus]) -> list[Text]:
    """Of the elements that run: the longest time, their nodes, and the time since any part."""
    running = [element for element in elements if element.state == "RUNNING"]
    if not running:
        return []
    nodes = sorted({element.node for element in running if element.node})
    named = ",".join(nodes) if len(",".join(nodes)) <= _NODES_WIDTH else f"{len(nodes)} nodes"
    text = _clock(max(running, key=lambda element: element.elapsed_seconds or 0))
    text += f" on {named}" * bool(nodes)
    if quiet := [e.seconds_since_part for e in running if e.seconds_since_part is not None]:
        text += f", {duration(min(quiet))} since the last part"
    return [line(f"  {text.strip()}")]


def jobs(status: Status, *, with_pace: bool = True) -> list[Text]:
    stages = ", ".join(f"{stage.name} {stage.done}/{stage.items}" for stage in status.stages)
    lines = [line("Stages: ", stages)] if stages else []
    for job in status.jobs:
        states = ", ".join(
            f"{count} {state.lower()}" for state, count in sorted(job.states.items())
        )
        reason = f" ({_REASONS.get(job.reason, job.reason)})" if job.reason else ""
        lines.append(line(f"Job {job.id} ({job.step})", f": {states}{reason}" if states else ""))
        own = [element for element in status.elements if element.id.partition("_")[0] == job.id]
        lines += _under_way(own) if with_pace else []
    return lines + (_under_way(status.elements) if with_pace and not status.jobs else [])


def usage(status: Status) -> list[Text]:
    """What each job of a run that has ended used, beside what it held."""
    rows = [
        [
            job.step,
            f"{duration(job.usage.cpu_seconds)} of {duration(job.usage.held_cpu_seconds)}",
            f"{job.usage.peak_megabytes:,} MB",
            f"{job.megabytes:,} MB" if job.megabytes else "",
            str(job.usage.idle_gpus or ""),
        ]
        for job in status.jobs
        if job.usage and status.ended
    ]
    header = ["job", "CPU time", "largest process", "asked for", "idle GPUs"]
    return columns([header, *rows]) if rows else []


def alarms(status: Status, *, with_pace: bool = True) -> list[Text]:
    """What is amiss with the run, but has not failed."""
    lines = [line(("Warning: ", "yellow"), text) for text in status.warnings]
    stalled = [element for element in status.elements if element.stalled]
    for element in stalled[:_MAX_STALLED]:
        quiet = f", no part for {duration(element.seconds_since_part or 0)}" * with_pace
        lines += [
            line(("Stalled: ", "bold red"), f"{element.id} on {element.node}{quiet}"),
            line(("  at: ", "dim"), element.working_on[0]),
            line(("  log: ", "dim"), short_path(element.log or "")),
        ]
        if element.id != LOCAL:
            lines.append(line(("  to start it again: ", "dim"), f"scontrol requeue {element.id}"))
    if more := stalled[_MAX_STALLED:]:
        lines.append(line(f"{len(more)} more have stalled: see status --elements."))
    return lines


def elements(chosen: list[ElementStatus]) -> list[Text]:
    def row(element: ElementStatus) -> list[Cell]:
        state = ("stalled", "bold red") if element.stalled else element.state.lower()
        quiet = element.seconds_since_part
        return [
            *(element.id, element.step, state, element.node or "", _clock(element)),
            "" if quiet is None else duration(quiet),
            next(iter(element.working_on), ""),
        ]

    head: list[Cell] = ["element", "stage", "state", "node", "time", "since a part", "working on"]
    return columns([head, *map(row, chosen)]) if chosen else []


def urgent_first(status: Status) -> Status:
    """For a screen that cannot hold every output."""
    order = ("failed", "running", "pending", "cancelled", "done")
    return replace(status, outputs=sorted(status.outputs, key=lambda o: order.index(o.state)))


def _grouped(messages: list[tuple[OutputStatus, str]]) -> list[str]:
    """Each message once, after the outputs that it is about."""
    models = defaultdict(list)
    for output, message in messages:
        models[output.task, message].append(output.model)
    return [f"{','.join(names)}/{task}: {message}" for (task, message), names in models.items()]


def _curation_table(outputs: list[OutputStatus]) -> list[Text]:
    """Return what each rule dropped, and how many of each benchmark's items were found."""
    curated = [output for output in outputs if output.dropped or output.benchmarks]
    rules = list(dict.fromkeys(rule for output in curated for rule in output.dropped))
    names = list(dict.fromkeys(name for output in curated for name in output.benchmarks))
    rows = [
        [
            f"{output.model}/{output.task}",
            *(f"{output.dropped.get(rule, 0):,}" for rule in rules),
            *(
                f"{info.found:,} of {info.items:,}" if (info := output.benchmarks.get(name)) else ""
                for name in names
            ),
        ]
        for output in curated
    ]
    header = ["dropped from", *rules, *(f"{name.rpartition('/')[2]} found" for name in names)]
    return columns([header, *rows]) if rows else []


def remarks(status: Status, *, with_check: bool) -> list[Text]:
    table = []
    notices = _grouped([(o, notice) for o in status.outputs for notice in o.notices])
    noticed = [output.task for output in status.outputs if output.notices]
    if len(notices) > _MAX_NOTICES and len(set(noticed)) > 1:
        table = _curation_table(status.outputs)
        notices = [
            f"{len(noticed)} outputs have notices, such as dropped records, shortened rows or "
            "unknown tokens: see status --json."
        ]
    warnings = _grouped([(o, warning) for o in status.outputs for warning in o.warnings])
    return [
        *table,
        *map(line, notices),
        *(line(("Warning: ", "yellow"), text) for text in warnings),
        *[line(status.check)] * with_check,
    ]


def failures(status: Status, *, wrap: bool = False) -> list[Text]:
    lines = []
    for failure in status.failures:
        more = f" and {len(failure.where) - 2} more" if len(failure.where) > 2 else ""
        lines.append(
            line((f"Failed ({failure.cause}): ", "bold red"), ", ".join(failure.where[:2]) + more)
        )
        message = textwrap.wrap(failure.message, WIDTH - 2) if wrap else [failure.message]
        lines += [line(f"  {text}") for text in message]
        if failure.log:
            lines.append(line(("  log: ", "dim"), short_path(failure.log)))
        lines.append(line(("  fix: ", "dim"), failure.remedy))
    return lines


def overview(status: Status, *, with_check: bool = True) -> list[Text]:
    told = [*remarks(status, with_check=with_check), *alarms(status)]
    is_over = status.state == "done" and not status.jobs
    return [headline(status), *grid(status), *([] if is_over else jobs(status)), *told]


_LINE_SECONDS = 30


@contextmanager
def progress() -> Iterator[Callable[[Status], None]]:
    """Bars on a terminal, and a line now and then in a pipe."""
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
