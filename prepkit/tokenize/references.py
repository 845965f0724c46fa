"""The reference that a job holds an engine to, and that takes the risky texts."""

import os
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import numpy as np

from prepkit.kernels.columns import Array
from prepkit.tokenize.library import Pipeline, as_arrays
from prepkit.tokenize.staged import BACKEND_FILE, StagedTokenizer

_MAX_CACHED_WORDS = 500_000


class Reference(Protocol):
    """A tokenizer whose ids are the truth. It adds no special tokens to a text."""

    def encode(self, texts: list[str]) -> list[Array]: ...

    def locate(self, text: str) -> tuple[Array, Array]:
        """Return a text's ids, and the start and end character of each."""

    def splitting(self) -> AbstractContextManager[None]:
        """Take special tokens for ordinary text, for as long as the block runs."""

    def decode(self, ids: list[int]) -> str: ...


@contextmanager
def _switched_on(tokenizer: Any, setting: str) -> Iterator[None]:
    before = getattr(tokenizer, setting)
    setattr(tokenizer, setting, True)
    try:
        yield
    finally:
        setattr(tokenizer, setting, before)


class Transformers:
    """AutoTokenizer itself as the reference, where its Rust pipeline alone would not do."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def _call(self, text: str, **options: bool) -> Any:
        return self.tokenizer(text, add_special_tokens=False, verbose=False, **options)

    def encode(self, texts: list[str]) -> list[Array]:
        rows = [np.array(self._call(text)["input_ids"], np.uint32) for text in texts]
        # Python BPE tokenizers keep every word that they have seen.
        cache = getattr(self.tokenizer, "cache", None)
        if isinstance(cache, dict) and len(cache) > _MAX_CACHED_WORDS:
            cache.clear()
        return rows

    def locate(self, text: str) -> tuple[Array, Array]:
        if not self.tokenizer.is_fast:  # it has no offsets, and recipes that need them refuse it
            (ids,) = self.encode([text])
            return ids, np.zeros((len(ids), 2), np.int32)
        encoding = self._call(text, return_offsets_mapping=True)
        return as_arrays(encoding["input_ids"], encoding["offset_mapping"])

    def splitting(self) -> AbstractContextManager[None]:
        return _switched_on(self.tokenizer, "split_special_tokens")

    def encode_targets(self, texts: list[str]) -> list[Array]:
        options = {"add_special_tokens": False, "verbose": False}
        rows = (self.tokenizer(text_target=text, **options)["input_ids"] for text in texts)
        return [np.array(row, np.uint32) for row in rows]

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids))


class StandIn:
    """A reference for synthetic rows with no network. It hashes each word to an ordinary id."""

    _words = re.compile(r"\w+|\S").finditer
    _MARGIN = 1000  # every alias keeps its special tokens within this many ids of either end

    def __init__(self, vocab_size: int) -> None:
        self._ordinary_ids = vocab_size - 2 * self._MARGIN

    def encode(self, texts: list[str]) -> list[Array]:
        return [self.locate(text)[0] for text in texts]

    def locate(self, text: str) -> tuple[Array, Array]:
        words = list(self._words(text))
        ids = [self._MARGIN + zlib.crc32(word[0].encode()) % self._ordinary_ids for word in words]
        return as_arrays(ids, [word.span() for word in words])

    def splitting(self) -> AbstractContextManager[None]:
        return nullcontext()

    def decode(self, ids: list[int]) -> str:
        return " ".join(map("#{}".format, ids))


def hide_torch() -> None:
    """Keep transformers from importing torch: 2 s and 300 MB that a tokenizer does not need.

    It cannot be undone, so call it only in a process of prepkit's own.
    """
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # "PyTorch was not found"


def load_reference(staged: StagedTokenizer) -> Reference:
    if staged.reference == "stand-in":
        return StandIn(staged.info.vocab_size)
    if staged.reference == "tokenizers":
        return Pipeline(staged.file(BACKEND_FILE).read_bytes())
    from transformers import AutoTokenizer

    options = {"local_files_only": True, "trust_remote_code": False}
    return Transformers(AutoTokenizer.from_pretrained(staged.folder, **options))
