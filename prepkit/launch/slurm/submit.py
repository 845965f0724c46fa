"""Submitting a run through submitit: its stages' jobs, each after the one before."""

import logging
import os
import re
import secrets
import shlex
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import msgspec

from prepkit.errors import InputError, PrepkitError, counted, without_secrets
from prepkit.job.options import Slurm
from prepkit.launch.records import SlurmJob, job_id_of
from prepkit.launch.run import EVERY_STAGE, Run
from prepkit.launch.slurm import scheduler
from prepkit.launch.slurm.executor import Executor, runner
from prepkit.launch.slurm.options import gpu_gres, joined_gres, other_gres, requested_gpus
from prepkit.launch.slurm.requests import (
    JobRequest,
    Site,
    by_job,
    directives,
    kind_of,
    requests_for,
)
from prepkit.launch.slurm.script import python_of, render, step_options
from prepkit.launch.steps import submitted
from prepkit.stages.base import Stage
from prepkit.store.commit import new_file
from prepkit.store.ownership import PRIVATE

log = logging.getLogger("prepkit")

_AFTER_FAILURE = "Nothing is left queued. Try again, or work on this machine with `prepkit run`."
_SLURM_VARIABLE = re.compile(r"SLURMD?_|SRUN_|SBATCH_|SUBMITIT_|PREPKIT_SETUP")
_NO_CONFIGURATION = re.compile(r"fetch[_ ]config|Could not establish a configuration source")
_KEPT_VARIABLES = (
    "SLURM_CONF",
    "SLURM_CONF_SERVER",
    "SLURM_JWT",
    "SBATCH_RESERVATION",
    "SBATCH_WCKEY",
)


@contextmanager
def clean_environment(extra: dict[str, str] | None = None) -> Iterator[None]:
    """Set the environment that sbatch sees and hands to the jobs, while the block runs.

    Inside an allocation, inherited SLURM_* variables kill a child job or make it rerun its
    parent's pickle. SBATCH_* variables would beat the script; `with_profile` has read them.
    """
    before = dict(os.environ)
    for name in before:
        if _SLURM_VARIABLE.match(name) and name not in _KEPT_VARIABLES:
            del os.environ[name]
    if "SLURM_JOB_ID" in before:  # the GPUs are those of the job that submits
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ.update(extra or {}, OPENBLAS_NUM_THREADS="1")
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _partition_phrase(request: JobRequest) -> str:
    return f"partition {request.partition}" if request.partition else "the default partition"


def _refuses(request: JobRequest) -> str:
    return f"Slurm refuses the {request.step} job in {_partition_phrase(request)}"


def _gres_variants(request: JobRequest, slurm: Slurm) -> Iterator[tuple[JobRequest, str]]:
    """Yield a request, and then the same with fewer or more generic resources."""
    yield request, ""
    gpu = gpu_gres(request.gres)
    others = other_gres(request.gres)
    if not gpu:  # some partitions take only jobs with a GPU
        gres = joined_gres(others, gpu_gres(slurm.gres) or "gpu:1")
        yield replace(request, gres=gres), f"{_refuses(request)} with no GPU, so it gets one."
    elif kind_of(request.step).needs_gpu:
        if others:
            yield replace(request, gres=gpu), f"{_refuses(request)} with {others}, so it gets none."
        yield replace(request, gres=others), ""  # the check can run on a CPU


def variants(request: JobRequest, slurm: Slurm) -> Iterator[tuple[JobRequest, str]]:
    """Yield a request, and then what may do in its place, each with the warning to give for it."""
    no_mem = f"Slurm refuses the {request.step} job with --mem, so it names none (see --omit)."
    for variant, warning in _gres_variants(request, slurm):
        yield variant, warning
        if not slurm.mem and "mem" not in variant.omitted:
            yield replace(variant, omitted=variant.omitted | {"mem"}), f"{warning} {no_mem}".strip()


def _total_elements(requests: list[JobRequest]) -> int:
    return sum(request.elements for request in requests)


def _widest(requests: list[JobRequest]) -> JobRequest:
    return max(requests, key=lambda request: request.elements)


