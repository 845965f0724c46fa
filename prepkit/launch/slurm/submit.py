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

from prepkit.errors import InputError, PrepkitError, without_secrets
from prepkit.job.options import Slurm
from prepkit.launch.run import EVERY_STAGE, Run, SlurmJob
from prepkit.launch.slurm import scheduler
from prepkit.launch.slurm.executor import Executor, runner
from prepkit.launch.slurm.requests import (
    Request,
    Site,
    asked_gpus,
    by_job,
    directives,
    gpu_gres,
    joined_gres,
    kind_of,
    other_gres,
    requests_for,
)
from prepkit.launch.slurm.script import python_of, render, step_options
from prepkit.launch.steps import submitted
from prepkit.stages.base import Stage
from prepkit.store.commit import new_file
from prepkit.store.ownership import PRIVATE

log = logging.getLogger("prepkit")

_AFTER_FAILURE = "Nothing is left queued. Try again, or work on this machine with `prepkit run`."


@contextmanager
def clean_environment(extra: dict[str, str] | None = None) -> Iterator[None]:
    """The environment that sbatch sees, and hands to the jobs.

    Inside an allocation, inherited SLURM_* variables kill a child job or make it rerun its
    parent's pickle. SBATCH_* variables would beat the script; `with_profile` has read them.
    """
    kept = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SBATCH_RESERVATION", "SBATCH_WCKEY")
    before = dict(os.environ)
    for name in before:
        is_slurms = (
            re.match(r"SLURMD?_|SRUN_|SBATCH_|SUBMITIT_|PREPKIT_SETUP", name) and name not in kept
        )
        if is_slurms or (name == "CUDA_VISIBLE_DEVICES" and "SLURM_JOB_ID" in before):
            del os.environ[name]
    os.environ.update(extra or {}, OPENBLAS_NUM_THREADS="1")
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _place(request: Request) -> str:
    return f"partition {request.partition}" if request.partition else "the default partition"


def variants(request: Request, slurm: Slurm) -> Iterator[tuple[Request, str]]:
    """The request, then what may do in its place where a site refuses it, and what to say then."""
    step, gpu, scratch = request.step, gpu_gres(request.gres), other_gres(request.gres)
    choices = [(request, "")]
    if gpu and kind_of(step).needs_gpu:
        lacks = (
            f"Slurm refuses the {step} job in {_place(request)} with {scratch}, so it gets none."
        )
        choices += [(replace(request, gres=gpu), lacks)] * bool(scratch)
        choices += [(replace(request, gres=scratch), "")]
    elif not gpu:
        gets = f"Slurm refuses the {step} job in {_place(request)} with no GPU, so it gets one."
        gres = joined_gres(scratch, gpu_gres(slurm.gres) or "gpu:1")
        choices += [(replace(request, gres=gres), gets)]
    for choice, notice in choices:
        yield choice, notice
        if not slurm.mem and "mem" not in choice.omitted:
            whole = f"Slurm refuses the {step} job with --mem, so it names none (see --omit)."
            yield replace(choice, omitted=choice.omitted | {"mem"}), f"{notice} {whole}".strip()


