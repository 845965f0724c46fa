"""What a path on the command line stands for: an output, a folder of outputs, or a job file's."""

from pathlib import Path
from typing import Any

from prepkit.declarations import flag
from prepkit.errors import InputError
from prepkit.store.paths import OutputDir, SaveDir
from prepkit.training import mix_table, model_folders


def _inside(folder: Path) -> list[OutputDir]:
    return [] if OutputDir(folder).manifest.exists() else SaveDir(folder).outputs()


def _of_job(job_file: Path, save_dir: str | None) -> list[OutputDir]:
    """Those of its mixture, or else all that its tokenizers have in its save folder."""
    models, table = model_folders(job_file, save_dir), mix_table(job_file)
    found = [
        output
        for model in models
        for output in (
            [OutputDir(model / name) for name in table.names] if table.names else _inside(model)
        )
    ]
    if not any(output.manifest.exists() for output in found):
        raise InputError(
            f"{job_file} has no sealed output in {models[0].parent}. Run it first, or give the "
            "--save-dir that it was run with."
        )
    return found


def targets_of(paths: list[Path] | None, save_dir: str | None) -> list[Path]:
    if save_dir and paths and not any(path.is_file() for path in paths):
        raise InputError("--save-dir goes with a job file, or with no path. Leave it out.")
    return [path.expanduser().resolve() for path in paths or [SaveDir.at(save_dir).root]]


def outputs_of(targets: list[Path], save_dir: str | None) -> list[OutputDir]:
    found = (
        _of_job(path, save_dir) if path.is_file() else _inside(path) or [OutputDir(path)]
        for path in targets
    )
    return list(dict.fromkeys(output for own in found for output in own))


def for_job_file(target: Path, **options: str | None) -> dict[str, Any]:
    for name in (name for name, value in options.items() if value and not target.is_file()):
        raise InputError(f"{flag(name)} goes with a job file, and {target} is none.")
    return options
