"""Several classes a record, and labels that only look so."""

import re

import datasets
import pytest
from support import stored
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
