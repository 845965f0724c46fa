"""The manifest: what an output holds and how it was made. docs/format.md describes it."""

from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from os.path import commonprefix
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from prepkit.errors import DamagedError, InputError
from prepkit.store.network import refresh
from prepkit.store.paths import EXPORT_SUFFIXES, OutputDir, SaveDir

FORMAT_VERSION = 1
# Part of every part's name. Raise it when parts that are cached may be wrong: each output is then
# built again once. What is sealed stays readable, which is the matter of FORMAT_VERSION.
BUILD_VERSION = 2
MAX_SEQ_LEN = 1 << 24
SCORE_BIN = 0.02  # the width of a bin in a score's histogram
_SHOWN_BEFORE_CHANGE, _SHOWN_AFTER_CHANGE = 50, 130  # characters

Family = Literal["encoder", "causal", "seq2seq"]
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
DOCUMENT_LAYOUTS = ("blocks", "masked_blocks", "corrupted_blocks")
NOISY_LAYOUTS = ("masked_blocks", "corrupted_blocks", "masked_rows", "sentence_pairs")
T = TypeVar("T")


TokenMeaning = Literal[
    "ids", "token_types", "token_labels", "token_classes", "target_ids", "offsets", "word_ids"
]
RowMeaning = Literal["class", "class_flags", "score", "position", "number", "margin", "verdict"]
Meaning = TokenMeaning | RowMeaning | Literal["text", "kept", "repeats"]
REPEATS = "repeats"  # the column that says how often each row comes in an epoch


class ColumnInfo(Struct, frozen=True, omit_defaults=True):
    """What a column is. Its padding, and its place in batches and exports, follow from this."""

    meaning: Meaning
    in_batch: bool = True
    mask: str | None = None  # the batch's column that says where these ids are real
    choices: int = 0  # if it holds that many lists a row, and not one
    width: int = 0  # the most ids in a row, where that may be over seq_len
    classes: int = 0  # of flags that are stored as the classes that a row has: how many there are


Columns = dict[str, ColumnInfo]
LABEL_MEANINGS: tuple[Meaning, ...] = (
    *("token_labels", "token_classes", "target_ids"),
    *("class", "class_flags", "score"),
)
INPUT_IDS = {"input_ids": ColumnInfo("ids", mask="attention_mask")}
TEXT, NUMBER = ColumnInfo("text", in_batch=False), ColumnInfo("number", in_batch=False)


class TokenizerInfo(Struct, frozen=True, kw_only=True):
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
    prefix: list[int] = []  # the frame around one text
    suffix: list[int] = []
    fim_ids: list[int] = []  # the marks of a prefix, a suffix and a middle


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

    used: dict[str, str] = {}  # and as what
    kept: list[str] = []
    unused: dict[str, FieldKind] = {}  # and what it seems to hold
    forms: dict[str, int] = {}  # of a chat: the records of each

    def __str__(self) -> str:
        roles = {
            role: [n for n in self.used if self.used[n] == role] for role in self.used.values()
        }
        told = [f"{', '.join(names)} as {role}" for role, names in roles.items()]
        listed = {"kept": self.kept, "unused": list(self.unused)}
        told += [f"{how}: {', '.join(names)}" for how, names in listed.items() if names]
        return "; ".join(told)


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
    special_tokens: SpecialTokens | None = (
        None  # for NOISY_LAYOUTS, and blocks that can be infilled
    )
    # Of a validation split that was drawn: how the first records fell, to notice another draw.
    draws: dict[str, str] = {}
    head: str | None = None  # of transformers' AutoModel classes, where the columns do not tell
    step_columns: list[str] = []  # those of steps that are stored beside the ids
    rewritten: bool = False  # whether its documents are other than its source's records


class PartInfo(Struct, frozen=True, omit_defaults=True):
    name: str
    size: int
    sha256: str
    chunks: list[tuple[int, int]]  # rows and tokens of each Arrow record batch
    repeated_chunks: list[tuple[int, int]] = []  # the same with their repeats, if there are any


class FileInfo(Struct, frozen=True):
    size: int
    sha256: str


class Repeats(Struct, frozen=True):
    """An epoch of a split whose rows are stored once and come several times."""

    column: str
    rows: int
    tokens: int


class SplitInfo(Struct, frozen=True, kw_only=True):
    fingerprint: str
    records: int
    kept: int
    rows: int
    tokens: int
    labelled: bool
    held_out: bool = False  # by its name, so that nothing was filtered out of it
    drawn: bool = False  # from another split
    longest_row: int = 0  # if a held-out row was kept whole, and is over `seq_len`
    dropped: dict[str, int]
    counts: dict[str, int]
    label_counts: dict[str, int]
    skipped: list[str]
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
        return self.exports | ({"pt": self.pt} if self.pt else {})


def trained_tokens(splits: Iterable[SplitInfo]) -> int:
    """Count the tokens in an epoch of the splits that are for training."""
    return sum((info.repeats or info).tokens for info in splits if not info.is_for_evaluation)


