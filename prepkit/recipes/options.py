"""The options that several recipes take, and how a recipe finds its columns in a record."""

from collections.abc import Iterable
from typing import Any, Literal

from prepkit.declarations import Option
from prepkit.errors import InputError
from prepkit.sources.fields.lookup import fold, names_in, optional_value, strings_in, text_of
from prepkit.sources.records import Fields

TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".txt")
TEXT_COLUMN = Option(
    "text_column",
    str,
    "The column with the text, A,B for several, or a.b for a nested one. Default: text.",
)
TARGET_COLUMN = Option("target_column", str, "The column with the answer.")
PASSAGE_COLUMNS = ("context", "passage", "article", "paragraph", "document", "contexts", "passages")
LABEL_COLUMN = Option("label_column", str, "The column with the label. Default: label.")
LABELS = Option(
    "labels",
    list[str],
    "The classes in order, as A,B,C; or regression, decimal-comma, decimal-point or as-written. "
    "Beside choices, what the answers call them, such as 1,2,3,4.",
)
STRIDE = Option(
    "stride",
    int,
    "Tokens that windows share. Default: 128 for qa, or a third of a shorter row; 0 for ner.",
    least=0,
    is_shared=True,
)
CONTROL_TOKENS = Option(
    "control_tokens",
    Literal["keep", "text"],
    "Special tokens that are typed in a text act as such (keep), or stay text. Default: text, but "
    "for plain prompts and completions.",
    is_shared=True,
)
OVERLONG = Option(
    "overlong",
    Literal["cut", "drop"],
    "What happens to a record that is longer than its limit. Default: cut.",
    is_shared=True,
)
POLICIES = (OVERLONG, CONTROL_TOKENS)


def column_names(options: dict[str, Any], default: str, counts: tuple[int, ...]) -> tuple[str, ...]:
    """Return the columns that --text-column names, whose number must be one of `counts`."""
    names = tuple(filter(None, map(str.strip, options.get("text_column", default).split(","))))
    if len(names) not in counts:
        allowed = " or ".join(map(str, counts)) if len(counts) < 3 else f"up to {counts[-1]}"
        raise InputError(f"Here --text-column takes {allowed} columns, not {len(names)}.")
    return names


def only_column(usual: tuple[str, ...], sample: list[Fields], flag: str) -> str:
    """Return the one of the `usual` columns that the data has, or ask for it to be named."""
    columns = columns_present(sample, usual)
    if len(columns) > 1:
        raise InputError(f"The data has the columns {' and '.join(columns)}. Choose with {flag}.")
    if sample and not columns:
        raise InputError(
            f"The data has no column {usual[0]!r}. Name yours with {flag}: "
            f"{', '.join(sorted(names_in(sample[0]))[:20])}."
        )
    return (columns or usual)[0]


def columns_present(sample: list[Fields], names: Iterable[str]) -> list[str]:
    """Return those of `names` that some record has as a column, in any case or spacing."""
    folded = {fold(name) for fields in sample for name in fields}
    return [name for name in names if fold(name) in folded]


def passage_in(fields: Fields, column: str) -> str:
    """Return all the texts in a column as one, with a blank line between them."""
    texts = strings_in(optional_value(fields, column))
    return "\n\n".join(text_of({"passage": text}, "passage") or "" for text in texts)
