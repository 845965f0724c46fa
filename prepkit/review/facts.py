"""What `inspect` says of an output. The fields are those of its --json."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec import Struct
from msgspec.structs import asdict

from prepkit.kernels.columns import Array
from prepkit.loading.order import permute
from prepkit.loading.stored import Column, StoredSplit
from prepkit.store.index import stored_command
from prepkit.store.manifest import (
    DOCUMENT_LAYOUTS,
    BenchmarkInfo,
    Cleaning,
    FieldUsage,
    Manifest,
    Repeats,
    SourceInfo,
    TokenizerInfo,
    unknown_share,
)
from prepkit.store.paths import OutputDir

BATCH_SIZE = 32
PARTS_MEASURED = 64
_BINS = 6
_RUN_END = 300  # the characters that are shown at each end of a long run
PADDINGS = {
    "full_width": "at full width",
    "longest_in_batch": f"in batches of {BATCH_SIZE}",
    "grouped_by_length": "grouped by length",
}


class Bin(Struct, frozen=True):
    up_to: int
    rows: int


class Lengths(Struct, frozen=True):
    """Of stored rows: a document, where blocks are cut at load time."""

    measured_rows: int  # fewer than all in an output of many parts
    percentiles: dict[str, int]
    histogram: list[Bin]
    over_length: float  # the share that is longer than seq_len


class SplitFacts(Struct, frozen=True, kw_only=True):
    records: int
    kept: int
    dropped: dict[str, int]
    rows: int
    tokens: int
    counts: dict[str, int]
    unknown_share: float
    label_counts: dict[str, int]
    lengths: Lengths | None
    padding: dict[str, float]  # the share of a batch that is padding, by how it is batched
    repeats: Repeats | None


class Text(Struct, frozen=True):
    """A part of a row, such as its input, as runs of text and whether each is trained."""

    name: str
    runs: list[tuple[str, bool]]

    def shortened(self) -> list[tuple[str, bool]]:
        def short(text: str) -> str:
            if (left_out := len(text) - 2 * _RUN_END) <= 100:
                return text
            return f"{text[:_RUN_END]} ...({left_out:,} characters)... {text[-_RUN_END:]}"

        return [(short(text), trained) for text, trained in self.runs]


class Sample(Struct, frozen=True):
    split: str
    row: int
    origin: str  # the first of `origins`
    texts: list[Text]
    origins: list[str]
    places: str = ""  # the origins, with each file named once


class Facts(Struct, frozen=True, kw_only=True):
    path: str
    task: str
    fingerprint: str
    command: str
    options: dict[str, Any]
    synthetic: bool
    created: str
    format_version: int
    prepkit_version: str
    source: SourceInfo
    tokenizer: TokenizerInfo
    recipe: dict[str, Any]
    layout: str
    seq_len: int
    formats: list[str]
    damage: str | None
    warnings: list[str]
    drop_warnings: int  # so many of the first warnings only repeat the splits' `dropped`
    reading: FieldUsage | None
    benchmarks: dict[str, BenchmarkInfo]
    cleaning: dict[str, Cleaning]
    passed_over: dict[str, int]
    splits: dict[str, SplitFacts]
    python: list[str]
    samples: list[Sample] = []
    engine: str = ""


class Binned(NamedTuple):
    edges: Array  # the longest length of each bin
    counts: Array
    is_logarithmic: bool


def binned(lengths: Array, seq_len: int, bins: int) -> Binned:
    """Count lengths in about so many bins. None has lengths on both sides of the cut-off."""
    longest = int(lengths.max())
    is_logarithmic = longest > 4 * max(float(np.median(lengths)), 16)
    least = max(min(int(lengths.min()), seq_len) - 1, 1) if is_logarithmic else 0
    spaced = (np.geomspace if is_logarithmic else np.linspace)(least, longest, bins + 1)
    edges = np.unique([*spaced[1:].round().astype(int), min(seq_len, longest)])
    counts = np.bincount(edges.searchsorted(lengths), minlength=len(edges))
    return Binned(edges, counts, is_logarithmic)


def _lengths(lengths: Array, seq_len: int) -> Lengths:
    edges, counts, _ = binned(lengths, seq_len, _BINS)
    points = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
    found = np.percentile(lengths, list(points.values()), method="inverted_cdf")
    return Lengths(
        len(lengths),
        dict(zip(points, map(int, found), strict=True)),
        list(map(Bin, edges.tolist(), counts.tolist())),
        float(np.mean(lengths > seq_len)),
    )


def _batch_padding(lengths: Array) -> float:
    starts = np.arange(0, len(lengths), BATCH_SIZE)
    cells = np.maximum.reduceat(lengths, starts) * np.diff(starts, append=len(lengths))
    return float(1 - lengths.sum() / cells.sum())


def _padding(manifest: Manifest, tokens: int, lengths: Array) -> dict[str, float]:
    seq_len = manifest.seq_len
    if manifest.layout in DOCUMENT_LAYOUTS:
        return {"full_width": -tokens % seq_len / (tokens + -tokens % seq_len)}
    some = lengths[permute(np.arange(min(len(lengths), 1 << 16)), len(lengths), 0, 0)]
    return {
        "full_width": float(1 - lengths.mean() / seq_len),
        "longest_in_batch": _batch_padding(some),
        "grouped_by_length": _batch_padding(np.sort(some)),
    }


def lengths_in(batches: list[pa.RecordBatch]) -> Array:
    return np.concatenate([Column(batch["input_ids"]).lengths() for batch in batches])


def _split(output: OutputDir, manifest: Manifest, split: str, parts: int) -> SplitFacts:
    info, lengths = manifest.splits[split], None
    if parts and info.rows and manifest.layout != "text":
        lengths = lengths_in(StoredSplit(output, split, info, manifest.fingerprint).spread(parts))
    return SplitFacts(
        **{n: value for n, value in asdict(info).items() if n in SplitFacts.__struct_fields__},
        unknown_share=unknown_share([info]),
        lengths=None if lengths is None else _lengths(lengths, manifest.seq_len),
        padding={} if lengths is None else _padding(manifest, info.tokens, lengths),
    )


def cut_off_effect(facts: Facts, name: str) -> str:
    split = facts.splits[name]
    if facts.layout in DOCUMENT_LAYOUTS and split.lengths:
        return f"{split.lengths.over_length:.1%} are longer, and go on in the next block"
    cut = split.counts.get("shortened_rows", 0)
    return f"{cut:,} rows ({cut / split.rows:.1%}) were shortened to it"


def main_split(manifest: Manifest) -> str:
    return next(split for split, info in manifest.splits.items() if info.rows)


def _python(output: OutputDir, manifest: Manifest, split: str) -> list[str]:
    if manifest.layout == "text":
        return [
            "import datasets",
            f"rows = datasets.load_from_disk({str(output.root)!r})[{split!r}]",
        ]
    return [
        "import prepkit",
        f"rows = prepkit.load({str(output.root)!r}, split={split!r})",
        f"batches = prepkit.loader(rows, batch_size={BATCH_SIZE})",
    ]


def facts_of(
    output: OutputDir,
    manifest: Manifest,
    split: str,
    damage: str | None,
    parts: int = PARTS_MEASURED,
) -> Facts:
    copied = set(Facts.__struct_fields__) - {"splits"}
    return Facts(
        path=str(output.root),
        **{name: value for name, value in asdict(manifest).items() if name in copied},
        formats=["arrow", *sorted(manifest.formats)],
        damage=damage,
        command=stored_command(output, manifest.fingerprint),
        engine=", ".join(manifest.engines),
        splits={s: _split(output, manifest, s, 0 if damage else parts) for s in manifest.splits},
        python=_python(output, manifest, split),
    )
