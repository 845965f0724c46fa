"""Other tools' formats, and records that say more than their messages."""

import json

import pytest
from support import ROOT, TOKENIZERS, auto_tokenizer, manifest
from support.chats import TOOL, assistant, calling, chat, templated, trained, trl_template, user
from support.marks import slow
from transformers import AutoTokenizer

import prepkit
from prepkit.recipes import OFFERED

INPUTS = ROOT / "tests/inputs"
Q, A, B, S = "Is there fog?", "None at all.", "Plenty.", "Be brief"
SFT = {
    "question with context": (
        {"question": Q, "context": "Sun.", "answer": A},
        f"{Q}\n\nSun.",
        None,
    ),
    "passages": (
        {"question": Q, "context": ["Sun.", "Dry."], "answer": A},
        f"{Q}\n\nSun.\nDry.",
        None,
    ),
    "axolotl context_qa": ({"article": "Sun.", "question": Q, "answer": A}, f"{Q}\n\nSun.", None),
    "axolotl oasst": ({"INSTRUCTION": Q, "RESPONSE": A}, Q, None),
    "axolotl open orca": ({"system_prompt": S, "question": Q, "response": A}, Q, S),
    "axolotl camel": ({"message_1": Q, "message_2": A}, Q, None),
    "axolotl summaries": ({"article": Q, "summary": A}, Q, None),
    "axolotl pygmalion": (
        {"conversations": [{"role": "human", "value": Q}, {"role": "bot", "value": A}]},
        Q,
        None,
    ),
    "torchtune input": ({"input": Q, "output": A}, Q, None),
    "torchtune parts": (
        {"messages": [user([{"type": "text", "content": Q}], masked=True, eot=True), assistant(A)]},
        Q,
        None,
    ),
    "parts with a value": (
        {"messages": [user([{"type": "text", "value": Q}]), assistant(A)]},
        Q,
        None,
    ),
    "ms-swift query": ({"system": S, "query": Q, "response": A}, Q, S),
    "ms-swift exchanges": ({"system": S, "conversation": [{"human": Q, "assistant": A}]}, Q, S),
    "datasets' Sequence": (
        {"messages": {"role": ["user", "assistant"], "content": [Q, A]}},
        Q,
        None,
    ),
    "OpenAI": (
        {"messages": [user(Q), assistant(A, weight=1)], "parallel_tool_calls": False},
        Q,
        None,
    ),
}
PAIRS = {
    "Intel's orca pairs": {"system": S, "input": Q, "chosen": A, "rejected": B},
    "axolotl argilla": {
        "system": S,
        "instruction": Q,
        "chosen_response": A,
        "rejected_response": B,
    },
    "OpenAI": {
        "input": {"messages": chat(Q, system=S), "tools": [], "parallel_tool_calls": True},
        "preferred_output": [assistant(A)],
        "non_preferred_output": [assistant(B)],
    },
    "ms-swift": {"messages": chat(Q, A, system=S), "rejected_response": B},
    "ms-swift messages": {
        "messages": chat(Q, A, system=S),
        "rejected_messages": chat(Q, B, system=S),
    },
    "sides named last": {"system": S, "prompt": Q, "response_chosen": A, "response_rejected": B},
    "whole chats as JSON": {
        "Chosen Conversation": json.dumps(chat(Q, A, system=S)),
        "Rejected Conversation": json.dumps(chat(Q, B, system=S)),
    },
    "ms-swift query": {"system": S, "query": Q, "response": A, "rejected_response": B},
    "earlier LLaMA-Factory": {"system": S, "instruction": Q, "input": "", "output": [A, B]},
    "UltraFeedback": {
        "prompt": Q,
        "chosen": chat(Q, A, system=S),
        "rejected": chat(Q, B, system=S),
        "messages": chat(Q, A, system=S),
        "score_chosen": 8.0,
    },
}


