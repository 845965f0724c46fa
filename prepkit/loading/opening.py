"""`prepkit.load` and `prepkit.mix`: the arguments checked, and torch imported only if needed."""

import logging
import operator
import os
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from prepkit.errors import InputError, SyntheticDataWarning, require_at_least, unknown
from prepkit.loading.dataset import SplitDataset
from prepkit.loading.mix_config import MAX_BLOCK_SIZE, MixConfig, pass_limits
from prepkit.loading.mixture import Mixture
from prepkit.loading.model_types import require_packable
from prepkit.loading.schedule import Schedule, Weights
from prepkit.loading.views import open_view
from prepkit.store.index import brief_manifest
from prepkit.store.integrity import find_damage
from prepkit.store.manifest import Manifest
from prepkit.store.paths import OutputDir

log = logging.getLogger("prepkit")

_SWITCH_SECONDS = 3  # a rebuild has no manifest for the moment that it takes to switch
_MAX_PARTS_CHECKED_AT_OPENING = 32  # those of a larger output are checked as they are first read


def open_output(
    output: str | os.PathLike[str], version: str | None = None
) -> tuple[OutputDir, Manifest]:
    """Return an output's folder and manifest. Refuse a small one that is damaged."""
    folder = OutputDir(Path(output).expanduser().resolve())
    deadline = time.monotonic() + _SWITCH_SECONDS
    while folder.switching.exists() and time.monotonic() < deadline:
        if folder.manifest.exists():
            break
        time.sleep(0.05)
    manifest = brief_manifest(folder, version)
    part_counts = [len(info.parts) for info in manifest.splits.values()]
    # The brief manifest of a very large split lists no parts.
    if all(part_counts) and sum(part_counts) <= _MAX_PARTS_CHECKED_AT_OPENING:
        damage = find_damage(folder, manifest, exports=False)
        if damage:
            raise InputError(f"{damage}. Run the command that made it again.")
    if manifest.synthetic:
        message = f"{folder.root} holds SYNTHETIC rows, not real {manifest.source.name} data."
        warnings.warn(message, SyntheticDataWarning, stacklevel=3)
    return folder, manifest


def load(
    output: str | os.PathLike[str],
    split: str = "train",
    seq_len: int | None = None,
    pack: str | None = None,
    *,
    segment_ids: bool = False,
    cu_seq_lens: bool = False,
    mask_rate: float | None = None,
    whole_words: bool = False,
    fim_rate: float = 0,
    seed: int = 0,
    numpy: bool = False,
    version: str | None = None,
    model_type: str | None = None,
    shift: bool = False,
    positions: bool = False,
    shuffle_documents: bool = False,
    columns: str | Sequence[str] = (),
) -> SplitDataset:
    """Open a split of a sealed output.

    Args:
        seq_len: The length of blocks and packed rows. Default: as prepared.
        pack: greedy, first_fit, pool or best_fit: several documents a row, kept apart.
        segment_ids: Number each packed row's documents from 1; padding is 0.
        cu_seq_lens: Flatten packed batches, and add the lengths that flash attention takes.
        mask_rate: The share of tokens that is masked or corrupted. Default: 0.15.
        whole_words: Mask all of a word's tokens or none.
        fim_rate: The share of an lm output's documents whose middle is moved to their end.
        seed: Of masks, spans, middles, false sentence pairs and the order of documents.
        numpy: Give numpy arrays, and import no torch.
        version: The fingerprint of an earlier version, or its first characters.
        model_type: Of the model that trains on packed rows, such as "llama". Default: that of
            the model whose tokenizer made the output.
        shift: Give each token the next one's label, for a trainer that does not shift them.
        positions: Keep a block's documents apart, as `pack` does a row's.
        shuffle_documents: Cut blocks from the documents in a random order.
        columns: Kept columns of numbers, or of lists of them, that join each batch.
    """
    folder, manifest = open_output(output, version)
    if split not in manifest.splits:
        raise unknown("split", split, manifest.splits)
    if (segment_ids or (cu_seq_lens and not positions)) and pack is None:
        raise InputError("segment_ids and cu_seq_lens go with pack=.")
    view = open_view(
        folder,
        manifest,
        split,
        seq_len=None if seq_len is None else operator.index(seq_len),
        pack=pack,
        segment_ids=segment_ids,
        mask_rate=mask_rate,
        whole_words=whole_words,
        seed=int(seed),
        fim_rate=fim_rate,
        shift=shift,
        positions=positions,
        shuffle_documents=shuffle_documents,
        columns=(columns,) if isinstance(columns, str) else tuple(columns),
    )
    if pack or positions:
        require_packable(model_type or manifest.tokenizer.model_type, is_flat=cu_seq_lens)
    if numpy:
        return SplitDataset(view, flatten=cu_seq_lens, numpy=True)
    from prepkit.loading.torch_data import TorchRows

    return TorchRows(view, flatten=cu_seq_lens)


