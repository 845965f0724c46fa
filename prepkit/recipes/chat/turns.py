"""Where the assistant's turns start and end, with no help from generation tags.

A turn is what the model would write: from the end of the generation prompt through its end token.
A template's headers and end tokens are learned from a few probes. In a real chat they are then
looked for only in the template's own text, between one message's marks and the next one's.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby
from os.path import commonprefix
from typing import NamedTuple

from prepkit.recipes.chat import probes
from prepkit.recipes.chat.marks import TOOL_LIST, MessageSpan, RenderedChat, TemplateError
from prepkit.recipes.chat.messages import SYSTEM_ROLES, Message, is_answer
from prepkit.recipes.chat.probes import ANSWER, CALL, RESULT, USER
from prepkit.tokenize.literals import Span, any_of

# Tags are told by their shape, as the tokenizer may not have a template's tokens.
TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s\"']+\]")
_TAG_WORD_OR_CHARACTER = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)

TurnSpans = dict[int, Span]  # the characters of each of the assistant's turns, by message index
_RenderProbe = Callable[[list[Message], bool], RenderedChat]  # with a generation prompt or not


class _TurnOpening(NamedTuple):
    """What a template writes before an answer."""

    header: str  # what every turn starts with
    generation_prompt: str  # the header, and perhaps more, such as a think tag


def _common_start(*texts: str) -> str:
    """Return the whole tags and words that texts start with: <think> and </think> share nothing."""
    return "".join(commonprefix(list(map(_TAG_WORD_OR_CHARACTER.findall, texts))))  # noqa: RUF071


def _message_spans(rendered: RenderedChat) -> list[MessageSpan]:
    """Return a span for each message, from the start of its first text to the end of its last."""
    merged = []
    for index, group in groupby(rendered.first_spans, lambda span: span.message_index):
        spans = list(group)
        merged.append(MessageSpan(spans[0].start, spans[-1].stop, index))
    return merged


def _text_after(rendered: RenderedChat, message_index: int) -> str:
    """Return the template's own text between a message of a probe and the next one."""
    spans = rendered.first_spans
    start = max(span.stop for span in spans if span.message_index == message_index)
    stop = next((span.start for span in spans if span.start >= start), None)
    return rendered.text[start:stop].rpartition(probes.CALL_ID)[2]  # a call's id has no marks


def _learn_opening(render: _RenderProbe, prompt: list[Message]) -> _TurnOpening:
    """Find what a template writes before the answer to a probe's prompt."""

    def after_prompt(*later: Message, generation_prompt: bool = False) -> str:
        return _text_after(render([*prompt, *later], generation_prompt), len(prompt) - 1)

    unanswered = after_prompt()
    generation_prompt = after_prompt(generation_prompt=True)
    before_answer = _common_start(after_prompt(ANSWER), after_prompt(ANSWER, USER, ANSWER))
    # All of these start with what ends the prompt's last message, which is no part of a header.
    start = len(_common_start(unanswered, before_answer))
    has_generation_prompt = _common_start(generation_prompt, before_answer)[start:].strip()
    if not has_generation_prompt:
        generation_prompt = before_answer.rstrip(" ")
        if not generation_prompt[start:].strip():
            start = 0
    header = _common_start(generation_prompt, before_answer)
    for other_answer in (*probes.ANSWERS_WITH_REASONING, CALL):
        with suppress(TemplateError):
            shorter = _common_start(header, after_prompt(other_answer))
            if shorter[start:].strip():
                header = shorter
    return _TurnOpening(header[start:], generation_prompt[start:])


def _through_end_token(text: str, eos: str) -> str:
    """Return a text as far as its EOS, or else as far as its last tag, or else all of it."""
    if eos and eos in text:
        text = text[: text.index(eos) + len(eos)]
    elif tags := list(TAG.finditer(text)):
        text = text[: tags[-1].end()]
    return text.strip()


