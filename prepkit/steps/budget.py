"""--token-budget and --sample-records: documents are taken by their draws, up to an amount.

Equal texts have equal draws, and are taken in the order of the data. No round sorts the corpus:
the first finds the narrow range of draws in which the budget ends, and the second lists only that.
"""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, ClassVar, Self

import numpy as np

from prepkit.declarations import Option, flag
from prepkit.errors import InputError
from prepkit.kernels.columns import Array
from prepkit.steps.base import (
    Compare,
    ComparedSlice,
    Condition,
    Group,
    Options,
    Report,
    Role,
    StepContext,
)
from prepkit.steps.sample import DRAWS, SAMPLE_HASH, draws_of
from prepkit.steps.token_count import TOKEN_COUNT
from prepkit.store.column_files import Notes
from prepkit.store.manifest import REPEATS, SplitInfo

TOKEN_BUDGET = "token_budget"
SAMPLE_RECORDS = "sample_records"
_AMOUNT = re.compile(r"(\d[\d_]*(?:,\d{3})*(?:\.\d+)?(?:e\+?\d\d?)?) ?([kmbgt]?)", re.I)
_POWERS = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}
_RANGES = 1 << 14
_RANGE_WIDTH = DRAWS // _RANGES
_TOTALS = np.dtype([("draw", "<i8"), ("tokens", "<i8")])


def parse_tokens(written: str, flag: str = "--token-budget") -> int:
    match = _AMOUNT.fullmatch(written.strip())
    tokens = match and int(Decimal(re.sub("[,_]", "", match[1])).scaleb(_POWERS[match[2].lower()]))
    if not tokens or tokens >= 2**62:
        raise InputError(f"{flag} takes a number such as 500M or 10B, not {written!r}.")
    return tokens


def _totals(draws: Array, tokens: Array) -> Array:
    """Return the tokens of each distinct draw, in order."""
    distinct, place_of_draw = np.unique(draws, return_inverse=True)
    totals = np.zeros(len(distinct), _TOTALS)
    totals["draw"] = distinct
    np.add.at(totals["tokens"], place_of_draw, tokens)
    return totals


def _added(*totals: Array) -> Array:
    joined = np.concatenate(totals)
    return _totals(joined["draw"], joined["tokens"])


def _first_over(totals: Array, room: int) -> tuple[int, int]:
    """Return the first draw whose tokens do not all fit, and the room that is left for them."""
    sums = np.cumsum(totals["tokens"])
    fitting = int(sums.searchsorted(room, "right"))
    if fitting == len(totals):
        return DRAWS, 0
    return int(totals["draw"][fitting]), room - int(sums[fitting] - totals["tokens"][fitting])


class _Quota(Compare, frozen=True, kw_only=True):
    """Takes documents until their sizes add up to an amount. Its one option is also its reason."""

    rounds: ClassVar = ("sum", "narrow", "take")
    is_sample: ClassVar = True
    megabytes_per_second: ClassVar = 1000

    amount: int
    seed: int

    def sizes(self, columns: dict[str, Array]) -> Array:
        raise NotImplementedError

    def for_split(self, split: str, role: Role) -> Self | None:
        return self if role == "train" else None

    @property
    def _verdict(self) -> str:
        return f"is_in_{self.tag()}"

    @property
    def columns(self) -> np.dtype[Any]:
        return np.dtype([(self._verdict, "?")])

    def _documents(self, slice_: ComparedSlice) -> Iterator[tuple[Array, Array, Array]]:
        for rows, columns in slice_.selected(*self.reads):
            yield rows, draws_of(columns[SAMPLE_HASH], self.seed), self.sizes(columns)

    @staticmethod
    def _of_all_groups(group: Group, name: str) -> Array:
        totals = np.empty(0, _TOTALS)
        for number in range(group.count):
            totals = _added(totals, group.published(name, number).read())
        return totals

    def _publish_totals(self, group: Group, name: str, last_range: int | None) -> None:
        """Publish the tokens of each range, or those of each draw in the last range."""
        totals = np.empty(0, _TOTALS)
        for slice_ in group.slices():
            for _, draws, tokens in self._documents(slice_):
                starts = draws - draws % _RANGE_WIDTH
                if last_range is None:
                    totals = _added(totals, _totals(starts, tokens))
                else:
                    is_inside = starts == last_range
                    totals = _added(totals, _totals(draws[is_inside], tokens[is_inside]))
        with group.publish(name, _TOTALS) as writer:
            writer.write(totals)

    def _take(self, group: Group, room: int) -> None:
        last_draw, room = _first_over(self._of_all_groups(group, "draws"), room)
        for number in range(group.number):
            earlier = group.published("draws", number).read()
            room -= int(earlier["tokens"][earlier["draw"] == last_draw].sum())
        for slice_ in group.slices():
            all_rows = [np.empty(0, np.int64)]
            verdicts = [np.empty(0, bool)]
            for rows, draws, tokens in self._documents(slice_):
                is_last = draws == last_draw
                used = np.cumsum(tokens * is_last)
                all_rows.append(rows)
                verdicts.append((draws < last_draw) | (is_last & (used <= room)))
                room -= int(tokens[is_last].sum())
            if slice_.needs_result:
                slice_.write(
                    np.concatenate(all_rows), np.concatenate(verdicts).view(self.columns), {}
                )

    def compare(self, round_name: str, group: Group) -> None:
        if round_name == "sum":
            self._publish_totals(group, "ranges", None)
            return
        last_range, room = _first_over(self._of_all_groups(group, "ranges"), self.amount)
        if round_name == "narrow":
            self._publish_totals(group, "draws", last_range)
        else:
            self._take(group, room)

    def conditions(self, columns: Array, notes: Notes) -> Iterator[Condition]:
        name = self.options[0].name
        because = f"it was not drawn for {flag(name)}"
        yield Condition(name, ~columns[self._verdict], because, is_quoted=False)


