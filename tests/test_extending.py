"""A copy of prepkit gains a stage, a recipe and steps, each by one module and one line."""

import ast
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from support import (
    PREPKIT,
    ROOT,
    command,
    gpt2_documents,
    manifest,
    prose,
    stored,
    wait_until,
    write_jsonl,
)
from support.cluster import job_ids

from prepkit.steps import STEPS

# Each has its package, its module, the entry that it goes before, and its own.
ADDED = [
    ("stages", "toy_stage", '"verify:Verify",', '"toy_stage:Tally",'),
    ("recipes", "toy_recipe", '"lm:LanguageModel",', '"toy_recipe:Length",'),
    ("steps", "toy_steps", '"holdout:Holdout",', '"toy_steps:Split",'),
    ("steps", "toy_steps", '"where:Where",', '"toy_steps:Letters",'),
    ("steps", "toy_steps", '"sample:FractionSample",', '"toy_steps:Longest",'),
]
TEXTS = prose(7)


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    copy = shutil.copytree(ROOT / "prepkit", tmp_path_factory.mktemp("copy") / "prepkit")
    for package, module, before, entry in ADDED:
        shutil.copy(ROOT / f"tests/support/{module}.py", copy / package)
        listing = copy / package / "__init__.py"
        listing.write_text(listing.read_text().replace(before, f"{entry} {before}"))
    return copy.parent


@pytest.fixture
def toy(extended, save_dir, monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(extended))
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "d.jsonl", TEXTS)

    def call(*words):
        result = command(*words)
        assert result.returncode == 0, result
        return result

    return call


@pytest.fixture
def job(save_dir):
    return "--data", "d.jsonl", "--recipe", "lm", "--models", "gpt2", "--save-dir", save_dir


def status(save_dir):
    return json.loads(command("status", "--json", "--save-dir", save_dir).stdout)


def assert_tallied(save_dir):
    (tally,) = save_dir.glob("*.tally")
    assert int(tally.read_text()) == sum(map(len, gpt2_documents(TEXTS)))
    found = status(save_dir)
    assert found["state"] == "done"
    assert {"name": "tally", "items": 1, "done": 1} in found["stages"]


def test_a_new_stage_runs_here_and_survives_kill_9(toy, job, save_dir, tmp_path):
    env = os.environ | {"TOY_HOLD": str(tmp_path / "held")}
    process = subprocess.Popen([*PREPKIT, "run", *job], env=env, start_new_session=True)
    wait_until((tmp_path / "held").exists)
    assert "seal 1/1, tally 0/1" in toy("status", "--save-dir", save_dir).stdout
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    assert status(save_dir)["outputs"][0]["error"] == "Its tally stage did not finish."
    toy("run", *job)
    assert_tallied(save_dir)


@pytest.mark.slow
@pytest.mark.slurm
def test_a_new_stage_runs_under_submitit(toy, job, save_dir):
    queued = toy("submit", *job, "--wait")
    assert list(job_ids(queued)) == ["tokenize", "seal", "tally", "check"]
    assert_tallied(save_dir)


@pytest.mark.slurm
def test_a_new_stage_runs_under_plain_sbatch(toy, job, save_dir, sbatch):
    Path("job.sh").write_text(toy("sbatch", *job).stdout)
    assert sbatch("job.sh") == 0
    assert_tallied(save_dir)
    next(save_dir.glob("*.tally")).unlink()
    Path("tally.sh").write_text(toy("sbatch", "--template", "tally").stdout)
    assert sbatch("--array=0", "tally.sh", save_dir / ".prepkit/runs/run-1") == 0
    assert_tallied(save_dir)


@pytest.mark.parametrize(
    "how", [["run"], pytest.param(["submit", "--wait"], marks=pytest.mark.slurm)]
)
def test_new_steps_get_their_flags_stages_and_reasons(toy, job, save_dir, tmp_path, how):
    lengths = [(1, 30, 9), (31, 30, 12), (50, 20, 8)]
    pages = [{"text": "|".join("x" * length for length in page)} for page in lengths]
    write_jsonl(tmp_path / "d.jsonl", pages)
    Path("job.toml").write_text('split_at = "|"\nslice_mb = 0.00006')
    flags = ("--min-letters", 5, "--where", "letters != 50", "--dedup", "exact", "--longest", 3)
    toy(*how, "job.toml", *job, *flags)
    output = save_dir / "gpt2/d"
    assert stored(output)["input_ids"] == gpt2_documents("x" * n for n in (30, 31, 20))
    train = manifest(output)["splits"]["train"]
    assert len(train["parts"]) > 1
    assert train["dropped"] == {"few_letters": 1, "where": 1, "duplicate": 1, "not_longest": 3}
    assert "others are longer" in toy("dropped", output).stdout


def test_no_planner_stage_or_launcher_names_a_step():
    modules = {kind.__module__ for kind in STEPS}
    tags = {kind.tag() for kind in STEPS} - {"score"}  # which is a kind of label too
    for folder in ("plan", "stages", "launch"):
        for path in (ROOT / "prepkit" / folder).rglob("*.py"):
            nodes = list(ast.walk(ast.parse(path.read_text())))
            assert not modules & {n.module for n in nodes if isinstance(n, ast.ImportFrom)}, path
            assert not tags & {n.value for n in nodes if isinstance(n, ast.Constant)}, path


def test_a_new_recipe_gets_its_flag_key_preview_export_and_check(toy, save_dir):
    what = ("--data", "d.jsonl", "--recipe", "length", "--models", "gpt2", "--save-dir", save_dir)
    shown = toy("preview", *what, "--letters-a-unit", 2, "--rows", 1).stdout
    assert f"⟦{len(TEXTS[0]) / 2:g}⟧" in shown
    Path("job.toml").write_text('letters_a_unit = 4\nformat = "pt"')
    assert "units float32[7]" in toy("run", "job.toml", *what, "--test").stdout
    output, expected = save_dir / "gpt2/d", [len(text) / 4 for text in TEXTS]
    toy("export", output, "--format", "parquet", "--to", "d.parquet")
    assert pq.read_table("d.parquet")["units"].to_pylist() == expected
    assert torch.load(output / "train.pt")["units"].tolist() == expected
