"""Shuffles and random draws as functions of an index, so that no table or generator is kept."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from prepkit.kernels.columns import Array
from prepkit.store.digest import digest

_ROUNDS = 8
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_SHIFTS = np.uint64(30), np.uint64(27), np.uint64(31)
_FACTORS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
BLOCKS_PER_WINDOW = 16


def _mix(values: Array) -> Array:
    """The finaliser of SplitMix64."""
    mixed = np.asarray(values ^ (values >> _SHIFTS[0]))
    mixed *= _FACTORS[0]
    mixed ^= mixed >> _SHIFTS[1]
    mixed *= _FACTORS[1]
    mixed ^= mixed >> _SHIFTS[2]
    return mixed


@lru_cache(maxsize=1024)
def key_of(*values: int | str) -> np.uint64:
    return np.uint64(int(digest(*values)[:16], 16))


def draw(keys: Array | np.uint64, counters: Array) -> Array:
    """64 random bits for each key and counter. They broadcast."""
    return _mix(keys + (counters.astype(np.uint64) + np.uint64(1)) * _GOLDEN)


def below(bits: Array, bound: Array | int) -> Array:
    return np.asarray(bits % np.asarray(bound, np.uint64)).astype(np.int64)


def permute(
    positions: Array, size: int, seed: int, epoch: int, tweaks: Array | None = None
) -> Array:
    """Where a permutation of range(size) sends each position: a Feistel network.

    It is keyed by seed and epoch. Positions with different `tweaks` get different permutations.
    """
    keys = [key_of(seed, epoch, round_) for round_ in range(_ROUNDS)]
    half = np.uint64(max(((size - 1).bit_length() + 1) // 2, 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    values = positions.astype(np.uint64)
    outside = np.arange(len(values))
    while len(outside):  # the network permutes a power of four; walk on until back in range
        left, right = values[outside] >> half, values[outside] & mask
        tweak = np.uint64(0) if tweaks is None else tweaks[outside]
        for key in keys:
            left, right = right, left ^ (_mix((right ^ tweak) + key) & mask)
        values[outside] = (left << half) | right
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)


def permute_within(positions: Array, size: int | None, window: int, tweaks: Array) -> Array:
    """Shuffle each run of `window` positions. The last run of range(size) may be shorter."""
    runs, places = np.divmod(positions, window)
    tweaks = draw(tweaks, runs)
    is_last = runs == (-1 if size is None else size // window)
    for chosen, length in ((~is_last, window), (is_last, (size or 0) % window)):
        places[chosen] = permute(places[chosen], length, 0, 0, tweaks[chosen])
    return np.asarray(runs * window + places)


@dataclass(frozen=True)
class Shuffle:
    """How a loader orders a source's rows."""

    enabled: bool = False
    seed: int = 0
    block: int | None = None  # rows that stay near each other

    def rows(self, positions: Array, size: int, epoch: int, tweaks: Array | None = None) -> Array:
        if not self.enabled:
            return positions
        if self.block is None:
            return permute(positions, size, self.seed, epoch, tweaks)
        # The blocks change places, and the rows of a few neighbouring blocks are then mixed.
        if tweaks is None:
            tweaks = np.zeros(len(positions), np.uint64)
        keyed = tweaks ^ key_of(self.seed, epoch, "window")
        mixed = permute_within(positions, size, self.block * BLOCKS_PER_WINDOW, keyed)
        blocks, places = np.divmod(mixed, self.block)
        whole = blocks < size // self.block
        blocks[whole] = permute(blocks[whole], size // self.block, self.seed, epoch, tweaks[whole])
        return np.asarray(blocks * self.block + places)
