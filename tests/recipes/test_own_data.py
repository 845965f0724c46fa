"""seq2seq, qa, choice and pretokenized, on files as users have them."""

import csv
import json

import pytest
from support import auto_tokenizer, manifest, stored, write_jsonl

import prepkit
from prepkit.errors import RecordError
from prepkit.recipes import OFFERED

CONTEXT, QUESTION = "The lamp is green. The boat is red.", "What colour is the boat?"
CHOICES = ["tide", "fog", "gull"]
PAIRS = [
    {"Article": "fog " * 40 + "lifts", "Summary": "It lifts."},
    {"Article": "The tide turns.", "Summary": "fog " * 40},
    {"Article": "The tide turns.", "Summary": None},
]
SQUAD = {"id": "q", "question": QUESTION, "answers": [{"text": "red", "answer_start": 31}]}
QA_FORMS = {
    "lists": {"answers": {"text": ["red"], "answer_start": [31]}},
    "objects": {"answers": SQUAD["answers"]},
    "text": {"Answer": "red"},
    "placed": {"answer": " red", "answer_start": "30"},
}
CHOICE_FORMS = {
    "index": {"choices": CHOICES, "answer": 1},
    "letter": {"choices": CHOICES, "answer": "b"},
    "named": {"choices": CHOICES, "answer": "fog"},
    "arc": {"choices": {"text": CHOICES, "label": ["1", "2", "3"]}, "answer": "2"},
}


@pytest.fixture(scope="module")
def outputs(new_save_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    nested = {
        "version": "2",
        "data": [{"title": "t", "paragraphs": [{"context": CONTEXT, "qas": [SQUAD]}]}],
    }
    (folder / "nested.json").write_text(json.dumps(nested, indent=1))
    with (folder / "table.csv").open("w") as file:
        csv.writer(file).writerows([["Question", *"ABC", "Answer"], ["Grey?", *CHOICES, "B"]])
    files = {"nested.json": "qa", "table.csv": "choice"}
    for recipe, forms, common in (
        ("qa", QA_FORMS | {"twice": {"answer": "is"}}, {"question": QUESTION, "context": CONTEXT}),
        ("choice", CHOICE_FORMS, {"question": "Grey?"}),
    ):
        files |= {
            write_jsonl(folder / f"{n}.jsonl", [common | forms[n]]).name: recipe for n in forms
        }
    datasets = [{"data": folder / name, "recipe": recipe} for name, recipe in files.items()]
    options = {"seq_len": 24, "save_dir": new_save_dir()}
    pairs = write_jsonl(folder / "pairs.jsonl", PAIRS)
    made = prepkit.prepare(datasets=datasets, models="bert", **options)
    return made | prepkit.prepare(data=pairs, recipe="seq2seq", models="t5,gpt2", **options)


def test_seq2seq_is_the_tokenizers_own_and_never_cuts_a_target(outputs):
    source, target = PAIRS[0].values()
    expected = auto_tokenizer("t5")(source, text_target=target, truncation=True, max_length=24)
    assert stored(outputs["t5/pairs"]) == {
        name: [expected[name]] for name in ("input_ids", "labels")
    }
    info = manifest(outputs["t5/pairs"])["splits"]["train"]
    assert (info["dropped"], info["counts"]["shortened_rows"]) == (
        {"answer too long": 1, "empty": 1},
        1,
    )
    (labels,) = stored(outputs["gpt2/pairs"])["labels"]
    assert (
        auto_tokenizer("gpt2").decode([n for n in labels if n != -100]) == " It lifts.<|endoftext|>"
    )


@pytest.mark.parametrize("form", [*QA_FORMS, "nested"])
def test_every_form_of_an_answer_gives_its_span(outputs, form):
    row, expected = (
        prepkit.load(outputs[f"bert/{form}"])[0],
        auto_tokenizer("bert")(QUESTION, CONTEXT),
    )
    assert row["input_ids"].tolist() == expected.input_ids
    assert (
        row["start_positions"]
        == row["end_positions"]
        == expected.char_to_token(31, sequence_index=1)
    )
    assert not manifest(outputs[f"bert/{form}"])["warnings"]


def test_an_answer_that_occurs_twice_is_counted(outputs):
    assert "1 answer occurs twice" in manifest(outputs["bert/twice"])["warnings"][0]


@pytest.mark.parametrize("form", [*CHOICE_FORMS, "table"])
def test_every_form_of_choices_gives_the_same_row(outputs, form):
    found = stored(outputs[f"bert/{form}"])
    assert found["input_ids"] == [auto_tokenizer("bert")(["Grey?"] * 3, CHOICES).input_ids]
    assert (found["labels"], manifest(outputs[f"bert/{form}"])["label_names"]) == ([1], [*"ABC"])


@pytest.mark.parametrize(
    ("recipe", "fields", "message"),
    [
        ("qa", {"answer": "blue"}, "'blue' is not in the context"),
        ("qa", {"answer": "red", "answer_start": -4}, "not at character -4"),
        ("qa", {"answers": [{"span": 1}]}, "has no 'text'"),
        ("qa", {"answer": 7}, "is a int, not text"),
        ("choice", {"choices": CHOICES, "answer": 4}, "not from 0 to 2, from A to C"),
        ("choice", {"choices": CHOICES, "answer": None}, "not from 0 to 2"),
        ("choice", {"choices": ["1", "2"], "answer": "1"}, "one choice's place and another's text"),
        ("choice", {"choices": "tide, fog", "answer": 0}, "not a list of texts"),
        ("choice", {"choices": ["tide", None], "answer": 0}, "is null"),
        ("pretokenized", {"input_ids": [1.5]}, "not a list of whole numbers"),
        ("pretokenized", {"input_ids": "1 2"}, "not a list of whole numbers"),
        ("pretokenized", {"input_ids": [-1]}, "the id -1 is not in the vocabulary"),
        ("pretokenized", {"input_ids": [1], "attention_mask": [1, 0]}, "2 values for 1 id"),
    ],
)
def test_a_bad_record_says_what_is_wrong(recipe, fields, message):
    fields = {"question": QUESTION, "context": CONTEXT} | fields
    with pytest.raises(RecordError, match=message):
        OFFERED[recipe].from_options({}).with_sample([fields]).read(fields)


def test_columns_and_flags_that_do_not_fit_the_recipe(run, tmp_path):
    data = write_jsonl(tmp_path / "d.jsonl", [{"text": "a", "input": "b", "target": "c"}])
    for flags, message in [
        ("seq2seq", "has the columns input and text. Choose with --text-column"),
        ("seq2seq --text-column text", "is an encoder's tokenizer"),
        ("lm --target-column target", "--target-column goes with --recipe seq2seq or"),
        ("lm --stride 3", "--stride goes with"),
        ("mlmm", "Did you mean 'mlm'?"),
    ]:
        assert message in run("--data", data, "--recipe", *flags.split(), expect=2).stderr
