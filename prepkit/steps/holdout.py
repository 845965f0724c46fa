"""--validation-fraction and --fold: a split that shares no prompt or passage with the other.

A document's side follows from a hash of its content, so it holds in any file, order or form.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, ClassVar, Self

import numpy as np
from msgspec import field
from msgspec.structs import replace

from prepkit.declarations import Option
from prepkit.errors import InputError, RecordError
from prepkit.kernels.columns import Array
from prepkit.sources.documents import MALFORMED, Documents
from prepkit.sources.fields.lookup import is_null, optional_value, require_column
from prepkit.sources.fields.usage import Roles
from prepkit.sources.records import Slice
from prepkit.sources.sampling import SAMPLED_RECORDS
from prepkit.steps.base import OTHER_SPLIT, Condition, Measure, MeasureBatch, Options, Role
from prepkit.steps.context import StepContext
from prepkit.steps.holdout_keys import GroupingTexts, common_keys, key_of_text, keys_of, moved_keys
from prepkit.store.column_files import ColumnFile, Notes, new_column_file
from prepkit.store.digest import digest
from prepkit.store.keys import key_of
from prepkit.store.manifest import BUILD_VERSION, Description
from prepkit.store.waiting import still_working

FRACTION = "validation_fraction"
FOLD = "fold"
MAX_FOLDS = 1000
MAX_SCANNED_BYTES = 2 << 30
_SAMPLED_FOR_TEMPLATES = 2000
_LINK = np.dtype([("first", "<u8"), ("other", "<u8")])  # a record's first key, and one of its keys


@lru_cache(maxsize=4)
def _unpacked_keys(packed: bytes) -> frozenset[int]:
    return frozenset(np.frombuffer(packed, "<u8").tolist())


def _parse_fold(written: str) -> tuple[int, int]:
    """Return the K and N of --fold K/N, or raise InputError."""
    if match := re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", written, re.ASCII):
        number, folds = map(int, match.groups())
        if 1 <= number <= folds and 2 <= folds <= MAX_FOLDS:
            return number, folds
    raise InputError(
        f"--fold takes K/N, such as 2/5, with K from 1 to N and N from 2 to {MAX_FOLDS:,}; "
        f"not {written!r}."
    )


def _first_documents(
    documents: Documents, context: StepContext
) -> Iterator[tuple[int, GroupingTexts]]:
    """Yield the index and texts of each record's first good document, which decides its side."""
    last_position = -1
    for index, fields in enumerate(documents.contents):
        if isinstance(fields, dict) and documents.positions[index] != last_position:
            with suppress(RecordError):  # it is reported when it is read
                if parts := context.parts_of(fields):
                    last_position = documents.positions[index]
                    yield index, GroupingTexts.of(parts)


def _links(slice_: Slice, common: tuple[int, ...], context: StepContext) -> Array:
    """Return a slice's links: each record's first key with each of its keys. They are cached."""
    data = context.data
    name = key_of(
        "links",
        BUILD_VERSION,
        slice_.identity(),
        slice_.change_times(),
        common,
        context.recipe_key,
        data.rewrites and data.rewrites.key,
    )
    path = data.save_dir.scans / f"{name[:32]}.columns"
    if data.options.get("rebuild") or ColumnFile.if_complete(path) is None:
        with new_column_file(path, _LINK) as writer:
            for documents in data.scan(slice_, context.recipe_fields):
                all_keys = [
                    keys_of(texts, common) for _, texts in _first_documents(documents, context)
                ]
                writer.write(np.array([(keys[0], key) for keys in all_keys for key in keys], _LINK))
    return ColumnFile(path).read().view(np.uint64).reshape(-1, 2)


def _has_moved(old_draw: str, new_draw: str) -> bool:
    """Return whether a record now has another key, or has gone from train to validation.

    A draw is the key's first digits, then t or v. The other way is harmless, and happens when the
    fraction gets smaller.
    """
    has_other_key = old_draw[:-1] != new_draw[:-1]
    return has_other_key or (old_draw.endswith("t") and new_draw.endswith("v"))


