"""Signatures of documents that have parts, and how alike two of them are.

A long part is compared by its shingles, which are five-word n-grams. Each shingle is hashed into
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
from prepkit.kernels.words import MIXING_FACTORS, NGRAM_BASE, mix_bits, words_of

SignedPart = tuple[str, str, bool]  # its role, its text, and whether it is prose

SHINGLE_WORDS = 5
BINS = 512
BANDS = 16
MIN_SIMILARITY = 0.6  # below it, bands of so few bytes would pair unrelated documents
NEARLY_ONE = 0.9999  # only the same document has a similarity of 1
MIN_LONG_WORDS = 30  # in a shorter part, one word or sign may change the meaning
MAX_LONG_PARTS = 16  # more would get too few bins each, so they are compared as short ones
_HASHES_PER_SHINGLE = 3  # so that few bins stay empty
_EMPTY = np.iinfo(np.uint32).max
# Words, numbers with their marks, and every sign but the punctuation of a sentence.
_SHORT_TOKEN = re.compile(
    r"\d+(?:[.,:]\d+)*!?|\w+|[!:;](?=[=()])"
    r"|[^\s.,;:!?'\"\u2018\u2019\u201c\u201d\u3001\u3002\u00ad\u200b\ufe0f\ufeff]"
)


def signature_type(has_minhash: bool) -> np.dtype[np.void]:
    """Return the type of one signature. Without a minhash, it can show only exact duplicates."""
    if not has_minhash:
        return np.dtype([("hash", "<u8", 2)])
    return np.dtype(
        [("hash", "<u8", 2), ("frame", "<u8"), ("long_parts", "u1"), ("minhash", "u1", BINS)]
    )


def utf8(text: str) -> bytes:
    """Encode a text for hashing, even one that has a lone surrogate."""
    return text.encode(errors="surrogatepass")


def _exact_hash(parts: list[SignedPart]) -> bytes:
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
def _fill_bins(words: Array, offsets: Array, first_bins: Array, widths: Array, bins: Array) -> None:
    """Write each long part's minhash to its `widths[part]` bins, from `first_bins[part]` on.

    `words` has the parts' words end to end, and `bins` the bins of all the documents.
    """
    minima = np.empty(BINS, np.uint32)
    for part in range(len(widths)):
        width = np.uint64(widths[part])
        for index in range(BINS):
            minima[index] = _EMPTY
        for start in range(offsets[part], offsets[part + 1] - SHINGLE_WORDS + 1):
            shingle = np.uint64(0)
            for position in range(start, start + SHINGLE_WORDS):
                shingle = shingle * NGRAM_BASE + np.uint64(words[position])
            for _ in range(_HASHES_PER_SHINGLE):
                shingle += np.uint64(1)
                for factor in MIXING_FACTORS:
                    shingle = (shingle ^ (shingle >> np.uint64(32))) * factor
                shingle ^= shingle >> np.uint64(32)
                # The highest 24 bits choose a bin, and the lowest 32 compete in it.
                chosen = ((shingle >> np.uint64(40)) * width) >> np.uint64(24)
                minima[chosen] = min(minima[chosen], np.uint32(shingle))
        for index in range(widths[part]):
            minimum = minima[index]
            bins[first_bins[part] + index] = 0 if minimum == _EMPTY else minimum % 255 + 1


def _frame_hashes(documents: list[list[SignedPart]], is_long: Array) -> Array:
    """Hash all of each document but its long parts' texts. `is_long` has a flag for every part."""
    flags = iter(is_long.tolist())
    hashes = []
    for parts in documents:
        frame = []
        for role, text, is_prose in parts:
            if next(flags):
                frame.append((role, "", True))
            else:
                frame.append((f"{role}=", _folded(text) if is_prose else text, False))
        hashes.append(_exact_hash(frame)[:8])
    return np.frombuffer(b"".join(hashes), "<u8")


def signatures_of(documents: list[list[SignedPart]], has_minhash: bool) -> Array:
    """Return each document's signature, as a row of `signature_type(has_minhash)`."""
    signatures = np.zeros(len(documents), signature_type(has_minhash))
    signatures["hash"] = np.frombuffer(b"".join(map(_exact_hash, documents)), "<u8").reshape(-1, 2)
    if not (has_minhash and documents):
        return signatures
    words = words_of(
        [text if is_prose else "" for parts in documents for _, text, is_prose in parts]
    )
    document_of_part = np.arange(len(documents)).repeat(list(map(len, documents)))
    first_parts = document_of_part.searchsorted(document_of_part)  # of each part's document
    is_long = words.lengths >= MIN_LONG_WORDS
    long_parts_before = offsets_of(is_long)
    ranks = long_parts_before[:-1] - long_parts_before[first_parts]  # within its document
    is_long &= ranks < MAX_LONG_PARTS
    signatures["frame"] = _frame_hashes(documents, is_long)
    if is_long.any():
        document_of_long_part = document_of_part[is_long]
        long_parts = np.bincount(document_of_long_part, minlength=len(documents))
        widths = BINS // long_parts[document_of_long_part]
        first_bins = document_of_long_part * BINS + ranks[is_long] * widths
        long_words = words.take(is_long)
        bins = np.zeros(len(documents) * BINS, np.uint8)
        _fill_bins(long_words.values, long_words.offsets, first_bins, widths, bins)
        signatures["long_parts"] = long_parts
        signatures["minhash"] = bins.reshape(-1, BINS)
    return signatures


