"""WikiText, whose rows are lines and whose documents are articles."""

import mmap
import re
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import cast

from prepkit.sources.formats.tables import open_parquet, read_parquet, row_groups
from prepkit.sources.records import Fields, File, Piece, Record, SizedSlice, Slice
from prepkit.sources.storage.streams import open_raw

_TITLE = re.compile(r" = [^=].* = \n")
_START_IN_FILE = re.compile(rb"\n ?\r?\n = [^=\n].* = \r?\n ?\r?\n")


def _text(record: Record) -> str:
    return cast(Fields, record.payload).get("text") or ""


def _mark_starts(lines: Iterable[Record]) -> Iterator[tuple[Record, bool]]:
    """Yield each line, and whether it is the blank one before a title, where an article starts.

    A title stands between blank lines: formulas and table legends also look like ` = x = `.
    """
    window: list[Record | None] = []
    for line in chain(lines, [None, None]):
        window.append(line)
        if len(window) == 3:
            first = window.pop(0)
            title, after = (_text(record) if record else "" for record in window)
            if first:
                is_between_blanks = not _text(first) and not after
                yield first, is_between_blanks and bool(_TITLE.fullmatch(title))


def join_articles(lines: Iterable[Record]) -> Iterator[Record]:
    """Yield a record for each article of some lines. A bad line is passed on by itself."""
    article: list[Record] = []

    def joined() -> Record:
        return Record({"text": "".join(map(_text, article))}, article[0].origin, article[0].number)

    for line, starts in _mark_starts(lines):
        if "text" not in line.payload:
            yield line
            continue
        if starts and any(map(_text, article)):
            yield joined()
            article = []
        article.append(line)
    if article:
        yield joined()


def _spans(file: File, slice_bytes: int) -> list[tuple[int, int]]:
    """Return byte ranges of a `.raw` file that start at an article, without reading it all."""
    starts = [0]
    if file.size > slice_bytes:
        with open_raw(file) as raw, mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as text:
            while match := _START_IN_FILE.search(text, starts[-1] + slice_bytes):
                starts.append(match.start() + 1)
    return list(pairwise([*starts, file.size]))


def _row_runs(files: list[File], slice_bytes: int) -> list[tuple[tuple[Piece, ...], int]]:
    """Return the pieces and the size of each slice of Parquet files.

    Every slice starts at an article, so one may run on into the next file.
    """
    slices: list[tuple[tuple[Piece, ...], int]] = []
    pieces: list[Piece] = []
    size = 0
    for file in files:
        with open_parquet(file) as parquet:
            groups = row_groups(parquet)
        rows = groups[-1][1] if groups else 0
        start = 0
        for first_row, _, group_bytes in groups:
            if size >= slice_bytes and first_row > start:
                ahead = _mark_starts(read_parquet(Piece(file, (first_row, rows)), ["text"]))
                edge = next((line.number - 1 for line, starts in ahead if starts), rows)
                if edge < rows - 2:  # at the very end, the title's next line is in another file
                    slices.append(((*pieces, Piece(file, (start, edge))), size))
                    pieces = []
                    start = edge
                    size = 0
            size += group_bytes
        pieces.append(Piece(file, (start, rows)))
    return [*slices, (tuple(pieces), size)]


def slice_articles(files: list[File], slice_bytes: int) -> list[SizedSlice]:
    """Divide WikiText into slices that each hold whole articles."""
    runs: list[tuple[tuple[Piece, ...], int]]
    if files[0].form:  # the publisher's text, and not the Hub's Parquet
        spans = [(file, span) for file in files for span in _spans(file, slice_bytes)]
        runs = [((Piece(file, span),), span[1] - span[0]) for file, span in spans]
    else:
        runs = _row_runs(files, slice_bytes)
    return [SizedSlice(Slice(pieces, document="article"), size) for pieces, size in runs]
