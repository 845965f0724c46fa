"""Readers that turn each publisher's own files into the records that the Hub has for them."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from math import ceil
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from prepkit.errors import InputError
from prepkit.sources.benchmarks.articles import join_articles
from prepkit.sources.formats.delimited import read_delimited
from prepkit.sources.formats.lines import read_as_datasets, read_text, skip_bom
from prepkit.sources.records import Fields, File, Origin, Piece, Record
from prepkit.sources.storage.files import natural_sort_key
from prepkit.sources.storage.streams import open_bytes
from prepkit.store.digest import digest

MAX_SQUAD_BYTES = 256 << 20  # it is one JSON value, parsed whole; SQuAD 2.0's train has 42 MB
_GLUE_NAMES = {"#1 String": "sentence1", "#2 String": "sentence2"}
_GLUE_NAMES |= dict.fromkeys(("Quality", "is_duplicate", "gold_label", "score"), "label")
_LETTERS = ("A", "B", "C", "D")
_SQUAD_START = re.compile(rb'"data"\s*:\s*\[\s*\{[^{\[]*"paragraphs"\s*:\s*\[')


class FileForm(NamedTuple):
    """How some files, such as a publisher's own, are read unlike others of their format."""

    read: Callable[[Piece], Iterator[Record]]
    expansion: int | None = None  # bytes of text for each byte of the file
    version: Callable[[File], tuple[int, str]] | None = None  # gives its size and stamp now
    pieces: Callable[[File, int], list[tuple[Piece, int]]] | None = None  # divides it for slices
    recognises: Callable[[File], bool] = lambda file: False  # tells a user's file of this form
    is_by_line: bool = True  # if it is text: whether it can be read from any line on


def _converted(records: Iterator[Record], convert: Callable[[Fields], Fields]) -> Iterator[Record]:
    for record in records:
        if isinstance(record.payload, dict):
            record.payload = convert(record.payload)
        yield record


def _glue_row(row: Fields) -> Fields:
    """Return a row of GLUE's own files under the Hub's names for its columns."""
    fields = {_GLUE_NAMES.get(name, name): value for name, value in row.items()}
    if "pairID" in row:  # MNLI
        fields |= {"premise": row.get("sentence1"), "hypothesis": row.get("sentence2")}
    if "score" in row:
        # The Hub's scores are float32, which decides the ties when T5's are rounded to 0.2.
        with suppress(ValueError):
            fields["label"] = float(np.float32(row["score"]))
    return fields


def _glue(piece: Piece) -> Iterator[Record]:
    return _converted(read_delimited(replace(piece.file, quoting="none")), _glue_row)


def _mmlu(piece: Piece) -> Iterator[Record]:
    def convert(row: Fields) -> Fields:
        answer = row["answer"]
        return {
            "question": row["question"],
            "subject": piece.file.tag,
            "choices": [row[letter] for letter in _LETTERS],
            "answer": _LETTERS.index(answer) if answer in _LETTERS else answer,
        }

    table = replace(piece.file, delimiter=",", columns=("question", *_LETTERS, "answer"))
    return _converted(read_delimited(table), convert)


def _wikitext(piece: Piece) -> Iterator[Record]:
    lines = read_text(piece, "line")
    # The Hub's rows keep their line ends, but a blank line is an empty row.
    return _converted(lines, lambda line: {"text": f"{line['text']}\n" if line["text"] else ""})


def _ptb(piece: Piece) -> Iterator[Record]:
    return _converted(read_text(piece, "line"), lambda line: {"sentence": line["text"].strip()})


def texts_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.txt"), key=lambda path: natural_sort_key(path.name))


def pin_folder(folder: Path) -> File:
    """Pin a folder of short texts as one File, so that IMDB's 100,000 do not swell the plan."""
    statuses = {path.name: path.stat() for path in texts_in(folder)}
    versions = {name: (status.st_size, status.st_mtime_ns) for name, status in statuses.items()}
    return File(
        str(folder.resolve()),
        sum(status.st_size for status in statuses.values()),
        digest(ascii(versions)),
        "text",
        change_time=max((status.st_ctime_ns for status in statuses.values()), default=0),
    )


def _folder_version(file: File) -> tuple[int, str]:
    now = pin_folder(Path(file.path).resolve(strict=True))
    return now.size, now.stamp


def _runs_of_texts(file: File, slice_bytes: int) -> list[tuple[Piece, int]]:
    """Divide a folder of texts into pieces, whose spans count its files."""
    count = len(texts_in(Path(file.path)))
    step = ceil(count * slice_bytes / file.size)
    runs = [(start, min(start + step, count)) for start in range(0, count, step)]
    return [(Piece(file, span=run), file.size // len(runs)) for run in runs]


def _imdb(piece: Piece) -> Iterator[Record]:
    """Yield the reviews of a piece, whose file is a folder and whose span counts reviews."""
    label = {"label": None if piece.file.tag == "unsup" else piece.file.tag}
    paths = texts_in(Path(piece.file.path))
    start, stop = piece.span or (0, len(paths))
    for path in paths[start:stop]:
        review = Piece(File(str(path), path.stat().st_size, "", "text"))
        yield from _converted(read_text(review, "file"), lambda fields: fields | label)


# The layout of SQuAD's own file.
class _SquadAnswer(Struct):
    text: str
    answer_start: int


class _SquadQuestion(Struct):
    id: str
    question: str
    answers: list[_SquadAnswer]


class _SquadParagraph(Struct):
    context: str
    qas: list[_SquadQuestion]


class _SquadArticle(Struct):
    paragraphs: list[_SquadParagraph]
    title: str = ""


class _Squad(Struct):
    data: list[_SquadArticle]


def _squad_rows(file: File) -> Iterator[Fields]:
    if file.size > MAX_SQUAD_BYTES:
        raise InputError(f"{file.path} is over {MAX_SQUAD_BYTES >> 20} MiB, so it is not SQuAD.")
    with open_bytes(file) as stream:
        skip_bom(stream, file.path)
        try:
            squad = msgspec.json.decode(stream.read(), type=_Squad)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{file.path} is damaged or is not SQuAD ({error}). Copy or download it again."
            ) from error
    for article in squad.data:
        for paragraph in article.paragraphs:
            for question in paragraph.qas:
                yield {
                    "id": question.id,
                    "title": article.title,
                    "context": paragraph.context,
                    "question": question.question,
                    "answers": {
                        "text": [answer.text for answer in question.answers],
                        "answer_start": [answer.answer_start for answer in question.answers],
                    },
                }


def _squad(piece: Piece) -> Iterator[Record]:
    origin = Origin(piece.file.path, "question")
    return (Record(row, origin, number) for number, row in enumerate(_squad_rows(piece.file), 1))


def _is_squad(file: File) -> bool:
    if file.format != "json":
        return False
    with open_bytes(file) as stream:
        return bool(_SQUAD_START.search(stream.read(4096)))


PUBLISHERS = {
    "card_document": FileForm(partial(read_as_datasets, by_paragraph=False), is_by_line=False),
    "card_paragraphs": FileForm(partial(read_as_datasets, by_paragraph=True), is_by_line=False),
    "glue": FileForm(_glue),
    "imdb": FileForm(_imdb, version=_folder_version, pieces=_runs_of_texts),
    "mmlu": FileForm(_mmlu),
    "ptb": FileForm(_ptb),
    "squad": FileForm(_squad, expansion=3, recognises=_is_squad),  # contexts are repeated
    "wikitext": FileForm(_wikitext),
}
JOINERS = {"article": join_articles}  # documents that are made of several records
