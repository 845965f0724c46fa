"""Prompts for reinforcement learning, with the record's other columns for reward functions.

A trainer tokenizes the `prompt` column again, so a long prompt is cut as text and never as ids: a
chat loses its oldest exchanges, and plain text its start.
"""

import json
import re
from bisect import bisect_left
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple, Self

import msgspec
import numpy as np
from msgspec.structs import replace

from prepkit.errors import InputError, RecordError
from prepkit.recipes.base import TOO_LONG
from prepkit.recipes.chat.base import ChatRecipe, count_unknown_tokens
from prepkit.recipes.chat.column_names import PAIR_COLUMNS, PROMPT_COLUMNS, VARIABLES_COLUMN
from prepkit.recipes.chat.documents import ChatDocument
from prepkit.recipes.chat.forms import Prompt, read_prompt
from prepkit.recipes.chat.marks import TemplateError
from prepkit.recipes.chat.messages import SYSTEM_ROLES, Chat, Message, content_text, is_answer
from prepkit.recipes.chat.options import CHAT_OPTIONS, PROMPT_LEN
from prepkit.recipes.chat.pair_forms import read_pair
from prepkit.recipes.chat.passages import Passage, TokenizedPassage, tokenize
from prepkit.recipes.chat.record import ChatRecord
from prepkit.recipes.chat.values import surrogate_error
from prepkit.recipes.encoded import Encoded
from prepkit.sources.fields.lookup import fold
from prepkit.sources.fields.usage import KEPT
from prepkit.sources.records import Fields
from prepkit.store.column_info import INPUT_IDS, TEXT, Columns
from prepkit.store.manifest import Layout, TokenizerInfo
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.staged import StagedTokenizer

REFERENCE = "reference_answer"  # in `extra`: the answer that was taken off the end of a chat
NOT_AS_TEXT = "a trainer would tokenize the rendered prompt differently"

# The columns that a reward goes by. Others, such as an id, do not make two prompts different.
_ANSWER_COLUMN = re.compile(
    r"(^|_)(answers?|solutions?|ground_truth|targets?|labels?|outputs?|responses?|completion|"
    r"tests?|reward_model|chosen|rejected|verification_info)($|_)"
)
_encode_json = msgspec.json.Encoder(enc_hook=str).encode


class GrpoPrompt(NamedTuple):
    """A parsed record."""

    prompt: Chat | str
    extra: str  # its other columns, as a JSON object


class GrpoExample(NamedTuple):
    """A parsed record, with the text that its prompt is rendered to."""

    prompt: Chat | str
    extra: str
    passage: Passage


def _as_json(value: Any) -> str:
    try:
        return _encode_json(value).decode()
    except UnicodeEncodeError as error:
        raise surrogate_error(error) from None


def _split_off_answer(messages: list[Message]) -> tuple[list[Message], str | None]:
    """Return a chat without the answers that end it, and their text or calls if there are any."""
    length = len(messages)
    while length and is_answer(messages[length - 1]):
        length -= 1
    # Trainers read the content of every message.
    prompt = [message | {"content": message.get("content", "")} for message in messages[:length]]
    answers = messages[length:]
    if not answers:
        return prompt, None
    calls = [call for answer in answers for call in answer.get("tool_calls", [])]
    return prompt, _as_json(calls) if calls else "\n\n".join(map(content_text, answers))


def _prompt_from(prompt: Chat | str, start: int) -> Chat | str:
    """Return a text from a character on, or a chat from a message on with its system message."""
    if isinstance(prompt, str):
        return prompt[start:]
    system = [message for message in prompt.messages[:start] if message["role"] in SYSTEM_ROLES]
    return prompt._replace(messages=system + prompt.messages[start:])


