"""Telling which column of a CoNLL file holds the words, and which the tags, by their values."""

import re
from collections.abc import Callable
from typing import NamedTuple

WORDS = "tokens"
TAGS = "tags"

Sentence = list[list[str]]  # a row of cells for each word

_CONLL_U = ("id", WORDS, "lemmas", TAGS, "xpos", "feats", "head", "deprel", "deps", "misc")
_SPAN_TAG = re.compile(r"O|[BIELSU][-_].+")
_PHRASE_TAG = re.compile(r"O|[BIES]-([NVP][PC]|ADJP|ADVP|SBAR|PRT|CONJP|INTJ|LST|UCP)")
_WORD_HEADER = re.compile(r"(word|token|form)s?", re.IGNORECASE)
_TAG_HEADER = re.compile(r"(ner_?|pos_?)?(tag|label)s?|ner|u?pos", re.IGNORECASE)
_MOST = 0.9  # of a column's values, so that a few slips do not hide what it is
_MIN_OUTSIDE_FRACTION = 0.3


class ConllLayout(NamedTuple):
    """The columns of a CoNLL file."""

    names: tuple[str, ...]
    tag_columns: list[int]  # those that could hold the tags. Only a lone one is named for them


def is_header(row: list[str]) -> bool:
    """Return whether a line names its columns, as `word tag` does."""
    return any(map(_WORD_HEADER.fullmatch, row)) and any(map(_TAG_HEADER.fullmatch, row))


def _fraction(conditions: list[bool]) -> float:
    return conditions.count(True) / max(len(conditions), 1)


def _marks_spans(values: list[str]) -> bool:
    """Return whether values are tags such as B-PER and O, or such as PER and O."""
    if _fraction([value == "O" for value in values]) >= _MIN_OUTSIDE_FRACTION:
        return True
    return _fraction([bool(_SPAN_TAG.fullmatch(value)) for value in values]) >= _MOST


def _counts_words(sentences: list[Sentence], column: int) -> bool:
    def is_numbered(sentence: Sentence, first: int) -> bool:
        return all(row[column] == str(number) for number, row in enumerate(sentence, first))

    return _fraction([is_numbered(rows, 1) or is_numbered(rows, 0) for rows in sentences]) >= _MOST


def _names_sentences(sentences: list[Sentence]) -> bool:
    """Return whether the first column is the same for all the words of a sentence, as an id is."""
    longer = [rows for rows in sentences if len(rows) > 1]
    return bool(longer) and all(len({row[0] for row in rows}) == 1 for rows in longer)


def _word_column(sentences: list[Sentence], columns: list[list[str]]) -> int:
    """Return the first column, unless it holds numbers, ids or tags that come before the words."""
    width = len(columns)
    for column in range(min(3, width - 2)):
        if _counts_words(sentences, column):
            return column + 1
    if width > 2 and _names_sentences(sentences):
        return 1
    has_tags_first = _marks_spans(columns[0]) and not any(map(_marks_spans, columns[1:]))
    return 1 if width > 1 and has_tags_first else 0


def _tag_columns(columns: list[list[str]], word_column: int) -> list[int]:
    """Return the columns that could hold the tags: one, where the values settle it."""
    words = [word.casefold() for word in columns[word_column]]

    def are_not_phrases(values: list[str]) -> bool:
        # CoNLL-2003 has phrase chunks beside its entities.
        return set(values) == {"O"} or not all(map(_PHRASE_TAG.fullmatch, values))

    def are_not_all_the_same(values: list[str]) -> bool:
        return len(set(values)) > 1

    def are_not_lemmas(values: list[str]) -> bool:
        same = [value.casefold() == word for value, word in zip(values, words, strict=True)]
        return _fraction(same) < 0.5

    def are_not_numbers(values: list[str]) -> bool:
        return not all(map(str.isdigit, values))

    others = [column for column in range(len(columns)) if column != word_column]
    later = [column for column in others if column > word_column]
    candidates = [c for c in others if _marks_spans(columns[c])] or later or others
    signs: list[Callable[[list[str]], bool]] = [
        are_not_phrases,
        are_not_all_the_same,
        are_not_lemmas,
        are_not_numbers,
    ]
    for sign in signs:
        candidates = [column for column in candidates if sign(columns[column])] or candidates
    return candidates


def find_layout(sentences: list[Sentence], width: int) -> ConllLayout:
    """Name the columns of some sentences, all of whose rows have `width` cells."""
    if not sentences:
        return ConllLayout((WORDS, TAGS), [1])
    columns = [[row[column] for rows in sentences for row in rows] for column in range(width)]
    word_column = _word_column(sentences, columns)
    if width == len(_CONLL_U) and word_column == 1 and not any(map(_marks_spans, columns[2:])):
        return ConllLayout(_CONLL_U, [_CONLL_U.index(TAGS)])
    tag_columns = _tag_columns(columns, word_column)
    names = [f"column_{number}" for number in range(1, width + 1)]
    names[word_column] = WORDS
    if len(tag_columns) == 1:
        names[tag_columns[0]] = TAGS
    return ConllLayout(tuple(names), tag_columns)
