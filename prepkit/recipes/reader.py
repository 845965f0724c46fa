"""The half of a recipe that knows no tokenizer: its options, and what it reads of a record."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from msgspec.structs import asdict, replace

from prepkit.declarations import Option
from prepkit.recipes.options import POLICIES
from prepkit.recipes.unused_fields import FieldAdvice
from prepkit.sources.fields.columns import FieldColumns
from prepkit.sources.fields.lookup import columns_holding, optional_value, strings_in
from prepkit.sources.fields.usage import KEPT, FieldTracker, Roles
from prepkit.sources.parts import DocumentPart, Ties, exact_part
from prepkit.sources.records import Fields
from prepkit.sources.sampling import SlicedData


class FittedRecipe(NamedTuple):
    """A recipe that has met its data, and what the data says of itself."""

    recipe: Any
    seq_len: int | None = None
    synthetic: bool = False


def same_text(first: object, second: object) -> bool:
    """Return whether two values are one text. Case counts, as restoring it is a task of its own."""
    if not (isinstance(first, str) and isinstance(second, str)):
        return False
    return first.strip() != "" and first.strip() == second.strip()


class RecordReader(FieldAdvice, frozen=True, kw_only=True):
    """Turns a record's fields into an example, and says which fields it uses."""

    version: ClassVar[int] = 1
    summary: ClassVar[str] = ""  # none: it serves the catalogue, and --recipe does not offer it
    options: ClassVar[tuple[Option, ...]] = ()
    chosen_by: ClassVar[str] = ""  # the option that puts it in the place of its base class
    file_forms: ClassVar[tuple[str, ...]] = ()  # publishers' files that it takes as a user's data
    has_text: ClassVar[bool] = True  # that rules about words can judge
    takes_conll: ClassVar[bool] = False
    reads_columns: ClassVar[bool] = False  # it has `read_columns`
    points_into_text: ClassVar[bool] = False  # by offsets or tags, so its texts must not change

    @classmethod
    def from_options(cls, options: dict[str, Any], /) -> Self:
        """Return the recipe for the options that the user gave, other than the POLICIES."""
        return cls(**options)

    def with_shared(self, options: dict[str, Any], /) -> Self:
        """Return the recipe with some options as its fields. The default policy stays unset."""
        return replace(self, **{name: value for name, value in options.items() if value != "cut"})

    @classmethod
    def of(cls, options: dict[str, Any]) -> Self:
        """Return the recipe for all the options that the user gave."""
        policies = {
            policy.name: options[policy.name] for policy in POLICIES if policy.name in options
        }
        others = {name: value for name, value in options.items() if name not in policies}
        return cls.from_options(others).with_shared(policies)

    def learn(self, data: SlicedData) -> FittedRecipe:
        """Find out, before the run, what must be the same in every part."""
        return FittedRecipe(self.with_sample(data.first_records()))

    @classmethod
    def remedies(cls, record: Fields, texts: list[str]) -> Iterator[dict[str, Any]]:
        """Yield options to try on a record that cannot be read. `texts` are its text columns."""
        return ({"text_column": column} for column in texts)

    def with_sample(self, sample: list[Fields]) -> Any:
        """Return the recipe, with whatever it takes from a dataset's first records."""
        return self

    @property
    def document_column(self) -> str | None:
        """The column whose text is the whole of a record, in a recipe for plain documents."""
        return None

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

    def read(self, fields: Fields) -> Any:
        """Return one record's example, or None if it has no text. It may raise RecordError."""
        raise NotImplementedError

    def read_columns(self, columns: FieldColumns) -> Sequence[Any] | None:
        """Return what `read` would for each record, by a quicker way, if every one has an example.

        None means that these records need `read`. It is called only if `reads_columns` is set.
        """
        return None

    def read_all(self, records: list[Fields], tracker: FieldTracker | None, /) -> list[Any]:
        """Return each record's example, and tell the tracker what became of each field.

        The records' texts are known to be valid Unicode.
        """
        examples = list(map(self.read, records))
        if tracker:
            tracker.account_all(records, self.roles)
        return examples

    def accounted(self, tracker: FieldTracker, /) -> Callable[[Fields], Any]:
        """Return a `read` that also tells the tracker what became of each field."""
        roles = self.roles

        def read(fields: Fields) -> Any:
            example = self.read(fields)
            tracker.account(fields, roles)
            return example

        return read

    def echoes(self, fields: Fields) -> bool:
        """Return whether a record's target only repeats its input."""
        return False

    def parts(self, fields: Fields) -> list[DocumentPart]:
        """Return all of a record that will reach its ids and labels; nothing if it is blank.

        Every step, the drawn split and the excerpts go by these. It raises RecordError only where
        `read` does. By default each text is a part, and any other field a label.
        """
        if self.read(fields) is None:
            return []
        parts: list[DocumentPart] = []
        for name, role in self.roles:
            value = optional_value(fields, name)
            if name in self.text_fields:
                ties: Ties | None = None if parts else "passage"
                parts.append(DocumentPart(role, "\n\n".join(strings_in(value)), ties=ties))
            elif role != KEPT:
                parts.append(exact_part(role, value))
        return parts

    def exported(self, fields: Fields) -> Fields:
        """Return a record as a text export holds it, which this recipe reads to the same rows."""
        names = (name for column in self.fields for name in columns_holding(fields, column))
        return {name: fields[name] for name in names}
