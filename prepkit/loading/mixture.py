"""Weighted mixtures of prepared datasets, with random access."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from prepkit.errors import InputError, require_at_least
from prepkit.kernels.columns import Array, scalars
from prepkit.loading.dataset import IndexedDataset, SplitDataset
from prepkit.loading.mix_config import MixConfig
from prepkit.loading.order import Shuffle
from prepkit.loading.progress import PassOrder, ResumePoint
from prepkit.loading.sampler import RowIndices, RowSampler
from prepkit.loading.schedule import Interleaving
from prepkit.loading.tables import SOURCE, joined_table, row_order
from prepkit.store.digest import digest
from prepkit.store.manifest import step_column_name

_POSITIONS_CACHED = 1024


def _batch_format(rows: SplitDataset) -> dict[str, Any]:
    """Return what the sources of one batch must agree on, under the names that messages use."""
    batch = rows.view.rows([0])
    names = sorted(batch)
    return {
        "columns": names,
        "kinds of labels": [(batch[name].ndim, batch[name].dtype.kind == "f") for name in names],
        "classes": rows.label_names,
        "padding": rows.view.padding,
        "cu_seq_lens": rows.sampler.flatten,
        "numpy": rows.is_numpy,
        "shift": rows.view.options.shift,
    }


def _require_alike(sources: Mapping[str, SplitDataset]) -> None:
    """Refuse sources that are empty, or whose rows could not lie in one batch."""
    for name, rows in sources.items():
        if not len(rows):
            raise InputError(f"The source {name!r} is empty. Leave it out of the mixture.")
    (first_name, first), *others = sources.items()
    first_format = _batch_format(first)
    first_tokenizer = first.view.manifest.tokenizer
    first_recipe = first.view.manifest.recipe["name"]
    for name, rows in others:
        tokenizer = rows.view.manifest.tokenizer
        if tokenizer.digest != first_tokenizer.digest:
            raise InputError(
                f"The sources {first_name!r} and {name!r} come from different tokenizers "
                f"({first_tokenizer.name} {first_tokenizer.digest[:8]}, "
                f"{tokenizer.name} {tokenizer.digest[:8]}). Prepare both with one."
            )
        recipe = rows.view.manifest.recipe["name"]
        remedy = "Load both the same way."
        if recipe != first_recipe:
            remedy = f"Two recipes made them, {first_recipe} and {recipe}. Prepare both with one."
        for aspect, value in _batch_format(rows).items():
            if value != first_format[aspect]:
                raise InputError(
                    f"The sources {first_name!r} and {name!r} cannot share a batch: they differ "
                    f"in their {aspect} ({first_format[aspect]} and {value}). {remedy}"
                )


class MixtureSampler(RowSampler):
    """Chooses and reads the rows of several sources, which take turns by their weights."""

    def __init__(self, sources: Mapping[str, SplitDataset], config: MixConfig) -> None:
        arguments = asdict(replace(config, batch_size=None))
        for name in ("tokens", "passes"):  # saved states that never had these must still match
            if not arguments[name]:
                del arguments[name]
        fingerprints = [(name, rows.sampler.fingerprint) for name, rows in sources.items()]
        super().__init__(
            [rows.view for rows in sources.values()],
            digest(fingerprints, arguments),
            flatten=next(iter(sources.values())).sampler.flatten,
        )
        self.sources = sources
        self.config = config
        self.names = list(sources)
        self.block_size = config.block_size

    @cached_property
    def sizes(self) -> Array:
        """How many rows each source has."""
        return np.array(list(map(len, self.views)))

    @property
    def row_tokens(self) -> Array:
        """The mean length of each source's rows."""
        return np.asarray(np.array([view.stored.info.tokens for view in self.views]) / self.sizes)

    def settings(self) -> dict[str, Any]:
        settings = dict(vars(self.config))
        del settings["batch_size"]
        return settings | {"schedule": digest(self.config.schedule)[:16], "sources": self.names}

    def mix_arguments(self) -> dict[str, Any]:
        return asdict(self.config) | {"sources": self.names}

    def pass_order(self, source: int, epoch: int) -> PassOrder:
        return self.config.seed, epoch, self.names[source]

    def for_steps_of(self, rows: int) -> "MixtureSampler":
        if self.config.batch_size not in (None, rows):
            raise InputError(
                f"The mixture was made for steps of {self.config.batch_size} rows, not {rows}."
            )
        return MixtureSampler(self.sources, replace(self.config, batch_size=rows))

    @cached_property
    def interleaving(self) -> Interleaving:
        row_sizes = self.row_tokens if self.config.by == "tokens" else np.ones(len(self.views))
        first_step = self.resume_point.step if self.resume_point else 0
        interleaving = self.config.interleaving(row_sizes, first_step)
        if self.config.passes:
            interleaving.limit(self._rows_left(default_passes=np.inf))
        return interleaving

    def _rows_left(self, default_passes: float) -> Array:
        """Return how many more rows each source gives before it has made all its passes."""
        limits = self.config.passes or [None] * len(self.views)
        passes = np.array([limit or default_passes for limit in limits])
        drawn = [self.drawn_at_start(source) for source in range(len(self.views))]
        return np.asarray(np.maximum(np.floor(passes * self.sizes) - drawn, 0))

    def _rows_within(self, tokens: int, max_rows: int | None) -> int:
        """Return the most rows that hold no more than so many tokens, by each source's mean row."""
        row_tokens = self.row_tokens
        upper_bound = int(tokens / row_tokens.min()) + 1
        upper_bound = min(upper_bound, 2**62 if max_rows is None else max_rows)
        return bisect_right(
            range(1, upper_bound + 1),
            tokens + 1e-6,  # for rounding
            key=lambda rows: float(self.drawn_before(rows) @ row_tokens),
        )

    @cached_property
    def size(self) -> int | None:
        config = self.config
        earlier = self.resume_point or ResumePoint.at_start()
        ends = []
        if config.passes:
            ends.append(self.interleaving.end)
        if config.rows:
            ends.append(max(config.rows - earlier.rows, 0))
        if config.stop != "restart":
            rows_left = self._rows_left(default_passes=1)
            ends.append(self.interleaving.end_of(rows_left, of_all=config.stop == "all"))
        first_end = min((end for end in ends if end is not None), default=None)
        if config.tokens:
            return self._rows_within(max(config.tokens - earlier.tokens, 0), first_end)
        return first_end

    def turns(self, start: int, stop: int, epoch: int) -> tuple[Array, Array]:
        return self.interleaving.at(self.config.positions(start, stop, self.size, epoch))

    def drawn_before(self, position: int) -> Array:
        return self.interleaving.drawn_before(position)


