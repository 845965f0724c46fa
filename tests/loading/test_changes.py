"""A run that changes on the way: no row comes twice in a pass, and none goes missing."""

import json
import shutil
from collections import Counter, defaultdict
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import EVERYTHING, manifest, prose, write_jsonl

import prepkit

NAMES = ("a", "b", "c")


@pytest.fixture(scope="module")
def versions(build, tmp_path_factory):
    """By source: its output, and three versions of it. Every document is one id of its own."""
    folder, found = tmp_path_factory.mktemp("growing"), {}
    for number, name in enumerate(NAMES):
        fingerprints = []
        for shard in range(3):
            ids = range(1000 * number + 100 * shard, 1000 * number + 100 * shard + 9 + 7 * number)
            records = [
                {"input_ids": [n] * (1 + n % 3), "labels": [n] * (1 + n % 3), "id": n} for n in ids
            ]
            write_jsonl(folder / name / f"{shard}.jsonl", records)
            made = build(
                "pretokenized",
                folder / name,
                "gpt2",
                name=f"growing-{name}",
                seq_len=8,
                keep_columns="id",
            )
            fingerprints.append(made.manifest.fingerprint)
        found[name] = made.path, fingerprints
    return found


def opened(versions, name, version, pack=None):
    return prepkit.load(
        versions[name][0], version=versions[name][1][version], pack=pack, numpy=True
    )


def documents(batch):
    if "position_ids" not in batch:
        return batch["input_ids"][:, 0].tolist()
    return [n for n in batch["input_ids"][batch["position_ids"] == 0].tolist() if n != 50256]


def all_documents(name, version):
    number = NAMES.index(name)
    return {
        1000 * number + 100 * shard + n
        for shard in range(version + 1)
        for n in range(9 + 7 * number)
    }


STRETCHES = st.fixed_dictionaries(
    {
        "weights": st.dictionaries(st.sampled_from(NAMES), st.integers(1, 5), min_size=1),
        "grown": st.sets(st.sampled_from(NAMES)),
        "batch": st.integers(1, 6),
        "steps": st.integers(0, 12),
        "block_size": st.sampled_from([1, 1, 5]),
        "interpolation": st.sampled_from(["step", "cosine"]),
    }
)


