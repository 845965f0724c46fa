"""Rendered chats and plain texts, and turning a batch of them into ids."""

from bisect import bisect_left, bisect_right
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from prepkit.kernels.columns import Array
from prepkit.kernels.ragged import Ragged
from prepkit.recipes.base import end_token
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.literals import Span


class Passage(NamedTuple):
    """The text of one row, with the ranges of characters that are its answers."""

    text: str
    answers: list[Span]
    from_record: list[Span]  # what came from the record, and not from the template
    is_plain: bool  # no template has framed it
    omits_earlier_reasoning: bool = False
    omits_last_reasoning: bool = False
    removed_end_tokens: int = 0  # they were typed at the end of an answer

    @classmethod
    def plain(cls, prompt: str, answer: str | None = None) -> Self:
        """Return a prompt and its answer as they are, with no template around them."""
        text = prompt + (answer or "")
        answers = [] if answer is None else [(len(prompt), len(text))]
        return cls(text, answers, from_record=[(0, len(text))], is_plain=True)


class TokenizedPassage(NamedTuple):
    """A passage's ids, with the ranges of tokens that are its answers."""

    ids: Array
    answers: list[Span]  # a token belongs to an answer if it holds any of its characters
    typed_tokens: list[Span]  # the characters of the special tokens in the record's own text


class TokenizedPassages(NamedTuple):
    """A batch of `TokenizedPassage`, as columns."""

    ids: Ragged
    answers: list[list[Span]]
    typed_tokens: list[list[Span]]

    def rows(self) -> list[TokenizedPassage]:
        return list(map(TokenizedPassage, self.ids.rows(), self.answers, self.typed_tokens))


def keeps_typed_tokens_as_text(passage: Passage, policy: str | None) -> bool:
    """Return whether special tokens that were typed in a passage are encoded as ordinary text.

    `policy` is that of --control-tokens. With none, those in a message are text. Those in plain
    text stay tokens, as nothing else could put them there.
    """
    return policy == "text" if policy else not passage.is_plain


def _holds_any(passage: Passage, characters: set[str]) -> bool:
    """Return whether the record's own text holds any of some characters."""
    find = passage.text.find
    for character in characters:
        for start, stop in passage.from_record:
            if find(character, start, stop) >= 0:
                return True
    return False


def _typed_tokens(passages: list[Passage], encoder: Encoder) -> list[list[Span]]:
    """Return where each passage has special tokens in the record's own text."""
    # Looking for one character is many times faster than looking for a token.
    initials = {token[:1] for token in encoder.staged.special_tokens_by_text}
    return [
        encoder.literals.within(passage.text, passage.from_record)
        if _holds_any(passage, initials)
        else []
        for passage in passages
    ]


def _answer_tokens(passages: list[Passage], offsets: Ragged) -> list[list[Span]]:
    """Return the range of tokens of each answer, given each token's start and end character."""
    starts = offsets.values[:, 0].data
    ends = offsets.values[:, 1].data
    return [
        [
            (bisect_right(ends, start, low, high) - low, bisect_left(starts, stop, low, high) - low)
            for start, stop in passage.answers
        ]
        for passage, (low, high) in zip(passages, pairwise(offsets.offsets.tolist()), strict=True)
    ]


def _framed(ids: Array, answers: list[Span], encoder: Encoder) -> tuple[Array, list[Span]]:
    """Give plain text one BOS and one EOS, even if it brings its own, and move its answer."""
    staged = encoder.staged
    prefix = staged.single.prefix
    if not answers:  # a prompt, as the tokenizer frames it
        suffix = np.array(staged.special_tokens().suffix, np.int32)
        return np.concatenate([prefix, ids, suffix]), []
    ((answer_start, _),) = answers
    suffix = end_token(staged)
    if np.array_equal(ids[: len(prefix)], prefix):
        prefix = prefix[:0]
    if np.array_equal(ids[answer_start:][-1:], suffix):
        suffix = suffix[:0]
    ids = np.concatenate([prefix, ids, suffix])
    return ids, [(len(prefix) + answer_start, len(ids))]


def tokenize(passages: list[Passage], encoder: Encoder, policy: str | None) -> TokenizedPassages:
    """Encode passages, and find their answers' tokens. `policy` is that of --control-tokens."""
    if not passages:
        return TokenizedPassages(Ragged.of([]), [], [])
    texts = [passage.text for passage in passages]
    ids, offsets = encoder.locate(texts, exactly=False, count=False)

    typed_tokens = _typed_tokens(passages, encoder)
    to_encode_again = [
        index
        for index, typed in enumerate(typed_tokens)
        if typed and keeps_typed_tokens_as_text(passages[index], policy)
    ]
    if to_encode_again:
        id_rows = ids.rows()
        offset_rows = offsets.rows()
        for index in to_encode_again:
            located = encoder.literals.locate_as_text(texts[index], typed_tokens[index])
            id_rows[index], offset_rows[index] = located
        ids = Ragged.of(id_rows)
        offsets = Ragged.of(offset_rows, np.int32)

    answers = _answer_tokens(passages, offsets)
    to_frame = [index for index, passage in enumerate(passages) if passage.is_plain]
    if to_frame:
        id_rows = ids.rows()
        for index in to_frame:
            id_rows[index], answers[index] = _framed(id_rows[index], answers[index], encoder)
        ids = Ragged.of(id_rows)
    return TokenizedPassages(ids, answers, typed_tokens)
