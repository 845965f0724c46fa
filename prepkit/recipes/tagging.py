"""Token classification, as in NER: a tag for each word, on the word's first token.

A long sentence goes on in further rows. Each word is labelled in just one of them, and
`word_ids` and `window` lead from a row's predictions back to its record's words.
"""

import logging
import re
from contextlib import suppress
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from msgspec.structs import replace

from prepkit.errors import InputError, RecordError, counted, suggest
from prepkit.kernels.columns import IGNORE, Array
from prepkit.recipes.annotation_tools import (
    REJECTED,
    agreed_spans,
    are_label_studio_annotations,
    find_review_column,
    is_rejected,
    is_reviewed,
    label_studio_spans,
)
from prepkit.recipes.base import RowRecipe
from prepkit.recipes.classify import label_ids
from prepkit.recipes.encoded import Encoded, framed_inputs
from prepkit.recipes.label_scan import (
    classes_from_options,
    declared_classes,
    distinct_labels,
    log_classes,
)
from prepkit.recipes.labels import label_key, numbered_classes, numbering
from prepkit.recipes.options import LABEL_COLUMN, LABELS, POLICIES, STRIDE, TEXT_COLUMN
from prepkit.recipes.reader import FittedRecipe
from prepkit.recipes.span_offsets import (
    OFFSETS,
    AnnotatedText,
    OffsetScheme,
    cuts_word,
    infer_scheme,
)
from prepkit.recipes.spans import OUTSIDE, parse_span, tagged_words
from prepkit.recipes.tag_columns import TAG_COLUMNS, WORD_COLUMNS, as_list, find_tag_columns
from prepkit.recipes.word_tokens import (
    WordTokens,
    encode_texts,
    encode_words,
    give_entities_a_start,
    token_windows,
)
from prepkit.sources.fields.lookup import is_null, optional_value, split_commas, text_of, value_of
from prepkit.sources.fields.usage import Roles
from prepkit.sources.parts import DocumentPart, exact_part
from prepkit.sources.records import Fields
from prepkit.sources.sampling import SlicedData
from prepkit.store.column_info import NUMBER, ColumnInfo, Columns
from prepkit.store.manifest import FieldKind, FieldUsage, TokenizerInfo
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.framing import SpecialTokenTemplate
from prepkit.tokenize.staged import StagedTokenizer

log = logging.getLogger("prepkit")

_OFFSET_SAMPLE = 1000  # records of each file
_NO_TAG = "-1"

_Annotation = Literal["labelled", "unlabelled", "rejected"]


class Sentence(NamedTuple):
    """A record's words, and the class of each."""

    words: list[str]
    tags: list[int] | None = None  # None in a record that has none
    text: str | None = None  # with spans: the text that was divided into the words
    word_ends: tuple[int, ...] = ()  # with spans: where each word ends in the text
    spans_inside_words: int = 0
    is_rejected: bool = False  # by its annotator, so it gives no row


def _tag_order(tag: str) -> tuple[bool, str, str]:
    """Sort O first, and then by the kind of entity."""
    return tag != OUTSIDE, tag.partition("-")[2], tag


def _complete_iob2(labels: tuple[str, ...]) -> tuple[str, ...]:
    """Return O, and a B- and an I- tag for each entity. A complete set keeps its order."""
    entities = dict.fromkeys(re.sub("^[BI]-", "", tag) for tag in labels if tag != OUTSIDE)
    complete = (OUTSIDE, *(f"{mark}-{entity}" for entity in entities for mark in "BI"))
    return labels if set(labels) == set(complete) else complete


