"""What each recipe does at its edges."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import LLAMA, auto_tokenizer, gpt2_documents, manifest, prose, stored, write_jsonl
from support.mirrors import write_split, write_squad

import prepkit
from prepkit.recipes.windows import count_windows


def test_each_document_ends_with_one_eos(lm, corpus_output, tmp_path):
    lm(write_jsonl(tmp_path / "d.jsonl", ["a", "", {"text": None}, "b"]))
    assert prepkit.load(corpus_output, seq_len=4)[0]["input_ids"].tolist() == [64, 50256, 65, 50256]
    info = manifest(corpus_output)["splits"]["train"]
    assert (info["records"], info["kept"], info["dropped"]) == (4, 2, {"empty": 2})


@pytest.mark.data
def test_one_bos_and_a_trained_eos_where_padding_is_eos(run, save_dir, tmp_path):
    rows = [{"question": "a b", "answer": "c"}, {"question": "a", "answer": "c"}]
    write_split(tmp_path, "openai/gsm8k/main/train-00000-of-00001.parquet", rows)
    run(
        "--tasks",
        "gsm8k",
        "--data",
        write_jsonl(tmp_path / "d.jsonl", ["a b c", "a b"]),
        "--recipe",
        "lm",
        "--models",
        LLAMA,
        "--data-root",
        tmp_path,
    )
    block = prepkit.load(save_dir / "llama/d", seq_len=11)[0]
    assert block["input_ids"].tolist() == [1, 263, 289, 274, 2, 1, 263, 289, 2, 2, 2]
    assert block["labels"].tolist() == [1, 263, 289, 274, 2, 1, 263, 289, 2, -100, -100]
    (batch,) = prepkit.loader(prepkit.load(save_dir / "llama/qa_gsm8k"), shuffle=False)
    assert (batch["input_ids"] == 1).sum(1).tolist() == [1, 1]
    assert batch["labels"][:, -3:].tolist() == [[-100, 274, 2], [274, 2, -100]]


def test_windows_cover_a_long_context_and_one_holds_the_answer(run, save_dir, tmp_path):
    context = "fog " * 998 + "green lamp"
    run("--tasks", "squad_v2", "--data-root", write_squad(tmp_path, "What?", context, "green lamp"))
    found = stored(save_dir / "bert/qa_squad_v2")
    spans = {tuple(span) for offsets in found["offset_mapping"] for span in offsets if span}
    assert len(spans) == 1000
    assert found["start_positions"][:-1] == [0, 0, 0]
    answer = found["input_ids"][-1][found["start_positions"][-1] : found["end_positions"][-1] + 1]
    assert auto_tokenizer("bert").decode(answer) == "green lamp"


def test_a_question_that_leaves_no_room_is_shortened_and_counted(run, save_dir, tmp_path):
    write_squad(tmp_path, "why " * 20, "fog " * 60 + "lamp", "lamp")
    usual = ("--tasks", "squad_v2", "--data-root", tmp_path, "--seq-len", 40)
    run(*usual, "--stride", 30)
    output = save_dir / "bert/qa_squad_v2"
    assert manifest(output)["splits"]["train"]["counts"]["cut_tokens"] == 17
    assert max(map(len, stored(output)["input_ids"])) == 40
    assert stored(output)["end_positions"][-1] > 0
    assert "at most 35" in run(*usual, "--stride", 38, expect=2).stderr


@given(length=st.integers(1, 300), step=st.integers(1, 40), stride=st.integers(0, 40))
def test_windows_lose_nothing_and_each_adds_something(length, step, stride):
    (count,) = count_windows(np.array([length]), np.array([step + stride]), stride)
    ends = [min(number * step + step + stride, length) for number in range(count)]
    assert ends[-1] == length
    assert ends == sorted(set(ends))


@pytest.mark.parametrize("model", ["gpt2", "t5", "bert"])
def test_an_answer_is_never_cut(run, save_dir, tmp_path, model):
    rows = [
        {"question": "fog " * 50, "answer": "seven boats"},
        {"question": "Why?", "answer": "fog " * 50},
    ]
    write_split(tmp_path, "openai/gsm8k/main/train-00000-of-00001.parquet", rows)
    result = run("--tasks", "gsm8k", "--data-root", tmp_path, "--seq-len", 20, "--models", model)
    assert "dropped 1 of 2 records: answer too long" in result.stdout
    assert "shortened 1 row " in result.stdout
    found = stored(save_dir / model / "qa_gsm8k")
    (ids,) = found["labels" if model == "t5" else "input_ids"]
    assert auto_tokenizer(model).decode(ids, skip_special_tokens=True).endswith("seven boats")
    assert len(found["input_ids"][0]) == 20


def test_an_article_survives_row_groups_files_and_false_titles(run, save_dir, tmp_path):
    bodies = [
        [f" {text}\n" for text in prose(n % 9 + 1, n)] + [" = x = \n", " y\n"] for n in range(30)
    ]
    articles = [
        ["", f" = Title {n} = \n", "", *body, "", " = = Part = = \n"]
        for n, body in enumerate(bodies)
    ]
    lines = [{"text": line} for article in articles for line in article]
    for shard, rows in enumerate((lines[:150], lines[150:])):
        name = f"Salesforce/wikitext/wikitext-2-raw-v1/train-0000{shard}-of-00002.parquet"
        write_split(tmp_path, name, rows, row_group_size=7)
    run("--tasks", "wikitext2", "--data-root", tmp_path, "--models", "gpt2", "--slice-mb", 0.002)
    output = save_dir / "gpt2/lm_wikitext2"
    assert len(manifest(output)["splits"]["train"]["parts"]) > 5
    assert stored(output)["input_ids"] == gpt2_documents(map("".join, articles))


@pytest.fixture
def classify(run, tmp_path):
    def call(train, *flags, test=None, expect=0):
        files = []
        for split, labels in {"train": train, "test": test}.items():
            if labels:
                rows = [
                    {"text": t, "label": label} for t, label in zip(prose(99), labels, strict=False)
                ]
                files.append(f"{split}={write_jsonl(tmp_path / f'{split}.jsonl', rows)}")
        return run("--data", *files, "--recipe", "classify", "--name", "c", *flags, expect=expect)

    return call


def test_one_label_mapping_for_all_parts_and_splits(classify, save_dir):
    classify(["spam"] * 20 + ["ham"], "--slice-mb", 0.0005, test=["eggs", "spam", None])
    assert manifest(save_dir / "bert/c")["label_names"] == ["eggs", "ham", "spam"]
    assert stored(save_dir / "bert/c")["labels"] == [2] * 20 + [1]
    assert stored(save_dir / "bert/c", "test")["labels"] == [0, 2, -1]
    rows = prepkit.load(save_dir / "bert/c", "test")
    assert [int(row["labels"]) for row in rows] == list(rows.to_hf()["labels"]) == [0, 2, -100]


def test_numbers_as_labels(classify, save_dir):
    classify([1000, "2", 1.0, 2], test=[-1, -1])
    assert manifest(save_dir / "bert/c")["label_names"] == ["1", "2", "1000"]
    assert stored(save_dir / "bert/c")["labels"] == [2, 1, 0, 1]
    assert not manifest(save_dir / "bert/c")["splits"]["test"]["labelled"]


def test_minus_one_among_other_labels_must_be_explained(classify, save_dir):
    assert "--labels=-1,1 or --labels 1" in classify([-1, 1], expect=2).stderr
    classify([-1, 1], "--labels=-1,1")
    assert stored(save_dir / "bert/c")["labels"] == [0, 1]
    assert (
        "line 2: its label 'hm' is unknown. Did you mean 'ham'?"
        in classify(["ham", "hm"], "--labels", "spam,ham", expect=2).stderr
    )


def test_regression(classify, save_dir):
    classify([0.5, -1, "2.25"], test=[None])
    assert prepkit.load(save_dir / "bert/c")[1]["labels"].dtype == torch.float32
    assert stored(save_dir / "bert/c")["labels"] == [0.5, -1, 2.25]
    assert math.isnan(stored(save_dir / "bert/c", "test")["labels"][0])
    assert "has no score" in classify([0.5, None], test=[None], expect=2).stderr
