"""Supervised fine-tuning: one row a chat, with the loss on the assistant's turns alone.

A long chat keeps its start. Nothing is added where it is cut, so it never teaches a false end.
"""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from itertools import compress, permutations
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from prepkit.declarations import Option
from prepkit.errors import InputError, RecordError
from prepkit.kernels.columns import IGNORE, Array
from prepkit.kernels.ragged import Ragged
from prepkit.recipes.answer_marks import require_known_numbering
from prepkit.recipes.base import TOO_LONG
from prepkit.recipes.chat import loss_masks
from prepkit.recipes.chat.base import ChatRecipe, count_unknown_tokens
from prepkit.recipes.chat.column_names import (
    ANSWER_COLUMNS,
    CHAT_COLUMNS,
    KNOWN_COLUMNS,
    PROMPT_COLUMNS,
)
from prepkit.recipes.chat.documents import ChatDocument
from prepkit.recipes.chat.forms import read_answer, read_prompt
from prepkit.recipes.chat.messages import (
    Chat,
    Message,
    as_messages,
    content_text,
    is_answer,
    last_turn_start,
)
from prepkit.recipes.chat.options import CHAT_OPTIONS, OMIT_REASONING
from prepkit.recipes.chat.passages import Passage, TokenizedPassages
from prepkit.recipes.chat.record import ChatRecord
from prepkit.recipes.chat.simple_forms import SimpleForm
from prepkit.recipes.encoded import Encoded, written_labels
from prepkit.recipes.options import LABELS, TARGET_COLUMN
from prepkit.sources.fields.lookup import fold, split_commas
from prepkit.sources.records import Fields
from prepkit.store.column_info import INPUT_IDS, Columns
from prepkit.store.manifest import FieldKind, FieldUsage, TokenizerInfo
from prepkit.tokenize.encoder import Encoder

NOTHING_TO_LEARN = "no answer within the length limit"
NOT_TO_BE_TRAINED = "every answer is marked as not to be trained"
_REASONING_COLUMNS = ("reasoning", "rationale", "explanation", "thinking", "cot", "complex_cot")
TRAIN_ON = Option(
    "train_on",
    Literal["all", "last"],
    "Which of the assistant's turns are trained. Default: all.",
)


class SftChat(NamedTuple):
    """A parsed chat, with which of its answers are trained."""

    chat: Chat
    first: int  # the messages before this index are context, whoever wrote them
    muted: set[int]  # and so are the answers at these indexes
    odd_weights: int  # how many answers have a weight other than 0 or 1


class SftExample(NamedTuple):
    """A record that has been rendered."""

    passage: Passage
    odd_weights: int


def _labels(tokens: TokenizedPassages, seq_len: int) -> tuple[Ragged, Array]:
    """Return the labels of whole chats, and a mask of those with a token to learn in `seq_len`."""
    ids = tokens.ids.values
    labels = np.full(len(ids), IGNORE, np.int32)
    teaches = np.zeros(len(tokens.ids), bool)
    row_starts = tokens.ids.offsets.tolist()
    for row, answers in enumerate(tokens.answers):
        row_start = row_starts[row]
        for start, stop in answers:
            answer = slice(row_start + start, row_start + stop)
            labels[answer] = ids[answer]
            if max(start, 1) < min(stop, seq_len):  # nothing predicts a row's first token
                teaches[row] = True
    return Ragged(labels, tokens.ids.offsets), teaches


