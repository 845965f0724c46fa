"""Starting a process of prepkit's own. `python -m` on this module runs the module named next."""

import atexit
import errno
import gc
import os
import runpy
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

LOCAL_SPACE = "PREPKIT_LOCAL_SPACE"  # the folder in which a worker made its temporary one
OUT_OF_MEMORY_STATUS = errno.ENOMEM  # a child process exits with it to tell its parent so


def collect_rarely() -> None:
    """Collect garbage seldom, and never at exit.

    Looking for it among the objects of imports takes a quarter of a short process's time.
    """
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def kernel_cache(local_space: str | None) -> str:
    """Return where this machine keeps a user's compiled loops, which is never on shared storage.

    They are code, so a folder that is not this user's alone gives way to one for this process.
    """
    folder = Path(local_space or tempfile.gettempdir(), f"prepkit-kernels-{os.getuid()}")
    with suppress(OSError):
        folder.mkdir(mode=0o700, exist_ok=True)
        stat = folder.lstat()
        is_open_to_others = stat.st_mode & 0o077
        if stat.st_uid == os.getuid() and not is_open_to_others:
            return str(folder)
    private = tempfile.mkdtemp(prefix="prepkit-kernels-")
    atexit.register(shutil.rmtree, private, ignore_errors=True)
    return private


def python_running(module: str) -> list[str]:
    """Return the command that runs one of prepkit's modules in a new interpreter."""
    # -P: a file in the working folder, such as tokenize.py, must not shadow a module.
    return [sys.executable, "-P", "-u", "-m", __name__, module]


if __name__ == "__main__":
    collect_rarely()
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
