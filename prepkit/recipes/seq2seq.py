"""A source text and its target, as in translation and summaries."""

import logging
import operator
import re
import shlex
from collections.abc import Iterator
from itertools import permutations
from typing import Any, ClassVar, Self

from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from prepkit.declarations import Option
from prepkit.errors import InputError
from prepkit.recipes.base import RowRecipe
from prepkit.recipes.encoded import Encoded, written_labels
from prepkit.recipes.options import (
    PASSAGE_COLUMNS,
    POLICIES,
    TARGET_COLUMN,
    TEXT_COLUMN,
    column_names,
    columns_present,
    only_column,
    passage_in,
)
from prepkit.recipes.prompted import Prompting
from prepkit.recipes.reader import same_text
from prepkit.sources.fields.lookup import fold, names_in, text_of
from prepkit.sources.fields.usage import Roles
from prepkit.sources.formats.languages import TWO_LETTER_CODES
from prepkit.sources.parts import DocumentPart, exact_part
from prepkit.sources.records import Fields
from prepkit.store.column_info import INPUT_IDS, Columns
from prepkit.store.manifest import FieldKind, FieldUsage, TokenizerInfo
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.literals import any_of
from prepkit.tokenize.staged import StagedTokenizer

log = logging.getLogger("prepkit")

_SOURCES = ("source", "input", "text", "document", "article", "prompt", "question")
_TARGETS = ("target", "output", "summary", "highlights", "completion", "answer")
_OPTIONS = (
    Option("source_lang", str, "The sources' language, by the tokenizer's code, such as en_XX."),
    Option("target_lang", str, "The targets' language. Both also choose among translations."),
    Option("prefix", str, 'Text to put before every source, such as "summarize: ".'),
    Option("target_len", int, "The most tokens in a target. Default: none is cut.", least=3),
)


def _language_column(code: str, sample: list[Fields]) -> str:
    """Return the column, nested or not, that is named for a language, as en is for en_XX."""
    if not code:
        return ""
    # Each column's last name, without its case and spaces: `translation.en-US ` is en_us.
    codes = {
        column: fold(column.rpartition(".")[2].replace("-", "_"))
        for fields in sample
        for column in names_in(fields)
    }
    whole_code = fold(code.replace("-", "_"))
    language = whole_code.partition("_")[0]
    with_region = rf"{re.escape(language)}_([a-z]{{2}}|latn|cyrl|arab|hans|hant)"
    for pattern in (
        re.escape(whole_code),
        re.escape(language),
        with_region,
        re.escape(TWO_LETTER_CODES.get(language, language)),
    ):
        matches = [column for column in codes if re.fullmatch(pattern, codes[column])]
        if len(matches) == 1:
            return matches[0]
    return ""


def _without_end_token(target: str, staged: StagedTokenizer) -> str:
    """Take off an end token that is typed at the end, as every target is given one."""
    end = staged.named_tokens.get("eos_token")
    return target.rstrip().removesuffix(end) if end and target.rstrip().endswith(end) else target


