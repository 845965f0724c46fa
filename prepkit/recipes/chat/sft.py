"""Supervised fine-tuning: one row a chat, with the loss on the assistant's turns alone.

A long chat keeps its start. Nothing is added where it is cut, so it never teaches a false end.
"""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, compress, pairwise, permutations
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from prepkit.declarations import Option
from prepkit.errors import InputError, RecordError
from prepkit.kernels.columns import IGNORE, Array
from prepkit.kernels.ragged import Ragged
from prepkit.recipes.answer_marks import require_known_start
from prepkit.recipes.base import TOO_LONG
from prepkit.recipes.chat import column_names
from prepkit.recipes.chat.base import CHAT_OPTIONS, OMIT_REASONING, ChatRecipe, count_unknown_tokens
from prepkit.recipes.chat.documents import ChatDocument
from prepkit.recipes.chat.forms import ChatRecord
from prepkit.recipes.chat.messages import Chat, Message, content_text, is_answer, truth_of
from prepkit.recipes.chat.pairs import as_messages, last_turn
from prepkit.recipes.chat.passages import Passage, TokenizedPassages
from prepkit.recipes.chat.simple_forms import SimpleForm
from prepkit.recipes.encoded import Encoded, written_labels
from prepkit.recipes.options import LABELS, TARGET_COLUMN
from prepkit.sources.fields.lookup import fold, optional_value, split_commas, strings_in, text_of
from prepkit.sources.fields.usage import flag_in
from prepkit.sources.records import Fields
from prepkit.store.manifest import INPUT_IDS, Columns, FieldKind, FieldUsage, TokenizerInfo
from prepkit.tokenize.encoder import Encoder

NOTHING_TO_LEARN = "no answer within the length limit"
NOT_TO_BE_TRAINED = "every answer is marked as not to be trained"
_REASONING_COLUMNS = ("reasoning", "rationale", "explanation", "thinking", "cot", "complex_cot")
_FLAG_OF_ANSWER = {"true": True, "yes": True, "false": False, "no": False}
TRAIN_ON = Option(
    "train_on",
    Literal["all", "last"],
    "Which of the assistant's turns are trained. Default: all.",
)
# How OpenAI, axolotl, ms-swift, LLaMA-Factory and torchtune say how much a turn counts.
_WEIGHTS = ("weight", "train", "training", "loss", "loss_scale", "loss_weight", "masked")


class AnsweredChat(NamedTuple):
    chat: Chat
    first: int  # the messages before this one are context, whoever wrote them
    muted: set[int]  # and so are those that are marked so
    odd_weights: int


class Example(NamedTuple):
    passage: Passage
    odd_weights: int = 0


def _weight(message: Message) -> float:
    weight = 1.0
    for key in (key for key in _WEIGHTS if key in message):
        if (value := truth_of(message[key])) is None:
            raise RecordError(
                f"a message's {key!r} is {message[key]!r}, not true, false or a number"
            )
        weight *= float(not value) if key == "masked" else max(value, 0)
    return 0.0 if flag_in(message.get("label")) is False else weight


def _label_repeats_answer(fields: Fields) -> bool:
    """Return whether a record's `label` is the true or false that its answer says."""
    label = flag_in(optional_value(fields, "label"))
    texts = strings_in([value for name, value in fields.items() if fold(name) != "label"])
    said = (_FLAG_OF_ANSWER.get(text.strip(" .\n").casefold()) for text in texts if len(text) < 9)
    return label is not None and label in said


def _is_rejected(record: ChatRecord, *, label_is_class: bool) -> bool:
    """Return whether a record's own columns say that it is not to be trained on."""
    verdicts = []
    for column in ("label", "train", "weight"):
        if (value := record.fields.get(column)) is None:
            continue
        verdict = truth_of(value)
        # A number in `label` is a class. So is true or false, where that is the answer itself.
        if column == "label" and fold(record.as_written(column)) == "label":
            is_class = flag_in(value) is None or label_is_class
            if flag_in(value) is not None and is_class:
                record.use(column, "class")
            verdict = None if is_class else verdict
        if verdict is not None:
            record.use(column, "verdict")
            verdicts.append(verdict > 0)
    return not all(verdicts)


