"""Bin packing, in a stream.

A packer takes a function that yields arrays of items' lengths, and the width of a row. For each
array, it yields the rows that those items go to. It takes a function because `best_fit` reads the
lengths twice.
"""

from array import array
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from prepkit.kernels.columns import Array, offsets_of
from prepkit.kernels.ragged import spread

POOL_ROWS = 256
ReadLengths = Callable[[], Iterable[Array]]


def piece_counts(lengths: Array, width: int) -> Array:
    """Return how many pieces of at most `width` tokens each document is cut into."""
    return np.asarray((lengths + width - 1) // width)


def pieces_of(lengths: Array, width: int) -> Array:
    """Return the lengths of the items to pack. A document longer than a row gives several."""
    counts = piece_counts(lengths, width)
    tokens_before = spread(np.zeros(len(counts), np.int64), counts) * width
    return np.asarray(np.minimum(lengths.repeat(counts) - tokens_before, width))


def greedy(read_lengths: ReadLengths, width: int) -> Iterator[Array]:
    """Keep the items in order. One that does not fit starts the next row."""
    row = -1
    room = 0
    for lengths in read_lengths():
        rows = []
        for length in lengths.tolist():
            if length > room:
                row += 1
                room = width
            room -= length
            rows.append(row)
        yield np.array(rows, np.int64)


def _doubled(tree: "array[int]", width: int) -> "array[int]":
    """Return a tree with twice the leaves. Its left half is the old one, and the rest is empty."""
    wider = array(tree.typecode, [width]) * (2 * len(tree))
    level = 1  # its first node, which is also how many nodes it has
    while level < len(tree):
        wider[2 * level : 3 * level] = tree[level : 2 * level]
        level *= 2
    return wider


def first_fit(read_lengths: ReadLengths, width: int) -> Iterator[Array]:
    """Put each item into the earliest row that has room."""
    # A tree whose leaves are the rows, and whose nodes hold the most room in any row below them.
    # Node 1 is the root, and node n has the children 2n and 2n + 1.
    most_room = array("H" if width < 1 << 16 else "i", [width] * 2)
    leaves = 1
    for lengths in read_lengths():
        rows = []
        for length in lengths.tolist():
            if most_room[1] < length:
                most_room = _doubled(most_room, width)
                leaves *= 2
            node = 1
            while node < leaves:
                node *= 2
                if most_room[node] < length:
                    node += 1
            rows.append(node - leaves)
            room = most_room[node] - length
            while node and most_room[node] != room:
                most_room[node] = room
                room = max(room, most_room[node ^ 1])  # its sibling
                node //= 2
        yield np.array(rows, np.int64)


def pool(read_lengths: ReadLengths, width: int) -> Iterator[Array]:
    """Put each item into the tightest of a few open rows. When too many are, the fullest closes."""
    open_rows: list[tuple[int, int]] = []  # each one's room and number, in order
    row_count = 0
    for lengths in read_lengths():
        rows = []
        for length in lengths.tolist():
            tightest = bisect_left(open_rows, (length, 0))
            if tightest < len(open_rows):
                room, row = open_rows.pop(tightest)
            else:
                room = width
                row = row_count
                row_count += 1
            rows.append(row)
            insort(open_rows, (room - length, row))
            if len(open_rows) > POOL_ROWS:
                del open_rows[0]
        yield np.array(rows, np.int64)


def _pop_rows(ranges: list[range], count: int) -> list[range]:
    """Remove up to `count` rows from the end of some ranges of rows, and return them in order."""
    popped = []
    while ranges and count:
        last = ranges.pop()
        popped.append(last[-count:])
        if len(last) > count:
            ranges.append(last[:-count])
        count -= len(popped[-1])
    return popped[::-1]


def _best_fit_groups(items_by_length: Array, width: int) -> Array:
    """Place the items, from the longest down, in groups that go to neighbouring rows.

    For each group, return how many items it has, its first row, and how many items each row takes.
    The tightest row stays the tightest until it is too full for another, so each takes as many of
    one length as it can. Rows are held as ranges, so the work does not grow with the items.
    """
    rows_by_room: dict[int, list[range]] = {}
    rooms: list[int] = []  # the keys of that dict, in order
    groups = [(0, 0, 1)]
    row_count = 0

    def reopen(rows: range, room: int) -> None:
        if rows and room:
            if room not in rows_by_room:
                insort(rooms, room)
            rows_by_room.setdefault(room, []).append(rows)

    for length in np.flatnonzero(items_by_length)[::-1].tolist():
        unplaced = int(items_by_length[length])
        while unplaced:
            tightest = bisect_left(rooms, length)
            fits_open_row = tightest < len(rooms)
            room = rooms[tightest] if fits_open_row else width
            per_row = room // length
            rows_needed = (unplaced + per_row - 1) // per_row
            if fits_open_row:
                ranges = _pop_rows(rows_by_room[room], rows_needed)
                if not rows_by_room[room]:
                    del rows_by_room[room]
                    del rooms[tightest]
            else:
                ranges = [range(row_count, row_count + rows_needed)]
                row_count += rows_needed
            for rows in ranges:
                placed = min(unplaced, len(rows) * per_row)
                groups.append((placed, rows.start, per_row))
                unplaced -= placed
                full_rows, in_last_row = divmod(placed, per_row)
                reopen(rows[:full_rows], room - per_row * length)
                reopen(rows[full_rows:], room - in_last_row * length)
    return np.array(groups)


def best_fit(read_lengths: ReadLengths, width: int) -> Iterator[Array]:
    """Take the longest item first, and put each into the tightest row."""
    items_by_length = np.zeros(width + 1, np.int64)
    for lengths in read_lengths():
        items_by_length += np.bincount(lengths, minlength=width + 1)
    group_sizes, first_rows, per_row = _best_fit_groups(items_by_length, width).T
    first_ranks = offsets_of(group_sizes)
    # An item's rank counts the longer items, and the earlier ones of its own length.
    next_rank_by_length = items_by_length.sum() - np.cumsum(items_by_length)
    for lengths in read_lengths():
        order = np.argsort(lengths.astype(np.min_scalar_type(width)), kind="stable")
        counts = np.bincount(lengths, minlength=width + 1)
        shift_by_length = next_rank_by_length - offsets_of(counts)[:-1]
        ranks = np.empty(len(lengths), np.int64)
        ranks[order] = np.arange(len(lengths)) + shift_by_length[lengths[order]]
        next_rank_by_length += counts
        groups = first_ranks.searchsorted(ranks, "right") - 1
        yield first_rows[groups] + (ranks - first_ranks[groups]) // per_row[groups]


PACKERS: dict[str, Callable[[ReadLengths, int], Iterator[Array]]] = {
    "greedy": greedy,
    "first_fit": first_fit,
    "pool": pool,
    "best_fit": best_fit,
}
