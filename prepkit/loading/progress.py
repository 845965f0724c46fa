"""How far each source has been read, in a form that outlasts a change of the run.

A source is read in passes, and a pass maps its positions to the rows by a permutation. A *cursor*
counts positions from the start of the pass that the source was in when the run last changed.
"""

import math
from collections import defaultdict
from contextlib import suppress
from typing import Any, Self

import numpy as np
import pyarrow as pa
import xxhash
from msgspec import Struct, field
from msgspec.structs import replace

from prepkit.errors import InputError
from prepkit.kernels.columns import Array, as_numpy
from prepkit.loading.mapped_columns import MappedColumn
from prepkit.loading.order import Shuffle, permute, random_bits, random_key
from prepkit.loading.views import View
from prepkit.loading.views.base import noise_keys
from prepkit.store.digest import digest
from prepkit.store.index import brief_manifest

# What seeds a source's passes: a mixture's seed, the epoch, and the source's name in that mixture.
PassOrder = tuple[int, int, str | None]


def rows_and_keys(
    view: View, order: PassOrder, passes: Array, positions: Array, size: int, shuffle: Shuffle
) -> tuple[Array, Array]:
    """Return the rows at positions of passes over `size` rows, and the keys of their noise."""
    seed, epoch, name = order
    if name is None:  # it is read alone, once an epoch
        tweaks = None
        noise_counters = np.full(len(positions), epoch)
    else:
        tweaks = random_bits(random_key(seed, epoch, name), passes)
        noise_counters = tweaks
    keys = noise_keys(view.options.seed, noise_counters, shuffle.seed)
    return shuffle.rows(positions, size, epoch, tweaks), keys


def _rows_hash(view: View, start: int, stop: int) -> str:
    """Hash what a range of stored rows gives to batches, however it lies in parts."""
    stored = view.stored
    names = [
        name
        for name, column in view.stored_columns.items()
        if column.in_batch or column.meaning == "ids"
    ]
    hashes = defaultdict[tuple[str, int], Any](xxhash.xxh3_64)  # by column and depth of lists
    if start < stop:
        first_row = stored.part_at(start)[1] if start else 0
        for batch in stored.record_batches(start):
            skipped = max(start - first_row, 0)
            rows = batch.slice(skipped, max(stop - first_row - skipped, 0))
            for name in names:
                values = rows[name]
                depth = 0
                while pa.types.is_large_list(values.type):
                    hashes[name, depth].update(np.diff(as_numpy(values.offsets)).tobytes())
                    values = values.flatten()
                    depth += 1
                hashes[name, depth].update(MappedColumn(values).values.tobytes())
            first_row += batch.num_rows
            if first_row >= stop:
                break
    return digest([hashes[key].hexdigest() for key in sorted(hashes)])[:16]


def saved_options(view: View) -> dict[str, Any]:
    """Return what shapes a view's rows, as a loader's state records it."""
    return view.options.as_saved() | {"layout": view.manifest.layout}


class SourceContent(Struct, frozen=True):
    """What a source held, by which a later one is recognised as the same with more at its end."""

    version: str
    fingerprint: str
    documents: int
    parts: int
    earlier_parts_hash: str = field(name="head")  # without the last, which a new file may join
    options: dict[str, Any]
    last_rows_hash: str = field(default="", name="last_part")  # of the rows in the last part

    @classmethod
    def of(cls, view: View) -> Self:
        stored = view.stored
        last_part = stored.part_count - 1
        return cls(
            version=view.manifest.fingerprint[:16],
            fingerprint=stored.info.fingerprint[:16],
            documents=stored.info.rows,
            parts=stored.part_count,
            earlier_parts_hash=stored.checksums_before(last_part)[:16],
            options=saved_options(view),
            last_rows_hash=_rows_hash(view, stored.first_row_of(last_part), stored.info.rows),
        )

    def _known_last_rows_hash(self, view: View) -> str | None:
        """Return `last_rows_hash`. If the state lacks it, hash the output as it was then."""
        if self.last_rows_hash:
            return self.last_rows_hash
        with suppress(InputError):
            manifest = brief_manifest(view.output, self.version)
            old_view = type(view)(view.output, manifest, view.split, view.options)
            return SourceContent.of(old_view).last_rows_hash
        return None

    def is_start_of(self, view: View) -> bool:
        """Return whether a view's first stored rows are the ones that this source held."""
        stored = view.stored
        if stored.part_count < self.parts or stored.info.rows < self.documents:
            return False
        if digest(stored.checksums(self.parts), view.manifest.label_names)[:16] == self.fingerprint:
            return True
        if not stored.checksums_before(self.parts - 1).startswith(self.earlier_parts_hash):
            return False
        first_row = stored.first_row_of(self.parts - 1)
        return _rows_hash(view, first_row, self.documents) == self._known_last_rows_hash(view)


