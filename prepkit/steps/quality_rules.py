"""The quality rules and their limits: Gopher's, FineWeb's, and FineWeb-2's for each language."""

import csv
import math
import re
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from prepkit.errors import InputError, unknown
from prepkit.kernels.columns import Array
from prepkit.kernels.quality import REPEATED_NGRAMS, SHORT_LINE, TOP_NGRAMS
from prepkit.sources.fields.lookup import split_commas
from prepkit.steps.base import Options

GOPHER = "gopher"
FINEWEB = "fineweb"
FINEWEB2 = "fineweb2"
FAMILIES = (GOPHER, FINEWEB, FINEWEB2)
ENGLISH_STOP_WORDS = ["the", "be", "to", "of", "and", "that", "have", "with"]


class QualityRule(NamedTuple):
    """A limit on one measure of a text."""

    family: str
    name: str  # as --thresholds has it: min_ or max_, and then the measure
    limit: float
    measures: str  # the words that follow a measured value in a message

    @property
    def reason(self) -> str:
        return f"{self.family}_{self.name}"

    @property
    def measure(self) -> str:
        return self.name.partition("_")[2]

    @property
    def column(self) -> str:
        return f"{self.family}_{self.measure}"

    def fails(self, values: Array, limits: Array | float) -> Array:
        """Return True for each value that is on the wrong side of its limit."""
        return values < limits if self.name.startswith("min") else values > limits


ENGLISH_RULES = (
    QualityRule(GOPHER, "min_words", 50, "words"),
    QualityRule(GOPHER, "max_words", 100_000, "words"),
    QualityRule(GOPHER, "min_word_length", 3, "characters in a mean word"),
    QualityRule(GOPHER, "max_word_length", 10, "characters in a mean word"),
    QualityRule(GOPHER, "max_hashes", 0.1, "hash signs a word"),
    QualityRule(GOPHER, "max_ellipses", 0.1, "ellipses a word"),
    QualityRule(GOPHER, "max_bullet_lines", 0.9, "of the lines start with a bullet"),
    QualityRule(GOPHER, "max_ellipsis_lines", 0.3, "of the lines end with an ellipsis"),
    QualityRule(GOPHER, "min_letter_words", 0.8, "of the words hold a letter"),
    QualityRule(GOPHER, "min_stop_words", 2, "different stop words"),
    QualityRule(GOPHER, "max_repeated_paragraphs", 0.3, "of the paragraphs are repeats"),
    QualityRule(
        GOPHER, "max_repeated_paragraph_text", 0.2, "of the text is in repeated paragraphs"
    ),
    QualityRule(GOPHER, "max_repeated_lines", 0.3, "of the lines are repeats"),
    QualityRule(GOPHER, "max_repeated_line_text", 0.2, "of the text is in repeated lines"),
    *(
        QualityRule(
            GOPHER,
            f"max_top_{n}_gram",
            (24 - 2 * n) / 100,
            f"of the text is its commonest {n} words",
        )
        for n in TOP_NGRAMS
    ),
    *(
        QualityRule(
            GOPHER, f"max_repeated_{n}_grams", (20 - n) / 100, f"of the text repeats {n} words"
        )
        for n in REPEATED_NGRAMS
    ),
    QualityRule(FINEWEB, "min_ended_lines", 0.12, "of the lines end a sentence"),
    QualityRule(
        FINEWEB, "max_short_lines", 0.67, f"of the lines have {SHORT_LINE} characters or fewer"
    ),
    QualityRule(FINEWEB, "max_copied_line_text", 0.01, "of the text is in repeated lines"),
    QualityRule(FINEWEB, "max_line_breaks", 0.3, "line breaks a word"),
)
MIN_LANGUAGE_SCORE = QualityRule(FINEWEB2, "min_language_score", 0, "is the score of its language")
RULES = (
    *ENGLISH_RULES,
    MIN_LANGUAGE_SCORE,
    *(rule._replace(family=FINEWEB2) for rule in ENGLISH_RULES),
)
# What FineWeb-2 changes for every language. It has no English, which keeps FineWeb's limits.
_IN_EVERY_LANGUAGE = {
    "max_repeated_paragraphs": math.inf,
    "max_repeated_paragraph_text": math.inf,
    "max_repeated_line_text": math.inf,
    "max_short_lines": math.inf,
    "max_copied_line_text": 0.1,
}


