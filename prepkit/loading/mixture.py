"""Weighted mixtures: of prepared datasets, with random access, and of plain iterables."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import count, islice
from numbers import Real
from typing import Any, NoReturn

import numpy as np

from prepkit.errors import InputError, require_at_least, unknown
from prepkit.kernels.columns import Array, scalars
from prepkit.loading.dataset import Indexed, Rows
from prepkit.loading.feed import RowIndices, RowSampler
from prepkit.loading.order import Shuffle, key_of, permute_within
from prepkit.loading.progress import Order, ResumePoint
from prepkit.loading.schedule import Interleaving, Schedule
from prepkit.loading.tables import SOURCE, joined_table, row_order
from prepkit.store.digest import digest
from prepkit.store.manifest import step_column_name

MAX_BLOCK_SIZE = 1 << 16  # a block is ordered whole
_POSITIONS_KEPT = 1024


@dataclass(frozen=True)
class MixConfig:
    """The arguments of `prepkit.mix`, other than the sources."""

    schedule: Schedule
    by: str
    stop: str
    seed: int
    block_size: int
    rows: int | None
    batch_size: int | None
    tokens: int | None = None
    passes: list[float | None] | None = None  # by source

    def interleaving(self, row_sizes: Array, first_step: int = 0) -> Interleaving:
        if self.batch_size is None and len(self.schedule.steps) > 1:
            raise InputError(
                "A schedule counts training steps, so it needs the rows in a step. Give the "
                "mixture to prepkit.loader, or give mix() batch_size=, for all ranks together."
            )
        return Interleaving(self.schedule, self.batch_size or 1, row_sizes, self.seed, first_step)

    def positions(self, start: int, stop: int, size: int | None, epoch: int) -> Array:
        """Where in the even interleaving each of these positions reads."""
        positions = np.arange(start, stop)
        if self.block_size == 1:
            return positions
        tweaks = np.full(len(positions), key_of(self.seed, epoch, "blocks"))
        return permute_within(positions, size, self.block_size, tweaks)


def most_passes(
    given: float | Mapping[str, float] | None, names: list[str]
) -> list[float | None] | None:
    if given is None:
        return None
    by_name = given if isinstance(given, Mapping) else dict.fromkeys(names, given)
    for name, passes in by_name.items():
        if name not in names:
            raise unknown("source in passes:", str(name), names)
        if not (isinstance(passes, Real) and 0 < float(passes) < 2**40):
            raise InputError(f"passes must be above 0, not {passes!r}.")
    return [float(by_name[name]) if name in by_name else None for name in names]


def _shape(rows: Rows) -> dict[str, Any]:
    """What the sources of one batch must agree on."""
    batch = rows.view.rows([0])
    return {
        "columns": sorted(batch),
        "kinds of labels": [(v.ndim, v.dtype.kind == "f") for _, v in sorted(batch.items())],
        "classes": rows.label_names,
        "padding": rows.view.padding,
        "cu_seq_lens": rows.feed.flatten,
        "numpy": rows.is_numpy,
        "shift": rows.view.options.shift,
    }


def _require_alike(sources: Mapping[str, Rows]) -> None:
    for name, rows in sources.items():
        if not len(rows):
            raise InputError(f"The source {name!r} is empty. Leave it out of the mixture.")
    (first_name, first), *others = sources.items()
    shape = _shape(first)
    for name, rows in others:
        ours, theirs = first.view.manifest.tokenizer, rows.view.manifest.tokenizer
        if ours.digest != theirs.digest:
            raise InputError(
                f"The sources {first_name!r} and {name!r} come from different tokenizers "
                f"({ours.name} {ours.digest[:8]}, {theirs.name} {theirs.digest[:8]}). "
                "Prepare both with one."
            )
        recipes = [each.view.manifest.recipe["name"] for each in (first, rows)]
        remedy = "Load both the same way."
        if recipes[0] != recipes[1]:
            remedy = f"Two recipes made them, {' and '.join(recipes)}. Prepare both with one."
        for (what, one), other in zip(shape.items(), _shape(rows).values(), strict=True):
            if one != other:
                raise InputError(
                    f"The sources {first_name!r} and {name!r} cannot share a batch: they differ "
                    f"in their {what} ({one} and {other}). {remedy}"
                )


class MixedFeed(RowSampler):
    def __init__(self, sources: Mapping[str, Rows], blend: MixConfig) -> None:
        self.sources, self.blend = sources, blend
        feeds = [(name, rows.feed.fingerprint) for name, rows in sources.items()]
        views = [rows.view for rows in sources.values()]
        flatten = next(iter(sources.values())).feed.flatten
        # An argument that is newer than a loader's state stays out of it until it is used.
        named = asdict(replace(blend, batch_size=None))
        named = {name: v for name, v in named.items() if v or name not in ("tokens", "passes")}
        super().__init__(views, digest(feeds, named), flatten=flatten)
        self.names, self.block_size = list(sources), blend.block_size

    @cached_property
    def sizes(self) -> Array:
        return np.array(list(map(len, self.views)))

    @property
    def row_tokens(self) -> Array:
        return np.asarray(np.array([view.stored.info.tokens for view in self.views]) / self.sizes)

    def settings(self) -> dict[str, Any]:
        found = vars(self.blend) | {
            "schedule": digest(self.blend.schedule)[:16],
            "sources": self.names,
        }
        return {name: value for name, value in found.items() if name != "batch_size"}

    def mix_arguments(self) -> dict[str, Any]:
        return asdict(self.blend) | {"sources": self.names}

    def order(self, source: int, epoch: int) -> Order:
        return self.blend.seed, epoch, self.names[source]

    def for_steps_of(self, rows: int) -> "MixedFeed":
        if self.blend.batch_size not in (None, rows):
            raise InputError(
                f"The mixture was made for steps of {self.blend.batch_size} rows, not {rows}."
            )
        return MixedFeed(self.sources, replace(self.blend, batch_size=rows))

    @cached_property
    def interleaving(self) -> Interleaving:
        row_sizes = self.row_tokens if self.blend.by == "tokens" else np.ones(len(self.views))
        found = self.blend.interleaving(row_sizes, self.since.step if self.since else 0)
        if self.blend.passes:
            found.limit(self._rows_left(np.inf))
        return found

    def _rows_left(self, usual_passes: float) -> Array:
        passes = [own or usual_passes for own in self.blend.passes or [None] * len(self.views)]
        drawn = list(map(self.drawn, range(len(self.views))))
        return np.asarray(np.maximum(np.floor(np.array(passes) * self.sizes) - drawn, 0))

    def _end_of_tokens(self, tokens: int, end: int | None) -> int:
        """The most rows that hold no more than so many."""
        row_tokens = self.row_tokens
        most = min(int(tokens / row_tokens.min()) + 1, 2**62 if end is None else end)
        return bisect_right(
            range(1, most + 1),
            tokens + 1e-6,
            key=lambda n: float(self.drawn_before(n) @ row_tokens),
        )

    @cached_property
    def size(self) -> int | None:
        blend, earlier = self.blend, self.since or ResumePoint(0, 0, 0, {})
        ends = [self.interleaving.end if blend.passes else None]
        ends += [max(blend.rows - earlier.rows, 0)] if blend.rows else []
        if blend.stop != "restart":
            ends.append(self.interleaving.end_of(self._rows_left(1), of_all=blend.stop == "all"))
        end = min((own for own in ends if own is not None), default=None)
        return (
            self._end_of_tokens(max(blend.tokens - earlier.tokens, 0), end) if blend.tokens else end
        )

    def turns(self, start: int, stop: int, epoch: int) -> tuple[Array, Array]:
        return self.interleaving.at(self.blend.positions(start, stop, self.size, epoch))

    def drawn_before(self, position: int) -> Array:
        return self.interleaving.drawn_before(position)


class Mixture(Indexed):
    """Its rows come in training order: that of a loader with the default seed."""

    resumable = True
    feed: MixedFeed

    def __init__(self, sources: Mapping[str, Rows], blend: MixConfig) -> None:
        _require_alike(sources)
        super().__init__(MixedFeed(sources, blend), numpy=next(iter(sources.values())).is_numpy)
        self.names = list(sources)
        self.beside |= {step_column_name(SOURCE, self.beside)}
        self._kept: tuple[tuple[int, int], RowIndices] | None = None

    def pick(self, position: int) -> RowIndices:
        run, place = divmod(position, _POSITIONS_KEPT)
        if self._kept is None or self._kept[0] != (self.epoch, run):
            start = run * _POSITIONS_KEPT
            stop = min(start + _POSITIONS_KEPT, self.feed.size or start + _POSITIONS_KEPT)
            picks = self.feed.picks(start, stop, self.epoch, Shuffle(enabled=True))
            self._kept = (self.epoch, run), picks
        return self._kept[1].at(slice(place, place + 1))

    def to_hf(self, rows: int | None = None, batch_size: int | None = None) -> Any:
        """The rows in order, unpadded and with their `source`, as a `datasets.Dataset`.

        It lies over the sources' own tables, so a row that comes twice is not copied.

        Args:
            rows: At most so many. A mixture that has no end needs it.
            batch_size: Rows in a step of all ranks, for a schedule.
        """
        import pyarrow as pa
        from datasets import Dataset
        from datasets.table import InMemoryTable

        require_at_least(1, rows=rows, batch_size=batch_size)
        feed = self.feed.for_steps_of(batch_size) if batch_size else self.feed
        ends = [end for end in (rows, feed.size) if end is not None]
        if not ends:
            raise InputError(
                "This mixture has no end, so it cannot be a table. Give to_hf() rows=, or give the "
                "mixture rows, tokens, passes or another stop."
            )
        order = scalars(row_order(feed, min(ends), self.epoch), np.uint64)
        return Dataset(
            joined_table(feed, self.epoch),
            indices_table=InMemoryTable(pa.table({"indices": order})),
            fingerprint=digest(feed.fingerprint, feed.blend.batch_size, ends, self.epoch)[:16],
        )

    def report(
        self, steps: int | None = None, batch_size: int | None = None
    ) -> dict[str, dict[str, float]]:
        """What each source gives in that many steps of `batch_size` rows, or in one epoch."""
        require_at_least(1, steps=steps, batch_size=batch_size)
        feed = self.feed.for_steps_of(batch_size) if batch_size else self.feed
        if steps and not feed.blend.batch_size:
            raise InputError("Give batch_size, the rows in a step of all ranks together.")
        ends = [end for end in (feed.size, steps and steps * (feed.blend.batch_size or 0)) if end]
        if not ends:
            raise InputError("This mixture has no end. Give the steps and batch_size to report on.")
        rows = feed.interleaving.drawn_before(min(ends))
        tokens, passes = rows * feed.row_tokens, rows / feed.sizes
        return {
            name: {
                "rows": int(rows[at]),
                "tokens": round(tokens[at]),
                "row_share": float(rows[at] / rows.sum()),
                "token_share": float(tokens[at] / tokens.sum()),
                "passes": float(passes[at]),
            }
            for at, name in enumerate(self.names)
        }


_POSITION_BATCH_SIZE = 4096
_END = object()


class _Stream:
    """A source's items, pass after pass. It looks one ahead, to know when it has run out."""

    def __init__(self, name: str, source: Iterable[Any]) -> None:
        self._name, self._source, self.passes = name, source, 0
        self._open()

    def _open(self) -> None:
        if hasattr(self._source, "set_epoch"):  # a shuffled `datasets` stream shuffles anew
            self._source.set_epoch(self.passes)
        self._items = iter(self._source)
        self._ahead = next(self._items, _END)
        if self._ahead is _END:
            cause = "cannot start again: give a list, or an object with __iter__"
            raise InputError(f"The source {self._name!r} {cause if self.passes else 'is empty'}.")

    def take(self) -> Any:
        if self._ahead is _END:
            self._open()
        item, self._ahead = self._ahead, next(self._items, _END)
        self.passes += self._ahead is _END
        return item