@settings(max_examples=60 if EVERYTHING else 20)
@given(
    st.lists(STRETCHES, min_size=2, max_size=5), st.sampled_from([None, "best_fit"]), st.booleans()
)
def test_every_source_goes_on_where_it_was(versions, stretches, pack, shuffle):
    state, now, seen = None, dict.fromkeys(NAMES, 0), defaultdict(Counter)
    is_blocked = any(stretch["block_size"] > 1 for stretch in stretches)
    for stretch in stretches:
        weights = dict(sorted(stretch["weights"].items()))
        for name in stretch["grown"] & weights.keys() if not is_blocked else ():
            now[name] = min(now[name] + 1, 2)
            # A pass that has just ended is over; one that is under way takes the new rows in.
            if (
                seen[name]
                and len(set(seen[name].values())) == 1
                and seen[name].keys() == seen[name, "all"].keys()
            ):
                seen[name].clear()
            elif seen[name]:
                seen[name] -= Counter(dict.fromkeys(seen[name], max(seen[name].values()) - 1))
        sources = {name: opened(versions, name, now[name], pack) for name in weights}
        schedule = {0: weights, 20: dict.fromkeys(weights, 1)}
        options = {name: stretch[name] for name in ("block_size", "interpolation")}
        for turn in range(2):  # and an ordinary resume in the middle of the stretch
            batches = prepkit.loader(
                prepkit.mix(sources, schedule=schedule, **options), stretch["batch"], shuffle
            )
            if state:
                batches.load_state_dict(state, allow_changes=not turn)
            for batch in islice(batches, stretch["steps"]):
                for document in documents(batch):
                    seen[NAMES[document // 1000]][document] += 1
            state = json.loads(json.dumps(batches.state_dict()))
        for name in weights:
            seen[name, "all"] = Counter(all_documents(name, now[name]))
            counts = [seen[name][document] for document in seen[name, "all"]]
            # Turns that are shuffled in blocks may bring a row of the next pass a little early.
            assert max(counts) - min(counts) <= 1 + is_blocked
            if is_blocked and not pack:
                assert state["read"]["sources"][name].get("passes", 0) <= min(counts)


@pytest.mark.parametrize("options", [{}, {"group_by_length": True}, {"shuffle_block": 4}])
@pytest.mark.parametrize("pack", [None, "greedy"])
def test_one_dataset_ends_its_epoch_whole_after_growing_and_another_batch(
    versions, options, pack, caplog
):
    first = prepkit.loader(opened(versions, "c", 0, pack), 2, **options)
    before = [n for batch in islice(first, 2) for n in documents(batch)]
    second = prepkit.loader(opened(versions, "c", 2, pack), 5, **options)
    with pytest.raises(
        prepkit.InputError, match=r"global_batch_size=2.*grown from 23 to 69.*allow_changes"
    ):
        second.load_state_dict(first.state_dict())
    second.load_state_dict(first.state_dict(), allow_changes=True)
    assert "has grown" in caplog.text
    assert sorted(before + [n for b in second for n in documents(b)]) == sorted(
        all_documents("c", 2)
    )
    assert sorted(n for b in second for n in documents(b)) == sorted(all_documents("c", 2))


def test_a_dataset_goes_on_as_a_source_and_other_data_never_does(versions):
    first = prepkit.loader(opened(versions, "a", 2), 4)
    before = [n for batch in islice(first, 3) for n in documents(batch)]
    sources = {"old": opened(versions, "a", 2), "new": opened(versions, "b", 2)}
    second = prepkit.loader(prepkit.mix(sources, {"old": 1, "new": 1}, stop="first"), 4)
    second.load_state_dict(first.state_dict(), allow_changes=True)
    after = [n for batch in second for n in documents(batch) if n < 1000]
    assert sorted(before + after) == sorted(all_documents("a", 2))
    with pytest.raises(prepkit.InputError, match=f"version='{versions['a'][1][2][:16]}'"):
        prepkit.loader(opened(versions, "a", 0), 4).load_state_dict(
            first.state_dict(), allow_changes=True
        )


def test_a_mixture_is_limited_by_passes_and_by_tokens(versions):
    sources = {name: opened(versions, name, 0) for name in NAMES}
    limited = prepkit.mix(sources, {"a": 5, "b": 1, "c": 1}, passes={"a": 2, "b": 1, "c": 3})
    counts = Counter(n for batch in prepkit.loader(limited, 4) for n in documents(batch))
    assert counts == {
        n: times
        for name, times in zip(NAMES, (2, 1, 3), strict=True)
        for n in all_documents(name, 0)
    }
    report = prepkit.mix(sources, dict.fromkeys(NAMES, 1), tokens=1000, passes={"a": 1}).report()
    assert (
        report["a"]["passes"],
        995 <= sum(own["tokens"] for own in report.values()) <= 1001,
    ) == (1, True)


@pytest.mark.parametrize("pack", [None, "pool"])
def test_a_steps_records_are_those_that_were_trained(versions, cli, tmp_path, pack):
    batches = prepkit.loader(opened(versions, "b", 1, pack), 5, seed=3)
    steps = [documents(batch) for _ in range(2) for batch in batches]
    for step in (0, len(steps) // 2, len(steps) - 1):
        found = batches.origins(step)
        assert [record["columns"]["id"] for record in found] == steps[step]
        for record in found:
            with open(record["file"]) as file:  # noqa: PTH123
                assert (
                    json.loads(file.readlines()[record["line"] - 1])["id"]
                    == record["columns"]["id"]
                )
    (tmp_path / "state.json").write_text(json.dumps(batches.state_dict()))
    result = cli(
        "inspect", versions["b"][0], "--step", step, "--state", tmp_path / "state.json", "--json"
    )
    assert list(map(json.loads, result.stdout.splitlines())) == found


def test_every_record_of_a_block_is_named(prepared, cli):
    rows = prepkit.load(prepared["short"], seq_len=8, numpy=True)
    assert [[record["line"] for record in rows.origins(row)] for row in (0, 1)] == [
        [1, 2, 3],
        [3, 4, 5, 6],
    ]
    assert (
        "short.jsonl, line 3, 4, 5, 6\n"
        in cli("inspect", prepared["short"], "--rows", 2, "--seq-len", 8).stdout
    )


def test_an_earlier_version_opens_until_its_removal_is_asked_for(versions, cli, tmp_path):
    output = shutil.copytree(versions["a"][0], tmp_path / "save/gpt2/a")
    (tmp_path / "save/.prepkit").mkdir()
    clean = ("clean", "--older-than", 0, "--save-dir", tmp_path / "save")
    assert f"earlier version {versions['a'][1][0][:16]}" in cli(*clean).stdout
    assert len(list(prepkit.load(output, version=versions["a"][1][0][:8], numpy=True))) == 9
    assert cli(*clean, "--versions").returncode == 0
    with pytest.raises(prepkit.InputError, match=manifest(output)["fingerprint"][:16]):
        prepkit.load(output, version=versions["a"][1][0])
    assert len(prepkit.load(output)) == 27


def test_a_source_whose_records_were_replaced_has_not_grown(build, tmp_path):
    def batches(texts):
        made = build("lm", write_jsonl(tmp_path / "a.jsonl", texts), "gpt2", name="replaced")
        return prepkit.loader(prepkit.load(made.path, pack="greedy", numpy=True), 2)

    first = batches(prose(100))
    next(iter(first))
    second = batches([*prose(10), *prose(90, 500)])
    with pytest.raises(prepkit.InputError):
        second.load_state_dict(first.state_dict(), allow_changes=True)


def test_no_token_is_skipped_when_blocks_have_grown(build, tmp_path):
    def batches(shard):
        ids = range(1000 * shard, 1000 * shard + 29)
        write_jsonl(tmp_path / f"{shard}.jsonl", [{"input_ids": [*ids, 50256]}])
        made = build("pretokenized", tmp_path, "gpt2", name="grown-blocks", seq_len=8)
        return prepkit.loader(prepkit.load(made.path, numpy=True), 1, seed=1)

    first = batches(1)
    before = list(islice(first, 3))
    second = batches(2)
    second.load_state_dict(first.state_dict(), allow_changes=True)
    seen = [n for batch in (*before, *second) for n in batch["input_ids"][0].tolist() if n != 50256]
    assert sorted(seen) == [*range(1000, 1029), *range(2000, 2029)]
