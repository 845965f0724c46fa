"""Steps that work out a user's SQL over a document's fields, its folders and steps' columns."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from msgspec import Struct
from msgspec.structs import replace

from prepkit.declarations import flag
from prepkit.errors import InputError, RecordError, suggest
from prepkit.kernels.columns import Array
from prepkit.sources.documents import Documents
from prepkit.sources.fields.lookup import names_in
from prepkit.sources.fields.usage import Roles
from prepkit.steps import sql
from prepkit.steps.base import Measure, MeasureBatch, Options, StepReport
from prepkit.steps.column_values import ABSENT, search_for_values, values_in, with_fields
from prepkit.steps.context import StepContext
from prepkit.steps.sql_values import (
    NULL,
    SqlType,
    TextReading,
    as_sql,
    reading_of,
)
from prepkit.store.column_files import Notes
from prepkit.store.manifest import SplitInfo

log = logging.getLogger("prepkit")

_MAX_SUGGESTED_COLUMNS = 100

# Documents that can be evaluated together: each one's index in its batch, and its operands' values.
_TypedRows = list[tuple[int, list[Any]]]


def _no_column(column: str, known: list[str], option: str) -> InputError:
    return InputError(
        f"The data has no column {column!r} for {flag(option)}. {suggest(column, known)} "
        f"A text goes in single quotes: '{column}'."
    )


def _are_known(types: tuple[SqlType, ...]) -> bool:
    return all(kind.is_known for kind in types)


def is_number_type(kind: str) -> bool:
    """Return whether DuckDB's name for a type is that of a number."""
    return kind.endswith(("INT", "INTEGER", "DOUBLE", "FLOAT")) or kind.startswith("DECIMAL")


def _input_columns(types: tuple[SqlType, ...], rows: _TypedRows) -> list[sql.InputColumn]:
    return [
        sql.InputColumn(pa.array([values[number] for _, values in rows], kind.arrow), kind.cast)
        for number, kind in enumerate(types)
    ]


def _column_names(sample: Documents) -> list[str]:
    """Return every column of these documents, both after and before they were rewritten."""
    records = [*sample.contents, *map(sample.original, range(len(sample)))]
    names = (name for fields in records if isinstance(fields, dict) for name in names_in(fields))
    return list(dict.fromkeys(names))


def _trial_batch(sample: Documents, context: StepContext) -> MeasureBatch:
    """Return the sample as a batch in which the other steps' columns have no values yet."""
    has_value = np.zeros(len(sample), bool)
    return MeasureBatch(
        documents=sample,
        parts=[],
        columns={
            name: (np.zeros(len(sample), dtype), has_value)
            for name, dtype in context.step_columns.items()
        },
        notes={},
        skip_bad=context.data.read_options.skip_bad,
        count_tokens=lambda documents: np.zeros((len(documents), 3), np.int64),
    )


class Operand(Struct, frozen=True):
    """A column that an expression reads."""

    name: str
    reading: TextReading = "text"
    is_of_step: bool = False  # whether another step makes it, rather than the data holding it


