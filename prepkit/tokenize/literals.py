"""Special tokens that were typed in a text: finding them, and encoding them as ordinary text."""

import re
from collections.abc import Collection, Iterable
from itertools import pairwise

import numpy as np

from prepkit.errors import InputError
from prepkit.kernels.columns import Array
from prepkit.tokenize.references import Reference
from prepkit.tokenize.staged import StagedTokenizer

Located = tuple[Array, Array]  # ids, and the start and end character of each
Span = tuple[int, int]


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches as `tokenizers` does: the leftmost token, then the longest."""
    longest_first = sorted(filter(None, tokens), key=lambda token: (-len(token), token))
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _joined(spans: list[Span]) -> list[Span]:
    """Join spans that touch, as a token could be typed in two parts of one message."""
    joined = spans[:1]
    for start, stop in spans[1:]:
        if start == joined[-1][1]:
            joined[-1] = joined[-1][0], stop
        else:
            joined.append((start, stop))
    return joined


class Literals:
    """The special tokens of one tokenizer, less the `live` ones, which stay tokens if typed."""

    def __init__(
        self, staged: StagedTokenizer, reference: Reference, live: Collection[str] = ()
    ) -> None:
        special = staged.special_tokens_by_text
        self._name = staged.info.name
        self._reference = reference
        self._pattern = any_of(special.keys() - set(live))
        self._live_pattern = any_of(live)
        self._is_control = np.zeros(staged.info.vocab_size, bool)
        self._is_control[[special[text] for text in special.keys() - set(live)]] = True
        self._unknown = staged.unk_id
        if self._unknown is not None:  # any text that the vocabulary lacks gives it too
            self._is_control[self._unknown] = False
        self._line_break = reference.encode(["\n"])[0]

    def within(self, text: str, spans: list[Span]) -> list[Span]:
        """Return where special tokens are written inside the spans, which are in order."""
        finditer = self._pattern.finditer
        return [match.span() for span in _joined(spans) for match in finditer(text, *span)]

    def are_in(self, text: str, ids: Array) -> bool:
        """Return whether a text, which gives these ids as it stands, has any typed in it."""
        if self._is_control[ids].any():
            return True
        return self._unknown in ids and bool(self._pattern.search(text))

    def are_in_each(self, texts: list[str], rows: Array, ids: Array) -> Array:
        """Apply `are_in` to a batch, given the row and the id of each of its special tokens."""
        has_typed = np.zeros(len(texts), bool)
        has_typed[rows[self._is_control[ids]]] = True
        has_unknown = np.zeros(len(texts), bool)
        has_unknown[rows[ids == self._unknown]] = True
        for row in np.flatnonzero(has_unknown & ~has_typed).tolist():
            has_typed[row] = bool(self._pattern.search(texts[row]))
        return has_typed

    def locate_as_text(self, text: str, typed: list[Span]) -> Located:
        """Return a text's ids and offsets, with the special tokens at `typed` as ordinary text.

        The ids are those of transformers' `sanitize_control_tokens`: each stretch is encoded
        apart, behind a line break that keeps SentencePiece from adding a space.
        """
        edges = [0, *(edge for span in typed for edge in span), len(text)]
        stretches = [self._reference.locate(text[: edges[1]])]
        for number, (start, stop) in enumerate(pairwise(edges[1:])):
            is_typed_token = number % 2 == 0
            locate = self._spelled_out if is_typed_token else self._reference.locate
            ids, offsets = locate("\n" + text[start:stop])
            skip = len(self._line_break)
            if np.array_equal(ids[:skip], self._line_break):
                stretches.append((ids[skip:], np.maximum(offsets[skip:] - 1, 0) + start))
            else:
                ids, offsets = locate(text[start:stop])
                stretches.append((ids, offsets + start))
        all_ids, all_offsets = zip(*stretches, strict=True)
        return np.concatenate(all_ids), np.concatenate(all_offsets)

    def locate_plain(self, text: str) -> tuple[Located, int]:
        """Return what `split_special_tokens=True` gives, and how many tokens were typed."""
        typed = self.within(text, [(0, len(text))])
        if typed and self._live_pattern.search(text):
            return self.locate_as_text(text, typed), len(typed)
        return self._spelled_out(text), max(len(typed), 1)

    def _spelled_out(self, text: str) -> Located:
        """Return a text's ids and offsets, with every special token as ordinary text."""
        with self._reference.splitting():
            ids, offsets = self._reference.locate(text)
            if not (is_control := self._is_control[ids]).any():
                return ids, offsets
            # SentencePiece has them as pieces too, also for their full-width forms. So each is
            # broken after its first character.
            starts = {start for start, _ in self.within(text, [(0, len(text))])}
            starts |= {start for start, stop in offsets[is_control].tolist() if stop}
            edges = [0, *sorted(start + 1 for start in starts), len(text)]
            pieces = [self._reference.locate(text[start:stop]) for start, stop in pairwise(edges)]
        ids = np.concatenate([piece_ids for piece_ids, _ in pieces])
        if (is_control := self._is_control[ids]).any():
            raise InputError(
                f"The tokenizer {self._name} cannot write "
                f"{self._reference.decode(ids[is_control][:1].tolist())} as ordinary text. "
                "Remove it with --map, or use --control-tokens keep."
            )
        shifted = [offsets + start for (_, offsets), start in zip(pieces, edges, strict=False)]
        return ids, np.concatenate(shifted)
