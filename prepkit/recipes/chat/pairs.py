"""Turns of a chat or of plain text, and where the prompt that two of them share ends."""

import re
from os.path import commonprefix
from typing import NamedTuple

from prepkit.recipes.chat.messages import (
    Message,
    content_text,
    is_answer,
    text_message,
)

_LAST_WORD = re.compile(r"(?<!\S)\S*\Z")

Turns = str | list[Message]  # plain text, which no template touches, or messages


class Pair(NamedTuple):
    prompt: Turns
    chosen: Turns
    rejected: Turns


def as_messages(turns: Turns, role: str) -> list[Message]:
    return [text_message(role, turns)] if isinstance(turns, str) else turns


def as_text(turns: Turns) -> str:
    return turns if isinstance(turns, str) else "\n".join(map(content_text, turns))


def split_texts(chosen: str, rejected: str) -> Pair:
    shared = commonprefix([chosen, rejected])  # noqa: RUF071
    seam = len(_LAST_WORD.sub("", shared).rstrip())  # a space goes with the word after it
    return Pair(chosen[:seam], chosen[seam:], rejected[seam:])


def split_chats(chosen: list[Message], rejected: list[Message]) -> Pair:
    last = min(len(chosen), len(rejected)) - 1
    seam = next((at for at in range(last) if chosen[at] != rejected[at]), last)
    return Pair(chosen[:seam], chosen[seam:], rejected[seam:])


def last_turn(messages: list[Message]) -> int:
    """Where the assistant's last turn starts: after the user's message that it answers."""
    answered = max((at for at, message in enumerate(messages) if is_answer(message)), default=0)
    asked = (at + 1 for at in range(answered) if messages[at]["role"] == "user")
    start = max(asked, default=0)
    return next((at for at in range(start, answered) if is_answer(messages[at])), answered)
