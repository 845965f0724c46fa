"""How a record says which of its choices is right: by an index, a letter or the choice's text."""

from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

from prepkit.errors import InputError, RecordError
from prepkit.recipes.labels import label_key

_MIN_ANSWERS = 10
_MAX_CHANCE = 0.05  # that answers which count from 0 show no 0


def index_of_answer(answer: object, choices: list[str], marks: Sequence[Any]) -> int:
    """Return the right choice's index. `marks` are what the data calls the choices, if it says."""
    key = label_key(answer)
    keys = [label_key(mark) for mark in marks[: len(choices)]]
    if key in keys:
        return keys.index(key)
    letters = ascii_uppercase[: len(choices)]
    is_numbered = any(mark and mark.isdecimal() for mark in keys)
    indices = {index for index in range(len(choices)) if key == str(index) and not is_numbered}
    if isinstance(answer, str):
        capital = answer.strip().upper()
        indices |= {index for index, letter in enumerate(letters) if letter == capital}
        if answer in choices:
            indices.add(choices.index(answer))
    if len(indices) > 1:
        raise RecordError(
            f"its answer {answer!r} is one choice's place and another's text. Give it as a "
            "number that is no text, with --map for instance"
        )
    if not indices:
        first, last = (keys[0], keys[-1]) if is_numbered else (0, len(choices) - 1)
        raise RecordError(
            f"its answer {answer!r} is not from {first} to {last}, from A to {letters[-1]}, or "
            "one of its choices"
        )
    return indices.pop()


def require_known_numbering(answers: list[tuple[object, list[str]]]) -> None:
    """Raise InputError if a sample of answers, each with its choices, may count from 1."""
    numbered = []
    for answer, choices in answers:
        key = label_key(answer)
        if key and key.isdecimal() and answer not in choices:
            numbered.append((key, len(choices)))
    if not numbered or any(key == "0" for key, _ in numbered):
        return
    count = max(count for _, count in numbered)
    chance_of_no_zero = (1 - 1 / count) ** len(numbered)
    is_unlikely = len(numbered) >= _MIN_ANSWERS and chance_of_no_zero < _MAX_CHANCE
    has_last = any(key == str(count) for key, count in numbered)
    if is_unlikely or has_last:
        from_one = ",".join(map(str, range(1, count + 1)))
        from_zero = ",".join(map(str, range(count)))
        raise InputError(
            f"None of the first {len(numbered)} answers is 0, so they may count from 1. If they "
            f"do, give --labels {from_one}; if they count from 0, --labels {from_zero}."
        )
