"""Views, the loader, the check, and the hand-off to other libraries."""

import json
import pickle
import shutil
import subprocess
import sys
from itertools import chain

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import auto_tokenizer, gpt2_documents, output_bytes, prose, stored, write_jsonl
from support.marks import slow

import prepkit
from prepkit.kernels import columns
from prepkit.loading.order import permute
from prepkit.loading.stored import StoredSplit
from prepkit.store.manifest import PartInfo, read_manifest
from prepkit.store.paths import OutputDir

TEXTS = prose(101)


@pytest.fixture(scope="module")
def outputs(new_save_dir, tmp_path_factory):
    rows = [{"text": text, "label": index % 3} for index, text in enumerate(TEXTS)]
    data = write_jsonl(tmp_path_factory.mktemp("data") / "d.jsonl", rows)
    datasets = [{"data": data, "recipe": recipe, "name": recipe} for recipe in ("lm", "classify")]
    options = {"models": "bert,gpt2", "format": "arrow,pt", "slice_mb": 0.002}
    return prepkit.prepare(datasets=datasets, save_dir=new_save_dir(), **options)


@settings(max_examples=25)
@given(seq_len=st.integers(2, 5000))
def test_blocks_hold_every_token_once_across_parts(outputs, seq_len):
    rows = prepkit.load(outputs["gpt2/lm"], seq_len=seq_len)
    tokens = [token for document in gpt2_documents(TEXTS) for token in document]
    labels = torch.cat([batch["labels"] for batch in prepkit.loader(rows, 7, shuffle=False)])
    assert labels.flatten().tolist() == tokens + [-100] * (-len(tokens) % seq_len)
    blocks = [tokens[at : at + seq_len] for at in range(0, len(tokens), seq_len)]
    assert rows.to_hf().to_dict() == {"input_ids": blocks, "labels": blocks}


def test_batches_are_padded_as_the_tokenizer_pads(outputs):
    rows = prepkit.load(outputs["bert/classify"])
    expected = dict(auto_tokenizer("bert")(TEXTS[:8], padding=True, return_tensors="pt"))
    expected["labels"] = torch.arange(8) % 3
    copy = pickle.loads(pickle.dumps(rows))
    loaders = [
        torch.utils.data.DataLoader(r, 8, collate_fn=rows.collate) for r in (copy, rows.to_hf())
    ]
    for batches in (prepkit.loader(rows, 8, shuffle=False), *loaders):
        torch.testing.assert_close(next(iter(batches)), expected)


def test_each_pass_is_a_new_order_of_every_row(outputs):
    def orders(seed):
        batches = prepkit.loader(prepkit.load(outputs["bert/classify"]), 16, seed=seed)
        return [[int(n) for batch in batches for n in batch["input_ids"][:, 2]] for _ in range(2)]

    first, second = orders(0)
    assert len(set(first)) == 101
    assert first != second
    assert sorted(first) == sorted(second)
    assert orders(0) == [first, second] != orders(1)


@given(size=st.integers(1, 3000), seed=st.integers(0, 2**40), epoch=st.integers(0, 9))
def test_the_shuffle_is_a_permutation(size, seed, epoch):
    assert sorted(permute(np.arange(size), size, seed, epoch).tolist()) == list(range(size))


def test_what_cannot_be_loaded_says_why(outputs, tmp_path):
    output = outputs["bert/classify"]
    for arguments, message in [
        ((output, "trian"), "Did you mean 'train'"),
        ((output, "train", 16), "loading never cuts"),
        ((output.parent,), "Name one output"),
        ((tmp_path,), "not a sealed output"),
    ]:
        with pytest.raises(prepkit.InputError, match=message):
            prepkit.load(*arguments)
    (tmp_path / "manifest.json").write_text('{"format_version": 2}')
    with pytest.raises(prepkit.InputError, match="Upgrade prepkit"):
        prepkit.load(tmp_path)


def test_a_moved_output_opens_without_prepkit(outputs, tmp_path):
    moved = shutil.copytree(outputs["bert/classify"], tmp_path / "moved", symlinks=True)
    assert not any(path.is_symlink() for path in moved.rglob("*"))
    script = """
import json, sys
sys.modules["prepkit"] = None
import datasets, torch
rows = datasets.load_from_disk("moved")["train"]
saved = torch.load("moved/train.pt", weights_only=True)
assert all(sys.argv[1] in file["filename"] for file in rows.cache_files)
print(json.dumps([rows[100]["input_ids"], rows.features["labels"].names, saved["input_ids"].shape]))
"""
    shown = subprocess.check_output([sys.executable, "-c", script, str(moved)], cwd=tmp_path)
    assert json.loads(shown) == [
        auto_tokenizer("bert")(TEXTS[100]).input_ids,
        ["0", "1", "2"],
        [101, 512],
    ]


