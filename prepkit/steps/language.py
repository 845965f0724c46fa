"""--language, by py3langid's model."""

from collections.abc import Iterator
from functools import cache
from typing import Any, ClassVar, Self

import numpy as np

from prepkit.declarations import Option
from prepkit.errors import InputError, unknown
from prepkit.kernels.columns import Array
from prepkit.sources.fields.lookup import split_commas
from prepkit.steps.base import Batch, Condition, Measure, Options, StepContext
from prepkit.store.column_files import Notes

LANGUAGE = "language"
_JUDGED_CHARACTERS = 1000  # from the middle of a text, as pages start with menus


@cache
def _identifier() -> Any:
    try:
        from py3langid.langid import MODEL_FILE, LanguageIdentifier
    except ImportError:
        raise InputError("--language needs an extra: pip install 'prepkit[language]'.") from None
    return LanguageIdentifier.from_model_file(MODEL_FILE)


def _language_of(text: str) -> str:
    start = max(len(text) - _JUDGED_CHARACTERS, 0) // 2
    return str(_identifier().classify(text[start : start + _JUDGED_CHARACTERS])[0])


class Language(Measure, frozen=True, kw_only=True, tag="language"):
    options: ClassVar = (
        Option(
            "language",
            list[str],
            "Keep the records in these languages, as en,de. It needs the extra `language`.",
        ),
    )
    rules: ClassVar = {LANGUAGE: LANGUAGE}
    thresholds: ClassVar = ("wanted",)
    public: ClassVar = (LANGUAGE,)
    is_costly: ClassVar = True
    megabytes_per_second: ClassVar = 1

    wanted: tuple[str, ...]

    @classmethod
    def check(cls, options: Options) -> None:
        for code in split_commas(options.get("language")):
            if code not in (known := sorted(set(_identifier().nb_classes))):
                raise unknown("language", code, known)

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        if "language" not in options:
            return None
        context.require_text("language")
        return cls(wanted=tuple(sorted(split_commas(options["language"]))))

    @property
    def columns(self) -> np.dtype[Any]:
        return np.dtype([(LANGUAGE, "S8")])

    def measure(self, batch: Batch) -> Array:
        return np.array([(_language_of(text),) for text in batch.texts], self.columns)

    def conditions(self, columns: Array, notes: Notes) -> Iterator[Condition]:
        codes = columns[LANGUAGE]
        yield Condition(
            LANGUAGE,
            ~np.isin(codes, np.array(self.wanted, "S8")),
            lambda rows: [f"its language is {code.decode()}" for code in codes[rows].tolist()],
        )
