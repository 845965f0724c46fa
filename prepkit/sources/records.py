"""Files, the slices that they are cut into, and the records that slices give."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from prepkit.errors import InputError, counted

Format = Literal[
    "json",
    "csv",
    "tsv",
    "text",
    "parquet",
    "arrow",
    "conll",
    "warc",
    "wet",
    "html",
    "xlsx",
    "tmx",
    "xliff",
]
Shape = Literal["texts", "extractive", "choices"]
Quoting = Literal["csv", "none"]
Fields = dict[str, Any]

MAX_RECORD_BYTES = 32 << 20
_MAX_COUNTED_BYTES = 256 << 20


class OnHub(Struct, frozen=True):
    """Where a file of a Hub dataset is fetched from, and to."""

    repo: str
    commit: str
    downloads: str | None  # None: each reader fetches for itself, and nothing is kept


class SplitFilter(Struct, frozen=True):
    """Which of a file's records to read, by its `split` column."""

    split: str
    takes_bad_records: bool  # one of a file's splits must, or none would report them
    known: tuple[str, ...] = ()  # if only a sample was read: the splits in it. Another is a fault


class File(Struct, frozen=True, omit_defaults=True):
    """A file as it was when the plan was made. A URL in `path` holds no credentials."""

    path: str
    size: int
    stamp: str  # mtime in nanoseconds, the ETag, or on the Hub a hash of the content
    format: Format
    compression: str | None = None
    copy: str | None = None  # a remote file's download, which is no part of its identity
    # How to read it. None: UTF-8, and the delimiter and the quoting that the file itself shows.
    encoding: str | None = None
    delimiter: str | None = None
    quoting: Quoting | None = None
    quote_char: str | None = None
    records: str | None = None  # where they are in a JSON document
    # For a column whose classes are declared in another order than the dataset's: that order.
    classes: tuple[tuple[str, tuple[str, ...]], ...] = ()
    card_classes: tuple[tuple[str, tuple[str, ...]], ...] = ()  # by column, from a dataset's card
    split: SplitFilter | None = None
    columns: tuple[str, ...] = ()  # their names, where the file has none
    skip_lines: int = 0
    sheets: tuple[str, ...] = ()  # those to read of a workbook; if empty, all of them
    languages: tuple[str, ...] = ()  # of a file of translations: those to read, by the user's codes
    companions: tuple["File", ...] = ()  # the files that are read with it, such as its translation
    form: str | None = None  # a key of FORMS, if it is not read as others of its format are
    tag: str = ""  # what its name says of all its records, such as a subject or a language
    hub: OnHub | None = None  # no part of its identity either, so a new commit changes nothing
    # A local file's ctime in nanoseconds. No edit can keep it, but a chmod moves it too, so it
    # names caches, and for a part only says when to look for an edit.
    change_time: int = 0

    def identity(self) -> "File":
        """Return the file without what has no bearing on its records."""
        companions = tuple(companion.identity() for companion in self.companions)
        return replace(self, copy=None, hub=None, change_time=0, companions=companions)

    def joined_by(self, companions: Iterable["File"]) -> "File":
        """Return the file with others that are read with it. An edit to any then shows in it."""
        files = list(companions)
        return replace(
            self,
            companions=tuple(replace(file, change_time=0) for file in files),
            change_time=max(file.change_time for file in (self, *files)),
        )

    def with_companions(self) -> tuple["File", ...]:
        """Return the file and each of its companions, as files of their own."""
        if not self.companions:
            return (self,)
        # They all take the shared change time, so that no cache outlasts an edit.
        companions = (replace(file, change_time=self.change_time) for file in self.companions)
        return replace(self, companions=(), form=None), *companions

    @property
    def is_remote(self) -> bool:
        return "://" in self.path

    @property
    def weight(self) -> int:
        """About how many bytes of text it holds."""
        if self.companions:
            return sum(file.weight for file in self.with_companions())
        if self.format == "warc":  # most of it is markup
            return self.size if self.compression else self.size // 4
        if self.compression or self.format == "xlsx":
            return 3 * self.size
        return 2 * self.size if self.format == "parquet" else self.size


