"""Every use of the `tokenizers` library."""

import json
from base64 import b64decode
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from prepkit.kernels.columns import Array
from prepkit.kernels.ragged import Ragged

Spec = dict[str, Any]  # a pipeline or one of its steps, as the library writes it in JSON

# An Encoding costs some 100 bytes a character, so few are alive at once.
_TEXTS_PER_CALL = 16


def preload() -> None:
    """Import the library now, in a process that has time to spare."""
    import tokenizers  # noqa: F401


def threads_environment(threads: int) -> dict[str, str]:
    """Return the variables that let a process encode on several threads, if it has not begun."""
    return {"TOKENIZERS_PARALLELISM": "true", "RAYON_NUM_THREADS": str(threads)}


def as_arrays(ids: list[int], offsets: list[tuple[int, int]]) -> tuple[Array, Array]:
    return np.array(ids, np.uint32), np.array(offsets, np.int32).reshape(-1, 2)


def _parse(serialized: bytes) -> Any:
    """Load a pipeline from its JSON, with every score of a Unigram model exactly as written."""
    from tokenizers import Tokenizer, models

    if b'"unk_id"' not in serialized:  # a quick sign that it is no Unigram model
        return Tokenizer.from_buffer(serialized)
    spec = json.loads(serialized)
    model = spec["model"]
    if not isinstance(model.get("vocab"), list):  # only a Unigram's is
        return Tokenizer.from_buffer(serialized)
    # The Rust parser moves the last bit of some scores, which changes 6% of T5's documents.
    # Python's gives back exactly what was written. A stand-in model holds the added tokens' ids
    # meanwhile, as a second copy of XLM-R's would take 300 MB.
    pieces = list(map(tuple, model.pop("vocab")))
    added = {token["content"]: token["id"] for token in spec["added_tokens"]}
    spec["model"] = {"type": "WordLevel", "vocab": added, "unk_token": ""}
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    tokenizer.model = models.Unigram(pieces, model["unk_id"], model.get("byte_fallback", False))
    return tokenizer


class Pipeline:
    """AutoTokenizer's own Rust pipeline, without the seconds that importing transformers takes."""

    def __init__(self, serialized: bytes) -> None:
        """Take its JSON as bytes, since a `str` of a vocabulary takes three times the memory."""
        self._tokenizer = _parse(serialized)

    def encode(self, texts: list[str]) -> list[Array]:
        return [
            np.array(encoding.ids, np.uint32)
            for start in range(0, len(texts), _TEXTS_PER_CALL)
            for encoding in self._tokenizer.encode_batch_fast(
                texts[start : start + _TEXTS_PER_CALL], add_special_tokens=False
            )
        ]

    def encode_flat(self, texts: list[str]) -> Ragged:
        return Ragged.of(self.encode(texts))

    def locate(self, text: str) -> tuple[Array, Array]:
        """Return a text's ids, and the start and end character of each."""
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        return as_arrays(encoding.ids, encoding.offsets)

    @contextmanager
    def splitting(self) -> Iterator[None]:
        """Take special tokens for ordinary text, for as long as the block runs."""
        self._tokenizer.encode_special_tokens = True
        try:
            yield
        finally:
            self._tokenizer.encode_special_tokens = False

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))


def _without_vocabulary(spec: Spec) -> Any:
    """Load a pipeline's normalizer and pre-tokenizer alone, which is quick."""
    from tokenizers import Tokenizer

    empty = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
    return Tokenizer.from_str(json.dumps(spec | {"added_tokens": [], "model": empty}))


def normalizer(spec: Spec) -> Callable[[str], str]:
    """Return a pipeline's normalizer as a function."""
    if not spec["normalizer"]:
        return lambda text: text
    normalize: Callable[[str], str] = _without_vocabulary(spec).normalizer.normalize_str
    return normalize


def character_map(step: Spec) -> Callable[[str], str]:
    """Return SentencePiece's precompiled normalizer as a function."""
    from tokenizers.normalizers import Precompiled

    normalize: Callable[[str], str]
    normalize = Precompiled(b64decode(step["precompiled_charsmap"])).normalize_str
    return normalize


def word_starts(spec: Spec) -> Callable[[str], list[int]]:
    """Return a function that gives the positions at which the pre-tokenizer starts words."""
    split = _without_vocabulary(spec).pre_tokenizer.pre_tokenize_str
    return lambda text: [start for _, (start, _) in split(text)]


def word_bpe(symbols: list[str], merges: list[list[str]], unknown: str) -> Callable[[str], Any]:
    """Return a function that splits a word into tokens, whose `id` is an index into `symbols`."""
    from tokenizers.models import BPE

    tokenize: Callable[[str], Any] = BPE(
        {symbol: index for index, symbol in enumerate(symbols)},
        list(map(tuple, merges)),
        cache_capacity=0,
        unk_token=unknown,
        end_of_word_suffix="</w>",
    ).tokenize
    return tokenize


def has_suspect_pattern(tokenizer: Any) -> bool:
    """Return whether transformers takes it for a Mistral tokenizer that splits words wrongly."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return getattr(backend, "fix_mistral_regex", None) is False


def whole_pipeline(tokenizer: Any) -> str:
    """Turn off a fast transformers tokenizer's truncation and padding, and return its JSON."""
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    return str(backend.to_str())
