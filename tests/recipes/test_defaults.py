"""With no flag, a recipe trains on what its data means, or stops and says what to choose."""

import json

import pytest
import torch
from support import DATA, TOKENIZERS, auto_tokenizer, plain_ids, prose
from support.chats import assistant, chat, templated, trained, user
from support.corpora import document

import prepkit


def text_of(row, name="input_ids", model="smollm2"):
    return auto_tokenizer(model).decode(row[name])


@pytest.mark.parametrize(
    "verdict", [{"label": False}, {"train": False}, {"weight": 0}, {"label": "false"}]
)
def test_sft_drops_and_counts_records_that_are_marked_as_bad(build, verdict):
    good = {name: 0.9 if name == "weight" else True for name in verdict}
    records = [{"messages": chat("Fog?", "Good.")} | good, {"messages": chat("?", "Bad")} | verdict]
    made = build("sft", records)
    assert [trained("smollm2", row) for row in made.rows] == [["Good.<|im_end|>"]]
    assert sum(made.manifest.splits["train"].dropped.values()) == 1


def test_a_turn_marked_as_bad_is_masked_and_any_weight_above_zero_trains(build):
    messages = [user("A?"), assistant("Bad.", label=False), user("B?"), assistant("Ok", weight=0.9)]
    assert trained("smollm2", build("sft", [{"messages": messages}]).rows[0]) == ["Ok<|im_end|>"]


def test_a_class_label_is_no_verdict(build):
    records = [{"messages": chat(text, "Yes."), "label": n % 3} for n, text in enumerate(prose(6))]
    assert len(build("sft", records).rows) == 6
    asked = [{"messages": chat("Fog?", a), "label": a == "Yes"} for a in ("Yes", "No", "No")]
    assert len(build("sft", asked).rows) == 3


@pytest.mark.data
def test_sft_on_real_kto_data_trains_only_the_good_answers(build):
    path = DATA / "original/messages/kto_en_demo.json"
    good = sum(record["label"] for record in json.loads(path.read_bytes()))
    assert build("sft", path, seq_len=8192).manifest.splits["train"].rows == good


def test_a_question_gets_its_passage_its_choices_and_its_worked_solution(build):
    record = {"question": "Who?", "passage": "The keeper lit it.", "answer": "The keeper"}
    assert "The keeper lit it." in text_of(build("sft", [record]).rows[0])
    record = {"question": "Who?", "choices": ["A gull", "The keeper"], "answer": "B"}
    assert "Who?\nA. A gull\nB. The keeper" in text_of(build("sft", [record]).rows[0])
    record = {"problem": "2 + 2?", "solution": "Two and two make 4.", "answer": "4"}
    assert trained("smollm2", build("sft", [record]).rows[0]) == ["Two and two make 4.<|im_end|>"]


@pytest.mark.parametrize("recipe", ["sft", "seq2seq"])
def test_prose_that_a_chosen_prompt_lacks_stops_the_run(build, recipe):
    records = [{"question": "Who?", "answer": "She", "story": "The keeper lit the lamp."}]
    message = build.refusal(recipe, records)
    assert "'story'" in message and "to leave it out" in message
    assert len(build(recipe, records, text_column="question").rows) == 1


def test_following_the_advice_puts_the_prose_into_the_prompt(build):
    records = [{"question": "Who?", "answer": "She", "story": "The keeper lit the lamp."}]
    message = build.refusal("sft", records).partition("; to leave")[0]
    assert "lit the lamp" in text_of(build("sft", records, follow=message).rows[0])


def test_a_verdict_that_is_not_read_stops_the_run(build):
    records = [{"messages": chat(t, "Ok"), "correct": bool(n % 2)} for n, t in enumerate(prose(4))]
    assert "--where correct" in build.refusal("sft", records)
    assert len(build("sft", records, where="correct").rows) == 2


def test_a_record_with_an_image_is_refused(build):
    record = {"messages": chat("<image>What is this?", "A gull."), "images": ["gull.png"]}
    assert "only text" in build.refusal("sft", [record])


def test_pairs_that_are_no_duplicates_are_no_positives(build):
    records = [{"question1": "Fog?", "question2": f"Mist {n}?", "is_duplicate": n} for n in (0, 1)]
    assert build("embed", records, "bert").columns["labels"] == [0, 1]


@pytest.mark.parametrize(("model", "recipe"), [("bert", "mlm"), ("t5", "span"), ("gpt2", "clm")])
def test_lm_has_the_objective_of_the_tokenizers_model(build, model, recipe):
    usual, named = (prepkit.load(build(r, prose(30), model).path)[0] for r in ("lm", recipe))
    torch.testing.assert_close(usual, named)
    assert torch.equal(usual["input_ids"], usual["labels"]) == (model == "gpt2")


