"""Sliding windows over the contexts of a whole batch of questions, and the answers inside them.

They are computed here because some releases of tokenizers lose overflow windows, and panic on a
large stride.
"""

from typing import NamedTuple

import numpy as np

from prepkit.kernels.columns import Array, offsets_of
from prepkit.kernels.ragged import Ragged

Span = tuple[int, int]


class Windows(NamedTuple):
    """Every window of a batch, in order, as arrays of one length. Positions count tokens."""

    example: Array  # the index of its question
    start: Array  # in its context
    length: Array
    has_answer: Array  # whether the whole answer lies inside it
    answer_first: Array  # in its context, and meaningless for a question with no answer
    answer_last: Array

    def where(self, mask: Array) -> "Windows":
        return Windows(*(values[mask] for values in self))


class TokenizedQuestions(NamedTuple):
    """The ids of a batch of questions, and of their contexts, which several may share."""

    questions: Ragged
    contexts: Ragged
    offsets: Array  # the start and end character of each of the contexts' tokens
    context_of: Array  # for each question, its row of `contexts`

    @property
    def context_lengths(self) -> Array:
        """The number of tokens in each question's context."""
        return np.asarray(self.contexts.lengths[self.context_of])

    def in_windows(self, values: Array, windows: Windows) -> Ragged:
        """Return a row for each window, from an array with a value for each context token."""
        context_starts = self.contexts.offsets[self.context_of[windows.example]]
        return Ragged.gathered(values, context_starts + windows.start, windows.length)


def count_below(values: Array, row_offsets: Array, rows: Array, limits: Array) -> Array:
    """Return, for each of some sorted rows of 32-bit values, how many are below its limit."""
    # With its row's number in the high bits, every value is in order, so one search does all.
    row_of_value = np.arange(len(row_offsets) - 1).repeat(np.diff(row_offsets))
    keys = (row_of_value << 32) + values
    return np.asarray(keys.searchsorted((rows << 32) + limits) - row_offsets[rows])


def _answer_tokens(tokenized: TokenizedQuestions, answers: Array) -> tuple[Array, Array]:
    """Return the first and last token of the smallest span that covers each answer's characters."""
    token_starts, token_stops = tokenized.offsets.T
    rows = tokenized.contexts.offsets, tokenized.context_of
    first = np.maximum(count_below(token_starts, *rows, answers[:, 0] + 1) - 1, 0)
    last = np.minimum(count_below(token_stops, *rows, answers[:, 1]), tokenized.context_lengths - 1)
    return first, np.maximum(first, last)


def count_windows(lengths: Array, room: Array, stride: int) -> Array:
    """Return how many windows of `room` tokens cover each context, if neighbours share `stride`."""
    step = np.maximum(room - stride, 1)
    return np.asarray(1 + np.ceil(np.maximum(lengths - room, 0) / step).astype(np.int64))


def slide_windows(
    tokenized: TokenizedQuestions, answers: list[Span | None], room: Array, stride: int
) -> Windows:
    """Return the windows of every question. `answers` are characters, and `room` is tokens."""
    lengths = tokenized.context_lengths
    counts = count_windows(lengths, room, stride)
    example = np.arange(len(counts)).repeat(counts)
    number_in_example = np.arange(len(example)) - offsets_of(counts)[example]
    start = number_in_example * (room[example] - stride)
    stop = np.minimum(start + room[example], lengths[example])

    spans = np.array([answer or (0, 0) for answer in answers], np.int64).reshape(-1, 2)
    first, last = (tokens[example] for tokens in _answer_tokens(tokenized, spans))
    is_answerable = spans[:, 1] > 0
    has_answer = is_answerable[example] & (start <= first) & (last < stop)
    return Windows(example, start, stop - start, has_answer, first, last)
