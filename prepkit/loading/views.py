"""Training rows over a stored split, by index, as numpy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from prepkit.errors import InputError
from prepkit.loading.stored import MODEL_COLUMNS, StoredSplit
from prepkit.store import columns
from prepkit.store.columns import IGNORE, UNLABELLED, Array
from prepkit.store.manifest import Manifest
from prepkit.store.paths import OutputDir

Batch = dict[str, Array]


def pad(cells: list[Any], fill: int, width: int | None) -> tuple[Array, Array]:
    """Rows padded on the right, and where they are real. A cell may be a list of choices."""
    nested = bool(cells) and isinstance(cells[0], list)
    flat = [choice for cell in cells for choice in cell] if nested else cells
    lengths = np.fromiter(map(len, flat), np.int64, len(flat))
    real = np.arange(width or lengths.max(initial=1)) < lengths[:, None]
    padded = np.full(real.shape, fill, np.int64)
    if flat:
        padded[real] = np.concatenate(flat)
    shape = (len(cells), -1, real.shape[1]) if nested else real.shape
    return padded.reshape(shape), real.reshape(shape)


class RowView:
    """Each stored row is a training row."""

    def __init__(self, stored: StoredSplit, manifest: Manifest, seq_len: int) -> None:
        self.seq_len = seq_len
        self._stored = stored
        self._pad_id = manifest.tokenizer.pad_id
        schema = stored.schema()
        self._types = {n: schema.field(n).type for n in MODEL_COLUMNS if n in schema.names}
        if not stored.info.labelled:
            self._types.pop("labels", None)

    def __len__(self) -> int:
        return self._stored.info.rows

    def batch(self, indices: Sequence[int], *, full_width: bool = False) -> Batch:
        rows = list(map(self._stored.row, indices))
        batch: Batch = {}
        for name, kind in self._types.items():
            cells = [row[name] for row in rows]
            if pa.types.is_large_list(kind):
                fill = {"input_ids": self._pad_id, "labels": IGNORE}.get(name, 0)
                batch[name], real = pad(cells, fill, self.seq_len if full_width else None)
                if name == "input_ids":
                    batch["attention_mask"] = real.astype(np.int64)
            elif pa.types.is_floating(kind):
                batch[name] = np.array(cells, np.float32)
            else:
                batch[name] = np.array(cells, np.int64)
                batch[name][batch[name] == UNLABELLED] = IGNORE
        return batch

    def table(self) -> pa.Table:
        """The rows, unpadded, without copying a token."""
        table = pa.Table.from_batches(self._stored.record_batches(), self._stored.schema())
        table = table.select(list(self._types))
        if self._types.get("labels") == pa.int64():
            labels = table["labels"].to_numpy()
            ignored = columns.scalars(np.where(labels == UNLABELLED, IGNORE, labels), np.int64)
            table = table.drop_columns("labels").append_column("labels", ignored)
        return table


class BlockView:
    """Documents laid end to end, across parts, and cut every `seq_len` tokens."""

    def __init__(self, stored: StoredSplit, manifest: Manifest, seq_len: int) -> None:
        self.seq_len = seq_len
        self._stored = stored
        self._tokens = stored.info.tokens
        self._token_types = manifest.tokenizer.token_types
        self._padding = np.full(-self._tokens % seq_len, manifest.tokenizer.pad_id)

    def __len__(self) -> int:
        return -(-self._tokens // self.seq_len)

    def _block(self, index: int) -> list[Array]:
        start = index * self.seq_len
        return self._stored.tokens(start, min(start + self.seq_len, self._tokens))

    def batch(self, indices: Sequence[int], *, full_width: bool = True) -> Batch:
        views, last = [np.empty(0, np.int64)], len(self) - 1
        for index in indices:
            views += self._block(index)
            if index == last:
                views.append(self._padding)
        ids = np.concatenate(views, dtype=np.int64).reshape(len(indices), self.seq_len)
        batch = {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": ids.copy()}
        if len(self._padding) and last in indices:
            # By position, not by id: the padding id may be the real EOS.
            padded = np.equal(indices, last), slice(-len(self._padding), None)
            batch["attention_mask"][padded], batch["labels"][padded] = 0, IGNORE
        if self._token_types:
            batch["token_type_ids"] = np.zeros_like(ids)
        return batch

    def table(self) -> pa.Table:
        """The blocks, unpadded. Only those that span two chunks are copied."""
        kind = self._stored.schema().field("input_ids").type
        blocks, position = [], 0
        while position < self._tokens:
            first, *rest = self._stored.tokens(position, min(position + self.seq_len, self._tokens))
            run = np.concatenate([first, *rest]) if rest else self._stored.chunk_from(position)
            count = max(len(run) // self.seq_len, 1)
            run = run[: count * self.seq_len]
            blocks.append(
                columns.nest(columns.scalars(run, run.dtype), [len(run) // count] * count)
            )
            position += len(run)
        ids = pa.chunked_array(blocks, kind)
        return pa.table({"input_ids": ids, "labels": ids})


View = RowView | BlockView


def open_view(
    output: OutputDir, manifest: Manifest, split: str, seq_len: int | None = None
) -> View:
    stored = StoredSplit(output, split, manifest.splits[split])
    seq_len = manifest.seq_len if seq_len is None else seq_len
    if seq_len < 2:
        raise InputError(f"seq_len must be at least 2, not {seq_len}.")
    if manifest.layout == "blocks":
        return BlockView(stored, manifest, seq_len)
    if seq_len < manifest.seq_len:
        raise InputError(
            f"{output.root} holds rows of up to {manifest.seq_len} tokens, and loading never cuts "
            f"one. Prepare it again with --seq-len {seq_len}."
        )
    return RowView(stored, manifest, seq_len)
