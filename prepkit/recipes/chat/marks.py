"""Running a chat template in transformers' sandbox, and finding where it puts each text.

The chat is rendered twice: as it is, and with marks around every text. If taking the marks out of
the second gives the first, they show for certain where each text went, and which were left out.
"""

import re
from datetime import datetime
from typing import Any, Literal, NamedTuple

from prepkit.errors import RecordError
from prepkit.recipes.chat.messages import REASONING_KEYS, Chat, Message, half_a_pair, is_answer

# What a template gets when it reads the clock. Today's date would give each day other parts.
TEMPLATE_DATE = datetime(2025, 1, 1)


class TemplateError(RecordError):
    """A template cannot serve a chat. The message goes on from "the chat template"."""


def _with_reasoning(message: Message) -> Message:
    """transformers offers the reasoning under both of the names that templates read."""
    for key in REASONING_KEYS:
        if key in message:
            return {"thinking": message[key]} | message | {"reasoning_content": message[key]}
    return message


def compile_template(source: str) -> Any:
    # Its public renderer has no way to stop the clock. It caches what it compiles.
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template(source)


class Sandbox:
    def __init__(self, source: str, variables: dict[str, Any]) -> None:
        self._template = compile_template(source)
        self._variables = {"documents": None, "strftime_now": TEMPLATE_DATE.strftime} | variables

    def render(self, chat: Chat, generation_prompt: bool = False) -> str:
        try:
            text: str = self._template.render(
                self._variables,
                messages=list(map(_with_reasoning, chat.messages)),
                tools=chat.tools,
                add_generation_prompt=generation_prompt,
            )
            text.encode()
        except UnicodeEncodeError as error:
            raise half_a_pair(error) from None
        except Exception as error:
            raise TemplateError(f"raises an error ({str(error).rstrip('.')[:200]})") from None
        return text


TOOL_LIST = -1  # as the owner of a text

# ASCII, because a template may write a text as JSON, or as Python's repr.
_MARK = re.compile(r"~pk(\d+[ab])~")
_THINK_TAG = re.compile("(</?think>)")
_TOKEN_START = re.compile(r"[<\[]")
# Templates sort keys and branch on words such as "string". These cannot hide a special token.
_HARMLESS = re.compile(r"[\w .,-]*")

Kind = Literal["text", "call", "reasoning", "detail"]  # a template may leave out the last two


class Place(NamedTuple):
    start: int
    stop: int
    owner: int  # the message's index


class Marked(NamedTuple):
    text: str
    places: list[Place]  # where each text first shows, in order
    written: list[tuple[int, int]]  # all that came from the record, repeats too
    omitted_reasoning: set[int]  # the messages whose reasoning is left out


class _Marker:
    def __init__(self) -> None:
        self.texts: list[tuple[int, Kind]] = []
        self.owner = TOOL_LIST

    def wrap(self, text: str, kind: Kind, *, even_blank: bool = False) -> str:
        """The marks go inside the white space, which templates trim."""
        core, number = text.strip(), len(self.texts)
        if not (core or even_blank):
            return text
        self.texts.append((self.owner, kind))
        start = len(text) - len(text.lstrip())
        return f"{text[:start]}~pk{number}a~{core}~pk{number}b~{text[start + len(core) :]}"

    def data(self, value: Any, kind: Kind) -> Any:
        if isinstance(value, str):
            is_harmless = kind == "detail" and _HARMLESS.fullmatch(value)
            return value if is_harmless else self.wrap(value, kind)
        if isinstance(value, dict):
            return {self.data(key, "detail"): self.data(item, kind) for key, item in value.items()}
        return [self.data(item, kind) for item in value] if isinstance(value, list) else value

    def _answer(self, text: str, even_blank: bool) -> str:
        """Templates cut an answer at its think tags, so the marks stay clear of them."""
        thought, tag, reply = text.rpartition("</think>")
        pieces = _THINK_TAG.split(thought)
        pieces[::2] = [self.wrap(piece, "reasoning") for piece in pieces[::2]]
        return "".join(pieces) + tag + self.wrap(reply, "text", even_blank=even_blank)

    def _text(self, text: str, message: Message) -> str:
        if not is_answer(message):
            return self.wrap(text, "text")
        # Even a blank answer needs a place, as its end token is trained.
        return self._answer(text, "tool_calls" not in message)

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = {key: self.data(value, "call") for key, value in call["function"].items()}
        return {key: self._name(value) for key, value in call.items()} | {"function": function}

    def _name(self, value: Any) -> Any:
        """Templates look ids up, so one is marked only if it could hold a special token."""
        is_suspect = isinstance(value, str) and _TOKEN_START.search(value)
        return self.wrap(value, "detail") if is_suspect else value

    def _field(self, key: str, value: Any, message: Message) -> Any:
        if key == "content" and isinstance(value, str):
            return self._text(value, message)
        if key == "content":
            return [part | {"text": self._text(part["text"], message)} for part in value]
        if key == "tool_calls":
            return list(map(self._call, value))
        if key in ("role", "tool_call_id"):
            return self._name(value)
        reasoning = next((name for name in REASONING_KEYS if name in message), None)
        return self.data(value, "reasoning" if key == reasoning else "detail")

    def chat(self, chat: Chat) -> Chat:
        tools, messages = self.data(chat.tools, "detail"), []
        for index, message in enumerate(chat.messages):
            self.owner = index
            messages.append({key: self._field(key, v, message) for key, v in message.items()})
        return chat._replace(messages=messages, tools=tools)


def _left_out(chat: Chat, owner: int, kind: Kind) -> TemplateError:
    what = "the tool calls of " if kind == "call" else ""
    return TemplateError(f"leaves out {what}message {owner + 1} ({chat.messages[owner]['role']})")


def render_marked(sandbox: Sandbox, chat: Chat, generation_prompt: bool = False) -> Marked:
    """Raises TemplateError unless all that the chat says is found in the rendered text."""
    marker = _Marker()
    text = sandbox.render(chat, generation_prompt)
    pieces = _MARK.split(sandbox.render(marker.chat(chat), generation_prompt))
    if "".join(pieces[::2]) != text:
        raise TemplateError("rewrites the messages, so that they cannot be found for certain")
    firsts: dict[int, Place] = {}
    written, position, opened, start = [], 0, "", 0
    for before, mark in zip(pieces[::2], pieces[1::2], strict=False):
        position += len(before)
        if mark[-1] == "a":
            opened, start = mark[:-1], position
        elif mark[:-1] == opened:
            written.append((start, position))
            firsts.setdefault(int(opened), Place(start, position, marker.texts[int(opened)][0]))
    missing = [found for number, found in enumerate(marker.texts) if number not in firsts]
    for owner, kind in missing:
        if kind in ("text", "call"):
            raise _left_out(chat, owner, kind)
    omitted = {owner for owner, kind in missing if kind == "reasoning"}
    return Marked(text, list(firsts.values()), written, omitted)
