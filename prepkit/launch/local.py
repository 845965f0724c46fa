"""Running a plan on this machine, with the worker that Slurm's elements run."""

import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from prepkit.launch.overlap import earlier_overlapping
from prepkit.launch.problems import command_for
from prepkit.launch.run import HEARTBEAT_SECONDS, Run
from prepkit.launch.seal import check_run, seal_run
from prepkit.launch.survey import Surveyor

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
    stop = threading.Event()

    def beat() -> None:
        last = time.monotonic()
        while not stop.wait(_TICK_SECONDS):
            with suppress(OSError):
                if time.monotonic() - last >= HEARTBEAT_SECONDS:
                    last = time.monotonic()
                    run.heartbeat.touch()
                on_tick()

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        run.heartbeat.unlink(missing_ok=True)


def _wait_for_others(run: Run) -> None:
    for other, _ in earlier_overlapping(run):
        log.warning(
            "Waiting for %s, which is building the same outputs. To stop it: %s",
            other.name,
            command_for("cancel", other),
        )
        surveyor = Surveyor(other)
        while surveyor.survey().is_live and not (other.sealing() or run.cancel_mark.exists()):
            time.sleep(_TICK_SECONDS)


def _build(run: Run, workers: int, secrets: dict[str, str]) -> None:
    # A fresh process: it is safe to fork, and sets its caches before any library reads them.
    command = [sys.executable, "-P", "-m", "prepkit.launch.worker", str(run.folder), str(workers)]
    env = os.environ | secrets | {"OPENBLAS_NUM_THREADS": "1"}
    with (
        run.log().open("ab") as file,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=file, stderr=file, env=env) as pool,
    ):
        try:
            while pool.poll() is None and not run.cancel_mark.exists():
                with suppress(subprocess.TimeoutExpired):
                    pool.wait(_TICK_SECONDS)
        finally:
            pool.terminate()
            pool.wait()


def run_here(
    run: Run, workers: int | None, secrets: dict[str, str], on_tick: Callable[[], object]
) -> None:
    with heartbeat(run, on_tick):
        try:
            _wait_for_others(run)
            if any(run.plan.units()):
                _build(run, workers or default_workers(), secrets)
            seal_run(run, run.log())
            if run.launch().checks:
                check_run(run)
        except KeyboardInterrupt:
            run.cancel_mark.touch()
            raise
