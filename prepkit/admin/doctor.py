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
from prepkit.launch.slurm.options import Directives, check_options, gpu_gres
from prepkit.launch.slurm.requests import JobRequest, Site, kind_of, usual_request
from prepkit.launch.slurm.script import python_of, render
from prepkit.launch.slurm.submit import clean_environment, variants
from prepkit.launch.survey import SCHEDULER_SECONDS
from prepkit.stages import STAGES
from prepkit.store.commit import read_json, require_writable, temporary_folder
from prepkit.store.network import refresh
from prepkit.store.paths import SaveDir

_JOB_NAME = "prepkit-doctor"
_JOB_MINUTES = 5
_JOB_MEGABYTES = 2048
_FILE_POLL_SECONDS = 0.25


def _scheduler_findings(site: Site) -> Iterator[Finding]:
    yield Finding("arrays", "ok", f"up to {site.array_limit} elements, which share the parts")
    if site.has_accounting:
        yield Finding("accounting", "ok", "sacct is available")
    else:
        remedy = "Status works without it, but cannot always say how a purged job ended."
        yield Finding("accounting", "note", "there is no sacct", remedy)


def _probe_script(
    folder: Path, request: JobRequest, slurm: Slurm, site: Site, lock_is_held: bool
) -> str:
    """Return the sbatch script that runs the probes on a node, which answer in `folder`."""
    # Where the request leaves its gres out, the partition may still give it a GPU.
    has_gpu = gpu_gres(request.gres) or "gres" in request.omitted
    arguments = [
        str(folder),
        request.step,
        "held" if lock_is_held else "",
        "gpu" if has_gpu else "",
        slurm.local_dir or "",
        site.tmp or "",
    ]
    command = shlex.join([*python_of(slurm), "-P", "-m", probes.__name__, *arguments])
    options: Directives = {"output": str(folder / f"{request.step}.log")}
    if site.cluster:
        options["clusters"] = site.cluster
    return render(_JOB_NAME, request, slurm, command, options)


def _submit_probe(folder: Path, stage: str, slurm: Slurm, site: Site, lock_is_held: bool) -> str:
    """Queue a short job that asks for what a stage's job would, and return its id."""
    usual = usual_request(stage, slurm)
    limit = site.limits(usual.partition)
    request = replace(
        usual,
        cpus=1,
        minutes=min(_JOB_MINUTES, limit.minutes or _JOB_MINUTES),
        megabytes=min(_JOB_MEGABYTES, limit.megabytes),
    )
    scripts = [
        _probe_script(folder, variant, slurm, site, lock_is_held)
        for variant, _ in variants(request, slurm)
    ]
    with clean_environment():
        accepted = (script for script in scripts if not scheduler.refusal(script, site.cluster))
        # If Slurm would refuse them all, submitting the first gives its reason as an error.
        return scheduler.submit(script=next(accepted, scripts[0]))


def _explain_silence(log: Path) -> Finding:
    """Say, from its log, why a job ended without writing its findings."""
    if not log.exists():
        remedy = "Choose a --save-dir on a file system that the compute nodes share."
        return Finding("scratch", "problem", "the job could not write to the save folder", remedy)
    lines = log.read_text(errors="replace").splitlines()
    last_line = lines[-1] if lines else "it printed nothing"
    remedy = "Install prepkit where the nodes see it, or load what Python needs with --setup."
    return Finding("python", "problem", f"the job could not run prepkit: {last_line}", remedy)


def _await_findings(path: Path, job: str, site: Site, deadline: float) -> list[Finding]:
    """Wait for a job to write its findings to `path`. If it does not, return the reason as one.

    The folder is looked at often, and the scheduler asked ever more seldom.
    """
    pause = 1.0
    while True:
        queue = scheduler.queue(os.getuid(), site.cluster)  # None if Slurm does not answer
        elements = [element for element in queue or [] if element.job == job]
        has_ended = queue is not None and all(element.ended for element in elements)
        pause = min(2 * pause, SCHEDULER_SECONDS)
        next_query_time = time.monotonic() + pause
        while True:
            probes.answer_nodes(path.parent)
            if findings := read_json(path, list[Finding]):
                return findings
            if has_ended:
                return [_explain_silence(path.with_suffix(".log"))]
            if time.monotonic() > deadline:
                text = f"job {job} did not end in time"
                for element in elements:
                    if element.state == "PENDING":
                        text += f" ({element.reason})"
                remedy = "Raise --wait, or try a less busy partition."
                return [Finding("job", "problem", text, remedy)]
            if time.monotonic() > next_query_time:
                break
            time.sleep(_FILE_POLL_SECONDS)


def _findings_from_jobs(
    folder: Path, slurm: Slurm, site: Site, lock_is_held: bool, seconds: float
) -> Iterator[tuple[str, Finding]]:
    """Probe from a job like the check's, and from one like the array's if that runs elsewhere.

    Yield each finding with the label of its job. Jobs that have not answered are cancelled.
    """
    array_stage = kind_of(EVERY_STAGE).name
    check_stage = next(stage.name for stage in STAGES.values() if stage.needs_gpu)
    if slurm.check_partition in (None, slurm.partition):
        stage_by_label = {"job": check_stage}
    else:
        stage_by_label = {"job": array_stage, "check": check_stage}
    answer_paths = {label: folder / f"{stage}.json" for label, stage in stage_by_label.items()}
    deadline = time.monotonic() + seconds
    jobs = {}
    try:
        for label, stage in stage_by_label.items():
            try:
                jobs[label] = _submit_probe(folder, stage, slurm, site, lock_is_held)
            except PrepkitError as error:
                remedy = "Check the partition, --account and --qos."
                yield label, Finding("job", "problem", str(error), remedy)
        for label, job in jobs.items():
            needs_cuda = stage_by_label[label] == check_stage
            for finding in _await_findings(answer_paths[label], job, site, deadline):
                if needs_cuda or finding.topic != "cuda":
                    yield label, finding
    finally:
        refresh(folder / "any")  # whatever the name, this lists the folder afresh
        unanswered = [job for label, job in jobs.items() if not answer_paths[label].exists()]
        scheduler.cancel(dict.fromkeys(unanswered, _JOB_NAME), site.cluster)


def examine(save_dir: SaveDir, slurm: Slurm, seconds: float) -> Iterator[tuple[str, Finding]]:
    """Yield each finding as soon as it is known, with where it was made.

    `seconds` is how long to wait for the Slurm jobs.
    """
    site = None
    if scheduler.available():
        check_options(slurm, str(save_dir.root))
        site = Site(slurm)
    require_writable(save_dir.root)
    with temporary_folder(save_dir.private / "doctor") as folder, ExitStack() as stack:
        yield "here", probes.python_environment()
        yield "here", probes.scratch(save_dir.root)
        locks = probes.locks(folder)
        yield "here", locks
        yield "here", probes.local_space(local_dir=None, slurm_tmp=None)
        yield "here", probes.hub(on_node=False)
        if site is None:
            no_slurm = Finding("slurm", "note", "there is no sbatch", "Work runs on this machine.")
            yield "here", no_slurm
            yield "here", probes.cuda(has_gpu=True)
            return
        yield from (("slurm", finding) for finding in _scheduler_findings(site))
        (folder / "from-head").touch()
        # If flock is known not to hang, take a lock, for the job to see whether it holds there too.
        lock_is_held = locks.level == "ok"
        if lock_is_held:
            lock_file = stack.enter_context((folder / "lock").open("a"))
            fcntl.flock(lock_file, fcntl.LOCK_EX)
        yield from _findings_from_jobs(folder, slurm, site, lock_is_held, seconds)
