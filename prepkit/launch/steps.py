"""What an element of a Slurm job runs, from submitit or from a plain script.

A job's *step* is the name of the stage that it is for, or "all".
"""

import logging
import os
import resource
import signal
import sys
import threading
import time
from pathlib import Path

from msgspec.structs import replace

from prepkit.errors import InputError, PrepkitError, counted, explain, is_out_of_memory
from prepkit.launch.local import DEFAULT_MAX_WORKERS
from prepkit.launch.node import choose_local_space, node_name, node_setup
from prepkit.launch.records import Attempt, Launch, ResourceUsage, SlurmJob, job_id_of
from prepkit.launch.run import EVERY_STAGE, Run
from prepkit.launch.slurm import scheduler
from prepkit.launch.slurm.requests import kind_of
from prepkit.launch.slurm.script import setup_failures
from prepkit.launch.slurm.shares import do_step, position_in_array
from prepkit.launch.worker import Worker, log, logging_to
from prepkit.store.network import is_outage

_UNCERTAIN_WAIT_SECONDS = 900
_MAX_RESTARTS_AFTER_OUTAGES = 3


class _TimeIsUp(BaseException):
    """Slurm warns of the time limit. It is no Exception, so that no handler swallows it."""


def _raise_time_is_up(*_: object) -> None:
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    raise _TimeIsUp


def element_id() -> str:
    """Return the id by which Slurm knows this element, such as "4319_2" or "4319"."""
    env = os.environ
    if "SLURM_ARRAY_JOB_ID" in env:
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    if "SLURM_JOB_ID" not in env:
        raise InputError("This runs inside a Slurm job. Outside one, use `prepkit run`.")
    return env["SLURM_JOB_ID"]


def _restart_count() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", "0"))


def _allotted_cpus() -> int:
    on_node = min(int(os.environ.get("SLURM_CPUS_ON_NODE", "1")), DEFAULT_MAX_WORKERS)
    return int(os.environ.get("SLURM_CPUS_PER_TASK", on_node))


def _requeue(run: Run, attempt: Attempt) -> Attempt | None:
    """Ask Slurm to start this element again. Return the attempt as stored, or None if refused."""
    requeued = replace(attempt, state="REQUEUED", error=None)
    run.save_attempt(requeued)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm's answer to a requeue
    # Not by SLURM_JOB_ID, as the last element's is that of the whole array.
    return requeued if scheduler.requeue(attempt.id) else None


def _at_time_limit(run: Run, attempt: Attempt, *, made_progress: bool) -> Attempt:
    """Requeue an element whose time is nearly up, if that can help. Return how it ended."""
    if _is_preempted(attempt):  # a site may have Slurm warn of that with the same signal
        return replace(attempt, state="CANCELLED")
    # Slurm may warn a minute early, so a first attempt gets another even with nothing to show.
    if made_progress or _restart_count() == 0:
        log.info("The time limit is near. Requeueing, to go on from the finished parts.")
        if requeued := _requeue(run, attempt):
            return requeued
    log.error("Out of time, and another attempt would get no further or is not allowed.")
    return replace(attempt, state="TIMEOUT")


def _after_error(run: Run, attempt: Attempt, error: Exception) -> Attempt:
    """Log an error outside any item, and requeue after an outage. Return how the element ended."""
    log.error("%s", explain(error), exc_info=not isinstance(error, OSError | PrepkitError))
    if is_out_of_memory(error):
        return replace(attempt, state="OUT_OF_MEMORY", error=explain(error))
    failed = replace(attempt, state="FAILED", error=explain(error))
    if is_outage(error) and _restart_count() < _MAX_RESTARTS_AFTER_OUTAGES:
        log.info("The file system has failed. Requeueing, to go on from the finished parts.")
        return _requeue(run, failed) or failed
    return failed


def _is_preempted(attempt: Attempt) -> bool | None:
    """Return whether Slurm has begun to preempt this element, or None if it does not answer."""
    elements = scheduler.elements_of(attempt.id)
    if elements is None:
        return None
    return any(element.state == "RUNNING" and element.was_preempted for element in elements)