class Tagging(RowRecipe, frozen=True, kw_only=True, tag="ner"):
    """The `ner` recipe. A record has words and their tags, or a text and its entities' spans."""

    version: ClassVar = 2
    summary: ClassVar = "A tag for each word, such as its named entity"
    options: ClassVar = (TEXT_COLUMN, LABEL_COLUMN, LABELS, OFFSETS, STRIDE, *POLICIES)
    default_seq_len: ClassVar = 512
    takes_conll: ClassVar = True
    points_into_text: ClassVar = True
    counted: ClassVar = {
        "further_windows": (
            False,
            "row continues a sentence that is longer than a row",
            "rows continue sentences that are longer than a row",
        ),
        "words_without_token": (
            True,
            "word starts no token of its own, and so has no label",
            "words start no token of their own, and so have no label",
        ),
        "spans_inside_words": (
            True,
            "span starts or ends inside a word, so its offsets may be wrong",
            "spans start or end inside a word, so their offsets may be wrong",
        ),
    }

    text_column: str = ""
    label_column: str = ""
    labels: tuple[str, ...] = ()
    numbered: tuple[str, ...] = ()  # what the data's numbers stand for
    has_spans: bool = False
    stride: int = 0
    offsets: OffsetScheme = OffsetScheme()
    review_column: str = ""  # an annotation tool's, which says that a record was seen or rejected

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        recipe = cls(**{name: options[name] for name in options.keys() - {"labels", "offsets"}})
        if words := split_commas(options.get("offsets")):
            return replace(recipe, offsets=OffsetScheme.parse(words))
        return recipe

    def _with_columns(self, sample: list[Fields]) -> Self:
        columns = find_tag_columns(sample, self.text_column, self.label_column)
        if self.offsets.is_stated and not columns.has_spans:
            raise InputError(f"--offsets goes with spans, and {columns.tags!r} holds tags.")
        return replace(
            self,
            text_column=columns.text,
            label_column=columns.tags,
            has_spans=columns.has_spans,
            review_column=find_review_column(sample) if columns.has_spans else "",
        )

    def _with_offsets(self, data: SlicedData) -> Self:
        """Return the recipe with the way of counting that fits the first records' spans."""
        sample = []
        for files in data.files.values():
            for fields in data.sample(files, _OFFSET_SAMPLE).contents:
                with suppress(RecordError):  # reading the record will name its line
                    if isinstance(fields, dict):
                        sample.append(self._annotated_text(fields)[0])
        scheme = infer_scheme(sample, self.label_column)
        if not scheme.is_usual:
            log.info("The offsets in %r are read as %s.", self.label_column, scheme)
        return replace(self, offsets=scheme)

    def _scanned_tags(self, data: SlicedData) -> tuple[str, ...]:
        """Read all the data, and return its tags in the order of their classes."""
        tags = distinct_labels(
            data,
            self.fields,
            lambda fields: self._parse(fields)[1] or [],
            label_column=self.label_column,
            purpose=(self.has_spans, self.offsets),
        )
        tags = [tag for tag in tags if tag not in (_NO_TAG, str(IGNORE))]
        return numbered_classes(tags) or tuple(sorted(tags, key=_tag_order))

    def learn(self, data: SlicedData) -> FittedRecipe:
        recipe = self._with_columns(data.first_records(everywhere=True))
        if recipe.has_spans and not recipe.offsets.is_stated:
            recipe = recipe._with_offsets(data)
        for files in data.files.values():
            data.peek(files, recipe._parse)
        declared = () if recipe.has_spans else declared_classes(data, recipe.label_column)
        labels = classes_from_options(data) or declared or recipe._scanned_tags(data)
        if recipe.has_spans:
            labels = _complete_iob2(labels)
        log_classes(labels)
        return FittedRecipe(replace(recipe, labels=labels, numbered=numbering(labels, declared)))

    @property
    def roles(self) -> Roles:
        if not self.has_spans:
            return (self.text_column, "words"), (self.label_column, "tags")
        roles = (self.text_column, "text"), (self.label_column, "spans")
        return (*roles, (self.review_column, "review")) if self.review_column else roles

    @property
    def class_columns(self) -> list[str]:
        return [self.label_column] if self.label_column else list(TAG_COLUMNS)

    @property
    def label_names(self) -> list[str]:
        return list(self.labels)

    def parts(self, fields: Fields) -> list[DocumentPart]:
        sentence = self.read(fields)
        if sentence is None:
            return []
        text = sentence.text or " ".join(sentence.words)
        tags = [self.labels[tag] if tag >= 0 else None for tag in sentence.tags or ()]
        # A word may hold a space, so the joined text alone does not say where the words end.
        spaces = [word.count(" ") for word in sentence.words]
        # A rejected record is no copy of an accepted one, which must not be dropped in its place.
        labels = REJECTED if sentence.is_rejected else [tags, spaces, sentence.word_ends]
        return [DocumentPart("words", text, ties="passage"), exact_part("tags", labels)]

    def echoes(self, fields: Fields) -> bool:
        sentence, tags = self._parse(fields)
        return sentence.words == tags

    def advice(self, name: str, kind: FieldKind, usage: FieldUsage) -> str | None:
        is_annotation = name in WORD_COLUMNS or name.endswith("_tags")
        return None if is_annotation else super().advice(name, kind, usage)

    def frame(self, staged: StagedTokenizer) -> SpecialTokenTemplate | None:
        return staged.single

    def for_tokenizer(self, seq_len: int, staged: StagedTokenizer) -> Self:
        if self.has_spans and not staged.has_offsets:
            raise InputError(
                f"Spans need character offsets, which {staged.info.name} does not give. Choose a "
                "tokenizer that has a fast version, or give words and tags."
            )
        max_stride = (seq_len - staged.single.overhead) // 2
        if self.stride > max_stride:
            raise InputError(
                f"--stride {self.stride} is too large for --seq-len {seq_len}: at most "
                f"{max_stride}."
            )
        return super().for_tokenizer(seq_len, staged)

    def columns(self, tokenizer: TokenizerInfo) -> Columns:
        columns = framed_inputs(tokenizer)
        columns["labels"] = ColumnInfo("token_classes")
        columns["word_ids"] = ColumnInfo("word_ids", in_batch=False)
        if self.has_spans:
            columns["offset_mapping"] = ColumnInfo("offsets", in_batch=False)
        return columns | {"window": NUMBER}

    def _label_items(self, fields: Fields) -> list[Any] | None:
        """Return a record's tags or spans as they are written, or None if it has none."""
        items = as_list(optional_value(fields, self.label_column))
        if isinstance(items, list):
            return items
        if is_null(items):
            return None
        raise RecordError(f"its {self.label_column!r} is not a list")

    def _parse(self, fields: Fields) -> tuple[Sentence, list[str] | None]:
        """Return a record's words, and the names of their tags if it has any."""
        return self._parse_spans(fields) if self.has_spans else self._parse_tags(fields)

    def _annotated_text(self, fields: Fields) -> tuple[AnnotatedText, _Annotation]:
        """Return a record's text with its spans as they are written, and whether it has labels."""
        text = text_of(fields, self.text_column) or ""
        items = self._label_items(fields)
        if is_rejected(fields, self.review_column):
            return AnnotatedText(text, []), "rejected"
        # Label Studio's task that nobody has opened has its text in `data`, and an empty list.
        is_unopened = self.label_column == "annotations" and "." in self.text_column and not items
        if is_unopened or (items is None and not is_reviewed(fields, self.review_column)):
            return AnnotatedText(text, []), "unlabelled"
        if items and are_label_studio_annotations(items):
            items = agreed_spans(items, self.label_column)
            if items is None:
                return AnnotatedText(text, []), "rejected"
        spans = [parse_span(item, text) for item in label_studio_spans(items or [])]
        return AnnotatedText(text, spans), "labelled"

    def _parse_spans(self, fields: Fields) -> tuple[Sentence, list[str] | None]:
        annotated, annotation = self._annotated_text(fields)
        text = annotated.text
        spans = annotated.located(self.offsets)
        words = tagged_words(text, spans)
        sentence = Sentence(
            [word.text for word in words],
            text=text,
            word_ends=tuple(word.end for word in words),
            spans_inside_words=sum(cuts_word(text, span) for span in spans),
            is_rejected=annotation == "rejected",
        )
        return sentence, [word.tag for word in words] if annotation == "labelled" else None

    def _parse_tags(self, fields: Fields) -> tuple[Sentence, list[str] | None]:
        tags = self._label_items(fields)
        words = as_list(value_of(fields, self.text_column))
        if is_null(words):
            words = []
        if not (isinstance(words, list) and all(isinstance(word, str) for word in words)):
            raise RecordError(f"its {self.text_column!r} is not a list of words")
        text_of({"a word": "".join(words)}, "a word")  # which refuses half a surrogate pair
        if tags is None or (words and not tags):
            return Sentence(words), None
        if len(tags) != len(words):
            raise RecordError(
                f"it has {counted(len(tags), 'tag')} for {counted(len(words), 'word')}"
            )
        return Sentence(words), [label_key(tag) or _NO_TAG for tag in tags]

    def read(self, fields: Fields) -> Sentence | None:
        sentence, names = self._parse(fields)
        class_of = label_ids(self.labels, self.numbered)
        for name in names or []:
            if name not in class_of and name != str(IGNORE):
                raise RecordError(f"its tag {name!r} is unknown. {suggest(name, self.labels)}")
        tags = [class_of.get(name) for name in names or []]
        if any(tag is not None for tag in tags):
            sentence = sentence._replace(tags=[IGNORE if tag is None else tag for tag in tags])
        return sentence if sentence.words else None

    def _tokenize(self, sentences: list[Sentence], encoder: Encoder) -> list[WordTokens]:
        if not self.has_spans:
            return encode_words([sentence.words for sentence in sentences], encoder)
        texts = [sentence.text or "" for sentence in sentences]
        encoded = encode_texts(texts, [sentence.word_ends for sentence in sentences], encoder)
        for sentence, tokens in zip(sentences, encoded, strict=True):
            tags = [self.labels[tag] for tag in sentence.tags or ()]
            give_entities_a_start(tokens, tags, sentence.word_ends)
        return encoded

    def encode(self, examples: list[Sentence], encoder: Encoder) -> Encoded:
        framer = self.framer(encoder.staged)
        result = Encoded(framer)
        counts = encoder.tally.counts
        room = self.seq_len - framer.overhead
        prefix_length = len(encoder.staged.single.prefix)
        inside_entity = {
            tag for tag, name in enumerate(self.labels) if name.startswith(("I-", "E-", "L-"))
        }

        def padded(values: Array, fill: int) -> Array:
            """Give a row's values one more for each special token around them."""
            widths = [(prefix_length, framer.overhead - prefix_length), (0, 0)]
            return np.pad(values.astype(np.int32), widths[: values.ndim], constant_values=fill)

        for index, tokens in enumerate(self._tokenize(examples, encoder)):
            sentence = examples[index]
            length = len(tokens.ids)
            if sentence.is_rejected or not length:
                result.dropped[index] = REJECTED if sentence.is_rejected else "empty"
                continue
            word_starts = tokens.word_starts.tolist()
            labels = np.full(length, IGNORE)
            if sentence.tags:
                labels[word_starts] = np.array(sentence.tags)[tokens.word_ids[word_starts]]
            breaks = [0, *(start for start in word_starts if labels[start] not in inside_entity)]
            windows = token_windows(
                word_starts, breaks, length=length, room=room, stride=self.stride
            )
            lost = length - sum(window.end - window.labelled_start for window in windows)
            if not self.keeps(result, index, lost, encoder):
                continue
            counts["further_windows"] += len(windows) - 1
            counts["words_without_token"] += len(sentence.words) - len(word_starts)
            counts["spans_inside_words"] += sentence.spans_inside_words
            counts["unlabelled_rows"] += len(windows) if sentence.tags is None else 0
            encoder.tally.labels.update(self.labels[tag] for tag in labels[labels >= 0].tolist())
            for number, (start, labelled_start, end) in enumerate(windows):
                is_labelled = np.arange(start, end) >= labelled_start
                cells: dict[str, Any] = {
                    "labels": [padded(np.where(is_labelled, labels[start:end], IGNORE), IGNORE)],
                    "word_ids": [padded(np.where(is_labelled, tokens.word_ids[start:end], -1), -1)],
                }
                if tokens.offsets is not None:
                    cells["offset_mapping"] = padded(tokens.offsets[start:end], -1)
                result.add(index, framer.fill(tokens.ids[start:end]), **cells, window=number)
        return result
