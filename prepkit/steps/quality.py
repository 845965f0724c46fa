"""--quality: Gopher's, FineWeb's and FineWeb-2's rules. Every measure is stored, with no limit."""

import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, Self

import msgspec
import numpy as np

from prepkit.declarations import Option
from prepkit.errors import InputError, NotReadyError, blaming, unknown
from prepkit.kernels.columns import Array
from prepkit.kernels.quality import measure_quality
from prepkit.sources.fields.lookup import split_commas
from prepkit.steps.base import Batch, Condition, Measure, Options, Report, StepContext
from prepkit.steps.clean import C4, cleanings_in
from prepkit.steps.language import (
    LANGUAGE,
    LANGUAGE_SCORE,
    LANGUAGE_TYPE,
    NO_LANGUAGE,
    judged_text,
)
from prepkit.steps.quality_rules import (
    ENGLISH_RULES,
    ENGLISH_STOP_WORDS,
    FAMILIES,
    FINEWEB,
    FINEWEB2,
    GOPHER,
    MIN_LANGUAGE_SCORE,
    RULES,
    LanguageSettings,
    Rule,
    carried_settings,
    read_settings,
)
from prepkit.store.column_files import Notes
from prepkit.store.commit import read_json
from prepkit.store.digest import digest
from prepkit.store.manifest import SplitInfo

NO_SETTINGS = "fineweb2_no_settings"
_MANY_FOREIGN = 0.1
# English has a stop word in every ten words or so, and other text has next to none.
_MIN_STOP_WORD_SHARE = 0.02
_MIN_CHARACTERS_TO_TELL = 200
_ENGLISH = "eng_Latn"
_SETTINGS_NAME = "name of settings"
# Their stop words are not parted by spaces from what they follow.
# FineWeb-2's limits for these languages were set with a compound such as Ziel-Unit as one word.
_JOINING_HYPHENS = (
    *("cat", "dan", "deu", "fin", "hun", "kir", "ltz", "nld"),
    *("nno", "nob", "ron", "spa", "srp", "swe", "tat"),
)
_UNSPACED_SCRIPTS = ("Hani", "Jpan", "Hang", "Thai", "Laoo", "Khmr", "Mymr", "Tibt")


def _families(options: Options) -> tuple[str, ...]:
    return tuple(sorted(split_commas(options.get("quality"))))


def _thresholds(options: Options) -> dict[str, float]:
    families = _families(options)
    known = [rule.name for rule in RULES if rule.family in families]
    limits = {}
    for entry in split_commas(options.get("thresholds")):
        name, _, value = entry.partition("=")
        name = re.sub(f"^({'|'.join(families)})_", "", name.strip().replace("-", "_"))
        if name not in known:
            raise unknown(f"threshold of --quality {','.join(families)}:", name, known)
        if not re.fullmatch(r"\d*\.?\d+(e[+-]?\d\d?)?", value.strip()):
            raise InputError(f"--thresholds takes NAME=NUMBER, not {name}={value}.")
        limits[name] = float(value)
    return limits


def _fails(rule: Rule, values: Array, limits: Array | float) -> Array:
    return values < limits if rule.name.startswith("min") else values > limits


