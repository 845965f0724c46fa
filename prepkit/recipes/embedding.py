"""Pairs, triplets or scored pairs for an embedding model. Each text is encoded on its own."""

import json
import math
import shlex
from collections import Counter
from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any, ClassVar, NamedTuple, Self

from msgspec.structs import replace

from prepkit.declarations import Option
from prepkit.errors import InputError, RecordError, unknown
from prepkit.recipes.base import MAX_DEFAULT_SEQ_LEN, RowRecipe, default_row_length
from prepkit.recipes.class_lists import FLAG_WORDS
from prepkit.recipes.encoded import Encoded
from prepkit.recipes.labels import label_key, score_of
from prepkit.recipes.options import (
    LABEL_COLUMN,
    PASSAGE_COLUMNS,
    POLICIES,
    TEXT_COLUMN,
    column_names,
    columns_present,
)
from prepkit.recipes.pair_labels import find_pair_label
from prepkit.recipes.reader import FittedRecipe, same_text
from prepkit.recipes.unused_fields import joining_flag
from prepkit.sources.fields.lookup import (
    fold,
    names_in,
    optional_value,
    require_column,
    text_of,
    value_of,
)
from prepkit.sources.fields.usage import Roles, holds_prose
from prepkit.sources.parts import DocumentPart, exact_part
from prepkit.sources.records import Fields
from prepkit.sources.sampling import SlicedData
from prepkit.store.column_info import INPUT_IDS, ColumnInfo, Columns
from prepkit.store.manifest import FieldUsage, TokenizerInfo
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.framing import SpecialTokenTemplate
from prepkit.tokenize.staged import StagedTokenizer

