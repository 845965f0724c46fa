"""Steps that prepkit does not have, one of each kind. Each needs what the one before has made."""

from typing import ClassVar

import numpy as np

from prepkit.declarations import Option
from prepkit.sources.documents import Omitted
from prepkit.sources.rewritten import Rewriter
from prepkit.steps.base import Compare, Condition, Measure, Rewrite


class Splitter(Rewriter):
    def __init__(self, separator):
        self._separator = separator

    def __call__(self, fields):
        texts = filter(None, fields["text"].split(self._separator))
        return [fields | {"text": text} for text in texts] or Omitted("no_piece", "it has no text")


class Split(Rewrite, frozen=True, kw_only=True, tag="split"):
    options: ClassVar = (Option("split_at", str, "Make a document of each piece."),)

    split_at: str

    def load(self):
        return Splitter(self.split_at)


class Letters(Measure, frozen=True, kw_only=True, tag="letters"):
    options: ClassVar = (Option("min_letters", int, "Drop a shorter document."),)
    rules: ClassVar = {"few_letters": "few_letters"}
    thresholds: ClassVar = ("min_letters",)
    public: ClassVar = ("letters",)

    min_letters: int

    @property
    def columns(self):
        return np.dtype([("letters", "<i8")])

    def measure(self, batch):
        return np.array([(len(text),) for text in batch.texts], self.columns)

    def conditions(self, columns, notes):
        yield Condition("few_letters", columns["letters"] < self.min_letters, "it is short")


class Longest(Compare, frozen=True, kw_only=True, tag="longest"):
    options: ClassVar = (Option("longest", int, "Keep only so many of the longest documents."),)
    rules: ClassVar = {"not_longest": "not_longest"}
    rounds: ClassVar = ("list", "rank")

    longest: int

    @property
    def columns(self):
        return np.dtype([("is_long", "?")])

    @property
    def reads(self):
        return ("letters",)

    def compare(self, round_name, group):
        lengths = np.dtype([("letters", "<i8")])
        if round_name == "list":
            with group.publish("lengths", lengths) as writer:
                for slice_ in group.slices():
                    for _, columns in slice_.selected("letters"):
                        writer.write(columns["letters"].copy().view(lengths))
            return
        listed = [group.published("lengths", n).read()["letters"] for n in range(group.count)]
        shortest = np.sort(np.concatenate(listed))[-self.longest]
        for slice_ in group.slices():
            batches = list(slice_.selected("letters"))
            rows = np.array([row for rows, _ in batches for row in rows], int)
            is_long = [(n >= shortest,) for _, columns in batches for n in columns["letters"]]
            slice_.write(rows, np.array(is_long, self.columns), {})

    def conditions(self, columns, notes):
        yield Condition("not_longest", ~columns["is_long"], "others are longer")
