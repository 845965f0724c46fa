"""prepkit sbatch, plan and work: the commands for a user's own sbatch scripts."""

import logging
import os
import sys
from dataclasses import replace
from pathlib import Path

from prepkit.admin.templates import find_template, render
from prepkit.cli.start import JobFlags, SlurmFlags, show_refused
from prepkit.errors import InputError, unknown, without_secrets
from prepkit.job.job_file import combine, naming_job_file, with_profile
from prepkit.job.options import Job, Slurm
from prepkit.launch.run import EVERY_STAGE, Run
from prepkit.launch.slurm import scheduler
from prepkit.launch.slurm.options import check_options
from prepkit.launch.slurm.requests import kind_of
from prepkit.launch.start import PlannedJob, plan_job
from prepkit.launch.steps import element_id, perform
from prepkit.launch.worker import logging_to
from prepkit.store.network import make_folder


def _plan_with_clean_stdout(job: Job, slurm: Slurm, job_file: Path | None) -> PlannedJob:
    """Plan a job. Scripts read stdout, so whatever a --map function prints goes to stderr."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        return plan_job(job, slurm if scheduler.available() else None, job_file=job_file)
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def sbatch(
    job_file: Path | None = None,
    /,
    *,
    template: str = "cpu-array",
    what: JobFlags = None,
    slurm: SlurmFlags = None,
) -> int:
    """Print a script for plain sbatch, filled from the site profile.

    Given what to prepare, it plans that run, and the script needs no argument.

    Example: prepkit sbatch --all --partition cpu > prepare.sbatch

    Args:
        job_file: A TOML job file. Flags beat it.
        template: cpu-array, gpu-array, modules, conda, cut, curate, seal, verify, gpu-check,
            fetch, single-node or train.
    """

    job, slurm = combine(job_file, what or Job(), slurm or Slurm())
    _, settings = with_profile(job, slurm)
    step = find_template(template).step
    with naming_job_file(job_file, settings):
        check_options(settings, "")
    for text in (*(settings.setup or []), *(settings.sbatch or [])):
        if without_secrets(text) != text:
            raise InputError(
                "A --setup or --sbatch value seems to hold a secret, and this script is printed "
                "for anyone to read. Export the secret in your shell: sbatch passes it on."
            )
    has_nothing_to_prepare = replace(job, save_dir=None) == Job()
    if has_nothing_to_prepare:
        print(render(template, settings), end="")
        return 0
    if step == EVERY_STAGE or not kind_of(step).is_main:
        raise InputError(f"The {template} script takes its work as arguments: see its first lines.")
    planned = _plan_with_clean_stdout(job, slurm, job_file)
    print(render(template, settings, planned.hand_over(), planned.site), end="")
    return show_refused(planned.plan)


def plan(job_file: Path | None = None, /, *, what: JobFlags = None) -> int:
    """Plan a run for the scripts of `prepkit sbatch`, and print its folder.

    Example: prepkit plan --all --save-dir /scratch/prepared

    Args:
        job_file: A TOML job file. Flags beat it.
    """

    job, slurm = combine(job_file, what or Job(), Slurm())
    planned = _plan_with_clean_stdout(job, slurm, job_file)
    print(planned.hand_over().folder)
    return show_refused(planned.plan)


def work(run: Path, step: str, /) -> int:
    """Do a step of a planned run, inside a Slurm job. The scripts of `prepkit sbatch` call it.

    Example: prepkit work "$RUN" tokenize

    Args:
        run: The folder that `prepkit plan` printed.
        step: The stage to do, such as tokenize. The elements of an array share it.
    """

    planned_run = Run(run.resolve())
    if not planned_run.exists():
        raise InputError(f"{run} is not a run's folder. Get one from `prepkit plan`.")
    if step not in planned_run.plan.stages:
        raise unknown("stage", step, planned_run.plan.stages)
    handlers: list[logging.Handler] = [logging.StreamHandler(sys.stdout)]
    with planned_run.ignoring_write_errors():
        make_folder(planned_run.logs)
        handlers.append(logging.FileHandler(planned_run.log(element_id())))
    with logging_to(*handlers):
        return perform(planned_run, step)