@pytest.mark.parametrize("name", SFT)
def test_each_form_of_a_chat(build, name):
    record, asked, system = SFT[name]
    made = build("sft", [record])
    assert made.columns["input_ids"] == [templated(chat(asked, A, system=system))]
    assert (trained("smollm2", made.rows[0]), made.warnings) == ([f"{A}<|im_end|>"], "")


@pytest.mark.parametrize("name", PAIRS)
def test_each_form_of_a_pair(build, name):
    made = build("dpo", [PAIRS[name]])
    (row,) = made.rows
    sides = [row["prompt_ids"] + row[f"{side}_ids"] for side in ("chosen", "rejected")]
    assert (sides, made.warnings) == ([templated(chat(Q, end, system=S)) for end in (A, B)], "")
    assert row["prompt_ids"] == templated(chat(Q, system=S), add_generation_prompt=True)


def test_older_and_other_ways_to_call_tools(build):
    call, result = {"name": "tide", "arguments": {"port": "Wick"}}, {"role": "tool", "content": "6"}
    openai = [user(Q), {"role": "assistant", "function_call": call}, result | {"role": "function"}]
    swift = [
        user(Q),
        {"role": "tool_call", "content": json.dumps(call)},
        result | {"role": "tool_response"},
    ]
    records = [
        {"messages": [*openai, assistant(A)], "functions": [TOOL["function"]]},
        {"messages": [*swift, assistant(A)], "tools": json.dumps([TOOL])},
    ]
    template = trl_template("qwen2_5")
    made = build("sft", records, chat_template=template)
    whole = [user(Q), calling(port="Wick") | {"content": ""}, result, assistant(A)]
    expected = templated(whole, tools=[TOOL], chat_template=template.read_text())
    assert (made.columns["input_ids"], made.warnings) == ([expected] * 2, "")


def test_segments_are_trained_as_they_are_labelled(build):
    pieces = [("<|im_start|>Hi\n", False), ("Fog", True), ("?\n", False), ("No<|im_end|>", True)]
    made = build("sft", [{"segments": [{"text": text, "label": on} for text, on in pieces]}])
    assert (trained("smollm2", made.rows[0]), made.warnings) == (["Fog", "No<|im_end|>"], "")


def test_several_columns_make_one_turn(build):
    record = {"instruction": Q, "instances": [{"input": "Sun.", "output": A}]}
    columns = {
        "text_column": "instruction,instances.0.input",
        "target_column": "instances.0.output",
    }
    made = build("sft", [record], **columns)
    assert (made.columns["input_ids"], made.warnings) == ([templated(chat(f"{Q}\n\nSun.", A))], "")


@pytest.mark.parametrize(
    "mark",
    [
        {"train": False},
        {"training": "false"},
        {"weight": "0"},
        {"loss": False},
        {"loss_weight": 0.0},
        {"masked": True},
    ],
)
def test_a_turn_that_is_marked_is_not_trained(build, mark):
    made = build("sft", [{"messages": [user(Q), assistant(B, **mark), user(Q), assistant(A)]}])
    assert trained("smollm2", made.rows[0]) == [f"{A}<|im_end|>"]


def test_only_the_last_turn(build):
    made = build("sft", [{"messages": chat(Q, B, Q, A)}], train_on="last")
    assert trained("smollm2", made.rows[0]) == [f"{A}<|im_end|>"]


@pytest.mark.parametrize("others", [{"system": ""}, {"system": None}, {}])
def test_a_dataset_has_one_form(build, others):
    plain, instructed = (
        {"prompt": Q, "response": A} | others,
        {"system": S, "prompt": Q, "response": A},
    )
    expected = [templated(chat(Q, A, system=system)) for system in (S, None)]
    assert build("sft", [instructed, plain]).columns["input_ids"] == expected
    late = [plain] * 120 + [instructed]
    assert "line 121: it is a chat" in build.refusal("sft", late)
    assert build("sft", late, text_column="prompt").columns["input_ids"][:-3:-1] == expected
    assert build("sft", [plain]).manifest.reading.used["prompt"] == "plain prompt"


