"""What the stored columns of an output mean. Recipes declare them, and loaders follow them."""

from typing import Literal

from msgspec import Struct

# Of a column with a value for each token.
TokenMeaning = Literal[
    "ids", "token_types", "token_labels", "token_classes", "target_ids", "offsets", "word_ids"
]
# Of a column with a value for each row.
RowMeaning = Literal["class", "class_flags", "score", "position", "number", "margin", "verdict"]
Meaning = TokenMeaning | RowMeaning | Literal["text", "kept", "repeats"]

LABEL_MEANINGS: tuple[Meaning, ...] = (
    "token_labels",
    "token_classes",
    "target_ids",
    "class",
    "class_flags",
    "score",
)
REPEATS = "repeats"  # the name of the column that says how often each row comes in an epoch


class ColumnInfo(Struct, frozen=True, omit_defaults=True):
    """What a column is. Its padding, and its place in batches and exports, follow from this."""

    meaning: Meaning
    in_batch: bool = True
    mask: str | None = None  # the batch's column that tells these ids from their padding
    choices: int = 0  # the lists in each row, for multiple choice
    width: int = 0  # the most ids in a row, where that may be over seq_len
    classes: int = 0  # how many there are, if each row stores only the classes that it has


Columns = dict[str, ColumnInfo]

INPUT_IDS = {"input_ids": ColumnInfo("ids", mask="attention_mask")}
TEXT = ColumnInfo("text", in_batch=False)
NUMBER = ColumnInfo("number", in_batch=False)
