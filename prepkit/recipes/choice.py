"""Multiple choice, as in MMLU: a row of pairs for encoders, a prompt and a letter for the rest."""

from collections import Counter
from contextlib import suppress
from itertools import takewhile
from string import ascii_uppercase
from typing import Any, ClassVar, NamedTuple, Self

from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from prepkit.errors import InputError, RecordError, counted
from prepkit.recipes.answer_marks import index_of_answer, require_known_numbering
from prepkit.recipes.base import RowRecipe
from prepkit.recipes.encoded import Encoded, framed_inputs, written_labels
from prepkit.recipes.labels import label_key
from prepkit.recipes.list_cells import parse_cell
from prepkit.recipes.options import (
    LABELS,
    PASSAGE_COLUMNS,
    POLICIES,
    TARGET_COLUMN,
    TEXT_COLUMN,
    column_names,
    columns_present,
    passage_in,
)
from prepkit.recipes.prompted import Prompting, paired_rows
from prepkit.sources.fields.lookup import (
    has_column,
    split_commas,
    text_of,
    value_of,
)
from prepkit.sources.fields.usage import KEPT, Roles
from prepkit.sources.parts import DocumentPart, exact_part
from prepkit.sources.records import Fields
from prepkit.store.column_info import INPUT_IDS, TEXT, ColumnInfo, Columns
from prepkit.store.manifest import FieldUsage, TokenizerInfo
from prepkit.tokenize.encoder import Encoder


class ChoiceExample(NamedTuple):
    """A question, after any passage, with its choices and the index of the right one."""

    question: str
    choices: list[str]
    answer: int
    subject: str


def _choice_columns(sample: list[Fields]) -> tuple[str, ...]:
    """Return the column `choices`, or the columns A, B and so on if the data has only those."""
    letters = columns_present(sample, ascii_uppercase)
    lettered = tuple(takewhile(lambda letter: letter in letters, ascii_uppercase))
    return (
        lettered if len(lettered) > 1 and not columns_present(sample, ["choices"]) else ("choices",)
    )


