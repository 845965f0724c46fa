"""--dedup lines: of a long line that repeats anywhere in a job's documents, the first stays."""

from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np
import xxhash
from msgspec.structs import replace

from prepkit.declarations import Option
from prepkit.errors import InputError
from prepkit.kernels.columns import Array
from prepkit.kernels.minhash import utf8
from prepkit.sources.removals import REMOVAL
from prepkit.steps.base import (
    Batch,
    Compare,
    ComparedSlice,
    Condition,
    Group,
    Measure,
    Options,
    Role,
    StepContext,
)
from prepkit.steps.duplicates import LINES, LINES_REMOVED, dedup_modes
from prepkit.steps.key_totals import ANSWER, ASK, ROUNDS, KeyTotals, questions_of, total_for
from prepkit.store.column_files import Notes

DEFAULT_MIN_LENGTH = 30
REPEATED_LINES = "repeated_lines"
_LINE_COUNT = "lines with text"
_TEXT_LENGTH = "length of text"
_LINE = np.dtype([*REMOVAL.descr, ("hash", "<u8"), ("check", "<u4")])  # it ends past its line break
_CHECK_BITS = np.uint64(32)


class LineHashes(Measure, frozen=True, kw_only=True, tag="line_hashes"):
    options: ClassVar = (
        Option(
            "min_line_length",
            int,
            f"The characters from which --dedup lines takes a line. Default: {DEFAULT_MIN_LENGTH}.",
            least=1,
        ),
    )
    megabytes_per_second: ClassVar = 60

    min_length: int

    @classmethod
    def check(cls, options: Options) -> None:
        if "min_line_length" in options and LINES not in dedup_modes(options):
            raise InputError("--min-line-length goes with --dedup lines.")

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        if LINES not in dedup_modes(options):
            return None
        context.require_documents("--dedup lines")
        return cls(min_length=options.get("min_line_length", DEFAULT_MIN_LENGTH))

    def for_split(self, split: str, role: Role) -> None:
        return None

    @property
    def columns(self) -> np.dtype[Any]:
        return np.dtype([(_LINE_COUNT, "<u4"), (_TEXT_LENGTH, "<u4")])

    def measure(self, batch: Batch) -> Array:
        places = []
        hashes = []
        sizes = []
        for row, text in zip(batch.documents.rows.tolist(), batch.texts, strict=True):
            stop = with_text = 0
            for whole in text.split("\n"):
                start, stop = stop, stop + len(whole) + 1
                line = whole.strip()
                with_text += bool(line)
                if len(line) >= self.min_length:
                    places.append((row, start, stop))
                    hashes.append(xxhash.xxh3_128_digest(utf8(line)))
            sizes.append((with_text, len(text)))
        lines = np.empty(len(places), _LINE)
        lines[["row", "start", "stop"]] = np.array(places, REMOVAL)
        halves = np.frombuffer(b"".join(hashes), "<u8").reshape(-1, 2)
        lines["hash"], lines["check"] = halves[:, 0], halves[:, 1] >> _CHECK_BITS
        batch.details.append(lines)
        return np.array(sizes, self.columns)


def _stretches(lines: Array, lengths: Array) -> Array:
    """Join neighbouring lines. A run at a text's end goes with the line break before it."""
    starts_run = np.ones(len(lines), bool)
    starts_run[1:] = (lines["row"][1:] != lines["row"][:-1]) | (
        lines["start"][1:] != lines["stop"][:-1]
    )
    ends_run = np.roll(starts_run, -1)
    stretches = np.empty(np.count_nonzero(starts_run), REMOVAL)
    stretches["row"] = lines["row"][starts_run]
    stretches["start"] = lines["start"][starts_run]
    stretches["stop"] = lines["stop"][ends_run]
    is_last = stretches["stop"] > lengths[stretches["row"]]
    stretches["stop"] -= is_last
    stretches["start"] -= is_last & (stretches["start"] > 0)
    return stretches


def _earlier_check(questions: Array, totals: Array) -> Array:
    """Answer with the check of an earlier line that has the same hash, or with -1.

    Two datasets may train on one file, and a line does not repeat itself.
    """
    firsts = total_for(questions, totals)
    is_elsewhere = firsts["note"] >> _CHECK_BITS != questions["note"] >> _CHECK_BITS
    return np.where(is_elsewhere, firsts["note"].astype(np.uint32).astype(np.int64), -1)


class RepeatedLines(Compare, frozen=True, kw_only=True, tag=LINES):
    """Lines are the same if 96 bits of their hashes are: 64 find the first, and 32 confirm it."""

    rules: ClassVar = {REPEATED_LINES: REPEATED_LINES}
    rounds: ClassVar = ROUNDS
    spans_datasets: ClassVar = True
    megabytes_per_second: ClassVar = 100

    is_left_whole: bool = False  # then its lines only count as earlier ones

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        return cls() if LINES in dedup_modes(options) else None

    def for_split(self, split: str, role: Role) -> Self | None:
        return replace(self, is_left_whole=True) if role in ("earlier", "held_out") else self

    @property
    def has_conditions(self) -> bool:
        return not self.is_left_whole

    @property
    def removes_text(self) -> bool:
        return not self.is_left_whole

    @property
    def looks_only_back(self) -> bool:
        return True

    @property
    def columns(self) -> np.dtype[Any]:
        return np.dtype([(LINES_REMOVED, "<u4"), ("is_emptied", "?")])

    @property
    def reads(self) -> tuple[str, ...]:
        return _LINE_COUNT, _TEXT_LENGTH

    @staticmethod
    def _lines(slice_: ComparedSlice) -> Array:
        lines = slice_.details(_LINE_COUNT, _LINE)
        return lines[np.isin(lines["row"], slice_.all_selected(_LINE_COUNT)[0])]

    def _questions(self, slice_: ComparedSlice) -> Array:
        lines = self._lines(slice_)
        notes = np.uint64(slice_.source_hash()) << _CHECK_BITS | lines["check"]
        return questions_of(lines["hash"], notes=notes)

    def _write(self, slice_: ComparedSlice, lines: Array, earlier_checks: Array) -> None:
        _, firsts, key_of_line = np.unique(lines["hash"], return_index=True, return_inverse=True)
        first_here = firsts[key_of_line]
        repeats_here = (first_here != np.arange(len(lines))) & (
            lines["check"][first_here] == lines["check"]
        )
        removed = lines[repeats_here | (earlier_checks == lines["check"])]
        rows, sizes = slice_.all_selected(_LINE_COUNT, _TEXT_LENGTH)
        lengths = np.zeros(len(slice_), np.int64)
        lengths[rows] = sizes[_TEXT_LENGTH]
        columns = np.empty(len(rows), self.columns)
        columns[LINES_REMOVED] = counts = np.bincount(removed["row"], minlength=len(slice_))[rows]
        columns["is_emptied"] = (counts > 0) & (counts == sizes[_LINE_COUNT])
        slice_.write(rows, columns, {}, _stretches(removed, lengths))

    def compare(self, round_name: str, group: Group) -> None:
        exchange = KeyTotals(group)
        if round_name == ASK:
            exchange.ask(map(self._questions, group.slices()))
        elif round_name == ANSWER:
            exchange.answer(_earlier_check)
        else:
            for slice_, answers_for in exchange.answers():
                lines = self._lines(slice_)
                self._write(slice_, lines, answers_for(lines["hash"]))

    def conditions(self, columns: Array, notes: Notes) -> Iterator[Condition]:
        yield Condition(REPEATED_LINES, columns["is_emptied"], "each of its lines has come before")
