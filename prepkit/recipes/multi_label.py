"""Classification with any number of classes a record. Its labels are floats, one for each class."""

import logging
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
from msgspec.structs import replace

from prepkit.errors import InputError, RecordError, counted, suggest
from prepkit.kernels.columns import UNLABELLED, Array
from prepkit.recipes.classify import Classify, label_ids
from prepkit.recipes.encoded import Encoded, framed_inputs
from prepkit.recipes.label_scan import (
    classes_from_options,
    declared_classes,
    distinct_labels,
    log_classes,
    texts_of,
)
from prepkit.recipes.labels import as_number, label_key, numbered_classes, numbering, several_labels
from prepkit.recipes.options import only_column
from prepkit.recipes.reader import FittedRecipe
from prepkit.sources.fields.lookup import (
    has_column,
    is_null,
    optional_value,
    require_column,
    split_commas,
)
from prepkit.sources.fields.usage import Roles
from prepkit.sources.records import Fields
from prepkit.sources.sampling import SlicedData
from prepkit.sources.storage.files import natural
from prepkit.store.manifest import ColumnInfo, Columns, TokenizerInfo
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.framing import SpecialTokenTemplate
from prepkit.tokenize.staged import StagedTokenizer

log = logging.getLogger("prepkit")

MAX_STORED_FLAGS = 256
_FLAG_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


class MultiLabelExample(NamedTuple):
    """A record's texts, and the flag of each class that it has. None: it is unlabelled."""

    texts: list[str]
    classes: dict[int, float] | None


def _items_in(value: Any) -> list[Any]:
    """Return the items of a list, of a cell that joins several, or of a single value."""
    if isinstance(value, str):
        return several_labels(value.strip())
    if isinstance(value, list):
        return value
    return [] if is_null(value) else [value]


def _class_names(column: str, fields: Fields) -> list[str]:
    names = map(label_key, _items_in(optional_value(fields, column)))
    return [name for name in names if name]


def _as_flag(value: Any) -> float | None:
    """Return a class's 0 or 1, or a soft label between them. None: the value is neither."""
    key = (label_key(value) or "").casefold()
    number = _FLAG_WORDS.get(key, as_number(key, "."))
    return number if number is not None and 0 <= number <= 1 else None


def _vector_width(lists: list[list[Any]], class_count: int) -> int:
    """Return the lists' length if each holds a flag for every class, and else 0."""
    widths = set(map(len, lists))
    if len(widths) != 1 or any(_as_flag(item) is None for items in lists for item in items):
        return 0
    # [0, 1] may also name the classes 0 and 1, unless --labels says that there are only two.
    if class_count != 2 and all(sorted(map(str, items)) == ["0", "1"] for items in lists):
        return 0
    width = widths.pop()
    return width if width >= 2 else 0


def _renamed(classes: tuple[str, ...], names: tuple[str, ...]) -> tuple[str, ...]:
    """Return the `names` of --labels, if there are any, in the place of the data's `classes`."""
    if names and len(names) != len(classes):
        raise InputError(
            f"--labels names {counted(len(names), 'class', 'classes')}, and the data has "
            f"{len(classes)}."
        )
    return names or classes


