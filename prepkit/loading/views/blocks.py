"""Views that lay documents end to end, across parts, and divide them into rows of one length."""

from collections.abc import Iterator
from copy import copy
from functools import cached_property
from typing import ClassVar

import numpy as np
import pyarrow as pa

from prepkit.errors import InputError
from prepkit.kernels import columns
from prepkit.kernels.columns import IGNORE, Array, offsets_of
from prepkit.loading.noise import Corrupter
from prepkit.loading.order import below, draw
from prepkit.loading.padding import Batch
from prepkit.loading.token_runs import Run, RunList, ShuffledDocuments
from prepkit.loading.views.base import TOKEN_LABELS, View, counting, shifted
from prepkit.store.manifest import ColumnInfo


class BlockView(View):
    """Next-token prediction: the labels are the ids."""

    makes: ClassVar = TOKEN_LABELS

    joins_rows = True
    _breaks: tuple[int, ...] = ()  # the tokens at which a block must start
    _rest: RunList | None = None

    def open(self) -> None:
        self.text_len, self.tokens = self.seq_len, self.stored.info.tokens

    def in_segments(self, breaks: tuple[int, ...]) -> "BlockView":
        """Start new tokens in a new block. In the old last one, once read, they would be lost."""
        other = copy(self)
        vars(other).pop("_segments", None)
        other._breaks = tuple(map(self.stored.token_at_row, breaks))
        return other

    @cached_property
    def _segments(self) -> tuple[Array, Array, Array]:
        """Return each segment's first block, with the count of all last; and its start and stop."""
        unused = self.stored.info.tokens - self.tokens  # an end token that the frame stands for
        starts = np.array([0, *self._breaks])
        stops = np.maximum(np.array([*self._breaks, self.stored.info.tokens]) - unused, starts)
        return offsets_of(-((starts - stops) // self.text_len)), starts, stops

    def __len__(self) -> int:
        return int(self._segments[0][-1])

    def extents(self, indices: Array) -> tuple[Array, Array]:
        """Return where each block starts and stops among all the tokens."""
        if not self._breaks:
            starts = indices * self.text_len
            return starts, np.minimum(starts + self.text_len, self.tokens)
        first_blocks, segment_starts, segment_stops = self._segments
        segments = first_blocks.searchsorted(indices, "right") - 1
        starts = segment_starts[segments] + (indices - first_blocks[segments]) * self.text_len
        return starts, np.minimum(starts + self.text_len, segment_stops[segments])

    def _runs(self, index: int) -> list[Run]:
        """Return a block's tokens, by their places in the order that blocks are cut from."""
        if self._rest and index >= len(self):
            start = (index - len(self)) * self.text_len
            return self._rest.within(start, start + self.text_len)
        starts, stops = self.extents(np.array([index]))
        return [(int(starts[0]), int(stops[0]))]

    def token_runs(self, indices: Array) -> tuple[Array, Array]:
        is_rest = indices >= len(self)
        of_rest = [run for index in indices[is_rest].tolist() for run in self._runs(index)]
        usual = np.stack(self.extents(indices[~is_rest]), axis=1)
        runs = np.concatenate([usual, np.array(of_rest, np.int64).reshape(-1, 2)])
        return runs[:, 0], runs[:, 1]

    def with_rest(self, starts: Array, stops: Array) -> "BlockView":
        other = copy(self)
        other._rest = RunList.joined(starts, stops)
        other.rest_rows = -(-other._rest.tokens // self.text_len)
        return other

    @cached_property
    def _shuffled(self) -> ShuffledDocuments:
        return ShuffledDocuments(self.stored, self.options.seed)

    def stored_runs(self, runs: list[Run]) -> list[Run]:
        if not self.options.shuffle_documents:
            return runs
        return [stored for run in runs for stored in self._shuffled.within(*run)]

    def _gather(self, runs: list[Run]) -> Array:
        filled = [(start, stop) for start, stop in self.stored_runs(runs) if start < stop]
        return self.stored.gather(*np.array(filled, np.int64).reshape(-1, 2).T)

    def _starts_document(self, runs: list[Run]) -> Array:
        marks = [self.stored.starts_row(*run) for run in self.stored_runs(runs)]
        return np.concatenate([np.empty(0, bool), *marks])

    @property
    def _is_as_stored(self) -> bool:
        return not (self._rest or self.options.shuffle_documents)

    def texts(self, indices: Array) -> tuple[Array, Array]:
        """The blocks' tokens, end to end, and their lengths."""
        if self._is_as_stored:
            starts, stops = self.extents(indices)
            return self.stored.gather(starts, stops), stops - starts
        blocks = list(map(self._runs, indices.tolist()))
        lengths = np.array([sum(stop - start for start, stop in runs) for runs in blocks], np.int64)
        return self._gather([run for runs in blocks for run in runs]), lengths

    def stored_rows(self, index: int, key: Array) -> list[int]:
        row_at = self.stored.row_at
        runs = self.stored_runs(self._runs(index))
        rows = (row for start, stop in runs for row in range(row_at(start), row_at(stop - 1) + 1))
        return list(dict.fromkeys(rows))

    def _next_tokens(self, runs: list[Run]) -> Array:
        """A block's last token is followed by the next block's first, so no label is lost."""
        following = [(start + 1, min(stop + 1, self.tokens)) for start, stop in runs]
        has_next = np.ones(sum(stop - start for start, stop in runs), bool)
        ends = np.cumsum([stop - start for start, stop in runs], dtype=np.int64)
        has_next[ends[[stop == self.tokens for _, stop in runs]] - 1] = False
        tokens = self._gather(following).astype(np.int32)
        if self.options.positions:
            tokens[self._starts_document(following)] = IGNORE
        labels = np.full(len(has_next), IGNORE, np.int32)
        labels[has_next] = tokens
        return labels

    def _flat(self, indices: Array) -> tuple[Batch, Array]:
        """Return the blocks' columns end to end, and the blocks' lengths."""
        ids, lengths = self.texts(indices)
        runs = [run for index in indices.tolist() for run in self._runs(index)]
        is_cut_off = counting(np.array([stop - start for start, stop in runs], np.int64)) == 0
        flat = {"input_ids": ids}
        if self.options.positions:
            is_cut_off |= self._starts_document(runs)
            flat["position_ids"] = counting(np.diff(np.flatnonzero(is_cut_off), append=len(ids)))
        else:
            is_cut_off[offsets_of(lengths)[:-1]] = False  # a model leaves that label out itself
        if self.options.shift:
            flat["labels"] = self._next_tokens(runs)
        else:
            flat["labels"] = np.where(is_cut_off, IGNORE, ids.astype(np.int32))
        return flat, lengths

    @property
    def _is_plain(self) -> bool:
        return self._is_as_stored and not (self.options.shift or self.options.positions)

    @property
    def can_join_batches(self) -> bool:
        # Noise and positions are worked out in wide arrays, which several batches would swell.
        return self.manifest.layout == "blocks" and self._is_plain and not self.options.fim_rate

    def with_types(self, batch: Batch) -> Batch:
        if self.manifest.tokenizer.token_types:
            batch["token_type_ids"] = np.zeros(batch["input_ids"].shape, np.int8)
        return batch

    def batch(self, indices: Array, keys: Array) -> Batch:
        if not self._is_plain:
            return self.with_types(self.padded(*self._flat(indices)))
        tokens, lengths = self.texts(indices)
        if len(tokens) == len(indices) * self.seq_len:
            ids = labels = tokens.reshape(-1, self.seq_len)
            real = np.ones(ids.shape, bool)
        else:  # by position, not by id: the padding id may be the real EOS
            ids, real = self.padding.spread("input_ids", tokens, lengths, self.seq_len)
            labels = np.where(real, ids, IGNORE)
        return self.with_types({"input_ids": ids, "attention_mask": real, "labels": labels})

    def table(self, epoch: int) -> pa.Table:
        """Only the blocks that span two chunks are copied."""
        if not self._is_plain:
            return self.flat_table(self._flat)
        if not self.stored.can_be_mapped_whole:
            return View.table(self, epoch)
        blocks, position = [], 0
        while position < self.tokens:
            first, *rest = self.stored.tokens(position, min(position + self.seq_len, self.tokens))
            run = np.concatenate([first, *rest]) if rest else self.stored.chunk_from(position)
            count = max(len(run) // self.seq_len, 1)
            run = run[: count * self.seq_len]
            values = columns.scalars(run, run.dtype)
            blocks.append(columns.nest(values, [len(run) // count] * count))
            position += len(run)
        ids = pa.chunked_array(blocks, self.stored.schema.field("input_ids").type)
        return pa.table({"input_ids": ids, "labels": ids})


class InfillBlockView(BlockView):
    """Fill in the middle: a document's middle moves to its end, behind its prefix and suffix."""

    def open(self) -> None:
        super().open()
        self._marks = np.array(self.special.fim_ids, np.int32).reshape(3, 1)
        self._reserve_room(self.stored.info.rows, self.tokens)

    def in_segments(self, breaks: tuple[int, ...]) -> "InfillBlockView":
        other = super().in_segments(breaks)
        assert isinstance(other, InfillBlockView)
        if breaks:  # its first blocks must stay as they were
            other._reserve_room(breaks[0], other._breaks[0])
        return other

    def _reserve_room(self, rows: int, tokens: int) -> None:
        """A block keeps room for the marks of about as many documents as it holds."""
        documents = self.seq_len * rows // max(tokens, 1) + 2
        self._most = min(documents, self.seq_len // 8)
        if not self._most:
            raise InputError(f"seq_len {self.seq_len} leaves no room for fim_rate's marks.")
        self.text_len = self.seq_len - len(self._marks) * self._most

    def _documents(self, index: int) -> Iterator[tuple[Array, Array, Array]]:
        """What a block holds of each: its start token if it has one, its text, its end token."""
        for run in self.stored_runs(self._runs(index)):
            yield from self._documents_in(*run)

    def _documents_in(self, start: int, stop: int) -> Iterator[tuple[Array, Array, Array]]:
        while start < stop:
            first, last = self.stored.extent_at(start)
            (ids,) = self.stored.tokens(start, min(last, stop))
            has_start = start == first and self.special.prefix == [ids[0]]
            has_end = (
                last <= stop and len(ids) > has_start and ids[-1] == self.manifest.tokenizer.end_id
            )
            head, text, tail = np.split(ids, [int(has_start), len(ids) - has_end])
            yield head, text, tail
            start = last

    def _block(self, index: int, key: Array) -> Array:
        pieces, spare = list[Array](), self._most
        for number, (head, text, tail) in enumerate(self._documents(index)):
            chance, *cuts = below(draw(key, np.arange(3) + 3 * number), 1 << 32).tolist()
            if spare and len(text) and chance < self.options.fim_rate * 2**32:
                prefix, middle, suffix = np.split(text, sorted(c % (len(text) + 1) for c in cuts))
                marked = zip(self._marks, (prefix, suffix, middle), strict=True)
                text, spare = np.concatenate([ids for pair in marked for ids in pair]), spare - 1
            pieces += [head, text, tail]
        return np.concatenate(pieces)

    def batch(self, indices: Array, keys: Array) -> Batch:
        blocks = list(map(self._block, indices.tolist(), draw(keys, indices)[:, None]))
        lengths = np.array(list(map(len, blocks)))
        ids, real = self.padding.spread("input_ids", np.concatenate(blocks), lengths, self.seq_len)
        labels = np.where(real, ids, IGNORE)
        labels = shifted(labels) if self.options.shift else labels
        return self.with_types({"input_ids": ids, "attention_mask": real, "labels": labels})

    def table(self, epoch: int) -> pa.Table:
        return View.table(self, epoch)


class _FramedBlockView(BlockView):
    """Blocks inside the tokenizer's special tokens."""

    def open(self) -> None:
        self._prefix, self._suffix = (
            np.array(ids, np.int32) for ids in (self.special.prefix, self.special.suffix)
        )
        self.text_len = self.text_for(self.seq_len - len(self._prefix) - len(self._suffix))
        if self.text_len < 2:
            raise InputError(f"seq_len {self.seq_len} leaves no room beside the special tokens.")
        self._ends_itself = self.special.suffix[:1] == [self.manifest.tokenizer.end_id]
        self.tokens = max(self.stored.info.tokens - self._ends_itself, 0)

    def text_for(self, room: int) -> int:
        return room

    def each_text(self, indices: Array) -> list[Array]:
        tokens, lengths = self.texts(indices)
        texts = np.split(tokens, np.cumsum(lengths)[:-1])
        end = self.manifest.tokenizer.end_id if self._ends_itself else None
        # Where a document ends with the block, the frame's end token is its end token.
        return [text[:-1] if len(text) > 1 and text[-1] == end else text for text in texts]

    def framed(self, text: Array) -> Array:
        return np.concatenate([self._prefix, text, self._suffix])

    def full_width(self, batch: Batch, *names: str) -> Batch:
        return batch | {n: self.padding.to_width(n, batch[n], self.seq_len) for n in names}

    def table(self, epoch: int) -> pa.Table:
        return View.table(self, epoch)


class MaskedBlockView(_FramedBlockView):
    def open(self) -> None:
        super().open()
        self._masker = self.masker()

    def batch(self, indices: Array, keys: Array) -> Batch:
        batch = self.padding.batch({"input_ids": list(map(self.framed, self.each_text(indices)))})
        batch = self.with_types(self.full_width(batch, "input_ids", "attention_mask"))
        return self._masker.apply(batch, draw(keys, indices))


class CorruptedBlockView(_FramedBlockView):
    makes: ClassVar = {"labels": ColumnInfo("target_ids")}

    def text_for(self, room: int) -> int:
        if not self.options.mask_rate or self.options.whole_words:
            raise InputError("Span corruption needs a mask_rate above 0, and takes no whole_words.")
        self._corrupter = Corrupter(self.special, self.options.mask_rate)
        return self._corrupter.longest_text(room)

    def batch(self, indices: Array, keys: Array) -> Batch:
        row_keys = draw(keys, indices)[:, None]
        pairs = list(map(self._corrupter.apply, self.each_text(indices), row_keys))
        inputs, targets = ([self.framed(pair[side]) for pair in pairs] for side in (0, 1))
        batch = self.padding.batch({"input_ids": inputs, "labels": targets})
        return self.full_width(batch, "input_ids", "attention_mask")
