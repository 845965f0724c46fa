"""--quality: Gopher's and FineWeb's rules. Every measure is stored, whatever its threshold."""

import re
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np

from prepkit.declarations import Option
from prepkit.errors import InputError, blaming, unknown
from prepkit.kernels.columns import Array
from prepkit.kernels.quality import FAMILIES, IS_FOREIGN, RULES, measure_quality, measures_type
from prepkit.sources.fields.lookup import split_commas
from prepkit.steps.base import Batch, Condition, Measure, Options, Report, StepContext
from prepkit.store.column_files import Notes
from prepkit.store.manifest import SplitInfo

_MANY_FOREIGN = 0.1


def _families(options: Options) -> tuple[str, ...]:
    return tuple(sorted(split_commas(options.get("quality"))))


def _limits(options: Options) -> dict[str, float]:
    families = _families(options)
    limits = {rule.name: float(rule.limit) for rule in RULES if rule.family in families}
    for entry in split_commas(options.get("thresholds")):
        name, _, value = entry.partition("=")
        name = re.sub(f"^({'|'.join(families)})_", "", name.strip().replace("-", "_"))
        if name not in limits:
            raise unknown(f"threshold of --quality {','.join(families)}:", name, limits)
        if not re.fullmatch(r"\d*\.?\d+(e[+-]?\d\d?)?", value.strip()):
            raise InputError(f"--thresholds takes NAME=NUMBER, not {name}={value}.")
        limits[name] = float(value)
    return limits


class Quality(Measure, frozen=True, kw_only=True, tag="quality"):
    options: ClassVar = (
        Option(
            "quality", list[str], "Rules for English web text: gopher, fineweb, or gopher,fineweb."
        ),
        Option(
            "thresholds",
            list[str],
            "Other limits for those rules, such as min_words=30. In a job file, a table.",
            takes_table=True,
        ),
    )
    rules: ClassVar = {rule.reason: rule.family for rule in RULES}
    thresholds: ClassVar = ("limits",)
    public: ClassVar = tuple(dict.fromkeys(rule.column for rule in RULES))
    is_costly: ClassVar = True
    megabytes_per_second: ClassVar = 3

    families: tuple[str, ...]
    limits: dict[str, float]

    @classmethod
    def check(cls, options: Options) -> None:
        if "thresholds" in options and "quality" not in options:
            raise InputError("--thresholds goes with --quality.")
        for name in _families(options):
            if name not in FAMILIES:
                raise unknown("--quality", name, FAMILIES)
        with blaming("thresholds"):
            _limits(options)

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        if "quality" not in options:
            return None
        context.require_text("quality")
        return cls(families=_families(options), limits=_limits(options))

    @property
    def columns(self) -> np.dtype[Any]:
        return measures_type(self.families)

    def measure(self, batch: Batch) -> Array:
        return measure_quality(batch.texts, self.families)

    def conditions(self, columns: Array, notes: Notes) -> Iterator[Condition]:
        for rule in RULES:
            if rule.family in self.families:
                values = columns[rule.column]
                limit = self.limits[rule.name]
                fails = values < limit if rule.name.startswith("min") else values > limit
                because = f"{rule.measures}, and {rule.name} is {limit:g}"
                yield Condition(rule.reason, fails, because, values)

    def findings(self, columns: Array, notes: Notes, reached: Array) -> int:
        return int(np.count_nonzero(columns[IS_FOREIGN] & reached))

    def report(self, findings: list[int], splits: dict[str, SplitInfo]) -> Report:
        foreign = sum(findings)
        judged = sum(info.records for info in splits.values() if not info.held_out)
        cause = f"--quality is made for English prose, and {foreign:,} of {judged:,} records seem"
        if 2 * foreign > judged:
            raise InputError(
                f"{cause} to be other text, which it would drop whatever its quality. Leave "
                "--quality out, or choose the English records with --language en or --where."
            )
        if foreign > _MANY_FOREIGN * judged:
            remedy = "To keep those, make a dataset of them, by --language or --where"
            return Report(warnings=(f"{cause} to be other text. {remedy}",))
        return Report()
