"""Shuffles and random draws as functions of an index, so that no table or generator is kept."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from prepkit.kernels.columns import Array
from prepkit.store.digest import digest

_FEISTEL_ROUNDS = 8
# The constants of SplitMix64.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_SHIFTS = np.uint64(30), np.uint64(27), np.uint64(31)
_FACTORS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)

BLOCKS_PER_WINDOW = 16


def _scramble(values: Array) -> Array:
    """Hash each 64-bit value with the finaliser of SplitMix64."""
    mixed = np.asarray(values ^ (values >> _SHIFTS[0]))
    mixed *= _FACTORS[0]
    mixed ^= mixed >> _SHIFTS[1]
    mixed *= _FACTORS[1]
    mixed ^= mixed >> _SHIFTS[2]
    return mixed


@lru_cache(maxsize=1024)
def random_key(*values: int | str) -> np.uint64:
    """Return a 64-bit key that depends on these values alone."""
    return np.uint64(int(digest(*values)[:16], 16))


def random_bits(keys: Array | np.uint64, counters: Array) -> Array:
    """Return 64 random bits for each key and counter. The two broadcast."""
    return _scramble(keys + (counters.astype(np.uint64) + np.uint64(1)) * _GOLDEN)


def random_below(keys: Array | np.uint64, counters: Array, bound: Array | int) -> Array:
    """Return a random number from 0 to below `bound` for each key and counter."""
    return np.asarray(random_bits(keys, counters) % np.asarray(bound, np.uint64)).astype(np.int64)


def permute(
    positions: Array, size: int, seed: int, epoch: int, tweaks: Array | None = None
) -> Array:
    """Return where a random permutation of range(size) sends each position.

    It is a Feistel network, keyed by seed and epoch. Positions with different `tweaks` get
    different permutations.
    """
    keys = [random_key(seed, epoch, round_) for round_ in range(_FEISTEL_ROUNDS)]
    half_bits = np.uint64(max(((size - 1).bit_length() + 1) // 2, 2))
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    values = positions.astype(np.uint64)
    # The network permutes a power of four, so a value that lands past `size` goes through again.
    unsettled = np.arange(len(values))
    while len(unsettled):
        left = values[unsettled] >> half_bits
        right = values[unsettled] & mask
        tweak = np.uint64(0) if tweaks is None else tweaks[unsettled]
        for key in keys:
            left ^= _scramble((right ^ tweak) + key) & mask
            left, right = right, left
        values[unsettled] = (left << half_bits) | right
        unsettled = unsettled[values[unsettled] >= size]
    return values.astype(np.int64)


def permute_within(positions: Array, size: int | None, window: int, tweaks: Array) -> Array:
    """Shuffle positions within windows of a fixed length.

    The last window of range(size) may be shorter. With no `size`, there is no last one.
    """
    windows, offsets = np.divmod(positions, window)
    tweaks = random_bits(tweaks, windows)
    last_window, last_length = (-1, 0) if size is None else divmod(size, window)
    is_last = windows == last_window
    for chosen, length in ((~is_last, window), (is_last, last_length)):
        offsets[chosen] = permute(offsets[chosen], length, seed=0, epoch=0, tweaks=tweaks[chosen])
    return np.asarray(windows * window + offsets)


@dataclass(frozen=True)
class Shuffle:
    """How a loader orders a source's rows."""

    enabled: bool = False
    seed: int = 0
    block: int | None = None  # rows that stay near each other

    def rows(self, positions: Array, size: int, epoch: int, tweaks: Array | None = None) -> Array:
        """Return the row that is read at each position of a pass over `size` rows."""
        if not self.enabled:
            return positions
        if self.block is None:
            return permute(positions, size, self.seed, epoch, tweaks)
        # The blocks change places, and the rows of a few neighbouring blocks are then mixed.
        if tweaks is None:
            tweaks = np.zeros(len(positions), np.uint64)
        window_tweaks = tweaks ^ random_key(self.seed, epoch, "window")
        mixed = permute_within(positions, size, self.block * BLOCKS_PER_WINDOW, window_tweaks)
        blocks, offsets = np.divmod(mixed, self.block)
        full_blocks = size // self.block
        is_full = blocks < full_blocks  # a short last block stays where it is
        blocks[is_full] = permute(blocks[is_full], full_blocks, self.seed, epoch, tweaks[is_full])
        return np.asarray(blocks * self.block + offsets)
