"""What the chat recipes share once they have a tokenizer: checks, rendering and counts."""

import re
from collections.abc import Callable, Container, Iterator
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from msgspec.structs import replace

from prepkit.errors import InputError, RecordError
from prepkit.kernels.columns import Array
from prepkit.recipes.base import end_token
from prepkit.recipes.chat import probes
from prepkit.recipes.chat.field_usage import only_repeats, track_record
from prepkit.recipes.chat.marks import TemplateError
from prepkit.recipes.chat.messages import Chat, Message, has_reasoning
from prepkit.recipes.chat.passages import (
    Passage,
    TokenizedPassages,
    keeps_typed_tokens_as_text,
    tokenize,
)
from prepkit.recipes.chat.reader import ChatReader
from prepkit.recipes.chat.record import ChatRecord
from prepkit.recipes.chat.simple_forms import SimpleForm, simple_form_of
from prepkit.recipes.chat.stored_messages import simple_messages
from prepkit.sources.fields.lookup import strings_in
from prepkit.sources.fields.usage import FieldTracker
from prepkit.sources.records import Fields
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.staged import StagedTokenizer

_TEMPLATE_REMEDY = (
    "Give a template that suits the data with --chat-template FILE, or change it with --map"
)
# A model writes these itself, so an answer may hold them even where they are special tokens.
_THINK_TAG = re.compile("</?think>")


class ReasoningError(RecordError):
    """A template has no place for an answer's reasoning."""


