"""WARC and WET files, whole or by byte range. A record's number is its offset in the file.

A crawler compresses each record by itself, so a range of a .gz file is read with no pass over the
rest. Only a file that was compressed as one stream goes through the cut stage.
"""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import IO, Any

from msgspec.structs import replace

from prepkit.errors import InputError, require_extra
from prepkit.sources.records import Fields, File, Origin, Piece, Record
from prepkit.sources.storage.streams import open_bytes, open_raw
from prepkit.store.network import is_outage

WARC_FORMATS = ("warc", "wet")
WARC_START = b"WARC/1."
HTML = "html"  # the column
MAX_PAGE_CHARACTERS = 5_000_000
MAX_PAGE_BYTES = 4 * MAX_PAGE_CHARACTERS

_HTML_TYPES = ("text/html", "application/xhtml+xml")
_GZIP_START = b"\x1f\x8b\x08"
_GZIP_WINDOW = 16 + zlib.MAX_WBITS
_RECORD_END = b"\r\n\r\n"
_HEADER_BYTES = 1 << 14
_SEARCH_BYTES = 1 << 16
_FIRST_MEMBER_BYTES = 1 << 20


def _record_size(head: bytes) -> int | None:
    """Return the size of the record that some bytes start, if they start one."""
    header, header_end, _ = head.partition(_RECORD_END)
    length = re.search(rb"\r\ncontent-length: *(\d{1,18})", header, re.IGNORECASE)
    if not (header.startswith(WARC_START) and header_end and length):
        return None
    return len(header) + int(length[1]) + 2 * len(_RECORD_END)


def can_be_read_in_ranges(file: File) -> bool:
    """Return whether a file is uncompressed, or has a gzip member for each record."""
    if file.compression != "gzip":
        return not file.compression
    with open_raw(file, remote_block=_SEARCH_BYTES) as raw:
        stream = zlib.decompressobj(_GZIP_WINDOW)
        try:
            first_member = stream.decompress(raw.read(_SEARCH_BYTES), _FIRST_MEMBER_BYTES)
        except zlib.error:
            return False
    return len(first_member) <= (_record_size(first_member) or 0)


def _starts_record(raw: IO[bytes], file: File, offset: int) -> bool:
    """Return whether a record starts at an offset, and not a page's quotation of one."""
    raw.seek(offset)
    head = raw.read(_HEADER_BYTES)
    if file.compression:
        try:
            head = zlib.decompressobj(_GZIP_WINDOW).decompress(head, _HEADER_BYTES)
        except zlib.error:
            return False
        return _record_size(head) is not None
    size = _record_size(head)
    if size is None or offset + size > file.size:
        return False
    # A real record ends where another starts, or where the file ends.
    raw.seek(offset + size - len(_RECORD_END))
    return raw.read(len(_RECORD_END + WARC_START)) in (_RECORD_END + WARC_START, _RECORD_END)


def _boundary(raw: IO[bytes], file: File, position: int) -> int:
    """Return the offset of the first record that starts at or after a position."""
    if position == 0:
        return 0
    signature = _GZIP_START if file.compression else WARC_START
    for start in range(position, file.size, _SEARCH_BYTES):
        raw.seek(start)
        block = raw.read(_SEARCH_BYTES + len(signature) - 1)
        for match in re.finditer(re.escape(signature), block):
            if _starts_record(raw, file, start + match.start()):
                return start + match.start()
    return file.size


def decoded_page(body: bytes, charset: str | None = None) -> str:
    """Return a page as text, cut one character past the limit if it is longer."""
    from resiliparse.parse.encoding import bytes_to_str, detect_encoding, map_encoding_to_html5

    declared = charset and map_encoding_to_html5(charset, fallback_utf8=False)
    encoding = declared or detect_encoding(body, from_html_meta=True)
    return str(bytes_to_str(body, encoding or "utf-8"))[: MAX_PAGE_CHARACTERS + 1]


def read_html(file: File) -> Iterator[Record]:
    """Yield a web page as one record."""
    require_extra("web", "HTML", "resiliparse")
    with open_bytes(replace(file, encoding=None)) as stream:
        page = decoded_page(stream.read(MAX_PAGE_BYTES + 1), file.encoding)
    yield Record({HTML: page}, Origin(file.path), 1)


def _media_type(header: str | None) -> str:
    return (header or "").partition(";")[0].strip().lower()


def _http_page(record: Any) -> Fields | str:
    """Return the page in an HTTP reply, or else why it has none."""
    from fastwarc.warc import WarcRecord

    block = record.reader.read(MAX_PAGE_BYTES + 1)
    # Some crawlers store the decoded body under the headers of the encoded one.
    for decoding in ("all", "content", "none"):
        reply = WarcRecord()
        reply.is_http = True
        reply.set_bytes_content(block)
        try:
            reply.parse_http(auto_decode=decoding, quirks_mode=True, max_header_len=1 << 20)
            if reply.http_headers.status_code not in (200, 203):
                return "HTTP error or redirect"
            identified = record.headers.get("WARC-Identified-Payload-Type")
            if _media_type(identified or reply.http_content_type or "text/html") not in _HTML_TYPES:
                return "not HTML"
            return {HTML: decoded_page(reply.reader.read(MAX_PAGE_BYTES + 1), reply.http_charset)}
        except (OSError, ValueError):
            continue
    return "unreadable reply"


