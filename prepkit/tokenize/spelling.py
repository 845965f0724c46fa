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


class OffsetRules(Struct, frozen=True):
    covers: Literal["all", "visible"]  # WordPiece's tokens leave white space out
    is_composed: bool = False  # the text is put in NFC first
    trims: Literal["no", "all", "but a first space"] = "no"  # spaces, from the reference's offsets
    is_exact: bool = False  # the trial found the reference's offsets, and not only the same seams


class Table(NamedTuple):
    """For each id."""

    lengths: Array  # the characters that begin in it
    goes_on: Array  # 1 if it starts inside a character
    leading: Array  # spaces
    trailing: Array


def _bytes_of(backend: Spec) -> dict[int, bytes]:
    model = backend["model"]
    if model["type"] == "WordPiece":
        mark = model["continuing_subword_prefix"]
        return {token: name.removeprefix(mark).encode() for name, token in model["vocab"].items()}
    if "ByteLevel" in kinds_of(backend["pre_tokenizer"]):
        to_bytes = {ord(char): byte for byte, char in byte_characters().items()}
        return {
            token: name.translate(to_bytes).encode("latin-1", "replace")
            for name, token in model["vocab"].items()
        }
    return {
        token: bytes.fromhex(byte[1])
        if (byte := _BYTE_TOKEN.fullmatch(name))
        else name.replace("▁", " ").encode()
        for name, token in model["vocab"].items()
    }


def _table(backend: Spec) -> Table:
    added, model = backend["added_tokens"], backend["model"]
    known = _bytes_of(backend) | {token["id"]: token["content"].encode() for token in added}
    names = [known.get(token, b"") for token in range(max(known) + 1)]
    offsets, raw = offsets_of(list(map(len, names))), np.frombuffer(b"".join([*names, b" "]), "u1")
    begins = raw & 0xC0 != 0x80
    lengths = np.diff(offsets_of(begins)[offsets])
    leading = np.array([len(name) - len(name.lstrip(b" ")) for name in names])
    trailing = np.array([len(name) - len(name.rstrip(b" ")) for name in names])
    lengths[[token["id"] for token in added if any(map(token.get, MATCHING_RULES))]] = _NEVER
    # A byte-level vocabulary has no unknown text, whatever it calls its end token.
    if (
        "ByteLevel" not in kinds_of(backend["pre_tokenizer"])
        and model["unk_token"] in model["vocab"]
    ):
        lengths[model["vocab"][model["unk_token"]]] = _NEVER
    return Table(lengths, ~begins[offsets[:-1]], leading, trailing)


def spelling_of(backend: Spec) -> tuple[OffsetRules, Array] | None:
    """How a pipeline's tokens spell a text, if they do, and their Table as one array."""
    kind, steps = backend["model"]["type"], steps_of(backend["normalizer"])
    spaces = ({"type": "Prepend", "prepend": "▁"}, {"pattern": {"String": " "}, "content": "▁"})
    others = {s["type"] for s in steps if not any(s.items() >= same.items() for same in spaces)}
    if kind == "WordPiece":
        spelling = OffsetRules("visible")
    elif kind == "BPE" and others <= {"NFC"} and not backend["model"]["end_of_word_suffix"]:
        trimming = [
            step for step in steps_of(backend["post_processor"]) if step.get("trim_offsets")
        ]
        spares = trimming and trimming[0]["add_prefix_space"]
        trims = "but a first space" if spares else "all" if trimming else "no"
        spelling = OffsetRules("all", bool(others), trims)  # type: ignore[arg-type]
    else:
        return None
    return spelling, np.stack(_table(backend)).astype(np.int32)


@cache
def _stays_one(char: str) -> bool:
    """Whether BERT's normalizer makes one visible character of it, or it is plain white space."""
    bases = [c for c in unicodedata.normalize("NFD", char) if unicodedata.category(c) != "Mn"]
    is_visible = unicodedata.ucd_3_2_0.category(char)[0] in "LNPS" and char != "\ufffd"
    return char in " \t\n\r" or (is_visible and len(bases) == len(char.lower()) == 1)


class OffsetCalculator:
    def __init__(self, spelling: OffsetRules, table: Array) -> None:
        self.spelling, self._table = spelling, Table(*table)

    def _is_unchanged(self, text: str) -> bool:
        if self.spelling.covers == "visible":
            return all(map(_stays_one, set(text)))
        return not self.spelling.is_composed or unicodedata.is_normalized("NFC", text)

    def _over_all(self, texts: list[str], ids: Ragged, spelled: Array) -> tuple[Array, Array]:
        filled = ids.lengths > 0
        firsts = ids.offsets[:-1][filled]
        has_space = np.zeros(len(ids), bool)  # one that the tokenizer has put before the text
        has_space[filled] = self._table.leading[ids.values[firsts]] > 0
        has_space &= np.array([text[:1] not in " ▁" for text in texts], bool)
        is_spelled = np.diff(spelled[ids.offsets]) == has_space + np.array(list(map(len, texts)))
        before = (spelled[ids.offsets[:-1]] + has_space).repeat(ids.lengths)
        offsets = np.empty((len(ids.values), 2), np.int32)
        offsets[:, 0] = spelled[:-1] - before - self._table.goes_on.take(ids.values)
        offsets[:, 1] = spelled[1:] - before
        offsets[firsts, 0] = 0
        return offsets, is_spelled

    def _over_visible(self, texts: list[str], ids: Ragged, spelled: Array) -> tuple[Array, Array]:
        codes = np.frombuffer("".join([*texts, "."]).encode("utf-32-le"), np.uint32)
        places, starts = np.flatnonzero(codes > 32), offsets_of(list(map(len, texts)))
        firsts = places.searchsorted(starts)
        is_spelled = np.diff(spelled[ids.offsets]) == np.diff(firsts)
        shift = (firsts - spelled[ids.offsets])[:-1].repeat(ids.lengths)
        edges = np.stack([spelled[:-1] + shift, spelled[1:] + shift - 1], axis=1)
        offsets = places.take(edges, mode="clip") - starts[:-1].repeat(ids.lengths)[:, None]
        return (offsets + np.array([0, 1])).astype(np.int32), is_spelled

    def _as_the_reference(self, ids: Ragged, offsets: Array) -> None:
        starts, stops = offsets.T
        np.maximum(stops, 1, out=stops)  # a space that was put first lies on the first character
        if self.spelling.trims != "no":
            leading, trailing = self._table.leading[ids.values], self._table.trailing[ids.values]
            if self.spelling.trims == "but a first space":
                leading[(starts == 0) & (leading == 1)] = 0
            np.minimum(starts + leading, stops, out=starts)
            np.maximum(np.where(stops >= trailing, stops - trailing, stops), starts, out=stops)

    def locate(self, texts: list[str], ids: Ragged, *, exactly: bool) -> tuple[Ragged, Array]:
        """Each token's start and end, and a mask of the texts for which they hold."""
        measure = self._over_all if self.spelling.covers == "all" else self._over_visible
        offsets, is_spelled = measure(texts, ids, offsets_of(self._table.lengths.take(ids.values)))
        is_spelled &= np.array([t.isascii() or self._is_unchanged(t) for t in texts], bool)
        if exactly:
            self._as_the_reference(ids, offsets)
        return Ragged(offsets, ids.offsets), is_spelled
