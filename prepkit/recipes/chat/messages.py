"""Messages and tools as people store them, in the form that chat templates take."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from prepkit.errors import RecordError, suggest
from prepkit.sources.fields.lookup import is_null

Message = dict[str, Any]
Tool = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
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
_CALLING_ROLES = ("function_call", "tool_call")
_SPEAKING_ROLES = {name: role for name, role in _ROLES.items() if name not in _CALLING_ROLES}
_TEXT_PARTS, _TEXT_KEYS = ("text", "input_text", "output_text"), ("text", "value", "content")
_REASONING_PARTS = ("reasoning", "thinking")
_CALL_PARTS = ("tool_call",)
_NULLABLE_IN_SCHEMAS = ("default", "const")


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Tool] | None = None
    variables: str = ""  # the record's own for the template, as a JSON object


def text_message(role: str, text: str) -> Message:
    return {"role": role, "content": text}


def is_answer(message: Message) -> bool:
    return bool(message["role"] == "assistant")


def content_text(message: Message) -> str:
    content = message.get("content", "")
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def has_reasoning(message: Message) -> bool:
    has_key = any(key in message for key in REASONING_KEYS)
    return has_key or "</think>" in content_text(message)


def is_absent(value: object) -> bool:
    """Tables fill the columns that a record lacks with nulls, and CSV files with nothing."""
    return is_null(value) or value == "" or value == []


def truth_of(value: Any) -> float | None:
    """A flag or a weight as a number, however a file writes it."""
    if isinstance(value, str):
        value = {"true": 1, "yes": 1, "false": 0, "no": 0}.get(value.strip().casefold(), value)
    try:
        return number if math.isfinite(number := float(value)) else None
    except (TypeError, ValueError, OverflowError):
        return None


def half_a_pair(error: UnicodeEncodeError) -> RecordError:
    char = error.object[error.start]
    return RecordError(f"it holds half of a surrogate pair ({char!a}), which UTF-8 cannot write")


def from_json(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise RecordError(f"{what} is text, but not valid JSON: {value[:40]!r}") from None


def _as_list(value: Any, what: str) -> list[dict[str, Any]]:
    if isinstance(value, dict) and value and all(isinstance(v, list) for v in value.values()):
        # How `datasets` stores a Sequence of objects.
        return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=False)]
    items = [value] if isinstance(value, dict) else value
    if isinstance(items, list):
        items = [from_json(i, what) if isinstance(i, str) and i[:1] == "{" else i for i in items]
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise RecordError(f"{what} is not a list of objects")
    return items


def _without_nulls(value: Any, spared: Sequence[str] = ()) -> Any:
    if isinstance(value, dict):
        kept = (item for item in value.items() if item[1] is not None or item[0] in spared)
        return {key: _without_nulls(item, spared) for key, item in kept}
    return [_without_nulls(item, spared) for item in value] if isinstance(value, list) else value


def is_null_filled(value: Any) -> bool:
    """Whether messages came from a table, where every object has the keys of all the others."""
    return isinstance(value, list) and any(
        isinstance(raw, dict) and raw.get("role") == "user" and raw.get("tool_calls", ()) is None
        for raw in value
    )


def _function(item: dict[str, Any], what: str) -> dict[str, Any]:
    function = item.get("function") or item
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RecordError(f"{what} has no name")
    return function


def tool_name(tool: Tool) -> str:
    return str(_function(tool, "a tool")["name"])


def _call(raw: dict[str, Any], where: str, null_filled: bool) -> dict[str, Any]:
    function = _function(raw, f"a tool call of {where}")
    arguments = function.get("arguments") or {}
    if not isinstance(from_json(arguments, f"'arguments' in {where}"), dict):
        raise RecordError(f"'arguments' in {where} is not an object")
    inner = {"name": function["name"], "arguments": arguments}
    call = {key: value for key, value in raw.items() if value is not None and key not in inner}
    call["function"] = _without_nulls(inner) if null_filled else inner
    return call if "type" in call else {"type": "function"} | call


def _part_text(part: dict[str, Any]) -> str | None:
    """Return what a part of a content says, or None if it is an image or the like."""
    if part["type"] not in (*_TEXT_PARTS, *_REASONING_PARTS, *_CALL_PARTS):
        return None
    texts = (part[key] for key in (*_TEXT_KEYS, part["type"]) if isinstance(part.get(key), str))
    return next(texts, None)


def _is_parts(content: Any) -> bool:
    if not isinstance(content, list):
        return False
    return all(isinstance(part, dict) and "type" in part for part in content)


def _split_answer_parts(content: Any, where: str) -> tuple[str, Any, list[str]]:
    """Return an answer's reasoning, the rest of its content, and its tool calls as JSON texts."""
    if not _is_parts(content):
        return "", content, []
    thoughts: list[str] = []
    others: list[Any] = []
    calls: list[str] = []
    for part in content:
        text = _part_text(part)
        if text is not None and part["type"] in _CALL_PARTS:
            calls.append(text)
            continue
        is_reasoning = text is not None and part["type"] in _REASONING_PARTS
        if calls or (is_reasoning and others):
            raise RecordError(
                f"the parts of {where} are not in the one order that chat templates can write: "
                "reasoning, then text, then tool calls. Split it into several messages with --map"
            )
        if is_reasoning:
            thoughts.append(str(text))
        else:
            others.append(part)
    return "\n\n".join(thoughts), None if calls and not others else others, calls


