"""Special tokens, token types and truncation around ids, as AutoTokenizer applies them."""

from typing import Literal

import numpy as np
from msgspec import Struct

from prepkit.kernels.columns import Array
from prepkit.kernels.ragged import Ragged, lengths_of

FIRST, SECOND = -1, -2


class SpecialTokenTemplate(Struct, frozen=True):
    """A row's template: special ids, with FIRST and SECOND where the texts go, and their types."""

    ids: tuple[int, ...]
    types: tuple[int, ...]

    @property
    def overhead(self) -> int:
        return sum(token >= 0 for token in self.ids)

    @property
    def prefix(self) -> Array:
        return np.array(self.ids[: self.ids.index(FIRST)], np.int32)


class TemplateFiller:
    """Fills one frame many times."""

    def __init__(self, frame: SpecialTokenTemplate) -> None:
        self.overhead, self._ids = frame.overhead, frame.ids
        self._segments = [np.array([token], np.int32) for token in frame.ids]
        self._slots = [frame.ids.index(slot) for slot in (FIRST, SECOND) if slot in frame.ids]
        self._types = np.array(frame.types, np.int8)

    def fill(self, *texts: Array) -> list[Array]:
        """A row, as its segments."""
        row = self._segments.copy()
        for slot, text in zip(self._slots, texts, strict=True):
            row[slot] = text
        return row

    def types(self, row: list[Array]) -> list[Array]:
        return [self._types.repeat(list(map(len, row)))]

    def fill_all(self, *texts: Ragged) -> tuple[Ragged, Ragged]:
        """A whole batch's rows, and their token types."""
        parts: list[Ragged | int] = list(self._ids)
        for slot, text in zip(self._slots, texts, strict=True):
            parts[slot] = text
        ids = Ragged.joined(parts)
        types = np.tile(self._types, len(ids)).repeat(lengths_of(parts).ravel())
        return ids, Ragged(types, ids.offsets)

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
        """How many tokens stay of each text, or of each side of each pair."""
        if len(lengths) == 1:
            return [np.minimum(lengths[0], room)]
        first, second = lengths
        half = room // 2 + room % 2 * ((self.spare == "first") | (first > second))
        keep = np.minimum(first, np.maximum(half, room - second))
        return [keep, np.minimum(second, room - keep)]

    def fit(self, texts: tuple[Array, ...], room: int) -> tuple[Array, ...]:
        if sum(map(len, texts)) <= room:
            return texts
        kept = self.kept([np.array(len(text)) for text in texts], room)
        return tuple(map(self.shorten, texts, map(int, kept)))
