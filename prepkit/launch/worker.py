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
    counted,
    explain,
    is_out_of_memory,
    printable,
)
from prepkit.launch.node import node_setup, visible_gpus
from prepkit.launch.overlap import others_building
from prepkit.launch.pool import Environment, run_pool
from prepkit.launch.progress import ProgressReporter
from prepkit.launch.records import StageInterval, job_id_of
from prepkit.launch.run import LOCAL, Run
from prepkit.plan.bundles import MARK_FOLDERS
from prepkit.plan.plan import Failure
from prepkit.stages.base import Item, Stage, outputs_of
from prepkit.stages.encoders import MAX_THREADS, is_too_small_for_engines
from prepkit.starting import OUT_OF_MEMORY_STATUS
from prepkit.store.commit import discard, write_json
from prepkit.store.network import is_outage, through_outages
from prepkit.tokenize.library import threads_environment

log = logging.getLogger("prepkit.work")

_TERMINATED_STATUS = 128 + signal.SIGTERM


def shares_of(stage: Stage, elements: int) -> list[list[int]]:
    """Divide a stage's items into shares of about equal cost, and return their positions.

    From the costliest item down, each goes to the share that has the least so far.
    """
    loads = [(0.0, share) for share in range(elements)]
    shares: list[list[int]] = [[] for _ in range(elements)]
    for position, item in sorted(enumerate(stage.items), key=lambda pair: -pair[1].seconds):
        load, lightest = heapq.heappop(loads)
        heapq.heappush(loads, (load + item.seconds, lightest))
        shares[lightest].append(position)
    return list(map(sorted, shares))


def _failure_of_death(exit_code: int) -> Failure:
    if exit_code == -signal.SIGKILL:
        return Failure("A worker was killed, probably for lack of memory.", cause="out of memory")
    if exit_code == -signal.SIGABRT:  # as Rust and C++ libraries do when they cannot allocate
        return Failure("A worker aborted, perhaps for lack of memory. Its log may say why.")
    return Failure(f"A worker crashed with status {exit_code}.")


def _failure_of(error: Exception) -> Failure:
    if is_out_of_memory(error):
        return Failure(explain(error), cause="out of memory")
    return Failure.of(error)


