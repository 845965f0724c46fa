"""The half of a chat recipe that knows no tokenizer: its options, and what it finds in a record."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self

from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from prepkit.errors import RecordError
from prepkit.recipes.base import Recipe
from prepkit.recipes.chat.column_names import VARIABLES_COLUMN
from prepkit.recipes.chat.documents import ChatDocument
from prepkit.recipes.chat.field_usage import MESSAGE_KEY_PREFIX
from prepkit.recipes.chat.options import CHAT_TEMPLATE, TEMPLATE_VAR, parse_template_vars
from prepkit.recipes.chat.record import ChatRecord, DatasetForm
from prepkit.recipes.chat.template import ChatTemplate
from prepkit.recipes.chat.template_sources import find_templates
from prepkit.recipes.reader import FittedRecipe
from prepkit.recipes.unused_fields import joining_flag
from prepkit.sources.parts import DocumentPart
from prepkit.sources.records import Fields
from prepkit.sources.sampling import SlicedData
from prepkit.store.manifest import FieldKind, FieldUsage

# These are settings of an API or of another trainer, and say nothing of what to train on.
_SETTINGS = ("parallel_tool_calls", "input.parallel_tool_calls", "message.eot", "message.ipython")


def _prompt_columns(usage: FieldUsage) -> list[str]:
    return [name for name, role in usage.used.items() if role in ("user turn", "plain prompt")]


class ChatReader(Recipe, frozen=True, kw_only=True):
    """Parses chat records. Each recipe says what it finds in one, with `parse` and `document`."""

    text_column: str | None = None
    omit_reasoning: bool = False
    seq_len: int = 0  # 0 until the recipe has met its tokenizer
    template: ChatTemplate = ChatTemplate()
    sample: tuple[Fields, ...] = ()  # the first records, until `for_tokenizer` has tried them
    form: DatasetForm | UnsetType = UNSET  # of the first records, and so of all

    def parse(self, record: ChatRecord) -> Any:
        """Return what a record says, whatever the tokenizer, or None if it has no text."""
        raise NotImplementedError

    def document(self, parsed: Any) -> ChatDocument:
        """Return what `parse` has found, in the one form that steps and exports take."""
        raise NotImplementedError

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        options = options.copy()
        options.pop(CHAT_TEMPLATE.name, None)  # `learn` reads that template
        variables = parse_template_vars(options.pop(TEMPLATE_VAR.name, []))
        return cls(template=ChatTemplate(variables=variables), **options)

    @classmethod
    def remedies(cls, record: Fields, texts: list[str]) -> Iterator[dict[str, Any]]:
        for column, value in record.items():
            if isinstance(value, list):
                yield {"text_column": str(column)}
        for recipe in ("sft", "dpo", "kto"):
            yield {"recipe": recipe}
        yield from super().remedies(record, texts)

    def with_templates(self, sources_by_name: dict[str, str]) -> Self:
        """Return the recipe with these templates in place of its tokenizer's."""
        return replace(self, template=self.template.with_sources(sources_by_name))

    def learn(self, data: SlicedData) -> FittedRecipe:
        recipe = self
        template_name = data.options.get(CHAT_TEMPLATE.name)
        if template_name is not None:
            recipe = recipe.with_templates(find_templates(template_name, data))
        if template_name is not None or self.template.variables:
            recipe = replace(recipe, form="chat")  # so that plain prompts become user turns
        return FittedRecipe(recipe.with_sample(data.first_records(everywhere=True)))

    def new_record(self, fields: Fields) -> ChatRecord:
        return ChatRecord(fields, self.form or None)

    def parsed_record(self, fields: Fields) -> ChatRecord:
        """Return a record once it has been parsed, and so knows its chats and its used columns."""
        record = self.new_record(fields)
        self.parse(record)
        return record

    def parsed_sample(self) -> Iterator[tuple[int, ChatRecord]]:
        """Yield the first records that are sound and have text, each with its number from 1."""
        for number, fields in enumerate(self.sample, 1):
            with suppress(RecordError):  # it is reported with its line, or skipped, when it is read
                record = self.new_record(fields)
                if self.parse(record):
                    yield number, record

    def with_sample(self, sample: list[Fields]) -> Self:
        recipe = replace(self, sample=tuple(sample))
        if self.form:
            return recipe
        are_chats = [bool(record.chats) for _, record in recipe.parsed_sample()]
        if not are_chats:
            return recipe
        return replace(recipe, form="chat" if any(are_chats) else "plain")

    def as_reader(self) -> Self:
        return replace(super().as_reader(), sample=(), seq_len=0)

    @property
    def fields(self) -> list[str]:
        return []  # it may look at any

    def parts(self, fields: Fields) -> list[DocumentPart]:
        record = self.new_record(fields)
        parsed = self.parse(record)
        if not parsed:
            return []
        parts = self.document(parsed).parts(self.template)
        if record.passage:
            parts.append(DocumentPart("passage", record.passage, kind="link", ties="passage"))
        for question in record.questions():
            parts.append(DocumentPart("prompt", question, kind="link", ties="prompt"))
        return parts

    def exported(self, fields: Fields) -> Fields:
        return self.document(self.parse(self.new_record(fields))).exported()

    def echoes(self, fields: Fields) -> bool:
        return self.parsed_record(fields).answer_repeats_prompt()

    def advice(self, name: str, kind: FieldKind, usage: FieldUsage) -> str | None:
        if name in _SETTINGS:
            return None
        advice = super().advice(name, kind, usage)
        if advice and name.startswith(MESSAGE_KEY_PREFIX):
            concern = "it holds text" if kind == "prose" else "it may say what to train on"
            return f"{concern}, and the chat template does not read it. Act on it with --map"
        return advice

    def flag_to_use(self, name: str, usage: FieldUsage) -> str:
        can_join_columns = len(usage.forms) <= 1 and "chat" not in usage.used.values()
        return joining_flag(name, _prompt_columns(usage)) if can_join_columns else "--map"

    def chose_its_columns(self, usage: FieldUsage) -> bool:
        if self.text_column or "chat" in usage.used.values():
            return False
        return bool(_prompt_columns(usage))

    def require_fields_used(self, usage: FieldUsage, dataset: str) -> None:
        # A template's variables hold no part of a chat.
        unused = {
            name: kind
            for name, kind in usage.unused.items()
            if not name.startswith(VARIABLES_COLUMN)
        }
        super().require_fields_used(replace(usage, unused=unused), dataset)
