"""Which form a record has, told by its columns: messages, ShareGPT, Alpaca, prompt/completion."""

import json
import re
from collections.abc import Iterable
from itertools import takewhile
from string import ascii_uppercase
from typing import Any, Literal, NamedTuple

from prepkit.errors import RecordError
from prepkit.recipes.answer_marks import place_of_answer
from prepkit.recipes.chat.column_names import (
    ANSWER_COLUMNS,
    CHAT_COLUMNS,
    CHOICE_COLUMNS,
    KNOWN_COLUMNS,
    MEDIA_COLUMNS,
    PAIR_COLUMNS,
    PROMPT_COLUMNS,
    USUAL_COLUMNS,
    VARIABLES,
    usual_names,
)
from prepkit.recipes.chat.messages import (
    SYSTEM_ROLES,
    Chat,
    Message,
    content_text,
    from_json,
    is_absent,
    is_answer,
    is_null_filled,
    messages_of,
    text_message,
    tools_of,
    truth_of,
)
from prepkit.recipes.chat.pairs import (
    Pair,
    Turns,
    as_messages,
    as_text,
    last_turn,
    split_chats,
    split_texts,
)
from prepkit.recipes.options import PASSAGE_COLUMNS
from prepkit.recipes.reader import same_text
from prepkit.sources.fields.lookup import (
    fold,
    has_column,
    split_commas,
    strings_in,
    text_of,
    value_of,
)
from prepkit.sources.fields.usage import KEPT
from prepkit.sources.records import Fields

_MEDIA_TAG = re.compile(r"<(image|audio|video)>")
_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")

_ALWAYS_TEXT = ("instruction", "output")
_MESSAGE_KEYS = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_BEFORE_ANSWERS = re.compile(r".*?\n\nAssistant:|.*?(?:[?\n]|[.!](?=\s|\Z))", re.DOTALL)

Form = Literal["chat", "plain"]


class Prompt(NamedTuple):
    turns: Turns
    columns: list[str]  # those that it was made from; the first holds its last turn


def template_variables(given: dict[str, Any]) -> dict[str, Any]:
    for name in given.keys() & _RESERVED_VARIABLES:
        raise RecordError(f"{name!r} is prepkit's to set, and cannot be a template variable")
    return {name: value for name, value in given.items() if value is not None}


def _holds_messages(text: str) -> bool:
    """Whether a text is a list of messages, as in a CSV cell, and not just any JSON."""
    try:
        first = json.loads(text)[0] if _LIST_OF_OBJECTS.match(text) else {}
    except (ValueError, RecursionError):
        return False
    return any(first.keys() >= keys for keys in _MESSAGE_KEYS)


def _is_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(i, str) and i[:1] != "{" for i in value)


def only_repeats(used_turns: list[Turns], value: Any) -> bool:
    """Return whether a field says only what is used already, as UltraFeedback's `prompt` does."""
    used_texts = list(map(as_text, used_turns))
    if isinstance(value, str):
        if used_texts and all(text.strip() in value for text in used_texts):
            return True  # all of it in a template of its own, as Alpaca's `text` is
        texts = [value]
    else:
        try:
            texts = list(map(content_text, messages_of(value, "")))
        except RecordError:
            return False
    return all(any(text.strip() in used for used in used_texts) for text in texts)


def _history(value: Any) -> list[Message]:
    """Alpaca's earlier exchanges."""
    pairs = from_json(value, "'history'")
    if not isinstance(pairs, list) or not all(
        isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in pairs
    ):
        return messages_of(pairs, "history")
    return [
        text_message(*turn)
        for pair in pairs
        for turn in zip(("user", "assistant"), pair, strict=True)
    ]


