"""What a Slurm job runs, from submitit or from a plain script: a run's path and an index."""

import logging
import os
import resource
import signal
import socket
import sys
import threading
import time
from itertools import product
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from prepkit.errors import InputError, PrepkitError, explain, is_out_of_memory
from prepkit.launch.local import DEFAULT_MAX_WORKERS
from prepkit.launch.node import choose_local_space, node_setup
from prepkit.launch.run import EVERY_STAGE, Attempt, Launch, Run, SlurmJob, Usage
from prepkit.launch.slurm import scheduler
from prepkit.launch.slurm.requests import kind_of
from prepkit.launch.slurm.script import setup_failures
from prepkit.launch.worker import Worker, log, logging_to, shares_of
from prepkit.stages.base import Item, Stage, outputs_of
from prepkit.store.commit import lock
from prepkit.store.network import is_outage

_SHARES_PER_ELEMENT = 4
_UNCERTAIN_WAIT_SECONDS = 900
_MAX_RESTARTS_AFTER_OUTAGES = 3


class _TimeIsUp(BaseException):
    """Not an Exception, so that no handler of failed work swallows it."""


def _raise_time_is_up(*_: object) -> None:
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    raise _TimeIsUp


def element_id() -> str:
    env = os.environ
    if "SLURM_ARRAY_JOB_ID" in env:
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    if "SLURM_JOB_ID" not in env:
        raise InputError("This runs inside a Slurm job. Outside one, use `prepkit run`.")
    return env["SLURM_JOB_ID"]


class _Place(NamedTuple):
    element: int
    shares: int
    elements: int  # fewer than the shares in an array with gaps


def _place_in_array() -> _Place:
    index, low, high, count = (
        int(os.environ.get(f"SLURM_ARRAY_TASK_{name}", default))
        for name, default in (("ID", 0), ("MIN", 0), ("MAX", 0), ("COUNT", 1))
    )
    if high - low + 1 == count:
        return _Place(index - low, count, count)
    # With gaps, an element cannot tell which others there are, so they take shares as they go.
    shares = min(high + 1, _SHARES_PER_ELEMENT * count)
    return _Place(index % shares, shares, count)


def _left(run: Run, worker: Worker, stage: Stage) -> list[Item]:
    left = run.unfinished(stage)[stage]
    failed = {output for output in outputs_of(left) if worker.is_lost(stage, output)}
    return [item for item in left if not failed.issuperset(item.outputs)]


def _finish(run: Run, worker: Worker, stage: Stage, first: int, count: int) -> None:
    """Do whatever a stage has left, beside other elements that do the same.

    Each starts with its own share, then takes those that nobody holds, and then waits for the rest.
    So the stage gets done however few of the elements run at once.
    """
    shares = shares_of(stage, count)
    order = [(first + offset) % count for offset in range(count)]
    left = {item.name for item in _left(run, worker, stage)}
    for waits, index in product((False, True), order):
        items = [item for item in map(stage.items.__getitem__, shares[index]) if item.name in left]
        if not items:
            continue
        with lock(
            run.save_dir.locks, f"{run.name} {stage.name} {index}/{count}", waits=waits
        ) as go:
            if go:
                if run.still_to_do(stage, items):
                    worker.do(stage, index, count)
                left = {item.name for item in _left(run, worker, stage)}


def _do_share(run: Run, worker: Worker, stage: Stage, place: _Place) -> bool:
    if place.shares == place.elements:
        return worker.do(stage, place.element, place.shares)
    _finish(run, worker, stage, place.element, place.shares)
    return not run.unfinished(stage)[stage]


def _do_by_hand(run: Run, worker: Worker, own: Stage, place: _Place) -> bool:
    """Nobody may have queued the stages around this one, so its job sees to them too."""
    stages = [stage for stage in run.stages if not stage.is_check]
    at, main = stages.index(own), next(n for n, stage in enumerate(stages) if stage.is_main)
    for stage in stages[main + 1 if at > main else 0 : at]:
        _finish(run, worker, stage, place.element, place.shares)
    succeeded = _do_share(run, worker, own, place)
    is_last = not _left(run, worker, own)
    if at < main or not is_last:
        return succeeded
    for stage in stages[at + 1 :]:
        _finish(run, worker, stage, 0, 1)
    left = run.unfinished()
    return not any(left[stage] for stage in stages[at:])


def _do(run: Run, worker: Worker, step: str, place: _Place) -> bool:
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
        return _do_by_hand(run, worker, stages[-1], place)
    succeeded = True
    for stage in stages:
        if stage is stages[-1] or place.shares == 1:
            succeeded &= _do_share(run, worker, stage, place)
        else:  # the next stage needs all of it
            _finish(run, worker, stage, place.element, place.shares)
    return succeeded


def _requeue(run: Run, attempt: Attempt, progressed: bool) -> Attempt:
    # Slurm may warn a minute early, so a first attempt gets another even with nothing to show.
    if progressed or not int(os.environ.get("SLURM_RESTART_COUNT", "0")):
        log.info("The time limit is near. Requeueing, to go on from the finished parts.")
        requeued = replace(attempt, state="REQUEUED")
        run.save_attempt(requeued)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm's answer to a requeue
        if scheduler.requeue(attempt.id):  # the last element's SLURM_JOB_ID is the whole array's
            return requeued
    log.error("Out of time, and another attempt would get no further or is not allowed.")
    return replace(attempt, state="TIMEOUT")


