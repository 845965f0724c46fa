"""`prepkit doctor`: probes from this machine, then from a short real job."""

import fcntl
import os
import shlex
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from prepkit.admin import probes
from prepkit.admin.probes import Finding
from prepkit.errors import PrepkitError
from prepkit.job.options import Slurm
from prepkit.launch.run import EVERY_STAGE
from prepkit.launch.slurm import scheduler
from prepkit.launch.slurm.requests import (
    Directives,
    Request,
    Site,
    check_options,
    gpu_gres,
    kind_of,
    usual_request,
)
from prepkit.launch.slurm.script import python_of, render
from prepkit.launch.slurm.submit import clean_environment, variants
from prepkit.launch.survey import SCHEDULER_SECONDS
from prepkit.stages import STAGES
from prepkit.store.commit import read_json, require_writable, temporary_folder
from prepkit.store.network import refresh
from prepkit.store.paths import SaveDir

_JOB_MINUTES = 5


def _scheduler_findings(site: Site) -> Iterator[Finding]:
    yield Finding("arrays", "ok", f"up to {site.array_limit} elements, which share the parts")
    if site.has_accounting:
        yield Finding("accounting", "ok", "sacct is available")
    else:
        remedy = "Status works without it, but cannot always say how a purged job ended."
        yield Finding("accounting", "note", "there is no sacct", remedy)


def _script(folder: Path, request: Request, slurm: Slurm, site: Site, held: bool) -> str:
    has_gpu = gpu_gres(request.gres) or "gres" in request.omitted
    flags = ["held" * held, "gpu" * bool(has_gpu)]
    arguments = [str(folder), request.step, *flags, slurm.local_dir or "", site.tmp or ""]
    command = shlex.join([*python_of(slurm), "-P", "-m", probes.__name__, *arguments])
    options: Directives = {"output": str(folder / f"{request.step}.log")}
    options |= {"clusters": site.cluster} if site.cluster else {}
    return render("prepkit-doctor", request, slurm, command, options)


def _queue(folder: Path, step: str, slurm: Slurm, site: Site, held: bool) -> str:
    """A short job that asks for what the step's would."""
    usual = usual_request(step, slurm)
    limit = site.limits(usual.partition)
    minutes = min(_JOB_MINUTES, limit.minutes or _JOB_MINUTES)
    request = replace(usual, cpus=1, minutes=minutes, megabytes=min(2048, limit.megabytes))
    scripts = [_script(folder, r, slurm, site, held) for r, _ in variants(request, slurm)]
    with clean_environment():
        accepted = (script for script in scripts if not scheduler.refusal(script, site.cluster))
        return scheduler.submit(script=next(accepted, scripts[0]))


def _silence(log: Path) -> Finding:
    if not log.exists():
        remedy = "Choose a --save-dir on a file system that the compute nodes share."
        return Finding("scratch", "problem", "the job could not write to the save folder", remedy)
    last = (log.read_text(errors="replace").splitlines() or ["it printed nothing"])[-1]
    remedy = "Install prepkit where the nodes see it, or load what Python needs with --setup."
    return Finding("python", "problem", f"the job could not run prepkit: {last}", remedy)


def _await(path: Path, job: str, site: Site, deadline: float) -> list[Finding]:
    pause = 1.0
    while True:
        listed = scheduler.queue(os.getuid(), site.cluster)
        ours = [element for element in listed or [] if element.job == job]
        has_ended = listed is not None and all(element.ended for element in ours)
        next_question = time.monotonic() + (pause := min(2 * pause, SCHEDULER_SECONDS))
        while True:
            probes.answer_nodes(path.parent)
            if findings := read_json(path, list[Finding]):
                return findings
            if has_ended:
                return [_silence(path.with_suffix(".log"))]
            if time.monotonic() > deadline:
                why = "".join(f" ({e.reason})" for e in ours if e.state == "PENDING")
                remedy = "Raise --wait, or try a less busy partition."
                return [Finding("job", "problem", f"job {job} did not end in time{why}", remedy)]
            if time.monotonic() > next_question:
                break
            time.sleep(0.25)


def _from_jobs(
    folder: Path, slurm: Slurm, site: Site, held: bool, seconds: float
) -> Iterator[tuple[str, Finding]]:
    """From a job like the check's; and one like the array's, if that goes to another partition."""
    main, check = kind_of(EVERY_STAGE), next(k for k in STAGES.values() if k.needs_gpu)
    is_apart = slurm.check_partition not in (None, slurm.partition)
    steps = {"job": main.name, "check": check.name} if is_apart else {"job": check.name}
    deadline, jobs = time.monotonic() + seconds, {}
    try:
        for place, step in steps.items():
            try:
                jobs[place] = _queue(folder, step, slurm, site, held)
            except PrepkitError as error:
                remedy = "Check the partition, --account and --qos."
                yield place, Finding("job", "problem", str(error), remedy)
        for place, job in jobs.items():
            found = _await(folder / f"{steps[place]}.json", job, site, deadline)
            # It is the check that needs CUDA.
            yield from (
                (place, f) for f in found if f.topic != "cuda" or steps[place] == check.name
            )
    finally:
        refresh(folder / "any")
        left = [
            job for place, job in jobs.items() if not (folder / f"{steps[place]}.json").exists()
        ]
        scheduler.cancel(dict.fromkeys(left, "prepkit-doctor"), site.cluster)


def examine(save_dir: SaveDir, slurm: Slurm, seconds: float) -> Iterator[tuple[str, Finding]]:
    """Each finding, with where it was made, as soon as it is known."""
    site = None
    if scheduler.available():
        check_options(slurm, str(save_dir.root))
        site = Site(slurm)
    require_writable(save_dir.root)
    with temporary_folder(save_dir.private / "doctor") as folder, ExitStack() as stack:
        yield "here", probes.python_environment()
        yield "here", probes.scratch(save_dir.root)
        yield "here", (locks := probes.locks(folder))
        yield "here", probes.local_space(None, None)
        yield "here", probes.hub(on_node=False)
        if site is None:
            yield (
                "here",
                Finding("slurm", "note", "there is no sbatch", "Work runs on this machine."),
            )
            yield "here", probes.cuda(has_gpu=True)
            return
        yield from (("slurm", finding) for finding in _scheduler_findings(site))
        (folder / "from-head").touch()
        if held := locks.level == "ok":  # known not to hang; the job sees if it holds over there
            fcntl.flock(stack.enter_context((folder / "lock").open("a")), fcntl.LOCK_EX)
        yield from _from_jobs(folder, slurm, site, held, seconds)
