"""Messages as people store them, put in the form that chat templates take."""

import json
from typing import Any, NamedTuple

from prepkit.errors import RecordError, suggest
from prepkit.recipes.chat.messages import REASONING_KEYS, SYSTEM_ROLES, Message, is_answer
from prepkit.recipes.chat.tools import is_null_filled, read_call
from prepkit.recipes.chat.values import as_objects, from_json, is_absent

# Each name that a stored message may give its role, with the role that it means.
_ROLES = {role: role for role in (*SYSTEM_ROLES, "user", "assistant", "tool")} | {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "tool_call": "assistant",
    "tool_response": "tool",
    "observation": "tool",
    "function": "tool",
    "ipython": "tool",
}
_CALLING_ROLES = ("function_call", "tool_call")  # their content is a tool call
_SPEAKING_ROLES = {name: role for name, role in _ROLES.items() if name not in _CALLING_ROLES}
_ORDER_IN_EXCHANGE = {"system": 0, "developer": 0, "user": 1, "tool": 2, "assistant": 3}

# The types of the parts that a content may be a list of, and the keys that may hold a part's text.
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("reasoning", "thinking")
_CALL_PARTS = ("tool_call",)
_TEXT_KEYS = ("text", "value", "content")


class _AnswerParts(NamedTuple):
    """An answer's content, with the parts that are not its text taken out."""

    reasoning: str
    content: Any
    calls: list[Any]


def _is_list_of_parts(content: Any) -> bool:
    if not isinstance(content, list):
        return False
    return all(isinstance(part, dict) and "type" in part for part in content)


def _part_text(part: dict[str, Any]) -> str | None:
    """Return what a part of a content says, or None if it is an image or the like."""
    if part["type"] not in (*_TEXT_PARTS, *_REASONING_PARTS, *_CALL_PARTS):
        return None
    for key in (*_TEXT_KEYS, part["type"]):
        if isinstance(part.get(key), str):
            return str(part[key])
    return None


def _split_answer_parts(content: Any, where: str) -> _AnswerParts:
    if not _is_list_of_parts(content):
        return _AnswerParts(reasoning="", content=content, calls=[])
    thoughts: list[str] = []
    other_parts: list[Any] = []
    calls: list[Any] = []
    for part in content:
        text = _part_text(part)
        if text is not None and part["type"] in _CALL_PARTS:
            calls.append(from_json(text, f"the tool call of {where}"))
            continue
        is_reasoning = text is not None and part["type"] in _REASONING_PARTS
        if calls or (is_reasoning and other_parts):
            raise RecordError(
                f"the parts of {where} are not in the one order that chat templates can write: "
                "reasoning, then text, then tool calls. Split it into several messages with --map"
            )
        if is_reasoning:
            thoughts.append(str(text))
        else:
            other_parts.append(part)
    is_only_calls = calls and not other_parts
    return _AnswerParts("\n\n".join(thoughts), None if is_only_calls else other_parts, calls)


def _further_keys_of_parts(content: Any) -> Message:
    """Return what parts hold beside their texts as keys of a message, so that it is reported."""
    if not isinstance(content, list):
        return {}
    further_keys = {}
    for part in content:
        text = _part_text(part) if isinstance(part, dict) and "type" in part else None
        if text is None:
            continue
        for key, value in part.items():
            if key != "type" and not is_absent(value) and value != text:
                further_keys[f"content[].{key}"] = value
    return further_keys


def _read_content(value: Any, role: str, where: str) -> str | list[dict[str, str]]:
    """Return a message's content as a text, or as a list of text parts."""
    if isinstance(value, str):
        return value
    if type(value) in (int, float) and role != "tool":  # `datasets` reads "4" back as a number
        return str(value)
    if _is_list_of_parts(value):
        other_parts = [
            part for part in value if part["type"] not in _TEXT_PARTS or _part_text(part) is None
        ]
        if not other_parts:
            return [{"type": "text", "text": str(_part_text(part))} for part in value] or ""
        if role != "tool":
            raise RecordError(
                f"{where} has a part that is not text (its type is {other_parts[0]['type']!r}), "
                "and prepkit takes only text"
            )
    if role == "tool":
        return json.dumps(value, ensure_ascii=False, default=str)
    raise RecordError(f"the content of {where} is of type {type(value).__name__}, not text")


