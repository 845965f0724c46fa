"""The numbers behind the report's bar charts and histograms, which plots.html draws."""

from collections import Counter
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from prepkit.kernels.columns import Array
from prepkit.loading.packing import PACKERS, pieces_of
from prepkit.review.facts import bin_lengths

_MAX_BARS = 12
_BINS = 40
_TICKS = 5
_NO_VALUE = "(none)"

Bars = list[tuple[str, float]]  # each with its label


class Histogram(NamedTuple):
    """Rows by their length. Positions are fractions of the plot's width."""

    bins: list[tuple[int, int, int]]  # each with its shortest and longest length, and its rows
    cut_off: float  # the position of seq_len
    is_logarithmic: bool
    ticks: list[tuple[float, int]]  # each with its position and its length


def largest(amounts: dict[str, int]) -> Bars:
    """Return a bar for each amount, largest first. If there are many, the last adds up the rest."""
    ranked = sorted(amounts.items(), key=itemgetter(1), reverse=True)
    if len(ranked) <= _MAX_BARS:
        return list(ranked)
    rest = ranked[_MAX_BARS - 1 :]
    rest_bar = (f"{len(rest):,} others", sum(amount for _, amount in rest))
    return [*ranked[: _MAX_BARS - 1], rest_bar]


def histogram(lengths: Array, seq_len: int) -> Histogram:
    edges, counts, is_logarithmic = bin_lengths(lengths, seq_len, _BINS)
    if edges[-1] < seq_len:  # add an empty bin, so that the plot shows the cut-off
        edges = np.append(edges, seq_len)
        counts = np.append(counts, 0)
    longest = edges.tolist()
    shortest = [int(min(lengths.min(), edges[0])), *(edges[:-1] + 1).tolist()]
    bins = list(zip(shortest, longest, counts.tolist(), strict=True))
    bins_per_tick = max(len(bins) // _TICKS, 1)
    ticks = [
        ((index + 1) / len(bins), longest[index])
        for index in range(len(bins) - 1, 0, -bins_per_tick)
    ]
    cut_off = (int(edges.searchsorted(seq_len)) + 1) / len(bins)
    return Histogram(bins, cut_off, is_logarithmic, ticks)


def padding_by_packer(lengths: Array, seq_len: int) -> Bars:
    """Pack rows of these lengths in each way, and return the fraction of padding that is left."""
    pieces = pieces_of(lengths, seq_len)
    bars = []
    for name, packer in PACKERS.items():
        row_of_piece = np.concatenate(list(packer(lambda: [pieces], seq_len)))
        rows = row_of_piece.max() + 1
        bars.append((name, float(1 - lengths.sum() / (rows * seq_len))))
    return bars


def _tokens_by_range(numbers: Array, lengths: Array) -> Bars:
    is_known = np.isfinite(numbers)
    sums, edges = np.histogram(numbers[is_known], bins=_MAX_BARS - 2, weights=lengths[is_known])
    bars: Bars = [
        (f"{low:.4g} to {high:.4g}", int(tokens))
        for (low, high), tokens in zip(pairwise(edges), sums, strict=True)
    ]
    if not is_known.all():
        bars.append((_NO_VALUE, int(lengths[~is_known].sum())))
    return bars


def tokens_by_value(column: pa.ChunkedArray, lengths: Array) -> Bars:
    """Add up the rows' lengths for each value of a column, or for each range of its numbers.

    There are no bars for a column such as an id, in which nearly every row has its own value.
    """
    if pa.types.is_nested(column.type):
        return []
    values = column.to_pylist()
    distinct = len(set(values))
    if distinct > _MAX_BARS and pa.types.is_floating(column.type):
        return _tokens_by_range(np.array(values, float), lengths)
    if distinct > max(_MAX_BARS, 0.9 * len(values)):
        return []
    tokens = Counter[str]()
    for value, length in zip(values, lengths.tolist(), strict=True):
        tokens[_NO_VALUE if value is None else str(value)] += length
    return largest(tokens)
