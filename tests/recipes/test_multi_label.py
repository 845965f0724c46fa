"""Several classes a record, and labels that only look so."""

import re

import datasets
import pytest
from support import ROOT, stored
from support.mirrors import write_split

import prepkit

NAMES = ["anger", "fear", "joy"]
FLAGS = [[1.0, 0.0, 1.0], [0.0, 1.0, 0.0], [0.0, 0.0, 0.0]]


def records(column, values):
    return [{"text": f"Fog {n}", column: value} for n, value in enumerate(values)]


@pytest.mark.parametrize(
    ("values", "options"),
    [
        ([["joy", "anger"], ["fear"], []], {}),
        (["joy, anger", "fear", ""], {}),
        (["anger|joy", "fear", ""], {}),
        (["['joy', 'anger']", '["fear"]', "[]"], {}),
        (["['joy' 'anger']", "['fear']", "[]"], {}),
        ([{"choices": ["joy", "anger"]}, "fear", ""], {}),
        ([{"anger": 1, "joy": True, "fear": None}, "{'fear': 1.0}", {"joy": 0}], {}),
        (["joy anger", "fear", ""], {"labels": NAMES}),
        (["1 0 1", "0 1 0", "0 0 0"], {"labels": NAMES}),
        ([[2, 0], [1], []], {"labels": NAMES}),
        (["0,2", 1, ""], {"labels": NAMES}),
        ([[1, 0, 1], [0, 1, 0], [0, 0, 0]], {"labels": NAMES}),
    ],
)
def test_lists_and_joined_cells(build, values, options):
    made = build("classify", records("labels", values), "bert", multi_label=True, **options)
    assert (made.manifest.label_names, made.columns["labels"], made.warnings) == (NAMES, FLAGS, "")


def test_a_column_a_class(build, tmp_path):
    (tmp_path / "d.csv").write_text("text,anger,fear,joy\na,1,0,TRUE\nb,0,1.0,0\nc,0,0,0\n")
    made = build(
        "classify", tmp_path / "d.csv", "bert", multi_label=True, label_column=",".join(NAMES)
    )
    assert (made.manifest.label_names, made.columns["labels"]) == (NAMES, FLAGS)


def test_declared_classes_in_any_order_equal_what_datasets_reads(build, tmp_path):
    for split, names in (("train", NAMES), ("test", NAMES[::-1])):
        one, many = (
            datasets.ClassLabel(names=names),
            datasets.List(datasets.ClassLabel(names=names)),
        )
        features = datasets.Features({"text": datasets.Value("string"), "mood": one, "moods": many})
        rows = {"text": list("abc"), "mood": NAMES, "moods": [["anger", "joy"], ["fear"], []]}
        datasets.Dataset.from_dict(rows, features).to_parquet(tmp_path / f"{split}.parquet")
    files = {split: tmp_path / f"{split}.parquet" for split in ("train", "test")}
    made = build("classify", files, "bert", multi_label=True, label_column="moods")
    assert made.columns["labels"] == stored(made.path, "test")["labels"] == FLAGS
    made = build("classify", files, "bert", label_column="mood")
    assert made.columns["labels"] == stored(made.path, "test")["labels"] == [0, 1, 2]
    made = build("classify", files, "bert", label_column="mood", labels="joy,anger,fear")
    assert made.columns["labels"] == stored(made.path, "test")["labels"] == [1, 2, 0]


@pytest.mark.parametrize(
    "cells",
    [
        ["17", "2,25", "15,26", "27"],
        ["1,3,25", "4"],
        ["joy,anger", "anger,joy"],
        ["a;b", "a", "b"],
        ["[1, 2]", "[2]"],
    ],
)
def test_cells_that_may_hold_several_labels_stop_the_run(build, tmp_path, cells):
    (tmp_path / "d.tsv").write_text("text\tlabel\n" + "".join(f"Fog\t{cell}\n" for cell in cells))
    made = build.following_advice("classify", tmp_path / "d.tsv", "bert")
    assert list(map(sum, made.columns["labels"])) == [len(re.split("[,;]", cell)) for cell in cells]
    whole = build("classify", tmp_path / "d.tsv", "bert", labels="as-written")
    assert whole.manifest.label_names == sorted(cells)


@pytest.mark.parametrize(
    "cells", [["4,5", "3", "5"], ["3,8", "2", "4,2"], ["Wick, UK", "Oban, UK"]]
)
def test_scores_and_names_with_commas_do_not(build, cells):
    assert len(build("classify", records("label", cells), "bert").rows) == len(cells)


