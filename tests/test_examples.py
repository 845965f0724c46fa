"""Each example trains a tiny model on exactly prepkit's ids and labels."""

import importlib
import os
import re
import shutil
import socket
import subprocess
import sys
from collections import Counter

import pytest
import torch
import transformers
from support import READY, ROOT, auto_tokenizer, stored, write_jsonl
from support.marks import slow
from support.tiny import saved_model

import prepkit

EXAMPLES, SAMPLE = ROOT / "examples", ROOT / "jobs/sample"
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:::trl")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = saved_model(
        tmp_path_factory.mktemp("model"), "llama", tokenizer="gpt2", initializer_range=0.3
    )
    (folder / "chat_template.jinja").write_text((SAMPLE / "chat.jinja").read_text())
    return folder


@pytest.fixture(scope="module")
def outputs(new_save_dir, tmp_path_factory):
    asked = [{"question": f"What is {n} and {n}?", "answer": f"It is {2 * n}"} for n in range(4)]
    files = {
        "sft": SAMPLE / "chats.jsonl",
        "dpo": SAMPLE / "preferences.jsonl",
        "kto": SAMPLE / "preferences.jsonl",
        "reward": SAMPLE / "preferences.jsonl",
        "grpo": write_jsonl(tmp_path_factory.mktemp("data") / "sums.jsonl", asked),
    }
    datasets = [{"data": path, "recipe": name, "name": name} for name, path in files.items()]
    options = {"chat_template": SAMPLE / "chat.jinja", "seq_len": 160, "save_dir": new_save_dir()}
    made = prepkit.prepare(datasets=datasets, models="gpt2", **options)
    return {path.name: path for path in made.values()}


