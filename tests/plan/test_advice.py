"""Ordinary files are read, or their error's advice is followed and gives the right rows."""

import json
from pathlib import Path

import datasets
import pandas as pd
import pytest
from support import ROOT, gpt2_documents, prose, write_jsonl
from support.chats import TOOL, chat, tool_chat, user

TEXTS = ["Ein Tor; dann Pause", "Fog, then sun"]
ROWS = [{"text": text, "label": label} for text, label in zip(TEXTS, "ba", strict=True)]


@pytest.mark.parametrize("way", ["parquet", "disk"])
def test_chats_that_datasets_stored_as_json_give_the_ids_of_jsonl(build, tmp_path, way):
    rows = [
        {"messages": tool_chat(port="Wick", days=[1, 2]), "tools": [TOOL]},
        {"messages": tool_chat(depth=None), "tools": [TOOL | {"strict": True}]},
        {"messages": chat("2+2?", "Four"), "tools": []},
    ]
    table = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    assert "Json" in str(table.features)
    path = tmp_path / ("d.parquet" if way == "parquet" else "d")
    table.to_parquet(path) if way == "parquet" else table.save_to_disk(path)
    template = {"chat_template": ROOT / "jobs/sample/chat.jinja"}
    assert build("sft", path, **template).columns == build("sft", rows, **template).columns


DOCUMENTS = {
    "wrapped": json.dumps({"version": 1, "data": ROWS}, indent=2),
    "wrapped on one line": json.dumps({"data": ROWS, "notes": ["a"]}),
    "deeper": json.dumps({"a.b": {"meta": {"n": 2}, "rows": ROWS}}, indent=1),
    "by key": json.dumps(dict(enumerate(ROWS)), indent=2),
    "one after another": "".join(json.dumps(row, indent=2) + "\n" for row in ROWS),
    "pandas": pd.DataFrame(ROWS).to_json(),
    "pandas by index": pd.DataFrame(ROWS).to_json(orient="index", indent=2),
    "pandas split": pd.DataFrame(ROWS).to_json(orient="split"),
    "pandas table": pd.DataFrame(ROWS).to_json(orient="table", indent=2),
    "columns": json.dumps(pd.DataFrame(ROWS).to_dict("list"), indent=2),
}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_a_json_document_with_one_reading_is_read(build, tmp_path, name):
    (tmp_path / "d.json").write_text(DOCUMENTS[name], "utf-8-sig")
    assert build("lm", tmp_path / "d.json", "gpt2").columns["input_ids"] == gpt2_documents(TEXTS)


def test_a_large_document_is_shared_among_parts_and_names_its_lines(build, tmp_path):
    rows = [{"text": text} for text in prose(900)]
    (tmp_path / "d.json").write_text(json.dumps({"data": rows}, indent=1))
    made = build("lm", tmp_path / "d.json", "gpt2", slice_mb=0.02)
    assert (made.columns["input_ids"], made.built > 3) == (gpt2_documents(prose(900)), True)
    (tmp_path / "d.json").write_text(json.dumps({"data": [*rows, {"text": 1}]}, indent=1))
    assert "line 2703: 'text' holds" in build.refusal("lm", tmp_path / "d.json", "gpt2")
    assert "Places: " in build.refusal("lm", tmp_path / "d.json", "gpt2", records="rows")


@pytest.mark.parametrize("indent", [None, 2])
def test_the_spans_of_a_lone_record_are_never_taken_for_records(build, tmp_path, indent):
    spans = [{"start": 0, "end": 99, "label": "PER", "text": "Ana"}]
    (tmp_path / "d.json").write_text(json.dumps({"text": "Ana", "spans": spans}, indent=indent))
    assert "99" in build.refusal("ner", tmp_path / "d.json", "bert")


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


