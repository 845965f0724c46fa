"""Views that lay documents end to end, across parts, and divide them into rows of one length."""

from copy import copy
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa

from prepkit.kernels import columns
from prepkit.kernels.columns import IGNORE, Array, offsets_of
from prepkit.loading.packing import piece_counts
from prepkit.loading.padding import Batch
from prepkit.loading.token_runs import RunList, ShuffledDocuments, TokenRun
from prepkit.loading.views.base import TOKEN_LABELS, View, positions_within


class _Segments(NamedTuple):
    """Ranges of tokens that each start a new block. There is one for each time the split grew."""

    first_blocks: Array  # and last, the count of all blocks
    starts: Array
    stops: Array


def _run_lengths(runs: list[TokenRun]) -> Array:
    return np.array([stop - start for start, stop in runs], np.int64)


class BlockView(View):
    """Blocks for next-token prediction, in which the labels are the ids.

    `text_len` is how many stored tokens a block takes, and `tokens` how many there are to take.
    """

    added_columns: ClassVar = TOKEN_LABELS

    joins_rows = True
    _breaks: tuple[int, ...] = ()  # the tokens at which a block must start
    _leftovers: RunList | None = None

    def open(self) -> None:
        self.text_len = self.seq_len
        self.tokens = self.stored.info.tokens

    def in_segments(self, breaks: tuple[int, ...]) -> Self:
        # New tokens start a new block. In the old last one, once it is read, they would be lost.
        view = copy(self)
        vars(view).pop("_segments", None)
        view._breaks = tuple(map(self.stored.token_at_row, breaks))
        return view

    @cached_property
    def _segments(self) -> _Segments:
        unused = self.stored.info.tokens - self.tokens  # an end token that a subclass adds itself
        starts = np.array([0, *self._breaks])
        stops = np.maximum(np.array([*self._breaks, self.stored.info.tokens]) - unused, starts)
        return _Segments(offsets_of(piece_counts(stops - starts, self.text_len)), starts, stops)

    def __len__(self) -> int:
        return int(self._segments.first_blocks[-1])

    def _extents(self, indices: Array) -> tuple[Array, Array]:
        """Return where each block starts and stops among all the tokens."""
        if not self._breaks:
            starts = indices * self.text_len
            return starts, np.minimum(starts + self.text_len, self.tokens)
        first_blocks, segment_starts, segment_stops = self._segments
        segments = first_blocks.searchsorted(indices, "right") - 1
        starts = segment_starts[segments] + (indices - first_blocks[segments]) * self.text_len
        return starts, np.minimum(starts + self.text_len, segment_stops[segments])

    def _runs_of(self, index: int) -> list[TokenRun]:
        """Return a block's tokens, by their positions in the order that blocks are cut from."""
        if self._leftovers and index >= len(self):
            start = (index - len(self)) * self.text_len
            return self._leftovers.within(start, start + self.text_len)
        starts, stops = self._extents(np.array([index]))
        return [(int(starts[0]), int(stops[0]))]

    def token_runs(self, indices: Array) -> tuple[Array, Array]:
        is_leftover = indices >= len(self)
        usual = np.stack(self._extents(indices[~is_leftover]), axis=1)
        leftover = [run for index in indices[is_leftover].tolist() for run in self._runs_of(index)]
        runs = np.concatenate([usual, np.array(leftover, np.int64).reshape(-1, 2)])
        return runs[:, 0], runs[:, 1]

    def with_leftovers(self, starts: Array, stops: Array) -> Self:
        view = copy(self)
        view._leftovers = RunList.joined(starts, stops)
        view.leftover_rows = len(range(0, view._leftovers.tokens, self.text_len))
        return view

    @cached_property
    def _shuffled(self) -> ShuffledDocuments:
        return ShuffledDocuments(self.stored, self.options.seed)

    def _as_stored(self, runs: list[TokenRun]) -> list[TokenRun]:
        """Return where runs of the order that blocks are cut from lie among the stored tokens."""
        if not self.options.shuffle_documents:
            return runs
        return [stored for run in runs for stored in self._shuffled.within(*run)]

    def _gather(self, runs: list[TokenRun]) -> Array:
        starts, stops = np.array(self._as_stored(runs), np.int64).reshape(-1, 2).T
        return self.stored.gather(starts, stops)

    def _starts_document(self, runs: list[TokenRun]) -> Array:
        """Return, for each token of some runs, whether it is the first of its document."""
        marks = [self.stored.starts_row(*run) for run in self._as_stored(runs)]
        return np.concatenate([np.empty(0, bool), *marks])

    @property
    def _is_in_stored_order(self) -> bool:
        return not (self._leftovers or self.options.shuffle_documents)

    @property
    def _is_plain(self) -> bool:
        return self._is_in_stored_order and not (self.options.shift or self.options.positions)

    @property
    def can_join_batches(self) -> bool:
        # Noise and positions are worked out in wide arrays, which several batches would swell.
        return self.manifest.layout == "blocks" and self._is_plain and not self.options.fim_rate

    def _texts(self, indices: Array) -> tuple[Array, Array]:
        """Return the blocks' tokens, end to end, and the blocks' lengths."""
        if self._is_in_stored_order:
            starts, stops = self._extents(indices)
            return self.stored.gather(starts, stops), stops - starts
        blocks = list(map(self._runs_of, indices.tolist()))
        lengths = np.array([sum(stop - start for start, stop in runs) for runs in blocks], np.int64)
        return self._gather([run for runs in blocks for run in runs]), lengths

    def stored_rows(self, index: int, key: Array) -> list[int]:
        rows: list[int] = []
        for start, stop in self._as_stored(self._runs_of(index)):
            rows += range(self.stored.row_at(start), self.stored.row_at(stop - 1) + 1)
        return list(dict.fromkeys(rows))

    def _next_tokens(self, runs: list[TokenRun]) -> Array:
        """Return the token that follows each one, also across blocks, so that no label is lost."""
        following = [(start + 1, min(stop + 1, self.tokens)) for start, stop in runs]
        tokens = self._gather(following).astype(np.int32)
        if self.options.positions:
            tokens[self._starts_document(following)] = IGNORE
        lengths = _run_lengths(runs)
        is_at_end_of_data = [stop == self.tokens for _, stop in runs]
        has_next = np.ones(lengths.sum(), bool)
        has_next[lengths.cumsum()[is_at_end_of_data] - 1] = False
        labels = np.full(len(has_next), IGNORE, np.int32)
        labels[has_next] = tokens
        return labels

    def _flat(self, indices: Array) -> tuple[Batch, Array]:
        """Return the blocks' columns end to end, and the blocks' lengths."""
        ids, lengths = self._texts(indices)
        runs = [run for index in indices.tolist() for run in self._runs_of(index)]
        # Whether a token cannot be predicted from the one before it.
        is_cut_off = positions_within(_run_lengths(runs)) == 0
        flat = {"input_ids": ids}
        if self.options.positions:
            is_cut_off |= self._starts_document(runs)
            document_lengths = np.diff(np.flatnonzero(is_cut_off), append=len(ids))
            flat["position_ids"] = positions_within(document_lengths)
        else:
            is_cut_off[offsets_of(lengths)[:-1]] = False  # a model leaves that label out itself
        if self.options.shift:
            flat["labels"] = self._next_tokens(runs)
        else:
            flat["labels"] = np.where(is_cut_off, IGNORE, ids.astype(np.int32))
        return flat, lengths

    def _padded(self, flat: Batch, lengths: Array) -> Batch:
        """Pad blocks that are given end to end. Position ids take the place of a mask."""
        batch = {}
        for name, values in flat.items():
            batch[name], is_real = self.padding.matrix(name, values, lengths, self.seq_len)
        if "position_ids" not in batch:
            return {"input_ids": batch["input_ids"], "attention_mask": is_real} | batch
        # The padding counts as one more document.
        batch["position_ids"][~is_real] = positions_within(self.seq_len - lengths)
        return batch

    def _with_token_types(self, batch: Batch) -> Batch:
        if self.manifest.tokenizer.token_types:
            batch["token_type_ids"] = np.zeros(batch["input_ids"].shape, np.int8)
        return batch

    def batch(self, indices: Array, keys: Array) -> Batch:
        if not self._is_plain:
            return self._with_token_types(self._padded(*self._flat(indices)))
        tokens, lengths = self._texts(indices)
        if len(tokens) == len(indices) * self.seq_len:
            ids = tokens.reshape(-1, self.seq_len)
            is_real = np.ones(ids.shape, bool)
            labels = ids
        else:  # by position, not by id: the padding id may be the real EOS
            ids, is_real = self.padding.matrix("input_ids", tokens, lengths, self.seq_len)
            labels = np.where(is_real, ids, IGNORE)
        batch = {"input_ids": ids, "attention_mask": is_real, "labels": labels}
        return self._with_token_types(batch)

    def table(self, epoch: int) -> pa.Table:
        """Return the blocks, unpadded. Of plain ones, only those that span chunks are copied."""
        if not self._is_plain:
            return self.flat_table(self._flat)
        if not self.stored.can_be_mapped_whole:
            return self.copied_table(epoch)
        arrays = []
        position = 0
        while position < self.tokens:
            pieces = self.stored.tokens(position, min(position + self.seq_len, self.tokens))
            if len(pieces) > 1:
                tokens = np.concatenate(pieces)
            else:
                tokens = self.stored.tokens_to_end_of_chunk(position)
            blocks = max(len(tokens) // self.seq_len, 1)
            tokens = tokens[: blocks * self.seq_len]
            values = columns.scalars(tokens, tokens.dtype)
            arrays.append(columns.nest(values, [len(tokens) // blocks] * blocks))
            position += len(tokens)
        ids = pa.chunked_array(arrays, self.stored.schema.field("input_ids").type)
        return pa.table({"input_ids": ids, "labels": ids})