def added_up(counters: Iterable[dict[str, int]]) -> Counter[str]:
    total = Counter[str]()
    for counter in counters:
        total.update(counter)
    return total


def unknown_share(splits: Collection[SplitInfo]) -> float:
    """Of all tokens, also those that were cut."""
    counts, stored = added_up(info.counts for info in splits), sum(info.tokens for info in splits)
    return counts["unknown_tokens"] / max(
        stored + counts["cut_tokens"], counts["unknown_tokens"], 1
    )


class BenchmarkInfo(Struct, frozen=True):
    """Of one that --decontaminate names."""

    items: int
    too_short: int  # to look for
    found: int


class Cleaning(Struct):
    """What one kind of cleaning has changed, with an example that shows nothing that was masked."""

    changes: int = 0  # texts
    places: int = 0
    characters: int = 0  # that were removed or masked
    before: str = ""
    after: str = ""

    def count(self, places: int, characters: int) -> None:
        self.changes += 1
        self.places += places
        self.characters += characters

    def show(self, before: str, after: str) -> None:
        """Take the first change of a text for the example, unless there is one."""
        if self.before:
            return
        first = len(commonprefix([before, after]))  # noqa: RUF071
        start = max(first - _SHOWN_BEFORE_CHANGE, 0)
        self.before, self.after = (
            text[start : first + _SHOWN_AFTER_CHANGE].encode(errors="replace").decode()
            for text in (before, after)
        )

    def add(self, other: "Cleaning") -> None:
        self.changes += other.changes
        self.places += other.places
        self.characters += other.characters
        if not self.before:
            self.before, self.after = other.before, other.after

    def __str__(self) -> str:
        return (
            f"{self.characters:,} characters, in {self.places:,} places of {self.changes:,} texts"
        )


def all_cleaning(found: Iterable[dict[str, Cleaning]]) -> dict[str, Cleaning]:
    totals: dict[str, Cleaning] = {}
    for name, cleaning in (entry for by_name in found for entry in by_name.items()):
        if cleaning.changes:
            totals.setdefault(name, Cleaning()).add(cleaning)
    return totals


class Manifest(Description, frozen=True, kw_only=True):
    created: str
    prepkit_version: str
    engines: list[str]
    warnings: list[str]
    notices: list[str]
    drop_warnings: int = 0  # so many of the first warnings only repeat the splits' `dropped`
    columns: Columns = {}  # if there are none, see `older.columns_of`
    reading: FieldUsage | None = None  # of a user's own data
    tokenizer_files: dict[str, int] = {}  # in tokenizer/, with their sizes
    benchmarks: dict[str, BenchmarkInfo] = {}
    originals: dict[str, int] = {}  # the copies that were dropped, by where their originals are
    scores: dict[str, dict[str, int]] = {}  # each one's records, by the lower edge of their bin
    cleaning: dict[str, Cleaning] = {}
    passed_over: dict[str, int] = {}  # a crawl's records that are no pages, by what they are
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
    if output.layout == "text" and formats:
        raise InputError(
            f"{output.task} holds text and no ids, so --format {min(formats)} does not go with it. "
            "Once it is made, `prepkit export` writes it as jsonl or parquet."
        )
    owners = {"megatron": "Megatron", "nanotron": "nanotron", "olmo": "OLMo-core"}
    for name in owners.keys() & formats if output.layout not in DOCUMENT_LAYOUTS else ():
        raise InputError(
            f"{owners[name]}'s format holds ids alone, so it would lose the labels of "
            f"{output.task}. It suits the recipes lm, mlm and span; use parquet or pt for this one."
        )


class _Versioned(Struct):
    format_version: int


def read_versioned(path: Path, kind: type[T]) -> T:
    return decode_versioned(path.read_bytes(), path, kind)


def decode_versioned(raw: bytes, path: Path, kind: type[T]) -> T:
    """Decode a stored record, refusing one from a later release."""
    try:
        version = msgspec.json.decode(raw, type=_Versioned).format_version
        if version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this prepkit reads up to "
                f"{FORMAT_VERSION}. Upgrade prepkit."
            )
        return msgspec.json.decode(raw, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedError(
            f"{path} is damaged or was not written by prepkit ({error}). "
            "Run the command that made it again."
        ) from error


def read_manifest(output: OutputDir) -> Manifest:
    refresh(output.manifest)
    with suppress(FileNotFoundError, NotADirectoryError):
        return read_versioned(output.manifest, Manifest)
    if not output.root.is_dir():
        raise InputError(f"{output.root} is not a folder. An output is SAVE_DIR/<model>/<task>.")
    inside = SaveDir(output.root).outputs()
    remedy = (
        f"Name one output, such as {inside[0].root}."
        if inside
        else "An output is SAVE_DIR/<model>/<task>. If this is one, wait for its run "
        "(prepkit status), or run the same command again."
    )
    raise InputError(f"{output.root} is not a sealed output: it has no manifest.json. {remedy}")
