"""Entities that are given as stretches of a text, and the tagged words that they make of it."""

import re
from typing import Any, NamedTuple

from prepkit.errors import RecordError
from prepkit.recipes.labels import label_key

OUTSIDE = "O"
_LABEL_KEYS = ("label", "labels", "type", "entity", "entity_group", "entity_type", "tag")
_EDGE_KEYS = (
    ("start", "end"),
    ("start_offset", "end_offset"),
    ("start_char", "end_char"),
    ("begin", "end"),
)
_EDGE_PAIR_KEYS = ("span", "offset", "offsets", "char_span")
_QUOTE_KEYS = ("text", "span_text", "entity_text", "surface")
_LOOSE_QUOTE_KEYS = ("mention", "name", "word", "value")  # these may hold a canonical name instead
# A table with gaps makes floats of whole numbers, and some tools write them as text.
_OFFSET = re.compile(r"-?[0-9]{1,15}(\.0)?")
# A character of a script with no spaces, a run of letters, or any other mark.
_WORD = re.compile(r"[\u3040-\u9fff]|(?:(?![\u3040-\u9fff])[\w\u0300-\u036f\u0900-\u0dff])+|\S")


class EntitySpan(NamedTuple):
    """An entity's offsets and its label. `quote` is its text, if the record gives that too."""

    start: int
    end: int
    label: str
    quote: str = ""


class TaggedWord(NamedTuple):
    """A word of a text, with the offset at which it ends and its tag."""

    text: str
    end: int
    tag: str


def _unwrapped(value: Any) -> Any:
    """Return the only item of a list, or any other value as it is."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _edges(item: dict[str, Any]) -> list[Any]:
    """Return the start and the end of a span that is an object, or nothing if it lacks them."""
    for keys in _EDGE_KEYS:
        if all(item.get(key) is not None for key in keys):
            return [item[key] for key in keys]
    for key in _EDGE_PAIR_KEYS:
        pair = _unwrapped(item.get(key))
        if isinstance(pair, list | tuple) and len(pair) == 2:
            return list(pair)
    return []


def _offsets_and_label(item: Any) -> tuple[int, int, Any] | None:
    """Return a span's start, end and label, or None if it does not have those."""
    if isinstance(item, dict):
        label = next((item[key] for key in _LABEL_KEYS if item.get(key) is not None), None)
        item = [*_edges(item), _unwrapped(label)]
    if not (isinstance(item, list | tuple) and len(item) == 3):
        return None
    start, end, label = item
    if not isinstance(label, str | int) or not label_key(label):
        return None
    if not (_OFFSET.fullmatch(str(start)) and _OFFSET.fullmatch(str(end))):
        return None
    return int(float(start)), int(float(end)), label


def is_span(item: Any) -> bool:
    """Return whether an item is a span, or one of Label Studio's annotations, which hold spans."""
    return _offsets_and_label(item) is not None or (isinstance(item, dict) and "result" in item)


def _quote(item: dict[str, Any], text: str) -> str:
    """Return the text that a span says that it covers, or "" if it does not say."""
    for key in _QUOTE_KEYS:
        quote = _unwrapped(item.get(key))
        if isinstance(quote, str):
            return quote
    for key in _LOOSE_QUOTE_KEYS:
        quote = item.get(key)
        if isinstance(quote, str) and quote in text:
            return quote
    return ""


def parse_span(item: Any, text: str) -> EntitySpan:
    """Read a span that is an object, or [start, end, label]. Its offsets stay as they are."""
    parsed = _offsets_and_label(item)
    if parsed is None:
        raise RecordError(
            f"its span {str(item)[:100]} is not [start, end, label], or an object with the keys "
            "start, end and one label. Convert it with --map"
        )
    start, end, label = parsed
    quote = _quote(item, text) if isinstance(item, dict) else ""
    return EntitySpan(start, end, str(label_key(label)), quote)


def tagged_words(text: str, spans: list[EntitySpan]) -> list[TaggedWord]:
    """Divide a text into words, which end wherever a span does, and tag them in the IOB2 scheme."""
    words: list[TaggedWord] = []

    def add_words(start: int, end: int, first_tag: str, later_tag: str) -> None:
        for index, match in enumerate(_WORD.finditer(text, start, end)):
            words.append(TaggedWord(match[0], match.end(), later_tag if index else first_tag))

    position = 0
    for span in sorted({span._replace(quote="") for span in spans}):
        if span.start < position:
            raise RecordError(
                f"two spans overlap at character {span.start}, and a word has one tag"
            )
        add_words(position, span.start, OUTSIDE, OUTSIDE)
        add_words(span.start, span.end, f"B-{span.label}", f"I-{span.label}")
        position = span.end
    add_words(position, len(text), OUTSIDE, OUTSIDE)
    return words
