"""Doing a stage's items, on all the CPUs of a process.

`python -m` on this module is the local pool. It does every share, and ends when its starter does.
"""

import ctypes
import heapq
import logging
import mmap
import os
import resource
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from prepkit.errors import (
    DamagedError,
    NotReadyError,
    PrepkitError,
    explain,
    is_out_of_memory,
    printable,
)
from prepkit.launch.node import node_setup, visible_gpus
from prepkit.launch.overlap import others_building
from prepkit.launch.pool import Settings, run_pool
from prepkit.launch.run import LOCAL, ActiveItem, Progress, Run, StageInterval
from prepkit.plan.bundles import MARK_FOLDERS
from prepkit.plan.plan import Failure
from prepkit.stages.base import Item, Stage, outputs_of
from prepkit.stages.encoders import MAX_THREADS, is_too_small_for_engines
from prepkit.starting import OUT_OF_MEMORY_STATUS
from prepkit.store.commit import discard, write_json
from prepkit.store.network import is_outage, through_outages
from prepkit.tokenize.library import threads_environment

log = logging.getLogger("prepkit.work")

# An item has stalled after this long, and this many times its estimate and the slowest so far.
STALL_SECONDS, _STALL_FACTOR = 60, 10
_REPORT_SECONDS = 2


def shares_of(stage: Stage, elements: int) -> list[list[int]]:
    """Return the positions of each element's items. The dearest goes first to whoever has least."""
    loads = [(0.0, index) for index in range(elements)]
    shares: list[list[int]] = [[] for _ in range(elements)]
    for position, item in sorted(enumerate(stage.items), key=lambda pair: -pair[1].seconds):
        load, taker = heapq.heappop(loads)
        heapq.heappush(loads, (load + item.seconds, taker))
        shares[taker].append(position)
    return list(map(sorted, shares))


def _death(exit_code: int) -> Failure:
    if exit_code == -signal.SIGKILL:
        return Failure("A worker was killed, probably for lack of memory.", cause="out of memory")
    if exit_code == -signal.SIGABRT:  # as Rust and C++ libraries do when they cannot allocate
        return Failure("A worker aborted, perhaps for lack of memory. Its log may say why.")
    return Failure(f"A worker crashed with status {exit_code}.")


def _failure_of(error: Exception) -> Failure:
    if is_out_of_memory(error):
        return Failure(explain(error), cause="out of memory")
    return Failure.of(error)


class _Reporter:
    """Keeps an element's progress file, from which status tells work from a hang, and its time."""

    def __init__(self, run: Run, element: str, stage: Stage, spells: list[StageInterval]) -> None:
        self._spells = spells
        self._run, self._path, self._stage = run, run.progress_path(element), stage
        self._working: dict[int, ActiveItem] = {}
        self._last_finished: float | None = None
        self._slowest = self._written_at = 0.0
        self._written: Progress | None = None
        self._element, self._started = element, time.time()

    def watch(self, positions: list[int]) -> None:
        now = time.time()
        for position in self._working.keys() - positions:
            self._slowest = max(self._slowest, now - self._working.pop(position).since)
            self._last_finished = now
        for position in positions - self._working.keys():
            item = self._stage.items[position]
            patience = max(_STALL_FACTOR * max(item.seconds, self._slowest), STALL_SECONDS)
            self._working[position] = ActiveItem(item.label, now, now + patience)
        progress = Progress(self._last_finished, list(self._working.values()))
        # A stage in one process calls only between items, so it has no later chance.
        is_due = now - self._written_at >= _REPORT_SECONDS or not self._stage.is_array
        if is_due and progress != self._written:
            self._written, self._written_at = progress, now
            with self._run.ignoring_write_errors():
                write_json(self._path, progress)

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        if self._written:
            node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
            spell = StageInterval(self._stage.name, self._element, node, self._started, time.time())
            self._spells.append(spell)
            self._run.save_spells(self._spells)