def _read_message(raw: dict[str, Any], where: str, *, null_filled: bool) -> Message:
    """Return a stored message in the templates' form. `where` names it in an error."""
    other_keys = {key: value for key, value in raw.items() if value is not None}
    role_name = other_keys.pop("role" if "role" in other_keys else "from", None)
    content = other_keys.pop("content" if "content" in other_keys else "value", None)
    calls = other_keys.pop("tool_calls", None) or other_keys.pop("function_call", None)
    if not isinstance(role_name, str):
        raise RecordError(f"{where} has no 'role' (or 'from')")
    role = _ROLES.get(role_name.casefold())
    if role is None:
        raise RecordError(
            f"{where} has the unknown role {role_name!r}. {suggest(role_name, _ROLES)}"
        )
    if role_name.casefold() in _CALLING_ROLES:
        calls = content
        content = None

    keys_of_parts = _further_keys_of_parts(content)
    if role == "assistant":
        reasoning, content, calls_in_content = _split_answer_parts(content, where)
        if calls_in_content and calls:
            raise RecordError(f"{where} has tool calls both in its content and beside it")
        calls = calls or calls_in_content
        if reasoning:
            if any(other_keys.get(key, "") not in ("", reasoning) for key in REASONING_KEYS):
                raise RecordError(
                    f"{where} has one reasoning in its content, and another beside it"
                )
            other_keys["reasoning_content"] = reasoning

    message: Message = {"role": role}
    if content is not None:
        message["content"] = _read_content(content, role, where)
    if calls:
        calls = from_json(calls, f"the tool call of {where}")
    if calls:
        if role != "assistant":
            raise RecordError(f"{where} has tool calls, which only the assistant can make")
        message["tool_calls"] = [
            read_call(call, where, null_filled=null_filled)
            for call in as_objects(calls, f"the tool call of {where}")
        ]
    elif content is None:
        raise RecordError(f"{where} has no 'content' (or 'value')")
    return message | other_keys | keys_of_parts


def _split_exchange(raw: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the messages in an object. ms-swift puts two in one: {"human": ..., "bot": ...}."""
    role_names = [key for key in raw if key in _ROLES and raw[key] is not None]
    if "role" in raw or "from" in raw or not role_names:
        return [raw]
    role_names.sort(key=lambda name: _ORDER_IN_EXCHANGE[_ROLES[name]])
    messages = [{"role": name, "content": raw[name]} for name in role_names]
    other_keys = {key: value for key, value in raw.items() if key not in role_names}
    messages[-1] = other_keys | messages[-1]
    return messages


def simple_messages(value: Any) -> list[Message] | None:
    """Return a list's messages if each is only a role and a text, as most are. Else None."""
    if type(value) is not list or not value:
        return None
    try:
        role_key, text_key = ("role", "content") if "role" in value[0] else ("from", "value")
        messages = [
            {"role": _SPEAKING_ROLES[raw[role_key]], "content": raw[text_key]}
            for raw in value
            if len(raw) == 2 and type(raw[text_key]) is str
        ]
    except (KeyError, TypeError):
        return None
    return messages if len(messages) == len(value) else None


def read_messages(value: Any, column: str) -> list[Message]:
    """Return the messages in a column's value, which is one object, a list of them, or JSON."""
    if simple := simple_messages(value):
        return simple
    objects = as_objects(from_json(value, repr(column)), repr(column))
    raw_messages = [raw for stored in objects for raw in _split_exchange(stored)]
    null_filled = is_null_filled(raw_messages)
    messages: list[Message] = []
    for number, raw in enumerate(raw_messages, 1):
        message = _read_message(raw, f"message {number} of {column!r}", null_filled=null_filled)
        if raw.get("role") == "tool_call" and messages and is_answer(messages[-1]):
            # ms-swift gives each call of a turn a message of its own.
            earlier = messages.pop()
            calls = [*earlier.get("tool_calls", []), *message.get("tool_calls", [])]
            message = earlier | message | {"tool_calls": calls}
        messages.append(message)
    return messages
