"""Deriving a fast engine and its guard from what AutoTokenizer loaded.

Never from the repository's tokenizer.json: AutoTokenizer may build another pipeline than that
file describes.
"""

import re
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from prepkit.tokenize import library
from prepkit.tokenize.engines import EngineError
from prepkit.tokenize.guard import (
    Guard,
    assigned_characters,
    composable_characters,
    fold,
    ranges,
    settled_characters,
)
from prepkit.tokenize.library import Spec

MATCHING_RULES = ("lstrip", "rstrip", "single_word")
# Where a text may be cut with no change to its ids, as patterns of no width.
BETWEEN_WORDS = r"(?<=[^\W\d_])(?= [^\W\d_])"
_BEFORE_SPACE = r"(?<=\S)(?=[ \n]+[^\W\d_])"
_LETTERS = "A-Za-z\u0410-\u044f\u3041-\u3096\u30a1-\u30fa\u4e00-\u9fa5\uac00-\ud7a3"
MARKS = ",.;:\u3001\u3002\uff01\uff0c\uff1a\uff1b\uff1f"
_SCORE_SCALE = 2**24
_UNKNOWN_PENALTY = 10
_JOINERS = "\u200b\u200c\u200d\u00ad\ufeff"  # invisible, and common on the web
# fastokens and the reference disagree on whether the Mongolian vowel separator is white space, on
# whether the long s is a case of s, and on what these classes of a pattern hold beyond ASCII.
_DISPUTED_CHARACTERS = {"\u180e", "\u017f"}
_DISPUTED_CLASSES = re.compile(r"\\[wWbB]|\[:\^?[a-z]+:]")


class Derived(NamedTuple):
    engine: str
    spec: Spec
    guard: Guard
    cuts: list[str]  # each is still to be tried


def steps_of(stage: Spec | None) -> list[Spec]:
    """The steps of a normalizer, pre-tokenizer or post-processor."""
    for key in ("normalizers", "pretokenizers", "processors"):
        if stage and key in stage:
            return [step for nested in stage[key] for step in steps_of(nested)]
    return [stage] if stage else []


def kinds_of(stage: Spec | None) -> list[str]:
    return [step["type"] for step in steps_of(stage)]