class RecordSample(_Quota, frozen=True, kw_only=True, tag=SAMPLE_RECORDS):
    options: ClassVar = (
        Option(SAMPLE_RECORDS, int, "Keep this many of them, drawn at random.", least=1),
    )
    rules: ClassVar = {SAMPLE_RECORDS: SAMPLE_RECORDS}

    may_give_no_row: bool  # then a record that the recipe would drop takes none of the places

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        if SAMPLE_RECORDS not in options:
            return None
        return cls(
            amount=options[SAMPLE_RECORDS],
            seed=options.get("sample_seed", 0),
            may_give_no_row=context.may_give_no_row,
        )

    @property
    def reads(self) -> tuple[str, ...]:
        return (SAMPLE_HASH, TOKEN_COUNT) if self.may_give_no_row else (SAMPLE_HASH,)

    def sizes(self, columns: dict[str, Array]) -> Array:
        if self.may_give_no_row:
            return np.asarray(columns[TOKEN_COUNT] > 0, np.int64)
        return np.ones(len(columns[SAMPLE_HASH]), np.int64)

    def report(self, findings: list[Any], splits: dict[str, SplitInfo]) -> Report:
        warnings = [
            f"{split} has only {info.kept:,} of the {self.amount:,} records asked for"
            for split, info in splits.items()
            if not (info.held_out or info.drawn or SAMPLE_RECORDS in info.dropped)
            and info.kept < self.amount
        ]
        return Report(warnings=tuple(warnings))


class Budget(_Quota, frozen=True, kw_only=True, tag="budget"):
    options: ClassVar = (
        Option(
            TOKEN_BUDGET,
            str,
            "Keep a random sample of them that has at most this many tokens, such as 10B.",
        ),
    )
    rules: ClassVar = {TOKEN_BUDGET: TOKEN_BUDGET}

    counts_repeats: bool = False

    @classmethod
    def check(cls, options: Options) -> None:
        if TOKEN_BUDGET in options:
            parse_tokens(options[TOKEN_BUDGET])

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        if TOKEN_BUDGET not in options:
            return None
        return cls(
            amount=parse_tokens(options[TOKEN_BUDGET]),
            seed=options.get("sample_seed", 0),
            counts_repeats="repeat" in options,
        )

    @property
    def reads(self) -> tuple[str, ...]:
        names = SAMPLE_HASH, TOKEN_COUNT
        return (*names, REPEATS) if self.counts_repeats else names

    def sizes(self, columns: dict[str, Array]) -> Array:
        return np.asarray(columns[TOKEN_COUNT] * columns.get(REPEATS, 1))

    def report(self, findings: list[Any], splits: dict[str, SplitInfo]) -> Report:
        warnings = []
        for split, info in splits.items():
            tokens = (info.repeats or info).tokens
            if info.held_out or info.drawn or TOKEN_BUDGET in info.dropped or tokens >= self.amount:
                continue
            has = f"only {tokens:,} of" if tokens else "fewer than"
            warnings.append(f"{split} has {has} the {self.amount:,} tokens asked for")
        return Report(warnings=tuple(warnings))
