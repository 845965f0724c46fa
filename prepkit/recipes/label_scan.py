"""One mapping of labels for all of a dataset's parts and splits: declared, given, or read."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import msgspec
from msgspec import UNSET, Struct

from prepkit.errors import InputError, RecordError, suggest
from prepkit.recipes.labels import (
    AS_WRITTEN,
    MAX_CLASSES,
    AmbiguousLabel,
    DecimalMark,
    Settings,
    judge_labels,
    label_key,
)
from prepkit.sources.documents import bad_record
from prepkit.sources.fields.lookup import (
    has_column,
    names_in,
    optional_value,
    require_column,
    split_commas,
    text_of,
)
from prepkit.sources.formats.tables import class_names
from prepkit.sources.records import Fields, Record, Slice
from prepkit.sources.sampling import SlicedData
from prepkit.store.commit import read_json, write_json
from prepkit.store.keys import key_of
from prepkit.store.waiting import still_working

log = logging.getLogger("prepkit")

MAX_SCANNED_BYTES = 2 << 30
_SCAN_VERSION = 3
_REGRESSIONS: dict[str, DecimalMark | msgspec.UnsetType] = {
    "regression": UNSET,
    "decimal-comma": ",",
    "decimal-point": ".",
}


class Scan(Struct):
    """A slice's distinct labels (a sample, past the limit) and the columns that it has."""

    keys: dict[str, int] = {}  # with how often each occurs
    columns: set[str] = set()
    has_labels: bool = False


def texts_of(fields: Fields, columns: tuple[str, ...]) -> list[str] | None:
    """None if one is null or all are blank. QQP has pairs with one empty side, which stay."""
    texts = [text_of(fields, column) for column in columns]
    present = [text for text in texts if text is not None]
    return present if len(present) == len(texts) and any(map(str.strip, present)) else None


@dataclass(frozen=True)
class _Scanner:
    data: SlicedData
    text_columns: tuple[str, ...]
    label_column: str
    keys_of: Callable[[Fields], list[str]] | None = None  # for records with several labels

    def _visit(
        self, slice_: Slice, note: Callable[[Fields], object]
    ) -> Iterator[tuple[Record, object]]:
        """Yield each good document's record, with what `note` made of its fields."""
        for documents in self.data.scan(slice_, [*self.text_columns, self.label_column]):
            for record, content in zip(documents.records, documents.contents, strict=True):
                try:
                    if isinstance(content, RecordError):
                        raise content
                    if isinstance(content, dict):
                        yield record, note(content)
                except RecordError as error:
                    bad_record(record, error, skip_bad=self.data.read_options.skip_bad)

    def key(self, fields: Fields) -> str | None:
        return label_key(optional_value(fields, self.label_column))

    def scan(self, slice_: Slice) -> Scan:
        columns = [*self.text_columns, self.label_column]
        rewrites = self.data.rewrites and self.data.rewrites.key
        skip_bad = self.data.read_options.skip_bad
        kind = self.keys_of and self.data.options["recipe"]
        content = slice_.identity(), slice_.change_times()
        name = key_of("labels", _SCAN_VERSION, content, columns, rewrites, skip_bad, kind)
        cached = self.data.save_dir.scans / f"{name[:32]}.json"
        if not self.data.options.get("rebuild") and (earlier := read_json(cached, Scan)):
            return earlier
        scan = Scan()

        def count(key: str) -> None:
            if key in scan.keys or len(scan.keys) <= MAX_CLASSES:
                scan.keys[key] = scan.keys.get(key, 0) + 1

        def note(fields: Fields) -> None:
            if self.keys_of:
                for own in self.keys_of(fields):
                    count(own)
                return
            if texts_of(fields, self.text_columns) is None:
                return
            if not scan.has_labels:
                scan.has_labels = has_column(fields, self.label_column)
                if len(scan.columns) < 100:
                    scan.columns.update(names_in(fields))
            if (key := self.key(fields)) is not None:
                count(key)

        for _ in self._visit(slice_, note):
            pass
        write_json(cached, scan)
        return scan

    def find(self, key: str, slice_: Slice) -> str:
        """Where a label first occurs."""
        found = (record for record, label in self._visit(slice_, self.key) if label == key)
        record = next(found, None)
        return record.origin.describe(record.number) if record else slice_.pieces[0].file.path


