"""What `inspect` says of an output. The fields are those of its --json."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec import Struct
from msgspec.structs import asdict

from prepkit.errors import counted
from prepkit.kernels.columns import Array
from prepkit.loading.mapped_columns import MappedColumn
from prepkit.loading.order import permute
from prepkit.loading.stored import StoredSplit
from prepkit.store.cleaning import Cleaning
from prepkit.store.index import stored_command
from prepkit.store.manifest import (
    DOCUMENT_LAYOUTS,
    BenchmarkInfo,
    FieldUsage,
    Manifest,
    Repeats,
    SourceInfo,
    TokenizerInfo,
    unknown_share,
)
from prepkit.store.paths import OutputDir

BATCH_SIZE = 32  # that the figures on padding assume
PARTS_MEASURED = 64  # at most, of each split
_MAX_ROWS_BATCHED = 1 << 16
_BINS = 6
_CHARACTERS_AT_EACH_END = 300  # that are shown of a long run of text
_MIN_CHARACTERS_LEFT_OUT = 100
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
# The ways to make batches, each with the words for it.
PADDINGS = {
    "full_width": "at full width",
    "longest_in_batch": f"in batches of {BATCH_SIZE}",
    "grouped_by_length": "grouped by length",
}


class Bin(Struct, frozen=True):
    """The rows that are longer than those of the bin before, up to some length."""

    up_to: int
    rows: int


class Lengths(Struct, frozen=True):
    """The lengths of a split's stored rows. Where the loader cuts blocks, a row is a document."""

    measured_rows: int  # fewer than all in an output of many parts
    percentiles: dict[str, int]
    histogram: list[Bin]
    over_length: float  # the share that is longer than seq_len


class SplitFacts(Struct, frozen=True, kw_only=True):
    """A split's counts from the manifest, and what was measured of its rows."""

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


def _without_middle(text: str) -> str:
    left_out = len(text) - 2 * _CHARACTERS_AT_EACH_END
    if left_out <= _MIN_CHARACTERS_LEFT_OUT:
        return text
    start = text[:_CHARACTERS_AT_EACH_END]
    end = text[-_CHARACTERS_AT_EACH_END:]
    return f"{start} ...({left_out:,} characters)... {end}"


class MarkedText(Struct, frozen=True):
    """A part of a row, such as its input, as runs of text and whether each is trained."""

    name: str
    runs: list[tuple[str, bool]]

    def shortened(self) -> list[tuple[str, bool]]:
        """Return the runs, with the middle of each long one left out."""
        return [(_without_middle(text), is_trained) for text, is_trained in self.runs]


class DecodedRow(Struct, frozen=True):
    """One training row as text, with the records that it was made from."""

    split: str
    row: int
    origin: str  # the first of `origins`
    texts: list[MarkedText]
    origins: list[str]
    places: str = ""  # the origins, with each file named once


class Facts(Struct, frozen=True, kw_only=True):
    """All that `inspect` and `preview` say of one output. Most of it is from the manifest."""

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
    drop_warnings: int  # how many of the first warnings only repeat the splits' `dropped`
    reading: FieldUsage | None
    benchmarks: dict[str, BenchmarkInfo]
    cleaning: dict[str, Cleaning]
    passed_over: dict[str, int]
    splits: dict[str, SplitFacts]
    python: list[str]  # lines of code that load it
    samples: list[DecodedRow] = []
    engine: str = ""


class LengthBins(NamedTuple):
    """A histogram of lengths."""

    edges: Array  # the longest length of each bin
    counts: Array
    is_logarithmic: bool


def bin_lengths(lengths: Array, seq_len: int, bins: int) -> LengthBins:
    """Count lengths in about `bins` bins. No bin has lengths on both sides of `seq_len`."""
    longest = int(lengths.max())
    is_logarithmic = longest > 4 * max(float(np.median(lengths)), 16)  # it has a long tail
    if is_logarithmic:
        below_shortest = max(min(int(lengths.min()), seq_len) - 1, 1)
        spaced = np.geomspace(below_shortest, longest, bins + 1)
    else:
        spaced = np.linspace(0, longest, bins + 1)
    edges = np.unique([*spaced[1:].round().astype(int), min(seq_len, longest)])
    counts = np.bincount(edges.searchsorted(lengths), minlength=len(edges))
    return LengthBins(edges, counts, is_logarithmic)


