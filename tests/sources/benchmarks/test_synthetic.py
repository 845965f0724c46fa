import json

import pytest
import torch
from support import EVERYTHING, command, manifest, output_bytes
from support.servers import Hub, serve

import prepkit

MODELS = ["bert", "gpt2", "llama", *["distilbert", "roberta", "t5"] * EVERYTHING]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("synthetic")
    with serve(Hub, root=root) as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(root / "home")}
        flags = (
            "--all",
            "--models",
            ",".join(MODELS),
            "--synthetic",
            "--limit",
            30,
            "--save-dir",
            root,
        )
        result = command("run", *flags, env=env)
    assert (result.returncode, hub.requests) == (0, [])
    return root


def test_every_task_and_alias_with_no_network(made):
    outputs = [path.parent for path in made.glob("*/*/manifest.json")]
    assert len(outputs) == 17 * len(MODELS)
    for output in outputs:
        described = manifest(output)
        assert described["synthetic"]
        for split in described["splits"]:
            ids = torch.load(output / f"{split}.pt", weights_only=True)["input_ids"]
            assert 0 <= ids.min() < ids.max() < described["tokenizer"]["vocab_size"]


def test_columns_and_label_ranges_are_the_tasks_own(made):
    def saved(name):
        return torch.load(made / f"bert/{name}.pt", weights_only=True)

    assert set(saved("glue_mnli/validation_mismatched")["labels"].tolist()) == {0, 1, 2}
    assert saved("glue_mnli/train")["token_type_ids"].max() == 1
    assert "labels" not in saved("glue_mnli/test_matched")
    assert 4 < saved("glue_stsb/train")["labels"].max() <= 5
    assert saved("qa_mmlu/test")["input_ids"].shape == (30, 4, 512)
    assert saved("qa_squad_v2/train")["end_positions"].max() > 0


def test_it_is_marked_in_status_and_on_load(made, cli):
    assert "done*" in cli("status", "--save-dir", made).stdout
    assert all(
        o["synthetic"]
        for o in json.loads(cli("status", "--save-dir", made, "--json").stdout)["outputs"]
    )
    with pytest.warns(prepkit.SyntheticDataWarning):
        assert prepkit.load(made / "gpt2/lm_c4").synthetic


def test_it_is_deterministic(made, run, save_dir):
    run("--tasks", "squad_v2", "--models", "llama", "--synthetic", "--limit", 30)
    assert output_bytes(save_dir / "llama/qa_squad_v2") == output_bytes(made / "llama/qa_squad_v2")


def test_the_default_choice(run, save_dir):
    run("--synthetic")
    names = {str(path.parent.relative_to(save_dir)) for path in save_dir.glob("*/*/manifest.json")}
    assert names == {"bert/glue_sst2", "bert/glue_mrpc", "bert/glue_qnli"}
