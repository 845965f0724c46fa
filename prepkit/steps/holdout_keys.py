"""The keys by which documents are drawn for a validation split.

Documents that have a key in common go to the same side. A key is a hash of a passage or a prompt.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple, Self

import numpy as np
import xxhash

from prepkit.errors import InputError
from prepkit.kernels.columns import Array
from prepkit.sources.parts import DocumentPart

_MIN_RECORDS_TO_JUDGE = 100  # fewer may well be all one group
_MIN_PASSAGE_CHARACTERS = 100
# A paragraph or a first turn that more of a sample's prompts have is a template, and no passage.
_MIN_COMMON_COUNT = 50
_MIN_COMMON_FRACTION = 0.05


class GroupingTexts(NamedTuple):
    """What a document may have in common with others that must then be on its side."""

    passages: list[str]  # passages, documents or queries, each compared whole
    turns: list[str]  # those of a prompt, in which a passage may lie

    @classmethod
    def of(cls, parts: list[DocumentPart]) -> Self:
        passages = [folded(part.text) for part in parts if part.ties == "passage"]
        return cls(passages, [part.text for part in parts if part.ties == "prompt"])


def key_of_text(text: str) -> int:
    # With a seed, so that it has nothing to do with the draw of --sample.
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"), seed=1)


def folded(text: str) -> str:
    """Return a text without its case and spacing, in which forms of one record differ."""
    return " ".join(text.casefold().split())


def _candidate_keys(turns: list[str]) -> Iterator[int]:
    """Yield the keys that a prompt may go by, best first: a passage in a turn, then that turn."""
    for turn in turns:
        paragraphs = map(folded, turn.replace("\r\n", "\n").split("\n\n"))
        for paragraph in sorted(paragraphs, key=len, reverse=True):
            if len(paragraph) >= _MIN_PASSAGE_CHARACTERS:
                yield key_of_text(paragraph)
        yield key_of_text(folded(turn))


def _key_of_whole_prompt(turns: list[str]) -> int:
    return key_of_text(folded(" ".join(turns)))


def keys_of(texts: GroupingTexts, common: Collection[int]) -> list[int]:
    """Return a record's keys. The first decides its side, and the rest link it to other records.

    `common` has the keys of the data's templates, which say nothing about a record.
    """
    keys = list(map(key_of_text, texts.passages))
    if texts.turns:
        uncommon = (key for key in _candidate_keys(texts.turns) if key not in common)
        keys.append(next(uncommon, None) or _key_of_whole_prompt(texts.turns))
    return list(dict.fromkeys(keys))


def common_keys(sample: list[GroupingTexts]) -> tuple[int, ...]:
    """Return the keys of the instructions that many prompts repeat, which would link them all."""
    prompts = {_key_of_whole_prompt(texts.turns): texts.turns for texts in sample if texts.turns}
    counts = Counter(key for turns in prompts.values() for key in set(_candidate_keys(turns)))
    in_many = max(_MIN_COMMON_COUNT, _MIN_COMMON_FRACTION * len(prompts))
    in_most = max(len(prompts) / 2, 2)
    return tuple(sorted(key for key, count in counts.items() if count > min(in_many, in_most)))


def _first_of_each_group(edges: Array, nodes: int) -> Array:
    """Return, for each node, the lowest node that a chain of edges joins it to."""
    # This is union-find, with all the edges at once.
    groups = np.arange(nodes)
    while True:
        ends = groups[edges]
        if (ends[:, 0] == ends[:, 1]).all():
            return groups
        np.minimum.at(groups, ends.max(axis=1), ends.min(axis=1))
        while not np.array_equal(groups[groups], groups):
            groups = groups[groups]


def moved_keys(links: Array, is_in_range: Callable[[int], bool], flag: str) -> bytes:
    """Return the keys that must change sides to stay with the records that they are linked to.

    `links` pairs each record's first key with each of its keys. A group of linked records goes by
    its earliest one, so a file that is added at the end moves no other record.
    """
    keys, first_seen, inverse = np.unique(links.ravel(), return_index=True, return_inverse=True)
    # The keys become the nodes of a graph, numbered in the order in which they are first seen.
    order = np.argsort(first_seen)
    keys = keys[order]
    edges = np.argsort(order)[inverse].reshape(-1, 2)
    groups = _first_of_each_group(edges, len(keys))
    is_loop = edges[:, 0] == edges[:, 1]  # each record has one such link
    records = edges[is_loop, 0]
    largest = np.bincount(groups[records]).max(initial=0)
    if len(records) >= _MIN_RECORDS_TO_JUDGE and 2 * largest > len(records):
        raise InputError(
            f"{flag}: shared queries and passages link {largest:,} of the "
            f"{len(records):,} records, so no fair split keeps them all apart. Name the one column "
            "to keep apart with --split-key."
        )
    is_drawn = np.array(list(map(is_in_range, keys.tolist())), bool)
    deciding = np.unique(records)
    moved = deciding[is_drawn[deciding] != is_drawn[groups[deciding]]]
    return bytes(np.sort(keys[moved]).astype("<u8").tobytes())
