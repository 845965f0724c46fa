"""Made-up records with a task's real columns. Everything made from them is marked synthetic."""

import random
from collections.abc import Iterator

from prepkit.sources.records import Fields, Origin, Record, Synthetic

_SYLLABLES = [onset + vowel for onset in "bdfklmnprstv" for vowel in "aeiou"]


class _Random:
    """Draws from `random()` alone, the one method that Python keeps the same across versions."""

    def __init__(self, seed: str) -> None:
        self.fraction = random.Random(seed).random

    def below(self, stop: int) -> int:
        """Return a whole number from 0 up to, but not including, `stop`."""
        return int(self.fraction() * stop)

    def words(self, least: int, most: int) -> str:
        """Return a text of between so many made-up words."""

        def word() -> str:
            return "".join(_SYLLABLES[self.below(len(_SYLLABLES))] for _ in range(2))

        return " ".join(word() for _ in range(least + self.below(most - least + 1)))


def _texts(spec: Synthetic, draw: _Random, _: int) -> Fields:
    max_words = 30 if spec.label_column else 120
    fields: Fields = {column: draw.words(5, max_words) for column in spec.text_columns}
    if spec.label_column:
        # A score goes from 0 to 5, in steps of 0.2.
        label = draw.below(spec.classes) if spec.classes else draw.below(26) / 5
        fields[spec.label_column] = label if spec.labelled else -1
    return fields


def _extractive(spec: Synthetic, draw: _Random, index: int) -> Fields:
    before = draw.words(10, 200) + " "
    answer = draw.words(1, 3)
    answers: Fields = {"text": [answer], "answer_start": [len(before)]}
    return {
        "id": f"synthetic-{spec.seed}-{index}",
        "question": draw.words(4, 12) + "?",
        "context": f"{before}{answer} {draw.words(10, 200)}",
        "answers": answers if draw.below(3) else {"text": [], "answer_start": []},
    }


def _choices(spec: Synthetic, draw: _Random, _: int) -> Fields:
    return {
        "question": draw.words(6, 40) + "?",
        "subject": "synthetic",
        "choices": [draw.words(1, 6) for _ in range(spec.classes)],
        "answer": draw.below(spec.classes),
    }


def read_synthetic(spec: Synthetic) -> Iterator[Record]:
    make = {"texts": _texts, "extractive": _extractive, "choices": _choices}[spec.shape]
    draw = _Random(spec.seed)
    origin = Origin(f"synthetic {spec.seed}", "row")
    return (Record(make(spec, draw, index), origin, index + 1) for index in range(spec.rows))
