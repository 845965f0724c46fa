"""Realised shares follow the weights, at every position and from any position."""

import math
from collections import Counter
from itertools import count, islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import prose, write_jsonl

import prepkit
from prepkit.loading.schedule import Interleaving, Schedule

CURVES = {
    "step": lambda x: 0,
    "linear": lambda x: x,
    "cosine": lambda x: math.sin(x * math.pi / 2) ** 2,
}
WEIGHTS = st.lists(st.sampled_from([0, 0.001, 0.5, 1, 3]), min_size=4, max_size=4).filter(any)


def shares_at(step, schedule, curve):
    start = max(entry for entry in schedule if entry <= step)
    stop = min((entry for entry in schedule if entry > step), default=start)
    low, high = (np.array(schedule[entry]) / sum(schedule[entry]) for entry in (start, stop))
    return low + (high - low) * CURVES[curve]((step - start) / max(stop - start, 1))


@settings(max_examples=60)
@given(
    schedule=st.builds(
        lambda first, rest: {0: first} | rest,
        WEIGHTS,
        st.dictionaries(st.integers(1, 150), WEIGHTS, max_size=3),
    ),
    curve=st.sampled_from(list(CURVES)),
    batch_size=st.integers(1, 64),
    seed=st.integers(0, 99),
    start=st.integers(0, 199),
)
def test_shares_track_the_schedule_to_a_few_rows(schedule, curve, batch_size, seed, start):
    named = {step: dict(zip("abcd", weights, strict=True)) for step, weights in schedule.items()}
    order = Interleaving(Schedule.of("abcd", None, named, curve), batch_size, np.ones(4), seed)
    sources, before = order.draws(0, 200 * batch_size)
    realised = np.eye(4)[sources].cumsum(axis=0)
    due = np.cumsum([shares_at(step, schedule, curve) * batch_size for step in range(200)], axis=0)
    assert np.abs(realised[batch_size - 1 :: batch_size] - due).max() < 3
    assert np.array_equal(before, realised[np.arange(len(sources)), sources] - 1)
    assert np.array_equal(order.draws(start, 200), (sources[start:200], before[start:200]))
    assert np.array_equal(order.drawn_before(start + 1), realised[start])


@pytest.fixture(scope="module")
def sources(prepared):
    return {"a": prepkit.load(prepared["prose"], seq_len=32), "b": prepkit.load(prepared["pairs"])}


def drawn(mixed, steps=None, batch_size=10, **options):
    batches = islice(prepkit.loader(mixed, batch_size, indices=True, **options), steps)
    return [
        pair for b in batches for pair in zip(b["source"].tolist(), b["row"].tolist(), strict=True)
    ]


def test_row_one_billion_needs_no_earlier_row(sources):
    schedule = {0: {"a": 1, "b": 0}, 10**8: {"a": 1e-7, "b": 1}}
    mixed = prepkit.mix(sources, schedule=schedule, interpolation="linear", batch_size=10)
    batches = prepkit.loader(mixed, 10)
    batches.load_state_dict(batches.state_dict() | {"step": 10**8})
    torch.testing.assert_close(
        next(iter(batches)), mixed.collate([mixed[10**9 + n] for n in range(10)])
    )
    assert mixed.report(10**8)["a"]["rows"] == pytest.approx(5e8 + 50 + 5, abs=2)
    assert mixed.report(2 * 10**8)["a"]["rows"] - mixed.report(10**8)["a"]["rows"] == 100


def test_a_batch_holds_its_sources_rows(sources):
    batch = next(iter(prepkit.loader(prepkit.mix(sources, {"a": 1, "b": 1}), 12, indices=True)))
    picks = zip(batch.pop("source").tolist(), batch.pop("row").tolist(), strict=True)
    torch.testing.assert_close(
        batch, sources["a"].collate([sources["ab"[s]][row] for s, row in picks])
    )


