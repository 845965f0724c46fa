"""Character offsets for an engine's ids, from the lengths of tokens that spell a text exactly."""

import re
import unicodedata
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct

from prepkit.kernels.columns import Array, offsets_of
from prepkit.kernels.ragged import Ragged
from prepkit.tokenize.derive import MATCHING_RULES, byte_characters, kinds_of, steps_of
from prepkit.tokenize.library import Spec

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_NEVER = 1 << 30  # the length of a token that stands for no fixed text
_ASCII_RUNS = re.compile("[ -~]+")  # printable ones, which no normalizer removes

Trimming = Literal["no", "all", "but a first space"]


class OffsetRules(Struct, frozen=True):
    """How a tokenizer's tokens cover the characters of a text."""

    covers: Literal["all", "visible"]  # WordPiece's tokens leave white space out
    is_composed: bool = False  # the text is put in NFC first
    trims: Trimming = "no"  # which spaces the reference leaves out of a token's offsets
    is_exact: bool = False  # the trial found the reference's offsets, and not only the same seams


class TokenSizes(NamedTuple):
    """What each token of a vocabulary covers, as arrays that are indexed by id."""

    lengths: Array  # the characters that begin in it
    starts_inside: Array  # 1 if it starts inside a character
    leading_spaces: Array
    trailing_spaces: Array


def _token_bytes(backend: Spec) -> dict[int, bytes]:
    """Return the text that each id of a pipeline's model stands for."""
    model = backend["model"]
    vocabulary = model["vocab"].items()
    if model["type"] == "WordPiece":
        mark = model["continuing_subword_prefix"]
        return {token: name.removeprefix(mark).encode() for name, token in vocabulary}
    if "ByteLevel" in kinds_of(backend["pre_tokenizer"]):
        to_bytes = {ord(char): byte for byte, char in byte_characters().items()}
        return {
            token: name.translate(to_bytes).encode("latin-1", "replace")
            for name, token in vocabulary
        }

    def sentencepiece_bytes(name: str) -> bytes:
        if byte := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        return name.replace("▁", " ").encode()

    return {token: sentencepiece_bytes(name) for name, token in vocabulary}


def _token_sizes(backend: Spec) -> TokenSizes:
    added = backend["added_tokens"]
    model = backend["model"]
    by_id = _token_bytes(backend) | {token["id"]: token["content"].encode() for token in added}
    texts = [by_id.get(token, b"") for token in range(max(by_id) + 1)]
    offsets = offsets_of(list(map(len, texts)))
    joined = np.frombuffer(b"".join([*texts, b" "]), np.uint8)
    begins_character = joined & 0xC0 != 0x80
    lengths = np.diff(offsets_of(begins_character)[offsets])
    lengths[[token["id"] for token in added if any(map(token.get, MATCHING_RULES))]] = _NEVER
    # A byte-level vocabulary has no unknown text, whatever it calls its end token.
    is_byte_level = "ByteLevel" in kinds_of(backend["pre_tokenizer"])
    if not is_byte_level and model["unk_token"] in model["vocab"]:
        lengths[model["vocab"][model["unk_token"]]] = _NEVER
    return TokenSizes(
        lengths=lengths,
        starts_inside=~begins_character[offsets[:-1]],
        leading_spaces=np.array([len(text) - len(text.lstrip(b" ")) for text in texts]),
        trailing_spaces=np.array([len(text) - len(text.rstrip(b" ")) for text in texts]),
    )


def _trimming(backend: Spec) -> Trimming:
    for step in steps_of(backend["post_processor"]):
        if step.get("trim_offsets"):
            return "but a first space" if step["add_prefix_space"] else "all"
    return "no"


def spelling_of(backend: Spec) -> tuple[OffsetRules, Array] | None:
    """Return a pipeline's rules and its TokenSizes as one array, if its tokens spell a text."""
    model = backend["model"]
    space_steps = (
        {"type": "Prepend", "prepend": "▁"},
        {"pattern": {"String": " "}, "content": "▁"},
    )
    other_normalizers = {
        step["type"]
        for step in steps_of(backend["normalizer"])
        if not any(step.items() >= space_step.items() for space_step in space_steps)
    }
    if model["type"] == "WordPiece":
        rules = OffsetRules("visible")
    elif (
        model["type"] == "BPE" and other_normalizers <= {"NFC"} and not model["end_of_word_suffix"]
    ):
        rules = OffsetRules("all", is_composed=bool(other_normalizers), trims=_trimming(backend))
    else:
        return None
    return rules, np.stack(_token_sizes(backend)).astype(np.int32)


