"""Scripts for plain sbatch, with no pickle and no submitit."""

import shlex
from dataclasses import replace
from functools import cache
from importlib import resources

import msgspec
from msgspec import Struct

from prepkit.errors import unknown
from prepkit.job.options import Slurm
from prepkit.launch.run import EVERY_STAGE, START_MARK, Run
from prepkit.launch.slurm import script
from prepkit.launch.slurm.options import Directives, gpu_gres, joined_gres
from prepkit.launch.slurm.requests import (
    JobRequest,
    Site,
    by_job,
    directives,
    kind_of,
    request_for,
    usual_request,
)
from prepkit.stages import STAGES

_RUN_ARGUMENT = '"${1:?give the run folder that prepkit plan printed}"'


class Template(Struct, frozen=True, forbid_unknown_fields=True):
    """One entry of templates.toml. It runs a stage of a planned run, a command or a launcher."""

    about: str
    step: str = EVERY_STAGE  # the stage
    command: str | None = None  # a command that takes the script's arguments, in place of a step
    launcher: str | None = None  # a whole shell command that takes the script's arguments
    example: str = '"$(prepkit plan --all --save-dir "$SCRATCH/prepared")"'
    gpu: bool = False
    setup: list[str] = []
    python: str | None = None  # shell text that starts it, where the profile names none


@cache
def templates() -> dict[str, Template]:
    """Return those of templates.toml by name, and a plain one for each stage that has none."""
    text = resources.files(__package__).joinpath("templates.toml").read_bytes()
    by_name = msgspec.toml.decode(text, type=dict[str, Template])
    covered_stages = {template.step for template in by_name.values()}
    for stage in sorted(STAGES.keys() - covered_stages):
        about = f"The {stage} stage of a planned run, as a job of its own."
        by_name[stage] = Template(about, step=stage)
    return by_name


def find_template(name: str) -> Template:
    if name not in templates():
        raise unknown("template", name, templates())
    return templates()[name]


def _request_for_run(step: str, slurm: Slurm, run: Run, site: Site) -> JobRequest:
    """Return what a stage's script asks of Slurm, sized for the work that a run has planned."""
    usual = usual_request(step, slurm)
    stages = by_job(run.stages).get(step)
    if not stages:
        return usual
    request = request_for(stages, slurm, site)
    if not stages[0].is_main:
        return request
    request = replace(request, gres=usual.gres)
    if slurm.mem:
        return request
    # The main array's elements also do whatever the stages before it have left.
    per_cpu = max(stage.resources().megabytes for stage in run.stages if stage.is_array)
    limit = site.limits(request.partition).megabytes
    return replace(request, megabytes=min(1024 + per_cpu * request.cpus, limit))


def _request(template: Template, slurm: Slurm, run: Run | None, site: Site | None) -> JobRequest:
    """Return what a template's script asks of Slurm."""
    if run and site:
        request = _request_for_run(template.step, slurm, run, site)
    else:
        request = usual_request(template.step, slurm)
    if template.command == "fetch":
        request = replace(request, cpus=1, megabytes=2048, gres=None)
    if template.gpu and not gpu_gres(request.gres):
        request = replace(request, gres=joined_gres(request.gres, "gpu:1"))
    return request


def _start_mark(folder: str, step: str) -> list[str]:
    """Return the shell lines that leave a job's mark in the run's folder, for `Run.attempts`."""
    return [
        f"prepkit_run={folder}",
        "# So that `prepkit status` finds this job's log even if a line below fails.",
        "element=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}",
        f'printf \'%s\\n\' {step} "${{SLURM_ARRAY_TASK_COUNT:-1}}" "$SLURM_JOB_NAME" \\',
        '    "$(readlink /proc/$$/fd/2)" >"$prepkit_run/logs/${element:-$SLURM_JOB_ID}'
        f'{START_MARK}" || true',
        "",
    ]


def _prepkit_program(template: Template, slurm: Slurm, run: Run | None) -> str:
    """Return the shell text that starts prepkit in a stage's script."""
    if template.python and not slurm.python:
        return f"{template.python} -P -m prepkit"
    # A script for one run uses this very Python, unless it sets up another itself.
    if slurm.python or (run and not template.setup):
        return shlex.join([*script.python_of(slurm), "-P", "-m", "prepkit"])
    return "prepkit"


def render(name: str, slurm: Slurm, run: Run | None = None, site: Site | None = None) -> str:
    """Return the text of a template's sbatch script.

    With `run`, the script is for that run and this Python, and takes no argument.
    """
    template = find_template(name)
    if template.launcher:  # on the GPUs' partition, with the array's CPUs and memory
        slurm = replace(slurm, partition=slurm.check_partition or slurm.partition)
    request = _request(template, slurm, run, site)
    first_lines = ["set -eo pipefail", ""]
    job_name = f"prepkit-{template.command or template.step}"
    options: Directives = {}
    if template.launcher:
        job_name = name
        options = {"nodes": 1, "ntasks-per-node": 1}
        command = template.launcher
    elif template.command:
        command = f'prepkit {template.command} "$@"'
    else:
        is_array = kind_of(template.step).is_array
        options = script.step_options(request, slurm, is_array=is_array, to="B:")
        program = _prepkit_program(template, slurm, run)
        folder = shlex.quote(str(run.folder)) if run else _RUN_ARGUMENT
        first_lines += _start_mark(folder, template.step)
        command = f'{program} work "$prepkit_run" {template.step}'
        if run and "comment" not in directives(request, slurm):  # how status finds it in squeue
            options["comment"] = str(run.folder)
    usage = f"  sbatch {name}.sbatch"
    if not run:
        usage += f" {template.example}"
    return script.render(
        job_name,
        request,
        slurm,
        f"exec {command}",
        options,
        about=[*template.about.splitlines(), usage],
        first=[*first_lines, *template.setup],
    )
