"""The quality rules and their limits: Gopher's, FineWeb's, and FineWeb-2's for each language."""

import csv
import math
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from prepkit.errors import InputError
from prepkit.kernels.quality import REPEATED_NGRAMS, SHORT_LINE, TOP_NGRAMS

FAMILIES = GOPHER, FINEWEB, FINEWEB2 = "gopher", "fineweb", "fineweb2"
ENGLISH_STOP_WORDS = ["the", "be", "to", "of", "and", "that", "have", "with"]


class Rule(NamedTuple):
    """Its name is that of its threshold, and starts with min_ or max_."""

    family: str
    name: str
    limit: float
    measures: str

    @property
    def reason(self) -> str:
        return f"{self.family}_{self.name}"

    @property
    def measure(self) -> str:
        return self.name.partition("_")[2]

    @property
    def column(self) -> str:
        return f"{self.family}_{self.measure}"


ENGLISH_RULES = (
    Rule(GOPHER, "min_words", 50, "words"),
    Rule(GOPHER, "max_words", 100_000, "words"),
    Rule(GOPHER, "min_word_length", 3, "characters in a mean word"),
    Rule(GOPHER, "max_word_length", 10, "characters in a mean word"),
    Rule(GOPHER, "max_hashes", 0.1, "hash signs a word"),
    Rule(GOPHER, "max_ellipses", 0.1, "ellipses a word"),
    Rule(GOPHER, "max_bullet_lines", 0.9, "of the lines start with a bullet"),
    Rule(GOPHER, "max_ellipsis_lines", 0.3, "of the lines end with an ellipsis"),
    Rule(GOPHER, "min_letter_words", 0.8, "of the words hold a letter"),
    Rule(GOPHER, "min_stop_words", 2, "different stop words"),
    Rule(GOPHER, "max_repeated_paragraphs", 0.3, "of the paragraphs are repeats"),
    Rule(GOPHER, "max_repeated_paragraph_text", 0.2, "of the text is in repeated paragraphs"),
    Rule(GOPHER, "max_repeated_lines", 0.3, "of the lines are repeats"),
    Rule(GOPHER, "max_repeated_line_text", 0.2, "of the text is in repeated lines"),
    *(
        Rule(
            GOPHER,
            f"max_top_{n}_gram",
            (24 - 2 * n) / 100,
            f"of the text is its commonest {n} words",
        )
        for n in TOP_NGRAMS
    ),
    *(
        Rule(GOPHER, f"max_repeated_{n}_grams", (20 - n) / 100, f"of the text repeats {n} words")
        for n in REPEATED_NGRAMS
    ),
    Rule(FINEWEB, "min_ended_lines", 0.12, "of the lines end a sentence"),
    Rule(FINEWEB, "max_short_lines", 0.67, f"of the lines have {SHORT_LINE} characters or fewer"),
    Rule(FINEWEB, "max_copied_line_text", 0.01, "of the text is in repeated lines"),
    Rule(FINEWEB, "max_line_breaks", 0.3, "line breaks a word"),
)
MIN_LANGUAGE_SCORE = Rule(FINEWEB2, "min_language_score", 0, "is the score of its language")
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


class Carried(NamedTuple):
    settings: dict[str, LanguageSettings]  # by FineWeb-2's name, such as deu_Latn
    names: dict[str, list[str]]  # those of each of py3langid's codes


@cache
def carried_settings() -> Carried:
    text = resources.files(__package__).joinpath("fineweb2.tsv").read_text("utf-8")
    lines = [line for line in text.split("\n") if line and not line.startswith("#")]
    carried = Carried({}, {})
    for row in csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE):
        lists: dict[str, Any] = {
            "top_n_grams": list(zip(TOP_NGRAMS, row["top_n_grams"].split(), strict=True)),
            "dup_n_grams": list(zip(REPEATED_NGRAMS, row["dup_n_grams"].split(), strict=True)),
            "stopwords": row["stopwords"].split("|"),
        }
        carried.settings[row["language"]] = msgspec.convert(
            row | lists, LanguageSettings, strict=False
        )
        carried.names.setdefault(row["code"], []).append(row["language"])
    return carried


def read_settings(place: Path) -> dict[str, LanguageSettings]:
    """Read FineWeb-2's own files, such as deu_Latn.yml: one of them, or a folder."""
    paths = sorted(place.glob("*.y*ml")) if place.is_dir() else [place]
    if not (paths and paths[0].is_file()):
        raise InputError(
            f"--language-settings takes files such as deu_Latn.yml, and {place} has none."
        )
    settings = {}
    for path in paths:
        try:
            settings[path.stem] = msgspec.yaml.decode(path.read_bytes(), type=LanguageSettings)
        except msgspec.DecodeError as error:
            raise InputError(f"{path} is not as FineWeb-2's settings are: {error}.") from None
    return settings