def _sit_out_preemption(run: Run, attempt: Attempt) -> None:
    """After SIGTERM, wait for Slurm to end this element if it is being preempted.

    With a GraceTime, SIGTERM is only a warning, and Slurm requeues no job that ends on it.
    """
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
    """Return the run's --local-dir. A check's partition may lack it, which adds a warning."""
    if launch.local_dir and kind_of(step).is_check:
        try:
            choose_local_space(launch.local_dir, None)
        except (OSError, PrepkitError) as error:
            warnings.append(f"--local-dir could not be used ({explain(error).rstrip('.')})")
            return None
    return launch.local_dir


def _usage(run: Run, step: str, cpus: int, seconds: float) -> ResourceUsage:
    """Return what this process and its children have used, in `seconds` of holding `cpus`."""
    usages = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    cpu_seconds = sum(usage.ru_utime + usage.ru_stime for usage in usages)
    uses_gpus = any(stage.uses_gpus for stage in run.stages if step in (stage.job, EVERY_STAGE))
    return ResourceUsage(
        cpu_seconds=cpu_seconds,
        held_cpu_seconds=max(cpus * seconds, cpu_seconds),  # Python's start is not in `seconds`
        peak_megabytes=max(usage.ru_maxrss for usage in usages) // 1024,
        idle_gpus=0 if uses_gpus else int(os.environ.get("SLURM_GPUS_ON_NODE", "0")),
    )


def perform(run: Run, step: str) -> int:
    """Do this element's share of a step, record how it ended, and return its exit status."""
    name = element_id()
    position = position_in_array()
    launch = run.launch()
    warnings = setup_failures()
    local_dir = _local_dir(launch, step, warnings)
    job_name = os.environ.get("SLURM_JOB_NAME", "")
    attempt = Attempt(
        job=SlurmJob(step, job_id_of(name), job_name, position.elements),
        id=name,
        uid=os.getuid(),
        started=time.time(),
        state="RUNNING",
        node=node_name(),
        warnings=warnings,
    )
    cpus = _allotted_cpus()
    worker = Worker(run, name, cpus)
    run.save_attempt(attempt)
    try:
        if run.cancel_mark.exists():
            log.error("%s has been cancelled. To go on: %s", run.name, run.command("retry"))
            sys.exit(1)
        run.prepare_to_work()
        signal.signal(signal.SIGUSR2, _raise_time_is_up)
        with node_setup(local_dir, launch.slurm_tmp, name, offline=launch.offline) as local:
            share = f"{position.share + 1} of {position.shares}"
            log.info("%s %s on %s, %s", step, share, attempt.node, counted(cpus, "CPU"))
            log.info("Caches and temporary files are in %s", local)
            succeeded = do_step(run, worker, step, position)
            attempt = replace(attempt, state="COMPLETED" if succeeded else "FAILED")
            signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    except _TimeIsUp:
        attempt = _at_time_limit(run, attempt, made_progress=worker.made_progress)
    except SystemExit:  # SIGTERM: scancel, preemption or scontrol requeue
        attempt = replace(attempt, state="CANCELLED")
    except Exception as error:
        attempt = _after_error(run, attempt, error)
    if attempt.state != "REQUEUED":
        usage = None if attempt.error else _usage(run, step, cpus, time.time() - attempt.started)
        attempt = replace(attempt, stopped=time.time(), usage=usage)
        run.save_attempt(attempt)
    if attempt.state == "CANCELLED" and not run.cancel_mark.exists():
        _sit_out_preemption(run, attempt)
    return 0 if attempt.state == "COMPLETED" else 1


def submitted(folder: str, step: str) -> None:
    """Do an element's work. submitit pickles this by name, so queued jobs need it to stay here."""
    with logging_to(logging.StreamHandler(sys.stdout)):
        if status := perform(Run(Path(folder)), step):
            sys.exit(status)
