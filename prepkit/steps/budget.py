"""--token-budget and --sample-records: a random sample of the documents, up to an amount.

Documents are taken in the order of their *sample keys*, which are hashes of their texts. Equal
texts have equal keys, and are taken in the order of the data. No round sorts the corpus: the first
finds the narrow range of keys in which the amount is reached, and the second lists only that range.
"""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, ClassVar, Self

import numpy as np

from prepkit.declarations import Option, flag
from prepkit.errors import InputError
from prepkit.kernels.columns import Array
from prepkit.steps.base import Compare, Condition, Options, Role, StepReport
from prepkit.steps.context import StepContext
from prepkit.steps.groups import ComparedSlice, SliceGroup
from prepkit.steps.sample import SAMPLE_HASH, SAMPLE_KEY_LIMIT, sample_keys
from prepkit.steps.token_count import TOKEN_COUNT
from prepkit.store.column_files import Notes
from prepkit.store.column_info import REPEATS
from prepkit.store.manifest import SplitInfo

TOKEN_BUDGET = "token_budget"
SAMPLE_RECORDS = "sample_records"
_AMOUNT = re.compile(r"(\d[\d_]*(?:,\d{3})*(?:\.\d+)?(?:e\+?\d\d?)?) ?([kmbgt]?)", re.I)
_POWERS = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}
_RANGES = 1 << 14
_RANGE_WIDTH = SAMPLE_KEY_LIMIT // _RANGES
# A sample key, and the size of its documents: their tokens, or their number.
_TOTALS = np.dtype([("draw", "<i8"), ("tokens", "<i8")])


def parse_tokens(written: str, flag: str = "--token-budget") -> int:
    """Return the number that a text such as 500M, 1.5B or 2e9 stands for, or raise InputError."""
    tokens = 0
    if match := _AMOUNT.fullmatch(written.strip()):
        number, suffix = match.groups()
        tokens = int(Decimal(re.sub("[,_]", "", number)).scaleb(_POWERS[suffix.lower()]))
    if not 0 < tokens < 2**62:
        raise InputError(f"{flag} takes a number such as 500M or 10B, not {written!r}.")
    return tokens


def _totals(keys: Array, sizes: Array) -> Array:
    """Return each distinct key, in order, with the sum of its sizes."""
    distinct, inverse = np.unique(keys, return_inverse=True)
    totals = np.zeros(len(distinct), _TOTALS)
    totals["draw"] = distinct
    np.add.at(totals["tokens"], inverse, sizes)
    return totals


def _merged(*totals: Array) -> Array:
    joined = np.concatenate(totals)
    return _totals(joined["draw"], joined["tokens"])


def _totals_of_all_groups(group: SliceGroup, name: str) -> Array:
    totals = np.empty(0, _TOTALS)
    for number in range(group.count):
        totals = _merged(totals, group.published(name, number).read())
    return totals


def _first_over(totals: Array, room: int) -> tuple[int, int]:
    """Return the first key whose documents do not all fit, and the room that is left for them."""
    sums = np.cumsum(totals["tokens"])
    fitting = int(sums.searchsorted(room, "right"))
    if fitting == len(totals):
        return SAMPLE_KEY_LIMIT, 0
    used = int(sums[fitting] - totals["tokens"][fitting])
    return int(totals["draw"][fitting]), room - used


