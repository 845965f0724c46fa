"""--language: each document's language and its score, by py3langid's model or a fastText one."""

import re
import unicodedata
from collections.abc import Iterator
from functools import cache
from typing import Any, ClassVar, Self

import numpy as np

from prepkit.declarations import Option
from prepkit.errors import InputError, blaming, require_extra, unknown
from prepkit.kernels.columns import Array
from prepkit.kernels.language import NgramModel, class_probabilities
from prepkit.kernels.words import CharacterTable, code_points
from prepkit.sources.fields.lookup import split_commas
from prepkit.steps.base import Condition, Measure, MeasureBatch, Options, Resources
from prepkit.steps.classifiers import load_fasttext
from prepkit.steps.context import StepContext
from prepkit.steps.model_files import PinnedModel, pin_model
from prepkit.store.column_files import Notes

LANGUAGE = "language"
LANGUAGE_SCORE = "language_score"
NO_LANGUAGE = "zxx"  # as ISO 639 has it
LANGUAGE_TYPE = "S12"

_JUDGED_CHARACTERS = 1000  # from the middle of a text, as pages start with menus
_MIN_LETTER_SHARE = 0.5  # of the characters that are not spaces
_MARKUP = re.compile(r"<[/!?]?[A-Za-z][^<>]*>|https?://\S+")
_LETTER_UNIT = 1 << 16  # more than a judged text has characters
_MAX_CODE_LENGTH = np.dtype(LANGUAGE_TYPE).itemsize


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


@cache
def _ngram_model() -> NgramModel:
    identifier = _identifier()
    return NgramModel(
        np.asarray(identifier.tk_nextmove, np.uint32),
        np.asarray(identifier.tk_row, np.int32),
        np.asarray(identifier.tk_output, np.int32),
        np.ascontiguousarray(identifier.nb_ptc, np.float32),
        np.asarray(identifier.nb_pc, np.float32),
    )


def _weight_of(char: str) -> int:
    """Weigh a character so that one sum over a text counts both its letters and its non-spaces."""
    if char.isspace():
        return 0
    is_letter = unicodedata.category(char)[0] in "LM"
    return _LETTER_UNIT + 1 if is_letter else 1


@cache
def _character_weights() -> CharacterTable:
    return CharacterTable(_weight_of)


def judged_text(text: str) -> str:
    """Return the middle of a text, without its tags and links."""
    start = max(len(text) - 2 * _JUDGED_CHARACTERS, 0) // 2
    text = text[start : start + 2 * _JUDGED_CHARACTERS]
    if "<" in text or "://" in text:
        text = _MARKUP.sub(" ", text)
    start = max(len(text) - _JUDGED_CHARACTERS, 0) // 2
    return text[start : start + _JUDGED_CHARACTERS]


def _are_mostly_letters(texts: list[str]) -> Array:
    """Return True for each text in which at least half of what is not space is letters."""
    weights = _character_weights()(code_points(" ".join([*texts, ""])))
    starts = np.cumsum([0, *(len(text) + 1 for text in texts[:-1])])
    letters, all_but_spaces = np.divmod(np.add.reduceat(weights, starts), _LETTER_UNIT)
    return np.asarray((letters > 0) & (letters >= _MIN_LETTER_SHARE * all_but_spaces))


def _by_py3langid(texts: list[str]) -> tuple[list[str], Array]:
    """Return each text's likeliest language, and that language's probability."""
    lowered = (text.lower() if text.isupper() else text for text in texts)
    encoded = [unicodedata.normalize("NFC", text).encode(errors="replace") for text in lowered]
    probabilities = class_probabilities(encoded, _ngram_model())
    classes = _identifier().nb_classes
    labels = list(dict.fromkeys(classes))  # a language with two scripts has two classes
    by_label = np.zeros((len(labels), len(texts)), np.float32)
    for label, column in zip(classes, probabilities.T, strict=True):
        by_label[labels.index(label)] += column
    return [labels[best] for best in by_label.argmax(axis=0).tolist()], by_label.max(axis=0)


class Language(Measure, frozen=True, kw_only=True, tag=LANGUAGE):
    """Identifies each document's language, and drops the documents in unwanted ones."""

    version: ClassVar = 2
    options: ClassVar = (
        Option(
            LANGUAGE,
            list[str],
            "Keep the records in these languages, as en,de. It needs the extra `language`.",
        ),
        Option(
            "language_model",
            str,
            "A fastText model that tells the languages, such as GlotLID: a file or a Hub name. "
            "Default: py3langid's.",
            names_models=True,
        ),
    )
    rules: ClassVar = {LANGUAGE: LANGUAGE}
    thresholds: ClassVar = ("wanted",)
    public: ClassVar = (LANGUAGE, LANGUAGE_SCORE)
    is_costly: ClassVar = True
    megabytes_per_second: ClassVar = 3

    wanted: tuple[str, ...]  # if it is empty, no document is dropped
    model: PinnedModel | None = None

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        is_for_rules = "fineweb2" in split_commas(options.get("quality"))
        if not (is_for_rules or options.keys() & {LANGUAGE, "language_model"}):
            return None
        context.require_text(LANGUAGE)
        wanted = tuple(sorted(split_commas(options.get(LANGUAGE))))
        model = None
        if "language_model" in options:
            with blaming("language_model"):
                model = pin_model(options["language_model"], "--language-model", context)
                if not model.is_fasttext or max(map(len, model.labels)) > _MAX_CODE_LENGTH:
                    raise InputError(f"{model.name} is not a fastText model of language codes.")
        else:
            require_extra(LANGUAGE, "Telling languages apart", "py3langid")
        for code in wanted:
            known = model.labels if model else _identifier().nb_classes
            if code not in known:
                raise unknown(LANGUAGE, code, sorted(set(known)))
        return cls(wanted=wanted, model=model)

    def parameters(self) -> object:
        return self.model and self.model.digest

    @property
    def resources(self) -> Resources:
        return Resources(1024 + (self.model.megabytes if self.model else 0))

    @property
    def columns(self) -> np.dtype[Any]:
        return np.dtype([(LANGUAGE, LANGUAGE_TYPE), (LANGUAGE_SCORE, "<f4")])

    def measure(self, batch: MeasureBatch) -> Array:
        texts = list(map(judged_text, batch.texts))
        columns = np.zeros(len(texts), self.columns)
        if self.model:
            codes, scores = load_fasttext(self.model).best_labels(batch.texts)
        else:
            codes, scores = _by_py3langid(texts)
        columns[LANGUAGE] = codes
        columns[LANGUAGE_SCORE] = scores
        columns[~_are_mostly_letters(texts)] = NO_LANGUAGE, 0
        return columns

    def conditions(self, columns: Array, notes: Notes) -> Iterator[Condition]:
        codes = columns[LANGUAGE]

        def because(rows: Array) -> list[str]:
            languages = [code.decode() for code in codes[rows].tolist()]
            return [
                "it is in no language" if code == NO_LANGUAGE else f"its language is {code}"
                for code in languages
            ]

        if self.wanted:
            is_wanted = np.isin(codes, np.array(self.wanted, LANGUAGE_TYPE))
            yield Condition(LANGUAGE, ~is_wanted, because)
