"""prepkit submit, run and retry"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter
from rich.filesize import decimal

from prepkit.cli import status_view as view
from prepkit.cli.live_progress import showing_progress
from prepkit.cli.results_view import ready_outputs, show_check
from prepkit.cli.terminal import INTERRUPTED, say, show, table, warn
from prepkit.errors import InputError, counted, require_at_least
from prepkit.job.job_file import combine
from prepkit.job.options import JSON_OBJECT, Job, Slurm
from prepkit.launch.lookup import find_run
from prepkit.launch.run import Run
from prepkit.launch.start import PlannedJob, plan_again, plan_job
from prepkit.launch.status.monitor import Monitor
from prepkit.plan.costs import costs_of
from prepkit.plan.plan import Plan
from prepkit.store.paths import SaveDir
from prepkit.store.scratch import scratch_caches

# Each field of these becomes a flag.
JobFlags = Annotated[Job | None, Parameter(name="*")]
SlurmFlags = Annotated[Slurm | None, Parameter(name="*")]
_RUNNING = Parameter(group=Group("Running", sort_key=0.5))  # after the most needed options
_INODES_PER_RUN = 40


def _show_plan(plan: Plan, *, in_full: bool) -> None:
    if in_full:
        rows = [
            (
                output.path,
                output.reason or "cached",
                f"{output.missing_count} of {output.part_count}",
            )
            for output in plan.outputs
        ]
        table([("output", "why", "parts to build"), *rows])
    else:
        for output in plan.stale:
            if output.reason != "new":
                parts = f"{output.missing_count:,} of {counted(output.part_count, 'part')}"
                say(f"{output.path}: {output.reason}; {parts} to build")
    fields_by_task = {output.description.task: output.reading for output in plan.outputs}
    for task, fields_used in fields_by_task.items():
        if fields_used and str(fields_used):
            say(f"{task}: fields used: {fields_used}")
    outputs = counted(len(plan.stale), "output")
    parts = counted(sum(1 for _ in plan.missing_parts()), "part")
    cached = len(plan.outputs) - len(plan.stale)
    say(f"In {plan.root}: {outputs} to build ({parts}), {cached} cached.")
    if any(output.description.synthetic for output in plan.outputs):
        warn("Warning: SYNTHETIC rows are made up. They test a pipeline, and train nothing.")


def _show_costs(planned: PlannedJob) -> None:
    downloaded, written, inodes = costs_of(planned.draft)
    marks = sum(len(stage.items) for stage in planned.stages)
    hours = sum(item.seconds for stage in planned.stages for item in stage.items) / 3600
    shown_hours = f"{max(hours, 0.01):.2f}" if hours < 10 else f"{hours:,.0f}"
    say(
        f"To download: {decimal(downloaded)}. To write: about {decimal(written)} in "
        f"{inodes + _INODES_PER_RUN:,} inodes, and {marks:,} more meanwhile. To compute: up to "
        f"{shown_hours} CPU hours."
    )


def show_refused(plan: Plan) -> int:
    """Show the datasets that planning refused, and return the exit status that they call for."""
    messages = {refused.task: refused.failure.message for refused in plan.refused}
    for task, message in messages.items():
        warn(f"Failed: {task}: {message}")
    return InputError.exit_status if plan.refused else 0


def _show_scripts(planned: PlannedJob) -> None:
    from prepkit.launch.slurm.submit import Submission

    assert planned.site
    submission = Submission(planned.stages, planned.slurm, planned.site)
    for index, request in enumerate(submission.requests):
        order = ", after the one above" if index > 0 else ""
        say(f"\n# The {request.step} job{order}")
        say(submission.shown_script(request))


def _wait_and_report(run: Run, plan: Plan, *, test: bool) -> int:
    """Wait for a run, show how it ended, and return the exit status.

    With `test`, every output is checked, here if the run's own check did not cover them all.
    """
    with showing_progress() as show_progress:
        status = Monitor(run).wait(show_progress)
    show(view.overview(status, with_check=run.launch().checks))
    show(ready_outputs(status, plan.root))
    show(view.failures(status), stderr=True)
    if not test or status.state == "cancelled":
        return status.exit_status
    report = next(filter(None, (stage.report() for stage in run.stages)), None)
    if report is None or len(report.outputs) < len(plan.outputs) or not plan.stale:
        from prepkit.loading.check import check_outputs

        done = [Path(output.path) for output in status.outputs if output.state == "done"]
        report = check_outputs(done, plan.batch_size)
    show_check(report)
    return status.exit_status or (0 if report.passed else 1)


def _run_here(planned: PlannedJob, workers: int | None, *, check: bool) -> Run:
    with showing_progress() as show_progress:
        return planned.run_here(
            workers, check=check, on_tick=lambda run: show_progress(Monitor(run).status())
        )


def _queue(planned: PlannedJob) -> Run:
    run, is_new = planned.queue()
    if is_new:
        for job in run.launch().jobs:
            size = f", an array of {job.elements}" if job.elements > 1 else ""
            say(f"Queued job {job.id} ({job.step}{size})")
    elif planned.plan.stale:
        say(f"Nothing to queue: {run.name} is doing this work.")
    else:
        say("Nothing to queue.")
    return run


def _start(planned: PlannedJob, workers: int | None, *, dry_run: bool, wait: bool) -> int:
    """Show a plan, carry it out here or on Slurm, and return the exit status."""
    plan = planned.plan
    test = bool(planned.options.job.get("test"))
    _show_plan(plan, in_full=dry_run)
    if dry_run:
        _show_costs(planned)
        if planned.site and planned.has_work:
            _show_scripts(planned)
        return show_refused(plan)
    if planned.site is None:
        was_for_slurm = planned.options.slurm is not None
        run = _run_here(planned, workers, check=test or was_for_slurm)
        return _wait_and_report(run, plan, test=test)
    run = _queue(planned)
    follow = f"{run.command('status')} --watch"
    if not (wait or test):
        status = None if plan.stale else Monitor(run).status()
        if status and status.ended:
            show(ready_outputs(status, plan.root))
        else:
            say(f"Next: {follow}")
        return show_refused(plan)
    try:
        return _wait_and_report(run, plan, test=test)
    except KeyboardInterrupt:
        warn(f"The jobs go on. To follow them: {follow}")
        return INTERRUPTED


@contextmanager
def _planning(save_dir: str | Path | None, *, dry_run: bool) -> Iterator[dict[str, Any]]:
    """Yield the arguments of `plan_job` under which a dry run leaves the save folder as it is."""
    if dry_run:
        with scratch_caches(SaveDir.at(save_dir)) as scratch:
            yield {"scratch": scratch, "is_dry_run": True}
    else:
        yield {}


def run(
    job_file: Path | None = None,
    /,
    *,
    what: JobFlags = None,
    workers: Annotated[int | None, _RUNNING] = None,
    dry_run: Annotated[bool, _RUNNING] = False,
) -> int:
    """Prepare datasets on this machine, in the foreground.

    Example: prepkit run --data corpus/ --recipe lm --name corpus --models gpt2

    Args:
        job_file: A TOML job file. Flags beat it.
        workers: Worker processes. Default: one a CPU, up to 16.
        dry_run: Show what is cached and what would be built.
    """

    require_at_least(1, **{"--workers": workers})
    job, _ = combine(job_file, what or Job(), Slurm())
    with _planning(job.save_dir, dry_run=dry_run) as options:
        planned = plan_job(job, job_file=job_file, **options)
        return _start(planned, workers, dry_run=dry_run, wait=True)


def submit(
    job_file: Path | None = None,
    /,
    *,
    what: JobFlags = None,
    slurm: SlurmFlags = None,
    dry_run: Annotated[bool, _RUNNING] = False,
    wait: Annotated[bool, _RUNNING] = False,
) -> int:
    """Prepare datasets as Slurm array jobs. Without Slurm, it runs on this machine.

    Example: prepkit submit --all --partition gpu

    Args:
        job_file: A TOML job file. Flags beat it.
        dry_run: Show what is cached, what would be built and the sbatch scripts.
        wait: Wait for the jobs, and exit as they ended. --test waits too.
    """

    job, settings = combine(job_file, what or Job(), slurm or Slurm())
    with _planning(job.save_dir, dry_run=dry_run) as options:
        planned = plan_job(job, settings, job_file=job_file, **options)
        return _start(planned, workers=None, dry_run=dry_run, wait=wait)


def retry(
    run: str | None = None,
    /,
    *,
    save_dir: str | None = None,
    slurm: SlurmFlags = None,
    skip_bad: bool | None = None,
    overwrite: bool | None = None,
    storage_options: Annotated[dict[str, Any] | None, JSON_OBJECT] = None,
    workers: Annotated[int | None, _RUNNING] = None,
    dry_run: Annotated[bool, _RUNNING] = False,
    wait: Annotated[bool, _RUNNING] = False,
) -> int:
    """Do what a run left missing, with its own options or changed ones.

    Example: prepkit retry --mem 16G --time 2:00:00

    Args:
        run: A run's name, or any id that squeue shows for it. Default: the latest run.
        save_dir: The run's save folder. Default: ./prepared_benchmark_data.
        skip_bad: Go on past malformed records, and count and list them.
        overwrite: Allow replacing what another run has sealed there since.
        storage_options: fsspec's options for URLs, as JSON. A run does not keep them.
        workers: Worker processes, for a run on this machine.
        dry_run: Show what is cached and what would be built.
        wait: Wait for the jobs, and exit as they ended.
    """

    require_at_least(1, **{"--workers": workers})
    changes = Job(skip_bad=skip_bad, overwrite=overwrite, storage_options=storage_options)
    earlier = find_run(save_dir, run)
    with _planning(earlier.save_dir.root, dry_run=dry_run) as options:
        planned = plan_again(earlier, changes, slurm or Slurm(), **options)
        return _start(planned, workers, dry_run=dry_run, wait=wait)
