"""One item on several CPUs: forked helpers take every n-th of its batches."""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import islice
from multiprocessing.connection import Connection
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def _help(
    work: Callable[[T], R], share: Iterable[T], pipe: Connection, *closed: Connection
) -> None:
    """Work through a share of the batches in a forked process, and send back each result."""
    for other in closed:  # or it would outlive a parent that was killed
        other.close()
    with suppress(Exception):  # the parent then does that batch itself, and meets the fault
        for batch in share:
            pipe.send(work(batch))


def shared_map(work: Callable[[T], R], batches: Iterator[T], processes: int) -> Iterator[R]:
    """Yield `work` of each batch in order, with the batches shared among several processes.

    Every process reads all the batches, so none must have been taken from the iterator yet.
    """
    context = multiprocessing.get_context("fork")
    pipes: list[Connection] = []
    with ExitStack() as stack:
        for number in range(1, processes):
            receiver, sender = context.Pipe(duplex=False)
            pipes.append(stack.enter_context(receiver))
            share = islice(batches, number, None, processes)
            helper = context.Process(target=_help, args=(work, share, sender, *pipes))
            helper.start()
            sender.close()
            stack.callback(helper.join)
            stack.callback(helper.kill)
        for index, batch in enumerate(batches):
            if owner := index % processes:
                try:
                    result = pipes[owner - 1].recv()
                except (EOFError, OSError):
                    result = work(batch)
                yield result
            else:
                yield work(batch)
