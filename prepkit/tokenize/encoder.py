"""What recipes call: exact ids for texts, from an engine where the guard allows it."""

import ctypes
import random
import re
from contextlib import nullcontext
from functools import cached_property
from itertools import compress, pairwise
from typing import TypeVar

import numpy as np

from prepkit.kernels.columns import Array
from prepkit.kernels.ragged import Ragged
from prepkit.store.parts import PartCounts
from prepkit.tokenize.engines import ENGINES, Encode, EngineError, engine_faults
from prepkit.tokenize.guard import GuardMatcher
from prepkit.tokenize.literals import Literals, Located
from prepkit.tokenize.references import Reference, Transformers, load_reference
from prepkit.tokenize.spelling import OffsetCalculator
from prepkit.tokenize.staged import ENGINE_FILE, SPELLING_FILE, StagedTokenizer

T = TypeVar("T")

# Where a tokenizer allows it, long texts are cut into pieces, which bounds memory, and risky ones
# are cut finer, so that the reference gets little more than what is risky in them.
LONG_PIECE = 1 << 16
RISKY_PIECE = 1 << 7
_CHARACTERS_PER_CALL = 1 << 21

# The reference is up to 70 times slower than an engine, so a part checks this many characters,
# and then this share of the rest.
SPOT_CHECK_START = 4096
SPOT_CHECK_SHARE = 0.0003


def in_pieces(text: str, cut: re.Pattern[str] | None, size: int) -> list[str]:
    """Each but the last has at least `size` characters."""
    starts = [0]
    while cut and (match := cut.search(text, starts[-1] + size)):
        starts.append(match.start())
    return [text[start:stop] for start, stop in pairwise([*starts, len(text)])]


