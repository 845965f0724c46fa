"""The global batches depend on data, seed and global batch size alone, and resume exactly."""

import json
import os
import subprocess
import sys
import threading
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, wait_until
from support.resumable import loaders
from support.tiny import tiny_model

import prepkit
from prepkit.loading.devices import as_tensors, copy_then_widen
from prepkit.loading.order import BLOCKS_PER_WINDOW, Shuffle


def rows_of(batch):
    pairs = zip(batch["source"].tolist(), batch["row"].tolist(), strict=True)
    return [pair for pair in pairs if pair != (-1, -1)]


def on_ranks(data, world_size, **options):
    return [
        prepkit.loader(data, rank=rank, world_size=world_size, indices=True, **options)
        for rank in range(world_size)
    ]


def global_batches(ranks):
    """One pass. It fails unless every rank has the same number of steps."""
    return ([row for batch in step for row in rows_of(batch)] for step in zip(*ranks, strict=True))


@settings(max_examples=40)
@given(
    seq_len=st.integers(20, 400),
    size=st.sampled_from([4, 12, 24]),
    worlds=st.tuples(*[st.sampled_from([1, 2, 4])] * 2),
    stop=st.integers(0, 40),
    mixed=st.booleans(),
    options=st.fixed_dictionaries(
        {"seed": st.integers(0, 2**40), "shuffle": st.booleans(), "group_by_length": st.booleans()},
        optional={"shuffle_block": st.integers(1, 9), "workers": st.integers(0, 3)},
    ),
)
def test_any_stop_resumes_on_any_world_size(prepared, seq_len, size, worlds, stop, mixed, options):
    data = prepkit.load(prepared["prose"], seq_len=seq_len)
    if mixed:
        schedule = {0: {"a": 1, "b": 0}, 3: {"a": 1, "b": 2}}
        sources = {"a": data, "b": prepkit.load(prepared["pairs"])}
        data = prepkit.mix(
            sources, schedule=schedule, interpolation="cosine", stop="all", block_size=7
        )
    options |= {"global_batch_size": size}

    def two_epochs(ranks):
        while ranks[0].epoch < 2:
            yield from global_batches(ranks)

    unbroken = list(two_epochs(on_ranks(data, 1, **options)))
    before, after = (on_ranks(data, world, **options) for world in worlds)
    seen = list(islice(two_epochs(before), stop))
    (state,) = {json.dumps(batches.state_dict()) for batches in before}
    for batches in after:
        batches.load_state_dict(json.loads(state))
    assert seen + list(two_epochs(after)) == unbroken
    if not mixed:
        epoch = [row for batch in unbroken[: len(before[0])] for _, row in batch]
        assert sorted(epoch) == list(range(len(data)))


