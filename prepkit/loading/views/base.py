"""What every view is."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from prepkit.errors import DamagedError, InputError
from prepkit.kernels import columns
from prepkit.kernels.columns import IGNORE, Array, offsets_of
from prepkit.loading.noise import DEFAULT_RATE, Masker
from prepkit.loading.order import draw, key_of
from prepkit.loading.padding import Batch, Padding
from prepkit.loading.stored import Column, StoredSplit, spooled
from prepkit.store import older
from prepkit.store.digest import is_whole_array
from prepkit.store.manifest import (
    LABEL_MEANINGS,
    NUMBER,
    ColumnInfo,
    Columns,
    Manifest,
    SpecialTokens,
)
from prepkit.store.paths import OutputDir

_TOKENS_PER_RUN = 1 << 19
TOKEN_LABELS = {"labels": ColumnInfo("token_labels")}


@dataclass(frozen=True)
class Options:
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

    def stated(self) -> dict[str, Any]:
        """Return them as a loader's state has them. Newer ones are left out until they are used."""
        given = asdict(self) | {"columns": list(self.columns)}
        return {name: value for name, value in given.items() if value or name not in _NEWER_OPTIONS}


_NEWER_OPTIONS = ("shift", "positions", "shuffle_documents", "columns")


def counting(lengths: Array) -> Array:
    """Return 0 to length - 1, for each length in turn."""
    return np.asarray(np.arange(lengths.sum()) - offsets_of(lengths)[:-1].repeat(lengths))


def shifted(labels: Array) -> Array:
    """Move each label to the token that predicts it."""
    moved = np.full(labels.shape, IGNORE, np.int32)
    moved[..., :-1] = labels[..., 1:]
    return moved


def noise_keys(seed: int, passes: Array, loader_seed: int = 0) -> Array:
    """What rows draw their noise from, on each of these passes over their source."""
    return draw(key_of(seed, loader_seed, "noise"), passes)


def highest_id(view: "View") -> int:
    """Return the highest id in a split. It reads all of them."""
    names = [n for n, c in view.stored_columns.items() if c.meaning in ("ids", "target_ids")]
    batches = view.stored.record_batches()
    highest = (Column(batch[name]).values.max(initial=0) for batch in batches for name in names)
    return int(max(highest, default=0))


