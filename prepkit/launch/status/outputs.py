"""Each of a run's outputs: how many of its parts are built, and what its stages say of it."""

from collections import Counter
from typing import Literal

from msgspec import Struct

from prepkit.errors import counted
from prepkit.launch.run import ItemsByStage
from prepkit.plan.plan import Failure, OutputPlan, Plan
from prepkit.stages.base import Messages, Stage, outputs_of
from prepkit.store.manifest import BenchmarkInfo

State = Literal["pending", "running", "done", "failed", "cancelled"]


class OutputStatus(Struct, frozen=True):
    """How one output of a run stands."""

    path: str
    state: State
    model: str
    task: str
    synthetic: bool = False
    cached: bool = False
    parts: int = 0
    parts_done: int = 0
    error: str | None = None
    warnings: list[str] = []
    notices: list[str] = []
    dropped: dict[str, int] = {}  # by curation, for each rule
    benchmarks: dict[str, BenchmarkInfo] = {}


def _state_and_error(
    output: OutputPlan, run_state: State, next_stage: Stage | None, unbuilt_parts: int
) -> tuple[State, str | None]:
    """Judge an output for which no failure is recorded. `next_stage` is the first with work."""
    if next_stage is None:
        return "done", None
    if run_state == "failed":
        error = f"Its {next_stage.name} stage did not finish."
        if unbuilt_parts:
            verb = "is" if unbuilt_parts == 1 else "are"
            error += f" {unbuilt_parts} of {counted(output.part_count, 'part')} {verb} missing."
        return "failed", error
    if run_state in ("pending", "running"):
        has_begun = unbuilt_parts < output.missing_count or unbuilt_parts == 0
        return "running" if has_begun else "pending", None
    return run_state, None


def output_statuses(
    plan: Plan, unfinished: ItemsByStage, failures: dict[str, Failure], run_state: State
) -> list[OutputStatus]:
    """Return the status of each output in a plan, and then of those that planning refused."""
    unbuilt_parts = Counter[str]()
    main_stage = next(stage for stage in unfinished if stage.is_main)
    for item in unfinished[main_stage]:
        unbuilt_parts[item.outputs[0]] += item.parts
    next_stages: dict[str, Stage] = {}
    for stage, items in unfinished.items():
        if not stage.is_check:
            for path in outputs_of(items):
                next_stages.setdefault(path, stage)
    messages_by_stage = [stage.messages() for stage in unfinished]

    def status_of(output: OutputPlan) -> OutputStatus:
        path = output.path
        state, error = _state_and_error(
            output, run_state, next_stages.get(path), unbuilt_parts[path]
        )
        if path in failures:
            state = "failed"
            error = failures[path].message
        messages = [by_output.get(path, Messages()) for by_output in messages_by_stage]
        return OutputStatus(
            path=str(plan.output_dir(output).root),
            state=state,
            model=output.description.model,
            task=output.description.task,
            synthetic=output.description.synthetic,
            cached=not output.reason,
            parts=output.part_count,
            parts_done=output.part_count - unbuilt_parts[path],
            error=error,
            warnings=[text for each in messages for text in each.warnings],
            notices=[text for each in messages for text in each.notices],
            dropped={rule: count for each in messages for rule, count in each.dropped.items()},
            benchmarks={name: info for each in messages for name, info in each.benchmarks.items()},
        )

    statuses = list(map(status_of, plan.outputs))
    for refused in plan.refused:
        path = f"{plan.root}/{refused.path}"
        error = refused.failure.message
        statuses.append(OutputStatus(path, "failed", refused.model, refused.task, error=error))
    return statuses
