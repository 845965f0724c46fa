"""--clean: its option, and the two cleanings that replace text. C4's rules only remove some."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar, Self

from prepkit.declarations import Option
from prepkit.errors import InputError, require_extra, unknown
from prepkit.kernels.addresses import Span, email_addresses, public_ip_addresses
from prepkit.sources.fields.lookup import columns_holding, each_column, split_commas
from prepkit.sources.records import Fields
from prepkit.sources.rewritten import Rewriter
from prepkit.steps.base import Options, Rewrite
from prepkit.steps.context import StepContext
from prepkit.store.cleaning import Cleaning

C4 = "c4"
PII = "pii"
UNICODE = "unicode"
CLEANINGS = (C4, PII, UNICODE)

# Each kind of address: its name, the function that finds it, and the reserved address for it.
_ADDRESS_MASKS: tuple[tuple[str, Callable[[str], Iterable[Span]], str], ...] = (
    ("e-mail addresses", email_addresses, "email@example.com"),
    ("IP addresses", partial(public_ip_addresses, version=4), "192.0.2.1"),
    ("IP addresses", partial(public_ip_addresses, version=6), "2001:db8::1"),
)
_HIDDEN = "[masked]"
_MAY_NEED_REPAIR = re.compile(r"[&\x00-\x08\x0b\x0e-\x1f\x7f]")  # in ASCII


def cleanings_in(options: Options) -> list[str]:
    return split_commas(options.get("clean"))


def _replaced(text: str, spans: list[Span], replacement: str) -> str:
    stops = [0, *(stop for _, stop in spans)]
    starts = [*(start for start, _ in spans), len(text)]
    return replacement.join(text[stop:start] for stop, start in zip(stops, starts, strict=True))


def _with_addresses_hidden(text: str) -> str:
    for _, find, _ in _ADDRESS_MASKS:
        text = _replaced(text, list(find(text)), _HIDDEN)
    return text


def _repaired(text: str) -> str:
    """Undo wrong decoding, as FineWeb-2 does. Quotes, widths and ligatures stay as they are."""
    if text.isascii() and not _MAY_NEED_REPAIR.search(text):
        return text
    import ftfy

    repaired: str = ftfy.fix_text(
        text,
        fix_latin_ligatures=False,
        fix_character_width=False,
        uncurl_quotes=False,
        fix_line_breaks=False,
        normalization=None,
    )
    return repaired


class Cleaner(Rewriter):
    """Repairs and masks each record's texts, and keeps counts and examples for the report."""

    def __init__(self, step: "Clean") -> None:
        self._step = step
        self._cleaning = defaultdict[str, Cleaning](Cleaning)

    def _masked(self, text: str) -> str:
        """Return a text with its addresses replaced, and count them."""
        changes = []
        for name, find, replacement in _ADDRESS_MASKS:
            if spans := [span for span in find(text) if text[slice(*span)] != replacement]:
                characters = sum(stop - start for start, stop in spans)
                text = _replaced(text, spans, replacement)
                changes.append((name, replacement, len(spans), characters))
        # Examples are taken only now, so that none shows an address of another kind.
        for name, replacement, addresses, characters in changes:
            cleaning = self._cleaning[name]
            cleaning.count(addresses, characters)
            cleaning.show(text.replace(replacement, _HIDDEN), text)
        return text

    def _cleaned(self, value: Any) -> Any:
        """Return a value with every text in it cleaned, at any depth."""
        if isinstance(value, dict):
            return {name: self._cleaned(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(self._cleaned, value))
        if not isinstance(value, str):
            return value
        text = _repaired(value) if self._step.repairs else value
        if text != value:
            cleaning = self._cleaning[UNICODE]
            cleaning.count(1, max(len(value) - len(text), 0))
            # An address that is still garbled would not be found, so such a text is no example.
            if not (self._step.masks and _with_addresses_hidden(text) != text):
                cleaning.show(value, text)
        return self._masked(text) if self._step.masks else text

    def __call__(self, fields: Fields) -> list[Fields]:
        names: Iterable[str] = fields
        if self._step.text_column:
            columns = each_column(self._step.text_column)
            names = {name for column in columns for name in columns_holding(fields, column)}
        return [fields | {name: self._cleaned(fields[name]) for name in names}]

    def cleaning(self) -> dict[str, Cleaning]:
        return self._cleaning


class Clean(Rewrite, frozen=True, kw_only=True, tag="clean"):
    """Masks addresses and repairs wrongly decoded text."""

    options: ClassVar = (
        Option(
            "clean",
            list[str],
            "Change the text: c4 removes lines by C4's rules, pii masks e-mail and public IP "
            "addresses, and unicode repairs wrong decoding. Give any, as c4,pii.",
        ),
    )

    masks: bool
    repairs: str  # the version of ftfy that repairs the text, or "" for no repair
    text_column: str | None  # None: every text of a record

    @classmethod
    def check(cls, options: Options) -> None:
        for name in cleanings_in(options):
            if name not in CLEANINGS:
                raise unknown("--clean", name, CLEANINGS)

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        cleanings = cleanings_in(options)
        if PII not in cleanings and UNICODE not in cleanings:
            return None
        context.require_text("clean")
        if context.has_offsets:
            raise InputError(
                "--clean would change the text that this recipe's offsets and tags point into. "
                "Leave it out, or change both with --map."
            )
        repairs = require_extra("web", "--clean unicode", "ftfy") if UNICODE in cleanings else ""
        return cls(masks=PII in cleanings, repairs=repairs, text_column=context.text_column)

    @property
    def megabytes_per_second(self) -> float:  # type: ignore[override]
        return 2 if self.repairs else 30

    @property
    def keeps_fields(self) -> bool:
        return True

    def load(self) -> Cleaner:
        return Cleaner(self)