@pytest.mark.slow
def test_real_processes_resume_on_one_and_on_four(prepared, tmp_path):
    def torchrun(processes, steps, state):
        # A file in place of torchrun's TCP store, which would listen on every interface.
        meeting = tmp_path / f"{processes}"
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
        command += ["--rdzv-backend=c10d", f"--rdzv-endpoint={meeting}.agents"]
        command += ["--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
        command += [
            ROOT / "tests/support/resumable.py",
            prepared["prose"].parent,
            meeting,
            str(steps),
            state,
        ]
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        return json.loads(
            subprocess.run(command, env=env, stdout=subprocess.PIPE, timeout=300, check=True).stdout
        )

    def here(steps, states=None):
        made = loaders(prepared["prose"].parent, states)
        return [[batch["input_ids"].tolist() for batch in islice(one, steps)] for one in made]

    first, states = torchrun(2, 3, "null")
    for rest in (here(4, states), torchrun(4, 4, json.dumps(states))[0]):
        assert [a + b for a, b in zip(first, rest, strict=True)] == here(7)


def test_two_ranks_of_two_workers_get_disjoint_rows_and_equal_steps(prepared):
    sources = {name: prepkit.load(prepared["short"], seq_len=6) for name in "ab"}
    mixed = prepkit.mix(sources, {"a": 1, "b": 1}, stop="all")
    steps = list(global_batches(on_ranks(mixed, 2, batch_size=3, workers=2)))
    assert len(steps) == 4
    assert sorted(row for step in steps for row in step) == [
        (s, r) for s in (0, 1) for r in range(12)
    ]


def test_a_rank_with_no_row_gets_one_that_teaches_nothing(prepared):
    rows = prepkit.load(prepared["pairs"])  # 50 = 6 × 8 + 2
    *_, last = prepkit.loader(rows, 2, rank=3, world_size=4)
    assert (len(last["input_ids"]), last["attention_mask"].sum()) == (1, 0)
    for attention in ("sdpa", "eager"):
        model = tiny_model("llama", tokenizer="gpt2", attention=attention)
        model(**last).loss.backward()
        assert all((weight.grad == 0).all() for weight in model.parameters())
    *_, last = prepkit.loader(rows, 2, rank=3, world_size=4, filler=False)
    assert len(last["input_ids"]) == 0
    assert [len(b["labels"]) for b in prepkit.loader(rows, 8, drop_last=True)] == [8] * 6


def test_rank_and_world_size_come_from_torchrun_or_slurm(prepared, monkeypatch):
    def first_rows(**environment):
        with monkeypatch.context() as patch:
            for name, value in environment.items():
                patch.setenv(name, str(value))
            batches = prepkit.loader(prepkit.load(prepared["pairs"]), 2, False, indices=True)
        return next(iter(batches))["row"].tolist(), len(batches)

    script = {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 4, "SLURM_PROCID": 0}
    task = script | {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 3, "SLURM_PROCID": 2}
    assert first_rows(**script) == ([0, 1], 25)
    assert first_rows(**task) == ([0, 1], 25)  # the tasks of a sweep each need all the rows
    assert first_rows(**task, MASTER_ADDR="127.0.0.1") == ([4, 5], 9)
    assert first_rows(**task, RANK=1, WORLD_SIZE=5) == ([2, 3], 5)


def test_epochs_and_a_pass_that_is_left_early(prepared):
    batches = prepkit.loader(prepkit.load(prepared["classes"]), 4, indices=True)
    firsts = [rows_of(next(iter(batches))) for _ in range(2)]
    assert firsts[0] != firsts[1]
    state = batches.state_dict()
    assert (state["epoch"], state["step"]) == (1, 1)  # not what has been prefetched
    batches.set_epoch(0)
    assert rows_of(next(iter(batches))) == firsts[0]
    batches.load_state_dict(state)
    batches.set_epoch(1)  # as training loops do; it keeps the step
    assert len(list(batches)) == len(batches) - 1
    wait_until(lambda: not any("prepkit-loader" in t.name for t in threading.enumerate()))


def test_a_program_that_ends_in_mid_epoch_prints_nothing(prepared):
    rows = f"prepkit.load({str(prepared['prose'])!r}, numpy=True)"
    code = f"import prepkit; batches = iter(prepkit.loader({rows}, 1)); next(batches)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_grouping_by_length_cuts_padding(prepared):
    def cells(**options):
        batches = prepkit.loader(prepkit.load(prepared["classes"]), 8, **options)
        return [batch["input_ids"].numel() for batch in batches]

    grouped = cells(group_by_length=True)
    assert sum(grouped) < 0.65 * sum(cells())
    assert grouped != sorted(grouped, reverse=True)


@given(size=st.integers(1, 2000), block=st.integers(1, 40), seed=st.integers(0, 9))
def test_a_block_shuffle_is_a_permutation_that_reads_few_blocks_at_a_time(size, block, seed):
    order = Shuffle(True, seed, block).rows(np.arange(size), size, 0)
    assert sorted(order.tolist()) == list(range(size))
    window = block * BLOCKS_PER_WINDOW
    assert all(len(set(order[at : at + window] // block)) <= 16 for at in range(0, size, window))
    assert size < 50 or np.mean(np.diff(order) == 1) < 0.5


def test_a_state_of_other_data_or_settings_is_refused(prepared):
    rows = prepkit.load(prepared["prose"])
    state = prepkit.loader(rows, 4).state_dict()
    for other, given_state, message in [
        (prepkit.loader(prepkit.load(prepared["long"]), 4), state, "other data"),
        (prepkit.loader(prepkit.load(prepared["prose"], seq_len=9), 4), state, "was 128, and is 9"),
        (prepkit.loader(rows, 4, rank=0, world_size=2), state, "global_batch_size=4, and this"),
        (prepkit.loader(rows, 4, seed=1), state, "seed=0"),
        (prepkit.loader(rows, 4), state | {"step": 10**6}, "no step 1000000"),
        (prepkit.loader(rows, 4), state | {"version": 2}, "Upgrade"),
        (prepkit.loader(rows, 4), {"lr": 1}, "not the state_dict"),
    ]:
        with pytest.raises(prepkit.InputError, match=message):
            other.load_state_dict(given_state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"global_batch_size": 6, "rank": 0, "world_size": 4}, "does not divide among 4 ranks"),
        ({"batch_size": 0}, "at least 1"),
        ({"batch_size": 2.5}, "whole"),
        ({"rank": 2, "world_size": 2}, "below world_size"),
        ({"rank": 1}, "both rank and world_size"),
        ({"batch_size": 999, "drop_last": True}, "leaves nothing"),
        ({"device": "gpu"}, "Unknown device"),
    ],
)
def test_bad_arguments_are_refused_at_once(prepared, options, message):
    with pytest.raises(prepkit.InputError, match=message):
        prepkit.loader(prepkit.load(prepared["prose"]), **options)


@pytest.mark.parametrize("options", [{}, {"pack": "pool", "cu_seq_lens": True}])
def test_narrow_arrays_widen_to_the_same_tensors(prepared, options):
    batch = prepkit.load(prepared["prose"], **options).view.rows([0, 1])
    assert batch["input_ids"].itemsize < 8
    assert batch["input_ids"].max() > 2**15
    crossed = {name: copy_then_widen(name, v, torch.device("cpu")) for name, v in batch.items()}
    torch.testing.assert_close(crossed, as_tensors(batch))


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{}, {"pack": "pool", "cu_seq_lens": True}])
def test_batches_cross_on_a_side_stream_unchanged(prepared, options):
    rows, busy = (
        prepkit.load(prepared["prose"], seq_len=16, **options),
        torch.ones(2048, 2048).cuda(),
    )
    copies = []
    for batch in prepkit.loader(rows, 4, device="cuda", workers=2):
        busy = busy @ busy  # so that a copy is still pending when its batch is freed
        copies.append({name: tensor.clone() for name, tensor in batch.items()})
    assert copies[0]["input_ids"].is_cuda
    torch.testing.assert_close(copies, list(prepkit.loader(rows, 4)), check_device=False)


