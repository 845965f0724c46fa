"""--dedup-within and --prefer: among which documents copies are looked for, and which one stays."""

import re
from collections.abc import Iterator
from datetime import date, datetime
from typing import Any, ClassVar, Self

import numpy as np
import xxhash

from prepkit.declarations import Option, flag
from prepkit.errors import InputError, RecordError
from prepkit.kernels.columns import Array
from prepkit.kernels.minhash import utf8
from prepkit.kernels.sorting import sortable_bits
from prepkit.sources.documents import MALFORMED
from prepkit.steps.base import Condition, MeasureBatch, Options
from prepkit.steps.context import StepContext
from prepkit.steps.duplicate_search import COPY_GROUP, LEAST_PREFERRED, PREFERENCE
from prepkit.steps.duplicates import drops_copies
from prepkit.steps.expressions import ExpressionStep, is_number_type
from prepkit.store.column_files import Notes

_DIRECTION = re.compile(r"\s+(asc|desc)(\s+nulls\s+last)?\s*$", re.IGNORECASE)


class _DedupExpression(ExpressionStep, frozen=True, kw_only=True):
    """An expression whose value for each document is stored for the search for duplicates."""

    @classmethod
    def check(cls, options: Options) -> None:
        name = cls.options[0].name
        if name in options and not drops_copies(options):
            raise InputError(f"{flag(name)} goes with --dedup exact, near or prompt.")
        super().check(options)

    @property
    def _failure_column(self) -> str:
        return f"is untestable by {self.tag()}"

    def _columns_of(self, name: str, values: Array, results: list[Any]) -> Array:
        """Return rows that hold `values` in the column `name`, and mark each failed result."""
        columns = np.empty(len(results), self.columns)
        columns[name] = values
        columns[self._failure_column] = [isinstance(result, RecordError) for result in results]
        return columns

    def conditions(self, columns: Array, notes: Notes) -> Iterator[Condition]:
        yield Condition(MALFORMED, columns[self._failure_column], self.untestable, is_quoted=False)


class DedupWithin(_DedupExpression, frozen=True, kw_only=True, tag="dedup_within"):
    """Hashes each document's value of --dedup-within. Only equal values can be duplicates."""

    options: ClassVar = (
        Option(
            "dedup_within",
            str,
            "Only records with the same value in this column are copies, such as dump or language.",
        ),
    )
    example: ClassVar = "dump"
    hint: ClassVar = "unchanged"
    role: ClassVar = "group of copies"

    @classmethod
    def check(cls, options: Options) -> None:
        super().check(options)
        if "dedup_within" in options and "against" in options:
            raise InputError(
                "--against compares with whole outputs, so it takes no --dedup-within."
            )

    @property
    def columns(self) -> np.dtype[Any]:
        return np.dtype([(COPY_GROUP, "<u8"), (self._failure_column, "?")])

    def measure(self, batch: MeasureBatch) -> Array:
        results = self.results(batch)
        # 7, 7.0 and "7" are one value.
        texts = (str(result).removesuffix(".0") for result in results)
        hashes = np.array([xxhash.xxh3_64_intdigest(utf8(text)) for text in texts], np.uint64)
        return self._columns_of(COPY_GROUP, hashes, results)


def _as_number(result: Any) -> float:
    """Return a number, a flag or a time as a float. No value becomes NaN."""
    if result is None or isinstance(result, RecordError):
        return np.nan
    if isinstance(result, datetime):
        return (result.replace(tzinfo=None) - datetime(1970, 1, 1)).total_seconds()
    if isinstance(result, date):
        return (result - date(1970, 1, 1)).total_seconds()
    return float(result)


class Prefer(_DedupExpression, frozen=True, kw_only=True, tag="prefer"):
    """Ranks each document by --prefer, which decides which of some duplicates stays."""

    options: ClassVar = (
        Option(
            "prefer",
            str,
            'Which copy stays: the first by a number or a time, such as "date desc". Default: the '
            "earliest in the data.",
        ),
    )
    example: ClassVar = "date desc"
    role: ClassVar = "preference"

    is_descending: bool = False

    @classmethod
    def expression_in(cls, options: Options) -> str:
        return _DIRECTION.sub("", options["prefer"])

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        direction = _DIRECTION.search(options.get("prefer", ""))
        is_descending = bool(direction and direction[1].lower() == "desc")
        return cls.planned(options, context, is_descending=is_descending)

    def require_type(self, kind: str) -> None:
        if not (is_number_type(kind) or kind.startswith(("BOOLEAN", "DATE", "TIMESTAMP"))):
            raise InputError(
                f"{self.shown} gives a {kind.lower()}, and copies are ordered by a number or a "
                "time. Convert it, as in \"strptime(day, '%d/%m/%Y') desc\" or "
                "\"replace(dump[9:], '-', '')::int desc\"."
            )

    @property
    def columns(self) -> np.dtype[Any]:
        return np.dtype([(PREFERENCE, "<u8"), (self._failure_column, "?")])

    def measure(self, batch: MeasureBatch) -> Array:
        """Return each document's preference: the lowest wins, and one with no value comes last."""
        results = self.results(batch)
        numbers = np.array(list(map(_as_number, results)), np.float64)
        if self.is_descending:
            numbers = -numbers
        preferences = np.where(np.isnan(numbers), LEAST_PREFERRED, sortable_bits(numbers))
        return self._columns_of(PREFERENCE, preferences, results)
