"""Blocks that get new noise in each epoch: moved middles, masks or corrupted spans."""

from collections.abc import Iterator
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa

from prepkit.errors import InputError
from prepkit.kernels.columns import IGNORE, Array
from prepkit.loading.noise import Corrupter
from prepkit.loading.order import random_below, random_bits
from prepkit.loading.padding import Batch
from prepkit.loading.views.base import shifted
from prepkit.loading.views.blocks import BlockView
from prepkit.store.column_info import ColumnInfo

_DRAWS_PER_DOCUMENT = 3  # whether its middle moves, and the two ends of that middle


class InfillBlockView(BlockView):
    """Fill in the middle: a document's middle moves to its end, behind its prefix and suffix."""

    def open(self) -> None:
        super().open()
        self._marks = np.array(self.special.fim_ids, np.int32).reshape(3, 1)
        self._reserve_room(self.stored.info.rows, self.tokens)

    def in_segments(self, breaks: tuple[int, ...]) -> Self:
        view = super().in_segments(breaks)
        if breaks:  # its first blocks must stay as they were
            view._reserve_room(breaks[0], view._breaks[0])
        return view

    def _reserve_room(self, rows: int, tokens: int) -> None:
        """Keep room in each block for the marks of about as many documents as it holds."""
        documents = self.seq_len * rows // max(tokens, 1) + 2
        self._max_infills = min(documents, self.seq_len // 8)
        if not self._max_infills:
            raise InputError(f"seq_len {self.seq_len} leaves no room for fim_rate's marks.")
        self.text_len = self.seq_len - len(self._marks) * self._max_infills

    def _documents(self, index: int) -> Iterator[list[Array]]:
        """Yield what a block holds of each document's start token, text and end token."""
        for start, stop in self._as_stored(self._runs_of(index)):
            while start < stop:
                document_start, document_stop = self.stored.extent_at(start)
                (ids,) = self.stored.tokens(start, min(document_stop, stop))
                text_start = 0
                text_stop = len(ids)
                if start == document_start and self.special.prefix == [ids[0]]:
                    text_start = 1
                holds_end = document_stop <= stop and text_stop > text_start
                if holds_end and ids[-1] == self.manifest.tokenizer.end_id:
                    text_stop -= 1
                yield np.split(ids, [text_start, text_stop])
                start = document_stop

    def _block(self, index: int, key: Array) -> Array:
        prefix_mark, suffix_mark, middle_mark = self._marks
        pieces: list[Array] = []
        infills_left = self._max_infills
        for number, (start_token, text, end_token) in enumerate(self._documents(index)):
            counters = np.arange(_DRAWS_PER_DOCUMENT) + _DRAWS_PER_DOCUMENT * number
            chance, *cuts = random_below(key, counters, 1 << 32).tolist()
            if infills_left and len(text) and chance < self.options.fim_rate * 2**32:
                ends = sorted(cut % (len(text) + 1) for cut in cuts)
                prefix, middle, suffix = np.split(text, ends)
                moved = [prefix_mark, prefix, suffix_mark, suffix, middle_mark, middle]
                text = np.concatenate(moved)
                infills_left -= 1
            pieces += [start_token, text, end_token]
        return np.concatenate(pieces)

    def batch(self, indices: Array, keys: Array) -> Batch:
        blocks = list(map(self._block, indices.tolist(), random_bits(keys, indices)[:, None]))
        lengths = np.array(list(map(len, blocks)))
        tokens = np.concatenate(blocks)
        ids, is_real = self.padding.matrix("input_ids", tokens, lengths, self.seq_len)
        labels = np.where(is_real, ids, IGNORE)
        if self.options.shift:
            labels = shifted(labels)
        batch = {"input_ids": ids, "attention_mask": is_real, "labels": labels}
        return self._with_token_types(batch)

    def table(self, epoch: int) -> pa.Table:
        return self.copied_table(epoch)


class _WrappedBlockView(BlockView):
    """Blocks that each lie between the tokenizer's special tokens, such as [CLS] and [SEP]."""

    def open(self) -> None:
        self._prefix = np.array(self.special.prefix, np.int32)
        self._suffix = np.array(self.special.suffix, np.int32)
        self.text_len = self._text_len_for(self.seq_len - len(self._prefix) - len(self._suffix))
        if self.text_len < 2:
            raise InputError(f"seq_len {self.seq_len} leaves no room beside the special tokens.")
        self._suffix_is_end_token = self.special.suffix[:1] == [self.manifest.tokenizer.end_id]
        self.tokens = self.stored.info.tokens
        if self._suffix_is_end_token:  # then it stands for the last document's
            self.tokens = max(self.tokens - 1, 0)

    def _text_len_for(self, room: int) -> int:
        """Return how many stored tokens a block takes, with this room between its special ones."""
        return room

    def _each_text(self, indices: Array) -> list[Array]:
        tokens, lengths = self._texts(indices)
        texts = np.split(tokens, np.cumsum(lengths)[:-1])
        if not self._suffix_is_end_token:
            return texts
        # Where a document ends with the block, the suffix is its end token.
        end_id = self.manifest.tokenizer.end_id
        return [text[:-1] if len(text) > 1 and text[-1] == end_id else text for text in texts]

    def _wrapped(self, text: Array) -> Array:
        return np.concatenate([self._prefix, text, self._suffix])

    def _with_full_width_input(self, batch: Batch) -> Batch:
        for name in ("input_ids", "attention_mask"):
            batch[name] = self.padding.to_width(name, batch[name], self.seq_len)
        return batch

    def table(self, epoch: int) -> pa.Table:
        return self.copied_table(epoch)


class MaskedBlockView(_WrappedBlockView):
    """Blocks for a masked language model, such as BERT."""

    def open(self) -> None:
        super().open()
        self._masker = self.masker()

    def batch(self, indices: Array, keys: Array) -> Batch:
        rows = list(map(self._wrapped, self._each_text(indices)))
        batch = self._with_full_width_input(self.padding.batch({"input_ids": rows}))
        return self._masker.apply(self._with_token_types(batch), random_bits(keys, indices))


class CorruptedBlockView(_WrappedBlockView):
    """Blocks for span corruption, as T5 is trained."""

    added_columns: ClassVar = {"labels": ColumnInfo("target_ids")}

    def _text_len_for(self, room: int) -> int:
        if not self.options.mask_rate or self.options.whole_words:
            raise InputError("Span corruption needs a mask_rate above 0, and takes no whole_words.")
        self._corrupter = Corrupter(self.special, self.options.mask_rate)
        return self._corrupter.longest_text(room)

    def batch(self, indices: Array, keys: Array) -> Batch:
        row_keys = random_bits(keys, indices)[:, None]
        pairs = list(map(self._corrupter.apply, self._each_text(indices), row_keys))
        inputs = [self._wrapped(corrupted) for corrupted, _ in pairs]
        targets = [self._wrapped(target) for _, target in pairs]
        batch = self.padding.batch({"input_ids": inputs, "labels": targets})
        return self._with_full_width_input(batch)
