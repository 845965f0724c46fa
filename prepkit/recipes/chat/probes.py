"""Small made-up messages, whose rendering shows the forms that a template takes."""

from typing import Any

from prepkit.recipes.chat.messages import (
    SYSTEM_ROLES,
    Chat,
    Message,
    Tool,
    text_message,
)

CALL_ID = "probe0001"  # some templates insist on nine letters and digits
FUNCTION_NAME = "probe_tide"
ARGUMENT = "Wick"
ARGUMENTS_AS_TEXT = f'{{"port": "{ARGUMENT}"}}'

SYSTEM = text_message("system", "Be brief")
USER = text_message("user", "Any news")
ANSWER = text_message("assistant", "All calm")
ANSWERS_WITH_REASONING = (
    ANSWER | {"reasoning_content": "Let me see"},
    text_message("assistant", "<think>\nLet me see\n</think>\n\nAll calm"),
)
RESULT = text_message("tool", "High at six") | {"tool_call_id": CALL_ID, "name": FUNCTION_NAME}
TOOL: Tool = {
    "type": "function",
    "function": {
        "name": FUNCTION_NAME,
        "description": "The next tide",
        "parameters": {
            "type": "object",
            "properties": {"port": {"type": "string", "description": "A harbour"}},
            "required": ["port"],
        },
    },
}


def calling(arguments: Any) -> Message:
    """Return an answer that is only a call of TOOL."""
    function = {"name": FUNCTION_NAME, "arguments": arguments}
    call = {"type": "function", "id": CALL_ID, "function": function}
    return {"role": "assistant", "tool_calls": [call]}


CALL = calling({"port": ARGUMENT})


def simplest_like(chat: Chat) -> Chat:
    """Return the simplest chat that asks a template for the same kinds of message as this one."""
    roles = {message["role"] for message in chat.messages}
    messages = [SYSTEM | {"role": role} for role in SYSTEM_ROLES if role in roles]
    messages.append(USER)
    if "tool" in roles:
        messages += [CALL, RESULT]
    if chat.messages[-1]["role"] == "assistant":
        has_calls = any("tool_calls" in message for message in chat.messages)
        messages.append(CALL if has_calls and "tool" not in roles else ANSWER)
    return chat._replace(messages=messages, tools=[TOOL] if chat.tools else None)