class Sft(ChatRecipe, frozen=True, kw_only=True, tag="sft"):
    """Stores each chat's ids, with labels on its answers."""

    summary: ClassVar = "Chats or instructions, with the loss on the answers"
    options: ClassVar = (*CHAT_OPTIONS, TARGET_COLUMN, TRAIN_ON, LABELS, OMIT_REASONING)
    checks_quality_flags: ClassVar = True
    simple_forms: ClassVar = tuple(
        SimpleForm(column, roles=((column, "chat"),), ignored=("prompt",))
        for column in CHAT_COLUMNS
    )
    counted: ClassVar = ChatRecipe.counted | {
        "odd_weights": (
            False,
            "turn has a weight other than 0 or 1, which labels cannot express, and is trained "
            "as if it were 1",
            "turns have a weight other than 0 or 1, which labels cannot express, and are trained "
            "as if it were 1",
        )
    }

    target_column: str | None = None
    train_on: Literal["last"] | UnsetType = UNSET
    labels: tuple[str, ...] = ()  # what the answers call a question's choices
    label_is_class: bool = False  # `label` is the true or false that the answer itself says

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        options = options | {"labels": tuple(split_commas(options.get("labels")))}
        if options.get("train_on") == "all":  # the default, which must give the same part names
            del options["train_on"]
        return super().from_options(options)

    def _answers_to_choices(self, sample: list[Fields]) -> list[tuple[Any, list[str]]]:
        """Return the `answer` and the choices of each question that gives its choices no names."""
        if self.target_column:
            return []
        answers = []
        for fields in sample:
            with suppress(RecordError):
                record = ChatRecord(fields)
                prompt = read_prompt(record, self.text_column)
                if prompt and prompt.choices and not prompt.choices.names:
                    answers.append((record.fields.get("answer"), prompt.choices.texts))
        return answers

    def with_sample(self, sample: list[Fields]) -> Self:
        answers = self._answers_to_choices(sample)
        if not self.labels:
            require_known_numbering(
                [(answer, choices) for answer, choices in answers if isinstance(answer, str | int)]
            )
        elif not answers:
            raise InputError("Here --labels names a question's choices, and the data lists none.")
        label_is_class = len(sample) > 1 and all(map(loss_masks.label_repeats_answer, sample))
        return replace(super().with_sample(sample), label_is_class=label_is_class)

    @classmethod
    def remedies(cls, record: Fields, texts: list[str]) -> Iterator[dict[str, Any]]:
        for column in texts:
            if fold(column) not in KNOWN_COLUMNS:
                yield {"target_column": column}
        yield from super().remedies(record, texts)
        for prompt, answer in permutations(texts, 2):
            yield {"text_column": prompt, "target_column": answer}

    def columns(self, tokenizer: TokenizerInfo) -> Columns:
        return INPUT_IDS | written_labels(tokenizer)

    def is_loss_mask(self, message: Message, key: str) -> bool:
        return loss_masks.is_obeyed(message, key)

    def advice(self, name: str, kind: FieldKind, usage: FieldUsage) -> str | None:
        if fold(name) == "label":  # it is a class, as a verdict would have been obeyed
            return None
        if "rejected" in fold(name) and kind == "prose":
            return "only one answer is trained. To learn the preference, see --recipe dpo"
        return super().advice(name, kind, usage)

    def flag_to_use(self, name: str, usage: FieldUsage) -> str:
        if fold(name) in _REASONING_COLUMNS:
            answer_columns = [column for column, role in usage.used.items() if role == "answer"]
            return f"--target-column {shlex.quote(','.join([name, *answer_columns[:1]]))}"
        if fold(name) in ANSWER_COLUMNS:
            return f"--target-column {shlex.quote(name)}"
        return super().flag_to_use(name, usage)

    def _with_trained_answers(
        self, record: ChatRecord, messages: list[Message], first: int
    ) -> SftChat:
        """Work out which of the answers from message `first` on are trained."""
        if self.train_on == "last":
            first = max(first, last_turn_start(messages))
        answers = {
            index: message
            for index, message in enumerate(messages)
            if index >= first and is_answer(message)
        }
        if not any("tool_calls" in m or content_text(m).strip() for m in answers.values()):
            raise RecordError(
                "it has no answer to learn: no assistant message with text, and nothing in "
                f"{self.target_column or ', '.join(ANSWER_COLUMNS[:4])}. Name the answer's "
                "column with --target-column, or use --recipe grpo for prompts alone"
            )
        weights = {index: loss_masks.text_bytes_of(message) for index, message in answers.items()}
        is_rejected = loss_masks.is_rejected(record, label_is_class=self.label_is_class)
        muted = {index for index, weight in weights.items() if is_rejected or weight == 0}
        odd_weights = sum(weight not in (0, 1) for weight in weights.values())
        return SftChat(record.make_chat(messages), first, muted, odd_weights)

    def parse(self, record: ChatRecord) -> SftChat | Passage | None:
        prompt = read_prompt(record, self.text_column)
        if prompt is None:
            if self.text_column:
                return None
            if isinstance(record.fields.get("segments"), list):
                return loss_masks.read_segments(record)
            record.require_any(PROMPT_COLUMNS, "--text-column")
            return None

        answer = read_answer(record, prompt, self.target_column, self.labels)
        if isinstance(prompt.turns, str) and isinstance(answer, str) and answer.strip():
            passage = Passage.plain(prompt.turns, answer)
            if loss_masks.is_rejected(record, label_is_class=self.label_is_class):
                return passage._replace(answers=[])
            return passage

        messages = as_messages(prompt.turns, "user")
        first = 0
        if answer:
            # A column of prompt messages is context. Alpaca's history is trained, as any chat is.
            if prompt.columns[0] == "prompt":
                first = len(messages)
            messages = messages + as_messages(answer, "assistant")
        return self._with_trained_answers(record, messages, first)

    @property
    def reads_usual_columns(self) -> bool:
        return super().reads_usual_columns and not self.target_column

    def parse_simple(self, columns: list[list[Message]]) -> SftChat | None:
        (messages,) = columns
        if not (is_answer(messages[-1]) and messages[-1]["content"].strip()):
            return None
        first = last_turn_start(messages) if self.train_on == "last" else 0
        return SftChat(Chat(messages), first, muted=set(), odd_weights=0)

    def document(self, parsed: SftChat | Passage) -> ChatDocument:
        if isinstance(parsed, Passage):
            return ChatDocument.of_passage(parsed)
        # All the ways to say that an answer is not trained become one: a weight of 0.
        messages = []
        for index, message in enumerate(parsed.chat.messages):
            uniform = {key: message[key] for key in message if not self.is_loss_mask(message, key)}
            if is_answer(message) and (index < parsed.first or index in parsed.muted):
                uniform["weight"] = 0
            messages.append(uniform)
        return ChatDocument({"messages": messages}, parsed.chat)

    def render(self, parsed: SftChat | Passage) -> SftExample:
        if isinstance(parsed, Passage):
            return SftExample(parsed, odd_weights=0)
        passage = self.render_answers(parsed.chat, parsed.first, parsed.muted)
        return SftExample(passage, parsed.odd_weights)

    def encode(self, examples: list[SftExample], encoder: Encoder) -> Encoded:
        encoder.tally.counts["odd_weights"] += sum(example.odd_weights for example in examples)
        passages = [example.passage for example in examples]
        tokens = self.tokenize(passages, encoder)
        labels, teaches = _labels(tokens, self.seq_len)
        lengths = np.minimum(tokens.ids.lengths, self.seq_len)
        cut_tokens = tokens.ids.lengths - lengths

        # Where a chat has several reasons to be dropped, the last one here is recorded.
        result = Encoded()
        if not self.is_held_out:
            result.drop(~teaches, NOTHING_TO_LEARN)
        if self.overlong == "drop":
            result.drop(cut_tokens > 0, TOO_LONG)
        if not self.is_held_out:
            result.drop(np.array([not spans for spans in tokens.answers]), NOT_TO_BE_TRAINED)
        is_kept = np.ones(len(examples), bool)
        is_kept[list(result.dropped)] = False

        ids = tokens.ids.shortened(lengths).take(is_kept)
        result.add_all(is_kept, input_ids=ids, labels=labels.shortened(lengths).take(is_kept))
        rows = zip(passages, tokens.typed_tokens, cut_tokens.tolist(), strict=True)
        for passage, typed_tokens, cut in compress(rows, is_kept.tolist()):
            encoder.tally.shorten(cut)
            self.count_row(encoder, len(typed_tokens), [passage])
        count_unknown_tokens(encoder, [ids.values])
        return result
