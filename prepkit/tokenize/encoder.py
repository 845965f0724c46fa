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
_MAX_SPOT_CHECKS = 64  # in one batch


def in_pieces(text: str, split_points: re.Pattern[str] | None, size: int) -> list[str]:
    """Split a text where the pattern matches, into pieces that but for the last reach `size`."""
    starts = [0]
    while split_points and (match := split_points.search(text, starts[-1] + size)):
        starts.append(match.start())
    return [text[start:stop] for start, stop in pairwise([*starts, len(text)])]


def _trim_heap(loaded: T) -> T:
    """Give back the memory that loading has freed, up to 130 MB, which glibc would keep."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
    return loaded


def _where(texts: list[str], mask: Array) -> list[str]:
    return list(compress(texts, mask.tolist()))


class Encoder:
    """One staged tokenizer, loaded. It counts into the tally of the part that it works on."""

    def __init__(self, staged: StagedTokenizer) -> None:
        self.staged = staged
        self._guard = GuardMatcher(staged.guard)
        self._split_points = re.compile("|".join(staged.cuts)) if staged.cuts else None
        self._is_control = np.zeros(staged.info.vocab_size, bool)
        self._is_control[staged.control_ids] = True
        self._is_special = self._is_control.copy()
        self._is_special[list(staged.special_tokens_by_text.values())] = True
        # The two special ids that have the most ordinary ones between them.
        gaps = pairwise([-1, *np.flatnonzero(self._is_special).tolist(), staged.info.vocab_size])
        self._ordinary_range = max(gaps, key=lambda gap: gap[1] - gap[0])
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
        """Begin a part. `seed` chooses its spot checks.

        With `as_text`, special tokens that are typed stay ordinary text, but for `live_tokens`.
        """
        self.tally = tally
        self._as_text = as_text
        self._live_tokens = live_tokens
        self._engine_name = self.staged.engine if use_engine else None
        self._random = random.Random(seed)
        self._characters_to_check: float = SPOT_CHECK_START

    @property
    def name(self) -> str:
        """The engine that this part uses, or else the reference."""
        return self._engine_name or self.staged.reference

    @cached_property
    def _reference(self) -> Reference:
        return _trim_heap(load_reference(self.staged))

    @cached_property
    def _engine(self) -> Encode:
        return _trim_heap(ENGINES[str(self.staged.engine)](self.staged.file(ENGINE_FILE)))

    @cached_property
    def _offset_calculator(self) -> OffsetCalculator | None:
        if not self.staged.spelling:
            return None
        return OffsetCalculator(self.staged.spelling, np.load(self.staged.file(SPELLING_FILE)))

    @property
    def literals(self) -> Literals:
        """The special tokens that stay ordinary text where they are typed in this part."""
        live = self._live_tokens
        if live not in self._literals:
            self._literals[live] = Literals(self.staged, self._reference, live)
        return self._literals[live]

    def _needs_reference(self, texts: list[str]) -> Array:
        if not self._engine_name:
            return np.ones(len(texts), bool)
        return self._guard.risky(texts)

    def _pieces(
        self, texts: list[str], lengths: Array, needs_reference: Array
    ) -> tuple[list[str], Array, Array]:
        """Return the texts in pieces, which of those need the reference, and each text's count."""
        sizes = np.full(len(texts), LONG_PIECE)
        if self._engine_name:
            sizes[needs_reference] = RISKY_PIECE
        is_split = lengths > sizes
        pieces: list[str] = []
        counts = np.ones(len(texts), np.int64)
        texts_done = 0
        for index in np.flatnonzero(is_split).tolist():
            of_text = in_pieces(texts[index], self._split_points, int(sizes[index]))
            pieces += texts[texts_done:index] + of_text
            counts[index] = len(of_text)
            texts_done = index + 1
        pieces += texts[texts_done:]
        # A piece may be risky where its text is not: it may start with a mark.
        needs_reference = needs_reference.repeat(counts)
        is_new = is_split.repeat(counts)
        needs_reference[is_new] = self._needs_reference(_where(pieces, is_new))
        return pieces, needs_reference, counts

    def _as_typed(self, texts: list[str]) -> Ragged:
        """Return each text's ids as AutoTokenizer gives them, where typed tokens act as such."""
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        longest = lengths.max(initial=0)
        if longest > _CHARACTERS_PER_CALL:  # no step may hold a copy of all of such a text
            size = _CHARACTERS_PER_CALL // 2
            divided = [in_pieces(text, self._split_points, size) for text in texts]
            if max(map(len, divided)) > 1:
                rows = [self._as_typed([piece]).values for pieces in divided for piece in pieces]
                return Ragged.of(rows).grouped(list(map(len, divided)))
        needs_reference = self._needs_reference(texts)
        characters = int(lengths.sum())
        if longest <= LONG_PIECE and not needs_reference.any():
            return self._on_engine(texts, characters)
        pieces, needs_reference, counts = self._pieces(texts, lengths, needs_reference)
        # The engine takes more memory to load than the reference, so it is loaded first.
        by_engine = self._on_engine(_where(pieces, ~needs_reference), characters)
        by_reference = Ragged.of(self._reference.encode(_where(pieces, needs_reference)))
        return by_engine.merged(by_reference, needs_reference).grouped(counts)

    def _special_positions(self, ids: Array) -> Array:
        """Return where the special tokens are among some ids."""
        low, high = self._ordinary_range
        if not len(ids) or (ids.max() < high and (low < 0 or ids.min() > low)):
            return np.empty(0, np.int64)  # as in most batches
        positions = np.flatnonzero((ids <= low) | (ids >= high))
        return positions.compress(self._is_special[ids[positions]])

    def _with_typed_tokens(self, texts: list[str], ids: Ragged, special: Array) -> Array:
        """Return a mask of the texts in which special tokens must become ordinary text.

        `special` has the positions of the special tokens in `ids.values`.
        """
        if not (self._as_text and len(special)):
            return np.zeros(len(texts), bool)
        rows = np.arange(len(texts)).repeat(np.diff(special.searchsorted(ids.offsets)))
        return self.literals.are_in_each(texts, rows, ids.values[special])

    def _as_ordinary_text(self, text: str, count: bool) -> Array:
        """Return a text's ids with its typed tokens as text. Only their pieces are done again."""
        pieces = in_pieces(text, self._split_points, RISKY_PIECE)
        ids = self._as_typed(pieces)
        rows = ids.rows()
        is_typed = self._with_typed_tokens(pieces, ids, self._special_positions(ids.values))
        for index in np.flatnonzero(is_typed).tolist():
            rows[index] = self._locate_as_text(pieces[index], count)[0]
        return np.concatenate(rows)

    def encode_flat(self, texts: list[str], *, count: bool = True) -> Ragged:
        """Return each text's ids, with no special tokens added.

        With `count`, control and unknown tokens go into the tally. It raises EngineError if a spot
        check fails.
        """
        ids = self._as_typed(texts)
        if not (count or self._as_text):
            return ids
        # A typed token shows in the ids, so no text is searched for one.
        special = self._special_positions(ids.values)
        is_typed = self._with_typed_tokens(texts, ids, special)
        if is_typed.any():
            as_text = [self._as_ordinary_text(text, count) for text in _where(texts, is_typed)]
            ids = ids.take(~is_typed).merged(Ragged.of(as_text), is_typed)
            special = self._special_positions(ids.values)
        if count:
            self._count(ids.values[special])
        return ids

    def encode(self, texts: list[str], *, count: bool = True) -> list[Array]:
        """Return the ids of `encode_flat` as an array for each text."""
        return self.encode_flat(texts, count=count).rows()

    def encode_targets(self, texts: list[str]) -> list[Array]:
        """Return each text's ids as `text_target=` gives them, with no special tokens added."""
        if not (self.staged.has_target_vocabulary and isinstance(self._reference, Transformers)):
            return self.encode(texts)
        with self._reference.splitting() if self._as_text else nullcontext():
            rows = self._reference.encode_targets(texts)
        self._count(Ragged.of(rows).values)
        return rows

    def _locate_as_text(self, text: str, count: bool) -> Located:
        """Return a text's ids and offsets, with the special tokens in it as ordinary text."""
        located, typed_tokens = self.literals.locate_plain(text)
        if count:
            self.tally.counts["control_tokens_as_text"] += typed_tokens
        return located

    def _locate_on_engine(self, texts: list[str], exactly: bool) -> tuple[Ragged, Ragged, Array]:
        """Return the ids and offsets that need no reference, and a mask of their texts."""
        calculator = self._offset_calculator if self._engine_name and texts else None
        if calculator is None or (exactly and not calculator.rules.is_exact):
            ids = Ragged.of([])
            return ids, Ragged(np.empty((0, 2), np.int32), ids.offsets), np.zeros(len(texts), bool)
        ids = self._as_typed(texts)
        offsets, is_located = calculator.locate(texts, ids, exactly=exactly)
        is_located &= ~self._with_typed_tokens(texts, ids, self._special_positions(ids.values))
        checked = self._random.randrange(len(texts))
        if exactly and is_located[checked] and len(texts[checked]) <= SPOT_CHECK_START:
            self._require_same(offsets.row(checked), self._reference.locate(texts[checked])[1])
        return ids.take(is_located), offsets.take(is_located), is_located

    def _locate_on_reference(self, text: str, count: bool) -> Located:
        ids, offsets = self._reference.locate(text)
        if self._as_text and self.literals.are_in(text, ids):
            return self._locate_as_text(text, count)
        return ids, offsets

    def locate(
        self, texts: list[str], *, exactly: bool = True, count: bool = True
    ) -> tuple[Ragged, Ragged]:
        """Return each text's ids, and the start and end character of each.

        Unless `exactly`, a token's span may hold spaces that the reference's would leave out.
        """
        ids, offsets, is_located = self._locate_on_engine(texts, exactly)
        others = [self._locate_on_reference(text, count) for text in _where(texts, ~is_located)]
        other_ids = Ragged.of([row for row, _ in others])
        other_offsets = Ragged.of([row for _, row in others], np.int32)
        ids = ids.merged(other_ids, ~is_located)
        if count:
            self._count(ids.values[self._special_positions(ids.values)])
        return ids, offsets.merged(other_offsets, ~is_located)

    def _run_engine(self, texts: list[str]) -> Ragged:
        with engine_faults():
            ids = self._engine(texts)
        if len(ids) != len(texts):
            raise EngineError(f"it gave {len(ids)} rows for {len(texts)} texts")
        return ids

    def _on_engine(self, texts: list[str], characters: int) -> Ragged:
        """Return the ids of safe texts, and check some, in proportion to their `characters`."""
        if not texts:
            return Ragged.of([])
        ids = self._run_engine(texts)
        self._characters_to_check += SPOT_CHECK_SHARE * characters
        if self._characters_to_check > 0:
            for index in self._random.sample(range(len(texts)), min(len(texts), _MAX_SPOT_CHECKS)):
                self._spot_check(texts[index], ids.row(index))
                if self._characters_to_check <= 0:
                    break
        return ids

    def _spot_check(self, text: str, ids: Array) -> None:
        """Compare the engine's ids for a text, or for the start of a long one, to the reference."""
        head = text[:SPOT_CHECK_START]
        if len(head) < len(text) and not self._guard.risky([head]).any():
            text = head
            ids = self._run_engine([head]).values
        self._characters_to_check -= len(text)
        self._require_same(ids, self._reference.encode([text])[0])

    def _require_same(self, from_engine: Array, from_reference: Array) -> None:
        self.tally.counts["spot_checks"] += 1
        if not np.array_equal(from_engine, from_reference):
            raise EngineError("a spot check gave other ids or offsets than the reference")

    def _count(self, ids: Array) -> None:
        """Add the control tokens and the unknown tokens among some ids to the tally."""
        counts = self.tally.counts
        counts["control_tokens"] += int(self._is_control[ids].sum())
        if self.staged.unk_id is not None:
            counts["unknown_tokens"] += int(np.count_nonzero(ids == self.staged.unk_id))
