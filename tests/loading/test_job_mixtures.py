"""A job's outputs as one mixture: for a trainer, as a table, and named beside a checkpoint."""

import json
from collections import Counter

import datasets
import pytest
import trl
from hypothesis import given, settings
from hypothesis import strategies as st
from support.mixtures import SOURCES, chats_of, prepared_job
from support.tiny import saved_model

import prepkit

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:::trl")


@pytest.fixture(scope="module")
def job(build, tmp_path_factory):
    return prepared_job(build, tmp_path_factory.mktemp("job"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return str(saved_model(folder, "llama", tokenizer="smollm2", initializer_range=0.3))


def with_mix(job, table):
    path = job.with_name("mixed.toml")
    path.write_text(f"{job.read_text()}\n[mix]\n{table}\n")
    return path


def config(folder, **more):
    usual = {"use_cpu": True, "bf16": False, "report_to": "none", "per_device_train_batch_size": 4}
    return trl.SFTConfig(str(folder), **usual | more)


@settings(max_examples=30)
@given(
    st.sets(st.sampled_from(["prose", "short", "long"]), min_size=1),
    st.integers(2, 200),
    st.integers(0, 9),
)
def test_with_no_weights_each_row_comes_once(prepared, names, seq_len, seed):
    sources = {
        name: prepkit.load(prepared[name], seq_len=seq_len, numpy=True) for name in sorted(names)
    }
    mixture = prepkit.mix(sources, seed=seed)
    (batch,) = prepkit.loader(mixture, 10**5, indices=True)
    assert sorted(zip(batch["source"].tolist(), batch["row"].tolist(), strict=True)) == [
        (number, row) for number, rows in enumerate(sources.values()) for row in range(len(rows))
    ]


def test_the_table_has_the_loaders_rows_and_copies_none(job):
    mixture = prepkit.load_mix(with_mix(job, "weights = {tides = 1, lamps = 5}\nrows = 60"))
    table = mixture.to_hf()
    (batch,) = prepkit.loader(mixture, 60)
    assert mixture.collate(list(table))["labels"].equal(batch["labels"])
    assert Counter(table["source"]) == {"tides": 10, "lamps": 50}
    assert len(table.data) == sum(len(rows) for rows in mixture.sampler.sources.values()) < 60
    assert {type(value) for value in table["id"]} == {int, str}
    endless = prepkit.load_mix(with_mix(job, "weights = {tides = 1, lamps = 5}"))
    assert endless.to_hf(rows=60)["input_ids"] == table["input_ids"]
    with pytest.raises(prepkit.InputError, match="has no end"):
        endless.to_hf()


def test_validation_has_each_row_once_whatever_the_weights(job):
    path = with_mix(job, "weights = {tides = 1, lamps = 9, gulls = 1}")
    assert Counter(prepkit.load_mix(path, split="validation").to_hf()["source"]) == {
        "tides": 3,
        "lamps": 2,
    }


def test_a_job_file_trains_to_trls_own_loss_and_the_model_names_its_data(job, model, tmp_path):
    rows = sum(SOURCES.values())
    settings = config(tmp_path, max_steps=2, save_steps=1, logging_steps=1, learning_rate=0.01)
    settings.per_device_train_batch_size, settings.per_device_eval_batch_size = rows, 1
    ours = prepkit.trainer(trl.SFTTrainer, job, model, settings, eval_split="validation")
    ours.train()
    records = [
        {"prompt": messages[:-1], "completion": messages[-1:]}
        for name, count in SOURCES.items()
        for messages in chats_of(name, count)
    ]
    settings.save_strategy = "no"
    theirs = trl.SFTTrainer(model, settings, train_dataset=datasets.Dataset.from_list(records))
    # TRL also trains the line break after the end token, which no model is ever asked for.
    theirs.train_dataset = theirs.train_dataset.map(lambda r: {"labels": [*r["labels"][:-1], -100]})
    theirs.train()
    losses = [[entry["loss"] for entry in t.state.log_history[:2]] for t in (ours, theirs)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4) and losses[0][1] < losses[0][0]

    metrics = ours.evaluate()
    by_source = 3 * metrics["eval_tides_loss"] + 2 * metrics["eval_lamps_loss"]
    assert metrics["eval_loss"] == pytest.approx(by_source / 5)
    ours.save_model()
    for folder in (tmp_path, tmp_path / "checkpoint-1"):
        record = json.loads((folder / "prepkit.json").read_bytes())
        assert list(record["eval"]["sources"]) == ["tides", "lamps"]
        for name, source in record["train"]["sources"].items():
            rows = prepkit.load(source["output"], version=source["fingerprint"])
            assert len(rows) == source["rows"] == SOURCES[name]
            assert source["command"].startswith("prepkit run ")


def test_a_trainer_follows_a_schedule_for_its_steps(job, model, tmp_path):
    path = with_mix(job, "schedule.0 = {tides = 1, lamps = 0}\nschedule.2 = {tides = 0, lamps = 1}")
    made = prepkit.trainer(trl.SFTTrainer, path, model, config(tmp_path, max_steps=3))
    decode = made.processing_class.decode
    assert ["lamps" in decode(b["input_ids"][0]) for b in made.get_train_dataloader()] == [
        False,
        False,
        True,
    ]
    with pytest.raises(prepkit.InputError, match=r"no end.*max_steps"):
        prepkit.trainer(trl.SFTTrainer, path, model, config(tmp_path))


def test_a_loaded_mixture_trains_packed(job, model, tmp_path):
    mixture = prepkit.load_mix(job, pack="best_fit")
    made = prepkit.trainer(
        trl.SFTTrainer, mixture, model, config(tmp_path), eval_split="validation"
    )
    assert sum(map(len, made.train_dataset["seq_lengths"])) == sum(SOURCES.values())
    assert sum(map(len, made.eval_dataset["tides"]["seq_lengths"])) == 3


def test_a_mixture_that_no_trainer_could_take_says_why(build, model):
    chats = [{"messages": messages} for messages in chats_of("tides", 2)]
    pairs = [{"prompt": "Tide?", "chosen": " Six.", "rejected": " No."}]
    sft = prepkit.load(build("sft", chats).path)
    others = {
        "Two recipes made them, sft and dpo": build("dpo", pairs),
        "the rows of one recipe": build("lm", ["Fog."]),
        "different chat templates": build("sft", chats, chat_template="chatml"),
    }
    for message, other in others.items():
        with pytest.raises(prepkit.InputError, match=message):
            prepkit.trainer(
                trl.SFTTrainer, prepkit.mix({"a": sft, "b": prepkit.load(other.path)}), model
            )
    with pytest.raises(prepkit.InputError, match="plain iterables"):
        prepkit.trainer(trl.SFTTrainer, prepkit.mix({"a": [1]}, {"a": 1}), model)
