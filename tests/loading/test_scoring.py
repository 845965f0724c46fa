"""Scoring a model from an output alone, and examples/evaluate.py."""

import importlib.util
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from support import MIRROR, ROOT, auto_tokenizer, prose
from support.chats import chat, templated
from support.other_tools import run_with
from support.tiny import saved_model

import prepkit

SAMPLE = ROOT / "jobs/sample"


def evaluate(output, model, *flags):
    spec = importlib.util.spec_from_file_location("example", ROOT / "examples/evaluate.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.main(list(map(str, [output, "--model", model, *flags])))


def test_a_chat_gives_the_prompt_of_its_last_answer(build):
    messages = chat("Tide?", "Six.", "And low water?", "At noon , or so.")
    rows = prepkit.load(build("sft", [{"messages": messages}]).path)
    assert rows.prompts() == [templated(messages[:-1], add_generation_prompt=True)]
    assert rows.references() == ["At noon , or so."]


def test_answers_are_found_in_any_window_with_the_source_gone(build, tmp_path):
    context = " ".join(prose(6))
    places = [context.index(f"Entry {n}") for n in (0, 3, 5)]
    records = [
        {
            "question": "Which?",
            "context": context,
            "answers": {"text": [context[at : at + 7], "it"], "answer_start": [at, 0]},
        }
        for at in places
    ]
    records.append(
        {"question": "Who?", "context": context, "answers": {"text": [], "answer_start": []}}
    )
    (data := tmp_path / "qa.json").write_text(json.dumps(records))
    made = build("qa", data, "bert", seq_len=32, stride=8)
    data.unlink()
    rows = prepkit.load(made.path)
    starts, ends = (np.eye(32)[made.columns[f"{side}_positions"]] for side in ("start", "end"))
    for logits in (starts, ends):
        logits[:, 0] /= 2  # a window is surer of an answer than of none
    assert len(rows) > 8
    assert rows.answers(starts, ends, null_threshold=0) == ["Entry 0", "Entry 3", "Entry 5", ""]
    assert rows.references() == [["Entry 0", "it"], ["Entry 3", "it"], ["Entry 5", "it"], []]
    with pytest.raises(prepkit.InputError, match="one for each row"):
        rows.answers(starts[1:], ends[1:])


def test_tags_come_by_word_over_all_windows(build):
    records = [
        {
            "tokens": ["Mara", "Lund", "rowed", "to", "Skerry", "Point"] * n,
            "ner_tags": ["B-PER", "I-PER", "O", "O", "B-LOC", "I-LOC"] * n,
        }
        for n in (4, 1)
    ]
    made = build("ner", records, "bert", seq_len=12, stride=2)
    assert len(made.rows) > 3
    assert prepkit.load(made.path).references() == [record["ner_tags"] for record in records]


def test_letters_and_final_numbers_are_scored_as_a_model_gives_them(build, tmp_path):
    folder = saved_model(tmp_path, "gpt2", initializer_range=1.0)
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(folder),
        auto_tokenizer("gpt2"),
    )
    records = [
        {"question": text, "choices": list("wxyz"), "answer": n % 4}
        for n, text in enumerate(prose(12))
    ]
    made = build("choice", records, "gpt2")
    letters = [tokenizer.encode(f" {letter}")[0] for letter in "ABCD"]
    right = 0
    for record in records:
        ids = tokenizer(
            f"{record['question']}\nA. w\nB. x\nC. y\nD. z\nAnswer:", return_tensors="pt"
        )
        right += model(**ids).logits[0, -1, letters].argmax().item() == record["answer"]
    assert evaluate(made.path, folder, "--split", "train")["correct"] == right

    with torch.no_grad():  # now it says " 7" whatever it is asked
        model.transformer.ln_f.weight[:] = 0
        model.transformer.ln_f.bias[:] = 1
        model.transformer.wte.weight[tokenizer.encode(" 7")] = 99
    model.save_pretrained(folder)
    sums = [{"prompt": "Sum?", "completion": f" 7 or so.\n#### {n}"} for n in ("7", "7.0", "1,007")]
    flags = ("--split", "train", "--max-new-tokens", 2)
    assert evaluate(build("sft", sums, "gpt2").path, folder, *flags)["correct"] == 2


@pytest.mark.slow
@pytest.mark.data
def test_distilbert_gets_its_published_score(save_dir):
    (output,) = prepkit.prepare(
        tasks="sst2", data_root=MIRROR, save_dir=save_dir, format="arrow"
    ).values()
    metrics = evaluate(output, "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    assert (metrics["correct"], metrics["rows"]) == (794, 872)


@pytest.mark.slow
@pytest.mark.data
def test_squad_is_scored_as_by_transformers_own_pipeline(build, tmp_path_factory):
    name = "distilbert/distilbert-base-cased-distilled-squad"
    (path,) = (MIRROR / "rajpurkar/squad_v2/squad_v2").glob("validation*.parquet")
    records = [row for row in pq.read_table(path).to_pylist() if row["answers"]["text"]][::7][:40]
    code = """
from transformers import pipeline
from transformers.data.metrics.squad_metrics import compute_exact, compute_f1
answer = pipeline("question-answering", given["model"], align_to_words=False, max_answer_len=30)
answer.tokenizer.model_input_names = ["input_ids", "attention_mask"]
records = given["records"]
said = [(r, answer(question=r["question"], context=r["context"])["answer"]) for r in records]
result = [
    sum(max(metric(right, text) for right in r["answers"]["text"]) for r, text in said) / len(said)
    for metric in (compute_exact, compute_f1)
]
"""
    metrics = evaluate(build("qa", records, name).path, name, "--split", "train")
    folder = tmp_path_factory.mktemp("squad")
    transformers.AutoModelForQuestionAnswering.from_pretrained(name).save_pretrained(folder)
    auto_tokenizer(name).save_pretrained(folder)
    theirs = run_with(
        "transformers 4", code, {"model": folder, "records": records}, tmp_path_factory
    )
    assert [metrics["exact_match"], metrics["f1"]] == pytest.approx(theirs) and theirs[0] > 0.5


@pytest.mark.slow
def test_entities_are_scored_as_by_transformers_own_pipeline(build):
    from seqeval.metrics import f1_score

    name = "dslim/bert-base-NER"
    made = build("ner", SAMPLE / "sightings.conll", name)
    tag = transformers.pipeline("token-classification", name, ignore_labels=[])
    references, predicted = [], []
    for block in (SAMPLE / "sightings.conll").read_text().strip().split("\n\n"):
        words, tags = zip(*map(str.split, block.splitlines()), strict=True)
        starts = np.cumsum([0, *(len(word) + 1 for word in words[:-1])])
        by_start = {token["start"]: token["entity"] for token in tag(" ".join(words))}
        references.append(list(tags))
        predicted.append([by_start[start] for start in starts])
    assert (
        evaluate(made.path, name, "--split", "train")["f1"] == f1_score(references, predicted) > 0.3
    )