Files = dict[str, list[File]]  # by split


class Piece(Struct, frozen=True, omit_defaults=True):
    """A whole file; a `span` of its bytes, rows or texts; or `share` k of n of its batches."""

    file: File
    span: tuple[int, int] | None = None
    share: tuple[int, int] | None = None

    @property
    def needs_cut(self) -> bool:
        """Whether the cut stage must first turn its file into blocks that can be shared out."""
        return self.share is not None and (self.file.format != "arrow" or self.file.is_remote)


class Synthetic(Struct, frozen=True):
    """Made-up records with a task's real columns."""

    seed: str
    rows: int
    shape: Shape
    text_columns: tuple[str, ...] = ()
    label_column: str | None = None
    classes: int = 0  # 0: the label is a score from 0 to 5
    labelled: bool = True


class Slice(Struct, frozen=True, omit_defaults=True):
    """The records of one part."""

    pieces: tuple[Piece, ...] = ()
    synthetic: Synthetic | None = None
    document: str = "line"  # line, paragraph, file or a key of JOINERS
    limit: int | None = None

    def describe(self) -> str:
        """Return the words by which a message names the slice."""
        if not self.pieces:
            return "made-up rows"
        first, *others = self.pieces
        description = first.file.path
        if first.span:
            description += f" at {first.span[0]:,}-{first.span[1]:,}"
        if first.share:
            description += f", share {first.share[0] + 1} of {first.share[1]}"
        if others:
            description += f" and {counted(len(others), 'more file')}"
        return description

    def change_times(self) -> list[int]:
        return [piece.file.change_time for piece in self.pieces]

    def as_stored(self) -> "Slice":
        """Return the slice as an output stores it, to read its records again."""
        pieces = (replace(piece, file=replace(piece.file, change_time=0)) for piece in self.pieces)
        return replace(self, pieces=tuple(pieces))

    def identity(self) -> "Slice":
        """Return the slice without what has no bearing on its records."""
        pieces = (replace(piece, file=piece.file.identity()) for piece in self.pieces)
        return replace(self, pieces=tuple(pieces))


class SizedSlice(NamedTuple):
    """A slice, with an estimate of the work in it."""

    slice: Slice
    weight: int  # about how many bytes of text


@dataclass
class Origin:
    """Where a run of records comes from. Earlier lines are counted only if a message needs them."""

    path: str
    unit: str = "line"  # what a record's number counts
    start: int = 0  # the byte from which it counts them
    count_earlier: Callable[[], int] = lambda: 0
    advice: str = ""  # for a record that lacks a column: how the columns were found
    schema: Any = None  # Arrow's, where the file has types

    @cached_property
    def _earlier(self) -> int:
        return self.count_earlier()

    def in_file(self, number: int) -> int:
        """Return a record's line or row, counted from the start of the file."""
        return number + self._earlier

    def describe(self, number: int, *, quickly: bool = False) -> str:
        """Name a record's file and line. With `quickly`, never read far to count the lines."""
        if quickly and self.start > _MAX_COUNTED_BYTES:
            return f"{self.path}, {self.unit} {number} after byte {self.start}"
        return f"{self.path}, {self.unit} {self.in_file(number)}"


class Record(Struct, gc=False):
    """One record: its fields, its JSON not yet parsed, or (a str) what is wrong with it."""

    payload: Fields | bytes | str
    origin: Origin
    number: int


def too_long(where: str) -> InputError:
    """Return the error for a record that is over the limit, at the file and line in `where`."""
    return InputError(
        f"{where}: the record is over the limit of {MAX_RECORD_BYTES >> 20} MiB. "
        "Split it, or check that the file has line breaks."
    )
