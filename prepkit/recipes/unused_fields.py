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
    return f"--text-column {shlex.quote(','.join([*columns, name]))}"


class FieldAdvice(Struct, frozen=True, kw_only=True, tag_field="name"):
    heeds_verdicts: ClassVar[bool] = False  # an unused label or score may mean "do not train"

    def advice(self, name: str, kind: FieldKind, reading: FieldUsage) -> str | None:
        """For a field that is not used: why that is worth a warning, and what to do."""
        if kind == "other" or (kind == "verdict" and not self.heeds_verdicts):
            return None
        keep = f"store it with --keep-columns {shlex.quote(name)}"
        if kind != "prose":
            return f"it may say what to train on. Act on it with --map, or {keep}"
        flag = self.flag_for(name, reading)
        return f"it holds text. Use it with {flag}, or {keep}"

    def flag_for(self, name: str, reading: FieldUsage) -> str:
        """The flag that would add a field to the text."""
        return "--map"

    def chose_its_prompt(self, reading: FieldUsage) -> bool:
        """Return whether the prompt is made of columns that the recipe chose, and not the user."""
        return False

    def leaving_flag(self, name: str, reading: FieldUsage) -> str:
        """Return the flags that say that a field is not to be trained on."""
        return f"--keep-columns {shlex.quote(name)}"

    def require_fields_used(self, reading: FieldUsage, dataset: str) -> None:
        """Raise InputError if the rows would be wrong without a field that is not used."""
        for name, kind in reading.unused.items():
            if kind == "rejection" and self.heeds_verdicts and "message." not in name:
                raise InputError(
                    f"{dataset}: the field {name!r} marks some records as bad, and they would be "
                    f"trained like the others. To train on the good ones, give --where "
                    f"{shlex.quote(good_records(name))}; to train on all, --keep-columns "
                    f"{shlex.quote(name)}."
                )
            is_content = kind == "prose" and not _ABOUT_A_RECORD.search(
                fold(name.replace(".", "_"))
            )
            if is_content and self.chose_its_prompt(reading) and "message." not in name:
                raise InputError(
                    f"{dataset}: the field {name!r} holds text that the rows would lack. To use "
                    f"it, give {self.flag_for(name, reading)}; to leave it out, "
                    f"{self.leaving_flag(name, reading)}."
                )