def _describe_lengths(lengths: Array, seq_len: int) -> Lengths:
    edges, counts, _ = bin_lengths(lengths, seq_len, _BINS)
    percentiles = np.percentile(lengths, list(_PERCENTILES.values()), method="inverted_cdf")
    return Lengths(
        measured_rows=len(lengths),
        percentiles=dict(zip(_PERCENTILES, map(int, percentiles), strict=True)),
        histogram=list(map(Bin, edges.tolist(), counts.tolist())),
        over_length=float(np.mean(lengths > seq_len)),
    )


def random_indices(size: int, count: int) -> Array:
    """Return up to `count` distinct indices below `size`, in a random order that never changes."""
    return permute(np.arange(min(size, count)), size, seed=0, epoch=0)


def _padding_in_batches(lengths: Array) -> float:
    """Return the fraction of padding if rows come in this order, each batch as wide as it needs."""
    starts = np.arange(0, len(lengths), BATCH_SIZE)
    widths = np.maximum.reduceat(lengths, starts)
    batch_sizes = np.diff(starts, append=len(lengths))
    return float(1 - lengths.sum() / (widths * batch_sizes).sum())


def _padding(manifest: Manifest, tokens: int, lengths: Array) -> dict[str, float]:
    """Return the fraction of padding for each of the PADDINGS that applies to a split."""
    seq_len = manifest.seq_len
    if manifest.layout in DOCUMENT_LAYOUTS:  # only the last block is padded
        padding = -tokens % seq_len
        return {"full_width": padding / (tokens + padding)}
    shuffled = lengths[random_indices(len(lengths), _MAX_ROWS_BATCHED)]
    return {
        "full_width": float(1 - lengths.mean() / seq_len),
        "longest_in_batch": _padding_in_batches(shuffled),
        "grouped_by_length": _padding_in_batches(np.sort(shuffled)),
    }


def lengths_in(batches: list[pa.RecordBatch]) -> Array:
    """Return the number of tokens in each stored row."""
    return np.concatenate([MappedColumn(batch["input_ids"]).lengths() for batch in batches])


def _split_facts(output: OutputDir, manifest: Manifest, split: str, max_parts: int) -> SplitFacts:
    """Return a split's facts, with the lengths in up to `max_parts` evenly spread parts."""
    info = manifest.splits[split]
    described_lengths = None
    padding = {}
    if max_parts and info.rows and manifest.layout != "text":
        stored = StoredSplit(output, split, info, manifest.fingerprint)
        lengths = lengths_in(stored.sample_of_parts(max_parts))
        described_lengths = _describe_lengths(lengths, manifest.seq_len)
        padding = _padding(manifest, info.tokens, lengths)
    return SplitFacts(
        records=info.records,
        kept=info.kept,
        dropped=info.dropped,
        rows=info.rows,
        tokens=info.tokens,
        counts=info.counts,
        unknown_share=unknown_share([info]),
        label_counts=info.label_counts,
        lengths=described_lengths,
        padding=padding,
        repeats=info.repeats,
    )


def cut_off_effect(facts: Facts, name: str) -> str:
    """Say what the cut-off, seq_len, does to the rows of the split with this name."""
    split = facts.splits[name]
    if facts.layout in DOCUMENT_LAYOUTS and split.lengths:
        return f"{split.lengths.over_length:.1%} are longer, and go on in the next block"
    shortened = split.counts.get("shortened_rows", 0)
    verb = "was" if shortened == 1 else "were"
    return f"{counted(shortened, 'row')} ({shortened / split.rows:.1%}) {verb} shortened to it"


def main_split(manifest: Manifest) -> str:
    """Return the first split that has rows."""
    return next(split for split, info in manifest.splits.items() if info.rows)


def _loading_code(output: OutputDir, manifest: Manifest, split: str) -> list[str]:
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
    max_parts: int = PARTS_MEASURED,
) -> Facts:
    """Return an output's facts, with the code that loads `split`.

    `damage` says what is wrong with its files, if anything. Then no row is read.
    """
    if damage:
        max_parts = 0
    copied = set(Facts.__struct_fields__) - {"splits"}
    return Facts(
        path=str(output.root),
        **{name: value for name, value in asdict(manifest).items() if name in copied},
        formats=["arrow", *sorted(manifest.formats)],
        damage=damage,
        command=stored_command(output, manifest.fingerprint),
        engine=", ".join(manifest.engines),
        splits={name: _split_facts(output, manifest, name, max_parts) for name in manifest.splits},
        python=_loading_code(output, manifest, split),
    )
