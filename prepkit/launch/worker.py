"""An element's work: its share of the cuts or of the parts, on all its CPUs.

`python -m` on this module is the local pool. It does every share, and ends when its starter does.
"""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from prepkit.errors import PrepkitError, printable
from prepkit.launch.build import build_part
from prepkit.launch.node import node_setup
from prepkit.launch.pool import run_pool
from prepkit.launch.run import Run
from prepkit.launch.shares import seconds, share
from prepkit.plan.plan import Failure, Unit
from prepkit.sources.cuts import ensure_cut
from prepkit.store.receipts import read_receipt
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.references import hide_torch

log = logging.getLogger("prepkit")


def _death(exit_code: int) -> Failure:
    if exit_code == -signal.SIGKILL:
        return Failure("A worker was killed, most likely for lack of memory. Raise --mem.")
    return Failure(f"A worker crashed with status {exit_code}.")


def _each(
    run: Run, items: list[list[tuple[int, Unit]]], workers: int, work: Callable[[int], None]
) -> bool:
    """Do each item. It is given as the numbered units that need it, whose outputs fail with it."""

    def fail(item: int, failure: Failure) -> None:
        firsts = {unit.output.path: position for position, unit in reversed(items[item])}
        for path, position in firsts.items():
            log.error("%s: %s", path, failure.message)
            run.fail(path, failure, position)

    def attempt(item: int) -> None:
        if all(run.failure(path) for path in {unit.output.path for _, unit in items[item]}):
            return
        try:
            work(item)
        except Exception as error:
            if not isinstance(error, PrepkitError):
                log.exception("Unexpected error")
            fail(item, Failure.of(error))

    run_pool(len(items), workers, attempt, lambda item, code: fail(item, _death(code)))
    return not any(map(run.failure, {unit.output.path for units in items for _, unit in units}))


def cut_files(run: Run, element: int, elements: int, workers: int) -> bool:
    cuts = list(run.plan.cuts().items())
    mine = [cuts[i] for i in share([file.size for (file, _), _ in cuts], element, elements)]

    def cut(item: int) -> None:
        file, document = mine[item][0]
        ensure_cut(run.plan.save_dir.cuts, file, document)
        log.info("Cut %s", file.path)

    return _each(run, [[(0, unit) for unit in units] for _, units in mine], workers, cut)


def build_parts(run: Run, element: int, elements: int, workers: int) -> bool:
    plan = run.plan
    units = list(plan.units())
    mine = share([seconds(plan, unit) for unit in units], element, elements)
    if not any(unit.output.splits[unit.split].selection.mapper for unit in units):
        hide_torch()

    @lru_cache(maxsize=1)  # units come tokenizer by tokenizer
    def encoder(key: str) -> Encoder:
        encoder.cache_clear()
        return Encoder(plan.tokenizers[key])

    def build(item: int) -> None:
        unit, started = units[mine[item]], time.monotonic()
        if not read_receipt(plan.part_dir(unit)):
            build_part(plan, unit, encoder(unit.output.tokenizer))
            took = time.monotonic() - started
            log.info(
                "Built %s %s %s in %.1f s", unit.output.path, unit.split, unit.part.name[:12], took
            )

    return _each(run, [[(index, units[index])] for index in mine], workers, build)


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def start_log() -> None:
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(_Printable("%(asctime)s %(message)s"))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.DEBUG)


def _end_with_starter() -> None:
    os.read(0, 1)  # the starter holds the other end, and writes nothing
    os.kill(os.getpid(), signal.SIGTERM)


def _main(folder: str, workers: str) -> None:
    start_log()
    run = Run(Path(folder))
    with node_setup(None) as local:
        log.info("Caches and temporary files are in %s", local)
        threading.Thread(target=_end_with_starter, daemon=True).start()
        cut_files(run, 0, 1, int(workers))
        build_parts(run, 0, 1, int(workers))


if __name__ == "__main__":
    _main(*sys.argv[1:])
