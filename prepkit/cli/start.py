"""prepkit submit, run and retry"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter
from rich.filesize import decimal

from prepkit.cli import status_view as view
from prepkit.cli.outputs_view import made, show_check
from prepkit.cli.status_view import progress
from prepkit.cli.terminal import INTERRUPTED, say, show, table, warn
from prepkit.errors import require_at_least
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

What = Annotated[Job | None, Parameter(name="*")]
Where = Annotated[Slurm | None, Parameter(name="*")]
_RUNNING = Parameter(group=Group("Running", sort_key=0.5))  # after the most needed options


_INODES_PER_RUN = 40


def _show_plan(plan: Plan, *, in_full: bool) -> None:
    rows = [
        (o.path, o.reason or "cached", f"{o.missing_count} of {o.part_count}") for o in plan.outputs
    ]
    if in_full:
        table([("output", "why", "parts to build"), *rows])
    for path, reason, parts in [] if in_full else rows:
        if reason not in ("new", "cached"):
            say(f"{path}: {reason}; {parts} parts to build")
    for task, reading in {o.description.task: o.reading for o in plan.outputs}.items():
        if reading and str(reading):
            say(f"{task}: fields used: {reading}")
    cached, missing = len(plan.outputs) - len(plan.stale), sum(1 for _ in plan.missing_parts())
    say(f"In {plan.root}: {len(plan.stale)} outputs to build ({missing} parts), {cached} cached.")
    if any(output.description.synthetic for output in plan.outputs):
        warn("Warning: SYNTHETIC rows are made up. They test a pipeline, and train nothing.")


def _show_costs(planned: PlannedJob) -> None:
    downloaded, written, inodes = costs_of(planned.draft)
    marks = sum(len(stage.items) for stage in planned.stages)
    hours = sum(item.seconds for stage in planned.stages for item in stage.items) / 3600
    say(
        f"To download: {decimal(downloaded)}. To write: about {decimal(written)} in "
        f"{inodes + _INODES_PER_RUN:,} inodes, and {marks:,} more meanwhile. To compute: up to "
        f"{max(hours, 0.01):,.{2 * (hours < 10)}f} CPU hours."
    )


def show_refused(plan: Plan) -> int:
    for task, message in {r.task: r.failure.message for r in plan.refused}.items():
        warn(f"Failed: {task}: {message}")
    return 2 if plan.refused else 0


def _show_scripts(planned: PlannedJob) -> None:
    from prepkit.launch.slurm.submit import Submission

    assert planned.site
    submission = Submission(planned.stages, planned.slurm, planned.site)
    for place, request in enumerate(submission.requests):
        say(f"\n# The {request.step} job{', after the one above' * bool(place)}")
        say(submission.shown_script(request))


def _finish(run: Run, plan: Plan, test: bool) -> int:

    with progress() as show_progress:
        status = Monitor(run).wait(show_progress)
    show([*view.overview(status, with_check=run.launch().checks), *made(status, plan.root)])
    show(view.failures(status), stderr=True)
    if not test or status.state == "cancelled":
        return status.exit_status
    report = next(filter(None, (stage.report() for stage in run.stages)), None)
    if report is None or len(report.outputs) < len(plan.outputs) or not plan.stale:
        from prepkit.loading.check import check_outputs

        done = [Path(output.path) for output in status.outputs if output.state == "done"]
        report = check_outputs(done, plan.batch_size)
    show_check(report)
    return status.exit_status or int(not report.passed)


def _run_here(planned: PlannedJob, workers: int | None, check: bool) -> Run:

    with progress() as show_progress:
        return planned.run_here(
            workers, check=check, on_tick=lambda run: show_progress(Monitor(run).status())
        )


def _queue(planned: PlannedJob) -> Run:
    run, is_new = planned.queue()
    if not is_new:
        say(f"Nothing to queue{f': {run.name} is doing this work' * bool(planned.plan.stale)}.")
    for job in run.launch().jobs if is_new else []:
        size = f", an array of {job.elements}" if job.elements > 1 else ""
        say(f"Queued job {job.id} ({job.step}{size})")
    return run


def _start(planned: PlannedJob, workers: int | None, *, dry_run: bool, wait: bool) -> int:

    plan, test = planned.plan, bool(planned.asked.job.get("test"))
    _show_plan(plan, in_full=dry_run)
    if dry_run:
        _show_costs(planned)
        if planned.site and planned.has_work:
            _show_scripts(planned)
        return show_refused(plan)
    if planned.site is None:
        was_for_slurm = planned.asked.slurm is not None
        return _finish(_run_here(planned, workers, check=test or was_for_slurm), plan, test)
    run = _queue(planned)
    follow = f"{run.command('status')} --watch"
    if not (wait or test):
        say(f"Next: {follow}")
        return show_refused(plan)
    try:
        return _finish(run, plan, test)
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


def _checked(workers: int | None) -> int | None:
    require_at_least(1, **{"--workers": workers})
    return workers


def run(
    job_file: Path | None = None,
    /,
    *,
    what: What = None,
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

    workers, (job, _) = _checked(workers), combine(job_file, what or Job(), Slurm())
    with _planning(job.save_dir, dry_run=dry_run) as options:
        planned = plan_job(job, job_file=job_file, **options)
        return _start(planned, workers, dry_run=dry_run, wait=True)


def submit(
    job_file: Path | None = None,
    /,
    *,
    what: What = None,
    slurm: Where = None,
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
        return _start(planned, None, dry_run=dry_run, wait=wait)


def retry(
    run: str | None = None,
    /,
    *,
    save_dir: str | None = None,
    slurm: Where = None,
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

    workers = _checked(workers)
    changes = Job(skip_bad=skip_bad, overwrite=overwrite, storage_options=storage_options)
    earlier = find_run(save_dir, run)
    with _planning(earlier.save_dir.root, dry_run=dry_run) as options:
        planned = plan_again(earlier, changes, slurm or Slurm(), **options)
        return _start(planned, workers, dry_run=dry_run, wait=wait)