class ChatRecord:
    """A record as a chat recipe reads it. It notes each field that is put to use."""

    def __init__(self, raw: Fields, form: Form | None = None) -> None:
        self.raw, self._form = raw, form
        self.roles: dict[str, str] = {}  # by the names that the record has
        self.message_roles: dict[str, str] = {}  # of the keys that were taken out of its messages
        self.chats: list[Chat] = []  # that have been made of it
        self.form_name = ""
        self.passage = ""  # if a column of its own gave one
        self.choices: list[str] = []  # those that were listed after the question
        self.choice_marks: list[Any] = []  # what the record calls them
        self.answer_marks: tuple[str, ...] = ()  # what --labels calls them
        self._texts: list[Turns] = []
        self._prompt_text = ""
        self._answer: Turns = ""
        self._written = {} if KNOWN_COLUMNS.keys() >= raw.keys() else usual_names(raw)
        usual = {written: name for name, written in self._written.items()}
        self.fields = raw
        if usual:
            self.fields = {usual.get(n, n): v for n, v in raw.items() if n not in self._written}
        if isinstance(inner := self.fields.get("input"), dict) and "messages" in inner:  # OpenAI's
            self.fields = {name: v for name, v in self.fields.items() if name != "input"} | inner
            self._written |= {name: f"input.{name}" for name in inner}

    def use(self, column: str, role: str) -> None:
        written = self._written.get(column, column)
        self.roles.setdefault(written, role)

    def keep(self, columns: list[str]) -> None:
        for column in columns:
            self.roles.setdefault(self._written.get(column, column), KEPT)

    def as_written(self, column: str) -> str:
        return self._written.get(column, column)

    def as_stored(self, column: str) -> str:
        """A column's name for a reward function: in the usual case, but never a synonym."""
        written = self._written.get(column, column)
        return column if column in USUAL_COLUMNS and fold(written) == column else written

    def first(self, names: Iterable[str]) -> str | None:
        """The first of some columns that holds anything."""
        fields = self.fields
        for name in names:
            if name in fields and not is_absent(fields[name]):
                return name
        return None

    def require_any(self, names: tuple[str, ...], flag: str) -> None:
        if not any(name in self.fields for name in names):
            raise RecordError(
                f"it has none of the columns {', '.join(names[:7])}, only "
                f"{', '.join(map(str, self.raw))}. Name yours with {flag}"
            )

    def text(self) -> str:
        """All that has been put to use, whatever the form."""
        chats = [chat.messages for chat in self.chats] or self._texts
        if not chats:
            return "".join(strings_in(self.fields.get("segments")))
        messages = [m for turns in chats for m in as_messages(turns, "user")]
        said = (
            text for m in messages for text in (content_text(m), *strings_in(m.get("tool_calls")))
        )
        # The sides of a pair share their prompt.
        return "\n\n".join(filter(None, dict.fromkeys(said) if len(self.chats) > 1 else said))

    def questions(self) -> list[str]:
        """Return what the user says, turn by turn, whatever the form."""
        if self.chats:
            messages = self.chats[0].messages
            if len(self.chats) > 1:  # the sides of a pair may go on in other ways
                messages = as_messages(split_chats(messages, self.chats[1].messages).prompt, "user")
            asked = [content_text(m) for m in messages if m["role"] == "user"]
            return asked or [self.text()]
        if not self._texts:
            pieces = self.fields.get("segments") or []
            prompt = takewhile(lambda piece: not truth_of(piece.get("label")), pieces)
            return ["".join(strings_in([piece.get("text") for piece in prompt])) or self.text()]
        if self.form_name:
            return [self._prompt_text]
        # A start that two answers share may run on into them, so it is cut back.
        whole = as_text(self._texts[0])
        return [match[0] if (match := _BEFORE_ANSWERS.match(whole)) else whole]

    def echoes(self) -> bool:
        """Return whether the answer only repeats what it answers."""
        if self.chats:
            messages = self.chats[0].messages[-2:]
            is_exchange = len(messages) == 2 and is_answer(messages[1])
            return is_exchange and same_text(*map(content_text, messages))
        return same_text(self._prompt_text, self._answer)

    def refuse_media(self, named: str | None) -> None:
        column = self.first(MEDIA_COLUMNS) if self.fields.keys() & MEDIA_COLUMNS else None
        # Whoever names the text's columns has said that the others are no part of it.
        if column and (not named or _MEDIA_TAG.search(self.text())):
            raise RecordError(
                f"it has {column!r}, and prepkit takes only text, so its answer would be trained "
                "without them"
            )

    def repeats(self, value: Any) -> bool:
        """Whether a field says only what has been used already, as UltraFeedback's `prompt`."""
        return only_repeats(self._texts, value)

    def turns(self, column: str, role: str) -> Turns:
        fields = self.fields if column in self.fields else self.raw
        value = value_of(fields, column)
        if is_absent(value):
            return ""
        self.use(column, role)
        found: Turns
        if _is_texts(value) and column not in CHAT_COLUMNS:  # choices, or retrieved passages
            found = "\n".join(text_of({column: item}, column) or "" for item in value)
        elif isinstance(value, list | dict) or column in CHAT_COLUMNS:
            found = messages_of(value, column)
        elif isinstance(value, int | float):  # an answer such as 42
            found = str(value)
        else:
            found = text_of(fields, column) or ""
            if column not in _ALWAYS_TEXT and _holds_messages(found):
                found = messages_of(found, column)
        self._texts.append(found)
        return found

    def _with_system(self, messages: list[Message]) -> list[Message]:
        if not (system := self.first(["system"]) and text_of(self.fields, "system")):
            return messages
        self.use("system", "system turn")
        if text_message("system", system) in messages[:1]:
            return messages
        if messages and messages[0]["role"] in SYSTEM_ROLES:
            if self._written.get("system", "system").casefold() != "system":
                del self.roles[self._written["system"]]
                return messages
            raise RecordError("its 'system' column and its first message give two system messages")
        return [text_message("system", system), *messages]

    def _question(self, text: str, columns: list[str], extras: list[str]) -> str:
        """A user's turn, with the columns that go after it."""
        pieces = [text]
        for name in extras:
            value = self.fields.get(name) if name in self.fields else value_of(self.raw, name)
            is_optional = name not in columns
            if is_optional and not (isinstance(value, str | int | float) or _is_texts(value)):
                continue  # it is named as unused
            if (
                is_optional
                and columns[0] != "instruction"
                and isinstance(value, str)
                and value in text
            ):
                continue
            if not isinstance(piece := self.turns(name, "user turn"), str):
                raise RecordError(f"its {name!r} holds messages, which cannot be part of a turn")
            if name in PASSAGE_COLUMNS and not self.passage:
                self.passage = piece
            pieces.append(piece)
        return "\n\n".join(filter(None, pieces))

    def _listed_choices(self, question: str) -> str:
        """Return the record's choices, each behind its letter, unless the question lists them."""
        if column := self.first(CHOICE_COLUMNS):
            columns, value = [column], self.fields[column]
        else:
            columns = list(takewhile(self.fields.__contains__, ascii_uppercase))
            value = [self.fields[letter] for letter in columns]
        marks: list[Any] = []
        if isinstance(value, dict):  # as ARC has them, or by their letters
            marks = value.get("label", []) if "text" in value else list(value)
            value = value["text"] if "text" in value else list(value.values())
        is_listed = isinstance(value, list) and 1 < len(value) <= len(ascii_uppercase)
        if not (is_listed and all(isinstance(item, str | int | float) for item in value)):
            return ""  # it is named as unused
        for column in columns:
            self.use(column, "user turn")
        choices = [text_of({"choice": str(item)}, "choice") or "" for item in value]
        if all(choice in question for choice in choices):
            return ""
        self.choices, self.choice_marks = choices, marks
        self._texts += choices
        return "\n".join(map("{}. {}".format, ascii_uppercase, choices))

    def plain_or_chat(self, prompt: str) -> Turns:
        """A prompt that is plain text, unless the dataset's other records are chats."""
        if self._form != "chat":
            return prompt
        return [text_message("user", prompt)]

    def prompt(self, named: str | None) -> Prompt | None:
        """All that a record says before its answer column. Only a bare `prompt` is plain text."""
        columns = [named] if named and has_column(self.raw, named) else split_commas([named or ""])
        if not (columns := columns or list(filter(None, [self.first(PROMPT_COLUMNS)]))):
            return None
        column, *more = columns
        is_bare = column == "prompt" and not (named or self.first(("system", "history", "tools")))
        is_list = not isinstance(self.fields.get(column, ""), str) or column in CHAT_COLUMNS
        role = (
            "chat"
            if is_list
            else "plain prompt"
            if is_bare and self._form != "chat"
            else "user turn"
        )
        if not (turns := self.turns(column, role)) and not more:
            return None
        self.form_name = column
        used = [*columns, *(name for name in ("system", "tools") if name in self.fields)]
        if isinstance(turns, list):
            if more:
                raise RecordError(f"its {column!r} holds messages, so --text-column takes no more")
            return Prompt(self._with_system(turns), used)
        self._prompt_text = turns
        if is_bare:
            return Prompt(self.plain_or_chat(turns), used)
        is_usual = column == "instruction" or not (named or column == "prompt")
        if is_usual:
            contexts = ("input", "context") if named else ("input", *PASSAGE_COLUMNS)
            more += [name for name in contexts if name in self.fields and name not in columns]
        if not (text := self._question(turns, columns, more)):
            return None
        if is_usual and not named and (choices := self._listed_choices(text)):
            text += f"\n{choices}"
        earlier = _history(self.fields["history"]) if self.first(["history"]) else []
        if earlier:
            self.use("history", "earlier turns")
        messages = self._with_system([*earlier, text_message("user", text)])
        return Prompt(messages, [*used, *(more if column == "instruction" else []), "history"])

    def answer(self, prompt: Prompt, named: str | None) -> Turns:
        column = named or self.first(name for name in ANSWER_COLUMNS if name not in prompt.columns)
        is_answered = isinstance(prompt.turns, list) and is_answer(prompt.turns[-1])
        # Beside a finished chat, such a column only repeats or grades it.
        if column is None or (is_answered and not named and prompt.columns[0] != "prompt"):
            return ""
        if self.choices and not named and column == "answer":
            self._answer = self._chosen_answer()
        elif has_column(self.fields, column) or "," not in column:
            self._answer = self.turns(column, "answer")
        else:
            pieces = (self.turns(name, "answer") for name in split_commas([column]))
            self._answer = "\n\n".join(filter(None, map(as_text, pieces)))
        return self._answer

    def _chosen_answer(self) -> Turns:
        """A choice that is given by its place is written as the prompt lists it."""
        written = self.turns("answer", "answer")
        value = self.fields["answer"]
        if not isinstance(written, str):
            return written
        is_mark = written in self.choice_marks and not written.isalpha()
        is_place = written.isdecimal() and value not in self.choices
        if not (is_place or is_mark):
            return written
        place = place_of_answer(value, self.choices, self.choice_marks or self.answer_marks)
        return f"{ascii_uppercase[place]}. {self.choices[place]}"

    def chat(self, messages: list[Message]) -> Chat:
        """The messages with the record's tools and template variables."""
        if self._form == "plain":
            raise RecordError(
                "it is a chat, and the first records are plain text. To make chats of them all, "
                "add --text-column prompt"
            )
        tools, variables = None, from_json(self.fields.get(VARIABLES) or {}, repr(VARIABLES))
        if self.first(["tools"]):
            self.use("tools", "tools")
            null_filled = any(map(is_null_filled, self.fields.values()))
            is_bare = (
                self.first(CHAT_COLUMNS) == "conversations"
                or self._written.get("tools") == "functions"
            )
            tools = tools_of(self.fields["tools"], null_filled=null_filled, wrap=is_bare)
        if not (isinstance(variables, dict) or is_absent(variables)):
            raise RecordError(f"its {VARIABLES!r} is not an object")
        variables = template_variables(variables if isinstance(variables, dict) else {})
        written = json.dumps(variables, sort_keys=True, default=str) if variables else ""
        self.chats.append(Chat(messages, tools, written))
        return self.chats[-1]

    def has_pair(self) -> bool:
        """Whether it has two answers, also as ms-swift and the earlier LLaMA-Factory write them."""
        fields = self.fields
        if (
            isinstance(both := fields.get("output"), list)
            and len(both) == 2
            and "chosen" not in fields
        ):
            self.fields = fields | dict(zip(PAIR_COLUMNS, both, strict=True))
            self._written |= dict.fromkeys(PAIR_COLUMNS, "output")
        elif (
            "chosen" not in fields
            and "rejected" in fields
            and (column := self.first((*ANSWER_COLUMNS, *CHAT_COLUMNS)))
        ):
            self.fields = fields | {"chosen": fields[column]}
            self._written["chosen"] = self._written.get(column, column)
        return all(name in self.fields for name in PAIR_COLUMNS)

    def pair(self, named: str | None) -> Pair:
        """A preference pair. Its prompt has a column, or is what both sides start with."""
        chosen, rejected = (self.turns(column, column) for column in PAIR_COLUMNS)
        prompt = self.prompt(named)
        if isinstance(chosen, str) and isinstance(rejected, str):
            if prompt is None:
                return split_texts(chosen, rejected)
            if isinstance(prompt.turns, str):
                return Pair(prompt.turns, chosen, rejected)
        chosen, rejected = as_messages(chosen, "assistant"), as_messages(rejected, "assistant")
        if is_answer(rejected[0]) and self._written.get("chosen") in CHAT_COLUMNS:
            chosen = chosen[last_turn(chosen) :]  # the chat ends with the chosen answer
        if prompt and is_answer(chosen[0]) and is_answer(rejected[0]):
            earlier = as_messages(prompt.turns, "user")
            # Some datasets keep the chosen chat in `messages` too.
            repeated = len(chosen) if earlier[-len(chosen) :] == chosen else 0
            return Pair(earlier[: len(earlier) - repeated], chosen, rejected)
        if prompt:  # whole chats bring their own, so that column is unused, if it says more
            self.roles = {n: role for n, role in self.roles.items() if role in PAIR_COLUMNS}
            self._texts = [chosen, rejected]
            self.form_name = ""
        shared, *sides = split_chats(chosen, rejected)
        return Pair(shared and self._with_system(as_messages(shared, "user")), *sides)
