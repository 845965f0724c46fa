"""A job's mixture over the steps of a training run, worked out with no row read."""

import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from prepkit.errors import SyntheticDataWarning
from prepkit.job.job_file import MixTable
from prepkit.loading.model_types import NO_MODEL
from prepkit.loading.opening import load, mix
from prepkit.review.facts import BATCH_SIZE
from prepkit.store.index import brief_manifest
from prepkit.store.paths import OutputDir

_POINTS = 200
_ROWS_PACKED = 1_000_000  # above that, packing would take more than seconds


class Source(NamedTuple):
    name: str
    shares: list[float]  # at each of the steps
    passes: list[float]
    rows: int
    tokens: float


class MixtureForecast(NamedTuple):
    model: str
    by: str
    batch_size: int
    steps: list[float]
    ends: bool  # the mixture itself does, at the last of the steps
    is_estimated: bool  # packed rows are taken to be full
    sources: list[Source]  # the largest first


def outlook_of(
    table: MixTable, folder: Path, steps: int | None, batch_size: int | None
) -> MixtureForecast:
    splits = [brief_manifest(OutputDir(folder / name)).splits.get("train") for name in table.names]
    is_estimated = bool(table.pack) and sum(own.rows for own in splits if own) > _ROWS_PACKED
    with warnings.catch_warnings(
        action="ignore", category=SyntheticDataWarning
    ):  # the page says it
        shape = table.seq_len, None if is_estimated else table.pack
        sources = {
            name: load(folder / name, "train", *shape, numpy=True, model_type=NO_MODEL)
            for name in table.names
        }
    batch_size = batch_size or table.batch_size or BATCH_SIZE
    feed = mix(sources, **table.arguments()).feed.for_steps_of(batch_size)
    if is_estimated:
        feed.sizes = np.array([-(-v.stored.info.tokens // v.seq_len) for v in feed.views])
    usual = feed.size or max(1.25 * feed.blend.schedule.steps[-1] * batch_size, feed.sizes.sum())
    end = int(min(steps * batch_size, feed.size or np.inf) if steps else usual)
    positions = np.linspace(0, end, _POINTS).astype(np.int64)
    shares = feed.interleaving.outlook(np.minimum(positions, end - 1))[0]
    shares = shares * (feed.row_tokens if table.by == "tokens" else 1)
    shares /= np.maximum(shares.sum(axis=1, keepdims=True), 1e-300)
    drawn = feed.interleaving.outlook(positions)[1]
    drawn[-1] = feed.drawn_before(end)
    found = [
        Source(
            name, shares[:, at].tolist(), (drawn[:, at] / size).tolist(), int(rows), rows * tokens
        )
        for at, (name, size, rows, tokens) in enumerate(
            zip(table.names, feed.sizes, drawn[-1], feed.row_tokens, strict=True)
        )
    ]
    found.sort(key=lambda source: -source.tokens)
    at_steps = np.ceil(positions / batch_size).tolist()
    return MixtureForecast(
        folder.name, table.by, batch_size, at_steps, end == feed.size, is_estimated, found
    )
