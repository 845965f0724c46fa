"""prepkit submit and prepkit run"""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from prepkit.cli.check import show_check
from prepkit.cli.status import show_status
from prepkit.cli.terminal import say, table, warn
from prepkit.errors import InputError
from prepkit.plan.job import Job, Slurm

if TYPE_CHECKING:
    from prepkit.launch.run import Run
    from prepkit.launch.start import Planned
    from prepkit.plan.plan import Plan

What = Annotated[Job | None, Parameter(name="*", group="What to prepare")]
Where = Annotated[Slurm | None, Parameter(name="*", group="Slurm")]


def _show_plan(plan: "Plan", *, in_full: bool) -> None:
    if in_full:
        rows = [
            (o.path, o.reason or "cached", f"{sum(p.missing for p in o.parts)} of {len(o.parts)}")
            for o in plan.outputs
        ]
        table([("output", "why", "parts to build"), *rows])
    for output in [] if in_full else plan.stale:
        if output.reason != "new":
            missing = sum(part.missing for part in output.parts)
            say(f"{output.path}: {output.reason}; {missing} of {len(output.parts)} parts to build")
    cached, parts = len(plan.outputs) - len(plan.stale), sum(1 for _ in plan.units())
    say(f"In {plan.root}: {len(plan.stale)} outputs to build ({parts} parts), {cached} cached.")
    if any(output.description.synthetic for output in plan.outputs):
        warn("Warning: SYNTHETIC rows are made up. They test a pipeline, and train nothing.")


def _show_refused(plan: "Plan") -> int:
    for task, message in {r.task: r.failure.message for r in plan.refused}.items():
        warn(f"Failed: {task}: {message}")
    return 2 if plan.refused else 0


def _finish(run: "Run", planned: "Planned", test: bool | None) -> int:
    from prepkit.cli.progress import progress
    from prepkit.launch.status import Monitor

    with progress() as show:
        status = Monitor(run).wait(show)
    show_status(status, errors_to=warn)
    if test:
        report = run.check()
        if report is None or len(report.outputs) < len(planned.plan.outputs):
            from prepkit.loading.check import check_outputs

            done = [Path(output.path) for output in status.outputs if output.state == "done"]
            report = check_outputs(done, planned.plan.batch_size)
        show_check(report)
        return status.exit_status or int(not report.passed)
    return status.exit_status


def _run_here(planned: "Planned", workers: int | None, *, check: bool, test: bool | None) -> int:
    from prepkit.cli.progress import progress
    from prepkit.launch.status import Monitor

    run = planned.existing_run()
    if run is None:
        with progress() as show:
            run = planned.run_here(
                workers, check=check, on_tick=lambda r: show(Monitor(r).status())
            )
    return _finish(run, planned, test)


def run(
    job_file: Path | None = None,
    /,
    *,
    what: What = None,
    workers: int | None = None,
    dry_run: bool = False,
) -> int:
    """Prepare datasets on this machine, in the foreground.

    Example: prepkit run --data corpus/ --recipe lm --name corpus --models gpt2

    Args:
        job_file: A TOML job file. Flags beat it.
        workers: Worker processes. Default: one a CPU, up to 16.
        dry_run: Show what is cached and what would be built.
    """
    from prepkit.launch.start import plan_job
    from prepkit.plan.job_file import combine

    if workers is not None and workers < 1:
        raise InputError(f"--workers must be at least 1, not {workers}.")
    job, _ = combine(job_file, what or Job(), Slurm())
    planned = plan_job(job)
    _show_plan(planned.plan, in_full=dry_run)
    if dry_run:
        return _show_refused(planned.plan)
    return _run_here(planned, workers, check=bool(job.test), test=job.test)


def _show_scripts(planned: "Planned") -> None:
    from prepkit.launch.slurm import Submission

    assert planned.site
    submission = Submission(planned.plan, planned.slurm, planned.site)
    for place, request in enumerate(submission.requests):
        say(f"\n# The {request.step} job{', after the one above' * bool(place)}")
        say(submission.script(request))


def submit(
    job_file: Path | None = None,
    /,
    *,
    what: What = None,
    slurm: Where = None,
    dry_run: bool = False,
    wait: bool = False,
) -> int:
    """Prepare datasets as Slurm array jobs. Without Slurm, it runs on this machine.

    Example: prepkit submit --all --partition gpu

    Args:
        job_file: A TOML job file. Flags beat it.
        dry_run: Show what is cached, what would be built and the sbatch scripts.
        wait: Wait for the jobs, and exit as they ended. --test waits too.
    """
    from prepkit.launch.start import plan_job
    from prepkit.plan.job_file import combine

    job, slurm = combine(job_file, what or Job(), slurm or Slurm())
    planned = plan_job(job, slurm)
    plan = planned.plan
    _show_plan(plan, in_full=dry_run)
    if dry_run:
        if planned.site and plan.stale:
            _show_scripts(planned)
        return _show_refused(plan)
    if planned.site is None:
        return _run_here(planned, slurm.cpus, check=True, test=job.test)
    if not plan.stale:
        say("Nothing to queue.")
        run = planned.existing_run() or planned.run_here(None, check=False)
    elif found := planned.existing_run():
        say(f"Nothing new to queue: run {found.name} is doing this work.")
        run = found
    else:
        run = planned.queue()
        for queued in run.launch().jobs:
            size = f", an array of {queued.elements}" * (queued.elements > 1)
            say(f"Queued job {queued.id} ({queued.step}{size})")
    follow = f"prepkit status {run.name} --save-dir {shlex.quote(plan.root)}"
    if not (wait or job.test):
        say(f"Next: {follow}")
        return _show_refused(plan)
    try:
        return _finish(run, planned, job.test)
    except KeyboardInterrupt:
        warn(f"The jobs go on. To follow them: {follow}")
        return 130
