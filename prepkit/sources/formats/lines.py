"""Line-based files: JSON Lines and plain text, whole or by byte range."""

import codecs
import re
from collections.abc import Iterator
from functools import partial
from io import BufferedReader
from itertools import chain, groupby, islice

from prepkit.errors import InputError
from prepkit.sources.records import MAX_RECORD_BYTES, File, Origin, Piece, Record, too_long
from prepkit.sources.storage.streams import open_bytes, open_raw

Line = tuple[int, bytes]
BARE_CR = "its lines end with CR alone. Save it with LF or CRLF"
MAX_BLANK_LINES = 1_000_000  # in a row. A tiny gzip file could hold hours of them.

# Without its mark, UTF-16 in Latin letters is valid UTF-8, with a NUL beside every letter.
_UTF16 = re.compile(rb"\xff\xfe|\xfe\xff|(?P<le>[^\0]\0){3}|(?P<be>\0[^\0]){3}")


def skip_bom(stream: BufferedReader, path: str) -> None:
    head = stream.peek(4)
    if match := _UTF16.match(head):
        name = f"utf-16-{match.lastgroup}" if match.lastgroup else "utf-16"
        raise InputError(f"{path}, line 1: it looks like UTF-16. If so, give --encoding {name}.")
    if head.startswith(codecs.BOM_UTF8):
        stream.read(len(codecs.BOM_UTF8))


def numbered_lines(stream: BufferedReader, origin: Origin) -> Iterator[Line]:
    """Only LF ends a line: U+0085 and U+2028 are text."""
    if not origin.start:
        skip_bom(stream, origin.path)
    blank = 0
    for number, line in enumerate(iter(partial(stream.readline, MAX_RECORD_BYTES + 1), b""), 1):
        if len(line) > MAX_RECORD_BYTES:
            raise too_long(origin.describe(number))
        if (blank := blank + 1 if line.isspace() else 0) > MAX_BLANK_LINES:
            raise InputError(
                f"{origin.describe(number - MAX_BLANK_LINES)}: over {MAX_BLANK_LINES:,} blank "
                "lines follow, which is the limit. Remove them, as `cat -s` does."
            )
        yield number, line


def not_utf8(error: UnicodeDecodeError) -> str:
    return (
        f"byte 0x{error.object[error.start]:02x} is not UTF-8. If the file has another encoding, "
        "name it, as in --encoding cp1252"
    )


def _count_lines(file: File, stop: int) -> int:
    with open_bytes(file, (0, stop)) as stream:
        return sum(block.count(b"\n") for block in iter(partial(stream.read, 1 << 22), b""))


def _boundary(file: File, raw: BufferedReader, position: int, by_paragraph: bool) -> int:
    """Return the start of the first line, or first blank line, at or after a position."""
    if position <= 0 or position >= file.size:
        return min(position, file.size)
    raw.seek(position - 1)
    found = position - 1 + len(raw.readline(MAX_RECORD_BYTES + 1))
    while by_paragraph and found - position < MAX_RECORD_BYTES:
        line = raw.readline(MAX_RECORD_BYTES + 1)
        if not line.strip():
            break
        found += len(line)
    if found - position >= MAX_RECORD_BYTES:
        raise too_long(f"{file.path}, line {_count_lines(file, position) + 1}")
    return found


def lines_of(piece: Piece, by_paragraph: bool) -> tuple[Origin, Iterator[Line]]:
    file, span = piece.file, piece.span
    if span:
        with open_raw(file, remote_block=1 << 16) as raw:
            start, stop = (_boundary(file, raw, edge, by_paragraph) for edge in span)
        span = start, stop
    origin = Origin(file.path)
    if span and span[0]:
        origin = Origin(file.path, "line", span[0], partial(_count_lines, file, span[0]))

    def read() -> Iterator[Line]:
        with open_bytes(file, span) as stream:
            yield from numbered_lines(stream, origin)

    return origin, read()


def _refuse_bare_cr(origin: Origin, lines: Iterator[Line]) -> Iterator[Line]:
    """A file with CR for its line ends would pass for one long line."""
    head = list(islice(lines, 1))
    for _, line in head:
        if not origin.start and not line.endswith(b"\n") and b"\r" in line.strip():
            raise InputError(
                f"{origin.describe(1)}: {BARE_CR}, or take it whole with --document file."
            )
    return chain(head, lines)


def read_json_lines(piece: Piece) -> Iterator[Record]:
    origin, lines = lines_of(piece, by_paragraph=False)
    return (Record(line, origin, number) for number, line in lines if not line.isspace())


def _document(lines: Iterator[Line], origin: Origin) -> Record:
    first, data = 1, bytearray()
    for number, line in lines:
        first = first if data else number
        data += line
        if len(data) > MAX_RECORD_BYTES:
            raise too_long(origin.describe(first))
    return _text_record(data, origin, first)


def _text_record(data: bytes | bytearray, origin: Origin, first: int) -> Record:
    try:
        text = data.decode()
    except UnicodeDecodeError as error:
        return Record(not_utf8(error), origin, first + data.count(b"\n", 0, error.start))
    return Record({"text": text.replace("\r\n", "\n").removesuffix("\n")}, origin, first)


def read_as_datasets(piece: Piece, *, by_paragraph: bool) -> Iterator[Record]:
    """Read a text file as `sample_by` does: whole, or split at two line breaks, and untrimmed."""
    origin, lines = lines_of(piece, by_paragraph=False)
    text, first = bytearray(), 1
    for number, line in lines:
        text += line.replace(b"\r\n", b"\n")
        if len(text) > MAX_RECORD_BYTES:
            raise too_long(origin.describe(first))
        if by_paragraph and text.endswith(b"\n\n"):
            if len(text) > 2:
                yield _text_record(text[:-1], origin, first)
            text, first = bytearray(), number + 1
    if text:
        yield _text_record(text + b"\n", origin, first)  # of which one line break is taken off


def read_text(piece: Piece, document: str) -> Iterator[Record]:
    """Lines, paragraphs or the whole file, with LF for CRLF and no final line break."""
    origin, lines = lines_of(piece, by_paragraph=document == "paragraph")
    if document == "file":
        yield _document(lines, origin)
        return
    lines = _refuse_bare_cr(origin, lines)
    if document == "paragraph":
        for is_blank, group in groupby(lines, lambda line: line[1].isspace()):
            if not is_blank:
                yield _document(group, origin)
    else:
        for number, line in lines:
            yield _text_record(b"" if line.isspace() else line, origin, number)
