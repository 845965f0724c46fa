"""Whether a model lets packed documents see each other, shown by two forward passes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

Collate = Callable[[list[dict[str, Any]]], dict[str, Any]]

# How far logits may differ, in standard deviations. Rounding in float32 stays below a tenth of it.
TOLERANCE = 1e-3
# In half precision, single logits round by more than a small leak moves them. Their mean does not.
_HALF_PRECISION_TOLERANCE = 0.05
_ROW_LENGTH = 24
_DOCUMENT_LENGTH = 8


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turn TF32 and autocast off. They round by more than the tolerance, and are often on."""
    backends: Any = torch.backends
    matmuls: tuple[Any, ...] = (backends.cuda.matmul, getattr(backends.mkldnn, "matmul", None))
    # From torch 2.9 each backend has its own setting, and the common one may refuse to be read.
    precisions = [
        (matmul, matmul.fp32_precision) for matmul in matmuls if hasattr(matmul, "fp32_precision")
    ]
    common = "highest"
    with suppress(RuntimeError):
        common = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.set_float32_matmul_precision(common)
        for matmul, precision in precisions:
            matmul.fp32_precision = precision


def _packed_row(document: list[int], before: int, others: list[int]) -> dict[str, Any]:
    """Return a row, as `to_hf()` gives it, that has a document between two others."""
    lengths = [before, len(document), len(others) - before]
    ids = [*others[:before], *document, *others[before:]]
    positions = [position for length in lengths for position in range(length)]
    return {"input_ids": ids, "labels": ids, "position_ids": positions, "seq_lengths": lengths}


def leaks(model: Any, collate: Collate, vocab_size: int) -> bool:
    """Return whether a document's logits depend on what is packed before it, in a batch of two."""
    random = np.random.default_rng(0)

    def text(length: int) -> list[int]:
        return list(random.integers(vocab_size // 8, vocab_size // 2, length).tolist())

    document = text(_DOCUMENT_LENGTH)
    weight = model.get_input_embeddings().weight

    def logits_after(before: int) -> torch.Tensor:
        """Return the document's logits when so many random tokens are packed before it."""
        rows = [_packed_row(document, before, text(_ROW_LENGTH - len(document))) for _ in range(2)]
        batch = {
            name: value.to(weight.device) if isinstance(value, torch.Tensor) else value
            for name, value in collate(rows).items()
            if name != "labels"
        }
        positions = _positions_of(document, batch)
        logits: torch.Tensor = model(**batch | {"use_cache": False}).logits
        return logits.flatten(0, 1)[positions].float()

    was_training = model.training
    model.eval()
    try:
        with torch.no_grad(), full_precision(weight.device):
            first = logits_after(4)
            second = logits_after(9)
    finally:
        model.train(was_training)
    difference = (first - second).abs() / first.std()
    if all(parameter.dtype == torch.float32 for parameter in model.parameters()):
        return bool(difference.max() > TOLERANCE)
    return bool(difference.mean() > _HALF_PRECISION_TOLERANCE)


def _positions_of(document: list[int], batch: dict[str, Any]) -> list[int]:
    """Return the document's positions among a batch's tokens, however its rows are laid out."""
    ids = batch["input_ids"].flatten().tolist()
    starts = (start for start in range(len(ids)) if ids[start : start + len(document)] == document)
    return [start + offset for start in starts for offset in range(len(document))]
