"""Orders of a split's tokens other than the stored one, as runs of stored tokens."""

from functools import cached_property
from typing import Any

import numpy as np

from prepkit.kernels.columns import Array, offsets_of
from prepkit.loading.order import draw, key_of, permute
from prepkit.loading.stored import StoredSplit

Run = tuple[int, int]  # a start and a stop

MAX_SHUFFLED_WHOLE = 1 << 21  # documents
_DOCUMENTS_PER_WINDOW = 1 << 16
_WINDOWS_KEPT = 64


class RunList:
    """Runs that are laid end to end."""

    def __init__(self, starts: Array, stops: Array) -> None:
        self._starts = starts
        self._offsets = offsets_of(stops - starts)
        self.tokens = int(self._offsets[-1])

    @classmethod
    def joined(cls, starts: Array, stops: Array) -> "RunList":
        """Return runs in the order of the data, with those that touch as one."""
        order = np.argsort(starts)
        starts, stops = starts[order], stops[order]
        is_apart = starts[1:] != stops[:-1]
        return cls(starts[np.append(True, is_apart)], stops[np.append(is_apart, True)])

    def within(self, start: int, stop: int) -> list[Run]:
        stop = min(stop, self.tokens)
        first, last = self._offsets.searchsorted([start, stop - 1], "right") - 1
        edges = self._offsets[first : last + 2]
        shifts = self._starts[first : last + 1] - edges[:-1]
        starts = np.maximum(edges[:-1], start) + shifts
        stops = np.minimum(edges[1:], stop) + shifts
        return list(zip(starts.tolist(), stops.tolist(), strict=True))


class ShuffledDocuments:
    """A split's documents in a random order.

    In a large split, record batches from all over it are dealt into windows, and each window's
    documents are shuffled when it is read. So no table of all the documents is made.
    """

    def __init__(self, stored: StoredSplit, seed: int) -> None:
        self._stored = stored
        self._seed = seed
        self._windows: dict[int, RunList] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_windows": {}}

    @cached_property
    def _layout(self) -> tuple[Array, Array, Array]:
        """Return the record batches in their new order, and each window's first one and token."""
        rows, tokens = self._stored.chunk_sizes()
        chunks = np.flatnonzero(rows)
        chunks = chunks[permute(np.arange(len(chunks)), len(chunks), self._seed, 0)]
        size = MAX_SHUFFLED_WHOLE if rows.sum() <= MAX_SHUFFLED_WHOLE else _DOCUMENTS_PER_WINDOW
        windows = offsets_of(rows[chunks])[:-1] // size
        firsts = np.append(np.flatnonzero(np.diff(windows, prepend=-1)), len(chunks))
        return chunks, firsts, offsets_of(tokens[chunks])[firsts]

    def _window(self, number: int) -> RunList:
        if (window := self._windows.get(number)) is None:
            chunks, firsts, _ = self._layout
            members = chunks[firsts[number] : firsts[number + 1]].tolist()
            edges = list(map(self._stored.row_edges, members))
            starts = np.concatenate([of_chunk[:-1] for of_chunk in edges])
            stops = np.concatenate([of_chunk[1:] for of_chunk in edges])
            order = np.argsort(draw(key_of(self._seed, "documents"), starts))
            window = RunList(starts[order], stops[order])
            if len(self._windows) >= _WINDOWS_KEPT:
                self._windows = {}
            self._windows[number] = window
        return window

    def within(self, start: int, stop: int) -> list[Run]:
        first_tokens = self._layout[2]
        runs: list[Run] = []
        while start < stop:
            number = int(first_tokens.searchsorted(start, "right")) - 1
            base = int(first_tokens[number])
            runs += self._window(number).within(start - base, stop - base)
            start = int(first_tokens[number + 1])
        return runs
