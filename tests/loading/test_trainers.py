"""prepkit's rows equal what TRL's trainers prepare themselves, and reach them unchanged."""

import json

import datasets
import pytest
import trl
from support import DATA, auto_tokenizer
from support.chats import assistant, chat
from support.marks import slow
from support.tiny import saved_model

import prepkit

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:::trl")

ROLES = {"human": "user", "gpt": "assistant", "system": "system"}
PLAIN = [
    {"prompt": f"The sky at {n} is", "chosen": " blue.", "rejected": " green."} for n in range(4)
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(saved_model(tmp_path_factory.mktemp("model"), "llama", tokenizer="smollm2"))


@pytest.fixture
def config(tmp_path):
    def make(family, **more):
        settings = {"use_cpu": True, "bf16": False, "report_to": "none", "max_steps": 1}
        return getattr(trl, f"{family}Config")(
            str(tmp_path), per_device_train_batch_size=2, **settings, **more
        )

    return make


def real_pairs():
    def turns(found):
        return [{"role": ROLES[turn["from"]], "content": turn["value"]} for turn in found]

    rows = json.loads((DATA / "original/preference/dpo_en_demo.json").read_bytes())
    return [
        {
            "prompt": turns(r["conversations"]),
            "chosen": turns([r["chosen"]]),
            "rejected": turns([r["rejected"]]),
        }
        for r in rows
    ]


@pytest.mark.data
@pytest.mark.parametrize("form", ["chats", slow("plain")])
@pytest.mark.parametrize(
    ("family", "columns"),
    [
        ("DPO", ["prompt_ids", "chosen_ids", "rejected_ids"]),
        ("Reward", ["chosen_ids", "rejected_ids", "margin"]),
        ("KTO", ["prompt_ids", "completion_ids", "KL_completion_ids", "label"]),
    ],
)
def test_the_rows_are_those_that_trl_prepares(build, model, config, family, columns, form):
    records = real_pairs() if form == "chats" else PLAIN
    if family == "Reward":
        records = [record | {"margin": n / 4} for n, record in enumerate(records)]
    if family == "KTO" and form == "chats":
        rows = json.loads((DATA / "original/messages/kto_en_demo.json").read_bytes())
        records = [
            {"prompt": r["messages"][:-1], "completion": r["messages"][-1:], "label": r["label"]}
            for r in rows
        ]
    elif family == "KTO":
        records = [
            {"prompt": r["prompt"], "completion": r["chosen"], "label": n > 1}
            for n, r in enumerate(records)
        ]
    kind, made = getattr(trl, f"{family}Trainer"), build(family.lower(), records, seq_len=16384)
    theirs = kind(
        model,
        args=config(family, max_length=None),
        train_dataset=datasets.Dataset.from_list(records),
    )
    ours = prepkit.trainer(kind, made.path, model, config(family))
    assert isinstance(ours, kind)
    assert ours.args.max_length is None
    assert (
        ours.train_dataset.select_columns(columns)[:]
        == theirs.train_dataset.select_columns(columns)[:]
    )


def test_an_encoder_scores_a_prompt_beside_each_answer(build, config, cli, tmp_path):
    records = [
        {
            "prompt": chat("Fog?"),
            "chosen": [assistant("No")],
            "rejected": [assistant("Yes, a lot")],
            "margin": 2,
        }
    ] * 2
    made = build("reward", records, "bert")
    expected = auto_tokenizer("bert")(["Fog?"] * 2, ["No", "Yes, a lot"])
    row = made.rows[0]
    assert [row["chosen_ids"], row["rejected_ids"]] == expected.input_ids
    assert [row["token_type_ids"], row["rejected_token_type_ids"]] == expected.token_type_ids
    bert = str(saved_model(tmp_path / "bert", "bert", "SequenceClassification", num_labels=1))
    assert prepkit.trainer(
        trl.RewardTrainer, made.path, bert, config("Reward")
    ).train().training_loss == pytest.approx(2.127, abs=0.01)
    assert cli("check", made.path, "--model", bert).returncode == 0


def test_what_a_trainer_would_misread_is_refused(build, model, config, cli):
    pairs = build("dpo", PLAIN).path
    assert "--recipe reward" in cli("inspect", pairs).stdout
    for kind, args, message in (
        (trl.RewardTrainer, None, "Prepare it with --recipe reward"),
        (trl.DPOTrainer, config("DPO", max_length=64), "max_length=64 would cut rows"),
        (trl.DPOTrainer, config("KTO"), "must be a DPOConfig"),
        (dict, None, "takes one of TRL's"),
    ):
        with pytest.raises(prepkit.InputError, match=message):
            prepkit.trainer(kind, pairs, model, args)
    with pytest.raises(prepkit.InputError, match="has other ids"):
        prepkit.trainer(trl.DPOTrainer, build("dpo", PLAIN, "gpt2").path, model, config("DPO"))


@pytest.mark.parametrize("kind", ["bloom", "mamba", "lfm2"])
def test_packing_is_refused_for_a_model_that_leaks(prepared, config, tmp_path, kind):
    model = str(saved_model(tmp_path / "m", kind, tokenizer="gpt2", initializer_range=0.5))
    with pytest.raises(prepkit.InputError, match="Leave pack= out"):
        prepkit.trainer(trl.SFTTrainer, prepared["pairs"], model, config("SFT"), pack="best_fit")


@pytest.mark.slow
def test_a_base_model_gets_the_added_tokens(build, config, tmp_path):
    tokens = {"add_tokens": "<|im_start|>,<|im_end|>", "eos_token": "<|im_end|>"}
    made = build(
        "sft", [{"messages": chat("Fog?", "No")}] * 8, "gpt2", chat_template="chatml", **tokens
    )
    trainer = prepkit.trainer(
        trl.SFTTrainer,
        made.path,
        str(saved_model(tmp_path / "m", "gpt2")),
        config("SFT"),
        eval_split="train",
    )
    assert trainer.train().training_loss > 0 < trainer.evaluate()["eval_loss"]
    assert trainer.model.get_input_embeddings().num_embeddings == 50259
    assert trainer.model.generation_config.eos_token_id[0] == 50258
