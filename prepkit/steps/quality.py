"""--quality: Gopher's and FineWeb's rules. The measures are stored, so limits may change freely."""

from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np

from prepkit.declarations import Option
from prepkit.errors import InputError, blaming, unknown
from prepkit.kernels.columns import Array
from prepkit.kernels.quality import measure_quality
from prepkit.steps.base import Condition, Measure, MeasureBatch, Options, StepReport
from prepkit.steps.clean import C4, cleanings_in
from prepkit.steps.context import StepContext
from prepkit.steps.quality_rules import (
    ENGLISH_RULES,
    ENGLISH_STOP_WORDS,
    FAMILIES,
    FINEWEB,
    FINEWEB2,
    GOPHER,
    QualityRule,
    families_in,
    thresholds_in,
)
from prepkit.store.column_files import Notes
from prepkit.store.manifest import SplitInfo

_MANY_FOREIGN = 0.1  # the fraction of records in other languages that earns a warning
# English has a stop word in every ten words or so, and other text has next to none.
_MIN_STOP_WORD_SHARE = 0.02
_MIN_CHARACTERS_TO_TELL = 200


class Quality(Measure, frozen=True, kw_only=True, tag="quality"):
    """Drops the documents that break Gopher's or FineWeb's rules for English."""

    version: ClassVar = 2
    options: ClassVar = (
        Option(
            "quality",
            list[str],
            "Rules for web text: gopher, fineweb or gopher,fineweb for English, or fineweb2 for "
            "any language.",
        ),
        Option(
            "thresholds",
            list[str],
            "Other limits for those rules, such as min_words=30. In a job file, a table.",
            takes_table=True,
        ),
    )
    rules: ClassVar = {rule.reason: rule.family for rule in ENGLISH_RULES}
    thresholds: ClassVar = ("limits",)
    public: ClassVar = tuple(dict.fromkeys(rule.column for rule in ENGLISH_RULES))
    is_costly: ClassVar = True

    families: tuple[str, ...]
    limits: dict[str, float]

    @classmethod
    def check(cls, options: Options) -> None:
        if "thresholds" in options and "quality" not in options:
            raise InputError("--thresholds goes with --quality.")
        families = families_in(options)
        for name in families:
            if name not in FAMILIES:
                raise unknown("--quality", name, FAMILIES)
        if FINEWEB2 in families and len(families) > 1:
            raise InputError("--quality fineweb2 has the other rules in it, so give it alone.")
        with blaming("thresholds"):
            thresholds_in(options)

    @classmethod
    def _for_families(
        cls, families: tuple[str, ...], options: Options, context: StepContext
    ) -> Self | None:
        if not families:
            return None
        context.require_text("quality")
        user_limits = thresholds_in(options)
        rules = (rule for rule in ENGLISH_RULES if rule.family in families)
        limits = {rule.name: user_limits.get(rule.name, rule.limit) for rule in rules}
        return cls(families=families, limits=limits)

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        # With --clean c4, FineWeb's rules are left to QualityOfCleaned.
        applied_here = (GOPHER,) if C4 in cleanings_in(options) else (GOPHER, FINEWEB)
        families = tuple(name for name in families_in(options) if name in applied_here)
        return cls._for_families(families, options, context)

    @property
    def _rules(self) -> list[QualityRule]:
        return [rule for rule in ENGLISH_RULES if rule.family in self.families]

    @property
    def _foreign_column(self) -> str:
        return f"is foreign to {self.tag()}"

    @property
    def columns(self) -> np.dtype[Any]:
        names = dict.fromkeys(rule.column for rule in self._rules)
        return np.dtype([*((name, "<f8") for name in names), (self._foreign_column, "?")])

    def measure(self, batch: MeasureBatch) -> Array:
        texts = batch.texts
        measures = measure_quality(texts, ENGLISH_STOP_WORDS, with_ngrams=GOPHER in self.families)
        columns = np.empty(len(texts), self.columns)
        for rule in self._rules:
            columns[rule.column] = measures[rule.measure]
        is_long = np.array(list(map(len, texts))) >= _MIN_CHARACTERS_TO_TELL
        columns[self._foreign_column] = is_long & (
            measures["stop_word_share"] < _MIN_STOP_WORD_SHARE
        )
        return columns

    def conditions(self, columns: Array, notes: Notes) -> Iterator[Condition]:
        for rule in self._rules:
            values = columns[rule.column]
            limit = self.limits[rule.name]
            because = f"{rule.measures}, and {rule.name} is {limit:g}"
            yield Condition(rule.reason, rule.fails(values, limit), because, values)

    def findings(self, columns: Array, notes: Notes, reached: Array) -> tuple[int, int]:
        foreign = np.count_nonzero(columns[self._foreign_column] & reached)
        return int(foreign), int(np.count_nonzero(reached))

    def report(self, findings: list[tuple[int, int]], splits: dict[str, SplitInfo]) -> StepReport:
        foreign = sum(count for count, _ in findings)
        judged = sum(count for _, count in findings)
        cause = (
            f"--quality {','.join(self.families)} is made for English prose, and {foreign:,} of "
            f"{judged:,} records seem to be other text"
        )
        if 2 * foreign > judged:
            raise InputError(
                f"{cause}, which it would drop whatever its quality. Give --quality fineweb2, "
                "which judges each language by its own settings, or choose the English records "
                "with --language en."
            )
        if foreign > _MANY_FOREIGN * judged:
            return StepReport(warnings=(f"{cause}. To keep those, give --quality fineweb2",))
        return StepReport()


class QualityOfCleaned(Quality, frozen=True, kw_only=True, tag="cleaned_quality"):
    """FineWeb's own rules judge the lines that C4's have left, and Gopher's the text before."""

    options: ClassVar = ()  # type: ignore[assignment]
    rules: ClassVar = {}

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        if C4 in cleanings_in(options) and FINEWEB in families_in(options):
            return cls._for_families((FINEWEB,), options, context)
        return None