def test_records_of_another_form_are_counted(build):
    made = build("sft", [{"messages": chat(Q, A)}] * 2 + [{"instruction": Q, "output": A}])
    assert (
        "the records have several forms: 2 of messages, 1 of instruction" in made.manifest.notices
    )


def test_template_variables_by_flag_and_by_record(build):
    template = trl_template("qwen3")
    own = {"chat_template_kwargs": {"enable_thinking": True, "colour": "a pale grey blue"}}
    made = build(
        "grpo",
        [{"prompt": chat(Q)}, {"prompt": chat(Q)} | own],
        chat_template=template,
        template_var={"enable_thinking": False},
    )
    options = {"chat_template": template.read_text(), "add_generation_prompt": True}
    expected = [templated(chat(Q), enable_thinking=value, **options) for value in (False, True)]
    assert made.columns["input_ids"] == expected != expected[::-1]

    made = build(
        "sft",
        [{"messages": chat(Q, A)} | own],
        chat_template=template,
        template_var="enable_thinking=False",
    )
    assert made.manifest.reading.unused == {"chat_template_kwargs.colour": "prose"}
    assert "takes NAME=VALUE" in build.refusal("sft", [{"messages": chat(Q, A)}], template_var="x")


def test_reasoning_that_the_last_turn_would_lose_has_a_remedy(build):
    records = [{"messages": chat(Q, f"<think>Look out.</think>{A}")}]
    losing = build.following_advice(
        "sft", records, chat_template=trl_template("deepseek_r1_distill")
    )
    assert "Look out." in trained("smollm2", losing.rows[0])[0]
    kept = build("sft", records, chat_template="chatml")
    assert (kept.warnings, "Look out." in trained("smollm2", kept.rows[0])[0]) == ("", True)


@pytest.mark.slow
@pytest.mark.parametrize("template", ["chatml", slow(TOKENIZERS["smollm2"])])
def test_a_base_model_gets_a_template_and_its_tokens(build, cli, template):
    records = [{"messages": chat(Q, A, system=S)}]
    message = build.refusal("sft", records, "gpt2", chat_template=template)
    assert "--add-tokens '<|im_start|>,<|im_end|>' --eos-token '<|im_end|>'" in message
    made = build("sft", records, "gpt2", message, chat_template=template, pad_token="<|pad|>")

    theirs = AutoTokenizer.from_pretrained(TOKENIZERS["gpt2"])
    theirs.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    theirs.chat_template = auto_tokenizer("smollm2").chat_template
    saved = AutoTokenizer.from_pretrained(made.path / "tokenizer")
    for tokenizer in (theirs, saved):
        assert made.columns["input_ids"] == [
            tokenizer.apply_chat_template(records[0]["messages"]).input_ids
        ]
    assert (saved.eos_token_id, saved.pad_token_id) == (50258, 50259)
    assert [label for label in made.rows[0]["labels"] if label >= 0][-1] == saved.eos_token_id
    assert manifest(made.path)["tokenizer"]["pad_id"] == 50259
    assert "<|im_end|>⟧" in cli("inspect", made.path, "--rows", 1).stdout

    (made.path / "tokenizer/tokenizer.json").write_text("")
    again = build(
        "sft",
        made.manifest.source.paths[0],
        "gpt2",
        message,
        chat_template=template,
        pad_token="<|pad|>",
        name=made.path.name,
    )
    assert (again.built, len(AutoTokenizer.from_pretrained(made.path / "tokenizer"))) == (0, 50260)


def test_a_reward_function_gets_each_value_as_the_file_has_it(build):
    answers = [{"a": "4", "b": 1, "c": {"x": 1}}, {"a": 1.5, "b": 1.5, "c": {"y": [2]}}]
    made = build("grpo", [{"question": Q} | more for more in answers])
    rows = prepkit.load(made.path).to_hf()
    assert json.dumps([{name: row[name] for name in "abc"} for row in rows]) == json.dumps(answers)


