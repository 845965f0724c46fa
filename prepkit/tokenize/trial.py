"""The hard strings, on which a lighter reference, a split point or an engine is tried."""

import json
import re
from collections.abc import Callable, Iterable
from importlib import resources
from itertools import product

import numpy as np

from prepkit.kernels.columns import Array
from prepkit.tokenize.derive import PUNCTUATION
from prepkit.tokenize.encoder import in_pieces
from prepkit.tokenize.guard import GuardMatcher
from prepkit.tokenize.references import Reference

# The guard has a rule for giant words, which would take a Python tokenizer minutes.
_MAX_CHARACTERS = 2000
_MAX_ADDED_TOKENS = 300
_NEIGHBOURS = ("", " ", "\n", "\u0301", "\u0338", "a")
_PROSE = (
    "A keeper's lamp burned over the harbour, and in 1907 the boats came home by it.\n\n"
    "  def mend(net):\n\treturn net.knots[::2]  # it is of the old kind\n"
    "Les élèves étudient. Người gác đèn ngủ muộn. Смотритель маяка спит. 灯台 守 が 眠る。"
)


def hard_strings() -> list[tuple[str, str]]:
    """Return the name and text of each string on which some engine is known to go wrong."""
    lines = resources.files(__package__).joinpath("hard_strings.jsonl").read_bytes().splitlines()
    return [(row["name"], row["text"]) for row in map(json.loads, lines)]


class TrialCases:
    """Hard strings, with the ids that a reference gives for them."""

    def __init__(self, reference: Reference, added_tokens: Iterable[str]) -> None:
        self.reference = reference
        self.texts: list[str] = []
        self.expected_ids: list[Array] = []
        self._names: list[str] = []
        self._added_tokens = sorted(added_tokens)

        # A tokenizer's digest covers the ids of these cases, so they must not change.
        cases = [(name, text[:_MAX_CHARACTERS]) for name, text in hard_strings()]
        cases.append(("prose", _PROSE))
        for token in self._added_tokens[:_MAX_ADDED_TOKENS]:
            cases.append((f"added token {token!r}", f"a {token} b{token}c"))
        self._add(cases)

    def _add(self, cases: list[tuple[str, str]]) -> None:
        texts = [text for _, text in cases]
        self._names += [name for name, _ in cases]
        self.texts += texts
        self.expected_ids += self.reference.encode(texts)

    def add_boundary_cases(self) -> None:
        """Add texts that try the edges of added tokens and punctuation. No digest covers them."""
        stride = max(len(self._added_tokens) // 8, 1)
        texts = [
            f"{before}{token}{between}{token}"
            for token in self._added_tokens[::stride]
            for before, between in product(_NEIGHBOURS, repeat=2)
        ]
        texts += [f"灯台{mark}守 lamp{mark}oil{mark}\n\n守る{mark} it" for mark in PUNCTUATION]
        self._add([(ascii(text), text) for text in texts])

    def first_difference(
        self, encode: Callable[[list[str]], list[Array]], guard: GuardMatcher | None = None
    ) -> str | None:
        """Return the name of the first case that `encode` gets wrong, or None if there is none.

        With a guard, the cases that it keeps from an engine are left out.
        """
        indices = list(range(len(self.texts)))
        if guard:
            indices = np.flatnonzero(~guard.risky(self.texts)).tolist()
        rows = encode([self.texts[index] for index in indices])
        for index, ids in zip(indices, rows, strict=True):
            if not np.array_equal(ids, self.expected_ids[index]):
                return self._names[index]
        return None

    def allows_split(self, split_point: str, space_taking_tokens: list[str]) -> bool:
        """Return whether texts keep their ids when they are split where a pattern matches."""
        pattern = re.compile(split_point)
        # An added token must not lie across a split, nor take the space that follows one.
        indivisible = [*self._added_tokens, *(f"{token} a" for token in space_taking_tokens)]
        if any(pattern.search(text, 1) for text in indivisible):
            return False

        def encode_in_pieces(texts: list[str]) -> list[Array]:
            split_texts = (in_pieces(text, pattern, max(len(text) // 16, 1)) for text in texts)
            return [np.concatenate(self.reference.encode(pieces)) for pieces in split_texts]

        return self.first_difference(encode_in_pieces) is None
