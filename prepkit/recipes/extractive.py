"""Extractive QA, as in SQuAD 2.0: sliding windows over the context, so that none of it is lost."""

import re
from functools import cache
from itertools import compress
from json.encoder import encode_basestring_ascii
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from prepkit.errors import InputError
from prepkit.kernels.columns import Array
from prepkit.kernels.ragged import Ragged, spread
from prepkit.recipes.answer_spans import read_answers
from prepkit.recipes.base import ANSWER_TOO_LONG, RowRecipe
from prepkit.recipes.encoded import Encoded, framed_inputs, written_labels
from prepkit.recipes.options import (
    POLICIES,
    STRIDE,
    TARGET_COLUMN,
    TEXT_COLUMN,
    column_names,
    columns_present,
)
from prepkit.recipes.windows import Span, TokenizedQuestions, Windows, count_below, slide_windows
from prepkit.sources.fields.columns import FieldColumns
from prepkit.sources.fields.lookup import optional_value, text_of, value_of
from prepkit.sources.fields.usage import Roles
from prepkit.sources.parts import DocumentPart, exact_part
from prepkit.sources.records import Fields
from prepkit.store.column_info import INPUT_IDS, TEXT, ColumnInfo, Columns
from prepkit.store.digest import digest
from prepkit.store.manifest import FieldKind, FieldUsage, TokenizerInfo
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.framing import SpecialTokenTemplate, TemplateFiller
from prepkit.tokenize.staged import StagedTokenizer

NO_ANSWER = "unanswerable"
_UNUSED_BY_MODELS = ("title", "is_impossible", "plausible_answers")  # of SQuAD's fields
_MIN_STEP = 8  # tokens by which a window moves on, where a held-out question takes all it can


class Question(NamedTuple):
    """One record, as it was read."""

    id: str
    question: str
    context: str
    answer: Span | None  # characters of the context
    is_guess: bool
    references: list[str]  # every answer that a score would take


def _question(name: object, question: str, context: str, answers: Any, start: Any) -> Question:
    """Return a record's example. `name` is its id, which is made up if it has none."""
    answer, references = read_answers(answers, start, context)
    example_id = digest(question, context)[:16] if name is None else str(name)
    if answer is None:
        return Question(example_id, question, context, None, False, references)
    return Question(example_id, question, context, answer[:2], answer.is_guess, references)


def _references(examples: list[Question], windows: Windows) -> list[str]:
    """Return a JSON cell for each window. Only a record's first has its answers and context."""
    quoted = cache(encode_basestring_ascii)  # many questions share a context
    cells = [""] * len(windows.example)
    firsts = np.flatnonzero(windows.start == 0)
    for row, index in zip(firsts.tolist(), windows.example[firsts].tolist(), strict=True):
        example = examples[index]
        answers = ", ".join(map(encode_basestring_ascii, example.references))
        cells[row] = f'{{"answers": [{answers}], "context": {quoted(example.context)}}}'
    return cells


def _span_columns(
    windows: Windows, rows: Ragged, context_starts: Array, offsets: Ragged, cls_id: int | None
) -> dict[str, Any]:
    """Return the columns by which an encoder learns, and is scored on, each window's answer.

    `context_starts` are the positions in the rows at which the contexts, with `offsets`, begin.
    """
    row_starts = rows.offsets[:-1]
    # No answer points at the CLS token; without one, at the first token, which is never context.
    cls_tokens = np.append(np.flatnonzero(rows.values == cls_id), len(rows.values))
    first_cls = cls_tokens[cls_tokens.searchsorted(row_starts)]
    no_answer = np.where(first_cls < rows.offsets[1:], first_cls - row_starts, 0)
    shift = context_starts - windows.start

    # A pair of offsets is moved as one 64-bit number, which is several times quicker.
    mapping = np.full(len(rows.values), -1, np.int64)
    mapping[spread(row_starts + context_starts, offsets.lengths)] = offsets.values
    return {
        "start_positions": np.where(windows.has_answer, windows.answer_first + shift, no_answer),
        "end_positions": np.where(windows.has_answer, windows.answer_last + shift, no_answer),
        "offset_mapping": Ragged(mapping.view(np.int32).reshape(-1, 2), rows.offsets),
    }


