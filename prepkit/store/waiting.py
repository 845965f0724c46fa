"""Signs of life during long work."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count

log = logging.getLogger("prepkit")

QUIET_SECONDS = 10


@contextmanager
def every(seconds: float, work: Callable[[], object]) -> Iterator[None]:
    """Call `work` at regular intervals on another thread, for as long as the block runs."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(seconds):
            work()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def still_working(doing: str) -> AbstractContextManager[None]:
    """Log "Still <doing>" at regular intervals, for as long as the block runs."""
    waited = count(start=QUIET_SECONDS, step=QUIET_SECONDS)
    return every(QUIET_SECONDS, lambda: log.info("Still %s (%g s)", doing, next(waited)))
