"""Choosing a tokenizer's reference and engine, by trying them on hard strings."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from importlib import resources
from itertools import product
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from prepkit.errors import InputError
from prepkit.kernels.columns import Array
from prepkit.kernels.ragged import Ragged
from prepkit.tokenize import derive
from prepkit.tokenize.derive import Derived
from prepkit.tokenize.encoder import in_pieces
from prepkit.tokenize.engines import ENGINES, EngineError, engine_faults
from prepkit.tokenize.guard import GuardMatcher
from prepkit.tokenize.library import Pipeline, Spec
from prepkit.tokenize.references import Reference, load_reference
from prepkit.tokenize.spelling import OffsetCalculator, OffsetRules, spelling_of
from prepkit.tokenize.staged import BACKEND_FILE, ENGINE_FILE, SPELLING_FILE, StagedTokenizer

Facts = dict[str, Any]  # fields of StagedTokenizer

_NEIGHBOURS = ("", " ", "\n", "\u0301", "\u0338", "a")
_PROSE = (
    "A keeper's lamp burned over the harbour, and in 1907 the boats came home by it.\n\n"
    "  def mend(net):\n\treturn net.knots[::2]  # it is of the old kind\n"
    "Les élèves étudient. Người gác đèn ngủ muộn. Смотритель маяка спит. 灯台 守 が 眠る。"
)


def hard_strings() -> list[tuple[str, str]]:
    """Names and texts on which some engine is known to go wrong."""
    lines = resources.files(__package__).joinpath("hard_strings.jsonl").read_bytes().splitlines()
    return [(row["name"], row["text"]) for row in map(json.loads, lines)]


class EngineTest:
    """A reference's ids for the hard strings, to hold others against."""

    def __init__(self, reference: Reference, added: Iterable[str]) -> None:
        self._reference, self._added = reference, sorted(added)
        # The guard's own rule covers giant words, which take a Python tokenizer minutes.
        self._cases = [(name, text[:2000]) for name, text in hard_strings()] + [("prose", _PROSE)]
        self._cases += [(f"added token {t!r}", f"a {t} b{t}c") for t in self._added[:300]]
        self.expected = reference.encode([text for _, text in self._cases])

    def extend(self) -> None:
        """With cases that only engines meet. The others are part of a tokenizer's digest."""
        tokens = self._added[:: max(len(self._added) // 8, 1)]
        texts = [f"{a}{t}{b}{t}" for t in tokens for a, b in product(_NEIGHBOURS, repeat=2)]
        texts += [f"灯台{mark}守 lamp{mark}oil{mark}\n\n守る{mark} it" for mark in derive.MARKS]
        self._cases += [(ascii(text), text) for text in texts]
        self.expected = self.expected + self._reference.encode(texts)

    def first_difference(
        self, encode: Callable[[list[str]], list[Array]], screen: GuardMatcher | None = None
    ) -> str | None:
        texts = [text for _, text in self._cases]
        tried = np.flatnonzero(~screen.risky(texts)).tolist() if screen else range(len(texts))
        pairs = zip(tried, encode([texts[at] for at in tried]), strict=True)
        wrong = (at for at, ids in pairs if not np.array_equal(ids, self.expected[at]))
        return next((self._cases[at][0] for at in wrong), None)

    def choose_reference(
        self, staged: StagedTokenizer, tokenizer: Any, backend: str | None
    ) -> StagedTokenizer:
        """Write the lightest reference that equals AutoTokenizer."""
        if backend is not None and not self.first_difference(Pipeline(backend).encode):
            staged.file(BACKEND_FILE).write_text(backend, encoding="utf-8")
            return replace(staged, reference="tokenizers")
        tokenizer.save_pretrained(staged.folder)
        staged = replace(staged, reference="transformers")
        if name := self.first_difference(load_reference(staged).encode):
            raise InputError(
                f"The tokenizer {staged.info.name} gives other ids after save_pretrained (on the "
                f"hard string {name}), so a job could not reproduce it."
            )
        return staged

    def _allows(self, cut: str, stripping: list[str]) -> bool:
        """Whether a text that is cut there gives the same ids."""
        pattern = re.compile(cut)
        # An added token must not lie across a cut, nor take the space that follows one.
        insides = [*self._added, *(f"{token} a" for token in stripping)]
        if any(pattern.search(token, 1) for token in insides):
            return False

        def encode(texts: list[str]) -> list[Array]:
            pieces = (in_pieces(text, pattern, max(len(text) // 16, 1)) for text in texts)
            return [np.concatenate(self._reference.encode(own)) for own in pieces]

        return not self.first_difference(encode)

    def _require_pass(self, derived: Derived, folder: Path) -> None:
        path = folder / ENGINE_FILE
        path.write_bytes(msgspec.json.encode(derived.spec))
        with engine_faults():
            engine = ENGINES[derived.engine](path)
            name = self.first_difference(
                lambda texts: engine(texts).rows(), GuardMatcher(derived.guard)
            )
        if name:
            raise EngineError(f"{derived.engine} differs on the hard string {name}")

    def _spelling(self, backend: Spec, folder: Path) -> OffsetRules | None:
        if not (found := spelling_of(backend)):
            return None
        np.save(folder / SPELLING_FILE, found[1])
        texts = [text for _, text in self._cases]
        offsets, is_spelled = OffsetCalculator(*found).locate(
            texts, Ragged.of(self.expected), exactly=True
        )
        is_exact = all(
            np.array_equal(offsets.row(at), self._reference.locate(texts[at])[1])
            for at in np.flatnonzero(is_spelled).tolist()
        )
        return replace(found[0], is_exact=is_exact)

    def choose_engine(self, folder: Path, serialized: str | None, tokenizer: Any = None) -> Facts:
        """Write the first fast engine that passes. `tokenizer` is needed if it has no pipeline."""
        self.extend()
        backend, faults = serialized and msgspec.json.decode(serialized), []

        def candidates() -> Iterator[Derived]:
            try:
                yield from (
                    derive.from_backend(backend) if backend else [derive.from_python(tokenizer)]
                )
            except EngineError as error:
                faults.append(error)

        for derived in candidates():
            try:
                self._require_pass(derived, folder)
            except EngineError as error:
                faults.append(error)
                continue
            stripping = (
                [t["content"] for t in backend["added_tokens"] if t["rstrip"]]
                if backend
                else self._added
            )
            pipeline = derive.describe(backend) if backend else "word-level BPE"
            return {
                "engine": derived.engine,
                "guard": derived.guard,
                "cuts": [cut for cut in derived.cuts if self._allows(cut, stripping)],
                "spelling": self._spelling(backend, folder) if backend else None,
                "why_engine": f"it takes {pipeline}, and passed the trial",
            }
        (folder / ENGINE_FILE).unlink(missing_ok=True)
        return {"why_engine": str(faults[0])}
