"""Running a plan on this machine, with the worker that Slurm's elements run."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count

from prepkit.launch.run import Launch, Run
from prepkit.launch.seal import check_run, seal_run
from prepkit.launch.status import HEARTBEAT_SECONDS
from prepkit.plan.plan import Plan

DEFAULT_MAX_WORKERS = 16  # a head node has many cores, and many users
_TICK_SECONDS = 0.5


def default_workers() -> int:
    if allotted := os.environ.get("SLURM_CPUS_PER_TASK"):
        return int(allotted)
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cpus or 1, DEFAULT_MAX_WORKERS)


@contextmanager
def _heartbeat(run: Run, on_tick: Callable[[], object]) -> Iterator[None]:
    """Show progress, and let a status on another host see that this process lives."""
    stop = threading.Event()

    def beat() -> None:
        for tick in count(1):
            if stop.wait(_TICK_SECONDS):
                return
            with suppress(OSError):
                on_tick()
                if tick % int(HEARTBEAT_SECONDS / _TICK_SECONDS) == 0:
                    run.heartbeat.touch()

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        run.heartbeat.unlink(missing_ok=True)


def _build(run: Run, workers: int, secrets: dict[str, str]) -> None:
    # A fresh process: it is safe to fork, and sets its caches before any library reads them.
    command = [sys.executable, "-P", "-m", "prepkit.launch.worker", str(run.folder), str(workers)]
    env = os.environ | secrets | {"OPENBLAS_NUM_THREADS": "1"}
    run.logs.mkdir()
    with (
        (run.logs / "local.out").open("ab") as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=env) as pool,
    ):
        try:
            pool.wait()
        finally:
            pool.terminate()
            pool.wait()


def run_here(
    plan: Plan,
    workers: int | None,
    secrets: dict[str, str],
    *,
    check: bool,
    on_tick: Callable[[Run], object] = lambda run: None,
) -> Run:
    run = Run.named_now(plan.save_dir)
    run.create(plan, Launch(checks=check))
    with _heartbeat(run, lambda: on_tick(run)):
        try:
            if any(plan.units()):
                _build(run, workers or default_workers(), secrets)
            seal_run(run)
            if check:
                check_run(run)
        except KeyboardInterrupt:
            run.cancel_mark.touch()
            raise
    return run
