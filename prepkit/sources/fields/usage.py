"""Accounting for fields: each one of every record is used, kept, or named as unused."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from typing import Any, get_args

from prepkit.errors import RecordError
from prepkit.sources.fields.columns import FieldColumns
from prepkit.sources.fields.lookup import fold, is_null, paths_to_column
from prepkit.sources.records import Fields
from prepkit.store.manifest import FieldKind, FieldUsage

KEPT = "kept"  # as a role
Roles = tuple[tuple[str, str], ...]  # columns, each with what it is used as

_KINDS: tuple[FieldKind, ...] = get_args(FieldKind)
_MAX_NAMES = 200
_MORE = "(further fields)"  # stands for every name past the limit
_MAX_LAYOUTS = 1000
# Three words in a row, or a run of a script that has no spaces.
_PROSE = re.compile(r"(?:[^\W\d_]+\W{0,2}\s+\W?){2}[^\W\d_]|[\u0e00-\u0eff\u3040-\u9fff]{6}")
_MASK = re.compile(
    r"(^|_)(mask(s|ed)?|weights?|loss|train(ing|able)?|position_ids|seq_lengths)($|_)"
)
_VERDICT = re.compile(r"(^|_)(labels?|score|rating|reward|verdict|correct|accepted|rejected)($|_)")
_FLAG_WORDS = {"true", "false", "True", "False", "TRUE", "FALSE"}
# Flags that say whether a record is fit to train on, and those that say that it is not.
_APPROVES = re.compile(
    r"(is_|was_)?(label|correct(ness)?|accepted|approved|valid|verified|passed|success(ful)?|good|"
    r"safe|keep|relevant|duplicate|paraphrase|train(ing|able)?|weight|kto_tag)"
)
_REJECTS = re.compile(r"(is_|was_)?(rejected|incorrect|wrong|bad|invalid|failed|unsafe|exclude)")
_ROLE_NAMES = ("system", "context", "input", "instruction", "images", "image", "audios", "videos")


def holds_prose(value: object, depth: int = 4) -> bool:
    """Return whether a value has running text in it, down to some depth."""
    if isinstance(value, str):
        return (" " in value or not value.isascii()) and bool(_PROSE.search(value, 0, 300))
    if depth and isinstance(value, dict | list):
        inner = list(value.values() if isinstance(value, dict) else value[:20])
        return any(holds_prose(item, depth - 1) for item in inner)
    return False


def flag_in(value: object) -> bool | None:
    """Return a value that is written as true or false, or None for any other."""
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.strip().casefold())
    return value if isinstance(value, bool) else None


@lru_cache(maxsize=1024)
def _bad_values(name: str) -> tuple[object, ...]:
    """Return the values by which a field of this name would mark its record as bad."""
    last = fold(name.rpartition(".")[2])
    if last == "label":  # 0 may be a class
        return ("false",)
    if _APPROVES.fullmatch(last):
        return "false", "0", "0.0"
    return ("true", "1", "1.0") if _REJECTS.fullmatch(last) else ()


def good_records(name: str) -> str:
    """Return a --where condition for the records that a field of kind `rejection` approves."""
    column = ".".join(step if step.isidentifier() else f'"{step}"' for step in name.split("."))
    if fold(name).endswith("weight"):
        return f"{column} > 0"
    return f"not {column}" if "true" in _bad_values(name) else column


def kind_of(name: str, value: object) -> FieldKind:
    """Return what an unused field seems to hold, which decides what is said about leaving it."""
    bad_values = _bad_values(name)
    if bad_values and isinstance(value, str | int | float) and str(value).casefold() in bad_values:
        return "rejection"
    if not isinstance(value, list | dict | str | int | float) or is_null(value):
        return "other"
    if isinstance(value, bool) or (isinstance(value, str) and value in _FLAG_WORDS):
        return "flag"
    if holds_prose(value):
        return "prose"
    if value in ("", [], {}):
        return "other"
    if isinstance(value, list) and len(value) > 1 and all(item in (0, 1) for item in value[:64]):
        return "mask"
    return _kind_by_name(name)


@lru_cache(maxsize=1024)
def _kind_by_name(name: str) -> FieldKind:
    last = fold(name.rpartition(".")[2])
    if last in _ROLE_NAMES:
        return "prose"
    if _MASK.search(last):
        return "mask"
    return "verdict" if _VERDICT.search(last) else "other"


def _representatives(values: list[Any]) -> list[Any]:
    """Return enough of a column's values to tell its kind."""
    types = set(map(type, values))
    if types <= {int, float}:
        first = next((value for value in values if not is_null(value)), None)
        return [first, *{0, 1}.intersection(values)]
    if types == {str}:
        joined = "".join(values)
        if joined.isascii() and " " not in joined:  # so none is prose
            return [max(values), *(_FLAG_WORDS | {"0", "1"}).intersection(values)]
    return values


def _never(_: object) -> bool:
    return False


