"""What a submitted job starts with. `python -m` on this module calls the element's pickle.

submitit's own runner would load whatever lies at the pickle's path, whoever has put it there.
"""

import sys
import time
from pathlib import Path

from submitit.core.utils import DelayedSubmission, JobPaths

from prepkit.errors import PrepkitError, explain
from prepkit.launch.steps import element_id
from prepkit.store.network import refresh
from prepkit.store.ownership import open_trusted

_WAIT_SECONDS = 60  # a pickle is named by its job's id, so it is written after the job is queued


def _load(path: Path) -> DelayedSubmission:
    """Wait for an element's pickle, and load it if nobody untrusted could have written it."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
        refresh(path)
    with open_trusted(path) as file:
        return DelayedSubmission.load(f"/proc/self/fd/{file.fileno()}")


def _main(logs: str) -> None:
    try:
        call = _load(JobPaths(logs, job_id=element_id()).submitted_pickle)
    except (PrepkitError, OSError) as error:
        sys.exit(f"Error: {explain(error)}")
    call.result()


if __name__ == "__main__":
    _main(*sys.argv[1:])
