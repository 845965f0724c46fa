"""Running a chat template in transformers' sandbox, and finding where it puts each text.

The chat is rendered twice: as it is, and with marks around every text. If taking the marks out of
the second gives the first, they show for certain where each text went, and which were left out.
"""

import re
from datetime import datetime
from typing import Any, Literal, NamedTuple

from prepkit.errors import RecordError
from prepkit.recipes.chat.messages import REASONING_KEYS, Chat, Message, is_answer
from prepkit.recipes.chat.values import surrogate_error
from prepkit.tokenize.literals import Span

# What a template gets when it reads the clock. Today's date would give each day other parts.
TEMPLATE_DATE = datetime(2025, 1, 1)
TOOL_LIST = -1  # in place of a message's index, for the texts of the tool list

# Text number 3 stands between ~pk3a~ and ~pk3b~. Marks are ASCII, because a template may write a
# text as JSON, or as Python's repr.
MARK_START = "~pk"
_MARK = re.compile(rf"{MARK_START}(\d+[ab])~")
_THINK_TAG = re.compile("(</?think>)")
_START_OF_SPECIAL_TOKEN = re.compile(r"[<\[]")
# Templates sort keys and branch on words such as "string". These cannot hide a special token.
_HARMLESS_DETAIL = re.compile(r"[\w .,-]*")

_TextKind = Literal["text", "call", "reasoning", "detail"]  # a template may leave out the last two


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


class MessageSpan(NamedTuple):
    """Characters of a rendered chat that came from one message."""

    start: int
    stop: int
    message_index: int


class RenderedChat(NamedTuple):
    """A chat's text, and where in it the template has put the chat's own texts."""

    text: str
    first_spans: list[MessageSpan]  # where each text first shows, in order
    from_record: list[Span]  # all that came from the record, also where it is repeated
    omitted_reasoning: set[int]  # the indexes of the messages whose reasoning is left out


class _Marker:
    """Puts numbered marks around the texts of one chat."""

    def __init__(self) -> None:
        self.texts: list[tuple[int, _TextKind]] = []  # by number, each with its message's index
        self._message_index = TOOL_LIST

    def _mark(self, text: str, kind: _TextKind, *, even_if_blank: bool = False) -> str:
        """Put marks around a text, but inside its white space, which templates trim."""
        stripped = text.strip()
        if not (stripped or even_if_blank):
            return text
        mark = f"{MARK_START}{len(self.texts)}"
        self.texts.append((self._message_index, kind))
        start = len(text) - len(text.lstrip())
        return f"{text[:start]}{mark}a~{stripped}{mark}b~{text[start + len(stripped) :]}"

    def _mark_nested(self, value: Any, kind: _TextKind) -> Any:
        """Mark every text in a value, at any depth."""
        if isinstance(value, str):
            is_harmless = kind == "detail" and _HARMLESS_DETAIL.fullmatch(value)
            return value if is_harmless else self._mark(value, kind)
        if isinstance(value, dict):
            return {
                self._mark_nested(key, "detail"): self._mark_nested(item, kind)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._mark_nested(item, kind) for item in value]
        return value

    def _mark_content(self, text: str, message: Message) -> str:
        if not is_answer(message):
            return self._mark(text, "text")
        # Templates cut an answer at its think tags, so the marks stay clear of those.
        reasoning, closing_tag, reply = text.rpartition("</think>")
        pieces = _THINK_TAG.split(reasoning)  # texts and tags in turn
        pieces[::2] = [self._mark(piece, "reasoning") for piece in pieces[::2]]
        # Even a blank answer needs a place, as its end token is trained.
        reply = self._mark(reply, "text", even_if_blank="tool_calls" not in message)
        return "".join(pieces) + closing_tag + reply

    def _mark_identifier(self, value: Any) -> Any:
        """Mark an id or a role only if it could hold a special token, as templates look them up."""
        if isinstance(value, str) and _START_OF_SPECIAL_TOKEN.search(value):
            return self._mark(value, "detail")
        return value

    def _mark_call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = {key: self._mark_nested(item, "call") for key, item in call["function"].items()}
        identifiers = {key: self._mark_identifier(value) for key, value in call.items()}
        return identifiers | {"function": function}

    def _mark_value(self, message: Message, key: str) -> Any:
        value = message[key]
        if key == "content" and isinstance(value, str):
            return self._mark_content(value, message)
        if key == "content":
            return [part | {"text": self._mark_content(part["text"], message)} for part in value]
        if key == "tool_calls":
            return list(map(self._mark_call, value))
        if key in ("role", "tool_call_id"):
            return self._mark_identifier(value)
        reasoning_key = next((name for name in REASONING_KEYS if name in message), None)
        return self._mark_nested(value, "reasoning" if key == reasoning_key else "detail")

    def mark_chat(self, chat: Chat) -> Chat:
        tools = self._mark_nested(chat.tools, "detail")
        messages = []
        for index, message in enumerate(chat.messages):
            self._message_index = index
            messages.append({key: self._mark_value(message, key) for key in message})
        return chat._replace(messages=messages, tools=tools)


def _spans_between_marks(pieces: list[str]) -> list[tuple[int, Span]]:
    """Return the number and the span of each marked text. `pieces` are texts and marks in turn."""
    spans = []
    position = 0
    open_number = None
    start = 0
    for text, mark in zip(pieces[::2], pieces[1::2], strict=False):
        position += len(text)
        number = int(mark[:-1])
        if mark.endswith("a"):
            open_number = number
            start = position
        elif number == open_number:
            spans.append((number, (start, position)))
    return spans


def render_marked(sandbox: Sandbox, chat: Chat, generation_prompt: bool = False) -> RenderedChat:
    """Render a chat, and find its texts. Raises TemplateError if one that matters is left out."""
    marker = _Marker()
    text = sandbox.render(chat, generation_prompt)
    pieces = _MARK.split(sandbox.render(marker.mark_chat(chat), generation_prompt))
    if "".join(pieces[::2]) != text:
        raise TemplateError("rewrites the messages, so that they cannot be found for certain")

    numbered_spans = _spans_between_marks(pieces)
    first_spans: dict[int, MessageSpan] = {}
    for number, (start, stop) in numbered_spans:
        message_index, _ = marker.texts[number]
        first_spans.setdefault(number, MessageSpan(start, stop, message_index))

    omitted_reasoning = set()
    for number, (index, kind) in enumerate(marker.texts):
        if number in first_spans or kind == "detail":
            continue
        if kind == "reasoning":
            omitted_reasoning.add(index)
            continue
        what = f"message {index + 1} ({chat.messages[index]['role']})"
        if kind == "call":
            what = f"the tool calls of {what}"
        raise TemplateError(f"leaves out {what}")
    from_record = [span for _, span in numbered_spans]
    return RenderedChat(text, list(first_spans.values()), from_record, omitted_reasoning)
