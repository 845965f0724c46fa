"""Entities that are given as stretches of a text, and the tagged words that they make of it."""

import re
from typing import Any, NamedTuple

from prepkit.errors import RecordError
from prepkit.recipes.labels import label_key

OUTSIDE = "O"
_LABEL_KEYS = ("label", "labels", "type", "entity", "entity_group", "entity_type", "tag")
# A character of a script with no spaces, a run of letters, or any other mark.
_WORD = re.compile(r"[\u3040-\u9fff]|(?:(?![\u3040-\u9fff])[\w\u0300-\u036f\u0900-\u0dff])+|\S")


class EntitySpan(NamedTuple):
    """An entity, which is `text[start:end]`."""

    start: int
    end: int
    label: str


class TaggedWord(NamedTuple):
    """A word of a text, with the offset at which it ends and its tag."""

    text: str
    end: int
    tag: str


def parse_span(item: Any, text: str) -> EntitySpan:
    """Read a span that is written as an object, or as [start, end, label]."""
    if isinstance(item, dict):
        label = next((item[key] for key in _LABEL_KEYS if item.get(key) is not None), None)
        if isinstance(label, list) and len(label) == 1:
            label = label[0]
        edges = (item.get(key, item.get(f"{key}_offset")) for key in ("start", "end"))
        item = [*edges, label]
    if not (isinstance(item, list | tuple) and len(item) == 3 and (name := label_key(item[2]))):
        raise RecordError("a span needs a start, an end and a label")
    start, end = item[:2]
    if not (type(start) is type(end) is int and 0 <= start < end <= len(text)):
        raise RecordError(f"the span from {start} to {end} is not in its {len(text)} characters")
    return EntitySpan(start, end, name)


def tagged_words(text: str, spans: list[EntitySpan]) -> list[TaggedWord]:
    """Divide a text into words, which end wherever a span does, and tag them in the IOB2 scheme."""
    words: list[TaggedWord] = []

    def add_words(start: int, end: int, first_tag: str, later_tag: str) -> None:
        for index, match in enumerate(_WORD.finditer(text, start, end)):
            words.append(TaggedWord(match[0], match.end(), later_tag if index else first_tag))

    position = 0
    for span in sorted(set(spans)):
        if span.start < position:
            raise RecordError(
                f"two spans overlap at character {span.start}, and a word has one tag"
            )
        add_words(position, span.start, OUTSIDE, OUTSIDE)
        add_words(span.start, span.end, f"B-{span.label}", f"I-{span.label}")
        position = span.end
    add_words(position, len(text), OUTSIDE, OUTSIDE)
    return words