@cache
def _stays_one_character(char: str) -> bool:
    """Return whether BERT's normalizer makes one visible character of it, or it is white space."""
    bases = [c for c in unicodedata.normalize("NFD", char) if unicodedata.category(c) != "Mn"]
    is_visible = unicodedata.ucd_3_2_0.category(char)[0] in "LNPS" and char != "\ufffd"
    return char in " \t\n\r" or (is_visible and len(bases) == len(char.lower()) == 1)


class OffsetCalculator:
    """Works out where each token lies in its text by adding up the tokens' lengths.

    Where the lengths do not add up to the text's own, the text is left to the reference.
    """

    def __init__(self, rules: OffsetRules, sizes: Array) -> None:
        self.rules = rules
        self._sizes = TokenSizes(*sizes)

    def _survives_normalizing(self, text: str) -> bool:
        """Return whether a text that is not ASCII keeps its characters, one for one."""
        if self.rules.covers == "visible":
            return all(map(_stays_one_character, set(_ASCII_RUNS.sub("", text))))
        return not self.rules.is_composed or unicodedata.is_normalized("NFC", text)

    def _covering_all(self, texts: list[str], ids: Ragged, totals: Array) -> tuple[Array, Array]:
        """Return the offsets of tokens that cover every character, and a mask of where they hold.

        `totals` is the running total of the tokens' lengths.
        """
        has_tokens = ids.lengths > 0
        first_tokens = ids.offsets[:-1][has_tokens]
        has_added_space = np.zeros(len(ids), bool)  # one that the tokenizer put before the text
        has_added_space[has_tokens] = self._sizes.leading_spaces[ids.values[first_tokens]] > 0
        has_added_space &= np.array([text[:1] not in " ▁" for text in texts], bool)
        text_lengths = np.array(list(map(len, texts)))
        adds_up = np.diff(totals[ids.offsets]) == text_lengths + has_added_space
        before_text = (totals[ids.offsets[:-1]] + has_added_space).repeat(ids.lengths)
        offsets = np.empty((len(ids.values), 2), np.int32)
        offsets[:, 0] = totals[:-1] - before_text - self._sizes.starts_inside.take(ids.values)
        offsets[:, 1] = totals[1:] - before_text
        offsets[first_tokens, 0] = 0
        return offsets, adds_up

    def _covering_visible(
        self, texts: list[str], ids: Ragged, totals: Array
    ) -> tuple[Array, Array]:
        """Return the same as `_covering_all`, for tokens that leave white space out."""
        # Only white space matters here, so any other character may become a question mark.
        codes = np.frombuffer("".join([*texts, "."]).encode("ascii", "replace"), np.uint8)
        visible = np.flatnonzero(codes > 32)
        text_starts = offsets_of(list(map(len, texts)))
        first_visible = visible.searchsorted(text_starts)
        adds_up = np.diff(totals[ids.offsets]) == np.diff(first_visible)
        shift = (first_visible - totals[ids.offsets])[:-1].repeat(ids.lengths)
        before_text = text_starts[:-1].repeat(ids.lengths)
        offsets = np.empty((len(ids.values), 2), np.int32)
        offsets[:, 0] = visible.take(totals[:-1] + shift, mode="clip") - before_text
        offsets[:, 1] = visible.take(totals[1:] + shift - 1, mode="clip") - before_text + 1
        return offsets, adds_up

    def _trim_as_the_reference(self, ids: Ragged, offsets: Array) -> None:
        """Move the offsets, in place, past the spaces that the reference leaves out."""
        starts, stops = offsets.T
        np.maximum(stops, 1, out=stops)  # a space that was put first lies on the first character
        if self.rules.trims == "no":
            return
        leading = self._sizes.leading_spaces[ids.values]
        trailing = self._sizes.trailing_spaces[ids.values]
        if self.rules.trims == "but a first space":
            leading[(starts == 0) & (leading == 1)] = 0
        np.minimum(starts + leading, stops, out=starts)
        np.maximum(np.where(stops >= trailing, stops - trailing, stops), starts, out=stops)

    def locate(self, texts: list[str], ids: Ragged, *, exactly: bool) -> tuple[Ragged, Array]:
        """Return each token's start and end, and a mask of the texts for which they hold."""
        totals = offsets_of(self._sizes.lengths.take(ids.values))
        covering = self._covering_all if self.rules.covers == "all" else self._covering_visible
        offsets, is_located = covering(texts, ids, totals)
        is_located &= np.array(
            [text.isascii() or self._survives_normalizing(text) for text in texts], bool
        )
        if exactly:
            self._trim_as_the_reference(ids, offsets)
        return Ragged(offsets, ids.offsets), is_located
