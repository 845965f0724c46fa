"""What large pre-training runs ask of blocks: shifted labels, positions, order and a new length."""

import json
import pickle
from collections import Counter, defaultdict
from functools import cache
from itertools import chain, groupby, islice, pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import EVERYTHING, gpt2_documents, plain_ids, prose, stored, write_jsonl
from support.tiny import tiny_model

import prepkit
from prepkit.loading import token_runs

END = 50256
NAMES = ("a", "b", "c")


@pytest.fixture(scope="module")
def corpora(build, tmp_path_factory):
    """By name: an output, and two versions of it. No id but the end token comes twice."""
    folder, made = tmp_path_factory.mktemp("corpora"), {}
    for number, name in enumerate(NAMES):
        ids, versions = iter(range(10_000 * number + 1, 50_000)), []
        for shard in range(2):
            lengths = (1 + (n * n + number) % 23 for n in range(9 + 4 * number))
            records = [{"input_ids": [*islice(ids, length), END]} for length in lengths]
            write_jsonl(folder / name / f"{shard}.jsonl", records)
            output = build(
                "pretokenized", folder / name, "gpt2", name=f"{folder.name}-{name}", seq_len=8
            )
            versions.append(output.manifest.fingerprint)
        made[name] = output.path, versions
    return made


def whole(rows):
    (batch,) = prepkit.loader(rows, len(rows), shuffle=False)
    return batch


def tokens_in(batch):
    return [token for token in batch["input_ids"].ravel().tolist() if token != END]


def documents_in(tokens):
    return [tuple(run) for is_end, run in groupby(tokens, END.__eq__) if not is_end]


@pytest.mark.parametrize("shuffle_documents", [False, True])
def test_shifted_labels_are_the_next_tokens_also_across_blocks(corpora, shuffle_documents):
    options = {"numpy": True, "shuffle_documents": shuffle_documents}
    batch = whole(prepkit.load(corpora["b"][0], shift=True, **options))
    is_real = batch["attention_mask"] == 1
    ids = batch["input_ids"][is_real].tolist()
    assert batch["labels"][is_real].tolist() == [*ids[1:], -100]
    assert (batch["labels"][~is_real] == -100).all()
    assert (
        batch["input_ids"] == whole(prepkit.load(corpora["b"][0], **options))["input_ids"]
    ).all()


@pytest.mark.parametrize(("name", "pack"), [("pairs", None), ("pairs", "pool"), ("prose", "pool")])
def test_shifted_rows_give_the_models_own_loss(prepared, name, pack):
    model = tiny_model("gpt2")
    plain, moved = (
        next(iter(prepkit.loader(prepkit.load(prepared[name], pack=pack, shift=shift), 2)))
        for shift in (False, True)
    )
    result = model(**plain)
    loss = torch.nn.functional.cross_entropy(result.logits.transpose(1, 2), moved["labels"])
    assert loss.item() == pytest.approx(result.loss.item(), abs=1e-5)


def test_positions_keep_a_blocks_documents_apart(corpora):
    rows = prepkit.load(corpora["a"][0], seq_len=16, positions=True)
    batch, model = (
        next(iter(prepkit.loader(rows, 2, shuffle=False))),
        tiny_model("llama", tokenizer="gpt2"),
    )
    ids = batch["input_ids"].ravel().tolist()
    starts = [at for at in range(32) if at % 16 == 0 or ids[at - 1] == END]
    assert np.flatnonzero(batch["position_ids"].ravel() == 0).tolist() == starts
    assert np.flatnonzero(batch["labels"].ravel() == -100).tolist() == starts
    logits = model(**batch).logits.flatten(0, 1)
    for start, stop in pairwise([*starts, 32]):
        alone = model(torch.tensor([ids[start:stop]])).logits[0]
        assert torch.allclose(logits[start:stop], alone, atol=1e-5)
    table = rows.to_hf()
    assert list(chain(*table[:2]["seq_lengths"])) == np.diff([*starts, 32]).tolist()
    assert rows.collate([table[0], table[1]])["labels"].equal(batch["labels"])

    shifted = whole(prepkit.load(corpora["a"][0], positions=True, shift=True, numpy=True))
    assert ((shifted["labels"] == -100) == (shifted["input_ids"] == END)).all()


