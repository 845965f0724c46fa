"""--quality fineweb2: FineWeb-2's rules, with each language's own limits and stop words."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, Self

import msgspec
import numpy as np

from prepkit.declarations import Option
from prepkit.errors import InputError, NotReadyError
from prepkit.kernels.columns import Array
from prepkit.kernels.quality import measure_quality
from prepkit.sources.fields.lookup import split_commas
from prepkit.steps.base import Condition, Measure, MeasureBatch, Options
from prepkit.steps.context import StepContext
from prepkit.steps.language import LANGUAGE, LANGUAGE_SCORE, LANGUAGE_TYPE, NO_LANGUAGE, judged_text
from prepkit.steps.quality_rules import (
    ENGLISH_STOP_WORDS,
    FINEWEB2,
    MIN_LANGUAGE_SCORE,
    RULES,
    LanguageSettings,
    bundled_settings,
    families_in,
    read_settings,
    thresholds_in,
)
from prepkit.store.column_files import Notes
from prepkit.store.commit import read_json
from prepkit.store.digest import digest

NO_SETTINGS = "fineweb2_no_settings"

_ENGLISH = "eng_Latn"
# Two columns that only this step reads.
_SETTINGS_NAME = "name of settings"
_HAS_GLOTLID_SCORE = "has GlotLID's score"
_FIRST_NON_LATIN = "\u0250"
# FineWeb-2's limits for these languages were set with a compound such as Ziel-Unit as one word.
_JOINING_HYPHENS = (
    *("cat", "dan", "deu", "fin", "hun", "kir", "ltz", "nld"),
    *("nno", "nob", "ron", "spa", "srp", "swe", "tat"),
)
# Their stop words are not parted by spaces from what they follow.
_UNSPACED_SCRIPTS = ("Hani", "Jpan", "Hang", "Thai", "Laoo", "Khmr", "Mymr", "Tibt")


@lru_cache(maxsize=1)
def _all_settings(path: str | None) -> dict[str, LanguageSettings]:
    """Return the bundled settings by language, with the user's from a pinned file over them."""
    user_settings = read_json(Path(path), dict[str, LanguageSettings]) if path else {}
    if user_settings is None:
        raise NotReadyError(f"{path} is not there, or is cut short.")
    return bundled_settings().settings | user_settings


def _settings_name(code: str, text: str) -> str:
    """Return FineWeb-2's name for a language. Where it has two scripts, the text decides."""
    if code == "en":
        return _ENGLISH
    names = bundled_settings().names.get(code, [code])
    if len(names) == 1:
        return names[0]
    letters = "".join(filter(str.isalpha, judged_text(text)))
    latin_letters = [letter for letter in letters if letter < _FIRST_NON_LATIN]
    is_latin = 2 * len(latin_letters) > len(letters)
    return next(name for name in names if name.endswith("_Latn") == is_latin)


class FineWeb2(Measure, frozen=True, kw_only=True, tag=FINEWEB2):
    """Drops the documents that break FineWeb-2's rules for their language."""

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
    public: ClassVar = tuple(
        dict.fromkeys(rule.column for rule in _RULES if rule != MIN_LANGUAGE_SCORE)
    )
    is_costly: ClassVar = True

    limits: dict[str, float]  # for every language, in place of its own
    settings_digest: str
    settings_path: str | None

    @classmethod
    def check(cls, options: Options) -> None:
        if "language_settings" in options and FINEWEB2 not in families_in(options):
            raise InputError("--language-settings goes with --quality fineweb2.")

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        if FINEWEB2 not in families_in(options):
            return None
        user_settings: dict[str, LanguageSettings] = {}
        for location in split_commas(options.get("language_settings")):
            user_settings |= read_settings(Path(location).expanduser())
        name = digest(bundled_settings(), user_settings)[:32]
        path = context.data.save_dir.pinned / f"{name}.json"
        if user_settings:
            context.pinned_files[path] = msgspec.json.encode(user_settings)
        return cls(
            limits=thresholds_in(options),
            settings_digest=name,
            settings_path=str(path) if user_settings else None,
        )

    @property
    def reads(self) -> tuple[str, ...]:
        return LANGUAGE, LANGUAGE_SCORE

    @property
    def columns(self) -> np.dtype[Any]:
        numbers = ((name, "<f8") for name in (*self.public, MIN_LANGUAGE_SCORE.column))
        return np.dtype([*numbers, (_SETTINGS_NAME, LANGUAGE_TYPE), (_HAS_GLOTLID_SCORE, "?")])

    def _measures(self, name: str, texts: list[str]) -> Array:
        """Measure texts in one language, which is given by FineWeb-2's name for it."""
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

    def measure(self, batch: MeasureBatch) -> Array:
        languages, _ = batch.columns[LANGUAGE]
        scores, _ = batch.columns[LANGUAGE_SCORE]
        codes = [code.decode() for code in languages.tolist()]
        names = np.array(list(map(_settings_name, codes, batch.texts)))
        columns = np.zeros(len(batch), self.columns)
        columns[_SETTINGS_NAME] = names
        columns[MIN_LANGUAGE_SCORE.column] = scores
        columns[_HAS_GLOTLID_SCORE] = names == codes  # only GlotLID uses FineWeb-2's names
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

        def by_language(causes: list[str]) -> Callable[[Array], list[str]]:
            """Return the function that explains rows, from one cause for each of `names`."""
            return lambda rows: [causes[number] for number in name_of_row[rows].tolist()]

        lacks_settings = np.array(
            [name not in settings and name != _ENGLISH for name in names], bool
        )
        causes = [
            "it is in no language"
            if name.startswith(NO_LANGUAGE)
            else f"there are no settings for {name}: see --language-settings"
            for name in names
        ]
        yield Condition(NO_SETTINGS, lacks_settings[name_of_row], by_language(causes))
        defaults = [settings[name].limits() if name in settings else {} for name in names]
        limits_by_language = [default | self.limits for default in defaults]  # the user's win
        for rule in self._RULES:
            limits = [by_rule.get(rule.name, rule.limit) for by_rule in limits_by_language]
            values = columns[rule.column]
            fails = rule.fails(values, np.array(limits)[name_of_row])
            if rule == MIN_LANGUAGE_SCORE and rule.name not in self.limits:
                fails &= columns[_HAS_GLOTLID_SCORE]  # another model's has another scale
            causes = [
                f"{rule.measures}, and {rule.name} is {limit:g} for {name}"
                for name, limit in zip(names, limits, strict=True)
            ]
            yield Condition(rule.reason, fails, by_language(causes), values)
