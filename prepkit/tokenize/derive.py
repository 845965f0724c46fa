"""Deriving a fast engine, its guard and split points from what AutoTokenizer loaded.

They never come from the repository's tokenizer.json, as AutoTokenizer may build another pipeline
than that file describes. A `backend` here is that pipeline, as the JSON that `tokenizers` writes.
"""

import re
import unicodedata
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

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

PipelineKind = Literal["byte-level BPE", "SentencePiece BPE", "WordPiece", "Unigram"]

MATCHING_RULES = ("lstrip", "rstrip", "single_word")
# Where a text may be split with no change to its ids, as patterns of no width.
BETWEEN_WORDS = r"(?<=[^\W\d_])(?= [^\W\d_])"
_BEFORE_SPACE = r"(?<=\S)(?=[ \n]+[^\W\d_])"
_LETTERS = "A-Za-z\u0410-\u044f\u3041-\u3096\u30a1-\u30fa\u4e00-\u9fa5\uac00-\ud7a3"
_LETTER_OF_EACH_SCRIPT = "aЯあア灯한"
PUNCTUATION = ",.;:\u3001\u3002\uff01\uff0c\uff1a\uff1b\uff1f"
_SCORE_SCALE = 2**24
_UNKNOWN_PENALTY = 10
_JOINERS = "\u200b\u200c\u200d\u00ad\ufeff"  # invisible, and common on the web
_LETTERS_THAT_JOIN = "\uff9e\uff9f\u0e33\u0eb3"  # they join a grapheme as combining marks do
_END_OF_WORD = "</w>"
# fastokens and the reference disagree on whether the Mongolian vowel separator is white space, on
# whether the long s is a case of s, and on what these classes of a pattern hold beyond ASCII.
_DISPUTED_CHARACTERS = {"\u180e", "\u017f"}
_DISPUTED_CLASSES = re.compile(r"\\[wWbB]|\[:\^?[a-z]+:]")


class EngineCandidate(NamedTuple):
    """An engine that is still to be tried, with the content of its file and its guard."""

    engine: str
    spec: Spec
    guard: Guard


def steps_of(stage: Spec | None) -> list[Spec]:
    """Return the steps of a normalizer, pre-tokenizer or post-processor as a flat list."""
    if not stage:
        return []
    for key in ("normalizers", "pretokenizers", "processors"):
        if key in stage:
            return [step for nested in stage[key] for step in steps_of(nested)]
    return [stage]


def kinds_of(stage: Spec | None) -> list[str]:
    return [step["type"] for step in steps_of(stage)]


def describe(backend: Spec) -> str:
    """Name a pipeline's steps and model, as in "NFC, Split, ByteLevel, BPE"."""
    steps = kinds_of(backend["normalizer"]) + kinds_of(backend["pre_tokenizer"])
    return ", ".join([*dict.fromkeys(steps), backend["model"]["type"]])


def _pipeline_kind(backend: Spec) -> PipelineKind:
    """Return which of the pipelines that have an engine this is, or raise EngineError."""
    model = backend["model"]
    match model["type"], kinds_of(backend["normalizer"]), kinds_of(backend["pre_tokenizer"]):
        case "BPE", _, pre_tokenizers if "ByteLevel" in pre_tokenizers:
            return "byte-level BPE"
        case "BPE", _, _ if model["byte_fallback"]:
            return "SentencePiece BPE"
        case "WordPiece", ["BertNormalizer"], ["BertPreTokenizer"]:
            return "WordPiece"
        case "Unigram", ["Precompiled"], ["WhitespaceSplit", "Metaspace"]:
            return "Unigram"
    raise EngineError(f"no engine takes its pipeline ({describe(backend)})")


