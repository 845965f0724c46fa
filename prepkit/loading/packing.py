"""Bin packing, in a stream: for each run of items' lengths, the rows that they go to.

A packer gets a function that gives those runs, as `best_fit` reads them twice.
"""

from array import array
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from prepkit.kernels.columns import Array, offsets_of
from prepkit.kernels.ragged import spread

POOL_ROWS = 256
Runs = Callable[[], Iterable[Array]]


def pieces_of(lengths: Array, width: int) -> Array:
    """The items' lengths: a document that is longer than a row goes on in further pieces."""
    counts = -(-lengths // width)
    skipped = spread(np.zeros(len(counts), np.int64), counts) * width
    return np.asarray(np.minimum(lengths.repeat(counts) - skipped, width))


def greedy(runs: Runs, width: int) -> Iterator[Array]:
    """In order: an item that does not fit starts the next row."""
    row, free = -1, 0
    for lengths in runs():
        rows = []
        for length in lengths.tolist():
            if length > free:
                row, free = row + 1, width
            free -= length
            rows.append(row)
        yield np.array(rows, np.int64)


def first_fit(runs: Runs, width: int) -> Iterator[Array]:
    """Into the earliest row that has room."""
    # A tree of the most room below each node: node n has children 2n and 2n + 1.
    leaves, most_free = 1, array("H" if width < 1 << 16 else "i", [width] * 2)
    for lengths in runs():
        rows = []
        for length in lengths.tolist():
            if most_free[1] < length:  # the tree becomes the left half of one twice as wide
                wider = array(most_free.typecode, [width]) * (4 * leaves)
                for level in (1 << depth for depth in range(leaves.bit_length())):
                    wider[2 * level : 3 * level] = most_free[level : 2 * level]
                leaves, most_free = 2 * leaves, wider
            node = 1
            while node < leaves:
                node = 2 * node + (most_free[2 * node] < length)
            rows.append(node - leaves)
            free = most_free[node] - length
            while node and most_free[node] != free:
                most_free[node] = free
                free, node = max(free, most_free[node ^ 1]), node // 2
        yield np.array(rows, np.int64)


def pool(runs: Runs, width: int) -> Iterator[Array]:
    """Into the tightest of a few open rows; the fullest closes when there are too many."""
    open_rows, opened = list[tuple[int, int]](), 0  # free places, and the row
    for lengths in runs():
        rows = []
        for length in lengths.tolist():
            at = bisect_left(open_rows, (length, 0))
            if at < len(open_rows):
                free, row = open_rows.pop(at)
            else:
                free, row, opened = width, opened, opened + 1
            rows.append(row)
            insort(open_rows, (free - length, row))
            if len(open_rows) > POOL_ROWS:
                del open_rows[0]
        yield np.array(rows, np.int64)


def _take_last(rows: list[range], count: int) -> list[range]:
    taken = []
    while rows and count:
        last = rows.pop()
        taken.append(last[-count:])
        rows += filter(None, [last[:-count]])
        count -= len(taken[-1])
    return taken[::-1]


def _places(counts: Array, width: int) -> Array:
    """For items by falling length, stretches of: their number, the first row, and items a row.

    The tightest row stays the tightest until it is too full for another, so each takes as many of
    one length as it can. Rows are held as ranges, so the work does not grow with the items.
    """
    by_free: dict[int, list[range]] = {}
    frees, stretches, opened = list[int](), [(0, 0, 1)], 0  # `frees` are by_free's keys, in order

    def reopen(some: range, free: int) -> None:
        if some and free:
            if free not in by_free:
                insort(frees, free)
            by_free.setdefault(free, []).append(some)

    for size in np.flatnonzero(counts)[::-1].tolist():
        left = int(counts[size])
        while left:
            at = bisect_left(frees, size)
            free = frees[at] if at < len(frees) else width
            each = free // size
            wanted = -(-left // each)
            if at < len(frees):
                takers = _take_last(by_free[free], wanted)
                if not by_free[free]:
                    del by_free[frees.pop(at)]
            else:
                takers, opened = [range(opened, opened + wanted)], opened + wanted
            for some in takers:
                count = min(left, len(some) * each)
                stretches.append((count, some.start, each))
                left -= count
                reopen(some[: count // each], free - each * size)
                reopen(some[count // each :], free - count % each * size)
    return np.array(stretches)


def best_fit(runs: Runs, width: int) -> Iterator[Array]:
    """The longest first, each into the tightest row."""
    counts = np.zeros(width + 1, np.int64)
    for lengths in runs():
        counts += np.bincount(lengths, minlength=width + 1)
    numbers, first_rows, each = _places(counts, width).T
    starts, next_rank = offsets_of(numbers), counts.sum() - np.cumsum(counts)  # by length
    for lengths in runs():
        order = np.argsort(lengths.astype(np.min_scalar_type(width)), kind="stable")
        own, ranks = np.bincount(lengths, minlength=width + 1), np.empty(len(lengths), np.int64)
        ranks[order] = np.arange(len(lengths)) + (next_rank - offsets_of(own)[:-1])[lengths[order]]
        next_rank += own
        stretch = starts.searchsorted(ranks, "right") - 1
        yield first_rows[stretch] + (ranks - starts[stretch]) // each[stretch]


PACKERS: dict[str, Callable[[Runs, int], Iterator[Array]]] = {
    "greedy": greedy,
    "first_fit": first_fit,
    "pool": pool,
    "best_fit": best_fit,
}
