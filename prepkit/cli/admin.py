"""prepkit list, fetch, clean and doctor"""

import re
import shlex
from collections import Counter
from dataclasses import replace
from pathlib import Path

from prepkit.admin.clean import Leftover, find_leftovers, last_run_number, removable, remove_all
from prepkit.admin.exported_files import find_exported, remove_exported
from prepkit.admin.fetch import fetch as fetch_into
from prepkit.cli.start import SlurmFlags
from prepkit.cli.terminal import line, say, show, table, warn
from prepkit.errors import InputError, counted
from prepkit.job.choices import catalogue
from prepkit.job.job_file import with_profile
from prepkit.job.options import Job, Slurm
from prepkit.job.urls import refuse_urls
from prepkit.recipes import OFFERED
from prepkit.store.paths import SaveDir
from prepkit.tokenize.aliases import ALIASES, DEFAULT_FOR_ALL

_DAYS_PER_UNIT = {"": 1, "d": 1, "h": 1 / 24, "m": 1 / 1440, "s": 1 / 86400}
_LEVEL_STYLES = {"ok": "green", "note": "yellow", "problem": "bold red"}
_DOCTOR_HEADINGS = {
    "here": "On this machine",
    "slurm": "Slurm",
    "job": "In a job",
    "check": "In a job in the check's partition",
}


def _parse_days(text: str) -> float:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([dhms]?)", text)
    if not match:
        raise InputError(f"--older-than takes days, or a time such as 12h, not {text!r}.")
    number, unit = match.groups()
    return float(number) * _DAYS_PER_UNIT[unit]


def _show_leftovers(heading: str, leftovers: list[Leftover]) -> None:
    """Show a table of leftovers, added up by their kinds."""
    sizes = Counter[str]()
    inodes = Counter[str]()
    for leftover in leftovers:
        sizes[leftover.kind] += leftover.size
        inodes[leftover.kind] += leftover.inodes
    counts = Counter(leftover.kind for leftover in leftovers)
    rows = [(kind, str(counts[kind]), f"{sizes[kind]:,}", f"{inodes[kind]:,}") for kind in counts]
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

    days = _parse_days(older_than)
    folder = SaveDir.at(save_dir)
    if not folder.private.is_dir():
        raise InputError(f"{folder.root} is not a save folder of prepkit's. Give its --save-dir.")
    last_run = last_run_number(folder)
    leftovers = find_leftovers(folder, days)
    to_remove = removable(leftovers, versions=versions)
    removed, deferred = (to_remove, 0) if dry_run else remove_all(folder, to_remove, last_run)
    refused = len(to_remove) - len(removed) - deferred
    exported = find_exported(folder)
    if exports:
        removed_exports = exported if dry_run else remove_exported(folder, exported)
        removed = [*removed, *removed_exports]

    _show_leftovers("", removed)
    size = counted(sum(item.size for item in removed), "byte")
    inodes = counted(sum(item.inodes for item in removed), "inode")
    say(f"{'Would remove' if dry_run else 'Removed'} {size} and {inodes}.")
    if kept_versions := sorted({item for item in leftovers if item.is_of_version} - set(to_remove)):
        _show_leftovers("kept", kept_versions)
        say("Once no run trains on these, `clean --versions` removes those past --older-than.")
    if kept_exports := sorted(set(exported) - set(removed)):
        _show_leftovers("can be made again", kept_exports)
        if exports:
            say("These stay, as their outputs are in use by a run, damaged, or another user's.")
        else:
            say("`clean --exports` removes these, and an output's own command makes them again.")
    if deferred:
        items_stay = counted(deferred, "item stays", "items stay")
        say(f"{items_stay}, as a run is starting. Clean again later.")
    if refused:
        items_belong = counted(refused, "item belongs", "items belong")
        warn(f"{items_belong} to another user, and could not be removed.")
    return 1 if refused else 0


def doctor(*, save_dir: str | None = None, slurm: SlurmFlags = None, wait: float = 300) -> int:
    """Probe this machine and a short real job. The exit status is 1 if there is a problem.

    Example: prepkit doctor --partition gpu --save-dir /scratch/prepared

    Args:
        save_dir: The save folder to try. Default: ./prepared_benchmark_data.
        wait: Seconds to wait for the job. Default: 300.
    """
    from prepkit.admin.doctor import examine

    _, settings = with_profile(Job(), slurm or Slurm())
    sections_shown = set[str]()
    has_problem = False
    for section, finding in examine(SaveDir.at(save_dir), settings, wait):
        if section not in sections_shown:
            sections_shown.add(section)
            show([line((_DOCTOR_HEADINGS[section], "bold"))])
        level = (f"  {finding.level:8}", _LEVEL_STYLES[finding.level])
        show([line(level, f"{finding.topic}: {finding.text}")])
        if finding.remedy:
            show([line(" " * 10, finding.remedy)])
        if finding.level == "problem":
            has_problem = True
    return 1 if has_problem else 0


def list_() -> None:
    """Show the tasks, the tokenizer aliases and the recipes.

    Example: prepkit list
    """

    tasks = [
        (name, task.output, str(task.seq_len), task.summary) for name, task in catalogue().items()
    ]
    table([("task", "output", "seq-len", "what it is"), *tasks])
    say()
    models = [
        (name, alias.repo, alias.family, "yes" if name in DEFAULT_FOR_ALL else "")
        for name, alias in ALIASES.items()
    ]
    table([("model", "tokenizer", "family", "in --all"), *models])
    say()
    recipes = [
        (name, str(kind.default_seq_len) if kind.needs_tokenizer else "", kind.summary)
        for name, kind in OFFERED.items()
    ]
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

    defaults, _ = with_profile(Job(data_root=data_root), Slurm())
    root = defaults.data_root
    if not root:
        raise InputError("Say where the mirror goes: --data-root FOLDER.")
    job = Job(all=all, tasks=tasks, models=models, tokenizer=tokenizer, c4_shards=c4_shards)
    refuse_urls(replace(job, data_root=root))
    mirror = Path(root).expanduser().resolve()
    fetched = fetch_into(job, mirror)
    say(f"The mirror holds {', '.join(fetched)}.")
    say(f"Use it with --data-root {shlex.quote(str(mirror))}")
