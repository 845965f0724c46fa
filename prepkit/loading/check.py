"""The loader check: checksums, then batches from both formats through an embedding on a device."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch

from prepkit.errors import PrepkitError, explain
from prepkit.loading.devices import (
    DeviceTransfer,
    as_device,
    as_tensors,
    kernel_fault,
    no_gpu_reason,
)
from prepkit.loading.padding import Batch
from prepkit.loading.views import View, open_view
from prepkit.store.index import brief_manifest
from prepkit.store.integrity import require_undamaged
from prepkit.store.manifest import Manifest, read_manifest
from prepkit.store.paths import OutputDir
from prepkit.store.reports import CheckReport, OutputReport, SplitReport

BATCHES_PER_SPLIT = 20


def _sample_batches(rows: int, batch_size: int) -> list[range]:
    """Return the rows of some batches, evenly spread from a split's first batch to its last."""
    if not rows:
        return []
    last = (rows - 1) // batch_size
    numbers = {last * step // (BATCHES_PER_SPLIT - 1) for step in range(BATCHES_PER_SPLIT)}
    starts = [number * batch_size for number in sorted(numbers)]
    return [range(start, min(start + batch_size, rows)) for start in starts]


def _measure(
    view: View,
    file_format: str,
    read: Callable[[range], Batch],
    samples: list[range],
    embedding: torch.nn.Embedding,
) -> SplitReport:
    """Send the sample batches through an embedding whose row i holds i, and time them."""
    described: dict[str, str] = {}
    transfer = DeviceTransfer(embedding.weight.device)  # the loader's own way to the device
    tokens = 0
    started = time.perf_counter()
    for rows in samples:
        arrays = read(rows)
        # Checked here, because on CUDA a bad id is an assertion that ends the process.
        ids = arrays["input_ids"]
        if ids.min() < 0 or int(ids.max()) >= embedding.num_embeddings:
            raise PrepkitError(f"The {view.split} split has ids outside the vocabulary.")
        batch = transfer.move(arrays)
        looked_up = embedding(batch["input_ids"])
        if not torch.equal(looked_up[..., 0].long().cpu(), as_tensors(arrays)["input_ids"]):
            raise PrepkitError(f"The embedding look-up on {looked_up.device} gave wrong values.")
        tokens += int(batch["attention_mask"].sum())
        described = described or {
            name: f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
            for name, tensor in batch.items()
        }
    seconds = time.perf_counter() - started
    return SplitReport(
        view.split, file_format, len(view), described, len(samples) / seconds, tokens / seconds
    )


def _check_split(
    output: OutputDir,
    manifest: Manifest,
    split: str,
    batch_size: int,
    embedding: torch.nn.Embedding,
) -> list[SplitReport]:
    view = open_view(output, manifest, split)
    samples = _sample_batches(len(view), batch_size)
    reports = [_measure(view, "arrow", view.rows, samples, embedding)]
    if manifest.splits[split].pt:
        path = output.export(split, "pt")
        saved = torch.load(path, weights_only=True, mmap=True)

        def read(rows: range) -> Batch:
            return {name: tensor[rows.start : rows.stop].numpy() for name, tensor in saved.items()}

        for rows in samples:
            expected = view.rows(rows, full_width=True)
            exported = read(rows)
            are_equal = (np.array_equal(expected[name], exported[name]) for name in expected)
            if expected.keys() != exported.keys() or not all(are_equal):
                raise PrepkitError(f"{path} differs from the Arrow parts.")
        reports.append(_measure(view, "pt", read, samples, embedding))
    return reports


def _check_output(
    path: Path, batch_size: int, device: torch.device, model: str | None, checksums: bool
) -> OutputReport:
    output = OutputDir(path)
    try:
        manifest = read_manifest(output) if checksums or model else brief_manifest(output)
        if checksums:
            require_undamaged(output, manifest)
        if manifest.layout == "text" and not model:  # it has no batches
            return OutputReport(str(path), manifest.synthetic)
        # Row i holds i, so a look-up can be verified exactly.
        table = torch.arange(manifest.tokenizer.vocab_size, dtype=torch.float32, device=device)
        embedding = torch.nn.Embedding.from_pretrained(table[:, None].repeat(1, 8))
        splits = [
            report
            for split in manifest.splits
            for report in _check_split(output, manifest, split, batch_size, embedding)
        ]
        proofs = []
        if model:
            from prepkit.loading.model_check import check_on_model

            proofs = check_on_model(output, manifest, model, device)
    except (PrepkitError, OSError, RuntimeError) as error:
        return OutputReport(str(path), problem=explain(error))
    return OutputReport(str(path), manifest.synthetic, splits, proofs=proofs)


def check_outputs(
    paths: Iterable[Path],
    batch_size: int,
    device: str | None = None,
    no_gpu: str | None = None,
    model: str | None = None,
    *,
    checksums: bool = True,
) -> CheckReport:
    """Check on `device`, or on a GPU if there is one. `no_gpu` is why a job was given none."""
    target = as_device(device or "cuda")
    reason = no_gpu or no_gpu_reason()
    if target.type == "cuda":
        reason = reason or kernel_fault(target)
        if reason and device:
            raise PrepkitError(f"GPU not checked, though --device {device} asks for it: {reason}.")
        if reason:
            target = as_device("cpu")
    else:
        reason = reason or f"--device {device} was asked for"
    name = torch.cuda.get_device_name(target) if target.type == "cuda" else str(target)
    reports = [_check_output(path, batch_size, target, model, checksums) for path in paths]
    return CheckReport(name, reason, reports)
