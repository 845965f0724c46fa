"""Classification with any number of classes a record. Its labels are floats, one for each class."""

import logging
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
from msgspec.structs import replace

from prepkit.errors import InputError, RecordError, suggest
from prepkit.kernels.columns import UNLABELLED, Array
from prepkit.recipes.classify import Classify, label_ids
from prepkit.recipes.encoded import Encoded, framed_inputs
from prepkit.recipes.label_scan import classes_found, declared_classes, given_classes, texts_of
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
_FLAGS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


class Example(NamedTuple):
    texts: list[str]
    classes: dict[int, float] | None  # those that it has, each with its flag


def _items(value: Any) -> list[Any]:
    if isinstance(value, str):
        return several_labels(value.strip())
    return value if isinstance(value, list) else [] if is_null(value) else [value]


def _names(column: str, fields: Fields) -> list[str]:
    return [key for item in _items(optional_value(fields, column)) if (key := label_key(item))]


def _share(value: Any) -> float | None:
    """A class's 0 or 1, or a soft label between them."""
    key = (label_key(value) or "").casefold()
    number = _FLAGS.get(key, as_number(key, "."))
    return number if number is not None and 0 <= number <= 1 else None


def _vector_width(lists: list[list[Any]], classes: int) -> int:
    """The length of lists that hold a flag for each class. A list of numbers repeats none."""
    widths = set(map(len, lists))
    if len(widths) != 1 or any(_share(item) is None for items in lists for item in items):
        return 0
    is_numbers = all(sorted(map(str, items)) == ["0", "1"] for items in lists) and classes != 2
    return 0 if is_numbers or (width := widths.pop()) < 2 else width


class MultiLabel(Classify, frozen=True, kw_only=True, tag="multi_label"):
    summary: ClassVar = ""  # it is classify's --multi-label
    chosen_by: ClassVar = "multi_label"

    flag_columns: tuple[str, ...] = ()  # if each class has a column
    is_vector: bool = False  # if the label is a list with a flag for each class

    def learn(self, data: SlicedData) -> FittedRecipe:
        sample, given = data.first_records(everywhere=True), given_classes(data)
        column = self.label_column
        if "label_column" not in data.options:
            column = only_column(("label", "labels"), sample, "--label-column")
        if "," in column and not any(has_column(fields, column) for fields in sample):
            columns = tuple(split_commas([column]))
            for name in columns:
                require_column("--label-column", name, sample)
            return FittedRecipe(
                replace(self, flag_columns=columns, labels=self._named(given, columns))
            )
        require_column("--label-column", column, sample)
        recipe, declared = replace(self, label_column=column), declared_classes(data, column)
        lists = [_items(v) for fields in sample if not is_null(v := optional_value(fields, column))]
        if not declared and (width := _vector_width(lists, len(given))):
            log.info(
                "Each list in %r is taken to hold a flag for each of %d classes.", column, width
            )
            names = self._named(given, tuple(map(str, range(width))))
            return FittedRecipe(replace(recipe, is_vector=True, labels=names))
        if not (given or declared):
            found = classes_found(data, [*self.text_columns, column], partial(_names, column))
            given = numbered_classes(found) or tuple(sorted(found, key=natural))
            log.info("Labels: %s", ", ".join(f"{i} = {name}" for i, name in enumerate(given[:20])))
        labels = given or declared
        return FittedRecipe(replace(recipe, labels=labels, declared=numbering(labels, declared)))

    @staticmethod
    def _named(given: tuple[str, ...], own: tuple[str, ...]) -> tuple[str, ...]:
        if given and len(given) != len(own):
            raise InputError(f"--labels names {len(given)} classes, and the data has {len(own)}.")
        return given or own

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
        return sorted((self.labels[index], share) for index, share in example.classes.items())

    def _vector(self, values: list[Any]) -> dict[int, float]:
        shares = list(map(_share, values))
        if len(shares) != len(self.labels):
            raise RecordError(f"it has {len(shares)} flags for {len(self.labels)} classes")
        if None in shares:
            at = shares.index(None)
            raise RecordError(
                f"its flag for {self.labels[at]!r} is {values[at]!r}, not from 0 to 1"
            )
        return {index: share for index, share in enumerate(shares) if share}

    def _classes(self, fields: Fields) -> dict[int, float] | None:
        if self.flag_columns:
            values = [optional_value(fields, name) for name in self.flag_columns]
            is_unlabelled = all(label_key(value) in (None, "-1") for value in values)
            return None if is_unlabelled else self._vector(values)
        if is_null(value := optional_value(fields, self.label_column)):
            return None
        if self.is_vector:
            return self._vector(_items(value))
        ids = label_ids(self.labels, self.declared or ())
        classes = {}
        for key in _names(self.label_column, fields):
            if (index := ids.get(key)) is None:
                raise RecordError(f"its label {key!r} is unknown. {suggest(key, self.labels)}")
            classes[index] = 1.0
        return classes

    def read(self, fields: Fields) -> Any:
        texts = texts_of(fields, self.text_columns)
        return Example(texts, self._classes(fields)) if texts else None

    def read_columns(self, records: list[Fields]) -> None:
        return None

    def encode(self, examples: list[Any], encoder: Encoder) -> Encoded:
        sides = [[e.texts[side] for e in examples] for side in range(len(self.text_columns))]
        result, tally = self.framed_rows(sides, encoder), encoder.tally
        for classes in (examples[index].classes for index in result.origins):
            tally.counts["unlabelled_rows"] += classes is None
            tally.labels.update(
                self.labels[at] for at, flag in (classes or {}).items() if flag >= 0.5
            )
            result.cells["labels"].append(self._stored(classes))
        return result

    def _stored(self, classes: dict[int, float] | None) -> Array:
        if self._stores_classes:
            return np.array([UNLABELLED] if classes is None else sorted(classes), np.int32)
        flags = np.full(len(self.labels), np.nan if classes is None else 0, np.float32)
        flags[list(classes or {})] = list((classes or {}).values())
        return flags
