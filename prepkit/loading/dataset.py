"""A split as a map-style dataset. Only tensors import torch."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from prepkit.loading.feed import RowIndices, RowSampler
from prepkit.loading.order import Shuffle
from prepkit.loading.origins import Origin, origins_of
from prepkit.loading.padding import (
    Batch,
    as_one_row,
    keep_documents_apart,
    may_teach_nothing,
    widen,
    without_cache,
)
from prepkit.loading.views import View
from prepkit.store.digest import digest

Tensors = dict[str, Any]  # of torch, or numpy arrays where those were asked for


class Indexed:
    """What rows and mixtures share. Each row is a dict, named as a transformers model takes it."""

    def __init__(self, feed: RowSampler, *, numpy: bool) -> None:
        self.feed, self.is_numpy, self.epoch = feed, numpy, 0
        self.synthetic = any(view.manifest.synthetic for view in feed.views)
        self.label_names = feed.views[0].manifest.label_names

    def set_epoch(self, epoch: int) -> None:
        """Choose the masks, spans and false pairs that indexing gives."""
        self.epoch = epoch

    def __len__(self) -> int:
        if self.feed.size is None:
            raise TypeError("This mixture has no end. Give mix() rows=, or another stop=.")
        return self.feed.size

    def delivered(self, batch: Batch) -> Tensors:
        if self.is_numpy:
            return widen(batch)
        from prepkit.loading.devices import as_tensors

        return as_tensors(batch)

    def pick(self, position: int) -> RowIndices:
        return self.feed.picks(position, position + 1, self.epoch, Shuffle())

    def _picked(self, index: int) -> RowIndices:
        return self.pick(
            range(2**62 if self.feed.size is None else len(self))[operator.index(index)]
        )

    def origins(self, index: int) -> list[Origin]:
        """Every record in a row, with its `file`, `line` and kept `columns`."""
        return origins_of(self.feed, self._picked(index))

    def __getitem__(self, index: int) -> Tensors:
        batch = self.feed.read(self._picked(index))
        row = {name: values[0, ...] for name, values in batch.items()}
        return self.delivered(without_cache(row))

    def collate(self, rows: Sequence[Mapping[str, Any]]) -> Tensors:
        """Rows of this dataset or of `to_hf()` as one batch, padded to the longest."""
        plain = [{n: v.numpy() if hasattr(v, "numpy") else v for n, v in r.items()} for r in rows]
        batch = self.feed.views[0].collate(plain)
        if self.is_numpy:
            return widen(keep_documents_apart(batch, flatten=self.feed.flatten))
        from prepkit.loading.devices import as_tensors, may_be_scattered, with_finite_loss

        if "position_ids" in batch and may_be_scattered():
            tensors = as_tensors(without_cache(as_one_row(batch)))  # its position ids are enough
        else:
            tensors = as_tensors(keep_documents_apart(batch, flatten=self.feed.flatten))
        return with_finite_loss(tensors) if may_teach_nothing(batch) else tensors


class Rows(Indexed):
    """The memory-mapped rows of one split."""

    def __init__(self, view: View, *, flatten: bool = False, numpy: bool = False) -> None:
        # An option that is newer than a loader's state stays out of it until it is used.
        options = {n: v for n, v in asdict(view.options).items() if v or n != "fim_rate"}
        fingerprint = digest(view.stored.info.fingerprint, view.manifest.layout, options)
        super().__init__(RowSampler([view], fingerprint, flatten=flatten), numpy=numpy)
        self.view = view

    def to_hf(self) -> Any:
        """The same rows, unpadded, as a `datasets.Dataset`; over the mapped files if it can."""
        from datasets import Dataset

        fingerprint = digest(self.feed.fingerprint, self.epoch)[:16]
        return Dataset(self.view.table(self.epoch), fingerprint=fingerprint)
