"""The column that says whether a pair of texts belongs together, if a dataset has one."""

import logging
import re
import shlex
from collections import Counter
from functools import partial

from prepkit.errors import InputError
from prepkit.recipes.class_lists import FLAG_WORDS
from prepkit.recipes.label_scan import can_scan, count_keys
from prepkit.recipes.labels import as_number, label_key
from prepkit.recipes.options import columns_present
from prepkit.sources.fields.lookup import fold, is_null, optional_value, split_commas
from prepkit.sources.records import Fields
from prepkit.sources.sampling import SlicedData

log = logging.getLogger("prepkit")

_SCORE_COLUMNS = (
    *("score", "label", "similarity", "similarity_score", "relatedness_score", "relevance"),
    *("is_duplicate", "is_paraphrase", "is_similar", "is_relevant"),
)
# These names make a column the label only if it holds flags. MRPC's is called Quality.
_FLAG_COLUMN = re.compile(
    r"(is_|gold_)?(quality|labels?|gold|class|target|y|match|same|duplicate|paraphrase|similar|"
    r"relevant|related|equivalent|entail(s|ment))"
)
_ID_COLUMN = re.compile(r"|n|unnamed.*|(.*[_#])?(q|p|doc)?(id|idx|index)\d?")


def _value_kind(column: str, texts: tuple[str, ...], fields: Fields) -> list[str]:
    """Return the kind of a record's value, as a scan's key: yes, no, number or other."""
    if not all(optional_value(fields, name) for name in texts):
        return []  # it gives no row
    value = optional_value(fields, column)
    if not (is_null(value) or isinstance(value, str | int | float)):
        return ["other"]
    key = label_key(value)
    if key is None:
        return []
    number = FLAG_WORDS.get(key.casefold(), as_number(key, "."))
    if number is None:
        return ["other"]
    return [{1.0: "yes", 0.0: "no", -1.0: "no"}.get(number, "number")]


def _holds_flags(
    column: str, data: SlicedData, sample: list[Fields], texts: tuple[str, ...]
) -> bool:
    """Return whether a column seems to mark some pairs as not belonging together."""
    kind_of = partial(_value_kind, column, texts)
    kinds = Counter(kind for fields in sample for kind in kind_of(fields))
    # A few cells such as #N/A do not make it another kind of column.
    if kinds["yes"] + kinds["no"] <= kinds.total() / 2:
        return False
    # A file that is sorted by its label shows only one value in its first records.
    if not (kinds["yes"] and kinds["no"]) and can_scan(data):
        kinds = count_keys(data, [*texts, column], kind_of, purpose="flags")
    if _FLAG_COLUMN.fullmatch(fold(column)):
        return kinds["no"] > 0 or not can_scan(data)
    return kinds["yes"] > 0 and kinds["no"] > 0 and not kinds["number"]


def _is_named_in_options(column: str, data: SlicedData) -> bool:
    """Return whether --keep-columns or --where names a column, so that the user has seen it."""
    kept = (name.removesuffix(":text") for name in split_commas(data.options.get("keep_columns")))
    condition = str(data.options.get("where", ""))
    in_condition = re.search(rf"(?<!\w){re.escape(column)}(?!\w)", condition, re.IGNORECASE)
    return fold(column) in map(fold, kept) or in_condition is not None


def _flag_columns(data: SlicedData, sample: list[Fields], texts: tuple[str, ...]) -> list[str]:
    """Return the columns of flags that the options do not already account for."""
    columns = []
    for column in dict.fromkeys(name for fields in sample for name in fields):
        is_text = fold(column) in map(fold, texts)
        if is_text or _ID_COLUMN.fullmatch(fold(column)) or _is_named_in_options(column, data):
            continue
        if _holds_flags(column, data, sample, texts):
            columns.append(column)
    return columns


def find_pair_label(data: SlicedData, sample: list[Fields], texts: tuple[str, ...]) -> str:
    """Return the column with the pairs' scores or flags, or "" if they are all positives."""
    if usual := columns_present(sample, _SCORE_COLUMNS):
        return usual[0]
    columns = _flag_columns(data, sample, texts)
    labels = [column for column in columns if _FLAG_COLUMN.fullmatch(fold(column))]
    if len(labels) == 1:
        log.info("The column %r holds flags, and is taken for the pairs' label.", labels[0])
        return labels[0]
    if columns:
        column = (labels or columns)[0]
        raise InputError(
            f"The column {column!r} says yes of some pairs and no of others, but all of them would "
            "be trained as positives. To make it their label, give "
            f"--label-column {shlex.quote(column)}; if it is no label, give "
            f"--keep-columns {shlex.quote(','.join(columns))}."
        )
    return ""