class Grpo(ChatRecipe, frozen=True, kw_only=True, tag="grpo"):
    """Stores each prompt as ids and as a trainer takes it, and the other columns as JSON."""

    layout: ClassVar[Layout] = "prompts"
    summary: ClassVar = "Prompts, with the other columns kept for reward functions"
    options: ClassVar = (*CHAT_OPTIONS, PROMPT_LEN)
    trains_answers: ClassVar = False

    prompt_len: int | None = None
    # A trainer takes no tools or variables from a record, so such chats are stored as text.
    # It also takes only one kind of prompt from a dataset.
    as_text: bool = False

    def with_sample(self, sample: list[Fields]) -> Self:
        """Store prompts rendered if they need tools or variables, which messages cannot hold."""
        as_text = bool(self.template.variables)
        for fields in sample:
            with suppress(RecordError):
                chat = ChatRecord(fields).make_chat([])
                if chat.tools or chat.variables:
                    as_text = True
        return ChatRecipe.with_sample(replace(self, as_text=as_text), sample)

    def for_tokenizer(self, seq_len: int, staged: StagedTokenizer) -> Self:
        if self.prompt_len and self.prompt_len > seq_len:
            raise InputError(f"--prompt-len {self.prompt_len} is over --seq-len {seq_len}.")
        return super().for_tokenizer(seq_len, staged)

    def for_held_out(self, limit: int) -> Self:
        return replace(super().for_held_out(limit), prompt_len=None)

    def columns(self, tokenizer: TokenizerInfo) -> Columns:
        return INPUT_IDS | {"prompt": TEXT, "extra": TEXT}

    @property
    def has_own_limits(self) -> bool:
        return bool(self.prompt_len)

    def _read_prompt(self, record: ChatRecord) -> Prompt | None:
        """Return a record's prompt, which for a preference pair is the one that its sides share."""
        prompt = read_prompt(record, self.text_column)
        if all(map(record.has, PAIR_COLUMNS)):
            pair = read_pair(record, self.text_column)
            return Prompt(pair.prompt, prompt.columns if prompt else ["system"])
        if prompt is None and not self.text_column:
            record.require_any((*PROMPT_COLUMNS, "chosen"), "--text-column")
        return prompt

    def _make_chat(self, record: ChatRecord, messages: list[Message]) -> Chat:
        chat = record.make_chat(messages)
        if (chat.tools or chat.variables) and not self.as_text:
            column = "tools" if chat.tools else VARIABLES_COLUMN
            raise RecordError(
                f"it has {column}, and the first records have none, so the prompts are stored as "
                f"messages, which cannot hold them. Put a record with {column} first"
            )
        return chat

    def parse(self, record: ChatRecord) -> GrpoPrompt | None:
        prompt = self._read_prompt(record)
        if prompt is None:
            return None
        used_columns = set(prompt.columns) - {"tools"}  # reward functions get the tools too
        other_columns = [column for column in record.fields if column not in used_columns]
        extra = {record.stored_name(column): record.fields[column] for column in other_columns}
        if "prompt" in extra:  # beside `messages`; it would hide the real prompt from a trainer
            extra["source_prompt"] = extra.pop("prompt")
        turns = prompt.turns
        if isinstance(turns, list):
            turns, reference = _split_off_answer(turns)
            if reference is not None:
                extra.setdefault(REFERENCE, reference)
        if not turns:
            raise RecordError("it has no prompt. Name the prompt's column with --text-column")
        text_or_chat = turns if isinstance(turns, str) else self._make_chat(record, turns)
        for column in other_columns:
            record.use(column, KEPT)
        return GrpoPrompt(text_or_chat, _as_json(extra))

    def document(self, parsed: GrpoPrompt) -> ChatDocument:
        answers = {}
        other_columns = {}
        for name, value in json.loads(parsed.extra).items():
            if _ANSWER_COLUMN.search(fold(name)):
                answers[name] = value
            elif name not in ("tools", VARIABLES_COLUMN):  # the chat has those
                other_columns[name] = value
        prompt = parsed.prompt
        if isinstance(prompt, str):
            return ChatDocument({"prompt": prompt}, None, answers, other_columns)
        return ChatDocument({"prompt": prompt.messages}, prompt, answers, other_columns)

    def render_chat(self, chat: Chat) -> Passage:
        return self.template.render_prompt(chat)

    def render(self, parsed: GrpoPrompt) -> GrpoExample:
        prompt, extra = parsed
        passage = self.render_chat(prompt) if isinstance(prompt, Chat) else Passage.plain(prompt)
        return GrpoExample(prompt, extra, passage)

    def _shortened(self, example: GrpoExample, limit: int, encoder: Encoder) -> GrpoExample | None:
        """Return the longest ending of a prompt that has at most `limit` tokens, if any has."""
        prompt = example.prompt
        if isinstance(prompt, str):
            _, offsets = encoder.locate([prompt], exactly=False, count=False)
            starts = offsets.values[-limit:, 0].tolist()
        else:
            messages = enumerate(prompt.messages)
            starts = [index for index, message in messages if message["role"] == "user"]

        def ending_that_fits(start: int) -> GrpoExample | None:
            try:
                ending = self.render(GrpoPrompt(_prompt_from(prompt, start), example.extra))
            except TemplateError:
                return None
            (tokens,) = self.tokenize([ending.passage], encoder).rows()
            return ending if len(tokens.ids) <= limit else None

        first = bisect_left(starts, True, key=lambda start: ending_that_fits(start) is not None)
        return ending_that_fits(starts[first]) if first < len(starts) else None

    def _stored_prompt(
        self, example: GrpoExample, tokens: TokenizedPassage, encoder: Encoder
    ) -> str | list[Message] | None:
        """Return the text or the messages that a trainer turns into these ids, or None."""
        if isinstance(example.prompt, str):
            return example.prompt
        if not self.as_text:
            return self.template.adapt(example.prompt).messages
        text = example.passage.text
        if len(encoder.staged.single.prefix):  # the trainer's tokenizer will add it again
            text = text.removeprefix(encoder.staged.named_tokens.get("bos_token", ""))
        if tokens.typed_tokens and self.control_tokens != "keep":
            return text  # only `prepkit.trainer`, which takes the stored ids, keeps those as text
        (as_trainer,) = tokenize([Passage.plain(text)], encoder, policy="keep").rows()
        return text if np.array_equal(as_trainer.ids, tokens.ids) or self.is_held_out else None

    def encode(self, examples: list[GrpoExample], encoder: Encoder) -> Encoded:
        result = Encoded()
        limit = self.prompt_len or self.seq_len
        all_tokens = self.tokenize([example.passage for example in examples], encoder).rows()
        for index, (example, tokens) in enumerate(zip(examples, all_tokens, strict=True)):
            whole_length = len(tokens.ids)
            if whole_length > limit:
                may_cut = self.overlong != "drop"
                shorter = self._shortened(example, limit, encoder) if may_cut else None
                if shorter:
                    example = shorter
                    (tokens,) = self.tokenize([shorter.passage], encoder).rows()
                elif not self.is_held_out:
                    result.dropped[index] = TOO_LONG
                    continue
            prompt = self._stored_prompt(example, tokens, encoder)
            if prompt is None:
                result.dropped[index] = NOT_AS_TEXT
                continue
            encoder.tally.shorten(whole_length - len(tokens.ids))
            self.count_row(encoder, len(tokens.typed_tokens), [example.passage])
            count_unknown_tokens(encoder, [tokens.ids])
            result.add(index, [tokens.ids], prompt=_as_json(prompt), extra=example.extra)
        return result
