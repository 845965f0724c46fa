"""What a recipe says of the fields that it does not use, and when it refuses to go without one."""

import re
import shlex
from collections.abc import Iterable
from typing import ClassVar

from msgspec import Struct

from prepkit.errors import InputError
from prepkit.sources.fields.lookup import fold
from prepkit.sources.fields.usage import good_records
from prepkit.store.manifest import FieldKind, FieldUsage

# Prose that says something about a record, and is no part of what it teaches.
_ABOUT_A_RECORD = re.compile(
    r"(^|_)(title|headline|name|source|origin|category|topic|subject|domain|task|type|tags?|"
    r"keywords|authors?|license|licence|dataset|model|url|date|id|notes?|comments?|meta(data)?|"
    r"rejected)($|_)"
)


def joining_flag(name: str, columns: Iterable[str]) -> str:
    """Return the --text-column flag that adds the column `name` to those in use."""
    return f"--text-column {shlex.quote(','.join([*columns, name]))}"


class FieldAdvice(Struct, frozen=True, kw_only=True, tag_field="name"):
    """The base of all recipes, with what they say about a field that they do not use."""

    checks_quality_flags: ClassVar[bool] = False  # an unused label or score may mean "do not train"

    def advice(self, name: str, kind: FieldKind, usage: FieldUsage) -> str | None:
        """Say why an unused field is worth a warning and what to do. None: it is not."""
        if kind == "other" or (kind == "verdict" and not self.checks_quality_flags):
            return None
        keep = f"store it with --keep-columns {shlex.quote(name)}"
        if kind != "prose":
            return f"it may say what to train on. Act on it with --map, or {keep}"
        flag = self.flag_to_use(name, usage)
        return f"it holds text. Use it with {flag}, or {keep}"

    def flag_to_use(self, name: str, usage: FieldUsage) -> str:
        """Return the flag that would add a field to the text."""
        return "--map"

    def chose_its_columns(self, usage: FieldUsage) -> bool:
        """Return whether the prompt is made of columns that the recipe chose, and not the user."""
        return False

    def flag_to_leave_out(self, name: str, usage: FieldUsage) -> str:
        """Return the flags that say that a field is not to be trained on."""
        return f"--keep-columns {shlex.quote(name)}"

    def require_fields_used(self, usage: FieldUsage, dataset: str) -> None:
        """Raise InputError if the rows would be wrong without a field that is not used."""
        for name, kind in usage.unused.items():
            if "message." in name:  # a field of a chat's message, and not of the record
                continue
            if kind == "rejection" and self.checks_quality_flags:
                raise InputError(
                    f"{dataset}: the field {name!r} marks some records as bad, and they would be "
                    f"trained like the others. To train on the good ones, give --where "
                    f"{shlex.quote(good_records(name))}; to train on all, --keep-columns "
                    f"{shlex.quote(name)}."
                )
            is_metadata = _ABOUT_A_RECORD.search(fold(name.replace(".", "_")))
            if kind == "prose" and not is_metadata and self.chose_its_columns(usage):
                raise InputError(
                    f"{dataset}: the field {name!r} holds text that the rows would lack. To use "
                    f"it, give {self.flag_to_use(name, usage)}; to leave it out, "
                    f"{self.flag_to_leave_out(name, usage)}."
                )
