"""A recipe that prepkit does not have: to foretell a text's length, in some unit."""

from typing import ClassVar

from prepkit.declarations import Option
from prepkit.recipes.base import RowRecipe
from prepkit.recipes.encoded import Encoded
from prepkit.recipes.options import TEXT_COLUMN
from prepkit.sources.fields.lookup import text_of
from prepkit.store.column_info import INPUT_IDS, ColumnInfo


class Length(RowRecipe, frozen=True, kw_only=True, tag="length"):
    summary: ClassVar = "A text's length"
    options: ClassVar = (TEXT_COLUMN, Option("letters_a_unit", int, "Letters in a unit.", least=1))

    text_column: str = "text"
    letters_a_unit: int = 1

    def columns(self, tokenizer):
        return INPUT_IDS | {"units": ColumnInfo("score")}

    def read(self, fields):
        return text_of(fields, self.text_column) or None

    def encode(self, examples, encoder):
        rows = Encoded()
        for index, ids in enumerate(encoder.encode(examples)):
            rows.add(index, [ids[: self.seq_len]], units=len(examples[index]) / self.letters_a_unit)
        return rows
