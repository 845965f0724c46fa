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
    """The slice that holds the kept record which another is a copy of."""

    dataset: str
    split: str
    slice: dict[str, object]
    recipe: dict[str, object] | None = None  # that reads its records, unless --map changes them


class Drop(NamedTuple):
    position: int
    reason: str
    because: str
    value: float
    place: int
    excerpt: str = ""
    piece: int = 0  # among the documents that a rewrite made of its record


@dataclass
class Drops:
    """`because` is a sentence, or for a copy its Cause as JSON. `values` and `places` go with it:
    what was measured, and the kept record's position."""

    columns: list[tuple[Array, int, Array, Array, Array]] = field(default_factory=list)
    texts: dict[str, int] = field(default_factory=dict)
    # By row, of documents as a rewrite left them, which the source cannot show.
    excerpts: dict[int, str] = field(default_factory=dict)

    def _number(self, text: str) -> int:
        return self.texts.setdefault(text, len(self.texts))

    def add(
        self,
        rows: Array,
        reason: str,
        because: str | list[str],
        values: Array | float = np.nan,
        places: Array | int = -1,
    ) -> None:
        if len(rows):
            told = (
                self._number(because)
                if isinstance(because, str)
                else list(map(self._number, because))
            )
            own = np.broadcast_arrays(rows, told, values, places)
            self.columns.append((own[0], self._number(reason), own[1], own[2], own[3]))

    def counts(self) -> dict[str, int]:
        texts, counts = list(self.texts), Counter[str]()
        for positions, reason, *_ in self.columns:
            counts[texts[reason]] += len(positions)
        return dict(counts)

    def as_file(self, positions: Array, pieces: Array) -> bytes:
        """`positions` and `pieces` say where each of the slice's documents comes from."""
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


def _values(column: pa.Array) -> list[Any]:
    if not pa.types.is_dictionary(column.type):
        return list(column.to_pylist())
    texts = column.dictionary.to_pylist()  # so that each is in memory once
    return [texts[index] for index in column.indices.to_pylist()]


def read_drops(path: Path) -> list[Drop]:
    batch = pa.ipc.open_file(str(path)).get_batch(0)
    columns = [
        _values(batch[name]) if name in batch.schema.names else repeat(Drop._field_defaults[name])
        for name in Drop._fields
    ]
    return list(map(Drop, *columns))
