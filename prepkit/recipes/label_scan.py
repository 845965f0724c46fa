"""One mapping of labels for all of a dataset's parts and splits: declared, given, or read."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec import UNSET, Struct

from prepkit.errors import InputError, RecordError, suggest
from prepkit.recipes.labels import (
    AS_WRITTEN,
    MAX_CLASSES,
    AmbiguousLabel,
    DecimalMark,
    Settings,
    interpret_labels,
    label_key,
)
from prepkit.sources.documents import Documents, bad_record
from prepkit.sources.fields.columns import FieldColumns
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
_SCAN_VERSION = 4
_REGRESSIONS: dict[str, DecimalMark | msgspec.UnsetType] = {
    "regression": UNSET,
    "decimal-comma": ",",
    "decimal-point": ".",
}
_MAX_COLUMN_NAMES = 100
_MAX_SHOWN_CLASSES = 20


class SliceLabels(Struct):
    """A slice's distinct labels (a sample, past the limit) and the columns that it has."""

    keys: dict[str, int] = {}  # with how often each occurs
    columns: set[str] = set()
    has_labels: bool = False

    def count(self, key: str, times: int = 1) -> None:
        if key in self.keys or len(self.keys) <= MAX_CLASSES:
            self.keys[key] = self.keys.get(key, 0) + times


def texts_of(fields: Fields, columns: tuple[str, ...]) -> list[str] | None:
    """Return a record's texts, or None if one is null or all are blank.

    QQP has pairs with one empty side, which stay.
    """
    values = [text_of(fields, column) for column in columns]
    texts = [text for text in values if text is not None]
    return texts if len(texts) == len(values) and any(map(str.strip, texts)) else None


def text_sides(columns: FieldColumns, names: tuple[str, ...]) -> list[list[str]] | None:
    """Return a batch's text columns, if `texts_of` would find texts in every record."""
    sides = [texts for name in names if (texts := columns.of_types(name, str))]
    if len(sides) < len(names) or not all(sides[0]) or any(map(str.isspace, sides[0])):
        return None
    return sides


def label_cells(columns: FieldColumns, name: str) -> list[Any] | None:
    """Return a batch's column of labels, if cells that are equal are sure to be one label."""
    # Neither bool nor float may stand beside int, as a set would take True and 1.0 for 1.
    return columns.of_types(name, str, int, type(None)) or columns.of_types(name, float)


def can_scan(data: SlicedData) -> bool:
    """Return whether a dataset is small enough to be read whole while the run is planned."""
    return sum(size for slices in data.splits.values() for _, size in slices) <= MAX_SCANNED_BYTES


@dataclass(frozen=True)
class _LabelScanner:
    """Reads a dataset for its labels. Each slice's result is cached."""

    data: SlicedData
    text_columns: tuple[str, ...]
    label_column: str
    keys_of: Callable[[Fields], list[str]] | None = None  # for records with several labels
    purpose: object = None  # all that decides what `keys_of` returns, for the cache's key

    def _batches(self, slice_: Slice) -> Iterator[Documents]:
        return self.data.scan(slice_, [*self.text_columns, self.label_column])

    def _map_records(
        self, batches: Iterable[Documents], function: Callable[[Fields], object]
    ) -> Iterator[tuple[Record, object]]:
        """Yield each good document's record, with what `function` returns for its fields."""
        for documents in batches:
            for record, content in zip(documents.records, documents.contents, strict=True):
                try:
                    if isinstance(content, RecordError):
                        raise content
                    if isinstance(content, dict):
                        yield record, function(content)
                except RecordError as error:
                    bad_record(record, error, skip_bad=self.data.read_options.skip_bad)

    def label_of(self, fields: Fields) -> str | None:
        return label_key(optional_value(fields, self.label_column))

    def _cache_path(self, slice_: Slice) -> Path:
        columns = [*self.text_columns, self.label_column]
        rewrites = self.data.rewrites.key if self.data.rewrites else None
        skip_bad = self.data.read_options.skip_bad
        recipe = self.data.options["recipe"] if self.keys_of else None
        content = slice_.identity(), slice_.change_times()
        key = key_of(
            "labels", _SCAN_VERSION, content, columns, rewrites, skip_bad, recipe, self.purpose
        )
        return self.data.save_dir.scans / f"{key[:32]}.json"

    def _add_record(self, labels: SliceLabels, fields: Fields) -> None:
        if self.keys_of:
            for name in self.keys_of(fields):
                labels.count(name)
            return
        if texts_of(fields, self.text_columns) is None:
            return
        if not labels.has_labels:
            labels.has_labels = has_column(fields, self.label_column)
            if len(labels.columns) < _MAX_COLUMN_NAMES:
                labels.columns.update(names_in(fields))
        key = self.label_of(fields)
        if key is not None:
            labels.count(key)

    def _add_by_column(self, labels: SliceLabels, documents: Documents) -> bool:
        """Count a batch's labels at once if its records allow it, and return whether they did."""
        columns = None if self.keys_of else documents.columns()
        cells = label_cells(columns, self.label_column) if columns else None
        if not (columns and cells and text_sides(columns, self.text_columns)):
            return False
        labels.has_labels = True
        labels.columns.update(columns)
        for cell, times in Counter(cells).items():
            key = label_key(cell)
            if key is not None:
                labels.count(key, times)
        return True

    def _scan_slice(self, slice_: Slice) -> SliceLabels:
        cache_path = self._cache_path(slice_)
        if not self.data.options.get("rebuild") and (cached := read_json(cache_path, SliceLabels)):
            return cached
        labels = SliceLabels()
        for documents in self._batches(slice_):
            if not self._add_by_column(labels, documents):
                for _ in self._map_records([documents], partial(self._add_record, labels)):
                    pass
        write_json(cache_path, labels)
        return labels

    def scan(self) -> list[dict[Slice, SliceLabels]]:
        """Scan every slice for its labels. Return one dict for each split."""
        if not can_scan(self.data):
            raise InputError(
                f"The data is over {MAX_SCANNED_BYTES >> 30} GB, too much to read here for its "
                "labels. Give them: --labels A,B,C or --labels regression."
            )
        with still_working("reading the labels"):
            return [
                {slice_: self._scan_slice(slice_) for slice_ in self.data.scanned_slices(split)}
                for split in self.data.splits
            ]

    def first_occurrence(self, key: str, slice_: Slice) -> str:
        """Return the file and the line where a label first occurs in a slice."""
        for record, label in self._map_records(self._batches(slice_), self.label_of):
            if label == key:
                return record.origin.describe(record.number)
        return slice_.pieces[0].file.path


