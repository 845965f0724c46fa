"""What the chat recipes share: the template, one form a dataset, and the checks before a run."""

import json
import logging
import re
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from prepkit.declarations import Option
from prepkit.errors import InputError, RecordError
from prepkit.kernels.columns import Array
from prepkit.recipes.base import Recipe, end_token
from prepkit.recipes.chat import column_names, forms, probes
from prepkit.recipes.chat.documents import ChatDocument
from prepkit.recipes.chat.forms import ChatRecord, Form
from prepkit.recipes.chat.marks import TemplateError
from prepkit.recipes.chat.messages import (
    REASONING_KEYS,
    Chat,
    Message,
    has_reasoning,
    simple_messages,
)
from prepkit.recipes.chat.passages import (
    Passage,
    TokenizedPassages,
    keeps_typed_tokens_as_text,
    tokenize,
)
from prepkit.recipes.chat.simple_forms import SimpleForm, simple_form_of
from prepkit.recipes.chat.template import ChatTemplate, find_templates
from prepkit.recipes.options import POLICIES, TEXT_COLUMN
from prepkit.recipes.reader import FittedRecipe
from prepkit.recipes.unused_fields import joining_flag
from prepkit.sources.fields.lookup import strings_in
from prepkit.sources.fields.usage import FieldTracker
from prepkit.sources.parts import Part
from prepkit.sources.records import Fields
from prepkit.sources.sampling import SlicedData
from prepkit.store.manifest import FieldKind, FieldUsage
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.staged import StagedTokenizer

log = logging.getLogger("prepkit")

CHAT_TEMPLATE = Option(
    "chat_template",
    str,
    "In place of the tokenizer's chat template: a Jinja file, chatml, or another model's name.",
    is_path=True,
)
TEMPLATE_VAR = Option(
    "template_var",
    list[str],
    "A variable for the chat template, such as enable_thinking=false. Repeat it for more.",
    takes_table=True,
)
PROMPT_LEN = Option("prompt_len", int, "The most tokens in a prompt.", least=1)
OMIT_REASONING = Option(
    "omit_reasoning",
    bool,
    "Train on the answers alone where the chat template has no place for their reasoning.",
)
CHAT_OPTIONS = (TEXT_COLUMN, CHAT_TEMPLATE, TEMPLATE_VAR, *POLICIES)
IN_MESSAGE = "message."  # before the name of a message's key
_REMEDY = "Give a template that suits the data with --chat-template FILE, or change it with --map"
_ALWAYS_USED = {"role", "content", "tool_calls", *REASONING_KEYS}
# They are settings of an API or of another trainer, and say nothing of what to train on.
_SETTINGS = ("parallel_tool_calls", "input.parallel_tool_calls", "message.eot", "message.ipython")
_PYTHONS_WORDS = {"True": "true", "False": "false", "None": "null"}


class ReasoningError(RecordError):
    """A template has no place for an answer's reasoning."""


def _prompt_columns(reading: FieldUsage) -> list[str]:
    return [name for name, role in reading.used.items() if role in ("user turn", "plain prompt")]


def _variables(written: list[str]) -> str:
    """A value is JSON if it can be, and else text."""
    variables = {}
    for name, equals, value in (entry.partition("=") for entry in written):
        if not (equals and name.strip().isidentifier()):
            raise InputError(f"--template-var takes NAME=VALUE, not {name + equals + value!r}.")
        variables[name.strip()] = value
        with suppress(ValueError):
            variables[name.strip()] = json.loads(_PYTHONS_WORDS.get(value, value))
    forms.template_variables(variables)
    return json.dumps(variables, sort_keys=True) if variables else ""


