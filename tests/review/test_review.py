"""`inspect` and `preview`."""

import json
import re
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import ROOT, TOKENIZERS, gpt2_documents, plain_ids, prose, stored, write_jsonl
from support.marks import slow
from support.tiny import saved_model

import prepkit

DRIVER = "\x1b]0;title\x07\x1b[2J\x9b31m\r[red]"


@pytest.fixture(scope="module")
def reviews(new_save_dir, tmp_path_factory):
    rows = [{"text": "fog " * (n % 30), "label": "good" if n % 4 else DRIVER} for n in range(120)]
    rows[91]["text"] = f"the lamp{DRIVER}"
    data = write_jsonl(tmp_path_factory.mktemp("data") / "reviews.jsonl", rows)
    options = {"models": "gpt2", "seq_len": 20, "slice_mb": 0.002, "save_dir": new_save_dir()}
    return data, prepkit.prepare(data=data, recipe="classify", **options)["gpt2/reviews"]


def test_one_screen_answers_what_it_is(reviews, cli):
    shown = cli("inspect", reviews[1]).stdout
    assert len(shown.splitlines()) <= 24
    assert (
        sum(len(ids) > 20 for ids in plain_ids("gpt2", ["fog " * n for n in range(30)] * 4)) == 44
    )
    for expected in (
        r"source +/.*/reviews.jsonl\ntokenizer openai-community/gpt2 \(causal, 50,257 ids\)",
        r"transformers \d",
        r"train +116 +[\d,]+ +120 +116 +4 \(4 empty\)",
        r"#+ \d+\n-+ cut-off 20: 44 rows \(37.9%\) were shortened",
        r"labels +good 75.9%",
        r"unknown +0 tokens",
    ):
        assert re.search(expected, shown), shown
    namespace = {}
    exec(shown[shown.index("import prepkit") :], namespace)
    assert len(namespace["batches"]) == 4


def test_json_agrees_with_the_batches(reviews, prepared, cli):
    classes, documents = (
        json.loads(line)["splits"]["train"]
        for line in cli("inspect", reviews[1], prepared["long"], "--json").stdout.splitlines()
    )
    masks = [batch["attention_mask"] for batch in prepkit.loader(prepkit.load(reviews[1]), 32)]
    real = sum(int(mask.sum()) for mask in masks)
    assert classes["padding"]["full_width"] == pytest.approx(1 - real / (116 * 20))
    assert classes["padding"]["longest_in_batch"] == pytest.approx(
        1 - real / sum(m.numel() for m in masks)
    )
    lengths = list(map(len, gpt2_documents(" ".join(prose(9, n * 9 + 200)) for n in range(12))))
    found = documents["lengths"]
    assert (found["percentiles"]["p50"], found["percentiles"]["max"]) == (
        sorted(lengths)[5],
        max(lengths),
    )
    edges = [entry["up_to"] for entry in found["histogram"]]
    assert 128 in edges
    assert [e["rows"] for e in found["histogram"]] == np.histogram(
        lengths, np.add([0, *edges], 0.5)
    )[0].tolist()


def test_rows_name_their_line_and_cannot_drive_the_terminal(reviews, cli, tmp_path):
    data, output = reviews
    shown = cli("inspect", output, "--rows", 2, "--start", 87).stdout
    assert f"row 87, from {data}, line 92\n  input   the lamp\\x1b]0;title" in shown
    assert "line 93" in shown
    assert not set(shown) & set("\x1b\x07\x9b\r")
    moved = shutil.copytree(output, tmp_path / "a/b/moved")
    data.rename(tmp_path / "away")
    try:  # the tokenizer is found again by its name
        shown = cli("inspect", moved, "--rows", 1).stdout
    finally:
        (tmp_path / "away").rename(data)
    assert "since changed or gone\n  input   fog \n  label   ⟦good⟧" in shown
    next(moved.glob("train/*/data.arrow")).write_bytes(b"")
    result = cli("inspect", moved)
    assert (result.returncode, "DAMAGED" in result.stdout) == (1, True)


