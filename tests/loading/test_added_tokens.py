"""A model learns the tokens that an output adds, also through adapters and on several ranks."""

import subprocess
import sys

import pytest
import torch
import trl
from peft import LoraConfig
from support.chats import chat
from support.tiny import saved_model, tiny_model

import prepkit

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:::(trl|peft)")

CHATML = {
    "chat_template": "chatml",
    "add_tokens": "<|im_start|>,<|im_end|>",
    "eos_token": "<|im_end|>",
}
END = 50258
SETTINGS = {"use_cpu": True, "bf16": False, "report_to": "none", "max_steps": 2}
PAIRS = [{"prompt": chat(f"Fog {n}?"), "chosen": "No.", "rejected": "A boat."} for n in range(4)]
TWO_RANKS = f"""
import sys, prepkit, trl
args = trl.DPOConfig(sys.argv[3], precompute_ref_log_probs=True, **{SETTINGS})
prepkit.trainer(trl.DPOTrainer, sys.argv[1], sys.argv[2], args).train()
"""


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return str(saved_model(tmp_path_factory.mktemp("base"), "llama", tokenizer="gpt2"))


@pytest.fixture(scope="module")
def chats(build):
    return build("sft", [{"messages": chat("Fog?", "No")}] * 8, "gpt2", **CHATML).path


@pytest.mark.quick_one_in(3)
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"modules_to_save": ["lm_head"]}, {"trainable_token_indices": [END]}]
)
def test_lora_moves_the_new_end_tokens_embedding(chats, tmp_path, options, is_tied):
    model = saved_model(tmp_path / "m", "llama", tokenizer="gpt2", tie_word_embeddings=is_tied)
    args = trl.SFTConfig(str(tmp_path), learning_rate=0.01, **SETTINGS)
    lora = LoraConfig(task_type="CAUSAL_LM", **options)
    trainer = prepkit.trainer(trl.SFTTrainer, chats, str(model), args, peft_config=lora)

    @torch.no_grad()
    def rows_of_the_end_token():
        read = trainer.model.get_input_embeddings()(torch.tensor([END]))
        return read.clone(), trainer.model.get_output_embeddings()(torch.eye(8))[:, END]

    before = rows_of_the_end_token()
    trainer.train()
    assert not any(map(torch.equal, before, rows_of_the_end_token()))


def test_reference_log_probabilities_are_computed_with_the_added_tokens(build, base, tmp_path):
    output = build("dpo", PAIRS, "gpt2", **CHATML).path
    args = trl.DPOConfig(
        str(tmp_path), precompute_ref_log_probs=True, **SETTINGS | {"max_steps": 1}
    )
    loss = prepkit.trainer(trl.DPOTrainer, output, base, args).train().training_loss
    assert loss == pytest.approx(0.6931, abs=1e-3)  # a model that equals its reference


def test_kept_reference_log_probabilities_are_used(build, base, tmp_path):
    kept = {"ref_chosen_logps": -1.5, "ref_rejected_logps": -2.5}
    pairs = [{"prompt": "Fog", "chosen": " no", "rejected": " yes"} | kept] * 4
    output = build("dpo", pairs, "gpt2", keep_columns=",".join(kept)).path
    args = trl.DPOConfig(str(tmp_path), precompute_ref_log_probs=True, **SETTINGS)
    trainer = prepkit.trainer(trl.DPOTrainer, output, base, args)
    assert trainer.train_dataset[0]["ref_chosen_logps"] == -1.5
    assert trainer.train().training_loss > 0


@pytest.mark.slow
def test_two_ranks_share_the_reference_log_probabilities(build, base, tmp_path):
    (tmp_path / "train.py").write_text(TWO_RANKS)
    launcher = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2")
    meeting = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    output = build("dpo", PAIRS, "gpt2", **CHATML).path
    result = subprocess.run(
        [*launcher, *meeting, tmp_path / "train.py", output, base, tmp_path / "out"],
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr


def test_adapters_that_froze_the_embeddings_are_refused(chats, tmp_path):
    from peft import get_peft_model

    model = tiny_model("llama", tokenizer="gpt2")
    model.resize_token_embeddings(END + 1)
    frozen, args = get_peft_model(model, LoraConfig()), trl.SFTConfig(str(tmp_path), **SETTINGS)
    with pytest.raises(prepkit.InputError, match="never learn"):
        prepkit.trainer(trl.SFTTrainer, chats, frozen, args)
