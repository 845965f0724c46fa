"""Orders of a split's tokens other than the stored one, as runs of stored tokens."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from prepkit.kernels.columns import Array, offsets_of
from prepkit.loading.order import permute, random_bits, random_key
from prepkit.loading.stored import StoredSplit

TokenRun = tuple[int, int]  # a start and a stop

MAX_SHUFFLED_WHOLE = 1 << 21  # documents
_DOCUMENTS_PER_WINDOW = 1 << 16
_WINDOWS_CACHED = 64


class RunList:
    """Runs of tokens that are laid end to end, and read as one sequence."""

    def __init__(self, starts: Array, stops: Array) -> None:
        self._starts = starts
        self._offsets = offsets_of(stops - starts)
        self.tokens = int(self._offsets[-1])

    @classmethod
    def joined(cls, starts: Array, stops: Array) -> "RunList":
        """Return runs in the order of the data, with those that touch as one."""
        order = np.argsort(starts)
        starts = starts[order]
        stops = stops[order]
        is_apart = starts[1:] != stops[:-1]
        return cls(starts[np.append(True, is_apart)], stops[np.append(is_apart, True)])

    def within(self, start: int, stop: int) -> list[TokenRun]:
        """Return the runs, or their pieces, that make up a range of the sequence."""
        stop = min(stop, self.tokens)
        first, last = self._offsets.searchsorted([start, stop - 1], "right") - 1
        edges = self._offsets[first : last + 2]
        shifts = self._starts[first : last + 1] - edges[:-1]
        starts = np.maximum(edges[:-1], start) + shifts
        stops = np.minimum(edges[1:], stop) + shifts
        return list(zip(starts.tolist(), stops.tolist(), strict=True))


class _Windows(NamedTuple):
    """A split's chunks in a random order, and divided into windows."""

    chunks: Array
    # These two have an entry for each window, and one for the end.
    first_chunks: Array
    first_tokens: Array


class ShuffledDocuments:
    """A split's documents in a random order.

    In a large split, chunks from all over it are grouped into windows, and each window's documents
    are shuffled when it is read. So no table of all the documents is made.
    """

    def __init__(self, stored: StoredSplit, seed: int) -> None:
        self._stored = stored
        self._seed = seed
        self._runs_by_window: dict[int, RunList] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_runs_by_window": {}}

    @cached_property
    def _windows(self) -> _Windows:
        rows, tokens = self._stored.chunk_sizes()
        chunks = np.flatnonzero(rows)
        chunks = chunks[permute(np.arange(len(chunks)), len(chunks), self._seed, epoch=0)]
        size = MAX_SHUFFLED_WHOLE if rows.sum() <= MAX_SHUFFLED_WHOLE else _DOCUMENTS_PER_WINDOW
        window_of_chunk = offsets_of(rows[chunks])[:-1] // size
        first_chunks = np.append(np.flatnonzero(np.diff(window_of_chunk, prepend=-1)), len(chunks))
        return _Windows(chunks, first_chunks, offsets_of(tokens[chunks])[first_chunks])

    def _documents_of(self, window: int) -> RunList:
        runs = self._runs_by_window.get(window)
        if runs is None:
            first, last = self._windows.first_chunks[window : window + 2]
            edges = list(map(self._stored.row_edges, self._windows.chunks[first:last].tolist()))
            starts = np.concatenate([chunk_edges[:-1] for chunk_edges in edges])
            stops = np.concatenate([chunk_edges[1:] for chunk_edges in edges])
            order = np.argsort(random_bits(random_key(self._seed, "documents"), starts))
            runs = RunList(starts[order], stops[order])
            if len(self._runs_by_window) >= _WINDOWS_CACHED:
                self._runs_by_window = {}
            self._runs_by_window[window] = runs
        return runs

    def within(self, start: int, stop: int) -> list[TokenRun]:
        """Return the runs of stored tokens that make up a range of the shuffled ones."""
        first_tokens = self._windows.first_tokens
        runs: list[TokenRun] = []
        while start < stop:
            window = int(first_tokens.searchsorted(start, "right")) - 1
            base = int(first_tokens[window])
            runs += self._documents_of(window).within(start - base, stop - base)
            start = int(first_tokens[window + 1])
        return runs
