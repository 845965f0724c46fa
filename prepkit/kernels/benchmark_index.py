"""Finding a benchmark's items in texts, whatever their case, spacing or layout.

A long question is found where a text holds most of its runs of five words. A short one is found
whole, with its choices or its answer close behind.
"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
import numpy as np
from msgspec import Struct

from prepkit.kernels.columns import Array
from prepkit.kernels.ragged import Ragged, spread
from prepkit.kernels.words import longer_runs, runs_of, words_of
from prepkit.store.commit import new_file, read_json

VERSION = 1
RUN, LONG_WORDS, LEAST_WORDS = 5, 13, 8
_LEAST_WITH_ANSWER = 6
_DOCUMENT_WORDS, _PASSAGE_WORDS = 400, 100  # an item as long as that is looked for in passages
_COMMON = 20  # a run that more items have is boilerplate, and says nothing
_SPREAD = np.uint64(0x9E3779B97F4A7C15)


class Item(Struct, frozen=True, array_like=True):
    benchmark: str
    origin: str
    question: str
    answers: list[str]
    others: list[str]  # wrong choices, or further texts


class _Short(NamedTuple):
    item: int
    question: bytes  # its words' hashes, four bytes each
    answers: list[bytes]
    choices: list[bytes]  # the answers too
    is_generic: bool  # other items ask the same

    def is_in(self, text: bytes) -> bool:
        asked, total = len(self.question) // 4, sum(map(len, self.choices)) // 4
        start = -1
        while (start := text.find(self.question, start + 1)) >= 0:
            after = text[start + 4 * asked : start + 4 * (asked + 2 * total + 30)]
            found = [len(choice) // 4 for choice in self.choices if choice in after]
            is_most = 2 * len(found) > len(self.choices)
            if len(found) == len(self.choices) or (is_most and asked + sum(found) >= LEAST_WORDS):
                return True
            for answer in [] if self.is_generic else self.answers:
                is_next = answer in after[: len(answer) + 4 * 8]
                if is_next and asked + len(answer) // 4 >= _LEAST_WITH_ANSWER:
                    return True
        return False


class _Lookup:
    """From hashes to numbers. A table of bits turns away nearly every hash that is not there."""

    def __init__(self, keys: Array, values: Array) -> None:
        order = np.argsort(keys, kind="stable")
        self._keys, self._values = keys[order], values[order]
        self._shift = np.uint64(64 - min(max(len(keys).bit_length() + 4, 16), 26))
        self._is_possible = np.zeros(1 << 64 - int(self._shift), bool)
        self._is_possible[self._slots(keys)] = True

    def _slots(self, keys: Array) -> Array:
        return (keys * _SPREAD >> self._shift).view(np.int64)

    def find(self, keys: Array) -> tuple[Array, Array]:
        """Positions among the keys, and their entries here."""
        places = np.flatnonzero(self._is_possible.take(self._slots(keys)))
        starts, stops = (self._keys.searchsorted(keys[places], side) for side in ("left", "right"))
        return places.repeat(stops - starts), spread(starts, stops - starts)

    def values(self, entries: Array) -> Array:
        return self._values.take(entries)


def _passages(words: Array) -> list[Array]:
    count = len(words) // _PASSAGE_WORDS if len(words) > _DOCUMENT_WORDS else 1
    return np.array_split(words, count)


class Index:
    def __init__(self, items: list[Item]) -> None:
        self.items, self.too_short = items, Counter[str]()
        flat = [text for item in items for text in (item.question, *item.answers, *item.others)]
        rows = iter(words_of(flat).rows())
        parts = [[next(rows) for _ in (0, *item.answers, *item.others)] for item in items]
        has_probe = self._index_long(parts)
        asked = Counter(own[0].tobytes() for own in parts)
        self._shorts, anchors = list[_Short](), dict[int, list[tuple[int, int]]]()
        for number, (item, (question, *rest)) in enumerate(zip(items, parts, strict=True)):
            if number in has_probe:
                continue
            answers = [words for words in rest[: len(item.answers)] if len(words)]
            rest = [words for words in rest if len(words)]
            total, longest = sum(map(len, (question, *rest))), max((question, *rest), key=len)
            if total < (_LEAST_WITH_ANSWER if rest else LEAST_WORDS) or not len(question):
                self.too_short[item.benchmark] += 1
                continue
            for words in (
                w[-RUN:] for w in (question, *answers, longest) if len(w) > 2 or w is longest
            ):
                key = int(runs_of(words, len(words))[0])
                anchors.setdefault(len(words), []).append((key, len(self._shorts)))
            as_bytes = ([words.tobytes() for words in some] for some in (answers, rest))
            is_generic = asked[question.tobytes()] > 1
            self._shorts.append(_Short(number, question.tobytes(), *as_bytes, is_generic))  # type: ignore[call-arg,arg-type]
        self._anchors = {n: _Lookup(*np.array(own, np.uint64).T) for n, own in anchors.items()}

    def _index_long(self, parts: list[list[Array]]) -> set[int]:
        """A probe is a long question, a long worked answer, or a passage of either.

        It gives the items whose question is one.
        """
        probes = [
            (number, place, np.unique(runs_of(passage, RUN)))
            for number, (item, own) in enumerate(zip(self.items, parts, strict=True))
            for place, words in enumerate(own[: 1 + len(item.answers)])
            if len(words) >= (LONG_WORDS if place == 0 else 3 * LONG_WORDS)
            for passage in _passages(words)
        ]
        runs = Ragged.of([own for *_, own in probes], np.uint64)
        owners = np.arange(len(probes)).repeat(runs.lengths)
        _, kind, counts = np.unique(runs.values, return_inverse=True, return_counts=True)
        is_telling = counts[kind] <= _COMMON
        sizes = np.bincount(owners[is_telling], minlength=len(probes))
        is_usable = sizes > LONG_WORDS - RUN
        is_telling &= is_usable[owners]
        self._runs = _Lookup(runs.values[is_telling], owners[is_telling])
        # All of a short probe's runs, falling to 70% of those of 50 words or more.
        self._needed = np.ceil(sizes * np.interp(sizes + RUN - 1, (LONG_WORDS, 50), (1, 0.7)))
        self._item_of = np.array([number for number, *_ in probes], np.int64)
        return {n for (n, place, _), ok in zip(probes, is_usable, strict=True) if ok and not place}

    def _matches(self, words: Ragged) -> Iterator[tuple[int, int]]:
        runs = values = words.values.astype(np.uint64)
        candidates = set[tuple[int, int]]()
        for size in range(1, RUN + 1):
            runs = longer_runs(runs, values, size) if size > 1 else runs
            if lookup := self._anchors.get(size):
                places, entries = lookup.find(runs)
                texts = words.offsets.searchsorted(places, "right") - 1
                candidates |= set(zip(texts.tolist(), lookup.values(entries).tolist(), strict=True))
        for text, short in candidates:
            if self._shorts[short].is_in(words.row(text).tobytes()):
                yield text, self._shorts[short].item
        places, entries = self._runs.find(runs)
        texts = words.offsets.searchsorted(places, "right") - 1
        is_inside = places + RUN <= words.offsets[texts + 1]
        distinct = np.unique((texts << 32 | entries)[is_inside])
        pairs = distinct >> 32 << 32 | self._runs.values(distinct & 0xFFFFFFFF)
        pairs, counts = np.unique(pairs, return_counts=True)
        pairs = pairs[counts >= self._needed[pairs & 0xFFFFFFFF]]
        yield from zip(
            (pairs >> 32).tolist(), self._item_of[pairs & 0xFFFFFFFF].tolist(), strict=True
        )

    def find(self, texts: list[str]) -> list[tuple[int, int]]:
        """Each text that holds an item, with that item, in order."""
        return sorted(set(self._matches(words_of(texts))))

    @classmethod
    def read(cls, path: Path) -> Self | None:
        items = read_json(path, list[Item])
        return None if items is None else cls(items)


def write_items(path: Path, items: list[Item]) -> None:
    with new_file(path) as draft:
        draft.write_bytes(msgspec.json.encode(items))