def test_two_thousand_parts_take_no_descriptors_and_numpy_no_torch(prepared, tmp_path):
    described = json.loads((prepared["short"] / "manifest.json").read_bytes())
    split = described["splits"]["train"]
    (part,) = split["parts"]
    data = (prepared["short"] / "train" / part["name"] / "data.arrow").read_bytes()
    for number in range(2000):
        (tmp_path / f"train/{number:064x}").mkdir(parents=True)
        (tmp_path / f"train/{number:064x}/data.arrow").write_bytes(data)
    split |= {"parts": [part | {"name": f"{number:064x}"} for number in range(2000)]}
    split |= {"rows": 2000 * split["rows"], "tokens": 2000 * split["tokens"]}
    (tmp_path / "manifest.json").write_text(json.dumps(described))
    script = """
import resource, sys
import prepkit
resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
mixed = prepkit.mix({"a": prepkit.load(sys.argv[1], numpy=True)}, {"a": 1}, stop="all")
tokens = sum(int(batch["attention_mask"].sum()) for batch in prepkit.loader(mixed))
print(tokens, "torch" in sys.modules)
"""
    shown = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert shown.split() == [str(split["tokens"]), "False"]


def test_an_iterator_that_gives_no_batch_leaves_the_position(prepared):
    rows = prepkit.load(prepared["prose"], seq_len=16)
    first, resumed = prepkit.loader(rows, 2), prepkit.loader(rows, 2)
    batches = iter(first)
    next(batches)
    resumed.load_state_dict(first.state_dict())
    iter(resumed)
    assert next(iter(resumed))["input_ids"].equal(next(batches)["input_ids"])


@pytest.mark.parametrize(
    ("recipe", "record", "kind", "head"),
    [
        ("lm", {"text": "a b c d e f g h"}, "gpt2", "CausalLM"),
        ("mlm", {"text": "a b"}, "bert", "MaskedLM"),
        ("classify", {"text": "a", "label": "b"}, "bert", "SequenceClassification"),
        ("ner", {"tokens": ["a"], "tags": ["O"]}, "bert", "TokenClassification"),
        ("qa", {"question": "a", "context": "b", "answer": "b"}, "bert", "QuestionAnswering"),
        ("seq2seq", {"source": "a", "target": "b"}, "t5", "Seq2SeqLM"),
    ],
)
def test_a_filler_or_a_block_of_one_token_has_no_loss_and_no_gradient(
    build, recipe, record, kind, head
):
    rows = prepkit.load(build(recipe, [record], kind, seq_len=8).path)
    idle = list(prepkit.loader(rows, 1, rank=2, world_size=3))
    if recipe == "lm":
        idle += [list(prepkit.loader(rows, 1, shuffle=False))[-1], rows.collate([rows[1]])]
    model = tiny_model(kind, head)
    for batch in idle:
        loss = model(**batch).loss
        loss.backward()
        assert (type(loss), loss.item()) == (torch.Tensor, 0)
        assert not any(p.grad.any() for p in model.parameters() if p.grad is not None)
    assert model(**next(iter(prepkit.loader(rows, 1, shuffle=False)))).loss > 0
