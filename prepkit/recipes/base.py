"""What every recipe is."""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict, replace

from prepkit.errors import InputError
from prepkit.kernels.columns import Array, longest_list
from prepkit.recipes.encoded import Encoded
from prepkit.recipes.options import POLICIES, Option
from prepkit.sources.fields.lookup import fold, optional_value, strings_in
from prepkit.sources.fields.usage import FieldTracker, Roles, good_records
from prepkit.sources.holdout import Shared
from prepkit.sources.records import Fields
from prepkit.sources.sampling import SlicedData
from prepkit.store.manifest import INPUT_IDS, Columns, FieldKind, Layout, Reading, TokenizerInfo
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.framing import Frame, Framer
from prepkit.tokenize.staged import Staged

TOO_LONG = "too long"
MAX_DEFAULT_SEQ_LEN = 512  # of a recipe that takes its model's limit
# Prose that says something about a record, and is no part of what it teaches.
_ABOUT_A_RECORD = re.compile(
    r"(^|_)(title|headline|name|source|origin|category|topic|subject|domain|task|type|tags?|"
    r"keywords|authors?|license|licence|dataset|model|url|date|id|notes?|comments?|meta(data)?|"
    r"rejected)($|_)"
)


class FittedRecipe(NamedTuple):
    """A recipe that has met its data, and what the data says of itself."""

    recipe: "Recipe"
    seq_len: int | None = None
    synthetic: bool = False


