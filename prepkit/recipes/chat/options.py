"""The options that several chat recipes take, and the variables that a template is given."""

import json
from typing import Any

from prepkit.declarations import Option
from prepkit.errors import InputError, RecordError
from prepkit.recipes.options import POLICIES, TEXT_COLUMN

CHAT_TEMPLATE = Option(
    "chat_template",
    str,
    "In place of the tokenizer's chat template: a Jinja file, chatml, or another model's name.",
    is_path=True,
)
TEMPLATE_VAR = Option(
    "template_var",
    list[str],
    "A variable for the chat template, such as enable_thinking=false. Repeat it for more.",
    takes_table=True,
)
PROMPT_LEN = Option("prompt_len", int, "The most tokens in a prompt.", least=1)
OMIT_REASONING = Option(
    "omit_reasoning",
    bool,
    "Train on the answers alone where the chat template has no place for their reasoning.",
)
CHAT_OPTIONS = (TEXT_COLUMN, CHAT_TEMPLATE, TEMPLATE_VAR, *POLICIES)

_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")
_PYTHON_TO_JSON = {"True": "true", "False": "false", "None": "null"}


def variables_as_json(variables: dict[str, Any]) -> str:
    """Return template variables as a JSON object, or "" if there are none."""
    for name in _RESERVED_VARIABLES:
        if name in variables:
            raise RecordError(f"prepkit sets {name!r} itself, so it cannot be a template variable")
    return json.dumps(variables, sort_keys=True, default=str) if variables else ""


def parse_template_vars(entries: list[str]) -> str:
    """Return the NAME=VALUE entries of --template-var as JSON. A value that is no JSON is text."""
    variables = {}
    for entry in entries:
        name, equals, value = entry.partition("=")
        name = name.strip()
        if not (equals and name.isidentifier()):
            raise InputError(f"--template-var takes NAME=VALUE, not {entry!r}.")
        try:
            variables[name] = json.loads(_PYTHON_TO_JSON.get(value, value))
        except ValueError:
            variables[name] = value
    return variables_as_json(variables)
