"""Packing drops nothing, and a model cannot tell a packed document from a lone one."""

import shutil
from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from support import prose, stored, write_jsonl
from support.flash import use_flash_attention
from support.tiny import saved_model, tiny_model

import prepkit
from prepkit.loading import packing


def packed(name, lengths, width):
    return np.concatenate(list(packing.PACKERS[name](lambda: np.array_split(lengths, 3), width)))


def by_the_book(lengths, width, choose):
    """Each item's row, and the rows' free places, trying every row for every item."""
    frees, rows = [], []
    for length in lengths:
        fitting = [row for row, free in enumerate(frees) if free >= length]
        rows.append(choose(fitting, frees) if fitting else len(frees))
        frees += [width] * (not fitting)
        frees[rows[-1]] -= length
    return rows, frees


def tightest(fitting, frees):
    return min(fitting, key=frees.__getitem__)


@given(data=st.data(), width=st.integers(1, 40))
def test_each_packer_is_its_textbook_algorithm(data, width):
    lengths = np.array(data.draw(st.lists(st.integers(1, width), max_size=80)), np.int32)
    rows = {name: packed(name, lengths, width) for name in packing.PACKERS}
    frees = {name: width - np.bincount(rows[name], lengths) for name in rows}
    assert all((free >= 0).all() and (free < width).all() for free in frees.values())
    assert rows["first_fit"].tolist() == by_the_book(lengths, width, lambda rows, _: rows[0])[0]
    assert rows["pool"].tolist() == by_the_book(lengths, width, tightest)[0]
    assert sorted(frees["best_fit"]) == sorted(
        by_the_book(np.sort(lengths)[::-1], width, tightest)[1]
    )
    opens = np.flatnonzero(np.diff(rows["greedy"]))
    assert set(np.diff(rows["greedy"])) <= {0, 1}
    assert (lengths[opens + 1] > frees["greedy"][:-1]).all()


def test_the_pool_closes_its_fullest_row(monkeypatch):
    monkeypatch.setattr(packing, "POOL_ROWS", 2)
    assert packed("pool", np.array([6, 9, 7, 1]), 10).tolist() == [0, 1, 2, 2]


def documents(batch):
    """The ids and labels of each document in a packed batch."""
    for ids, labels, segments in zip(
        batch["input_ids"], batch["labels"], batch["segment_ids"], strict=True
    ):
        for number in range(1, int(segments.max()) + 1):
            yield (
                tuple(ids[segments == number].tolist()),
                tuple(labels[segments == number].tolist()),
            )


@pytest.mark.parametrize("pack", packing.PACKERS)
@settings(max_examples=6)
@given(seq_len=st.integers(2, 400))
def test_nothing_is_dropped(prepared, pack, seq_len):
    rows = prepkit.load(prepared["prose"], seq_len=seq_len, pack=pack, segment_ids=True)
    (batch,) = prepkit.loader(rows, len(rows), shuffle=False)
    pieces = [
        tuple(ids[at : at + seq_len])
        for ids in stored(prepared["prose"])["input_ids"]
        for at in range(0, len(ids), seq_len)
    ]
    expected, found = [(ids, (-100, *ids[1:])) for ids in pieces], list(documents(batch))
    assert found == expected if pack == "greedy" else Counter(found) == Counter(expected)
    assert (batch["labels"][batch["segment_ids"] == 0] == -100).all()
    starts = batch["segment_ids"].diff(prepend=torch.full((len(rows), 1), -1)) != 0
    assert torch.equal(batch["position_ids"] == 0, starts)
    assert (batch["position_ids"].diff()[~starts[:, 1:]] == 1).all()
    table = rows.to_hf().to_dict()
    assert [n for row in table["seq_lengths"] for n in row] == [len(ids) for ids, _ in found]
    assert [n for row in table["labels"] for n in row] == [n for _, row in found for n in row]


def unpacked_loss(model, batch):
    total = count = 0
    for ids, labels in documents(batch):
        if trained := sum(label != -100 for label in labels):
            loss = model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss
            total, count = total + loss.item() * trained, count + trained
    return total / count


@pytest.mark.quick_one_in(2)
@pytest.mark.parametrize(
    ("kind", "attention"), [*product(["llama", "gpt2"], ["sdpa", "eager"]), ("llama", "flash")]
)
@pytest.mark.parametrize("name", ["prose", "pairs"])
@torch.no_grad()
def test_packed_loss_equals_unpacked_loss(prepared, monkeypatch, name, kind, attention):
    def first_batch(**options):
        rows = prepkit.load(prepared[name], pack="first_fit", **options)
        return next(iter(prepkit.loader(rows, 3, shuffle=False)))

    usual = "eager" if attention == "flash" else attention
    model = tiny_model(kind, tokenizer="gpt2", attention=usual, initializer_range=0.5)
    batch, expected = first_batch(), unpacked_loss(model, first_batch(segment_ids=True))
    if attention == "flash":
        use_flash_attention(model, monkeypatch)
    assert batch["input_ids"].shape == (3, 128)
    assert model(**batch).loss.item() == pytest.approx(expected, abs=1e-5)
    assert model(**first_batch(cu_seq_lens=True)).loss.item() == pytest.approx(expected, abs=1e-5)
    for boundary in ["cu_seq_lens_q"] if attention == "flash" else ["position_ids", "use_cache"]:
        leaky = {name: tensor for name, tensor in batch.items() if name != boundary}
        assert abs(model(**leaky).loss.item() - expected) > 1e-3


