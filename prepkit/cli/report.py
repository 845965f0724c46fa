"""prepkit report"""

from pathlib import Path

from prepkit.cli.targets import outputs_of, targets_of
from prepkit.cli.terminal import first_few, say
from prepkit.errors import InputError, require_at_least
from prepkit.review.report import is_report, write_report
from prepkit.review.report.mixtures import forecast_mixture
from prepkit.store.paths import require_local
from prepkit.training import mix_table, model_folders


def report(
    outputs: list[Path] | None = None,
    /,
    *,
    to: Path = Path("report.html"),
    save_dir: str | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
) -> None:
    """Write one HTML page on outputs, with plots and examples. It opens with no network.

    Example: prepkit report prepared_benchmark_data --to report.html

    Args:
        outputs: Outputs, save folders or job files. Default: the whole save folder.
        to: The file to write. Default: report.html.
        save_dir: The save folder, also of a job file. Default: ./prepared_benchmark_data.
        steps: For a job file's mixture: the training steps. Default: to its end, or about a pass.
        batch_size: For a mixture: the rows in a step of all ranks. Default: its own, or 32.
    """

    require_at_least(1, **{"--steps": steps, "--batch-size": batch_size})
    require_local("--to", to)
    to = to.expanduser()
    if to.suffix.lower() not in (".html", ".htm") or to.is_dir():
        raise InputError("--to takes the name of an HTML file, such as report.html.")
    if to.exists() and not is_report(to):
        raise InputError(f"{to} exists, and is not a prepkit report. Choose another --to.")
    targets = targets_of(outputs, save_dir)
    folders = outputs_of(targets, save_dir)
    mixtures = []
    for job_file in filter(Path.is_file, targets):
        table = mix_table(job_file)
        if table.names:
            for model_folder in model_folders(job_file, save_dir):
                mixtures.append(forecast_mixture(table, model_folder, steps, batch_size))
    if (steps or batch_size) and not mixtures:
        raise InputError("--steps and --batch-size go with a job file that has a [mix] table.")
    title = first_few([target.name for target in targets], 1)
    write_report(to, title, folders, mixtures)
    say(f"Wrote the report, to open in a browser: {to}")
