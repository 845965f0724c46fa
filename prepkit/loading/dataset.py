"""A split as a map-style dataset. Only tensors import torch."""

import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from prepkit.loading import scoring
from prepkit.loading.order import Shuffle
from prepkit.loading.origins import RecordOrigin, origins_of
from prepkit.loading.padding import (
    Batch,
    as_one_row,
    keep_documents_apart,
    may_teach_nothing,
    widen,
    without_cache,
)
from prepkit.loading.provenance import write_provenance
from prepkit.loading.sampler import RowIndices, RowSampler
from prepkit.loading.views import View
from prepkit.store.digest import digest

Tensors = dict[str, Any]  # of torch, or numpy arrays where those were asked for


class IndexedDataset:
    """The base class of splits and mixtures. A row is a dict of a transformers model's inputs."""

    def __init__(self, sampler: RowSampler, *, numpy: bool) -> None:
        self.sampler = sampler
        self.is_numpy = numpy
        self.epoch = 0
        self.synthetic = any(view.manifest.synthetic for view in sampler.views)
        self.label_names = sampler.views[0].manifest.label_names
        self.table_only_columns = {
            name for view in sampler.views for name in view.table_only_columns
        }

    def set_epoch(self, epoch: int) -> None:
        """Choose the masks, spans and false pairs that indexing gives."""
        self.epoch = epoch

    def __len__(self) -> int:
        if self.sampler.size is None:
            raise TypeError("This mixture has no end. Give mix() rows=, or another stop=.")
        return self.sampler.size

    def _as_output(self, batch: Batch) -> Tensors:
        if self.is_numpy:
            return widen(batch)
        from prepkit.loading.devices import as_tensors

        return as_tensors(batch)

    def row_at(self, position: int) -> RowIndices:
        """Return which row of which source lies at a position."""
        return self.sampler.indices_between(position, position + 1, self.epoch, Shuffle())

    def _row_at_index(self, index: int) -> RowIndices:
        positions = range(2**62 if self.sampler.size is None else len(self))
        return self.row_at(positions[operator.index(index)])  # as for a list, also from the end

    def origins(self, index: int) -> list[RecordOrigin]:
        """Return every record in a row, with its `file`, `line` and kept `columns`."""
        return origins_of(self.sampler, self._row_at_index(index))

    def write_provenance(self, folder: str | os.PathLike[str]) -> Path:
        """Write prepkit.json, which names this data, into the folder of a checkpoint."""
        return write_provenance(Path(folder), self.sampler, None)

    def __getitem__(self, index: int) -> Tensors:
        batch = self.sampler.read(self._row_at_index(index))
        row = {name: values[0, ...] for name, values in batch.items()}
        return self._as_output(without_cache(row))

    def collate(self, rows: Sequence[Mapping[str, Any]]) -> Tensors:
        """Make one batch of rows of this dataset or of `to_hf()`, padded to the longest."""
        numpy_rows = [
            {
                name: value.numpy() if hasattr(value, "numpy") else value
                for name, value in row.items()
                if name not in self.table_only_columns
            }
            for row in rows
        ]
        batch = self.sampler.views[0].collate(numpy_rows)
        if self.is_numpy:
            return widen(keep_documents_apart(batch, flatten=self.sampler.flatten))
        from prepkit.loading.devices import as_tensors, may_be_scattered, with_finite_loss

        if "position_ids" in batch and may_be_scattered():
            tensors = as_tensors(without_cache(as_one_row(batch)))  # its position ids are enough
        else:
            tensors = as_tensors(keep_documents_apart(batch, flatten=self.sampler.flatten))
        return with_finite_loss(tensors) if may_teach_nothing(batch) else tensors


class SplitDataset(IndexedDataset):
    """The memory-mapped rows of one split."""

    def __init__(self, view: View, *, flatten: bool = False, numpy: bool = False) -> None:
        options = view.options.as_saved()
        if not options["fim_rate"]:  # saved states that never had it must still match
            del options["fim_rate"]
        fingerprint = digest(view.stored.info.fingerprint, view.manifest.layout, options)
        super().__init__(RowSampler([view], fingerprint, flatten=flatten), numpy=numpy)
        self.view = view

    def to_hf(self) -> Any:
        """Return the rows, unpadded, as a `datasets.Dataset`, over the mapped files if it can."""
        from datasets import Dataset

        fingerprint = digest(self.sampler.fingerprint, self.epoch)[:16]
        return Dataset(self.view.table(self.epoch), fingerprint=fingerprint)

    def prompts(self) -> list[list[int]]:
        """Return each row's ids before its last answer, for a model to generate from."""
        return scoring.prompts_of(self.view)

    def references(self, tokenizer: Any = None) -> list[Any]:
        """Return what is right: a class, a score or a text a row; tags or answers a record.

        Args:
            tokenizer: To decode texts with. Default: the one that made the output.
        """
        return scoring.references_of(self.view, tokenizer)

    def tags(
        self, classes: Sequence[Sequence[int]], names: Sequence[str] | None = None
    ) -> list[list[str]]:
        """Return each ner record's tag for each word, from every row's class for each token.

        Args:
            names: Of the classes, if a model orders them otherwise than `label_names`.
        """
        return scoring.tags_of(self.view, classes, names or self.label_names)

    def answers(
        self,
        start_logits: Sequence[Any],
        end_logits: Sequence[Any],
        max_tokens: int = 30,
        null_threshold: float | None = None,
    ) -> list[str]:
        """Return each qa record's best answer over its windows, from every row's logits.

        Args:
            max_tokens: The longest answer that is considered.
            null_threshold: The answer is "" where no answer scores better by more than this.
        """
        return scoring.answers_of(self.view, start_logits, end_logits, max_tokens, null_threshold)
