"""A bounded pool of forked workers that knows which item each one holds.

The standard pools cannot say which item killed a worker, and fail every other item with it.
"""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import cast

Settings = dict[str, str]


def _serve(
    work: Callable[[int], None], pipe: Connection, inherited: list[Connection], settings: Settings
) -> None:
    os.environ.update(settings)
    for other in inherited:  # or a worker would outlive a parent that was killed
        other.close()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for number in (signal.SIGINT, signal.SIGUSR2, signal.SIGCONT):  # the parent deals with these
        signal.signal(number, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):
        while True:
            work(pipe.recv())
            pipe.send(None)


def run_pool(
    items: list[int],
    workers: list[Settings],
    work: Callable[[int], None],
    died: Callable[[int, int], None],
    watch: Callable[[list[int]], None],
) -> None:
    """Call `work(i)` for each item, and `died(i, exit code)` if that ends its worker.

    Each worker has its own environment variables, such as its GPU.
    `watch` gets the items in hand, when they change and at least once a second.
    """
    context = multiprocessing.get_context("fork")
    waiting = deque(items)
    busy: dict[Connection, tuple[BaseProcess, int]] = {}
    free = list(workers)
    settings: dict[Connection, Settings] = {}
    try:
        while waiting or busy:
            while waiting and free:
                ours, theirs = context.Pipe()
                settings[ours] = free.pop(0)
                arguments = work, theirs, [ours, *busy], settings[ours]
                process = context.Process(target=_serve, args=arguments)
                process.start()
                theirs.close()
                busy[ours] = process, waiting.popleft()
                ours.send(busy[ours][1])
            watch([item for _, item in busy.values()])
            for pipe in cast(list[Connection], wait(list(busy), 1)):
                worker, item = busy[pipe]
                try:
                    pipe.recv()
                    if waiting:
                        busy[pipe] = worker, (item := waiting.popleft())
                        pipe.send(item)
                        continue
                except (EOFError, ConnectionError):
                    worker.join()
                    died(item, worker.exitcode or 0)
                pipe.close()
                worker.join()
                del busy[pipe]
                free.append(settings.pop(pipe))
    finally:
        for worker, _ in busy.values():
            worker.kill()
            worker.join()