@pytest.fixture
def example(model, tmp_path, monkeypatch):
    """Runs one, and gives its result and the rows of ids that reached the model's embedding."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)

    def call(name, output, *flags, model=model):
        seen = []

        def note(module, inputs):
            if isinstance(module, torch.nn.Embedding) and module.num_embeddings > 30_000:
                seen.append(inputs[0].tolist())

        with torch.nn.modules.module.register_module_forward_pre_hook(note):
            arguments = [output, "--model", model, "--learning-rate", 0.01, *flags]
            return importlib.import_module(name).main(list(map(str, arguments))), seen

    return call


def logged(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("pack", [slow([]), ["--pack", "best_fit"]], ids=["unpacked", "packed"])
@pytest.mark.parametrize("name", ["trainer", "trl_sft"])
def test_trainers_get_the_plain_loops_loss(example, outputs, name, pack):
    flags = ("--steps", 2, "--batch-size", 8)  # all the rows, so that their order cannot matter
    plain, _ = example("train_loop", outputs["sft"], *flags, "--checkpoint", "run.pt")
    trainer, seen = example(name, outputs["sft"], *flags, *pack)
    assert logged(trainer) == pytest.approx(plain, abs=1e-4)
    assert plain[1] < plain[0] - 0.01

    def text(rows):  # without the padding, which is the end token
        return Counter(token for row in rows for token in row if token != 50256)

    assert text(seen[-1]) == text(stored(outputs["sft"])["input_ids"])


def test_the_trainer_draws_new_masks_each_epoch(example, save_dir, tmp_path):
    (output,) = prepkit.prepare(
        data=SAMPLE / "logbook.jsonl", recipe="mlm", save_dir=save_dir
    ).values()
    bert = saved_model(tmp_path / "bert", "bert", "MaskedLM")
    _, seen = example("trainer", output, "--steps", 2, model=bert)
    batches = prepkit.loader(prepkit.load(output))
    assert list(map(sorted, seen)) == [
        sorted(next(iter(batches))["input_ids"].tolist()) for _ in "12"
    ]


def test_dpo_trains_on_exactly_these_ids(example, outputs, model):
    trainer, seen = example("trl_dpo", outputs["dpo"], "--steps", 2, "--batch-size", 8)
    (batch,) = prepkit.loader(prepkit.load(outputs["dpo"]), 8)
    rows = [row for side in ("", "rejected_") for row in batch[f"{side}input_ids"].tolist()]
    width = len(seen[0][0])
    assert sorted(seen[0]) == sorted(row + [50256] * (width - len(row)) for row in rows)
    first = trainer.state.log_history[0]
    with torch.no_grad():
        untrained = transformers.AutoModelForCausalLM.from_pretrained(model)
        for prefix, side in (("", "chosen"), ("rejected_", "rejected")):
            own = {name: batch[prefix + name] for name in ("input_ids", "attention_mask", "labels")}
            total = untrained(**own).loss * (own["labels"] != -100).sum()
            assert first[f"logps/{side}"] == pytest.approx(-total.item() / 8, abs=1e-3)
    assert logged(trainer)[1] < logged(trainer)[0]


def unpadded(rows):
    return sorted([token for token in row if token != 50256] for row in rows)


def test_kto_and_reward_train_on_exactly_these_ids(example, outputs):
    _, seen = example("trl_kto", outputs["kto"], "--steps", 1, "--batch-size", 16)
    assert unpadded(stored(outputs["kto"])["input_ids"]) in list(map(unpadded, seen))
    _, seen = example("trl_reward", outputs["reward"], "--steps", 1, "--batch-size", 8)
    rows = stored(outputs["reward"])
    assert unpadded(seen[0]) == unpadded(rows["chosen_ids"] + rows["rejected_ids"])


def test_grpo_generates_from_exactly_these_prompts(example, outputs):
    trainer, seen = example("trl_grpo", outputs["grpo"], "--steps", 2, "--batch-size", 8)
    rows = prepkit.load(outputs["grpo"])
    (batch,) = prepkit.loader(rows, 4)
    assert sorted(seen[0]) == sorted(batch["input_ids"].tolist() * 2)
    assert auto_tokenizer("gpt2").decode(seen[0][0]).endswith("Assistant:\n")
    assert "rewards/shared_words/mean" in trainer.state.log_history[0]
    assert rows.to_hf()[3]["answer"] == "It is 6"


def test_prompts_are_padded_on_the_left(save_dir, tmp_path):
    data = write_jsonl(tmp_path / "d.jsonl", [{"prompt": "a", "n": 1}, {"prompt": "a b", "n": "x"}])
    (output,) = prepkit.prepare(
        data=data, recipe="grpo", models="gpt2", format="pt", seq_len=3, save_dir=save_dir
    ).values()
    rows = prepkit.load(output)
    assert rows.collate(list(rows.to_hf()))["attention_mask"].tolist() == [[0, 1], [1, 1]]
    assert torch.load(output / "train.pt")["input_ids"].tolist() == [
        [50256, 50256, 64],
        [50256, 64, 275],
    ]
    assert list(rows.to_hf()["n"]) == [1, "x"]


def test_check_proves_chats_and_finds_an_end_token_that_the_model_ignores(
    cli, outputs, model, run, save_dir, tmp_path
):
    result = cli("check", *outputs.values(), "--model", model)
    assert (result.returncode, result.stdout.count("the end token is trained")) == (0, 3), result
    (tmp_path / "t.jinja").write_text(
        (SAMPLE / "chat.jinja").read_text().replace("eos_token", '"OVER"')
    )
    flags = ("--recipe", "sft", "--models", "gpt2", "--chat-template", tmp_path / "t.jinja")
    run("--data", SAMPLE / "chats.jsonl", *flags)
    assert "never learn to stop" in cli("check", save_dir / "gpt2/chats", "--model", model).stderr


def test_the_plain_loop_resumes(example, prepared):
    flags = ("--batch-size", 4, "--seq-len", 16, "--checkpoint")
    unbroken, _ = example("train_loop", prepared["short"], "--steps", 4, *flags, "a.pt")
    halves = [
        example("train_loop", prepared["short"], "--steps", n, *flags, "b.pt")[0] for n in (1, 4)
    ]
    assert halves[0] + halves[1] == unbroken


@pytest.mark.slurm
@pytest.mark.slow
def test_the_template_trains_on_two_processes_and_one_goes_on(
    example, prepared, model, sbatch, tmp_path
):
    flags = ("--batch-size", 4, "--seq-len", 16, "--pack", "pool", "--checkpoint")
    unbroken, _ = example("train_loop", prepared["prose"], "--steps", 4, *flags, "a.pt")
    script = (EXAMPLES / "train_loop.py", prepared["prose"], "--model", model)
    script += ("--learning-rate", 0.01)
    asked = ("-pgpu", "--gres=gpu:2", "-c2", "--mem=3G", "-otrain.log", READY / "train.sbatch")
    loopback = {
        "MASTER_ADDR": "127.0.0.1",
        "PET_LOCAL_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    status = sbatch(*asked, *script, "--steps", 2, *flags, "b.pt", **loopback)
    assert status == 0, (tmp_path / "train.log").read_text()
    log = (tmp_path / "train.log").read_text()
    assert "on 2 process" in log
    first = list(map(float, re.findall(r"step \d loss (\S+)", log)))
    rest, _ = example("train_loop", prepared["prose"], "--steps", 4, *flags, "b.pt")
    assert first + rest == pytest.approx(unbroken, abs=1e-3)


@pytest.mark.sharedfs
@pytest.mark.slow
def test_training_on_two_clients_is_killed_and_resumes(example, prepared, model, hosts):
    shutil.copytree(prepared["prose"], hosts.head / "prose")
    flags = ("--batch-size", 4, "--seq-len", 16, "--pack", "pool", "--save-every", 2)
    unbroken, _ = example(
        "train_loop", prepared["prose"], *flags, "--steps", 8, "--checkpoint", "a"
    )

    def start(*clients):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
        script = (sys.executable, EXAMPLES / "train_loop.py", "prose", "--model", model, *flags)
        script += ("--learning-rate", 0.01, "--steps", 8, "--checkpoint", "b")
        return [
            subprocess.Popen(
                list(map(str, script)),
                cwd=client,
                env=os.environ | meeting | {"RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"},
                stdout=subprocess.PIPE,
                text=True,
            )
            for rank, client in enumerate(clients)
        ]

    ranks = start(hosts.n1, hosts.n2)
    assert any(line.startswith("step 3 ") for line in ranks[0].stdout)
    for rank in ranks:
        rank.kill()
        rank.communicate()
    printed = "".join(rank.communicate()[0] for rank in start(hosts.n2, hosts.n1))
    first = int(re.search(r"From step (\d)", printed)[1])
    losses = list(map(float, re.findall(r"step \d loss (\S+)", printed)))
    assert 0 < first < 8 and losses == pytest.approx(unbroken[first:], abs=1e-3)


def test_numpy_batches_import_no_torch(prepared):
    command = [sys.executable, "-X", "importtime", EXAMPLES / "numpy_batches.py", prepared["prose"]]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    losses = list(map(float, re.findall(r"loss (\S+)", result.stdout)))
    assert losses[-1] < losses[0] - 3
    assert not re.search(r"\| +torch\b", result.stderr)
