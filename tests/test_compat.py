"""The functions of the script that prepkit replaces."""

import random

import numpy as np
import pytest
import torch
from support import auto_tokenizer, manifest, prose
from support.mirrors import write_glue, write_split

import prepkit

pytestmark = pytest.mark.filterwarnings("error::prepkit.SyntheticDataWarning")


@pytest.fixture(autouse=True)
def mirror(tmp_path, monkeypatch):
    root = write_glue(tmp_path / "mirror", "mrpc", ("sentence1", "sentence2"))
    name = "ptb-text-only/ptb_text_only/penn_treebank/train-00000-of-00001.parquet"
    write_split(root, name, [{"sentence": text} for text in prose(9)])
    monkeypatch.setenv("PREPKIT_DATA_ROOT", str(root))
    monkeypatch.chdir(tmp_path)
    return root


def test_glue_rows_are_the_tokenizers_padded_ones(save_dir):
    splits = prepkit.prepare_glue_dataset("mrpc", max_seq_len=32, save_dir=save_dir)
    options = {
        "padding": "max_length",
        "truncation": True,
        "max_length": 32,
        "return_tensors": "pt",
    }
    expected = {
        **auto_tokenizer("bert")(prose(20), prose(20), **options),
        "labels": torch.arange(20) % 2,
    }
    batches = prepkit.create_benchmark_dataloader(splits["train"], 20, num_workers=1, device="cpu")
    assert isinstance(batches, torch.utils.data.DataLoader)
    torch.testing.assert_close(next(iter(batches)), expected)
    torch.testing.assert_close(
        torch.load(save_dir / "glue_mrpc/train.pt", weights_only=True), expected
    )
    assert splits["test"][0]["labels"] == -100


def test_lm_with_nowhere_to_save(tmp_path):
    rows = prepkit.prepare_lm_dataset("ptb", "gpt2", max_seq_len=50)["train"]
    assert {name: t.shape for name, t in rows[-1].items()} == dict.fromkeys(
        ("input_ids", "attention_mask", "labels"), (50,)
    )
    assert [path.name for path in tmp_path.iterdir()] == ["mirror"]


def test_the_fallback_is_loud_and_only_for_an_unreachable_source(save_dir, mirror):
    with pytest.warns(prepkit.SyntheticDataWarning, match="SYNTHETIC"):
        everything = prepkit.prepare_all_benchmarks(
            save_dir, max_seq_len=16, use_synthetic_fallback=True
        )
    assert len(everything) == 13
    assert {name for name in everything if not manifest(save_dir / name)["synthetic"]} == {
        "glue_mrpc",
        "lm_ptb",
    }
    for prepare in (
        lambda: prepkit.prepare_glue_dataset("rte"),
        lambda: prepkit.prepare_lm_dataset("wikitext2"),
        lambda: prepkit.prepare_all_benchmarks(save_dir),
    ):
        with pytest.raises(prepkit.InputError, match="use_synthetic_fallback=True"):
            prepare()
    with pytest.raises(prepkit.InputError, match="Did you mean 'mrpc'"):
        prepkit.prepare_glue_dataset("mrcp")
    (mirror / "nyu-mll/glue/mrpc/train-00000-of-00001.parquet").write_text("damaged")
    with pytest.raises(prepkit.InputError, match="is damaged"):
        prepkit.prepare_glue_dataset("mrpc", save_dir=save_dir)


def test_the_benchmark_loader_draws_new_masks_in_each_epoch(build):
    rows = prepkit.load(build("mlm", prose(30), "bert").path)
    batches = prepkit.create_benchmark_dataloader(rows, batch_size=2, shuffle=False, num_workers=0)
    first, second = (next(iter(batches))["labels"] for _ in range(2))
    assert not torch.equal(first, second)


def test_synthetic_dataset_is_seeded_and_leaves_the_global_generators_alone():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    rows, again = (prepkit.SyntheticDataset("mnli", 200, 12, 50, 3, seed=1) for _ in range(2))
    assert states() == before
    batch = next(iter(prepkit.create_benchmark_dataloader(rows, 200)))
    assert batch["input_ids"].shape == (200, 12)
    assert batch["input_ids"].max() == 49
    assert set(batch["labels"].tolist()) == {0, 1, 2}
    torch.testing.assert_close(rows[7], again[7])
    assert not torch.equal(
        rows[7]["input_ids"], prepkit.SyntheticDataset("mnli", 200, 12, 50)[7]["input_ids"]
    )
    assert prepkit.SyntheticDataset("stsb")[0]["labels"].is_floating_point()
    assert prepkit.SyntheticDataset("wikitext2")[0]["labels"].shape == (64,)
