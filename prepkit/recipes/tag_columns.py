"""Which of a dataset's columns hold its words and its tags, by their names and by their values."""

import logging
import re
from typing import Any, NamedTuple

from prepkit.errors import InputError
from prepkit.recipes.list_cells import parse_cell
from prepkit.recipes.options import columns_present
from prepkit.recipes.spans import OUTSIDE, is_span
from prepkit.sources.fields.lookup import has_column, optional_value, require_column
from prepkit.sources.records import Fields

log = logging.getLogger("prepkit")

WORD_COLUMNS = ("tokens", "words", "text", "sentence")
_TEXT_COLUMNS = ("text", "sentence", "data.text", "data")  # Label Studio's and doccano's come last
_SPAN_COLUMNS = ("ents", "spans", "entities", "annotations")
_NER_COLUMNS = ("ner_tags", "ner")
TAG_COLUMNS = (  # the usual names, from the likeliest down
    *("ner_tags", "tags", "ner", "ents", "spans", "entities"),
    *("labels", "label", "annotations", "upos", "pos_tags"),
)
_ENTITY_TAG = re.compile(r"[BIESLU]-\S+")
_MIN_ONE_WORD_RECORDS = 10


class TagColumns(NamedTuple):
    """The columns that the `ner` recipe reads."""

    text: str
    tags: str
    has_spans: bool


def as_list(value: Any) -> Any:
    """Return a list of words, tags or spans as one, in whichever way it was saved."""
    value = parse_cell(value)
    if isinstance(value, str):
        return value.split()
    if not isinstance(value, dict):
        return value
    if "entities" in value:  # spaCy's training data
        return value["entities"]
    if all(isinstance(column, list) for column in value.values()):  # as `datasets` stores objects
        return [dict(zip(value, row, strict=False)) for row in zip(*value.values(), strict=False)]
    return value


def _items(sample: list[Fields], column: str) -> list[Any]:
    """Return the items of all the lists in a column."""
    values = (as_list(optional_value(fields, column)) for fields in sample)
    return [item for value in values if isinstance(value, list) for item in value]


def _are_entity_tags(items: list[Any]) -> bool:
    """Return whether items are tags in IOB or a scheme like it, with an entity among them."""
    entities = [item for item in items if item != OUTSIDE]
    return bool(entities) and all(_ENTITY_TAG.fullmatch(str(item)) for item in entities)


def _marks_entities(items: list[Any]) -> bool:
    return _are_entity_tags(items) or any(map(is_span, items))


def _may_be_tags(sample: list[Fields], column: str) -> bool:
    """Return whether a column with a usual name may mark entities, by anything in a sample."""
    return column in _NER_COLUMNS or any(
        type(item) is int or item == OUTSIDE or is_span(item) or _ENTITY_TAG.fullmatch(str(item))
        for item in _items(sample, column)
    )


def _find_tag_column(sample: list[Fields], text_column: str) -> str:
    """Return the first usual column, unless it holds something else and another holds entities."""
    usual = columns_present(sample, TAG_COLUMNS)
    if usual and _may_be_tags(sample, usual[0]):
        return usual[0]
    names = dict.fromkeys(name for fields in sample for name in fields)
    # Phrase chunks are written as entities are, and a model's predictions are not the labels.
    skipped = (text_column, *WORD_COLUMNS, "chunk_tags", "predictions", "drafts")
    marked = [
        name for name in names if name not in skipped and _marks_entities(_items(sample, name))
    ]
    if len(marked) > 1:
        raise InputError(
            f"The columns {' and '.join(marked)} all look like tags. Choose with --label-column."
        )
    if marked:
        log.info("The column %r looks like tags, and is taken for them.", marked[0])
        return marked[0]
    return usual[0] if usual else TAG_COLUMNS[0]


def _require_sentences(sample: list[Fields], columns: TagColumns) -> None:
    """Raise InputError if the words are really tags, or if the records are no sentences."""
    words = _items(sample, columns.text)
    tags = _items(sample, columns.tags)
    have_offsets = all(is_span(fields) or {"start", "end"} <= fields.keys() for fields in sample)
    if have_offsets and 0 < len(tags) <= len(sample):
        raise InputError(
            "Each record is one entity, with a start and an end. Save a text a record, with a "
            "list of its spans."
        )
    if _are_entity_tags(words) and not _are_entity_tags(tags):
        raise InputError(
            f"The column {columns.text!r} is taken for the words, but it holds tags. Name the "
            "words with --text-column, and the tags with --label-column."
        )
    continues_entity = any(str(tag).startswith("I-") for tag in tags)
    if continues_entity and _MIN_ONE_WORD_RECORDS <= len(words) <= len(sample):
        raise InputError(
            f"Each record has one word in {columns.text!r}, so entities would be cut apart. Save a "
            "sentence a record, or a CoNLL file with a blank line after each sentence."
        )


def find_tag_columns(sample: list[Fields], text_column: str, tag_column: str) -> TagColumns:
    """Return the columns to read. `text_column` and `tag_column` are those that the user named."""
    tag_column = tag_column or _find_tag_column(sample, text_column)
    require_column("--label-column", tag_column, sample)
    items = _items(sample, tag_column)
    if items:
        has_spans = any(isinstance(item, dict | list | tuple) for item in items)
    else:
        has_spans = tag_column in _SPAN_COLUMNS
    if not text_column:
        usual = _TEXT_COLUMNS if has_spans else WORD_COLUMNS
        in_data = (name for name in usual if any(has_column(fields, name) for fields in sample))
        text_column = next(in_data, usual[0])
    require_column("--text-column", text_column, sample)
    columns = TagColumns(text_column, tag_column, has_spans)
    if not has_spans:
        _require_sentences(sample, columns)
    return columns
