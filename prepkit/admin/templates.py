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
from prepkit.launch.slurm.requests import (
    Directives,
    Request,
    Site,
    by_job,
    directives,
    gpu_gres,
    joined_gres,
    kind_of,
    request_for,
    usual_request,
)
from prepkit.stages import STAGES

_RUN_ARGUMENT = '"${1:?give the run folder that prepkit plan printed}"'


class Template(Struct, frozen=True, forbid_unknown_fields=True):
    about: str
    step: str = EVERY_STAGE
    command: str | None = None  # a command that takes the script's arguments, in place of a step
    launcher: str | None = None  # a whole shell command that takes the script's arguments
    example: str = '"$(prepkit plan --all --save-dir "$SCRATCH/prepared")"'
    gpu: bool = False
    setup: list[str] = []
    python: str | None = None  # shell text that starts it, where the profile names none


@cache
def templates() -> dict[str, Template]:
    text = resources.files(__package__).joinpath("templates.toml").read_bytes()
    written = msgspec.toml.decode(text, type=dict[str, Template])
    plain = STAGES.keys() - {template.step for template in written.values()}
    about = "The {} stage of a planned run, as a job of its own.".format
    return written | {name: Template(about(name), name) for name in sorted(plain)}


def find_template(name: str) -> Template:
    if name not in templates():
        raise unknown("template", name, templates())
    return templates()[name]


def _request(template: Template, slurm: Slurm, run: Run | None, site: Site | None) -> Request:
    request = usual_request(template.step, slurm)
    if run and site and (stages := by_job(run.stages).get(template.step)):
        request = request_for(stages, slurm, site)
        if stages[0].is_main:
            request = replace(request, gres=usual_request(template.step, slurm).gres)
        # Its elements also do whatever the stages before it have left.
        megabytes = max(stage.resources().megabytes for stage in run.stages if stage.is_array)
        if stages[0].is_main and not slurm.mem:
            most = site.limits(request.partition).megabytes
            request = replace(request, megabytes=min(1024 + megabytes * request.cpus, most))
    if template.command == "fetch":
        request = replace(request, cpus=1, megabytes=2048, gres=None)
    if template.gpu and not gpu_gres(request.gres):
        request = replace(request, gres=joined_gres(request.gres, "gpu:1"))
    return request


def _start_mark(folder: str, step: str) -> list[str]:
    """`Run.attempts` reads it."""
    return [
        f"prepkit_run={folder}",
        "# So that `prepkit status` finds this job's log even if a line below fails.",
        "element=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}",
        f'printf \'%s\\n\' {step} "${{SLURM_ARRAY_TASK_COUNT:-1}}" "$SLURM_JOB_NAME" \\',
        '    "$(readlink /proc/$$/fd/2)" >"$prepkit_run/logs/${element:-$SLURM_JOB_ID}'
        f'{START_MARK}" || true',
        "",
    ]


def render(name: str, slurm: Slurm, run: Run | None = None, site: Site | None = None) -> str:
    """With `run`, the script is for that run and this Python, and takes no argument."""
    template = find_template(name)
    if template.launcher:  # on the GPUs' partition, with the array's CPUs and memory
        slurm = replace(slurm, partition=slurm.check_partition or slurm.partition)
    request = _request(template, slurm, run, site)
    first = ["set -eo pipefail", ""]
    job_name, options = f"prepkit-{template.command or template.step}", Directives()
    if template.launcher:
        job_name, options, command = name, {"nodes": 1, "ntasks-per-node": 1}, template.launcher
    elif template.command:
        command = f'prepkit {template.command} "$@"'
    else:
        is_array = kind_of(template.step).is_array
        options = script.step_options(request, slurm, is_array=is_array, to="B:")
        is_pinned = run and not template.setup
        program = "prepkit"
        if template.python and not slurm.python:
            program = f"{template.python} -P -m prepkit"
        elif is_pinned or slurm.python:
            program = shlex.join([*script.python_of(slurm), "-P", "-m", "prepkit"])
        folder = shlex.quote(str(run.folder)) if run else _RUN_ARGUMENT
        first += _start_mark(folder, template.step)
        command = f'{program} work "$prepkit_run" {template.step}'
        if run and "comment" not in directives(request, slurm):  # how status finds it in squeue
            options["comment"] = str(run.folder)
    usage = f"  sbatch {name}.sbatch{'' if run else f' {template.example}'}"
    about, first = [*template.about.splitlines(), usage], [*first, *template.setup]
    command = f"exec {command}"
    return script.render(job_name, request, slurm, command, options, about=about, first=first)
