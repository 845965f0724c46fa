"""Unpaired preferences: a prompt, a completion, and whether it is good.

A pair gives two rows, and a chat whose answers carry their own labels gives a row for each.
"""

from typing import Any, ClassVar, NamedTuple

import numpy as np

from prepkit.errors import RecordError
from prepkit.kernels.columns import IGNORE
from prepkit.recipes.base import TOO_LONG
from prepkit.recipes.chat.base import count_unknown_tokens
from prepkit.recipes.chat.column_names import PROMPT_COLUMNS
from prepkit.recipes.chat.completions import (
    NO_PROMPT,
    ChatSide,
    CompletionRecipe,
    document_of_sides,
)
from prepkit.recipes.chat.documents import ChatDocument
from prepkit.recipes.chat.forms import read_answer, read_prompt
from prepkit.recipes.chat.messages import Message, is_answer, last_turn_start, without_key
from prepkit.recipes.chat.options import OMIT_REASONING
from prepkit.recipes.chat.pair_forms import find_pair_columns
from prepkit.recipes.chat.record import ChatRecord
from prepkit.recipes.chat.values import as_number, is_absent
from prepkit.recipes.encoded import Encoded, written_labels
from prepkit.recipes.options import LABEL_COLUMN, TARGET_COLUMN
from prepkit.sources.fields.lookup import has_column, optional_value, value_of
from prepkit.store.column_info import INPUT_IDS, ColumnInfo, Columns
from prepkit.store.manifest import TokenizerInfo
from prepkit.tokenize.encoder import Encoder

_LABEL_WORDS = {"good": 1, "desirable": 1, "chosen": 1, "bad": 0, "undesirable": 0, "rejected": 0}


class LabelledSides(NamedTuple):
    """The prompts and completions of one record, and whether each is good."""

    sides: list[Any]  # each is a Side, and once it is rendered a RenderedSide
    labels: list[bool]
    is_pair: bool = False


def _is_good(label: Any, where: str) -> bool:
    """Return whether a label says that its completion is good. `where` names it in an error."""
    number = as_number(_LABEL_WORDS.get(str(label).strip().casefold(), label))
    if number not in (0, 1):
        raise RecordError(f"{where} is {label!r}, not true or false")
    return bool(number)


