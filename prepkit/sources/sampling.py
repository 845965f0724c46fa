"""A dataset as planning may look at it: its first documents, or all of them for a short scan."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np

from prepkit.errors import RecordError, SkippableError
from prepkit.sources.documents import (
    DocumentReader,
    Documents,
    ReadOptions,
    SourceDocuments,
    bad_record,
)
from prepkit.sources.read import first_records
from prepkit.sources.records import Fields, File, Piece, Record, SizedSlice, Slice
from prepkit.sources.rewritten import Rewriter, packed, rewrite_record, unpacked
from prepkit.sources.slicing import uncut
from prepkit.store.paths import SaveDir

SAMPLED_RECORDS = 100  # of each file
MAX_SAMPLED_FILES = 16
_SAMPLED_PAGES = 10  # as their text must be extracted, and they all have the same fields


class EveryRecordError(RecordError):
    """All of the first records have a fault, so it is their reading that is wrong."""


@dataclass(frozen=True)
class Rewrites:
    """A dataset's rewrites, for planning. Each sampled record goes through them only once."""

    rewriters: Sequence[Rewriter]
    key: str  # of all that decides their result
    read_slice: Callable[[Slice], DocumentReader]  # it stores the documents for the run
    _results: dict[bytes, list[bytes]] = field(default_factory=dict)

    def _payloads(self, record: Record) -> list[bytes]:
        """Return the packed documents that all the rewrites make of a record."""
        source = packed(record.payload)
        if source in self._results:
            return self._results[source]
        payloads = [source]
        records = [record]
        for rewriter in self.rewriters:
            payloads = []
            for content in Documents.of(records).contents:
                payloads += rewrite_record(record, content, rewriter, skip_bad=True)
            records = [Record(unpacked(data), record.origin, record.number) for data in payloads]
        self._results[source] = payloads
        return payloads

    def apply(self, records: Sequence[Record]) -> Documents:
        """Return the documents that the rewrites make of some records."""
        document_ids = []  # each one's record, and its number among that record's documents
        rewritten = []
        for position, record in enumerate(records):
            for piece, data in enumerate(self._payloads(record)):
                document_ids.append((position, piece))
                rewritten.append(Record(unpacked(data), record.origin, record.number))
        positions, pieces = np.array(document_ids, np.int64).reshape(-1, 2).T
        originals = [records[position] for position, _ in document_ids]
        return Documents(np.arange(len(rewritten)), positions, pieces, rewritten, originals)


def _starts_files(slice_: Slice) -> bool:
    """Return whether no piece of a slice is a span from the middle of its file."""
    return all(piece.span is None or piece.span[0] == 0 for piece in slice_.pieces)


@dataclass(frozen=True)
class SlicedData:
    """A dataset, as a recipe or a step may look at it before the run."""

    options: dict[str, Any]  # those that were given
    files: dict[str, list[File]]  # of a user's own data
    splits: dict[str, list[SizedSlice]]
    read_options: ReadOptions
    save_dir: SaveDir
    mirror: Path | None = None
    rewrites: Rewrites | None = None

    def sample_of(self, slices: Iterable[Slice], most: int = SAMPLED_RECORDS) -> Documents:
        """Return the documents of each slice's first records, with all their columns."""
        cuts = self.save_dir.cuts
        records = []
        for slice_ in slices:
            is_crawl = any(piece.file.format == "warc" for piece in slice_.pieces)
            count = min(most, _SAMPLED_PAGES) if is_crawl else most
            records += first_records(slice_, cuts, count)
        return self.rewrites.apply(records) if self.rewrites else Documents.of(records)

    def first_slices(self) -> list[Slice]:
        """Return, of each split, some slices that start a file."""
        sampled = []
        for slices in self.splits.values():
            starts = uncut([sized for sized in slices if _starts_files(sized.slice)])
            step = max(ceil(len(starts) / MAX_SAMPLED_FILES), 1)
            sampled += starts[::step]
        return sampled

    def sample(self, files: list[File], most: int = SAMPLED_RECORDS) -> Documents:
        """Return the documents of the first records of the first few files."""
        limit = self.options.get("limit")
        document = self.options.get("document", "line")
        first_files = files[:1] if limit else files[:MAX_SAMPLED_FILES]
        slices = [Slice((Piece(file),), document=document) for file in first_files]
        return self.sample_of(slices, min(limit or most, most))

    def peek(self, files: list[File], read: Callable[[Fields], object]) -> list[Fields]:
        """Read the first documents, so that a wrong column queues nothing. Return the good ones."""
        documents = self.sample(files)
        good = []
        problems = []
        has_examples = False  # blank records are no sign that the reading is right
        for index, content in enumerate(documents.contents):
            try:
                if isinstance(content, RecordError):
                    raise content
                if isinstance(content, dict):
                    for column in self.read_options.kept:
                        column.cell(documents.holder_of(index, column.name))
                    has_examples |= bool(read(content))
                    good.append(content)
            except RecordError as error:
                problems.append(bad_record(documents.records[index], error, skip_bad=True))
        skip_bad = self.read_options.skip_bad
        # With --skip-bad, only a whole sample of bad records shows that the reading is wrong.
        has_enough_problems = len(problems) >= (SAMPLED_RECORDS if skip_bad else 1)
        if has_enough_problems and not has_examples:
            message = problems[0]
            if len(problems) > 1:
                message += f" All of the first {len(problems)} records are bad."
            raise EveryRecordError(message)
        if problems and not skip_bad:
            raise SkippableError(problems[0])
        return good

    def first_records(self, *, everywhere: bool = False) -> list[Fields]:
        """Return the good documents of the first file, or of the first files of every split."""
        groups = list(self.files.values())
        if not everywhere:
            groups = [groups[0][:1]]
        sample: list[Fields] = []
        for files in groups:
            contents = self.sample(files).contents
            if all(isinstance(content, RecordError) for content in contents):
                self.peek(files, lambda _: True)  # which says what is wrong
            sample += [content for content in contents if isinstance(content, dict)]
        return sample

    def scanned_slices(self, split: str) -> list[Slice]:
        """Return the slices by which to read a whole split here."""
        if self.rewrites:  # the run's own, so that it finds them rewritten
            return [sized.slice for sized in self.splits[split]]
        return uncut(self.splits[split])

    def scan(self, slice_: Slice, columns: list[str]) -> Iterator[Documents]:
        """Yield all of a slice's documents, with at least these columns."""
        if self.rewrites:
            return self.rewrites.read_slice(slice_).batches()
        all_columns = self.read_options.columns(columns)
        return SourceDocuments(slice_, all_columns, self.save_dir.cuts).batches()
