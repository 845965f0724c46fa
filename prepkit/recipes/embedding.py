"""Pairs, triplets or scored pairs for an embedding model. Each text is encoded on its own."""

import json
import math
import shlex
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, Self

from msgspec.structs import replace

from prepkit.declarations import Option
from prepkit.errors import InputError, RecordError, unknown
from prepkit.recipes.base import MAX_DEFAULT_SEQ_LEN, RowRecipe, models_limit
from prepkit.recipes.encoded import Encoded
from prepkit.recipes.labels import label_key, score_of
from prepkit.recipes.options import (
    LABEL_COLUMN,
    PASSAGE_COLUMNS,
    POLICIES,
    TEXT_COLUMN,
    column_names,
    present,
)
from prepkit.recipes.reader import FittedRecipe
from prepkit.recipes.unused_fields import joining_flag
from prepkit.sources.fields.lookup import (
    fold,
    names_in,
    optional_value,
    require_column,
    text_of,
    value_of,
)
from prepkit.sources.fields.usage import Roles, flag_in, holds_prose
from prepkit.sources.parts import Part, exact_part
from prepkit.sources.records import Fields
from prepkit.sources.sampling import SlicedData
from prepkit.store.manifest import INPUT_IDS, ColumnInfo, Columns, FieldUsage, TokenizerInfo
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.framing import SpecialTokenTemplate
from prepkit.tokenize.staged import StagedTokenizer

_USUAL_PAIRS = (
    *(("anchor", "positive"), ("query", "positive"), ("query", "pos"), ("query", "passage")),
    *(("query", "document"), ("query", "response"), ("query", "answer"), ("question", "answer")),
    *(("sentence1", "sentence2"), ("question1", "question2"), ("text1", "text2")),
)
_NEGATIVES = ("negative", "neg", "negatives", "hard_negative", "rejected_response")
_SCORES = (
    *("score", "label", "similarity", "similarity_score", "relatedness_score", "relevance"),
    *("is_duplicate", "is_paraphrase", "is_similar", "is_relevant"),
)
_MAX_TEXTS = 64

NEGATIVES = Option(
    "negatives", int, "Keep this many of a query's hard negatives together in its row.", least=1
)
COLUMN_PREFIX = Option(
    "column_prefix",
    list[str],
    'COLUMN=TEXT starts each text of a column, such as "query=query: ". Repeat it for more. '
    "Negatives take the positive's.",
    takes_table=True,
)


class Example(NamedTuple):
    rows: list[list[str]]
    score: float | None
    spare_negatives: int = 0  # over --negatives, or below 0 if it has too few


def _prefixes(written: list[str]) -> dict[str, str]:
    prefixes = {}
    for column, equals, text in (entry.partition("=") for entry in written):
        if not equals:
            raise InputError(f"--column-prefix takes COLUMN=TEXT, not {column!r}.")
        is_quoted = len(text) > 1 and text[0] == text[-1] == '"'  # as a job file's table gives it
        try:
            prefixes[fold(column.strip())] = json.loads(text) if is_quoted else text
        except ValueError:
            raise InputError(f"--column-prefix {column}: {text} is not quoted as JSON.") from None
    return prefixes


def _texts(fields: Fields, column: str) -> list[str]:
    value = value_of(fields, column)
    found = (
        text_of({column: item}, column) for item in (value if isinstance(value, list) else [value])
    )
    return [text for text in found if text and text.strip()]