def _segments(record: ChatRecord) -> Passage:
    """axolotl's text with no template: pieces, each trained or not."""
    pieces = record.fields["segments"]
    if not all(isinstance(p, dict) and truth_of(p.get("label")) in (0, 1) for p in pieces):
        raise RecordError("each of its segments needs a text, and a label that is true or false")
    if all(piece.keys() == {"text", "label"} for piece in pieces):  # or the rest is named
        record.use("segments", "plain text")
    texts = [text_of(piece, "text") or "" for piece in pieces]
    spans = zip(pairwise(accumulate(map(len, texts), initial=0)), pieces, strict=True)
    # Its special tokens are written in it on purpose.
    return Passage("".join(texts), [s for s, piece in spans if truth_of(piece["label"])], [], False)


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
    summary: ClassVar = "Chats or instructions, with the loss on the answers"
    options: ClassVar = (*CHAT_OPTIONS, TARGET_COLUMN, TRAIN_ON, LABELS, OMIT_REASONING)
    heeds_verdicts: ClassVar = True
    simple_forms: ClassVar = tuple(
        SimpleForm(roles=((column, "chat"),), ignored=("prompt",))
        for column in column_names.CHAT_COLUMNS
    )
    counted: ClassVar = ChatRecipe.counted | {
        "odd_weights": (
            False,
            "turn(s) have a weight other than 0 or 1, which labels cannot express, and are "
            "trained as if it were 1",
        )
    }

    target_column: str | None = None
    train_on: Literal["last"] | UnsetType = UNSET
    labels: tuple[str, ...] = ()  # what the answers call a question's choices
    label_is_class: bool = False  # it is true or false, as the answer itself says

    @classmethod
    def from_options(cls, given: dict[str, Any]) -> Self:
        options = {n: v for n, v in given.items() if (n, v) != ("train_on", "all")}
        return super().from_options(options | {"labels": tuple(split_commas(given.get("labels")))})

    def with_sample(self, sample: list[Fields]) -> Self:
        answers = []
        for fields in sample:
            with suppress(RecordError):
                record = ChatRecord(fields)
                has_choices = record.prompt(self.text_column) and record.choices
                if has_choices and not (record.choice_marks or self.target_column):
                    answers.append((record.fields.get("answer"), record.choices))
        if not self.labels:
            require_known_start(
                [(a, choices) for a, choices in answers if isinstance(a, str | int)]
            )
        elif not answers:
            raise InputError("Here --labels names a question's choices, and the data lists none.")
        is_class = len(sample) > 1 and all(map(_label_repeats_answer, sample))
        return replace(super().with_sample(sample), label_is_class=is_class)

    @classmethod
    def remedies(cls, record: Fields, texts: list[str]) -> Iterator[dict[str, Any]]:
        yield from (
            {"target_column": column}
            for column in texts
            if fold(column) not in column_names.KNOWN_COLUMNS
        )
        yield from super().remedies(record, texts)
        for prompt, answer in permutations(texts, 2):
            yield {"text_column": prompt, "target_column": answer}

    def columns(self, tokenizer: TokenizerInfo) -> Columns:
        return INPUT_IDS | written_labels(tokenizer)

    def obeys(self, message: Message, key: str) -> bool:
        if key == "label":
            return is_answer(message) and flag_in(message[key]) is not None
        return key in _WEIGHTS and (
            is_answer(message) or truth_of(message[key]) == (key == "masked")
        )

    def advice(self, name: str, kind: FieldKind, reading: FieldUsage) -> str | None:
        if fold(name) == "label":  # a class: a verdict would have been obeyed
            return None
        if "rejected" in fold(name) and kind == "prose":
            return "only one answer is trained. To learn the preference, see --recipe dpo"
        return super().advice(name, kind, reading)

    def flag_for(self, name: str, reading: FieldUsage) -> str:
        if fold(name) in _REASONING_COLUMNS:
            answers = [column for column, role in reading.used.items() if role == "answer"]
            return f"--target-column {shlex.quote(','.join([name, *answers[:1]]))}"
        as_answer = f"--target-column {shlex.quote(name)}"
        return (
            as_answer
            if fold(name) in column_names.ANSWER_COLUMNS
            else super().flag_for(name, reading)
        )

    def parse(self, record: ChatRecord) -> AnsweredChat | Passage | None:
        if (prompt := record.prompt(self.text_column)) is None:
            if isinstance(record.fields.get("segments"), list) and not self.text_column:
                return _segments(record)
            if not self.text_column:
                record.require_any(column_names.PROMPT_COLUMNS, "--text-column")
            return None
        record.answer_marks = self.labels
        answer = record.answer(prompt, self.target_column)
        if isinstance(prompt.turns, str) and isinstance(answer, str) and answer.strip():
            passage = Passage.plain(prompt.turns, answer)
            return (
                passage._replace(answers=[])
                if _is_rejected(record, label_is_class=self.label_is_class)
                else passage
            )
        asked = as_messages(prompt.turns, "user")
        messages = asked + (as_messages(answer, "assistant") if answer else [])
        # A column of prompt messages is context; Alpaca's history is trained, as any chat is.
        first = len(asked) if answer and prompt.columns[0] == "prompt" else 0
        first = max(first, last_turn(messages)) if self.train_on else first
        answers = {at: turn for at, turn in enumerate(messages) if at >= first and is_answer(turn)}
        if not any("tool_calls" in turn or content_text(turn).strip() for turn in answers.values()):
            usual = ", ".join(column_names.ANSWER_COLUMNS[:4])
            raise RecordError(
                "it has no answer to learn: no assistant message with text, and nothing in "
                f"{self.target_column or usual}. Name the answer's "
                "column with --target-column, or use --recipe grpo for prompts alone"
            )
        weights = {at: _weight(turn) for at, turn in answers.items()}
        muted = {at for at, weight in weights.items() if not weight}
        if _is_rejected(record, label_is_class=self.label_is_class):
            muted = set(weights)
        odd = sum(weight not in (0, 1) for weight in weights.values())
        return AnsweredChat(record.chat(messages), first, muted, odd)

    @property
    def reads_usual_columns(self) -> bool:
        return super().reads_usual_columns and not self.target_column

    def parse_simple(self, columns: list[list[Message]]) -> AnsweredChat | None:
        (messages,) = columns
        if not (is_answer(messages[-1]) and messages[-1]["content"].strip()):
            return None
        first = last_turn(messages) if self.train_on else 0
        return AnsweredChat(Chat(messages), first, set(), 0)

    def document(self, parsed: AnsweredChat | Passage) -> ChatDocument:
        if isinstance(parsed, Passage):
            return ChatDocument.of_passage(parsed)
        messages = []
        for place, message in enumerate(parsed.chat.messages):
            plain = {key: value for key, value in message.items() if not self.obeys(message, key)}
            is_context = is_answer(message) and (place < parsed.first or place in parsed.muted)
            messages.append(plain | {"weight": 0} if is_context else plain)
        return ChatDocument({"messages": messages}, parsed.chat)

    def render(self, parsed: AnsweredChat | Passage) -> Example:
        if isinstance(parsed, Passage):
            return Example(parsed)
        return Example(self.answered(*parsed[:3]), parsed.odd_weights)

    def encode(self, examples: list[Example], encoder: Encoder) -> Encoded:
        encoder.tally.counts["odd_weights"] += sum(example.odd_weights for example in examples)
        passages = [example.passage for example in examples]
        tokens = self.tokenized(passages, encoder)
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
