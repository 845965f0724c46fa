"""A tokenizer is staged once for a user."""

import json

import pytest
from support import TOKENIZERS, command, prose, write_jsonl
from support.kinds import saved_kind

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
    assert len(list((tmp_path / "cache/tokenizers").iterdir())) == 1
    next((tmp_path / "cache").rglob("engine.json")).write_text("{")
    assert stage("b")[1]
    monkeypatch.setattr(staging, "hub_commit", lambda *_: "a newer one")
    assert stage("c")[1]
    assert not stage("a")[1]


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
