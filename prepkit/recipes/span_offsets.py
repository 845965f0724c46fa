"""What spans' offsets count. Tools differ, so the spans are checked against their text."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, product
from operator import itemgetter

from msgspec import Struct

from prepkit.declarations import Option
from prepkit.errors import InputError, RecordError, counted, unknown
from prepkit.recipes.spans import EntitySpan

# Each unit's name in --offsets and in messages, from the likeliest down.
_UNITS = {
    "characters": "characters",
    "utf-16": "UTF-16 units",
    "lf": "characters, with CRLF as one",
    "bytes": "UTF-8 bytes",
}
# The first offset, and whether an end is the span's last unit. The likeliest come first.
_EDGES = ((0, False), (0, True), (1, True), (1, False))
# Of the records: so many must fit badly before other edges are tried, as a few always do.
_MIN_MISFIT_FRACTION = 0.25
_MIN_RECORDS_TO_REFUSE = 5

OFFSETS = Option(
    "offsets",
    list[str],
    "What spans' offsets count: characters, utf-16, bytes or lf (CRLF is one); perhaps with "
    "inclusive (of ends) and from-1, as A,B. Default: whatever fits the text.",
)


class OffsetScheme(Struct, frozen=True):
    """How a dataset's offsets are read."""

    units: tuple[str, ...] = ("characters",)  # a record takes the first of them that fits it
    first: int = 0  # the offset of a text's start
    is_inclusive: bool = False  # whether an end is the span's last unit, and not the next
    is_stated: bool = False  # whether --offsets gave it

    @classmethod
    def parse(cls, words: list[str]) -> "OffsetScheme":
        """Return the scheme that the words of --offsets give."""
        choices = [*_UNITS, "inclusive", "from-1"]
        for word in words:
            if word not in choices:
                raise unknown("word in --offsets:", word, choices)
        units = tuple(word for word in words if word in _UNITS)
        if len(units) > 1:
            raise InputError(f"--offsets takes one unit, not {' and '.join(units)}.")
        first = 1 if "from-1" in words else 0
        return cls(units or ("characters",), first, "inclusive" in words, is_stated=True)

    @property
    def is_usual(self) -> bool:
        """Whether the offsets are those of a Python slice."""
        return (self.units[0], self.first, self.is_inclusive) == ("characters", 0, False)

    def __str__(self) -> str:
        ends = "inclusive" if self.is_inclusive else "exclusive"
        return f"{_UNITS[self.units[0]]}, from {self.first}, with {ends} ends"


def _is_cased(character: str) -> bool:
    """Scripts with capitals also put spaces between words. Korean or Thai words may hold names."""
    return character.isupper() or character.islower()


def cuts_word(text: str, span: EntitySpan) -> bool:
    """Return whether a span starts or ends between two letters of a word."""
    return any(
        0 < edge < len(text) and _is_cased(text[edge - 1]) and _is_cased(text[edge])
        for edge in (span.start, span.end)
    )


def _squeezed(text: str) -> str:
    """Return a text without its case and spaces, which tools change when they quote it."""
    return re.sub(r"\s|\\n", "", text).casefold()


def _unit_lengths(text: str, unit: str) -> Iterable[int]:
    """Yield how many units each of a text's characters is."""
    if unit == "bytes":
        return (len(character.encode()) for character in text)
    if unit == "utf-16":
        return (2 if character > "\uffff" else 1 for character in text)
    return (0 if text.startswith("\r\n", index) else 1 for index in range(len(text)))


