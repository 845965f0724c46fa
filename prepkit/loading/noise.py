"""BERT's masks and T5's spans. Each row's noise is a function of its key alone."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from prepkit.kernels.columns import IGNORE, Array
from prepkit.loading.order import below, draw
from prepkit.loading.padding import Batch
from prepkit.store.manifest import SpecialTokens

DEFAULT_RATE = 0.15
MEAN_SPAN = 3
_NEVER = np.iinfo(np.uint64).max


class Masker:
    """Of the chosen tokens, 80% become the mask token, 10% a random one, and 10% stay."""

    def __init__(
        self, special: SpecialTokens, vocab_size: int, rate: float, words: Path | None
    ) -> None:
        self._mask_id, self._rate = special.mask_id or 0, rate
        self._is_plain = np.ones(vocab_size, bool)
        self._is_plain[special.control_ids] = False
        self._plain_ids = np.flatnonzero(self._is_plain)
        self._joins: Array | None = np.load(words) if words else None

    def _word_starts(self, ids: Array) -> Array:
        """For each token, the place where its word starts."""
        places = np.arange(ids.shape[1])
        if self._joins is None:
            return places
        starts = np.tile(places, (len(ids), 1))
        starts[:, 1:][self._joins[ids[:, 1:], 0] & self._joins[ids[:, :-1], 1]] = 0
        return np.maximum.accumulate(starts, axis=1)

    def apply(self, batch: Batch, keys: Array) -> Batch:
        ids = batch["input_ids"].astype(np.int32)
        eligible = batch["attention_mask"] & self._is_plain[ids] & (self._rate > 0)
        scores = np.where(eligible, draw(keys[:, None], self._word_starts(ids)), _NEVER)
        # At least one in each row: a batch with no label has no loss.
        lowest = scores.min(axis=1, keepdims=True)
        chosen = eligible & ((scores < self._rate * 2.0**64) | (scores == lowest))
        labels = np.where(chosen, ids, IGNORE)
        rows, places = np.nonzero(chosen)
        fate, other = np.divmod(below(draw(~keys[rows], places), 10 << 32), 1 << 32)
        unmasked = np.where(fate == 8, self._plain_ids[other % len(self._plain_ids)], ids[chosen])
        ids[chosen] = np.where(fate < 8, self._mask_id, unmasked)
        return batch | {"input_ids": ids, "labels": labels}


class _Budget(NamedTuple):
    noise: int
    spans: int


def _run_starts(total: int, parts: int, key: Array) -> Array:
    """The starts of `parts` runs, none empty, that fill `total` places."""
    starts = np.argsort(draw(key, np.arange(max(total - 1, 0))), kind="stable")[: parts - 1]
    return np.concatenate([[0], np.sort(starts) + 1])


class Corrupter:
    """Spans leave the input, each for a sentinel; the target lists them after their sentinels."""

    def __init__(self, special: SpecialTokens, rate: float) -> None:
        self._sentinels, self._rate = np.array(special.sentinel_ids, np.int32), rate

    def _budget(self, length: int) -> _Budget:
        noise = max(min(round(length * self._rate), length - 1), 1)
        spans = min(round(noise / MEAN_SPAN), length - noise, len(self._sentinels))
        return _Budget(noise, max(spans, 1))

    def longest_text(self, room: int) -> int:
        """The most tokens whose input and target both fit into `room`, as do those of fewer."""
        length = 0
        while True:
            noise, spans = self._budget(length + 1)
            if max(length + 1 - noise, noise) + spans > room:
                return length
            length += 1

    def apply(self, ids: Array, key: Array) -> tuple[Array, Array]:
        noise, spans = self._budget(len(ids))
        kept = len(ids) - noise
        kept_starts, noise_starts = _run_starts(kept, spans, key), _run_starts(noise, spans, ~key)
        kept_ends = np.append(kept_starts[1:], kept)
        lengths = np.stack([kept_ends - kept_starts, np.diff(noise_starts, append=noise)], axis=1)
        is_noise = np.tile([False, True], spans).repeat(lengths.ravel())
        ids, sentinels = ids.astype(np.int32), self._sentinels[:spans]
        return (
            np.insert(ids[~is_noise], kept_ends, sentinels),
            np.insert(ids[is_noise], noise_starts, sentinels),
        )
