"""prepkit list, fetch, clean and doctor; and sbatch, plan and work, for plain sbatch scripts."""

import logging
import os
import re
import shlex
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

from prepkit.admin.clean import Leftover, find_leftovers, last_run_number, removable, remove_all
from prepkit.admin.exported_files import find_exported, remove_exported
from prepkit.admin.fetch import fetch as fetch_into
from prepkit.admin.templates import find_template, render
from prepkit.cli.start import What, Where, show_refused
from prepkit.cli.terminal import line, say, show, table, warn
from prepkit.errors import InputError, unknown, without_secrets
from prepkit.job.choices import catalogue
from prepkit.job.job_file import combine, naming, with_profile
from prepkit.job.options import Job, Slurm
from prepkit.job.urls import refuse_urls
from prepkit.launch.run import EVERY_STAGE, Run
from prepkit.launch.slurm import scheduler
from prepkit.launch.slurm.requests import check_options, kind_of
from prepkit.launch.start import PlannedJob, plan_job
from prepkit.launch.steps import element_id, perform
from prepkit.launch.worker import logging_to
from prepkit.recipes import OFFERED
from prepkit.store.network import make_folder
from prepkit.store.paths import SaveDir
from prepkit.tokenize.aliases import ALIASES, DEFAULT_FOR_ALL

_DAYS = {"": 1, "d": 1, "h": 1 / 24, "m": 1 / 1440, "s": 1 / 86400}


def _show_leftovers(heading: str, leftovers: list[Leftover]) -> None:
    sizes = Counter[str]()
    inodes = Counter[str]()
    for leftover in leftovers:
        sizes[leftover.kind] += leftover.size
        inodes[leftover.kind] += leftover.inodes
    counts = Counter(leftover.kind for leftover in leftovers)
    rows = [(kind, str(n), f"{sizes[kind]:,}", f"{inodes[kind]:,}") for kind, n in counts.items()]
    if rows:
        table([(heading, "count", "bytes", "inodes"), *rows])


def clean(
    *,
    save_dir: str | None = None,
    older_than: str = "14",
    versions: bool = False,
    exports: bool = False,
    dry_run: bool = False,
) -> int:
    """Remove prepkit's own unused parts, dead temporary folders and old logs.

    Example: prepkit clean --dry-run --older-than 7

    Args:
        save_dir: The save folder. Default: ./prepared_benchmark_data.
        older_than: Days (or 12h, 30m) since a part or run was in use. Default: 14.
        versions: Also remove outputs' earlier versions, which a training run may be reading.
        exports: Also remove outputs' .pt, Parquet and Megatron files, which can be made again.
        dry_run: Report, and remove nothing.
    """

    age, root = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([dhms]?)", older_than), SaveDir.at(save_dir)
    if not age:
        raise InputError(f"--older-than takes days, or a time such as 12h, not {older_than!r}.")
    if not root.private.is_dir():
        raise InputError(f"{root.root} is not a save folder of prepkit's. Give its --save-dir.")
    last_run = last_run_number(root)
    leftovers = find_leftovers(root, float(age[1]) * _DAYS[age[2]])
    chosen = removable(leftovers, versions=versions)
    done, deferred = (chosen, 0) if dry_run else remove_all(root, chosen, last_run)
    refused = len(chosen) - len(done) - deferred
    exported = find_exported(root)
    if exports:
        done = [*done, *(exported if dry_run else remove_exported(root, exported))]
    _show_leftovers("", done)
    size, inodes = sum(item.size for item in done), sum(item.inodes for item in done)
    say(f"{'Would remove' if dry_run else 'Removed'} {size:,} bytes and {inodes:,} inodes.")
    if kept := sorted({item for item in leftovers if item.is_of_version} - set(chosen)):
        _show_leftovers("kept", kept)
        say("Once no run trains on these, `clean --versions` removes those past --older-than.")
    if left := sorted(set(exported) - set(done)):
        _show_leftovers("can be made again", left)
        if exports:
            say("These stay, as their outputs are in use by a run, damaged, or another user's.")
        else:
            say("`clean --exports` removes these, and an output's own command makes them again.")
    if deferred:
        say(f"{deferred:,} item(s) stay, as a run that is starting may need them. Clean again.")
    if refused:
        warn(f"{refused} item(s) belong to another user, and could not be removed.")
    return int(bool(refused))


_STYLES = {"ok": "green", "note": "yellow", "problem": "bold red"}
_PLACES = {
    "here": "On this machine",
    "slurm": "Slurm",
    "job": "In a job",
    "check": "In a job in the check's partition",
}


def doctor(*, save_dir: str | None = None, slurm: Where = None, wait: float = 300) -> int:
    """Probe this machine and a short real job. The exit status is 1 if there is a problem.

    Example: prepkit doctor --partition gpu --save-dir /scratch/prepared

    Args:
        save_dir: The save folder to try. Default: ./prepared_benchmark_data.
        wait: Seconds to wait for the job. Default: 300.
    """
    from prepkit.admin.doctor import examine

    settings = with_profile(Job(), slurm or Slurm())[1]
    places, problems = set[str](), 0
    for place, finding in examine(SaveDir.at(save_dir), settings, wait):
        heading = [] if place in places else [line((_PLACES[place], "bold"))]
        level = (f"  {finding.level:8}", _STYLES[finding.level])
        remedy = [line(" " * 10, finding.remedy)] if finding.remedy else []
        show([*heading, line(level, f"{finding.topic}: {finding.text}"), *remedy])
        places.add(place)
        problems += finding.level == "problem"
    return int(problems > 0)


