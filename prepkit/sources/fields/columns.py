"""A batch of records seen column by column, so that a recipe need not visit each record."""

from operator import itemgetter
from typing import Any, Self

from prepkit.sources.fields.lookup import fold
from prepkit.sources.records import Fields


class FieldColumns(dict[str, list[Any]]):
    """The values of each top-level field, for records that all have the same fields."""

    @classmethod
    def of_records(cls, records: list[Fields]) -> Self | None:
        """Return the records' columns, or None if their fields have different names."""
        if len(set(map(len, records))) != 1:
            return None
        try:
            return cls({name: list(map(itemgetter(name), records)) for name in records[0]})
        except KeyError:
            return None

    def of_types(self, name: str, *types: type) -> list[Any] | None:
        """Return a column if it has exactly this name and holds only these types."""
        if name not in self:
            return None
        values = self[name]
        return values if set(map(type, values)) <= set(types) else None

    def optional(self, name: str) -> list[Any] | None:
        """Return a column, or nulls if there is none; but None if another name may stand for it."""
        if name in self:
            return self[name]
        if any(fold(other) == fold(name) for other in self):
            return None
        return [None] * len(next(iter(self.values())))