class TextToText(RowRecipe, frozen=True, kw_only=True, tag="seq2seq"):
    """The `seq2seq` recipe."""

    summary: ClassVar = "A target text for a source text"
    options: ClassVar = (TEXT_COLUMN, TARGET_COLUMN, *_OPTIONS, *POLICIES)
    counted: ClassVar = {
        "copied_targets": (
            False,
            "target is the same as its source",
            "targets are the same as their sources",
        )
    }
    default_seq_len: ClassVar = 512
    checks_quality_flags: ClassVar = True
    keeps_whole_questions: ClassVar = True

    text_column: str = ""
    target_column: str = ""
    has_usual_source: bool = False
    passage_column: str | UnsetType = UNSET  # it goes after a usual source, such as a question
    prefix: str | UnsetType = UNSET
    target_len: int | UnsetType = UNSET
    # A language is unset once it has chosen a column. One that remains is for the tokenizer.
    source_lang: str | UnsetType = UNSET
    target_lang: str | UnsetType = UNSET

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        names = column_names(options, "", (0, 1, 2))
        if len(names) == 2 and "target_column" in options:
            raise InputError("Give --text-column SOURCE,TARGET or --target-column, not both.")
        source = names[0] if names else ""
        target = names[1] if len(names) == 2 else options.get("target_column", "")
        return replace(cls(**options), text_column=source, target_column=target)

    @classmethod
    def remedies(cls, record: Fields, texts: list[str]) -> Iterator[dict[str, Any]]:
        nested = [column for column in texts if "." in column]
        return ({"text_column": ",".join(pair)} for pair in permutations(nested or texts, 2))

    def with_sample(self, sample: list[Fields]) -> Self:
        source = "" if self.text_column else _language_column(self.source_lang or "", sample)
        target = "" if self.target_column else _language_column(self.target_lang or "", sample)
        is_usual = not (self.text_column or source)
        passages = columns_present(sample, PASSAGE_COLUMNS) if is_usual else []
        questions = [name for name in _SOURCES if name not in passages]
        has_passage = bool(passages and columns_present(sample, questions))
        usual = tuple(questions) if has_passage else _SOURCES
        return replace(
            self,
            has_usual_source=is_usual,
            passage_column=passages[0] if has_passage else UNSET,
            text_column=self.text_column or source or only_column(usual, sample, "--text-column"),
            target_column=(
                self.target_column or target or only_column(_TARGETS, sample, "--target-column")
            ),
            source_lang=UNSET if source else self.source_lang,
            target_lang=UNSET if target else self.target_lang,
        )

    @property
    def text_fields(self) -> list[str]:
        return [name for name, _ in self.roles]

    @property
    def roles(self) -> Roles:
        sources = filter(None, (self.text_column, self.passage_column or ""))
        return *((name, "source") for name in sources), (self.target_column, "target")

    def _passage(self, fields: Fields) -> str:
        return passage_in(fields, self.passage_column) if self.passage_column else ""

    def parts(self, fields: Fields) -> list[DocumentPart]:
        example = self.read(fields)
        if example is None:
            return []
        _, target = example
        source = text_of(fields, self.text_column) or ""
        if passage := self._passage(fields):
            prompt = [
                DocumentPart("source", source),
                DocumentPart("passage", passage, ties="passage"),
            ]
        else:
            prompt = [DocumentPart("source", source, ties="prompt")]
        return [exact_part("prefix", self.prefix or ""), *prompt, DocumentPart("target", target)]

    def echoes(self, fields: Fields) -> bool:
        return same_text(text_of(fields, self.text_column), text_of(fields, self.target_column))

    def chose_its_columns(self, usage: FieldUsage) -> bool:
        return self.has_usual_source

    def flag_to_use(self, name: str, usage: FieldUsage) -> str:
        return f"a --map function that puts it into {self.text_column!r}"

    def flag_to_leave_out(self, name: str, usage: FieldUsage) -> str:
        if self.passage_column:
            return super().flag_to_leave_out(name, usage)
        return f"--text-column {shlex.quote(self.text_column)}"

    def typed_texts(self, fields: Fields, staged: StagedTokenizer) -> list[str]:
        source, target = self.read(fields) or ("", "")
        return [source, _without_end_token(target, staged)]

    def advice(self, name: str, kind: FieldKind, usage: FieldUsage) -> str | None:
        parent = name.rpartition(".")[0]
        is_other_language = (
            parent and self.text_column.startswith(f"{parent}.") and "translation" in parent
        )
        return None if is_other_language else super().advice(name, kind, usage)

    @property
    def has_own_limits(self) -> bool:
        return bool(self.target_len)

    def for_tokenizer(self, seq_len: int, staged: StagedTokenizer) -> Self:
        name = staged.info.name
        if staged.info.family == "encoder":
            raise InputError(
                f"--recipe seq2seq needs a model that writes text, and {name} is an "
                "encoder's tokenizer. Choose one such as t5's or gpt2's."
            )
        if staged.languages and (not staged.languages[1] or staged.has_default_source_language):
            raise InputError(
                f"{name} tags each text with its language, and would tag one side as "
                f"{staged.languages[0]} for want of another. Give --source-lang and --target-lang."
            )
        if not staged.languages and (self.source_lang or self.target_lang):
            log.warning(
                "%s tags no languages, so --source-lang and --target-lang change nothing. A model "
                "such as T5 or a multilingual Marian is told them by --prefix.",
                name,
            )
        recipe = super().for_tokenizer(seq_len, staged)
        # Special tokens in --prefix, such as a sentinel or a language's tag, are typed on purpose.
        in_prefix = any_of(staged.special_tokens_by_text).findall(self.prefix or "")
        if in_prefix and not self.control_tokens:
            return replace(recipe, live_tokens=tuple(in_prefix))
        return recipe

    def columns(self, tokenizer: TokenizerInfo) -> Columns:
        (labels,) = written_labels(tokenizer).values()
        if labels.meaning == "target_ids" and (self.target_len or 0) > self.seq_len:
            labels = replace(labels, width=self.target_len)
        return INPUT_IDS | {"labels": labels}

    def read(self, fields: Fields) -> tuple[str, str] | None:
        source = text_of(fields, self.text_column) or ""
        target = text_of(fields, self.target_column) or ""
        if passage := self._passage(fields):
            source = f"{source}\n\n{passage}"
        return (source, target) if source.strip() and target.strip() else None

    def encode(self, examples: list[tuple[str, str]], encoder: Encoder) -> Encoded:
        prompting = Prompting(
            self,
            encoder,
            keep_start=True,
            prefix=self.prefix or "",
            answer_len=self.target_len or None,
        )
        targets = [target for _, target in examples]
        if not self.control_tokens:
            shorter = [_without_end_token(target, encoder.staged) for target in targets]
            encoder.tally.counts["absorbed_end_tokens"] += sum(map(operator.ne, targets, shorter))
            targets = shorter
        result = prompting.rows([source for source, _ in examples], targets)
        copies = [origin for origin in result.origins if same_text(*examples[origin])]
        encoder.tally.counts["copied_targets"] += len(copies)
        return result
