"""Reading ahead on threads, with more of them where storage is slow."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

_MAX_THREADS = 32
_FAST_TASKS_TO_RECOVER = 64
Input = TypeVar("Input")
Output = TypeVar("Output")


def _timed(
    work: Callable[[list[Input]], list[Output]], items: list[Input]
) -> tuple[list[Output], bool]:
    """Return the results of the work, and whether it mostly waited, as it does for storage."""
    wall_start = time.perf_counter()
    cpu_start = time.thread_time()
    results = work(items)
    wall_seconds = time.perf_counter() - wall_start
    cpu_seconds = time.thread_time() - cpu_start
    return results, wall_seconds > 5 * cpu_seconds + 0.002 * len(items)


def prefetched(
    work: Callable[[list[Input]], list[Output]],
    items: Iterable[Input],
    threads: int,
    items_per_task: int,
    set_slow: Callable[[bool], None],
) -> Iterator[Output]:
    """Yield the result for each item, in order, while threads work on the next ones.

    Where storage keeps the consumer waiting, more threads wait together, with one item each. Worker
    processes would only slow a memory map down. A cold cache or a busy moment looks the same, so
    the extra threads go again once nothing has waited for a while.

    Args:
        work: Returns a result for each of a list of items.
        threads: How many there are at least. With 0, nothing is read ahead.
        items_per_task: How many a thread takes at a time, as each hand-over has a cost.
        set_slow: Is told when storage turns out to be slow, and when it no longer is.
    """
    if not threads:
        for item in items:
            yield from work([item])
        return
    items = iter(items)
    pending = deque[Future[tuple[list[Output], bool]]]()
    pool_size = threads
    pool = ThreadPoolExecutor(pool_size, "prepkit-loader")
    items_at_a_time = 1  # for a quick start, and while storage is slow
    is_slow = False
    fast_in_a_row = 0
    try:
        while True:
            while len(pending) <= pool_size:
                task = list(islice(items, items_at_a_time))
                if not task:
                    break
                pending.append(pool.submit(_timed, work, task))
            if not pending:
                return
            was_ready = pending[0].done()
            results, was_slow = pending.popleft().result()
            fast_in_a_row = 0 if was_slow else fast_in_a_row + 1
            new_size = pool_size
            if was_slow and not was_ready:
                is_slow = True
                set_slow(True)
                new_size = max(min(2 * pool_size, _MAX_THREADS), threads)
            elif fast_in_a_row == _FAST_TASKS_TO_RECOVER:
                is_slow = False
                set_slow(False)
                new_size = threads
            items_at_a_time = 1 if is_slow else items_per_task
            if new_size != pool_size:
                pool.shutdown(wait=False)  # it finishes what it has
                pool_size = new_size
                pool = ThreadPoolExecutor(pool_size, "prepkit-loader")
            yield from results
    finally:
        for future in pending:  # `cancel_futures` prints a traceback while Python exits
            future.cancel()
        pool.shutdown(wait=False)
