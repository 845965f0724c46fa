"""Functions that prepare a benchmark and return padded torch datasets, in one call each."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

from prepkit.api import PathLike, finished
from prepkit.errors import InputError, UnreachableError, unknown
from prepkit.job.choices import catalogue
from prepkit.job.options import Job
from prepkit.kernels.columns import IGNORE
from prepkit.launch.start import plan_job
from prepkit.launch.status.monitor import Monitor
from prepkit.loading.dataset import IndexedDataset
from prepkit.loading.devices import Tensors, as_device, as_tensors
from prepkit.loading.opening import open_output
from prepkit.loading.torch_data import TorchRows
from prepkit.loading.views import open_view
from prepkit.store.digest import digest
from prepkit.store.manifest import Manifest
from prepkit.store.paths import OutputDir

Splits = dict[str, Dataset[Tensors]]


class _PaddedRows(TorchRows):
    """Rows that all have the same width, and `labels` even where nothing is to be learned."""

    def __init__(self, output: OutputDir, manifest: Manifest, split: str) -> None:
        super().__init__(open_view(output, manifest, split))
        if manifest.tokenizer.family == "seq2seq":
            self._no_label = torch.full((manifest.seq_len,), IGNORE)
        else:
            self._no_label = torch.tensor(IGNORE if manifest.label_names else torch.nan)

    def __getitem__(self, index: int) -> Tensors:
        row = range(len(self))[index]  # as a list does, for a negative index or one past the end
        batch = as_tensors(self.view.rows([row], self.epoch, full_width=True))
        return {"labels": self._no_label} | {name: tensor[0] for name, tensor in batch.items()}


@cache
def _temporary_root() -> str:
    """Return a folder that lasts as long as this process."""
    root = tempfile.mkdtemp(prefix="prepkit-")
    owner = os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # not in a forked loader worker
            shutil.rmtree(root, ignore_errors=True)

    return root


def _tasks(prefix: str) -> list[str]:
    """Return the catalogue's tasks whose output folders start with `prefix`."""
    return [name for name, task in catalogue().items() if task.output.startswith(prefix)]


def _task(prefix: str, name: str) -> str:
    """Return the catalogue's name for a task whose folder starts with `prefix`."""
    key = name.lower().replace("-", "")  # SST-2, wikitext-103
    if key not in _tasks(prefix):
        raise unknown("task", name, _tasks(prefix))
    return key


def _prepare(
    tasks: list[str], tokenizer: PathLike, seq_len: int, save_dir: PathLike | None, fallback: bool
) -> dict[str, Splits]:
    """Build tasks here, and return each one's splits by the name of its folder."""
    if save_dir is None:
        root = f"{_temporary_root()}/{digest(str(tokenizer))[:8]}"
    else:
        root = str(save_dir)
    job = Job(
        tasks=tasks,
        tokenizer=str(tokenizer),
        seq_len=seq_len,
        save_dir=root,
        format=["arrow"] if save_dir is None else None,
        synthetic_fallback=fallback,
    )
    try:
        planned = plan_job(job, model_folders=False)
        for refused in planned.plan.refused:
            if refused.failure.cause == UnreachableError.cause:
                raise UnreachableError(refused.failure.message)
    except UnreachableError as error:
        raise UnreachableError(
            f"{error} Here, PREPKIT_DATA_ROOT names a mirror, and use_synthetic_fallback=True "
            "gives made-up rows."
        ) from None
    run = planned.run_here(None, check=False)
    prepared: dict[str, Splits] = {}
    for path in finished(Monitor(run).wait()).values():
        output, manifest = open_output(path)
        prepared[manifest.task] = {
            split: _PaddedRows(output, manifest, split) for split in manifest.splits
        }
    return prepared


def prepare_glue_dataset(
    task_name: str,
    tokenizer_name: str = "bert-base-uncased",
    max_seq_len: int = 128,
    save_dir: PathLike | None = None,
    use_synthetic_fallback: bool = False,
) -> Splits:
    """Return a GLUE task's splits, padded to `max_seq_len`. They go in `save_dir/glue_<task>/`."""
    tasks = [_task("glue_", task_name)]
    prepared = _prepare(tasks, tokenizer_name, max_seq_len, save_dir, use_synthetic_fallback)
    return prepared.popitem()[1]