def _requeue_after_outage(run: Run, attempt: Attempt) -> Attempt:
    if int(os.environ.get("SLURM_RESTART_COUNT", "0")) >= _MAX_RESTARTS_AFTER_OUTAGES:
        return attempt
    log.info("The file system has failed. Requeueing, to go on from the finished parts.")
    requeued = replace(attempt, state="REQUEUED", error=None)
    run.save_attempt(requeued)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    return requeued if scheduler.requeue(attempt.id) else attempt


def _is_preempted(attempt: Attempt) -> bool | None:
    """Return None if Slurm does not answer."""
    if (listed := scheduler.elements_of(attempt.id)) is None:
        return None
    return any(e.state == "RUNNING" and e.preempted[:1].isdigit() for e in listed)


def _sit_out_preemption(run: Run, attempt: Attempt) -> None:
    """With a GraceTime, SIGTERM is only a warning, and Slurm requeues no job that ends on it."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    is_preempted = _is_preempted(attempt)
    if is_preempted is None:
        time.sleep(_UNCERTAIN_WAIT_SECONDS)
    elif is_preempted:
        log.info("Preempted. The finished parts are kept; waiting for Slurm to end this job.")
        run.save_attempt(replace(attempt, state="PREEMPTED"))
        threading.Event().wait()


def _local_dir(launch: Launch, step: str, warnings: list[str]) -> str | None:
    """A check's partition may lack the scratch space that the profile names."""
    if launch.local_dir and kind_of(step).is_check:
        try:
            choose_local_space(launch.local_dir, None)
        except (OSError, PrepkitError) as error:
            warnings.append(f"--local-dir could not be used ({explain(error).rstrip('.')})")
            return None
    return launch.local_dir


def _usage(run: Run, step: str, cpus: int, seconds: float) -> Usage:
    used = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    cpu_seconds = sum(each.ru_utime + each.ru_stime for each in used)
    stages = [stage for stage in run.stages if step in (stage.job, EVERY_STAGE)]
    uses_gpus = any(stage.uses_gpus for stage in stages)
    return Usage(
        cpu_seconds=cpu_seconds,
        held_cpu_seconds=max(cpus * seconds, cpu_seconds),  # Python's start is not in `seconds`
        peak_megabytes=max(each.ru_maxrss for each in used) // 1024,
        idle_gpus=0 if uses_gpus else int(os.environ.get("SLURM_GPUS_ON_NODE", "0")),
    )


def perform(run: Run, step: str) -> int:
    """Do this element's share of a step, and record how it ended."""
    name, place, launch, env = element_id(), _place_in_array(), run.launch(), os.environ
    job = SlurmJob(step, name.partition("_")[0], env.get("SLURM_JOB_NAME", ""), place.elements)
    node, warnings = env.get("SLURMD_NODENAME") or socket.gethostname(), setup_failures()
    local_dir = _local_dir(launch, step, warnings)
    attempt = Attempt(job, name, os.getuid(), time.time(), "RUNNING", None, node, None, warnings)
    on_node = min(int(env.get("SLURM_CPUS_ON_NODE", "1")), DEFAULT_MAX_WORKERS)
    cpus = int(env.get("SLURM_CPUS_PER_TASK", on_node))
    worker = Worker(run, name, cpus)
    run.save_attempt(attempt)
    try:
        if run.cancel_mark.exists():
            log.error("%s has been cancelled. To go on: %s", run.name, run.command("retry"))
            sys.exit(1)
        run.prepare_to_work()
        signal.signal(signal.SIGUSR2, _raise_time_is_up)
        with node_setup(local_dir, launch.slurm_tmp, name, offline=launch.offline) as local:
            log.info(
                "%s %d of %d on %s, %d CPUs", step, place.element + 1, place.shares, node, cpus
            )
            log.info("Caches and temporary files are in %s", local)
            succeeded = _do(run, worker, step, place)
            attempt = replace(attempt, state="COMPLETED" if succeeded else "FAILED")
            signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    except _TimeIsUp:
        if _is_preempted(attempt):  # a site may have Slurm warn of that with the same signal
            attempt = replace(attempt, state="CANCELLED")
        else:
            attempt = _requeue(run, attempt, bool(worker.finished.value))
    except SystemExit:  # SIGTERM: scancel, preemption or scontrol requeue
        attempt = replace(attempt, state="CANCELLED")
    except Exception as error:
        log.error("%s", explain(error), exc_info=not isinstance(error, OSError | PrepkitError))
        attempt = replace(attempt, state="FAILED", error=explain(error))
        if is_out_of_memory(error):
            attempt = replace(attempt, state="OUT_OF_MEMORY")
        elif is_outage(error):
            attempt = _requeue_after_outage(run, attempt)
    if attempt.state != "REQUEUED":
        usage = None if attempt.error else _usage(run, step, cpus, time.time() - attempt.started)
        run.save_attempt(attempt := replace(attempt, stopped=time.time(), usage=usage))
    if attempt.state == "CANCELLED" and not run.cancel_mark.exists():
        _sit_out_preemption(run, attempt)
    return int(attempt.state != "COMPLETED")


def submitted(folder: str, step: str) -> None:
    """Do an element's work. submitit pickles this by name, so queued jobs need it to stay here."""
    with logging_to(logging.StreamHandler(sys.stdout)):
        if status := perform(Run(Path(folder)), step):
            sys.exit(status)
