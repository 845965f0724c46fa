"""`prepkit.loader`: batches in this process. Worker processes only slow a memory map down."""

from collections.abc import Iterator

import numpy as np
import torch

from prepkit.errors import InputError
from prepkit.loading.dataset import Rows, Tensors
from prepkit.loading.order import permute

_BATCHES_ORDERED_AT_ONCE = 256


def no_gpu_reason() -> str | None:
    if torch.cuda.is_available():
        return None
    if torch.version.cuda is None and torch.version.hip is None:
        return f"torch {torch.__version__} is a CPU build"
    return "torch sees no CUDA device"


def as_device(name: str | torch.device) -> torch.device:
    try:
        return torch.device(name)
    except RuntimeError:
        raise InputError(f"Unknown device {name!r}. Use cpu, cuda or cuda:N.") from None


def to_device(batch: Tensors, device: torch.device) -> Tensors:
    if device.type == "cuda":
        return {name: t.pin_memory().to(device, non_blocking=True) for name, t in batch.items()}
    return {name: tensor.to(device) for name, tensor in batch.items()}


class Loader:
    """Each pass is the next epoch. Every row comes once; the last batch may be short."""

    def __init__(
        self, rows: Rows, batch_size: int, shuffle: bool, seed: int, device: torch.device
    ) -> None:
        self._rows, self._batch_size, self._device = rows, batch_size, device
        self._shuffle, self._seed, self._epoch = shuffle, seed, 0

    def __len__(self) -> int:
        return -(-len(self._rows) // self._batch_size)

    def __iter__(self) -> Iterator[Tensors]:
        self._epoch += 1
        return self._batches(self._epoch - 1)

    def _batches(self, epoch: int) -> Iterator[Tensors]:
        size, step = len(self._rows), self._batch_size * _BATCHES_ORDERED_AT_ONCE
        for start in range(0, size, step):
            order = np.arange(start, min(start + step, size))
            indices = (permute(order, size, self._seed, epoch) if self._shuffle else order).tolist()
            for at in range(0, len(indices), self._batch_size):
                yield to_device(
                    self._rows._batch(indices[at : at + self._batch_size]), self._device
                )


def loader(
    rows: Rows,
    batch_size: int = 32,
    shuffle: bool = True,
    seed: int = 0,
    *,
    device: str | torch.device | None = None,
) -> Loader:
    """Batches of `prepkit.load(...)`, padded to their longest row; pinned on the way to CUDA."""
    if not isinstance(rows, Rows):
        raise InputError(f"loader takes what prepkit.load returns, not a {type(rows).__name__}.")
    if batch_size < 1:
        raise InputError(f"batch_size must be at least 1, not {batch_size}.")
    target = as_device(device or "cpu")
    if target.type == "cuda" and (reason := no_gpu_reason()):
        raise InputError(f"Cannot load to {target}: {reason}.")
    return Loader(rows, batch_size, shuffle, seed, target)
