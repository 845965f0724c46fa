"""Ids that were made elsewhere, or by `prepkit export`. They are checked, and stored unchanged."""

from array import array
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from typing import ClassVar, NamedTuple, Self

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType
from msgspec.structs import asdict, replace

from prepkit.errors import InputError, RecordError, counted
from prepkit.kernels.columns import IGNORE, Array
from prepkit.recipes.base import LONGER_THAN_PER_ROW, Recipe, end_token
from prepkit.recipes.encoded import Encoded, written_labels
from prepkit.recipes.lm import usual_objective
from prepkit.recipes.options import TEXT_COLUMN
from prepkit.recipes.reader import FittedRecipe
from prepkit.sources.fields.lookup import optional_value, value_of
from prepkit.sources.fields.usage import Roles
from prepkit.sources.formats.tables import open_parquet
from prepkit.sources.parts import DocumentPart, exact_part
from prepkit.sources.records import Fields, File
from prepkit.sources.sampling import SlicedData
from prepkit.store.column_info import INPUT_IDS, Columns
from prepkit.store.manifest import DOCUMENT_LAYOUTS, FieldUsage, Layout, TokenizerInfo
from prepkit.store.reports import EXPORT_KEY, ExportNote
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.staged import StagedTokenizer

_LOSS_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask", "labels_mask")
_TOKENIZER_MASKS = ("token_type_ids", "special_tokens_mask")  # these say nothing of the loss


class PretokenizedExample(NamedTuple):
    """A record's ids without padding, and its labels, which are empty if it has none."""

    ids: Array
    labels: Array


def _integers(fields: Fields, column: str) -> Array:
    value = value_of(fields, column)
    try:
        # Unlike numpy, `array` refuses floats and texts.
        return np.frombuffer(array("q", () if value is None else iter(value)), np.int64)
    except (TypeError, OverflowError):
        raise RecordError(f"{column!r} is not a list of whole numbers") from None


def _require_one_for_each_id(name: str, values: Array, ids: Array) -> None:
    if len(values) != len(ids):
        raise RecordError(
            f"its {name} has {counted(len(values), 'value')} for {counted(len(ids), 'id')}"
        )


def _read_export_note(file: File) -> ExportNote | None:
    """Return what a Parquet file says of its ids, if prepkit exported it."""
    with open_parquet(file) as parquet:
        encoded = (parquet.schema_arrow.metadata or {}).get(EXPORT_KEY)
    if not encoded:
        return None
    note = msgspec.json.decode(encoded, type=ExportNote)
    if note.layout not in (*DOCUMENT_LAYOUTS, "rows"):
        raise InputError(
            f"{file.path} holds {note.layout.replace('_', ' ')}, whose labels are made when they "
            "are loaded. Load the output that it was exported from."
        )
    return note


def _merged_export_note(files: Iterable[File]) -> ExportNote | None:
    """Return one note for all of prepkit's exports among the files, with their longest length."""
    parquet_files = (file for file in files if file.format == "parquet")
    notes = [note for note in map(_read_export_note, parquet_files) if note]
    if not notes:
        return None
    if len({note.tokenizer.digest for note in notes}) > 1:
        names = " and ".join(sorted({note.tokenizer.name for note in notes}))
        raise InputError(f"The files were made with different tokenizers ({names}).")
    seq_len = max(note.seq_len for note in notes)
    is_synthetic = any(note.synthetic for note in notes)
    return ExportNote(notes[0].tokenizer, notes[0].layout, seq_len, is_synthetic)