class Kto(CompletionRecipe, frozen=True, kw_only=True, tag="kto"):
    """Stores a row for each completion, with whether it is good."""

    summary: ClassVar = "A prompt with one answer that is good or bad"
    options: ClassVar = (*CompletionRecipe.options, TARGET_COLUMN, LABEL_COLUMN, OMIT_REASONING)

    target_column: str | None = None
    label_column: str = "label"

    def columns(self, tokenizer: TokenizerInfo) -> Columns:
        pieces = dict.fromkeys(("prompt_ids", "completion_ids"), ColumnInfo("ids", in_batch=False))
        return INPUT_IDS | written_labels(tokenizer) | pieces | {"label": ColumnInfo("verdict")}

    def _answer_labels(self, messages: list[Message]) -> dict[int, bool]:
        """Return the labels that a chat's answers carry, by the index of their messages."""
        key = self.label_column
        return {
            index: _is_good(message[key], f"the {key!r} of message {index + 1}")
            for index, message in enumerate(messages)
            if is_answer(message) and not is_absent(message.get(key))
        }

    def _parse_labelled_answers(
        self, record: ChatRecord, messages: list[Message], labels: dict[int, bool]
    ) -> LabelledSides:
        """Make a side of each labelled answer. All that was said before it is its prompt."""
        key = self.label_column
        if len(messages) - 1 not in labels:
            raise RecordError(
                f"its last answer has no {key!r}, though earlier ones have, so no row would hold "
                "it. Label it, or remove it with --map"
            )
        record.message_roles[key] = "verdict"
        messages = messages.copy()
        for index in labels:
            messages[index] = without_key(messages[index], key)
        chat = record.make_chat(messages)
        sides = []
        stop = 0
        for index in labels:
            # A turn with tool calls has several answers, and an earlier one may have its own label.
            first = max(last_turn_start(messages[: index + 1]), stop)
            while not is_answer(messages[first]):
                first += 1
            if not first:
                raise RecordError("its first message is a labelled answer, which has no prompt")
            stop = index + 1
            sides.append(ChatSide(chat._replace(messages=messages[:stop]), first))
        return LabelledSides(sides, list(labels.values()))

    def parse(self, record: ChatRecord) -> LabelledSides | None:
        if not has_column(record.fields, self.label_column) and find_pair_columns(record):
            sides = self.parse_sides(record)
            return LabelledSides(sides, [True, False], is_pair=True) if sides else None
        prompt = read_prompt(record, self.text_column)
        if prompt is None:
            if not self.text_column:
                record.require_any(PROMPT_COLUMNS, "--text-column")
            return None
        turns = prompt.turns
        completion = read_answer(record, prompt, self.target_column)
        if not completion:  # it is a whole chat, whose last turn is the completion
            if isinstance(turns, str) or not is_answer(turns[-1]):
                raise RecordError(
                    "it has no answer to judge. Name that column with --target-column"
                )
            has_label = not is_absent(optional_value(record.fields, self.label_column))
            labels = {} if has_label else self._answer_labels(turns)
            if labels:
                return self._parse_labelled_answers(record, turns, labels)
            first = last_turn_start(turns)
            completion = turns[first:]
            turns = turns[:first]
        side = self.make_side(record, turns, completion, "completion")
        is_good = _is_good(value_of(record.fields, self.label_column), f"its {self.label_column!r}")
        record.use(self.label_column, "verdict")
        return LabelledSides([side], [is_good])

    def document(self, parsed: LabelledSides) -> ChatDocument:
        sides = parsed.sides
        if parsed.is_pair:
            return document_of_sides({"chosen": sides[0], "rejected": sides[1]})
        if len(sides) == 1:
            return document_of_sides({"completion": sides[0]}, label=parsed.labels[0])
        whole_chat = sides[-1].chat
        messages = whole_chat.messages.copy()
        for side, is_good in zip(sides, parsed.labels, strict=True):
            index = len(side.chat.messages) - 1
            messages[index] = messages[index] | {"label": is_good}
        return ChatDocument({"messages": messages}, whole_chat, label_key="label")

    def render(self, parsed: LabelledSides) -> LabelledSides:
        return parsed._replace(sides=list(map(self.render_side, parsed.sides)))

    def encode(self, examples: list[LabelledSides], encoder: Encoder) -> Encoded:
        passages = [side.passage for example in examples for side in example.sides]
        tokenized = iter(self.tokenize(passages, encoder).rows())
        result = Encoded()
        stored_ids = []
        for index, example in enumerate(examples):
            truncated = [
                self.truncate([side], [next(tokenized)], encoder) for side in example.sides
            ]
            rows = [row for row in truncated if row]
            if len(rows) < len(truncated):
                result.dropped[index] = TOO_LONG
                continue
            if not all(len(row.prompt) for row in rows):
                result.dropped[index] = NO_PROMPT
                continue
            if not self.keeps(result, index, sum(row.cut_tokens for row in rows), encoder):
                continue
            for row, is_good in zip(rows, example.labels, strict=True):
                prompt = row.prompt
                (completion,) = row.completions
                self.count_row(encoder, len(row.tokens[0].typed_tokens), row.passages)
                encoder.tally.labels["true" if is_good else "false"] += 1
                stored_ids += [prompt, completion]
                result.add(
                    index,
                    input_ids=[prompt, completion],
                    labels=[np.full(len(prompt), IGNORE), completion],
                    prompt_ids=[prompt],
                    completion_ids=[completion],
                    label=is_good,
                )
        count_unknown_tokens(encoder, stored_ids)
        return result