def test_a_source_that_runs_out_is_reshuffled(sources):
    mixed = prepkit.mix(sources, {"a": 1, "b": 3})
    rows = [row for source, row in drawn(mixed, 20) if source == 1]
    passes = [rows[at : at + 50] for at in (0, 50, 100)]
    assert all(sorted(one) == list(range(50)) for one in passes)
    assert len(set(map(tuple, passes))) == 3
    report = mixed.report(steps=20, batch_size=10)["b"]
    assert (report["rows"], report["row_share"], report["passes"]) == (150, 0.75, 3)
    assert drawn(prepkit.mix(sources, {"a": 1, "b": 3}, seed=1), 2) != drawn(mixed, 2)


@pytest.mark.parametrize("block_size", [1, 16])
def test_first_and_all_end_there(sources, block_size):
    def counts(stop):
        mixed = prepkit.mix(sources, {"a": 1, "b": 2}, stop=stop, block_size=block_size)
        rows = drawn(mixed)
        assert len(rows) == len(mixed) == sum(found["rows"] for found in mixed.report().values())
        return [Counter(row for source, row in rows if source == wanted) for wanted in (0, 1)]

    a, b = counts("first")
    assert (b, len(a)) == (Counter(range(50)), pytest.approx(25, abs=1))
    a, b = counts("all")
    assert (a, b.total()) == (Counter(range(len(sources["a"]))), pytest.approx(2 * len(a), abs=2))
    assert len(prepkit.mix(sources, {"a": 1, "b": 0}, stop="all")) == len(sources["a"])
    assert len(drawn(prepkit.mix(sources, {"a": 1, "b": 1}, rows=33, block_size=block_size))) == 33


def test_a_block_keeps_its_shares_and_shuffles_their_turns(sources):
    turns = np.array(drawn(prepkit.mix(sources, {"a": 1, "b": 1}, block_size=20), 10))[:, 0]
    assert turns.reshape(5, 20).sum(axis=1).tolist() == [10] * 5
    assert len(set(map(tuple, turns.reshape(5, 20)))) == 5


def test_weights_by_tokens(prepared):
    lengths = {"short": 8, "long": 512}
    sources = {name: prepkit.load(prepared[name], seq_len=lengths[name]) for name in lengths}
    for by, share in (("rows", 0.016), ("tokens", 0.5)):
        mixed, tokens = prepkit.mix(sources, {"short": 1, "long": 1}, by=by, rows=4000), np.zeros(2)
        for batch in prepkit.loader(mixed, 500, indices=True):
            np.add.at(tokens, batch["source"], batch["attention_mask"].sum(1))
        assert tokens[0] / tokens.sum() == pytest.approx(share, abs=0.01)
        assert mixed.report()["short"]["token_share"] == pytest.approx(share, abs=0.01)


def test_plain_iterables_mix_by_the_same_weights_and_cannot_resume(sources, tmp_path):
    from datasets import Dataset

    stream = Dataset.from_dict({"n": range(5)}).to_iterable_dataset()
    files = prepkit.source(write_jsonl(tmp_path / "d.jsonl", prose(7)))
    mixed = prepkit.mix({"a": stream, "b": files}, {"a": 1, "b": 3})
    items = list(islice(mixed, 40))
    turns = [source for source, _ in drawn(prepkit.mix(sources, {"a": 1, "b": 3}), 4)]
    assert [int("text" in item) for item in items] == turns
    assert [item["n"] for item in items if "n" in item] == [*range(5)] * 2
    assert list(islice(torch.utils.data.DataLoader(mixed, None), 40)) == items
    for refused in (mixed.state_dict, lambda: prepkit.loader(mixed)):
        with pytest.raises(prepkit.InputError, match="cannot resume"):
            refused()
    lists, even = {"a": ["a", "c"], "b": [1, 2, 3, 4]}, {"a": 1, "b": 1}
    assert len(list(prepkit.mix(lists, even, stop="first"))) in (3, 4)
    assert set(prepkit.mix(lists, even, stop="all")) == {"a", "c", 1, 2, 3, 4}
    with pytest.raises(prepkit.InputError, match="'a' cannot start again"):
        list(prepkit.mix({"a": iter([1]), "b": count()}, even))


