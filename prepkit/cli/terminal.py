"""Printing. Users' text is escaped and never read as markup."""

import logging
import sys
from collections.abc import Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from prepkit.errors import printable

Cell = str | tuple[str, str]  # text, or text and its style


def say(text: str = "") -> None:
    print(printable(text), flush=True)


def warn(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


class Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn(("Warning: " if record.levelno == logging.WARNING else "") + self.format(record))


def table(rows: Sequence[Sequence[Cell]]) -> None:
    """Aligned columns under a header. Nothing is wrapped or cut, so it can be piped."""
    styled = [[(cell, "") if isinstance(cell, str) else cell for cell in row] for row in rows]
    cells = [[Text(printable(text), style) for text, style in row] for row in styled]
    widths = [max(cell_len(cell.plain) for cell in column) for column in zip(*cells, strict=True)]
    console = Console(soft_wrap=True)
    for number, row in enumerate(cells):
        for cell, width in zip(row[:-1], widths, strict=False):
            cell.pad_right(width - cell_len(cell.plain))
        line = Text("  ").join(row)
        line.rstrip()
        console.print(line, style="bold" if number == 0 else None)
