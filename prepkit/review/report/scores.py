"""Each score's distribution, with the thresholds that --where puts on it."""

import re
from collections import Counter
from math import ceil
from typing import NamedTuple

import numpy as np

from prepkit.store.manifest import SCORE_BIN, Manifest

_MAX_BARS = 20


class ScoreBar(NamedTuple):
    """The records whose score lies in one range."""

    label: str
    records: int
    thresholds: list[str]  # the conditions whose threshold lies in it


def _thresholds(name: str, where: str, edges: list[float], counts: list[int]) -> dict[str, float]:
    """Return each comparison of a score or its rank with a number, and the score that it means."""
    comparison = rf"\b{re.escape(name)}(_rank)?\s*[<>]=?\s*(-?\d*\.?\d+)"
    thresholds = {}
    for match in re.finditer(comparison, where, re.IGNORECASE):
        value = float(match[2])
        is_of_rank = bool(match[1])
        if is_of_rank:  # find the score that has this fraction of the records below it
            index = int(np.cumsum(counts).searchsorted(value * sum(counts), side="right"))
            value = edges[min(index, len(edges) - 1)]
        thresholds[match[0]] = value
    return thresholds


def _bars(name: str, histogram: dict[str, int], where: str) -> list[ScoreBar]:
    """Merge a score's bins, which are given by their lower edges, into a few bars."""
    edges = [float(edge) for edge in histogram]
    counts = list(histogram.values())
    thresholds = _thresholds(name, where, edges, counts)
    # The bars span the thresholds too. The 1e-6 keeps an edge from rounding into the bin below.
    bins = np.floor(np.array([*edges, *thresholds.values()]) / SCORE_BIN + 1e-6).astype(int)
    bins_per_bar = ceil((bins.max() - bins.min() + 1) / _MAX_BARS)
    bar_numbers = (bins // bins_per_bar).tolist()

    records = Counter[int]()
    for number, count in zip(bar_numbers[: len(edges)], counts, strict=True):
        records[number] += count
    bar_of_condition = dict(zip(thresholds, bar_numbers[len(edges) :], strict=True))
    width = bins_per_bar * SCORE_BIN
    return [
        ScoreBar(
            label=f"{number * width:.2f} to {(number + 1) * width:.2f}",
            records=records[number],
            thresholds=[text for text, bar in bar_of_condition.items() if bar == number],
        )
        for number in range(min(bar_numbers), max(bar_numbers) + 1)
    ]


def score_bars(manifest: Manifest) -> dict[str, list[ScoreBar]]:
    """Return the bars of each of an output's scores, by its name."""
    where = str(manifest.options.get("where", ""))
    return {
        name: _bars(name, histogram, where)
        for name, histogram in manifest.scores.items()
        if histogram
    }