class Submission:
    """A run's jobs, each tried with `sbatch --test-only` before any is queued."""

    def __init__(self, stages: list[Stage], slurm: Slurm, site: Site) -> None:
        sbatch_options = list(slurm.sbatch or [])
        if site.cluster:  # the jobs' environment holds no SLURM_CLUSTERS, so the scripts name it
            sbatch_options.append(f"clusters={site.cluster}")
        self._slurm = replace(slurm, sbatch=sbatch_options)
        self._site = site
        self._run = Run(stages[0].folder)
        self._stages_by_job = by_job(stages)
        self._name_suffix = secrets.token_hex(2)
        self.no_gpu: str | None = None  # why the check has no GPU
        self.unqueued: dict[str, str] = {}  # the checks that are left out, and why
        with clean_environment():
            requests = requests_for(self._stages_by_job, slurm, site)
            accepted = list(filter(None, map(self._accepted, requests)))
            self.requests = self._within_quota(accepted)
        some_array_has_gpus = any(
            gpu_gres(request.gres) and not kind_of(request.step).is_check
            for request in self.requests
        )
        if requested_gpus(slurm) and not some_array_has_gpus:
            log.warning("No array of this run can use a GPU, so none holds one.")

    def _job_name(self, request: JobRequest) -> str:
        return f"prepkit-{request.step}-{self._name_suffix}"

    def _script(self, request: JobRequest, slurm: Slurm, dependencies: Sequence[str] = ()) -> str:
        is_array = request.elements > 1
        log_path = str(self._run.log("%A_%a" if is_array else "%j"))
        options = step_options(request, slurm, is_array=is_array)
        options |= {"output": log_path, "nodes": 1, "ntasks-per-node": 1}
        if dependencies:
            options["dependency"] = ",".join(dependencies)
        # Slurm 22.05 does not pass the CPUs on to srun, nor the environment under --export.
        srun = ["srun", "--unbuffered", "--ntasks=1"]
        if "cpus-per-task" not in request.omitted:
            srun.append(f"--cpus-per-task={request.cpus}")
        srun.append("--export=ALL")
        command = f"{shlex.join(srun)} {runner(python_of(slurm), self._run.logs)}"
        return render(self._job_name(request), request, slurm, command, options)

    def shown_script(self, request: JobRequest) -> str:
        """Return the script with no setup line and no exported value, as they may be secret."""
        numbers = range(1, len(self._slurm.setup or []) + 1)
        hidden = [f": setup line {number}, which is not shown" for number in numbers]
        script = self._script(request, replace(self._slurm, setup=hidden))
        return without_secrets(re.sub(r"(?m)^(#SBATCH --export=).*=.*", r"\1...", script))

    def _refusal(self, request: JobRequest, elements: int = 1) -> str | None:
        """Return why Slurm would refuse a request with so many elements, if it would."""
        script = self._script(replace(request, elements=elements), self._slurm)
        return scheduler.refusal(script, self._site.cluster)

    def _request_with(self, step: str, slurm: Slurm) -> JobRequest:
        """Return what one of the run's jobs would ask for under other options."""
        requests = requests_for(self._stages_by_job, slurm, self._site)
        return next(request for request in requests if request.step == step)

    def _in_default_partition(self, request: JobRequest) -> JobRequest | None:
        """Return a job that needs no GPU as the default partition takes it, if that does."""
        if requested_gpus(self._slurm):  # this user has chosen to hold GPUs
            return None
        if not request.partition or request.step not in self._stages_by_job:
            return None
        elsewhere = replace(self._slurm, partition=None, check_partition=None, constraint=None)
        moved = self._request_with(request.step, elsewhere)
        return None if self._refusal(moved) else moved

    def _first_accepted(self, request: JobRequest) -> tuple[JobRequest | None, str]:
        """Return the first variant that Slurm takes, and why it refused the request itself."""
        reason = ""
        for variant, warning in variants(request, self._slurm):
            if refusal := self._refusal(variant):
                reason = reason or f"{_refuses(request)}: {refusal}"
                continue
            gains_idle_gpu = gpu_gres(variant.gres) and not gpu_gres(request.gres)
            if gains_idle_gpu and (moved := self._in_default_partition(request)):
                log.warning(
                    "The %s job uses no GPU, which %s insists on, so it goes to the default "
                    "partition. Add --gpus 1 to keep it there.",
                    request.step,
                    _partition_phrase(request),
                )
                return moved, reason
            if warning:
                log.warning("%s", warning)
            return variant, reason
        return None, reason

    def _accepted_gpu_check(self, request: JobRequest) -> tuple[JobRequest | None, str]:
        """As `_first_accepted`, but a check that can get no GPU runs beside the other jobs."""
        accepted, reason = self._first_accepted(request)
        if accepted and not gpu_gres(accepted.gres):
            where = _partition_phrase(request)
            self.no_gpu = f"Slurm gives no GPU in {where} (see --check-partition)"
        elif not accepted and request.partition != self._slurm.partition:
            beside = self._request_with(request.step, replace(self._slurm, check_partition=None))
            accepted, _ = self._first_accepted(replace(beside, gres=other_gres(request.gres)))
            self.no_gpu = reason
        if accepted and self.no_gpu:
            log.warning("The check will run on the CPU: %s.", self.no_gpu)
        return accepted, reason

    def _accepted(self, request: JobRequest) -> JobRequest | None:
        """Return a request as Slurm takes it. A refused check gives None; any other job raises."""
        kind = kind_of(request.step)
        if kind.needs_gpu:
            accepted, reason = self._accepted_gpu_check(request)
        else:
            accepted, reason = self._first_accepted(request)
        if accepted:
            return accepted
        if _NO_CONFIGURATION.search(reason):
            raise InputError(
                "Slurm's commands are installed here, but cannot find the cluster's configuration. "
                "Submit from a login node, or work on this machine with `prepkit run`."
            )
        if request.uses_gpus:
            raise InputError(
                f"{reason}. It asks for GPUs: name their partition with --check-partition, or "
                "work on CPUs with --gpus 0."
            )
        if not kind.is_check:
            raise InputError(f"{reason}.")
        self._leave_out(request, reason)
        return None

    def _leave_out(self, request: JobRequest, reason: str) -> None:
        self.unqueued[request.step] = reason.rstrip(".")
        log.warning("The %s stage will not run: %s.", request.step, self.unqueued[request.step])

    def _as_one_job(self, requests: list[JobRequest]) -> JobRequest:
        """Return the request of a single job that does the work of them all."""
        widest = _widest(requests)
        host = next((request for request in requests if request.uses_gpus), widest)
        self.no_gpu = None if gpu_gres(host.gres) else "Slurm allows no job of its own for it"
        minutes = widest.minutes
        if not self._slurm.time:
            total_minutes = sum(request.minutes * request.elements for request in requests)
            minutes = self._site.limits(host.partition).capped_minutes(total_minutes)
        return replace(
            widest,
            step=EVERY_STAGE,
            elements=1,
            gres=host.gres,
            partition=host.partition,
            constraint=host.constraint,
            minutes=minutes,
            megabytes=max(request.megabytes for request in requests),
        )

    def _within_quota(self, requests: list[JobRequest]) -> list[JobRequest]:
        """Shrink the arrays if a QOS limits queued jobs. It counts throttled elements too."""
        widest = _widest(requests)
        total = min(_total_elements(requests), self._site.array_limit)
        if total == 1 or self._refusal(widest, total) is None:
            return requests

        def is_refused(elements: int) -> bool:
            return bool(self._refusal(widest, elements))

        # The sizes start at 1, so the index of the first refused one is the last allowed size.
        allowed = bisect_left(range(1, total), True, key=is_refused)
        queued_jobs = counted(allowed, "more queued job")
        log.warning("Slurm allows only %s, so each does more work.", queued_jobs)
        if allowed < len(requests):
            return [self._as_one_job(requests)]
        requests = list(requests)
        while _total_elements(requests) > allowed:
            index = requests.index(_widest(requests))
            requests[index] = replace(requests[index], elements=requests[index].elements - 1)
        return requests

    def queue(self, run: Run, awaited_jobs: list[str], environment: dict[str, str]) -> None:
        """Queue the jobs in a chain behind the awaited ones. On any error, none stays queued."""
        self._run = run
        launch = run.launch()
        # Not afterok, which waits for ever on a failure: finished outputs are still sealed.
        dependencies = [f"afterany:{job_id}" for job_id in awaited_jobs]
        if users_dependency := directives(self.requests[0], self._slurm).get("dependency"):
            dependencies.insert(0, str(users_dependency))
        jobs: list[SlurmJob] = []
        try:
            with clean_environment(environment):
                for request in self.requests:
                    try:
                        jobs.append(self._queue_job(request, dependencies))
                    except scheduler.UnansweredError:
                        raise
                    except PrepkitError as error:
                        if not kind_of(request.step).is_check:
                            raise PrepkitError(f"{error} {_AFTER_FAILURE}") from error
                        self._leave_out(request, str(error))
                    run.save_launch(
                        msgspec.structs.replace(launch, jobs=jobs, unqueued=self.unqueued)
                    )
                    dependencies = [f"afterany:{jobs[-1].id}"]
        except BaseException:
            scheduler.cancel({job.id: job.name for job in reversed(jobs)}, self._site.cluster)
            run.leave_mark(run.cancel_mark)
            raise

    def _queue_job(self, request: JobRequest, dependencies: list[str]) -> SlurmJob:
        name = self._job_name(request)
        folder = str(self._run.folder)
        script = self._script(request, self._slurm, dependencies)
        # The copy holds the setup lines, so it is for its owner alone.
        with new_file(self._run.logs / f"{request.step}.sbatch", PRIVATE) as copy:
            copy.write_text(script)

        def call_sbatch() -> str:
            # On standard input, nobody can swap it. The argument tells `status` whose job it is.
            return scheduler.submit(
                "/dev/stdin", folder, script=script, name=name, cluster=self._site.cluster
            )

        elements = Executor(self._run.logs, call_sbatch).map_array(
            submitted, [folder] * request.elements, [request.step] * request.elements
        )
        written_options = directives(request, self._slurm).keys() - request.omitted
        limits = self._site.limits(request.partition)
        return SlurmJob(
            step=request.step,
            id=job_id_of(elements[0].job_id),
            name=name,
            elements=request.elements,
            minutes=request.minutes if "time" in written_options else 0,
            megabytes=request.megabytes if "mem" in written_options else 0,
            max_minutes=limits.minutes,
            max_megabytes=limits.megabytes,
        )