def having_split(manifests: Mapping[str, Manifest], split: str) -> list[str]:
    """Return the names of the outputs that have rows in a split, and say which do not."""
    names = [
        name
        for name, manifest in manifests.items()
        if split in manifest.splits and manifest.splits[split].rows
    ]
    if not names:
        known = dict.fromkeys(name for manifest in manifests.values() for name in manifest.splits)
        if split in known:
            raise InputError(f"The {split} split is empty in {', '.join(manifests)}.")
        raise unknown("split", split, known)
    if others := [name for name in manifests if name not in names]:
        log.warning("No %s rows come from %s, which has none.", split, ", ".join(others))
    return names


def other_split(rows: SplitDataset | Mixture, split: str) -> SplitDataset | Mixture:
    """Open another split of the same outputs in the same way, with each row once."""
    views = dict(zip(rows.sampler.names, rows.sampler.views, strict=True))
    opened = {}
    for name in having_split({name: view.manifest for name, view in views.items()}, split):
        view = views[name]
        other_view = type(view)(view.output, view.manifest, split, view.options)
        opened[name] = SplitDataset(other_view, numpy=True)
    return opened[""] if isinstance(rows, SplitDataset) else mix(opened)


def _whole_passes(
    sources: Mapping[str, Any], passes: float | Mapping[str, float] | None
) -> tuple[Weights, dict[str, float]]:
    """Return the weights and passes by which every source lasts to the mixture's end."""
    limits = pass_limits(passes, list(sources)) or [None] * len(sources)
    by_name = {name: limit or 1.0 for name, limit in zip(sources, limits, strict=True)}
    weights = {name: max(len(rows), 1) * by_name[name] for name, rows in sources.items()}
    return weights, by_name


def mix(
    sources: Mapping[str, Iterable[Any] | SplitDataset],
    weights: Weights | None = None,
    seed: int = 0,
    *,
    schedule: Mapping[int, Weights] | None = None,
    interpolation: Literal["step", "linear", "cosine"] = "step",
    by: Literal["rows", "tokens"] = "rows",
    stop: Literal["restart", "first", "all"] = "restart",
    block_size: int = 1,
    rows: int | None = None,
    batch_size: int | None = None,
    tokens: int | None = None,
    passes: float | Mapping[str, float] | None = None,
) -> Any:
    """Interleave named sources.

    Args:
        sources: What `prepkit.load` returns, or any iterables.
        weights: A weight for every source. They need not add up to 1. Without them or a
            schedule, each row comes once.
        seed: Of the sources' turns, and of each one's order.
        schedule: The weights at some training steps, from step 0, in place of `weights`.
        interpolation: How the weights go from one step of the schedule to the next.
        by: What the weights are shares of.
        stop: Go on for ever, end when the first source runs out, or when all have.
        block_size: Shuffle the sources' turns within blocks of this many rows.
        rows: End after this many rows at the latest.
        batch_size: Rows in a step of all ranks, for a schedule that no loader reads.
        tokens: End after this many tokens at the latest, by each source's mean row.
        passes: A source drops out after so many passes over it: one number, or one by name.
    """
    if not isinstance(sources, Mapping) or not sources:
        raise InputError('mix takes named sources, such as {"code": rows, "text": other_rows}.')
    for name, source in sources.items():
        if not isinstance(source, SplitDataset | Iterable) or isinstance(source, str | os.PathLike):
            raise InputError(f"The source {name!r} must be prepkit.load(...) or an iterable.")
    if by not in ("rows", "tokens"):
        raise unknown("by=", by, ("rows", "tokens"))
    if stop not in ("restart", "first", "all"):
        raise unknown("stop=", stop, ("restart", "first", "all"))
    require_at_least(1, block_size=block_size, rows=rows, batch_size=batch_size, tokens=tokens)
    if block_size > MAX_BLOCK_SIZE:
        raise InputError(f"block_size must be at most {MAX_BLOCK_SIZE:,}, not {block_size:,}.")
    prepared = {
        name: source for name, source in sources.items() if isinstance(source, SplitDataset)
    }
    are_all_prepared = len(prepared) == len(sources)
    if weights is None and schedule is None and are_all_prepared:
        weights, passes = _whole_passes(sources, passes)
        by = "rows"
    config = MixConfig(
        schedule=Schedule.of(list(sources), weights, schedule, interpolation),
        by=by,
        stop=stop,
        seed=int(seed),
        block_size=int(block_size),
        rows=int(rows) if rows else None,
        batch_size=batch_size,
        tokens=int(tokens) if tokens else None,
        passes=pass_limits(passes, list(sources)),
    )
    if are_all_prepared and all(source.is_numpy for source in prepared.values()):
        return Mixture(prepared, config)
    from prepkit.loading.torch_data import TorchIterableMixture, TorchMixture

    if are_all_prepared:
        return TorchMixture(prepared, config)
    return TorchIterableMixture(sources, config)  # type: ignore[arg-type]
