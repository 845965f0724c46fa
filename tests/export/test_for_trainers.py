"""Mixtures, and the forms that other trainers read."""

import json
from collections import Counter

import datasets
import pyarrow.parquet as pq
import pytest
import yaml
from support import ROOT, TOKENIZERS, auto_tokenizer
from support.chats import assistant, chat, tool_chat
from support.mixtures import SOURCES, chats_of, prepared_job
from support.other_tools import run_with

import prepkit

SUMS = [
    {"question": f"What is {n} more than 999?", "answer": f"Add.\n#### {999 + n:,}"} for n in (1, 2)
]
PAIRS = [
    {
        "prompt": chat("Tide?", "Six.", f"And {n}?"),
        "chosen": [assistant("Noon.")],
        "rejected": [assistant("No.")],
    }
    for n in range(2)
]
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def job(build, tmp_path_factory):
    return prepared_job(build, tmp_path_factory.mktemp("job"))


@pytest.fixture
def export(cli, tmp_path):
    def call(output, format_, *flags, expect=0):
        result = cli(
            "export", output, "--format", format_, "--to", tmp_path / "out", "--overwrite", *flags
        )
        assert result.returncode == expect, result
        return result.stderr if expect else tmp_path / "out"

    return call


def lines_of(path):
    return list(map(json.loads, path.read_text().splitlines()))


def test_a_job_is_one_dataset_of_text_or_of_ids(job, export, tmp_path):
    folder = export(job, "jsonl")
    splits = datasets.load_dataset(str(folder), cache_dir=tmp_path / "cache")
    assert (len(splits["train"]), len(splits["validation"])) == (21, 5)
    for name, count in SOURCES.items():
        assert [r["messages"] for r in splits["train"] if r["source"] == name] == chats_of(
            name, count
        )
    assert set(splits["train"]["source"][:7]) == set(SOURCES)
    table = pq.read_table(export(job, "parquet") / "train.parquet")
    assert table["labels"].to_pylist() == list(prepkit.load_mix(job).to_hf()["labels"])


def test_a_weighted_mixture_is_written_as_it_is_drawn(job, export):
    path = job.with_name("mixed.toml")
    path.write_text(job.read_text() + "\n[mix]\nweights = {tides = 1, gulls = 3}\n")
    assert "has no end" in export(path, "jsonl", expect=2)
    path.write_text(path.read_text() + "rows = 16")
    rows = lines_of(export(path, "jsonl") / "train-00000-of-00001.jsonl")
    drawn = prepkit.load_mix(path).to_hf()
    assert Counter((r["source"], int(r["id"])) for r in rows) == Counter(
        zip(drawn["source"], drawn["id"], strict=True)
    )


def test_verl_gets_prompts_and_final_answers(build, export):
    made = build("grpo", SUMS, chat_template="chatml")
    first, second = pq.read_table(export(made.path, "verl") / "train.parquet").to_pylist()
    assert first["prompt"] == chat(SUMS[0]["question"])
    assert first["reward_model"] == {"style": "rule", "ground_truth": "1000"}
    assert second["extra_info"] == {"answer": SUMS[1]["answer"], "split": "train", "index": 1}
    assert "--recipe grpo" in export(build("dpo", PAIRS).path, "verl", expect=2)
    assert "no answer for a reward" in export(
        build("grpo", [{"prompt": "Hm"}]).path, "verl", expect=2
    )


def test_a_chat_that_a_tool_would_misread_is_refused(build, export):
    made = build("sft", [{"messages": chat("Tide?", "Six.", "Low?", "Noon.")}], train_on="last")
    (row,) = lines_of(export(made.path, "axolotl") / "train.jsonl")
    assert [message["train"] for message in row["messages"]] == [False, False, False, True]
    assert "row 0 of" in export(made.path, "llamafactory", expect=2)
    twice = build("sft", [{"messages": [*chat("Tide?"), *chat("Well?", "Six.")]}])
    assert "do not alternate" in export(twice.path, "llamafactory", expect=2)


@pytest.mark.slow
def test_verls_own_dataset_and_reward(build, export, tmp_path_factory):
    folder = export(build("grpo", SUMS, chat_template="chatml").path, "verl")
    code = """
without_init("verl", "verl.utils", "verl.utils.dataset", "verl.utils.reward_score")
from omegaconf import OmegaConf
from transformers import AutoTokenizer
from verl.utils.dataset.rl_dataset import RLHFDataset
from verl.utils.reward_score.gsm8k import compute_score
config = OmegaConf.create({"cache_dir": given["cache"], "filter_overlong_prompts_workers": 1})
rows = RLHFDataset(given["file"], AutoTokenizer.from_pretrained(given["model"]), config)
result = [
    [r["raw_prompt"], r["index"], compute_score("#### 1,000", r["reward_model"]["ground_truth"])]
    for r in (rows[0], rows[1])
]
"""
    given = {
        "file": folder / "train.parquet",
        "model": TOKENIZERS["smollm2"],
        "cache": folder / "c",
    }
    assert run_with("verl", code, given, tmp_path_factory) == [
        [chat(record["question"]), n, 1 - n] for n, record in enumerate(SUMS)
    ]


