"""Reading in blocks, and recipes that take whole columns, give what going record by record does."""

import json
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import prose, write_jsonl

from prepkit.recipes import OFFERED
from prepkit.sources.formats import lines
from prepkit.sources.read import content_hash
from prepkit.sources.records import File, Piece, Slice

LINES = st.sampled_from([b'{"text": "fog"}', b'{"text": "a\\nb"}\r', b"", b" \r", b"{}{}", b"[1,"])


def file_of(path, format_):
    status = path.stat()
    return File(str(path), status.st_size, str(status.st_mtime_ns), format_)


@settings(max_examples=60)
@given(st.lists(LINES, max_size=30), st.integers(1, 40), st.integers(0, 99), st.booleans())
def test_blocks_hold_the_same_records_at_the_same_lines(tmp_path_factory, rows, size, start, bom):
    path = tmp_path_factory.getbasetemp() / "blocks.jsonl"
    path.write_bytes((b"\xef\xbb\xbf" if bom else b"") + b"\n".join(rows))
    piece = Piece(file_of(path, "json"), span=(start, start + 200))

    def described(records):
        return [(record.payload, record.origin.describe(record.number)) for record in records]

    with patch.multiple(lines, BLOCK_BYTES=size, MAX_BLOCK_RECORDS=3):
        in_blocks = [record for block in lines.json_lines_blocks(piece) for record in block]
    assert described(in_blocks) == described(lines.read_json_lines(piece))


def test_a_tables_hash_follows_the_columns_that_are_read(tmp_path):
    def hash_of(text, note):
        path = tmp_path / "d.parquet"
        pq.write_table(pa.table({"text": ["Fog", text], "note": ["", note]}), path)
        return content_hash(Slice((Piece(file_of(path, "parquet")),)), ["text"], tmp_path)

    assert hash_of("Sun", "a") == hash_of("Sun", "b") != hash_of("Sum", "a")


def question(number, context):
    word = context.split()[number % 5]
    answers = {"text": [word], "answer_start": [context.index(word)]}
    return {"id": str(number), "question": "Which?", "context": context, "answers": answers}


RECORDS = {
    "lm": lambda number, text: {"text": text},
    "classify": lambda number, text: {"text": text, "label": ["a", "b", None][number % 3]},
    "qa": question,
}


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize("recipe", RECORDS)
def test_whole_columns_give_the_rows_of_single_records(build, tmp_path, recipe, suffix):
    records = [
        RECORDS[recipe](number, text) | {"year": number, "meta": {"note": text}}
        for number, text in enumerate(prose(30))
    ]
    path = write_jsonl(tmp_path / "d.jsonl", records)
    if suffix == ".parquet":
        path = path.with_suffix(suffix)
        pq.write_table(pa.Table.from_pylist(records), path)
    options = {"keep_columns": "year", "seq_len": 24, "text_column": "text"}
    if recipe == "qa":
        options["text_column"] = "question,context"
    kind = OFFERED[recipe]
    with patch.object(kind, "read_columns", autospec=True, side_effect=kind.read_columns) as spy:
        by_column = build(recipe, path, "bert", **options)
    assert spy.called
    with patch.object(kind, "reads_columns", False):
        by_record = build(recipe, path, "bert", **options)
    assert json.dumps(by_column.rows) == json.dumps(by_record.rows)
    assert by_column.manifest.reading == by_record.manifest.reading
    assert by_column.manifest.splits["train"].counts == by_record.manifest.splits["train"].counts