def test_a_block_is_traced_to_the_document_that_it_starts_in(prepared, cli):
    (sample,) = json.loads(
        cli("inspect", prepared["prose"], "--rows", 1, "--start", 20, "--json").stdout
    )["samples"]
    ends = np.cumsum(list(map(len, gpt2_documents(prose(101)))))
    assert sample["origin"].endswith(f"prose.jsonl, line {np.count_nonzero(ends <= 20 * 128) + 1}")


def test_preview_marks_what_is_trained_and_leaves_nothing(cli, save_dir, tmp_path, monkeypatch):
    rows = [{"source": "Colour?", "target": "Green."}, {"source": "fog " * 30, "target": "Grey."}]
    data = write_jsonl(tmp_path / "d.jsonl", rows * 500)
    flags = ("--data", data, "--recipe", "seq2seq", "--seq-len", 16, "--save-dir", save_dir)
    shown = cli("preview", *flags, "--models", "gpt2,t5").stdout
    assert "train, 200 records: 50.0% over 16 tokens, 0.0% unlabelled, 0.00% unknown" in shown
    assert "Colour?⟦ Green.<|endoftext|>⟧" in shown
    assert "Colour?</s>\n  target  ⟦Green.</s>⟧" in shown
    assert [path.name for path in save_dir.iterdir()] == [".prepkit"]
    assert not (save_dir / ".prepkit/runs").exists()
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "Colour?\x1b[1;32m Green." in cli("preview", *flags, "--models", "gpt2").stdout
    monkeypatch.setenv("NO_COLOR", "1")
    shown = cli("preview", *flags, "--models", "gpt2").stdout
    assert "⟦ Green." in shown
    assert not re.search(r"\x1b\[[\d;]*3\dm", shown)


def test_preview_counts_unlabelled_and_unknown(cli, save_dir, tmp_path):
    rows = [{"text": "ACGT" * 99 + " fog", "label": label} for label in ("a", "b", "a", None)]
    flags = ("--data", write_jsonl(tmp_path / "d.jsonl", rows), "--recipe", "classify")
    shown = cli("preview", *flags, "--save-dir", save_dir).stdout
    assert "25.0% unlabelled, 25.00% unknown tokens" in shown


def test_a_start_past_the_last_row_is_refused(reviews, cli):
    result = cli("inspect", reviews[1], "--rows", 1, "--start", 116)
    assert (result.returncode, "past the 116 rows of train" in result.stderr) == (2, True)


@pytest.mark.quick_one_in(2)
@pytest.mark.parametrize(
    ("recipe", "file", "kind", "flags", "shown"),
    [
        ("ner", "sightings.conll", "bert", [], "mara/B-PER lund/I-PER lit/O"),
        ("classify", "topics.csv", "bert", ["--multi-label"], "⟦boats, weather⟧"),
        ("embed", "alike.jsonl", "bert", [], "negative [CLS] the lamp needs"),
        ("kto", "preferences.jsonl", "smollm2", [], "⟦good⟧"),
        slow("reward", "preferences.jsonl", "smollm2", [], "rejected <|im_start|>"),
    ],
)
def test_the_fine_tuning_recipes_are_previewed_exported_and_proved(
    cli, run, save_dir, tmp_path, recipe, file, kind, flags, shown
):
    what = (
        "--data",
        ROOT / "jobs/sample" / file,
        "--recipe",
        recipe,
        "--models",
        f"m={TOKENIZERS[kind]}",
        "--name",
        "d",
        *flags,
    )
    assert shown in " ".join(cli("preview", *what, "--save-dir", save_dir).stdout.split())
    assert "Warning" not in run(*what, "--format", "pt,parquet").stdout
    output = save_dir / "m/d"
    assert shown in " ".join(cli("inspect", output, "--rows", 1).stdout.split())
    assert pq.read_table(output / "train.parquet").to_pydict() == stored(output)
    model = (
        saved_model(tmp_path, "bert", "MaskedLM")
        if kind == "bert"
        else saved_model(tmp_path, "llama", tokenizer=kind)
    )
    result = cli("check", output, "--model", model)
    assert (result.returncode, "finite" in result.stdout) == (0, True), result
