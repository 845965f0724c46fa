"""Records that are read together, a block at a time, with no Python object for each of them."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import repeat
from typing import Any

import msgspec

from prepkit.sources.records import Fields, Origin, Record

BLOCK_BYTES = 1 << 20
MAX_BLOCK_RECORDS = 4096

to_msgpack = msgspec.msgpack.Encoder(enc_hook=repr).encode


class RecordBlock(Sequence[Record]):
    """Neighbouring records of one file. Each becomes a `Record` only once one is asked for."""

    def __init__(self, origin: Origin, numbers: Sequence[int]) -> None:
        self._origin = origin
        self._numbers = numbers  # each record's line or row

    @abstractmethod
    def payloads(self) -> Sequence[Fields | bytes]:
        """Return each record's fields, or its JSON."""

    @abstractmethod
    def content(self) -> bytes:
        """Return bytes that change whenever a record does, for the input's hash."""

    @cached_property
    def _records(self) -> list[Record]:
        return list(map(Record, self.payloads(), repeat(self._origin), self._numbers))

    @property
    def is_untouched(self) -> bool:
        """Whether no `Record` has been handed out, whose payload might have been changed."""
        return "_records" not in vars(self)

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        return self._records[index]

    def __iter__(self) -> Iterator[Record]:
        return iter(self._records)


class JsonLinesBlock(RecordBlock):
    """Lines of JSON that are not yet parsed. None of them is blank."""

    def __init__(self, origin: Origin, numbers: Sequence[int], lines: list[bytes]) -> None:
        super().__init__(origin, numbers)
        self._lines = lines

    def payloads(self) -> list[bytes]:
        return self._lines

    def content(self) -> bytes:
        return b"".join(self._lines)


class TableBlock(RecordBlock):
    """Rows of a Parquet or Arrow file, as a list of values for each column."""

    def __init__(
        self, origin: Origin, numbers: Sequence[int], columns: dict[str, list[Any]]
    ) -> None:
        super().__init__(origin, numbers)
        self.columns = columns

    def payloads(self) -> list[Fields]:
        if not self.columns:
            return [{} for _ in self._numbers]
        rows = zip(*self.columns.values(), strict=True)
        return list(map(dict, map(zip, repeat(tuple(self.columns)), rows)))

    def content(self) -> bytes:
        return to_msgpack(self.columns)