class Embedding(RowRecipe, frozen=True, kw_only=True, tag="embed"):
    summary: ClassVar = "Pairs, triplets or scored pairs, for an embedding model"
    options: ClassVar = (TEXT_COLUMN, LABEL_COLUMN, NEGATIVES, COLUMN_PREFIX, *POLICIES)
    counted: ClassVar = {
        "unused_negatives": (False, "negative(s) past --negatives were left out"),
        "repeated_negatives": (False, "record(s) have too few negatives, and repeat some"),
    }
    default_seq_len: ClassVar = MAX_DEFAULT_SEQ_LEN
    heeds_verdicts: ClassVar = True
    head: ClassVar = ""

    text_columns: tuple[str, ...] = ()
    label_column: str = ""  # none: the pairs have no score
    has_usual_columns: bool = False
    negatives: int = 0  # in a row. None given: one of each column
    prefixes: tuple[tuple[str, str], ...] = ()  # by the folded name of a column

    @classmethod
    def from_options(cls, given: dict[str, Any]) -> Self:
        names = column_names(given, "", tuple(range(_MAX_TEXTS + 1)))
        if len(names) == 1:
            raise InputError("Here --text-column takes two columns or more: A,B or A,B,NEGATIVE.")
        if given.get("negatives", 0) > _MAX_TEXTS - 2:
            raise InputError(f"--negatives must be at most {_MAX_TEXTS - 2}.")
        return cls(
            text_columns=names,
            label_column=given.get("label_column", ""),
            negatives=given.get("negatives", 0),
            prefixes=tuple(sorted(_prefixes(given.get("column_prefix", [])).items())),
        )

    @classmethod
    def remedies(cls, record: Fields, texts: list[str]) -> Iterator[dict[str, Any]]:
        prose = [column for column in texts if holds_prose(optional_value(record, column))]
        yield {"text_column": ",".join(prose if len(prose) > 1 else texts)}

    def _usual_columns(self, sample: list[Fields]) -> tuple[str, ...]:
        pair = next((pair for pair in _USUAL_PAIRS if len(present(sample, pair)) == 2), None)
        names = dict.fromkeys(name for fields in sample for name in names_in(fields))
        if pair is None and sample:
            raise InputError(
                "The data has no columns anchor and positive. Name yours, as --text-column A,B or "
                f"A,B,NEGATIVE: {', '.join(list(names)[:20])}."
            )
        negatives = (name for name in names if fold(name).rstrip("_0123456789") in _NEGATIVES)
        return *(pair or _USUAL_PAIRS[0]), *negatives

    def learn(self, data: SlicedData) -> FittedRecipe:
        sample = data.first_records(everywhere=True)
        columns, label = self.text_columns or self._usual_columns(sample), self.label_column
        if label:
            require_column("--label-column", label, sample)
        elif len(columns) == 2:
            label = next(iter(present(sample, _SCORES)), "")
        if self.negatives and len(columns) < 3:
            raise InputError(
                "--negatives needs a column of negatives. Name it, as --text-column A,B,NEGATIVE."
            )
        for name, _ in self.prefixes:
            if name not in map(fold, columns):
                raise unknown("column in --column-prefix:", name, columns)
        recipe = replace(self, text_columns=columns, label_column=label)
        return FittedRecipe(replace(recipe, has_usual_columns=not self.text_columns))

    def seq_len_for(self, staged: StagedTokenizer) -> int:
        return models_limit(staged)

    def chose_its_prompt(self, reading: FieldUsage) -> bool:
        return self.has_usual_columns

    def leaving_flag(self, name: str, reading: FieldUsage) -> str:
        return f"--text-column {shlex.quote(','.join(self.text_columns))}"

    def _names(self, texts: int) -> list[str]:
        """Return what each of so many texts is."""
        more = (f"negative_{number}" for number in range(2, _MAX_TEXTS))
        return ["anchor", "second" if self.label_column else "positive", "negative", *more][:texts]

    @property
    def _sides(self) -> list[str]:
        """What each of a row's texts after the first is."""
        return self._names(self.negatives + 2 if self.negatives else len(self.text_columns))[1:]

    @property
    def _column_prefixes(self) -> list[str]:
        """A negative with another prefix than the positive's could be told from it by that."""
        given = dict(self.prefixes)
        anchor, positive, *negatives = map(fold, self.text_columns)
        usual = given.get(positive, "")
        return [given.get(anchor, ""), usual, *(given.get(name, usual) for name in negatives)]

    @property
    def text_fields(self) -> list[str]:
        return list(self.text_columns)

    @property
    def roles(self) -> Roles:
        texts = zip(self.text_columns, self._names(len(self.text_columns)), strict=False)
        return *texts, *[(self.label_column, "score")] * bool(self.label_column)

    def parts(self, fields: Fields) -> list[Part]:
        if (example := self.read(fields)) is None:
            return []
        # A query is tied to its passages. Scored sentences pair in so many ways that all link up.
        is_linked = not self.label_column or fold(self.text_columns[1]) in PASSAGE_COLUMNS
        tied = self.text_columns[: 2 if is_linked else 1]
        texts = [
            Part(role, text, ties="passage" if column in tied else None)
            for column, role in zip(self.text_columns, self._names(_MAX_TEXTS), strict=False)
            for text in _texts(fields, column)
        ]
        return [*texts, exact_part("score", example.score)]

    def echoes(self, fields: Fields) -> bool:
        anchor, positive = (_texts(fields, column) for column in self.text_columns[:2])
        return anchor == positive

    def flag_for(self, name: str, reading: FieldUsage) -> str:
        return f"{joining_flag(name, self.text_columns)} if it is a negative"

    def frame(self, staged: StagedTokenizer) -> SpecialTokenTemplate | None:
        return staged.single

    def columns(self, tokenizer: TokenizerInfo) -> Columns:
        others = {
            f"{s}_input_ids": ColumnInfo("ids", mask=f"{s}_attention_mask") for s in self._sides
        }
        return INPUT_IDS | others | ({"labels": ColumnInfo("score")} if self.label_column else {})

    def read(self, fields: Fields) -> Example | None:
        """Where columns hold lists, the shorter ones are repeated until every text has a row."""
        sides = [
            [prefix + text for text in _texts(fields, column)]
            for column, prefix in zip(self.text_columns, self._column_prefixes, strict=True)
        ]
        if not all(sides[:2]):
            return None
        negatives = [text for side in sides[2:] for text in side]
        if not (all(sides) or (self.negatives and negatives)):
            raise RecordError(f"it has no text in {self.text_columns[sides.index([])]!r}")
        if self.negatives:
            sides[2:] = [[negatives[at % len(negatives)]] for at in range(self.negatives)]
        spare = len(negatives) - self.negatives if self.negatives else 0
        rows = [[side[at % len(side)] for side in sides] for at in range(max(map(len, sides)))]
        value = optional_value(fields, self.label_column) if self.label_column else None
        if (flag := flag_in(value)) is not None:
            value = float(flag)
        key = label_key(value)
        return Example(rows, None if key is None else score_of(value, key, None), spare)

    def encode(self, examples: list[Example], encoder: Encoder) -> Encoded:
        framer, shorten = self.framer(encoder.staged), encoder.staged.truncation.shorten
        room, names = self.seq_len - framer.overhead, [f"{side}_input_ids" for side in self._sides]
        ids = iter(encoder.encode([text for e in examples for row in e.rows for text in row]))
        result = Encoded()
        for index, example in enumerate(examples):
            rows = [[next(ids) for _ in row] for row in example.rows]
            lost = sum(max(len(text) - room, 0) for row in rows for text in row)
            if not self.keeps(result, index, lost, encoder):
                continue
            encoder.tally.counts["unused_negatives"] += max(example.spare_negatives, 0)
            encoder.tally.counts["repeated_negatives"] += example.spare_negatives < 0
            score = {"labels": math.nan if example.score is None else example.score}
            is_unlabelled = bool(self.label_column) and example.score is None
            encoder.tally.counts["unlabelled_rows"] += len(rows) * is_unlabelled
            for row in rows:
                first, *others = (framer.fill(shorten(text, room)) for text in row)
                cells: dict[str, Any] = dict(zip(names, others, strict=True))
                result.add(index, first, **cells, **(score if self.label_column else {}))
        return result
