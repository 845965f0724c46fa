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
from prepkit.sources.pieces import FORMS, weight_of
from prepkit.sources.records import File, Piece, SizedSlice, Slice
from prepkit.store.digest import digest

DEFAULT_SLICE_BYTES = 32 << 20
# Small files share parts, once there are more than this many of them.
FEW_FILES = 64
_SMALL, _TINY = 4, 32  # so many of them fit into a slice
_FILES_PER_GROUP = 1024
# A row group reads only from its start. Up to this many slices, each skips to its own rows.
_SLICES_PER_ROW_GROUP = 8
_THREADS = 16


def _parquet_pieces(file: File, slice_bytes: int) -> list[tuple[Piece, int]]:
    with open_parquet(file) as parquet:
        groups = row_groups(parquet)
    sizes = [size for *_, size in groups]
    if max(sizes, default=0) > _SLICES_PER_ROW_GROUP * slice_bytes:
        return _shares(file, sum(sizes), slice_bytes)
    pieces, start, size = [], 0, 0
    for index, (_, end, group_bytes) in enumerate(groups, 1):
        size += group_bytes
        if size >= slice_bytes or index == len(groups):
            count = size // slice_bytes if group_bytes > 2 * slice_bytes else 1
            edges = sorted({start + (end - start) * k // count for k in range(count)})
            pieces += [(Piece(file, span=span), size // count) for span in pairwise([*edges, end])]
            start, size = end, 0
    return pieces


def _shares(file: File, weight: int, slice_bytes: int) -> list[tuple[Piece, int]]:
    shares = ceil(weight / slice_bytes)
    return [(Piece(file, share=(k, shares)), weight // shares) for k in range(shares)]


def _pieces(file: File, document: str, slice_bytes: int) -> list[tuple[Piece, int]]:
    is_one_document = file.format == "html" or (file.format == "text" and document == "file")
    if weight_of(file) <= slice_bytes or is_one_document:
        return [(Piece(file), weight_of(file))]
    if file.format == "parquet":
        return _parquet_pieces(file, slice_bytes)
    if file.format in WARC_FORMATS and can_be_read_in_ranges(file):
        count = ceil(weight_of(file) / slice_bytes)
        edges = [file.size * number // count for number in range(count + 1)]
        return [(Piece(file, span=span), weight_of(file) // count) for span in pairwise(edges)]
    if file.form and (own_pieces := FORMS[file.form].pieces):
        return own_pieces(file, slice_bytes)
    is_json_lines = file.format == "json" and not (file.form or file.records or is_array(file))
    by_line = file.format in ("text", "conll") or is_json_lines
    by_line &= not file.form or FORMS[file.form].is_by_line
    if by_line and not (file.compression or file.encoding):
        spans = [(at, min(at + slice_bytes, file.size)) for at in range(0, file.size, slice_bytes)]
        return [(Piece(file, span=span), span[1] - span[0]) for span in spans]
    if weight_of(file) <= 2 * slice_bytes:  # not worth a job of its own to cut it
        return [(Piece(file), weight_of(file))]
    return _shares(file, weight_of(file), slice_bytes)


def _groups(files: Iterator[File], slice_bytes: int, *, evenly: bool) -> Iterator[list[File]]:
    """Runs of small files. Where a run ends depends on a file's own name, so a new file changes
    a group or two and not every later one."""
    least, most = (slice_bytes / 2, 1.5 * slice_bytes) if evenly else (0, inf)
    group, size = list[File](), 0
    for file in files:
        group.append(file)
        size += max(weight_of(file), slice_bytes // _FILES_PER_GROUP)
        chance = max(weight_of(file) / (slice_bytes - least), 1 / _FILES_PER_GROUP)
        if size >= most or (size >= least and int(digest(file.path)[:8], 16) < chance * 2**32):
            yield group
            group, size = [], 0
    if group:
        yield group


def slice_files(files: list[File], document: str, slice_bytes: int) -> list[SizedSlice]:
    def those_under(share: int) -> set[File]:
        found = {file for file in files if weight_of(file) * share < slice_bytes}
        return found if len(found) > FEW_FILES else set()

    def pieces(file: File) -> list[tuple[Piece, int]]:
        return context.copy().run(_pieces, file, document, slice_bytes)

    tiny, context, slices = those_under(_TINY), copy_context(), []
    small = those_under(_SMALL)
    with ThreadPoolExecutor(_THREADS) as pool:  # a remote file's layout takes a request
        for grouped, run in groupby(files, small.__contains__):
            for group in _groups(run, slice_bytes, evenly=small != tiny) if grouped else ():
                weight = sum(weight_of(file) + 4096 for file in group)  # opening a file is work too
                slices.append(
                    SizedSlice(Slice(tuple(map(Piece, group)), document=document), weight)
                )
            found = () if grouped else (pool.map if files[0].is_remote else map)(pieces, run)
            slices += [
                SizedSlice(Slice((piece,), document=document), weight)
                for piece, weight in chain.from_iterable(found)
            ]
    return slices


def uncut(slices: list[SizedSlice]) -> list[Slice]:
    """The slices, with each file that the cut stage would take read whole, once."""

    def whole(slice_: Slice) -> Slice:
        pieces = (Piece(piece.file) if piece.needs_cut else piece for piece in slice_.pieces)
        return replace(slice_, pieces=tuple(pieces))

    return list(dict.fromkeys(whole(slice_) for slice_, _ in slices))
