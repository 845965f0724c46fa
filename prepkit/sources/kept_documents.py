"""Finding again the documents that gave a sealed part its rows."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from prepkit.errors import InputError
from prepkit.sources.documents import DocumentReader, Documents, SourceDocuments
from prepkit.sources.pieces import require_unchanged
from prepkit.sources.records import Slice
from prepkit.sources.removals import REMOVAL, remove
from prepkit.sources.rewritten import RewrittenDocuments, rewrite_receipt
from prepkit.store.column_files import ColumnFile
from prepkit.store.drops import read_drops
from prepkit.store.parts import read_receipt
from prepkit.store.paths import PartDir

_PIECE_BITS = 32


def _document_id(position: Any, piece: Any) -> Any:
    """Return one number for a record's position and a piece of it, or an array for arrays."""
    return position << _PIECE_BITS | piece


class KeptDocuments:
    """The documents that a sealed part was made from, read again from the source or the cache.

    It raises InputError if they cannot be read. The message is only the cause, so that the caller
    can add a remedy.
    """

    def __init__(self, part: PartDir, *, is_rewritten: bool) -> None:
        receipt = read_receipt(part)
        if receipt is None:
            raise InputError("a part has lost its receipt")
        self._part = part
        self.receipt = receipt
        self.slice = msgspec.convert(receipt.slice, Slice)
        self._rewritten = self.cached_file(receipt.documents) if receipt.documents else None
        if not is_rewritten:
            self.require_source()
        elif not (self._rewritten and rewrite_receipt(self._rewritten)):
            raise InputError("its records were rewritten, and the result is no longer stored")

    def cached_file(self, relative: str) -> Path:
        """Return the path of a step's result, which the receipt gives relative to the part."""
        return (self._part.root / relative).resolve()

    def require_source(self) -> None:
        """Raise InputError unless the source files are as they were."""
        for file in {piece.file for piece in self.slice.pieces}:
            try:
                require_unchanged(file)
            except InputError:
                raise InputError(f"its source {file.path} has changed or gone") from None

    def trained_batches(self, cuts: Path, kept: list[str], text_column: str) -> Iterator[Documents]:
        """Yield the documents without the stretches that steps have removed."""
        removals = [ColumnFile(self.cached_file(f)).details(REMOVAL) for f in self.receipt.removals]
        for documents in self.batches(cuts, kept):
            for step_removals in removals:
                remove(documents, step_removals, text_column)
            yield documents

    def batches(self, cuts: Path, original_columns: list[str] | None = None) -> Iterator[Documents]:
        """Yield the documents that gave rows, with these columns of their source records."""
        reader: DocumentReader = SourceDocuments(self.slice, None, cuts)
        dropped = np.empty(0, np.int64)
        if self._rewritten:
            reader = RewrittenDocuments(self._rewritten, self.slice, cuts, original_columns)
            drops = read_drops(self._part.drops) if self.receipt.drops_size else []
            dropped = np.array([_document_id(drop.position, drop.piece) for drop in drops], int)
        if self._part.origins.exists():
            kept_positions = np.unique(np.load(self._part.origins)).astype(np.int64)
        else:
            kept_positions = np.arange(sum(rows for rows, _ in self.receipt.chunks))
        for documents in reader.batches():
            positions = documents.positions
            first, last = kept_positions.searchsorted([positions[0], positions[-1] + 1])
            is_kept = np.isin(positions, kept_positions[first:last])
            is_kept &= ~np.isin(_document_id(positions, documents.pieces), dropped)
            if is_kept.any():
                yield documents.take(np.flatnonzero(is_kept))
        if self.receipt.source_records not in (None, reader.receipt().records):
            raise InputError(f"{self.slice.describe()} has changed since the output was made.")
