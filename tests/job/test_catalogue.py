"""Every task × every alias on real rows, against `datasets`, AutoTokenizer and real models.

The first 60 records of each split by default; PREPKIT_TEST_ALL=1 takes them all.
"""

import math
import os
import re
from functools import cache

import pytest
import torch
import transformers
from support import LLAMA, MIRROR, auto_tokenizer, manifest, plain_ids, stored
from support.marks import slow
from support.tiny import tiny_model

import prepkit

pytestmark = pytest.mark.data

LIMIT = None if os.environ.get("PREPKIT_TEST_ALL") else 60
ENCODERS, CAUSAL = ["bert", "distilbert", "roberta"], ["gpt2", "llama"]
MODELS = [*ENCODERS, "t5", *CAUSAL]
PAIR = ("sentence1", "sentence2")
TEXTS = {
    "sst2": ("sentence",),
    "cola": ("sentence",),
    "mrpc": PAIR,
    "rte": PAIR,
    "stsb": PAIR,
    "wnli": PAIR,
    "qqp": ("question1", "question2"),
    "qnli": ("question", "sentence"),
    "mnli": ("premise", "hypothesis"),
}


@pytest.fixture(scope="module")
def outputs(new_save_dir):
    limit = {"limit": LIMIT} if LIMIT else {}
    made = prepkit.prepare(
        all=True, models=["all", LLAMA], data_root=MIRROR, save_dir=new_save_dir(), **limit
    )
    assert len(made) == 17 * 6
    return made


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    from datasets import load_dataset

    folder = tmp_path_factory.mktemp("datasets")

    @cache
    def load(repo, config, limit=LIMIT):
        splits = load_dataset(str(MIRROR / repo), config, cache_dir=folder)
        return {
            name: rows.take(min(limit or len(rows), len(rows))) for name, rows in splits.items()
        }

    return load


def columns(rows, *names):
    return [list(rows[name]) for name in names]


@pytest.mark.parametrize("task", [*TEXTS, "imdb"])
def test_classification(outputs, source, task):
    from datasets import load_from_disk

    is_imdb = task == "imdb"
    splits = source("stanfordnlp/imdb", "plain_text") if is_imdb else source("nyu-mll/glue", task)
    names, seq_len = (("text",), 512) if is_imdb else (TEXTS[task], 128)
    for model in ENCODERS + CAUSAL:
        ours = load_from_disk(outputs[f"{model}/{'classify' if is_imdb else 'glue'}_{task}"])
        assert set(ours) == set(splits)
        for split, rows in splits.items():
            expected = auto_tokenizer(model)(
                *columns(rows, *names), truncation=True, max_length=seq_len
            )
            found = ours[split].to_dict()
            labels = found.pop("labels")
            assert found == {name: expected[name] for name in expected if name != "attention_mask"}
            assert [-1 if math.isnan(label) else label for label in labels] == list(rows["label"])
            assert ours[split].features["labels"] == rows.features["label"]


@pytest.mark.parametrize("task", TEXTS)
def test_glue_as_text_to_text(outputs, source, task):
    t5 = auto_tokenizer("t5")
    order = TEXTS[task][::-1] if task == "mnli" else TEXTS[task]
    for split, rows in source("nyu-mll/glue", task).items():
        prompts = [" ".join([task, *(f"{name}: {row[name]}" for name in order)]) for row in rows]
        found = stored(outputs[f"t5/glue_{task}"], split)
        assert found["input_ids"] == t5(prompts, truncation=True, max_length=128).input_ids
        for label, answer in zip(rows["label"], t5.batch_decode(found["labels"]), strict=True):
            if label < 0:
                assert answer == ""
            elif task == "stsb":
                assert abs(float(answer.removesuffix("</s>")) - label) < 0.1001
            else:
                assert answer == rows.features["label"].names[label] + "</s>"