class Submission:
    """A run's jobs, each tried with `sbatch --test-only` before any is queued."""

    def __init__(self, stages: list[Stage], slurm: Slurm, site: Site) -> None:
        # The jobs' environment holds no SLURM_CLUSTERS, so the scripts name the cluster.
        named = [f"clusters={site.cluster}"] * bool(site.cluster)
        self._slurm, self._site = replace(slurm, sbatch=[*(slurm.sbatch or []), *named]), site
        self._run = Run(stages[0].folder)
        self._stages = by_job(stages)
        self._tag = secrets.token_hex(2)
        self.no_gpu: str | None = None
        self.unqueued: dict[str, str] = {}  # the checks that are left out, and why
        with clean_environment():
            wanted = requests_for(self._stages, slurm, site)
            self.requests = self._within_quota(list(filter(None, map(self._accepted, wanted))))
        holders = [r for r in self.requests if gpu_gres(r.gres) and not kind_of(r.step).is_check]
        if asked_gpus(slurm) and not holders:
            log.warning("No array of this run can use a GPU, so none holds one.")

    def _name(self, request: Request) -> str:
        return f"prepkit-{request.step}-{self._tag}"

    def script(self, request: Request, waits: Sequence[str] = ()) -> str:
        return self._rendered(request, self._slurm, waits)

    def _rendered(self, request: Request, slurm: Slurm, waits: Sequence[str] = ()) -> str:
        is_array = request.elements > 1
        path = str(self._run.log("%A_%a" if is_array else "%j"))
        options = step_options(request, slurm, is_array=is_array)
        options |= {"output": path, "nodes": 1, "ntasks-per-node": 1}
        options |= {"dependency": ",".join(waits)} if waits else {}
        # Slurm 22.05 does not pass the CPUs on to srun, nor the environment under --export.
        cpus = [f"--cpus-per-task={request.cpus}"] * ("cpus-per-task" not in request.omitted)
        srun = ["srun", "--unbuffered", "--ntasks=1", *cpus, "--export=ALL"]
        command = f"{shlex.join(srun)} {runner(python_of(slurm), self._run.logs)}"
        return render(self._name(request), request, slurm, command, options)

    def shown_script(self, request: Request) -> str:
        """Return the script with no setup line and no exported value, as they may be secret."""
        numbers = range(1, len(self._slurm.setup or []) + 1)
        hidden = [f": setup line {number}, which is not shown" for number in numbers]
        script = self._rendered(request, replace(self._slurm, setup=hidden))
        return without_secrets(re.sub(r"(?m)^(#SBATCH --export=).*=.*", r"\1...", script))

    def _refusal(self, request: Request, elements: int = 1) -> str | None:
        script = self.script(replace(request, elements=elements))
        return scheduler.refusal(script, self._site.cluster)

    def _without_idle_gpu(self, request: Request) -> Request | None:
        """Return a job that uses no GPU as the default partition takes it, if that does.

        A user who asks for GPUs has chosen to hold them.
        """
        if asked_gpus(self._slurm) or not request.partition or request.step not in self._stages:
            return None
        elsewhere = replace(self._slurm, partition=None, check_partition=None, constraint=None)
        requests = requests_for(self._stages, elsewhere, self._site)
        moved = next(other for other in requests if other.step == request.step)
        return None if self._refusal(moved) else moved

    def _first_accepted(self, request: Request) -> tuple[Request | None, str]:
        """Return what Slurm takes, with the reason that the request itself was refused."""
        reason = ""
        for variant, notice in variants(request, self._slurm):
            if not (refusal := self._refusal(variant)):
                gains_gpu = gpu_gres(variant.gres) and not gpu_gres(request.gres)
                if gains_gpu and (moved := self._without_idle_gpu(request)):
                    variant = moved
                    notice = (
                        f"The {request.step} job uses no GPU, which {_place(request)} insists on, "
                        "so it goes to the default partition. Add --gpus 1 to keep it there."
                    )
                if notice:
                    log.warning("%s", notice)
                return variant, reason
            reason = (
                reason or f"Slurm refuses the {request.step} job in {_place(request)}: {refusal}"
            )
        return None, reason

    def _accepted(self, request: Request) -> Request | None:
        kind, usual = kind_of(request.step), self._slurm.partition
        accepted, reason = self._first_accepted(request)
        if accepted and kind.needs_gpu and not gpu_gres(accepted.gres):
            self.no_gpu = f"Slurm gives no GPU in {_place(request)} (see --check-partition)"
        elif not accepted and kind.needs_gpu and request.partition != usual:
            here = replace(self._slurm, check_partition=None)
            beside = replace(
                requests_for(self._stages, here, self._site)[list(self._stages).index(kind.name)],
                gres=other_gres(request.gres),
            )
            accepted, self.no_gpu = self._first_accepted(beside)[0], reason
        if accepted and kind.needs_gpu and self.no_gpu:
            log.warning("The check will run on the CPU: %s.", self.no_gpu)
        if not accepted and request.uses_gpus:
            raise InputError(
                f"{reason}. It asks for GPUs: name their partition with --check-partition, or "
                "work on CPUs with --gpus 0."
            )
        if not accepted and not kind.is_check:
            raise InputError(f"{reason}.")
        if not accepted:
            self._leave_out(request, reason)
        return accepted

    def _leave_out(self, request: Request, reason: str) -> None:
        self.unqueued[request.step] = reason.rstrip(".")
        log.warning("The %s stage will not run: %s.", request.step, self.unqueued[request.step])

    def _within_quota(self, requests: list[Request]) -> list[Request]:
        """Fewer elements where a QOS limits queued jobs. It counts each one, throttled or not."""
        widest = max(requests, key=lambda request: request.elements)
        total = min(sum(request.elements for request in requests), self._site.array_limit)
        if total == 1 or self._refusal(widest, total) is None:
            return requests
        allowed = bisect_left(range(1, total), True, key=lambda n: bool(self._refusal(widest, n)))
        log.warning("Slurm allows only %d more queued job(s), so each does more work.", allowed)
        if allowed < len(requests):
            place = next((request for request in requests if request.uses_gpus), widest)
            widest = replace(
                widest, gres=place.gres, partition=place.partition, constraint=place.constraint
            )
            self.no_gpu = None if gpu_gres(widest.gres) else "Slurm allows no job of its own for it"
            limit = self._site.limits(widest.partition).minutes
            minutes = sum(request.minutes * request.elements for request in requests)
            minutes = widest.minutes if self._slurm.time else min(minutes, limit or minutes)
            megabytes = max(request.megabytes for request in requests)
            return [
                replace(widest, step=EVERY_STAGE, elements=1, minutes=minutes, megabytes=megabytes)
            ]
        while sum(request.elements for request in requests) > allowed:
            widest = max(requests, key=lambda request: request.elements)
            requests = [replace(r, elements=r.elements - (r is widest)) for r in requests]
        return requests

    def queue(self, run: Run, after: list[str], environment: dict[str, str]) -> None:
        self._run, launch, jobs = run, run.launch(), list[SlurmJob]()
        asked = directives(self.requests[0], self._slurm).get("dependency")
        # Not afterok, which waits for ever on a failure: finished outputs are still sealed.
        waits = [str(asked)] * bool(asked) + [f"afterany:{job}" for job in after]
        try:
            with clean_environment(environment):
                for request in self.requests:
                    try:
                        jobs.append(self._queue(request, waits))
                    except scheduler.UnansweredError:
                        raise
                    except PrepkitError as error:
                        if not kind_of(request.step).is_check:
                            raise PrepkitError(f"{error} {_AFTER_FAILURE}") from error
                        self._leave_out(request, str(error))
                    run.save_launch(
                        msgspec.structs.replace(launch, jobs=jobs, unqueued=self.unqueued)
                    )
                    waits = [f"afterany:{jobs[-1].id}"]
        except BaseException:
            scheduler.cancel({job.id: job.name for job in reversed(jobs)}, self._site.cluster)
            run.leave_mark(run.cancel_mark)
            raise

    def _queue(self, request: Request, waits: list[str]) -> SlurmJob:
        count, path = request.elements, self._run.logs / f"{request.step}.sbatch"
        script = self.script(request, waits)
        with new_file(path, PRIVATE) as copy:  # for its owner to read; it holds the setup lines
            copy.write_text(script)
        # On standard input, nobody can swap it. The argument tells `status` whose job it is.
        arguments = "/dev/stdin", str(self._run.folder)
        place = {"name": self._name(request), "cluster": self._site.cluster or ""}
        executor = Executor(
            self._run.logs, lambda: scheduler.submit(*arguments, script=script, **place)
        )
        folders, steps = [str(self._run.folder)] * count, [request.step] * count
        job = executor.map_array(submitted, folders, steps)[0].job_id.partition("_")[0]
        limit = self._site.limits(request.partition)
        return SlurmJob(
            request.step,
            job,
            self._name(request),
            count,
            minutes=request.minutes * ("time" not in request.omitted),
            megabytes=request.megabytes
            * ("mem" in directives(request, self._slurm).keys() - request.omitted),
            most_minutes=limit.minutes,
            most_megabytes=limit.megabytes,
        )
