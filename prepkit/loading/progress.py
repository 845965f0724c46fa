"""How far each source has been read, in a form that outlasts a change of the run.

A source is read in passes, and a pass is a permutation of its places. A *cursor* counts places from
the start of the pass that the source was in when the run last changed.
"""

from collections import defaultdict
from contextlib import suppress
from typing import Any, Self

import numpy as np
import pyarrow as pa
import xxhash
from msgspec import Struct
from msgspec.structs import replace

from prepkit.errors import InputError
from prepkit.kernels.columns import Array, as_numpy
from prepkit.loading.order import Shuffle, draw, key_of, permute
from prepkit.loading.stored import Column
from prepkit.loading.views import View
from prepkit.loading.views.base import noise_keys
from prepkit.store.digest import digest
from prepkit.store.index import brief_manifest

Order = tuple[int, int, str | None]  # a mixture's seed, the epoch, and its name in that mixture


def rows_at(
    view: View, order: Order, passes: Array, places: Array, size: int, shuffle: Shuffle
) -> tuple[Array, Array]:
    """Return the rows at some places of some passes, with the keys of their noise."""
    seed, epoch, name = order
    tweaks = None if name is None else draw(key_of(seed, epoch, name), passes)
    noise = np.full(len(places), epoch) if tweaks is None else tweaks
    keys = noise_keys(view.options.seed, noise, shuffle.seed)
    return shuffle.rows(places, size, epoch, tweaks), keys


def _rows_hash(view: View, start: int, stop: int) -> str:
    """Hash what a range of stored rows gives to batches, however it lies in parts."""
    stored = view.stored
    hashes = defaultdict[tuple[str, int], Any](xxhash.xxh3_64)
    first_row = stored.part_at(start)[1] if start else 0
    for batch in stored.record_batches(start) if start < stop else ():
        skipped = max(start - first_row, 0)
        rows = batch.slice(skipped, max(stop - first_row - skipped, 0))
        for name, column in view.stored_columns.items():
            if column.in_batch or column.meaning == "ids":
                values, depth = rows[name], 0
                while pa.types.is_large_list(values.type):
                    hashes[name, depth].update(np.diff(as_numpy(values.offsets)).tobytes())
                    values, depth = values.flatten(), depth + 1
                hashes[name, depth].update(Column(values).values.tobytes())
        first_row += batch.num_rows
        if first_row >= stop:
            break
    return digest([hashes[key].hexdigest() for key in sorted(hashes)])[:16]


class Content(Struct, frozen=True):
    """What a source held, so that a later one can be known for the same with more at its end."""

    version: str
    fingerprint: str
    documents: int
    parts: int
    head: str  # of all its parts but the last, which a new small file may join
    options: dict[str, Any]
    last_part: str = ""  # of the rows in that one

    @classmethod
    def of(cls, view: View) -> Self:
        stored, info = view.stored, view.stored.info
        last = stored.part_count - 1
        return cls(
            version=view.manifest.fingerprint[:16],
            fingerprint=info.fingerprint[:16],
            documents=info.rows,
            parts=stored.part_count,
            head=stored.checksums_before(last)[:16],
            options=view.options.stated() | {"layout": view.manifest.layout},
            last_part=_rows_hash(view, stored.first_row_of(last), info.rows),
        )

    def _last_part_in(self, view: View) -> str | None:
        """Return `last_part`. For a state that lacks it, the version of that time tells."""
        if self.last_part:
            return self.last_part
        with suppress(InputError):
            manifest = brief_manifest(view.output, self.version)
            return Content.of(type(view)(view.output, manifest, view.split, view.options)).last_part
        return None

    def is_start_of(self, view: View) -> bool:
        stored = view.stored
        if stored.part_count < self.parts or stored.info.rows < self.documents:
            return False
        if digest(stored.checksums(self.parts), view.manifest.label_names)[:16] == self.fingerprint:
            return True
        if not stored.checksums_before(self.parts - 1).startswith(self.head):
            return False
        first_row = stored.first_row_of(self.parts - 1)
        return _rows_hash(view, first_row, self.documents) == self._last_part_in(view)


