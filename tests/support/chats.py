"""Made-up chats, and what a row trains of them."""

from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

from support import auto_tokenizer

TOOL = {
    "type": "function",
    "function": {
        "name": "tide",
        "description": "Gives the next tide.",
        "parameters": {
            "type": "object",
            "properties": {"port": {"type": "string", "description": "Where."}},
        },
    },
}


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def calling(**arguments):
    call = {"type": "function", "function": {"name": "tide", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def tool_chat(**arguments):
    result = {"role": "tool", "content": "At six", "name": "tide"}
    return [*chat("When?"), calling(**arguments), result, *chat("", "Six.")[1:]]


def trained(model, row):
    """The text of each run of trained tokens."""
    assert all(y in (x, -100) for x, y in zip(row["input_ids"], row["labels"], strict=True))
    runs = groupby(row["labels"], lambda label: label != -100)
    return [auto_tokenizer(model).decode(list(run)) for is_trained, run in runs if is_trained]


def user(text, **more):
    return {"role": "user", "content": text} | more


def assistant(text, **more):
    return {"role": "assistant", "content": text} | more


def templated(messages, model="smollm2", **options):
    return auto_tokenizer(model).apply_chat_template(messages, **options)["input_ids"]


def trl_template(name):
    return Path(find_spec("trl").origin).with_name("chat_templates") / f"{name}.jinja"
