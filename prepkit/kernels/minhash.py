"""What duplicates are found by: a hash of a record's text, and a sketch of its shingles.

A shingle is a run of five words. Each is hashed into one of 512 bins, and a bin keeps a byte of its
least hash. The share of filled bins on which two sketches agree estimates their Jaccard similarity,
within 0.02 or so. A sketch holds no threshold, so a new one signs nothing again.
"""

import math
from functools import cache

import numpy as np
import xxhash

from prepkit.kernels.columns import Array
from prepkit.kernels.ragged import Ragged, spread
from prepkit.kernels.words import mixed, runs_of, words_of

VERSION = 1
SHINGLE, BINS, BANDS = 5, 512, 16
LEAST_SIMILARITY = 0.6  # below it, bands of so few bytes would put strangers together
_THROWS = 3  # of each shingle, so that a text of one shingle is told by more than one byte
_EMPTY = np.iinfo(np.uint32).max


def signature_type(near: bool) -> np.dtype[np.void]:
    """A hash of zero marks a record with no text, which is nobody's copy."""
    return np.dtype([("hash", "<u8", 2), *[("sketch", "u1", BINS)] * near])


def _shingles(words: Ragged) -> tuple[Array, Array]:
    """Each with its text. A text that is shorter than a shingle is one."""
    lengths = np.where(words.lengths > 0, np.maximum(words.lengths, SHINGLE), 0)
    if not np.array_equal(lengths, words.lengths):
        padding = np.repeat(words.offsets[1:], lengths - words.lengths)
        words = Ragged(np.insert(words.values, padding, 0), np.append(0, np.cumsum(lengths)))
    counts = np.maximum(lengths - SHINGLE + 1, 0)
    shingles = runs_of(words.values, SHINGLE)[spread(words.offsets[:-1], counts)]
    return shingles, np.arange(len(words)).repeat(counts)


def _sketches(texts: list[str], anchors: list[str]) -> Array:
    shingles, owners = _shingles(words_of(texts))
    if any(anchors):
        salts = [xxhash.xxh3_64_intdigest(row.tobytes()) for row in words_of(anchors).rows()]
        shingles ^= np.array(salts, np.uint64)[owners]
    least, firsts = np.full(len(texts) * BINS, _EMPTY, np.uint32), owners * BINS
    for _ in range(_THROWS):
        shingles = mixed(shingles + np.uint64(1))
        bins = (shingles >> np.uint64(55)).view(np.int64) + firsts
        np.minimum.at(least, bins, shingles.astype(np.uint32))
    return np.asarray((least % 255 + 1) * (least != _EMPTY), np.uint8).reshape(-1, BINS)


def sign(texts: list[str], anchors: list[str], *, near: bool) -> Array:
    """Texts are near only if their anchors have the same words."""
    signatures = np.zeros(len(texts), signature_type(near))
    hashes = (xxhash.xxh3_128_digest(utf8(text)) if text else bytes(16) for text in texts)
    signatures["hash"] = np.frombuffer(b"".join(hashes), "<u8").reshape(-1, 2)
    if near and texts:
        signatures["sketch"] = _sketches(texts, anchors)
    return signatures


def utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


@cache
def _band_bins(similarity: float) -> Array:
    """Enough in a band to keep strangers apart; few enough to find 95% of pairs at the limit."""
    each_band = 1 - 0.05 ** (1 / BANDS)
    size = min(max(int(math.log(each_band) / math.log(min(similarity, 0.99))), 4), 16)
    return np.argsort(mixed(np.arange(1, BINS + 1, dtype=np.uint64)))[: BANDS * size]


def keys_of(signatures: Array, similarity: float | None) -> tuple[Array, Array]:
    """Keys, and whose they are. Records that share one are compared."""
    owners = np.arange(len(signatures))
    if similarity is None:
        return signatures["hash"][:, 0], owners
    has_words = signatures["sketch"].any(axis=1)
    sketches = signatures["sketch"][has_words]
    # An empty bin stands for the next filled one, around the ring.
    marked = np.where(sketches, np.arange(BINS, dtype=np.int32) << 8 | sketches, 1 << 30)
    following = np.minimum.accumulate(marked[:, ::-1], axis=1)[:, ::-1]
    values = following[:, _band_bins(similarity)]
    values = np.where(values == 1 << 30, following[:, :1], values).astype(np.uint64)
    keys = np.tile(np.arange(1, BANDS + 1, dtype=np.uint64) << np.uint64(32), (len(values), 1))
    for start in range(0, values.shape[1], BANDS):
        keys = mixed(keys + values[:, start : start + BANDS])
    keys = np.append(signatures["hash"][:, 0], keys)
    return keys, np.append(owners, owners[has_words].repeat(BANDS))


def likeness(ours: Array, theirs: Array) -> Array:
    """For each pair: 1 for the same text, and else their estimated similarity, which is less."""
    is_same = (ours["hash"] == theirs["hash"]).all(axis=1)
    if ours.dtype == signature_type(near=False):
        return np.asarray(is_same, np.float64)
    first, second = ours["sketch"], theirs["sketch"]
    both = np.count_nonzero(np.minimum(first, second), axis=1)
    either = np.count_nonzero(first | second, axis=1)
    agreeing = np.count_nonzero(first == second, axis=1) - (BINS - either)
    share = (agreeing * 255 - both) / 254 / np.maximum(either, 1)  # some bytes agree by chance
    return np.where(is_same, 1.0, np.minimum(share, 0.9999))
