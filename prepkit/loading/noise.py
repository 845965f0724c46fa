"""BERT's masks and T5's spans. Each row's noise is a function of its key alone."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from prepkit.kernels.columns import IGNORE, Array
from prepkit.loading.order import random_below, random_bits
from prepkit.loading.padding import Batch
from prepkit.store.manifest import SpecialTokens

DEFAULT_RATE = 0.15
MEAN_SPAN = 3
_NEVER_CHOSEN = np.iinfo(np.uint64).max


class Masker:
    """Masks tokens as BERT does: of those chosen, 80% become the mask, 10% random, and 10% stay.

    Args:
        words: To mask whole words: a .npy file that says, for each id, whether it can continue a
            word, and whether a word can go on after it.
    """

    def __init__(
        self, special: SpecialTokens, vocab_size: int, rate: float, words: Path | None
    ) -> None:
        self._mask_id = special.mask_id or 0
        self._rate = rate
        self._is_plain = np.ones(vocab_size, bool)
        self._is_plain[special.control_ids] = False
        self._plain_ids = np.flatnonzero(self._is_plain)
        self._word_joins: Array | None = np.load(words) if words else None

    def _word_starts(self, ids: Array) -> Array:
        """Return, for each token, the position where its word starts."""
        positions = np.arange(ids.shape[1])
        if self._word_joins is None:
            return positions
        continues_word = self._word_joins[ids[:, 1:], 0] & self._word_joins[ids[:, :-1], 1]
        starts = np.tile(positions, (len(ids), 1))
        starts[:, 1:][continues_word] = 0
        return np.maximum.accumulate(starts, axis=1)

    def apply(self, batch: Batch, keys: Array) -> Batch:
        """Return a batch with masked ids, and with labels for them. Each row has one key."""
        ids = batch["input_ids"].astype(np.int32)
        is_eligible = batch["attention_mask"] & self._is_plain[ids] & (self._rate > 0)
        word_scores = random_bits(keys[:, None], self._word_starts(ids))
        scores = np.where(is_eligible, word_scores, _NEVER_CHOSEN)
        # At least one in each row: a batch with no label has no loss.
        lowest = scores.min(axis=1, keepdims=True)
        is_chosen = is_eligible & ((scores < self._rate * 2.0**64) | (scores == lowest))
        labels = np.where(is_chosen, ids, IGNORE)

        # One draw gives both a token's tenth, from 0 to 9, and 32 bits to choose a random id.
        rows, positions = np.nonzero(is_chosen)
        tenths, bits = np.divmod(random_below(~keys[rows], positions, 10 << 32), 1 << 32)
        random_ids = self._plain_ids[bits % len(self._plain_ids)]
        unmasked = np.where(tenths == 8, random_ids, ids[is_chosen])
        ids[is_chosen] = np.where(tenths < 8, self._mask_id, unmasked)
        return batch | {"input_ids": ids, "labels": labels}


class _NoiseAmount(NamedTuple):
    """How many of a text's tokens are taken out, and in how many spans."""

    tokens: int
    spans: int


def _random_starts(total: int, count: int, key: Array) -> Array:
    """Divide `total` tokens at random into `count` runs, none empty, and return their starts."""
    gaps = np.arange(max(total - 1, 0))
    chosen_gaps = np.argsort(random_bits(key, gaps), kind="stable")[: count - 1]
    return np.concatenate([[0], np.sort(chosen_gaps) + 1])


class Corrupter:
    """Corrupts spans as T5 does: a sentinel replaces each, and the target lists them."""

    def __init__(self, special: SpecialTokens, rate: float) -> None:
        self._sentinels = np.array(special.sentinel_ids, np.int32)
        self._rate = rate

    def _amount(self, length: int) -> _NoiseAmount:
        noise = max(min(round(length * self._rate), length - 1), 1)
        spans = min(round(noise / MEAN_SPAN), length - noise, len(self._sentinels))
        return _NoiseAmount(noise, max(spans, 1))

    def longest_text(self, room: int) -> int:
        """Return the length up to which every text's input and target both fit into `room`."""
        length = 0
        while True:
            noise, spans = self._amount(length + 1)
            if max(length + 1 - noise, noise) + spans > room:
                return length
            length += 1

    def apply(self, ids: Array, key: Array) -> tuple[Array, Array]:
        """Return the input and the target for one text."""
        noise, spans = self._amount(len(ids))
        kept = len(ids) - noise
        kept_starts = _random_starts(kept, spans, key)
        noise_starts = _random_starts(noise, spans, ~key)
        kept_ends = np.append(kept_starts[1:], kept)
        # Runs that are kept and runs of noise take turns.
        lengths = np.stack([kept_ends - kept_starts, np.diff(noise_starts, append=noise)], axis=1)
        is_noise = np.tile([False, True], spans).repeat(lengths.ravel())
        ids = ids.astype(np.int32)
        sentinels = self._sentinels[:spans]
        return (
            np.insert(ids[~is_noise], kept_ends, sentinels),
            np.insert(ids[is_noise], noise_starts, sentinels),
        )
