"""A tokenizer is staged once for a user."""

import json
import signal
import subprocess

import pytest
from support import TOKENIZERS, command, prose, write_jsonl
from support.kinds import saved_kind

from prepkit.job.options import Job
from prepkit.launch import start
from prepkit.store.paths import SaveDir
from prepkit.tokenize import staging
from prepkit.tokenize.aliases import parse_model


@pytest.fixture
def stage(tmp_path, caplog):
    """Into a new save folder. It also says whether that needed AutoTokenizer."""

    def call(name):
        caplog.clear()
        with caplog.at_level("INFO", "prepkit"):
            found = staging.stage_tokenizers([parse_model("gpt2")], SaveDir(tmp_path / name), None)
        return found[TOKENIZERS["gpt2"]], "Staging" in caplog.text

    return call


def test_a_second_save_folder_gets_a_copy_even_with_no_network(stage, tmp_path, closed_port):
    first, _ = stage("a")
    second, was_staged = stage("b")
    assert (second.info, was_staged) == (first.info, False)
    assert second.folder.startswith(str(tmp_path / "b"))
    flags = ("--data", write_jsonl(tmp_path / "d.jsonl", prose(3)), "--recipe", "lm")
    flags += ("--models", "gpt2", "--save-dir", tmp_path / "c")
    result = command("preview", *flags, env={"HF_ENDPOINT": closed_port})
    assert "fastokens, as it takes ByteLevel, BPE" in result.stdout, result


@pytest.mark.slow
def test_a_newer_commit_or_a_damaged_copy_is_staged_again(stage, tmp_path, monkeypatch):
    monkeypatch.setenv("PREPKIT_CACHE", str(tmp_path / "cache"))
    stage("a")
    assert len(list((tmp_path / "cache/tokenizers").glob("*/staged.json"))) == 1
    next((tmp_path / "cache").rglob("backend.json")).write_text("{")
    assert stage("b")[1]
    monkeypatch.setattr(staging, "hub_commit", lambda *_: "a newer one")
    assert stage("c")[1]
    assert not stage("a")[1]


@pytest.fixture
def planned_tokenizer(tmp_path):
    """Plans a job of some records in one save folder. Gives its tokenizer and its first part."""

    def plan(records):
        data = tmp_path / f"{records}.jsonl"
        if not data.exists():
            write_jsonl(data, prose(records))
        job = Job(data=[str(data)], recipe="lm", models=["gpt2"], save_dir=str(tmp_path / "save"))
        draft = start.plan_job(job).draft
        assert draft.stored_plan.tokenizers == draft.plan.tokenizers
        (staged,) = draft.plan.tokenizers.values()
        return staged, draft.plan.outputs[0].parts[0].name

    return plan


def test_an_engine_is_tried_only_for_a_job_with_enough_text(planned_tokenizer, tmp_path):
    small, part = planned_tokenizer(5)
    assert small.engine is None
    assert not list((tmp_path / "save").rglob("engine.json"))

    large, _ = planned_tokenizer(500)
    assert (large.engine, large.is_whole()) == ("fastokens", True)
    assert (large.info, large.cuts) == (small.info, small.cuts)
    assert small.cuts
    assert planned_tokenizer(5) == (small, part)


def ending_with(status):
    return lambda *_, **__: subprocess.CompletedProcess([], status, b"")


def test_an_engine_that_crashes_is_not_used_and_gets_another_trial(stage, tmp_path, monkeypatch):
    save_dir = SaveDir(tmp_path / "save")
    untried = staging.stage_tokenizers([parse_model("gpt2")], save_dir, None, tries_engines=False)
    with monkeypatch.context() as patch:
        patch.setenv("PREPKIT_CACHE", str(tmp_path / "empty"))
        patch.setattr(staging, "_run_module", ending_with(-signal.SIGSEGV))
        (crashed,) = staging.with_engines(untried, save_dir).values()
    assert (crashed.engine, crashed.why_engine) == (None, "its engine crashed in the trial")
    assert stage("save")[0].engine == "fastokens"


def test_a_damaged_engine_file_is_replaced(stage):
    path = stage("a")[0].file("engine.json")
    content = path.read_bytes()
    path.write_bytes(content[:100])
    assert stage("a")[0].file("engine.json").read_bytes() == content


def test_a_home_that_cannot_be_written_costs_only_time(stage, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PREPKIT_CACHE", str(tmp_path / "file/cache"))
    assert stage("a")[0].engine == "fastokens"


@pytest.mark.slow
def test_a_mistral_tokenizer_gets_the_pattern_that_its_model_was_trained_with(build, tmp_path):
    from transformers import AutoTokenizer

    folder = saved_kind("llama3-kind", tmp_path)
    # transformers suspects only a vocabulary as large as Mistral's.
    content = json.loads((tmp_path / "tokenizer.json").read_bytes())
    content["model"]["vocab"] |= {f"unused{n}": n for n in range(50257, 100_300)}
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    (tmp_path / "config.json").write_text('{"model_type":"mistral","transformers_version":"4.50"}')
    texts = ["'The' keeper's 1907 lampRoom", *prose(5)]
    true_ids = AutoTokenizer.from_pretrained(folder, fix_mistral_regex=True)(texts).input_ids
    assert true_ids != AutoTokenizer.from_pretrained(folder)(texts).input_ids
    assert [ids[:-1] for ids in build("lm", texts, folder).columns["input_ids"]] == true_ids