class Mixture(IndexedDataset):
    """The rows of several prepared sources, in the order of a loader with the default seed."""

    resumable = True
    sampler: MixtureSampler

    def __init__(self, sources: Mapping[str, SplitDataset], config: MixConfig) -> None:
        _require_alike(sources)
        super().__init__(
            MixtureSampler(sources, config), numpy=next(iter(sources.values())).is_numpy
        )
        self.names = list(sources)
        self.table_only_columns.add(step_column_name(SOURCE, self.table_only_columns))
        self._cache: tuple[tuple[int, int], RowIndices] | None = None  # by epoch and first position

    def row_at(self, position: int) -> RowIndices:
        offset = position % _POSITIONS_CACHED
        start = position - offset
        if self._cache is None or self._cache[0] != (self.epoch, start):
            stop = start + _POSITIONS_CACHED
            if self.sampler.size:
                stop = min(stop, self.sampler.size)
            indices = self.sampler.indices_between(start, stop, self.epoch, Shuffle(enabled=True))
            self._cache = (self.epoch, start), indices
        return self._cache[1].select(slice(offset, offset + 1))

    def to_hf(self, rows: int | None = None, batch_size: int | None = None) -> Any:
        """Return the rows in order, unpadded and with their `source`, as a `datasets.Dataset`.

        It lies over the sources' own tables, so a row that comes twice is not copied.

        Args:
            rows: At most so many. A mixture that has no end needs it.
            batch_size: Rows in a step of all ranks, for a schedule.
        """
        from datasets import Dataset
        from datasets.table import InMemoryTable

        require_at_least(1, rows=rows, batch_size=batch_size)
        sampler = self.sampler.for_steps_of(batch_size) if batch_size else self.sampler
        ends = [end for end in (rows, sampler.size) if end is not None]
        if not ends:
            raise InputError(
                "This mixture has no end, so it cannot be a table. Give to_hf() rows=, or give the "
                "mixture rows, tokens, passes or another stop."
            )
        order = scalars(row_order(sampler, min(ends), self.epoch), np.uint64)
        return Dataset(
            joined_table(sampler, self.epoch),
            indices_table=InMemoryTable(pa.table({"indices": order})),
            fingerprint=digest(sampler.fingerprint, sampler.config.batch_size, ends, self.epoch)[
                :16
            ],
        )

    def report(
        self, steps: int | None = None, batch_size: int | None = None
    ) -> dict[str, dict[str, float]]:
        """Return what each source gives in so many steps of `batch_size` rows, or in one epoch."""
        require_at_least(1, steps=steps, batch_size=batch_size)
        sampler = self.sampler.for_steps_of(batch_size) if batch_size else self.sampler
        ends = []
        if steps:
            if not sampler.config.batch_size:
                raise InputError("Give batch_size, the rows in a step of all ranks together.")
            ends.append(steps * sampler.config.batch_size)
        if sampler.size:
            ends.append(sampler.size)
        if not ends:
            raise InputError("This mixture has no end. Give the steps and batch_size to report on.")
        rows = sampler.interleaving.drawn_before(min(ends))
        tokens = rows * sampler.row_tokens
        passes = rows / sampler.sizes
        return {
            name: {
                "rows": int(rows[source]),
                "tokens": round(tokens[source]),
                "row_share": float(rows[source] / rows.sum()),
                "token_share": float(tokens[source] / tokens.sum()),
                "passes": float(passes[source]),
            }
            for source, name in enumerate(self.names)
        }