def byte_characters() -> dict[int, str]:
    """The character that stands for each byte in a byte-level vocabulary."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    shown = {byte: chr(byte) for byte in visible}
    return shown | {byte: chr(256 + place) for place, byte in enumerate(hidden)}


def _guard(backend: Spec, safe: set[str], hidden: list[Spec]) -> Guard:
    """One that keeps some added tokens from the engine."""
    is_normalizing = bool(steps_of(backend["normalizer"]))
    late = [token["content"] for token in hidden if token["normalized"] and is_normalizing]
    literals = tuple(token["content"] for token in hidden)
    if not late:
        return Guard(safe=ranges(safe), literals=literals)
    # These match after normalizing. Folding sees that coming, for the characters on which it
    # agrees with the normalizer.
    normalize, words = library.normalizer(backend), re.compile(r"[^\s▁]+").findall
    safe = {char for char in safe if words(fold(normalize(char))) == words(fold(char))}
    longest = [max(words(fold(normalize(token))), key=len, default="") for token in late]
    if "" in longest:
        raise EngineError("an added token of white space matches where no guard can see it")
    return Guard(safe=ranges(safe), literals=literals, folded=tuple(longest))


def _before_marks(backend: Spec) -> list[str]:
    """For scripts that have no spaces: the punctuation at which the pre-tokenizer ends a word."""
    starts = library.word_starts(backend)
    marks = [m for m in MARKS if all(1 in starts(f"{a}{m}{a}") for a in "aЯあア灯한")]
    return [f"(?<=[{_LETTERS}])(?=[{''.join(marks)}])"] if marks else []


def _safe_under(normalizer: Spec | None) -> set[str]:
    kinds = set(kinds_of(normalizer)) - {"Prepend", "Replace"}
    if kinds == {"NFC"}:
        return composable_characters()
    return settled_characters() if kinds else assigned_characters()


def _bpe(backend: Spec, engine: str, safe: set[str], cuts: list[str]) -> Iterator[Derived]:
    """These engines match added tokens, unless one takes spaces with it or needs a whole word."""
    added, spec = backend["added_tokens"], backend | {"post_processor": None}
    ruled = [token for token in added if any(token[rule] for rule in MATCHING_RULES)]
    yield Derived(engine, spec, _guard(backend, safe, ruled), cuts)
    yield Derived(engine, spec | {"added_tokens": []}, _guard(backend, safe, added), cuts)


def _byte_level(backend: Spec) -> Iterator[Derived]:
    shown, vocabulary = byte_characters(), backend["model"]["vocab"]
    # fastokens raises on a byte that the vocabulary lacks, where the reference skips it.
    lacking = {byte for byte, char in shown.items() if char not in vocabulary}
    safe = _safe_under(backend["normalizer"]) - _DISPUTED_CHARACTERS
    patterns = [step.get("pattern", {}) for step in steps_of(backend["pre_tokenizer"])]
    if any(_DISPUTED_CLASSES.search(pattern.get("Regex", "")) for pattern in patterns):
        safe = set(filter(str.isascii, safe))
    if lacking:
        safe = {char for char in safe if lacking.isdisjoint(char.encode())}
    within = not re.search(f"[A-Za-z]{shown[32]}", "\n".join(vocabulary))
    return _bpe(backend, "fastokens", safe, [BETWEEN_WORDS] * within + _before_marks(backend))


def _sentencepiece_bpe(backend: Spec) -> Iterator[Derived]:
    # Only after a letter: Gemma has a token that joins ">" to a space.
    within = not re.search(r"[^\W\d_]▁", "\n".join(backend["model"]["vocab"]))
    return _bpe(backend, "gigatoken", _safe_under(backend["normalizer"]), [BETWEEN_WORDS] * within)


def _for_tokie(backend: Spec, safe: set[str], cuts: list[str], **changes: Any) -> Derived:
    guard = replace(_guard(backend, safe, backend["added_tokens"]), long_words=True)
    spec: Spec = backend | {"added_tokens": [], "post_processor": None} | changes
    return Derived("tokie", spec, guard, [BETWEEN_WORDS, _BEFORE_SPACE, *cuts])


def _unigram(spec: Spec) -> Derived:
    # Parsing a score moves its last bit and flips ties such as "-------". Whole numbers survive.
    pieces = [[piece, score * _SCORE_SCALE] for piece, score in spec["model"]["vocab"]]
    if any(score != round(score) for _, score in pieces):
        raise EngineError("its scores cannot be written as whole numbers")
    # An unknown character scores 10 below the lowest piece. A piece that no safe text holds
    # keeps that distance at the new scale.
    lowest = min(score for _, score in pieces) - _UNKNOWN_PENALTY * (_SCORE_SCALE - 1)
    vocabulary = [[piece, round(score)] for piece, score in [*pieces, ["\0\0", lowest]]]
    # tokie parts from the reference where a character becomes white space or nothing, and on a
    # mark with no letter to join, because the normalizer works on graphemes.
    (normalizer,) = steps_of(spec["normalizer"])
    normalize = library.character_map(normalizer)
    safe = {char for char in settled_characters() if re.fullmatch(r"[^\s▁]+", normalize(char))}
    joining = {char for char in safe if unicodedata.category(char)[0] == "M"}
    joining |= safe & set("\uff9e\uff9f\u0e33\u0eb3")
    model = spec["model"] | {"vocab": vocabulary}
    found = _for_tokie(spec, safe | set(" \t\n\r"), [], model=model, normalizer=normalizer)
    passed = {
        char for char in joining if any(a <= ord(char) < b for a, b in found.guard.safe or ())
    }
    return found._replace(guard=replace(found.guard, joining=ranges(passed)))


def from_backend(backend: Spec) -> Iterator[Derived]:
    """The engines to try for a `tokenizers` pipeline, or EngineError with the reason for none."""
    model, steps = backend["model"], (kinds_of(backend[n]) for n in ("normalizer", "pre_tokenizer"))
    match (model["type"], *steps):
        case "BPE", _, splitters if "ByteLevel" in splitters:
            yield from _byte_level(backend)
        case "BPE", _, _ if model["byte_fallback"]:
            yield from _sentencepiece_bpe(backend)
        case "WordPiece", ["BertNormalizer"], ["BertPreTokenizer"]:
            yield _for_tokie(backend, settled_characters() | set(_JOINERS), _before_marks(backend))
        case "Unigram", ["Precompiled"], ["WhitespaceSplit", "Metaspace"]:
            yield _unigram(backend)
        case _:
            raise EngineError(f"no engine takes its pipeline ({describe(backend)})")


def describe(backend: Spec) -> str:
    steps = (*kinds_of(backend["normalizer"]), *kinds_of(backend["pre_tokenizer"]))
    return ", ".join([*dict.fromkeys(steps), backend["model"]["type"]])


def from_python(tokenizer: Any) -> Derived:
    """The engine for a tokenizer that is written in Python."""
    if type(tokenizer).__name__ != "PhobertTokenizer":
        raise EngineError(f"{type(tokenizer).__name__} is written in Python")
    ranked = sorted(tokenizer.bpe_ranks, key=tokenizer.bpe_ranks.get)
    merges = [pair for pair in ranked if len(pair) == 2]
    letters = {char for token in tokenizer.encoder for char in token}
    symbols = {symbol for left, right in merges for symbol in (left, right, left + right)}
    symbols |= letters | {f"{letter}</w>" for letter in letters}
    ordered = sorted(symbols)
    # The merges mark the end of a word; the vocabulary marks the pieces that are not at the end.
    tokens = [symbol[:-4] if symbol.endswith("</w>") else f"{symbol}@@" for symbol in ordered]
    spec = {
        "symbols": [*ordered, " "],
        "unknown": " ",
        "ids": [
            *(tokenizer.encoder.get(t, tokenizer.unk_token_id) for t in tokens),
            tokenizer.unk_token_id,
        ],
        "merges": merges,
    }
    guard = Guard(
        safe=ranges(assigned_characters()), literals=(*tokenizer.get_added_vocab(), "</w>")
    )
    return Derived("word-bpe", spec, guard, [BETWEEN_WORDS])
