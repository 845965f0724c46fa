"""`prepkit report`: one HTML file, with no script and nothing to fetch."""

from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from prepkit.errors import printable
from prepkit.review.durations import duration
from prepkit.review.facts import PADDINGS, cut_off_effect
from prepkit.review.report.mixtures import MixtureForecast
from prepkit.review.report.outputs import MAX_DETAILED, survey
from prepkit.review.report.times import timings_of
from prepkit.store.commit import new_file
from prepkit.store.paths import OutputDir


def _as_text(value: object) -> object:
    """Control characters are shown, as on a terminal. Jinja escapes the markup."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def is_report(path: Path) -> bool:
    """Return whether a file may be written over: it is a report, or is empty."""
    with path.open("rb") as file:
        start = file.read(4096)
    return not start or b": a prepkit report</title>" in start


def write_report(
    to: Path, title: str, outputs: list[OutputDir], mixtures: list[MixtureForecast]
) -> None:
    pages = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        finalize=_as_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"n": "{:,.0f}".format, "share": "{:.1%}".format, "duration": duration}
    found = survey(outputs)
    page = pages.get_template("page.html").render(
        title=title,
        made=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC by prepkit {version('prepkit')}",
        survey=found,
        mixtures=mixtures,
        timings=timings_of(outputs),
        most_detailed=MAX_DETAILED,
        paddings=PADDINGS,
        cut_off_effect=cut_off_effect,
    )
    with new_file(to) as draft:
        draft.write_text(page, encoding="utf-8")