class Quality(Measure, frozen=True, kw_only=True, tag="quality"):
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
        families = _families(options)
        for name in families:
            if name not in FAMILIES:
                raise unknown("--quality", name, FAMILIES)
        if FINEWEB2 in families and len(families) > 1:
            raise InputError("--quality fineweb2 has the other rules in it, so give it alone.")
        with blaming("thresholds"):
            _thresholds(options)

    @classmethod
    def _of(cls, families: tuple[str, ...], options: Options, context: StepContext) -> Self | None:
        if not families:
            return None
        context.require_text("quality")
        given = _thresholds(options)
        rules = (rule for rule in ENGLISH_RULES if rule.family in families)
        return cls(families=families, limits={r.name: given.get(r.name, r.limit) for r in rules})

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        here = (GOPHER,) if C4 in cleanings_in(options) else (GOPHER, FINEWEB)
        return cls._of(tuple(name for name in _families(options) if name in here), options, context)

    @property
    def _rules(self) -> list[Rule]:
        return [rule for rule in ENGLISH_RULES if rule.family in self.families]

    @property
    def _is_foreign(self) -> str:
        return f"is foreign to {self.tag()}"

    @property
    def columns(self) -> np.dtype[Any]:
        names = dict.fromkeys(rule.column for rule in self._rules)
        return np.dtype([*((name, "<f8") for name in names), (self._is_foreign, "?")])

    def measure(self, batch: Batch) -> Array:
        texts = batch.texts
        measures = measure_quality(texts, ENGLISH_STOP_WORDS, with_ngrams=GOPHER in self.families)
        columns = np.empty(len(texts), self.columns)
        for rule in self._rules:
            columns[rule.column] = measures[rule.measure]
        is_long = np.array(list(map(len, texts))) >= _MIN_CHARACTERS_TO_TELL
        columns[self._is_foreign] = is_long & (measures["stop_word_share"] < _MIN_STOP_WORD_SHARE)
        return columns

    def conditions(self, columns: Array, notes: Notes) -> Iterator[Condition]:
        for rule in self._rules:
            values = columns[rule.column]
            limit = self.limits[rule.name]
            because = f"{rule.measures}, and {rule.name} is {limit:g}"
            yield Condition(rule.reason, _fails(rule, values, limit), because, values)

    def findings(self, columns: Array, notes: Notes, reached: Array) -> tuple[int, int]:
        foreign = np.count_nonzero(columns[self._is_foreign] & reached)
        return int(foreign), int(np.count_nonzero(reached))

    def report(self, findings: list[tuple[int, int]], splits: dict[str, SplitInfo]) -> Report:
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
            return Report(warnings=(f"{cause}. To keep those, give --quality fineweb2",))
        return Report()


class QualityOfCleaned(Quality, frozen=True, kw_only=True, tag="cleaned_quality"):
    """FineWeb's own rules judge the lines that C4's have left, and Gopher's the text before."""

    options: ClassVar = ()  # type: ignore[assignment]
    rules: ClassVar = {}

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        is_asked_for = C4 in cleanings_in(options) and FINEWEB in _families(options)
        return cls._of((FINEWEB,) if is_asked_for else (), options, context)


@lru_cache(maxsize=1)
def _all_settings(path: str | None) -> dict[str, LanguageSettings]:
    more = read_json(Path(path), dict[str, LanguageSettings]) if path else {}
    if more is None:
        raise NotReadyError(f"{path} is not there, or is cut short.")
    return carried_settings().settings | more


def _settings_name(code: str, text: str) -> str:
    """Return FineWeb-2's name for a language. Where it has two scripts, the text decides."""
    if code == "en":
        return _ENGLISH
    names = carried_settings().names.get(code, [code])
    if len(names) == 1:
        return names[0]
    letters = "".join(filter(str.isalpha, judged_text(text)))
    is_latin = 2 * sum(letter < "\u0250" for letter in letters) > len(letters)
    return next(name for name in names if name.endswith("_Latn") == is_latin)


