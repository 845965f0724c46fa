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
    options: dict[str, Any] = {}  # those that are not at their defaults
    classes: dict[str, list[str]] = {}  # by column


def card_of(builder: Any) -> Card:
    """Read the card that a builder of `datasets` has loaded."""
    options = {
        field.name: value if isinstance(value, str | int | list | None) else repr(value)
        for field in dataclasses.fields(builder.config)
        if field.name not in _HARMLESS
        and (value := getattr(builder.config, field.name)) != field.default
    }
    classes = {}
    for column, feature in (builder.config.features or builder.info.features or {}).items():
        if names := getattr(getattr(feature, "feature", feature), "names", None):
            classes[column] = names
    return Card(options, classes)


def options_of(card: Card, dataset: str) -> dict[str, Any]:
    """Return the card's options under prepkit's names for them."""
    options = {}
    for name, value in card.options.items():
        has_names = "names" in card.options or "column_names" in card.options
        if name in _AS_OPTIONS:
            options[_AS_OPTIONS[name]] = value
        elif name == "skiprows" and isinstance(value, int):
            options["skip_lines"] = value
        elif name == "quoting":
            options["quoting"] = "none" if value == csv.QUOTE_NONE else "csv"
        elif name != "sample_by" and not (name == "header" and value == (None if has_names else 0)):
            raise InputError(
                f"The card of {dataset} sets the reader option {name}={value!r}, which prepkit "
                "does not apply. Open it with datasets.load_dataset, and give the result to "
                "prepkit.prepare(data=...), or its save_to_disk folder to --data."
            )
    return options


def as_in_card(file: File, card: Card, *, has_own_document: bool) -> File:
    classes = tuple((column, tuple(names)) for column, names in card.classes.items())
    is_sampled = file.format == "text" and not has_own_document
    form = _FORMS_OF_TEXT.get(card.options.get("sample_by", "")) if is_sampled else None
    return replace(file, card_classes=classes, form=form)