class Pretokenized(Recipe, frozen=True, kw_only=True, tag="pretokenized"):
    """The `pretokenized` recipe for ids with no labels, which it stores as `lm` does documents."""

    layout: ClassVar[Layout] = "blocks"
    summary: ClassVar = "Your own input_ids, with or without labels"
    options: ClassVar = (TEXT_COLUMN,)
    counted: ClassVar = {
        "unended_documents": (
            False,
            "document had no end token, and was given one",
            "documents had no end token, and were given one",
        )
    }
    default_seq_len: ClassVar = 2048
    checks_quality_flags: ClassVar = True
    has_text: ClassVar = False

    text_column: str = "input_ids"
    made_with: tuple[str, str] | None = None  # the tokenizer's name and digest, if a file says
    vocab_size: int = 2**31
    masks: tuple[str, ...] | UnsetType = UNSET  # columns that say which tokens are trained
    # The ids inside the first records, if those are all of one length. An end token among them
    # will show that they are blocks, once the tokenizer is known.
    inner_ids: tuple[int, ...] = ()
    are_blocks: bool = False  # documents have been joined already, and cut to one length

    def learn(self, data: SlicedData) -> FittedRecipe:
        recipe = self.with_sample(data.first_records())
        note = _merged_export_note(chain(*data.files.values()))
        if not note:
            return FittedRecipe(recipe)
        made_with = note.tokenizer.name, note.tokenizer.digest
        return FittedRecipe(replace(recipe, made_with=made_with), note.seq_len, note.synthetic)

    def with_sample(self, sample: list[Fields]) -> "Pretokenized":
        def has(name: str) -> bool:
            return any(optional_value(fields, name) is not None for fields in sample)

        masks = tuple(filter(has, _LOSS_MASKS)) or UNSET
        if not (masks or has("labels")):
            return replace(self, inner_ids=self._ids_in_blocks(sample))
        return PretokenizedRows(**asdict(replace(self, masks=masks)))

    def _ids_in_blocks(self, sample: list[Fields]) -> tuple[int, ...]:
        """Return the distinct ids between the rows' first and last, if all are of one length."""
        rows = []
        for fields in sample:
            with suppress(RecordError):
                if example := self.read(fields):
                    rows.append(example.ids)
        if len(rows) < 2 or len(set(map(len, rows))) > 1:
            return ()
        return tuple(np.unique(np.stack(rows)[:, 1:-1]).tolist())

    def for_family(self, staged: StagedTokenizer) -> "Pretokenized":
        if self.layout != "blocks":
            return self
        kinds = {"masked_blocks": MaskedPretokenized, "corrupted_blocks": CorruptedPretokenized}
        return kinds.get(usual_objective(staged), Pretokenized)(**asdict(self))

    def as_reader(self) -> Self:
        return replace(super().as_reader(), inner_ids=())

    def require_fields_used(self, usage: FieldUsage, dataset: str) -> None:
        super().require_fields_used(usage, dataset)
        for name, kind in usage.unused.items():
            if kind == "mask" and name not in _TOKENIZER_MASKS:
                raise InputError(
                    f"{dataset}: the field {name!r} may say which tokens to train on, or where "
                    "documents end, and prepkit does not read it. To use it, turn it into "
                    f"loss_mask with --map; to leave it out, give --keep-columns {name}."
                )

    @property
    def roles(self) -> Roles:
        usual = (self.text_column, "ids"), ("labels", "labels"), ("attention_mask", "padding mask")
        return *usual, *((name, "loss mask") for name in self.masks or ())

    def parts(self, fields: Fields) -> list[DocumentPart]:
        example = self.read(fields)
        if example is None:
            return []
        ids, labels = example
        # The prompt is the ids before the first that is trained.
        first_trained = int(np.argmax(labels != IGNORE)) if len(labels) == len(ids) else 0
        prompt = ids[:first_trained] if first_trained > 1 else ids
        return [
            exact_part("ids", ids.tolist()),
            exact_part("labels", labels.tolist()),
            DocumentPart("prompt", str(prompt.tolist()), kind="link", ties="passage"),
        ]

    def for_tokenizer(self, seq_len: int, staged: StagedTokenizer) -> Self:
        if self.made_with and self.made_with[1] != staged.info.digest:
            raise InputError(
                f"These ids were made with {self.made_with[0]}, and {staged.info.name} is another "
                "tokenizer or another version of it. Name that one with --tokenizer."
            )
        are_blocks = staged.info.end_id in self.inner_ids
        return replace(self.as_reader(), vocab_size=staged.info.vocab_size, are_blocks=are_blocks)

    def _labels(self, fields: Fields) -> Array:
        """Return a record's labels. Documents have none."""
        for name in ("labels", *_LOSS_MASKS):
            if optional_value(fields, name) is not None:
                raise RecordError(f"it has {name}, and the first records have none")
        return np.empty(0, np.int64)

    def read(self, fields: Fields) -> PretokenizedExample | None:
        ids = _integers(fields, self.text_column)
        labels = self._labels(fields)
        if optional_value(fields, "attention_mask") is not None:  # padding is no data
            is_real = _integers(fields, "attention_mask") != 0
            _require_one_for_each_id("attention_mask", is_real, ids)
            ids = ids[is_real]
            if len(labels) == len(is_real):
                labels = labels[is_real]
        for values in (ids, labels[labels != IGNORE]):
            unknown_ids = values[(values < 0) | (values >= self.vocab_size)]
            if len(unknown_ids):
                raise RecordError(
                    f"the id {unknown_ids[0]} is not in the vocabulary. Is --tokenizer the one "
                    "that made these ids?"
                )
        return PretokenizedExample(ids, labels) if len(ids) else None

    def encode(self, examples: list[PretokenizedExample], encoder: Encoder) -> Encoded:
        end = end_token(encoder.staged)
        result = Encoded()
        for index, (ids, _) in enumerate(examples):
            if self.are_blocks or end[0] in (ids[0], ids[-1]):
                result.add(index, [ids])
            else:  # with no end token, this document would run on into the next
                encoder.tally.counts["unended_documents"] += 1
                result.add(index, [ids, end])
        return result


