"""What a path on the command line stands for: an output, a folder of outputs, or a job file's."""

from pathlib import Path
from typing import Any

from prepkit.declarations import flag
from prepkit.errors import InputError
from prepkit.store.paths import OutputDir, SaveDir
from prepkit.training import mix_table, model_folders


def _outputs_inside(folder: Path) -> list[OutputDir]:
    """Return the outputs under a folder. An output itself has none."""
    return [] if OutputDir(folder).manifest.exists() else SaveDir(folder).outputs()


def _outputs_of_job(job_file: Path, save_dir: str | None) -> list[OutputDir]:
    """Return the outputs of a job's mixture, or else all that its tokenizers have."""
    folders = model_folders(job_file, save_dir)
    mixed_names = mix_table(job_file).names
    if mixed_names:
        outputs = [OutputDir(folder / name) for folder in folders for name in mixed_names]
    else:
        outputs = [output for folder in folders for output in _outputs_inside(folder)]
    if not any(output.manifest.exists() for output in outputs):
        raise InputError(
            f"{job_file} has no sealed output in {folders[0].parent}. Run it first, or give the "
            "--save-dir that it was run with."
        )
    return outputs


def targets_of(paths: list[Path] | None, save_dir: str | None) -> list[Path]:
    """Return a command's paths as absolute ones. With none, the target is the save folder."""
    if save_dir and paths and not any(path.is_file() for path in paths):
        raise InputError("--save-dir goes with a job file, or with no path. Leave it out.")
    return [path.expanduser().resolve() for path in paths or [SaveDir.at(save_dir).root]]


def outputs_of(targets: list[Path], save_dir: str | None) -> list[OutputDir]:
    """Return the outputs that some outputs, folders and job files stand for, each once."""
    outputs = []
    for target in targets:
        if target.is_file():
            outputs += _outputs_of_job(target, save_dir)
        else:
            outputs += _outputs_inside(target) or [OutputDir(target)]
    return list(dict.fromkeys(outputs))


def for_job_file(target: Path, **options: str | None) -> dict[str, Any]:
    """Return options that only a job file takes, or refuse them if the target is not one."""
    for name, value in options.items():
        if value and not target.is_file():
            raise InputError(f"{flag(name)} goes with a job file, and {target} is not one.")
    return options