class ExpressionStep(Measure, frozen=True, kw_only=True):
    """A step that evaluates the user's SQL for each document. Its tag is the name of its option."""

    example: ClassVar[str]  # for error messages
    hint: ClassVar[sql.Hint] = None  # what the whole expression is to give
    role: ClassVar[str]  # what the report says that the expression's fields are used as
    not_in_key: ClassVar = ("written", "unseen")
    reads_parts: ClassVar = False
    megabytes_per_second: ClassVar = 15

    written: str  # the expression as the user wrote it, or its start if it is long
    template: str  # the expression with a placeholder for each operand
    operands: tuple[Operand, ...]
    unseen: dict[str, list[str]]  # the columns that planning did not find, with those that it did

    @classmethod
    def expression_in(cls, options: Options) -> str:
        """Return the SQL in the step's option."""
        return str(options[cls.tag()])

    @classmethod
    def _parsed(cls, options: Options) -> sql.Expression:
        written = cls.expression_in(options)
        return sql.parse_expression(written, flag(cls.tag()), cls.example, cls.hint)

    @classmethod
    def check(cls, options: Options) -> None:
        if cls.tag() in options:
            cls._parsed(options)

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        return cls.planned(options, context)

    @classmethod
    def planned(cls, options: Options, context: StepContext, **fields: Any) -> Self | None:
        """Return the step with any further `fields`, after trying it on the first records."""
        if cls.tag() not in options:
            return None
        data = context.data
        template, columns = cls._parsed(options)
        sample = with_fields(data.sample_of(data.first_slices()))
        known = _column_names(sample)
        operands = []
        unseen = {}
        for name, hint in columns:
            values = [value for value, _ in values_in(sample, name) if value is not ABSENT]
            if not values and name.lower() in context.step_columns:  # the data's column comes first
                operands.append(Operand(name.lower(), is_of_step=True))
                continue
            if len(sample) and not values:
                later_values = search_for_values(data, name)
                if later_values is None:
                    option = flag(cls.tag())
                    log.info("The first records have no column %r, which %s reads.", name, option)
                    unseen[name] = known[:_MAX_SUGGESTED_COLUMNS]
                elif later_values:
                    values = later_values
                else:
                    raise _no_column(name, [*known, *context.step_columns], cls.tag())
            operands.append(Operand(name, reading_of(values, hint)))
        step = cls(
            written=sql.shortened(options[cls.tag()]),
            template=template,
            operands=tuple(operands),
            unseen=unseen,
            **fields,
        )
        return step._tried_on(_trial_batch(sample, context))

    @property
    def shown(self) -> str:
        """The flag and its expression, as a message quotes them."""
        return f"{flag(self.tag())} {self.written!r}"

    @property
    def untestable(self) -> str:
        """The explanation for a record that is skipped because the expression fails on it."""
        return f"{flag(self.tag())} cannot be worked out for its values"

    def require_type(self, kind: str) -> None:
        """Raise InputError unless it may give values of this type, as DuckDB names it."""

    def checked(self, result: Any) -> Any:
        """Return a document's result, or a RecordError if no document may have that."""
        return result

    def _tried_on(self, sample: MeasureBatch) -> Self:
        """Return the step as it works on a sample, or raise InputError.

        Texts that look like times are read as times, unless the expression works only on texts.
        """
        if any(operand.reading == "time" for operand in self.operands):
            with suppress(InputError):
                self._require_sound(sample, is_strict=True)
                return self
        operands = tuple(
            replace(operand, reading="text") if operand.reading == "time" else operand
            for operand in self.operands
        )
        step = replace(self, operands=operands)
        step._require_sound(sample, is_strict=False)
        # The other steps' columns are still null, so a result that uses one cannot be checked.
        step.results(sample, are_checked=not any(operand.is_of_step for operand in operands))
        return step

    def _require_sound(self, sample: MeasureBatch, *, is_strict: bool) -> None:
        """Raise InputError if the expression is at fault, and not some record.

        It is if its types do not fit, or if it fails on all records. With `is_strict`, one will do.
        """
        groups, _ = self._group_by_types(sample)
        if not groups:
            return
        types = next(filter(_are_known, groups), next(iter(groups)))
        rows = groups[types]
        columns = _input_columns(types, rows)
        try:
            kind = sql.result_type(self.template, columns, len(rows))
            if is_strict or all(
                isinstance(result, RecordError) for result in self._evaluate(types, rows)
            ):
                sql.evaluate(self.template, columns, len(rows))
        except sql.EvaluationError as error:
            if not _are_known(types):  # a value may yet settle which function is meant
                return
            raise InputError(f"{self.shown} cannot be worked out: {error}.") from None
        if _are_known(types):
            self.require_type(kind)

    @property
    def fields_used(self) -> Roles:
        names = dict.fromkeys(operand.name for operand in self.operands if not operand.is_of_step)
        return tuple((name, self.role) for name in names)

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(operand.name for operand in self.operands if operand.is_of_step)

    def _typed_values(
        self, operand: Operand, batch: MeasureBatch
    ) -> Iterator[tuple[Any, SqlType] | RecordError]:
        """Yield each document's value of an operand with its type, or why it cannot be read."""
        if operand.is_of_step:
            values, has_value = batch.columns[operand.name]
            is_text = values.dtype.kind == "S"
            kind = SqlType(pa.string() if is_text else pa.from_numpy_dtype(values.dtype))
            for value, is_there in zip(values.tolist(), has_value.tolist(), strict=True):
                yield (value if is_there else None), kind
            return
        for value, declared in values_in(batch.documents, operand.name):
            if value is ABSENT:
                yield None, NULL
                continue
            batch.notes.setdefault("seen", {})[operand.name] = True
            try:
                yield (value, SqlType(declared)) if declared else as_sql(value, operand.reading)
            except ValueError:
                expected = "number" if operand.reading == "decimal" else operand.reading
                yield RecordError(
                    f"its {operand.name!r} is {str(value)[:40]!r}, and {flag(self.tag())} takes it "
                    f"for a {expected}"
                )

    def _group_by_types(
        self, batch: MeasureBatch
    ) -> tuple[dict[tuple[SqlType, ...], _TypedRows], dict[int, RecordError]]:
        """Group the documents by their operands' types. Also return each unreadable one's error."""
        columns = [list(self._typed_values(operand, batch)) for operand in self.operands]
        errors = {}
        # Arrow's types hash slowly, so documents are first grouped by the ids of those objects.
        rows_by_ids = defaultdict(list)
        types_by_ids: dict[tuple[int, ...], tuple[SqlType, ...]] = {}
        for index in range(len(batch)):
            cells = [column[index] for column in columns]
            typed = [cell for cell in cells if not isinstance(cell, RecordError)]
            if len(typed) < len(cells):
                errors[index] = next(cell for cell in cells if isinstance(cell, RecordError))
                continue
            ids = tuple([id(kind.arrow) ^ hash(kind.cast) for _, kind in typed])
            types_by_ids.setdefault(ids, tuple(kind for _, kind in typed))
            rows_by_ids[ids].append((index, [value for value, _ in typed]))
        groups = defaultdict[tuple[SqlType, ...], _TypedRows](list)
        for ids, rows in rows_by_ids.items():
            groups[types_by_ids[ids]] += rows
        return groups, errors

    def _evaluate(self, types: tuple[SqlType, ...], rows: _TypedRows) -> list[Any]:
        """Return each row's result, or the error that it alone causes, found by halving."""
        columns = _input_columns(types, rows)
        try:
            return sql.evaluate(self.template, columns, len(rows))
        except sql.EvaluationError as error:
            failure = RecordError(f"{flag(self.tag())} cannot be worked out for it: {error}")
        try:
            sql.result_type(self.template, columns, len(rows))
        except sql.EvaluationError:  # such types fail whatever their values
            return [failure if _are_known(types) else None] * len(rows)
        if len(rows) == 1:
            return [failure]
        middle = len(rows) // 2
        return self._evaluate(types, rows[:middle]) + self._evaluate(types, rows[middle:])

    def results(self, batch: MeasureBatch, *, are_checked: bool = True) -> list[Any]:
        """Return each document's result. Where bad records are skipped, it may be a RecordError."""
        groups, errors = self._group_by_types(batch)
        results: list[Any] = [None] * len(batch)
        for types, rows in groups.items():
            for (index, _), result in zip(rows, self._evaluate(types, rows), strict=True):
                needs_check = are_checked and not isinstance(result, RecordError)
                results[index] = self.checked(result) if needs_check else result
        for index, error in errors.items():
            results[index] = error
        for index, result in enumerate(results):
            if isinstance(result, RecordError):
                batch.refuse(index, result)
                break
        return results

    def findings(self, columns: Array, notes: Notes, reached: Array) -> dict[str, Any]:
        return {"seen": list(notes.get("seen", ()))}

    def report(self, findings: list[dict[str, Any]], splits: dict[str, SplitInfo]) -> StepReport:
        for name, known in self.unseen.items():
            if not any(name in finding["seen"] for finding in findings):
                raise _no_column(name, known, self.tag())
        return StepReport()
