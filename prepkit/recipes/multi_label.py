"""Classification with any number of classes a record. Its labels are floats, one for each class."""

import logging
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from msgspec.structs import replace

from prepkit.errors import InputError, RecordError, counted, suggest
from prepkit.kernels.columns import UNLABELLED, Array
from prepkit.recipes.annotation_tools import REJECTED, is_rejected
from prepkit.recipes.class_lists import (
    are_names,
    as_flag,
    class_names,
    find_separator,
    flags_by_name,
    items_in,
    vector_width,
)
from prepkit.recipes.classify import Classify, label_ids
from prepkit.recipes.encoded import Encoded, framed_inputs
from prepkit.recipes.label_scan import (
    classes_from_options,
    count_keys,
    declared_classes,
    distinct_labels,
    log_classes,
    texts_of,
)
from prepkit.recipes.labels import label_key, numbered_classes, numbering
from prepkit.recipes.list_cells import parse_cell
from prepkit.recipes.options import columns_present, only_column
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
from prepkit.sources.storage.files import natural_sort_key
from prepkit.store.column_info import ColumnInfo, Columns
from prepkit.store.manifest import TokenizerInfo
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.framing import SpecialTokenTemplate
from prepkit.tokenize.staged import StagedTokenizer

log = logging.getLogger("prepkit")

MAX_STORED_FLAGS = 256


class MultiLabelExample(NamedTuple):
    """A record's texts, and the flag of each class that it has. None: it is unlabelled."""

    texts: list[str]
    classes: dict[int, float] | None
    is_rejected: bool = False  # by its annotator, so it gives no row


def _usual_column(sample: list[Fields]) -> str:
    """Return the column `label` or `labels`, or else spaCy's `cats` or Prodigy's `accept`."""
    usual = ("label", "labels")
    of_tools = columns_present(sample, ("cats", "accept"))
    if of_tools and not columns_present(sample, usual):
        return of_tools[0]
    return only_column(usual, sample, "--label-column")


