"""--extract: a web page's main text, in place of its HTML."""

import re
from contextlib import suppress
from typing import ClassVar, Literal, Self

from prepkit.declarations import Option
from prepkit.errors import InputError, RecordError, require_extra
from prepkit.kernels.html_depth import is_deeper
from prepkit.sources.documents import Omitted
from prepkit.sources.fields.lookup import columns_holding, has_column, optional_value, text_of
from prepkit.sources.formats.warc import HTML, MAX_PAGE_CHARACTERS
from prepkit.sources.records import Fields
from prepkit.sources.rewritten import Rewriter
from prepkit.steps.base import Options, Rewrite
from prepkit.steps.context import StepContext

Library = Literal["resiliparse", "trafilatura"]

MAX_DEPTH = 256  # real pages seldom pass 80, and time grows with the depth times the size
TOO_LARGE = Omitted("page_too_large", f"it has over {MAX_PAGE_CHARACTERS:,} characters of HTML")
TOO_DEEP = Omitted("page_too_deep", f"its elements nest over {MAX_DEPTH} deep")
NO_TEXT = Omitted("no_main_text", "no main text was found in its HTML")
_PAGE_START = re.compile(
    r"\ufeff?\s*(<\?xml[^>]{0,200}>\s*|<!--.{0,1000}?-->\s*){0,3}<(!doctype html|html|head|body)\b",
    re.IGNORECASE | re.DOTALL,
)
_WARC_START = re.compile(r"\s*WARC/1\.\d\s*(\nWARC-|$)")


def _by_resiliparse(html: str) -> str:
    from resiliparse.extract.html2text import extract_plain_text

    return str(extract_plain_text(html, main_content=True, alt_texts=False, comments=False))


def _by_trafilatura(html: str) -> str:
    from trafilatura import extract

    # These are FineWeb's settings, but with no deduplication, which would depend on the slicing.
    return extract(html, favor_precision=True, include_comments=False, deduplicate=False) or ""


def _most_match(pattern: re.Pattern[str], texts: list[str]) -> bool:
    matching = [text for text in texts if pattern.match(text)]
    return 2 * len(matching) > len(texts)


def _refuse_markup(sample: list[Fields], column: str, dataset: str, *, is_text_file: bool) -> None:
    """Raise InputError if most of the sample's texts are raw WARC records or HTML pages."""
    texts = []
    for fields in sample:
        with suppress(RecordError):  # it is reported with its line when it is read
            text = optional_value(fields, column)
            if isinstance(text, str):
                texts.append(text)
    if is_text_file:  # which may be one page, read as a document a line
        texts = [text for text in texts if text][:1]
    if _most_match(_WARC_START, texts):
        raise InputError(
            f"The texts of {dataset} start with WARC headers, which would be trained on. Give the "
            "WARC files themselves to --data, with no --input-format: --extract takes their text."
        )
    if _most_match(_PAGE_START, texts):
        as_page = " and --input-format html" if is_text_file else ""
        raise InputError(
            f"The texts of {dataset} are HTML. To train on the pages' main text, give --extract "
            f"resiliparse{as_page}. To train on the markup itself, give --extract none."
        )


class Extractor(Rewriter):
    """Replaces each record's HTML by its main text, or omits the record with a reason."""

    def __init__(self, step: "Extract") -> None:
        self._step = step
        self._text_of = _by_resiliparse if step.library == "resiliparse" else _by_trafilatura

    def __call__(self, fields: Fields) -> list[Fields] | Omitted:
        step = self._step
        if step.html_column not in fields and "text" in fields and step.has_wet_records:
            return [fields]
        html = text_of(fields, step.html_column) or ""
        if len(html) > MAX_PAGE_CHARACTERS:
            return TOO_LARGE
        if is_deeper(html.encode(), MAX_DEPTH):
            return TOO_DEEP
        try:
            text = self._text_of(html)
        except (ValueError, RecursionError) as error:
            raise RecordError(f"{step.library} cannot read its HTML ({error})") from None
        if not text.strip():
            return NO_TEXT
        replaced = columns_holding(fields, step.html_column) if "." not in step.html_column else []
        others = {name: value for name, value in fields.items() if name not in replaced}
        return [others | {step.text_column: text}]


class Extract(Rewrite, frozen=True, kw_only=True, tag="extract"):
    """Takes the main text of web pages. With no --extract, it refuses data that is raw markup."""

    options: ClassVar = (
        Option(
            "extract",
            Literal["resiliparse", "trafilatura", "none"],
            "Take the main text of HTML. trafilatura is better, and ten times as slow. Default: "
            "resiliparse for WARC files. It needs the extra `web`.",
        ),
    )
    rules: ClassVar = {omitted.reason: "extract" for omitted in (TOO_LARGE, TOO_DEEP, NO_TEXT)}
    not_in_key: ClassVar = ("is_html_used",)

    library: Library
    library_version: str
    html_column: str
    text_column: str
    has_wet_records: bool  # which hold text already
    is_html_used: bool  # whether --where or --keep-columns mentions the column of HTML

    @classmethod
    def reads_pages(cls, options: Options) -> bool:
        return bool(options.get("extract", "none") != "none")

    @classmethod
    def plan(cls, options: Options, context: StepContext) -> Self | None:
        data = context.data
        formats = {file.format for files in data.files.values() for file in files}
        has_pages = not formats.isdisjoint(("warc", "html"))
        library = options.get("extract", "resiliparse" if has_pages else None)
        if library == "none" or not (library or context.text_column):
            return None
        sample = data.first_records()
        text_column = context.text_column or "text"
        if library is None:
            if "map" not in options:  # which may take the text out itself
                _refuse_markup(
                    sample, text_column, context.dataset, is_text_file=formats == {"text"}
                )
            return None
        if formats == {"wet"}:
            raise InputError("A WET file holds text already, so leave --extract out.")
        if formats == {"text"} and data.options.get("document") != "file":
            raise InputError("--extract takes whole pages, not lines. Add --input-format html.")
        is_column_named = "text_column" in data.options and not has_pages
        has_html = has_pages or any(has_column(fields, HTML) for fields in sample)
        html_column = HTML if has_html and not is_column_named else text_column
        other_options = f"{options.get('where')} {data.options.get('keep_columns')}".lower()
        return cls(
            library=library,
            library_version=require_extra("web", "--extract", library),
            html_column=html_column,
            text_column="text" if has_pages else text_column,
            has_wet_records=not formats.isdisjoint(("warc", "wet")),
            is_html_used=html_column in other_options,
        )

    @property
    def megabytes_per_second(self) -> float:  # type: ignore[override]
        return 15 if self.library == "resiliparse" else 2

    @property
    def keeps_fields(self) -> bool:
        return not self.is_html_used

    def load(self) -> Extractor:
        return Extractor(self)
