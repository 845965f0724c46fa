"""Submitting a run through submitit: the array, then the seal, then the check."""

import logging
import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import msgspec
import submitit

from prepkit.errors import InputError, PrepkitError
from prepkit.launch import scheduler
from prepkit.launch.requests import Request, Site, gpu_gres, requests_for
from prepkit.launch.run import Launch, Run, SlurmJob
from prepkit.launch.steps import RunStep
from prepkit.plan.job import Slurm
from prepkit.plan.plan import Plan

log = logging.getLogger("prepkit")

_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_WARNING_SECONDS = 90


class _Executor(submitit.SlurmExecutor):
    def script(self, elements: int) -> str:
        self.parameters["map_count"] = elements if elements > 1 else None
        try:
            return self._make_submission_file_text(self._submitit_command_str, "")
        finally:
            del self.parameters["map_count"]


@contextmanager
def _clean_environment(slurm: Slurm, extra: dict[str, str]) -> Iterator[None]:
    """The environment that sbatch sees, and hands to the jobs.

    Inside an allocation, inherited SLURM_* variables kill a child job or make it rerun its
    parent's pickle. SBATCH_* variables beat the script, so only those that fill a gap stay.
    """
    gaps = [f"SBATCH_{name.upper()}" for name in ("account", "qos") if not getattr(slurm, name)]
    kept = (*_KEPT, *gaps, "SBATCH_RESERVATION", "SBATCH_WCKEY")
    before = dict(os.environ)
    for name in before:
        if re.match(r"SLURMD?_|SRUN_|SBATCH_|SUBMITIT_", name) and name not in kept:
            del os.environ[name]
    os.environ.update(extra, OPENBLAS_NUM_THREADS="1")
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


class Submission:
    """A run's jobs, each tried with `sbatch --test-only` before any is queued."""

    def __init__(self, plan: Plan, slurm: Slurm, site: Site) -> None:
        self.run = Run.named_now(plan.save_dir)
        self._plan, self._slurm, self._site = plan, slurm, site
        self._no_gpu: str | None = None
        with _clean_environment(slurm, {}):
            self.requests = list(map(self._accepted, requests_for(plan, slurm, site)))

    def _executor(self, request: Request, after: str | None = None) -> _Executor:
        # -P: a file in the working folder, such as tokenize.py, must not shadow a module.
        executor = _Executor(self.run.logs, python=f"{shlex.quote(sys.executable)} -P")
        parameters: dict[str, Any] = {
            "job_name": f"prepkit-{request.step}",
            "partition": request.partition,
            "account": self._slurm.account,
            "qos": self._slurm.qos,
            "constraint": request.constraint,
            "gres": request.gres,
            "cpus_per_task": request.cpus,
            "ntasks_per_node": 1,
            "mem": request.mem,
            "time": request.minutes,  # only minutes: other forms crash submitit's signal handler
            "signal_delay_s": min(_WARNING_SECONDS, request.minutes * 10),
            "array_parallelism": request.elements,
            # Not afterok, which waits for ever on a failure: finished outputs are still sealed.
            "dependency": after and f"afterany:{after}",
            "setup": self._slurm.setup,
            "srun_args": [f"--cpus-per-task={request.cpus}"],  # Slurm 22.05 does not pass it on
            "stderr_to_stdout": True,
            "wckey": None,
        }
        executor.parameters.update(parameters)
        return executor

    def script(self, request: Request) -> str:
        return self._executor(request).script(request.elements)

    def _accepted(self, request: Request) -> Request:
        refusal = scheduler.refusal(self.script(request))
        if refusal is None:
            return request
        where = f"partition {request.partition}" if request.partition else "the default partition"
        if request.step == "check":
            self._no_gpu = f"Slurm gives no GPU in {where} (see --check-partition)"
            other = replace(request, gres=None)
            notice = f"The check will run on the CPU: {self._no_gpu}."
        else:
            gpu = gpu_gres(self._slurm.gres) or "gpu:1"
            gres = (
                request.gres
                if gpu_gres(request.gres)
                else ",".join(filter(None, (request.gres, gpu)))
            )
            other = replace(request, gres=gres)
            notice = (
                f"Slurm refuses the {request.step} job in {where} without a GPU, so it gets one."
            )
        if other != request and scheduler.refusal(self.script(other)) is None:
            log.warning("%s", notice)
            return other
        raise InputError(f"Slurm refuses the {request.step} job in {where}: {refusal}.")

    def queue(self, secrets: dict[str, str]) -> list[SlurmJob]:
        launch = Launch(checks=True, no_gpu=self._no_gpu, slurm_tmp=self._site.tmp)
        self.run.create(self._plan, launch)
        jobs: list[SlurmJob] = []
        try:
            with _clean_environment(self._slurm, secrets):
                for request in self.requests:
                    jobs.append(self._queue(request, jobs[-1].id if jobs else None))
                    self.run.save_launch(msgspec.structs.replace(launch, jobs=jobs))
        except BaseException as error:
            if jobs:
                scheduler.cancel([job.id for job in jobs])
            self.run.cancel_mark.touch()
            if isinstance(error, submitit.core.utils.FailedJobError):
                reason = " ".join(str(error).split())
                raise PrepkitError(f"sbatch failed, so nothing is left queued: {reason}") from error
            raise
        return jobs

    def _queue(self, request: Request, after: str | None) -> SlurmJob:
        count = request.elements
        arguments = (
            [str(self.run.folder)] * count,
            [request.step] * count,
            range(count),
            [count] * count,
        )
        first, *_ = self._executor(request, after).map_array(RunStep(), *arguments)
        # A one-item array is a plain job, with no index in its id.
        return SlurmJob(request.step, first.job_id.partition("_")[0], count)
