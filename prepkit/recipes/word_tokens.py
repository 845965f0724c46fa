"""Tokens that know their words, and the windows in which a long sentence's tokens become rows."""

from bisect import bisect_left, bisect_right
from typing import NamedTuple

import numpy as np

from prepkit.kernels.columns import Array
from prepkit.recipes.spans import OUTSIDE
from prepkit.tokenize.encoder import Encoder


class WordTokens(NamedTuple):
    """A sentence's tokens, each with the index of its word. Those indices never fall."""

    ids: Array
    word_ids: Array
    offsets: Array | None = None  # each token's start and end in the text, if there is a text

    @property
    def word_starts(self) -> Array:
        """The index of the first token of each word that has one."""
        return np.flatnonzero(np.diff(self.word_ids, prepend=-1))


class TokenWindow(NamedTuple):
    """The tokens of one row. Those before `labelled_start` repeat the last row's, as context."""

    start: int
    labelled_start: int
    end: int


def _word_prefix(encoder: Encoder) -> str:
    """Return the space that a byte-level tokenizer needs before a word, or else nothing."""
    both, first, second = (ids.tolist() for ids in encoder.encode(["a b", "a", "b"], count=False))
    return "" if both == first + second else " "


def encode_words(sentences: list[list[str]], encoder: Encoder) -> list[WordTokens]:
    """Encode each word by itself, as `is_split_into_words` and `add_prefix_space` do."""
    prefix = _word_prefix(encoder)
    texts = [prefix + word if word else "" for words in sentences for word in words]
    encoded_words = iter(encoder.encode(texts))
    encoded = []
    for words in sentences:
        ids_by_word = [next(encoded_words) for _ in words]
        word_ids = np.arange(len(words)).repeat(list(map(len, ids_by_word)))
        encoded.append(WordTokens(np.concatenate(ids_by_word), word_ids))
    return encoded


def encode_texts(
    texts: list[str], word_ends: list[tuple[int, ...]], encoder: Encoder
) -> list[WordTokens]:
    """Encode each text whole. `word_ends` has, for each text, the offsets where its words end."""
    all_ids, all_offsets = encoder.locate(texts)
    encoded = []
    for ends, ids, offsets in zip(word_ends, all_ids.rows(), all_offsets.rows(), strict=True):
        # A token goes with the first word that it touches; a lone space, with the next.
        word_ids = np.searchsorted(ends, offsets[:, 0], side="right")
        word_ids = np.maximum.accumulate(np.minimum(word_ids, len(ends) - 1))
        encoded.append(WordTokens(ids, word_ids, offsets))
    return encoded


def give_entities_a_start(tokens: WordTokens, tags: list[str], word_ends: tuple[int, ...]) -> None:
    """Change `tokens.word_ids` so that each word with a B- tag starts a token, if one can be had.

    A token may begin before an entity and reach into it, as one for `("` or for a whole word does
    when the span starts inside it. The entity would then be lost, or start with an I- tag.
    """
    assert tokens.offsets is not None
    word_ids = tokens.word_ids
    words_with_token = set(word_ids.tolist())
    for word, tag in enumerate(tags):
        if not tag.startswith("B-") or word in words_with_token:
            continue
        next_token = int(np.searchsorted(word_ids, word))
        previous_token = next_token - 1
        is_covered = next_token > 0 and tokens.offsets[previous_token, 1] >= word_ends[word]
        if is_covered and tags[word_ids[previous_token]] == OUTSIDE:
            word_ids[previous_token] = word
        elif next_token < len(word_ids):
            # The tokenizer drops this word, or its token is another entity's.
            next_word = word_ids[next_token]
            if all(later.startswith("I-") for later in tags[word + 1 : next_word + 1]):
                word_ids[word_ids == next_word] = word


def _last_up_to(positions: list[int], limit: int) -> int:
    return positions[bisect_right(positions, limit) - 1]


def token_windows(
    word_starts: list[int], breaks: list[int], *, length: int, room: int, stride: int
) -> list[TokenWindow]:
    """Divide `length` tokens into rows of at most `room`, with up to `stride` tokens of context.

    A row ends at one of `breaks`, the word starts that are not inside an entity, if it can, and
    else between words. A word that is longer than a row is cut.
    """
    word_edges = [*word_starts, length]
    windows = []
    labelled_start = 0
    while labelled_start < length:
        start = 0
        if labelled_start:
            start = word_starts[bisect_left(word_starts, labelled_start - stride)]
        end = length
        if length - start > room:
            end = _last_up_to(breaks, start + room)
            if end <= labelled_start:
                end = _last_up_to(word_starts, start + room)
            if end <= labelled_start:
                start = labelled_start
                word_end = word_edges[bisect_right(word_edges, start)]
                end = min(word_end, start + room)
        windows.append(TokenWindow(start, labelled_start, end))
        labelled_start = word_edges[bisect_left(word_edges, end)]
    return windows
