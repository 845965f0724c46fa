"""--where: a condition on a document's fields, its folders and the other steps' columns."""

from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np

from prepkit.declarations import Option
from prepkit.errors import InputError, RecordError, counted
from prepkit.kernels.columns import Array
from prepkit.sources.documents import MALFORMED
from prepkit.steps.base import Condition, MeasureBatch, Role, StepReport
from prepkit.steps.expressions import ExpressionStep
from prepkit.store.column_files import Notes
from prepkit.store.manifest import SplitInfo

WHERE = "where"
_TRUE, _FALSE, _NULL, _UNTESTABLE = range(4)


class Where(ExpressionStep, frozen=True, kw_only=True, tag=WHERE):
    """Drops the documents for which the user's SQL condition is false or null."""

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
            raise InputError(f"{self.shown} is not a condition: it gives a {kind.lower()}.")

    def for_split(self, split: str, role: Role) -> Self | None:
        return None if role == "earlier" else self  # held-out splits are filtered too

    @property
    def columns(self) -> np.dtype[Any]:
        return np.dtype([("where_result", "i1")])

    def measure(self, batch: MeasureBatch) -> Array:
        def code(result: object) -> int:
            if isinstance(result, RecordError):
                return _UNTESTABLE
            if result is None:
                return _NULL
            return _TRUE if result else _FALSE

        return np.array(list(map(code, self.results(batch))), np.int8).view(self.columns)

    def conditions(self, columns: Array, notes: Notes) -> Iterator[Condition]:
        results = columns["where_result"]
        yield Condition(MALFORMED, results == _UNTESTABLE, self.untestable, is_quoted=False)
        yield Condition(WHERE, results == _FALSE, f"{self.written} is false", is_quoted=False)
        yield Condition(WHERE, results == _NULL, f"{self.written} is null", is_quoted=False)

    def findings(self, columns: Array, notes: Notes, reached: Array) -> dict[str, Any]:
        nulls = int(np.count_nonzero((columns["where_result"] == _NULL) & reached))
        return super().findings(columns, notes, reached) | {"nulls": nulls}

    def report(self, findings: list[dict[str, Any]], splits: dict[str, SplitInfo]) -> StepReport:
        super().report(findings, splits)
        if nulls := sum(finding["nulls"] for finding in findings):
            records = counted(nulls, "record, which was", "records, which were")
            return StepReport(warnings=(f"--where is null for {records} dropped",))
        return StepReport()
