"""A file's bytes: local or remote, whole or a range, decompressed within a limit, as UTF-8."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from prepkit.errors import InputError
from prepkit.sources.records import File
from prepkit.sources.storage import remote
from prepkit.sources.storage.downloads import HubReader, whole_copy
from prepkit.store.network import is_outage

# A compressed file may expand to this much, plus this many times its size. Text gives 3 to 10.
EXPANSION_FLOOR = 256 << 20
EXPANSION_RATIO = 200
_BUFFER_BYTES = 1 << 18

_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    "gzip": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    "zstd": lambda raw: pa.CompressedInputStream(raw, "zstd"),
}


def expansion_limit(file: File) -> int:
    """Return the most bytes that a compressed file may hold."""
    return EXPANSION_FLOOR + EXPANSION_RATIO * file.size


def local_path(file: File) -> str | None:
    """Return where this machine has all of a file, if it does."""
    if file.hub:
        copy = whole_copy(file)
        return str(copy) if copy else None
    if file.copy:
        return file.copy
    return None if file.is_remote else file.path


def is_streamed(file: File) -> bool:
    """Return whether each reader of a file asks its server, as no download is kept."""
    is_downloaded = file.copy or (file.hub and file.hub.downloads)
    return file.is_remote and not is_downloaded


def open_raw(file: File, remote_block: int = remote.BLOCK_BYTES) -> io.BufferedReader:
    """Open a file's bytes as they are stored. A remote one is fetched `remote_block` at a time."""
    if path := local_path(file):
        return Path(path).open("rb")
    from prepkit.sources.storage.ranged import RangedFile

    fetch = HubReader(file).read if file.hub else partial(remote.read_range, file.path)
    return io.BufferedReader(RangedFile(file.path, file.size, fetch), remote_block)


class _Readable(io.RawIOBase):
    """A stream that can only be read."""

    def readable(self) -> bool:
        return True


class _Range(_Readable):
    """The next `size` bytes of a stream."""

    def __init__(self, stream: io.BufferedReader, size: int) -> None:
        self._stream = stream
        self._bytes_left = size

    def readinto(self, buffer: Any, /) -> int:
        count = self._stream.readinto(memoryview(buffer)[: self._bytes_left])
        self._bytes_left -= count
        return count


class _Decompressed(_Readable):
    """The content of a compressed file, up to its limit."""

    def __init__(self, file: File, raw: IO[bytes]) -> None:
        self._file = file
        self._stream = _DECOMPRESSORS[file.compression or ""](raw)
        self._limit = expansion_limit(file)
        self._bytes_left = self._limit

    def readinto(self, buffer: Any, /) -> int:
        file = self._file
        try:
            if not file.size:
                raise EOFError("it is empty")
            count: int = self._stream.readinto(buffer)
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if is_outage(error):
                raise
            raise InputError(
                f"{file.path} is truncated or is not {file.compression} ({error}). "
                "Copy or download it again."
            ) from error
        self._bytes_left -= count
        if self._bytes_left < 0:
            raise InputError(
                f"{file.path} expands past the limit of {self._limit >> 20:,} MiB for a file of "
                "its size. If that is right, unpack it first."
            )
        return count


class _Recoded(_Readable):
    """Text in another encoding, as UTF-8."""

    def __init__(self, file: File, stream: io.BufferedReader) -> None:
        head = stream.peek(3)
        is_wide = str(file.encoding).startswith(("utf-16", "utf-32"))
        if head.startswith(codecs.BOM_UTF8):
            raise InputError(f"{file.path}, line 1: it is marked as UTF-8. Leave --encoding out.")
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and not is_wide:
            raise InputError(
                f"{file.path}, line 1: it is marked as UTF-16. Give --encoding utf-16."
            )
        self._file = file
        self._lines_read = 0
        self._ready = io.BytesIO()
        self._text = io.TextIOWrapper(stream, file.encoding, newline="\n")

    def _next_lines(self) -> bytes:
        lines = []
        size = 0
        try:
            while size < _BUFFER_BYTES and (line := self._text.readline(_BUFFER_BYTES)):
                lines.append(line)
                size += len(line)
                if line.endswith("\n"):
                    self._lines_read += 1
            return "".join(lines).encode()
        except UnicodeError as error:
            raise InputError(
                f"{self._file.path}, line {self._line_of(error)}: it is not "
                f"{self._file.encoding}. Give the right --encoding."
            ) from error

    def _line_of(self, error: UnicodeError) -> int:
        """Return an error's line. It holds the bytes read ahead of the lines counted so far."""
        if not isinstance(error, UnicodeDecodeError):
            return self._lines_read + 1
        encoding = error.encoding if error.encoding.startswith("utf") else "latin-1"
        ahead = error.object[: error.start].decode(encoding, "replace")
        return self._lines_read + ahead.count("\n") + 1

    def readinto(self, buffer: Any, /) -> int:
        if count := self._ready.readinto(buffer):
            return count
        self._ready = io.BytesIO(self._next_lines())
        return self._ready.readinto(buffer)


@contextmanager
def open_bytes(file: File, span: tuple[int, int] | None = None) -> Iterator[io.BufferedReader]:
    """Open a file's content, decompressed and as UTF-8. `span` is for an uncompressed file."""
    with open_raw(file) as raw:
        if file.compression:
            stream: io.BufferedReader = io.BufferedReader(_Decompressed(file, raw), _BUFFER_BYTES)
        else:
            start, stop = span or (0, file.size)
            raw.seek(start)
            stream = io.BufferedReader(_Range(raw, stop - start), _BUFFER_BYTES)
        if file.encoding:
            stream = io.BufferedReader(_Recoded(file, stream), _BUFFER_BYTES)
        yield stream
