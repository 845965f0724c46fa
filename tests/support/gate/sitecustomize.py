"""Holds a worker as it opens a corpus's fourth file, so that a fault strikes just there.

Python imports this as it starts, where PYTHONPATH names its folder.
"""

import os
import signal
import sys
import time
from pathlib import Path


def hold(event, arguments):
    if event != "open" or not str(arguments[0]).endswith("/corpus/3.jsonl"):
        return
    if "prepkit-job-" not in os.environ.get("TMPDIR", ""):  # it is planning
        return
    gate = Path(arguments[0]).parents[1] / "gate"
    if not (gate / "open").exists():
        (gate / "held").touch()
    while not (gate / "open").exists():
        if (gate / "kill element").exists():
            os.kill(os.getppid(), signal.SIGKILL)
        if (gate / "kill element").exists() or (gate / "kill worker").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.05)


sys.addaudithook(hold)
