"""--clean c4: C4's rules as FineWeb applies them, which is without the one on final punctuation."""

import re
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np
from msgspec.structs import replace

from prepkit.kernels.columns import Array
from prepkit.kernels.quality import SENTENCE_ENDS
from prepkit.kernels.words import UNSPACED
from prepkit.sources.removals import REMOVAL, without
from prepkit.steps.base import Batch, Condition, Measure, Options, Role, StepContext
from prepkit.steps.clean import C4, cleanings_in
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

Span = tuple[int, int]


def _has_proper_words(line: str) -> bool:
    if len(line.split(maxsplit=MIN_WORDS - 1)) < MIN_WORDS:
        return not line.isascii() and len(UNSPACED.findall(line, 0, 100)) >= 2 * MIN_WORDS
    if len(line) <= MAX_WORD_CHARACTERS:
        return True
    longest = max(line.split(), key=len)
    return len(longest) <= MAX_WORD_CHARACTERS or bool(UNSPACED.search(longest))


def _trimmed(text: str, kept: list[Span]) -> list[Span]:
    """Return the stretches without the white space at the two ends of what they add up to."""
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


def judge_lines(text: str) -> tuple[int, list[Span]]:
    """Return a text's verdict, and the stretches to remove from it."""
    lower = text.lower()
    is_suspect = any(word in lower for word in _SUSPECT_WORDS)
    kept: list[Span] = []
    sentences = stop = 0
    for whole in text.split("\n"):
        start, stop = stop, stop + len(whole) + 1
        if not (line := whole.strip()) or not _has_proper_words(line):
            continue
        citations = [match.span() for match in _CITATION.finditer(line)] if "[" in line else []
        shown = without(line, citations) if citations else line
        if is_suspect:
            lower = shown.lower()
            if "lorem ipsum" in lower:
                return _LOREM_IPSUM, []
            if "javascript" in lower:
                continue
            if "{" in lower:
                return _CURLY_BRACKET, []
            if _POLICY.search(lower):
                continue
        if sentences < MIN_SENTENCES and shown.strip():
            sentences += 1 + len(_NEXT_SENTENCE.findall(shown))
        if len(line) == len(whole) and not citations:
            kept.append((start, stop))
            continue
        first = start + whole.index(line)
        edges = [0, *(edge for span in citations for edge in span), len(line)]
        kept += [(first + a, first + b) for a, b in zip(edges[::2], edges[1::2], strict=True)]
        kept.append((stop - 1, stop))  # its line break
    if sentences < MIN_SENTENCES:
        return _FEW_SENTENCES, []
    edges = [0, *(edge for span in _trimmed(text, kept) for edge in span), len(text)]
    return _STAYS, [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]


class C4Lines(Measure, frozen=True, kw_only=True, tag=C4):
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
        if role == "earlier":  # so that its documents can be the same as ours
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

    def measure(self, batch: Batch) -> Array:
        verdicts = []
        removals = []
        for row, text in zip(batch.documents.rows.tolist(), batch.texts, strict=True):
            verdict, stretches = judge_lines(text)
            verdicts.append(verdict)
            removals += [(row, start, stop) for start, stop in stretches]
        batch.details.append(np.array(removals, REMOVAL))
        return np.array(verdicts, np.uint8).view(self.columns)

    def conditions(self, columns: Array, notes: Notes) -> Iterator[Condition]:
        for verdict, (reason, because) in _REASONS.items():
            yield Condition(reason, columns["c4_verdict"] == verdict, because)
