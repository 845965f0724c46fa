"""A run's status as lines that fit 80 columns.

Where a function takes `with_times`, False leaves out all that changes from second to second.
"""

import textwrap
from collections import defaultdict

from msgspec.structs import replace
from rich.text import Text

from prepkit.cli.terminal import Cell, columns, first_few, line
from prepkit.errors import counted
from prepkit.launch.records import job_id_of
from prepkit.launch.run import LOCAL, short_path
from prepkit.launch.status.elements import ElementStatus
from prepkit.launch.status.jobs import JobStatus
from prepkit.launch.status.monitor import Status
from prepkit.launch.status.outputs import OutputStatus
from prepkit.review.durations import duration

WIDTH = 80
_MAX_NOTICES = 10
_MAX_STALLED = 3
_NODES_WIDTH = 24
_STYLES = {"done": "green", "failed": "bold red", "running": "yellow", "cancelled": "red"}
_PENDING_REASONS = {
    "Dependency": "waiting for an earlier job",
    "Resources": "waiting for free nodes",
    "Priority": "behind other jobs",
    "JobArrayTaskLimit": "throttled",
    "BeginTime": "waiting for its start time",
}


def headline(status: Status, *, with_times: bool = True) -> Text:
    done = sum(output.state == "done" for output in status.outputs)
    facts = [f"{done} of {counted(len(status.outputs), 'output')} done"]
    if status.state != "done":
        parts_done = sum(output.parts_done for output in status.outputs)
        parts = sum(output.parts for output in status.outputs)
        facts.append(f"{parts_done:,}/{counted(parts, 'part')}")
    if with_times and status.megabytes_per_second is not None and status.seconds_left is not None:
        facts.append(f"{status.megabytes_per_second:.1f} MB/s")
        facts.append(f"{duration(status.seconds_left)} left")
    state = (status.state, _STYLES.get(status.state, ""))
    return line(f"{status.run}: ", state, ", ", ", ".join(facts))


def _grid_cell(output: OutputStatus) -> Cell:
    text: str = output.state
    if output.state == "running":
        text = f"{output.parts_done}/{output.parts}"
    if output.synthetic:
        text += "*"
    return text, _STYLES.get(output.state, "dim")


def grid(status: Status) -> list[Text]:
    """Return a table of tasks × tokenizers. Those that do not fit go into another one below."""
    cells = {(output.task, output.model): _grid_cell(output) for output in status.outputs}
    tasks = list(dict.fromkeys(task for task, _ in cells))
    models = list(dict.fromkeys(model for _, model in cells))

    def table_of(shown: list[str]) -> list[Text]:
        rows = [[task, *(cells[task, model] for model in shown)] for task in tasks]
        return columns([["", *shown], *rows])

    lines: list[Text] = []
    while models:
        count = len(models)
        while count > 1 and any(row.cell_len > WIDTH for row in table_of(models[:count])):
            count -= 1
        lines += table_of(models[:count])
        models = models[count:]
    if any(output.synthetic for output in status.outputs):
        lines.append(line("* SYNTHETIC rows, not real data"))
    return lines


def _time_used(element: ElementStatus) -> str:
    if element.elapsed_seconds is None:
        return ""
    limit = f" of {duration(element.limit_seconds)}" if element.limit_seconds else ""
    return duration(element.elapsed_seconds) + limit


def _running_summary(elements: list[ElementStatus]) -> list[Text]:
    """Return a line on the running elements: the longest time, their nodes, and the last part."""
    running = [element for element in elements if element.state == "RUNNING"]
    if not running:
        return []
    text = _time_used(max(running, key=lambda element: element.elapsed_seconds or 0))
    nodes = sorted({element.node for element in running if element.node})
    if nodes:
        names = ",".join(nodes)
        text += f" on {names if len(names) <= _NODES_WIDTH else counted(len(nodes), 'node')}"
    ages = [each.seconds_since_part for each in running if each.seconds_since_part is not None]
    if ages:
        text += f", {duration(min(ages))} since the last part"
    return [line(f"  {text.strip()}")]


def _job_line(job: JobStatus) -> Text:
    text = f"Job {job.id} ({job.step})"
    if job.states:
        counts = (f"{count} {state.lower()}" for state, count in sorted(job.states.items()))
        text += f": {', '.join(counts)}"
        if job.reason:
            text += f" ({_PENDING_REASONS.get(job.reason, job.reason)})"
    return line(text)


def jobs(status: Status, *, with_times: bool = True) -> list[Text]:
    """Return a line on the stages, and one or two on each job."""
    stages = ", ".join(f"{stage.name} {stage.done}/{stage.items}" for stage in status.stages)
    lines = [line("Stages: ", stages)] if stages else []
    for job in status.jobs:
        lines.append(_job_line(job))
        if with_times:
            elements = [element for element in status.elements if job_id_of(element.id) == job.id]
            lines += _running_summary(elements)
    if with_times and not status.jobs:  # a local run
        lines += _running_summary(status.elements)
    return lines


