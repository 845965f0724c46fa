"""--clean c4: C4's rules as FineWeb applies them, which is without the one on final punctuation."""

import re
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np
from msgspec.structs import replace

from prepkit.kernels.addresses import Span
from prepkit.kernels.columns import Array
from prepkit.kernels.quality_words import SENTENCE_ENDS
from prepkit.kernels.words import UNSPACED
from prepkit.sources.removals import REMOVAL, without_stretches
from prepkit.steps.base import Condition, Measure, MeasureBatch, Options, Role
from prepkit.steps.clean import C4, cleanings_in
from prepkit.steps.context import StepContext
from prepkit.store.column_files import Notes

MIN_WORDS = 3  # of a line
MAX_WORD_CHARACTERS = 1000
MIN_SENTENCES = 5

_STAYS, _LOREM_IPSUM, _CURLY_BRACKET, _FEW_SENTENCES = range(4)
_REASONS = {
    _LOREM_IPSUM: ("c4_lorem_ipsum", "it has the words lorem ipsum"),
    _CURLY_BRACKET: ("c4_curly_bracket", "it has a curly bracket, as code does"),
    _FEW_SENTENCES: (
        "c4_few_sentences",
        f"its lines that stay have under {MIN_SENTENCES} sentences",
    ),
}
_POLICY = re.compile("terms of use|privacy policy|cookie policy|use(s| of)? cookies")
_SUSPECT_WORDS = ("lorem ipsum", "javascript", "terms of use", "privacy policy", "cookie", "{")
_CITATION = re.compile(r"\[(\d*|edit|citation needed)\]")
_CLOSERS = "\"'\u2019\u201d)\\]"
# A sentence's end that more text follows. An initial, as in J. Smith or U.S., is none.
_NEXT_SENTENCE = re.compile(
    rf"[{SENTENCE_ENDS}](?<!\b[A-Za-z]\.)(?<!\.\.)"
    rf"(?:(?<=[.!?])[{_CLOSERS}]*\s+\S|(?<![.!?])[{_CLOSERS}]*\s*\w)"
)


def _has_proper_words(line: str) -> bool:
    """Return whether a line has enough words, and none that is absurdly long."""
    if len(line.split(maxsplit=MIN_WORDS - 1)) < MIN_WORDS:
        # In a script without spaces, two characters count as a word.
        return not line.isascii() and len(UNSPACED.findall(line, 0, 100)) >= 2 * MIN_WORDS
    if len(line) <= MAX_WORD_CHARACTERS:
        return True
    longest = max(line.split(), key=len)
    return len(longest) <= MAX_WORD_CHARACTERS or bool(UNSPACED.search(longest))


def _trimmed(text: str, kept: list[Span]) -> list[Span]:
    """Return the spans without the white space at the two ends of what they add up to."""
    while kept and not text[slice(*kept[-1])].strip():
        kept.pop()
    while kept and not text[slice(*kept[0])].strip():
        kept.pop(0)
    if kept:
        start, stop = kept[0]
        kept[0] = stop - len(text[start:stop].lstrip()), stop
        start, stop = kept[-1]
        kept[-1] = start, start + len(text[start:stop].rstrip())
    return kept


def _gaps(spans: list[Span], length: int) -> Iterator[Span]:
    """Yield what lies before, between and after the spans of a text. Some gaps may be empty."""
    gap_start = 0
    for start, stop in spans:
        yield gap_start, start
        gap_start = stop
    yield gap_start, length


def apply_rules(text: str) -> tuple[int, list[Span]]:
    """Return _STAYS with the spans to remove from a text, or the code of the reason to drop it."""
    lower = text.lower()
    is_suspect = any(word in lower for word in _SUSPECT_WORDS)  # if not, no line needs a search
    kept: list[Span] = []
    sentences = 0
    stop = 0
    for raw_line in text.split("\n"):
        start = stop
        stop += len(raw_line) + 1
        line = raw_line.strip()
        if not line or not _has_proper_words(line):
            continue
        citations = [match.span() for match in _CITATION.finditer(line)] if "[" in line else []
        cleaned = without_stretches(line, citations) if citations else line
        if is_suspect:
            lower = cleaned.lower()
            if "lorem ipsum" in lower:
                return _LOREM_IPSUM, []
            if "javascript" in lower:
                continue
            if "{" in lower:
                return _CURLY_BRACKET, []
            if _POLICY.search(lower):
                continue
        if sentences < MIN_SENTENCES and cleaned.strip():
            sentences += 1 + len(_NEXT_SENTENCE.findall(cleaned))
        if len(line) == len(raw_line) and not citations:
            kept.append((start, stop))
            continue
        line_start = start + raw_line.index(line)
        for gap_start, gap_stop in _gaps(citations, len(line)):
            kept.append((line_start + gap_start, line_start + gap_stop))
        kept.append((stop - 1, stop))  # its line break
    if sentences < MIN_SENTENCES:
        return _FEW_SENTENCES, []
    removed = _gaps(_trimmed(text, kept), len(text))
    return _STAYS, [(start, stop) for start, stop in removed if start < stop]


class C4Lines(Measure, frozen=True, kw_only=True, tag=C4):
    """Removes the lines that C4's rules reject, and drops the documents that they reject whole."""

    rules: ClassVar = {reason: C4 for reason, _ in _REASONS.values()}
    thresholds: ClassVar = ("drops",)
    megabytes_per_second: ClassVar = 40

    drops: bool = True

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        if C4 not in cleanings_in(options):
            return None
        context.require_documents("--clean c4")
        return cls()

    def for_split(self, split: str, role: Role) -> Self | None:
        if role == "earlier":  # cleaned too, so that its documents can match the job's
            return replace(self, drops=False)
        return super().for_split(split, role)

    @property
    def removes_text(self) -> bool:
        return True

    @property
    def has_conditions(self) -> bool:
        return self.drops

    @property
    def columns(self) -> np.dtype[Any]:
        return np.dtype([("c4_verdict", "u1")])

    def measure(self, batch: MeasureBatch) -> Array:
        verdicts = []
        removals = []
        for row, text in zip(batch.documents.rows.tolist(), batch.texts, strict=True):
            verdict, spans = apply_rules(text)
            verdicts.append(verdict)
            removals += [(row, start, stop) for start, stop in spans]
        batch.details.append(np.array(removals, REMOVAL))
        return np.array(verdicts, np.uint8).view(self.columns)

    def conditions(self, columns: Array, notes: Notes) -> Iterator[Condition]:
        for verdict, (reason, because) in _REASONS.items():
            yield Condition(reason, columns["c4_verdict"] == verdict, because)
