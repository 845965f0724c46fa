"""Messages and chats, in the form that chat templates take."""

from typing import Any, NamedTuple

Message = dict[str, Any]
Tool = dict[str, Any]
Turns = str | list[Message]  # plain text, which no template touches, or messages

SYSTEM_ROLES = ("system", "developer")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
STANDARD_KEYS = frozenset(("role", "content", "tool_calls", *REASONING_KEYS))


class Chat(NamedTuple):
    """All that a chat template is given of one record."""

    messages: list[Message]
    tools: list[Tool] | None = None
    variables: str = ""  # the record's own template variables, as a JSON object


def text_message(role: str, text: str) -> Message:
    return {"role": role, "content": text}


def is_answer(message: Message) -> bool:
    return bool(message["role"] == "assistant")


def content_text(message: Message) -> str:
    """Return a message's content as one text, also where it is a list of parts."""
    content = message.get("content", "")
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def has_reasoning(message: Message) -> bool:
    has_key = any(key in message for key in REASONING_KEYS)
    return has_key or "</think>" in content_text(message)


def without_key(message: Message, key: str) -> Message:
    return {name: value for name, value in message.items() if name != key}


def as_messages(turns: Turns, role: str) -> list[Message]:
    """Return messages as they are, and plain text as one message with this role."""
    return [text_message(role, turns)] if isinstance(turns, str) else turns


def as_text(turns: Turns) -> str:
    return turns if isinstance(turns, str) else "\n".join(map(content_text, turns))


def last_turn_start(messages: list[Message]) -> int:
    """Return the index at which the assistant's last turn starts, or 0 if it has none.

    A turn is all that follows a message of the user's, so it may hold tool calls and their results.
    """
    start = None
    for index in reversed(range(len(messages))):
        if is_answer(messages[index]):
            start = index
        elif start is not None and messages[index]["role"] == "user":
            break
    return start or 0