def test_a_mixture_in_a_job_file(save_dir, tmp_path):
    for name in ("web", "code"):
        write_jsonl(tmp_path / f"{name}.jsonl", prose(20, len(name) * 100))
    job = tmp_path / "job.toml"
    job.write_text(
        f'models = "gpt2"\nrecipe = "lm"\nsave_dir = "{save_dir}"\n'
        'datasets = [{data = "web.jsonl"}, {data = "code.jsonl"}]\n'
        '[mix]\nseq_len = 16\ninterpolation = "linear"\n'
        "[mix.schedule]\n0 = {web = 1, code = 0}\n4 = {web = 1, code = 1}\n"
    )
    outputs = prepkit.prepare(job)
    sources = {name: prepkit.load(outputs[f"gpt2/{name}"], seq_len=16) for name in ("web", "code")}
    schedule = {0: {"web": 1, "code": 0}, 4: {"web": 1, "code": 1}}
    by_hand = prepkit.mix(sources, schedule=schedule, interpolation="linear")
    assert drawn(prepkit.load_mix(job), 8) == drawn(by_hand, 8)
    job.write_text(job.read_text().replace("code = 1}", "code = -1}"))
    with pytest.raises(prepkit.InputError, match=r"job.toml, \[mix\]: In step 4 .* -1"):
        prepkit.prepare(job)


def test_bad_mixtures_are_refused_when_they_are_made(prepared, sources, save_dir, tmp_path):
    data = {
        "train": write_jsonl(tmp_path / "d.jsonl", "ab"),
        "test": write_jsonl(tmp_path / "e.jsonl", [""]),
    }
    (other,) = prepkit.prepare(
        data=data, recipe="mlm", format="arrow,pt", save_dir=save_dir
    ).values()
    a, even = sources["a"], {"a": 1, "b": 1}
    three = {"none": prepkit.load(other, "test"), "two": prepkit.load(other, seq_len=4)}
    for given_sources, options, message in [
        (
            three | {"one": prepkit.load(other)},
            {"weights": dict.fromkeys([*three, "one"], 1)},
            "'none' is empty",
        ),
        ({"a": [1], "b": []}, {"weights": even}, "'b' is empty"),
        ({"a": a, "b": prepkit.load(other)}, {"weights": even}, "different tokenizers"),
        ({"a": a, "b": prepkit.load(prepared["classes"])}, {"weights": even}, "kinds of labels"),
        ({"a": a, "b": prepkit.load(prepared["long"], pack="pool")}, {"weights": even}, "columns"),
        ({"a": a, "b": prepared["long"]}, {"weights": even}, "must be prepkit.load"),
        ({"a": [1], "b": [2]}, {}, "weights= or schedule="),
        (sources, {"weights": {"a": 1}}, "'b' has no weight"),
        (sources, {"weights": {"a": 1, "b": -1}}, "'b' has the weight -1"),
        (sources, {"weights": {"a": 1, "b": math.nan}}, "weight nan"),
        (sources, {"weights": {"a": 0, "b": 0}}, "every weight is 0"),
        (sources, {"weights": even | {"c": 1}}, "Unknown source in weights: 'c'"),
        (sources, {"schedule": {5: even}}, "one of them is 0"),
        (sources, {"weights": even, "stop": "frist"}, "Did you mean 'first'"),
        ({"a": [1], "b": [2]}, {"weights": even, "by": "tokens"}, "cannot weigh by tokens"),
    ]:
        with pytest.raises(prepkit.InputError, match=message):
            prepkit.mix(given_sources, **options)