class ExtractiveQa(RowRecipe, frozen=True, kw_only=True, tag="qa"):
    version: ClassVar = 2
    needs_offsets: ClassVar = True
    reads_columns: ClassVar = True
    points_into_text: ClassVar = True

    summary: ClassVar = "An answer's span in a context, or no answer"
    options: ClassVar = (TEXT_COLUMN, TARGET_COLUMN, STRIDE, *POLICIES)
    file_forms: ClassVar = ("squad",)
    counted: ClassVar = {
        "guessed_answers": (
            True,
            "answer occurs twice and has no answer_start: the first is taken",
            "answers occur twice and have no answer_start: the first is taken",
        ),
        "answers_in_no_window": (
            False,
            "held-out answer fits no window, and cannot be found",
            "held-out answers fit no window, and cannot be found",
        ),
    }
    default_seq_len: ClassVar = 384

    stride: int | None = None
    longest: int = 0  # in a held-out split: how long a row may be to hold its whole question
    # Unset for SQuAD's own columns.
    text_columns: tuple[str, ...] | UnsetType = UNSET
    target_column: str | UnsetType = UNSET

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        names = column_names(options, "question,context", (2,))
        target = options.get("target_column", UNSET)
        return cls(stride=options.get("stride"), text_columns=names, target_column=target)

    def with_sample(self, sample: list[Fields]) -> Self:
        is_singular = not self.target_column and columns_present(sample, ("answers", "answer")) == [
            "answer"
        ]
        return replace(self, target_column="answer") if is_singular else self

    @property
    def text_fields(self) -> list[str]:
        return list(self.text_columns or ("question", "context"))

    @property
    def roles(self) -> Roles:
        target = [self.target_column, "answer_start"] if self.target_column else ["answers"]
        texts = zip(self.text_fields, ("question", "context"), strict=True)
        return ("id", "example_id"), *texts, *((name, "answer") for name in target)

    def parts(self, fields: Fields) -> list[DocumentPart]:
        if (example := self.read(fields)) is None:
            return []
        parts = [
            DocumentPart("question", example.question),
            DocumentPart("passage", example.context, ties="passage"),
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
        return None if name in _UNUSED_BY_MODELS else super().advice(name, kind, reading)

    def frame(self, staged: StagedTokenizer) -> SpecialTokenTemplate | None:
        return staged.single if staged.info.family == "seq2seq" else staged.pair

    def for_tokenizer(self, seq_len: int, staged: StagedTokenizer) -> Self:
        if not staged.has_offsets:
            raise InputError(
                f"Extractive QA needs character offsets, which {staged.info.name} does not give. "
                "Choose a tokenizer that has a fast version."
            )
        recipe = super().for_tokenizer(seq_len, staged)
        max_stride = seq_len - self.framer(staged).overhead - 2
        stride = min(128, seq_len // 3) if self.stride is None else self.stride
        if stride > max_stride:
            raise InputError(
                f"--stride {stride} is too large for --seq-len {seq_len}: at most {max_stride}."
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

    def read(self, fields: Fields) -> Question | None:
        question_column, context_column = self.text_fields
        question = text_of(fields, question_column)
        context = text_of(fields, context_column)
        if question is None or not context:
            return None
        answers = value_of(fields, self.target_column or "answers")
        start = optional_value(fields, "answer_start")
        return _question(optional_value(fields, "id"), question, context, answers, start)

    def read_columns(self, columns: FieldColumns) -> list[Question] | None:
        questions, contexts = (columns.of_types(name, str) for name in self.text_fields)
        answers = columns.get(self.target_column or "answers")
        if not (questions and contexts and answers and all(contexts)):
            return None
        ids = columns.optional("id")
        starts = columns.optional("answer_start")
        if ids is None or starts is None:
            return None
        return list(map(_question, ids, questions, contexts, answers, starts))

    @staticmethod
    def _tokenize_prompts(examples: list[Question], encoder: Encoder) -> TokenizedQuestions:
        """Tokenize T5's one text, and split it again into the context and what comes before it."""
        leads = [f"question: {example.question} context: " for example in examples]
        texts = [lead + example.context for lead, example in zip(leads, examples, strict=True)]
        ids, offsets = encoder.locate(texts)
        lead_lengths = np.array(list(map(len, leads)), np.int64)
        every = np.arange(len(examples))
        lead_tokens = count_below(offsets.values[:, 1], offsets.offsets, every, lead_lengths)
        context_tokens = ids.lengths - lead_tokens
        offsets = offsets.shortened(context_tokens, keep_end=True)
        shifted = np.maximum(offsets.values - lead_lengths.repeat(context_tokens)[:, None], 0)
        return TokenizedQuestions(
            questions=ids.shortened(lead_tokens),
            contexts=ids.shortened(context_tokens, keep_end=True),
            offsets=shifted.astype(np.int32),
            context_of=every,
        )

    @staticmethod
    def _tokenize_pairs(examples: list[Question], encoder: Encoder) -> TokenizedQuestions:
        """Tokenize the questions, and each distinct context once."""
        numbers: dict[str, int] = {}
        context_of = [numbers.setdefault(example.context, len(numbers)) for example in examples]
        contexts, offsets = encoder.locate(list(numbers))
        return TokenizedQuestions(
            questions=encoder.encode_flat([example.question for example in examples]),
            contexts=contexts,
            offsets=np.ascontiguousarray(offsets.values, np.int32),
            context_of=np.array(context_of, np.int64),
        )

    def _question_and_context_room(
        self, tokenized: TokenizedQuestions, overhead: int
    ) -> tuple[Array, Array]:
        """Return how many of each question's tokens stay, and the room left for its context."""
        stride = self.stride or 0
        question_lengths = tokenized.questions.lengths
        context_lengths = tokenized.context_lengths
        space = np.full(len(question_lengths), self.seq_len - overhead)
        # The question may take half of what the overlap leaves, so that windows move on.
        question_room = np.maximum((space - stride) // 2, space - context_lengths)
        if self.is_held_out:  # a row grows, so that its question stays whole
            is_cut = question_lengths > question_room
            grown = np.minimum(space + question_lengths - question_room, self.longest - overhead)
            space = np.where(is_cut, grown, space)
            grown_room = np.maximum(space - stride - _MIN_STEP, question_room)
            question_room = np.where(is_cut, grown_room, question_room)
        kept_lengths = np.minimum(question_lengths, question_room)
        return kept_lengths, space - kept_lengths

    def _drop_and_count(
        self,
        examples: list[Question],
        windows: Windows,
        lost_tokens: Array,
        result: Encoded,
        encoder: Encoder,
    ) -> Array:
        """Return a mask of the examples that give rows, and account for every example."""
        counts = encoder.tally.counts
        is_answerable = np.array([example.answer is not None for example in examples], bool)
        is_lost = is_answerable.copy()
        is_lost[windows.example[windows.has_answer]] = False
        is_kept = np.ones(len(examples), bool)
        if self.is_held_out:
            counts["answers_in_no_window"] += int(np.count_nonzero(is_lost))
        else:  # every window would say "no answer"
            result.drop(is_lost, ANSWER_TOO_LONG)
            is_kept = ~is_lost
        for index in np.flatnonzero(is_kept & (lost_tokens > 0)).tolist():
            is_kept[index] = self.keeps(result, index, int(lost_tokens[index]), encoder)
        counts["unanswerable_records"] += int(np.count_nonzero(is_kept & ~is_answerable))
        kept_examples = compress(examples, is_kept.tolist())
        counts["guessed_answers"] += sum(example.is_guess for example in kept_examples)
        return is_kept

    @staticmethod
    def _written_answers(examples: list[Question], windows: Windows, encoder: Encoder) -> Ragged:
        """Return the ids that a text-to-text model must write for each window."""
        answers = []
        for index, has_answer in zip(windows.example.tolist(), windows.has_answer, strict=True):
            example = examples[index]
            if has_answer and example.answer:
                answers.append(example.context[slice(*example.answer)])
            else:
                answers.append(NO_ANSWER)
        framer = TemplateFiller(encoder.staged.target or encoder.staged.single)
        return framer.fill_all(encoder.encode_flat(answers, count=False))[0]

    def encode(self, examples: list[Question], encoder: Encoder) -> Encoded:
        staged = encoder.staged
        framer = self.framer(staged)
        is_text_to_text = staged.info.family == "seq2seq"
        tokenize = self._tokenize_prompts if is_text_to_text else self._tokenize_pairs
        tokenized = tokenize(examples, encoder)
        question_lengths, room = self._question_and_context_room(tokenized, framer.overhead)
        answers = [example.answer for example in examples]
        windows = slide_windows(tokenized, answers, room, self.stride or 0)

        result = Encoded()
        lost_tokens = tokenized.questions.lengths - question_lengths
        is_kept = self._drop_and_count(examples, windows, lost_tokens, result, encoder)
        windows = windows.where(is_kept[windows.example])
        result.origins = windows.example.tolist()
        result.cells["example_id"] = [examples[index].id for index in result.origins]
        result.cells["references"] = _references(examples, windows)

        questions = tokenized.questions.shortened(question_lengths).take(windows.example)
        contexts = tokenized.in_windows(tokenized.contexts.values, windows)
        if is_text_to_text:
            result.cells["input_ids"], _ = framer.fill_all(Ragged.joined([questions, contexts]))
            result.cells["labels"] = self._written_answers(examples, windows, encoder)
            return result
        rows, types = framer.fill_all(questions, contexts)
        result.cells["input_ids"] = rows
        if staged.info.token_types:
            result.cells["token_type_ids"] = types
        offsets = tokenized.in_windows(tokenized.offsets.view(np.int64).ravel(), windows)
        context_starts = framer.last_text_starts(questions, contexts)
        result.cells |= _span_columns(windows, rows, context_starts, offsets, staged.cls_id)
        return result
