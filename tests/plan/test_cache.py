"""A cache that neither misses nor lies."""

import os
import shutil

import pytest
from support import (
    auto_tokenizer,
    command,
    gpt2_documents,
    manifest,
    output_bytes,
    part_stamps,
    prose,
    stored,
    write_jsonl,
)
from support.mirrors import write_glue

import prepkit
from prepkit.job.options import Job
from prepkit.launch.start import plan_job
from prepkit.launch.status.monitor import Monitor


@pytest.fixture
def corpus(tmp_path):
    for number in range(8):
        write_jsonl(tmp_path / f"corpus/part-{number}.jsonl", prose(20, 20 * number))
    return tmp_path / "corpus"


def test_the_same_command_does_nothing_from_any_folder_and_hash_seed(
    lm, corpus, save_dir, corpus_output
):
    lm(corpus)
    before = {path: path.stat().st_mtime_ns for path in save_dir.rglob("*") if path.is_file()}
    flags = ("--recipe", "lm", "--models", "gpt2", "--save-dir", save_dir)
    again = command(
        "run", "--data", "corpus", *flags, cwd=corpus.parent, env={"PYTHONHASHSEED": "7"}
    )
    assert "0 outputs to build (0 parts), 1 cached" in again.stdout
    assert {
        path: path.stat().st_mtime_ns for path in save_dir.rglob("*") if path.is_file()
    } == before


def test_a_new_or_changed_file_costs_that_file(lm, corpus, corpus_output):
    lm(corpus)
    first = part_stamps(corpus_output)
    write_jsonl(corpus / "part-3b.jsonl", ["new"])
    assert "changed: the input; 1 of 9 parts to build" in lm(corpus).stdout
    write_jsonl(corpus / "part-0.jsonl", ["edited"])
    assert "1 of 9 parts to build" in lm(corpus).stdout
    assert first.items() < part_stamps(corpus_output).items()
    assert len(part_stamps(corpus_output)) == 10
    texts = ["edited", *prose(60, 20), "new", *prose(80, 80)]
    assert stored(corpus_output)["input_ids"] == gpt2_documents(texts)


def test_a_new_block_length_or_format_costs_no_tokenizing(lm, corpus, corpus_output):
    lm(corpus)
    before = part_stamps(corpus_output)
    assert "changed: seq_len; 0 of 8 parts" in lm(corpus, "--seq_len", 32).stdout
    assert "adding .pt files; 0 of 8" in lm(corpus, "--seq-len", 32, "--format", "arrow,pt").stdout
    assert prepkit.load(corpus_output)[0]["input_ids"].shape == (32,)
    lm(corpus, "--seq-len", 16)
    assert not (corpus_output / "train.pt").exists()  # it would be of the old length
    assert part_stamps(corpus_output) == before


def test_a_changed_tokenizer_template_or_option_rebuilds_and_says_why(run, tmp_path):
    import copy

    tokenizer = copy.deepcopy(auto_tokenizer("bert"))
    tokenizer.save_pretrained(tmp_path / "mine")
    data = write_jsonl(tmp_path / "d.jsonl", [{"text": "a", "title": "b"}])
    usual = ("--data", data, "--recipe", "lm", "--tokenizer", tmp_path / "mine")
    run(*usual)
    assert "changed: text_column" in run(*usual, "--text-column", "title", "--dry-run").stdout
    tokenizer.chat_template = "{{ messages }}"
    tokenizer.save_pretrained(tmp_path / "mine")
    assert "changed: the tokenizer or its chat template; 1 of 1" in run(*usual).stdout


def test_input_that_changes_after_planning_is_caught(corpus, save_dir):
    planned = plan_job(Job(data=[str(corpus)], recipe="lm", save_dir=str(save_dir)))
    write_jsonl(corpus / "part-5.jsonl", ["late"])
    (output,) = Monitor(planned.run_here(1, check=False)).status().outputs
    assert "part-5.jsonl changed after the run was planned" in output.error


@pytest.mark.parametrize("name", ["d.jsonl", "d.csv"])
def test_an_edit_that_kept_size_and_time_is_caught_once(lm, corpus_output, tmp_path, name):
    path, flags = tmp_path / name, ("--slice-mb", 0.0001)
    lines = ['{"text": "red"}'] * 20 if name == "d.jsonl" else ["text"] + ["red"] * 99
    path.write_text("\n".join(lines))
    lm(path, *flags)
    assert "1 cached" in lm(path, *flags, "--verify-inputs").stdout
    stat = path.stat()
    path.write_text("\n".join(lines).replace("red", "fog", 1))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert "was edited" in lm(path, *flags).stderr
    assert "1 cached" in lm(path, *flags).stdout
    assert stored(corpus_output)["input_ids"][:2] == gpt2_documents(["fog", "red"])


def test_any_number_of_workers_gives_the_same_bytes(corpus, new_save_dir):
    options = {"recipe": "lm", "models": "t5", "format": "arrow,pt", "slice_mb": 0.001}
    one, three = (
        prepkit.prepare(data=corpus, workers=workers, save_dir=new_save_dir(), **options)[
            "t5/corpus"
        ]
        for workers in (1, 3)
    )
    assert len(output_bytes(one)) > 16
    assert output_bytes(one) == output_bytes(three)


def test_losing_data_needs_overwrite(run, lm, corpus, save_dir, tmp_path):
    mirror = ("--tasks", "sst2", "--data-root", write_glue(tmp_path / "mirror"))
    run(*mirror)
    lm(corpus)
    real = output_bytes(save_dir / "bert/glue_sst2")
    assert "by the first 5 records" in run(*mirror, "--limit", 5, expect=2).stderr
    assert "real data by synthetic rows" in run("--tasks", "sst2", "--synthetic", expect=2).stderr
    assert "by those of" in run(*mirror, "--models", "bert=roberta", expect=2).stderr
    assert "by data without it" in lm(corpus / "part-1.jsonl", expect=2).stderr
    assert output_bytes(save_dir / "bert/glue_sst2") == real
    run(*mirror, "--limit", 5, "--overwrite")
    assert manifest(save_dir / "bert/glue_sst2")["splits"]["train"]["rows"] == 5
    run(*mirror)  # more data may replace less


def test_files_that_prepkit_did_not_write_are_not_replaced(lm, corpus, corpus_output):
    corpus_output.mkdir(parents=True)
    (corpus_output / "train.pt").write_text("mine")
    assert "files that prepkit did not write" in lm(corpus, expect=2).stderr
    assert (corpus_output / "train.pt").read_text() == "mine"


def test_a_users_map_never_returns_an_older_versions_rows(lm, corpus, corpus_output):
    from datasets import load_from_disk

    def count():
        rows = load_from_disk(corpus_output)["train"]
        return len(rows.map(lambda row: {"length": len(row["input_ids"])}))

    lm(corpus)
    assert count() == 160
    shutil.copy(corpus / "part-1.jsonl", corpus / "part-9.jsonl")
    lm(corpus)
    assert count() == 180
