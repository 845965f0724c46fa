"""Special tokens, token types and truncation around ids, as AutoTokenizer applies them."""

from typing import Literal

import numpy as np
import numpy.typing as npt
from msgspec import Struct

from prepkit.kernels.columns import Array
from prepkit.kernels.ragged import Ragged, lengths_of

# In a template, these stand where the first and the second text go.
FIRST = -1
SECOND = -2
_LONG_ROW = 200  # from this many tokens on, copying row by row beats a mask over every token


def framed(texts: Ragged, prefix: list[int], suffix: list[int], dtype: npt.DTypeLike) -> Ragged:
    """Return each text's ids between the same special tokens, copied only once."""
    offsets = texts.offsets + np.arange(len(texts) + 1) * (len(prefix) + len(suffix))
    values = np.empty(offsets[-1], dtype)
    starts = offsets[:-1] + len(prefix)
    stops = offsets[1:] - len(suffix)
    special_positions = [offsets[:-1] + index for index in range(len(prefix))]
    special_positions += [stops + index for index in range(len(suffix))]
    if len(values) > _LONG_ROW * len(texts):
        for start, stop, row in zip(starts.tolist(), stops.tolist(), texts.rows(), strict=True):
            values[start:stop] = row
    else:
        is_text = np.ones(len(values), bool)
        for positions in special_positions:
            is_text[positions] = False
        values[is_text] = texts.values
    for positions, token in zip(special_positions, prefix + suffix, strict=True):
        values[positions] = token
    return Ragged(values, offsets)


class SpecialTokenTemplate(Struct, frozen=True):
    """A row's template: special ids, with FIRST and SECOND where the texts go, and their types."""

    ids: tuple[int, ...]
    types: tuple[int, ...]

    @property
    def overhead(self) -> int:
        """The number of special tokens in a row."""
        return sum(token >= 0 for token in self.ids)

    @property
    def prefix(self) -> Array:
        """The special tokens before the first text."""
        return np.array(self.ids[: self.ids.index(FIRST)], np.int32)


class TemplateFiller:
    """Puts texts' ids into one template, a row or a whole batch at a time."""

    def __init__(self, frame: SpecialTokenTemplate) -> None:
        self.overhead = frame.overhead
        self._ids = frame.ids
        self._segments = [np.array([token], np.int32) for token in frame.ids]
        self._slots = [frame.ids.index(slot) for slot in (FIRST, SECOND) if slot in frame.ids]
        self._types = np.array(frame.types, np.int8)

    def fill(self, *texts: Array) -> list[Array]:
        """Return a row as its segments: each special token, and each text's ids."""
        row = self._segments.copy()
        for slot, text in zip(self._slots, texts, strict=True):
            row[slot] = text
        return row

    def types(self, row: list[Array]) -> list[Array]:
        """Return the token types of a row that `fill` gave."""
        return [self._types.repeat(list(map(len, row)))]

    def fill_all(self, *texts: Ragged) -> tuple[Ragged, Ragged]:
        """Return a whole batch's rows, and their token types."""
        parts: list[Ragged | int] = list(self._ids)
        for slot, text in zip(self._slots, texts, strict=True):
            parts[slot] = text
        ids = Ragged.joined(parts)
        types = np.tile(self._types, len(ids)).repeat(lengths_of(parts).ravel())
        return ids, Ragged(types, ids.offsets)

    def last_text_starts(self, *texts: Ragged) -> Array:
        """Return where the last text starts in each of the rows that `fill_all` gives."""
        special_tokens = self._slots[-1] - (len(texts) - 1)
        if len(texts) == 1:
            return np.full(len(texts[0]), special_tokens)
        return texts[0].lengths + special_tokens

    def last_text_start(self, row: list[Array]) -> int:
        return sum(map(len, row[: self._slots[-1]]))


class Truncation(Struct, frozen=True):
    """The `longest_first` strategy.

    When both texts of a pair are cut to an odd total, tokenizers gives the spare token to the
    longer text (the second, on a tie), and transformers' Python tokenizers to the first.
    """

    side: Literal["left", "right"] = "right"
    spare: Literal["longer", "first"] = "longer"

    def shorten(self, ids: Array, keep: int) -> Array:
        return ids[:keep] if self.side == "right" else ids[max(len(ids) - keep, 0) :]

    def kept(self, lengths: list[Array], room: int) -> list[Array]:
        """Return how many tokens stay of each text, or of each side of each pair."""
        if len(lengths) == 1:
            return [np.minimum(lengths[0], room)]
        first, second = lengths
        first_gets_spare = (self.spare == "first") | (first > second)
        half = np.where(first_gets_spare, room - room // 2, room // 2)
        keep = np.minimum(first, np.maximum(half, room - second))
        return [keep, np.minimum(second, room - keep)]

    def fit(self, texts: tuple[Array, ...], room: int) -> tuple[Array, ...]:
        """Return a text, or a pair, truncated to `room` tokens in all."""
        if sum(map(len, texts)) <= room:
            return texts
        kept = self.kept([np.array(len(text)) for text in texts], room)
        return tuple(map(self.shorten, texts, map(int, kept)))
