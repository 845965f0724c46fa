"""What every recipe is: a reader of records that also makes rows of them."""

from collections.abc import Iterable
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from prepkit.errors import InputError
from prepkit.kernels.columns import Array, longest_list, tokens_per_row
from prepkit.recipes.encoded import Encoded
from prepkit.recipes.reader import RecordReader
from prepkit.sources.fields.lookup import optional_value, strings_in
from prepkit.sources.records import Fields
from prepkit.store.column_info import INPUT_IDS, Columns
from prepkit.store.manifest import Layout, TokenizerInfo
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.framing import SpecialTokenTemplate, TemplateFiller
from prepkit.tokenize.staged import StagedTokenizer

TOO_LONG = "too long"
ANSWER_TOO_LONG = "answer too long"
LONGER_THAN_PER_ROW = "longer than --seq-len"
LENGTH_REASONS = (TOO_LONG, ANSWER_TOO_LONG, LONGER_THAN_PER_ROW)
MAX_DEFAULT_SEQ_LEN = 512  # of a recipe that takes its model's limit


class Recipe(RecordReader, frozen=True, kw_only=True):
    """A recipe's fields are its options. They and `version` are part of every part's name."""

    layout: ClassVar[Layout] = "rows"
    default_seq_len: ClassVar[int] = 128
    needs_tokenizer: ClassVar[bool] = True
    needs_offsets: ClassVar[bool] = False  # only the slow reference gives them
    keeps_whole_questions: ClassVar[bool] = False  # in a held-out split, also past `seq_len`
    head: ClassVar[str | None] = None  # of a model that takes its batches, if they do not tell
    # For each count of its own: whether it is a warning, and what follows a 1 and other numbers.
    counted: ClassVar[dict[str, tuple[bool, str, str]]] = {}

    overlong: Literal["cut", "drop"] | UnsetType = UNSET
    control_tokens: Literal["keep", "text"] | UnsetType = UNSET  # unset: see control_tokens.py
    live_tokens: tuple[str, ...] | UnsetType = UNSET  # they act as tokens all the same
    is_held_out: bool | UnsetType = UNSET  # then every record gives a row

    def as_reader(self) -> Self:
        """Return it without what only tokenizing needs, so that steps' results outlast a change."""
        return replace(
            self, overlong=UNSET, control_tokens=UNSET, live_tokens=UNSET, is_held_out=UNSET
        )

    def for_family(self, staged: StagedTokenizer) -> Any:
        """Return the recipe whose objective suits the tokenizer's model."""
        return self

    def seq_len_for(self, staged: StagedTokenizer) -> int:
        """Return the length of a row where none is given."""
        return self.default_seq_len

    def for_held_out(self, limit: int) -> Self:
        """Return the recipe for a test set, whose rows may be `limit` long to stay whole."""
        recipe = replace(self, is_held_out=True, overlong=UNSET)
        return replace(recipe, seq_len=limit) if self.keeps_whole_questions else recipe

    def typed_texts(self, fields: Fields, staged: StagedTokenizer) -> Iterable[str]:
        """Return a record's texts in which a special token would, by default, stay text."""
        return strings_in([optional_value(fields, name) for name in self.text_fields])

    def framing_tokens(self, staged: StagedTokenizer) -> Iterable[str]:
        """Return the special tokens that the recipe puts around users' texts."""
        return ()

    def without_shortcuts(self) -> Self:
        """Return the recipe for a part that is built again, because a spot check failed."""
        return self

    @property
    def splits_special_tokens(self) -> bool:
        """Whether the encoder is to take the special tokens that it is given for text."""
        return self.control_tokens != "keep"

    def longest_row(self, rows: pa.RecordBatch, tokenizer: TokenizerInfo) -> int:
        """Return the most tokens that a batch of these stored rows would have in a row."""
        return max(
            longest_list(rows[name])
            for name, column in self.columns(tokenizer).items()
            if column.meaning in ("ids", "target_ids") and not column.width
        )

    def side_lengths(self, rows: pa.RecordBatch, tokenizer: TokenizerInfo) -> list[Array]:
        """Return each row's tokens, for each of the inputs that a model is given of it."""
        columns = self.columns(tokenizer).items()
        names = [name for name, column in columns if column.meaning == "ids" and column.in_batch]
        return [tokens_per_row(rows[name]) for name in names]

    def keeps(self, result: Encoded, index: int, lost: int, encoder: Encoder) -> bool:
        """Return whether an example that loses `lost` tokens still gives rows, and count it."""
        if lost and self.overlong == "drop":
            result.dropped[index] = TOO_LONG
            return False
        encoder.tally.shorten(lost)
        return True

    @property
    def label_names(self) -> list[str]:
        return []

    def for_tokenizer(self, seq_len: int, staged: StagedTokenizer) -> Self:
        """Return the recipe for a row length. Raise InputError if the tokenizer cannot serve it."""
        raise NotImplementedError

    def require_fit(self, staged: StagedTokenizer) -> None:
        """Raise InputError if rows made with this tokenizer would teach the wrong thing."""

    def tokenizer_files(self, staged: StagedTokenizer) -> dict[str, str]:
        """Return the files that a model's tokenizer needs in order to agree with these rows."""
        return {}

    def columns(self, tokenizer: TokenizerInfo) -> Columns:
        """Return the columns that `encode` stores, in order. The first is always `input_ids`."""
        return INPUT_IDS

    @property
    def has_own_limits(self) -> bool:
        """Whether rows are shortened to other lengths than `seq_len`."""
        return False

    def verify_split(self, split: str, counts: dict[str, int]) -> None:
        """Raise InputError if a split with these counts could not be trained on."""

    def encode(self, examples: list[Any], encoder: Encoder) -> Encoded:
        """Return the rows for a batch of the examples that `read` gave."""
        raise NotImplementedError


