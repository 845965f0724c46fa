"""A shuffle as a function of the index: a Feistel network, so no table is kept."""

import numpy as np

from prepkit.store.columns import Array
from prepkit.store.digest import digest

_ROUNDS = 8


def _mix(values: Array) -> Array:
    """The finaliser of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ (values >> np.uint64(31)))


def permute(positions: Array, size: int, seed: int, epoch: int) -> Array:
    """Where a permutation of range(size), keyed by seed and epoch, sends each position."""
    keys = [np.uint64(int(digest(seed, epoch, round_)[:16], 16)) for round_ in range(_ROUNDS)]
    half = np.uint64(max(((size - 1).bit_length() + 1) // 2, 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    values = positions.astype(np.uint64)
    outside = np.ones(len(values), bool)
    while outside.any():  # the network permutes a power of four; walk on until back in range
        left, right = values[outside] >> half, values[outside] & mask
        for key in keys:
            left, right = right, left ^ (_mix(right + key) & mask)
        values[outside] = (left << half) | right
        outside = values >= size
    return values.astype(np.int64)