def _trim_heap(loaded: T) -> T:
    """Parsing a vocabulary leaves up to 130 MB of freed memory, which glibc keeps unless asked."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    return loaded


def _where(texts: list[str], mask: Array) -> list[str]:
    return list(compress(texts, mask.tolist()))


class Encoder:
    """One staged tokenizer, loaded. It counts into the tally of the part that it works on."""

    def __init__(self, staged: StagedTokenizer) -> None:
        self.staged, self._screen = staged, GuardMatcher(staged.guard)
        self._cut = re.compile("|".join(staged.cuts)) if staged.cuts else None
        self._is_control = np.zeros(staged.info.vocab_size, bool)
        self._is_control[staged.control_ids] = True
        self._is_special = self._is_control.copy()
        self._is_special[list(staged.special_tokens_by_text.values())] = True
        edges = pairwise([-1, *np.flatnonzero(self._is_special).tolist(), staged.info.vocab_size])
        self._ordinary_range = max(edges, key=lambda gap: gap[1] - gap[0])
        self._literals: dict[tuple[str, ...], Literals] = {}
        self.start_part(PartCounts(), seed="")

    def start_part(
        self,
        tally: PartCounts,
        *,
        seed: str,
        use_engine: bool = True,
        as_text: bool = False,
        live_tokens: tuple[str, ...] = (),
    ) -> None:
        """With `as_text`, typed special tokens stay ordinary text, but for the `live_tokens`."""
        self.tally = tally
        self._as_text = as_text
        self._live_tokens = live_tokens
        self._engine_name = self.staged.engine if use_engine else None
        self._random = random.Random(seed)
        self._credit: float = SPOT_CHECK_START

    @property
    def name(self) -> str:
        return self._engine_name or self.staged.reference

    @cached_property
    def _reference(self) -> Reference:
        return _trim_heap(load_reference(self.staged))

    @cached_property
    def _engine(self) -> Encode:
        return _trim_heap(ENGINES[str(self.staged.engine)](self.staged.file(ENGINE_FILE)))

    @cached_property
    def _speller(self) -> OffsetCalculator | None:
        spelling = self.staged.spelling
        return (
            OffsetCalculator(spelling, np.load(self.staged.file(SPELLING_FILE)))
            if spelling
            else None
        )

    @property
    def literals(self) -> Literals:
        live = self._live_tokens
        if live not in self._literals:
            self._literals[live] = Literals(self.staged, self._reference, live)
        return self._literals[live]

    def _needs_reference(self, texts: list[str]) -> Array:
        if not self._engine_name:
            return np.ones(len(texts), bool)
        return self._screen.risky(texts)

    def _pieces(self, texts: list[str], is_slow: Array) -> tuple[list[str], Array, Array]:
        """The texts in pieces, which of those need the reference, and how many each text has."""
        sizes = np.where(is_slow & bool(self._engine_name), RISKY_PIECE, LONG_PIECE)
        is_cut = np.fromiter(map(len, texts), np.int64, len(texts)) > sizes
        pieces, counts, done = list[str](), np.ones(len(texts), np.int64), 0
        for index in np.flatnonzero(is_cut).tolist():
            own = in_pieces(texts[index], self._cut, int(sizes[index]))
            pieces += texts[done:index] + own
            counts[index], done = len(own), index + 1
        pieces += texts[done:]
        # A piece may be risky where its text is not: it may start with a mark.
        is_slow, is_new = is_slow.repeat(counts), is_cut.repeat(counts)
        is_slow[is_new] = self._needs_reference(_where(pieces, is_new))
        return pieces, is_slow, counts

    def _as_typed(self, texts: list[str]) -> Ragged:
        """Return each text's ids as AutoTokenizer gives them, where typed tokens act as such."""
        longest = max(map(len, texts), default=0)
        if (
            longest > _CHARACTERS_PER_CALL and self._cut
        ):  # so that no step holds a copy of all of it
            divided = [in_pieces(text, self._cut, _CHARACTERS_PER_CALL // 2) for text in texts]
            if max(map(len, divided)) > 1:
                rows = [self._as_typed([piece]).values for pieces in divided for piece in pieces]
                return Ragged.of(rows).grouped(list(map(len, divided)))
        is_slow = self._needs_reference(texts)
        if longest <= LONG_PIECE and not is_slow.any():
            return self._on_engine(texts)
        pieces, is_slow, counts = self._pieces(texts, is_slow)
        slow = Ragged.of(self._reference.encode(_where(pieces, is_slow)))
        return self._on_engine(_where(pieces, ~is_slow)).merged(slow, is_slow).grouped(counts)

    def _special_places(self, ids: Array) -> Array:
        """Most batches have none, which their lowest and highest ids show at little cost."""
        low, high = self._ordinary_range
        if not len(ids) or low < int(ids.min()) <= int(ids.max()) < high:
            return np.empty(0, np.int64)
        places = np.flatnonzero((ids <= low) | (ids >= high))
        return np.asarray(places[self._is_special[ids[places]]])

    def _with_typed_tokens(self, texts: list[str], ids: Ragged, places: Array) -> Array:
        """Return a mask of the texts in which special tokens must become ordinary text."""
        is_typed = np.zeros(len(texts), bool)
        if self._as_text:
            for row in np.unique(ids.offsets.searchsorted(places, "right") - 1).tolist():
                is_typed[row] = self.literals.are_in(texts[row], ids.row(row))
        return is_typed

    def _as_ordinary_text(self, text: str, count: bool) -> Array:
        """Only the pieces that hold a typed token go to the reference."""
        pieces = in_pieces(text, self._cut, RISKY_PIECE)
        ids = self._as_typed(pieces)
        rows = ids.rows()
        is_typed = self._with_typed_tokens(pieces, ids, self._special_places(ids.values))
        for at in np.flatnonzero(is_typed).tolist():
            rows[at] = self._plain(pieces[at], count)[0]
        return np.concatenate(rows)

    def encode_flat(self, texts: list[str], *, count: bool = True) -> Ragged:
        """Each text's ids, with no special tokens added. Raises EngineError on a mismatch."""
        ids = self._as_typed(texts)
        # A typed token shows in the ids, so no text is searched for one.
        places = self._special_places(ids.values) if count or self._as_text else np.empty(0, int)
        if len(places) and (is_typed := self._with_typed_tokens(texts, ids, places)).any():
            again = Ragged.of([self._as_ordinary_text(t, count) for t in _where(texts, is_typed)])
            ids = ids.take(~is_typed).merged(again, is_typed)
            places = self._special_places(ids.values)
        if count:
            self._count(ids.values[places])
        return ids

    def encode(self, texts: list[str], *, count: bool = True) -> list[Array]:
        return self.encode_flat(texts, count=count).rows()

    def encode_targets(self, texts: list[str]) -> list[Array]:
        """As `text_target=` gives them, with no special tokens added."""
        if not (self.staged.has_target_vocabulary and isinstance(self._reference, Transformers)):
            return self.encode(texts)
        with self._reference.splitting() if self._as_text else nullcontext():
            rows = self._reference.encode_targets(texts)
        self._count(Ragged.of(rows).values)
        return rows

    def _plain(self, text: str, count: bool = True) -> Located:
        located, typed = self.literals.locate_plain(text)
        self.tally.counts["control_tokens_as_text"] += typed * count
        return located

    def locate(
        self, texts: list[str], *, exactly: bool = True, count: bool = True
    ) -> tuple[Ragged, Ragged]:
        """Each text's ids, and the start and end character of each.

        Unless `exactly`, a token's span may hold spaces that the reference's would leave out.
        """
        speller = self._speller if self._engine_name and texts else None
        ids = Ragged.of([])
        offsets = Ragged(np.empty((0, 2), np.int32), ids.offsets)
        is_spelled = np.zeros(len(texts), bool)
        if speller and (speller.spelling.is_exact or not exactly):
            ids = self._as_typed(texts)
            offsets, is_spelled = speller.locate(texts, ids, exactly=exactly)
            is_spelled &= ~self._with_typed_tokens(texts, ids, self._special_places(ids.values))
            at = self._random.randrange(len(texts))
            if exactly and is_spelled[at] and len(texts[at]) <= SPOT_CHECK_START:
                self._require_same(offsets.row(at), self._reference.locate(texts[at])[1])
            ids, offsets = ids.take(is_spelled), offsets.take(is_spelled)
        others = [self._located_by_reference(text, count) for text in _where(texts, ~is_spelled)]
        ids = ids.merged(Ragged.of([own for own, _ in others]), ~is_spelled)
        if count:
            self._count(ids.values)
        return ids, offsets.merged(Ragged.of([own for _, own in others], np.int32), ~is_spelled)

    def _located_by_reference(self, text: str, count: bool) -> Located:
        located = self._reference.locate(text)
        is_typed = self._as_text and self.literals.are_in(text, located[0])
        return self._plain(text, count) if is_typed else located

    def _run_engine(self, texts: list[str]) -> Ragged:
        with engine_faults():
            ids = self._engine(texts)
        if len(ids) != len(texts):
            raise EngineError(f"it gave {len(ids)} rows for {len(texts)} texts")
        return ids

    def _on_engine(self, texts: list[str]) -> Ragged:
        if not texts:
            return Ragged.of([])
        ids = self._run_engine(texts)
        self._credit += SPOT_CHECK_SHARE * sum(map(len, texts))
        for index in self._random.sample(range(len(texts)), min(len(texts), 64)):
            if self._credit <= 0:
                break
            self._spot_check(texts[index], ids.row(index))
        return ids

    def _spot_check(self, text: str, ids: Array) -> None:
        head = text[:SPOT_CHECK_START]
        if len(head) < len(text) and not self._screen.risky([head]).any():
            text, ids = head, self._run_engine([head]).values
        self._credit -= len(text)
        self._require_same(ids, self._reference.encode([text])[0])

    def _require_same(self, ours: Array, references: Array) -> None:
        self.tally.counts["spot_checks"] += 1
        if not np.array_equal(ours, references):
            raise EngineError("a spot check gave other ids or offsets than the reference")

    def _count(self, ids: Array) -> None:
        counts = self.tally.counts
        counts["control_tokens"] += int(self._is_control[ids].sum())
        if self.staged.unk_id is not None:
            counts["unknown_tokens"] += int(np.count_nonzero(ids == self.staged.unk_id))