def prepare_lm_dataset(
    dataset_name: str = "wikitext2",
    tokenizer_name: str = "bert-base-uncased",
    max_seq_len: int = 128,
    save_dir: PathLike | None = None,
    use_synthetic_fallback: bool = False,
) -> Splits:
    """Return a corpus's splits, in blocks of `max_seq_len`. They go in `save_dir/lm_<name>/`."""
    tasks = [_task("lm_", dataset_name)]
    prepared = _prepare(tasks, tokenizer_name, max_seq_len, save_dir, use_synthetic_fallback)
    return prepared.popitem()[1]


def prepare_all_benchmarks(
    save_dir: PathLike = "./benchmark_data",
    tokenizer_name: str = "bert-base-uncased",
    max_seq_len: int = 128,
    use_synthetic_fallback: bool = False,
) -> dict[str, Splits]:
    """Return the splits of every GLUE and language-modelling task, by the name of its folder."""
    tasks = _tasks("glue_") + _tasks("lm_")
    return _prepare(tasks, tokenizer_name, max_seq_len, save_dir, use_synthetic_fallback)


def _prepared_in(dataset: object) -> Iterator[IndexedDataset]:
    """Yield prepkit's rows within a dataset, which may be a Subset or a ConcatDataset of them."""
    if isinstance(dataset, IndexedDataset):
        yield dataset
    elif isinstance(dataset, Subset):
        yield from _prepared_in(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            yield from _prepared_in(part)


class _BenchmarkLoader(DataLoader[Tensors]):
    """A DataLoader that starts a new epoch of its rows in each pass, and moves them to a device."""

    device: torch.device | None = None
    _last_epochs: tuple[int, ...] | None = None

    def _draw_new_masks(self) -> None:
        sources = list(dict.fromkeys(_prepared_in(self.dataset)))
        # An epoch that the caller has set since the last pass is kept.
        if self._last_epochs == tuple(source.epoch for source in sources):
            for source in sources:
                source.set_epoch(source.epoch + 1)
        self._last_epochs = tuple(source.epoch for source in sources)

    def __iter__(self) -> Iterator[Tensors]:  # type: ignore[override]
        self._draw_new_masks()
        for batch in super().__iter__():
            if self.device is not None:
                batch = {name: self._moved(value) for name, value in batch.items()}
            yield batch

    def _moved(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(self.device, non_blocking=self.pin_memory)
        return value


def create_benchmark_dataloader(
    dataset: Dataset[Any],
    batch_size: int = 16,
    shuffle: bool = False,
    num_workers: int = 0,
    pin_memory: bool = True,
    device: str | torch.device | None = None,
) -> DataLoader[Tensors]:
    """Return a DataLoader that draws new masks in each pass, and puts its batches on `device`."""
    target = None if device is None else as_device(device)
    may_go_to_gpu = target is None or target.type == "cuda"
    loader = _BenchmarkLoader(
        dataset,
        batch_size=batch_size,
        shuffle=shuffle,
        num_workers=num_workers,
        pin_memory=pin_memory and may_go_to_gpu and torch.cuda.is_available(),
        collate_fn=getattr(dataset, "collate", None),
    )
    loader.device = target
    return loader


class SyntheticDataset(Dataset[Tensors]):
    """Random rows in a task's shape. It draws from its own generator, never the global one."""

    synthetic = True

    def __init__(
        self,
        task_name: str,
        num_samples: int = 1000,
        seq_len: int = 64,
        vocab_size: int = 30522,
        num_labels: int = 2,
        seed: int = 42,
    ) -> None:
        if num_samples < 0 or min(seq_len, vocab_size, num_labels) < 1:
            raise InputError("seq_len, vocab_size and num_labels must be at least 1.")
        self.task_name = task_name
        random = np.random.default_rng(seed)
        lengths = random.integers((seq_len + 1) // 2, seq_len + 1, (num_samples, 1))
        is_real = np.arange(seq_len) < lengths
        ids = random.integers(min(1, vocab_size - 1), vocab_size, is_real.shape)
        ids[~is_real] = 0
        name = task_name.lower().replace("-", "").removeprefix("glue_")
        labels: Any
        if name in _tasks("lm_") or name.partition("_")[0] == "lm":
            labels = np.where(is_real, ids, IGNORE)
        elif name == "stsb":
            labels = random.uniform(0, 5, num_samples).astype(np.float32)
        else:
            labels = random.integers(0, num_labels, num_samples)
        columns = {"input_ids": ids, "attention_mask": is_real.astype(np.int64), "labels": labels}
        self._tensors = as_tensors(columns)

    def __len__(self) -> int:
        return len(self._tensors["labels"])

    def __getitem__(self, index: int) -> Tensors:
        return {name: tensor[index] for name, tensor in self._tensors.items()}