@cache
def _band_bins(similarity: float) -> Array:
    """Choose the bins of all the bands.

    A band has as many as it can, to keep unrelated documents apart, while 95% of the pairs that
    have just this similarity still agree in some band.
    """
    chance_per_band = 1 - 0.05 ** (1 / BANDS)
    bins_per_band = int(math.log(chance_per_band) / math.log(min(similarity, 0.99)))
    bins_per_band = min(max(bins_per_band, 4), 16)
    shuffled_bins = np.argsort(mix_bits(np.arange(1, BINS + 1, dtype=np.uint64)))
    return shuffled_bins[: BANDS * bins_per_band]


def _band_keys(minhashes: Array, frames: Array, similarity: float) -> Array:
    """Return a row for each document, with a hash of its frame and its bins for each band."""
    # An empty bin takes the number and value of the next filled one, wrapping round at the end.
    no_value = 1 << 30
    numbered = np.where(minhashes, (np.arange(BINS, dtype=np.int32) << 8) | minhashes, no_value)
    next_filled = np.minimum.accumulate(numbered[:, ::-1], axis=1)[:, ::-1]
    values = next_filled[:, _band_bins(similarity)]
    values = np.where(values == no_value, next_filled[:, :1], values).astype(np.uint64)
    keys: Array = frames[:, None] + (np.arange(1, BANDS + 1, dtype=np.uint64) << np.uint64(32))
    for start in range(0, values.shape[1], BANDS):
        keys = mix_bits(keys + values[:, start : start + BANDS])
    return keys


def candidate_keys(signatures: Array, similarity: float | None) -> tuple[Array, Array]:
    """Return keys, and the index of each key's document. Documents that share one are compared.

    With no `similarity`, only exact duplicates share a key.
    """
    indices = np.arange(len(signatures))
    exact_keys = signatures["hash"][:, 0]
    if similarity is None:
        return exact_keys, indices
    is_long = signatures["long_parts"] > 0
    frames = signatures["frame"]
    band_keys = _band_keys(signatures["minhash"][is_long], frames[is_long], similarity)
    keys = np.concatenate([exact_keys, frames[~is_long], band_keys.ravel()])
    return keys, np.concatenate([indices, indices[~is_long], indices[is_long].repeat(BANDS)])


def _min_jaccard(first: Array, second: Array, long_parts: int) -> Array:
    """Estimate, for each pair of minhashes, the Jaccard similarity of its least alike part."""
    bins_per_part = BINS // long_parts
    shape = (len(first), long_parts, bins_per_part)
    first = first[:, : long_parts * bins_per_part].reshape(shape)
    second = second[:, : long_parts * bins_per_part].reshape(shape)
    filled_in_both = np.count_nonzero(np.minimum(first, second), axis=2)
    filled_in_either = np.count_nonzero(first | second, axis=2)
    empty_in_both = bins_per_part - filled_in_either
    agreeing = np.count_nonzero(first == second, axis=2) - empty_in_both
    # Of the filled bins whose hashes differ, one in 255 agrees by chance.
    jaccard = (agreeing * 255 - filled_in_both) / 254 / np.maximum(filled_in_either, 1)
    return np.asarray(jaccard.min(axis=1))


def similarity_of(first: Array, second: Array) -> Array:
    """Return the similarity of each pair of signatures. Only exact duplicates get 1."""
    is_same = (first["hash"] == second["hash"]).all(axis=1)
    similarity = np.asarray(is_same, np.float64)
    if first.dtype == signature_type(has_minhash=False):
        return similarity
    has_same_frame = ~is_same & (first["frame"] == second["frame"])
    similarity[has_same_frame] = NEARLY_ONE
    for long_parts in set(first["long_parts"][has_same_frame].tolist()) - {0}:
        rows = np.flatnonzero(has_same_frame & (first["long_parts"] == long_parts))
        jaccard = _min_jaccard(first["minhash"][rows], second["minhash"][rows], long_parts)
        similarity[rows] = np.clip(jaccard, 0, NEARLY_ONE)
    return similarity