def test_offsets_are_64_bit(outputs):
    from msgspec.structs import replace

    assert columns.offsets_of(np.full(3, 2**30, np.int32)).tolist() == [0, 2**30, 2**31, 3 * 2**30]
    output = OutputDir(outputs["gpt2/lm"])
    info = read_manifest(output).splits["train"]
    giants = [PartInfo("0" * 64, 0, "0" * 64, [(1, 2**30)])] * 3  # index only: never read
    split = StoredSplit(output, "train", replace(info, parts=giants + info.parts))
    assert split.tokens(3 * 2**30, 3 * 2**30 + 2)[0].tolist() == gpt2_documents(TEXTS)[0][:2]


def test_an_id_of_70000_gets_a_wide_dtype(run, save_dir, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.WordLevel({f"w{n}": n for n in range(70_001)}, unk_token="w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="w69999").save_pretrained(
        tmp_path / "wide"
    )
    data = write_jsonl(tmp_path / "d.jsonl", ["w70000 w5"])
    run("--data", data, "--recipe", "lm", "--tokenizer", tmp_path / "wide")
    assert stored(save_dir / "wide/d")["input_ids"] == [[70_000, 5, 69_999]]


def test_check_prints_shapes_and_says_when_the_gpu_was_not_checked(outputs, cli):
    result = cli(
        "check", outputs["bert/classify"], outputs["gpt2/lm"], "--device", "cpu", "--batch_size", 4
    )
    assert result.returncode == 0
    for expected in (
        "train (arrow): 101 rows",
        "train (pt)",
        "int64[4, 128]",
        "tokens/s",
        "GPU not checked: ",
    ):
        assert expected in result.stdout


def test_asking_for_a_gpu_that_is_not_there_fails(outputs, cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = cli("check", outputs["gpt2/lm"], "--device", "cuda")
    assert (result.returncode, "GPU not checked" in result.stderr) == (1, True)


@pytest.mark.parametrize("victim", ["train/*/data.arrow", "train.pt"])
@pytest.mark.parametrize("damage", ["flipped", slow("cut")])
def test_check_finds_damage_and_the_next_run_mends_only_that(
    lm, cli, corpus_output, tmp_path, victim, damage
):
    flags = (write_jsonl(tmp_path / "d.jsonl", TEXTS), "--slice-mb", 0.004, "--format", "arrow,pt")
    lm(*flags)
    clean, path = output_bytes(corpus_output), min(corpus_output.glob(victim))
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data if damage == "flipped" else data[:-8])
    result = cli("check", corpus_output)
    assert (result.returncode, str(path) in result.stderr) == (1, True)
    assert f"; {int(victim != 'train.pt')} of 4 parts to build" in lm(*flags).stdout
    assert output_bytes(corpus_output) == clean
    assert cli("check", corpus_output).returncode == 0


@pytest.mark.cuda
def test_batches_reach_the_gpu(outputs, cli):
    rows = prepkit.load(outputs["bert/classify"])
    for on_gpu, on_cpu in zip(
        prepkit.loader(rows, device="cuda"), prepkit.loader(rows), strict=True
    ):
        assert all(on_gpu[n].is_cuda and torch.equal(on_gpu[n].cpu(), on_cpu[n]) for n in on_cpu)
    assert "Checked on the GPU" in cli("check", outputs["bert/classify"], "--device", "cuda").stdout


@given(st.data())
def test_any_runs_of_tokens_are_gathered_across_parts(outputs, data):
    output, tokens = OutputDir(outputs["gpt2/lm"]), list(chain(*gpt2_documents(TEXTS)))
    split = StoredSplit(output, "train", read_manifest(output).splits["train"])
    place = st.integers(0, len(tokens))
    runs = data.draw(st.lists(st.tuples(place, place).map(sorted), min_size=1, max_size=3))
    expected = [token for start, stop in runs for token in tokens[start:stop]]
    assert split.gather(*np.array(runs).T).tolist() == expected
