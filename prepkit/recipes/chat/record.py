"""A record as the chat recipes see it: columns under their known names, and what was used."""

import json
import re
from collections.abc import Iterable
from itertools import takewhile
from typing import Any, Literal

from prepkit.errors import RecordError
from prepkit.recipes.chat.column_names import (
    CHAT_COLUMNS,
    MEDIA_COLUMNS,
    USUAL_COLUMNS,
    VARIABLES_COLUMN,
    written_names,
)
from prepkit.recipes.chat.messages import (
    Chat,
    Message,
    Turns,
    as_messages,
    as_text,
    content_text,
    is_answer,
)
from prepkit.recipes.chat.options import variables_as_json
from prepkit.recipes.chat.pairs import split_chats
from prepkit.recipes.chat.stored_messages import read_messages
from prepkit.recipes.chat.tools import is_null_filled, read_tools
from prepkit.recipes.chat.values import as_number, from_json, is_absent, is_list_of_texts
from prepkit.recipes.reader import same_text
from prepkit.sources.fields.lookup import fold, strings_in, text_of, value_of
from prepkit.sources.records import Fields

DatasetForm = Literal["chat", "plain"]  # a dataset is all chats or all plain text

_MEDIA_TAG = re.compile(r"<(image|audio|video)>")
_ALWAYS_TEXT_COLUMNS = ("instruction", "output")  # even if the text is JSON
_KEYS_OF_A_MESSAGE = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
# All before the first answer of a transcript, or else the first sentence.
_FIRST_QUESTION = re.compile(r".*?\n\nAssistant:|.*?(?:[?\n]|[.!](?=\s|\Z))", re.DOTALL)
_COLUMNS_IN_AN_ERROR = 7


def _holds_messages(text: str) -> bool:
    """Return whether a text is a list of messages, as in a CSV cell, and not just any JSON."""
    if not _LIST_OF_OBJECTS.match(text):
        return False
    try:
        first_object = json.loads(text)[0]
    except (ValueError, RecursionError):
        return False
    return any(first_object.keys() >= keys for keys in _KEYS_OF_A_MESSAGE)


