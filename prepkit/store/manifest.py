"""The manifest: what an output holds and how it was made. docs/outputs.md describes it."""

from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any, Literal

from msgspec import Struct

from prepkit.errors import InputError
from prepkit.store.cleaning import Cleaning
from prepkit.store.column_info import (
    Columns,
)
from prepkit.store.network import refresh
from prepkit.store.paths import EXPORT_SUFFIXES, OutputDir, SaveDir
from prepkit.store.versioned import FORMAT_VERSION, read_versioned

# It enters every part's name. Raise it when cached parts may be wrong: each output is then built
# again once. Sealed outputs stay readable, as that depends on FORMAT_VERSION alone.
BUILD_VERSION = 3
MAX_SEQ_LEN = 1 << 24
SCORE_BIN = 0.02  # the width of a bin in a score's histogram

Family = Literal["encoder", "causal", "seq2seq"]
# How the loader makes training rows from stored rows.
Layout = Literal[
    "rows",
    "blocks",
    "masked_blocks",
    "corrupted_blocks",
    "masked_rows",
    "sentence_pairs",
    "preferences",
    "prompts",
    "text",
]
# These store whole documents, which the loader cuts into blocks.
DOCUMENT_LAYOUTS = ("blocks", "masked_blocks", "corrupted_blocks")
# For these, the loader draws masks or spans at random.
NOISY_LAYOUTS = ("masked_blocks", "corrupted_blocks", "masked_rows", "sentence_pairs")

# The export formats that have no place for labels, each with the trainer that reads it.
_IDS_ONLY_FORMATS = {"megatron": "Megatron", "nanotron": "nanotron", "olmo": "OLMo-core"}


class TokenizerInfo(Struct, frozen=True, kw_only=True):
    """The tokenizer that made an output's ids."""

    name: str
    digest: str
    family: Family
    vocab_size: int
    pad_id: int
    end_id: int | None
    token_types: bool
    versions: dict[str, str] = {}
    vocabulary: str = ""  # a hash of what each id stands for
    model_type: str = ""  # of the config.json beside it, if there is one
    added_ids: list[int] = []  # of the tokens that flags have added or named


# What a text output has in a tokenizer's place.
NO_TOKENIZER = TokenizerInfo(
    name="", digest="", family="causal", vocab_size=0, pad_id=0, end_id=None, token_types=False
)


class SpecialTokens(Struct, frozen=True, kw_only=True):
    """What drawing masks and spans needs to know of a tokenizer."""

    mask_id: int | None = None
    sentinel_ids: list[int] = []
    control_ids: list[int] = []  # never masked, and never drawn as a random token
    prefix: list[int] = []  # the special tokens before a single text
    suffix: list[int] = []  # and those after it
    fim_ids: list[int] = []  # for fill-in-the-middle: the marks of a prefix, a suffix and a middle


class SourceInfo(Struct, frozen=True, kw_only=True):
    """Where the records came from, and which of them were asked for."""

    name: str
    revision: str | None = None
    paths: list[str] = []
    limit: int | None = None
    shards: int | None = None
    subjects: list[str] = []
    splits: dict[str, str] = {}  # if --splits chose some: the name that each has here
    left_out: list[str] = []  # the first of the files in its folders that are not data
    left_out_count: int = 0


# In rising order of concern. A rejection is a flag that marks some record as bad.
FieldKind = Literal["other", "verdict", "mask", "flag", "rejection", "prose"]


class FieldUsage(Struct, frozen=True):
    """What became of each field of a dataset's records and messages."""

    used: dict[str, str] = {}  # each with its role
    kept: list[str] = []
    unused: dict[str, FieldKind] = {}  # each with what it seems to hold
    forms: dict[str, int] = {}  # for chats: how many records have each form

    def __str__(self) -> str:
        names_by_role: dict[str, list[str]] = {}
        for name, role in self.used.items():
            names_by_role.setdefault(role, []).append(name)
        phrases = [
            role if names == [role] else f"{', '.join(names)} as {role}"
            for role, names in names_by_role.items()
        ]
        if self.kept:
            phrases.append(f"kept: {', '.join(self.kept)}")
        if self.unused:
            phrases.append(f"unused: {', '.join(self.unused)}")
        return "; ".join(phrases)


class Description(Struct, frozen=True, kw_only=True):
    """The part of a manifest that is known before any work is done."""

    format_version: int = FORMAT_VERSION
    fingerprint: str
    build_version: int = 1
    task: str
    model: str
    synthetic: bool
    seq_len: int
    layout: Layout
    label_names: list[str]
    recipe: dict[str, Any]
    options: dict[str, Any]
    source: SourceInfo
    tokenizer: TokenizerInfo
    # For NOISY_LAYOUTS, and for blocks that can be infilled.
    special_tokens: SpecialTokens | None = None
    # Of a validation split that was drawn: how the first records fell, to notice another draw.
    draws: dict[str, str] = {}
    head: str | None = None  # of transformers' AutoModel classes, where the columns do not tell
    step_columns: list[str] = []  # the steps' columns that are stored beside the ids
    rewritten: bool = False  # whether a rewrite, such as --map, came between source and recipe


class PartInfo(Struct, frozen=True, omit_defaults=True):
    """One Arrow file of a split."""

    name: str
    size: int
    sha256: str
    chunks: list[tuple[int, int]]  # rows and tokens of each Arrow record batch
    repeated_chunks: list[tuple[int, int]] = []  # the same with their repeats, if there are any


