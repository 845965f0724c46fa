"""Batches as numpy arrays: padding rows into one, and what is done to a whole batch.

Arrays keep narrow types until `widen`, so that few bytes are copied, also to a GPU.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from prepkit.kernels.columns import IGNORE, UNLABELLED, Array
from prepkit.store.column_info import LABEL_MEANINGS, NUMBER, Columns, Meaning

Batch = dict[str, Array]
# A batch that has been read. Called with True, it gives its arrays as `widen` does.
PendingBatch = Callable[[bool], Batch]
Cells = dict[str, list[Any]]  # for each column, its value in each row

# Python's own values in transformers' signatures. As tensors, DataParallel could not scatter them.
HOST_COLUMNS = ("use_cache", "max_length_q", "max_length_k")
_PADDED_WITH_ZERO = ("position_ids", "segment_ids", "token_type_ids")
_NARROW_COLUMNS = ("use_cache", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")


def _stacked(arrays: Sequence[Any]) -> Array:
    """Stack numbers, or lists of them at any depth, with zeros after the shorter lists."""
    members = [
        _stacked(cell) if isinstance(cell, list) and cell else np.asarray(cell) for cell in arrays
    ]
    filled = {row: member for row, member in enumerate(members) if member.size}
    shape = [
        max((member.shape[axis] for member in filled.values()), default=0)
        for axis in range(max(member.ndim for member in members))
    ]
    is_float = any(member.dtype.kind == "f" for member in filled.values() or members)
    stacked = np.zeros((len(members), *shape), np.float32 if is_float else np.int64)
    for row, member in filled.items():
        stacked[row, ...][tuple(slice(size) for size in member.shape)] = member
    return stacked


@dataclass(frozen=True)
class Padding:
    """How rows are padded into a batch: on which side, and with what in each column."""

    pad_id: int
    left: bool
    columns: Columns = field(compare=False, repr=False)  # any other is padded with 0

    def named(self, *meanings: Meaning) -> list[str]:
        """Return the names of the columns that have one of these meanings."""
        return [name for name, column in self.columns.items() if column.meaning in meanings]

    def knows(self, name: str) -> bool:
        """Return whether a column is one that prepkit's own rows have."""
        masks = (column.mask for column in self.columns.values())
        return name in self.columns or name in _PADDED_WITH_ZERO or name in masks

    def is_by_class(self, name: str) -> bool:
        """Return whether a column's lists go by class, and not by token."""
        return self.columns.get(name, NUMBER).meaning == "class_flags"

    def is_kept(self, name: str) -> bool:
        """Return whether a column is one of the user's own, which were kept beside the ids."""
        return self.columns.get(name, NUMBER).meaning == "kept"

    def fill(self, name: str) -> int:
        """Return the value that a column is padded with."""
        meaning = self.columns.get(name, NUMBER).meaning
        if meaning == "ids":
            return self.pad_id
        return IGNORE if meaning in LABEL_MEANINGS else 0

    def matrix(self, name: str, values: Array, lengths: Array, width: int) -> tuple[Array, Array]:
        """Pad rows that are given end to end. Return the matrix, and where it is not padding."""
        positions = np.arange(width, dtype=np.int32)
        if self.left:
            positions = positions[::-1]
        is_real = positions < lengths.astype(np.int32)[:, None]
        padded = np.full(is_real.shape, self.fill(name), np.int32)
        padded[is_real] = values
        return padded, is_real

    def _token_column(self, name: str, cells: list[Any]) -> tuple[Array, Array]:
        """Pad lists of tokens, or several choices of them. Also return where the tokens are."""
        has_choices = bool(len(cells[0]) and np.ndim(cells[0][0]))
        flat = [choice for cell in cells for choice in cell] if has_choices else cells
        lengths = np.fromiter(map(len, flat), np.int64, len(flat))
        values = np.concatenate(flat, dtype=np.int32, casting="unsafe")
        width = int(lengths.max(initial=1))
        padded, is_real = self.matrix(name, values, lengths, width)
        shape = (len(cells), -1, width) if has_choices else is_real.shape
        return padded.reshape(shape), is_real.reshape(shape)

    def _class_flags(self, name: str, cells: list[Any]) -> Array:
        """Return a flag for each class in each row. A cell is such flags, or a list of classes."""
        classes = self.columns[name].classes
        if not classes or all(len(cell) == classes and np.max(cell) <= 1 for cell in cells):
            return np.array(cells, np.float32)
        flags = np.zeros((len(cells), classes), np.float32)
        for row, cell in zip(flags, map(np.asarray, cells), strict=True):
            if UNLABELLED in cell:
                row[:] = np.nan
            else:
                row[cell.astype(np.int64)] = 1
        return flags

    def batch(self, cells: Cells) -> Batch:
        """Pad one or more rows to the longest. A cell is a number, ids, or choices of ids."""
        batch: Batch = {}
        for name, column in cells.items():
            if self.is_kept(name):
                batch[name] = _stacked(column)
                continue
            if self.is_by_class(name):
                batch[name] = self._class_flags(name, column)
                continue
            if not isinstance(column[0], list) and not np.ndim(column[0]):
                values = np.array(column)
                batch[name] = values.astype(np.float32) if values.dtype.kind == "f" else values
                continue
            batch[name], is_real = self._token_column(name, column)
            # Packed rows must have no mask: with one, transformers lets documents see each other.
            mask = self.columns.get(name, NUMBER).mask
            if mask and mask not in cells and "position_ids" not in cells:
                batch[mask] = is_real
        return batch

    def to_width(self, name: str, values: Array, width: int) -> Array:
        """Pad a column further, to `width`, if it has a value for each token and is narrower."""
        is_by_token = not (self.is_by_class(name) or self.is_kept(name))
        if values.ndim < 2 or values.shape[-1] >= width or not is_by_token:
            return values
        dtype = bool if values.dtype == bool else np.int32
        wider = np.full((*values.shape[:-1], width), self.fill(name), dtype)
        start = width - values.shape[-1] if self.left else 0
        wider[..., start : start + values.shape[-1]] = values
        return wider

    def merge(self, batches: Sequence[Batch], destinations: Sequence[Array]) -> Batch:
        """Return several batches as one. `destinations` says where each batch's rows go."""
        merged: Batch = {}
        row_count = sum(map(len, destinations))
        for name in batches[0]:
            columns = [batch[name] for batch in batches]
            widths = {column.shape[-1] for column in columns}
            are_the_ids = name == "labels" and all(
                batch["labels"] is batch["input_ids"] for batch in batches
            )
            if are_the_ids and len(widths) == 1:  # as in full blocks; it saves a copy
                merged[name] = merged["input_ids"]
            elif self.is_kept(name):
                stacked = _stacked([row for column in columns for row in column])
                merged[name] = stacked[np.argsort(np.concatenate(destinations))]
            else:
                columns = [self.to_width(name, column, max(widths)) for column in columns]
                shape = (row_count, *columns[0].shape[1:])
                merged[name] = np.empty(shape, np.result_type(*columns))
                for column, rows in zip(columns, destinations, strict=True):
                    merged[name][rows] = column
        return merged

    def blank(self, batch: Batch) -> Batch:
        """Return a batch of the same shape that holds only padding, and teaches nothing."""
        past_the_end = batch["input_ids"].shape[-1]  # question-answering heads ignore that position
        blank = {}
        for name, values in batch.items():
            fill = past_the_end if name in self.named("position") else self.fill(name)
            dtype = values.dtype
            if dtype.kind != "f":
                dtype = np.promote_types(dtype, np.int32)
            blank[name] = np.full(values.shape, fill, dtype)
        return blank


