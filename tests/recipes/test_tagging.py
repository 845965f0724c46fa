"""ner, against `word_ids()` and a real model's entities."""

import re
from functools import cache

import datasets
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from support import MIRROR, TOKENIZERS, WORDS, auto_tokenizer, stored

import prepkit

MODEL = "dslim/bert-base-NER"
SENTENCE, TAGS = (
    ["Ann", "Lee", "left", "Lerwick", "#", "."],
    ["B-PER", "I-PER", "O", "B-LOC", "O", "O"],
)
NAMES = ["O", "B-LOC", "B-PER", "I-PER"]


def first_token_labels(model, words, tags):
    options = {"add_prefix_space": True} if model in ("roberta", "gpt2") else {}
    tokenizer = tokenizer_with(model, **options)
    encoded = tokenizer(words, is_split_into_words=True)
    ids = encoded.word_ids()
    labels = [-100 if w is None or w in ids[:at] else tags[w] for at, w in enumerate(ids)]
    return encoded.input_ids, labels, [-1 if word is None else word for word in ids]


@cache
def tokenizer_with(model, **options):
    return transformers.AutoTokenizer.from_pretrained(TOKENIZERS.get(model, model), **options)


@pytest.fixture(scope="module")
def news():
    """Real sentences, as words."""
    rows = datasets.Dataset.from_parquet(str(next((MIRROR / "nyu-mll/glue/mrpc").glob("train*"))))
    return [sentence.split() for sentence in rows["sentence1"][:200]]


@pytest.mark.data
@pytest.mark.parametrize("model", ["bert", "roberta", "t5", "gpt2"])
def test_real_sentences_equal_word_ids(build, news, model):
    tags = [[len(word) % 3 for word in words] for words in news]
    made = build(
        "ner", [{"tokens": w, "ner_tags": t} for w, t in zip(news, tags, strict=True)], model
    )
    found = [(row["input_ids"], row["labels"], row["word_ids"]) for row in made.rows]
    assert found == [first_token_labels(model, *pair) for pair in zip(news, tags, strict=True)]


@pytest.mark.data
@pytest.mark.slow
def test_a_real_model_finds_the_same_entities_and_its_own_tags_fit(build, cli, news):
    model = transformers.AutoModelForTokenClassification.from_pretrained(MODEL).eval()
    names, sentences = list(model.config.id2label.values()), news[:16]

    def predicted(batch, places):
        with torch.no_grad():
            best = model(**batch).logits.argmax(-1).tolist()
        return [
            [names[row[w.index(n)]] for n in range(len(s))]
            for row, w, s in zip(best, places, sentences, strict=True)
        ]

    theirs = auto_tokenizer(MODEL)(
        sentences, is_split_into_words=True, padding=True, return_tensors="pt"
    )
    tags = predicted(theirs, list(map(theirs.word_ids, range(16))))
    records = [{"tokens": words, "tags": own} for words, own in zip(sentences, tags, strict=True)]
    made = build("ner", records, MODEL, labels=names)
    (batch,) = prepkit.loader(prepkit.load(made.path), 16, shuffle=False)
    assert predicted(batch, made.columns["word_ids"]) == tags
    assert {"B-PER", "B-ORG"} <= {tag for own in tags for tag in own}
    shown = cli("check", made.path, "--model", MODEL).stdout
    assert float(re.search(r"finite \((\S+), as TokenClassification", shown)[1]) < 0.1


CONLL = {
    "2003.txt": "-DOCSTART- -X- O\n\n"
    + "".join(f"{w} NN {t}\n" for w, t in zip(SENTENCE, TAGS, strict=True)),
    "tabs.conll": "\ufeff# id = 1\r\n"
    + "".join(f"{w}\t{t}\r\n" for w, t in zip(SENTENCE, TAGS, strict=True))
    + "\r\n\r\n",
    "numbered.iob": "".join(
        f"{n}\t{w}\t{t}\n" for n, (w, t) in enumerate(zip(SENTENCE, TAGS, strict=True), 1)
    ),
    "ud.conllu": "# text = Ann\n1-2\tAnnLee"
    + "\t_" * 8
    + "\n"
    + "".join(
        f"{n}\t{w}\t_\t{t}" + "\t_" * 6 + "\n"
        for n, (w, t) in enumerate(zip(SENTENCE, TAGS, strict=True), 1)
    ),
    "cells.csv": f'tokens,tags\n"{SENTENCE}","{TAGS}"\n',
    "spaces.tsv": f"sentence\tlabels\n{' '.join(SENTENCE)}\t{' '.join(TAGS)}\n",
}


