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


def _default_workers() -> int:
    if allotted := os.environ.get("SLURM_CPUS_PER_TASK"):
        return int(allotted)
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cpus or 1, DEFAULT_MAX_WORKERS)


@contextmanager
def heartbeat(run: Run, on_tick: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Call `on_tick` twice a second, and let a status on any host see that this process lives."""
    last_beat = time.monotonic()

    def beat() -> None:
        nonlocal last_beat
        with suppress(OSError, InputError):
            if time.monotonic() - last_beat >= HEARTBEAT_SECONDS:
                last_beat = time.monotonic()
                run.heartbeat.touch()
            on_tick()

    try:
        with every(_TICK_SECONDS, beat):
            yield
    finally:
        run.heartbeat.unlink(missing_ok=True)


def _wait_for(others: list[Run], run: Run) -> None:
    """Wait until some other runs have stopped building, or until `run` is cancelled."""
    for other in others:
        log.warning(
            "Waiting for %s, which is building the same outputs. To stop it: %s",
            other.name,
            other.command("cancel"),
        )
        watcher = JobWatcher(other)
        with suppress(InputError):  # it has been removed
            while watcher.snapshot().is_surely_building and not run.cancel_mark.exists():
                time.sleep(_TICK_SECONDS)


def _run_pool(run: Run, stages: list[Stage], workers: int, secrets: dict[str, str]) -> None:
    """Do some stages in a pool of processes, and return when it ends or the run is cancelled."""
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
    awaited: list[Run],
    workers: int | None,
    secrets: dict[str, str],
    on_tick: Callable[[], object],
) -> None:
    """Carry out a run on this machine, once the awaited runs have stopped building.

    Args:
        secrets: The environment variables that give the workers the data's credentials.
    """
    checks = run.launch().checks
    stages = [stage for stage in run.stages if stage.items and (checks or not stage.is_check)]
    with (
        heartbeat(run, on_tick),
        closing(logging.FileHandler(run.log(), delay=True)) as file,
        logging_to(file, name="prepkit.work"),
    ):
        try:
            _wait_for(awaited, run)
            for is_array, neighbours in groupby(stages, lambda stage: stage.is_array):
                if is_array:
                    _run_pool(run, list(neighbours), workers or _default_workers(), secrets)
                else:
                    for stage in neighbours:
                        Worker(run).do(stage)
        except KeyboardInterrupt:
            run.leave_mark(run.cancel_mark)
            raise
        except OSError as error:
            if is_disk_full(error):
                run.leave_mark(run.full_disk_mark)
            raise
