"""Running a plan on this machine, with the worker that Slurm's elements run."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import groupby

from prepkit.errors import InputError, is_disk_full
from prepkit.launch.pool_process import start_pool
from prepkit.launch.run import HEARTBEAT_SECONDS, Run
from prepkit.launch.survey import JobWatcher
from prepkit.launch.worker import Worker, logging_to
from prepkit.stages.base import Stage
from prepkit.starting import OUT_OF_MEMORY_STATUS
from prepkit.store.waiting import every

log = logging.getLogger("prepkit")

DEFAULT_MAX_WORKERS = 16  # a head node has many cores, and many users
_TICK_SECONDS = 0.5


def default_workers() -> int:
    if allotted := os.environ.get("SLURM_CPUS_PER_TASK"):
        return int(allotted)
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cpus or 1, DEFAULT_MAX_WORKERS)


@contextmanager
def heartbeat(run: Run, on_tick: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Show progress, and let a status on another host see that this process lives."""
    last = time.monotonic()

    def beat() -> None:
        nonlocal last
        with suppress(OSError, InputError):
            if time.monotonic() - last >= HEARTBEAT_SECONDS:
                last = time.monotonic()
                run.heartbeat.touch()
            on_tick()

    try:
        with every(_TICK_SECONDS, beat):
            yield
    finally:
        run.heartbeat.unlink(missing_ok=True)


def _wait_for(others: list[Run], run: Run) -> None:
    for other in others:
        log.warning(
            "Waiting for %s, which is building the same outputs. To stop it: %s",
            other.name,
            other.command("cancel"),
        )
        surveyor = JobWatcher(other)
        with suppress(InputError):  # it has been removed
            while surveyor.survey().is_surely_building and not run.cancel_mark.exists():
                time.sleep(_TICK_SECONDS)


def _run_pool(run: Run, stages: list[Stage], workers: int, secrets: dict[str, str]) -> None:
    arguments = [str(run.folder), str(workers), *(stage.name for stage in stages)]
    environment = os.environ | secrets | {"OPENBLAS_NUM_THREADS": "1"}
    with start_pool(arguments, environment, run.log()) as wait:
        # The seal needs this slow import next, and for now this process is idle.
        from filelock import SoftReadWriteLock  # noqa: F401

        exit_status = None
        while exit_status is None and not run.cancel_mark.exists():
            exit_status = wait(_TICK_SECONDS)
    if exit_status == OUT_OF_MEMORY_STATUS:
        raise MemoryError("in the process that hands out the work")


def run_here(
    run: Run,
    after: list[Run],
    workers: int | None,
    secrets: dict[str, str],
    on_tick: Callable[[], object],
) -> None:
    checks = run.launch().checks
    stages = [stage for stage in run.stages if stage.items and (checks or not stage.is_check)]
    with (
        heartbeat(run, on_tick),
        closing(logging.FileHandler(run.log(), delay=True)) as file,
        logging_to(file, name="prepkit.work"),
    ):
        try:
            _wait_for(after, run)
            for is_array, some in groupby(stages, lambda stage: stage.is_array):
                if is_array:
                    _run_pool(run, list(some), workers or default_workers(), secrets)
                for stage in () if is_array else some:
                    Worker(run).do(stage)
        except KeyboardInterrupt:
            run.leave_mark(run.cancel_mark)
            raise
        except OSError as error:
            if is_disk_full(error):
                run.leave_mark(run.full_disk_mark)
            raise