def test_small_whole_classes_keep_their_values(build):
    made = build("classify", [{"text": "Fog", "label": 0}, {"text": "Sun", "label": 2}], "bert")
    assert made.columns["labels"] == [0, 2]


def test_answers_that_may_count_from_one_are_asked_about(build):
    choices = ["north", "south", "east", "west"]
    records = [
        {"question": text, "choices": choices, "answer": 1 + n % 3}
        for n, text in enumerate(prose(30))
    ]
    made = build.following_advice("choice", records, "bert")
    assert made.columns["labels"] == [n % 3 for n in range(30)]


@pytest.mark.parametrize("model", ["bert", "gpt2"])
def test_a_text_to_classify_is_cut_only_at_the_models_limit_or_512(build, model):
    records = [{"text": document(n, words), "label": n} for n, words in enumerate((120, 900))]
    expected = auto_tokenizer(model)([r["text"] for r in records], truncation=True, max_length=512)
    assert build("classify", records, model).columns["input_ids"] == expected.input_ids


@pytest.mark.parametrize(("recipe", "column"), [("dpo", "prompt_ids"), ("reward", "chosen_ids")])
def test_a_long_prompt_is_cut_inside_its_oldest_content(build, recipe, column):
    prompt = chat(f"Oldest {document(0, 200)} Which is it?", system="Be brief.")
    made = build(recipe, [{"prompt": prompt, "chosen": "This.", "rejected": "No."}], seq_len=64)
    text = text_of(made.rows[0], column)
    assert text.startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n")
    assert "Which is it?<|im_end|>\n<|im_start|>assistant\n" in text and "Oldest" not in text
    assert 50 < len(made.rows[0][column]) <= 64


def test_a_chat_template_is_applied_to_plain_prompts(build):
    template = auto_tokenizer("smollm2").chat_template
    path = build("lm", ["x"]).path.parents[2] / "given.jinja"
    path.write_text(template)
    made = build("sft", [{"prompt": "Fog?", "completion": "No."}], chat_template=str(path))
    assert made.rows[0]["input_ids"] == templated(chat("Fog?", "No."))


def test_reasoning_is_left_out_only_when_asked(build):
    records = [{"messages": [user("Fog?"), assistant("No.", reasoning_content="It is clear.")]}]
    assert "--omit-reasoning" in build.refusal("sft", records)
    made = build("sft", records, omit_reasoning=True)
    assert trained("smollm2", made.rows[0]) == ["No.<|im_end|>"]


def test_an_answer_with_no_position_is_found_as_a_whole_word(build):
    record = {"question": "Of what?", "context": "A party for modern art.", "answer": "art"}
    (row,) = build("qa", [record], "bert").rows
    assert row["input_ids"][row["start_positions"] : row["end_positions"] + 1] == [2396]


def test_pretokenized_documents_are_joined_with_an_end_token(build):
    first, second = plain_ids("gpt2", ["One fog", "Two boats sail"])
    made = build("pretokenized", [{"input_ids": first}, {"input_ids": [*second, 50256]}], "gpt2")
    assert made.columns["input_ids"] == [[*first, 50256], [*second, 50256]]


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("seq2seq", {"text_column": "text", "target_column": "text"}),
        ("sft", {"text_column": "text", "target_column": "copy"}),
        ("embed", {"text_column": "text,copy"}),
    ],
)
def test_targets_that_equal_their_inputs_are_refused(build, recipe, options):
    records = [{"text": text, "copy": text} for text in prose(12)]
    assert "only learn to copy" in build.refusal(recipe, records, **options)


def test_a_chat_among_plain_prompts_has_an_upgrade_step(build):
    records = [{"prompt": text, "completion": "No."} for text in prose(3)]
    records.append({"prompt": chat("Fog?"), "completion": [assistant("No.")]})
    made = build("sft", records, text_column="prompt")
    assert made.rows[-1]["input_ids"] == templated(chat("Fog?", "No."))


def test_labels_that_look_joined_can_be_taken_as_written(build):
    records = [{"text": "Fog", "label": label} for label in ("a", "b", "a;b")]
    made = build("classify", records, "bert", labels="as-written")
    assert made.manifest.label_names == ["a", "a;b", "b"]


def test_the_walk_throughs_tokenizer_gives_no_warning(run, tmp_path):
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat("Fog?", "No.")}))
    arguments = ("--recipe", "sft", "--tokenizer", TOKENIZERS["smollm2"])
    assert "Warning" not in run("--data", tmp_path / "chats.jsonl", *arguments).stderr
