"""The fast engines, behind one signature. `derive` decides which one a tokenizer gets."""

import json
import re
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from prepkit.kernels.columns import offsets_of
from prepkit.kernels.ragged import Ragged
from prepkit.tokenize import library

Encode = Callable[[list[str]], Ragged]

# One process a CPU is the only parallelism. These count only before an engine is first used.
ENVIRONMENT = {
    "FASTOKENS_BPE_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TOKIE_NO_COMPILED_CACHE": "1",
}
# gigatoken's word cache has no bound, so the engine is replaced after this many characters.
_GIGATOKEN_LIFE = 48 << 20
_WORD_CACHE_ENTRIES = 600_000


def _fastokens(path: Path) -> Encode:
    import fastokens

    engine = fastokens.Tokenizer.from_file(str(path))

    def encode(texts: list[str]) -> Ragged:
        ids, offsets = engine.encode_batch_flat(texts)
        return Ragged(np.frombuffer(ids, np.uint32), np.frombuffer(offsets, np.int64))

    return encode


def _tokie(path: Path) -> Encode:
    import tokie

    engine: Any = tokie.Tokenizer.from_json(str(path))  # its stubs lack encode_batch_flat

    def encode(texts: list[str]) -> Ragged:
        ids, lengths = engine.encode_batch_flat(texts, add_special_tokens=False)
        return Ragged(ids, offsets_of(lengths))

    return encode


class _Gigatoken:
    """gigatoken, loaded anew now and then so that its memory has a bound."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._renew()

    def _renew(self) -> None:
        import gigatoken

        self._engine = gigatoken.Tokenizer.from_json(self._path.read_bytes())
        self._characters_seen = 0

    def __call__(self, texts: list[str]) -> Ragged:
        if self._characters_seen > _GIGATOKEN_LIFE:
            self._renew()
        self._characters_seen += sum(map(len, texts))
        return Ragged.of(list(map(self._engine.encode, texts)))


class _WordBpe(dict[str, bytes]):
    """PhoBERT's word-level BPE: a cache of words, whose misses go to a model in Rust."""

    _words = re.compile(r"\S+\n?").findall

    def __init__(self, path: Path) -> None:
        spec = json.loads(path.read_bytes())
        self._ids: list[int] = spec["ids"]
        self._tokenize = library.word_bpe(spec["symbols"], spec["merges"], spec["unknown"])

    def __missing__(self, word: str) -> bytes:
        if len(self) > _WORD_CACHE_ENTRIES:
            self.clear()
        ids = array("I", [self._ids[token.id] for token in self._tokenize(word)]).tobytes()
        if len(word) < 64:
            self[word] = ids
        return ids

    def __call__(self, texts: list[str]) -> Ragged:
        packed = (b"".join(map(self.__getitem__, self._words(text))) for text in texts)
        return Ragged.of([np.frombuffer(ids, np.uint32) for ids in packed])


ENGINES: dict[str, Callable[[Path], Encode]] = {
    "fastokens": _fastokens,
    "tokie": _tokie,
    "gigatoken": _Gigatoken,
    "word-bpe": _WordBpe,
}


class EngineError(Exception):
    """A fast engine failed or gave other ids than the reference."""


@contextmanager
def engine_faults() -> Iterator[None]:
    """Turn whatever engine code raises into EngineError. A Rust panic is a BaseException."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:
        raise EngineError(f"{type(error).__name__}: {error}") from error