class MultipleChoice(RowRecipe, frozen=True, kw_only=True, tag="choice"):
    """The `choice` recipe."""

    summary: ClassVar = "The right one of a question's choices"
    options: ClassVar = (TEXT_COLUMN, TARGET_COLUMN, LABELS, *POLICIES)
    keeps_whole_questions: ClassVar = True
    default_seq_len: ClassVar = 512

    letters: tuple[str, ...] = ("A", "B", "C", "D")
    # The question, then a column of lists or one for each choice. Unset for MMLU's own columns.
    text_columns: tuple[str, ...] | UnsetType = UNSET
    target_column: str | UnsetType = UNSET
    marks: tuple[str, ...] = ()  # of --labels: what the answers call the choices
    has_usual_question: bool = False
    passage_column: str | UnsetType = UNSET  # it goes before a usual question

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        names = column_names(options, "question", tuple(range(1, len(ascii_uppercase) + 2)))
        return cls(
            text_columns=names,
            target_column=options.get("target_column", UNSET),
            marks=tuple(split_commas(options.get("labels"))),
            has_usual_question="text_column" not in options,
        )

    def with_sample(self, sample: list[Fields]) -> Self:
        recipe = self
        if self.text_columns and len(self.text_columns) == 1:
            recipe = replace(self, text_columns=(*self.text_columns, *_choice_columns(sample)))
        if self.has_usual_question and (passages := columns_present(sample, PASSAGE_COLUMNS)):
            recipe = replace(recipe, passage_column=passages[0])
        choice_counts = Counter[int]()
        answers = []
        for fields in sample:
            with suppress(RecordError):  # reading it will name its line
                choices, marks = recipe._choices(fields)
                choice_counts[len(choices)] += 1
                answer = value_of(fields, self.target_column or "answer")
                if not marks and label_key(answer):
                    answers.append((answer, choices))
        commonest = choice_counts.most_common(1)[0][0] if choice_counts else 4
        count = min(commonest, len(ascii_uppercase))
        if not self.marks:
            require_known_numbering(answers)
        elif len(self.marks) != count:
            raise InputError(
                f"--labels names {counted(len(self.marks), 'choice')}, and the data has {count}."
            )
        return replace(recipe, letters=tuple(ascii_uppercase[: max(count, 2)]))

    @property
    def _columns(self) -> tuple[str, ...]:
        return self.text_columns or ("question", "choices")

    @property
    def text_fields(self) -> list[str]:
        return [self.passage_column, *self._columns] if self.passage_column else [*self._columns]

    @property
    def roles(self) -> Roles:
        question, *choices = self._columns
        answer = (self.target_column or "answer", "answer")
        passage = [(self.passage_column, "passage")] if self.passage_column else []
        choice_roles = ((name, "choices") for name in choices)
        return *passage, (question, "question"), *choice_roles, answer, ("subject", KEPT)

    def _passage(self, fields: Fields) -> str:
        return passage_in(fields, self.passage_column) if self.passage_column else ""

    def parts(self, fields: Fields) -> list[DocumentPart]:
        example = self.read(fields)
        if example is None:
            return []
        question = text_of(fields, self._columns[0]) or ""
        if passage := self._passage(fields):
            prompt = [
                DocumentPart("passage", passage, ties="passage"),
                DocumentPart("question", question),
            ]
        else:
            prompt = [DocumentPart("question", question, ties="prompt")]
        choices = [DocumentPart("choice", choice) for choice in example.choices]
        return [*prompt, *choices, exact_part("answer", example.answer)]

    def chose_its_columns(self, usage: FieldUsage) -> bool:
        return self.has_usual_question

    def flag_to_use(self, name: str, usage: FieldUsage) -> str:
        return f"a --map function that puts it into {self._columns[0]!r}"

    @property
    def label_names(self) -> list[str]:
        return list(self.letters)

    def columns(self, tokenizer: TokenizerInfo) -> Columns:
        if tokenizer.family == "encoder":
            inputs = framed_inputs(tokenizer, len(self.letters))
            return inputs | {"labels": ColumnInfo("class"), "subject": TEXT}
        answer = {"source_label": ColumnInfo("class", in_batch=False), "subject": TEXT}
        return INPUT_IDS | written_labels(tokenizer) | answer

    def _choices(self, fields: Fields) -> tuple[list[Any], list[Any]]:
        """Return a record's choices, and the marks that it gives them, if any, as ARC does."""
        if len(self._columns) > 2:
            return [value_of(fields, column) for column in self._columns[1:]], []
        choices = parse_cell(value_of(fields, self._columns[1]))
        marks = None
        if isinstance(choices, dict):
            marks = choices.get("label")
            choices = choices.get("text")
        if not isinstance(choices, list):
            raise RecordError(f"its {self._columns[1]!r} is not a list of texts")
        return choices, marks if isinstance(marks, list) else []

    def read(self, fields: Fields) -> ChoiceExample | None:
        question = text_of(fields, self._columns[0])
        values, marks = self._choices(fields)
        if len(values) != len(self.letters):
            raise RecordError(
                f"it has {counted(len(values), 'choice')}, and the others {len(self.letters)}"
            )
        choices = [text_of({"choice": value}, "choice") for value in values]
        texts = [choice for choice in choices if choice is not None]
        if len(texts) < len(choices):
            raise RecordError("one of its choices is null")
        written = value_of(fields, self.target_column or "answer")
        answer = index_of_answer(written, texts, marks or self.marks)
        if question is not None and (passage := self._passage(fields)):
            question = f"{passage}\n\n{question}"
        subject = text_of(fields, "subject") if has_column(fields, "subject") else None
        return None if question is None else ChoiceExample(question, texts, answer, subject or "")

    def _prompt(self, example: ChoiceExample) -> str:
        options = map("{}. {}".format, self.letters, example.choices)
        return "\n".join([example.question, *options, "Answer:"])

    def _paired_rows(self, examples: list[ChoiceExample], encoder: Encoder) -> Encoded:
        """Encode for an encoder: each row holds the question beside each of its choices."""
        count = len(self.letters)
        result = Encoded(self.framer(encoder.staged))
        all_choices = encoder.encode([choice for example in examples for choice in example.choices])
        questions = encoder.encode([example.question for example in examples])
        for index, question in enumerate(questions):
            choices = all_choices[index * count : (index + 1) * count]
            if paired := paired_rows(self, result, index, question, choices, encoder):
                result.add(index, paired)
        return result

    def encode(self, examples: list[ChoiceExample], encoder: Encoder) -> Encoded:
        if encoder.staged.info.family == "encoder":
            result = self._paired_rows(examples, encoder)
            answer_column = "labels"
        else:
            letters = [self.letters[example.answer] for example in examples]
            prompts = list(map(self._prompt, examples))
            result = Prompting(self, encoder).rows(prompts, letters)
            answer_column = "source_label"
        kept = [examples[index] for index in result.origins]
        encoder.tally.labels.update(self.letters[example.answer] for example in kept)
        result.cells[answer_column] = [example.answer for example in kept]
        result.cells["subject"] = [example.subject for example in kept]
        return result
