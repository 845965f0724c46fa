"""The forms in which a template takes contents and tool calls, and converting a chat to those."""

import json
from typing import Any, NamedTuple, Self

from prepkit.recipes.chat import probes
from prepkit.recipes.chat.marks import Sandbox, TemplateError
from prepkit.recipes.chat.messages import Chat, Message, Tool, content_text

_EMPTY_CONTENT = {"content": ""}


def _with_content_in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


class Dialect(NamedTuple):
    """What one template can render."""

    content_as_text: bool
    content_in_parts: bool
    calls_without_content: bool
    arguments_as_object: bool
    arguments_as_text: bool

    @classmethod
    def probe(cls, sandbox: Sandbox, tools: list[Tool] | None) -> Self:
        """Find a template's dialect by rendering small chats in each form."""

        def render(*messages: Message) -> str:
            try:
                return sandbox.render(Chat(list(messages), tools))
            except TemplateError:
                return ""

        def shows_contents(*messages: Message) -> bool:
            text = render(*messages)
            prints_raw_parts = "'text'" in text or '"text"' in text
            return not prints_raw_parts and all(content_text(m) in text for m in messages)

        user_in_parts = _with_content_in_parts(probes.USER)
        takes_text = shows_contents(probes.USER, probes.ANSWER)
        takes_parts = shows_contents(user_in_parts, _with_content_in_parts(probes.ANSWER))
        user = user_in_parts if takes_parts and not takes_text else probes.USER

        def text_after_argument(call: Message) -> str:
            _, argument, rest = render(user, call).rpartition(probes.ARGUMENT)
            return rest if argument else ""

        def needs_no_content(call: Message) -> bool:
            # Without a content, some templates fail, and some forget the end token.
            ending = text_after_argument(call)
            return bool(ending) and text_after_argument(call | _EMPTY_CONTENT) in (ending, "")

        object_call = probes.CALL
        text_call = probes.calling(probes.ARGUMENTS_AS_TEXT)
        calls_without_content = needs_no_content(object_call) or needs_no_content(text_call)
        if not calls_without_content:
            object_call = object_call | _EMPTY_CONTENT
            text_call = text_call | _EMPTY_CONTENT
        return cls(
            content_as_text=takes_text or not takes_parts,
            content_in_parts=takes_parts,
            calls_without_content=calls_without_content,
            arguments_as_object=probes.ARGUMENT in render(user, object_call),
            arguments_as_text=probes.ARGUMENTS_AS_TEXT in render(user, text_call),
        )

    def _adapt_call(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if isinstance(arguments, str):
            if not self.arguments_as_text:
                arguments = json.loads(arguments)
        elif self.arguments_as_text and not self.arguments_as_object:
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _adapt_message(self, message: Message) -> Message:
        if "tool_calls" in message:
            message = message | {"tool_calls": list(map(self._adapt_call, message["tool_calls"]))}
            if not self.calls_without_content:
                message.setdefault("content", "")
        content = message.get("content")
        if isinstance(content, str) and not self.content_as_text:
            return _with_content_in_parts(message)
        if isinstance(content, list) and not self.content_in_parts:
            return message | {"content": content_text(message)}
        return message

    def adapt(self, chat: Chat) -> Chat:
        """Return a chat with its contents and tool calls in a form that the template renders."""
        return chat._replace(messages=list(map(self._adapt_message, chat.messages)))