_USUAL_PAIRS = (
    ("anchor", "positive"),
    ("query", "positive"),
    ("query", "pos"),
    ("query", "passage"),
    ("query", "document"),
    ("query", "response"),
    ("query", "answer"),
    ("question", "answer"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("text1", "text2"),
)
_NEGATIVE_COLUMNS = ("negative", "neg", "negatives", "hard_negative", "rejected_response")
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


class EmbeddingExample(NamedTuple):
    """A record's rows, each a list of an anchor, a positive and any negatives."""

    rows: list[list[str]]
    score: float | None
    spare_negatives: int = 0  # how many it has over --negatives; below 0 if it has too few


def _parse_prefixes(entries: list[str]) -> dict[str, str]:
    """Return the prefixes of --column-prefix, by the folded names of their columns."""
    prefixes = {}
    for entry in entries:
        column, equals, text = entry.partition("=")
        if not equals:
            raise InputError(f"--column-prefix takes COLUMN=TEXT, not {column!r}.")
        is_quoted = len(text) > 1 and text[0] == text[-1] == '"'  # as a job file's table gives it
        try:
            prefixes[fold(column.strip())] = json.loads(text) if is_quoted else text
        except ValueError:
            raise InputError(f"--column-prefix {column}: {text} is not quoted as JSON.") from None
    return prefixes


def _texts_in(fields: Fields, column: str) -> list[str]:
    """Return a column's text, or those of its list, without the blank ones."""
    value = value_of(fields, column)
    items = value if isinstance(value, list) else [value]
    texts = (text_of({column: item}, column) for item in items)
    return [text for text in texts if text and text.strip()]


def _usual_columns(sample: list[Fields]) -> tuple[str, ...]:
    """Return the first usual pair of columns that the data has, and then those of negatives."""
    pair = next((pair for pair in _USUAL_PAIRS if len(columns_present(sample, pair)) == 2), None)
    names = dict.fromkeys(name for fields in sample for name in names_in(fields))
    if pair is None and sample:
        raise InputError(
            "The data has no columns anchor and positive. Name yours, as --text-column A,B or "
            f"A,B,NEGATIVE: {', '.join(list(names)[:20])}."
        )
    negatives = (name for name in names if fold(name).rstrip("_0123456789") in _NEGATIVE_COLUMNS)
    return *(pair or _USUAL_PAIRS[0]), *negatives


class Embedding(RowRecipe, frozen=True, kw_only=True, tag="embed"):
    """The `embed` recipe."""

    summary: ClassVar = "Pairs, triplets or scored pairs, for an embedding model"
    options: ClassVar = (TEXT_COLUMN, LABEL_COLUMN, NEGATIVES, COLUMN_PREFIX, *POLICIES)
    counted: ClassVar = {
        "unused_negatives": (
            False,
            "negative past --negatives was left out",
            "negatives past --negatives were left out",
        ),
        "repeated_negatives": (
            False,
            "record has too few negatives, and repeats some",
            "records have too few negatives, and repeat some",
        ),
        "identical_pairs": (
            False,
            "row has the same text as anchor and positive",
            "rows have the same text as anchor and positive",
        ),
        "false_negatives": (
            True,
            "row has a negative that is also its anchor or positive",
            "rows have a negative that is also their anchor or positive",
        ),
    }
    default_seq_len: ClassVar = MAX_DEFAULT_SEQ_LEN
    checks_quality_flags: ClassVar = True
    head: ClassVar = ""

    text_columns: tuple[str, ...] = ()
    label_column: str = ""  # empty if the pairs have no score
    has_usual_columns: bool = False
    negatives: int = 0  # how many a row has; with 0, it has one from each column of negatives
    prefixes: tuple[tuple[str, str], ...] = ()  # by the folded name of a column

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        names = column_names(options, "", tuple(range(_MAX_TEXTS + 1)))
        if len(names) == 1:
            raise InputError("Here --text-column takes two columns or more: A,B or A,B,NEGATIVE.")
        if options.get("negatives", 0) > _MAX_TEXTS - 2:
            raise InputError(f"--negatives must be at most {_MAX_TEXTS - 2}.")
        return cls(
            text_columns=names,
            label_column=options.get("label_column", ""),
            negatives=options.get("negatives", 0),
            prefixes=tuple(sorted(_parse_prefixes(options.get("column_prefix", [])).items())),
        )

    @classmethod
    def remedies(cls, record: Fields, texts: list[str]) -> Iterator[dict[str, Any]]:
        prose = [column for column in texts if holds_prose(optional_value(record, column))]
        yield {"text_column": ",".join(prose if len(prose) > 1 else texts)}

    def learn(self, data: SlicedData) -> FittedRecipe:
        sample = data.first_records(everywhere=True)
        columns = self.text_columns or _usual_columns(sample)
        label = self.label_column
        if label:
            require_column("--label-column", label, sample)
        elif len(columns) == 2:
            label = find_pair_label(data, sample, columns)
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
        return default_row_length(staged)

    def chose_its_columns(self, usage: FieldUsage) -> bool:
        return self.has_usual_columns

    def flag_to_leave_out(self, name: str, usage: FieldUsage) -> str:
        return f"--text-column {shlex.quote(','.join(self.text_columns))}"

    def _text_roles(self, count: int) -> list[str]:
        """Return the roles of the first `count` texts: anchor, positive, negative and so on."""
        second = "second" if self.label_column else "positive"
        further_negatives = (f"negative_{number}" for number in range(2, count - 1))
        return ["anchor", second, "negative", *further_negatives][:count]

    @property
    def _column_roles(self) -> Roles:
        return tuple(zip(self.text_columns, self._text_roles(len(self.text_columns)), strict=True))

    @property
    def _roles_after_anchor(self) -> list[str]:
        """The roles of a row's texts after the first, which name their stored columns."""
        count = self.negatives + 2 if self.negatives else len(self.text_columns)
        return self._text_roles(count)[1:]

    @property
    def _column_prefixes(self) -> list[str]:
        """Each column's prefix. Negatives take the positive's, so that it gives nothing away."""
        prefixes = dict(self.prefixes)
        anchor, positive, *negatives = map(fold, self.text_columns)
        of_positive = prefixes.get(positive, "")
        of_negatives = (prefixes.get(name, of_positive) for name in negatives)
        return [prefixes.get(anchor, ""), of_positive, *of_negatives]

    @property
    def text_fields(self) -> list[str]:
        return list(self.text_columns)

    @property
    def roles(self) -> Roles:
        if self.label_column:
            return *self._column_roles, (self.label_column, "score")
        return self._column_roles

    def parts(self, fields: Fields) -> list[DocumentPart]:
        example = self.read(fields)
        if example is None:
            return []
        # A query is tied to its passages. Scored sentences pair in so many ways that all link up.
        is_linked = not self.label_column or fold(self.text_columns[1]) in PASSAGE_COLUMNS
        tied = self.text_columns[: 2 if is_linked else 1]
        texts = [
            DocumentPart(role, text, ties="passage" if column in tied else None)
            for column, role in self._column_roles
            for text in _texts_in(fields, column)
        ]
        return [*texts, exact_part("score", example.score)]

    def echoes(self, fields: Fields) -> bool:
        anchor, positive = (_texts_in(fields, column) for column in self.text_columns[:2])
        return len(anchor) == len(positive) and all(map(same_text, anchor, positive))

    def flag_to_use(self, name: str, usage: FieldUsage) -> str:
        return f"{joining_flag(name, self.text_columns)} if it is a negative"

    def frame(self, staged: StagedTokenizer) -> SpecialTokenTemplate | None:
        return staged.single

    def columns(self, tokenizer: TokenizerInfo) -> Columns:
        columns = dict(INPUT_IDS)
        for role in self._roles_after_anchor:
            columns[f"{role}_input_ids"] = ColumnInfo("ids", mask=f"{role}_attention_mask")
        if self.label_column:
            columns["labels"] = ColumnInfo("score")
        return columns

    def _score(self, fields: Fields) -> float | None:
        if not self.label_column:
            return None
        value = optional_value(fields, self.label_column)
        key = label_key(value)
        if key is None:
            return None
        if key.casefold() in FLAG_WORDS:
            return FLAG_WORDS[key.casefold()]
        return score_of(value, key, None)

    def read(self, fields: Fields) -> EmbeddingExample | None:
        """Return a record's rows. Shorter lists of texts are repeated until each text has a row."""
        sides = [
            [prefix + text for text in _texts_in(fields, column)]
            for column, prefix in zip(self.text_columns, self._column_prefixes, strict=True)
        ]
        if not all(sides[:2]):
            return None
        negatives = [text for side in sides[2:] for text in side]
        if not (all(sides) or (self.negatives and negatives)):
            raise RecordError(f"it has no text in {self.text_columns[sides.index([])]!r}")
        spare_negatives = 0
        if self.negatives:
            sides[2:] = [[text] for text in islice(cycle(negatives), self.negatives)]
            spare_negatives = len(negatives) - self.negatives
        row_count = max(map(len, sides))
        rows = [[side[index % len(side)] for side in sides] for index in range(row_count)]
        return EmbeddingExample(rows, self._score(fields), spare_negatives)

    def _count(self, example: EmbeddingExample, counts: Counter[str]) -> None:
        """Add to the counts that the run reports."""
        if example.spare_negatives > 0:
            counts["unused_negatives"] += example.spare_negatives
        elif example.spare_negatives < 0:
            counts["repeated_negatives"] += 1
        if self.label_column and example.score is None:
            counts["unlabelled_rows"] += len(example.rows)
        for anchor, positive, *negatives in example.rows:
            if anchor == positive and not self.label_column:
                counts["identical_pairs"] += 1
            if anchor in negatives or positive in negatives:
                counts["false_negatives"] += 1

    def encode(self, examples: list[EmbeddingExample], encoder: Encoder) -> Encoded:
        framer = self.framer(encoder.staged)
        shorten = encoder.staged.truncation.shorten
        room = self.seq_len - framer.overhead
        columns = [f"{role}_input_ids" for role in self._roles_after_anchor]
        texts = [text for example in examples for row in example.rows for text in row]
        encoded = iter(encoder.encode(texts))
        result = Encoded()
        for index, example in enumerate(examples):
            rows = [[next(encoded) for _ in row] for row in example.rows]
            lost = sum(max(len(ids) - room, 0) for row in rows for ids in row)
            if not self.keeps(result, index, lost, encoder):
                continue
            self._count(example, encoder.tally.counts)
            for row in rows:
                anchor, *others = (framer.fill(shorten(ids, room)) for ids in row)
                cells: dict[str, Any] = dict(zip(columns, others, strict=True))
                if self.label_column:
                    cells["labels"] = math.nan if example.score is None else example.score
                result.add(index, anchor, **cells)
        return result