class View:
    """Training rows over a stored split, by index, as numpy arrays."""

    pads_left = False
    joins_rows = False  # whether a training row may hold several stored ones
    rest_rows = 0  # see `with_rest`
    makes: ClassVar[Columns] = {}  # what its batches hold beside the stored columns

    def __init__(self, output: OutputDir, manifest: Manifest, split: str, options: Options) -> None:
        self.output, self.manifest, self.options = output, manifest, options
        self.seq_len = max(options.seq_len, manifest.splits[split].longest_row)
        self.stored = StoredSplit(output, split, manifest.splits[split], manifest.fingerprint)
        self.split = split
        self.stored_columns = manifest.columns or older.columns_of(manifest, self.stored.schema)
        batched = {
            name: column
            for name, column in self.stored_columns.items()
            if (column.in_batch or name in options.columns)
            and (self.stored.info.labelled or column.meaning not in LABEL_MEANINGS)
        }
        self.names = list(batched)
        # What a table holds for a trainer or for the user, and a batch does not.
        self.beside = [
            name
            for name, column in self.stored_columns.items()
            if name not in batched and column.meaning in ("ids", "kept")
        ]
        self.padding = Padding(manifest.tokenizer.pad_id, self.pads_left, batched | self.makes)
        self.special = manifest.special_tokens or SpecialTokens()
        self.open()

    def open(self) -> None:
        """Work out what indexing needs, or refuse the options."""

    @property
    def can_join_batches(self) -> bool:
        """Whether to read several batches as one. Every column must then be `seq_len` wide."""
        return False

    def __len__(self) -> int:
        raise NotImplementedError

    def batch(self, indices: Array, keys: Array) -> Batch:
        """One or more rows, padded to the longest. `keys` come from `noise_keys`."""
        raise NotImplementedError

    def lengths(self, indices: Array) -> Array:
        return np.full(len(indices), self.seq_len)

    def stored_rows(self, index: int, key: Array) -> list[int]:
        """All the stored rows that a training row is made of."""
        return [index]

    def in_segments(self, breaks: tuple[int, ...]) -> "View":
        """A view whose first rows stay as they were when the split ended at each of these rows."""
        return self

    def with_seq_len(self, seq_len: int) -> Self:
        options = replace(self.options, seq_len=seq_len)
        return type(self)(self.output, self.manifest, self.split, options)

    def token_runs(self, indices: Array) -> tuple[Array, Array]:
        """In a view that joins rows: the starts and stops of the tokens that some rows hold."""
        raise NotImplementedError

    def with_rest(self, starts: Array, stops: Array) -> "View":
        """Return a view that has `rest_rows` more indices past its end, for just these tokens."""
        raise NotImplementedError

    def require_room(self) -> None:
        if self.options.seq_len < self.manifest.seq_len:
            raise InputError(
                f"{self.output.root} holds rows of up to {self.manifest.seq_len} tokens, and "
                f"loading never cuts one. Prepare it again with --seq-len {self.options.seq_len}."
            )

    def masker(self) -> Masker:
        tokenizer, words = self.manifest.tokenizer, None
        if self.options.whole_words:
            words = self.output.words(tokenizer.digest)
            if self.manifest.has_words and not is_whole_array(words):
                raise DamagedError(f"{words} is damaged. Run the command that made it again.")
            if not words.is_file():
                raise InputError(f"whole_words needs {words}. Synthetic rows have no words.")
        return Masker(self.special, tokenizer.vocab_size, self.options.mask_rate, words)

    def rows(self, indices: Sequence[int], epoch: int = 0, *, full_width: bool = False) -> Batch:
        """Like `batch`, also for no rows; with `full_width`, padded to `seq_len`."""
        wanted = np.array(indices if len(indices) else [0], np.int64)
        if not len(self):
            return self.no_rows()
        batch = self.batch(wanted, noise_keys(self.options.seed, np.full(len(wanted), epoch)))

        def width(name: str) -> int:
            return (self.padding.columns.get(name, NUMBER).width or self.seq_len) * full_width

        return {n: self.padding.to_width(n, v[: len(indices)], width(n)) for n, v in batch.items()}

    def no_rows(self) -> Batch:
        """The columns of an empty split."""
        empty = np.empty((0, self.seq_len), np.int32)
        return {"input_ids": empty, "attention_mask": empty, "labels": empty}

    def runs(self) -> Iterator[range]:
        """Every index, in runs that are worth a batch."""
        step = max(_TOKENS_PER_RUN // self.seq_len, 1)
        return (range(at, min(at + step, len(self))) for at in range(0, len(self), step))

    def collate(self, rows: Sequence[Mapping[str, Any]]) -> Batch:
        """Rows from `batch` or from `table` as one batch."""
        names = [name for name in rows[0] if name not in ("use_cache", "seq_lengths", *self.beside)]
        cells = {name: [row[name] for row in rows] for name in names}
        for name in names:
            if not self.padding.knows(name) and len(set(map(np.shape, cells[name]))) > 1:
                raise InputError(
                    f"collate does not know what to pad the added column {name!r} with. Pad it to "
                    "one length first, or add it to the batch after collate."
                )
        return self.padding.batch(cells)

    def unpadded(self, batch: Batch) -> dict[str, pa.Array]:
        mask, found = batch["attention_mask"].astype(bool), {}
        for name, values in batch.items():
            if values.ndim == 1:
                found[name] = columns.scalars(values, np.int64)
            elif name != "attention_mask":
                real = values != IGNORE if name in self.padding.named("target_ids") else mask
                found[name] = columns.nest(columns.scalars(values[real], np.int32), real.sum(1))
        return found

    def padded(self, flat: Batch, lengths: Array) -> Batch:
        """Pad rows that are given end to end. Positions take the place of a mask."""
        batch = {}
        for name, values in flat.items():
            batch[name], real = self.padding.spread(name, values, lengths, self.seq_len)
        if "position_ids" not in batch:
            return {"input_ids": batch["input_ids"], "attention_mask": real} | batch
        batch["position_ids"][~real] = counting(self.seq_len - lengths)  # one more document
        return batch

    def flat_table(self, flat_rows: Callable[[Array], tuple[Batch, Array]]) -> pa.Table:
        """Write out rows that a function gives end to end, with their lengths."""

        def made(run: range) -> dict[str, pa.Array]:
            flat, lengths = flat_rows(np.array(run, np.int64))
            found = {
                name: columns.nest(columns.scalars(values, np.int32), lengths)
                for name, values in flat.items()
            }
            if "position_ids" in flat:
                starts = np.flatnonzero(flat["position_ids"] == 0)
                sizes = columns.scalars(np.diff(starts, append=lengths.sum()), np.int32)
                counts = np.diff(starts.searchsorted(offsets_of(lengths)))
                found["seq_lengths"] = columns.nest(sizes, counts)
            return found

        return self.spooled(made)

    def table(self, epoch: int) -> pa.Table:
        """The rows, unpadded. Here they are written out; a subclass may copy nothing."""
        return self.spooled(lambda run: self.unpadded(self.rows(run, epoch)))

    def spooled(self, made: Callable[[range], dict[str, pa.Array]]) -> pa.Table:
        batches = (pa.record_batch(made(run)) for run in self.runs())
        first = next(batches, None) or pa.record_batch(made(range(0)))
        return spooled(chain([first], batches), first.schema)
