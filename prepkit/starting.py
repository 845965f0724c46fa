"""Starting a process of prepkit's own. `python -m` on this module runs the module named next."""

import atexit
import gc
import runpy
import sys


def collect_rarely() -> None:
    """Looking for garbage among imports' objects takes a quarter of a short process's time."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def python_running(module: str) -> list[str]:
    # -P: a file in the working folder, such as tokenize.py, must not shadow a module.
    return [sys.executable, "-P", "-u", "-m", __name__, module]


if __name__ == "__main__":
    collect_rarely()
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
