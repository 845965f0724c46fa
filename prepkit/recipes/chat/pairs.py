"""Preference pairs, and where the prompt that two whole chats or texts share ends."""

import re
from os.path import commonprefix
from typing import NamedTuple

from prepkit.recipes.chat.messages import Message, Turns

_LAST_WORD = re.compile(r"(?<!\S)\S*\Z")


class PreferencePair(NamedTuple):
    """A prompt, and the two completions that follow it."""

    prompt: Turns
    chosen: Turns
    rejected: Turns


def split_texts(chosen: str, rejected: str) -> PreferencePair:
    """Take the whole words that two texts start with for their prompt."""
    shared = commonprefix([chosen, rejected])  # noqa: RUF071
    prompt = _LAST_WORD.sub("", shared).rstrip()  # a space goes with the word after it
    return PreferencePair(prompt, chosen[len(prompt) :], rejected[len(prompt) :])


def split_chats(chosen: list[Message], rejected: list[Message]) -> PreferencePair:
    """Take the messages that two chats start with for their prompt. Each keeps at least one."""
    longest_prompt = min(len(chosen), len(rejected)) - 1
    length = 0
    while length < longest_prompt and chosen[length] == rejected[length]:
        length += 1
    return PreferencePair(chosen[:length], chosen[length:], rejected[length:])
