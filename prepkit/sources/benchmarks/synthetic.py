"""Made-up records with a task's real columns. Everything made from them is marked synthetic."""

import random
from collections.abc import Iterator

from prepkit.sources.records import Fields, Origin, Record, Synthetic

_SYLLABLES = [onset + vowel for onset in "bdfklmnprstv" for vowel in "aeiou"]


class _Draw:
    """Draws from `random()` alone, the one method that Python keeps the same across versions."""

    def __init__(self, seed: str) -> None:
        self.fraction = random.Random(seed).random

    def below(self, stop: int) -> int:
        return int(self.fraction() * stop)

    def words(self, least: int, most: int) -> str:
        def word() -> str:
            return "".join(_SYLLABLES[self.below(len(_SYLLABLES))] for _ in range(2))

        return " ".join(word() for _ in range(least + self.below(most - least + 1)))


def _texts(spec: Synthetic, draw: _Draw, _: int) -> Fields:
    most = 30 if spec.label_column else 120
    fields: Fields = {column: draw.words(5, most) for column in spec.text_columns}
    if spec.label_column:
        label = draw.below(spec.classes) if spec.classes else draw.below(26) / 5
        fields[spec.label_column] = label if spec.labelled else -1
    return fields


def _extractive(spec: Synthetic, draw: _Draw, index: int) -> Fields:
    before, answer = draw.words(10, 200) + " ", draw.words(1, 3)
    answers: Fields = {"text": [answer], "answer_start": [len(before)]}
    return {
        "id": f"synthetic-{spec.seed}-{index}",
        "question": draw.words(4, 12) + "?",
        "context": f"{before}{answer} {draw.words(10, 200)}",
        "answers": answers if draw.below(3) else {"text": [], "answer_start": []},
    }


def _choices(spec: Synthetic, draw: _Draw, _: int) -> Fields:
    return {
        "question": draw.words(6, 40) + "?",
        "subject": "synthetic",
        "choices": [draw.words(1, 6) for _ in range(spec.classes)],
        "answer": draw.below(spec.classes),
    }


def read_synthetic(spec: Synthetic) -> Iterator[Record]:
    make = {"texts": _texts, "extractive": _extractive, "choices": _choices}[spec.shape]
    draw, origin = _Draw(spec.seed), Origin(f"synthetic {spec.seed}", "row")
    return (Record(make(spec, draw, index), origin, index + 1) for index in range(spec.rows))