def _added_up(scans: Iterable[SliceLabels]) -> Counter[str]:
    counts = Counter[str]()
    for scan in scans:
        counts.update(scan.keys)
    return counts


def _settings_from_scan(scanner: _LabelScanner, *, as_written: bool) -> Settings:
    splits = scanner.scan()
    scans = {slice_: scan for split in splits for slice_, scan in split.items()}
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
    counts = [_added_up(split.values()) for split in splits]
    result = interpret_labels(scanner.label_column, counts, as_written)
    if isinstance(result, AmbiguousLabel):
        slice_ = next(slice_ for slice_, scan in scans.items() if result.key in scan.keys)
        raise InputError(f"{scanner.first_occurrence(result.key, slice_)}: {result.question}")
    return result


def declared_classes(data: SlicedData, column: str) -> tuple[str, ...]:
    """Return the classes that the files' schema gives to a column's numbers."""
    if data.rewrites:  # a --map function may mean other classes by them
        return ()
    for files in data.files.values():
        if files and (names := class_names(files[0], column)):
            return tuple(names)
    return ()


def classes_from_options(data: SlicedData) -> tuple[str, ...]:
    """Return the classes that --labels names."""
    names = split_commas(data.options.get("labels"))
    return tuple(dict.fromkeys(label_key(name) or name for name in names))


def log_classes(names: tuple[str, ...]) -> None:
    shown = (f"{index} = {name}" for index, name in enumerate(names[:_MAX_SHOWN_CLASSES]))
    log.info("Labels: %s", ", ".join(shown))


def count_keys(
    data: SlicedData, columns: list[str], keys_of: Callable[[Fields], list[str]], purpose: object
) -> Counter[str]:
    """Read these columns of all records, and count the keys that `keys_of` returns for them.

    The counts are cached, so `purpose` must hold all that decides what `keys_of` returns.
    """
    scanner = _LabelScanner(data, tuple(columns[:-1]), columns[-1], keys_of, purpose)
    return _added_up(scan for split in scanner.scan() for scan in split.values())


def distinct_labels(
    data: SlicedData,
    columns: list[str],
    keys_of: Callable[[Fields], list[str]],
    *,
    label_column: str,
    purpose: object,
) -> list[str]:
    """Return the sorted keys of `count_keys`, or refuse if there are none or too many."""
    keys = count_keys(data, columns, keys_of, purpose)
    if not 0 < len(keys) <= MAX_CLASSES:
        first_file = next(iter(data.files.values()))[0]
        raise InputError(
            f"{first_file.path}: {label_column!r} has "
            f"{f'over {MAX_CLASSES:,}' if keys else 'no'} labels. Check the data and "
            "--label-column, or give the classes with --labels."
        )
    return sorted(keys)


def _stated_settings(data: SlicedData, column: str) -> Settings | None:
    """Return the recipe's settings if --labels or the files' schema gives the labels."""
    labels = classes_from_options(data)
    if len(labels) == 1 and labels[0] in _REGRESSIONS:
        return {"decimal_mark": _REGRESSIONS[labels[0]]}
    if labels == (AS_WRITTEN,):
        labels = ()
    declared = declared_classes(data, column)
    if not declared:
        return {"labels": labels} if labels else None
    if labels and set(labels).isdisjoint(declared):
        raise InputError(
            f"The files declare the classes {', '.join(declared)}, and --labels names none of them."
        )
    is_reordered = labels and labels != declared
    return {
        "labels": labels or declared,
        "by_index": True,
        "declared": declared if is_reordered else UNSET,
    }


def find_labels(data: SlicedData, text_columns: tuple[str, ...], label_column: str) -> Settings:
    """Return `classify`'s settings for its labels: from the schema, --labels or a scan."""
    scanner = _LabelScanner(data, text_columns, label_column)
    stated = _stated_settings(data, label_column)
    # Before a scan, which would take the first fault of many for that of one record.
    for files in data.files.values():
        data.peek(files, lambda fields: (texts_of(fields, text_columns), scanner.label_of(fields)))
    if stated is None:
        return _settings_from_scan(scanner, as_written=classes_from_options(data) == (AS_WRITTEN,))
    if "label_column" in data.options:
        require_column("--label-column", label_column, data.first_records(everywhere=True))
    return stated