def _planned(job: Job, slurm: Slurm, job_file: Path | None) -> PlannedJob:
    """Whatever a --map function's own programs print goes to stderr: scripts read our stdout."""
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
    what: What = None,
    slurm: Where = None,
) -> int:
    """Print a script for plain sbatch, filled from the site profile.

    Given what to prepare, it plans that run, and the script needs no argument.

    Example: prepkit sbatch --all --partition cpu > prepare.sbatch

    Args:
        job_file: A TOML job file. Flags beat it.
        template: cpu-array, gpu-array, modules, conda, cut, curate, seal, verify, gpu-check,
            fetch, single-node or train.
    """

    job, asked = combine(job_file, what or Job(), slurm or Slurm())
    settings, step = with_profile(job, asked)[1], find_template(template).step
    with naming(job_file, settings):
        check_options(settings, "")
    for text in (*(settings.setup or []), *(settings.sbatch or [])):
        if without_secrets(text) != text:
            raise InputError(
                "A --setup or --sbatch value seems to hold a secret, and this script is printed "
                "for anyone to read. Export the secret in your shell: sbatch passes it on."
            )
    if replace(job, save_dir=None) == Job():
        print(render(template, settings), end="")
        return 0
    if step == EVERY_STAGE or not kind_of(step).is_main:
        raise InputError(f"The {template} script takes its work as arguments: see its first lines.")
    planned = _planned(job, asked, job_file)
    print(render(template, settings, planned.hand_over(), planned.site), end="")
    return show_refused(planned.plan)


def plan(job_file: Path | None = None, /, *, what: What = None) -> int:
    """Plan a run for the scripts of `prepkit sbatch`, and print its folder.

    Example: prepkit plan --all --save-dir /scratch/prepared

    Args:
        job_file: A TOML job file. Flags beat it.
    """

    planned = _planned(*combine(job_file, what or Job(), Slurm()), job_file)
    print(planned.hand_over().folder)
    return show_refused(planned.plan)


def work(run: Path, step: str, /) -> int:
    """Do a step of a planned run, inside a Slurm job. The scripts of `prepkit sbatch` call it.

    Example: prepkit work "$RUN" tokenize

    Args:
        run: The folder that `prepkit plan` printed.
        step: The stage to do, such as tokenize. The elements of an array share it.
    """

    found = Run(run.resolve())
    if not found.exists():
        raise InputError(f"{run} is not a run's folder. Get one from `prepkit plan`.")
    if step not in found.plan.stages:
        raise unknown("stage", step, found.plan.stages)
    handlers: list[logging.Handler] = [logging.StreamHandler(sys.stdout)]
    with found.ignoring_write_errors():
        make_folder(found.logs)
        handlers.append(logging.FileHandler(found.log(element_id())))
    with logging_to(*handlers):
        return perform(found, step)


def list_() -> None:
    """Show the tasks, the tokenizer aliases and the recipes.

    Example: prepkit list
    """

    tasks = [(name, t.output, str(t.seq_len), t.summary) for name, t in catalogue().items()]
    table([("task", "output", "seq-len", "what it is"), *tasks])
    say()
    models = [
        (name, alias.repo, alias.family, "yes" if name in DEFAULT_FOR_ALL else "")
        for name, alias in ALIASES.items()
    ]
    table([("model", "tokenizer", "family", "in --all"), *models])
    say()
    recipes = [(name, str(kind.default_seq_len), kind.summary) for name, kind in OFFERED.items()]
    table([("recipe", "seq-len", "what it trains"), *recipes])


def fetch(
    *,
    data_root: str | None = None,
    all: bool = False,
    tasks: list[str] | None = None,
    models: list[str] | None = None,
    tokenizer: str | None = None,
    c4_shards: int | None = None,
) -> None:
    """Download tasks and tokenizers into a mirror, for use with no network.

    Example: prepkit fetch --all --data-root /shared/mirror

    Args:
        data_root: The mirror to make or complete. Default: $PREPKIT_DATA_ROOT.
        all: Every task, by default with bert, roberta, t5 and gpt2.
        tasks: Tasks from `prepkit list`, as A,B. Default: sst2,mrpc,qnli.
        models: Aliases or Hub names, as A,B, or "all". Default: bert.
        tokenizer: One alias or Hub name.
        c4_shards: Shards of each split of C4. Default: 1.
    """

    root = with_profile(Job(data_root=data_root), Slurm())[0].data_root
    if not root:
        raise InputError("Say where the mirror goes: --data-root FOLDER.")
    job = Job(all=all, tasks=tasks, models=models, tokenizer=tokenizer, c4_shards=c4_shards)
    refuse_urls(replace(job, data_root=root))
    mirror = Path(root).expanduser().resolve()
    say(f"The mirror holds {', '.join(fetch_into(job, mirror))}.")
    say(f"Use it with --data-root {shlex.quote(str(mirror))}")