class Holdout(Measure, frozen=True, kw_only=True, tag="holdout"):
    """Draws a validation split from train. Each of the two splits leaves out the other's side."""

    options: ClassVar = (
        Option(
            FRACTION,
            float,
            "Draw this share of train as a validation split, with no prompt or passage on both "
            "sides.",
        ),
        Option(
            FOLD,
            str,
            "K/N: for cross-validation, divide train into N folds in that way, and take the Kth "
            "as the validation split.",
        ),
        Option(
            "split_key",
            str,
            "The column that --validation-fraction or --fold goes by: records that share its "
            "value stay together.",
        ),
    )
    is_curation: ClassVar = False
    thresholds: ClassVar = ("is_validation",)
    not_in_key: ClassVar = ("first_draws",)

    fraction: float
    column: str | None  # of --split-key, whose value decides in place of the content
    fold: tuple[int, int] | None = None  # which one of how many, from 1
    common: tuple[int, ...] = ()  # the keys of the data's templates
    moved: bytes = b""  # the keys, eight bytes each, that follow others which they are linked to
    is_validation: bool = False
    # The first records' keys and sides, by which a later version can tell that it draws otherwise.
    first_draws: dict[str, str] = field(default_factory=dict)

    @classmethod
    def check(cls, options: Options) -> None:
        if "split_key" in options and options.keys().isdisjoint((FRACTION, FOLD)):
            raise InputError("--split-key goes with --validation-fraction or --fold.")
        if FOLD in options:
            _parse_fold(options[FOLD])
            if FRACTION in options:
                raise InputError("Give --fold or --validation-fraction, and not both.")
        if not 0 < options.get(FRACTION, 0.5) < 1:
            raise InputError(
                f"--validation-fraction must be between 0 and 1, not {options[FRACTION]}."
            )

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        if options.keys().isdisjoint((FRACTION, FOLD)):
            return None
        data = context.data
        fold = _parse_fold(options[FOLD]) if FOLD in options else None
        fraction = 1 / fold[1] if fold else options[FRACTION]
        step = cls(fraction=fraction, column=options.get("split_key"), fold=fold)
        if "validation" in data.splits or "train" not in data.splits:
            raise InputError(
                f"{step._flag} needs a train split and no validation split, and the data "
                f"has {', '.join(data.splits)}. Leave it out, or choose among them with --splits."
            )
        files = data.files["train"]
        records_per_file = SAMPLED_RECORDS if step.column else _SAMPLED_FOR_TEMPLATES // len(files)
        sample = data.sample(files, max(records_per_file, SAMPLED_RECORDS))
        first_documents = list(_first_documents(sample, context))
        if step.column:
            holders = [sample.holder_of(index, step.column) for index, _ in first_documents]
            require_column("--split-key", step.column, holders)
        else:
            step = step._by_content([texts for _, texts in first_documents], context)
        draws = {}
        for index, texts in first_documents[:SAMPLED_RECORDS]:
            key = step._key(sample, index, texts)
            if key is not None:
                side = "v" if step._is_drawn(key) else "t"
                draws[digest(ascii(sample.original(index)))[:8]] = f"{key >> 48:04x}{side}"
        return replace(step, first_draws=draws)

    def _by_content(self, sample: list[GroupingTexts], context: StepContext) -> Self:
        """Return the step with what it must know of the data: templates, and linked records."""
        step = replace(self, common=common_keys(sample))
        if all(len(keys_of(texts, step.common)) < 2 for texts in sample):
            return step
        if sum(weight for _, weight in context.data.splits["train"]) > MAX_SCANNED_BYTES:
            if any(len(texts.passages) > 1 for texts in sample):
                raise InputError(
                    f"{self._flag}: the data is over {MAX_SCANNED_BYTES >> 30} GB, too "
                    "much to read here for the queries and passages that its records share. Name "
                    "the one column to keep apart with --split-key."
                )
            return step  # a prompt that holds its passage goes where the passage goes
        with still_working("reading what the records share"):
            slices = context.data.scanned_slices("train")
            links = [_links(slice_, step.common, context) for slice_ in slices]
        moved = moved_keys(np.concatenate(links), self._is_in_range, self._flag)
        return replace(step, moved=moved)

    @property
    def _flag(self) -> str:
        return "--fold" if self.fold else "--validation-fraction"

    def for_split(self, split: str, role: Role) -> Self | None:
        if role == "earlier" or split not in ("train", "validation"):
            return None
        return replace(self, is_validation=split == "validation")

    @property
    def new_splits(self) -> dict[str, str]:
        return {"validation": "train"}

    @property
    def fields_used(self) -> Roles:
        return ((self.column, "split key"),) if self.column else ()

    @property
    def columns(self) -> np.dtype[Any]:
        return np.dtype([("is_drawn", "?"), ("has_key", "?")])

    def _key(self, documents: Documents, index: int, texts: GroupingTexts) -> int | None:
        """Return the key that decides a document's side, or None if it has none."""
        if not self.column:
            return next(iter(keys_of(texts, self.common)), None)
        for fields in (documents.original(index), documents.holder_of(index, self.column)):
            value = optional_value(fields, self.column)
            if not is_null(value) and value != "":
                is_integer = isinstance(value, float) and value.is_integer()
                return key_of_text(
                    str(int(value) if is_integer else value)
                )  # 7, 7.0 and "7" are one
        return None

    def _is_in_range(self, key: int) -> bool:
        """Return whether a key lies in the part of all 64-bit numbers that is for validation."""
        if self.fold:
            number, folds = self.fold
            return (key * folds) >> 64 == number - 1
        return key < self.fraction * 2**64

    def _is_drawn(self, key: int) -> bool:
        """Return whether a key goes to validation. A moved key goes to the other side."""
        return self._is_in_range(key) != (key in _unpacked_keys(self.moved))

    def measure(self, batch: MeasureBatch) -> Array:
        keys: dict[int, int | None] = {}  # by record: its documents stay with its first
        rows = []
        for index, position in enumerate(batch.documents.positions.tolist()):
            if position not in keys:
                texts = (
                    GroupingTexts([], []) if self.column else GroupingTexts.of(batch.parts[index])
                )
                keys[position] = self._key(batch.documents, index, texts)
            key = keys[position]
            if key is None and self.column:
                batch.refuse(index, RecordError(self._missing_key_message))
            is_drawn = key is not None and self._is_drawn(key)
            rows.append((is_drawn, key is not None))
        return np.array(rows, self.columns)

    @property
    def _missing_key_message(self) -> str:
        return f"it has no value in {self.column!r}, which --split-key names"

    def conditions(self, columns: Array, notes: Notes) -> Iterator[Condition]:
        # A document that has no side is counted once, in train.
        is_other = columns["is_drawn"] != self.is_validation
        yield Condition(OTHER_SPLIT, is_other, applies_to_all=True)
        if self.column:
            yield Condition(
                MALFORMED, ~columns["has_key"], self._missing_key_message, is_quoted=False
            )

    def describe(self, description: Description) -> Description:
        return replace(description, draws=self.first_draws)

    @classmethod
    def loss(cls, old: Description, new: Description) -> str | None:
        for options in (old.options, new.options):
            if options.keys().isdisjoint((FRACTION, FOLD)):
                return None
        if old.options.get(FOLD) != new.options.get(FOLD):
            return "one fold by another. Each fold is an output of its own"
        records = old.draws.keys() & new.draws.keys()
        is_old_draw_unknown = old.build_version != new.build_version and not old.draws
        if (
            is_old_draw_unknown
            or new.options.get(FRACTION, 0) > old.options.get(FRACTION, 0)
            or new.options.get("split_key") != old.options.get("split_key")
            or any(_has_moved(old.draws[record], new.draws[record]) for record in records)
        ):
            return (
                "a validation split by one that is drawn anew. Its rows may be among those that "
                "models were trained on, which would flatter their scores"
            )
        return None