def byte_characters() -> dict[int, str]:
    """Return the character that stands for each byte in a byte-level vocabulary."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    invisible = [byte for byte in range(256) if byte not in visible]
    characters = {byte: chr(byte) for byte in visible}
    return characters | {byte: chr(256 + index) for index, byte in enumerate(invisible)}


def _before_punctuation(backend: Spec) -> list[str]:
    """Return a split point for scripts without spaces, if punctuation always ends a word."""
    word_starts = library.word_starts(backend)

    def starts_a_word(mark: str) -> bool:
        return all(1 in word_starts(letter + mark + letter) for letter in _LETTER_OF_EACH_SCRIPT)

    marks = "".join(filter(starts_a_word, PUNCTUATION))
    return [f"(?<=[{_LETTERS}])(?=[{marks}])"] if marks else []


def _between_words(backend: Spec, letter_then_space: str) -> list[str]:
    """Return the split point between words, unless some token holds a letter and then a space."""
    if re.search(letter_then_space, "\n".join(backend["model"]["vocab"])):
        return []
    return [BETWEEN_WORDS]


def split_points_of(backend: Spec) -> list[str]:
    """Return the split points to try for a pipeline. Raise EngineError if it has no engine."""
    match _pipeline_kind(backend):
        case "byte-level BPE":
            space = byte_characters()[ord(" ")]
            return _between_words(backend, f"[A-Za-z]{space}") + _before_punctuation(backend)
        case "SentencePiece BPE":
            # Only letters count: Gemma has a token that joins ">" to a space.
            return _between_words(backend, r"[^\W\d_]▁")
        case "WordPiece":
            return [BETWEEN_WORDS, _BEFORE_SPACE, *_before_punctuation(backend)]
        case "Unigram":
            return [BETWEEN_WORDS, _BEFORE_SPACE]


def _guard(backend: Spec, safe: set[str], withheld_tokens: list[Spec]) -> Guard:
    """Return a guard that lets only safe characters pass, and none of the withheld tokens."""
    literals = tuple(token["content"] for token in withheld_tokens)
    normalized_tokens = [token["content"] for token in withheld_tokens if token["normalized"]]
    if not (normalized_tokens and steps_of(backend["normalizer"])):
        return Guard(safe=ranges(safe), literals=literals)

    # These tokens match in the normalized text. The guard looks for them in the folded text
    # instead, which is sound for the characters on which folding and the normalizer agree.
    normalize = library.normalizer(backend)
    words_in = re.compile(r"[^\s▁]+").findall
    safe = {char for char in safe if words_in(fold(normalize(char))) == words_in(fold(char))}
    longest_words = tuple(
        max(words_in(fold(normalize(token))), key=len, default="") for token in normalized_tokens
    )
    if "" in longest_words:
        raise EngineError("an added token of white space matches where no guard can see it")
    return Guard(safe=ranges(safe), literals=literals, folded=longest_words)


def _safe_under(normalizer: Spec | None) -> set[str]:
    """Return the characters that every engine normalizes as the reference does."""
    kinds = set(kinds_of(normalizer)) - {"Prepend", "Replace"}
    if kinds == {"NFC"}:
        return composable_characters()
    return settled_characters() if kinds else assigned_characters()


def _safe_for_byte_level(backend: Spec) -> set[str]:
    safe = _safe_under(backend["normalizer"]) - _DISPUTED_CHARACTERS
    patterns = [step.get("pattern", {}) for step in steps_of(backend["pre_tokenizer"])]
    if any(_DISPUTED_CLASSES.search(pattern.get("Regex", "")) for pattern in patterns):
        safe = set(filter(str.isascii, safe))
    # fastokens raises on a byte that the vocabulary lacks, where the reference skips it.
    vocabulary = backend["model"]["vocab"]
    missing_bytes = {byte for byte, char in byte_characters().items() if char not in vocabulary}
    if missing_bytes:
        safe = {char for char in safe if missing_bytes.isdisjoint(char.encode())}
    return safe


def _bpe(backend: Spec, engine: str, safe: set[str]) -> Iterator[EngineCandidate]:
    """Yield a candidate that matches added tokens itself, and then one that matches none.

    Even the first leaves to the reference a token that takes spaces or needs a whole word.
    """
    added_tokens = backend["added_tokens"]
    with_rules = [token for token in added_tokens if any(token[rule] for rule in MATCHING_RULES)]
    spec = backend | {"post_processor": None}
    yield EngineCandidate(engine, spec, _guard(backend, safe, with_rules))
    yield EngineCandidate(engine, spec | {"added_tokens": []}, _guard(backend, safe, added_tokens))


def _for_tokie(backend: Spec, safe: set[str], **spec_changes: Any) -> EngineCandidate:
    guard = replace(_guard(backend, safe, backend["added_tokens"]), long_words=True)
    spec: Spec = backend | {"added_tokens": [], "post_processor": None} | spec_changes
    return EngineCandidate("tokie", spec, guard)


def _with_whole_scores(model: Spec) -> Spec:
    """Return a Unigram model with its scores scaled to whole numbers.

    Parsing a fraction moves its last bit, and flips ties such as those in "-------".
    """
    pieces = [(piece, score * _SCORE_SCALE) for piece, score in model["vocab"]]
    if any(score != round(score) for _, score in pieces):
        raise EngineError("its scores cannot be written as whole numbers")
    # An unknown character scores 10 below the lowest piece. A piece that no safe text holds
    # keeps that distance at the new scale.
    lowest = min(score for _, score in pieces) - _UNKNOWN_PENALTY * (_SCORE_SCALE - 1)
    pieces.append(("\0\0", lowest))
    return model | {"vocab": [[piece, round(score)] for piece, score in pieces]}


def _unigram(backend: Spec) -> EngineCandidate:
    model = _with_whole_scores(backend["model"])
    # tokie differs from the reference where a character becomes white space or nothing, and on a
    # mark with no letter to join, because the normalizer works on graphemes.
    (normalizer,) = steps_of(backend["normalizer"])
    normalize = library.character_map(normalizer)
    safe = {char for char in settled_characters() if re.fullmatch(r"[^\s▁]+", normalize(char))}
    candidate = _for_tokie(backend, safe | set(" \t\n\r"), model=model, normalizer=normalizer)

    def passes_guard(char: str) -> bool:
        return any(start <= ord(char) < stop for start, stop in candidate.guard.safe or ())

    marks = {char for char in safe if unicodedata.category(char)[0] == "M"}
    joining = filter(passes_guard, marks | (safe & set(_LETTERS_THAT_JOIN)))
    return candidate._replace(guard=replace(candidate.guard, joining=ranges(joining)))


def from_backend(backend: Spec) -> Iterator[EngineCandidate]:
    """Yield the engines to try for a pipeline, or raise EngineError with the reason for none."""
    match _pipeline_kind(backend):
        case "byte-level BPE":
            yield from _bpe(backend, "fastokens", _safe_for_byte_level(backend))
        case "SentencePiece BPE":
            yield from _bpe(backend, "gigatoken", _safe_under(backend["normalizer"]))
        case "WordPiece":
            yield _for_tokie(backend, settled_characters() | set(_JOINERS))
        case "Unigram":
            yield _unigram(backend)


def split_points_of_python(tokenizer: Any) -> list[str]:
    """Return the split points to try for a Python tokenizer, or raise EngineError.

    Of those that are written in Python, only PhoBERT's has an engine.
    """
    if type(tokenizer).__name__ != "PhobertTokenizer":
        raise EngineError(f"{type(tokenizer).__name__} is written in Python")
    return [BETWEEN_WORDS]


def from_python(tokenizer: Any) -> EngineCandidate:
    """Return the engine for PhoBERT's tokenizer, which is written in Python."""
    ranked = sorted(tokenizer.bpe_ranks, key=tokenizer.bpe_ranks.get)
    merges = [pair for pair in ranked if len(pair) == 2]
    letters = {char for token in tokenizer.encoder for char in token}
    merged = {symbol for left, right in merges for symbol in (left, right, left + right)}
    symbols = sorted(merged | letters | {letter + _END_OF_WORD for letter in letters})

    def id_of(symbol: str) -> Any:
        # The merges mark the end of a word; the vocabulary marks the pieces before the end.
        ends_word = symbol.endswith(_END_OF_WORD)
        token = symbol.removesuffix(_END_OF_WORD) if ends_word else f"{symbol}@@"
        return tokenizer.encoder.get(token, tokenizer.unk_token_id)

    spec = {
        "symbols": [*symbols, " "],
        "unknown": " ",
        "ids": [*map(id_of, symbols), tokenizer.unk_token_id],
        "merges": merges,
    }
    literals = (*tokenizer.get_added_vocab(), _END_OF_WORD)
    guard = Guard(safe=ranges(assigned_characters()), literals=literals)
    return EngineCandidate("word-bpe", spec, guard)
