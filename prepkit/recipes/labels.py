"""Labels as people write them, and what a column's distinct labels must mean."""

import logging
import math
import re
import unicodedata
from collections import Counter
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from msgspec import UNSET

from prepkit.errors import InputError, RecordError
from prepkit.recipes.list_cells import parse_cell
from prepkit.sources.fields.lookup import is_null

DecimalMark = Literal[".", ","]
Settings = dict[str, Any]  # fields of the recipe

log = logging.getLogger("prepkit")
MAX_CLASSES = 10_000
_MAX_SMALL_CLASS = 100  # larger numbers, such as years, are names
AS_WRITTEN = "as-written"  # as --labels: each distinct cell is a class, whatever it looks like
_USUAL_FRACTIONS = {"5", "50", "25", "75"}
_MISSING_WORDS = ("na", "n/a", "#n/a", "nan", "null", "none")
_WHOLE = re.compile(r"(-?(?:0|[1-9][0-9]*))(?:\.0+)?")
# By decimal mark: digits, perhaps in threes with the other mark or a space between them.
_WRITTEN: dict[DecimalMark, re.Pattern[str]] = {
    ".": re.compile(r"[-+]?(\d*|[1-9]\d{0,2}([,'\s]\d{3})+)(\.\d*)?([eE][-+]?\d+)?"),
    ",": re.compile(r"[-+]?(\d*|[1-9]\d{0,2}([.'\s]\d{3})+)(,\d+)?([eE][-+]?\d+)?"),
}


def label_key(value: object) -> str | None:
    """Return a label's one spelling, so that 1, 1.0 and "1" are the same; or None for no label."""
    if is_null(value):
        return None
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int | float):
        raise RecordError(f"its label is a {type(value).__name__}, not a word or a number")
    text = str(value).strip().encode(errors="backslashreplace").decode()
    text = unicodedata.normalize("NFC", text)
    whole = _WHOLE.fullmatch(text)
    return whole[1] if whole else text or None


