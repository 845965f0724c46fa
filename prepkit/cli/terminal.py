"""Printing. Users' text is escaped and never read as markup."""

import logging
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

from prepkit.errors import printable, without_secrets

INTERRUPTED = 130  # the exit status after Ctrl-C
Cell = str | tuple[str, str]  # text, or text and its style


def say(text: str = "") -> None:
    print(printable(text), flush=True)


def warn(text: str) -> None:
    print(printable(without_secrets(text)), file=sys.stderr, flush=True)


class StderrHandler(logging.Handler):
    """Prints log records for the user, with no time stamp and no secrets."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        warn(prefix + self.format(record))


def first_few(names: Sequence[str], count: int) -> str:
    """Return the start of a list as text, such as "a, b and 5 more"."""
    text = ", ".join(names[:count])
    if len(names) > count:
        text += f" and {len(names) - count} more"
    return text


def line(*cells: Cell) -> Text:
    styled = ((cell, "") if isinstance(cell, str) else cell for cell in cells)
    return Text.assemble(*((printable(text), style) for text, style in styled))


def columns(rows: Sequence[Sequence[Cell]]) -> list[Text]:
    """Return rows as lines with aligned columns. The first row is the header."""
    cells = [list(map(line, row)) for row in rows]
    widths = [max(cell.cell_len for cell in column) for column in zip(*cells, strict=True)]
    for row in cells:
        for cell, width in zip(row, widths, strict=True):
            cell.pad_right(width - cell.cell_len)
    lines = [Text("  ").join(row) for row in cells]
    for joined in lines:
        joined.rstrip()
    lines[0].stylize("bold")
    return lines


def show(lines: Iterable[Text], *, stderr: bool = False) -> None:
    """Print lines whole and unwrapped, so that they can be piped and commands can be copied."""
    console = Console(soft_wrap=True, stderr=stderr)
    for text in lines:
        console.print(text)


def table(rows: Sequence[Sequence[Cell]]) -> None:
    show(columns(rows))
