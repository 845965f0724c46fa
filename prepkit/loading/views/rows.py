"""Views in which each stored row is one training row."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from prepkit.kernels import columns
from prepkit.kernels.columns import IGNORE, UNLABELLED, Array
from prepkit.loading.order import random_below, random_bits
from prepkit.loading.padding import Batch
from prepkit.loading.views.base import TOKEN_LABELS, View, shifted
from prepkit.store.column_info import ColumnInfo


class RowView(View):
    """The stored rows as they are."""

    def open(self) -> None:
        self.require_room()
        self._class_columns = [
            name for name in self.padding.named("class") if name in self.batch_columns
        ]

    def __len__(self) -> int:
        return self.stored.info.rows

    def lengths(self, indices: Array) -> Array:
        return self.stored.lengths_at(indices)

    def batch(self, indices: Array, keys: Array) -> Batch:
        batch = self.padding.batch(self.stored.cells(indices, *self.batch_columns))
        for name in self._class_columns:
            batch[name][batch[name] == UNLABELLED] = IGNORE
        if self.options.shift:
            batch["labels"] = shifted(batch["labels"])
        return batch

    def empty_batch(self) -> Batch:
        def empty(name: str) -> Array:
            if self.padding.is_by_class(name):
                return np.empty((0, len(self.manifest.label_names)), np.float32)
            arrow_type = self.stored.schema.field(name).type
            shape = (0, self.seq_len) if pa.types.is_large_list(arrow_type) else (0,)
            return np.empty(shape, np.float32 if pa.types.is_floating(arrow_type) else np.int32)

        batch = {name: empty(name) for name in self.batch_columns}
        return batch | {"attention_mask": batch["input_ids"]}

    def table(self, epoch: int) -> pa.Table:
        if self.options.shift:
            return self.copied_table(epoch)
        names = list(dict.fromkeys(self.batch_columns + self.table_only_columns))
        table = self.stored.table().select(names)
        for name in self._class_columns:
            labels = table[name].to_numpy()
            ignored = columns.scalars(np.where(labels == UNLABELLED, IGNORE, labels), np.int64)
            table = table.set_column(self.batch_columns.index(name), name, ignored)
        return table


class MaskedRowView(RowView):
    """The stored rows with new masks in each epoch."""

    added_columns: ClassVar = TOKEN_LABELS

    def open(self) -> None:
        super().open()
        self._masker = self.masker()

    def batch(self, indices: Array, keys: Array) -> Batch:
        return self._masker.apply(super().batch(indices, keys), random_bits(keys, indices))

    def table(self, epoch: int) -> pa.Table:
        return self.copied_table(epoch)


class SentencePairView(MaskedRowView):
    """BERT's sentence pairs. Stored pairs are true; half get another document's second sentence."""

    added_columns: ClassVar = TOKEN_LABELS | {"next_sentence_label": ColumnInfo("class")}

    def _partners(self, indices: Array, keys: Array) -> tuple[Array, Array]:
        """Return whether each pair is made false, and the row that gives its second sentence."""
        # Of rows 2n and 2n + 1, exactly one is false.
        is_false = random_below(~keys, indices // 2, 2) == indices % 2
        # A row knows its number among its document's pairs, and how many those are.
        cells = self.stored.cells(indices, "pair", "pairs")
        document_starts = indices - cells["pair"]
        document_rows = np.array(cells["pairs"], np.int64)
        others = random_below(keys + np.uint64(1), indices, len(self) - document_rows)
        others = np.where(others >= document_starts, others + document_rows, others)
        return is_false, np.where(is_false, others, indices)

    def stored_rows(self, index: int, key: Array) -> list[int]:
        _, partners = self._partners(np.array([index]), key)
        return list(dict.fromkeys([index, *partners.tolist()]))

    def batch(self, indices: Array, keys: Array) -> Batch:
        is_false, partners = self._partners(indices, keys)
        firsts = self.stored.cells(indices, *self.batch_columns, "b_start")
        seconds = self.stored.cells(partners, *self.batch_columns, "b_start")
        cells = {
            name: [
                np.concatenate([first[:end], second[start:]])
                for first, end, second, start in zip(
                    firsts[name], firsts["b_start"], seconds[name], seconds["b_start"], strict=True
                )
            ]
            for name in self.batch_columns
        }
        batch = self._masker.apply(self.padding.batch(cells), random_bits(keys, indices))
        return batch | {"next_sentence_label": is_false}


class PreferenceView(RowView):
    """Pairs of chats: the chosen one has the usual columns, and the other's start `rejected_`."""

    added_columns: ClassVar = TOKEN_LABELS | {
        "rejected_input_ids": ColumnInfo("ids", mask="rejected_attention_mask"),
        "rejected_labels": ColumnInfo("token_labels"),
    }

    def open(self) -> None:
        super().open()
        self.batch_columns = ["prompt_ids", "chosen_ids", "rejected_ids", *self.options.columns]

    def _pairs(self, stored: dict[str, list[Any]]) -> Batch:
        """Join each prompt with both of its answers, and label only the answers."""
        cells = {}
        for prefix, name in (("", "chosen_ids"), ("rejected_", "rejected_ids")):
            rows = list(zip(stored["prompt_ids"], stored[name], strict=True))
            cells[f"{prefix}input_ids"] = list(map(np.concatenate, rows))
            cells[f"{prefix}labels"] = [
                np.append(np.full(len(prompt), IGNORE), answer) for prompt, answer in rows
            ]
        return self.padding.batch(cells | {name: stored[name] for name in self.options.columns})

    def batch(self, indices: Array, keys: Array) -> Batch:
        return self._pairs(self.stored.cells(indices, *self.batch_columns))

    def empty_batch(self) -> Batch:
        return View.empty_batch(self)

    def collate(self, rows: Sequence[Mapping[str, Any]]) -> Batch:
        if "prompt_ids" not in rows[0]:
            return super().collate(rows)
        return self._pairs({name: [row[name] for row in rows] for name in self.batch_columns})


def any_column(values: list[Any]) -> pa.Array:
    """Return values as a column of their type, or else as JSON that `datasets` reads back."""
    with suppress(pa.ArrowException, OverflowError, UnicodeEncodeError):
        column = pa.array(values)
        # Arrow would make 1.0 of a 1 beside 1.5, and give every object the keys of all the others.
        if json.dumps(column.to_pylist(), sort_keys=True) == json.dumps(values, sort_keys=True):
            return column
    return pa.array([None if value is None else json.dumps(value) for value in values], pa.json_())


class PromptView(RowView):
    """Prompts to generate from, with the record's other columns beside them."""

    pads_left = True

    def collate(self, rows: Sequence[Mapping[str, Any]]) -> Batch:
        return super().collate([{name: row[name] for name in self.batch_columns} for row in rows])

    def table(self, epoch: int) -> pa.Table:
        stored = self.stored.table()
        prompts = list(map(json.loads, stored["prompt"].to_pylist()))
        extras = list(map(json.loads, stored["extra"].to_pylist()))
        names = dict.fromkeys(name for extra in extras for name in extra)
        others = {name: any_column([extra.get(name) for extra in extras]) for name in names}
        others |= {name: stored[name] for name in (*self.table_only_columns, *self.options.columns)}
        return pa.table(others | {"prompt": any_column(prompts), "input_ids": stored["input_ids"]})