REFUSED = {
    "two places": ("lm", "d.json", json.dumps({"train": ROWS, "test": ROWS[:1]}, indent=2)),
    "single quotes": (
        "classify",
        "d.csv",
        "label;text\nb;'Ein Tor; dann Pause'\na;Fog, then sun\n",
    ),
    "a TSV named .txt": (
        "classify",
        "d.txt",
        "text\tlabel\n" + "".join(f"{t}\ta{len(t)}\n" for t in TEXTS),
    ),
    "a list as the label": (
        "classify",
        "d.jsonl",
        lines(r | {"label": [r["label"]]} for r in ROWS),
    ),
    "a list as the text": ("lm", "d.jsonl", lines({"text": [text]} for text in TEXTS)),
    "another column": ("lm", "d.jsonl", lines({"n": 1, "body": text} for text in TEXTS)),
    "translations": (
        "seq2seq",
        "d.jsonl",
        lines({"translation": {"en": t, "fr": "x"}} for t in TEXTS),
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_advice_gives_the_right_rows(build, tmp_path, name):
    recipe, file, content = REFUSED[name]
    (tmp_path / file).write_text(content)
    rows = build.following_advice(recipe, tmp_path / file, "gpt2").columns["input_ids"]
    expected = [ids[:-1] for ids in gpt2_documents(TEXTS)]
    assert [row[: len(ids)] for row, ids in zip(rows, expected, strict=True)] == expected


def test_skipping_is_advised_only_where_some_records_are_good(build):
    assert "--skip-bad" in build.refusal("lm", [{"text": "a"}, {"text": 1}])
    message = build.refusal("lm", [{"text": 1}, {"text": 2}])
    assert ("--skip-bad" in message, "All of the first 2 records are bad" in message) == (
        False,
        True,
    )


@pytest.mark.parametrize(("pattern", "saved"), [(".", "out"), (".", "."), ("**/*.json*", "out")])
def test_the_save_folder_is_never_input(cli, save_dir, monkeypatch, pattern, saved):
    monkeypatch.chdir(save_dir.parent if saved == "out" else save_dir)
    write_jsonl(Path("raw/d.jsonl"), TEXTS)
    flags = (
        "--data",
        pattern,
        "--recipe",
        "lm",
        "--name",
        "d",
        "--format",
        "parquet",
        "--workers",
        1,
    )
    results = [cli("run", *flags, "--models", "gpt2", "--save-dir", save_dir) for _ in range(2)]
    assert "1 cached" in results[1].stdout, results
    assert results[1].stderr == ""


UNSOUND = {
    "prompts with no answer": ("sft", {"d.jsonl": lines({"prompt": t, "id": 1} for t in TEXTS)}),
    "documents with no prompt": ("sft", {"d.jsonl": lines({"text": text} for text in TEXTS)}),
    "a chat of one turn": (
        "sft",
        {"d.jsonl": lines({"prompt": t, "messages": [user(t)]} for t in TEXTS)},
    ),
    "unpaired files": ("seq2seq", {"d.one.txt": "\n".join(TEXTS), "d.two.txt": "Nebel\n" * 2}),
    "ids and texts": ("embed", {"d.jsonl": lines({"_id": "d1", "text": text} for text in TEXTS)}),
}


@pytest.mark.parametrize("case", UNSOUND)
def test_no_advice_is_given_that_would_train_an_echo(build, tmp_path, case):
    recipe, files = UNSOUND[case]
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    message = build.refusal(recipe, str(tmp_path / "d.*"))
    assert "It can be read with" not in message and "--input-format" not in message, message


@pytest.mark.parametrize("name", ["b.jsonl.1", "part-00002"])
def test_no_file_of_a_folder_is_left_out_unlisted(build, tmp_path, name):
    write_jsonl(tmp_path / "a.jsonl", TEXTS[:1])
    write_jsonl(tmp_path / name, TEXTS[1:])
    (tmp_path / "logo.png").write_bytes(b"\x89PNG\0")
    made = build("lm", tmp_path, "gpt2")
    assert made.columns["input_ids"] == gpt2_documents(TEXTS)
    assert [Path(path).name for path in made.manifest.source.left_out] == ["logo.png"]