class MaskedPretokenized(Pretokenized, frozen=True, kw_only=True, tag="pretokenized_mlm"):
    """Documents for an encoder, which are masked when they are loaded."""

    layout: ClassVar[Layout] = "masked_blocks"
    summary: ClassVar = ""


class CorruptedPretokenized(Pretokenized, frozen=True, kw_only=True, tag="pretokenized_span"):
    """Documents for an encoder-decoder, whose spans are corrupted when they are loaded."""

    layout: ClassVar[Layout] = "corrupted_blocks"
    summary: ClassVar = ""


class PretokenizedRows(Pretokenized, frozen=True, kw_only=True, tag="pretokenized_rows"):
    """Rows with their labels, as `sft` and `seq2seq` store them."""

    layout: ClassVar[Layout] = "rows"
    summary: ClassVar = ""

    keeps_whole_questions: ClassVar = True

    seq_len: int = 0
    aligned: bool = False  # a label for each id, as everywhere but in an encoder-decoder

    def for_tokenizer(self, seq_len: int, staged: StagedTokenizer) -> Self:
        aligned = staged.info.family != "seq2seq"
        return replace(super().for_tokenizer(seq_len, staged), seq_len=seq_len, aligned=aligned)

    def columns(self, tokenizer: TokenizerInfo) -> Columns:
        return INPUT_IDS | written_labels(tokenizer)

    def _labels(self, fields: Fields) -> Array:
        """Return a record's labels, or else its ids, with IGNORE wherever a loss mask is 0."""
        has_labels = not self.masks or optional_value(fields, "labels") is not None
        labels = _integers(fields, "labels" if has_labels else self.text_column)
        for name in self.masks or ():
            mask = _integers(fields, name)
            _require_one_for_each_id(name, mask, labels)
            labels = np.where(mask != 0, labels, IGNORE)
        return labels

    def read(self, fields: Fields) -> PretokenizedExample | None:
        example = super().read(fields)
        if example and self.aligned and len(example.labels) != len(example.ids):
            raise RecordError(
                f"it has {counted(len(example.labels), 'label')} for "
                f"{counted(len(example.ids), 'id')}"
            )
        return example

    def encode(self, examples: list[PretokenizedExample], encoder: Encoder) -> Encoded:
        result = Encoded()
        for index, example in enumerate(examples):
            if self.is_held_out:
                encoder.tally.shorten(max(len(example.ids) - self.seq_len, 0))
                ids, labels = (values[: self.seq_len] for values in example)
                result.add(index, [ids], labels=[labels])
            elif max(map(len, example)) > self.seq_len:
                result.dropped[index] = LONGER_THAN_PER_ROW
            elif (example.labels == IGNORE).all():
                result.dropped[index] = "nothing to learn"
            else:
                result.add(index, [example.ids], labels=[example.labels])
        return result