class ChatRecipe(ChatReader, frozen=True, kw_only=True):
    """The base of the chat recipes, which `parse` a record, `render` it, and `encode` a batch.

    A chat is rendered when it is read, so that one which the template cannot serve is reported
    with its file and line.
    """

    default_seq_len: ClassVar = 2048
    needs_offsets: ClassVar = True
    keeps_whole_questions: ClassVar = True
    families: ClassVar[tuple[str, ...]] = ("causal",)  # of the tokenizers that it takes
    trains_answers: ClassVar = True
    simple_forms: ClassVar[tuple[SimpleForm, ...]] = ()  # those that `parse_simple` takes
    counted: ClassVar = {
        "rows_with_omitted_reasoning": (
            False,
            "row has reasoning in earlier turns, which the chat template leaves out",
            "rows have reasoning in earlier turns, which the chat template leaves out",
        ),
        "rows_without_last_reasoning": (
            False,
            "row is trained without its reasoning",
            "rows are trained without their reasoning",
        ),
    }

    def parse_simple(self, columns: list[list[Message]]) -> Any:
        """Parse the columns of a simple form, or return None to leave the record to `parse`."""
        raise NotImplementedError

    def render(self, parsed: Any) -> Any:
        """Return the example that `encode` takes. Raises TemplateError."""
        raise NotImplementedError

    def render_chat(self, chat: Chat) -> Passage:
        """Render a whole chat in the way that this recipe does."""
        return self.template.render_answers(chat)

    def render_answers(self, chat: Chat, first: int, muted: Container[int] = ()) -> Passage:
        """Render a chat whose answers are trained from message `first` on, but for the `muted`."""
        passage = self.template.render_answers(chat, first, muted)
        if passage.omits_last_reasoning and not self.omit_reasoning:
            raise ReasoningError(
                "the chat template leaves out the reasoning of its answer, so the model would be "
                "taught to answer without it. Give --chat-template chatml, or another template "
                "that keeps it; or --omit-reasoning to train on the answers alone"
            )
        return passage

    def is_loss_mask(self, message: Message, key: str) -> bool:
        """Return whether a message's key tells this recipe if the message is trained."""
        return False

    def _example_of_parsed(self, parsed: Any) -> Any:
        has_tokenizer = self.seq_len > 0
        if not (parsed and has_tokenizer):
            return parsed
        try:
            return self.render(parsed)
        except TemplateError as error:
            raise RecordError(f"the chat template {error}. {_TEMPLATE_REMEDY}") from None

    def _example_of(self, record: ChatRecord) -> Any:
        parsed = self.parse(record)
        record.refuse_media(self.text_column)
        return self._example_of_parsed(parsed)

    def read(self, fields: Fields) -> Any:
        return self._example_of(self.new_record(fields))

    def accounted(self, tracker: FieldTracker) -> Callable[[Fields], Any]:
        template = self.template if self.seq_len else None

        def read(fields: Fields) -> Any:
            record = self.new_record(fields)
            example = self._example_of(record)
            track_record(tracker, record, template, self.is_loss_mask)
            if example and record.prompt_column:
                tracker.forms[record.prompt_column] += 1
            return example

        return read

    @property
    def reads_usual_columns(self) -> bool:
        """Whether chats are taken from their usual columns, and no option names others."""
        return self.form != "plain" and not self.text_column

    def read_all(self, records: list[Fields], tracker: FieldTracker | None) -> list[Any]:
        read = self.accounted(tracker) if tracker else self.read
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
            examples.append(self._example_of_parsed(parsed))
            simple_records += 1
            # With no further columns, a record has nothing to add to what the first one showed.
            if tracker and (simple_records == 1 or len(fields) > len(names)):
                tracker.account(fields, form.roles, partial(only_repeats, columns))
        if tracker and simple_records:
            tracker.forms[form.prompt_column] += simple_records
        return examples

    def without_shortcuts(self) -> Self:
        return replace(self, template=replace(self.template, shortcuts=False))

    @property
    def splits_special_tokens(self) -> bool:
        return False  # the template's own must stay tokens

    def typed_texts(self, fields: Fields, staged: StagedTokenizer) -> Iterator[str]:
        for chat in self.parsed_record(fields).chats:
            without_ends, _ = self.template.without_typed_ends(chat)
            for text in strings_in(without_ends.messages):
                yield _THINK_TAG.sub("", text)

    def framing_tokens(self, staged: StagedTokenizer) -> list[str]:
        text = _THINK_TAG.sub("", self.template.sample_text())
        return [token for token in staged.special_tokens_by_text if token in text]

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
            template = template.with_end_tokens(staged)
        recipe = replace(self, seq_len=seq_len, template=template)
        recipe.without_shortcuts()._check_sample(name)
        if self.form == "plain":
            end_token(staged)  # to refuse a tokenizer that has none
        else:
            template.check_variables(name)
        return replace(recipe, sample=())

    def _template_error(self, chat: Chat) -> TemplateError | None:
        """Return why the template cannot serve a chat, or None if it can."""
        try:
            self.render_chat(chat)
        except TemplateError as error:
            return error
        return None

    def _check_sample(self, tokenizer_name: str) -> None:
        """Refuse a template that fails on a whole kind of chat, and not only on one record."""
        served_probes = []
        for number, record in self.parsed_sample():
            for chat in record.chats:
                probe = probes.simplest_like(chat)
                if probe in served_probes:
                    continue
                if self._template_error(probe) is None:
                    served_probes.append(probe)
                elif error := self._template_error(chat):
                    message = (
                        f"With {tokenizer_name}, record {number} and all like it cannot be "
                        f"prepared: the chat template {error}. {_TEMPLATE_REMEDY}."
                    )
                    if self.template.source is None:
                        message += " Or name one: --chat-template chatml."
                    raise InputError(message)
            if any(has_reasoning(message) for chat in record.chats for message in chat.messages):
                self._require_place_for_reasoning(record.raw, number, tokenizer_name)

    def _require_place_for_reasoning(self, fields: Fields, number: int, tokenizer: str) -> None:
        try:
            self.read(fields)
        except ReasoningError as error:
            raise InputError(f"With {tokenizer}, in record {number} {error}.") from None
        except RecordError:  # it is reported with its line, or skipped, when it is read
            pass

    def require_fit(self, staged: StagedTokenizer) -> None:
        if self.trains_answers and self.form != "plain":
            self.template.require_end_token(staged)

    def tokenizer_files(self, staged: StagedTokenizer) -> dict[str, str]:
        template = self.template
        if template.source is None or template.source == staged.chat_templates.get("default"):
            return {}
        files = {"chat_template.jinja": template.source}
        if template.source_for_tools:
            files["additional_chat_templates/tool_use.jinja"] = template.source_for_tools
        return files

    def tokenize(self, passages: list[Passage], encoder: Encoder) -> TokenizedPassages:
        return tokenize(passages, encoder, self.control_tokens or None)

    def count_row(self, encoder: Encoder, typed_tokens: int, passages: list[Passage]) -> None:
        """Count the special tokens that were typed in a kept row, and what its text has lost."""
        counts = encoder.tally.counts
        if typed_tokens:
            as_text = keeps_typed_tokens_as_text(passages[0], self.control_tokens or None)
            counts["control_tokens_as_text" if as_text else "control_tokens"] += typed_tokens
        omits_earlier_reasoning = False
        omits_last_reasoning = False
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
    """Count the unknown tokens in the pieces of some kept rows."""
    unknown_id = encoder.staged.unk_id
    if pieces and unknown_id is not None:
        unknown = np.count_nonzero(np.concatenate(pieces) == unknown_id)
        encoder.tally.counts["unknown_tokens"] += int(unknown)