class FieldTracker:
    """Notes what became of each field, over the records of one part or of a sample."""

    def __init__(self, extra: Roles = ()) -> None:
        self.extra = extra  # what is used beside the recipe's own columns
        self.forms: Counter[str] = Counter()
        self.memo: dict[Any, Any] = {}  # for a recipe's findings that hold for the whole part
        self._used: dict[str, str] = {}
        self._kept: dict[str, None] = {}
        self._unused: dict[str, FieldKind] = {}
        self._layouts: dict[Any, list[tuple[Any, str, Roles]]] = {}

    def use(self, name: str, role: str) -> None:
        """Note that a field is used in some role, or is kept."""
        if role != KEPT:
            self._used.setdefault(name, role)
        elif len(self._kept) < _MAX_NAMES:
            self._kept[name] = None

    def leave(self, name: str, value: object, repeats: Callable[[Any], bool] = _never) -> None:
        """Note that a field is unused. `repeats` tells a value that only restates a used one."""
        if name not in self._unused and len(self._unused) >= _MAX_NAMES:
            name = _MORE
        known = self._unused.get(name)
        if known == "prose":  # no kind ranks higher
            return
        kind = kind_of(name, value)
        if kind == "prose" and repeats(value):
            kind = "other"
        if kind != known:
            self._unused[name] = max(kind, known or kind, key=_KINDS.index)

    def _left(
        self, names: tuple[Any, ...], roles: Roles, prefix: str
    ) -> list[tuple[Any, str, Roles]]:
        """Note the names that a column takes whole, and return the others.

        Each comes with its full path, after `prefix`, and the columns that lie inside it.
        """
        used_whole = set()
        inner_roles = {name: list[tuple[str, str]]() for name in names}
        for column, role in roles:
            with suppress(RecordError):  # reading the record says so
                for name, rest in paths_to_column(column, names):
                    if rest is None:
                        used_whole.add(name)
                        self.use(printable_name(prefix, name), role)
                    else:
                        inner_roles[name].append((rest, role))
        return [
            (name, printable_name(prefix, name), tuple(inner_roles[name]))
            for name in names
            if name not in used_whole
        ]

    def _walk(
        self, fields: Mapping[Any, Any], roles: Roles, prefix: str, repeats: Callable[[Any], bool]
    ) -> None:
        """Account for the fields of a record, or of the object at `prefix` inside one."""
        names = tuple(fields)
        key = names, roles, prefix
        if (left := self._layouts.get(key)) is None:  # most records have the same names
            left = self._left(names, roles, prefix)
            if len(self._layouts) < _MAX_LAYOUTS:
                self._layouts[key] = left
        for name, path, inner_roles in left:
            if inner_roles:
                self._account_inside(path, fields[name], inner_roles, repeats)
            else:
                self.leave(path, fields[name], repeats)

    def _account_inside(
        self, path: str, value: object, roles: Roles, repeats: Callable[[Any], bool]
    ) -> None:
        """Account for a field of which only nested columns are used."""
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        if isinstance(value, dict):
            self._walk(value, roles, f"{path}.", repeats)
        else:
            self.leave(path, value, repeats)

    def account(
        self, fields: Mapping[Any, Any], roles: Roles, repeats: Callable[[Any], bool] = _never
    ) -> None:
        """Note which of a record's fields the roles use, and which they leave."""
        self._walk(fields, roles + self.extra, "", repeats)

    def account_all(self, records: list[Fields], roles: Roles) -> None:
        """Account for each record's fields, a column at a time where the records are alike."""
        if columns := FieldColumns.of_records(records):
            self.account_columns(columns, roles)
            return
        for fields in records:
            self.account(fields, roles)

    def account_columns(self, columns: FieldColumns, roles: Roles) -> None:
        """Account for the fields of records that are given by column."""
        for name, path, inner_roles in self._left(tuple(columns), roles + self.extra, ""):
            if inner_roles:
                for value in columns[name]:
                    self._account_inside(path, value, inner_roles, _never)
            elif self._unused.get(path) != "prose":
                for value in _representatives(columns[name]):
                    self.leave(path, value)

    def reading(self) -> FieldUsage:
        return merged([FieldUsage(self._used, list(self._kept), self._unused, dict(self.forms))])


def printable_name(prefix: str, name: object) -> str:
    """Return a field's path, short and in valid Unicode."""
    return f"{prefix}{name}"[:100].encode(errors="backslashreplace").decode()


def merged(readings: Iterable[FieldUsage]) -> FieldUsage:
    """Return the field usage of several parts as one."""
    used: dict[str, str] = {}
    kept: dict[str, None] = {}
    forms = Counter[str]()
    unused: dict[str, FieldKind] = {}
    for reading in readings:
        used |= {name: role for name, role in reading.used.items() if name not in used}
        kept |= dict.fromkeys(reading.kept)
        forms.update(reading.forms)
        for name, kind in reading.unused.items():
            if name not in unused and len(unused) >= _MAX_NAMES:
                name = _MORE
            unused[name] = max(kind, unused.get(name, kind), key=_KINDS.index)
    # A column that is used is also unused wherever it is null, which says nothing.
    taken = {
        path for name in (*used, *kept) for path in accumulate(name.split("."), "{}.{}".format)
    }
    unused = {name: kind for name, kind in unused.items() if name not in taken or kind != "other"}
    return FieldUsage(used, list(kept), unused, dict(forms))