def may_teach_nothing(batch: Batch) -> bool:
    """Return whether a batch is a filler, or has no label that a token could predict."""
    labels = batch.get("labels")
    mask = batch.get("attention_mask")
    if labels is None or not labels.ndim:
        return mask is not None and not mask[:1].any()
    predicted = labels[:, 1:] if labels.ndim == 2 else labels
    # The first label nearly always settles it, or else the first row does.
    if predicted.size and predicted.item(0) != IGNORE:
        return False
    return not ((predicted[:1] != IGNORE).any() or (predicted != IGNORE).any())


def without_cache(row: Batch) -> Batch:
    """Turn the cache off for a packed row. With it, transformers ignores documents' boundaries."""
    return row | {"use_cache": np.array(False)} if "position_ids" in row else row


def as_one_row(batch: Batch) -> Batch:
    """Lay a batch's rows end to end, as a batch of one row."""
    return {
        name: values.reshape(1, -1) if values.ndim == 2 else values
        for name, values in batch.items()
    }


def boundary_columns(edges: Array, lengths: Array, longest: int, shape: tuple[int, ...]) -> Batch:
    """Return what each kind of attention needs to keep a packed batch's documents apart.

    Eager attention and sdpa go by the position ids. Flash attention does so only in a batch of one
    row, and else needs the documents' running lengths. Convolutions go by `seq_idx`.

    Args:
        edges: Where each document starts among the batch's tokens, and where the last one ends.
        lengths: The documents' lengths, of which `longest` is the greatest.
        shape: The shape of the batch's ids.
    """
    return {
        "use_cache": np.array(False),
        "cu_seq_lens_q": edges,
        "cu_seq_lens_k": edges.copy(),
        "max_length_q": np.array(longest),
        "max_length_k": np.array(longest),
        "seq_idx": np.arange(len(lengths), dtype=np.int32).repeat(lengths).reshape(shape),
    }


def keep_documents_apart(batch: Batch, *, flatten: bool) -> Batch:
    """Add the `boundary_columns` to a batch that has position ids. Return any other as it is."""
    if "position_ids" not in batch:
        return batch
    if flatten:
        batch = as_one_row(batch)
    positions = batch["position_ids"]
    edges = np.append(np.flatnonzero(positions == 0), positions.size).astype(np.int32)
    lengths = edges[1:] - edges[:-1]
    return batch | boundary_columns(edges, lengths, int(lengths.max(initial=0)), positions.shape)


def is_widened(name: str, values: Array) -> bool:
    return values.dtype.kind != "f" and name not in _NARROW_COLUMNS


def widen(batch: Batch) -> Batch:
    """Return a batch in the types that torch's embeddings and losses take."""
    return {
        name: values.astype(np.int64) if is_widened(name, values) else values
        for name, values in batch.items()
    }


def pending(batch: Batch) -> PendingBatch:
    """Return a batch that has all its columns, in the form that a transfer to a device takes."""
    return lambda wide: widen(batch) if wide else batch
