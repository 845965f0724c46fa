"""The loader check: checksums, then batches from both formats through an embedding on a device."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from prepkit.errors import PrepkitError, explain
from prepkit.loading.batches import as_device, no_gpu_reason, to_device
from prepkit.loading.dataset import Tensors, as_tensors
from prepkit.loading.views import open_view
from prepkit.store.commit import write_json
from prepkit.store.digest import checksum
from prepkit.store.manifest import Manifest, find_damage, read_manifest
from prepkit.store.paths import OutputDir, damage_mark
from prepkit.store.reports import CheckReport, OutputReport, SplitReport

BATCHES_A_SPLIT = 20
_REMEDY = "Run the command that made it again: it rebuilds only that."


def _verify_checksums(output: OutputDir, manifest: Manifest) -> None:
    if damage := find_damage(output, manifest):
        raise PrepkitError(f"{damage}. {_REMEDY}")
    sums: dict[Path, str] = {}
    for split, info in manifest.splits.items():
        sums |= {output.part(split, part.name).data: part.sha256 for part in info.parts}
        sums |= {output.pt(split): info.pt.sha256} if info.pt else {}
    damaged = [path for path, expected in sums.items() if checksum(path) != expected]
    if not damaged:
        return
    remedy = _REMEDY
    try:  # planning trusts sizes, so it has to be told
        for path in damaged:
            write_json(damage_mark(path), {"expected_sha256": sums[path]})
    except OSError:
        remedy = "Remove it, and run the command that made it again."
    more = f" and {len(damaged) - 1} more" if len(damaged) > 1 else ""
    raise PrepkitError(f"Wrong checksum: {damaged[0]}{more}. {remedy}")


def _spread(rows: int, batch_size: int) -> list[range]:
    """Batches from the first to the last."""
    last = (rows - 1) // batch_size
    picks = sorted({last * step // (BATCHES_A_SPLIT - 1) for step in range(BATCHES_A_SPLIT)})
    return [range(p * batch_size, min((p + 1) * batch_size, rows)) for p in picks if rows]


def _measure(
    names: tuple[str, str, int],
    read: Callable[[range], Tensors],
    picks: list[range],
    embedding: torch.nn.Embedding,
) -> SplitReport:
    described: dict[str, str] = {}
    tokens, started = 0, time.perf_counter()
    for pick in picks:
        batch = read(pick)
        # Checked here, because on CUDA a bad id is an assertion that ends the process.
        if not 0 <= batch["input_ids"].min() <= batch["input_ids"].max() < embedding.num_embeddings:
            raise PrepkitError(f"The {names[0]} split has ids outside the vocabulary.")
        batch = to_device(batch, embedding.weight.device)
        looked_up = embedding(batch["input_ids"])
        if not torch.equal(looked_up[..., 0].long(), batch["input_ids"]):
            raise PrepkitError(f"The embedding look-up on {looked_up.device} gave wrong values.")
        tokens += int(batch["attention_mask"].sum())
        described = described or {
            name: f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
            for name, tensor in batch.items()
        }
    seconds = time.perf_counter() - started
    return SplitReport(*names, described, len(picks) / seconds, tokens / seconds)


def _check_split(
    output: OutputDir,
    manifest: Manifest,
    split: str,
    batch_size: int,
    embedding: torch.nn.Embedding,
) -> list[SplitReport]:
    view = open_view(output, manifest, split)
    picks = _spread(len(view), batch_size)
    reports = [
        _measure((split, "arrow", len(view)), lambda p: as_tensors(view.batch(p)), picks, embedding)
    ]
    if manifest.splits[split].pt:
        saved = torch.load(output.pt(split), weights_only=True, mmap=True)

        def read(pick: range) -> Tensors:
            return {name: tensor[pick.start : pick.stop] for name, tensor in saved.items()}

        for pick in picks:
            ours, theirs = as_tensors(view.batch(pick, full_width=True)), read(pick)
            if ours.keys() != theirs.keys() or not all(
                torch.equal(ours[n], theirs[n]) for n in ours
            ):
                raise PrepkitError(f"{output.pt(split)} differs from the Arrow parts.")
        reports.append(_measure((split, "pt", len(view)), read, picks, embedding))
    return reports


def _check_output(path: Path, batch_size: int, device: torch.device) -> OutputReport:
    output = OutputDir(path)
    try:
        manifest = read_manifest(output)
        _verify_checksums(output, manifest)
        # Row i holds i, so a look-up can be verified exactly.
        table = torch.arange(manifest.tokenizer.vocab_size, dtype=torch.float32, device=device)
        embedding = torch.nn.Embedding.from_pretrained(table[:, None].repeat(1, 8))
        splits = [
            report
            for split in manifest.splits
            for report in _check_split(output, manifest, split, batch_size, embedding)
        ]
    except (PrepkitError, OSError, RuntimeError) as error:
        return OutputReport(str(path), problem=explain(error))
    return OutputReport(str(path), manifest.synthetic, splits)


def check_outputs(
    paths: Iterable[Path], batch_size: int, device: str | None = None, no_gpu: str | None = None
) -> CheckReport:
    """Check on `device`, or on a GPU if there is one. `no_gpu` is why a job was given none."""
    reason = no_gpu or no_gpu_reason()
    target = as_device(device or ("cpu" if reason else "cuda"))
    if target.type == "cuda" and reason:
        raise PrepkitError(f"GPU not checked, though --device {device} asks for it: {reason}.")
    if target.type != "cuda":
        reason = reason or f"--device {device} was asked for"
    name = torch.cuda.get_device_name(target) if target.type == "cuda" else str(target)
    return CheckReport(name, reason, [_check_output(path, batch_size, target) for path in paths])