class Worker:
    def __init__(self, run: Run, element: str = LOCAL, cpus: int = 1) -> None:
        self._run, self._cpus, self._element = run, cpus, element
        self._log, self._job = str(run.log(element)), element.partition("_")[0]
        self.finished = ctypes.c_bool.from_buffer(mmap.mmap(-1, 1))  # any item, by any child
        self._spells: list[StageInterval] = []

    def _fail(self, stage: Stage, position: int, failure: Failure) -> None:
        failure = replace(failure, log=self._log, stage=stage.name, job=self._job)
        for output in stage.items[position].outputs:
            log.error("%s: %s", output, failure.message)
            with self._run.ignoring_write_errors():
                write_json(self._run.failure_path(output, stage, position), failure)

    def _died(self, stage: Stage, position: int, exit_code: int) -> None:
        if exit_code == -signal.SIGTERM:  # Slurm signals every process, in any order
            sys.exit(128 + signal.SIGTERM)
        self._fail(stage, position, _death(exit_code))

    def is_lost(self, stage: Stage, output: str, failures: set[str] | None = None) -> bool:
        """Whether it has failed already. Another job's failure in this stage is tried again."""
        earlier = [other.name for other in self._run.stages[: self._run.stages.index(stage)]]
        found = self._run.failure(output, failures) or Failure("")
        return found.stage in earlier or (found.stage, found.job) == (stage.name, self._job)

    def _is_awaited(self, stage: Stage, item: Item) -> bool:
        """Whether an earlier stage has work left for an item. If not, a file has been lost."""
        earlier = self._run.stages[: self._run.stages.index(stage)]
        return any(
            other.unfinished([i for i in other.items if set(i.outputs) >= set(item.outputs)])
            for other in earlier
            if not other.is_optional
        )

    def _try(self, stage: Stage, position: int) -> None:
        """An item commits by rename, so it can start again when the file server has failed it."""
        try:
            through_outages(partial(self._try_once, stage, position))
        except OSError as error:
            self._fail(stage, position, Failure.of(error))

    def _try_once(self, stage: Stage, position: int) -> None:
        item, started = stage.items[position], time.monotonic()
        failures = self._run.failure_names()
        is_lost = all(self.is_lost(stage, output, failures) for output in item.outputs)
        if is_lost or self._run.cancel_mark.exists():
            return
        try:
            if not stage.adopt(item):
                log.info("Starting on %s", item.label)
                stage.run(item)
                self.finished.value = True
                seconds = time.monotonic() - started
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
                log.info("%s %s in %.2f s, peak %.0f MB", stage.verb, item.label, seconds, peak)
            for output in item.outputs:
                if (earlier := self._run.failure_path(output, stage, position)).name in failures:
                    earlier.unlink(missing_ok=True)
        except NotReadyError as error:
            if self._is_awaited(stage, item):
                log.error("%s: %s", item.label, error)
            else:
                lost = DamagedError(f"A file was lost while the run went on. {error}")
                self._fail(stage, position, Failure.of(lost))
        except Exception as error:
            if is_outage(error):
                raise
            if not isinstance(error, PrepkitError | OSError | MemoryError):
                log.exception("Unexpected error")
            self._fail(stage, position, _failure_of(error))

    def _remove_scratch(self, final: Stage) -> None:
        finished = outputs_of(final.items) - outputs_of(final.unfinished(final.items))
        files = {f for f, outputs in self._run.scratch_files().items() if outputs <= finished}
        for other, _ in others_building(self._run, or_unqueued=True, later=True) if files else []:
            needed = other.needed()
            files -= {f for f, outputs in other.scratch_files().items() if outputs & needed}
        for file in files:
            discard(file)
        if finished == outputs_of(final.items):
            for name in MARK_FOLDERS:
                discard(self._run.folder / name)

    def _workers_for(self, stage: Stage) -> list[Settings]:
        """Return a worker for each CPU, or for each GPU if the stage uses them and has some."""
        if stage.is_main and stage.cpus_an_item > 1 and is_too_small_for_engines(self._run.plan):
            # The reference encodes all of it, and can use the CPUs that have no item.
            return [threads_environment(min(stage.cpus_an_item, MAX_THREADS))] * self._cpus
        if not stage.resources().gpus:
            return [{}] * self._cpus
        threads = {"OMP_NUM_THREADS": str(stage.cpus_an_item)}
        if gpus := visible_gpus():
            log.info("%d workers, with the GPUs %s", len(gpus), " and ".join(gpus))
        return [threads | {"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus or [""] * self._cpus]

    def do(self, stage: Stage, element: int = 0, elements: int = 1) -> bool:
        """Do a share of a stage, and say whether all of it is now done."""
        mine = shares_of(stage, elements)[element]
        stage.on_progress = partial(setattr, self.finished, "value", True)
        with closing(_Reporter(self._run, self._element, stage, self._spells)) as reporter:

            def watch(positions: list[int]) -> None:
                if self._element != LOCAL and through_outages(self._run.cancel_mark.exists):
                    sys.exit(128 + signal.SIGTERM)  # as scancel would have it
                reporter.watch(positions)

            if stage.is_array:
                stage.cpus_an_item = max(self._cpus // max(len(mine), 1), 1)
                work, died = partial(self._try, stage), partial(self._died, stage)
                run_pool(mine, self._workers_for(stage), work, died, watch)
            for position in [] if stage.is_array else mine:
                watch([position])
                self._try(stage, position)
        if stage.is_final:
            self._remove_scratch(stage)
        return not self._run.still_to_do(stage, [stage.items[position] for position in mine])


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


@contextmanager
def logging_to(*handlers: logging.Handler, name: str = "prepkit") -> Iterator[None]:
    logger = logging.getLogger(name)
    for handler in handlers:
        handler.setFormatter(_Printable("%(asctime)s %(message)s"))
    before = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = list(handlers), False
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = before


def _end_with_starter() -> None:
    os.read(0, 1)  # the starter holds the other end, and writes nothing
    os.kill(os.getpid(), signal.SIGTERM)


def _do_stages(run: Run, cpus: int, stage_names: tuple[str, ...]) -> None:
    launch = run.launch()
    with (
        logging_to(logging.StreamHandler(sys.stdout)),
        node_setup(launch.local_dir, None, secrets.token_hex(4), offline=launch.offline) as local,
    ):
        log.info("Caches and temporary files are in %s", local)
        run.prepare_to_work()
        threading.Thread(target=_end_with_starter, daemon=True).start()
        worker = Worker(run, cpus=cpus)
        for stage in run.stages:
            if stage.name in stage_names:
                worker.do(stage)


def pool_main(run_folder: str, cpus: str, *stage_names: str) -> None:
    """Do whole stages of a run, as the process of the local pool."""
    try:
        _do_stages(Run(Path(run_folder)), int(cpus), stage_names)
    except Exception as error:
        if is_out_of_memory(error):
            sys.exit(OUT_OF_MEMORY_STATUS)
        raise


if __name__ == "__main__":
    pool_main(*sys.argv[1:])
