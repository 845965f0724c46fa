"""How the elements of an array divide their job's stages between them."""

import os
from itertools import product
from typing import NamedTuple

from prepkit.launch.run import EVERY_STAGE, Run
from prepkit.launch.slurm.requests import kind_of
from prepkit.launch.worker import Worker, log, shares_of
from prepkit.stages.base import Item, Stage, outputs_of
from prepkit.store.commit import lock

_SHARES_PER_ELEMENT = 4


class ArrayPosition(NamedTuple):
    """Which share of a stage's items falls to this element."""

    share: int
    shares: int
    elements: int  # fewer than the shares in an array with gaps


def position_in_array() -> ArrayPosition:
    index = int(os.environ.get("SLURM_ARRAY_TASK_ID", "0"))
    lowest = int(os.environ.get("SLURM_ARRAY_TASK_MIN", "0"))
    highest = int(os.environ.get("SLURM_ARRAY_TASK_MAX", "0"))
    elements = int(os.environ.get("SLURM_ARRAY_TASK_COUNT", "1"))
    if highest - lowest + 1 == elements:
        return ArrayPosition(index - lowest, elements, elements)
    # With gaps, an element cannot tell which others there are, so they take shares as they go.
    shares = min(highest + 1, _SHARES_PER_ELEMENT * elements)
    return ArrayPosition(index % shares, shares, elements)


def _items_left(run: Run, worker: Worker, stage: Stage) -> list[Item]:
    """Return a stage's unfinished items, less those whose outputs have all failed."""
    unfinished = run.unfinished(stage)[stage]
    failed = {output for output in outputs_of(unfinished) if worker.has_failed(stage, output)}
    return [item for item in unfinished if not failed.issuperset(item.outputs)]


def finish_stage(run: Run, worker: Worker, stage: Stage, first_share: int, shares: int) -> None:
    """Do whatever a stage has left, beside other elements that do the same.

    Each starts with its own share, then takes those that nobody holds, and then waits for the rest.
    So the stage gets done however few of the elements run at once.
    """
    positions_by_share = shares_of(stage, shares)
    order = [(first_share + offset) % shares for offset in range(shares)]
    names_left = {item.name for item in _items_left(run, worker, stage)}
    for waits, share in product((False, True), order):
        items = [stage.items[position] for position in positions_by_share[share]]
        items = [item for item in items if item.name in names_left]
        if not items:
            continue
        lock_name = f"{run.name} {stage.name} {share}/{shares}"
        with lock(run.save_dir.locks, lock_name, waits=waits) as may_go_on:
            if may_go_on:
                if run.still_to_do(stage, items):
                    worker.do(stage, share, shares)
                names_left = {item.name for item in _items_left(run, worker, stage)}


def _do_share(run: Run, worker: Worker, stage: Stage, position: ArrayPosition) -> bool:
    """Do this element's part of a stage, and return whether that succeeded."""
    if position.shares == position.elements:
        return worker.do(stage, position.share, position.shares)
    finish_stage(run, worker, stage, position.share, position.shares)
    return not run.unfinished(stage)[stage]


def _do_with_neighbours(run: Run, worker: Worker, stage: Stage, position: ArrayPosition) -> bool:
    """Do a share of a manual run's stage, and the stages around it, which may have no job."""
    stages = [other for other in run.stages if not other.is_check]
    index = stages.index(stage)
    main_index = next(number for number, other in enumerate(stages) if other.is_main)
    # A job after the main stage never builds parts, as it was not sized for that.
    first_index = main_index + 1 if index > main_index else 0
    for earlier in stages[first_index:index]:
        finish_stage(run, worker, earlier, position.share, position.shares)
    succeeded = _do_share(run, worker, stage, position)
    is_last_to_finish = not _items_left(run, worker, stage)
    if index < main_index or not is_last_to_finish:
        return succeeded
    for later in stages[index + 1 :]:
        finish_stage(run, worker, later, first_share=0, shares=1)
    unfinished = run.unfinished()
    return not any(unfinished[other] for other in stages[index:])


def do_step(run: Run, worker: Worker, step: str, position: ArrayPosition) -> bool:
    """Do this element's share of the stages that a step names. Return whether it succeeded."""
    is_manual = run.launch().kind == "manual"
    stages = [
        stage
        for stage in run.stages
        if step in (stage.job, EVERY_STAGE) or (is_manual and isinstance(stage, kind_of(step)))
    ]
    if not stages:  # such as the curation of a run that has none
        return True
    if any(stage.needs_gpu or stage.resources().gpus for stage in stages):
        log.info("GPUs of this job: %s", os.environ.get("CUDA_VISIBLE_DEVICES", "none"))
    if is_manual and not stages[0].is_check:
        return _do_with_neighbours(run, worker, stages[-1], position)
    results = []
    for stage in stages:
        if stage is stages[-1] or position.shares == 1:
            results.append(_do_share(run, worker, stage, position))
        else:  # the next stage needs all of it
            finish_stage(run, worker, stage, position.share, position.shares)
    return all(results)