def as_number(key: str, mark: DecimalMark) -> float | None:
    """Return the number that a label is with this decimal mark, or None if it is none."""
    if not _WRITTEN[mark].fullmatch(key):
        return None
    try:
        number = float(re.sub(r"[.'\s]" if mark == "," else r"[,'\s]", "", key).replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def score_of(value: object, key: str, mark: DecimalMark | None) -> float:
    """Return a regression target. With no mark, a comma counts only where it has one meaning."""
    if isinstance(value, str):
        written = value.strip()  # not the key, which has lost the zeros of 1.000
    else:
        written = key
        mark = "."
    score = as_number(written, mark or ".")
    if mark is None and "," in written:
        other = as_number(written, ",")
        if score is not None and other is not None:
            raise RecordError(f"its label {two_meanings(written)}")
        if score is None:
            score = other
    if score is None:
        with_mark = f" with {mark!r} as its decimal mark" if mark else ""
        raise RecordError(f"its label {written!r} is not a number{with_mark}")
    return score


def two_meanings(written: str) -> str:
    """Return the question to ask about a number such as 1,234."""
    return (
        f"{written!r} may be {as_number(written, ','):g} or {as_number(written, '.'):g}. "
        "Say which: --labels decimal-comma or --labels decimal-point"
    )


class AmbiguousLabel(NamedTuple):
    """A label that could be read in two ways, and what to ask the user about it."""

    key: str
    question: str


def _listed(names: list[str]) -> str:
    """Return labels as --labels takes them, or the first 20 of many."""
    listed = ",".join(names[:20])
    return f"{listed},..." if len(names) > 20 else listed


def _is_whole(key: str) -> bool:
    return key.lstrip("+-").isdigit()


def _scores(column: str, keys: list[str], marked_split: bool) -> Settings | AmbiguousLabel:
    """Return the settings for regression. One value that needs a decimal comma decides for all."""
    commas = [key for key in keys if "," in key]
    mark: DecimalMark | None = None
    if any(as_number(key, ".") is None for key in commas):
        mark = ","
        # 0.5 beside 2,5 is a half, but 1.234 might be a thousand.
        if points := [key for key in keys if "." in key and "," not in key]:
            if unsure := [key for key in points if as_number(key, ",") is not None]:
                return AmbiguousLabel(unsure[0], f"the label {two_meanings(unsure[0])}.")
            mark = None
    elif commas:
        if all(as_number(key, ",") is not None for key in commas):
            return AmbiguousLabel(commas[0], f"the label {two_meanings(commas[0])}.")
        mark = "."
    log.info(
        "The labels in %r are taken as regression targets%s.",
        column,
        " with decimal commas" if mark == "," else "",
    )
    unlabelled = -1.0 if marked_split and "-1" not in keys else None
    return {"unlabelled_score": unlabelled, "decimal_mark": mark or UNSET}


def _look_alikes(counts: Counter[str], names: list[str]) -> AmbiguousLabel | None:
    """Return a label that differs from a commoner one only in its case or a full stop."""
    commonest: dict[str, str] = {}
    for key, _ in counts.most_common():
        plain = unicodedata.normalize("NFKC", key).casefold().removesuffix(".")
        if commonest.setdefault(plain, key) != key:
            return AmbiguousLabel(
                key,
                f"the label {key!r} may be a slip for {commonest[plain]!r}. Fix it, or keep both "
                f"with --labels {_listed(names)}",
            )
    return None


def _classes(column: str, counts: Counter[str], numeric: bool) -> Settings | AmbiguousLabel:
    """Return the settings for classification, given how often each label occurs."""
    if len(counts) > MAX_CLASSES:
        raise InputError(
            f"{column!r} has more than {MAX_CLASSES:,} different values. Check "
            "--label-column, or give --labels regression."
        )
    names = sorted(counts)
    if numeric:
        names.sort(key=lambda key: as_number(key, ".") or 0)
    if "-1" in names:
        others = _listed([name for name in names if name != "-1"])
        return AmbiguousLabel(
            "-1",
            f"in {column!r}, -1 may be a class or mean no label. Say which: "
            f"--labels=-1,{others} or --labels {others}",
        )
    if doubt := _look_alikes(counts, names):
        return doubt
    if all(name.isdecimal() and name == str(int(name)) for name in names):
        # Class 2 stays 2 where the data has no 1, or a model's head would mean other classes.
        highest = max(map(int, names))
        if highest < min(max(_MAX_SMALL_CLASS, 2 * len(names)), MAX_CLASSES):
            names = list(map(str, range(highest + 1)))
    log.info("Labels: %s", ", ".join(f"{i} = {name}" for i, name in enumerate(names[:20])))
    return {"labels": tuple(names)}


def several_labels(cell: str) -> list[str]:
    """Return the labels in a cell: joined by a comma, a semicolon or a bar, or in a list."""
    if cell.startswith("[") and cell.endswith("]"):
        items = parse_cell(cell)
        if isinstance(items, list):
            with suppress(RecordError):
                return [key for item in items if (key := label_key(item))]
        cell = cell[1:-1] if "," in cell else ",".join(cell[1:-1].split())  # as numpy prints one
    return [key for piece in re.split("[,;|]", cell) if (key := label_key(piece))]


def _numbers_may_be_lists(lists: dict[str, list[str]]) -> bool:
    """Return whether cells such as 2,25 may be class numbers. 3,3 and 2,05 and halves cannot."""
    joined = [pieces for pieces in lists.values() if len(pieces) > 1]
    later = {piece for pieces in joined for piece in pieces[1:]}
    has_repeat = any(len(set(pieces)) < len(pieces) for pieces in joined)
    has_leading_zero = any(re.match("0.", piece) for piece in later)
    if has_repeat or has_leading_zero:
        return False
    if any(as_number(key, ",") is None and as_number(key, ".") is None for key in lists):
        return True
    highest = max(int(pieces[0]) for pieces in lists.values())
    is_thousands = all(len(piece) == 3 for piece in later)
    return not (later <= _USUAL_FRACTIONS or is_thousands) and max(map(int, later)) <= highest


def _several_in_a_cell(counts: Counter[str]) -> AmbiguousLabel | None:
    """Return a label that may really be several, if the column has one."""
    lists = {key: pieces for key in counts if (pieces := several_labels(key))}
    joined = [key for key, pieces in lists.items() if len(pieces) > 1]
    other = f"--labels {AS_WRITTEN} if each cell is one class"
    if not joined:
        return None
    if any(key.startswith("[") and key.endswith("]") for key in joined):
        doubted = joined
    elif all(piece.isdecimal() for pieces in lists.values() for piece in pieces):
        is_plain = not any(re.search("[.;|]", key) for key in joined)
        doubted = joined if not is_plain or _numbers_may_be_lists(lists) else []
        if all(as_number(key, ",") is not None for key in counts):
            other = "--labels decimal-comma if they are scores"
    else:
        sets = Counter(frozenset(lists[key]) for key in joined)
        doubted = [
            key
            for key in joined
            if sets[frozenset(lists[key])] > 1 or counts.keys() >= set(lists[key])
        ]
    if not doubted:
        return None
    remedy = f"Give --multi-label if so, or {other}."
    return AmbiguousLabel(doubted[0], f"the label {doubted[0]!r} may be several labels. {remedy}")


def interpret_labels(
    column: str, by_split: list[Counter[str]], as_written: bool
) -> Settings | AmbiguousLabel:
    """Return what a column's labels are, classes or scores, or else what is unclear about them."""
    # A split with nothing but -1 is unlabelled, as GLUE's test splits are.
    labelled = [of_split for of_split in by_split if set(of_split) != {"-1"}]
    counts = sum(labelled, Counter[str]())
    if not counts:
        raise InputError(f"No record has a label in {column!r}. Give them with --labels.")
    if as_written and len(counts) <= MAX_CLASSES:
        return {"labels": tuple(sorted(counts))}
    if doubt := _several_in_a_cell(counts):
        return doubt
    is_number = {
        key: as_number(key, ".") is not None or as_number(key, ",") is not None for key in counts
    }
    numbers = [key for key in counts if is_number[key]]
    words = [key for key in counts if not is_number[key]]
    are_scores = not all(map(_is_whole, numbers))
    if are_scores and not words:
        return _scores(column, numbers, marked_split=len(labelled) < len(by_split))
    are_gaps = all(word.casefold() in _MISSING_WORDS for word in words)
    if words and numbers and (are_gaps or (are_scores and len(numbers) > len(words))):
        without = "regression" if are_scores else _listed(sorted(numbers, key=float))
        return AmbiguousLabel(
            words[0],
            f"the label {words[0]!r} stands among numbers. Leave such records out with --skip-bad "
            f"--labels {without}, or make it a class with --labels {_listed(sorted(counts))}",
        )
    return _classes(column, counts, numeric=not words)


def numbered_classes(keys: list[str]) -> tuple[str, ...]:
    """Return every number from 0 to the highest label, or nothing unless all are small numbers."""
    if not all(key.isdecimal() and int(key) < MAX_CLASSES for key in keys):
        return ()
    return tuple(map(str, range(max(map(int, keys)) + 1)))


def numbering(names: tuple[str, ...], declared: tuple[str, ...]) -> tuple[str, ...]:
    """Return what numbers in the data stand for: the declared classes, or `names` if words."""
    return declared or (() if any(name.isdecimal() for name in names) else names)
