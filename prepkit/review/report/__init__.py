"""`prepkit report`: one HTML file, with no script and nothing to fetch."""

from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from prepkit.errors import counted, printable
from prepkit.review.durations import duration
from prepkit.review.facts import PADDINGS, cut_off_effect
from prepkit.review.report.mixtures import MixtureForecast
from prepkit.review.report.outputs import MAX_DETAILED, report_contents
from prepkit.review.report.times import timings_of
from prepkit.store.commit import new_file
from prepkit.store.paths import OutputDir


def _as_text(value: object) -> object:
    """Escape the control characters in a value for the page. Jinja escapes the markup itself."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value)
    return value


def is_report(path: Path) -> bool:
    """Return whether a file may be written over: it is a report, or is empty."""
    with path.open("rb") as file:
        start = file.read(4096)
    return not start or b": a prepkit report</title>" in start


def write_report(
    to: Path, title: str, outputs: list[OutputDir], mixtures: list[MixtureForecast]
) -> None:
    """Write the report on these outputs and mixtures to the file `to`."""
    jinja = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        finalize=_as_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    jinja.filters |= {
        "n": "{:,.0f}".format,
        "share": "{:.1%}".format,
        "duration": duration,
        "counted": counted,
    }
    page = jinja.get_template("page.html").render(
        title=title,
        written=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC by prepkit {version('prepkit')}",
        contents=report_contents(outputs),
        mixtures=mixtures,
        timings=timings_of(outputs),
        max_detailed=MAX_DETAILED,
        paddings=PADDINGS,
        cut_off_effect=cut_off_effect,
    )
    with new_file(to) as draft:
        draft.write_text(page, encoding="utf-8")
