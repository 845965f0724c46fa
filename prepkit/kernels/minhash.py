"""Signatures of documents that have parts, and how alike two of them are.

A long part is compared by its shingles, which are runs of five words. Each shingle is hashed into
one of 512 bins, and a bin keeps a byte of its least hash. The share of filled bins on which two
documents agree estimates their Jaccard similarity, within 0.02 or so. Several long parts share the
bins out equally, and documents are as alike as their least alike part.

All else is the document's *frame*: its parts' roles, its labels and its short parts. Documents
with different frames are not alike at all.
"""

import math
import re
import unicodedata
from functools import cache

import numpy as np
import xxhash

from prepkit.kernels.columns import Array, offsets_of
from prepkit.kernels.compiled import compiled
from prepkit.kernels.words import MIXING_FACTORS, NGRAM_BASE, mixed, words_of

ComparedPart = tuple[str, str, bool]  # its role, its text, and whether it is prose

SHINGLE = 5
BINS = 512
BANDS = 16
MIN_SIMILARITY = 0.6  # below it, bands of so few bytes would put strangers together
NEARLY_ONE = 0.9999  # only the same document has a similarity of 1
MIN_LONG_WORDS = 30  # in a shorter part, one word or sign may change the meaning
MAX_LONG_PARTS = 16  # more would get too few bins each, so they are compared as short ones
_THROWS = 3  # of each shingle, so that few bins stay empty
_EMPTY = np.iinfo(np.uint32).max
# Words, numbers with their marks, and every sign but the punctuation of a sentence.
_SHORT_TOKEN = re.compile(
    r"\d+(?:[.,:]\d+)*!?|\w+|[!:;](?=[=()])"
    r"|[^\s.,;:!?'\"\u2018\u2019\u201c\u201d\u3001\u3002\u00ad\u200b\ufe0f\ufeff]"
)


def signature_type(has_minhash: bool) -> np.dtype[np.void]:
    near = [("frame", "<u8"), ("long_parts", "u1"), ("minhash", "u1", BINS)] if has_minhash else []
    return np.dtype([("hash", "<u8", 2), *near])


def utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _exact_hash(parts: list[ComparedPart]) -> bytes:
    state = xxhash.xxh3_128()
    for role, text, _ in parts:
        state.update(utf8(f"{role}:{len(text)}:"))
        state.update(utf8(text))
    return state.digest()


def _folded(text: str) -> str:
    """Return a short text without its case, spacing and punctuation, but with its symbols."""
    plain = text if text.isascii() else unicodedata.normalize("NFKC", text)
    return " ".join(_SHORT_TOKEN.findall(plain.casefold())) or text.strip()


@compiled
def _fill_bins(words: Array, edges: Array, first_bins: Array, widths: Array, bins: Array) -> None:
    """Each run of words has its own `widths` bins, from `first_bins` among all the documents'."""
    least = np.empty(BINS, np.uint32)
    for part in range(len(widths)):
        width = np.uint64(widths[part])
        for place in range(BINS):
            least[place] = _EMPTY
        for start in range(edges[part], edges[part + 1] - SHINGLE + 1):
            shingle = np.uint64(0)
            for at in range(start, start + SHINGLE):
                shingle = shingle * NGRAM_BASE + np.uint64(words[at])
            for _ in range(_THROWS):
                shingle += np.uint64(1)
                for factor in MIXING_FACTORS:
                    shingle = (shingle ^ shingle >> np.uint64(32)) * factor
                shingle ^= shingle >> np.uint64(32)
                chosen = (shingle >> np.uint64(40)) * width >> np.uint64(24)
                least[chosen] = min(least[chosen], np.uint32(shingle))
        for place in range(widths[part]):
            bins[first_bins[part] + place] = 0 if least[place] == _EMPTY else least[place] % 255 + 1


