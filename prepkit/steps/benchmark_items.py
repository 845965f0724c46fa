"""Reading a benchmark's items: which of a record's texts is its question, and which its answer."""

import json
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from prepkit.errors import InputError, RecordError, printable
from prepkit.kernels.benchmark_index import LONG_WORDS, Item
from prepkit.sources.fields.lookup import fold, optional_value, strings_in
from prepkit.sources.fields.parsing import fields_of
from prepkit.sources.fields.usage import holds_prose
from prepkit.sources.formats.json_document import WHOLE, record_places
from prepkit.sources.read import SliceReader, first_records
from prepkit.sources.records import Fields, File, Piece, Slice
from prepkit.sources.sampling import SAMPLED_RECORDS
from prepkit.steps.base import Benchmark

log = logging.getLogger("prepkit")

_QUESTIONS = (
    *("question", "problem", "prompt", "instruction", "query", "turns", "messages"),
    *("conversations", "conversation", "question_stem", "input", "inputs", "text", "sentence"),
)
_ANSWERS = (
    *("answer", "answers", "solution", "canonical_solution", "output", "response"),
    *("completion", "target", "targets", "reference"),
)
_CHOICES = ("choices", "options", "endings", "target_scores", "a", "b", "c", "d", "e")
_ASKERS = ("user", "human")
_MAX_TITLE_LINES = 3
_MAX_COLUMNS = 64
_SHOWN_CHARACTERS = 100


class _Texts(NamedTuple):
    column: str  # of the question
    questions: list[str]  # a chat has one for each of its user's turns
    answers: list[str]
    others: list[str]


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict):
        value = next(
            (value[key] for key in ("text", "content", "value", "stem") if key in value), value
        )
    if isinstance(value, list):
        return [text for item in value for text in _texts(item)]
    found = [str(value)] if type(value) in (int, float) else strings_in(value)
    return [text.encode(errors="replace").decode() for text in found if text.strip()]


def _turns(value: Any) -> tuple[list[str], list[str]]:
    """Return what is asked in a column, and what an assistant answers there."""
    if isinstance(value, str) and value.startswith("[{"):  # messages in a table's cell
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        return _texts(value), []
    roles = [str(item.get("role", item.get("from", "user"))).casefold() for item in value]
    asked = [item for item, role in zip(value, roles, strict=True) if role in _ASKERS]
    answers = [
        item for item, role in zip(value, roles, strict=True) if role in ("assistant", "gpt")
    ]
    return _texts(asked), _texts(answers)


def _texts_of(fields: Fields, text_fields: list[str], common: set[str]) -> _Texts:
    """`text_fields` name the question, if it is known. `common` are shared instructions."""
    by_name = {fold(name): value for name, value in fields.items()}
    scored = by_name.get("target_scores")
    if isinstance(scored, dict):  # BIG-bench's choices are its keys
        by_name["target_scores"] = list(scored)
    choices = [text for name in _CHOICES for text in _texts(by_name.get(name))]
    marks = {mark: text for n, text in enumerate(choices[:26]) for mark in (str(n), chr(65 + n))}
    written = dict.fromkeys(text for name in _ANSWERS for text in _texts(by_name.get(name)))
    answers = [answer if answer in choices else marks.get(answer, answer) for answer in written]
    others = [choice for choice in choices if choice not in answers]

    if named := [text for name in text_fields for text in _texts(optional_value(fields, name))]:
        # A pair's second text stands for the answer; a context is left out, as it is public prose.
        rest = [] if "context" in text_fields else named[1:]
        return _Texts(text_fields[0], named[:1], answers or rest, others)
    for column in _QUESTIONS:
        questions, replies = _turns(by_name.get(column))
        if not questions:
            continue
        if column == "instruction" and (inputs := _texts(by_name.get("input"))):
            if len(inputs[0].split()) >= LONG_WORDS:
                return _Texts("input", inputs[:1], answers, others)
            if questions[0] in common:  # it alone would mark every text that gives the same task
                return _Texts(
                    "instruction and input", [f"{questions[0]} {inputs[0]}"], answers, others
                )
            answers = [*inputs, *answers]
        return _Texts(column, questions, answers or replies, others)
    return _Texts("", [], [], [])