def part(kind, value):
    return {"type": kind, "value": value}


def test_a_reasoning_part_is_rendered_and_trained(build):
    template = INPUTS / "lists_tools.jinja"
    made = build("sft", INPUTS / "chat_with_reasoning_part.jsonl", chat_template=template)
    messages = [user("What is 2 and 3?"), assistant("Five.", reasoning_content="Add them up.")]
    assert made.columns["input_ids"] == [templated(messages, chat_template=template.read_text())]
    assert trained("smollm2", made.rows[0]) == ["<think>Add them up.</think>Five.<|im_end|>"]
    assert made.warnings == ""


def test_thinking_and_tool_calls_as_parts(build):
    call = json.dumps({"name": "tide", "arguments": {"port": "Wick"}})
    thinking = {"type": "thinking", "thinking": "Look it up.", "signature": "x1"}
    result = {"role": "tool", "content": "6"}
    messages = [user(Q), assistant([thinking, part("tool_call", call)]), result, assistant(A)]
    template = INPUTS / "lists_tools.jinja"
    made = build("sft", [{"messages": messages}], chat_template=template)
    messages[1] = calling(port="Wick") | {"reasoning_content": "Look it up."}
    assert made.columns["input_ids"] == [templated(messages, chat_template=template.read_text())]
    assert list(made.manifest.reading.unused) == ["message.content[].signature"]


@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        (chat(Q, [part("reasoning", B), part("text", A)]), "leaves out the reasoning"),
        (chat(Q, [part("text", A), part("reasoning", B)]), "reasoning, then text"),
        (chat([part("reasoning", Q)], A), "its type is 'reasoning'"),
        ([user(Q), assistant([part("reasoning", B)], thinking=A)], "another beside it"),
    ],
)
def test_reasoning_in_a_part_is_never_lost_or_moved(build, messages, complaint):
    assert complaint in build.refusal("sft", [{"messages": messages}])


def test_a_pair_of_message_lists(build):
    made = build("dpo", INPUTS / "pair_of_message_lists.jsonl")
    (row,) = made.rows
    for side, answer in (("chosen", "A pear."), ("rejected", "A brick.")):
        assert row["prompt_ids"] + row[f"{side}_ids"] == templated(chat("Name a fruit.", answer))
    assert made.warnings == ""


def test_each_labelled_answer_is_a_row_of_kto(build):
    made = build("kto", INPUTS / "chat_with_labelled_answers.jsonl")
    messages = chat("Name a fruit.", "A brick.", "Try again.", "A pear.")
    assert made.columns["label"] == [False, True]
    assert made.columns["input_ids"] == [templated(messages[:2]), templated(messages)]
    prompts = [templated(messages[:stop], add_generation_prompt=True) for stop in (1, 3)]
    assert made.columns["prompt_ids"] == prompts
    assert (made.manifest.reading.used["message.label"], made.warnings) == ("verdict", "")


def labelled_chat(*labels):
    return {"messages": [m for label in labels for m in (user(Q), assistant(A, label=label))]}


def test_an_answer_with_no_label_is_context_unless_it_ends_the_chat(build):
    made = build("kto", [labelled_chat(None, "bad")])
    assert made.columns["label"] == [False]
    assert made.columns["prompt_ids"] == [templated(chat(Q, A, Q), add_generation_prompt=True)]
    assert "its last answer has no 'label'" in build.refusal("kto", [labelled_chat(True, None)])
    assert "message 2 is 'fair'" in build.refusal("kto", [labelled_chat("fair")])


def test_the_labels_of_answers_tell_chats_apart_and_survive_an_export(build, tmp_path):
    records = [labelled_chat(False, True), labelled_chat(True, True), labelled_chat("false", 1)]
    made = build("kto", records, dedup="exact")
    assert made.columns["label"] == [False, True, True, True]
    exported = list(map(OFFERED["kto"]().exported, records[:2]))
    assert build("kto", exported).rows == made.rows
