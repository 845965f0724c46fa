"""What every recipe is, and the field readers that they share."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from msgspec import Struct
from msgspec.structs import replace

from prepkit.errors import InputError, RecordError, suggest
from prepkit.sources.records import Fields
from prepkit.store import columns
from prepkit.store.columns import Array
from prepkit.store.manifest import Layout
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.framing import Frame, Framer
from prepkit.tokenize.staged import Staged

Row = list[Array]  # a row's segments, joined only when the column is made


@dataclass
class Rows:
    """What a batch of examples gave. Each example is the origin of a row, or is dropped."""

    columns: dict[str, pa.Array] = field(default_factory=dict)
    origins: list[int] = field(default_factory=list)
    dropped: dict[int, str] = field(default_factory=dict)

    def add_inputs(self, rows: list[Row], staged: Staged, framer: Framer | None = None) -> None:
        dtype = columns.id_dtype(staged.info.vocab_size)
        self.columns["input_ids"] = columns.lists(rows, dtype)
        if framer and staged.info.token_types:
            self.columns["token_type_ids"] = columns.lists(list(map(framer.types, rows)), np.int8)


class Recipe(Struct, frozen=True, kw_only=True, tag_field="name"):
    """A recipe's fields are its options. They and `version` are part of every part's name."""

    version: ClassVar[int] = 1
    layout: ClassVar[Layout] = "rows"

    @property
    def text_fields(self) -> list[str]:
        raise NotImplementedError

    @property
    def fields(self) -> list[str]:
        """Every field that `read` looks at."""
        return self.text_fields

    @property
    def label_names(self) -> list[str]:
        return []

    def sized(self, seq_len: int, staged: Staged) -> Self:
        """The recipe for a row length, or InputError if the tokenizer cannot serve it."""
        raise NotImplementedError

    def read(self, fields: Fields) -> Any:
        """One record's example; None if it has no text. Raises RecordError."""
        raise NotImplementedError

    def encode(self, examples: list[Any], encoder: Encoder) -> Rows:
        raise NotImplementedError


class RowRecipe(Recipe, frozen=True, kw_only=True):
    """A recipe whose stored rows are at most `seq_len` long."""

    seq_len: int = 0

    def frame(self, staged: Staged) -> Frame | None:
        return staged.pair if staged.info.family == "encoder" else staged.single

    def framer(self, staged: Staged) -> Framer:
        frame = self.frame(staged)
        if frame is None:
            raise InputError(f"The tokenizer {staged.info.name} cannot encode a pair of texts.")
        return Framer(frame)

    def sized(self, seq_len: int, staged: Staged) -> Self:
        least = self.framer(staged).overhead + 4
        if seq_len < least:
            raise InputError(
                f"--seq-len {seq_len} leaves no room for text beside the special tokens of "
                f"{staged.info.name}. Use at least {least}."
            )
        return replace(self, seq_len=seq_len)


def end_token(staged: Staged) -> Array:
    if staged.info.end_id is None:
        raise InputError(
            f"The tokenizer {staged.info.name} has neither an EOS nor a SEP token to end a text "
            "with. Set eos_token in its tokenizer_config.json."
        )
    return np.array([staged.info.end_id], np.int32)


def value_of(fields: Fields, column: str) -> Any:
    try:
        return fields[column]
    except KeyError:
        raise RecordError(
            f"it has no column {column!r}. {suggest(column, map(str, fields))} "
            "Name yours with --text-column or --label-column"
        ) from None


def is_null(value: object) -> bool:
    return value is None or value != value  # pandas writes a missing value as NaN


def text_of(fields: Fields, column: str) -> str | None:
    text = value_of(fields, column)
    if not isinstance(text, str):
        if is_null(text):
            return None
        raise RecordError(f"{column!r} holds a value of type {type(text).__name__}, not text")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RecordError(
                f"{column!r} holds half of a surrogate pair ({text[error.start]!a}), "
                "which no tokenizer takes"
            ) from None
    return text
