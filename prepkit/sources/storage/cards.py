"""The reader options in a dataset's card. Each is obeyed as `load_dataset` would, or refused."""

import csv
import dataclasses
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from prepkit.errors import InputError
from prepkit.sources.records import File

# These say which files to read, or how quickly, and never which rows come of them.
_HARMLESS = {
    *("name", "version", "description", "data_dir", "data_files", "features"),
    *("batch_size", "block_size", "chunksize", "engine", "memory_map", "use_threads"),
    *("keep_default_na", "na_filter"),  # prepkit takes no text for a missing value anyway
}
_AS_OPTIONS = {
    "sep": "delimiter",
    "delimiter": "delimiter",
    "names": "columns",
    "column_names": "columns",
    "quotechar": "quote_char",
    "encoding": "encoding",
    "field": "records",
}
_FORMS_OF_TEXT = {"paragraph": "card_paragraphs", "document": "card_document"}


class Card(Struct, frozen=True):
    """What a dataset's card says of how to read its files."""

    options: dict[str, Any] = {}  # those that are not at their defaults
    classes: dict[str, list[str]] = {}  # by column


def card_of(builder: Any) -> Card:
    """Read the card that a builder of `datasets` has loaded."""
    options = {}
    for field in dataclasses.fields(builder.config):
        value = getattr(builder.config, field.name)
        if field.name not in _HARMLESS and value != field.default:
            is_plain = isinstance(value, str | int | list | None)
            options[field.name] = value if is_plain else repr(value)
    classes = {}
    for column, feature in (builder.config.features or builder.info.features or {}).items():
        item_feature = getattr(feature, "feature", feature)  # of a list, that of its items
        if names := getattr(item_feature, "names", None):
            classes[column] = names
    return Card(options, classes)


def options_of(card: Card, dataset: str) -> dict[str, Any]:
    """Return the card's options under prepkit's names for them."""
    options = {}
    has_names = "names" in card.options or "column_names" in card.options
    usual_header = None if has_names else 0  # the header's row, as prepkit takes it
    for name, value in card.options.items():
        if name in _AS_OPTIONS:
            options[_AS_OPTIONS[name]] = value
        elif name == "skiprows" and isinstance(value, int):
            options["skip_lines"] = value
        elif name == "quoting":
            options["quoting"] = "none" if value == csv.QUOTE_NONE else "csv"
        elif name == "sample_by" or (name == "header" and value == usual_header):
            continue  # the first goes with each file, and the second changes nothing
        else:
            raise InputError(
                f"The card of {dataset} sets the reader option {name}={value!r}, which prepkit "
                "does not apply. Open it with datasets.load_dataset, and give the result to "
                "prepkit.prepare(data=...), or its save_to_disk folder to --data."
            )
    return options


def as_in_card(file: File, card: Card, *, has_document_flag: bool) -> File:
    """Return a file with its card's classes, and its `sample_by` unless --document was given."""
    classes = tuple((column, tuple(names)) for column, names in card.classes.items())
    form = None
    if file.format == "text" and not has_document_flag:
        form = _FORMS_OF_TEXT.get(card.options.get("sample_by", ""))
    return replace(file, card_classes=classes, form=form)
