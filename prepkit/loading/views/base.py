"""The base class of the views, and the options that shape their rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from prepkit.errors import DamagedError, InputError
from prepkit.kernels import columns
from prepkit.kernels.columns import IGNORE, Array, offsets_of
from prepkit.loading.mapped_columns import MappedColumn
from prepkit.loading.noise import DEFAULT_RATE, Masker
from prepkit.loading.order import random_bits, random_key
from prepkit.loading.padding import Batch, Padding
from prepkit.loading.spooling import spooled
from prepkit.loading.stored import StoredSplit
from prepkit.store import older
from prepkit.store.column_info import LABEL_MEANINGS, NUMBER, ColumnInfo, Columns, Meaning
from prepkit.store.digest import is_complete_array
from prepkit.store.manifest import Manifest, SpecialTokens
from prepkit.store.paths import OutputDir

_TOKENS_PER_RUN = 1 << 19
TOKEN_LABELS = {"labels": ColumnInfo("token_labels")}
# Saved states that never had these options must still match, so they are saved only when used.
_SAVED_ONLY_IF_SET = ("shift", "positions", "shuffle_documents", "columns")


@dataclass(frozen=True)
class ViewOptions:
    """The arguments of `prepkit.load` that shape rows."""

    seq_len: int
    pack: str | None = None
    segment_ids: bool = False
    mask_rate: float = DEFAULT_RATE
    whole_words: bool = False
    seed: int = 0
    fim_rate: float = 0
    shift: bool = False
    positions: bool = False
    shuffle_documents: bool = False
    columns: tuple[str, ...] = ()

    def as_saved(self) -> dict[str, Any]:
        """Return the options as a loader's state has them."""
        options = asdict(self) | {"columns": list(self.columns)}
        return {
            name: value
            for name, value in options.items()
            if value or name not in _SAVED_ONLY_IF_SET
        }


def positions_within(lengths: Array) -> Array:
    """Return the numbers from 0 to length - 1, for each length in turn."""
    return np.asarray(np.arange(lengths.sum()) - offsets_of(lengths)[:-1].repeat(lengths))


def shifted(labels: Array) -> Array:
    """Move each label to the token that predicts it."""
    moved = np.full(labels.shape, IGNORE, np.int32)
    moved[..., :-1] = labels[..., 1:]
    return moved


def noise_keys(seed: int, passes: Array, loader_seed: int = 0) -> Array:
    """Return the keys that seed rows' noise, on each of these passes over their source."""
    return random_bits(random_key(seed, loader_seed, "noise"), passes)


def highest_id(view: "View") -> int:
    """Return the highest id in a split. It reads all of them."""
    names = view.stored_columns_meaning("ids", "target_ids")
    highest = 0
    for batch in view.stored.record_batches():
        for name in names:
            highest = max(highest, int(MappedColumn(batch[name]).values.max(initial=0)))
    return highest


