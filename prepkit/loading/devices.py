"""From numpy batches to tensors on a device."""

import os
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from prepkit.errors import InputError
from prepkit.kernels.columns import Array
from prepkit.loading.padding import (
    HOST_COLUMNS,
    Batch,
    PendingBatch,
    is_widened,
    may_teach_nothing,
    pending,
    widen,
)

Tensors = dict[str, Any]  # but for the HOST_COLUMNS


def kernel_fault(device: torch.device) -> str | None:
    """A build with no kernels for a GPU still calls it available, so one is run."""
    try:
        (torch.ones(1, device=device) + 1).item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        return f"torch {torch.__version__} cannot run on this GPU ({cause})"
    return None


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


class NoLabels(torch.Tensor):
    """Labels that may all be ignored. Their mean loss would be 0/0; this makes it 0.

    Every head takes the mean inside the model, and only causal ones let a caller change that.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_mean = func is torch.nn.functional.cross_entropy and kwargs.get("reduction") == "mean"
        if is_mean and (args[1] == kwargs["ignore_index"]).all():
            kwargs = kwargs | {"reduction": "sum"}
        result = super().__torch_function__(func, types, args, kwargs)
        # Shifted, flattened or moved, they are still the labels. What is worked out of them is not.
        is_other = type(result) is cls and result.dtype != torch.int64
        return torch.Tensor.as_subclass(result, torch.Tensor) if is_other else result


def with_finite_loss(tensors: Tensors) -> Tensors:
    """For a batch that may teach nothing."""
    names = ("labels", "next_sentence_label", "start_positions", "end_positions")
    return tensors | {n: tensors[n].as_subclass(NoLabels) for n in names if n in tensors}


def _from_numpy(batch: Batch) -> Tensors:
    return {
        name: values.item() if name in HOST_COLUMNS else torch.from_numpy(values)
        for name, values in batch.items()
    }


def as_tensors(batch: Batch) -> Tensors:
    return _from_numpy(widen(batch))


def may_be_scattered() -> bool:
    """Return whether Trainer could divide a flash-attention batch among GPUs by DataParallel.

    It would cut the documents' running lengths into pieces too, as if they were rows.
    """
    has_flash = any(find_spec(name) for name in ("flash_attn", "flash_attn_interface", "kernels"))
    return "LOCAL_RANK" not in os.environ and torch.cuda.device_count() > 1 and has_flash


def cross_narrow(name: str, values: Array, device: torch.device) -> Any:
    """Copy an array in its narrow type, and widen it where it lands."""
    if name in HOST_COLUMNS:
        return values.item()
    is_unsigned = values.dtype == np.uint16  # which few of torch's kernels take
    tensor = torch.from_numpy(values.view(np.int16) if is_unsigned else values)
    tensor = tensor.pin_memory() if device.type == "cuda" else tensor
    tensor = tensor.to(device, non_blocking=device.type == "cuda")
    if not is_widened(name, values):
        return tensor
    return tensor.long() & 0xFFFF if is_unsigned else tensor.long()


class DeviceTransfer:
    """`send` may run on any thread; `receive` runs on the one that trains."""

    def __init__(self, device: str | torch.device | None) -> None:
        self._device = as_device(device or "cpu")
        self._is_cpu = self._device.type == "cpu"
        self._stream: Any = None
        if self._device.type == "cuda":
            if reason := no_gpu_reason():
                raise InputError(f"Cannot load to {self._device}: {reason}.")
            if self._device.index is None:  # each thread has a current device of its own
                self._device = torch.device("cuda", torch.cuda.current_device())
            self._stream = torch.cuda.Stream(self._device)

    def _cross(self, batch: Batch) -> Tensors:
        return {name: cross_narrow(name, values, self._device) for name, values in batch.items()}

    def send(self, unfinished: PendingBatch) -> tuple[Any, Any, bool]:
        if self._is_cpu:
            return unfinished, None, False
        batch = unfinished(False)
        is_idle = may_teach_nothing(batch)
        if self._stream is None:
            return self._cross(batch), None, is_idle
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            return self._cross(batch), self._stream.record_event(), is_idle

    def receive(self, sent: tuple[Any, Any, bool]) -> Tensors:
        payload, arrived, is_idle = sent
        tensors: Tensors = payload
        if self._is_cpu:  # widened here, each batch reuses the last one's memory
            batch = payload(True)
            is_idle = may_teach_nothing(batch)
            tensors = _from_numpy(batch)
        if arrived is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(arrived)
            for tensor in tensors.values():
                # Or its memory could be used again while a kernel reads it.
                if isinstance(tensor, torch.Tensor):
                    tensor.record_stream(stream)
        return with_finite_loss(tensors) if is_idle else tensors

    def move(self, batch: Batch) -> Tensors:
        """Return a batch as tensors on the device, by the way that a loader's batches take."""
        return self.receive(self.send(pending(batch)))
