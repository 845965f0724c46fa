"""Weighted mixtures of plain iterables, which have no length and no random access."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import count, islice
from typing import Any, NoReturn

import numpy as np

from prepkit.errors import InputError
from prepkit.loading.mix_config import MixConfig

_POSITION_BATCH_SIZE = 4096
_END = object()


class _Cycle:
    """A source's items, pass after pass. It looks one ahead, to know when a pass is over."""

    def __init__(self, name: str, source: Iterable[Any]) -> None:
        self._name = name
        self._source = source
        self.passes = 0  # that are finished
        self._start_pass()

    def _start_pass(self) -> None:
        if hasattr(self._source, "set_epoch"):  # a shuffled `datasets` stream shuffles anew
            self._source.set_epoch(self.passes)
        self._items = iter(self._source)
        self._next_item = next(self._items, _END)
        if self._next_item is _END and self.passes:
            raise InputError(
                f"The source {self._name!r} cannot start again: give a list, or an object with "
                "__iter__."
            )
        if self._next_item is _END:
            raise InputError(f"The source {self._name!r} is empty.")

    def take(self) -> Any:
        if self._next_item is _END:
            self._start_pass()
        item = self._next_item
        self._next_item = next(self._items, _END)
        if self._next_item is _END:
            self.passes += 1
        return item


class IterableMixture:
    """What `prepkit.mix` returns when some source is not a prepared dataset."""

    resumable = False

    def __init__(self, sources: Mapping[str, Iterable[Any]], config: MixConfig) -> None:
        if config.by == "tokens" or config.tokens:
            raise self.refusal("weigh by tokens, which it cannot count beforehand")
        if config.passes:
            raise self.refusal("be limited by passes, as it cannot count its rows beforehand")
        self.names = list(sources)
        self._sources = sources
        self._config = config
        self._interleaving = config.interleaving(np.ones(len(sources)))
        self._unread_cycles: list[_Cycle] | None = self._open()  # an empty source is refused now

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_unread_cycles": None}

    def _open(self) -> list[_Cycle]:
        return [_Cycle(name, source) for name, source in self._sources.items()]

    @staticmethod
    def refusal(action: str) -> InputError:
        """Return the error for something that only a mixture of prepared datasets can do."""
        return InputError(
            f"A mixture of plain iterables cannot {action}. Prepare each source, and mix what "
            "prepkit.load returns."
        )

    def state_dict(self) -> NoReturn:
        raise self.refusal("resume")

    def load_state_dict(self, state: object) -> NoReturn:
        raise self.refusal("resume")

    def _turns(self) -> Iterator[int]:
        """Yield the number of the source that gives each item, for ever."""
        for start in count(0, _POSITION_BATCH_SIZE):
            stop = start + _POSITION_BATCH_SIZE
            positions = self._config.positions(start, stop, size=None, epoch=0)
            sources, _ = self._interleaving.at(positions)
            yield from sources.tolist()

    def __iter__(self) -> Iterator[Any]:
        cycles = self._unread_cycles or self._open()
        self._unread_cycles = None
        stop = self._config.stop
        last_shares = self._config.schedule.shares[-1]
        # A source whose weight ends at 0 might never run out.
        awaited = [cycle for cycle, share in zip(cycles, last_shares, strict=True) if share]
        for source in islice(self._turns(), self._config.rows):
            yield cycles[source].take()
            if stop == "first" and cycles[source].passes:
                return
            if stop == "all" and all(cycle.passes for cycle in awaited):
                return