class Recipe(Struct, frozen=True, kw_only=True, tag_field="name"):
    """A recipe's fields are its options. They and `version` are part of every part's name."""

    version: ClassVar[int] = 1
    layout: ClassVar[Layout] = "rows"
    summary: ClassVar[str] = ""  # none: it serves the catalogue, and --recipe does not offer it
    options: ClassVar[tuple[Option, ...]] = ()
    default_seq_len: ClassVar[int] = 128
    needs_offsets: ClassVar[bool] = False  # only the slow reference gives them
    file_forms: ClassVar[tuple[str, ...]] = ()  # publishers' files that it takes as a user's data
    has_text: ClassVar[bool] = True  # that rules about words can judge
    takes_conll: ClassVar[bool] = False
    keeps_whole_questions: ClassVar[bool] = False  # in a held-out split, also past `seq_len`
    heeds_verdicts: ClassVar[bool] = False  # an unused label or score may mean "do not train"
    head: ClassVar[str | None] = None  # of a model that takes its batches, if they do not tell
    # For each count of its own: whether it is a warning, and what follows its number.
    counted: ClassVar[dict[str, tuple[bool, str]]] = {}

    overlong: Literal["cut", "drop"] | UnsetType = UNSET
    control_tokens: Literal["keep", "text"] | UnsetType = UNSET  # unset: see control_tokens.py
    live_tokens: tuple[str, ...] | UnsetType = UNSET  # they act as tokens all the same
    is_held_out: bool | UnsetType = UNSET  # then every record gives a row

    @classmethod
    def from_options(cls, given: dict[str, Any]) -> "Recipe":
        """The recipe for those of its `options` that were given, but for the POLICIES."""
        return cls(**given)

    def with_shared(self, given: dict[str, Any]) -> Self:
        """With options that are also fields. A policy that is the default stays as it is."""
        return replace(self, **{n: v for n, v in given.items() if v != "cut"})

    @classmethod
    def of(cls, given: dict[str, Any]) -> "Recipe":
        policies = {o.name: given[o.name] for o in POLICIES if o.name in given}
        own = {name: value for name, value in given.items() if name not in policies}
        return cls.from_options(own).with_shared(policies)

    def learn(self, data: SlicedData) -> FittedRecipe:
        """Find out, before the run, what must be the same in every part."""
        return FittedRecipe(self.with_sample(data.first_records()))

    @classmethod
    def remedies(cls, record: Fields, texts: list[str]) -> Iterator[dict[str, Any]]:
        """Options to try on a record that cannot be read. `texts` are its columns with text."""
        return ({"text_column": column} for column in texts)

    def with_sample(self, sample: list[Fields]) -> Any:
        """The recipe, with whatever it takes from a dataset's first records."""
        return self

    def for_family(self, staged: Staged) -> Any:
        """Return the recipe whose objective suits the tokenizer's model."""
        return self

    def seq_len_for(self, staged: Staged) -> int:
        """Return the length of a row where none is given."""
        return self.default_seq_len

    def for_held_out(self, limit: int) -> Self:
        """Return the recipe for a test set, whose rows may be `limit` long to stay whole."""
        recipe = replace(self, is_held_out=True, overlong=UNSET)
        return replace(recipe, seq_len=limit) if self.keeps_whole_questions else recipe

    @property
    def text_fields(self) -> list[str]:
        """The fields that identify a record. By default, the one that `text_column` names."""
        return [asdict(self)["text_column"]]

    @property
    def fields(self) -> list[str]:
        """Every field that `read` looks at; none if it may look at any."""
        return [name for name, _ in self.roles]

    @property
    def roles(self) -> Roles:
        """Each field that `read` uses, and as what."""
        return tuple((name, "text") for name in self.text_fields)

    @property
    def class_columns(self) -> list[str]:
        """The fields whose numbers may stand for classes that their files declare."""
        return []

    def shared(self, fields: Fields) -> Shared:
        """Return what records have in common that must stay on one side of a drawn split."""
        return Shared([self.text(fields)])

    def echoes(self, fields: Fields) -> bool:
        """Return whether a record's target only repeats its input."""
        return False

    def typed_texts(self, fields: Fields, staged: Staged) -> Iterable[str]:
        """Return a record's texts in which a special token would, by default, stay text."""
        return strings_in([optional_value(fields, name) for name in self.text_fields])

    def framing_tokens(self, staged: Staged) -> Iterable[str]:
        """Return the special tokens that the recipe puts around users' texts."""
        return ()

    def text(self, fields: Fields) -> str:
        """What curation judges and compares."""
        values = [optional_value(fields, name) for name in self.text_fields]
        return "\n\n".join(filter(None, strings_in(values)))

    def anchor(self, fields: Fields) -> str:
        """What two records must share, word for word, to be near duplicates."""
        return ""

    def as_reader(self) -> Self:
        """Without what only `for_tokenizer` needs."""
        return self

    def accounted(self, ledger: FieldTracker) -> Callable[[Fields], Any]:
        """`read`, which also tells the ledger what became of each field."""
        roles = self.roles

        def read(fields: Fields) -> Any:
            example = self.read(fields)
            ledger.account(fields, roles)
            return example

        return read

    def read_all(self, records: list[Fields], ledger: FieldTracker | None) -> list[Any]:
        """As `accounted`, for records whose texts are known to be valid Unicode."""
        examples = self.read_columns(records) or list(map(self.read, records))
        if ledger:
            ledger.account_all(records, self.roles)
        return examples

    def read_columns(self, records: list[Fields]) -> list[Any] | None:
        """What `read` gives for each, by a quicker way; None if these records need `read`."""
        return None

    def without_shortcuts(self) -> Self:
        """For a part that is built again, because a spot check failed."""
        return self

    def advice(self, name: str, kind: FieldKind, reading: Reading) -> str | None:
        """For a field that is not used: why that is worth a warning, and what to do."""
        if kind == "other" or (kind == "verdict" and not self.heeds_verdicts):
            return None
        keep = f"store it with --keep-columns {shlex.quote(name)}"
        if kind != "prose":
            return f"it may say what to train on. Act on it with --map, or {keep}"
        flag = self.flag_for(name, reading)
        return f"it holds text. Use it with {flag}, or {keep}"

    def flag_for(self, name: str, reading: Reading) -> str:
        """The flag that would add a field to the text."""
        return "--map"

    def chose_its_prompt(self, reading: Reading) -> bool:
        """Return whether the prompt is made of columns that the recipe chose, and not the user."""
        return False

    def leaving_flag(self, name: str, reading: Reading) -> str:
        """Return the flags that say that a field is not to be trained on."""
        return f"--keep-columns {shlex.quote(name)}"

    def require_fields_used(self, reading: Reading, dataset: str) -> None:
        """Raise InputError if the rows would be wrong without a field that is not used."""
        for name, kind in reading.unused.items():
            if kind == "rejection" and self.heeds_verdicts and "message." not in name:
                raise InputError(
                    f"{dataset}: the field {name!r} marks some records as bad, and they would be "
                    f"trained like the others. To train on the good ones, give --where "
                    f"{shlex.quote(good_records(name))}; to train on all, --keep-columns "
                    f"{shlex.quote(name)}."
                )
            is_content = kind == "prose" and not _ABOUT_A_RECORD.search(
                fold(name.replace(".", "_"))
            )
            if is_content and self.chose_its_prompt(reading) and "message." not in name:
                raise InputError(
                    f"{dataset}: the field {name!r} holds text that the rows would lack. To use "
                    f"it, give {self.flag_for(name, reading)}; to leave it out, "
                    f"{self.leaving_flag(name, reading)}."
                )

    @property
    def splits_special_tokens(self) -> bool:
        """Whether the encoder is to take the special tokens that it is given for text."""
        return self.control_tokens != "keep"

    def longest_row(self, rows: pa.RecordBatch, tokenizer: TokenizerInfo) -> int:
        """Return the most tokens that a batch of these stored rows would have in a row."""
        columns = self.columns(tokenizer).items()
        names = [n for n, c in columns if c.meaning in ("ids", "target_ids") and not c.width]
        return max(longest_list(rows[name]) for name in names)

    def keeps(self, result: Encoded, index: int, lost: int, encoder: Encoder) -> bool:
        """Whether an example that must lose tokens still gives rows. Either way, it is counted."""
        if lost and self.overlong == "drop":
            result.dropped[index] = TOO_LONG
            return False
        encoder.tally.shorten(lost)
        return True

    @property
    def label_names(self) -> list[str]:
        return []

    def for_tokenizer(self, seq_len: int, staged: Staged) -> Self:
        """The recipe for a row length, or InputError if the tokenizer cannot serve it."""
        raise NotImplementedError

    def require_fit(self, staged: Staged) -> None:
        """Raise InputError if rows made with this tokenizer would teach the wrong thing."""

    def tokenizer_files(self, staged: Staged) -> dict[str, str]:
        """Files that a model's tokenizer needs in order to agree with these rows."""
        return {}

    def columns(self, tokenizer: TokenizerInfo) -> Columns:
        """What `encode` stores, in order. The first is always `input_ids`."""
        return INPUT_IDS

    @property
    def has_own_limits(self) -> bool:
        """Whether rows are shortened to other lengths than `seq_len`."""
        return False

    def verify_split(self, split: str, counts: dict[str, int]) -> None:
        """Raise InputError if a split with these counts could not be trained on."""

    def read(self, fields: Fields) -> Any:
        """One record's example; None if it has no text. Raises RecordError."""
        raise NotImplementedError

    def encode(self, examples: list[Any], encoder: Encoder) -> Encoded:
        raise NotImplementedError


