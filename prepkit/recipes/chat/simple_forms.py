"""Spotting a batch of records that hold their chats in the simplest way.

Such records have lists of messages in the usual columns, and no other column that a chat recipe
acts on. So a recipe can read them with none of the questions that `ChatRecord` asks of each.
"""

from typing import NamedTuple

from prepkit.recipes.chat.column_names import is_known_column
from prepkit.sources.fields.usage import Roles
from prepkit.sources.records import Fields


class SimpleForm(NamedTuple):
    """Columns that each hold a list of messages."""

    prompt_column: str  # the one that gives the form its name
    roles: Roles
    ignored: tuple[str, ...] = ()  # known columns that play no part beside these


def simple_form_of(records: list[Fields], forms: tuple[SimpleForm, ...]) -> SimpleForm | None:
    """Return the form whose columns all the records have, with no others that would matter."""
    layouts = set(map(frozenset, records))
    for form in forms:
        columns = {column for column, _ in form.roles}
        others = set().union(*layouts).difference(columns, form.ignored)
        has_columns = all(columns <= layout for layout in layouts)
        if has_columns and not any(map(is_known_column, others)):
            return form
    return None