def usage(status: Status) -> list[Text]:
    """Return a table of what each job of a run that has ended used, beside what it held."""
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


def alarms(status: Status, *, with_times: bool = True) -> list[Text]:
    """Return lines on what is amiss with the run, but has not failed."""
    lines = [line(("Warning: ", "yellow"), text) for text in status.warnings]
    stalled = [element for element in status.elements if element.stalled]
    for element in stalled[:_MAX_STALLED]:
        text = f"{element.id} on {element.node}"
        if with_times:
            text += f", no part for {duration(element.seconds_since_part or 0)}"
        lines += [
            line(("Stalled: ", "bold red"), text),
            line(("  at: ", "dim"), element.working_on[0]),
            line(("  log: ", "dim"), short_path(element.log or "")),
        ]
        if element.id != LOCAL:
            lines.append(line(("  to start it again: ", "dim"), f"scontrol requeue {element.id}"))
    if len(stalled) > _MAX_STALLED:
        more = counted(len(stalled) - _MAX_STALLED, "more has", "more have")
        lines.append(line(f"{more} stalled: see status --elements."))
    return lines


def element_table(elements: list[ElementStatus]) -> list[Text]:
    def row(element: ElementStatus) -> list[Cell]:
        return [
            element.id,
            element.step,
            ("stalled", "bold red") if element.stalled else element.state.lower(),
            element.node or "",
            _time_used(element),
            "" if element.seconds_since_part is None else duration(element.seconds_since_part),
            element.working_on[0] if element.working_on else "",
        ]

    header = ["element", "stage", "state", "node", "time", "since a part", "working on"]
    return columns([header, *map(row, elements)]) if elements else []


def urgent_first(status: Status) -> Status:
    """Sort the outputs for a screen that cannot hold them all: the failed first, the done last."""
    order = ("failed", "running", "pending", "cancelled", "done")
    outputs = sorted(status.outputs, key=lambda output: order.index(output.state))
    return replace(status, outputs=outputs)


def _grouped(messages: list[tuple[OutputStatus, str]]) -> list[str]:
    """Return each of a task's messages once, after the tokenizers that it is about."""
    models = defaultdict(list)
    for output, message in messages:
        models[output.task, message].append(output.model)
    return [f"{','.join(names)}/{task}: {message}" for (task, message), names in models.items()]


def _curation_table(outputs: list[OutputStatus]) -> list[Text]:
    """Return what each rule dropped, and how many of each benchmark's items were found."""
    curated = [output for output in outputs if output.dropped or output.benchmarks]
    if not curated:
        return []
    rules = list(dict.fromkeys(rule for output in curated for rule in output.dropped))
    benchmarks = list(dict.fromkeys(name for output in curated for name in output.benchmarks))

    def row(output: OutputStatus) -> list[str]:
        dropped = [f"{output.dropped.get(rule, 0):,}" for rule in rules]
        infos = map(output.benchmarks.get, benchmarks)
        items_found = [f"{info.found:,} of {info.items:,}" if info else "" for info in infos]
        return [f"{output.model}/{output.task}", *dropped, *items_found]

    header = ["dropped from", *rules, *(f"{name.rpartition('/')[2]} found" for name in benchmarks)]
    return columns([header, *map(row, curated)])


def _notices(outputs: list[OutputStatus]) -> list[Text]:
    """Return the outputs' notices, or a summary if several tasks have too many between them."""
    notices = _grouped([(output, notice) for output in outputs for notice in output.notices])
    with_notices = [output for output in outputs if output.notices]
    if len(notices) <= _MAX_NOTICES or len({output.task for output in with_notices}) == 1:
        return list(map(line, notices))
    summary = (
        f"{len(with_notices)} outputs have notices, such as dropped records, shortened rows or "
        "unknown tokens: see status --json."
    )
    return [*_curation_table(outputs), line(summary)]


def failures(status: Status, *, wrap: bool = False) -> list[Text]:
    lines = []
    for failure in status.failures:
        lines.append(line((f"Failed ({failure.cause}): ", "bold red"), first_few(failure.where, 2)))
        message = textwrap.wrap(failure.message, WIDTH - 2) if wrap else [failure.message]
        lines += [line(f"  {text}") for text in message]
        if failure.log:
            lines.append(line(("  log: ", "dim"), short_path(failure.log)))
        lines.append(line(("  fix: ", "dim"), failure.remedy))
    return lines


def overview(status: Status, *, with_check: bool = True) -> list[Text]:
    """Return all that is shown of a status by default, apart from its failures."""
    lines = [headline(status), *grid(status)]
    if status.jobs or status.state != "done":
        lines += jobs(status)
    lines += _notices(status.outputs)
    warnings = [(output, warning) for output in status.outputs for warning in output.warnings]
    lines += [line(("Warning: ", "yellow"), text) for text in _grouped(warnings)]
    if with_check:
        lines.append(line(status.check))
    return lines + alarms(status)
