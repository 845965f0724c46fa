"""From numpy batches to tensors on a device."""

import os
from importlib.util import find_spec
from typing import Any, NamedTuple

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

Tensors = dict[str, Any]  # tensors, apart from the Python values of the HOST_COLUMNS


def kernel_fault(device: torch.device) -> str | None:
    """Run a kernel, and return why that failed, if it did.

    A build of torch that has no kernels for a GPU still calls it available.
    """
    try:
        (torch.ones(1, device=device) + 1).item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        return f"torch {torch.__version__} cannot run on this GPU ({cause})"
    return None


def no_gpu_reason() -> str | None:
    """Return why torch has no GPU, or None if it has one."""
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
    """Mark a batch's labels so that its loss is 0, and not NaN, if all of them are ignored."""
    names = ("labels", "next_sentence_label", "start_positions", "end_positions")
    marked = {name: tensors[name].as_subclass(NoLabels) for name in names if name in tensors}
    return tensors | marked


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


def copy_then_widen(name: str, values: Array, device: torch.device) -> Any:
    """Copy an array to a device in its narrow type, and widen it there."""
    if name in HOST_COLUMNS:
        return values.item()
    is_unsigned = values.dtype == np.uint16  # which few of torch's kernels take
    tensor = torch.from_numpy(values.view(np.int16) if is_unsigned else values)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    tensor = tensor.to(device, non_blocking=device.type == "cuda")
    if not is_widened(name, values):
        return tensor
    return tensor.long() & 0xFFFF if is_unsigned else tensor.long()


class _SentBatch(NamedTuple):
    """A batch that is on its way to a device other than the CPU."""

    tensors: Tensors
    arrival: Any  # a CUDA event, or None if the batch is there already
    may_teach_nothing: bool


class DeviceTransfer:
    """Moves batches to a device. `send` may run on any thread, `receive` on the one that trains."""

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

    def _copy(self, batch: Batch) -> Tensors:
        return {name: copy_then_widen(name, values, self._device) for name, values in batch.items()}

    def send(self, pending_batch: PendingBatch) -> PendingBatch | _SentBatch:
        """Start to copy a batch. For the CPU there is nothing to do yet."""
        if self._is_cpu:
            return pending_batch
        batch = pending_batch(False)
        if self._stream is None:
            return _SentBatch(self._copy(batch), None, may_teach_nothing(batch))
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            tensors = self._copy(batch)
            return _SentBatch(tensors, self._stream.record_event(), may_teach_nothing(batch))

    def receive(self, sent: PendingBatch | _SentBatch) -> Tensors:
        """Return the tensors of what `send` returned, ready for use on this thread."""
        if not isinstance(sent, _SentBatch):
            batch = sent(True)  # widened here, each batch reuses the last one's memory
            tensors = _from_numpy(batch)
            return with_finite_loss(tensors) if may_teach_nothing(batch) else tensors
        if sent.arrival is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(sent.arrival)
            for tensor in sent.tensors.values():
                # Or its memory could be used again while a kernel reads it.
                if isinstance(tensor, torch.Tensor):
                    tensor.record_stream(stream)
        return with_finite_loss(sent.tensors) if sent.may_teach_nothing else sent.tensors

    def move(self, batch: Batch) -> Tensors:
        """Return a batch as tensors on the device, by the way that a loader's batches take."""
        return self.receive(self.send(pending(batch)))