def test_unlabelled_rows_never_count_as_a_class(outputs):
    for name in ("bert/glue_sst2", "bert/glue_stsb", "t5/glue_rte"):
        info = manifest(outputs[name])["splits"]["test"]
        assert (info["labelled"], info["label_counts"]) == (False, {})
        assert "labels" not in torch.load(outputs[name] / "test.pt", weights_only=True)
        assert "labels" not in prepkit.load(outputs[name], "test")[0]
    assert "labels" in torch.load(outputs["bert/glue_mrpc"] / "test.pt", weights_only=True)


def articles(lines):
    text = "".join(line or "\0" for line in lines)
    return [a.replace("\0", "") for a in re.split(r"\0(?= = [^=][^\n]* = \n\0)", text)[1:]]


@pytest.mark.parametrize("task", ["wikitext2", "wikitext103", "ptb", "c4"])
def test_language_modelling(outputs, source, task):
    if task.startswith("wikitext"):
        splits = source("Salesforce/wikitext", f"wikitext-{task[8:]}-raw-v1", None)
        documents = {split: articles(rows["text"])[:LIMIT] for split, rows in splits.items()}
        assert len(documents["validation"]) == len(documents["test"]) == 60  # as published
        documents = {"validation": documents["validation"][:8]} if LIMIT else documents
    elif task == "ptb":
        splits = source("ptb-text-only/ptb_text_only", "penn_treebank")
        documents = {split: list(rows["sentence"]) for split, rows in splits.items()}
    else:  # one shard of train's four
        documents = {
            split: list(rows["text"])[:150] for split, rows in source("allenai/c4", "en").items()
        }
    for model in MODELS:
        tokenizer, output = auto_tokenizer(model), outputs[f"{model}/lm_{task}"]
        start = [tokenizer.bos_token_id] * (model == "llama")
        end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        for split, texts in documents.items():
            rows = stored(output, split)["input_ids"]
            expected = [[*start, *ids, end] for ids in plain_ids(model, texts)]
            assert (rows[:8] if LIMIT and "wiki" in task else rows) == expected
            blocks = torch.load(output / f"{split}.pt", weights_only=True)
            real = blocks["attention_mask"].bool()
            if model not in CAUSAL:  # one seeded draw of the objective that suits the model
                drawn = next(iter(prepkit.loader(prepkit.load(output, split), 4, shuffle=False)))
                assert torch.equal(blocks["input_ids"][:4], drawn["input_ids"])
                noise = tokenizer.convert_tokens_to_ids(tokenizer.mask_token or "<extra_id_0>")
                assert (blocks["input_ids"] == noise).any(1).float().mean() > 0.9
                continue
            assert blocks["input_ids"][real].tolist() == [token for row in rows for token in row]
            assert torch.equal(blocks["labels"], blocks["input_ids"].masked_fill(~real, -100))