class Worker:
    """Does a run's items for one element of a job, or for a local run, and records failures."""

    def __init__(self, run: Run, element_id: str = LOCAL, cpus: int = 1) -> None:
        self._run = run
        self._element_id = element_id
        self._cpus = cpus
        self._job_id = job_id_of(element_id)
        self._intervals: list[StageInterval] = []
        # In shared memory, so that the forked processes can set it.
        self._made_progress = ctypes.c_bool.from_buffer(mmap.mmap(-1, 1))

    @property
    def made_progress(self) -> bool:
        """Whether it has committed any work."""
        return self._made_progress.value

    def _note_progress(self) -> None:
        self._made_progress.value = True

    def _stages_before(self, stage: Stage) -> list[Stage]:
        return self._run.stages[: self._run.stages.index(stage)]

    def _fail(self, stage: Stage, position: int, failure: Failure) -> None:
        log_path = str(self._run.log(self._element_id))
        failure = replace(failure, log=log_path, stage=stage.name, job=self._job_id)
        for output in stage.items[position].outputs:
            log.error("%s: %s", output, failure.message)
            with self._run.ignoring_write_errors():
                write_json(self._run.failure_path(output, stage, position), failure)

    def _on_death(self, stage: Stage, position: int, exit_code: int) -> None:
        if exit_code == -signal.SIGTERM:  # Slurm signals every process, in any order
            sys.exit(_TERMINATED_STATUS)
        self._fail(stage, position, _failure_of_death(exit_code))

    def has_failed(self, stage: Stage, output: str, failure_names: set[str] | None = None) -> bool:
        """Return whether an output has failed in an earlier stage, or in this stage and job.

        Another job's failure in this stage does not count, so that it is tried again.
        """
        failure = self._run.failure(output, failure_names)
        if failure is None:
            return False
        if failure.stage == stage.name and failure.job == self._job_id:
            return True
        return any(failure.stage == earlier.name for earlier in self._stages_before(stage))

    def _awaits_earlier_stage(self, stage: Stage, item: Item) -> bool:
        """Return whether an earlier stage has work left that an item needs."""
        outputs = set(item.outputs)
        return any(
            earlier.unfinished([other for other in earlier.items if outputs <= set(other.outputs)])
            for earlier in self._stages_before(stage)
            if not earlier.is_optional
        )

    def _try(self, stage: Stage, position: int) -> None:
        """Do an item, or record why it failed. After a file server's outage, it starts again."""
        try:
            through_outages(partial(self._try_once, stage, position))
        except OSError as error:
            self._fail(stage, position, Failure.of(error))

    def _run_item(self, stage: Stage, item: Item) -> None:
        started = time.monotonic()
        log.info("Starting on %s", item.label)
        stage.run(item)
        self._note_progress()
        seconds = time.monotonic() - started
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
        log.info("%s %s in %.2f s, peak %.0f MB", stage.verb, item.label, seconds, peak_mb)

    def _try_once(self, stage: Stage, position: int) -> None:
        item = stage.items[position]
        failure_names = self._run.failure_names()
        is_useless = all(self.has_failed(stage, output, failure_names) for output in item.outputs)
        if is_useless or self._run.cancel_mark.exists():
            return
        try:
            if not stage.adopt(item):
                self._run_item(stage, item)
            for output in item.outputs:
                earlier_failure = self._run.failure_path(output, stage, position)
                if earlier_failure.name in failure_names:
                    earlier_failure.unlink(missing_ok=True)
        except NotReadyError as error:
            if self._awaits_earlier_stage(stage, item):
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

    def _remove_scratch(self, final_stage: Stage) -> None:
        """Remove the scratch files of the sealed outputs, unless another run still needs them."""
        outputs = outputs_of(final_stage.items)
        sealed = outputs - outputs_of(final_stage.unfinished(final_stage.items))
        files = {file for file, users in self._run.scratch_files().items() if users <= sealed}
        if files:
            for other, _ in others_building(self._run, or_unqueued=True, or_later=True):
                needed = other.outputs_with_work()
                files -= {file for file, users in other.scratch_files().items() if users & needed}
        for file in files:
            discard(file)
        if sealed == outputs:
            for name in MARK_FOLDERS:
                discard(self._run.folder / name)

    def _environments_for(self, stage: Stage) -> list[Environment]:
        """Return the variables of each process: one for each CPU, or each GPU that is used."""
        if stage.is_main and stage.cpus_an_item > 1 and is_too_small_for_engines(self._run.plan):
            # The reference encodes all of it, and can use the CPUs that have no item.
            return [threads_environment(min(stage.cpus_an_item, MAX_THREADS))] * self._cpus
        if not stage.resources().gpus:
            return [{}] * self._cpus
        threads = {"OMP_NUM_THREADS": str(stage.cpus_an_item)}
        gpus = visible_gpus()
        if not gpus:
            return [threads | {"CUDA_VISIBLE_DEVICES": ""}] * self._cpus
        which = "the GPU" if len(gpus) == 1 else "the GPUs"
        log.info("%s, with %s %s", counted(len(gpus), "worker"), which, " and ".join(gpus))
        return [threads | {"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus]

    def do(self, stage: Stage, share: int = 0, shares: int = 1) -> bool:
        """Do a share of a stage, and return whether all of that share is now done."""
        positions = shares_of(stage, shares)[share]
        stage.on_progress = self._note_progress
        reporter = ProgressReporter(self._run, self._element_id, stage, self._intervals)

        def watch(in_hand: list[int]) -> None:
            if self._element_id != LOCAL and through_outages(self._run.cancel_mark.exists):
                sys.exit(_TERMINATED_STATUS)  # as scancel would have it
            reporter.update(in_hand)

        with closing(reporter):
            if stage.is_array:
                stage.cpus_an_item = max(self._cpus // max(len(positions), 1), 1)
                run_pool(
                    positions,
                    self._environments_for(stage),
                    work=partial(self._try, stage),
                    on_death=partial(self._on_death, stage),
                    watch=watch,
                )
            else:
                for position in positions:
                    watch([position])
                    self._try(stage, position)
        if stage.is_final:
            self._remove_scratch(stage)
        return not self._run.still_to_do(stage, [stage.items[position] for position in positions])


class _PrintableFormatter(logging.Formatter):
    """Escapes whatever in users' text could drive the terminal of a log's reader."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


@contextmanager
def logging_to(*handlers: logging.Handler, name: str = "prepkit") -> Iterator[None]:
    """Send a logger's records to these handlers alone, for as long as the block runs."""
    logger = logging.getLogger(name)
    for handler in handlers:
        handler.setFormatter(_PrintableFormatter("%(asctime)s %(message)s"))
    earlier_handlers = logger.handlers
    did_propagate = logger.propagate
    logger.handlers = list(handlers)
    logger.propagate = False
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.handlers = earlier_handlers
        logger.propagate = did_propagate


def _end_with_starter() -> None:
    """Wait until the process that started this one is gone, and then end this one."""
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
