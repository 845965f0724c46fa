"""Starting the process that holds the local pool.

That process forks the workers, so it must have no threads, and it moves the Hugging Face caches,
so it must not have imported those libraries. A new interpreter always meets both needs, but spends
half a second on its imports. So the command line forks a spare one as soon as it has made those
imports itself, before it plans anything.
"""

import atexit
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

from prepkit.launch.worker import pool_main
from prepkit.starting import python_running
from prepkit.tokenize import library

# It waits for up to some seconds, and returns the exit status if the process has ended.
Wait = Callable[[float], int | None]


class _SparePool(NamedTuple):
    process: BaseProcess
    pipe: Connection  # the process ends when this is closed, as it is when its starter dies


_spare_pools: list[_SparePool] = []


def _wait_for_work(pipe: Connection, starters_end: Connection) -> None:
    """In the spare process: wait for a run, and then become what a new interpreter would be."""
    starters_end.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the starter ends this process
    library.preload()
    try:
        arguments, environment, log = pipe.recv()
    except EOFError:
        return
    os.environ.clear()
    os.environ.update(environment)
    if not sys.flags.safe_path:
        del sys.path[0]  # as under `python -P`
    os.dup2(pipe.fileno(), 0)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout = sys.stderr  # which is not held back in a buffer
    pool_main(*arguments)


def fork_spare_pool() -> None:
    """Fork a process for the next `start_pool`. Call this before any thread has started."""
    pipe, pools_end = multiprocessing.Pipe()
    fork = multiprocessing.get_context("fork")
    process = fork.Process(target=_wait_for_work, args=(pools_end, pipe))
    process.start()
    pools_end.close()
    _spare_pools.append(_SparePool(process, pipe))
    atexit.register(process.terminate)  # if it gets no work, multiprocessing would wait for it


@contextmanager
def _in_spare_process(
    spare: _SparePool, arguments: list[str], environment: dict[str, str], log: Path
) -> Iterator[Wait]:
    def wait(seconds: float) -> int | None:
        spare.process.join(seconds)
        return spare.process.exitcode

    with spare.pipe:
        try:
            spare.pipe.send((arguments, environment, log))
            yield wait
        finally:
            spare.process.terminate()
            spare.process.join()


@contextmanager
def _in_new_interpreter(
    arguments: list[str], environment: dict[str, str], log: Path
) -> Iterator[Wait]:
    command = [*python_running("prepkit.launch.worker"), *arguments]
    with (
        log.open("ab") as file,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=file, stderr=file, env=environment
        ) as process,
    ):

        def wait(seconds: float) -> int | None:
            try:
                return process.wait(seconds)
            except subprocess.TimeoutExpired:
                return None

        try:
            yield wait
        finally:
            process.terminate()
            process.wait()


def start_pool(
    arguments: list[str], environment: dict[str, str], log: Path
) -> AbstractContextManager[Wait]:
    """Call `pool_main(*arguments)` in another process, which ends with the block at the latest."""
    if _spare_pools and _spare_pools[-1].process.is_alive():
        return _in_spare_process(_spare_pools.pop(), arguments, environment, log)
    return _in_new_interpreter(arguments, environment, log)
