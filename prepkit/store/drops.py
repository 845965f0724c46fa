"""A part's list of the records that gave no row, so that an output can explain itself."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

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


@dataclass
class Drops:
    """`because` is a sentence, or for a copy its Cause as JSON. `values` and `places` go with it:
    what was measured, and the kept record's position."""

    columns: list[tuple[Array, int, Array, Array, Array]] = field(default_factory=list)
    texts: dict[str, int] = field(default_factory=dict)
    # By position, of records as --map left them, which the source cannot show.
    excerpts: dict[int, str] = field(default_factory=dict)

    def _number(self, text: str) -> int:
        return self.texts.setdefault(text, len(self.texts))

    def add(
        self,
        positions: Array,
        reason: str,
        because: str | list[str],
        values: Array | float = np.nan,
        places: Array | int = -1,
    ) -> None:
        if len(positions):
            told = (
                self._number(because)
                if isinstance(because, str)
                else list(map(self._number, because))
            )
            own = np.broadcast_arrays(positions, told, values, places)
            self.columns.append((own[0], self._number(reason), own[1], own[2], own[3]))

    def counts(self) -> dict[str, int]:
        texts, counts = list(self.texts), Counter[str]()
        for positions, reason, *_ in self.columns:
            counts[texts[reason]] += len(positions)
        return dict(counts)

    def write(self, path: Path) -> None:
        whole = zip(*(np.broadcast_arrays(*own) for own in self.columns), strict=True)
        positions, reasons, because, values, places = map(np.concatenate, whole)
        order, texts = np.argsort(positions), strings(list(self.texts))
        batch = pa.record_batch(
            {
                "position": scalars(positions[order], np.uint32),
                "reason": pa.DictionaryArray.from_arrays(scalars(reasons[order], np.int32), texts),
                "because": pa.DictionaryArray.from_arrays(scalars(because[order], np.int32), texts),
                "value": scalars(values[order], np.float32),
                "place": scalars(places[order], np.int64),
            }
        )
        if self.excerpts:
            excerpts = [self.excerpts.get(position, "") for position in positions[order].tolist()]
            batch = batch.append_column("excerpt", strings(excerpts))
        options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        with pa.ipc.new_file(str(path), batch.schema, options=options) as writer:
            writer.write_batch(batch)


def read_drops(path: Path) -> list[Drop]:
    table = pa.ipc.open_file(str(path)).read_all()
    rows = zip(*(column.to_pylist() for column in table.columns), strict=True)
    return [Drop(*row) for row in rows]
