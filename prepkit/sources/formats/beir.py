"""Retrieval sets in BEIR's layout: queries, a corpus, and the judgments (qrels) that join them."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from prepkit.errors import InputError, RecordError
from prepkit.sources.fields.lookup import NoColumnError, fold, optional_value, text_of
from prepkit.sources.fields.parsing import fields_of
from prepkit.sources.records import Fields, File, Piece, Record

# As a file's form. With the first, only a relevant passage is paired with its query.
BEIR = "beir"
SCORED_BEIR = "scored_beir"
# As the tags of its companions.
QUERIES = "queries"
CORPUS = "corpus"

ReadFile = Callable[[File], Iterator[Record]]

_QUERY_IDS = ("query_id", "qid")
_PASSAGE_IDS = ("corpus_id", "doc_id", "docid", "pid")
_SCORES = ("score", "relevance", "rel")
_TEXT_IDS = ("id", *_QUERY_IDS, *_PASSAGE_IDS)  # `_id` is folded to the first


class Judgment(NamedTuple):
    """How relevant a passage is to a query."""

    query_id: str
    passage_id: str
    score: float


@lru_cache(maxsize=64)
def _column_among(names: tuple[str, ...], usual: tuple[str, ...]) -> str:
    by_folded = {fold(name.replace("-", "_")): name for name in names}
    for name in usual:
        if name in by_folded:
            return by_folded[name]
    raise NoColumnError(f"it has no column {usual[0]!r}, but {', '.join(map(repr, names))}")


def _value(fields: Fields, usual_names: tuple[str, ...]) -> str:
    """Return the value of the first of some columns as text, as an id may be a number or not."""
    return str(fields[_column_among(tuple(fields), usual_names)]).strip()


def _judgment(record: Record) -> Judgment:
    fields = fields_of(record)
    query_id = _value(fields, _QUERY_IDS)
    passage_id = _value(fields, _PASSAGE_IDS)
    score = _value(fields, _SCORES)
    with suppress(ValueError):
        if math.isfinite(float(score)):
            return Judgment(query_id, passage_id, float(score))
    raise RecordError(f"its score {score!r} is not a number")


def _judgments(file: File, read: ReadFile) -> Iterator[tuple[Record, Judgment | str]]:
    """Yield each record of the qrels with its judgment, or with what is wrong with it."""
    for record in read(replace(file, form=None, companions=())):
        if isinstance(record.payload, dict) and not any(record.payload.values()):
            continue  # an empty row of a table
        try:
            yield record, _judgment(record)
        except NoColumnError as error:
            yield record, f"{error}. {record.origin.advice}".strip()
        except RecordError as error:
            yield record, str(error)


def count_irrelevant(file: File, read: ReadFile) -> int:
    """Return how many judgments say that a passage does not answer its query."""
    judgments = (judgment for _, judgment in _judgments(file, read))
    return sum(1 for entry in judgments if isinstance(entry, Judgment) and entry.score <= 0)


def _texts_by_id(files: list[File], ids: set[str], read: ReadFile) -> dict[str, str]:
    """Return the texts that have one of some ids. As in BEIR, a title goes before its text."""
    texts: dict[str, str] = {}
    for record in (record for file in files for record in read(file)):
        try:
            fields = fields_of(record)
            text_id = _value(fields, _TEXT_IDS)
            if text_id not in ids:
                continue
            title = text_of(fields, "title") if optional_value(fields, "title") else None
            text = " ".join(filter(None, (title, text_of(fields, "text"))))
            if texts.setdefault(text_id, text) != text:
                raise RecordError(f"an earlier record has the id {text_id!r} too, and another text")
        except RecordError as error:
            raise InputError(
                f"{record.origin.describe(record.number)}: {str(error).removesuffix('.')}. Each "
                "query and each passage needs an `_id` of its own and a `text`."
            ) from None
    return texts


@lru_cache(maxsize=3)  # planning reads the start of each split more than once
def _judged_texts(file: File, read: ReadFile) -> tuple[dict[str, str], dict[str, str]]:
    """Return the queries and the passages that are judged. The rest of a corpus is not held."""
    query_ids = set()
    passage_ids = set()
    for _, judgment in _judgments(file, read):
        if isinstance(judgment, Judgment):
            query_ids.add(judgment.query_id)
            if judgment.score > 0 or file.form == SCORED_BEIR:
                passage_ids.add(judgment.passage_id)
    queries = [companion for companion in file.companions if companion.tag == QUERIES]
    corpus = [companion for companion in file.companions if companion.tag == CORPUS]
    return _texts_by_id(queries, query_ids, read), _texts_by_id(corpus, passage_ids, read)


def read_beir(piece: Piece, read: ReadFile) -> Iterator[Record]:
    """Yield a record for each judgment. `read` gives the records of a file in any format."""
    queries, passages = _judged_texts(piece.file, read)
    is_scored = piece.file.form == SCORED_BEIR

    def joined(judgment: Judgment) -> Fields | str:
        is_paired = is_scored or judgment.score > 0
        if judgment.query_id not in queries:
            return f"no query has the id {judgment.query_id!r}"
        if is_paired and judgment.passage_id not in passages:
            return f"no passage of the corpus has the id {judgment.passage_id!r}"
        return {
            "query": queries[judgment.query_id],
            "passage": passages[judgment.passage_id] if is_paired else None,
            "query_id": judgment.query_id,
            "corpus_id": judgment.passage_id,
            # A column named `score` makes the recipe store scored pairs.
            "score" if is_scored else "grade": judgment.score,
        }

    for record, judgment in _judgments(piece.file, read):
        payload = judgment if isinstance(judgment, str) else joined(judgment)
        yield Record(payload, record.origin, record.number)
