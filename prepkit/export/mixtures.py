"""A mixture that has an end, written out: its ids as one table, or how often each record comes."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from prepkit.errors import InputError
from prepkit.export.destination import Destination
from prepkit.kernels.columns import Array, offsets_of
from prepkit.loading.mixture import Mixture
from prepkit.loading.tables import row_order
from prepkit.store.commit import new_file

_TOKENS_PER_ROW_GROUP = 1 << 22


def _row_count(mixture: Mixture) -> int:
    if mixture.sampler.size is None:
        raise InputError(
            "This mixture has no end, so it cannot be written out. Give its [mix] table rows, "
            "tokens, passes or another stop."
        )
    return mixture.sampler.size


def times_drawn(mixture: Mixture) -> dict[str, Array]:
    """Return how often the mixture takes each document of each source."""
    sampler = mixture.sampler
    if len(sampler.config.schedule.steps) > 1:
        raise InputError("A set of documents cannot follow a schedule. Give [mix] weights.")
    for name, view in zip(sampler.names, sampler.views, strict=True):
        if view.joins_rows or len(view) != view.stored.info.kept:
            raise InputError(
                f"[mix] draws rows, and those of {name} are not its documents one for one. To "
                "export its text, choose the amounts with sample_records or token_budget instead."
            )
    first_rows = offsets_of(
        sampler.sizes
    )  # of each source, with all sources' rows numbered in turn
    times = np.bincount(row_order(sampler, _row_count(mixture), 0), minlength=first_rows[-1])
    return dict(zip(sampler.names, np.split(times, first_rows[1:-1]), strict=True))


def _write_table(mixture: Mixture, target: Path) -> None:
    rows = mixture.to_hf().with_format("arrow")
    width = max(view.seq_len for view in mixture.sampler.views)
    group_rows = max(_TOKENS_PER_ROW_GROUP // width, 1)
    with (
        new_file(target) as path,
        pq.ParquetWriter(path, rows[:1].schema, compression="zstd") as writer,
    ):
        for start in range(0, len(rows), group_rows):
            writer.write_table(rows[start : start + group_rows].combine_chunks())


def write_tables(
    mixtures: dict[str, Mixture], to: Destination, *, overwrite: bool
) -> Iterator[tuple[str, int]]:
    """Write each split's mixture as Parquet. Yield each file's name and size."""
    is_file = to.path.suffix == ".parquet" and not to.path.is_dir()
    if is_file and len(mixtures) > 1:
        raise InputError(f"{to.name_of(to.path)} can hold one split. Give a folder, or --split.")
    paths = {split: to.path if is_file else to.path / f"{split}.parquet" for split in mixtures}
    for split, path in paths.items():
        _row_count(mixtures[split])  # which refuses one that has no end, before any is written
        to.require_free(path, overwrite=overwrite)
    for split, path in paths.items():
        with to.marking(path, is_synthetic=mixtures[split].synthetic):
            _write_table(mixtures[split], path)
        yield to.finish(path)
