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
from prepkit.steps.base import Compare, Condition, Measure, MeasureBatch, Options, Role
from prepkit.steps.context import StepContext
from prepkit.steps.duplicates import LINES, LINES_REMOVED, dedup_modes
from prepkit.steps.groups import ComparedSlice, SliceGroup
from prepkit.steps.key_totals import ANSWER, ASK, ROUNDS, KeyTotals, queries_of, total_for
from prepkit.store.column_files import Notes

DEFAULT_MIN_LENGTH = 30
REPEATED_LINES = "repeated_lines"
_LINE_COUNT = "lines with text"
_TEXT_LENGTH = "length of text"
_LINE = np.dtype([*REMOVAL.descr, ("hash", "<u8"), ("check", "<u4")])  # it ends past its line break
_CHECK_BITS = np.uint64(32)


class LineHashes(Measure, frozen=True, kw_only=True, tag="line_hashes"):
    """Stores the span and the hash of each long line of each document. It drops nothing."""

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

    def measure(self, batch: MeasureBatch) -> Array:
        spans = []
        hashes = []
        sizes = []
        for row, text in zip(batch.documents.rows.tolist(), batch.texts, strict=True):
            stop = 0
            lines_with_text = 0
            for raw_line in text.split("\n"):
                start = stop
                stop += len(raw_line) + 1
                line = raw_line.strip()
                if line:
                    lines_with_text += 1
                if len(line) >= self.min_length:
                    spans.append((row, start, stop))
                    hashes.append(xxhash.xxh3_128_digest(utf8(line)))
            sizes.append((lines_with_text, len(text)))
        lines = np.empty(len(spans), _LINE)
        lines[["row", "start", "stop"]] = np.array(spans, REMOVAL)
        halves = np.frombuffer(b"".join(hashes), "<u8").reshape(-1, 2)
        lines["hash"] = halves[:, 0]
        lines["check"] = halves[:, 1] >> _CHECK_BITS
        batch.details.append(lines)
        return np.array(sizes, self.columns)


def _spans_to_remove(lines: Array, text_lengths: Array) -> Array:
    """Join neighbouring lines into spans. One at a text's end takes the line break before it."""
    is_in_new_text = lines["row"][1:] != lines["row"][:-1]
    is_after_gap = lines["start"][1:] != lines["stop"][:-1]
    starts_span = np.ones(len(lines), bool)
    starts_span[1:] = is_in_new_text | is_after_gap
    ends_span = np.roll(starts_span, -1)
    spans = np.empty(np.count_nonzero(starts_span), REMOVAL)
    spans["row"] = lines["row"][starts_span]
    spans["start"] = lines["start"][starts_span]
    spans["stop"] = lines["stop"][ends_span]
    ends_text = spans["stop"] > text_lengths[spans["row"]]
    spans["stop"][ends_text] -= 1
    spans["start"][ends_text & (spans["start"] > 0)] -= 1
    return spans


def _earlier_check(queries: Array, totals: Array) -> Array:
    """Answer with the check bits of an earlier slice's line that has the same hash, or with -1.

    A query's note has its slice's source hash above its line's check bits. Slices with the same
    source do not count, as two datasets may train on one file, and a line does not repeat itself.
    """
    first_notes = total_for(queries, totals)["note"]
    is_elsewhere = (first_notes >> _CHECK_BITS) != (queries["note"] >> _CHECK_BITS)
    first_checks = first_notes.astype(np.uint32).astype(np.int64)
    return np.where(is_elsewhere, first_checks, -1)


class RepeatedLines(Compare, frozen=True, kw_only=True, tag=LINES):
    """Removes each long line that came earlier, and drops the documents that then have none.

    Lines are the same if 96 bits of their hashes are: 64 find the first, and 32 more check it.
    """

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
        """Return the long lines of a slice's selected documents."""
        lines = slice_.details(_LINE_COUNT, _LINE)
        selected_rows, _ = slice_.all_selected(_LINE_COUNT)
        return lines[np.isin(lines["row"], selected_rows)]

    def _queries(self, slice_: ComparedSlice) -> Array:
        lines = self._lines(slice_)
        notes = (np.uint64(slice_.source_hash()) << _CHECK_BITS) | lines["check"]
        return queries_of(lines["hash"], notes=notes)

    def _write(self, slice_: ComparedSlice, lines: Array, earlier_checks: Array) -> None:
        """Store which lines go: those that came earlier, in this slice or in another."""
        _, firsts, key_of_line = np.unique(lines["hash"], return_index=True, return_inverse=True)
        first_here = firsts[key_of_line]
        is_later = first_here != np.arange(len(lines))
        repeats_here = is_later & (lines["check"][first_here] == lines["check"])
        removed = lines[repeats_here | (earlier_checks == lines["check"])]
        rows, sizes = slice_.all_selected(_LINE_COUNT, _TEXT_LENGTH)
        lengths = np.zeros(len(slice_), np.int64)
        lengths[rows] = sizes[_TEXT_LENGTH]
        columns = np.empty(len(rows), self.columns)
        counts = np.bincount(removed["row"], minlength=len(slice_))[rows]
        columns[LINES_REMOVED] = counts
        columns["is_emptied"] = (counts > 0) & (counts == sizes[_LINE_COUNT])
        slice_.write(rows, columns, {}, _spans_to_remove(removed, lengths))

    def compare(self, round_name: str, group: SliceGroup) -> None:
        exchange = KeyTotals(group)
        if round_name == ASK:
            exchange.send(map(self._queries, group.slices()))
        elif round_name == ANSWER:
            exchange.answer(_earlier_check)
        else:
            for slice_, answers_for in exchange.answers():
                lines = self._lines(slice_)
                self._write(slice_, lines, answers_for(lines["hash"]))

    def conditions(self, columns: Array, notes: Notes) -> Iterator[Condition]:
        yield Condition(REPEATED_LINES, columns["is_emptied"], "each of its lines has come before")
