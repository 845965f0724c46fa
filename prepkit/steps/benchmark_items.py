"""Reading a benchmark's items: which of a record's texts is its question, and which its answer."""

import json
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from string import ascii_uppercase
from typing import Any, NamedTuple

from msgspec.structs import replace

from prepkit.errors import InputError, RecordError, printable
from prepkit.kernels.benchmark_index import LONG_WORDS, BenchmarkItem
from prepkit.sources.fields.lookup import fold, optional_value, strings_in
from prepkit.sources.fields.parsing import fields_of
from prepkit.sources.fields.usage import holds_prose
from prepkit.sources.formats.json_document import WHOLE, record_places
from prepkit.sources.read import SliceReader, first_records
from prepkit.sources.records import Fields, File, Piece, Slice
from prepkit.sources.sampling import SAMPLED_RECORDS
from prepkit.steps.context import Benchmark

log = logging.getLogger("prepkit")

# The usual names of a benchmark's columns, the likeliest first.
_QUESTIONS = (
    *("question", "problem", "prompt", "instruction", "query", "turns", "messages"),
    *("conversations", "conversation", "question_stem", "input", "inputs", "text", "sentence"),
)
_ANSWERS = (
    *("answer", "answers", "solution", "canonical_solution", "output", "response"),
    *("completion", "target", "targets", "reference"),
)
_CHOICES = ("choices", "options", "endings", "target_scores", "a", "b", "c", "d", "e")
_USER_ROLES = ("user", "human")
_ASSISTANT_ROLES = ("assistant", "gpt")
_TEXT_KEYS = ("text", "content", "value", "stem")  # of an object that stands for one text
_TABLE_FORMATS = ("csv", "tsv")
_MAX_TITLE_LINES = 3
_MAX_COLUMNS = 64
_MAX_HEADER_WORDS = 3  # in a column's name
_SHOWN_CHARACTERS = 100


class _ItemTexts(NamedTuple):
    """The texts of one benchmark record, by what they are."""

    column: str  # of the question
    questions: list[str]  # a chat has one for each of its user's turns
    answers: list[str]
    wrong_choices: list[str]


def _texts(value: Any) -> list[str]:
    """Return the texts in a value of any shape, but for blank ones. A number counts as a text."""
    if isinstance(value, dict):
        value = next((value[key] for key in _TEXT_KEYS if key in value), value)
    if isinstance(value, list):
        return [text for item in value for text in _texts(item)]
    strings = [str(value)] if type(value) in (int, float) else strings_in(value)
    return [text.encode(errors="replace").decode() for text in strings if text.strip()]


def _questions_and_replies(value: Any) -> tuple[list[str], list[str]]:
    """Return a chat's user turns and assistant turns. Any other value is all questions."""
    if isinstance(value, str) and value.startswith("[{"):  # messages in a table's cell
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        return _texts(value), []
    questions = []
    replies = []
    for message in value:
        role = str(message.get("role", message.get("from", "user"))).casefold()
        if role in _USER_ROLES:
            questions += _texts(message)
        elif role in _ASSISTANT_ROLES:
            replies += _texts(message)
    return questions, replies


def _answers_and_wrong_choices(columns: Fields) -> tuple[list[str], list[str]]:
    """Return a record's answers, with any such as "B" or 1 spelled out, and its other choices."""
    choices = []
    for name in _CHOICES:
        value = columns.get(name)
        if name == "target_scores" and isinstance(value, dict):  # BIG-bench's choices are its keys
            value = list(value)
        choices += _texts(value)
    choice_of_label = {}
    for number, (letter, choice) in enumerate(zip(ascii_uppercase, choices, strict=False)):
        choice_of_label[letter] = choice
        choice_of_label[str(number)] = choice
    written = dict.fromkeys(text for name in _ANSWERS for text in _texts(columns.get(name)))
    answers = [text if text in choices else choice_of_label.get(text, text) for text in written]
    return answers, [choice for choice in choices if choice not in answers]


def _texts_of(fields: Fields, text_fields: list[str], shared_instructions: set[str]) -> _ItemTexts:
    """Sort out a record's texts. `text_fields` start with the question's column, if it is known."""
    columns = {fold(name): value for name, value in fields.items()}
    answers, wrong_choices = _answers_and_wrong_choices(columns)

    named_texts = [text for name in text_fields for text in _texts(optional_value(fields, name))]
    if named_texts:
        # A pair's second text stands for the answer; a context is left out, as it is public prose.
        if not answers and "context" not in text_fields:
            answers = named_texts[1:]
        return _ItemTexts(text_fields[0], named_texts[:1], answers, wrong_choices)
    for column in _QUESTIONS:
        questions, replies = _questions_and_replies(columns.get(column))
        if not questions:
            continue
        inputs = _texts(columns.get("input")) if column == "instruction" else []
        if inputs:  # Alpaca's form, in which either column may hold the question
            if len(inputs[0].split()) >= LONG_WORDS:
                return _ItemTexts("input", inputs[:1], answers, wrong_choices)
            if questions[0] in shared_instructions:  # it alone would match any text with that task
                question = f"{questions[0]} {inputs[0]}"
                return _ItemTexts("instruction and input", [question], answers, wrong_choices)
            answers = [*inputs, *answers]
        return _ItemTexts(column, questions, answers or replies, wrong_choices)
    return _ItemTexts("", [], [], [])


