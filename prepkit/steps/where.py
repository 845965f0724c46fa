"""--where: a condition on a document's fields, its folders and the other steps' columns."""

from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np

from prepkit.declarations import Option
from prepkit.errors import InputError, RecordError
from prepkit.kernels.columns import Array
from prepkit.sources.documents import MALFORMED
from prepkit.steps.base import Batch, Condition, Report, Role
from prepkit.steps.expressions import ExpressionStep
from prepkit.store.column_files import Notes
from prepkit.store.manifest import SplitInfo

WHERE = "where"
_TRUE, _FALSE, _NULL, _UNTESTABLE = range(4)


class Where(ExpressionStep, frozen=True, kw_only=True, tag=WHERE):
    options: ClassVar = (
        Option(
            WHERE,
            str,
            "Keep the records for which this SQL holds, such as \"score >= 3 and lang = 'en'\".",
        ),
    )
    rules: ClassVar = {WHERE: WHERE}
    sees_step_columns: ClassVar = True
    example: ClassVar = "score >= 3 and lang = 'en'"
    hint: ClassVar = "flag"
    role: ClassVar = "condition"

    def require_type(self, kind: str) -> None:
        if kind != "BOOLEAN":
            raise InputError(f"{self.shown} is no condition: it gives a {kind.lower()}.")

    def for_split(self, split: str, role: Role) -> Self | None:
        return None if role == "earlier" else self  # it defines the data, so a test set's too

    @property
    def columns(self) -> np.dtype[Any]:
        return np.dtype([("where_result", "i1")])

    def measure(self, batch: Batch) -> Array:
        def code(result: object) -> int:
            if isinstance(result, RecordError):
                return _UNTESTABLE
            return _NULL if result is None else _TRUE if result else _FALSE

        return np.array(list(map(code, self.results(batch))), np.int8).view(self.columns)

    def conditions(self, columns: Array, notes: Notes) -> Iterator[Condition]:
        results = columns["where_result"]
        yield Condition(MALFORMED, results == _UNTESTABLE, self.untestable, is_quoted=False)
        yield Condition(WHERE, results == _FALSE, f"{self.written} is false", is_quoted=False)
        yield Condition(WHERE, results == _NULL, f"{self.written} is null", is_quoted=False)

    def findings(self, columns: Array, notes: Notes, reached: Array) -> dict[str, Any]:
        nulls = int(np.count_nonzero((columns["where_result"] == _NULL) & reached))
        return super().findings(columns, notes, reached) | {"nulls": nulls}

    def report(self, findings: list[dict[str, Any]], splits: dict[str, SplitInfo]) -> Report:
        super().report(findings, splits)
        if nulls := sum(of_part["nulls"] for of_part in findings):
            return Report((f"--where is null for {nulls:,} record(s), which were dropped",))
        return Report()