class LanguageSettings(Struct, frozen=True):
    """A language's settings, under the names that FineWeb-2's own files give them."""

    language_score: float  # by GlotLID
    min_avg_word_length: float
    max_avg_word_length: float
    max_non_alpha_words_ratio: float  # in fact the least share of words that hold a letter
    dup_line_frac: float
    line_punct_thr: float
    new_line_ratio: float
    top_n_grams: list[tuple[int, float]]
    dup_n_grams: list[tuple[int, float]]
    stopwords: list[str]

    def limits(self) -> dict[str, float]:
        """Return the language's limits, by the names of the rules."""
        return {
            **_IN_EVERY_LANGUAGE,
            MIN_LANGUAGE_SCORE.name: self.language_score,
            "min_word_length": self.min_avg_word_length,
            "max_word_length": self.max_avg_word_length or math.inf,
            "min_letter_words": self.max_non_alpha_words_ratio,
            "max_repeated_lines": self.dup_line_frac or math.inf,
            "min_ended_lines": self.line_punct_thr,
            "max_line_breaks": self.new_line_ratio,
            **{f"max_top_{n}_gram": limit for n, limit in self.top_n_grams},
            **{f"max_repeated_{n}_grams": limit for n, limit in self.dup_n_grams},
        }


class BundledSettings(NamedTuple):
    """The settings of FineWeb-2's that come with prepkit."""

    settings: dict[str, LanguageSettings]  # by FineWeb-2's name, such as deu_Latn
    names: dict[str, list[str]]  # FineWeb-2's names for each of py3langid's codes


@cache
def bundled_settings() -> BundledSettings:
    text = resources.files(__package__).joinpath("fineweb2.tsv").read_text("utf-8")
    lines = [line for line in text.split("\n") if line and not line.startswith("#")]
    bundled = BundledSettings(settings={}, names={})
    for row in csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE):
        lists: dict[str, Any] = {
            "top_n_grams": list(zip(TOP_NGRAMS, row["top_n_grams"].split(), strict=True)),
            "dup_n_grams": list(zip(REPEATED_NGRAMS, row["dup_n_grams"].split(), strict=True)),
            "stopwords": row["stopwords"].split("|"),
        }
        bundled.settings[row["language"]] = msgspec.convert(
            row | lists, LanguageSettings, strict=False
        )
        bundled.names.setdefault(row["code"], []).append(row["language"])
    return bundled


def read_settings(location: Path) -> dict[str, LanguageSettings]:
    """Read FineWeb-2's own files, such as deu_Latn.yml: one of them, or a folder."""
    paths = sorted(location.glob("*.y*ml")) if location.is_dir() else [location]
    if not (paths and paths[0].is_file()):
        raise InputError(
            f"--language-settings takes files such as deu_Latn.yml, and {location} has none."
        )
    settings = {}
    for path in paths:
        try:
            settings[path.stem] = msgspec.yaml.decode(path.read_bytes(), type=LanguageSettings)
        except msgspec.DecodeError as error:
            raise InputError(
                f"{path} is not in the form of FineWeb-2's settings: {error}."
            ) from None
    return settings


def families_in(options: Options) -> tuple[str, ...]:
    """Return the families of rules that --quality names."""
    return tuple(sorted(split_commas(options.get("quality"))))


def thresholds_in(options: Options) -> dict[str, float]:
    """Return the limits that --thresholds gives, by rule, or raise InputError."""
    families = families_in(options)
    known = [rule.name for rule in RULES if rule.family in families]
    limits = {}
    for entry in split_commas(options.get("thresholds")):
        name, _, value = entry.partition("=")
        name = name.strip().replace("-", "_")
        name = re.sub(f"^({'|'.join(families)})_", "", name)  # a reason's name will do too
        if name not in known:
            raise unknown(f"threshold of --quality {','.join(families)}:", name, known)
        if not re.fullmatch(r"\d*\.?\d+(e[+-]?\d\d?)?", value.strip()):
            raise InputError(f"--thresholds takes NAME=NUMBER, not {name}={value}.")
        limits[name] = float(value)
    return limits
