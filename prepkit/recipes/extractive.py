"""Extractive QA, as in SQuAD 2.0: sliding windows over the context, so that none of it is lost.

The windows are computed here: some releases of tokenizers lose overflow windows, and panic on a
large stride.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from prepkit.errors import InputError, RecordError
from prepkit.kernels.columns import Array
from prepkit.recipes.base import ANSWER_TOO_LONG, RowRecipe
from prepkit.recipes.encoded import Encoded, Row, framed_inputs, written_labels
from prepkit.recipes.options import (
    POLICIES,
    STRIDE,
    TARGET_COLUMN,
    TEXT_COLUMN,
    column_names,
    present,
)
from prepkit.sources.fields.lookup import is_null, optional_value, strings_in, text_of, value_of
from prepkit.sources.fields.usage import Roles
from prepkit.sources.parts import Part, exact_part
from prepkit.sources.records import Fields
from prepkit.store.digest import digest
from prepkit.store.manifest import (
    INPUT_IDS,
    TEXT,
    ColumnInfo,
    Columns,
    FieldKind,
    FieldUsage,
    TokenizerInfo,
)
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.framing import SpecialTokenTemplate, TemplateFiller
from prepkit.tokenize.staged import StagedTokenizer

NO_ANSWER = "unanswerable"
_MIN_STEP = 8  # tokens by which a window moves on, where a held-out question takes all it can
Span = tuple[int, int]


class Answer(NamedTuple):
    start: int
    stop: int
    is_guess: bool  # no place was given, and its text is in the context more than once


def _first(value: Any) -> Any:
    return (value[0] if value else None) if isinstance(value, list) else value


def _places_of(text: str, context: str) -> list[int]:
    """Return the first two places of a text: as whole words if it stands so, else inside words."""
    before = r"(?<!\w)" if text[:1].isalnum() else ""
    after = r"(?!\w)" if text[-1:].isalnum() else ""
    for pattern in (before + re.escape(text) + after, before + re.escape(text), re.escape(text)):
        if places := [match.start() for match in islice(re.finditer(pattern, context), 2)]:
            return places
    return []


def find_answer(value: Any, start: Any, context: str) -> Answer | None:
    """The first of SQuAD's lists, of a list of objects or texts, or a text with its `start`."""
    if isinstance(value, str) and value.startswith(("{", "[")) and value not in context:
        with suppress(ValueError, RecursionError):  # a CSV cell
            value = json.loads(value)
    text = _first(value)
    if isinstance(text, dict):
        if "text" not in text:
            raise RecordError("its answer has no 'text'")
        text, start = _first(text["text"]), _first(text.get("answer_start"))
    if is_null(text) or text == "":
        return None
    if not isinstance(text, str):
        raise RecordError(f"its answer is a {type(text).__name__}, not text")
    is_given = not is_null(start) and start != ""
    place = str(start).removesuffix(".0")
    if not is_given:
        places = _places_of(text, context)
    elif place.isdecimal():
        places = [int(place)]
    else:
        places = []
    at = places[0] if places else -1
    if at < 0 or not text.strip() or not context.startswith(text, at):
        where = f"at character {start} of" if is_given else "in"
        raise RecordError(f"its answer {text!r} is not {where} the context")
    is_guess = len(places) > 1
    return Answer(at + len(text) - len(text.lstrip()), at + len(text.rstrip()), is_guess)


def _answer_texts(value: Any, context: str) -> list[str]:
    """Return every answer that a score would take."""
    if isinstance(value, str) and value.startswith(("{", "[")) and value not in context:
        with suppress(ValueError, RecursionError):  # a CSV cell
            value = json.loads(value)
    answers = value if isinstance(value, list) else [value]
    texts = strings_in([a.get("text") if isinstance(a, dict) else a for a in answers])
    return list(dict.fromkeys(filter(None, texts)))


class Example(NamedTuple):
    id: str
    question: str
    context: str
    answer: Span | None  # characters of the context
    is_guess: bool
    references: list[str]


class Window(NamedTuple):
    question: Array
    context: Array
    offsets: Array
    answer: Span | None  # first and last token, within `context`


def window_starts(length: int, room: int, stride: int) -> range:
    """Where the windows start; neighbours share `stride` tokens."""
    return range(0, max(length - stride, 1), room - stride)


def answer_tokens(offsets: Array, answer: Span) -> Span:
    """The first and last token of the smallest span whose offsets cover the characters."""
    first = max(int(offsets[:, 0].searchsorted(answer[0], "right")) - 1, 0)
    last = min(int(offsets[:, 1].searchsorted(answer[1], "left")), len(offsets) - 1)
    return first, max(first, last)