class View:
    """Training rows over a stored split, by index, as numpy arrays."""

    pads_left = False
    joins_rows = False  # whether a training row may hold several stored ones
    leftover_rows = 0  # how many rows `with_leftovers` has added past the end
    added_columns: ClassVar[Columns] = {}  # what its batches hold beside the stored columns

    def __init__(
        self, output: OutputDir, manifest: Manifest, split: str, options: ViewOptions
    ) -> None:
        self.output = output
        self.manifest = manifest
        self.split = split
        self.options = options
        self.seq_len = max(options.seq_len, manifest.splits[split].longest_row)
        self.stored = StoredSplit(output, split, manifest.splits[split], manifest.fingerprint)
        self.stored_columns = manifest.columns or older.columns_of(manifest, self.stored.schema)
        batched = {
            name: column
            for name, column in self.stored_columns.items()
            if (column.in_batch or name in options.columns)
            and (self.stored.info.labelled or column.meaning not in LABEL_MEANINGS)
        }
        self.batch_columns = list(batched)  # the stored columns that a batch is made of
        # What a table holds for a trainer or for the user, and a batch does not.
        self.table_only_columns = [
            name for name in self.stored_columns_meaning("ids", "kept") if name not in batched
        ]
        pad_id = manifest.tokenizer.pad_id
        self.padding = Padding(pad_id, self.pads_left, batched | self.added_columns)
        self.special = manifest.special_tokens or SpecialTokens()
        self.open()

    def open(self) -> None:
        """Work out what indexing needs, or refuse the options."""

    def stored_columns_meaning(self, *meanings: Meaning) -> list[str]:
        """Return the names of the stored columns that have one of these meanings."""
        return [name for name, column in self.stored_columns.items() if column.meaning in meanings]

    @property
    def can_join_batches(self) -> bool:
        """Whether to read several batches as one. Every column must then be `seq_len` wide."""
        return False

    def __len__(self) -> int:
        raise NotImplementedError

    def batch(self, indices: Array, keys: Array) -> Batch:
        """Return one or more rows, padded to the longest. Each key seeds one row's noise."""
        raise NotImplementedError

    def lengths(self, indices: Array) -> Array:
        return np.full(len(indices), self.seq_len)

    def stored_rows(self, index: int, key: Array) -> list[int]:
        """Return all the stored rows that a training row is made of."""
        return [index]

    def in_segments(self, breaks: tuple[int, ...]) -> Self:
        """Return a view whose first rows stay as they were when the split ended at these rows."""
        return self

    def with_seq_len(self, seq_len: int) -> Self:
        options = replace(self.options, seq_len=seq_len)
        return type(self)(self.output, self.manifest, self.split, options)

    def token_runs(self, indices: Array) -> tuple[Array, Array]:
        """Return the starts and stops of the tokens that some rows hold, if the view joins rows."""
        raise NotImplementedError

    def with_leftovers(self, starts: Array, stops: Array) -> Self:
        """Return a view that has more rows past its end, made of just these runs of tokens."""
        raise NotImplementedError

    def require_room(self) -> None:
        """Refuse a `seq_len` that is shorter than the one that the rows were prepared for."""
        if self.options.seq_len < self.manifest.seq_len:
            raise InputError(
                f"{self.output.root} holds rows of up to {self.manifest.seq_len} tokens, and "
                f"loading never cuts one. Prepare it again with --seq-len {self.options.seq_len}."
            )

    def masker(self) -> Masker:
        tokenizer = self.manifest.tokenizer
        words = None
        if self.options.whole_words:
            words = self.output.words(tokenizer.digest)
            if self.manifest.has_words and not is_complete_array(words):
                raise DamagedError(f"{words} is damaged. Run the command that made it again.")
            if not words.is_file():
                raise InputError(f"whole_words needs {words}. Synthetic rows have no words.")
        return Masker(self.special, tokenizer.vocab_size, self.options.mask_rate, words)

    def rows(self, indices: Sequence[int], epoch: int = 0, *, full_width: bool = False) -> Batch:
        """Return any number of rows with an epoch's noise. `full_width` pads them to `seq_len`."""
        if not len(self):
            return self.empty_batch()
        # For no rows, one is read all the same, to learn the columns.
        rows_to_read = np.array(indices if len(indices) else [0], np.int64)
        keys = noise_keys(self.options.seed, np.full(len(rows_to_read), epoch))
        batch = {}
        for name, values in self.batch(rows_to_read, keys).items():
            batch[name] = values[: len(indices)]
            if full_width:
                width = self.padding.columns.get(name, NUMBER).width or self.seq_len
                batch[name] = self.padding.to_width(name, batch[name], width)
        return batch

    def empty_batch(self) -> Batch:
        """Return the columns of a split that has no rows."""
        empty = np.empty((0, self.seq_len), np.int32)
        return {"input_ids": empty, "attention_mask": empty, "labels": empty}

    def runs(self) -> Iterator[range]:
        """Yield every index, in ranges that are worth reading as one batch."""
        step = max(_TOKENS_PER_RUN // self.seq_len, 1)
        for start in range(0, len(self), step):
            yield range(start, min(start + step, len(self)))

    def collate(self, rows: Sequence[Mapping[str, Any]]) -> Batch:
        """Pad rows that came from `batch` or from `table` into one batch."""
        left_out = ("use_cache", "seq_lengths", *self.table_only_columns)
        cells = {name: [row[name] for row in rows] for name in rows[0] if name not in left_out}
        for name, column in cells.items():
            if not self.padding.knows(name) and len(set(map(np.shape, column))) > 1:
                raise InputError(
                    f"collate does not know what to pad the added column {name!r} with. Pad it to "
                    "one length first, or add it to the batch after collate."
                )
        return self.padding.batch(cells)

    def _unpadded(self, batch: Batch) -> dict[str, pa.Array]:
        mask = batch["attention_mask"].astype(bool)
        arrays = {}
        for name, values in batch.items():
            if values.ndim == 1:
                arrays[name] = columns.scalars(values, np.int64)
            elif name != "attention_mask":
                is_real = values != IGNORE if name in self.padding.named("target_ids") else mask
                flat = columns.scalars(values[is_real], np.int32)
                arrays[name] = columns.nest(flat, is_real.sum(axis=1))
        return arrays

    def _spooled(self, arrays_of: Callable[[range], dict[str, pa.Array]]) -> pa.Table:
        """Write out all the rows, given a function that makes the columns of a range of them."""
        batches = (pa.record_batch(arrays_of(run)) for run in self.runs())
        first = next(batches, None) or pa.record_batch(arrays_of(range(0)))
        return spooled(chain([first], batches), first.schema)

    def flat_table(self, flat_rows: Callable[[Array], tuple[Batch, Array]]) -> pa.Table:
        """Write out rows that a function gives end to end, with their lengths."""

        def arrays_of(run: range) -> dict[str, pa.Array]:
            flat, lengths = flat_rows(np.array(run, np.int64))
            arrays = {
                name: columns.nest(columns.scalars(values, np.int32), lengths)
                for name, values in flat.items()
            }
            if "position_ids" in flat:
                starts = np.flatnonzero(flat["position_ids"] == 0)
                document_lengths = columns.scalars(np.diff(starts, append=lengths.sum()), np.int32)
                documents_per_row = np.diff(starts.searchsorted(offsets_of(lengths)))
                arrays["seq_lengths"] = columns.nest(document_lengths, documents_per_row)
            return arrays

        return self._spooled(arrays_of)

    def copied_table(self, epoch: int) -> pa.Table:
        """Write out every row as `batch` gives it in an epoch, without its padding."""
        return self._spooled(lambda run: self._unpadded(self.rows(run, epoch)))

    def table(self, epoch: int) -> pa.Table:
        """Return every row, unpadded. A view that can does so without copying."""
        return self.copied_table(epoch)
