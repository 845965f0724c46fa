"""A chat record in one form, whatever its own was: as parts, and for a text export."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Self

from prepkit.recipes.chat.column_names import VARIABLES
from prepkit.recipes.chat.messages import REASONING_KEYS, Chat, Message, content_text, from_json
from prepkit.recipes.chat.pairs import Turns
from prepkit.recipes.chat.passages import Passage
from prepkit.recipes.chat.template import ChatTemplate
from prepkit.sources.fields.lookup import strings_in
from prepkit.sources.parts import Part, exact_part
from prepkit.sources.records import Fields

# The further keys of a message that models' templates read. Others, such as a time, reach no id.
_RENDERED_KEYS = frozenset(
    (
        *("weight", "name", "tool_call_id", "tool_plan", "tools", "functions", "function_calls"),
        *("citations", "documents", "prefix", "channel", "recipient", "metadata"),
    )
)


def _with_texts(role: str, value: Any) -> list[Part]:
    return [exact_part(role, value), Part(role, "\n".join(strings_in(value)), "quoted")]


def _calls(message: Message, convert: Any) -> list[Any]:
    """Return a message's tool calls, each with its arguments converted."""
    return [
        call
        | {"function": call["function"] | {"arguments": convert(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]


def _message_parts(
    column: str, message: Message, template_source: str, label_key: str | None
) -> Iterator[Part]:
    role = f"{column} {message['role']}"
    for key in REASONING_KEYS:
        if text := "\n".join(strings_in(message.get(key))):
            yield Part(f"{role} reasoning", text)
    yield Part(role, content_text(message))
    if "tool_calls" in message:
        yield from _with_texts("calls", _calls(message, lambda value: from_json(value, "a call")))
    others = message.keys() - {"role", "content", "tool_calls", *REASONING_KEYS}
    for key in sorted(others, key=str):
        is_in_template = f".{key}" in template_source or f"'{key}'" in template_source
        if is_in_template or key in _RENDERED_KEYS or key == label_key:
            yield from _with_texts(key, message[key])


def _as_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _exported_message(message: Message) -> Message:
    """Arguments become JSON texts, as in OpenAI's form, so that all rows have one schema."""
    exported = {key: value for key, value in message.items() if not key.startswith("content[]")}
    if "content" in message:
        exported["content"] = content_text(message)
    if "tool_calls" in message:
        exported["tool_calls"] = _calls(message, _as_json)
    return exported


@dataclass(frozen=True)
class ChatDocument:
    turns: dict[str, Turns]  # by the columns of an export, such as prompt and chosen
    chat: Chat | None  # for its tools and variables
    labels: dict[str, Any] = field(default_factory=dict)
    others: dict[str, Any] = field(default_factory=dict)  # they are stored, and teach nothing
    segments: list[tuple[str, bool]] = field(default_factory=list)  # each trained or not
    label_key: str | None = None  # the key that holds each answer's own label

    @classmethod
    def of_passage(cls, passage: Passage) -> Self:
        text = passage.text
        if passage.is_plain and passage.answers:
            seam = passage.answers[0][0]
            return cls({"prompt": text[:seam], "completion": text[seam:]}, None)
        edges = [0, *(edge for span in passage.answers for edge in span), len(text)]
        spans = enumerate(pairwise(edges))
        return cls(
            {}, None, segments=[(text[a:b], place % 2 == 1) for place, (a, b) in spans if a < b]
        )

    def parts(self, template: ChatTemplate) -> list[Part]:
        parts = [
            Part("trained" if is_trained else "context", text) for text, is_trained in self.segments
        ]
        source = (template.source or "").replace('"', "'")
        for column, turns in self.turns.items():
            if isinstance(turns, str):
                parts.append(Part(column, turns))
            else:
                for message in turns:
                    parts += _message_parts(column, message, source, self.label_key)
        if self.chat and self.chat.tools:
            parts += _with_texts("tools", self.chat.tools)
        if self.chat and (self.chat.variables or template.variables):
            variables = json.loads(template.variables or "{}") | json.loads(
                self.chat.variables or "{}"
            )
            parts += _with_texts("variables", dict(sorted(variables.items())))
        for name, value in sorted(self.labels.items()):
            parts += _with_texts(name, value)
        return parts

    def exported(self) -> Fields:
        fields: Fields = {
            column: turns if isinstance(turns, str) else list(map(_exported_message, turns))
            for column, turns in self.turns.items()
        }
        if self.segments:
            fields["segments"] = [{"text": text, "label": label} for text, label in self.segments]
        if self.chat and self.chat.tools:
            fields["tools"] = _as_json(self.chat.tools)
        if self.chat and self.chat.variables:
            fields[VARIABLES] = self.chat.variables
        return self.others | fields | self.labels
