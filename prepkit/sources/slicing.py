"""Dividing files into slices, with no pass over them.

A file's slices depend on that file and the slice size alone, so the bytes of an output do not
depend on the jobs that made it, and a new file costs only itself.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from itertools import chain, groupby, pairwise
from math import ceil, inf

from msgspec.structs import replace

from prepkit.sources.formats.json_document import is_array
from prepkit.sources.formats.tables import open_parquet, row_groups
from prepkit.sources.formats.warc import WARC_FORMATS, can_be_read_in_ranges
from prepkit.sources.pieces import FORMS, text_bytes_of
from prepkit.sources.records import File, Piece, SizedSlice, Slice
from prepkit.store.digest import digest

DEFAULT_SLICE_BYTES = 32 << 20
# Small files share parts, once there are more than this many of them.
FEW_FILES = 64
_SMALL_FILES_PER_SLICE = 4
_TINY_FILES_PER_SLICE = 32
_MAX_FILES_PER_GROUP = 1024
_BYTES_PER_OPENING = 4096  # opening a file is work too
# A row group reads only from its start. Up to this many slices, each skips to its own rows.
_SLICES_PER_ROW_GROUP = 8
_THREADS = 16

SizedPiece = tuple[Piece, int]  # with about how many bytes of text it holds


def _shares(file: File, text_bytes: int, slice_bytes: int) -> list[SizedPiece]:
    """Return equal shares of a file that can be read only from its start."""
    count = ceil(text_bytes / slice_bytes)
    return [(Piece(file, share=(share, count)), text_bytes // count) for share in range(count)]


def _parquet_pieces(file: File, slice_bytes: int) -> list[SizedPiece]:
    """Return spans of rows, which join small row groups and divide large ones."""
    with open_parquet(file) as parquet:
        groups = row_groups(parquet)
    group_sizes = [size for *_, size in groups]
    if max(group_sizes, default=0) > _SLICES_PER_ROW_GROUP * slice_bytes:
        return _shares(file, sum(group_sizes), slice_bytes)
    pieces = []
    start = 0
    size = 0
    for number, (_, end, group_bytes) in enumerate(groups, 1):
        size += group_bytes
        if size >= slice_bytes or number == len(groups):
            count = size // slice_bytes if group_bytes > 2 * slice_bytes else 1
            edges = sorted({start + (end - start) * index // count for index in range(count)})
            pieces += [(Piece(file, span=span), size // count) for span in pairwise([*edges, end])]
            start = end
            size = 0
    return pieces


def _can_start_at_any_line(file: File) -> bool:
    if file.compression or file.encoding:
        return False
    if file.format == "json":
        return not (file.form or file.records or is_array(file))
    if file.form and not FORMS[file.form].is_by_line:
        return False
    return file.format in ("text", "conll")


def _pieces(file: File, document: str, slice_bytes: int) -> list[SizedPiece]:
    """Divide one file, in the cheapest way that its format allows."""
    text_bytes = text_bytes_of(file)
    is_one_document = file.format == "html" or (file.format == "text" and document == "file")
    if text_bytes <= slice_bytes or is_one_document:
        return [(Piece(file), text_bytes)]
    if file.format == "parquet":
        return _parquet_pieces(file, slice_bytes)
    if file.format in WARC_FORMATS and can_be_read_in_ranges(file):
        count = ceil(text_bytes / slice_bytes)
        edges = [file.size * number // count for number in range(count + 1)]
        return [(Piece(file, span=span), text_bytes // count) for span in pairwise(edges)]
    if file.form and (divide := FORMS[file.form].pieces):
        return divide(file, slice_bytes)
    if _can_start_at_any_line(file):
        edges = [*range(0, file.size, slice_bytes), file.size]
        return [(Piece(file, span=(start, stop)), stop - start) for start, stop in pairwise(edges)]
    if text_bytes <= 2 * slice_bytes:  # not worth a job of its own to cut it
        return [(Piece(file), text_bytes)]
    return _shares(file, text_bytes, slice_bytes)


def _groups(files: list[File], slice_bytes: int, *, evenly: bool) -> Iterator[list[File]]:
    """Yield runs of small files, each of which fills about a slice.

    Whether a run ends at a file depends on a hash of that file's path. So a new file changes a
    group or two, and not every later one. `evenly` also bounds the size of each.
    """
    min_bytes = slice_bytes / 2 if evenly else 0
    max_bytes = 1.5 * slice_bytes if evenly else inf
    group = []
    size = 0
    for file in files:
        group.append(file)
        size += max(text_bytes_of(file), slice_bytes // _MAX_FILES_PER_GROUP)
        chance_of_end = max(
            text_bytes_of(file) / (slice_bytes - min_bytes), 1 / _MAX_FILES_PER_GROUP
        )
        path_hash = int(digest(file.path)[:8], 16)
        if size >= max_bytes or (size >= min_bytes and path_hash < chance_of_end * 2**32):
            yield group
            group = []
            size = 0
    if group:
        yield group


def _many_under(files: list[File], files_per_slice: int, slice_bytes: int) -> set[File]:
    """Return the files of which so many would fit into a slice, unless they are only a few."""
    small = {file for file in files if text_bytes_of(file) * files_per_slice < slice_bytes}
    return small if len(small) > FEW_FILES else set()


def slice_files(files: list[File], document: str, slice_bytes: int) -> list[SizedSlice]:
    """Divide large files and group small ones, into slices of about `slice_bytes` of text."""
    small = _many_under(files, _SMALL_FILES_PER_SLICE, slice_bytes)
    tiny = _many_under(files, _TINY_FILES_PER_SLICE, slice_bytes)
    context = copy_context()  # it holds the credentials

    def pieces_of(file: File) -> list[SizedPiece]:
        return context.copy().run(_pieces, file, document, slice_bytes)

    slices = []
    with ThreadPoolExecutor(_THREADS) as pool:  # a remote file's layout takes a request
        for are_small, neighbours in groupby(files, lambda file: file in small):
            run = list(neighbours)
            if are_small:
                for group in _groups(run, slice_bytes, evenly=small != tiny):
                    size = sum(text_bytes_of(file) + _BYTES_PER_OPENING for file in group)
                    slice_ = Slice(tuple(map(Piece, group)), document=document)
                    slices.append(SizedSlice(slice_, size))
            else:
                divided = pool.map(pieces_of, run) if files[0].is_remote else map(pieces_of, run)
                for piece, size in chain.from_iterable(divided):
                    slices.append(SizedSlice(Slice((piece,), document=document), size))
    return slices


def uncut(slices: list[SizedSlice]) -> list[Slice]:
    """Return the slices, with each file that the cut stage would take read whole, once."""

    def whole(slice_: Slice) -> Slice:
        pieces = (Piece(piece.file) if piece.needs_cut else piece for piece in slice_.pieces)
        return replace(slice_, pieces=tuple(pieces))

    return list(dict.fromkeys(whole(slice_) for slice_, _ in slices))
