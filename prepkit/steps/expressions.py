"""Steps that work out a user's SQL over a document's fields, its folders and steps' columns."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, ClassVar, Self
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from msgspec import Struct
from msgspec.structs import replace

from prepkit.declarations import flag
from prepkit.errors import InputError, RecordError, suggest
from prepkit.kernels.columns import Array
from prepkit.sources.documents import Documents
from prepkit.sources.fields.lookup import names_in, optional_value
from prepkit.sources.fields.usage import Roles
from prepkit.sources.read import SliceReader
from prepkit.sources.records import Fields
from prepkit.sources.rewritten import packed
from prepkit.sources.sampling import SlicedData
from prepkit.sources.slicing import uncut
from prepkit.steps import sql
from prepkit.steps.base import Batch, Measure, Options, Report, StepContext
from prepkit.steps.sql_values import (
    NULL,
    SqlType,
    TextReading,
    as_sql,
    is_text_type,
    reading_of,
    type_in,
)
from prepkit.store.column_files import Notes
from prepkit.store.manifest import SplitInfo

log = logging.getLogger("prepkit")

_MAX_SEARCHED_BYTES = 32 << 20  # for a column that the first records lack
_ABSENT = object()


@lru_cache(maxsize=64)
def _folder_columns(path: str) -> Fields:
    """Return what Hive's folders, such as lang=en/, say of a file's records."""
    pairs = (folder.partition("=") for folder in path.split("/")[:-1])
    found = {unquote(name): unquote(value) for name, equals, value in pairs if equals}
    return {name: None if v == "__HIVE_DEFAULT_PARTITION__" else v for name, v in found.items()}


def _values(documents: Documents, column: str) -> Iterator[tuple[Any, pa.DataType | None]]:
    """Yield each document's value, or _ABSENT, with the type that its file declares for it."""
    schema = declared = None
    for index, record in enumerate(documents.records):
        value = optional_value(documents.holder_of(index, column), column, _ABSENT)
        if value is _ABSENT:
            yield optional_value(_folder_columns(record.origin.path), column, _ABSENT), None
            continue
        source = documents.originals[index] if documents.originals else record
        if source.origin.schema is not schema:
            schema = source.origin.schema
            declared = schema and type_in(pa.struct(schema), column)
            declared = None if declared is None or is_text_type(declared) else declared
        if declared is not None and documents.originals:  # unless a rewrite has changed it
            original = optional_value(documents.original(index), column)
            is_unchanged = packed(original) == packed(value)
            yield (original, declared) if is_unchanged else (value, None)
        else:
            yield value, declared


def _with_fields(documents: Documents) -> Documents:
    return documents.take(np.flatnonzero([isinstance(c, dict) for c in documents.contents]))


def _search(data: SlicedData, column: str) -> list[Any] | None:
    """Return some later values of a column: none if it has none, or None if that is not known."""
    size = 0
    for slice_ in (slice_ for slices in data.splits.values() for slice_ in uncut(slices)):
        if any(piece.file.is_remote for piece in slice_.pieces):
            return None
        reader = SliceReader(slice_, None, data.save_dir.cuts)
        for _, records in reader.batches():
            documents = data.rewrites.apply(records) if data.rewrites else Documents.of(records)
            values = [value for value, _ in _values(_with_fields(documents), column)]
            if present := [value for value in values if value is not _ABSENT]:
                return present
            if size + reader.size > _MAX_SEARCHED_BYTES:
                return None
        size += reader.size
    return []


def _no_column(column: str, known: list[str], option: str) -> InputError:
    return InputError(
        f"The data has no column {column!r} for {flag(option)}. {suggest(column, known)} "
        f"A text goes in single quotes: '{column}'."
    )


def _are_known(types: tuple[SqlType, ...]) -> bool:
    return all(kind.is_known for kind in types)