def _sample(file: File) -> list[Fields]:
    """Return a file's first records, or none if they cannot be read."""
    with suppress(InputError):
        return list(map(fields_of, first_records(Slice((Piece(file),)), Path(), SAMPLED_RECORDS)))
    return []


def _has_questions(file: File) -> bool:
    """Return whether most of a file's first records have a question under a usual name."""
    sample = _sample(file)
    with_questions = [fields for fields in sample if _texts_of(fields, [], set()).questions]
    return 2 * len(with_questions) > len(sample)


def _readings(file: File) -> Iterator[File]:
    """Yield the ways in which a file might be read, likeliest first."""
    if file.format == "json" and not file.form:
        yield from (replace(file, records=key) for key in record_places(file) if key != WHOLE)
    yield file
    if file.format == "json":
        yield replace(file, records=WHOLE)
    if file.format in _TABLE_FORMATS:
        yield from (replace(file, skip_lines=lines) for lines in range(1, _MAX_TITLE_LINES + 1))


def _with_column_names(file: File) -> File | None:
    """Name the columns of a table that has no header. Return None if it is no such table.

    The first cell of prose is taken for the question, which choices and then an answer follow.
    """
    if file.format not in _TABLE_FORMATS:
        return None
    for width in range(1, _MAX_COLUMNS):
        sample = _sample(replace(file, columns=tuple(map(str, range(width)))))
        if not sample or any(value is None for value in sample[0].values()):
            continue  # the table has another width
        cells = list(sample[0].values())
        question = next((index for index, cell in enumerate(cells) if holds_prose(cell)), None)
        are_names = all(len(str(cell).split()) <= _MAX_HEADER_WORDS for cell in cells)
        if question is None or (are_names and len(sample) > 1):
            return None
        choices = list("abcde"[: max(width - question - 2, 0)])
        item_names = ["question", *choices, "answer"]
        names = [f"column {number}" for number in range(1, width + 1)]
        names[question : question + len(item_names)] = item_names
        return replace(file, columns=tuple(names[:width]))
    return None


def _question_column(sample: list[Fields], file: File, benchmark_name: str) -> str:
    """Return the one column that is mostly prose and no answer, or raise InputError."""
    counts = Counter(
        str(column) for fields in sample for column, value in fields.items() if holds_prose(value)
    )
    candidates = [
        column
        for column, count in counts.items()
        if 2 * count > len(sample) and fold(column) not in _ANSWERS
    ]
    if len(candidates) != 1:
        raise InputError(
            f"--decontaminate {benchmark_name}: cannot tell which column of {file.path} holds the "
            f"questions. It may be any of {', '.join(candidates or map(str, sample[0]))}. Name "
            "that column `question`, and the column of the answers `answer`."
        )
    return candidates[0]


def _choose_reading(file: File, benchmark_name: str) -> tuple[File, list[str]]:
    """Return how to read a user's file, and its question's column if that has no usual name."""
    for reading in _readings(file):
        if _has_questions(reading):
            return reading, []
    if table := _with_column_names(file):
        return table, []
    for reading in _readings(file):
        if sample := _sample(reading):
            return reading, [_question_column(sample, file, benchmark_name)]
    return file, []  # reading it will say what is wrong


def _slices(name: str, benchmark: Benchmark) -> Iterator[tuple[Slice, list[str]]]:
    """Yield each slice of a benchmark, with its text columns unless they have usual names."""
    for slice_ in benchmark.slices:
        if benchmark.text_fields:
            yield slice_, benchmark.text_fields
            continue
        for piece in slice_.pieces:
            file, columns = _choose_reading(piece.file, name)
            yield Slice((Piece(file),)), columns


def _shared_instructions(file: File) -> set[str]:
    """Return the values of the column `instruction` that several of the first records have."""
    counts = Counter(str(optional_value(fields, "instruction")) for fields in _sample(file))
    return {instruction for instruction, count in counts.items() if count > 1}


def _records(name: str, benchmark: Benchmark, cuts: Path) -> Iterator[tuple[str, _ItemTexts]]:
    """Yield the file name and line of each of a benchmark's records, with its texts."""
    for slice_, columns in _slices(name, benchmark):
        instructions = set[str]()
        if slice_.pieces and not columns:
            instructions = _shared_instructions(slice_.pieces[0].file)
        for _, records in SliceReader(slice_, None, cuts).batches():
            for record in records:
                origin = record.origin.describe(record.number)
                try:
                    texts = _texts_of(fields_of(record), columns, instructions)
                except RecordError as error:
                    raise InputError(f"--decontaminate: {origin}: {error}.") from None
                yield origin.rpartition("/")[2], texts


def read_items(name: str, benchmark: Benchmark, cuts: Path) -> Iterator[BenchmarkItem]:
    """Yield a benchmark's items, and log how its first record was read."""
    for number, (origin, texts) in enumerate(_records(name, benchmark, cuts)):
        first, *later = texts.questions or [""]
        if number == 0:
            shown = printable(" ".join(first.split())[:_SHOWN_CHARACTERS])
            log.info("%s: its questions are in %r, such as: %s", name, texts.column, shown)
        yield BenchmarkItem(name, number, origin, first, texts.answers, texts.wrong_choices)
        for question in later:  # a short one, such as "Go on", would say nothing
            if len(question.split()) >= LONG_WORDS:
                yield BenchmarkItem(name, number, origin, question, [], [])