class SourceProgress(Struct, frozen=True, omit_defaults=True):
    """How far one source has been read, and what has happened to it in the pass under way."""

    content: SourceContent
    order: PassOrder  # of the pass under way
    size: int  # the rows in that pass
    passes: int = 0  # that are finished
    position: int = field(default=0, name="at")  # every earlier one of this pass has been read
    # As bits in hexadecimal: which positions from `position` on have been read too.
    ahead_hex: str = field(default="0", name="ahead")
    # For each time that it grew in this pass: the first position to move, and the size before.
    growths: tuple[tuple[int, int], ...] = ()
    # If rows join documents: how many documents it had before each growth.
    breaks: tuple[int, ...] = ()
    # If seq_len has changed in this pass: how far it was then, and the rows made of what was left.
    before_resize: "SourceProgress | None" = field(default=None, name="earlier")
    leftover_rows: int = field(default=0, name="rest")

    @property
    def ahead_bits(self) -> int:
        return int(self.ahead_hex, 16)

    @property
    def read_ahead(self) -> Array:
        """The positions from `position` on that have been read."""
        bits = self.ahead_bits
        as_bytes = bits.to_bytes(math.ceil(bits.bit_length() / 8), "little")
        flags = np.unpackbits(np.frombuffer(as_bytes, np.uint8), bitorder="little")
        return self.position + np.flatnonzero(flags)

    @property
    def drawn(self) -> int:
        """How many rows have been read, in all passes."""
        return self.passes * self.size + self.position + self.ahead_bits.bit_count()

    def cursors(self, draws: Array) -> Array:
        """Return the cursors of the rows that come so many draws from now, past those read."""
        unread_before = self.read_ahead - np.arange(self.ahead_bits.bit_count())
        skipped = unread_before.searchsorted(self.position + draws, "right")
        return np.asarray(self.position + draws + skipped)

    def _before_growth(self, positions: Array, shuffle: Shuffle) -> tuple[Array, Array]:
        """Trace positions of this pass back to the time before the source grew.

        What was unread when it grew is shuffled together with what was new. So each result is a
        position in the pass as it began, or else, where the returned mask is set, a new row.
        """
        positions = positions.copy()
        is_new_row = np.zeros(len(positions), bool)
        size = self.size
        for first_moved, size_before in reversed(self.growths):
            if shuffle.enabled:
                is_moved = ~is_new_row & (positions >= first_moved)
                positions[is_moved] = first_moved + permute(
                    positions[is_moved] - first_moved,
                    size - first_moved,
                    seed=shuffle.seed % 2**63,
                    epoch=size,
                )
            is_new_row |= positions >= size_before
            size = size_before
        return positions, is_new_row

    def rows_under_way(self, view: View, positions: Array, shuffle: Shuffle) -> tuple[Array, Array]:
        """Return the rows at positions of this pass, and the keys of their noise.

        The pass keeps its order, and takes in the rows that came later.
        """
        traced, is_new_row = self._before_growth(positions, shuffle)
        size = self.growths[0][1] if self.growths else self.size
        first_row = 0
        if self.before_resize:  # the leftover rows lie past the view's end, and come last
            traced[~is_new_row] -= size - self.leftover_rows
            size = self.leftover_rows
            first_row = len(view)
        passes = np.full(len(positions), self.passes)
        old_positions = np.where(is_new_row, 0, traced)
        rows, keys = rows_and_keys(view, self.order, passes, old_positions, size, shuffle)
        return np.where(is_new_row, traced, first_row + rows), keys

    def rows_at(
        self, view: View, cursors: Array, later_order: PassOrder, shuffle: Shuffle
    ) -> tuple[Array, Array]:
        """Return the rows at cursors of this pass or of later ones, and the keys of their noise."""
        # A cursor is below 0 where the unread tokens were packed into more rows than all are.
        later_passes, positions = np.divmod(np.maximum(cursors, 0), self.size)
        passes = self.passes + later_passes
        rows, keys = rows_and_keys(view, later_order, passes, positions, self.size, shuffle)
        is_this_pass = later_passes == 0
        rows[is_this_pass], keys[is_this_pass] = self.rows_under_way(
            view, cursors[is_this_pass], shuffle
        )
        return rows, keys

    def after(self, draws: int, cursors: Array, later_order: PassOrder) -> "SourceProgress":
        """Return the progress once the next `draws` rows are read, and also those at `cursors`."""
        position = int(self.cursors(np.array([draws]))[0])
        read = {*self.read_ahead.tolist(), *cursors.tolist()}
        while position in read:
            position += 1
        ahead_bits = sum(1 << (cursor - position) for cursor in read if cursor > position)
        if position < max(self.size, 1):
            return replace(self, position=position, ahead_hex=f"{ahead_bits:x}")
        finished, position = divmod(position, max(self.size, 1))
        return SourceProgress(
            content=self.content,
            order=later_order,
            size=self.size,
            passes=self.passes + finished,
            position=position,
            ahead_hex=f"{ahead_bits:x}",
            breaks=self.breaks,
        )

    def grown(self, view: View) -> "SourceProgress":
        """Return where the source goes on in a view that has more rows at its end."""
        breaks = (*self.breaks, self.content.documents) if view.joins_rows else ()
        unread = self.size - self.position
        ahead_bits = self.ahead_bits
        if ahead_bits.bit_length() > unread:  # forget what was read of the next pass
            ahead_bits &= (1 << unread) - 1
        return replace(
            self,
            content=SourceContent.of(view),
            size=len(view.in_segments(breaks)),
            ahead_hex=f"{ahead_bits:x}",
            growths=(*self.growths, (self.position + ahead_bits.bit_length(), self.size)),
            breaks=breaks,
        )


class ResumePoint(Struct, frozen=True):
    """How far an epoch had come at some step, such as the one at which the run last changed."""

    step: int
    rows: int  # that the epoch had given by then
    tokens: int
    sources: dict[str, SourceProgress]

    @classmethod
    def at_start(cls) -> Self:
        return cls(step=0, rows=0, tokens=0, sources={})