def is_number_type(kind: str) -> bool:
    return kind.endswith(("INT", "INTEGER", "DOUBLE", "FLOAT")) or kind.startswith("DECIMAL")


class Operand(Struct, frozen=True):
    name: str
    reading: TextReading = "text"
    is_of_step: bool = False


class ExpressionStep(Measure, frozen=True, kw_only=True):
    """Its tag is the name of its option."""

    example: ClassVar[str]
    hint: ClassVar[sql.Hint] = None  # of what the whole is to give
    role: ClassVar[str]  # that of the fields which it reads
    not_in_key: ClassVar = ("written", "unseen")
    reads_parts: ClassVar = False
    megabytes_per_second: ClassVar = 15

    written: str  # or its start
    template: str
    operands: tuple[Operand, ...]
    unseen: dict[str, list[str]]  # the columns that planning did not find, with those that it did

    @classmethod
    def expression_in(cls, options: Options) -> str:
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
        if cls.tag() not in options:
            return None
        data = context.data
        template, columns = cls._parsed(options)
        sample = _with_fields(data.sample_of(data.first_slices()))
        records = [*sample.contents, *map(sample.original, range(len(sample)))]
        known = list(dict.fromkeys(n for f in records if isinstance(f, dict) for n in names_in(f)))
        operands = []
        unseen = {}
        for name, hint in columns:
            values: list[Any] | None = [v for v, _ in _values(sample, name) if v is not _ABSENT]
            if not values and name.lower() in context.step_columns:  # the data's own comes first
                operands.append(Operand(name.lower(), is_of_step=True))
                continue
            if len(sample) and not values:
                if (values := _search(data, name)) == []:
                    raise _no_column(name, [*known, *context.step_columns], cls.tag())
                if values is None:
                    log.info(
                        "The first records have no column %r, which %s reads.",
                        name,
                        flag(cls.tag()),
                    )
                    unseen[name] = known[:100]
            operands.append(Operand(name, reading_of(values or [], hint)))
        step = cls(
            written=sql.shortened(options[cls.tag()]),
            template=template,
            operands=tuple(operands),
            unseen=unseen,
            **fields,
        )
        no_values = np.zeros(len(sample), bool)
        of_steps = {
            n: (np.zeros(len(sample), t), no_values) for n, t in context.step_columns.items()
        }
        batch = Batch(sample, [], of_steps, {}, data.read_options.skip_bad, lambda _: no_values)
        return step._tried_on(batch)

    @property
    def shown(self) -> str:
        return f"{flag(self.tag())} {self.written!r}"

    @property
    def untestable(self) -> str:
        return f"{flag(self.tag())} cannot be worked out for its values"

    def require_type(self, kind: str) -> None:
        """Raise InputError unless it may give values of this type, as DuckDB names it."""

    def checked(self, result: Any) -> Any:
        """Return a document's result, or a RecordError if no document may have that."""
        return result

    def _tried_on(self, sample: Batch) -> Self:
        """Texts that look like times are read so, unless the condition takes them for texts."""
        if any(operand.reading == "time" for operand in self.operands):
            with suppress(InputError):
                self._require_sound(sample, is_strict=True)
                return self
        as_texts = (replace(o, reading="text") if o.reading == "time" else o for o in self.operands)
        step = replace(self, operands=tuple(as_texts))
        step._require_sound(sample, is_strict=False)
        step.results(sample, are_checked=not any(operand.is_of_step for operand in step.operands))
        return step

    def _require_sound(self, sample: Batch, *, is_strict: bool) -> None:
        """Raise InputError if the expression is at fault, and not some record."""
        groups = self._by_types(sample, {})
        complete = [(types, rows) for types, rows in groups.items() if _are_known(types)]
        for types, rows in complete[:1] or list(groups.items())[:1]:
            columns = self._columns(types, [values for _, values in rows])
            try:
                kind = sql.result_type(self.template, columns, len(rows))
                if is_strict or all(isinstance(r, RecordError) for r in self._results(types, rows)):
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

    def _typed(self, operand: Operand, batch: Batch) -> Iterator[tuple[Any, SqlType] | RecordError]:
        if operand.is_of_step:
            values, has_value = batch.columns[operand.name]
            kind = SqlType(
                pa.string() if values.dtype.kind == "S" else pa.from_numpy_dtype(values.dtype)
            )
            for value, is_there in zip(values.tolist(), has_value.tolist(), strict=True):
                yield (value if is_there else None), kind
            return
        for value, declared in _values(batch.documents, operand.name):
            if value is _ABSENT:
                yield None, NULL
                continue
            batch.notes.setdefault("seen", {})[operand.name] = True
            try:
                yield (value, SqlType(declared)) if declared else as_sql(value, operand.reading)
            except ValueError:
                wanted = "number" if operand.reading == "decimal" else operand.reading
                yield RecordError(
                    f"its {operand.name!r} is {str(value)[:40]!r}, and {flag(self.tag())} takes it "
                    f"for a {wanted}"
                )

    def _by_types(
        self, batch: Batch, errors: dict[int, RecordError]
    ) -> dict[tuple[SqlType, ...], list[tuple[int, list[Any]]]]:
        """Group the documents, each with its values, by their types. The others go to `errors`."""
        columns = [list(self._typed(operand, batch)) for operand in self.operands]
        groups = defaultdict(list)
        by_identity: dict[tuple[int, ...], tuple[SqlType, ...]] = {}  # Arrow's types hash slowly
        for index in range(len(batch)):
            cells = [column[index] for column in columns]
            typed = [cell for cell in cells if not isinstance(cell, RecordError)]
            if len(typed) < len(cells):
                errors[index] = next(cell for cell in cells if isinstance(cell, RecordError))
                continue
            identity = tuple([id(kind.arrow) ^ hash(kind.cast) for _, kind in typed])
            by_identity.setdefault(identity, tuple(kind for _, kind in typed))
            groups[identity].append((index, [value for value, _ in typed]))
        by_types = defaultdict[tuple[SqlType, ...], list[tuple[int, list[Any]]]](list)
        for identity, rows in groups.items():
            by_types[by_identity[identity]] += rows
        return by_types

    @staticmethod
    def _columns(types: tuple[SqlType, ...], rows: list[list[Any]]) -> list[sql.Column]:
        return [
            sql.Column(pa.array([row[place] for row in rows], kind.arrow), kind.cast)
            for place, kind in enumerate(types)
        ]

    def _results(self, types: tuple[SqlType, ...], rows: list[tuple[int, list[Any]]]) -> list[Any]:
        """Return each row's result, or the error that it alone causes."""
        columns = self._columns(types, [values for _, values in rows])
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
        return self._results(types, rows[:middle]) + self._results(types, rows[middle:])

    def results(self, batch: Batch, *, are_checked: bool = True) -> list[Any]:
        """Return each document's result. Where bad records are skipped, it may be a RecordError."""
        errors: dict[int, RecordError] = {}
        results: list[Any] = [None] * len(batch)
        for types, rows in self._by_types(batch, errors).items():
            for (index, _), result in zip(rows, self._results(types, rows), strict=True):
                is_sound = are_checked and not isinstance(result, RecordError)
                results[index] = self.checked(result) if is_sound else result
        for index, error in errors.items():
            results[index] = error
        for index, result in enumerate(results):
            if isinstance(result, RecordError):
                batch.refuse(index, result)
                break
        return results

    def findings(self, columns: Array, notes: Notes, reached: Array) -> dict[str, Any]:
        return {"seen": list(notes.get("seen", ()))}

    def report(self, findings: list[dict[str, Any]], splits: dict[str, SplitInfo]) -> Report:
        for name, known in self.unseen.items():
            if not any(name in of_part["seen"] for of_part in findings):
                raise _no_column(name, known, self.tag())
        return Report()
