"""Tool lists and tool calls as people store them, put in the form that chat templates take."""

from collections.abc import Sequence
from typing import Any

from prepkit.errors import RecordError
from prepkit.recipes.chat.messages import Tool
from prepkit.recipes.chat.values import as_objects, from_json

_NULLABLE_IN_SCHEMAS = ("default", "const")


def is_null_filled(messages: Any) -> bool:
    """Return whether messages came from a table, where each object has the keys of all the others.

    Such a table gives the user's messages `tool_calls: null`, which nobody would write.
    """
    return isinstance(messages, list) and any(
        isinstance(raw, dict) and raw.get("role") == "user" and raw.get("tool_calls", ()) is None
        for raw in messages
    )


def _without_nulls(value: Any, nullable_keys: Sequence[str] = ()) -> Any:
    if isinstance(value, dict):
        return {
            key: _without_nulls(item, nullable_keys)
            for key, item in value.items()
            if item is not None or key in nullable_keys
        }
    if isinstance(value, list):
        return [_without_nulls(item, nullable_keys) for item in value]
    return value


def _function_in(item: dict[str, Any], what: str) -> dict[str, Any]:
    """Return the function of a tool or a call, which is either wrapped in it or all of it."""
    function = item.get("function") or item
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RecordError(f"{what} has no name")
    return function


def tool_name(tool: Tool) -> str:
    return str(_function_in(tool, "a tool")["name"])


def read_call(raw: dict[str, Any], where: str, *, null_filled: bool) -> dict[str, Any]:
    """Return a tool call in transformers' form. `where` names its message in an error."""
    raw_function = _function_in(raw, f"a tool call of {where}")
    arguments = raw_function.get("arguments") or {}
    if not isinstance(from_json(arguments, f"'arguments' in {where}"), dict):
        raise RecordError(f"'arguments' in {where} is not an object")
    function = {"name": raw_function["name"], "arguments": arguments}
    call = {key: value for key, value in raw.items() if value is not None and key not in function}
    call["function"] = _without_nulls(function) if null_filled else function
    return call if "type" in call else {"type": "function"} | call


def read_tools(value: Any, *, null_filled: bool, wrap_functions: bool) -> list[Tool] | None:
    """Return a record's tool list, or None if it is empty.

    ShareGPT lists bare functions, which `wrap_functions` puts in transformers' form.
    """
    if not isinstance(value, str):
        value = _without_nulls(value, () if null_filled else _NULLABLE_IN_SCHEMAS)
    tools = []
    for tool in as_objects(from_json(value, "'tools'") or [], "'tools'"):
        _function_in(tool, "a tool")  # to refuse one that has no name
        needs_wrapping = wrap_functions and "function" not in tool
        tools.append({"type": "function", "function": tool} if needs_wrapping else tool)
    return tools or None