def _content(record: Any) -> Fields | str:
    """Return a record's page or text, or else what it is."""
    kind = str(record.record_type)
    declared = record.headers.get("Content-Type") or ""
    if kind == "response" and record.is_http:
        return _http_page(record)
    if kind in ("resource", "response") and _media_type(declared) in _HTML_TYPES:
        charset = declared.lower().partition("charset=")[2].strip('" ')
        return {HTML: decoded_page(record.reader.read(MAX_PAGE_BYTES + 1), charset)}
    if kind == "conversion":
        if record.content_length > MAX_PAGE_BYTES:
            return f"text of over {MAX_PAGE_BYTES:,} bytes"
        return {"text": record.reader.read().decode(errors="replace")}
    return kind


class _TrackedStream(io.RawIOBase):
    """A stream that notes how many bytes have been read from it, and the last few of them."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.position = 0
        self.tail = b""

    def read(self, size: int = -1) -> bytes:
        data = self._stream.read(size)
        self.position += len(data)
        self.tail = (self.tail + data[-len(_RECORD_END) :])[-len(_RECORD_END) :]
        return data

    def tell(self) -> int:
        return self.position


def _opened(file: File, span: tuple[int, int] | None) -> AbstractContextManager[IO[bytes]]:
    """Open a file. fastwarc unpacks gzip members itself, which is quicker and gives offsets."""
    return open_bytes(replace(file, compression=None) if span else file, span)


def _members_are_complete(file: File, start: int, stop: int) -> bool:
    """Return whether the gzip members from an offset to the end of a range are all complete."""
    with _opened(file, (start, stop)) as stream, gzip.open(stream) as members:
        try:
            while members.read(_FIRST_MEMBER_BYTES):
                pass
        except (EOFError, gzip.BadGzipFile, zlib.error):
            return False
    return True


def _damaged(piece: Piece, offset: int, cause: str, *, is_unpacked: bool) -> InputError:
    where = f"byte {offset} of its unpacked content" if is_unpacked else f"byte {offset}"
    message = f"{piece.file.path}, {where}: the record there or the next is damaged ({cause}). "
    message += "Copy or download the file again, or leave it out."
    if piece.span:
        message += " If it is sound, and holds other WARC files, give a --slice-mb above its size."
    return InputError(message)


def _span_of_records(piece: Piece) -> tuple[int, int] | None:
    """Return the bytes of a piece's whole records, or None if the file must be read as a stream."""
    file = piece.file
    if piece.span:
        with open_raw(file, remote_block=_SEARCH_BYTES) as raw:
            return _boundary(raw, file, piece.span[0]), _boundary(raw, file, piece.span[1])
    return (0, file.size) if can_be_read_in_ranges(file) else None


def read_warc(piece: Piece) -> Iterator[Record]:
    """Yield every record. The payload of one that is no page is a list, which says what it is."""
    require_extra("web", "A WARC file", "fastwarc", "resiliparse")
    from fastwarc.warc import ArchiveIterator

    file = piece.file
    span = _span_of_records(piece)
    start, stop = span or (0, 0)
    origin = Origin(file.path, "byte")
    offset = start
    least_end = 0  # the last record ends after this, as its header is not counted
    with _opened(file, span) as stream:
        tracked = _TrackedStream(stream)
        try:
            for record in ArchiveIterator(tracked, parse_http=False):
                offset = start + record.stream_pos
                least_end = record.stream_pos + record.content_length
                content = _content(record)
                if isinstance(content, str):
                    yield Record([content], origin, offset)  # type: ignore[arg-type]
                    continue
                url = (record.headers.get("WARC-Target-URI") or "").strip("<>") or None
                fields = {"url": url, "date": record.headers.get("WARC-Date")} | content
                yield Record(fields, origin, offset)
        except OSError as error:
            if is_outage(error):
                raise
            raise _damaged(piece, offset, str(error), is_unpacked=not span) from error
    # fastwarc takes a record that is cut short for a whole one.
    if not tracked.position:
        return
    if span and file.compression:
        is_complete = _members_are_complete(file, offset, stop)
    elif span:
        with open_raw(file, remote_block=_SEARCH_BYTES) as raw:
            is_complete = tracked.tail == _RECORD_END and _starts_record(raw, file, offset)
    else:  # its decompressor has seen to that, unless it was cut before it was compressed
        is_complete = tracked.tail == _RECORD_END and tracked.position > least_end
    if not is_complete:
        raise _damaged(piece, offset, "it is cut short", is_unpacked=not span)
