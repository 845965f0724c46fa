"""Language modelling: one row a document, whole. Blocks, masks and spans are made when read."""

from typing import ClassVar, Self

import numpy as np
import xxhash
from msgspec import UNSET, UnsetType
from msgspec.structs import asdict, replace

from prepkit.declarations import Option
from prepkit.errors import InputError
from prepkit.kernels.columns import Array, id_dtype
from prepkit.kernels.ragged import Ragged
from prepkit.recipes.base import Recipe, end_token, require_mask, require_room
from prepkit.recipes.encoded import Encoded
from prepkit.recipes.options import CONTROL_TOKENS, TEXT_COLUMN
from prepkit.recipes.unused_fields import joining_flag
from prepkit.sources.fields.columns import FieldColumns
from prepkit.sources.fields.lookup import each_column, joined_text
from prepkit.sources.parts import DocumentPart
from prepkit.sources.records import Fields
from prepkit.store.manifest import FieldUsage, Layout
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.framing import framed
from prepkit.tokenize.staged import StagedTokenizer

FIM_RATE = Option(
    "fim_rate",
    float,
    "The share of documents whose middle is moved to their end, so that a model learns to fill "
    "in the middle.",
)


def _infilled(ids: Array, rate: float, marks: list[int]) -> Array:
    """Return a document as it is, or as its prefix, suffix and middle. Its ids are the seed."""
    bits = xxhash.xxh3_128_digest(ids.astype("<i4").tobytes())
    chance, *cuts = np.frombuffer(bits, "<u4")[:3].tolist()
    if chance >= rate * 2**32 or not len(ids):
        return ids
    prefix, middle, suffix = np.split(ids, sorted(cut % (len(ids) + 1) for cut in cuts))
    return np.concatenate([marks[:1], prefix, marks[1:2], suffix, marks[2:], middle])


def usual_objective(staged: StagedTokenizer) -> Layout:
    """Return how a tokenizer's model learns from documents.

    Labels that equal the inputs would teach any but a causal model to copy.
    """
    if staged.info.family == "encoder":
        return "masked_blocks"
    if staged.info.family == "causal":
        return "blocks"
    if not staged.sentinel_ids:
        raise InputError(
            f"{staged.info.name} is an encoder-decoder's tokenizer with no sentinels, so prepkit "
            "has no objective for it on plain documents. Use --recipe seq2seq; or --recipe clm, "
            "for a causal model that borrows this tokenizer."
        )
    return "corrupted_blocks"


class LanguageModel(Recipe, frozen=True, kw_only=True, tag="lm"):
    """Whole documents. For an encoder or T5 it becomes the recipe of that model's objective."""

    layout: ClassVar[Layout] = "blocks"
    summary: ClassVar = "Documents, with the objective of the tokenizer's model"
    options: ClassVar[tuple[Option, ...]] = (TEXT_COLUMN, CONTROL_TOKENS, FIM_RATE)
    counted: ClassVar = {
        "infilled": (
            False,
            "document has its middle at its end",
            "documents have their middle at their end",
        )
    }

    reads_columns: ClassVar = True

    text_column: str = "text"
    fim_rate: float | UnsetType = UNSET

    def as_reader(self) -> Self:
        return replace(super().as_reader(), fim_rate=UNSET)

    @property
    def document_column(self) -> str:
        return self.text_column

    @property
    def text_fields(self) -> list[str]:
        return each_column(self.text_column)

    def flag_to_use(self, name: str, reading: FieldUsage) -> str:
        return joining_flag(name, [self.text_column])

    def for_family(self, staged: StagedTokenizer) -> "LanguageModel":
        if type(self) is not LanguageModel:  # the others are asked for by name
            return self
        kinds = {"masked_blocks": MaskedLanguageModel, "corrupted_blocks": SpanCorruption}
        return kinds.get(usual_objective(staged), LanguageModel)(**asdict(self))

    def for_tokenizer(self, seq_len: int, staged: StagedTokenizer) -> Self:
        end_token(staged)
        if not self.fim_rate:
            return self
        if not 0 < self.fim_rate <= 1:
            raise InputError(f"--fim-rate must be from 0 to 1, not {self.fim_rate}.")
        if self.layout != "blocks":
            raise InputError(f"--fim-rate is for causal models, and {staged.info.name} is none.")
        if not staged.fim_ids:
            raise InputError(
                f"--fim-rate needs tokens to mark the middle, and {staged.info.name} has none. "
                "Give the whole job --add-tokens '<fim_prefix>,<fim_middle>,<fim_suffix>'."
            )
        return self

    def read(self, fields: Fields) -> str | None:
        return joined_text(fields, self.text_column) or None

    def parts(self, fields: Fields) -> list[DocumentPart]:
        text = joined_text(fields, self.text_column)
        return [DocumentPart("text", text, ties="passage")] if text else []

    def exported(self, fields: Fields) -> Fields:
        return {"text": self.read(fields)}

    def read_columns(self, columns: FieldColumns) -> list[str] | None:
        texts = columns.of_types(self.text_column, str)
        return texts if texts and all(texts) else None

    def encode(self, examples: list[str], encoder: Encoder) -> Encoded:
        staged = encoder.staged
        has_bos = staged.info.family == "causal" and self.layout == "blocks"  # others are framed
        prefix = staged.single.prefix.tolist() if has_bos else []
        ids = encoder.encode_flat(examples)
        result = Encoded()
        if self.fim_rate:
            lengths = ids.lengths
            ids = Ragged.of([_infilled(row, self.fim_rate, staged.fim_ids) for row in ids.rows()])
            encoder.tally.counts["infilled"] += int(np.count_nonzero(ids.lengths > lengths))
        is_kept = ids.lengths > 0
        result.drop(~is_kept, "empty")
        suffix = end_token(staged).tolist()
        rows = framed(ids.take(is_kept), prefix, suffix, id_dtype(staged.info.vocab_size))
        result.add_all(is_kept, input_ids=rows)
        return result


class CausalLanguageModel(LanguageModel, frozen=True, kw_only=True, tag="clm"):
    summary: ClassVar = "Next-token prediction on documents, whatever the tokenizer"


class MaskedLanguageModel(LanguageModel, frozen=True, kw_only=True, tag="mlm"):
    layout: ClassVar[Layout] = "masked_blocks"
    summary: ClassVar = "Masked tokens in documents, as BERT learns"
    options: ClassVar = (TEXT_COLUMN, CONTROL_TOKENS)

    def for_tokenizer(self, seq_len: int, staged: StagedTokenizer) -> Self:
        require_mask(staged, "mlm")
        require_room(seq_len, staged.single.overhead, staged)
        return super().for_tokenizer(seq_len, staged)


class SpanCorruption(LanguageModel, frozen=True, kw_only=True, tag="span"):
    layout: ClassVar[Layout] = "corrupted_blocks"
    summary: ClassVar = "Missing spans in documents, as T5 learns"
    options: ClassVar = (TEXT_COLUMN, CONTROL_TOKENS)

    def for_tokenizer(self, seq_len: int, staged: StagedTokenizer) -> Self:
        if not staged.sentinel_ids:
            raise InputError(
                f"--recipe span needs sentinels such as <extra_id_0>, and {staged.info.name} has "
                "none. Choose a tokenizer such as t5's, or --recipe lm or mlm."
            )
        require_room(seq_len, staged.single.overhead, staged)
        return super().for_tokenizer(seq_len, staged)
