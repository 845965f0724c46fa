"""What release 0.2.0 stored must open in every later one. Never write `0.2/` again."""

import json
import shutil
from functools import partial
from itertools import islice

import pytest
from support import ROOT, manifest, stored
from support.second_release import PLACE, all_rows, as_lists, mixture

import prepkit
from prepkit.loading import packed_rows

FIXTURE = ROOT / "tests/released/0.2"
OUTPUTS = FIXTURE / "outputs"
RECORD = json.loads((FIXTURE / "record.json").read_bytes())


@pytest.mark.parametrize("name", RECORD["rows"])
def test_an_output_gives_the_rows_that_it_gave(name, cli):
    output = OUTPUTS / name
    assert all_rows(output) == RECORD["rows"][name]
    assert len(stored(output)["input_ids"]) == manifest(output)["splits"]["train"]["rows"]
    assert cli("check", output).returncode == cli("inspect", output).returncode == 0


def test_an_earlier_version_opens():
    rows = all_rows(OUTPUTS / "gpt2/curated", version=RECORD["earlier_version"])
    assert rows == RECORD["earlier_rows"] != RECORD["rows"]["gpt2/curated"]


def test_a_stored_packing_is_read_and_not_made_again(monkeypatch):
    monkeypatch.setattr(packed_rows, "STORED_FROM", 0)
    monkeypatch.setattr(packed_rows, "PACKERS", {})
    assert all_rows(OUTPUTS / "gpt2/curated", seq_len=256, pack="best_fit") == RECORD["packed_rows"]


def test_a_changed_run_goes_on_with_the_batches_that_it_would_have_had():
    batches = mixture(OUTPUTS, {"curated": 1, "logbook": 2})
    batches.load_state_dict(RECORD["changed_state"])
    assert as_lists(islice(batches, 12)) == RECORD["changed_batches"]


def test_a_state_from_before_a_source_grew_is_taken():
    batches = mixture(OUTPUTS, {"curated": 1, "logbook": 2})
    batches.load_state_dict(RECORD["state"], allow_changes=True)
    assert batches.state_dict()["step"] == 3
    assert len(next(iter(batches))["row"]) == 3


def test_its_dropped_records_are_listed(cli):
    listed = cli("dropped", OUTPUTS / "gpt2/curated", "--json").stdout.splitlines()
    reasons = sorted(json.loads(line)["reason"] for line in listed)
    dropped = manifest(OUTPUTS / "gpt2/curated")["splits"]["train"]["dropped"]
    assert reasons == sorted(reason for reason, count in dropped.items() for _ in range(count))


def test_its_run_record_opens(cli):
    status = json.loads(cli("status", "--json", "--save-dir", OUTPUTS).stdout)
    assert status["state"] == "done"
    assert {f"{o['model']}/{o['task']}" for o in status["outputs"]} == set(RECORD["rows"])
    assert "8/8" in cli("runs", "--save-dir", OUTPUTS).stdout
    assert "Built gpt2/logbook" in cli("logs", "--save-dir", OUTPUTS).stdout


@pytest.fixture
def run_again(run, save_dir):
    """Its command for the output `drawn`, on the same file, beside a copy of that output."""
    shutil.copytree(OUTPUTS / "gpt2/drawn", save_dir / "gpt2/drawn")
    data = PLACE / "sample/logbook.jsonl"
    if not data.exists():
        data.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / "jobs/sample/logbook.jsonl", data)
    usual = ("--data", data, "--recipe", "lm", "--name", "drawn", "--models", "gpt2")
    return partial(run, *usual, "--seq-len", 96, "--validation-fraction", 0.3)


def test_its_validation_split_is_drawn_again_only_when_asked(run_again, save_dir):
    assert "--overwrite" in run_again(expect=2).stderr
    assert all_rows(save_dir / "gpt2/drawn") == RECORD["rows"]["gpt2/drawn"]


def test_its_parts_are_built_again_once_and_the_run_says_why(run_again, save_dir):
    version = manifest(save_dir / "gpt2/drawn")["fingerprint"]
    assert "its rows may be wrong (see CHANGELOG.md); 2 of 2" in run_again("--overwrite").stdout
    assert "1 cached" in run_again().stdout
    assert all_rows(save_dir / "gpt2/drawn", version=version) == RECORD["rows"]["gpt2/drawn"]


def test_its_job_file_runs(tmp_path, save_dir):
    shutil.copytree(ROOT / "jobs/sample", tmp_path / "sample")
    shutil.copytree(ROOT / "jobs/sample/crawl", tmp_path / "logbook")
    (tmp_path / "pairs.jsonl").write_text('{"prompt": "A", "chosen": " b", "rejected": " c"}\n')
    outputs = prepkit.prepare(shutil.copy(FIXTURE / "job.toml", tmp_path), save_dir=save_dir)
    assert outputs.keys() == RECORD["rows"].keys()
    for name in ("gpt2/curated", "gpt2/ner", "gpt2/embed", "gpt2/topics"):
        assert all_rows(outputs[name]) == RECORD["rows"][name]