def _positions(
    window: Window, row: Row, framer: TemplateFiller, staged: StagedTokenizer
) -> dict[str, Any]:
    start = framer.last_text_start(row)
    if window.answer:
        first, last = start + window.answer[0], start + window.answer[1]
    else:  # the CLS token; without one, the first token, which is never context
        first = last = int((np.concatenate(row) == staged.cls_id).argmax())
    mapping = np.full((sum(map(len, row)), 2), -1, np.int32)
    mapping[start : start + len(window.context)] = window.offsets
    return {"start_positions": first, "end_positions": last, "offset_mapping": mapping}


class ExtractiveQa(RowRecipe, frozen=True, kw_only=True, tag="qa"):
    version: ClassVar = 2
    needs_offsets: ClassVar = True
    points_into_text: ClassVar = True

    summary: ClassVar = "An answer's span in a context, or no answer"
    options: ClassVar = (TEXT_COLUMN, TARGET_COLUMN, STRIDE, *POLICIES)
    file_forms: ClassVar = ("squad",)
    counted: ClassVar = {
        "guessed_answers": (
            True,
            "answer(s) occur twice and have no answer_start: the first is taken",
        ),
        "answers_in_no_window": (False, "held-out answer(s) fit no window, and cannot be found"),
    }
    default_seq_len: ClassVar = 384

    stride: int | None = None
    longest: int = 0  # in a held-out split: how long a row may be to hold its whole question
    # Unset for SQuAD's own columns.
    text_columns: tuple[str, ...] | UnsetType = UNSET
    target_column: str | UnsetType = UNSET

    @classmethod
    def from_options(cls, given: dict[str, Any]) -> Self:
        names = column_names(given, "question,context", (2,))
        target = given.get("target_column", UNSET)
        return cls(stride=given.get("stride"), text_columns=names, target_column=target)

    def with_sample(self, sample: list[Fields]) -> Self:
        found = present(sample, ("answers", "answer"))
        is_singular = not self.target_column and found == ["answer"]
        return replace(self, target_column="answer") if is_singular else self

    @property
    def text_fields(self) -> list[str]:
        return list(self.text_columns or ("question", "context"))

    @property
    def roles(self) -> Roles:
        target = [self.target_column, "answer_start"] if self.target_column else ["answers"]
        texts = zip(self.text_fields, ("question", "context"), strict=True)
        return ("id", "example_id"), *texts, *((name, "answer") for name in target)

    def parts(self, fields: Fields) -> list[Part]:
        if (example := self.read(fields)) is None:
            return []
        parts = [
            Part("question", example.question),
            Part("passage", example.context, ties="passage"),
        ]
        if example.answer is None:
            return parts
        # Which occurrence it is, and not its offset, so that an edit elsewhere changes no label.
        start, stop = example.answer
        text = example.context[start:stop]
        earlier = len(re.findall(f"(?={re.escape(text)})", example.context[: stop - 1]))
        return [*parts, exact_part("answer", [text, earlier])]

    def for_held_out(self, limit: int) -> Self:
        return replace(super().for_held_out(limit), longest=limit)

    def advice(self, name: str, kind: FieldKind, reading: FieldUsage) -> str | None:
        is_squads = name in (
            "title",
            "is_impossible",
            "plausible_answers",
        )  # no model is given them
        return None if is_squads else super().advice(name, kind, reading)

    def frame(self, staged: StagedTokenizer) -> SpecialTokenTemplate | None:
        return staged.single if staged.info.family == "seq2seq" else staged.pair

    def for_tokenizer(self, seq_len: int, staged: StagedTokenizer) -> Self:
        if not staged.has_offsets:
            raise InputError(
                f"Extractive QA needs character offsets, which {staged.info.name} does not give. "
                "Choose a tokenizer that has a fast version."
            )
        recipe = super().for_tokenizer(seq_len, staged)
        most = seq_len - self.framer(staged).overhead - 2
        stride = min(128, seq_len // 3) if self.stride is None else self.stride
        if stride > most:
            raise InputError(
                f"--stride {stride} is too large for --seq-len {seq_len}: at most {most}."
            )
        return replace(recipe, stride=stride)

    def columns(self, tokenizer: TokenizerInfo) -> Columns:
        # Only a record's first window has its answers and context.
        for_scores = {"example_id": TEXT, "references": TEXT}
        if tokenizer.family == "seq2seq":
            return INPUT_IDS | written_labels(tokenizer) | for_scores
        span = dict.fromkeys(("start_positions", "end_positions"), ColumnInfo("position"))
        offsets = {"offset_mapping": ColumnInfo("offsets", in_batch=False)}
        return framed_inputs(tokenizer) | span | offsets | for_scores

    def read(self, fields: Fields) -> Example | None:
        question, context = (text_of(fields, column) for column in self.text_fields)
        if question is None or not context:
            return None
        given = value_of(fields, self.target_column or "answers")
        found = find_answer(given, optional_value(fields, "answer_start"), context)
        name = optional_value(fields, "id")
        name = digest(question, context)[:16] if name is None else str(name)
        is_guess = bool(found and found.is_guess)
        references = _answer_texts(given, context)
        return Example(name, question, context, found and found[:2], is_guess, references)

    def _windows(
        self,
        example: Example,
        question: Array,
        context: Array,
        offsets: Array,
        framer: TemplateFiller,
    ) -> list[Window]:
        stride, space = self.stride or 0, self.seq_len - framer.overhead
        if len(question) + len(context) > space:
            # The question may take half of what the overlap leaves, so that windows move on.
            question_room = max((space - stride) // 2, space - len(context))
            if self.is_held_out and len(question) > question_room:
                space = min(space + len(question) - question_room, self.longest - framer.overhead)
                question_room = max(space - stride - _MIN_STEP, question_room)
            question = question[:question_room]
        room = space - len(question)
        span = answer_tokens(offsets, example.answer) if example.answer and len(context) else None
        windows = []
        for start in window_starts(len(context), room, stride) if len(context) > room else [0]:
            stop = start + room
            inside = (
                (span[0] - start, span[1] - start)
                if span and start <= span[0] <= span[1] < stop
                else None
            )
            windows.append(Window(question, context[start:stop], offsets[start:stop], inside))
        return windows

    @staticmethod
    def _prompted(
        examples: list[Example], encoder: Encoder
    ) -> Iterator[tuple[Array, Array, Array]]:
        """T5's one text, split again into the ids before the context and the context's."""
        leads = [f"question: {example.question} context: " for example in examples]
        located = encoder.locate([a + e.context for a, e in zip(leads, examples, strict=True)])
        for lead, ids, offsets in zip(leads, *(found.rows() for found in located), strict=True):
            seam = int(offsets[:, 1].searchsorted(len(lead), "left"))
            yield ids[:seam], ids[seam:], np.maximum(offsets[seam:] - len(lead), 0)

    @staticmethod
    def _paired(examples: list[Example], encoder: Encoder) -> Iterator[tuple[Array, Array, Array]]:
        contexts = list(dict.fromkeys(example.context for example in examples))  # many share one
        ids, offsets = (found.rows() for found in encoder.locate(contexts))
        located = dict(zip(contexts, zip(ids, offsets, strict=True), strict=True))
        questions = encoder.encode([example.question for example in examples])
        return ((q, *located[e.context]) for q, e in zip(questions, examples, strict=True))

    def encode(self, examples: list[Example], encoder: Encoder) -> Encoded:
        framer = self.framer(encoder.staged)
        is_text_to_text = encoder.staged.info.family == "seq2seq"
        encoded = (self._prompted if is_text_to_text else self._paired)(examples, encoder)
        result, answers = Encoded(framer), []
        for index, (example, ids) in enumerate(zip(examples, encoded, strict=True)):
            own = self._windows(example, *ids, framer)
            if example.answer and not any(window.answer for window in own):
                if not self.is_held_out:
                    result.dropped[index] = ANSWER_TOO_LONG  # every window would say "no answer"
                    continue
                encoder.tally.counts["answers_in_no_window"] += 1
            if not self.keeps(result, index, len(ids[0]) - len(own[0].question), encoder):
                continue
            encoder.tally.counts["unanswerable_records"] += example.answer is None
            encoder.tally.counts["guessed_answers"] += example.is_guess
            references = json.dumps({"answers": example.references, "context": example.context})
            for window in own:
                if is_text_to_text:
                    row, cells = framer.fill(np.concatenate(window[:2])), dict[str, Any]()
                    span = window.answer and example.answer
                    answers.append(example.context[slice(*span)] if span else NO_ANSWER)
                else:
                    row = framer.fill(window.question, window.context)
                    cells = _positions(window, row, framer, encoder.staged)
                result.add(index, row, **cells, example_id=example.id, references=references)
                references = ""
        if is_text_to_text:
            target = TemplateFiller(encoder.staged.target or encoder.staged.single)
            result.cells["labels"] = list(map(target.fill, encoder.encode(answers, count=False)))
        return result
