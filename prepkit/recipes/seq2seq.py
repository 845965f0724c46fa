"""A source text and its target, as in translation and summaries."""

import logging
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
    only_column,
    present,
)
from prepkit.recipes.prompted import Prompting
from prepkit.recipes.reader import same_text
from prepkit.sources.fields.lookup import names_in, optional_value, strings_in, text_of
from prepkit.sources.fields.usage import Roles
from prepkit.sources.parts import Part, exact_part
from prepkit.sources.records import Fields
from prepkit.store.manifest import INPUT_IDS, Columns, FieldKind, FieldUsage, TokenizerInfo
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


def _of_language(code: str, sample: list[Fields]) -> str:
    """The column, nested or not, that is named for a language: en for en_XX or eng_Latn."""
    short, columns = (
        re.split("[_-]", code)[0],
        dict.fromkeys(n for f in sample for n in names_in(f)),
    )
    for name in (code, short, short[:2]) if code else ():
        if len(found := [c for c in columns if c.rpartition(".")[2] == name]) == 1:
            return found[0]
    return ""


def _without_end(target: str, staged: StagedTokenizer) -> str:
    """Take off an end token that is typed at the end, as every target is given one."""
    end = staged.named_tokens.get("eos_token")
    return target.rstrip().removesuffix(end) if end and target.rstrip().endswith(end) else target


class TextToText(RowRecipe, frozen=True, kw_only=True, tag="seq2seq"):
    summary: ClassVar = "A target text for a source text"
    options: ClassVar = (TEXT_COLUMN, TARGET_COLUMN, *_OPTIONS, *POLICIES)
    default_seq_len: ClassVar = 512
    heeds_verdicts: ClassVar = True
    keeps_whole_questions: ClassVar = True

    text_column: str = ""
    target_column: str = ""
    has_usual_source: bool = False
    passage_column: str | UnsetType = UNSET  # it goes after a usual source, such as a question
    prefix: str | UnsetType = UNSET
    target_len: int | UnsetType = UNSET
    # Those of the languages that have chosen no column, and so are for the tokenizer alone.
    source_lang: str | UnsetType = UNSET
    target_lang: str | UnsetType = UNSET

    @classmethod
    def from_options(cls, given: dict[str, Any]) -> Self:
        names = column_names(given, "", (0, 1, 2))
        if len(names) == 2 and "target_column" in given:
            raise InputError("Give --text-column SOURCE,TARGET or --target-column, not both.")
        source, target = (*names, "", "")[:2]
        columns = {"text_column": source, "target_column": given.get("target_column", target)}
        return replace(cls(**given), **columns)

    @classmethod
    def remedies(cls, record: Fields, texts: list[str]) -> Iterator[dict[str, Any]]:
        nested = [column for column in texts if "." in column]
        return ({"text_column": ",".join(pair)} for pair in permutations(nested or texts, 2))

    def with_sample(self, sample: list[Fields]) -> Self:
        source = "" if self.text_column else _of_language(self.source_lang or "", sample)
        target = "" if self.target_column else _of_language(self.target_lang or "", sample)
        is_usual = not (self.text_column or source)
        passages = present(sample, PASSAGE_COLUMNS) if is_usual else []
        questions = [name for name in _SOURCES if name not in passages]
        has_passage = bool(passages and present(sample, questions))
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
        value = optional_value(fields, self.passage_column) if self.passage_column else None
        return "\n\n".join(text_of({"passage": t}, "passage") or "" for t in strings_in(value))

    def parts(self, fields: Fields) -> list[Part]:
        if (example := self.read(fields)) is None:
            return []
        source = text_of(fields, self.text_column) or ""
        if passage := self._passage(fields):
            asked = [Part("source", source), Part("passage", passage, ties="passage")]
        else:
            asked = [Part("source", source, ties="prompt")]
        return [exact_part("prefix", self.prefix or ""), *asked, Part("target", example[1])]

    def echoes(self, fields: Fields) -> bool:
        return same_text(text_of(fields, self.text_column), text_of(fields, self.target_column))

    def chose_its_prompt(self, reading: FieldUsage) -> bool:
        return self.has_usual_source

    def flag_for(self, name: str, reading: FieldUsage) -> str:
        return f"a --map function that puts it into {self.text_column!r}"

    def leaving_flag(self, name: str, reading: FieldUsage) -> str:
        if self.passage_column:
            return super().leaving_flag(name, reading)
        return f"--text-column {shlex.quote(self.text_column)}"

    def typed_texts(self, fields: Fields, staged: StagedTokenizer) -> list[str]:
        source, target = self.read(fields) or ("", "")
        return [source, _without_end(target, staged)]

    def advice(self, name: str, kind: FieldKind, reading: FieldUsage) -> str | None:
        holder = name.rpartition(".")[0]
        is_other_language = (
            holder and self.text_column.startswith(f"{holder}.") and "translation" in holder
        )
        return None if is_other_language else super().advice(name, kind, reading)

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
        # Those in --prefix, such as a sentinel or a language's tag, are typed on purpose.
        meant = any_of(staged.special_tokens_by_text).findall(self.prefix or "")
        return (
            replace(recipe, live_tokens=tuple(meant))
            if meant and not self.control_tokens
            else recipe
        )

    def columns(self, tokenizer: TokenizerInfo) -> Columns:
        (labels,) = written_labels(tokenizer).values()
        is_wide = labels.meaning == "target_ids" and (self.target_len or 0) > self.seq_len
        return INPUT_IDS | {"labels": replace(labels, width=self.target_len) if is_wide else labels}

    def read(self, fields: Fields) -> tuple[str, str] | None:
        source = text_of(fields, self.text_column) or ""
        target = text_of(fields, self.target_column) or ""
        if passage := self._passage(fields):
            source = f"{source}\n\n{passage}"
        return (source, target) if source.strip() and target.strip() else None

    def encode(self, examples: list[tuple[str, str]], encoder: Encoder) -> Encoded:
        prompting = Prompting(self, encoder, True, self.prefix or "", self.target_len or None)
        targets = [target for _, target in examples]
        if not self.control_tokens:
            shorter = [_without_end(target, encoder.staged) for target in targets]
            encoder.tally.counts["absorbed_end_tokens"] += sum(map(str.__ne__, targets, shorter))
            targets = shorter
        return prompting.rows([source for source, _ in examples], targets)
