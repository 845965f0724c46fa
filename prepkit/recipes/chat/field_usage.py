"""Telling a field tracker what became of a chat record's columns, and of its messages' keys."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from prepkit.errors import RecordError
from prepkit.recipes.chat.column_names import VARIABLES_COLUMN
from prepkit.recipes.chat.messages import STANDARD_KEYS, Chat, Message, Turns, as_text, content_text
from prepkit.recipes.chat.record import ChatRecord
from prepkit.recipes.chat.stored_messages import read_messages
from prepkit.recipes.chat.template import ChatTemplate
from prepkit.sources.fields.usage import FieldTracker

MESSAGE_KEY_PREFIX = "message."  # it tells a message's key from a column
_MAX_NAME_LENGTH = 100
_MAX_KEYS_TRIED = 1000


def only_repeats(used_turns: list[Turns], value: Any) -> bool:
    """Return whether a field says only what is used already, as UltraFeedback's `prompt` does."""
    used_texts = list(map(as_text, used_turns))
    if isinstance(value, str):
        if used_texts and all(text.strip() in value for text in used_texts):
            return True  # it is all of that in a template of its own, as Alpaca's `text` is
        texts = [value]
    else:
        try:
            texts = list(map(content_text, read_messages(value, "")))
        except RecordError:
            return False
    return all(any(text.strip() in used for used in used_texts) for text in texts)


def _track_message_keys(
    tracker: FieldTracker,
    chat: Chat,
    template: ChatTemplate | None,
    is_loss_mask: Callable[[Message, str], bool],
) -> None:
    for index, message in enumerate(chat.messages):
        for key in message:
            if key in STANDARD_KEYS:
                continue
            name = f"{MESSAGE_KEY_PREFIX}{key}"[:_MAX_NAME_LENGTH]
            if is_loss_mask(message, key):
                tracker.use(name, "loss mask")
            elif template:
                # Whether the template uses a key is found by rendering, so only once for each role.
                is_rendered = tracker.memo
                role_and_key = message["role"], key
                if role_and_key not in is_rendered and len(is_rendered) < _MAX_KEYS_TRIED:
                    is_rendered[role_and_key] = template.renders_key(chat, index, key)
                if is_rendered.get(role_and_key):
                    tracker.use(name, "part of the chat")
                else:
                    tracker.leave(name, message[key])


def track_record(
    tracker: FieldTracker,
    record: ChatRecord,
    template: ChatTemplate | None,
    is_loss_mask: Callable[[Message, str], bool],
) -> None:
    """Account for every field of a record that has been parsed.

    `template` is None until the tokenizer is known. `is_loss_mask` says whether the recipe itself
    acts on a key of a message.
    """
    roles = list(record.roles.items())
    for key, role in record.message_roles.items():
        tracker.use(f"{MESSAGE_KEY_PREFIX}{key}", role)
    # Variables are named one by one, unless they come together as a JSON text.
    has_nested_variables = isinstance(record.raw.get(VARIABLES_COLUMN), dict)
    for chat in record.chats:
        _track_message_keys(tracker, chat, template, is_loss_mask)
        variables = json.loads(chat.variables) if chat.variables else {}
        for name in variables:
            if template is None or template.mentions(name):
                column = f"{VARIABLES_COLUMN}.{name}" if has_nested_variables else VARIABLES_COLUMN
                roles.append((column, "template variable"))
    tracker.account(record.raw, tuple(roles), partial(only_repeats, record.used_turns))