@pytest.mark.parametrize("name", CONLL)
def test_each_kind_of_file(build, tmp_path, name):
    (tmp_path / name).write_bytes(CONLL[name].encode())
    made = build("ner", tmp_path / name, "bert")
    assert (made.manifest.label_names, "not used" in made.warnings) == (NAMES, False)
    assert made.columns["labels"] == [
        first_token_labels("bert", SENTENCE, list(map(NAMES.index, TAGS)))[1]
    ]


def test_a_word_a_line_in_a_tsv_file_is_given_its_flag(build, tmp_path):
    (tmp_path / "d.tsv").write_text(
        "".join(f"{w}\t{t}\n" for w, t in zip(SENTENCE, TAGS, strict=True))
    )
    assert build.following_advice("ner", tmp_path / "d.tsv", "bert").manifest.label_names == NAMES


def test_declared_classes_are_mapped_by_name(build, tmp_path):
    for split, names in (("train", NAMES), ("test", NAMES[::-1])):
        features = {
            "tokens": datasets.List(datasets.Value("string")),
            "ner_tags": datasets.List(datasets.ClassLabel(names=names)),
        }
        rows = datasets.Dataset.from_dict(
            {"tokens": [SENTENCE], "ner_tags": [TAGS]}, datasets.Features(features)
        )
        rows.to_parquet(tmp_path / f"{split}.parquet")
    made = build("ner", {s: tmp_path / f"{s}.parquet" for s in ("train", "test")}, "bert")
    assert made.manifest.label_names == NAMES
    assert stored(made.path, "test")["labels"] == made.columns["labels"]


@pytest.mark.quick_one_in(2)
@pytest.mark.parametrize("model", ["bert", "roberta"])
@pytest.mark.parametrize(
    "shape", [list, lambda s: dict(zip(("start", "end", "label"), s, strict=True))]
)
def test_character_spans(build, model, shape):
    text, spans = "Anneliese Lee's boat left Lerwick.", [(0, 13, "PER"), (26, 33, "LOC")]
    made = build("ner", [{"text": text, "entities": list(map(shape, spans))}], model)
    (row,) = made.rows
    assert row["input_ids"] == auto_tokenizer(model)(text).input_ids
    labelled = [
        (text[at[0]], made.manifest.label_names[n])
        for at, n in zip(row["offset_mapping"], row["labels"], strict=True)
        if n > 0
    ]
    assert labelled == [("A", "B-PER"), ("L", "I-PER"), ("L", "B-LOC")]
    overlapping = [{"text": text, "entities": [shape((0, 13, "PER")), shape((10, 15, "X"))]}]
    assert "two spans overlap" in build.refusal("ner", overlapping, model)


@settings(max_examples=25)
@given(
    tagged=st.lists(
        st.tuples(st.sampled_from(WORDS), st.sampled_from(NAMES)), min_size=1, max_size=40
    ),
    seq_len=st.integers(10, 24),
    stride=st.integers(0, 4),
)
def test_windows_label_each_word_once_and_lead_back_to_it(build, tagged, seq_len, stride):
    words, tags = map(list, zip(*tagged, strict=True))
    records = [{"tokens": words, "tags": tags, "id": "s1"}]
    made = build(
        "ner", records, "bert", seq_len=seq_len, stride=stride, labels=NAMES, keep_columns="id"
    )
    found = [
        (word, NAMES[label])
        for row in made.rows
        for word, label in zip(row["word_ids"], row["labels"], strict=True)
        if label >= 0
    ]
    assert found == list(enumerate(tags))
    own = [
        i
        for row in made.rows
        for i, w in zip(row["input_ids"], row["word_ids"], strict=True)
        if w >= 0
    ]
    assert own == auto_tokenizer("bert")(words, is_split_into_words=True).input_ids[1:-1]
    assert made.columns["window"] == list(range(len(made.rows)))
    assert max(map(len, made.columns["input_ids"])) <= seq_len
    assert set(made.columns["id"]) == {"s1"}


def test_faults_and_what_is_counted(build):
    assert "2 tags for 1 word" in build.refusal(
        "ner", [{"tokens": ["a"], "tags": ["O", "O"]}], "bert"
    )
    record = {"tokens": ["\u200b", "fog", "qzx" * 9], "tags": ["O", "B-X", "O"]}
    made = build("ner", [record], "bert", seq_len=8)
    assert "1 word starts no token" in made.warnings
    assert made.manifest.splits["train"].counts["shortened_rows"] == 1
