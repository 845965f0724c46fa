"""--min-tokens and --max-tokens, by a trial of the recipe on each document.

The trial also shows which documents give no row, so that none of them is kept in a copy's place.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from prepkit.declarations import Option, flag
from prepkit.errors import InputError, counted
from prepkit.kernels.columns import Array
from prepkit.steps.base import (
    LEFT_TO_RECIPE,
    Condition,
    Measure,
    MeasureBatch,
    Options,
    Resources,
    Role,
)
from prepkit.steps.context import StepContext
from prepkit.steps.duplicates import LINES, LINES_REMOVED, dedup_modes, drops_copies
from prepkit.store.column_files import Notes

TOKEN_COUNT = "token_count"
MIN_TOKENS = "min_tokens"
MAX_TOKENS = "max_tokens"


def _explain(counts: Array, rows: Array) -> list[str]:
    return [f"it has {counted(count, 'token')}" for count in counts[rows].tolist()]


class TokenCount(Measure, frozen=True, kw_only=True, tag="token_count"):
    """Counts each document's tokens, and drops those that have too few or too many."""

    options: ClassVar = (
        Option(MIN_TOKENS, int, "Drop a record that gives fewer tokens.", least=1),
        Option(MAX_TOKENS, int, "Drop a record that gives more tokens.", least=1),
    )
    rules: ClassVar = {MIN_TOKENS: MIN_TOKENS, MAX_TOKENS: MAX_TOKENS}
    thresholds: ClassVar = (MIN_TOKENS, MAX_TOKENS, "precedes_copies")
    public: ClassVar = (TOKEN_COUNT,)
    reads_parts: ClassVar = False
    is_costly: ClassVar = True
    needs_tokenizer: ClassVar = True

    min_tokens: int | None = None
    max_tokens: int | None = None
    precedes_copies: bool = False  # whether it must find the documents with no row for --dedup
    follows_lines: bool = False  # so that it counts what is left of a text

    @classmethod
    def check(cls, options: Options) -> None:
        if options.get(MIN_TOKENS, 0) > options.get(MAX_TOKENS, 2**62):
            raise InputError("--min-tokens is above --max-tokens, so no record could stay.")

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self:
        """Return the step for every dataset, as other steps may read its column."""
        is_compared = drops_copies(options) or "against" in options
        has_originals = is_compared and any(map(drops_copies, context.job_options))
        return cls(
            min_tokens=options.get(MIN_TOKENS),
            max_tokens=options.get(MAX_TOKENS),
            precedes_copies=has_originals and context.may_give_no_row,
            follows_lines=LINES in dedup_modes(options),
        )

    def for_split(self, split: str, role: Role) -> Self | None:
        is_asked_for = self.min_tokens or self.max_tokens or self.precedes_copies
        return super().for_split(split, role) if is_asked_for else None

    def require_fit(self, output: Path, row_length: int | None) -> None:
        for name, limit in ((MIN_TOKENS, self.min_tokens), (MAX_TOKENS, self.max_tokens)):
            if row_length and limit and limit >= row_length:
                raise InputError(
                    f"{flag(name)} counts a record's stored tokens, and its rows end at --seq-len "
                    f"{row_length}. Give a lower number, or raise --seq-len. To drop the records "
                    "that are longer than a row, give --overlong drop."
                )

    @property
    def resources(self) -> Resources:
        return Resources(megabytes=2048)

    @property
    def follows(self) -> tuple[str, ...]:
        return (LINES_REMOVED,) if self.follows_lines else ()

    @property
    def columns(self) -> np.dtype[Any]:
        return np.dtype([(TOKEN_COUNT, "<i8"), ("shortest_side", "<i8"), ("longest_side", "<i8")])

    def measure(self, batch: MeasureBatch) -> Array:
        return batch.count_tokens(batch.documents).view(self.columns).reshape(-1)

    def conditions(self, columns: Array, notes: Notes) -> Iterator[Condition]:
        yield Condition(LEFT_TO_RECIPE, columns[TOKEN_COUNT] == 0)
        # A record may have several sides, such as a pair's chosen and rejected answers.
        shortest = columns["shortest_side"]
        longest = columns["longest_side"]
        if self.min_tokens:
            yield Condition(MIN_TOKENS, shortest < self.min_tokens, partial(_explain, shortest))
        if self.max_tokens:
            yield Condition(MAX_TOKENS, longest > self.max_tokens, partial(_explain, longest))