def sign(documents: list[list[ComparedPart]], has_minhash: bool) -> Array:
    signatures = np.zeros(len(documents), signature_type(has_minhash))
    signatures["hash"] = np.frombuffer(b"".join(map(_exact_hash, documents)), "<u8").reshape(-1, 2)
    if not (has_minhash and documents):
        return signatures
    words = words_of(
        [text if is_prose else "" for parts in documents for _, text, is_prose in parts]
    )
    owners = np.arange(len(documents)).repeat(list(map(len, documents)))
    is_long = words.lengths >= MIN_LONG_WORDS
    long_before = offsets_of(is_long)
    ranks = long_before[:-1] - long_before[owners.searchsorted(owners)]  # within its document
    is_long &= ranks < MAX_LONG_PARTS

    flags = iter(is_long.tolist())
    frames = [
        [
            (role, "", True)
            if next(flags)
            else (f"{role}=", _folded(text) if is_prose else text, False)
            for role, text, is_prose in parts
        ]
        for parts in documents
    ]
    signatures["frame"] = np.frombuffer(b"".join(map(_exact_hash, frames)), "<u8")[::2]
    if is_long.any():
        long_parts = np.bincount(owners[is_long], minlength=len(documents))
        widths = BINS // long_parts[owners[is_long]]
        first_bins = owners[is_long] * BINS + ranks[is_long] * widths
        long_words = words if is_long.all() else words.take(is_long)
        signatures["long_parts"] = long_parts
        bins = np.zeros(len(documents) * BINS, np.uint8)
        _fill_bins(long_words.values, long_words.offsets, first_bins, widths, bins)
        signatures["minhash"] = bins.reshape(-1, BINS)
    return signatures


@cache
def _band_bins(similarity: float) -> Array:
    """Enough in a band to keep strangers apart; few enough to find 95% of pairs at the limit."""
    each_band = 1 - 0.05 ** (1 / BANDS)
    size = min(max(int(math.log(each_band) / math.log(min(similarity, 0.99))), 4), 16)
    return np.argsort(mixed(np.arange(1, BINS + 1, dtype=np.uint64)))[: BANDS * size]


def candidate_keys(signatures: Array, similarity: float | None) -> tuple[Array, Array]:
    """Return keys, and the document of each. Documents that share a key are compared."""
    owners = np.arange(len(signatures))
    exact = signatures["hash"][:, 0]
    if similarity is None:
        return exact, owners
    is_long = signatures["long_parts"] > 0
    frames = signatures["frame"]
    minhashes = signatures["minhash"][is_long]
    # An empty bin stands for the next filled one, around the ring.
    marked = np.where(minhashes, np.arange(BINS, dtype=np.int32) << 8 | minhashes, 1 << 30)
    following = np.minimum.accumulate(marked[:, ::-1], axis=1)[:, ::-1]
    values = following[:, _band_bins(similarity)]
    values = np.where(values == 1 << 30, following[:, :1], values).astype(np.uint64)
    bands = frames[is_long, None] + (np.arange(1, BANDS + 1, dtype=np.uint64) << np.uint64(32))
    for start in range(0, values.shape[1], BANDS):
        bands = mixed(bands + values[:, start : start + BANDS])
    keys = np.concatenate([exact, frames[~is_long], bands.ravel()])
    return keys, np.concatenate([owners, owners[~is_long], owners[is_long].repeat(BANDS)])


def _least_jaccard(first: Array, second: Array, long_parts: int) -> Array:
    shape = (len(first), long_parts, BINS // long_parts)
    first = first[:, : shape[1] * shape[2]].reshape(shape)
    second = second[:, : shape[1] * shape[2]].reshape(shape)
    both = np.count_nonzero(np.minimum(first, second), axis=2)
    either = np.count_nonzero(first | second, axis=2)
    agreeing = np.count_nonzero(first == second, axis=2) - (shape[2] - either)
    jaccard = (agreeing * 255 - both) / 254 / np.maximum(either, 1)  # some bytes agree by chance
    return np.asarray(jaccard.min(axis=1))


def similarity_of(first: Array, second: Array) -> Array:
    """Return, for each pair, 1 for the same document, and else their similarity, which is less."""
    is_same = (first["hash"] == second["hash"]).all(axis=1)
    similarity = np.asarray(is_same, np.float64)
    if first.dtype == signature_type(has_minhash=False):
        return similarity
    is_open = ~is_same & (first["frame"] == second["frame"])
    similarity[is_open] = NEARLY_ONE
    for long_parts in set(first["long_parts"][is_open].tolist()) - {0}:
        rows = np.flatnonzero(is_open & (first["long_parts"] == long_parts))
        jaccard = _least_jaccard(first["minhash"][rows], second["minhash"][rows], long_parts)
        similarity[rows] = np.clip(jaccard, 0, NEARLY_ONE)
    return similarity