def _checked_flag(name: str, value: Any) -> float:
    flag = as_flag(value)
    if flag is None:
        raise RecordError(
            f"its flag for {name!r} is {value!r}, not from 0 to 1. If all are written so, convert "
            "them with --map"
        )
    return flag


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

    version: ClassVar = 2
    summary: ClassVar = ""
    chosen_by: ClassVar = "multi_label"
    reads_columns: ClassVar = False

    flag_columns: tuple[str, ...] = ()  # if each class has a column
    is_vector: bool = False  # if the label is a list with a flag for each class
    is_mapping: bool = False  # if the label maps classes to their flags
    name_columns: tuple[str, ...] = ()  # if several columns each name a class
    separator: str = ""  # what joins the classes in a cell, if not a comma, a semicolon or a bar

    def learn(self, data: SlicedData) -> FittedRecipe:
        sample = data.first_records(everywhere=True)
        column = self.label_column if "label_column" in data.options else _usual_column(sample)
        recipe = replace(self, labels=classes_from_options(data)).with_review_column(sample)
        if "," in column and not any(has_column(fields, column) for fields in sample):
            return FittedRecipe(recipe._for_columns(tuple(split_commas([column])), data, sample))
        require_column("--label-column", column, sample)
        return FittedRecipe(replace(recipe, label_column=column)._for_one_column(data, sample))

    def _for_columns(
        self, columns: tuple[str, ...], data: SlicedData, sample: list[Fields]
    ) -> Self:
        """Fit the recipe to several label columns, which hold either flags or classes' names."""
        for name in columns:
            require_column("--label-column", name, sample)
        values = [optional_value(fields, name) for fields in sample for name in columns]
        if are_names(values, self.labels):
            return replace(self, name_columns=columns)._with_classes(data, declared=())
        return replace(self, flag_columns=columns, labels=_renamed(columns, self.labels))

    def _for_one_column(self, data: SlicedData, sample: list[Fields]) -> Self:
        """Fit the recipe to a column of lists, of joined cells or of mappings."""
        if declared := declared_classes(data, self.label_column):
            return self._with_classes(data, declared)
        cells = (optional_value(fields, self.label_column) for fields in sample)
        values = [parse_cell(cell) for cell in cells if not is_null(cell)]
        if any(flags_by_name(value) is not None for value in values):
            return replace(self, is_mapping=True)._with_classes(data, declared=())
        recipe = self
        if not any(len(items_in(value)) > 1 for value in values):
            recipe = replace(self, separator=self._find_separator(data, values))
        lists = [items_in(value, recipe.separator) for value in values]
        if width := vector_width(lists, len(self.labels)):
            log.info(
                "Each list in %r is taken to hold a flag for each of %d classes.",
                self.label_column,
                width,
            )
            labels = _renamed(tuple(map(str, range(width))), self.labels)
            return replace(recipe, is_vector=True, labels=labels)
        return recipe._with_classes(data, declared=())

    def _find_separator(self, data: SlicedData, values: list[Any]) -> str:
        """Return what joins the classes, where none of a sample's `values` seems to have two."""
        column = self.label_column
        if self.labels:
            cells = {name for value in values for name in class_names(value)}
        else:
            counts = count_keys(data, [column], self._class_count, purpose="class counts")
            if any(int(count) > 1 for count in counts):
                return ""
            cells = set(count_keys(data, [column], self._class_names, purpose=self.separator))
        has_lists = any(isinstance(value, list) for value in values)
        if not has_lists and (separator := find_separator(cells, self.labels)):
            log.info("The classes in %r are taken to be joined by %s.", column, separator)
            return separator
        if self.labels or not cells:
            return ""
        problem = f"No record has two classes in {column!r}"
        if not has_lists:
            longest = max(sorted(cells), key=len)
            raise InputError(
                f"{problem}, whose cells are such as {longest[:60]!r}. If each record has one "
                "class, leave out --multi-label; otherwise name the classes with --labels."
            )
        log.warning("%s, so a model will not learn to give several.", problem)
        return ""

    def _with_classes(self, data: SlicedData, declared: tuple[str, ...]) -> Self:
        """Return the recipe with the classes of --labels, those `declared`, or all that occur."""
        labels = self.labels or declared
        if not labels:
            names = distinct_labels(
                data,
                self._label_columns,
                self._class_names,
                label_column=",".join(self._label_columns),
                purpose=self.separator,
            )
            labels = numbered_classes(names) or tuple(sorted(names, key=natural_sort_key))
            log_classes(labels)
        return replace(self, labels=labels, declared=numbering(labels, declared))

    @property
    def _label_columns(self) -> list[str]:
        return list(self.flag_columns or self.name_columns or [self.label_column])

    @property
    def roles(self) -> Roles:
        roles = [(name, "text") for name in self.text_columns]
        roles += [(name, "labels") for name in self._label_columns]
        if self.review_column:
            roles.append((self.review_column, "review"))
        return tuple(roles)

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
        may_be_soft = self.flag_columns or self.is_vector or self.is_mapping
        return len(self.labels) > MAX_STORED_FLAGS and not may_be_soft

    def _label_of(self, example: Any) -> object:
        if example.classes is None:
            return REJECTED if example.is_rejected else None
        return sorted((self.labels[index], flag) for index, flag in example.classes.items())

    def _class_names(self, fields: Fields) -> list[str]:
        values = (optional_value(fields, column) for column in self._label_columns)
        return [name for value in values for name in class_names(value, self.separator)]

    def _class_count(self, fields: Fields) -> list[str]:
        """Return how many classes a record has, as the one key of a scan."""
        return [str(len(self._class_names(fields)))]

    def _classes_from_vector(self, values: list[Any]) -> dict[int, float]:
        """Return the flags that are above 0, by class. `values` has one for each class."""
        if len(values) != len(self.labels):
            raise RecordError(
                f"it has {counted(len(values), 'flag')} for "
                f"{counted(len(self.labels), 'class', 'classes')}"
            )
        flags = map(_checked_flag, self.labels, values)
        return {index: flag for index, flag in enumerate(flags) if flag}

    def _classes_from_names(self, flags: dict[str, Any]) -> dict[int, float]:
        """Return the flags that are above 0, by class. `flags` has them by name."""
        class_of = label_ids(self.labels, self.declared or ())
        classes = {}
        for name, value in flags.items():
            flag = value if value == 1.0 else _checked_flag(name, value)
            if not flag:
                continue
            index = class_of.get(name)
            if index is None:
                raise RecordError(f"its label {name!r} is unknown. {suggest(name, self.labels)}")
            classes[index] = float(flag)
        return classes

    def _classes(self, fields: Fields) -> dict[int, float] | None:
        """Return the flag of each class that a record has, or None if it is unlabelled."""
        values = [optional_value(fields, name) for name in self._label_columns]
        if self.flag_columns:
            is_unlabelled = all(label_key(value) in (None, "-1") for value in values)
            return None if is_unlabelled else self._classes_from_vector(values)
        if all(map(is_null, values)):
            return None
        if self.is_vector:
            return self._classes_from_vector(items_in(values[0], self.separator))
        flags = flags_by_name(values[0])
        if flags is None:
            flags = dict.fromkeys(self._class_names(fields), 1.0)
        elif not self.is_mapping:
            raise RecordError(f"its {self.label_column!r} is a mapping, and the first ones are not")
        return self._classes_from_names(flags)

    def read(self, fields: Fields) -> Any:
        texts = texts_of(fields, self.text_columns)
        if not texts:
            return None
        if is_rejected(fields, self.review_column or ""):
            return MultiLabelExample(texts, None, is_rejected=True)
        return MultiLabelExample(texts, self._classes(fields))

    def encode_accepted(self, examples: Sequence[Any], encoder: Encoder) -> Encoded:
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