def test_a_packed_batch_has_plain_flags_and_lengths_that_data_parallel_can_copy(prepared):
    batch = next(iter(prepkit.loader(prepkit.load(prepared["pairs"], pack="greedy"), 2)))
    assert batch["use_cache"] is False
    assert type(batch["max_length_q"]) is type(batch["max_length_k"]) is int
    assert all(value.ndim for value in batch.values() if isinstance(value, torch.Tensor))


@pytest.mark.parametrize("kind", ["bloom", "mpt", "mamba", "lfm2", "qwen3_5"])
def test_rows_for_a_model_that_would_leak_are_not_packed(prepared, tmp_path, kind):
    output = shutil.copytree(prepared["short"], tmp_path / "output")
    text = (output / "manifest.json").read_text()
    (output / "manifest.json").write_text(text.replace('_type": "gpt2"', f'_type": "{kind}"'))
    with pytest.raises(prepkit.InputError, match=f"for a {kind} model"):
        prepkit.load(output, pack="best_fit")
    assert len(prepkit.load(output, pack="best_fit", model_type="llama"))


def test_cumulative_lengths_are_those_that_transformers_derives(prepared):
    from transformers.modeling_flash_attention_utils import prepare_fa_kwargs_from_position_ids

    rows = prepkit.load(prepared["pairs"], pack="best_fit", cu_seq_lens=True)
    batch = next(iter(prepkit.loader(rows, 3, shuffle=False)))
    lengths, longest = prepare_fa_kwargs_from_position_ids(batch["position_ids"])
    assert batch["input_ids"].shape == (1, 3 * 128)
    torch.testing.assert_close((batch["cu_seq_lens_q"], batch["cu_seq_lens_k"]), tuple(lengths))
    assert (batch["max_length_q"], batch["max_length_k"]) == tuple(longest)
    torch.testing.assert_close(rows.collate([rows[0], rows[1], rows[2]]), batch)


def test_what_cannot_be_packed_says_why(prepared):
    for name, options, message in [
        ("classes", {"pack": "greedy"}, "no label for each token"),
        ("pairs", {"pack": "greedy", "seq_len": 8}, "loading never cuts"),
        ("prose", {"pack": "bestfit"}, "Did you mean 'best_fit'"),
        ("prose", {"segment_ids": True}, "go with pack="),
    ]:
        with pytest.raises(prepkit.InputError, match=message):
            prepkit.load(prepared[name], **options)


def test_check_proves_an_output_on_a_model(prepared, cli, tmp_path):
    model = saved_model(tmp_path / "llama", "llama", tokenizer="gpt2")
    result = cli(
        "check", prepared["prose"], prepared["pairs"], prepared["classes"], "--model", model
    )
    assert result.returncode == 0, result
    for proof, times in [
        ("the vocabulary is the model's own", 3),
        ("the loss is finite", 3),
        ("the end token is trained", 2),
        ("packed loss equals unpacked loss", 2),
    ]:
        assert result.stdout.count(proof) == times


@pytest.mark.parametrize(
    ("kind", "tokenizer", "settings", "message"),
    [
        ("bloom", "gpt2", {}, "leaks across packed documents"),
        ("llama", "roberta", {}, "the same ids stand for other tokens"),
        ("llama", "bert", {}, "ids up to 50,256, and the model has 30,522"),
        ("gpt2", "gpt2", {"n_positions": 64}, "the model has 64 positions"),
        ("llama", "gpt2", {"rms_norm_eps": -1.0}, "is nan"),
    ],
)
def test_check_fails_on_the_wrong_model(
    prepared, cli, tmp_path, kind, tokenizer, settings, message
):
    model = saved_model(tmp_path, kind, tokenizer=tokenizer, **settings)
    result = cli("check", prepared["prose"], "--model", model)
    assert (result.returncode, message in result.stderr) == (1, True), result


@pytest.mark.slow
def test_check_judges_a_tokenizer_by_the_ids_in_use(build, cli, tmp_path):
    folder = saved_model(tmp_path / "model", "llama", tokenizer="gpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<image_soft_token>"])  # as Gemma 3 has, with no embedding
    tokenizer.save_pretrained(folder)
    result = cli("check", build("lm", prose(9), folder).path, "--model", folder)
    assert result.returncode == 0, result


def test_check_proves_a_model_that_is_too_large_to_load(prepared, cli, tmp_path):
    sizes = {"hidden_size": 8192, "num_hidden_layers": 80, "num_attention_heads": 64}
    transformers.LlamaConfig(vocab_size=50257, eos_token_id=50256, **sizes).save_pretrained(
        tmp_path
    )
    result = cli("check", prepared["short"], "--model", tmp_path)
    assert "packed loss equals unpacked loss" in result.stdout and "small copy" in result.stdout


def test_check_packs_rows_that_each_fill_their_length(cli, save_dir, tmp_path):
    data = write_jsonl(tmp_path / "d.jsonl", [{"source": "a b c", "target": "d e"}] * 2)
    options = {"recipe": "seq2seq", "models": "gpt2", "seq_len": 6, "save_dir": save_dir}
    (output,) = prepkit.prepare(data=data, **options).values()
    result = cli("check", output, "--model", saved_model(tmp_path / "model", "gpt2"))
    assert "packed loss equals unpacked loss" in result.stdout