class FileInfo(Struct, frozen=True):
    """What it takes to tell that a file is undamaged."""

    size: int
    sha256: str


class Repeats(Struct, frozen=True):
    """An epoch of a split whose rows are stored once and come several times."""

    column: str
    rows: int
    tokens: int


class SplitInfo(Struct, frozen=True, kw_only=True):
    """One split of an output: its counts and its files."""

    fingerprint: str
    records: int
    kept: int  # the records that gave at least one row
    rows: int
    tokens: int
    labelled: bool
    held_out: bool = False  # by its name, so that nothing was filtered out of it
    drawn: bool = False  # from another split
    longest_row: int = 0  # if a held-out row was kept whole, and is over `seq_len`
    dropped: dict[str, int]  # by reason
    counts: dict[str, int]  # of what was cut, unknown or unlabelled, for instance
    label_counts: dict[str, int]
    skipped: list[str]  # the first malformed records, each with its file, line and cause
    repeats: Repeats | None = None
    pt: FileInfo | None = None
    exports: dict[str, FileInfo] = {}  # the other exported files, by suffix
    parts: list[PartInfo]

    @property
    def is_for_evaluation(self) -> bool:
        return self.held_out or self.drawn

    @property
    def files(self) -> dict[str, FileInfo]:
        """Every exported file, by suffix."""
        files = dict(self.exports)
        if self.pt:
            files["pt"] = self.pt
        return files


def trained_tokens(splits: Iterable[SplitInfo]) -> int:
    """Count the tokens in an epoch of the splits that are for training."""
    return sum((info.repeats or info).tokens for info in splits if not info.is_for_evaluation)


def added_up(counters: Iterable[dict[str, int]]) -> Counter[str]:
    total = Counter[str]()
    for counter in counters:
        total.update(counter)
    return total


def unknown_share(splits: Collection[SplitInfo]) -> float:
    """Return the fraction of tokens that are unknown. Tokens that were cut off count too."""
    counts = added_up(info.counts for info in splits)
    all_tokens = sum(info.tokens for info in splits) + counts["cut_tokens"]
    return counts["unknown_tokens"] / max(all_tokens, counts["unknown_tokens"], 1)


class BenchmarkInfo(Struct, frozen=True):
    """What became of the test items of a benchmark that --decontaminate names."""

    items: int
    too_short: int  # to look for
    found: int


class Manifest(Description, frozen=True, kw_only=True):
    """The whole record of a sealed output: its description, and what building it gave."""

    created: str
    prepkit_version: str
    engines: list[str]
    warnings: list[str]
    notices: list[str]
    drop_warnings: int = 0  # how many of the first warnings only repeat the splits' `dropped`
    columns: Columns = {}  # if there are none, see `older.columns_of`
    reading: FieldUsage | None = None  # of a user's own data
    tokenizer_files: dict[str, int] = {}  # in tokenizer/, with their sizes
    benchmarks: dict[str, BenchmarkInfo] = {}
    originals: dict[str, int] = {}  # the copies that were dropped, by where their originals are
    scores: dict[str, dict[str, int]] = {}  # each one's records, by the lower edge of their bin
    cleaning: dict[str, Cleaning] = {}
    passed_over: dict[str, int] = {}  # a crawl's records that are not pages, by kind
    splits: dict[str, SplitInfo]

    @property
    def has_words(self) -> bool:
        """Whether it holds the table for whole-word masks. A stand-in tokenizer has no words."""
        special = self.special_tokens
        can_mask = self.layout in NOISY_LAYOUTS and bool(special and special.mask_id is not None)
        return can_mask and "stand-in" not in self.engines

    @property
    def formats(self) -> set[str]:
        """The exports that every split has."""
        return {
            name
            for name, suffixes in EXPORT_SUFFIXES.items()
            if all(split.files.keys() >= set(suffixes) for split in self.splits.values())
        }


def step_column_name(name: str, kept: Collection[str]) -> str:
    """Return the name of a step's column beside the kept ones, which may have taken it."""
    return f"prepkit_{name}" if name in kept else name


def require_exportable(output: Description, formats: Collection[str]) -> None:
    """Raise InputError if one of the export formats cannot hold this output's rows."""
    if output.layout == "text" and formats:
        raise InputError(
            f"{output.task} holds text and no ids, so --format {min(formats)} does not go with it. "
            "Once it is made, `prepkit export` writes it as jsonl or parquet."
        )
    if output.layout in DOCUMENT_LAYOUTS:
        return
    for name, trainer in _IDS_ONLY_FORMATS.items():
        if name in formats:
            raise InputError(
                f"{trainer}'s format holds ids alone, so it would lose the labels of "
                f"{output.task}. It suits the recipes lm, mlm and span; use parquet or pt for "
                "this one."
            )


def read_manifest(output: OutputDir) -> Manifest:
    """Return the manifest of a sealed output, or raise InputError with what to do instead."""
    refresh(output.manifest)
    with suppress(FileNotFoundError, NotADirectoryError):
        return read_versioned(output.manifest, Manifest)
    if not output.root.is_dir():
        raise InputError(f"{output.root} is not a folder. An output is SAVE_DIR/<model>/<task>.")
    outputs_inside = SaveDir(output.root).outputs()
    if outputs_inside:
        remedy = f"Name one output, such as {outputs_inside[0].root}."
    else:
        remedy = (
            "An output is SAVE_DIR/<model>/<task>. If this is one, wait for its run "
            "(prepkit status), or run the same command again."
        )
    raise InputError(f"{output.root} is not a sealed output: it has no manifest.json. {remedy}")
