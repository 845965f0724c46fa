"""prepkit doctor"""

from prepkit.cli.start import Where
from prepkit.cli.terminal import line, show
from prepkit.plan.job import Job, Slurm
from prepkit.store.paths import SaveDir

_STYLES = {"ok": "green", "note": "yellow", "problem": "bold red"}
_PLACES = {"here": "On this machine", "slurm": "Slurm", "job": "In a job"}


def doctor(*, save_dir: str | None = None, slurm: Where = None, wait: float = 300) -> int:
    """Probe this machine and a short real job. The exit status is 1 if there is a problem.

    Example: prepkit doctor --partition gpu --save-dir /scratch/prepared

    Args:
        save_dir: The save folder to try. Default: ./prepared_benchmark_data.
        wait: Seconds to wait for the job. Default: 300.
    """
    from prepkit.launch.doctor import examine
    from prepkit.plan.profile import with_profile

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
