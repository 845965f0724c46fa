"""Running a chat template in transformers' sandbox, with a clock that stands still."""

from datetime import datetime
from typing import Any

from prepkit.errors import RecordError
from prepkit.recipes.chat.messages import REASONING_KEYS, Chat, Message
from prepkit.recipes.chat.values import surrogate_error

# What a template gets when it reads the clock. Today's date would give each day other parts.
TEMPLATE_DATE = datetime(2025, 1, 1)


class TemplateError(RecordError):
    """A template cannot serve a chat. The message goes on from "the chat template"."""


def _with_both_reasoning_keys(message: Message) -> Message:
    """Offer a message's reasoning under both names that templates read, as transformers does."""
    for key in REASONING_KEYS:
        if key in message:
            return {"thinking": message[key]} | message | {"reasoning_content": message[key]}
    return message


def compile_template(source: str) -> Any:
    # transformers' public renderer has no way to stop the clock. This caches what it compiles.
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template(source)


class Sandbox:
    """A compiled template, with the variables that it gets for every chat."""

    def __init__(self, source: str, variables: dict[str, Any]) -> None:
        self._template = compile_template(source)
        self._variables = {"documents": None, "strftime_now": TEMPLATE_DATE.strftime} | variables

    def render(self, chat: Chat, generation_prompt: bool = False) -> str:
        try:
            text: str = self._template.render(
                self._variables,
                messages=list(map(_with_both_reasoning_keys, chat.messages)),
                tools=chat.tools,
                add_generation_prompt=generation_prompt,
            )
            text.encode()  # to refuse half of a surrogate pair here, where the record is known
        except UnicodeEncodeError as error:
            raise surrogate_error(error) from None
        except Exception as error:
            raise TemplateError(f"raises an error ({str(error).rstrip('.')[:200]})") from None
        return text
