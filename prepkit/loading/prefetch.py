"""Reading ahead on threads, with more of them where storage is slow."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice, repeat
from typing import TypeVar

_MAX_THREADS = 32
A = TypeVar("A")
B = TypeVar("B")


def _timed(work: Callable[[A], B], items: list[A]) -> tuple[list[B], bool]:
    """The results, and whether they mostly waited for storage."""
    started, used = time.perf_counter(), time.thread_time()
    results = list(map(work, items))
    took, worked = time.perf_counter() - started, time.thread_time() - used
    return results, took > 5 * worked + 0.002 * len(items)


def prefetched(
    work: Callable[[A], B],
    items: Iterable[A],
    threads: int,
    run: int,
    note_slowness: Callable[[], None],
) -> Iterator[B]:
    """`map`, with threads that take `run` items at a time, as each hand-over costs.

    Where storage keeps the consumer waiting, more threads wait together. Worker processes would
    only slow a memory map down.
    """
    if not threads:
        yield from map(work, items)
        return
    items, pending = iter(items), deque[Future[tuple[list[B], bool]]]()
    pool = ThreadPoolExecutor(threads, "prepkit-loader")
    sizes: Iterator[int] = chain([1, 1], repeat(run))  # a quick start
    try:
        while True:
            while len(pending) <= threads and (some := list(islice(items, next(sizes)))):
                pending.append(pool.submit(_timed, work, some))
            if not pending:
                return
            was_ready = pending[0].done()
            results, was_slow = pending.popleft().result()
            if was_slow and not was_ready and threads < _MAX_THREADS:
                note_slowness()
                threads, sizes = min(2 * threads, _MAX_THREADS), repeat(1)
                pool.shutdown(wait=False)  # it finishes what it has
                pool = ThreadPoolExecutor(threads, "prepkit-loader")
            yield from results
    finally:
        for future in pending:  # `cancel_futures` prints a traceback while Python exits
            future.cancel()
        pool.shutdown(wait=False)