class _Quota(Compare, frozen=True, kw_only=True):
    """Takes documents until their sizes add up to an amount. Its one option is also its reason."""

    rounds: ClassVar = ("sum", "narrow", "take")
    is_sample: ClassVar = True
    megabytes_per_second: ClassVar = 1000

    amount: int
    seed: int

    def sizes(self, columns: dict[str, Array]) -> Array:
        """Return how much of the amount each document takes, from the columns in `reads`."""
        raise NotImplementedError

    def for_split(self, split: str, role: Role) -> Self | None:
        return self if role == "train" else None

    @property
    def _is_taken_column(self) -> str:
        return f"is_in_{self.tag()}"

    @property
    def columns(self) -> np.dtype[Any]:
        return np.dtype([(self._is_taken_column, "?")])

    def _documents(self, slice_: ComparedSlice) -> Iterator[tuple[Array, Array, Array]]:
        """Yield, in batches, the selected documents' rows, sample keys and sizes."""
        for rows, columns in slice_.selected(*self.reads):
            yield rows, sample_keys(columns[SAMPLE_HASH], self.seed), self.sizes(columns)

    def _publish_totals(self, group: SliceGroup, name: str, last_range: int | None) -> None:
        """Publish the size of each range, or of each key in the range from `last_range` on."""
        totals = np.empty(0, _TOTALS)
        for slice_ in group.slices():
            for _, keys, sizes in self._documents(slice_):
                range_starts = keys - keys % _RANGE_WIDTH
                if last_range is None:
                    totals = _merged(totals, _totals(range_starts, sizes))
                else:
                    is_inside = range_starts == last_range
                    totals = _merged(totals, _totals(keys[is_inside], sizes[is_inside]))
        with group.publish(name, _TOTALS) as writer:
            writer.write(totals)

    def _take(self, group: SliceGroup, room: int) -> None:
        """Write which documents are taken. `room` is what is left for the last range."""
        last_key, room = _first_over(_totals_of_all_groups(group, "draws"), room)
        for number in range(group.number):
            earlier = group.published("draws", number).read()
            room -= int(earlier["tokens"][earlier["draw"] == last_key].sum())
        for slice_ in group.slices():
            all_rows = [np.empty(0, np.int64)]
            are_taken = [np.empty(0, bool)]
            for rows, keys, sizes in self._documents(slice_):
                has_last_key = keys == last_key
                fits = np.cumsum(np.where(has_last_key, sizes, 0)) <= room
                all_rows.append(rows)
                are_taken.append((keys < last_key) | (has_last_key & fits))
                room -= int(sizes[has_last_key].sum())
            if slice_.needs_result:
                columns = np.concatenate(are_taken).view(self.columns)
                slice_.write(np.concatenate(all_rows), columns, notes={})

    def compare(self, round_name: str, group: SliceGroup) -> None:
        if round_name == "sum":
            self._publish_totals(group, "ranges", last_range=None)
            return
        last_range, room = _first_over(_totals_of_all_groups(group, "ranges"), self.amount)
        if round_name == "narrow":
            self._publish_totals(group, "draws", last_range)
        else:
            self._take(group, room)

    def conditions(self, columns: Array, notes: Notes) -> Iterator[Condition]:
        name = self.options[0].name
        because = f"it was not drawn for {flag(name)}"
        yield Condition(name, ~columns[self._is_taken_column], because, is_quoted=False)


class RecordSample(_Quota, frozen=True, kw_only=True, tag=SAMPLE_RECORDS):
    """Keeps a fixed number of the training documents."""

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

    def report(self, findings: list[Any], splits: dict[str, SplitInfo]) -> StepReport:
        warnings = [
            f"{split} has only {info.kept:,} of the {self.amount:,} records asked for"
            for split, info in splits.items()
            if not (info.held_out or info.drawn or SAMPLE_RECORDS in info.dropped)
            and info.kept < self.amount
        ]
        return StepReport(warnings=tuple(warnings))


class Budget(_Quota, frozen=True, kw_only=True, tag="budget"):
    """Keeps as many of the training documents as fit in a number of tokens."""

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

    def report(self, findings: list[Any], splits: dict[str, SplitInfo]) -> StepReport:
        warnings = []
        for split, info in splits.items():
            tokens = (info.repeats or info).tokens
            if info.held_out or info.drawn or TOKEN_BUDGET in info.dropped or tokens >= self.amount:
                continue
            shortfall = f"only {tokens:,} of" if tokens else "fewer than"
            warnings.append(f"{split} has {shortfall} the {self.amount:,} tokens asked for")
        return StepReport(warnings=tuple(warnings))