class FineWeb2(Measure, frozen=True, kw_only=True, tag=FINEWEB2):
    options: ClassVar = (
        Option(
            "language_settings",
            list[str],
            "Files or folders of FineWeb-2's own settings, for languages that prepkit lacks.",
            is_path=True,
            takes_many=True,
        ),
    )
    _RULES: ClassVar = [rule for rule in RULES if rule.family == FINEWEB2]
    rules: ClassVar = {NO_SETTINGS: FINEWEB2} | {rule.reason: FINEWEB2 for rule in _RULES}
    thresholds: ClassVar = ("limits",)
    not_in_key: ClassVar = ("settings_path",)
    public: ClassVar = tuple(dict.fromkeys(r.column for r in _RULES if r != MIN_LANGUAGE_SCORE))
    is_costly: ClassVar = True

    limits: dict[str, float]  # for every language, in place of its own
    settings_digest: str
    settings_path: str | None

    @classmethod
    def check(cls, options: Options) -> None:
        if "language_settings" in options and FINEWEB2 not in _families(options):
            raise InputError("--language-settings goes with --quality fineweb2.")

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        if FINEWEB2 not in _families(options):
            return None
        more: dict[str, LanguageSettings] = {}
        for place in split_commas(options.get("language_settings")):
            more |= read_settings(Path(place).expanduser())
        name = digest(carried_settings(), more)[:32]
        path = context.data.save_dir.pinned / f"{name}.json"
        if more:
            context.pinned_files[path] = msgspec.json.encode(more)
        return cls(
            limits=_thresholds(options),
            settings_digest=name,
            settings_path=str(path) if more else None,
        )

    @property
    def reads(self) -> tuple[str, ...]:
        return LANGUAGE, LANGUAGE_SCORE

    @property
    def columns(self) -> np.dtype[Any]:
        numbers = ((name, "<f8") for name in (*self.public, MIN_LANGUAGE_SCORE.column))
        return np.dtype([*numbers, (_SETTINGS_NAME, LANGUAGE_TYPE), ("has GlotLID's score", "?")])

    def _measures(self, name: str, texts: list[str]) -> Array:
        settings = _all_settings(self.settings_path).get(name)
        stop_words = settings.stopwords if settings else ENGLISH_STOP_WORDS
        is_unspaced = name.endswith(_UNSPACED_SCRIPTS)
        measures = measure_quality(
            texts,
            stop_words,
            with_ngrams=True,
            splits_unspaced=is_unspaced,
            joins_hyphens=name.partition("_")[0] in _JOINING_HYPHENS,
        )
        if is_unspaced:
            measures["stop_words"] = [sum(word in text for word in stop_words) for text in texts]
        return measures

    def measure(self, batch: Batch) -> Array:
        codes = [code.decode() for code in batch.columns[LANGUAGE][0].tolist()]
        names = np.array(list(map(_settings_name, codes, batch.texts)))
        columns = np.zeros(len(batch), self.columns)
        columns[_SETTINGS_NAME] = names
        columns[MIN_LANGUAGE_SCORE.column] = batch.columns[LANGUAGE_SCORE][0]
        columns["has GlotLID's score"] = names == codes
        for name in np.unique(names).tolist():
            rows = np.flatnonzero(names == name)
            measures = self._measures(name, [batch.texts[row] for row in rows.tolist()])
            for column in self.public:
                columns[column][rows] = measures[column.removeprefix(f"{FINEWEB2}_")]
        return columns

    def conditions(self, columns: Array, notes: Notes) -> Iterator[Condition]:
        settings = _all_settings(self.settings_path)
        distinct, name_of_row = np.unique(columns[_SETTINGS_NAME], return_inverse=True)
        names = [name.decode() for name in distinct.tolist()]

        def saying(texts: list[str]) -> Any:
            return lambda rows: [texts[number] for number in name_of_row[rows].tolist()]

        has_none = np.array([name not in settings and name != _ENGLISH for name in names], bool)
        causes = [
            "it is in no language"
            if name.startswith(NO_LANGUAGE)
            else f"there are no settings for {name}: see --language-settings"
            for name in names
        ]
        yield Condition(NO_SETTINGS, has_none[name_of_row], saying(causes))
        defaults = [settings[name].limits() if name in settings else {} for name in names]
        limits_by_language = [default | self.limits for default in defaults]  # the user's win
        for rule in self._RULES:
            limits = [own.get(rule.name, rule.limit) for own in limits_by_language]
            values = columns[rule.column]
            fails = _fails(rule, values, np.array(limits)[name_of_row])
            if rule == MIN_LANGUAGE_SCORE and rule.name not in self.limits:
                fails &= columns["has GlotLID's score"]  # another model's has another scale
            causes = [
                f"{rule.measures}, and {rule.name} is {limit:g} for {name}"
                for name, limit in zip(names, limits, strict=True)
            ]
            yield Condition(rule.reason, fails, saying(causes), values)