@pytest.mark.slow
def test_axolotls_own_strategies(build, export, tmp_path_factory):
    start = """
without_init("axolotl.prompt_strategies.dpo", "axolotl.utils.data")
from axolotl.utils.dict import DictDefault
from transformers import AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(given["model"])
config = DictDefault(given["config"] | {"sequence_len": 512, "chat_template": "tokenizer_default"})
row = json.loads(open(config.datasets[0].path).readline())
"""

    def through_axolotl(made, code):
        config = yaml.safe_load((export(made.path, "axolotl") / "axolotl.yaml").read_text())
        given = {"config": config, "model": TOKENIZERS["smollm2"]}
        return run_with("axolotl", start + code, given, tmp_path_factory)

    made = build("sft", [{"messages": chat("Tide?", "Six.", "Low?", "Noon.")}], train_on="last")
    code = """
from axolotl.prompt_strategies.chat_template import load
result = load(tokenizer, config, config.datasets[0]).tokenize_prompt(row)
"""
    result = through_axolotl(made, code)
    assert (result["input_ids"], result["labels"]) == (
        made.rows[0]["input_ids"],
        made.rows[0]["labels"],
    )
    made = build("dpo", PAIRS)
    code = """
from axolotl.prompt_strategies.dpo.chat_template import default
transform = default(config)
result = (transform[0] if isinstance(transform, tuple) else transform)(row, tokenizer)
"""
    result, decode = through_axolotl(made, code), auto_tokenizer("smollm2").decode
    for side in ("prompt", "chosen", "rejected"):
        assert result[side].strip() == decode(made.rows[0][f"{side}_ids"]).strip()


@pytest.mark.slow
def test_llama_factorys_own_converter(build, export, tmp_path_factory):
    code = """
without_init("llamafactory", "llamafactory.data")
from llamafactory.data.converter import get_dataset_converter
from llamafactory.data.parser import get_dataset_list
(described,) = get_dataset_list(["train"], given)
row = json.loads(open(os.path.join(given, described.dataset_name)).readline())
result = get_dataset_converter(described.formatting, described, None)(row)
"""

    def converted(made):
        return run_with("llamafactory", code, export(made.path, "llamafactory"), tmp_path_factory)

    result = converted(build("dpo", PAIRS))
    assert result["_prompt"] == PAIRS[0]["prompt"]
    assert result["_response"] == PAIRS[0]["chosen"] + PAIRS[0]["rejected"]
    record = {"messages": tool_chat(port="Wick"), "tools": TOOLS}
    result = converted(build("sft", [record], chat_template="chatml"))
    assert [turn["role"] for turn in result["_prompt"]] == ["user", "function", "observation"]
    assert json.loads(result["_prompt"][1]["content"]) == [
        {"name": "tide", "arguments": {"port": "Wick"}}
    ]
    assert json.loads(result["_tools"]) == [TOOLS[0]["function"]]


@pytest.mark.slow
def test_torchtitans_own_collator_takes_the_examples_rows(prepared, tmp_path_factory):
    code = """
from unittest.mock import MagicMock
import torch.distributed.pipelining as pipelining
# Its models want a nightly torch, and its collator imports one function from among them.
pipelining.__getattr__ = lambda name: MagicMock()
without_init("torchtitan.models", "torchtitan.models.deepseek_v3")
from itertools import islice
from examples.torchtitan import PrepkitDataLoader

def loader(ranks, rank):
    sizes = {"max_context_length": 16, "num_tokens_per_microbatch": 64 // ranks}
    config = PrepkitDataLoader.Config(data=given)
    return config.build(dp_world_size=ranks, dp_rank=rank, tokenizer=None, **sizes)

one = loader(1, 0)
batches = iter(one)
next(batches)
state, second = one.state_dict(), next(batches)
two = [loader(2, rank) for rank in (0, 1)]
for each in two:
    each.load_state_dict(state)
result = [getattr(second, name).tolist() for name in ("input", "labels", "positions")]
result += [[token for each in two for token in next(iter(each)).input.tolist()]]
"""
    ids, labels, positions, resumed = run_with(
        "torchtitan", code, prepared["prose"], tmp_path_factory, ROOT
    )
    assert resumed == ids and len(ids) == 64
    for at in (at for at in range(63) if at % 16 < 15):
        is_end = ids[at] == 50256
        assert labels[at] == (-100 if is_end else ids[at + 1])
        assert positions[at + 1] == (0 if is_end else positions[at] + 1)
