"""What a Slurm job runs. Its pickle holds a run's path and an index, never data or a closure."""

import os
import socket
import sys
from pathlib import Path
from typing import Any

from prepkit.launch.node import node_setup
from prepkit.launch.run import Run, Step
from prepkit.launch.seal import check_run, seal_run
from prepkit.launch.worker import build_parts, cut_files, log, start_log


class RunStep:
    def __call__(self, folder: str, step: Step, element: int, elements: int) -> None:
        start_log()
        run = Run(Path(folder))
        cpus = int(os.environ.get("SLURM_CPUS_PER_TASK", "1"))
        with node_setup(run.launch().slurm_tmp) as local:
            log.info(
                "%s %d of %d on %s, with %d CPUs",
                step,
                element + 1,
                elements,
                socket.gethostname(),
                cpus,
            )
            log.info("Caches and temporary files are in %s", local)
            if step == "cut":
                succeeded = cut_files(run, element, elements, cpus)
            elif step == "tokenize":
                succeeded = build_parts(run, element, elements, cpus)
            elif step == "seal":
                succeeded = seal_run(run)
            else:
                log.info("GPUs of this job: %s", os.environ.get("CUDA_VISIBLE_DEVICES", "none"))
                succeeded = check_run(run)
        if not succeeded:
            sys.exit(1)

    def checkpoint(self, *arguments: Any) -> Any:
        """Near the time limit submitit requeues this. Finished parts are all the state there is."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, *arguments)