class Streams:
    resumable = False

    def __init__(self, sources: Mapping[str, Iterable[Any]], blend: MixConfig) -> None:
        if blend.by == "tokens" or blend.tokens:
            raise self.refusal("weigh by tokens, which it cannot count beforehand")
        if blend.passes:
            raise self.refusal("be limited by passes, as it cannot count its rows beforehand")
        self._sources, self._blend, self.names = sources, blend, list(sources)
        self._interleaving = blend.interleaving(np.ones(len(sources)))
        self._unread: list[_Stream] | None = self._open()  # an empty source is refused now

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_unread": None}

    def _open(self) -> list[_Stream]:
        return [_Stream(name, source) for name, source in self._sources.items()]

    @staticmethod
    def refusal(what: str) -> InputError:
        return InputError(
            f"A mixture of plain iterables cannot {what}. Prepare each source, and mix what "
            "prepkit.load returns."
        )

    def state_dict(self) -> NoReturn:
        raise self.refusal("resume")

    def load_state_dict(self, state: object) -> NoReturn:
        raise self.refusal("resume")

    def _order(self) -> Iterator[int]:
        for start in count(0, _POSITION_BATCH_SIZE):
            positions = self._blend.positions(start, start + _POSITION_BATCH_SIZE, None, 0)
            yield from self._interleaving.at(positions)[0].tolist()

    def __iter__(self) -> Iterator[Any]:
        streams, self._unread = self._unread or self._open(), None
        stop, last_shares = self._blend.stop, self._blend.schedule.shares[-1]
        # A source whose weight ends at 0 might never run out.
        awaited = [stream for stream, share in zip(streams, last_shares, strict=True) if share]
        for source in islice(self._order(), self._blend.rows):
            yield streams[source].take()
            if stop == "first" and streams[source].passes:
                return
            if stop == "all" and all(stream.passes for stream in awaited):
                return
