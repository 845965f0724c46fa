"""Rows as a recipe gives them, and the Arrow columns that its declarations make of them."""

from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa

from prepkit.kernels import columns
from prepkit.kernels.ragged import Ragged
from prepkit.store.column_info import ColumnInfo, Columns
from prepkit.store.manifest import TokenizerInfo
from prepkit.tokenize.framing import TemplateFiller

Row = list[columns.Array]  # a row's segments, joined only when the column is made
_SCALARS = {
    **dict.fromkeys(("position", "number"), np.int32),
    **dict.fromkeys(("score", "margin"), np.float32),
    "class": np.int64,
}


def framed_inputs(tokenizer: TokenizerInfo, choices: int = 0) -> Columns:
    """Return the columns of rows that a TemplateFiller has filled."""
    ids = {"input_ids": ColumnInfo("ids", mask="attention_mask", choices=choices)}
    types = {"token_type_ids": ColumnInfo("token_types", choices=choices)}
    return ids | types if tokenizer.token_types else ids


def written_labels(tokenizer: TokenizerInfo) -> Columns:
    """Return the column of labels for a model that writes text."""
    return {"labels": ColumnInfo("target_ids" if tokenizer.family == "seq2seq" else "token_labels")}


class Encoded:
    """What a batch of examples gave. Each example is the origin of a row, or is dropped."""

    def __init__(self, framer: TemplateFiller | None = None) -> None:
        self._framer = framer  # it gives the token types
        self.cells: dict[str, Any] = defaultdict(list)  # a list of cells, or a whole Ragged
        self.origins: list[int] = []
        self.dropped: dict[int, str] = {}

    def add(self, origin: int, input_ids: Row | list[Row], **others: Any) -> None:
        """Add one row. `origin` is the index of its example."""
        self.origins.append(origin)
        self.cells["input_ids"].append(input_ids)
        for name, cell in others.items():
            self.cells[name].append(cell)

    def drop(self, mask: columns.Array, reason: str) -> None:
        """Record why the examples that a mask marks give no row."""
        self.dropped |= dict.fromkeys(np.flatnonzero(mask).tolist(), reason)

    def add_all(self, is_kept: columns.Array, **whole_columns: Ragged) -> None:
        """Add all the rows at once, one for each example that is kept, in place of `add`."""
        self.origins = np.flatnonzero(is_kept).tolist()
        self.cells |= whole_columns

    def _column(self, name: str, column: ColumnInfo, vocab_size: int) -> pa.Array:
        """Return a column's cells as the Arrow type that its meaning calls for."""
        meaning = column.meaning
        choices = column.choices
        cells = self.cells[name]
        dtype = {"ids": columns.id_dtype(vocab_size), "token_types": np.int8}.get(meaning, np.int32)
        if meaning == "offsets":
            if not isinstance(cells, Ragged):
                cells = Ragged.of(cells, np.int32)
            return columns.nest(columns.spans(cells.values.reshape(-1, 2)), cells.lengths)
        if isinstance(cells, Ragged):
            return cells.column(dtype)
        if meaning == "token_types" and not cells:  # they go with the input, unless they are given
            cells = self.cells["input_ids"]
        if meaning == "verdict":
            return columns.scalars(cells, np.int8).cast(pa.bool_())
        if meaning == "class_flags":
            return columns.lists(
                [[cell] for cell in cells], np.int32 if column.classes else np.float32
            )
        if meaning in _SCALARS:
            return columns.scalars(cells, _SCALARS[meaning])
        if meaning == "text":
            return columns.strings(cells)
        rows = [row for cell in cells for row in cell] if choices else cells
        if meaning == "token_types" and self._framer:
            flat = columns.lists(list(map(self._framer.types, rows)), dtype)
        else:
            flat = columns.lists(rows, dtype)
        return columns.nest(flat, [choices] * len(cells)) if choices else flat

    def batch(self, declared: Columns, tokenizer: TokenizerInfo) -> pa.RecordBatch:
        """Return the rows as Arrow, with the declared columns in their order."""
        assert declared.keys() >= self.cells.keys(), "a recipe must declare its columns"
        return pa.record_batch(
            {
                name: self._column(name, column, tokenizer.vocab_size)
                for name, column in declared.items()
            }
        )
