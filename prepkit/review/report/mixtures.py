"""A job's mixture over the steps of a training run, worked out with no row read."""

import warnings
from math import ceil
from pathlib import Path
from typing import NamedTuple

import numpy as np

from prepkit.errors import SyntheticDataWarning
from prepkit.job.job_file import MixTable
from prepkit.loading.mixture import MixtureSampler
from prepkit.loading.model_types import NO_MODEL
from prepkit.loading.opening import load, mix
from prepkit.review.facts import BATCH_SIZE
from prepkit.store.index import brief_manifest
from prepkit.store.paths import OutputDir

_POINTS = 200  # on each line of a plot
_MAX_ROWS_PACKED = 1_000_000  # above that, packing would take more than seconds


class SourceForecast(NamedTuple):
    """What training will draw of one source of a mixture."""

    name: str
    shares: list[float]  # its fraction of the mixture, at each of the forecast's steps
    passes: list[float]  # how often it has been read through, at each of them
    rows: int  # by the last step
    tokens: float


class MixtureForecast(NamedTuple):
    """What training will draw of a mixture, with one tokenizer."""

    model: str
    by: str  # whether the weights are of rows or of tokens
    batch_size: int
    steps: list[float]  # those at which the figures are given
    ends: bool  # whether the mixture itself ends at the last of them
    is_estimated: bool  # whether packed rows are taken to be full
    sources: list[SourceForecast]  # the largest first


def _training_rows(table: MixTable, folder: Path) -> int:
    splits = [brief_manifest(OutputDir(folder / name)).splits.get("train") for name in table.names]
    return sum(info.rows for info in splits if info)


def _open_sampler(
    table: MixTable, folder: Path, batch_size: int, is_estimated: bool
) -> MixtureSampler:
    """Open a mixture. If `is_estimated`, nothing is packed, and packed rows count as full."""
    pack = None if is_estimated else table.pack
    # The page itself says which rows are synthetic.
    with warnings.catch_warnings(action="ignore", category=SyntheticDataWarning):
        sources = {
            name: load(folder / name, "train", table.seq_len, pack, numpy=True, model_type=NO_MODEL)
            for name in table.names
        }
    sampler: MixtureSampler = mix(sources, **table.arguments()).sampler.for_steps_of(batch_size)
    if is_estimated:
        full_rows = [ceil(view.stored.info.tokens / view.seq_len) for view in sampler.views]
        sampler.sizes = np.array(full_rows)
    return sampler


def _rows_to_show(sampler: MixtureSampler, steps: int | None, batch_size: int) -> int:
    """Return how many of the mixture's rows the forecast covers."""
    if steps:
        return int(min(steps * batch_size, sampler.size or np.inf))
    if sampler.size:
        return int(sampler.size)
    # An endless mixture is shown to a little past its schedule, and for at least all its rows.
    scheduled_rows = sampler.config.schedule.steps[-1] * batch_size
    return int(max(1.25 * scheduled_rows, sampler.sizes.sum()))


def forecast_mixture(
    table: MixTable, folder: Path, steps: int | None, batch_size: int | None
) -> MixtureForecast:
    """Work out what a job's [mix] table will draw from the outputs in one tokenizer's folder."""
    is_estimated = bool(table.pack) and _training_rows(table, folder) > _MAX_ROWS_PACKED
    batch_size = batch_size or table.batch_size or BATCH_SIZE
    sampler = _open_sampler(table, folder, batch_size, is_estimated)
    end = _rows_to_show(sampler, steps, batch_size)
    positions = np.linspace(0, end, _POINTS).astype(np.int64)

    # These arrays have a row for each position, and a column for each source.
    shares, _ = sampler.interleaving.forecast(np.minimum(positions, end - 1))
    if table.by == "tokens":
        shares = shares * sampler.row_tokens
    shares = shares / np.maximum(shares.sum(axis=1, keepdims=True), 1e-300)
    _, rows_drawn = sampler.interleaving.forecast(positions)
    rows_drawn[-1] = sampler.drawn_before(end)  # the totals are exact

    sources = [
        SourceForecast(
            name=name,
            shares=shares[:, index].tolist(),
            passes=(rows_drawn[:, index] / sampler.sizes[index]).tolist(),
            rows=int(rows_drawn[-1, index]),
            tokens=rows_drawn[-1, index] * sampler.row_tokens[index],
        )
        for index, name in enumerate(table.names)
    ]
    sources.sort(key=lambda source: source.tokens, reverse=True)
    return MixtureForecast(
        model=folder.name,
        by=table.by,
        batch_size=batch_size,
        steps=np.ceil(positions / batch_size).tolist(),
        ends=end == sampler.size,
        is_estimated=is_estimated,
        sources=sources,
    )
