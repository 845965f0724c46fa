"""JSON records that are lists are read by the names of --columns."""

import json

import pytest
from support.reading import INPUTS, records_of, save_files

import prepkit

ROWS = [["set an alarm", "alarm"], ["what is my balance", "bank"], ["wake me at six", "alarm"]]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
COLUMNS = {"columns": ["text,label"]}
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def test_lists_in_a_document_give_the_rows_of_objects(build):
    path = INPUTS / "records_that_are_lists.json"
    output = build("classify", path, "bert", records="train", **COLUMNS)
    assert output.manifest.label_names == ["alarm", "bank"]
    assert output.columns == build("classify", RECORDS, "bert").columns
    assert "--records train --columns text,label" in build.refusal("classify", path, "bert")
    assert "--records train or --records val" in build.refusal("classify", path, "bert", **COLUMNS)


FORMS = {
    "an array": json.dumps(ROWS),
    "an indented array": "\ufeff" + json.dumps(ROWS, indent=1),
    "lines": LINES,
    "a header": json.dumps([["Text", "Label"], *ROWS]),
    "wrapped": json.dumps({"range": "A1:B3", "values": ROWS}),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("slice_bytes", [16, 1 << 20])
def test_each_form_is_read_with_columns_and_asks_for_them(tmp_path, name, slice_bytes):
    save_files(tmp_path, {"d.json": FORMS[name]})
    assert records_of(tmp_path, "classify", None, slice_bytes, **COLUMNS) == RECORDS
    with pytest.raises(prepkit.InputError, match=r"its records are lists.* --columns"):
        records_of(tmp_path, "classify")


def test_a_line_may_be_a_list_of_lists(tmp_path):
    save_files(tmp_path, {"d.jsonl": '[["Ana", "left"], ["B-PER", "O"]]\n[["Go"], ["O"]]\n'})
    records = records_of(tmp_path, "ner", columns=["tokens,tags"])
    assert [record["tokens"] for record in records] == [["Ana", "left"], ["Go"]]


def test_a_list_of_another_length_is_malformed(tmp_path):
    save_files(tmp_path, {"d.jsonl": LINES + '["alone"]\n'})
    with pytest.raises(prepkit.InputError, match="line 4: it has 1 item, and --columns names 2"):
        records_of(tmp_path, "classify", **COLUMNS)


@pytest.mark.parametrize("options", [{}, COLUMNS])
def test_lines_that_end_with_cr_alone_are_named_as_the_cause(tmp_path, options):
    save_files(tmp_path, {"d.jsonl": LINES.replace("\n", "\r")})
    with pytest.raises(prepkit.InputError, match="line 1: its lines end with CR alone"):
        records_of(tmp_path, "classify", **options)


def test_source_asks_for_columns_too(tmp_path):
    save_files(tmp_path, {"d.json": json.dumps(ROWS)})
    with pytest.raises(prepkit.InputError, match="--columns"):
        list(prepkit.source(tmp_path))
    assert list(prepkit.source(tmp_path, **COLUMNS)) == RECORDS
