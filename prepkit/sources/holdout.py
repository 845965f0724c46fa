"""Drawing a validation split. Records that share a prompt or a passage stay on one side.

A record's side follows from a hash of its content, so it holds in any file, order or form.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
import xxhash
from msgspec import Struct

Side = Literal["train", "validation"]

_MIN_PASSAGE_CHARACTERS = 100
# A paragraph or a first turn that more of a sample's prompts have is a template, and no passage.
_MIN_COMMON_COUNT = 50
_MIN_COMMON_FRACTION = 0.05


class Shared(NamedTuple):
    """What a record may have in common with others that must then be on its side."""

    texts: list[str]  # passages, documents or queries, each compared whole
    turns: list[str] = []  # noqa: RUF012  those of a prompt, in which a passage may lie


class Holdout(Struct, frozen=True, omit_defaults=True):
    fraction: float
    side: Side
    key: str | None = None  # the column that decides, in place of the content
    common: tuple[int, ...] = ()  # the keys of the data's templates
    # The keys, eight bytes each, whose records follow others that they are linked to.
    moved: bytes = b""

    def side_of(self, key: int) -> Side:
        is_drawn = key < self.fraction * 2**64
        return "validation" if is_drawn != (key in _keys_in(self.moved)) else "train"


@lru_cache(maxsize=4)
def _keys_in(packed: bytes) -> frozenset[int]:
    return frozenset(np.frombuffer(packed, "<u8").tolist())


def key_of(text: str) -> int:
    # With a seed, so that it has nothing to do with the draw of --sample.
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"), seed=1)


def folded(text: str) -> str:
    """Return a text without its case and spacing, in which forms of one record differ."""
    return " ".join(text.casefold().split())


def _candidates(turns: list[str]) -> Iterator[int]:
    """Yield the keys that a prompt may go by, best first: a passage in a turn, then that turn."""
    for turn in turns:
        paragraphs = map(folded, turn.replace("\r\n", "\n").split("\n\n"))
        for paragraph in sorted(paragraphs, key=len, reverse=True):
            if len(paragraph) >= _MIN_PASSAGE_CHARACTERS:
                yield key_of(paragraph)
        yield key_of(folded(turn))


def _whole_prompt(turns: list[str]) -> int:
    return key_of(folded(" ".join(turns)))


def keys_of(shared: Shared, common: Collection[int]) -> list[int]:
    """Return a record's keys. The first decides its side, and the others link it to others."""
    keys = list(map(key_of, shared.texts))
    if shared.turns:
        telling = (key for key in _candidates(shared.turns) if key not in common)
        keys.append(next(telling, None) or _whole_prompt(shared.turns))
    return list(dict.fromkeys(keys))


def common_keys(sample: list[Shared]) -> tuple[int, ...]:
    """Find the instructions that many prompts repeat. Going by one would make one group of all."""
    prompts = {_whole_prompt(shared.turns): shared.turns for shared in sample if shared.turns}
    counts = Counter(key for turns in prompts.values() for key in set(_candidates(turns)))
    in_many = max(_MIN_COMMON_COUNT, _MIN_COMMON_FRACTION * len(prompts))
    in_most = max(len(prompts) / 2, 2)
    return tuple(sorted(key for key, count in counts.items() if count > min(in_many, in_most)))
