"""CoNLL files: a word a line, with its tags beside it, and a blank line after each sentence."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import dropwhile, groupby

from prepkit.errors import InputError, counted
from prepkit.sources.formats.conll_columns import TAGS, ConllLayout, find_layout, is_header
from prepkit.sources.formats.lines import BARE_CR, Line, lines_of, not_utf8
from prepkit.sources.records import MAX_RECORD_BYTES, Fields, File, Origin, Piece, Record, too_long

_SAMPLED_WORDS = 10_000
_CONLL_U_WIDTH = 10


def _cells(line: str) -> list[str]:
    """Split a line at its tabs, or else at its spaces. With tabs, a word may hold a space."""
    separator = "\t" if "\t" in line.strip(" \t\r\n") else " "
    stripped = (cell.strip(" \t\r\n") for cell in line.split(separator))
    return [cell for cell in stripped if cell]


def _has_bare_cr(lines: list[str]) -> bool:
    return any("\r" in line.strip() for line in lines)


def _word_rows(lines: list[str], width: int) -> list[list[str]]:
    """Return the cells of a sentence's words, without its comments and document marks."""
    has_tabs = "\t" in lines[-1]

    def is_comment(line: str) -> bool:
        # `# text = ...` is a comment, but `# O` is the word `#` with its tag.
        if not line.startswith("#"):
            return False
        return len(_cells(line)) != width or ("\t" in line) != has_tabs or " = " in line

    rows = [_cells(line) for line in dropwhile(is_comment, lines)]
    rows = [row for row in rows if row[0] != "-DOCSTART-"]
    if width >= _CONLL_U_WIDTH:  # its ids 1-2 and 1.1 repeat the real words, or add to them
        rows = [row for row in rows if row[0].isdigit()] or rows
    return rows


def _sentences(origin: Origin, lines: Iterator[Line]) -> Iterator[tuple[int, list[bytes]]]:
    """Yield the lines of each sentence, with the number of its first."""
    for is_blank, group in groupby(lines, lambda line: line[1].isspace()):
        if is_blank:
            continue
        first_line = 0
        size = 0
        sentence = []
        for number, line in group:
            first_line = first_line or number
            size += len(line)
            if size > MAX_RECORD_BYTES:
                raise too_long(origin.describe(first_line))
            sentence.append(line)
        yield first_line, sentence


@cache
def layout_of(file: File) -> ConllLayout:
    """Find a file's columns from its first sentences, so that all its slices agree on them."""
    sentences: list[list[list[str]]] = []
    widths = Counter[int]()
    for first_line, raw_lines in _sentences(*lines_of(Piece(file), by_paragraph=True)):
        with suppress(UnicodeDecodeError):  # reading the sentence will report it
            lines = [line.decode() for line in raw_lines]
            if all(line.startswith("#") for line in lines) or _has_bare_cr(lines):
                continue
            rows = _word_rows(lines, len(_cells(lines[-1])))
            if first_line == 1 and rows and is_header(rows[0]):
                del rows[0]
            sentences.append(rows)
            widths.update(map(len, rows))
        if widths.total() >= _SAMPLED_WORDS:
            break
    width = widths.most_common(1)[0][0] if widths else 2
    regular = ([row for row in rows if len(row) == width] for rows in sentences)
    return find_layout([rows for rows in regular if rows], width)


def require_tag_column(file: File) -> None:
    """Raise InputError if several columns of a file could hold its tags."""
    layout = layout_of(file)
    if len(layout.tag_columns) > 1:
        numbers = " and ".join(str(column + 1) for column in layout.tag_columns)
        names = list(layout.names)
        names[layout.tag_columns[0]] = TAGS
        raise InputError(
            f"{file.path}: columns {numbers} could each hold the tags. Name the columns, with "
            f"`{TAGS}` for the one to train on. For the first, give --columns {','.join(names)}"
        )


def _sentence_fields(lines: list[str], names: tuple[str, ...], *, is_first: bool) -> Fields | str:
    """Return a sentence's columns by name, or what is wrong with it."""
    if _has_bare_cr(lines):
        return BARE_CR
    rows = _word_rows(lines, len(names))
    if is_first and rows and is_header(rows[0]):
        del rows[0]
    for row in rows:
        if len(row) != len(names):
            line = " ".join(row)[:60]
            return f"the line {line!r} has {counted(len(row), 'column')}, and not {len(names)}"
    return {name: [row[column] for row in rows] for column, name in enumerate(names)}


def read_conll(piece: Piece) -> Iterator[Record]:
    names = piece.file.columns or layout_of(piece.file).names
    origin, lines = lines_of(piece, by_paragraph=True)
    for first_line, raw_lines in _sentences(origin, lines):
        try:
            sentence = [line.decode() for line in raw_lines]
        except UnicodeDecodeError as error:
            yield Record(not_utf8(error), origin, first_line)
            continue
        is_first = first_line == 1 and not origin.start
        yield Record(_sentence_fields(sentence, names, is_first=is_first), origin, first_line)