@pytest.mark.parametrize("model", ENCODERS + CAUSAL)
def test_squad_windows_and_spans(outputs, source, model):
    tokenizer = auto_tokenizer(model)
    for split, rows in source("rajpurkar/squad_v2", "squad_v2").items():
        expected = tokenizer(
            *columns(rows, "question", "context"),
            truncation="only_second",
            max_length=384,
            stride=128,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        found, examples = stored(outputs[f"{model}/qa_squad_v2"], split), rows.to_list()
        assert found["input_ids"] == expected.input_ids
        assert found.get("token_type_ids") == expected.get("token_type_ids")
        for at, origin in enumerate(expected.overflow_to_sample_mapping):
            example, offsets = examples[origin], found["offset_mapping"][at]
            sides = zip(expected.offset_mapping[at], expected.sequence_ids(at), strict=True)
            assert offsets == [list(span) if side == 1 else None for span, side in sides]
            assert found["example_id"][at] == example["id"]
            label = found["start_positions"][at], found["end_positions"][at]
            covering = []
            for text, start in list(zip(*example["answers"].values(), strict=True))[:1]:
                start, stop = start + len(text) - len(text.lstrip()), start + len(text.rstrip())
                firsts = [i for i, span in enumerate(offsets) if span and span[0] <= start]
                lasts = [i for i, span in enumerate(offsets) if span and span[1] >= stop]
                covering = [(i, j) for i in firsts[-5:] for j in lasts[:5] if i <= j]
            if covering:
                assert label in covering
                assert label[1] - label[0] == min(j - i for i, j in covering)
            else:
                assert label == (0, 0)


def test_squad_as_text_to_text(outputs, source):
    t5 = auto_tokenizer("t5")
    for split, rows in source("rajpurkar/squad_v2", "squad_v2").items():
        found = stored(outputs["t5/qa_squad_v2"], split)
        windows = {}
        for name, ids, labels in zip(
            found["example_id"], found["input_ids"], found["labels"], strict=True
        ):
            windows.setdefault(name, []).append((ids, labels))
        for row in rows:
            whole = t5(
                f"question: {row['question']} context: {row['context']}", verbose=False
            ).input_ids
            answer = t5((row["answers"]["text"] or ["unanswerable"])[0]).input_ids
            own = windows[row["id"]]
            assert own[0][0] == [*whole[:-1][:383], 1]
            assert own[-1][0][-50:] == whole[-50:]
            assert answer in [labels for _, labels in own]


def assert_prompted(found, model, split, prompts, answers):
    tokenizer = auto_tokenizer(model)
    assert len(found["labels"]) == len(prompts)
    for ids, labels, prompt, answer in zip(
        found["input_ids"], found["labels"], prompts, answers, strict=True
    ):
        if model == "t5":
            assert ids == tokenizer(prompt, verbose=False).input_ids[-512:]
            assert labels == tokenizer(answer).input_ids
            continue
        bos = [tokenizer.bos_token_id] * (model == "llama")
        (whole,) = plain_ids(model, [f"{prompt} {answer}"])
        if split == "train":  # only there may a long prompt lose its start
            whole = whole[-(511 - len(bos)) :]
        assert ids == [*bos, *whole, tokenizer.eos_token_id]
        trained = [label for label in labels if label != -100]
        assert labels == [-100] * (len(ids) - len(trained)) + ids[-len(trained) :]
        assert tokenizer.decode(trained).lstrip() == answer + tokenizer.eos_token


@pytest.mark.parametrize("model", MODELS)
def test_gsm8k(outputs, source, model):
    for split, rows in source("openai/gsm8k", "main").items():
        found = stored(outputs[f"{model}/qa_gsm8k"], split)
        questions, answers = columns(rows, "question", "answer")
        if model in ENCODERS:
            expected = auto_tokenizer(model)(
                questions, answers, truncation="only_first", max_length=512
            )
            assert found["input_ids"] == expected.input_ids
        else:
            prompts = [f"Question: {question}\nAnswer:" for question in questions]
            assert_prompted(found, model, split, prompts, answers)


@pytest.mark.parametrize("model", MODELS)
def test_mmlu(outputs, source, model):
    for split, rows in source("cais/mmlu", "all").items():
        found = stored(outputs[f"{model}/qa_mmlu"], split)
        assert found["subject"] == list(rows["subject"])
        assert found["labels" if model in ENCODERS else "source_label"] == list(rows["answer"])
        if model in ENCODERS:
            for ids, row in zip(found["input_ids"], rows, strict=True):
                pairs = [row["question"]] * 4, row["choices"]
                assert (
                    ids
                    == auto_tokenizer(model)(
                        *pairs, truncation="only_first", max_length=512
                    ).input_ids
                )
        else:
            form = "{}\nA. {}\nB. {}\nC. {}\nD. {}\nAnswer:"
            prompts = [form.format(row["question"], *row["choices"]) for row in rows]
            letters = ["ABCD"[answer] for answer in rows["answer"]]
            assert_prompted(found, model, split, prompts, letters)


def head_for(model, task):
    if model == "t5":
        return "Seq2SeqLM"
    if task.startswith(("glue_", "classify_")):
        return "SequenceClassification"
    if task == "qa_squad_v2":
        return "QuestionAnswering"
    return "CausalLM" if model in CAUSAL else "MultipleChoice" if task == "qa_mmlu" else "MaskedLM"


@pytest.mark.parametrize(
    "model", ["bert", "t5", "gpt2", *map(slow, ("distilbert", "roberta", "llama"))]
)
def test_a_tiny_model_takes_every_task(outputs, model):
    checked = 0
    for name, output in outputs.items():
        if not name.startswith(f"{model}/"):
            continue
        head, described = head_for(model, output.name), manifest(output)
        classes = 2 if head == "QuestionAnswering" else len(described["label_names"]) or 1
        network = tiny_model(model, head, num_labels=classes)
        labelled = [split for split, info in described["splits"].items() if info["labelled"]]
        for split in labelled[-1:] if LIMIT else labelled:
            saved = torch.load(output / f"{split}.pt", weights_only=True, mmap=True)
            batches = (
                {k: v[-2:] for k, v in saved.items()},
                next(iter(prepkit.loader(prepkit.load(output, split), 2))),
            )
            with torch.no_grad():
                assert all(network(**batch).loss.isfinite() for batch in batches), (name, split)
            checked += 1
    assert checked >= (17 if LIMIT else 40)


def test_a_finetuned_model_gets_its_published_score(outputs):
    output = outputs["distilbert/glue_sst2"]
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    saved = torch.load(output / "validation.pt", weights_only=True)
    lengths, right = saved["attention_mask"].sum(1), 0
    for rows in lengths.argsort().split(32):  # by length and without the padding, for speed
        batch = {k: v[rows, : lengths[rows].max()] for k, v in saved.items() if k != "labels"}
        with torch.no_grad():
            right += int((model(**batch).logits.argmax(1) == saved["labels"][rows]).sum())
    assert (right, len(lengths)) == (794, 872) if LIMIT is None else right > 0.88 * LIMIT


@pytest.mark.parametrize(
    "task", ["sst2", "mnli", *map(slow, ("cola", "mrpc", "qqp", "qnli", "rte"))]
)
def test_the_real_t5_knows_the_prompts_and_label_words(outputs, task):
    model = cache(transformers.AutoModelForSeq2SeqLM.from_pretrained)("google-t5/t5-small")
    batch = next(iter(prepkit.loader(prepkit.load(outputs[f"t5/glue_{task}"]), 12, shuffle=False)))
    with torch.no_grad():
        assert model(**batch).loss < 0.5  # other words or prompts give 3 to 15


def test_subjects_and_shards(run, save_dir, source):
    usual = ("--models", "gpt2", "--data-root", MIRROR, "--format", "arrow")
    run("--tasks", "mmlu,c4", "--subjects", "astronomy,anatomy", "--c4-shards", 3, *usual)
    subjects = [
        s
        for s in source("cais/mmlu", "all", None)["test"]["subject"]
        if s in ("anatomy", "astronomy")
    ]
    assert stored(save_dir / "gpt2/qa_mmlu", "test")["subject"] == subjects
    assert manifest(save_dir / "gpt2/lm_c4")["splits"]["train"]["rows"] == 450
    assert (
        "Did you mean 'anatomy'?"
        in run("--tasks", "mmlu", "--subjects", "anatomi", *usual, expect=2).stderr
    )
    assert "3 shards by 1" in run("--tasks", "c4", *usual, expect=2).stderr
    assert (
        "more subjects by fewer"
        in run("--tasks", "mmlu", "--subjects", "anatomy", *usual, expect=2).stderr
    )
    assert "lacks shard 4" in run("--tasks", "c4", "--c4-shards", 5, *usual, expect=2).stderr