class RowRecipe(Recipe, frozen=True, kw_only=True):
    """A recipe whose stored rows are at most `seq_len` long."""

    seq_len: int = 0

    def frame(self, staged: Staged) -> Frame | None:
        return staged.pair if staged.info.family == "encoder" else staged.single

    def framer(self, staged: Staged) -> Framer:
        frame = self.frame(staged)
        if frame is None:
            raise InputError(f"The tokenizer {staged.info.name} cannot encode a pair of texts.")
        return Framer(frame)

    def for_tokenizer(self, seq_len: int, staged: Staged) -> Self:
        require_room(seq_len, self.framer(staged).overhead, staged)
        return replace(self, seq_len=seq_len)


def models_limit(staged: Staged) -> int:
    return min(staged.max_length or MAX_DEFAULT_SEQ_LEN, MAX_DEFAULT_SEQ_LEN)


def same_text(first: object, second: object) -> bool:
    """Case and spacing count, as restoring them is a task of its own."""
    is_text = isinstance(first, str) and isinstance(second, str) and first.strip() != ""
    return is_text and str(first).strip() == str(second).strip()


def require_room(seq_len: int, overhead: int, staged: Staged) -> None:
    if seq_len < overhead + 4:
        raise InputError(
            f"--seq-len {seq_len} leaves no room for text beside the special tokens of "
            f"{staged.info.name}. Use at least {overhead + 4}."
        )


def require_mask(staged: Staged, recipe: str) -> None:
    if staged.mask_id is None:
        raise InputError(
            f"--recipe {recipe} needs a mask token, and {staged.info.name} has none. Choose a "
            "tokenizer such as bert's, or --recipe lm for a causal model and span for T5."
        )


def end_token(staged: Staged) -> Array:
    if staged.info.end_id is None:
        raise InputError(
            f"The tokenizer {staged.info.name} has neither an EOS nor a SEP token to end a text "
            "with. Set eos_token in its tokenizer_config.json."
        )
    return np.array([staged.info.end_id], np.int32)


def joining_flag(name: str, columns: Iterable[str]) -> str:
    return f"--text-column {shlex.quote(','.join([*columns, name]))}"
