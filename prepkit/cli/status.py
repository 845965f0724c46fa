"""prepkit status"""

from collections import defaultdict
from collections.abc import Callable
from json import dumps
from typing import TYPE_CHECKING

import msgspec

from prepkit.cli.terminal import Cell, say, table

if TYPE_CHECKING:
    from prepkit.launch.status import OutputStatus, Status

_MOST_NOTICES = 10
_STYLES = {"done": "green", "failed": "bold red", "running": "yellow", "cancelled": "red"}


def _cell(output: "OutputStatus") -> Cell:
    text = f"{output.parts_done}/{output.parts}" if output.state == "running" else output.state
    return text + "*" * output.synthetic, _STYLES.get(output.state, "dim")


def _grouped(messages: list[tuple["OutputStatus", str]]) -> list[str]:
    """Each message once, after the outputs that it is about."""
    models = defaultdict(list)
    for output, message in messages:
        models[output.task, message].append(output.model)
    return [f"{','.join(names)}/{task}: {message}" for (task, message), names in models.items()]


def show_status(found: "Status", errors_to: Callable[[str], None] = say) -> None:
    done = sum(output.state == "done" for output in found.outputs)
    say(f"Run {found.run}: {found.state}, {done} of {len(found.outputs)} outputs done")
    cells = {(output.task, output.model): _cell(output) for output in found.outputs}
    tasks, models = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    table([["", *models], *([task, *(cells[task, model] for model in models)] for task in tasks)])
    if any(output.synthetic for output in found.outputs):
        say("* SYNTHETIC rows, not real data")
    for job in found.jobs:
        states = ", ".join(f"{count} {state.lower()}" for state, count in job.states.items())
        details = ", ".join(filter(None, (states, job.reason)))
        say(f"Job {job.id} ({job.step}){f': {details}' if details else ''}")
    notices = _grouped([(o, notice) for o in found.outputs for notice in o.notices])
    if len(notices) > _MOST_NOTICES:
        count = sum(bool(output.notices) for output in found.outputs)
        notices = [f"{count} outputs have shortened rows or unknown tokens: see status --json."]
    for line in notices:
        say(line)
    for line in _grouped([(o, warning) for o in found.outputs for warning in o.warnings]):
        say(f"Warning: {line}")
    say(found.check)
    for line in _grouped([(output, output.error) for output in found.outputs if output.error]):
        errors_to(f"Failed: {line}")
    if found.state == "failed" and found.exit_status == 1:
        errors_to(f"Logs: {found.logs}")


def status(run: str | None = None, /, *, save_dir: str | None = None, json: bool = False) -> int:
    """Show a run's tasks × tokenizers. The exit status is not 0 if it failed or was cancelled.

    Example: prepkit status --save-dir /scratch/prepared

    Args:
        run: A run's name, or one of its job ids. Default: the latest run.
        save_dir: The run's save folder. Default: ./prepared_benchmark_data.
        json: Print JSON, for scripts.
    """
    from prepkit.launch.run import Run
    from prepkit.launch.status import Monitor
    from prepkit.store.paths import SaveDir

    found = Monitor(Run.find(SaveDir.at(save_dir), run)).status()
    if json:
        print(dumps(msgspec.to_builtins(found), indent=2))
    else:
        show_status(found)
    return found.exit_status