class Progress(Struct, frozen=True, omit_defaults=True):
    content: Content
    order: Order  # of the pass under way
    size: int  # its rows
    passes: int = 0  # that are finished
    at: int = 0  # every earlier place of this pass has been read
    ahead: str = "0"  # as bits in hexadecimal: the places from `at` on that have been read too
    growths: tuple[
        tuple[int, int], ...
    ] = ()  # in this pass: the first place to move, the size before
    breaks: tuple[int, ...] = ()  # the documents that it had before each growth, if rows join them
    # If seq_len has changed in this pass: how far it was then, and the rows made of what was left.
    earlier: "Progress | None" = None
    rest: int = 0

    @property
    def read_ahead(self) -> Array:
        raw = (bits := int(self.ahead, 16)).to_bytes(-(-bits.bit_length() // 8), "little")
        return self.at + np.flatnonzero(
            np.unpackbits(np.frombuffer(raw, np.uint8), bitorder="little")
        )

    @property
    def drawn(self) -> int:
        return self.passes * self.size + self.at + int(self.ahead, 16).bit_count()

    def cursors(self, draws: Array) -> Array:
        """Of its first, second, ... row from now on."""
        gaps = self.read_ahead - np.arange(int(self.ahead, 16).bit_count())
        return np.asarray(self.at + draws + gaps.searchsorted(self.at + draws, "right"))

    def before_growth(self, places: Array, seed: int) -> tuple[Array, Array]:
        """For places of this pass: a place in its first size, or else a row that came later.

        What was unread when the source grew is shuffled together with what was new.
        """
        places, is_later, size = places.copy(), np.zeros(len(places), bool), self.size
        for first, before in reversed(self.growths):
            moved = ~is_later & (places >= first)
            if seed >= 0:
                places[moved] = first + permute(places[moved] - first, size - first, seed, size)
            is_later, size = is_later | (places >= before), before
        return places, is_later

    def rows_under_way(self, view: View, places: Array, shuffle: Shuffle) -> tuple[Array, Array]:
        """Return the rows at places of this pass, and the keys of their noise.

        The pass keeps its order, and takes in the rows that came later.
        """
        rows, is_later = self.before_growth(places, shuffle.seed % 2**63 if shuffle.enabled else -1)
        size = self.growths[0][1] if self.growths else self.size
        first_row = 0
        if self.earlier:
            rows[~is_later] -= size - self.rest
            size, first_row = self.rest, len(view)
        passes = np.full(len(places), self.passes)
        picked, keys = rows_at(view, self.order, passes, np.where(is_later, 0, rows), size, shuffle)
        return np.where(is_later, rows, first_row + picked), keys

    def after(self, draws: int, more: Array, order: Order) -> "Progress":
        """Once its next `draws` rows have been read, and those at the cursors `more`."""
        at = int(self.cursors(np.array([draws]))[0])
        read = {cursor for cursor in (*self.read_ahead.tolist(), *more.tolist()) if cursor >= at}
        while at in read:
            at += 1
        ahead = f"{sum(1 << cursor - at for cursor in read if cursor > at):x}"
        if at < max(self.size, 1):
            return replace(self, at=at, ahead=ahead)
        passes, at = divmod(at, max(self.size, 1))
        return Progress(
            self.content, order, self.size, self.passes + passes, at, ahead, (), self.breaks
        )

    def grown(self, view: View) -> "Progress":
        """Where it goes on in a view that has more rows at its end."""
        breaks = (*self.breaks, self.content.documents) if view.joins_rows else ()
        size, unread = len(view.in_segments(breaks)), self.size - self.at
        bits = int(self.ahead, 16) & (1 << unread) - 1 if unread < 1 << 20 else int(self.ahead, 16)
        growths = (*self.growths, (self.at + bits.bit_length(), self.size))
        changes = {"size": size, "ahead": f"{bits:x}", "growths": growths, "breaks": breaks}
        return replace(self, content=Content.of(view), **changes)


class ResumePoint(Struct, frozen=True):
    """Where a run last changed."""

    step: int
    rows: int  # that the epoch had given by then
    tokens: int
    sources: dict[str, Progress]
