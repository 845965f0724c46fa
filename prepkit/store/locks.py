"""The lock that keeps two sealers of one output from doing the work twice."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from filelock import SoftReadWriteLock

from prepkit.store.digest import digest
from prepkit.store.paths import OutputDir, SaveDir

HEARTBEAT_SECONDS = 3
STALE_SECONDS = 20


@contextmanager
def output_lock(save_dir: SaveDir, output: OutputDir) -> Iterator[None]:
    # flock hangs, fails or locks one node only on many shared file systems, and filelock's other
    # soft locks stay stuck there after a kill. This class needs only hard links.
    # Its folder has mode 0700, so each user has a lock of their own, outside the output.
    save_dir.locks.mkdir(parents=True, exist_ok=True)
    path = save_dir.locks / f"{digest(str(output.root))[:16]}-{os.getuid()}"
    lock = SoftReadWriteLock(
        path,
        is_singleton=False,
        heartbeat_interval=HEARTBEAT_SECONDS,
        stale_threshold=STALE_SECONDS,
    )
    with closing(lock), ExitStack() as held:
        with suppress(OSError):  # no hard links: a lock only saves work, so go on without it
            held.enter_context(lock.write_lock())
        yield