class RowRecipe(Recipe, frozen=True, kw_only=True):
    """A recipe whose stored rows are at most `seq_len` long."""

    seq_len: int = 0

    def frame(self, staged: StagedTokenizer) -> SpecialTokenTemplate | None:
        """Return the special tokens that go around a row's texts, if the tokenizer has them."""
        return staged.pair if staged.info.family == "encoder" else staged.single

    def framer(self, staged: StagedTokenizer) -> TemplateFiller:
        frame = self.frame(staged)
        if frame is None:
            raise InputError(f"The tokenizer {staged.info.name} cannot encode a pair of texts.")
        return TemplateFiller(frame)

    def for_tokenizer(self, seq_len: int, staged: StagedTokenizer) -> Self:
        require_room(seq_len, self.framer(staged).overhead, staged)
        return replace(self, seq_len=seq_len)


def default_row_length(staged: StagedTokenizer) -> int:
    """Return the default row length of a recipe that takes as many tokens as its model does."""
    return min(staged.max_length or MAX_DEFAULT_SEQ_LEN, MAX_DEFAULT_SEQ_LEN)


def require_room(seq_len: int, overhead: int, staged: StagedTokenizer) -> None:
    """Refuse a row length that `overhead` special tokens would all but fill."""
    if seq_len < overhead + 4:
        raise InputError(
            f"--seq-len {seq_len} leaves no room for text beside the special tokens of "
            f"{staged.info.name}. Use at least {overhead + 4}."
        )


def require_mask(staged: StagedTokenizer, recipe: str) -> None:
    if staged.mask_id is None:
        raise InputError(
            f"--recipe {recipe} needs a mask token, and {staged.info.name} has none. Choose a "
            "tokenizer such as bert's, or --recipe lm for a causal model and span for T5."
        )


def end_token(staged: StagedTokenizer) -> Array:
    """Return the id that ends a text, as an array of one."""
    if staged.info.end_id is None:
        raise InputError(
            f"The tokenizer {staged.info.name} has neither an EOS nor a SEP token to end a text "
            "with. Set eos_token in its tokenizer_config.json."
        )
    return np.array([staged.info.end_id], np.int32)