class ChatRecipe(Recipe, frozen=True, kw_only=True):
    """Chats are rendered in `read`, so that what a template cannot serve is a named record."""

    default_seq_len: ClassVar = 2048
    needs_offsets: ClassVar = True
    keeps_whole_questions: ClassVar = True
    families: ClassVar[tuple[str, ...]] = ("causal",)
    trains_answers: ClassVar = True
    simple_forms: ClassVar[tuple[SimpleForm, ...]] = ()  # those that `parse_simple` takes
    counted: ClassVar = {
        "rows_with_omitted_reasoning": (
            False,
            "row(s) have reasoning in earlier turns, which the chat template leaves out",
        ),
        "rows_without_last_reasoning": (False, "row(s) are trained without their reasoning"),
    }

    text_column: str | None = None
    omit_reasoning: bool = False
    seq_len: int = 0  # none yet: the recipe has not met its tokenizer
    template: ChatTemplate = ChatTemplate()
    sample: tuple[Fields, ...] = ()  # the first records, until `for_tokenizer` has tried them
    form: Form | UnsetType = UNSET  # of the first records, and so of all

    @classmethod
    def from_options(cls, given: dict[str, Any]) -> Self:
        own = {n: v for n, v in given.items() if n not in (CHAT_TEMPLATE.name, TEMPLATE_VAR.name)}
        return cls(
            template=ChatTemplate(variables=_variables(given.get("template_var", []))), **own
        )

    @classmethod
    def remedies(cls, record: Fields, texts: list[str]) -> Iterator[dict[str, Any]]:
        chats = (str(name) for name, value in record.items() if isinstance(value, list))
        yield from ({"text_column": column} for column in chats)
        yield from ({"recipe": name} for name in ("sft", "dpo", "kto"))
        yield from super().remedies(record, texts)

    def with_templates(self, named: dict[str, str]) -> Self:
        sources = {"source": named["default"], "source_for_tools": named.get("tool_use")}
        return replace(self, template=replace(self.template, **sources))

    def learn(self, data: SlicedData) -> FittedRecipe:
        name = data.options.get(CHAT_TEMPLATE.name)
        recipe = self if name is None else self.with_templates(find_templates(name, data))
        if name is not None or self.template.variables:  # so plain prompts become user turns
            recipe = replace(recipe, form="chat")
        return FittedRecipe(recipe.with_sample(data.first_records(everywhere=True)))

    def _parsed(self, sample: list[Fields]) -> Iterator[tuple[int, ChatRecord]]:
        for number, fields in enumerate(sample, 1):
            with suppress(RecordError):  # reported with its line, or skipped, when it is read
                if self.parse(record := ChatRecord(fields, self.form or None)):
                    yield number, record

    def with_sample(self, sample: list[Fields]) -> Self:
        has_chats = [bool(record.chats) for _, record in self._parsed(sample)]
        recipe = replace(self, sample=tuple(sample))
        if has_chats and not self.form:
            recipe = replace(recipe, form="chat" if any(has_chats) else "plain")
        return recipe

    def _as_read(self, fields: Fields) -> ChatRecord:
        record = ChatRecord(fields, self.form or None)
        self.parse(record)
        return record

    def document(self, parsed: Any) -> ChatDocument:
        """Return what `parse` has found, in the one form that steps and exports take."""
        raise NotImplementedError

    def parts(self, fields: Fields) -> list[Part]:
        record = ChatRecord(fields, self.form or None)
        if not (parsed := self.parse(record)):
            return []
        links = [Part("passage", record.passage, "link", "passage")] if record.passage else []
        links += [Part("prompt", question, "link", "prompt") for question in record.questions()]
        return self.document(parsed).parts(self.template) + links

    def exported(self, fields: Fields) -> Fields:
        return self.document(self.parse(ChatRecord(fields, self.form or None))).exported()

    def echoes(self, fields: Fields) -> bool:
        return self._as_read(fields).echoes()

    def typed_texts(self, fields: Fields, staged: StagedTokenizer) -> Iterator[str]:
        for chat in self._as_read(fields).chats:
            for message in self.template.without_typed_ends(chat)[0].messages:
                # Think tags in an answer are the template's own: see marks.py.
                yield from (re.sub("</?think>", "", text) for text in strings_in(message))

    def framing_tokens(self, staged: StagedTokenizer) -> list[str]:
        # The model writes these itself, so an answer may hold them.
        text = re.sub("</?think>", "", self.template.framing_text())
        return [token for token in staged.special_tokens_by_text if token in text]

    def as_reader(self) -> Self:
        return replace(super().as_reader(), sample=(), seq_len=0)

    @property
    def fields(self) -> list[str]:
        return []  # all of them

    @property
    def splits_special_tokens(self) -> bool:
        return False  # the template's own must stay tokens

    def parse(self, record: ChatRecord) -> Any:
        """What a record says, whatever the tokenizer; None if it has no text."""
        raise NotImplementedError

    def parse_simple(self, columns: list[list[Message]]) -> Any:
        """Parse the columns of a simple form, or return None to leave the record to `parse`."""
        raise NotImplementedError

    def passage(self, chat: Chat) -> Passage:
        return self.template.answered(chat)

    def answered(self, chat: Chat, first: int, muted: Container[int] = ()) -> Passage:
        """Render a chat whose answers are trained, from the message `first` on."""
        passage = self.template.answered(chat, first, muted)
        if passage.omits_last_reasoning and not self.omit_reasoning:
            raise ReasoningError(
                "the chat template leaves out the reasoning of its answer, so the model would be "
                "taught to answer without it. Give --chat-template chatml, or another template "
                "that keeps it; or --omit-reasoning to train on the answers alone"
            )
        return passage

    def tokenized(self, passages: list[Passage], encoder: Encoder) -> TokenizedPassages:
        return tokenize(passages, encoder, self.control_tokens or None)

    def render(self, parsed: Any) -> Any:
        """The example for `encode`. Raises TemplateError."""
        raise NotImplementedError

    def _example(self, record: ChatRecord) -> Any:
        parsed = self.parse(record)
        record.refuse_media(self.text_column)
        return self._rendered(parsed)

    def _rendered(self, parsed: Any) -> Any:
        try:
            return self.render(parsed) if parsed and self.seq_len else parsed
        except TemplateError as error:
            raise RecordError(f"the chat template {error}. {_REMEDY}") from None

    def read(self, fields: Fields) -> Any:
        return self._example(ChatRecord(fields, self.form or None))

    def obeys(self, message: Message, key: str) -> bool:
        """Whether the recipe itself acts on a message's key."""
        return False

    def _account_for_keys(self, chat: Chat, ledger: FieldTracker) -> None:
        """Whether the template uses a key is found by rendering without it, once for each role."""
        for index, message in enumerate(chat.messages):
            for key in (key for key in message if key not in _ALWAYS_USED):
                name, finding = f"{IN_MESSAGE}{key}"[:100], (message["role"], key)
                if self.obeys(message, key):
                    ledger.use(name, "loss mask")
                elif self.seq_len:
                    if finding not in ledger.memo and len(ledger.memo) < 1000:
                        ledger.memo[finding] = self.template.shows(chat, index, key)
                    if ledger.memo.get(finding):
                        ledger.use(name, "part of the chat")
                    else:
                        ledger.leave(name, message[key])

    def accounted(self, ledger: FieldTracker) -> Callable[[Fields], Any]:
        def read(fields: Fields) -> Any:
            record = ChatRecord(fields, self.form or None)
            example, roles = self._example(record), list(record.roles.items())
            for key, role in record.message_roles.items():
                ledger.use(f"{IN_MESSAGE}{key}", role)
            for chat in record.chats:
                self._account_for_keys(chat, ledger)
                for name in json.loads(chat.variables) if chat.variables else ():
                    if self.template.mentions(name) or not self.seq_len:
                        inner = f".{name}" * isinstance(fields.get(column_names.VARIABLES), dict)
                        roles.append((column_names.VARIABLES + inner, "template variable"))
            ledger.account(fields, tuple(roles), record.repeats)
            if example and record.form_name:
                ledger.forms[record.form_name] += 1
            return example

        return read

    def read_all(self, records: list[Fields], ledger: FieldTracker | None) -> list[Any]:
        read = self.accounted(ledger) if ledger else self.read
        form = simple_form_of(records, self.simple_forms) if self.reads_usual_columns else None
        if form is None:
            return list(map(read, records))
        names = [name for name, _ in form.roles]
        examples = []
        simple_records = 0
        for fields in records:
            columns: list[Any] = [simple_messages(fields[name]) for name in names]
            parsed = self.parse_simple(columns) if all(columns) else None
            if parsed is None:
                examples.append(read(fields))
                continue
            examples.append(self._rendered(parsed))
            simple_records += 1
            # With no further columns, a record has nothing to add to what the first one showed.
            if ledger and (simple_records == 1 or len(fields) > len(names)):
                ledger.account(fields, form.roles, partial(forms.only_repeats, columns))
        if ledger and simple_records:
            ledger.forms[names[0]] += simple_records
        return examples

    @property
    def reads_usual_columns(self) -> bool:
        """Whether chats are taken from their usual columns, and no option names others."""
        return self.form != "plain" and not self.text_column

    def without_shortcuts(self) -> Self:
        return replace(self, template=replace(self.template, shortcuts=False))

    def advice(self, name: str, kind: FieldKind, reading: FieldUsage) -> str | None:
        found = None if name in _SETTINGS else super().advice(name, kind, reading)
        if found and name.startswith(IN_MESSAGE):
            what = "it holds text" if kind == "prose" else "it may say what to train on"
            return f"{what}, and the chat template does not read it. Act on it with --map"
        return found

    def flag_for(self, name: str, reading: FieldUsage) -> str:
        is_one_form = len(reading.forms) <= 1 and "chat" not in reading.used.values()
        return joining_flag(name, _prompt_columns(reading)) if is_one_form else "--map"

    def chose_its_prompt(self, reading: FieldUsage) -> bool:
        has_whole_chats = "chat" in reading.used.values()
        return bool(_prompt_columns(reading)) and not (self.text_column or has_whole_chats)

    def require_fields_used(self, reading: FieldUsage, dataset: str) -> None:
        # A trainer's settings and a template's variables hold no part of a chat.
        unused = {
            n: k for n, k in reading.unused.items() if not n.startswith(column_names.VARIABLES)
        }
        super().require_fields_used(replace(reading, unused=unused), dataset)

    def for_tokenizer(self, seq_len: int, staged: StagedTokenizer) -> Self:
        name = staged.info.name
        if staged.info.family not in self.families:
            raise InputError(
                f"--recipe {self.__struct_config__.tag} is for causal models, and {name} is of the "
                f"{staged.info.family} family. Choose a chat model's tokenizer with --models."
            )
        if not staged.has_offsets:
            raise InputError(
                f"Finding the turns of a chat needs character offsets, which {name} does not give. "
                "Choose a tokenizer that has a fast version."
            )
        template = self.template.for_tokenizer(staged)
        if not self.control_tokens and self.form != "plain":
            template = template.absorbing(staged)
        recipe = replace(self, seq_len=seq_len, template=template, sample=())
        careful = recipe.without_shortcuts()
        supported: list[Chat] = []
        for number, record in self._parsed(list(self.sample)):
            for chat in record.chats:
                probe = probes.like(chat)
                if probe not in supported:
                    try:
                        careful.passage(probe)
                        supported.append(probe)
                    except TemplateError:
                        careful._require_support(chat, number, name)
            if any(has_reasoning(message) for chat in record.chats for message in chat.messages):
                careful._require_reasoning(record, number, name)
        if self.form == "plain":
            end_token(staged)
            return recipe
        for variable in json.loads(template.variables or "{}"):
            if not template.mentions(variable):
                if meant := template.misspelled(variable):
                    raise InputError(
                        f"The chat template for {name} has no variable {variable}. "
                        f"Did you mean {meant}?"
                    )
                log.warning("The chat template for %s has no variable %s.", name, variable)
        return recipe

    def require_fit(self, staged: StagedTokenizer) -> None:
        if self.trains_answers and self.form != "plain":
            self.template.require_end_token(staged)

    def tokenizer_files(self, staged: StagedTokenizer) -> dict[str, str]:
        source, for_tools = self.template.source, self.template.source_for_tools
        if source is None or source == staged.chat_templates.get("default"):
            return {}
        others = {"additional_chat_templates/tool_use.jinja": for_tools} if for_tools else {}
        return {"chat_template.jinja": source} | others

    def _require_support(self, chat: Chat, number: int, tokenizer: str) -> None:
        """Refuse a template that fails on all chats of this kind, and not only on this one."""
        try:
            self.passage(chat)
        except TemplateError as error:
            lacks_one = "Or name one: --chat-template chatml." * (self.template.source is None)
            raise InputError(
                f"With {tokenizer}, record {number} and all like it cannot be prepared: the chat "
                f"template {error}. {_REMEDY}. {lacks_one}".strip()
            ) from None

    def _require_reasoning(self, record: ChatRecord, number: int, tokenizer: str) -> None:
        try:
            self._example(ChatRecord(record.raw, self.form or None))
        except ReasoningError as error:
            raise InputError(f"With {tokenizer}, in record {number} {error}.") from None
        except RecordError:  # it is reported with its line, or skipped, when it is read
            pass

    def count_row(self, encoder: Encoder, typed_tokens: int, passages: list[Passage]) -> None:
        """Count what was changed in the text of a row that is kept."""
        counts = encoder.tally.counts
        if typed_tokens:
            as_text = keeps_typed_tokens_as_text(passages[0], self.control_tokens or None)
            counts["control_tokens_as_text" if as_text else "control_tokens"] += typed_tokens
        omits_earlier_reasoning = omits_last_reasoning = False
        for passage in passages:
            omits_earlier_reasoning |= passage.omits_earlier_reasoning
            omits_last_reasoning |= passage.omits_last_reasoning
            if passage.removed_end_tokens:
                counts["absorbed_end_tokens"] += passage.removed_end_tokens
        if omits_earlier_reasoning:
            counts["rows_with_omitted_reasoning"] += 1
        if omits_last_reasoning:
            counts["rows_without_last_reasoning"] += 1


def count_unknown_tokens(encoder: Encoder, pieces: list[Array]) -> None:
    """Count the unknown tokens in all the pieces of a batch's rows."""
    unknown_id = encoder.staged.unk_id
    if pieces and unknown_id is not None:
        unknown = np.count_nonzero(np.concatenate(pieces) == unknown_id)
        encoder.tally.counts["unknown_tokens"] += int(unknown)
