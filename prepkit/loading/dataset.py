"""`prepkit.load`: a split as a map-style torch dataset."""

import operator
import os
import time
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from prepkit.errors import InputError, SyntheticDataWarning, unknown
from prepkit.loading.views import Batch, open_view, pad
from prepkit.store.columns import IGNORE
from prepkit.store.digest import digest
from prepkit.store.manifest import Manifest, find_damage, read_manifest
from prepkit.store.paths import OutputDir

Tensors = dict[str, torch.Tensor]

_SWITCH_SECONDS = 3  # a rebuild has no manifest for the moment that it takes to switch


def as_tensors(batch: Batch) -> Tensors:
    return {name: torch.from_numpy(values) for name, values in batch.items()}


class Rows(torch.utils.data.Dataset[Tensors]):
    """Memory-mapped rows. Each is a dict of tensors, named as a transformers model takes them."""

    def __init__(
        self, output: OutputDir, manifest: Manifest, split: str, seq_len: int | None = None
    ) -> None:
        self._view = open_view(output, manifest, split, seq_len)
        self._pad_id = manifest.tokenizer.pad_id
        self._fingerprint = digest(manifest.splits[split].fingerprint, self._view.seq_len)
        self.synthetic = manifest.synthetic
        self.label_names = manifest.label_names

    def __len__(self) -> int:
        return len(self._view)

    def _batch(self, indices: Sequence[int], *, full_width: bool = False) -> Tensors:
        return as_tensors(self._view.batch(indices, full_width=full_width))

    def _row(self, index: int, *, full_width: bool) -> Tensors:
        batch = self._batch([range(len(self))[operator.index(index)]], full_width=full_width)
        return {name: values[0] for name, values in batch.items()}

    def __getitem__(self, index: int) -> Tensors:
        return self._row(index, full_width=False)

    def collate(self, rows: Sequence[Mapping[str, Any]]) -> Tensors:
        """Rows of this dataset or of `to_hf()` as one batch, padded to the longest."""
        batch: Batch = {}
        for name in rows[0]:
            cells = [row[name] for row in rows]
            if isinstance(cells[0], int | float) or getattr(cells[0], "ndim", None) == 0:
                values = np.array([float(cell) for cell in cells])
                is_score = np.asarray(cells[0]).dtype.kind == "f"
                batch[name] = values.astype(np.float32 if is_score else np.int64)
                continue
            has_choices = len(cells[0]) and np.ndim(cells[0][0])
            arrays = [list(map(np.asarray, c)) if has_choices else np.asarray(c) for c in cells]
            fill = {"input_ids": self._pad_id, "labels": IGNORE}.get(name, 0)
            batch[name], real = pad(arrays, fill, None)
            if name == "input_ids" and "attention_mask" not in rows[0]:
                batch["attention_mask"] = real.astype(np.int64)
        return as_tensors(batch)

    def to_hf(self) -> Any:
        """The same rows, unpadded, as a `datasets.Dataset` over the mapped files."""
        from datasets import Dataset

        return Dataset(self._view.table(), fingerprint=self._fingerprint[:16])


def open_output(output: str | os.PathLike[str]) -> tuple[OutputDir, Manifest]:
    folder = OutputDir(Path(output).expanduser().resolve())
    deadline = time.monotonic() + _SWITCH_SECONDS
    while folder.switching.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    manifest = read_manifest(folder)
    if damage := find_damage(folder, manifest, exports=False):
        raise InputError(f"{damage}. Run the command that made it again.")
    if manifest.synthetic:
        message = f"{folder.root} holds SYNTHETIC rows, not real {manifest.source.name} data."
        warnings.warn(message, SyntheticDataWarning, stacklevel=3)
    return folder, manifest


def load(output: str | os.PathLike[str], split: str = "train", seq_len: int | None = None) -> Rows:
    """Open a split of a sealed output. `seq_len` sets the block length of an `lm` output."""
    folder, manifest = open_output(output)
    if split not in manifest.splits:
        raise unknown("split", split, manifest.splits)
    return Rows(folder, manifest, split, seq_len)
