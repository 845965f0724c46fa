"""A bounded pool of forked workers that knows which item each one holds.

The standard pools cannot say which item killed a worker, and fail every other item with it.
"""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import cast

Environment = dict[str, str]


@dataclass
class _BusyWorker:
    process: BaseProcess
    environment: Environment
    item: int


def _serve(
    work: Callable[[int], None],
    pipe: Connection,
    parents_pipes: list[Connection],
    environment: Environment,
) -> None:
    """In a worker: do each item that comes through the pipe, until the pipe is closed."""
    os.environ.update(environment)
    for inherited in parents_pipes:  # or a worker would outlive a parent that was killed
        inherited.close()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for number in (signal.SIGINT, signal.SIGUSR2, signal.SIGCONT):  # the parent deals with these
        signal.signal(number, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):
        while True:
            work(pipe.recv())
            pipe.send(None)


def _fork_worker(
    work: Callable[[int], None], environment: Environment, other_pipes: Iterable[Connection]
) -> tuple[Connection, BaseProcess]:
    context = multiprocessing.get_context("fork")
    pipe, workers_end = context.Pipe()
    arguments = work, workers_end, [pipe, *other_pipes], environment
    process = context.Process(target=_serve, args=arguments)
    process.start()
    workers_end.close()
    return pipe, process


def run_pool(
    items: list[int],
    environments: list[Environment],
    work: Callable[[int], None],
    on_death: Callable[[int, int], None],
    watch: Callable[[list[int]], None],
) -> None:
    """Call `work(item)` for each item, and `on_death(item, exit_code)` if that ends its worker.

    Args:
        environments: For each worker, the variables to set in it, such as its GPU.
        watch: It gets the items in hand, when they change and at least once a second.
    """
    waiting = deque(items)
    unused = deque(environments)
    busy: dict[Connection, _BusyWorker] = {}
    try:
        while waiting or busy:
            while waiting and unused:
                environment = unused.popleft()
                pipe, process = _fork_worker(work, environment, busy)
                busy[pipe] = _BusyWorker(process, environment, waiting.popleft())
                pipe.send(busy[pipe].item)
            watch([worker.item for worker in busy.values()])
            for pipe in cast(list[Connection], wait(list(busy), timeout=1)):
                worker = busy[pipe]
                try:
                    pipe.recv()
                    if waiting:
                        worker.item = waiting.popleft()
                        pipe.send(worker.item)
                        continue
                except (EOFError, ConnectionError):
                    worker.process.join()
                    on_death(worker.item, worker.process.exitcode or 0)
                pipe.close()
                worker.process.join()
                del busy[pipe]
                unused.append(worker.environment)
    finally:
        for worker in busy.values():
            worker.process.kill()
            worker.process.join()
