"""Reading an extractive answer, in the forms that datasets write it, as a span of its context."""

import json
import re
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from prepkit.errors import RecordError
from prepkit.sources.fields.lookup import is_null, strings_in


class AnswerSpan(NamedTuple):
    """The characters of a context that answer a question."""

    start: int
    stop: int
    is_guess: bool  # no start was given, and its text is in the context more than once


Answers = tuple[AnswerSpan | None, list[str]]  # the first one's span, and the texts of all


def _first(value: Any) -> Any:
    """Return a list's first item, if it has one, and any other value as it is."""
    if isinstance(value, list):
        return value[0] if value else None
    return value


def _occurrences(text: str, context: str) -> list[int]:
    """Return a text's first two starts: as whole words if it stands so, else inside words."""
    before = r"(?<!\w)" if text[:1].isalnum() else ""
    after = r"(?!\w)" if text[-1:].isalnum() else ""
    for pattern in (before + re.escape(text) + after, before + re.escape(text), re.escape(text)):
        if starts := [match.start() for match in islice(re.finditer(pattern, context), 2)]:
            return starts
    return []


def _first_answer(answers: Any, start: Any, context: str) -> AnswerSpan | None:
    text = _first(answers)
    if isinstance(text, dict):
        if "text" not in text:
            raise RecordError("its answer has no 'text'")
        start = _first(text.get("answer_start"))
        text = _first(text["text"])
    if is_null(text) or text == "":
        return None
    if not isinstance(text, str):
        raise RecordError(f"its answer is a {type(text).__name__}, not text")

    has_start = not is_null(start) and start != ""
    if has_start:
        digits = str(start).removesuffix(".0")  # as pandas writes a column that has gaps
        starts = [int(digits)] if digits.isdecimal() else []
    else:
        starts = _occurrences(text, context)
    if not starts or text.isspace() or not context.startswith(text, starts[0]):
        where = f"at character {start} of" if has_start else "in"
        raise RecordError(f"its answer {text!r} is not {where} the context")
    leading_spaces = len(text) - len(text.lstrip())
    return AnswerSpan(starts[0] + leading_spaces, starts[0] + len(text.rstrip()), len(starts) > 1)


def _all_texts(answers: Any) -> list[str]:
    texts: list[str] = []
    for answer in answers if isinstance(answers, list) else [answers]:
        texts += strings_in(answer.get("text") if isinstance(answer, dict) else answer)
    return list(dict.fromkeys(filter(None, texts)))


def _as_squad_writes(answers: Any, context: str) -> Answers | None:
    """Read SQuAD's own form quickly. Return None for any other, and for an answer that is odd."""
    try:
        texts = answers["text"]
        if texts == []:
            return None, []
        text = texts[0]
        starts = answers["answer_start"]
        start = starts[0]
        is_plain = type(texts) is type(starts) is list and type(start) is int and start >= 0
        is_trimmed = is_plain and all(map(str.strip, texts)) and text == text.strip()
        if is_trimmed and context.startswith(text, start):
            return AnswerSpan(start, start + len(text), False), list(dict.fromkeys(texts))
    except (TypeError, LookupError):
        pass
    return None


def read_answers(answers: Any, start: Any, context: str) -> Answers:
    """Return where the first answer is, if there is one, and the distinct texts of all answers.

    `answers` may be SQuAD's object of lists, a list of objects or texts, or one text, which then
    begins at `start`. It raises RecordError if the answer is not where the record says.
    """
    if quickly_read := _as_squad_writes(answers, context):
        return quickly_read
    if isinstance(answers, str) and answers.startswith(("{", "[")) and answers not in context:
        with suppress(ValueError, RecursionError):  # JSON in a CSV cell
            answers = json.loads(answers)
    return _first_answer(answers, start, context), _all_texts(answers)
