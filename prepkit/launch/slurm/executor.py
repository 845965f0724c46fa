"""submitit, queueing prepkit's own scripts. Its private names are used here and in element.py."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import submitit

from prepkit.starting import python_running
from prepkit.store.commit import new_file
from prepkit.store.ownership import PRIVATE


def runner(python: list[str], logs: Path) -> str:
    """Return the command that loads an element's pickle from `logs`, and calls it."""
    _, *arguments = python_running("prepkit.launch.slurm.element")
    return shlex.join([*python, *arguments, str(logs)])


class Executor(submitit.SlurmExecutor):
    """A submitit executor that only stores the calls, and leaves sbatch to its caller."""

    def __init__(self, logs: Path, queue: Callable[[], str]) -> None:
        """`queue` hands the script to sbatch, and returns the job's id."""
        super().__init__(logs)
        self._queue = queue

    def _internal_process_submissions(self, delayed_submissions: list[Any]) -> list[Any]:
        job_id = self._queue()
        count = len(delayed_submissions)
        ids = [f"{job_id}_{index}" for index in range(count)] if count > 1 else [job_id]
        jobs = [submitit.SlurmJob[None](self.folder, name) for name in ids]
        for element, call in zip(jobs, delayed_submissions, strict=True):
            with new_file(element.paths.submitted_pickle, PRIVATE) as path:
                call.dump(path)
        return jobs
