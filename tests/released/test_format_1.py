"""What the first release stored must open in every later one.

`format_1/` is its `make demo`, at a row length of 24. Never write it again.
"""

import json
import shutil

import pytest
import torch
from support import ROOT, auto_tokenizer, manifest, stored

import prepkit

FIXTURE = ROOT / "tests/released/format_1"
OUTPUTS = [f"{model}/{task}" for model in ("bert", "gpt2") for task in ("logbook", "reviews")]


@pytest.mark.parametrize("name", OUTPUTS)
def test_an_output_gives_the_rows_that_it_gave(name, cli):
    output = FIXTURE / name
    for split, info in manifest(output)["splits"].items():
        rows, saved = prepkit.load(output, split), torch.load(output / f"{split}.pt")
        (batch,) = prepkit.loader(rows, len(rows), shuffle=False)
        width = batch["input_ids"].shape[1]
        torch.testing.assert_close(
            batch, {n: t[:, :width] if t.ndim > 1 else t for n, t in saved.items()}
        )
        assert sum(map(len, stored(output, split)["input_ids"])) == info["tokens"]
    assert cli("check", output).returncode == cli("inspect", output).returncode == 0


def test_a_seed_gives_the_order_that_it_gave():
    (batch,) = prepkit.loader(prepkit.load(FIXTURE / "bert/reviews"), 99, seed=7, indices=True)
    assert batch["row"].tolist() == [8, 2, 4, 3, 15, 7, 1, 12, 6, 5, 11, 14, 10, 0, 13, 9]


def test_its_documents_can_be_packed():
    table = prepkit.load(FIXTURE / "gpt2/logbook", seq_len=512, pack="greedy").to_hf()
    assert auto_tokenizer("gpt2").decode(table[0]["input_ids"]).startswith("The wind")


def test_its_run_record_opens(cli):
    status = json.loads(cli("status", "--json", "--save-dir", FIXTURE).stdout)
    assert status["state"] == "done"
    assert [f"{o['model']}/{o['task']}" for o in status["outputs"]] == OUTPUTS
    assert "The loader check passed" in status["check"]
    assert "4/4" in cli("runs", "--save-dir", FIXTURE).stdout
    assert "Built gpt2/logbook" in cli("logs", "--save-dir", FIXTURE).stdout


def test_a_newer_format_is_refused(cli, tmp_path):
    copy = shutil.copytree(FIXTURE, tmp_path / "newer")
    for path in (*copy.rglob("manifest.json"), *copy.glob(".prepkit/runs/*/*.json")):
        path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 99'))
    for command in (("inspect", copy / "bert/reviews"), ("status", "--save-dir", copy)):
        result = cli(*command)
        assert (result.returncode, "format version 99" in result.stderr) == (2, True)
        assert "Upgrade prepkit" in result.stderr