def _require_order(spans: list[MessageSpan], messages: list[Message]) -> None:
    # Templates move the system message and the tool list about, and that does no harm.
    order = [
        index
        for _, _, index in spans
        if index != TOOL_LIST and messages[index]["role"] not in SYSTEM_ROLES
    ]
    if order != sorted(set(order)):
        raise TemplateError("mixes the messages up, so that they cannot be found for certain")


class TurnFinder:
    """Finds the assistant's turns in what one template has rendered.

    Making one raises TemplateError if the template cannot serve even a plain chat.
    """

    def __init__(self, render: _RenderProbe, eos: str) -> None:
        def after_message(index: int, *messages: Message) -> str:
            return _text_after(render(list(messages), False), index)

        self._opening_after_user = _learn_opening(render, [USER])
        self._opening_after_tool = self._opening_after_user
        with suppress(TemplateError):
            self._opening_after_tool = _learn_opening(render, [USER, CALL, RESULT])

        after_last_answer = after_message(1, USER, ANSWER)
        header = self._opening_after_user.header.strip()
        always_adds_generation_prompt = header and after_last_answer.strip().endswith(header)
        if always_adds_generation_prompt and (tag := TAG.search(after_last_answer)):
            after_last_answer = after_last_answer[: tag.end()]

        # After an earlier answer, the user's header follows. What ends the answer is the start
        # that this text shares with one that is known to end a message.
        after_earlier_answer = after_message(1, USER, ANSWER, USER, ANSWER)
        earlier_ending = ""
        for known_ending in (after_last_answer, after_message(0, USER), eos):
            shared = _common_start(after_earlier_answer, known_ending)
            earlier_ending = earlier_ending or _through_end_token(shared, eos)
        self._ends_every_turn = bool(earlier_ending)

        self.last_ending = _through_end_token(after_last_answer, eos)
        if not self.last_ending:
            raise TemplateError(
                "puts no end token after the last answer, so no model learns to stop"
            )
        endings = [self.last_ending, earlier_ending]
        with suppress(TemplateError):
            call_ending = _through_end_token(after_message(1, USER, CALL), eos)
            if not any_of(endings).search(call_ending):
                endings += TAG.findall(call_ending)[-1:]
        self._any_ending = any_of(endings)

    def _turn_start(self, text: str, gap: Span, *, follows_tool: bool) -> int | None:
        """Return where a turn starts, given the gap before its first text; None if no header."""
        opening = self._opening_after_tool if follows_tool else self._opening_after_user
        gap_start, gap_stop = gap
        header_start = text.find(opening.header, gap_start, gap_stop)
        if header_start < 0:
            return None
        if opening.generation_prompt == opening.header:
            return header_start + len(opening.header)
        prompted = _common_start(opening.generation_prompt, text[header_start:gap_stop])
        return header_start + len(prompted)

    def find(self, rendered: RenderedChat, messages: list[Message]) -> TurnSpans:
        """Return the characters of each of the assistant's turns, by its message's index."""
        text = rendered.text
        spans = _message_spans(rendered)
        _require_order(spans, messages)
        next_starts = [*(span.start for span in spans[1:]), len(text)]
        turns = {}
        previous_end = 0
        for span, next_start in zip(spans, next_starts, strict=False):
            index = span.message_index
            if index == TOOL_LIST or not is_answer(messages[index]):
                previous_end = span.stop
                continue
            follows_tool = index > 0 and messages[index - 1]["role"] == "tool"
            start = self._turn_start(text, (previous_end, span.start), follows_tool=follows_tool)
            if start is None:
                raise TemplateError(f"gives message {index + 1} (assistant) no header")
            ending = self._any_ending.search(text, span.stop, next_start)
            is_last = next_start >= len(text)
            needs_ending = is_last or self._ends_every_turn or "tool_calls" in messages[index]
            if needs_ending and not ending:
                raise TemplateError(f"gives message {index + 1} (assistant) no end token")
            previous_end = ending.end() if ending else span.stop
            turns[index] = start, previous_end
        return turns
