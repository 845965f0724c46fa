"""Line-based files: JSON Lines and plain text, whole or by byte range."""

import codecs
import io
import re
from collections.abc import Iterator, Sequence
from functools import partial
from io import BufferedReader
from itertools import chain, compress, groupby, islice, pairwise

from prepkit.errors import InputError
from prepkit.sources.blocks import BLOCK_BYTES, MAX_BLOCK_RECORDS, JsonLinesBlock
from prepkit.sources.records import MAX_RECORD_BYTES, File, Origin, Piece, Record, too_long
from prepkit.sources.storage.streams import open_bytes, open_raw

Line = tuple[int, bytes]  # its number, and its bytes with the line break
BARE_CR = "its lines end with CR alone. Save it with LF or CRLF"
MAX_BLANK_LINES = 1_000_000  # in a row. A tiny gzip file could hold hours of them.

# Without its mark, UTF-16 in Latin letters is valid UTF-8, with a NUL beside every letter.
_UTF16 = re.compile(rb"\xff\xfe|\xfe\xff|(?P<le>[^\0]\0){3}|(?P<be>\0[^\0]){3}")


def skip_bom(stream: BufferedReader, path: str) -> None:
    """Step over UTF-8's byte order mark, and refuse a file that is in UTF-16."""
    head = stream.peek(4)
    if match := _UTF16.match(head):
        name = f"utf-16-{match.lastgroup}" if match.lastgroup else "utf-16"
        raise InputError(f"{path}, line 1: it looks like UTF-16. If so, give --encoding {name}.")
    if head.startswith(codecs.BOM_UTF8):
        stream.read(len(codecs.BOM_UTF8))


def _too_many_blank_lines(origin: Origin, last_number: int) -> InputError:
    return InputError(
        f"{origin.describe(last_number - MAX_BLANK_LINES)}: over {MAX_BLANK_LINES:,} blank "
        "lines follow, which is the limit. Remove them, as `cat -s` does."
    )


def numbered_lines(stream: BufferedReader, origin: Origin) -> Iterator[Line]:
    """Yield a stream's lines. Only LF ends one: U+0085 and U+2028 are text."""
    if not origin.start:
        skip_bom(stream, origin.path)
    blank_lines = 0
    for number, line in enumerate(iter(partial(stream.readline, MAX_RECORD_BYTES + 1), b""), 1):
        if len(line) > MAX_RECORD_BYTES:
            raise too_long(origin.describe(number))
        blank_lines = blank_lines + 1 if line.isspace() else 0
        if blank_lines > MAX_BLANK_LINES:
            raise _too_many_blank_lines(origin, number)
        yield number, line


def not_utf8(error: UnicodeDecodeError) -> str:
    """Return what to tell the user of a record that cannot be decoded."""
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
    boundary = position - 1 + len(raw.readline(MAX_RECORD_BYTES + 1))
    while by_paragraph and boundary - position < MAX_RECORD_BYTES:
        line = raw.readline(MAX_RECORD_BYTES + 1)
        if not line.strip():
            break
        boundary += len(line)
    if boundary - position >= MAX_RECORD_BYTES:
        raise too_long(f"{file.path}, line {_count_lines(file, position) + 1}")
    return boundary


def _aligned_span(piece: Piece, by_paragraph: bool) -> tuple[Origin, tuple[int, int] | None]:
    """Return a piece's origin, and its range of bytes with both ends moved to whole records."""
    file = piece.file
    if not piece.span:
        return Origin(file.path), None
    with open_raw(file, remote_block=1 << 16) as raw:
        start, stop = (_boundary(file, raw, edge, by_paragraph) for edge in piece.span)
    if not start:
        return Origin(file.path), (start, stop)
    return Origin(file.path, "line", start, partial(_count_lines, file, start)), (start, stop)


def lines_of(piece: Piece, by_paragraph: bool) -> tuple[Origin, Iterator[Line]]:
    """Return a piece's origin, and its lines, which are numbered from its own start."""
    origin, span = _aligned_span(piece, by_paragraph)

    def read() -> Iterator[Line]:
        with open_bytes(piece.file, span) as stream:
            yield from numbered_lines(stream, origin)

    return origin, read()


def _refuse_bare_cr(origin: Origin, lines: Iterator[Line]) -> Iterator[Line]:
    """Refuse a file with CR for its line ends, which would pass for one long line."""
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


def _next_lines(stream: BufferedReader) -> list[bytes]:
    """Read about a block of whole lines. Only the last can be over the limit for a record."""
    lines = io.BytesIO(stream.read(BLOCK_BYTES)).readlines()
    if lines and not lines[-1].endswith(b"\n"):
        lines[-1] += stream.readline(MAX_RECORD_BYTES + 1)
    return lines


def json_lines_blocks(piece: Piece) -> Iterator[JsonLinesBlock]:
    """Yield the records of `read_json_lines` in blocks, which is quicker."""
    origin, span = _aligned_span(piece, by_paragraph=False)
    with open_bytes(piece.file, span) as stream:
        if not origin.start:
            skip_bom(stream, origin.path)
        lines_read = 0
        last_record = 0  # the number of the last line that was not blank
        while lines := _next_lines(stream):
            numbers: Sequence[int] = range(lines_read + 1, lines_read + len(lines) + 1)
            lines_read += len(lines)
            if len(lines[-1]) > MAX_RECORD_BYTES:
                raise too_long(origin.describe(lines_read))
            if any(map(bytes.isspace, lines)) or numbers[0] != last_record + 1:
                has_record = [not line.isspace() for line in lines]
                numbers = list(compress(numbers, has_record))
                lines = list(compress(lines, has_record))
                for before, after in pairwise([last_record, *numbers, lines_read + 1]):
                    if after - before - 1 > MAX_BLANK_LINES:
                        raise _too_many_blank_lines(origin, before + 1 + MAX_BLANK_LINES)
            if numbers:
                last_record = numbers[-1]
            for start in range(0, len(lines), MAX_BLOCK_RECORDS):
                stop = start + MAX_BLOCK_RECORDS
                yield JsonLinesBlock(origin, numbers[start:stop], lines[start:stop])


def _document(lines: Iterator[Line], origin: Origin) -> Record:
    """Join lines into one record of text."""
    first = 1
    data = bytearray()
    for number, line in lines:
        if not data:
            first = number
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
    text = bytearray()
    first = 1
    for number, line in lines:
        text += line.replace(b"\r\n", b"\n")
        if len(text) > MAX_RECORD_BYTES:
            raise too_long(origin.describe(first))
        if by_paragraph and text.endswith(b"\n\n"):
            if len(text) > 2:
                yield _text_record(text[:-1], origin, first)
            text = bytearray()
            first = number + 1
    if text:
        yield _text_record(text + b"\n", origin, first)  # of which one line break is taken off


def read_text(piece: Piece, document: str) -> Iterator[Record]:
    """Yield lines, paragraphs or the whole file, with LF for CRLF and no final line break."""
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
