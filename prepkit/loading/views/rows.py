"""Views in which each stored row is one training row."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from prepkit.kernels import columns
from prepkit.kernels.columns import IGNORE, UNLABELLED, Array
from prepkit.loading.order import below, draw
from prepkit.loading.padding import Batch
from prepkit.loading.views.base import TOKEN_LABELS, View, shifted
from prepkit.store.manifest import ColumnInfo


class RowView(View):
    def open(self) -> None:
        self.require_room()
        self._classes = [name for name in self.padding.named("class") if name in self.names]

    def __len__(self) -> int:
        return self.stored.info.rows

    def lengths(self, indices: Array) -> Array:
        return self.stored.lengths_at(indices)

    def batch(self, indices: Array, keys: Array) -> Batch:
        batch = self.padding.batch(self.stored.cells(indices, *self.names))
        for name in self._classes:
            batch[name][batch[name] == UNLABELLED] = IGNORE
        if self.options.shift:
            batch["labels"] = shifted(batch["labels"])
        return batch

    def no_rows(self) -> Batch:
        def empty(name: str) -> Array:
            if self.padding.is_a_row_each(name):
                return np.empty((0, len(self.manifest.label_names)), np.float32)
            kind = self.stored.schema.field(name).type
            shape = (0, self.seq_len) if pa.types.is_large_list(kind) else (0,)
            return np.empty(shape, np.float32 if pa.types.is_floating(kind) else np.int32)

        batch = {name: empty(name) for name in self.names}
        return batch | {"attention_mask": batch["input_ids"]}

    def table(self, epoch: int) -> pa.Table:
        if self.options.shift:
            return View.table(self, epoch)
        table = self.stored.table().select(list(dict.fromkeys(self.names + self.beside)))
        for name in self._classes:
            labels = table[name].to_numpy()
            ignored = columns.scalars(np.where(labels == UNLABELLED, IGNORE, labels), np.int64)
            table = table.set_column(self.names.index(name), name, ignored)
        return table


class MaskedRowView(RowView):
    makes: ClassVar = TOKEN_LABELS

    def open(self) -> None:
        super().open()
        self._masker = self.masker()

    def batch(self, indices: Array, keys: Array) -> Batch:
        return self._masker.apply(super().batch(indices, keys), draw(keys, indices))

    def table(self, epoch: int) -> pa.Table:
        return View.table(self, epoch)


class SentencePairView(MaskedRowView):
    """Stored rows are true pairs. Half of them get the B of a row of another document."""

    makes: ClassVar = TOKEN_LABELS | {"next_sentence_label": ColumnInfo("class")}

    def _partners(self, indices: Array, keys: Array) -> tuple[Array, Array]:
        # Of rows 2n and 2n + 1, exactly one is false.
        is_false = below(draw(~keys, indices // 2), 2) == indices % 2
        own = self.stored.cells(indices, "pair", "pairs")
        first, count = indices - own["pair"], np.array(own["pairs"], np.int64)
        other = below(draw(keys + np.uint64(1), indices), len(self) - count)
        return is_false, np.where(is_false, other + count * (other >= first), indices)

    def stored_rows(self, index: int, key: Array) -> list[int]:
        return list(dict.fromkeys([index, *self._partners(np.array([index]), key)[1].tolist()]))

    def batch(self, indices: Array, keys: Array) -> Batch:
        is_false, partners = self._partners(indices, keys)
        a, b = (self.stored.cells(rows, *self.names, "b_start") for rows in (indices, partners))
        cells = {
            name: [
                np.concatenate([first[:end], second[start:]])
                for first, end, second, start in zip(
                    a[name], a["b_start"], b[name], b["b_start"], strict=True
                )
            ]
            for name in self.names
        }
        batch = self._masker.apply(self.padding.batch(cells), draw(keys, indices))
        return batch | {"next_sentence_label": is_false}


class PreferenceView(RowView):
    """The chosen chat under the usual names, and the rejected one under `rejected_`."""

    makes: ClassVar = TOKEN_LABELS | {
        "rejected_input_ids": ColumnInfo("ids", mask="rejected_attention_mask"),
        "rejected_labels": ColumnInfo("token_labels"),
    }

    def open(self) -> None:
        super().open()
        self.names = ["prompt_ids", "chosen_ids", "rejected_ids", *self.options.columns]

    def _pairs(self, stored: dict[str, list[Any]]) -> Batch:
        cells = {}
        for prefix, name in (("", "chosen_ids"), ("rejected_", "rejected_ids")):
            rows = list(zip(stored["prompt_ids"], stored[name], strict=True))
            cells[f"{prefix}input_ids"] = list(map(np.concatenate, rows))
            cells[f"{prefix}labels"] = [np.append(np.full(len(p), IGNORE), c) for p, c in rows]
        return self.padding.batch(cells | {name: stored[name] for name in self.options.columns})

    def batch(self, indices: Array, keys: Array) -> Batch:
        return self._pairs(self.stored.cells(indices, *self.names))

    def no_rows(self) -> Batch:
        return View.no_rows(self)

    def collate(self, rows: Sequence[Mapping[str, Any]]) -> Batch:
        if "prompt_ids" not in rows[0]:
            return super().collate(rows)
        return self._pairs({name: [row[name] for row in rows] for name in self.names})


def any_column(values: list[Any]) -> pa.Array:
    """Values of one type as that; any others as JSON, which `datasets` reads back as they were."""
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
        return super().collate([{name: row[name] for name in self.names} for row in rows])

    def table(self, epoch: int) -> pa.Table:
        stored = self.stored.table()
        prompts, extras = (
            list(map(json.loads, stored[n].to_pylist())) for n in ("prompt", "extra")
        )
        names = dict.fromkeys(name for extra in extras for name in extra)
        others = {name: any_column([extra.get(name) for extra in extras]) for name in names}
        others |= {name: stored[name] for name in (*self.beside, *self.options.columns)}
        ours = {"prompt": any_column(prompts), "input_ids": stored["input_ids"]}
        return pa.table(others | ours)
