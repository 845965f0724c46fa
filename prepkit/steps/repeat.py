"""--repeat: how many times each document comes in an epoch. It is stored once, with that number."""

from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np

from prepkit.declarations import Option
from prepkit.errors import InputError, RecordError
from prepkit.kernels.columns import Array
from prepkit.sources.documents import MALFORMED
from prepkit.steps.base import Condition, MeasureBatch, Options, Role
from prepkit.steps.context import StepContext
from prepkit.steps.expressions import ExpressionStep, is_number_type
from prepkit.steps.sample import SAMPLE_HASH, SAMPLE_KEY_LIMIT, sample_keys
from prepkit.store.column_files import Notes
from prepkit.store.column_info import REPEATS

REPEAT = "repeat"
MAX_REPEATS = 1000
_UNTESTABLE = -1
_SEED = 2**63  # which no --sample-seed can be, so the two draws have nothing in common


class Repeat(ExpressionStep, frozen=True, kw_only=True, tag=REPEAT):
    """Works out how often each training document is repeated, and drops those that get 0."""

    options: ClassVar = (
        Option(
            REPEAT,
            str,
            'How many times a training record comes in an epoch, as SQL, such as "case when '
            'score > 4 then 3 else 1 end". 0 drops it, and a fraction is drawn.',
        ),
    )
    rules: ClassVar = {REPEAT: REPEAT}
    public: ClassVar = (REPEATS,)
    is_always_stored: ClassVar = True
    is_sample: ClassVar = True
    sees_step_columns: ClassVar = True
    example: ClassVar = "case when score > 4 then 3 else 1 end"
    hint: ClassVar = "number"
    role: ClassVar = "repeats"

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        if REPEAT in options and context.has_linked_rows:
            raise InputError("--repeat does not go with this recipe, whose rows refer to others.")
        return super().plan(options, context)

    def require_type(self, kind: str) -> None:
        if not is_number_type(kind):
            raise InputError(f'{self.shown} does not give a number. An example: "{self.example}".')

    def for_split(self, split: str, role: Role) -> Self | None:
        return self if role == "train" else None

    @property
    def reads(self) -> tuple[str, ...]:
        return (*super().reads, SAMPLE_HASH)

    @property
    def columns(self) -> np.dtype[Any]:
        return np.dtype([(REPEATS, "<i4")])

    def checked(self, result: Any) -> Any:
        if result is None:
            return RecordError("--repeat is null for it. Give a case an else, or use coalesce")
        if not 0 <= float(result) <= MAX_REPEATS:
            return RecordError(
                f"--repeat is {result} for it, and must be from 0 to {MAX_REPEATS:,}"
            )
        return result

    def measure(self, batch: MeasureBatch) -> Array:
        results = self.results(batch)
        times = [_UNTESTABLE if isinstance(result, RecordError) else result for result in results]
        whole, fraction = np.divmod(np.array(times, float), 1)
        hashes, _ = batch.columns[SAMPLE_HASH]
        is_rounded_up = sample_keys(hashes, _SEED) < fraction * SAMPLE_KEY_LIMIT
        return np.where(is_rounded_up, whole + 1, whole).astype("<i4").view(self.columns)

    def conditions(self, columns: Array, notes: Notes) -> Iterator[Condition]:
        yield Condition(MALFORMED, columns[REPEATS] < 0, self.untestable, is_quoted=False)
        yield Condition(REPEAT, columns[REPEATS] == 0, "--repeat is 0 for it", is_quoted=False)
