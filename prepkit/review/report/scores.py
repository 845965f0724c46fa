"""Each score's distribution, with the thresholds that --where puts on it."""

import re
from typing import NamedTuple

import numpy as np

from prepkit.store.manifest import SCORE_BIN, Manifest

_MAX_BARS = 20


class ScoreBar(NamedTuple):
    label: str
    records: int
    thresholds: list[str]  # the conditions whose threshold lies in it


def _thresholds(name: str, where: str, edges: list[float], counts: list[int]) -> dict[str, float]:
    """Return each comparison of a score or its rank with a number, and the score that it means."""
    comparison = rf"\b{re.escape(name)}(_rank)?\s*[<>]=?\s*(-?\d*\.?\d+)"
    thresholds = {}
    for match in re.finditer(comparison, where, re.IGNORECASE):
        value = float(match[2])
        if match[1]:
            place = np.cumsum(counts).searchsorted(value * sum(counts), "right")
            value = edges[min(int(place), len(edges) - 1)]
        thresholds[match[0]] = value
    return thresholds


def score_bars(manifest: Manifest) -> dict[str, list[ScoreBar]]:
    plots = {}
    for name, histogram in manifest.scores.items():
        if not histogram:
            continue
        edges, counts = list(map(float, histogram)), list(histogram.values())
        thresholds = _thresholds(name, str(manifest.options.get("where", "")), edges, counts)
        bins = np.floor(np.array([*edges, *thresholds.values()]) / SCORE_BIN + 1e-6).astype(int)
        bins_a_bar = -(-(int(np.ptp(bins)) + 1) // _MAX_BARS)
        bars = bins // bins_a_bar
        width = bins_a_bar * SCORE_BIN
        records = np.bincount(bars[: len(edges)] - bars.min(), counts, np.ptp(bars) + 1)
        marked = list(zip(thresholds, bars[len(edges) :].tolist(), strict=True))
        plots[name] = [
            ScoreBar(
                f"{bar * width:.2f} to {(bar + 1) * width:.2f}",
                int(count),
                [condition for condition, place in marked if place == bar],
            )
            for bar, count in enumerate(records, int(bars.min()))
        ]
    return plots
