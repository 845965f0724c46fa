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
from prepkit.loading.dataset import Indexed, SplitDataset
from prepkit.loading.feed import RowIndices, RowSampler
from prepkit.loading.mix_config import MixConfig
from prepkit.loading.order import Shuffle
from prepkit.loading.progress import PassOrder, ResumePoint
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
        "cu_seq_lens": rows.feed.flatten,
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


class MixedFeed(RowSampler):
    """Chooses and reads the rows of several sources, which take turns by their weights."""

    def __init__(self, sources: Mapping[str, SplitDataset], blend: MixConfig) -> None:
        arguments = asdict(replace(blend, batch_size=None))
        for name in ("tokens", "passes"):  # saved states that never had these must still match
            if not arguments[name]:
                del arguments[name]
        fingerprints = [(name, rows.feed.fingerprint) for name, rows in sources.items()]
        super().__init__(
            [rows.view for rows in sources.values()],
            digest(fingerprints, arguments),
            flatten=next(iter(sources.values())).feed.flatten,
        )
        self.sources = sources
        self.blend = blend
        self.names = list(sources)
        self.block_size = blend.block_size

    @cached_property
    def sizes(self) -> Array:
        """How many rows each source has."""
        return np.array(list(map(len, self.views)))

    @property
    def row_tokens(self) -> Array:
        """The mean length of each source's rows."""
        return np.asarray(np.array([view.stored.info.tokens for view in self.views]) / self.sizes)

    def settings(self) -> dict[str, Any]:
        settings = dict(vars(self.blend))
        del settings["batch_size"]
        return settings | {"schedule": digest(self.blend.schedule)[:16], "sources": self.names}

    def mix_arguments(self) -> dict[str, Any]:
        return asdict(self.blend) | {"sources": self.names}

    def pass_order(self, source: int, epoch: int) -> PassOrder:
        return self.blend.seed, epoch, self.names[source]

    def for_steps_of(self, rows: int) -> "MixedFeed":
        if self.blend.batch_size not in (None, rows):
            raise InputError(
                f"The mixture was made for steps of {self.blend.batch_size} rows, not {rows}."
            )
        return MixedFeed(self.sources, replace(self.blend, batch_size=rows))

    @cached_property
    def interleaving(self) -> Interleaving:
        row_sizes = self.row_tokens if self.blend.by == "tokens" else np.ones(len(self.views))
        first_step = self.resume_point.step if self.resume_point else 0
        interleaving = self.blend.interleaving(row_sizes, first_step)
        if self.blend.passes:
            interleaving.limit(self._rows_left(default_passes=np.inf))
        return interleaving

    def _rows_left(self, default_passes: float) -> Array:
        """Return how many more rows each source gives before it has made all its passes."""
        limits = self.blend.passes or [None] * len(self.views)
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
        blend = self.blend
        earlier = self.resume_point or ResumePoint.at_start()
        ends = []
        if blend.passes:
            ends.append(self.interleaving.end)
        if blend.rows:
            ends.append(max(blend.rows - earlier.rows, 0))
        if blend.stop != "restart":
            rows_left = self._rows_left(default_passes=1)
            ends.append(self.interleaving.end_of(rows_left, of_all=blend.stop == "all"))
        first_end = min((end for end in ends if end is not None), default=None)
        if blend.tokens:
            return self._rows_within(max(blend.tokens - earlier.tokens, 0), first_end)
        return first_end

    def turns(self, start: int, stop: int, epoch: int) -> tuple[Array, Array]:
        return self.interleaving.at(self.blend.positions(start, stop, self.size, epoch))

    def drawn_before(self, position: int) -> Array:
        return self.interleaving.drawn_before(position)


class Mixture(Indexed):
    """The rows of several prepared sources, in the order of a loader with the default seed."""

    resumable = True
    feed: MixedFeed

    def __init__(self, sources: Mapping[str, SplitDataset], blend: MixConfig) -> None:
        _require_alike(sources)
        super().__init__(MixedFeed(sources, blend), numpy=next(iter(sources.values())).is_numpy)
        self.names = list(sources)
        self.table_only_columns.add(step_column_name(SOURCE, self.table_only_columns))
        self._cache: tuple[tuple[int, int], RowIndices] | None = None  # by epoch and first position

    def row_at(self, position: int) -> RowIndices:
        offset = position % _POSITIONS_CACHED
        start = position - offset
        if self._cache is None or self._cache[0] != (self.epoch, start):
            stop = start + _POSITIONS_CACHED
            if self.feed.size:
                stop = min(stop, self.feed.size)
            indices = self.feed.picks(start, stop, self.epoch, Shuffle(enabled=True))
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
        feed = self.feed.for_steps_of(batch_size) if batch_size else self.feed
        ends = [end for end in (rows, feed.size) if end is not None]
        if not ends:
            raise InputError(
                "This mixture has no end, so it cannot be a table. Give to_hf() rows=, or give the "
                "mixture rows, tokens, passes or another stop."
            )
        order = scalars(row_order(feed, min(ends), self.epoch), np.uint64)
        return Dataset(
            joined_table(feed, self.epoch),
            indices_table=InMemoryTable(pa.table({"indices": order})),
            fingerprint=digest(feed.fingerprint, feed.blend.batch_size, ends, self.epoch)[:16],
        )

    def report(
        self, steps: int | None = None, batch_size: int | None = None
    ) -> dict[str, dict[str, float]]:
        """Return what each source gives in so many steps of `batch_size` rows, or in one epoch."""
        require_at_least(1, steps=steps, batch_size=batch_size)
        feed = self.feed.for_steps_of(batch_size) if batch_size else self.feed
        ends = []
        if steps:
            if not feed.blend.batch_size:
                raise InputError("Give batch_size, the rows in a step of all ranks together.")
            ends.append(steps * feed.blend.batch_size)
        if feed.size:
            ends.append(feed.size)
        if not ends:
            raise InputError("This mixture has no end. Give the steps and batch_size to report on.")
        rows = feed.interleaving.drawn_before(min(ends))
        tokens = rows * feed.row_tokens
        passes = rows / feed.sizes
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