@pytest.mark.parametrize("is_large", [False, True])
def test_shuffled_documents_are_whole_and_leave_their_neighbours(prepared, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(token_runs, "MAX_SHUFFLED_WHOLE", 10)
        monkeypatch.setattr(token_runs, "_DOCUMENTS_PER_WINDOW", 40)
    in_file = [tuple(ids[:-1]) for ids in gpt2_documents(prose(101))]
    orders = []
    for seed in (0, 1):
        rows = prepkit.load(prepared["prose"], shuffle_documents=True, seed=seed, numpy=True)
        documents = documents_in(
            whole(pickle.loads(pickle.dumps(rows)))["input_ids"].ravel().tolist()
        )
        assert sorted(documents) == sorted(in_file)
        orders.append([in_file.index(document) for document in documents])
        assert sum(after == before + 1 for before, after in pairwise(orders[-1])) < 8
        assert documents_in(chain(*rows.to_hf()["input_ids"])) == documents
        lines = [origin["line"] - 1 for origin in rows.origins(0)]
        assert lines == orders[-1][: len(lines)]
    assert orders[0] != orders[1]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("classes", {"shift": True}, "shift is for next-token labels"),
        ("pairs", {"positions": True}, "positions is for an lm output's blocks"),
        ("prose", {"shuffle_documents": True, "pack": "pool"}, "hold whole documents"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(prepared, name, options, message):
    with pytest.raises(prepkit.InputError, match=message):
        prepkit.load(prepared[name], **options)


STAGES = st.fixed_dictionaries(
    {
        "seq_len": st.sampled_from([4, 7, 8, 32]),
        "weights": st.dictionaries(st.sampled_from(NAMES), st.integers(1, 5), min_size=1),
        "world_size": st.integers(1, 3),
        "steps": st.integers(0, 9),
    }
)
SHAPES = [{}, {"pack": "best_fit"}, {"pack": "greedy"}, {"shuffle_documents": True, "shift": True}]


@settings(max_examples=400 if EVERYTHING else 12)
@given(st.lists(STAGES, min_size=2, max_size=4), st.sampled_from(SHAPES), st.booleans())
def test_no_token_comes_twice_in_a_pass_or_is_skipped(corpora, stages, shape, shuffle):
    state, seen = None, defaultdict(Counter)
    everything = {n: set(chain(*stored_ids(corpora[n][0]))) - {END} for n in NAMES}
    for stage in stages:
        options = {"seq_len": stage["seq_len"], "numpy": True} | shape
        sources = {name: prepkit.load(corpora[name][0], **options) for name in stage["weights"]}
        mixture = prepkit.mix(sources, stage["weights"])
        for turn in range(2):  # and an ordinary resume in the middle of the stage
            size = stage["world_size"]
            ranks = [prepkit.loader(mixture, 2, shuffle, 0, rank, size) for rank in range(size)]
            for batches in ranks if state else ():
                batches.load_state_dict(state, allow_changes=not turn)
            for step in zip(*(islice(b, stage["steps"]) for b in ranks), strict=True):
                for token in chain(*map(tokens_in, step)):
                    seen[NAMES[token // 10_000]][token] += 1
                for name, tokens in everything.items():
                    counts = [seen[name][token] for token in tokens]
                    assert max(counts) - min(counts) <= 1
            state = json.loads(json.dumps(ranks[0].state_dict()))
            assert all(batches.state_dict() == ranks[0].state_dict() for batches in ranks)
        for name in sources:
            passes = state["read"]["sources"][name].get("passes", 0)
            assert passes <= min(seen[name][token] for token in everything[name])


@cache
def stored_ids(output):
    return stored(output)["input_ids"]


@pytest.mark.quick_one_in(3)
@pytest.mark.parametrize("pack", [None, "best_fit"])
@pytest.mark.parametrize("lengths", [(8, 8, 32, 5), (4, 16, 16, 64), (4, 4, 4, 9)])
def test_an_epoch_ends_whole_through_new_lengths_and_growth(corpora, pack, lengths):
    output, versions = corpora["c"]
    state, seen = None, []
    for stage, seq_len in enumerate(lengths):
        rows = prepkit.load(output, "train", seq_len, pack, version=versions[stage > 1], numpy=True)
        batches = prepkit.loader(rows, 1, group_by_length=True)
        if state:
            batches.load_state_dict(state, allow_changes=True)
        seen += chain(*map(tokens_in, islice(batches, 2 if stage < 3 else None)))
        state = json.loads(json.dumps(batches.state_dict()))
    expected = sorted(set(chain(*stored_ids(output))) - {END})
    assert sorted(seen) == expected
    assert sorted(chain(*map(tokens_in, batches))) == expected


def test_long_rows_join_what_is_unread_in_the_order_of_the_data(corpora):
    short = prepkit.loader(prepkit.load(corpora["c"][0], seq_len=4, numpy=True), 1)
    read = set(chain(*map(tokens_in, islice(short, 5))))
    long = prepkit.loader(prepkit.load(corpora["c"][0], seq_len=1024, numpy=True), 1)
    with pytest.raises(prepkit.InputError, match=r"seq_len .* was 4, and is 1024.*allow_changes"):
        long.load_state_dict(short.state_dict())
    long.load_state_dict(short.state_dict(), allow_changes=True)
    assert long.state_dict()["version"] == 3
    (batch,) = long
    ids = [token for token in chain(*stored_ids(corpora["c"][0])) if token != END]
    assert tokens_in(batch) == [token for token in ids if token not in read]
    # No token is taught to follow one that it does not follow in the data.
    for before, label in zip(batch["input_ids"][0], batch["labels"][0, 1:], strict=False):
        assert label in (before + 1, END, -100) or before == END


def test_infilled_documents_pack_and_mix_with_prose(build):
    marks = ["<fim_prefix>", "<fim_middle>", "<fim_suffix>"]
    texts = prose(60)
    code = build("lm", texts, "gpt2", fim_rate=0.5, add_tokens=marks)
    prefix, middle, suffix = range(50257, 50260)
    infilled = 0
    for ids, plain in zip(code.columns["input_ids"], plain_ids("gpt2", texts), strict=True):
        if ids[0] == prefix:
            second, third = ids.index(suffix), ids.index(middle)
            ids = [*ids[1:second], *ids[third + 1 : -1], *ids[second + 1 : third], END]
            infilled += 1
        assert ids == [*plain, END]
    assert 15 < infilled < 45 and f"{infilled} documents have" in str(code.manifest.notices)
    outputs = {"code": code, "prose": build("lm", prose(9, 99), "gpt2", add_tokens=marks)}
    rows = prepkit.mix({n: prepkit.load(o.path, pack="best_fit") for n, o in outputs.items()})
    assert (whole(rows)["input_ids"] == middle).sum() == infilled
    assert "--add-tokens" in build.refusal("lm", texts, "gpt2", fim_rate=0.5)
    assert "causal models" in build.refusal("lm", texts, "bert", fim_rate=0.5)


def test_kept_lists_of_numbers_join_a_batch(build):
    def record(n):
        ids = list(range(1, n + 2))
        top = [[token / 4, -token / 8] for token in ids]
        return {"input_ids": ids, "labels": ids, "logps": [-t / 2 for t in ids], "top": top, "n": n}

    names = ["logps", "top", "n"]
    made = [
        build(
            "pretokenized",
            [record(n) | {"id": "a"} for n in some],
            "gpt2",
            keep_columns=[*names, "id"],
        )
        for some in ([0, 2], [3, 1])
    ]
    assert made[0].rows[1]["top"] == record(2)["top"]
    rows = prepkit.mix({str(n): prepkit.load(m.path, columns=names) for n, m in enumerate(made)})
    for batch in (whole(rows), rows.collate(list(rows.to_hf()))):
        ids = batch["input_ids"] * batch["attention_mask"]
        assert batch["logps"].equal(-ids / 2)
        assert batch["top"].equal(torch.stack([ids / 4, -ids / 8], dim=2))
        assert (batch["n"] + 1).equal(batch["attention_mask"].sum(1))
    assert "logps" not in prepkit.load(made[0].path)[0]
    with pytest.raises(prepkit.InputError, match=r"'id' .* holds text"):
        prepkit.load(made[0].path, columns="id")
    with pytest.raises(prepkit.InputError, match="as they are stored"):
        prepkit.load(made[0].path, columns="n", pack="pool")