def _sample(file: File) -> list[Fields]:
    """Return a file's first records, or none if they cannot be read."""
    with suppress(InputError):
        return list(map(fields_of, first_records(Slice((Piece(file),)), Path(), SAMPLED_RECORDS)))
    return []


def _has_questions(file: File) -> bool:
    sample = _sample(file)
    return 2 * sum(bool(_texts_of(fields, [], set()).questions) for fields in sample) > len(sample)


def _readings(file: File) -> Iterator[File]:
    """Yield the ways in which a file might be read, likeliest first."""
    if file.format == "json" and not file.form:
        yield from (replace(file, records=place) for place in record_places(file) if place != WHOLE)
    yield file
    if file.format == "json":
        yield replace(file, records=WHOLE)
    if file.format in ("csv", "tsv"):
        yield from (replace(file, skip_lines=lines) for lines in range(1, _MAX_TITLE_LINES + 1))


def _without_header(file: File) -> File | None:
    """Return a table whose first line is an item, with names for its columns."""
    for width in range(1, _MAX_COLUMNS) if file.format in ("csv", "tsv") else ():
        sample = _sample(replace(file, columns=tuple(map(str, range(width)))))
        if not sample or not all(value is not None for value in sample[0].values()):
            continue
        cells = list(sample[0].values())
        first = next((at for at, cell in enumerate(cells) if holds_prose(cell)), None)
        is_header = len(sample) > 1 and all(len(str(cell).split()) < 4 for cell in cells)
        if first is None or is_header:
            return None
        names = [f"column {number}" for number in range(1, width + 1)]
        choices = list("abcde"[: max(width - first - 2, 0)])
        names[first : first + 2 + len(choices)] = ["question", *choices, "answer"]
        return replace(file, columns=tuple(names[:width]))
    return None


def _settled(file: File, name: str) -> tuple[File, list[str]]:
    """Return how to read a user's file, and its question's column if that has no usual name."""
    for reading in _readings(file):
        if _has_questions(reading):
            return reading, []
    if headless := _without_header(file):
        return headless, []
    sample = next(filter(None, map(_sample, _readings(file))), [])
    if not sample:
        return file, []  # reading it will say what is wrong
    counts = Counter(
        str(n) for fields in sample for n, value in fields.items() if holds_prose(value)
    )
    prose = [
        n for n, count in counts.items() if 2 * count > len(sample) and fold(n) not in _ANSWERS
    ]
    if len(prose) != 1:
        raise InputError(
            f"--decontaminate {name}: cannot tell which column of {file.path} holds the questions, "
            f"of {', '.join(prose or map(str, sample[0]))}. Name that column `question`, and the "
            "answers' `answer`."
        )
    return next(reading for reading in _readings(file) if _sample(reading)), prose


def _slices(name: str, benchmark: Benchmark) -> Iterator[tuple[Slice, list[str]]]:
    for slice_ in benchmark.slices:
        if benchmark.text_fields:
            yield slice_, benchmark.text_fields
            continue
        for piece in slice_.pieces:
            file, columns = _settled(piece.file, name)
            yield Slice((Piece(file),)), columns


def read_items(name: str, benchmark: Benchmark, cuts: Path) -> Iterator[Item]:
    """Yield a benchmark's items, and say how its first record was read."""
    number = 0
    for slice_, columns in _slices(name, benchmark):
        sample = _sample(slice_.pieces[0].file) if slice_.pieces and not columns else []
        instructions = Counter(str(optional_value(fields, "instruction")) for fields in sample)
        common = {text for text, count in instructions.items() if count > 1}
        for _, records in SliceReader(slice_, None, cuts).batches():
            for record in records:
                origin = record.origin.describe(record.number)
                try:
                    texts = _texts_of(fields_of(record), columns, common)
                except RecordError as error:
                    raise InputError(f"--decontaminate: {origin}: {error}.") from None
                first, *later = texts.questions or [""]
                if not number:
                    shown = printable(" ".join(first.split())[:_SHOWN_CHARACTERS])
                    log.info("%s: its questions are in %r, such as: %s", name, texts.column, shown)
                place = origin.rpartition("/")[2]
                yield Item(name, number, place, first, texts.answers, texts.others)
                for question in later:  # a short one, such as "Go on", would say nothing
                    if len(question.split()) >= LONG_WORDS:
                        yield Item(name, number, place, question, [], [])
                number += 1
