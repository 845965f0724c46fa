"""CoNLL files: a word a line, with its tag last, and a blank line after each sentence."""

from collections.abc import Iterator
from itertools import groupby, takewhile

from prepkit.sources.formats.lines import BARE_CR, lines_of, not_utf8
from prepkit.sources.records import MAX_RECORD_BYTES, Fields, Piece, Record, too_long

_CONLL_U = ("id", "tokens", "lemmas", "tags", "xpos", "feats", "head", "deprel", "deps", "misc")


def _row(line: str) -> list[str]:
    """Tabs where there are any, as a word may then hold a space."""
    cells = line.rstrip("\r\n").split("\t") if "\t" in line.strip(" \t\r\n") else line.split(" ")
    return [cell for cell in (cell.strip(" \t\r\n") for cell in cells) if cell]


def _names(rows: list[list[str]]) -> tuple[str, ...]:
    width = len(rows[0])
    is_numbered = width > 2 and all(row[0] == str(n) for n, row in enumerate(rows, 1))
    if is_numbered and width == len(_CONLL_U):
        return _CONLL_U
    names = [f"column_{number}" for number in range(1, width + 1)]
    names[-1] = "tags"
    names[is_numbered] = "tokens"
    return tuple(names)


def _is_comment(line: str, last: str) -> bool:
    """`# text = ...` is one, but `# O` is the word `#` with its tag."""
    is_unlike = len(_row(line)) != len(_row(last)) or ("\t" in line) != ("\t" in last)
    return line.startswith("#") and (is_unlike or " = " in line)


def _sentence(lines: list[str], given: tuple[str, ...]) -> Fields | str:
    """The columns of a sentence, or what is wrong with it."""
    if any("\r" in line.strip() for line in lines):
        return BARE_CR
    rows = list(map(_row, lines))
    rows = rows[len(list(takewhile(lambda line: _is_comment(line, lines[-1]), lines))) :]
    rows = [row for row in rows if row[0] != "-DOCSTART-"]
    if rows and len(rows[0]) == len(_CONLL_U):  # 1-2 and 1.1 repeat or add to the real words
        rows = [row for row in rows if row[0].isdigit()] or rows
    if not rows:
        return {"tokens": [], "tags": []}
    names = given or _names(rows)
    if odd := next((row for row in rows if len(row) != len(names)), None):
        return f"the line {' '.join(odd)[:60]!r} has {len(odd)} columns, and not {len(names)}"
    return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))


def read_conll(piece: Piece) -> Iterator[Record]:
    origin, lines = lines_of(piece, by_paragraph=True)
    for is_blank, group in groupby(lines, lambda line: line[1].isspace()):
        first, size, raws = 0, 0, []
        for number, raw in () if is_blank else group:
            first, size = first or number, size + len(raw)
            if size > MAX_RECORD_BYTES:
                raise too_long(origin.describe(first))
            raws.append(raw)
        try:
            if raws:
                yield Record(
                    _sentence([r.decode() for r in raws], piece.file.columns), origin, first
                )
        except UnicodeDecodeError as error:
            yield Record(not_utf8(error), origin, first)
