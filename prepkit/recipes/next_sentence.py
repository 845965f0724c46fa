"""BERT's pre-training pairs. Stored rows are true pairs; false ones are made when they are read.

A and B each take at most half of a row, so any A fits beside any B, and no cut gives a false pair
away.
"""

import re
from itertools import pairwise
from typing import ClassVar, Self

import numpy as np

from prepkit.errors import InputError
from prepkit.kernels.columns import Array
from prepkit.recipes.base import RowRecipe, require_mask
from prepkit.recipes.encoded import Encoded, framed_inputs
from prepkit.recipes.options import CONTROL_TOKENS, TEXT_COLUMN
from prepkit.sources.fields.lookup import text_of
from prepkit.sources.records import Fields
from prepkit.store.column_info import NUMBER, Columns
from prepkit.store.manifest import Layout, TokenizerInfo
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.framing import SpecialTokenTemplate
from prepkit.tokenize.staged import StagedTokenizer

_SENTENCE_END = re.compile(
    r"""[.!?\u2026]["'\u201d\u2019)\]]{0,3}(?=\s|<br)"""  # IMDB breaks its lines with <br />
    r"|[\u3002\uff01\uff1f][\u300d\u300f\u201d]?"
    r"|\S(?=[ \t]{0,8}\n[ \t]{0,8}\n)"
)
_ABBREVIATION = re.compile(r"(?<!\w)([A-Z]|Mrs?|Ms|Dr|Prof|St|Jr|Sr|Mt|No|vs|e\.g|i\.e)\.\Z")
_WORD = re.compile(r"\w")
_LONGEST_ABBREVIATION = len("Prof.")
ONE_SENTENCE = "only one sentence"  # a reason to drop a document


def sentences(text: str) -> list[str]:
    """Split a text into sentences, by rule. Joined, they are the text again."""
    ends = [0]
    searched = 0  # the text between the last end and here holds no word
    for match in _SENTENCE_END.finditer(text):
        end = match.end()
        word = _WORD.search(text, max(ends[-1], searched), end)
        searched = word.start() if word else end
        if word and not _ABBREVIATION.search(text, max(end - _LONGEST_ABBREVIATION, 0), end):
            ends.append(end)
    if len(ends) > 1 and not _WORD.search(text, ends[-1]):
        ends.pop()
    return [text[start:stop] for start, stop in pairwise([*ends, len(text)])]


def _segments(pieces: list[Array], max_tokens: int) -> list[list[Array]]:
    """Group consecutive sentences' ids into segments of at most `max_tokens`."""
    segments: list[list[Array]] = []
    free = 0
    for piece in pieces:
        if len(piece) > free:
            segments.append([])
            free = max_tokens
        segments[-1].append(piece)
        free -= len(piece)
    return segments


def true_pairs(document: list[Array], max_tokens: int) -> list[tuple[Array, Array]]:
    """Return pairs of neighbouring segments, which hold every token of a document's sentences."""
    pieces = [
        ids[start : start + max_tokens]
        for ids in document
        for start in range(0, len(ids), max_tokens)
    ]
    if len(pieces) < 2:
        return []
    segments = _segments(pieces, max_tokens)
    if len(segments) % 2:
        last = segments.pop()
        if len(last) == 1:  # it follows the sentence before it, which is then used twice
            last = pieces[-2:]
        segments += [last[: len(last) // 2], last[len(last) // 2 :]]
    joined = list(map(np.concatenate, segments))
    return list(zip(joined[::2], joined[1::2], strict=True))


class NextSentence(RowRecipe, frozen=True, kw_only=True, tag="nsp"):
    """The `nsp` recipe."""

    layout: ClassVar[Layout] = "sentence_pairs"
    summary: ClassVar = "Masked sentence pairs, true or false, as BERT learns"
    options: ClassVar = (TEXT_COLUMN, CONTROL_TOKENS)
    counted: ClassVar = {
        "split_sentences": (
            False,
            "sentence is longer than half a row, and continues in the next",
            "sentences are longer than half a row, and continue in the next",
        )
    }

    text_column: str = "text"

    def frame(self, staged: StagedTokenizer) -> SpecialTokenTemplate | None:
        return staged.pair

    def for_tokenizer(self, seq_len: int, staged: StagedTokenizer) -> Self:
        require_mask(staged, "nsp")
        return super().for_tokenizer(seq_len, staged)

    def columns(self, tokenizer: TokenizerInfo) -> Columns:
        return framed_inputs(tokenizer) | dict.fromkeys(("b_start", "pair", "pairs"), NUMBER)

    def verify_split(self, split: str, counts: dict[str, int]) -> None:
        if counts.get("paired_documents") == 1:
            raise InputError(
                f"The {split} split has one document of several sentences, and a false pair needs "
                "a second. Give more, or cut plain text with --document paragraph."
            )

    def read(self, fields: Fields) -> list[str] | None:
        text = text_of(fields, self.text_column)
        return sentences(text) if text else None

    def exported(self, fields: Fields) -> Fields:
        return {"text": text_of(fields, self.text_column)}

    def encode(self, examples: list[list[str]], encoder: Encoder) -> Encoded:
        framer = self.framer(encoder.staged)
        max_tokens = (self.seq_len - framer.overhead) // 2
        encoded = iter(encoder.encode([sentence for example in examples for sentence in example]))
        result = Encoded(framer)
        for index, example in enumerate(examples):
            document = [next(encoded) for _ in example]
            pairs = true_pairs(document, max_tokens)
            if pairs:
                encoder.tally.counts["paired_documents"] += 1
            else:
                result.dropped[index] = ONE_SENTENCE if any(map(len, document)) else "empty"
            long_sentences = [ids for ids in document if len(ids) > max_tokens]
            encoder.tally.counts["split_sentences"] += len(long_sentences)
            for number, pair in enumerate(pairs):
                row = framer.fill(*pair)
                b_start = framer.last_text_start(row)
                result.add(index, row, b_start=b_start, pair=number, pairs=len(pairs))
        return result
