"""Classification and regression on one text or a pair; text to text for T5 and its kin."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, ClassVar, Self

import numpy as np
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from prepkit.declarations import Option
from prepkit.errors import InputError, RecordError, suggest
from prepkit.kernels.columns import UNLABELLED
from prepkit.recipes.annotation_tools import REJECTED, find_review_column, is_rejected
from prepkit.recipes.base import MAX_DEFAULT_SEQ_LEN, TOO_LONG, RowRecipe, default_row_length
from prepkit.recipes.encoded import Encoded, Row, framed_inputs, written_labels
from prepkit.recipes.label_scan import find_labels, label_cells, text_sides, texts_of
from prepkit.recipes.labels import DecimalMark, label_key, score_of
from prepkit.recipes.options import (
    LABEL_COLUMN,
    LABELS,
    PASSAGE_COLUMNS,
    POLICIES,
    TEXT_COLUMN,
    column_names,
    columns_present,
)
from prepkit.recipes.reader import FittedRecipe, same_text
from prepkit.recipes.unused_fields import joining_flag
from prepkit.sources.fields.columns import FieldColumns
from prepkit.sources.fields.lookup import fold, optional_value
from prepkit.sources.fields.usage import Roles
from prepkit.sources.parts import DocumentPart, exact_part
from prepkit.sources.records import Fields
from prepkit.sources.sampling import SlicedData
from prepkit.store.column_info import ColumnInfo, Columns, Meaning
from prepkit.store.manifest import FieldUsage, TokenizerInfo
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.framing import SpecialTokenTemplate, TemplateFiller
from prepkit.tokenize.staged import StagedTokenizer

MULTI_LABEL = Option(
    "multi_label",
    bool,
    "A record has any number of classes: in a list, a joined cell, or --label-column A,B,C.",
)


_SECOND_TEXTS = ("text_pair", "text2", "text_b", "hypothesis")


class LabelledText(Struct, gc=False):
    """A text or a pair, with the number of its class, its score, or None if it has no label."""

    texts: Sequence[str]
    label: float | None
    is_rejected: ClassVar[bool] = False


class RejectedText(LabelledText, gc=False):
    """A text whose annotator rejected it, so that it gives no row."""

    is_rejected: ClassVar[bool] = True


class LabelledColumns(Sequence[LabelledText]):
    """A batch of examples, held as a list of texts for each side and a list of labels."""

    def __init__(self, sides: list[list[str]], labels: list[float | None]) -> None:
        self.sides = sides
        self.labels = labels

    @classmethod
    def of(cls, examples: Sequence[LabelledText], side_count: int) -> "LabelledColumns":
        if isinstance(examples, LabelledColumns):
            return examples
        sides = [[example.texts[side] for example in examples] for side in range(side_count)]
        return cls(sides, [example.label for example in examples])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return LabelledColumns([side[index] for side in self.sides], self.labels[index])
        return LabelledText([side[index] for side in self.sides], self.labels[index])


@cache
def label_ids(names: tuple[str, ...], numbered: tuple[str, ...]) -> dict[str | None, int | None]:
    """Return each label's class. `numbered` is what the source's numbers stand for, if any."""
    by_name = {name: index for index, name in enumerate(names)}
    indices = {
        str(number): by_name[name] for number, name in enumerate(numbered) if name in by_name
    }
    # A source of indices with names such as "1" to "5" still means the index.
    return {None: None, "-1": None} | by_name | indices


class Classify(RowRecipe, frozen=True, kw_only=True, tag="classify"):
    """Classification if there are `labels`, and otherwise regression."""

    summary: ClassVar = "A class or a score for a text or a pair"
    reads_columns: ClassVar = True
    default_seq_len: ClassVar = MAX_DEFAULT_SEQ_LEN
    options: ClassVar = (TEXT_COLUMN, LABEL_COLUMN, LABELS, MULTI_LABEL, *POLICIES)

    text_columns: tuple[str, ...] = ("text",)
    label_column: str = "label"
    labels: tuple[str, ...] = ()  # none: regression
    by_index: bool = False  # the source holds positions in `labels`, not the names
    unlabelled_score: float | None = None
    # For text to text: a format string over the texts, the answers, and the step of a score.
    prompt: str = ""
    words: tuple[str, ...] = ()
    score_step: float | None = None
    declared: tuple[str, ...] | UnsetType = UNSET  # what the positions mean, if not `labels`
    decimal_mark: DecimalMark | UnsetType = UNSET
    review_column: str | UnsetType = UNSET  # Prodigy's, which may say that a record is rejected

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        names = column_names(options, "text", (1, 2))
        return cls(text_columns=names, label_column=options.get("label_column", "label"))

    @classmethod
    def remedies(cls, record: Fields, texts: list[str]) -> Iterator[dict[str, Any]]:
        if any(isinstance(value, list) for value in record.values()):
            yield from ({"multi_label": True}, {"recipe": "ner"})
        yield from super().remedies(record, texts)

    def learn(self, data: SlicedData) -> FittedRecipe:
        columns = self.text_columns
        if "text_column" not in data.options:
            columns = (*columns, *columns_present(data.first_records(), _SECOND_TEXTS)[:1])
        labels = find_labels(data, columns, self.label_column)
        recipe = replace(self, text_columns=columns, **labels)
        return FittedRecipe(recipe.with_review_column(data.first_records(everywhere=True)))

    def with_review_column(self, sample: list[Fields]) -> Self:
        """Return the recipe for Prodigy's export, if that is what some records come from."""
        is_prodigys = find_review_column(sample) == "answer" and "answer" not in self.fields
        return replace(self, review_column="answer") if is_prodigys else self

    def seq_len_for(self, staged: StagedTokenizer) -> int:
        return default_row_length(staged)

    def parts(self, fields: Fields) -> list[DocumentPart]:
        if (example := self.read(fields)) is None:
            return []
        # A pair goes by its passage, or else by its first text, such as a premise or a query.
        is_passage = [fold(name) in PASSAGE_COLUMNS for name in self.text_columns]
        tied_side = is_passage.index(True) if any(is_passage) else 0
        texts = [
            DocumentPart("text", text, ties="passage" if side == tied_side else None)
            for side, text in enumerate(example.texts)
        ]
        return [*texts, exact_part("label", self._label_of(example))]

    def _label_of(self, example: Any) -> object:
        """Return an example's class by name, as two datasets may number theirs differently."""
        if example.is_rejected:
            return REJECTED
        is_class = self.labels and example.label is not None
        return self.labels[int(example.label)] if is_class else example.label

    def echoes(self, fields: Fields) -> bool:
        label = optional_value(fields, self.label_column)
        return any(same_text(optional_value(fields, name), label) for name in self.text_columns)

    @property
    def text_fields(self) -> list[str]:
        return list(self.text_columns)

    @property
    def roles(self) -> Roles:
        roles = (*super().roles, (self.label_column, "label"))
        return (*roles, (self.review_column, "review")) if self.review_column else roles

    @property
    def class_columns(self) -> list[str]:
        return [self.label_column]

    def flag_to_use(self, name: str, reading: FieldUsage) -> str:
        return joining_flag(name, self.text_columns) if len(self.text_columns) == 1 else "--map"

    @property
    def label_names(self) -> list[str]:
        return list(self.labels)

    def columns(self, tokenizer: TokenizerInfo) -> Columns:
        meaning: Meaning = "class" if self.labels else "score"
        if tokenizer.family != "seq2seq":
            return framed_inputs(tokenizer) | {"labels": ColumnInfo(meaning)}
        source = {"source_label": ColumnInfo(meaning, in_batch=False)}
        return framed_inputs(tokenizer) | written_labels(tokenizer) | source

    def frame(self, staged: StagedTokenizer) -> SpecialTokenTemplate | None:
        is_pair = len(self.text_columns) == 2 and staged.info.family != "seq2seq"
        return staged.pair if is_pair else staged.single

    def _label(self, value: object) -> float | None:
        """Return the class's number or the score that a cell gives, or None for no label."""
        key = label_key(value)
        if self.labels:
            ids = label_ids(self.labels, (self.declared or self.labels) if self.by_index else ())
            if key not in ids:
                raise RecordError(f"its label {key!r} is unknown. {suggest(str(key), self.labels)}")
            return ids[key]
        score = None if key is None else score_of(value, key, self.decimal_mark or None)
        return None if score == self.unlabelled_score else score

    def read(self, fields: Fields) -> LabelledText | None:
        texts = texts_of(fields, self.text_columns)
        if not texts:
            return None
        if is_rejected(fields, self.review_column or ""):
            return RejectedText(texts, None)
        return LabelledText(texts, self._label(optional_value(fields, self.label_column)))

    def read_columns(self, columns: FieldColumns) -> LabelledColumns | None:
        sides = text_sides(columns, self.text_columns)
        cells = label_cells(columns, self.label_column)
        if self.review_column or not (sides and cells):
            return None
        label_of_cell = {cell: self._label(cell) for cell in set(cells)}
        return LabelledColumns(sides, list(map(label_of_cell.__getitem__, cells)))

    def _prompt(self, texts: Sequence[str]) -> str:
        """Return the one input that a text-to-text model is given for a text or a pair."""
        if self.prompt:
            return self.prompt.format(*texts)
        return " ".join(map("{}: {}".format, self.text_columns, texts))

    def _answer(self, label: float) -> str:
        """Return a label as a text-to-text model writes it."""
        if self.labels:
            return (self.words or self.labels)[int(label)]
        step = self.score_step
        return f"{round(label / step) * step:.1f}" if step else f"{label:g}"

    def framed_rows(self, sides: list[list[str]], encoder: Encoder) -> Encoded:
        """Return a row for each text, or for each pair of the two sides' texts."""
        staged = encoder.staged
        framer = self.framer(staged)
        whole_sides = [encoder.encode_flat(texts) for texts in sides]
        whole_lengths = [ids.lengths for ids in whole_sides]
        kept_lengths = staged.truncation.kept(whole_lengths, self.seq_len - framer.overhead)
        text_tokens = np.sum(kept_lengths, axis=0)
        lost_tokens = np.sum(whole_lengths, axis=0) - text_tokens

        result = Encoded()
        is_empty = text_tokens + framer.overhead == 0
        is_too_long = (lost_tokens > 0) & (self.overlong == "drop")
        result.drop(is_empty, "empty")
        result.drop(is_too_long, TOO_LONG)
        is_kept = ~(is_empty | is_too_long)
        for tokens in lost_tokens[is_kept & (lost_tokens > 0)].tolist():
            encoder.tally.shorten(tokens)

        keep_end = staged.truncation.side == "left"
        kept_sides = (
            ids.shortened(lengths, keep_end=keep_end).take(is_kept)
            for ids, lengths in zip(whole_sides, kept_lengths, strict=True)
        )
        rows, types = framer.fill_all(*kept_sides)
        result.add_all(is_kept, input_ids=rows)
        if staged.info.token_types:
            result.cells["token_type_ids"] = types
        return result

    def encode(self, examples: Sequence[Any], encoder: Encoder) -> Encoded:
        if not self.review_column:
            return self.encode_accepted(examples, encoder)
        accepted = [index for index, example in enumerate(examples) if not example.is_rejected]
        result = self.encode_accepted([examples[index] for index in accepted], encoder)
        result.origins = [accepted[origin] for origin in result.origins]
        result.dropped = {accepted[origin]: reason for origin, reason in result.dropped.items()}
        result.drop(np.array([example.is_rejected for example in examples]), REJECTED)
        return result

    def encode_accepted(self, examples: Sequence[Any], encoder: Encoder) -> Encoded:
        """Return the rows of examples that no annotator has rejected."""
        staged = encoder.staged
        batch = LabelledColumns.of(examples, len(self.text_columns))
        is_text_to_text = staged.info.family == "seq2seq"
        sides = batch.sides
        if is_text_to_text:
            sides = [list(map(self._prompt, zip(*sides, strict=True)))]
        result = self.framed_rows(sides, encoder)

        labels = batch.labels
        if result.dropped:
            labels = [labels[index] for index in result.origins]
        counts = Counter(labels)
        unlabelled = counts.pop(None, 0)
        encoder.tally.counts["unlabelled_rows"] += unlabelled
        if self.labels:
            for number, count in counts.items():
                encoder.tally.labels[self.labels[int(number or 0)]] += count
        stored = labels
        if unlabelled:
            missing = UNLABELLED if self.labels else math.nan
            stored = [missing if label is None else label for label in labels]

        if is_text_to_text:
            framer = TemplateFiller(staged.target or staged.single)
            result.cells["labels"] = self._targets(labels, encoder, framer)
            result.cells["source_label"] = stored
        else:
            result.cells["labels"] = stored
        return result

    def _targets(
        self, labels: list[float | None], encoder: Encoder, framer: TemplateFiller
    ) -> list[Row]:
        """Return the ids that a text-to-text model must write for each label."""
        distinct = sorted({label for label in labels if label is not None})
        answers = encoder.encode(list(map(self._answer, distinct)), count=False)
        rows = dict(zip(distinct, map(framer.fill, answers), strict=True))
        # Labels that differ only in letters that the vocabulary lacks would become one class.
        if self.labels and any(encoder.staged.unk_id in answer for answer in answers):
            raise InputError(
                f"The tokenizer {encoder.staged.info.name} cannot spell the labels "
                f"{', '.join(self.labels)}. Rename them, with --map for instance."
            )
        if any(len(answer) + framer.overhead > self.seq_len for answer in answers):
            raise InputError(f"A label's name is longer than --seq-len {self.seq_len}. Raise it.")
        return [[] if label is None else rows[label] for label in labels]
