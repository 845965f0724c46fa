"""Language modelling: one row a document, whole. Blocks, masks and spans are made when read."""

from typing import ClassVar, Self

from msgspec.structs import asdict

from prepkit.declarations import Option
from prepkit.errors import InputError
from prepkit.kernels.ragged import Ragged
from prepkit.recipes.base import Recipe, end_token, require_mask, require_room
from prepkit.recipes.encoded import Encoded
from prepkit.recipes.options import CONTROL_TOKENS, TEXT_COLUMN
from prepkit.recipes.unused_fields import joining_flag
from prepkit.sources.fields.lookup import column_of, each_column, joined_text
from prepkit.sources.parts import Part
from prepkit.sources.records import Fields
from prepkit.store.manifest import FieldUsage, Layout
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.staged import StagedTokenizer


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
    layout: ClassVar[Layout] = "blocks"
    summary: ClassVar = "Documents, with the objective of the tokenizer's model"
    options: ClassVar[tuple[Option, ...]] = (TEXT_COLUMN, CONTROL_TOKENS)

    text_column: str = "text"

    @property
    def document_column(self) -> str:
        return self.text_column

    @property
    def text_fields(self) -> list[str]:
        return each_column(self.text_column)

    def flag_for(self, name: str, reading: FieldUsage) -> str:
        return joining_flag(name, [self.text_column])

    def for_family(self, staged: StagedTokenizer) -> "LanguageModel":
        if type(self) is not LanguageModel:  # the others are asked for by name
            return self
        kinds = {"masked_blocks": MaskedLanguageModel, "corrupted_blocks": SpanCorruption}
        return kinds.get(usual_objective(staged), LanguageModel)(**asdict(self))

    def for_tokenizer(self, seq_len: int, staged: StagedTokenizer) -> Self:
        end_token(staged)
        return self

    def read(self, fields: Fields) -> str | None:
        return joined_text(fields, self.text_column) or None

    def parts(self, fields: Fields) -> list[Part]:
        text = joined_text(fields, self.text_column)
        return [Part("text", text, ties="passage")] if text else []

    def exported(self, fields: Fields) -> Fields:
        return {"text": self.read(fields)}

    def read_columns(self, records: list[Fields]) -> list[str | None] | None:
        texts = column_of(records, self.text_column, {str, type(None)})
        return texts and [text or None for text in texts]

    def encode(self, examples: list[str], encoder: Encoder) -> Encoded:
        staged = encoder.staged
        has_bos = staged.info.family == "causal" and self.layout == "blocks"  # others are framed
        start = staged.single.prefix.tolist() if has_bos else []
        ids, result = encoder.encode_flat(examples), Encoded()
        is_kept = ids.lengths > 0
        result.drop(~is_kept, "empty")
        rows = Ragged.joined([*start, ids.take(is_kept), *end_token(staged).tolist()])
        result.add_all(is_kept, input_ids=rows)
        return result


class CausalLanguageModel(LanguageModel, frozen=True, kw_only=True, tag="clm"):
    summary: ClassVar = "Next-token prediction on documents, whatever the tokenizer"


class MaskedLanguageModel(LanguageModel, frozen=True, kw_only=True, tag="mlm"):
    layout: ClassVar[Layout] = "masked_blocks"
    summary: ClassVar = "Masked tokens in documents, as BERT learns"

    def for_tokenizer(self, seq_len: int, staged: StagedTokenizer) -> Self:
        require_mask(staged, "mlm")
        require_room(seq_len, staged.single.overhead, staged)
        return super().for_tokenizer(seq_len, staged)


class SpanCorruption(LanguageModel, frozen=True, kw_only=True, tag="span"):
    layout: ClassVar[Layout] = "corrupted_blocks"
    summary: ClassVar = "Missing spans in documents, as T5 learns"

    def for_tokenizer(self, seq_len: int, staged: StagedTokenizer) -> Self:
        if not staged.sentinel_ids:
            raise InputError(
                f"--recipe span needs sentinels such as <extra_id_0>, and {staged.info.name} has "
                "none. Choose a tokenizer such as t5's, or --recipe lm or mlm."
            )
        require_room(seq_len, staged.single.overhead, staged)
        return super().for_tokenizer(seq_len, staged)
