"""A retrieval set's judgments are joined with its queries and its corpus."""

import json

import pytest
from support import auto_tokenizer
from support.reading import INPUTS, records_by_split, records_of, save_files

import prepkit

HEADER = "query-id\tcorpus-id\tscore\n"


def json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


FILES = {
    "queries.jsonl": json_lines({"_id": "1", "text": "why fog"}, {"_id": 2, "text": "why tides"}),
    "corpus.jsonl": json_lines(
        {"_id": "1", "title": "Fog", "text": "Air cools."},
        {"_id": "2", "title": "", "text": "The moon pulls."},
    ),
    "qrels/train.tsv": HEADER + "1\t1\t2\n1\t2\t0\n",
    "qrels/dev.tsv": HEADER + "2\t2\t1\r\n",
}


def ids(*texts):
    return auto_tokenizer("bert")(list(texts)).input_ids


def test_three_files_give_the_judged_pair(build):
    paths = tuple(INPUTS / f"sky_{name}" for name in ("queries.jsonl", "corpus.jsonl", "qrels.tsv"))
    columns = build("embed", paths, "bert").columns
    assert columns["input_ids"] == ids("why is the sky blue")
    assert columns["positive_input_ids"] == ids("Air scatters blue light most.")


def test_a_score_of_0_is_counted_and_is_no_positive(build, tmp_path, caplog):
    output = build("embed", save_files(tmp_path, FILES), "bert")
    assert output.columns["positive_input_ids"] == ids("Fog Air cools.")
    assert output.manifest.splits["train"].dropped == {"empty": 1}
    assert "1 judgment has a score of 0" in caplog.text
    scored = build("embed", tmp_path, "bert", label_column="score")
    assert scored.columns["second_input_ids"] == ids("Fog Air cools.", "The moon pulls.")
    assert scored.columns["labels"] == [2, 0]


@pytest.mark.parametrize("slice_bytes", [100, 1 << 20])
def test_the_judgments_give_the_splits(tmp_path, slice_bytes):
    splits = records_by_split(save_files(tmp_path, FILES), "embed", None, slice_bytes)
    assert {name: [(r["query"], r["passage"]) for r in splits[name]] for name in splits} == {
        "train": [("why fog", "Fog Air cools."), ("why fog", None)],
        "validation": [("why tides", "The moon pulls.")],
    }


def test_each_of_two_sets_keeps_its_own_texts(tmp_path):
    save_files(tmp_path / "a", FILES)
    save_files(tmp_path / "b", {name: text.replace("fog", "mist") for name, text in FILES.items()})
    queries = [record["query"] for record in records_of(tmp_path, "embed")]
    assert queries == ["why fog", "why fog", "why mist", "why mist"]


def test_an_edit_to_the_corpus_is_built_again(build, tmp_path):
    build("embed", save_files(tmp_path, FILES), "bert", name="edited-corpus")
    save_files(tmp_path, {"corpus.jsonl": FILES["corpus.jsonl"].replace("cools", "chills")})
    output = build("embed", tmp_path, "bert", name="edited-corpus")
    assert output.columns["positive_input_ids"] == ids("Fog Air chills.")


@pytest.mark.parametrize(
    ("changes", "paths", "message"),
    [
        ({"qrels/train.tsv": HEADER + "1\t1\t1\n1\t9\t1\n"}, None, "line 3: no passage .* id '9'"),
        ({"qrels/train.tsv": HEADER + "1\t1\t1\n9\t1\t1\n"}, None, "line 3: no query has the id"),
        ({"qrels/train.tsv": "1\t2\t3\n2\t1\t1\n"}, None, "no column 'query_id'.* --columns"),
        ({"corpus.jsonl": FILES["corpus.jsonl"].replace('"2"', '"1"')}, None, "line 2: an earlier"),
        ({"qrels/train.tsv": HEADER + "1\t1\tNaN\n"}, None, "line 2: its score 'NaN' is not"),
        ({}, ["qrels/train.tsv", "queries.jsonl"], "holds only the ids .* corpus.jsonl"),
    ],
)
def test_a_fault_in_a_set_is_named(tmp_path, changes, paths, message):
    with pytest.raises(prepkit.InputError, match=message):
        records_of(save_files(tmp_path, FILES | changes), "embed", paths)


def test_source_joins_the_files_for_the_recipe(tmp_path):
    (record,) = prepkit.source(save_files(tmp_path, FILES), "validation", recipe="embed")
    assert {"why tides", "The moon pulls."} <= set(record.values())
