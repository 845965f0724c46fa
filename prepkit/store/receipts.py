"""A part's receipt: what went in, what came out, and what was dropped or cut."""

from typing import Any

import msgspec
from msgspec import Struct

from prepkit.store.paths import PartDir, damage_mark


class Receipt(Struct, frozen=True, kw_only=True):
    slice: dict[str, Any]
    input_sha256: str
    engine: str
    records: int  # always kept + the sum of dropped
    kept: int
    dropped: dict[str, int]
    counts: dict[str, int]
    label_counts: dict[str, int]
    warnings: list[str]
    skipped: list[str]  # each malformed record's file, line and cause
    chunks: list[tuple[int, int]]
    size: int
    sha256: str


def read_receipt(part: PartDir) -> Receipt | None:
    """The receipt of a part that is there, has its full size and has failed no check."""
    try:
        receipt = msgspec.json.decode(part.receipt.read_bytes(), type=Receipt)
        is_whole = part.data.stat().st_size == receipt.size and not damage_mark(part.data).exists()
        return receipt if is_whole else None
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        return None