def _scans(scanner: _Scanner) -> list[dict[Slice, Scan]]:
    """Scan every slice for its labels. Return one dict for each split."""
    splits = scanner.data.splits.values()
    if sum(weight for slices in splits for _, weight in slices) > MAX_SCANNED_BYTES:
        raise InputError(
            f"The data is over {MAX_SCANNED_BYTES >> 30} GB, too much to read here for its labels. "
            "Give them: --labels A,B,C or --labels regression."
        )
    with still_working("reading the labels"):
        return [
            {slice_: scanner.scan(slice_) for slice_ in scanner.data.scanned_slices(split)}
            for split in scanner.data.splits
        ]


def _by_reading(scanner: _Scanner, as_written: bool) -> Settings:
    slices = _scans(scanner)
    scans = {slice_: scan for split in slices for slice_, scan in split.items()}
    columns = sorted({column for scan in scans.values() for column in scan.columns})
    if not columns:
        raise InputError(
            f"{next(iter(scans)).pieces[0].file.path}: the data has no record with text in "
            f"{' and '.join(map(repr, scanner.text_columns))}."
        )
    if not any(scan.has_labels for scan in scans.values()):
        raise InputError(
            f"The data has no column {scanner.label_column!r}. "
            f"{suggest(scanner.label_column, columns)} Name yours with --label-column."
        )
    counts = [Counter[str]() for _ in slices]
    for split, count in zip(slices, counts, strict=True):
        for slice_ in split:
            count.update(scans[slice_].keys)
    found = judge_labels(scanner.label_column, counts, as_written)
    if isinstance(found, AmbiguousLabel):
        holder = next(slice_ for slice_, scan in scans.items() if found.key in scan.keys)
        raise InputError(f"{scanner.find(found.key, holder)}: {found.question}")
    return found


def declared_classes(data: SlicedData, column: str) -> tuple[str, ...]:
    """What the files say that a column's numbers stand for. A --map may mean others by them."""
    firsts = [] if data.rewrites else [files[0] for files in data.files.values() if files]
    return tuple(next(filter(None, (class_names(file, column) for file in firsts)), ()))


def given_classes(data: SlicedData) -> tuple[str, ...]:
    given = split_commas(data.options.get("labels"))
    return tuple(dict.fromkeys(label_key(name) or name for name in given))


def classes_found(
    data: SlicedData, columns: list[str], keys_of: Callable[[Fields], list[str]]
) -> list[str]:
    """The distinct labels of records that have several. The last of `columns` holds them."""
    scanner = _Scanner(data, tuple(columns[:-1]), columns[-1], keys_of)
    scans = {slice_: scan for split in _scans(scanner) for slice_, scan in split.items()}
    keys = {key for scan in scans.values() for key in scan.keys}
    if not 0 < len(keys) <= MAX_CLASSES:
        raise InputError(
            f"{next(iter(scans)).pieces[0].file.path}: {columns[-1]!r} has "
            f"{f'over {MAX_CLASSES:,}' if keys else 'no'} labels. Check the data and "
            "--label-column, or give the classes with --labels."
        )
    return sorted(keys)


def _as_stated(data: SlicedData, column: str) -> Settings | None:
    """The labels that --labels or the files' schema gives."""
    given = given_classes(data)
    if len(given) == 1 and given[0] in _REGRESSIONS:
        return {"decimal_mark": _REGRESSIONS[given[0]]}
    given = () if given == (AS_WRITTEN,) else given
    if not (declared := declared_classes(data, column)):
        return {"labels": given} if given else None
    if given and given != declared and set(given).isdisjoint(declared):
        raise InputError(
            f"The files declare the classes {', '.join(declared)}, and --labels names none of them."
        )
    is_reordered = given and given != declared
    return {
        "labels": given or declared,
        "by_index": True,
        "declared": declared if is_reordered else UNSET,
    }


def find_labels(data: SlicedData, text_columns: tuple[str, ...], label_column: str) -> Settings:
    """The classes: from the files' schema, from --labels, or by reading."""
    scanner, stated = _Scanner(data, text_columns, label_column), _as_stated(data, label_column)
    # Before a scan, which would take the first fault of many for that of one record.
    for files in data.files.values():
        data.peek(files, lambda fields: (texts_of(fields, text_columns), scanner.key(fields)))
    if stated is None:
        return _by_reading(scanner, given_classes(data) == (AS_WRITTEN,))
    if "label_column" in data.options:
        require_column("--label-column", label_column, data.first_records(everywhere=True))
    return stated