def _beside_the_parts(content: Any) -> Message:
    """The other keys of text parts, as the message's own, so that they are accounted for."""
    parts = content if isinstance(content, list) else []
    return {
        f"content[].{key}": value
        for part in parts
        if isinstance(part, dict) and "type" in part and _part_text(part) is not None
        for key, value in part.items()
        if key != "type" and not is_absent(value) and value != _part_text(part)
    }


def _content(value: Any, role: str, where: str) -> str | list[dict[str, str]]:
    if isinstance(value, str):
        return value
    if type(value) in (int, float) and role != "tool":  # `datasets` reads "4" back so
        return str(value)
    if _is_parts(value):
        others = [p for p in value if p["type"] not in _TEXT_PARTS or _part_text(p) is None]
        if not others:
            return [{"type": "text", "text": str(_part_text(part))} for part in value] or ""
        if role != "tool":
            raise RecordError(
                f"{where} has a part that is not text (its type is {others[0]['type']!r}), "
                "and prepkit takes only text"
            )
    if role == "tool":
        return json.dumps(value, ensure_ascii=False, default=str)
    raise RecordError(f"the content of {where} is of type {type(value).__name__}, not text")


def _message(raw: dict[str, Any], where: str, null_filled: bool) -> Message:
    rest = {key: value for key, value in raw.items() if value is not None}
    name = rest.pop("role" if "role" in rest else "from", None)
    content = rest.pop("content" if "content" in rest else "value", None)
    if not isinstance(name, str):
        raise RecordError(f"{where} has no 'role' (or 'from')")
    role = _ROLES.get(name.casefold())
    if role is None:
        raise RecordError(f"{where} has the unknown role {name!r}. {suggest(name, _ROLES)}")
    calls = rest.pop("tool_calls", None) or rest.pop("function_call", None)
    if name.casefold() in _CALLING_ROLES:
        calls, content = content, None
    part_keys = _beside_the_parts(content)
    if role == "assistant":
        reasoning, content, calls_in_parts = _split_answer_parts(content, where)
        if calls_in_parts and calls:
            raise RecordError(f"{where} has tool calls both in its content and beside it")
        calls = calls or [from_json(call, f"the tool call of {where}") for call in calls_in_parts]
        if reasoning and any(rest.get(key) not in (None, "", reasoning) for key in REASONING_KEYS):
            raise RecordError(f"{where} has one reasoning in its content, and another beside it")
        if reasoning:
            rest["reasoning_content"] = reasoning
    message: Message = {"role": role}
    if content is not None:
        message["content"] = _content(content, role, where)
    if calls := calls and from_json(calls, f"the tool call of {where}"):
        if role != "assistant":
            raise RecordError(f"{where} has tool calls, which only the assistant can make")
        listed = _as_list(calls, f"the tool call of {where}")
        message["tool_calls"] = [_call(call, where, null_filled) for call in listed]
    elif content is None:
        raise RecordError(f"{where} has no 'content' (or 'value')")
    return message | rest | part_keys


def _turns(raw: dict[str, Any]) -> list[dict[str, Any]]:
    """ms-swift holds an exchange in one object: {"human": ..., "assistant": ...}."""
    roles = [key for key in raw if key in _ROLES and raw[key] is not None]
    if "role" in raw or "from" in raw or not roles:
        return [raw]
    order = ("system", "user", "tool", "assistant")
    roles.sort(key=lambda key: order.index(_ROLES[key]) if _ROLES[key] in order else 0)
    turns = [{"role": key, "content": raw[key]} for key in roles]
    return [*turns[:-1], {key: raw[key] for key in raw if key not in roles} | turns[-1]]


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


def messages_of(value: Any, column: str) -> list[Message]:
    """A column's message or messages."""
    if simple := simple_messages(value):
        return simple
    raws = [
        turn
        for raw in _as_list(from_json(value, repr(column)), repr(column))
        for turn in _turns(raw)
    ]
    null_filled, messages = is_null_filled(raws), list[Message]()
    for number, raw in enumerate(raws, 1):
        message = _message(raw, f"message {number} of {column!r}", null_filled)
        if raw.get("role") == "tool_call" and messages and is_answer(messages[-1]):
            # ms-swift gives each call of a turn a message of its own.
            calls = [*messages[-1].get("tool_calls", []), *message.get("tool_calls", [])]
            message = messages.pop() | message | {"tool_calls": calls}
        messages.append(message)
    return messages


def tools_of(value: Any, *, null_filled: bool, wrap: bool) -> list[Tool] | None:
    """The tool list. ShareGPT holds bare functions, which `wrap` puts in transformers' form."""
    if not isinstance(value, str):
        value = _without_nulls(value, () if null_filled else _NULLABLE_IN_SCHEMAS)
    listed = _as_list(from_json(value, "'tools'") or [], "'tools'")
    for tool in listed:
        tool_name(tool)
    if wrap:
        listed = [t if "function" in t else {"type": "function", "function": t} for t in listed]
    return listed or None
