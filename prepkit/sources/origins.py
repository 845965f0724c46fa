"""From a record's position in a slice to its file and line, which only the source knows."""

import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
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

_NEAR_SHARES = 3  # so many shares from the start of a cut file are quick to reach by reading
UsedText = Callable[[Fields], str]  # gives an excerpt of the fields that are used, and no other


class RecordLocation(NamedTuple):
    """Where a record is in its source."""

    origin: str  # as a message gives it
    excerpt: str  # the start of its text, if that was asked for
    file: str | None = None
    line: int | None = None  # or its row in a table, from 1


def _location_of(record: Record, used_text: UsedText | None) -> RecordLocation:
    excerpt = ""
    if used_text:
        with suppress(PrepkitError):
            excerpt = used_text(fields_of(record))
    origin = record.origin
    return RecordLocation(
        origin.describe(record.number), excerpt, origin.path, origin.in_file(record.number)
    )


def is_cheap_to_read(stored: dict[str, Any], lines: tuple[int, int] | None) -> bool:
    """Return whether a slice is read with no network, and with no long pass over its file.

    `stored` is the slice, and `lines` its first and last line, as a receipt holds them.
    """
    pieces = msgspec.convert(stored, Slice).pieces
    shares = [piece.share[0] for piece in pieces if piece.share and piece.needs_cut]
    quick_shares = _NEAR_SHARES if lines else 1
    is_early = all(share < quick_shares for share in shares)
    return is_early and not any(is_streamed(piece.file) for piece in pieces)


def _batches(
    slice_: Slice, first_line: int | None, cuts: Path
) -> Iterator[tuple[int, Sequence[Record]]]:
    """Yield a slice's records in batches, each with the position of its first.

    A share of a cut file is read from the file itself where that can be done, so that the file is
    not cut again. The batches may then go on past the slice's end.
    """
    if first_line is None:
        shares = [piece.share[0] for piece in slice_.pieces if piece.share and piece.needs_cut]
        if 0 in shares:  # the first share starts where its file does
            slice_ = replace(slice_, pieces=(Piece(slice_.pieces[0].file),))
        yield from SliceReader(slice_, None, cuts).batches()
        return
    file = slice_.pieces[0].file
    require_unchanged(file)
    whole_file = read_piece(Piece(file), slice_.document, None)
    records = dropwhile(lambda record: record.number < first_line, whole_file)
    for position, record in enumerate(records):
        yield position, [record]


def find_records(
    stored: dict[str, Any],
    positions: Collection[int],
    lines: tuple[int, int] | None = None,
    used_text: UsedText | None = None,
) -> dict[int, RecordLocation]:
    """Return where the records at some positions of a slice are, by position.

    `stored` is the slice, and `lines` its first and last line, as a receipt holds them.
    """
    if not positions:
        return {}
    slice_ = msgspec.convert(stored, Slice)
    first_line = lines[0] if lines else None
    missing = set(positions)
    locations = {}
    with suppress(PrepkitError, OSError), tempfile.TemporaryDirectory(prefix="prepkit-") as cuts:
        for start, records in _batches(slice_, first_line, Path(cuts)):
            for position in missing.intersection(range(start, start + len(records))):
                locations[position] = _location_of(records[position - start], used_text)
                missing.remove(position)
            if not missing:
                break
    for position in missing:
        origin = f"record {position + 1} of a slice of {slice_.describe()}, since changed or gone"
        locations[position] = RecordLocation(origin, "")
    return locations


def origins_in(part: PartDir, rows: list[int]) -> list[RecordLocation]:
    """Return where the record of each of some of a part's rows is."""
    receipt = read_receipt(part)
    if receipt is None:
        return [RecordLocation(f"unknown: a file of {part.root} is lost", "")] * len(rows)
    positions = np.load(part.origins)[rows].tolist() if part.origins.exists() else rows
    records = receipt.records if receipt.source_records is None else receipt.source_records
    # With a record on every line, nothing has to be read.
    if receipt.lines and receipt.lines[1] - receipt.lines[0] + 1 == records:
        file = receipt.slice["pieces"][0]["file"]
        unit = "row" if file["format"] == "parquet" else "line"
        lines = [receipt.lines[0] + position for position in positions]
        return [
            RecordLocation(f"{file['path']}, {unit} {line}", "", file["path"], line)
            for line in lines
        ]
    locations = find_records(receipt.slice, positions, receipt.lines)
    return [locations[position] for position in positions]