class AnnotatedText:
    """A text, with its spans as the record writes them."""

    def __init__(self, text: str, spans: list[EntitySpan]) -> None:
        self.text = text
        self.spans = spans
        self._indices: dict[str, dict[int, int]] = {}

    @cached_property
    def _is_plain(self) -> bool:
        """Whether every unit gives the same offsets."""
        return self.text.isascii() and "\r\n" not in self.text

    def _index(self, offset: int, unit: str) -> int | None:
        """Return the character at an offset, or None if that is outside the text or inside one."""
        if unit == "characters" or self._is_plain:
            return offset if 0 <= offset <= len(self.text) else None
        if unit not in self._indices:
            indices = self._indices[unit] = {}
            for index, start in enumerate(accumulate(_unit_lengths(self.text, unit), initial=0)):
                indices.setdefault(start, index)
        return self._indices[unit].get(offset)

    def _in_characters(
        self, span: EntitySpan, unit: str, scheme: OffsetScheme
    ) -> EntitySpan | None:
        """Return a span with the offsets of a Python slice, or None if it is not in the text."""
        written_end = span.end + 1 if scheme.is_inclusive else span.end
        start = self._index(span.start - scheme.first, unit)
        end = self._index(written_end - scheme.first, unit)
        if start is None or end is None or start >= end:
            return None
        return span._replace(start=start, end=end)

    def _holds_quote(self, span: EntitySpan) -> bool:
        return _squeezed(self.text[span.start : span.end]) == _squeezed(span.quote)

    def _fits(self, span: EntitySpan) -> bool:
        """Return whether a span's own text is at its offsets, or else whether it is whole words."""
        covered = self.text[span.start : span.end]
        if covered == span.quote:
            return True
        if covered != covered.strip():
            return False
        return self._holds_quote(span) if span.quote else not cuts_word(self.text, span)

    def fitted(self, unit: str, scheme: OffsetScheme) -> list[EntitySpan] | None:
        """Return the spans in characters if they all fit, by `unit` and the scheme's edges."""
        spans = []
        for written in self.spans:
            span = self._in_characters(written, unit, scheme)
            if span is None or not self._fits(span):
                return None
            spans.append(span)
        return spans

    def located(self, scheme: OffsetScheme) -> list[EntitySpan]:
        """Return the spans with the offsets of a Python slice. Raises RecordError."""
        if not self.spans:
            return []
        for unit in scheme.units:
            if spans := self.fitted(unit, scheme):
                return spans
        # Its own quotes prove how a record counts, even if the rest of the file counts otherwise.
        if not scheme.is_stated and all(span.quote for span in self.spans):
            for unit, edges in product(_UNITS, _EDGES):
                if spans := self.fitted(unit, OffsetScheme((unit,), *edges)):
                    return spans
        return [self._as_written(span, scheme) for span in self.spans]

    def _as_written(self, written: EntitySpan, scheme: OffsetScheme) -> EntitySpan:
        """Return a span by the scheme's first unit, even if it cuts a word."""
        span = self._in_characters(written, scheme.units[0], scheme)
        name = f"the span from {written.start} to {written.end}"
        if span is None:
            raise RecordError(
                f"{name} is not in its {counted(len(self.text), 'character')}. Offsets are read "
                f"as {scheme}; if they count otherwise, say how with --offsets"
            )
        if span.quote and not self._holds_quote(span):
            raise RecordError(
                f"{name} says that its text is {span.quote[:60]!r}, but "
                f"{self.text[span.start : span.end][:60]!r} is at those offsets"
            )
        return span

    def cut_word(self, scheme: OffsetScheme) -> str | None:
        """Return the text of a span that cuts a word and has no quote to confirm it, if any."""
        with suppress(RecordError):  # reading the record will name its line
            for span in self.located(scheme):
                if not span.quote and cuts_word(self.text, span):
                    return self.text[span.start : span.end]
        return None


def _best_units(
    sample: list[AnnotatedText], first: int, is_inclusive: bool
) -> tuple[OffsetScheme, int]:
    """Return the scheme with these edges whose units fit best, and its count of misfits."""
    edges = OffsetScheme(first=first, is_inclusive=is_inclusive)
    misfits = {unit: sum(text.fitted(unit, edges) is None for text in sample) for unit in _UNITS}
    fewest = min(misfits.values())
    units = tuple(unit for unit in _UNITS if misfits[unit] == fewest)
    return OffsetScheme(units, first, is_inclusive), fewest


def infer_scheme(sample: list[AnnotatedText], column: str) -> OffsetScheme:
    """Return the scheme that fits a sample best. Raise InputError if its spans fit none."""
    sample = [text for text in sample if text.spans]
    scheme, misfits = _best_units(sample, *_EDGES[0])
    if misfits and misfits >= _MIN_MISFIT_FRACTION * len(sample):
        others = (_best_units(sample, *edges) for edges in _EDGES[1:])
        other_scheme, other_misfits = min(others, key=itemgetter(1))
        if other_misfits <= misfits // 4:
            scheme = other_scheme
    cut_words = [word for text in sample if (word := text.cut_word(scheme))]
    if len(cut_words) >= _MIN_RECORDS_TO_REFUSE and len(cut_words) > len(sample) / 2:
        raise InputError(
            f"In {len(cut_words):,} of the first {len(sample):,} records with spans in {column!r}, "
            f"a span starts or ends inside a word, as {cut_words[0][:60]!r} does. The offsets may "
            "count words, or belong to another version of the text: correct them with --map. If "
            "they are right, give --offsets characters."
        )
    return scheme