class MultiLabel(Classify, frozen=True, kw_only=True, tag="multi_label"):
    """The `classify` recipe with --multi-label."""

    summary: ClassVar = ""
    chosen_by: ClassVar = "multi_label"

    flag_columns: tuple[str, ...] = ()  # if each class has a column
    is_vector: bool = False  # if the label is a list with a flag for each class

    def learn(self, data: SlicedData) -> FittedRecipe:
        sample = data.first_records(everywhere=True)
        labels = classes_from_options(data)
        column = self.label_column
        if "label_column" not in data.options:
            column = only_column(("label", "labels"), sample, "--label-column")
        if "," in column and not any(has_column(fields, column) for fields in sample):
            columns = tuple(split_commas([column]))
            for name in columns:
                require_column("--label-column", name, sample)
            return FittedRecipe(
                replace(self, flag_columns=columns, labels=_renamed(columns, labels))
            )
        require_column("--label-column", column, sample)
        recipe = replace(self, label_column=column)
        declared = declared_classes(data, column)
        values = [optional_value(fields, column) for fields in sample]
        lists = [_items_in(value) for value in values if not is_null(value)]
        if not declared and (width := _vector_width(lists, len(labels))):
            log.info(
                "Each list in %r is taken to hold a flag for each of %d classes.", column, width
            )
            labels = _renamed(tuple(map(str, range(width))), labels)
            return FittedRecipe(replace(recipe, is_vector=True, labels=labels))
        if not (labels or declared):
            columns_read = [*self.text_columns, column]
            names = distinct_labels(data, columns_read, partial(_class_names, column))
            labels = numbered_classes(names) or tuple(sorted(names, key=natural))
            log_classes(labels)
        labels = labels or declared
        return FittedRecipe(replace(recipe, labels=labels, declared=numbering(labels, declared)))

    @property
    def roles(self) -> Roles:
        labels = ((name, "labels") for name in self.flag_columns or [self.label_column])
        return *((name, "text") for name in self.text_columns), *labels

    @property
    def class_columns(self) -> list[str]:
        return list(dict.fromkeys([self.label_column, "labels"]))

    def frame(self, staged: StagedTokenizer) -> SpecialTokenTemplate | None:
        return staged.pair if len(self.text_columns) == 2 else staged.single

    def columns(self, tokenizer: TokenizerInfo) -> Columns:
        classes = len(self.labels) if self._stores_classes else 0
        return framed_inputs(tokenizer) | {"labels": ColumnInfo("class_flags", classes=classes)}

    @property
    def _stores_classes(self) -> bool:
        """Whether a row stores only the classes that it has, and not a flag for each."""
        return len(self.labels) > MAX_STORED_FLAGS and not (self.flag_columns or self.is_vector)

    def _label_of(self, example: Any) -> object:
        if example.classes is None:
            return None
        return sorted((self.labels[index], flag) for index, flag in example.classes.items())

    def _classes_from_flags(self, values: list[Any]) -> dict[int, float]:
        """Return the flags that are above 0, by class. `values` has one for each class."""
        flags = list(map(_as_flag, values))
        if len(flags) != len(self.labels):
            raise RecordError(
                f"it has {counted(len(flags), 'flag')} for "
                f"{counted(len(self.labels), 'class', 'classes')}"
            )
        if None in flags:
            index = flags.index(None)
            raise RecordError(
                f"its flag for {self.labels[index]!r} is {values[index]!r}, not from 0 to 1"
            )
        return {index: flag for index, flag in enumerate(flags) if flag}

    def _classes(self, fields: Fields) -> dict[int, float] | None:
        """Return the flag of each class that a record has, or None if it is unlabelled."""
        if self.flag_columns:
            values = [optional_value(fields, name) for name in self.flag_columns]
            is_unlabelled = all(label_key(value) in (None, "-1") for value in values)
            return None if is_unlabelled else self._classes_from_flags(values)
        value = optional_value(fields, self.label_column)
        if is_null(value):
            return None
        if self.is_vector:
            return self._classes_from_flags(_items_in(value))
        class_of = label_ids(self.labels, self.declared or ())
        classes = {}
        for name in _class_names(self.label_column, fields):
            index = class_of.get(name)
            if index is None:
                raise RecordError(f"its label {name!r} is unknown. {suggest(name, self.labels)}")
            classes[index] = 1.0
        return classes

    def read(self, fields: Fields) -> Any:
        texts = texts_of(fields, self.text_columns)
        return MultiLabelExample(texts, self._classes(fields)) if texts else None

    def read_columns(self, records: list[Fields]) -> None:
        return None

    def encode(self, examples: list[Any], encoder: Encoder) -> Encoded:
        sides = [
            [example.texts[side] for example in examples] for side in range(len(self.text_columns))
        ]
        result = self.framed_rows(sides, encoder)
        for origin in result.origins:
            classes = examples[origin].classes
            if classes is None:
                encoder.tally.counts["unlabelled_rows"] += 1
            else:
                names = (self.labels[index] for index, flag in classes.items() if flag >= 0.5)
                encoder.tally.labels.update(names)
            result.cells["labels"].append(self._stored_labels(classes))
        return result

    def _stored_labels(self, classes: dict[int, float] | None) -> Array:
        if self._stores_classes:
            return np.array([UNLABELLED] if classes is None else sorted(classes), np.int32)
        if classes is None:
            return np.full(len(self.labels), np.nan, np.float32)
        flags = np.zeros(len(self.labels), np.float32)
        flags[list(classes)] = list(classes.values())
        return flags
