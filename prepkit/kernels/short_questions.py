"""Finding a benchmark's short questions: whole, with their choices or their answer close behind.

Every text here is its words' hashes as bytes, so that Python's search for bytes finds a phrase.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

_WORD_BYTES = 4
# An item with fewer words than these may be in any text by chance.
_MIN_WORDS = 8
_MIN_WORDS_WITH_ANSWER = 6
# So many other words may come before the last choice, or before the answer.
_WORDS_AMONG_CHOICES = 30
_WORDS_BEFORE_ANSWER = 8
_NOT_COMPARED = re.compile(r"[\s$?:\\]+|[.,](?!\d)")
_ASCII_SIGNS = str.maketrans("\u2212\u2013\u2014\u00d7\u00b7\u00f7", "---**/")


def with_signs(text: str) -> str:
    """Return a text without its case, spacing and punctuation, but with signs such as + and -."""
    return _NOT_COMPARED.sub("", text.translate(_ASCII_SIGNS).casefold())


def word_count(text: bytes) -> int:
    return len(text) // _WORD_BYTES


def _words_in(text: bytes) -> memoryview:
    return memoryview(text).cast("I")


def has_enough_words(question: bytes, choices: list[bytes]) -> bool:
    """Return whether a question and its choices are too long to be in a text by chance."""
    if not question:
        return False
    if not choices:
        return word_count(question) >= _MIN_WORDS
    return word_count(question) + sum(map(word_count, choices)) >= _MIN_WORDS_WITH_ANSWER


def _reach_of(choices: list[bytes]) -> int:
    """Return how many bytes after their question these choices are looked for in."""
    return 2 * sum(map(len, choices)) + _WORD_BYTES * _WORDS_AMONG_CHOICES


class ShortItem(NamedTuple):
    """What must follow a short question for a text to hold one particular item."""

    item_index: int
    answers: list[bytes]
    choices: list[bytes]  # the answers too
    with_signs: str  # its question, if its words alone would not identify it

    def starts(self, text: bytes, question_words: int, *, is_question_shared: bool) -> bool:
        """Return whether the text after the question starts with these choices or an answer."""
        nearby = text[: _reach_of(self.choices)]
        present = [choice for choice in self.choices if choice in nearby]
        if len(present) == len(self.choices):
            return True
        has_most_choices = 2 * len(present) > len(self.choices)
        if has_most_choices and question_words + sum(map(word_count, present)) >= _MIN_WORDS:
            return True
        if is_question_shared:  # one answer says too little of which item is meant
            return False
        return any(
            answer in nearby[: len(answer) + _WORD_BYTES * _WORDS_BEFORE_ANSWER]
            and question_words + word_count(answer) >= _MIN_WORDS_WITH_ANSWER
            for answer in self.answers
        )


def _by_rare_word(items: list[ShortItem]) -> dict[int, list[ShortItem]]:
    """Index items by words, so that a text with most of an item's choices has one of its words."""
    counts = Counter[int]()
    for item in items:
        for choice in item.choices:
            counts.update(_words_in(choice))
    by_word = defaultdict(list)
    for item in items:
        rarest = [min(_words_in(choice), key=counts.__getitem__) for choice in item.choices]
        rarest.sort(key=counts.__getitem__)
        for word in set(rarest[: ceil(len(rarest) / 2)]):
            by_word[word].append(item)
    return by_word


class ShortQuestion:
    """A question with all the items that ask it, as many ask "Which of these is true?"."""

    def __init__(self, question: bytes, items: list[ShortItem]) -> None:
        self._question = question
        self._is_shared = len(items) > 1
        self._reach = max(_reach_of(item.choices) for item in items)
        self._always_tried = items
        self._tried_by_word: dict[int, list[ShortItem]] = {}
        if self._is_shared:
            self._always_tried = [item for item in items if not item.choices]
            self._tried_by_word = _by_rare_word(items)

    def items_in(self, text: bytes) -> Iterator[ShortItem]:
        """Yield the items that a text holds."""
        question_words = word_count(self._question)
        start = -1
        while (start := text.find(self._question, start + 1)) >= 0:
            if start % _WORD_BYTES:  # the bytes match by chance, across words
                continue
            end = start + len(self._question)
            following = text[end : end + self._reach]
            candidates = list(self._always_tried)
            for word in self._tried_by_word.keys() & set(_words_in(following)):
                candidates += self._tried_by_word[word]
            for item in candidates:
                if item.starts(following, question_words, is_question_shared=self._is_shared):
                    yield item