class ChatRecord:
    """One record while it is parsed. It notes each field that is put to use, and as what."""

    def __init__(self, raw: Fields, dataset_form: DatasetForm | None = None) -> None:
        self.raw = raw
        self.dataset_form = dataset_form
        self.fields = raw  # with each known column under its known name
        self._written_names = written_names(raw)
        if self._written_names:
            known_names = {written: known for known, written in self._written_names.items()}
            self.fields = {
                known_names.get(name, name): value
                for name, value in raw.items()
                if name not in self._written_names
            }
        nested = self.fields.get("input")
        if isinstance(nested, dict) and "messages" in nested:  # as OpenAI's pairs have them
            self.fields = {name: v for name, v in self.fields.items() if name != "input"} | nested
            self._written_names |= {name: f"input.{name}" for name in nested}

        # What parsing has found so far.
        self.roles: dict[str, str] = {}  # of the used columns, by the names that the record has
        self.message_roles: dict[str, str] = {}  # of the keys that were taken out of its messages
        self.used_turns: list[Turns] = []  # the values of the used columns
        self.chats: list[Chat] = []
        self.prompt_column = ""  # it names the record's form; "" if the prompt has no column
        self.prompt_text = ""  # the value of that column, if it is a text
        self.passage = ""  # if a column of its own gave one
        self.answer: Turns = ""  # if a column of its own gave one

    def written_name(self, column: str) -> str:
        """Return the name that the record itself has for a known column."""
        return self._written_names.get(column, column)

    def stored_name(self, column: str) -> str:
        """Return a column's name for a reward function: in the usual case, but never a synonym."""
        written = self.written_name(column)
        return column if column in USUAL_COLUMNS and fold(written) == column else written

    def add_column(self, column: str, value: Any, *, taken_from: str) -> None:
        """Add a known column whose value is all or part of another column's."""
        self.fields = self.fields | {column: value}
        self._written_names[column] = self.written_name(taken_from)

    def use(self, column: str, role: str) -> None:
        """Note what a column is used as, unless it has a role already."""
        self.roles.setdefault(self.written_name(column), role)

    def has(self, column: str) -> bool:
        """Return whether the record has a column, with anything in it."""
        return column in self.fields and not is_absent(self.fields[column])

    def first_filled(self, columns: Iterable[str]) -> str | None:
        """Return the first of some columns that holds anything."""
        fields = self.fields
        for column in columns:
            if column in fields and not is_absent(fields[column]):
                return column
        return None

    def require_any(self, columns: tuple[str, ...], flag: str) -> None:
        """Refuse a record with none of these columns, and say that `flag` names another."""
        if not any(column in self.fields for column in columns):
            raise RecordError(
                f"it has none of the columns {', '.join(columns[:_COLUMNS_IN_AN_ERROR])}, only "
                f"{', '.join(map(str, self.raw))}. Name yours with {flag}"
            )

    def use_turns(self, column: str, role: str) -> Turns:
        """Return a column's messages or text, and note its role. An empty column gives ""."""
        fields = self.fields if column in self.fields else self.raw
        value = value_of(fields, column)
        if is_absent(value):
            return ""
        self.use(column, role)
        turns: Turns
        if column in CHAT_COLUMNS:
            turns = read_messages(value, column)
        elif is_list_of_texts(value):  # such as retrieved passages
            turns = "\n".join(text_of({column: item}, column) or "" for item in value)
        elif isinstance(value, list | dict):
            turns = read_messages(value, column)
        elif isinstance(value, int | float):  # an answer such as 42
            turns = str(value)
        else:
            turns = text_of(fields, column) or ""
            if column not in _ALWAYS_TEXT_COLUMNS and _holds_messages(turns):
                turns = read_messages(turns, column)
        self.used_turns.append(turns)
        return turns or ""  # an object of empty lists holds no messages

    def _variables(self) -> str:
        """Return the record's own template variables as a JSON object, or "" if it has none."""
        variables = from_json(self.fields.get(VARIABLES_COLUMN) or None, repr(VARIABLES_COLUMN))
        if is_absent(variables):
            return ""
        if not isinstance(variables, dict):
            raise RecordError(f"its {VARIABLES_COLUMN!r} is not an object")
        return variables_as_json({name: v for name, v in variables.items() if v is not None})

    def make_chat(self, messages: list[Message]) -> Chat:
        """Return a chat of these messages, with the record's tools and template variables."""
        if self.dataset_form == "plain":
            raise RecordError(
                "it is a chat, and the first records are plain text. To make chats of them all, "
                "add --text-column prompt"
            )
        tools = None
        if self.has("tools"):
            self.use("tools", "tools")
            is_sharegpt = self.first_filled(CHAT_COLUMNS) == "conversations"
            tools = read_tools(
                self.fields["tools"],
                null_filled=any(map(is_null_filled, self.fields.values())),
                wrap_functions=is_sharegpt or self.written_name("tools") == "functions",
            )
        chat = Chat(messages, tools, self._variables())
        self.chats.append(chat)
        return chat

    def used_text(self) -> str:
        """Return all the text that has been put to use, whatever the form."""
        all_turns = [chat.messages for chat in self.chats] or self.used_turns
        if not all_turns:
            return "".join(strings_in(self.fields.get("segments")))
        texts = []
        for turns in all_turns:
            for message in as_messages(turns, "user"):
                texts += [content_text(message), *strings_in(message.get("tool_calls"))]
        if len(self.chats) > 1:  # the sides of a pair share their prompt
            texts = list(dict.fromkeys(texts))
        return "\n\n".join(filter(None, texts))

    def questions(self) -> list[str]:
        """Return what the user says, turn by turn, whatever the form."""
        if self.chats:
            messages = self.chats[0].messages
            if len(self.chats) > 1:  # the sides of a pair may go on in other ways
                messages = as_messages(split_chats(messages, self.chats[1].messages).prompt, "user")
            questions = [content_text(message) for message in messages if message["role"] == "user"]
            return questions or [self.used_text()]
        if not self.used_turns:
            segments = self.fields.get("segments") or []
            untrained = takewhile(lambda segment: not as_number(segment.get("label")), segments)
            prompt = "".join(strings_in([segment.get("text") for segment in untrained]))
            return [prompt or self.used_text()]
        if self.prompt_column:
            return [self.prompt_text]
        # A start that two answers share may run on into them, so it is cut back.
        whole_text = as_text(self.used_turns[0])
        match = _FIRST_QUESTION.match(whole_text)
        return [match[0] if match else whole_text]

    def answer_repeats_prompt(self) -> bool:
        if not self.chats:
            return same_text(self.prompt_text, self.answer)
        messages = self.chats[0].messages
        if len(messages) < 2 or not is_answer(messages[-1]):
            return False
        return same_text(content_text(messages[-2]), content_text(messages[-1]))

    def refuse_media(self, text_column: str | None) -> None:
        """Refuse a record whose text goes with an image, a sound or a video."""
        column = self.first_filled(MEDIA_COLUMNS)
        # Whoever names the text's columns has said that the others are no part of it.
        if column and (not text_column or _MEDIA_TAG.search(self.used_text())):
            raise RecordError(
                f"it has {column!r}, and prepkit takes only text, so its answer would be trained "
                "without them"
            )
