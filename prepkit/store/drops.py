"""A part's list of the records that gave no row, so that an output can explain itself."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec import Struct

from prepkit.kernels.columns import Array, scalars, strings


class Cause(Struct, frozen=True):
    """Where the original of a dropped duplicate is: the slice that holds the record that stayed."""

    dataset: str
    split: str
    slice: dict[str, object]
    recipe: dict[str, object] | None = (
        None  # to read the slice's records, unless they were rewritten
    )


class Drop(NamedTuple):
    """One dropped record. The fields are the columns of the stored file."""

    position: int  # of the record in its slice
    reason: str
    because: str  # a sentence, or for a duplicate its Cause as JSON
    value: float  # what was measured, or NaN
    place: int  # for a duplicate, the position of its original; otherwise -1
    excerpt: str = ""
    piece: int = 0  # among the documents that a rewrite made of its record


@dataclass
class Drops:
    """Collects the dropped documents of a part while it is built."""

    # For each call of `add`, its arguments, with each text replaced by its number in `texts`.
    columns: list[tuple[Array, int, Array, Array, Array]] = field(default_factory=list)
    texts: dict[str, int] = field(default_factory=dict)
    # By row, of documents as a rewrite left them, which the source cannot show.
    excerpts: dict[int, str] = field(default_factory=dict)

    def _number(self, text: str) -> int:
        """Return a text's number in `texts`, where it is added if it is new."""
        return self.texts.setdefault(text, len(self.texts))

    def add(
        self,
        rows: Array,
        reason: str,
        because: str | list[str],
        values: Array | float = np.nan,
        places: Array | int = -1,
    ) -> None:
        """Record that these rows were dropped for one reason.

        The other arguments are as in Drop, and give one value for all the rows or one for each.
        """
        if not len(rows):
            return
        if isinstance(because, str):
            because_numbers = [self._number(because)]
        else:
            because_numbers = [self._number(text) for text in because]
        rows, numbers, values, places = np.broadcast_arrays(rows, because_numbers, values, places)
        self.columns.append((rows, self._number(reason), numbers, values, places))

    def counts(self) -> dict[str, int]:
        """Return how many rows were dropped for each reason."""
        texts = list(self.texts)
        counts = Counter[str]()
        for rows, reason_number, *_ in self.columns:
            counts[texts[reason_number]] += len(rows)
        return dict(counts)

    def as_file(self, positions: Array, pieces: Array) -> bytes:
        """Return the drops as an Arrow file, in the order of their rows.

        For each of the slice's documents, `positions` has its record's position in the slice, and
        `pieces` its number among the documents that were made of that record.
        """
        entries = zip(*(np.broadcast_arrays(*entry) for entry in self.columns), strict=True)
        rows, reasons, because, values, places = map(np.concatenate, entries)
        order = np.argsort(rows)
        rows = rows[order]
        texts = strings(list(self.texts))
        columns = {
            "position": scalars(positions[rows], np.uint32),
            "reason": pa.DictionaryArray.from_arrays(scalars(reasons[order], np.int32), texts),
            "because": pa.DictionaryArray.from_arrays(scalars(because[order], np.int32), texts),
            "value": scalars(values[order], np.float32),
            "place": scalars(places[order], np.int64),
        }
        if self.excerpts:
            columns["excerpt"] = strings([self.excerpts.get(row, "") for row in rows.tolist()])
        if pieces[rows].any():
            columns["piece"] = scalars(pieces[rows], np.uint32)
        batch = pa.record_batch(columns)
        options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        file = pa.BufferOutputStream()
        with pa.ipc.new_file(file, batch.schema, options=options) as writer:
            writer.write_batch(batch)
        return bytes(file.getvalue())


def _as_list(column: pa.Array) -> list[Any]:
    if not pa.types.is_dictionary(column.type):
        return list(column.to_pylist())
    texts = column.dictionary.to_pylist()  # so that each is in memory once
    return [texts[index] for index in column.indices.to_pylist()]


def read_drops(path: Path) -> list[Drop]:
    """Return a part's dropped documents. A column that its file lacks takes the default."""
    batch = pa.ipc.open_file(str(path)).get_batch(0)
    columns = [
        _as_list(batch[name]) if name in batch.schema.names else repeat(Drop._field_defaults[name])
        for name in Drop._fields
    ]
    return list(map(Drop, *columns))
