"""From a record's position in a slice to its file and line, which only the source knows."""

import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from prepkit.errors import PrepkitError
from prepkit.sources.fields.parsing import fields_of
from prepkit.sources.pieces import read_piece, require_unchanged
from prepkit.sources.read import SliceReader
from prepkit.sources.records import Fields, Piece, Record, Slice
from prepkit.sources.storage.streams import is_streamed
from prepkit.store.parts import read_receipt
from prepkit.store.paths import PartDir

_NEAR_SHARES = 3
UsedText = Callable[[Fields], str]  # gives an excerpt of the fields that are used, and no other


class Found(NamedTuple):
    origin: str
    excerpt: str  # the start of its text, if that was asked for
    file: str | None = None
    line: int | None = None  # or its row in a table, from 1


def _found(record: Record, used_text: UsedText | None) -> Found:
    text = ""
    with suppress(PrepkitError):
        text = used_text(fields_of(record)) if used_text else ""
    origin = record.origin.describe(record.number)
    return Found(origin, text, record.origin.path, record.origin.in_file(record.number))


def is_cheap_to_read(stored: dict[str, Any], lines: tuple[int, int] | None) -> bool:
    """Whether a slice is read with no network, and with no long pass over its file."""
    pieces = msgspec.convert(stored, Slice).pieces
    shares = [piece.share[0] for piece in pieces if piece.share and piece.needs_cut]
    is_early = all(share < (_NEAR_SHARES if lines else 1) for share in shares)
    return is_early and not any(is_streamed(piece.file) for piece in pieces)


def _records(
    slice_: Slice, first_line: int | None, cuts: Path
) -> Iterator[tuple[int, list[Record]]]:
    """A share of a compressed file is found by its first line, so that it is not cut again."""
    if first_line is None:
        if any(piece.needs_cut and piece.share and not piece.share[0] for piece in slice_.pieces):
            slice_ = replace(slice_, pieces=(Piece(slice_.pieces[0].file),))
        yield from SliceReader(slice_, None, cuts).batches()
        return
    require_unchanged(file := slice_.pieces[0].file)
    records = dropwhile(
        lambda r: r.number < first_line, read_piece(Piece(file), slice_.document, None)
    )
    yield from enumerate([record] for record in records)


def find_records(
    stored: dict[str, Any],
    positions: Collection[int],
    lines: tuple[int, int] | None = None,
    used_text: UsedText | None = None,
) -> dict[int, Found]:
    """`stored` and `lines` are as a receipt holds them."""
    slice_, wanted, found = msgspec.convert(stored, Slice), set(positions), dict[int, Found]()
    with suppress(PrepkitError, OSError), tempfile.TemporaryDirectory(prefix="prepkit-") as cuts:
        for start, records in _records(slice_, lines and lines[0], Path(cuts)) if wanted else ():
            inside = wanted.intersection(range(start, start + len(records)))
            found |= {position: _found(records[position - start], used_text) for position in inside}
            if len(found) == len(wanted):
                break
    gone = f"of a slice of {slice_.describe()}, since changed or gone"
    return {at: found.get(at) or Found(f"record {at + 1} {gone}", "") for at in wanted}


def origins_in(part: PartDir, rows: list[int]) -> list[Found]:
    """Of some of a part's rows."""
    if (receipt := read_receipt(part)) is None:
        return [Found(f"unknown: a file of {part.root} is lost", "")] * len(rows)
    places = np.load(part.origins)[rows].tolist() if part.origins.exists() else rows
    records = receipt.records if receipt.source_records is None else receipt.source_records
    if receipt.lines and receipt.lines[1] - receipt.lines[0] + 1 == records:
        file = receipt.slice["pieces"][0]["file"]  # a record a line, so nothing is read
        path, unit = file["path"], "row" if file["format"] == "parquet" else "line"
        lines = (receipt.lines[0] + place for place in places)
        return [Found(f"{path}, {unit} {line}", "", path, line) for line in lines]
    found = find_records(receipt.slice, places, receipt.lines)
    return [found[place] for place in places]