def test_a_label_column_that_is_not_there(build, tmp_path):
    table = write_split(tmp_path, "d.parquet", records("label", "ab"))
    message = build.refusal("classify", table, "bert", labels="a,b", label_column="lable")
    assert "Did you mean 'label'? Choices: text, label" in message


def test_thousands_of_classes_are_stored_as_those_that_a_row_has(build):
    rows = [[f"c{n:04d}", f"c{n + 3000:04d}"] for n in range(3000)]
    made = build("classify", records("labels", rows), "bert", multi_label=True)
    assert sum(path.stat().st_size for path in made.path.rglob("data.arrow")) < 500_000
    labels = prepkit.load(made.path, numpy=True)[7]["labels"]
    assert (labels.shape, labels.nonzero()[0].tolist()) == ((6000,), [7, 3007])


@pytest.mark.parametrize(
    ("name", "options", "classes"),
    [
        (
            "classes_joined_by_spaces.csv",
            {},
            {"rot": [0, 0, 0, 1], "rust": [1, 0, 1, 0], "scab": [1, 1, 0, 1]},
        ),
        ("spacy_cats.jsonl", {"label_column": "cats"}, {"bread": [1, 1], "eggs": [0, 1]}),
        ("spacy_cats.jsonl", {}, {"bread": [1, 1], "eggs": [0, 1]}),
        (
            "classes_in_two_columns.csv",
            {"label_column": "label1,label2"},
            {"anger": [1, 1, 0], "fear": [0, 0, 1], "joy": [1, 0, 1]},
        ),
    ],
)
def test_files_from_the_field(build, name, options, classes):
    output = build("classify", ROOT / "tests/inputs" / name, "bert", multi_label=True, **options)
    columns = map(list, zip(*output.columns["labels"], strict=True))
    assert dict(zip(output.manifest.label_names, columns, strict=True)) == classes


@pytest.mark.parametrize("joined", ["a b / c", "<a b><c>", "a b\r\nc", "a b+c"])
def test_other_separators_are_found_where_their_pieces_recur(build, joined):
    output = build("classify", records("labels", [joined, "a b", "c"]), "bert", multi_label=True)
    assert (output.manifest.label_names, output.columns["labels"][0]) == (["a b", "c"], [1, 1])


def test_a_set_in_which_no_record_has_two_classes(build):
    towns = records("labels", ["New York", "Los Angeles"])
    assert "No record has two classes" in build.refusal("classify", towns, "bert", multi_label=True)
    named = build("classify", towns, "bert", multi_label=True, labels="New York,Los Angeles")
    assert named.columns["labels"] == [[1, 0], [0, 1]]
    late = records("labels", ["deep sea", "deep fog"] * 60 + ["deep sea, deep fog"])
    names = build("classify", late, "bert", multi_label=True).manifest.label_names
    assert names == ["deep fog", "deep sea"]


def test_columns_of_other_flag_words_are_not_taken_for_classes(build):
    rows = [{"text": "Fog", "joy": "Y", "fear": "N"}, {"text": "Sun", "joy": "N", "fear": "Y"}]
    message = build.refusal("classify", rows, "bert", multi_label=True, label_column="joy,fear")
    assert "its flag for 'joy' is 'Y'" in message


def test_prodigys_rejected_records_are_dropped(build):
    rows = [
        {"text": "Fog", "accept": [], "answer": "ignore"},
        {"text": "Sun", "accept": ["fear", "joy"], "answer": "accept"},
    ]
    output = build("classify", rows, "bert", multi_label=True, keep_columns="text")
    assert (output.columns["text"], output.columns["labels"]) == (["Sun"], [[1, 1]])
    assert output.manifest.splits["train"].dropped == {"rejected in annotation": 1}


def test_a_label_that_prodigys_annotator_rejected_is_not_trained(build):
    answers = [("Fog", "bad", "accept"), ("Sun", "bad", "reject"), ("Calm", "good", "accept")]
    rows = [dict(zip(("text", "label", "answer"), row, strict=True)) for row in answers]
    output = build("classify", rows, "bert", keep_columns="text")
    assert (output.columns["text"], output.columns["labels"]) == (["Fog", "Calm"], [0, 1])
    assert output.manifest.splits["train"].dropped == {"rejected in annotation": 1}
    as_classes = build("classify", rows, "bert", label_column="answer")
    assert as_classes.columns["labels"] == [0, 1, 0]


def test_a_list_as_numpy_prints_it_is_not_taken_for_one_class(build):
    rows = [{"text": "Fog", "label": "['joy' 'anger']"}, {"text": "Sun", "label": "['joy']"}]
    assert "may be several labels" in build.refusal("classify", rows, "bert")
