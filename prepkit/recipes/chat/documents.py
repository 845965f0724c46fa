"""A chat record in one form, whatever its own was: as parts, and for a text export."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Self

from prepkit.recipes.chat.column_names import VARIABLES_COLUMN
from prepkit.recipes.chat.messages import (
    REASONING_KEYS,
    STANDARD_KEYS,
    Chat,
    Message,
    Turns,
    content_text,
)
from prepkit.recipes.chat.passages import Passage
from prepkit.recipes.chat.template import ChatTemplate
from prepkit.recipes.chat.values import from_json
from prepkit.sources.fields.lookup import strings_in
from prepkit.sources.parts import DocumentPart, exact_part
from prepkit.sources.records import Fields

# The further keys of a message that models' templates read. Others, such as a time, reach no id.
_RENDERED_KEYS = frozenset(
    (
        *("weight", "name", "tool_call_id", "tool_plan", "tools", "functions", "function_calls"),
        *("citations", "documents", "prefix", "channel", "recipient", "metadata"),
    )
)


def _parts_of_value(role: str, value: Any) -> list[DocumentPart]:
    """Return a part with a value just as it is, and one with the texts inside it."""
    return [exact_part(role, value), DocumentPart(role, "\n".join(strings_in(value)), "quoted")]


def _calls_with_arguments(message: Message, convert: Callable[[Any], Any]) -> list[Any]:
    """Return a message's tool calls, each with its arguments converted."""
    calls = []
    for call in message["tool_calls"]:
        function = call["function"] | {"arguments": convert(call["function"]["arguments"])}
        calls.append(call | {"function": function})
    return calls


def _as_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _exported_message(message: Message) -> Message:
    """Return a message whose content and arguments are texts, so that all rows have one schema."""
    exported = {key: value for key, value in message.items() if not key.startswith("content[]")}
    if "content" in message:
        exported["content"] = content_text(message)
    if "tool_calls" in message:
        exported["tool_calls"] = _calls_with_arguments(message, _as_json)
    return exported


@dataclass(frozen=True)
class ChatDocument:
    """All of a record that reaches its rows, before any template or tokenizer."""

    turns: dict[str, Turns]  # by the columns of an export, such as prompt and chosen
    chat: Chat | None  # for its tools and variables
    labels: dict[str, Any] = field(default_factory=dict)
    other_columns: dict[str, Any] = field(default_factory=dict)  # stored, but not trained on
    segments: list[tuple[str, bool]] = field(default_factory=list)  # texts, each trained or not
    label_key: str | None = None  # the key of a message that holds its own label

    @classmethod
    def of_passage(cls, passage: Passage) -> Self:
        """Return the document of text that takes no template."""
        text = passage.text
        if passage.is_plain and passage.answers:
            answer_start, _ = passage.answers[0]
            return cls({"prompt": text[:answer_start], "completion": text[answer_start:]}, None)
        edges = [0, *(edge for span in passage.answers for edge in span), len(text)]
        segments = [
            (text[start:stop], index % 2 == 1)  # every other stretch is an answer
            for index, (start, stop) in enumerate(pairwise(edges))
            if start < stop
        ]
        return cls({}, None, segments=segments)

    def _message_parts(
        self, column: str, message: Message, template_source: str
    ) -> Iterator[DocumentPart]:
        role = f"{column} {message['role']}"
        for key in REASONING_KEYS:
            if reasoning := "\n".join(strings_in(message.get(key))):
                yield DocumentPart(f"{role} reasoning", reasoning)
        yield DocumentPart(role, content_text(message))
        if "tool_calls" in message:
            calls = _calls_with_arguments(message, lambda value: from_json(value, "a call"))
            yield from _parts_of_value("calls", calls)
        for key in sorted(message.keys() - STANDARD_KEYS, key=str):
            is_in_template = f".{key}" in template_source or f"'{key}'" in template_source
            if is_in_template or key in _RENDERED_KEYS or key == self.label_key:
                yield from _parts_of_value(key, message[key])

    def parts(self, template: ChatTemplate) -> list[DocumentPart]:
        """Return the parts that steps go by. The template decides which keys of a message count."""
        parts = [
            DocumentPart("trained" if is_trained else "context", text)
            for text, is_trained in self.segments
        ]
        template_source = (template.source or "").replace('"', "'")
        for column, turns in self.turns.items():
            if isinstance(turns, str):
                parts.append(DocumentPart(column, turns))
            else:
                for message in turns:
                    parts += self._message_parts(column, message, template_source)
        if self.chat and self.chat.tools:
            parts += _parts_of_value("tools", self.chat.tools)
        if self.chat and (self.chat.variables or template.variables):
            variables = json.loads(template.variables or "{}")
            variables |= json.loads(self.chat.variables or "{}")
            parts += _parts_of_value("variables", dict(sorted(variables.items())))
        for name, value in sorted(self.labels.items()):
            parts += _parts_of_value(name, value)
        return parts

    def exported(self) -> Fields:
        """Return the record as a text export holds it."""
        fields: Fields = {
            column: turns if isinstance(turns, str) else list(map(_exported_message, turns))
            for column, turns in self.turns.items()
        }
        if self.segments:
            fields["segments"] = [{"text": text, "label": label} for text, label in self.segments]
        if self.chat and self.chat.tools:
            fields["tools"] = _as_json(self.chat.tools)
        if self.chat and self.chat.variables:
            fields[VARIABLES_COLUMN] = self.chat.variables
        return self.other_columns | fields | self.labels
