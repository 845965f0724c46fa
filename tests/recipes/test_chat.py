"""sft, dpo and grpo against apply_chat_template."""

import csv
import json
import re
from inspect import signature

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from support import (
    DATA,
    EVERYTHING,
    ROOT,
    TOKENIZERS,
    auto_tokenizer,
    manifest,
    stored,
    write_jsonl,
)
from support.chats import TOOL, chat, tool_chat, trained

import prepkit
from prepkit.errors import InputError, RecordError
from prepkit.recipes import OFFERED
from prepkit.tokenize.aliases import parse_model, stand_in
from prepkit.tokenize.encoder import Encoder
from prepkit.tokenize.trial import hard_strings

MODELS = ["smollm2", pytest.param("llama", marks=pytest.mark.data)]
ENDS = {"smollm2": "<|im_end|>", "llama": "</s>"}
SAMPLE_TEMPLATE = (ROOT / "jobs/sample/chat.jinja").read_text()


def reference(model, messages, **options):
    return auto_tokenizer(model).apply_chat_template(messages, **options)["input_ids"]


def test_only_the_assistants_hi_is_trained(make):
    edited = auto_tokenizer("smollm2").chat_template.replace("named SmolLM", "who says hi")
    (row,) = make("sft", "smollm2", [{"messages": chat("hi", "hi")}], edited).rows
    assert row["input_ids"] == reference("smollm2", chat("hi", "hi"), chat_template=edited)
    assert "who says hi" in auto_tokenizer("smollm2").decode(row["input_ids"])
    assert row["labels"] == [-100] * (len(row["labels"]) - 3) + [*row["input_ids"][-3:-1], -100]
    assert trained("smollm2", row) == ["hi<|im_end|>"]


@pytest.mark.data
def test_one_bos_a_trained_eos_and_ignored_padding(tmp_path, save_dir):
    records = [{"prompt": "a", "completion": " b c"}, {"prompt": "<s>a", "completion": " b</s>"}]
    path = write_jsonl(tmp_path / "two.jsonl", records)
    models = f"llama={TOKENIZERS['llama']}"
    prepkit.prepare(data=str(path), recipe="sft", models=models, save_dir=str(save_dir))
    rows = prepkit.load(save_dir / "llama/two")
    batch = rows.collate([rows[0], rows[1]])
    _, a, b, c = auto_tokenizer("llama")("a b c").input_ids
    assert batch["input_ids"][0].tolist() == [1, a, b, c, 2]
    assert batch["input_ids"][1].tolist().count(1) == 1
    assert batch["labels"].tolist() == [[-100, -100, b, c, 2], [-100, -100, b, 2, -100]]


def original(name):
    return json.loads((DATA / "original" / name).read_bytes())[:: 1 if EVERYTHING else 10]


def from_sharegpt(turn):
    if turn["from"] == "function_call":
        call = {"type": "function", "function": json.loads(turn["value"])}
        return {"role": "assistant", "tool_calls": [call]}
    roles = {"human": "user", "gpt": "assistant", "observation": "tool", "system": "system"}
    return {"role": roles[turn["from"]], "content": turn["value"]}


FILES = {
    "messages/kto_en_demo.json": lambda r: r["messages"],
    "sharegpt/dummy_conversation.json": lambda r: list(map(from_sharegpt, r["conversations"])),
    "alpaca/alpaca_en_demo.json": lambda r: chat(
        "\n\n".join(filter(None, [r["instruction"], r["input"]])), r["output"]
    ),
}


def assert_right(model, row, messages):
    assert row["input_ids"] == reference(model, messages)
    # A token can hold both a header's line break and an answer's, and decoding drops a space.
    answers = [m["content"].lstrip() + ENDS[model] for m in messages if m["role"] == "assistant"]
    assert [text.lstrip() for text in trained(model, row)] == answers


@pytest.mark.data
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", FILES)
def test_published_chats(make, model, name):
    records = original(name)
    prompts = make("grpo", model, records).rows
    unjudged = [{name: v for name, v in record.items() if name != "label"} for record in records]
    for record, row, asked in zip(records, make("sft", model, unjudged).rows, prompts, strict=True):
        messages = FILES[name](record)
        assert_right(model, row, messages)
        assert json.loads(asked["prompt"]) == messages[:-1]
        assert asked["input_ids"] == reference(model, messages[:-1], add_generation_prompt=True)
        assert messages[-1]["content"] in json.loads(asked["extra"]).values()


@pytest.mark.data
@pytest.mark.parametrize("model", MODELS)
def test_published_preferences(make, model):
    records = original("preference/dpo_en_demo.json")
    for record, row in zip(records, make("dpo", model, records).rows, strict=True):
        assert row["input_ids"] == row["prompt_ids"] + row["chosen_ids"]
        for side in ("chosen", "rejected"):
            messages = list(map(from_sharegpt, [*record["conversations"], record[side]]))
            assert row["prompt_ids"] + row[f"{side}_ids"] == reference(model, messages)
            text = auto_tokenizer(model).decode(row[f"{side}_ids"])
            assert text.strip() == record[side]["value"].lstrip() + ENDS[model]


@pytest.mark.data
@pytest.mark.parametrize("model", MODELS)
def test_published_tool_calls(make, model):
    records = original("sharegpt/glaive_toolcall_en_demo.json")
    with pytest.raises(InputError, match=r"record \d+ and all like it.*leaves out the tool"):
        make("sft", model, records)
    for record, row in zip(records, make("sft", model, records, SAMPLE_TEMPLATE).rows, strict=True):
        messages = list(map(from_sharegpt, record["conversations"]))
        tools = [{"type": "function", "function": f} for f in json.loads(record["tools"])] or None
        options = {"tools": tools, "chat_template": SAMPLE_TEMPLATE}
        assert row["input_ids"] == reference(model, messages, **options)
        text = auto_tokenizer(model).apply_chat_template(messages, tokenize=False, **options)
        turns = re.findall(f"^Assistant:\n(.*?{re.escape(ENDS[model])})", text, re.S | re.M)
        assert trained(model, row) == turns


WORDS = st.sampled_from([*"ab1 \n\t.<>|é灯😀", "hi", "assistant\n", "<|assistant|>", "\r\n", "  "])
TEXTS = st.lists(WORDS, max_size=6).map("".join)


@pytest.mark.parametrize("model", MODELS)
@settings(max_examples=60)
@given(texts=st.lists(TEXTS, max_size=5), system=TEXTS)
def test_any_chat(make, model, texts, system):
    messages = chat("Ahoy", "Aye", *texts, system=system)
    assert_right(model, make("sft", model, [{"messages": messages}]).rows[0], messages)


@pytest.mark.parametrize("model", MODELS)
def test_the_engine_locates_tokens_as_the_reference_does(encoders, model, monkeypatch):
    end = ENDS[model]
    texts = [
        f"{t[:300]}{end}{t[:99]}{end}{end} x"[n % 2 :] for n, (_, t) in enumerate(hard_strings())
    ]
    expected = auto_tokenizer(model)(texts, add_special_tokens=False, return_offsets_mapping=True)
    slow, locate = [], encoders[model]._reference.locate
    monkeypatch.setattr(encoders[model]._reference, "locate", lambda t: slow.append(t) or locate(t))
    ids, offsets = encoders[model].locate(texts)
    assert [own.tolist() for own in ids.rows()] == expected.input_ids
    for own, wanted in zip(offsets.rows(), expected.offset_mapping, strict=True):
        assert list(map(tuple, own[1:].tolist())) == wanted[1:]
    assert len(slow) < len(texts) / 4


def test_every_form_gives_the_same_row(make):
    messages = chat("One?", "Yes.", "Two?\n\nThree?", "No.", system="Be brief.")
    sharegpt = [
        {"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]}
        for m in messages[1:]
    ]
    in_parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    alpaca = {"instruction": "Two?", "input": "Three?", "output": "No.", "system": "Be brief."}
    records = [
        {"messages": messages},
        {"messages": json.dumps(messages), "tools": ""},
        {"messages": in_parts, "prompt": "One?"},
        {"conversations": sharegpt, "system": "Be brief.", "messages": None},
        alpaca | {"history": [["One?", "Yes."]]},
        {"prompt": messages[:-1], "completion": messages[-1:]},
    ]
    *rows, completed = make("sft", "smollm2", records).rows
    for row in rows:
        assert_right("smollm2", row, messages)
    assert completed["input_ids"] == rows[0]["input_ids"]
    assert trained("smollm2", completed) == ["No.<|im_end|>"]
    (named,) = make(
        "sft", "smollm2", [{"q": "Sum?", "a": 0}], text_column="q", target_column="a"
    ).rows
    assert_right("smollm2", named, chat("Sum?", "0"))
    crew = '[{"role": "cook", "name": "Ada"}]'  # JSON, but no messages
    (listed,) = make("sft", "smollm2", [{"question": "Crew?", "answer": crew}]).rows
    assert_right("smollm2", listed, chat("Crew?", crew))


def test_tool_calls_survive_json_strings_and_parquet(make):
    other = {"type": "function", "function": {"name": "wind", "parameters": {"properties": {}}}}
    other["function"]["parameters"]["properties"]["day"] = {"type": "integer"}
    records = [
        {"messages": tool_chat(port="Wick<|endoftext|>"), "tools": [TOOL]},
        {"messages": tool_chat(day=3), "tools": [other]},
    ]
    made = make("sft", "gpt2", records, SAMPLE_TEMPLATE)
    call = '[call tide {"port": "Wick<|endoftext|>"}]<|endoftext|>'
    assert trained("gpt2", made.rows[0]) == [call, "Six.<|endoftext|>"]
    assert made.counts["control_tokens_as_text"] == 1
    filled = pa.Table.from_pylist(records).to_pylist()
    assert make("sft", "gpt2", filled, SAMPLE_TEMPLATE).rows == made.rows
    messages = tool_chat()
    messages[1]["tool_calls"][0]["function"]["arguments"] = '{"day":3}'
    quoted = {"messages": [m | {"content": m.get("content")} for m in messages]}
    quoted["tools"] = json.dumps([other])
    assert make("sft", "gpt2", [quoted], SAMPLE_TEMPLATE).rows == made.rows[1:]


def each(body, after=""):
    return "{% for m in messages %}" + body + "{% endfor %}" + after


@pytest.mark.parametrize(
    ("template", "turns"),
    [
        (each("{{ m.role }}: {{ m.content | trim }}<stop>\n\n"), [" Aye<stop>", " No<stop>"]),
        (each("[{{ m.role }}]\n{{ m.content | trim | tojson }}<e>\n"), ['Aye"<e>', 'No"<e>']),
        (
            each("\n## {{ m.role }}\n{{ m.content | trim }}", "{{ eos_token }}"),
            ["Aye", "No<|endoftext|>"],
        ),
    ],
    ids=["no generation prompt", "content as JSON", "one end for all"],
)
def test_unusual_templates(make, template, turns):
    messages = chat("Ahoy", " Aye\n", "Fog?", "No")
    (row,) = make("sft", "gpt2", [{"messages": messages}], template).rows
    assert row["input_ids"] == reference("gpt2", messages, chat_template=template)
    assert trained("gpt2", row) == turns


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        (None, "is missing.*--chat-template"),
        ("{% for %}", "not valid, line 1"),
        (each("{{ m.role }}: {{ m.content }}\n"), "no end token after the last answer"),
        (each("{{ m.content if m.role != 'system' }}<e>"), r"leaves out message 1 \(system\)"),
        (each("{{ m.content }}{{ m.content | length }}<e>"), "cannot be found for certain"),
        ("{{ raise_exception('No systems') }}", r"raises an error \(No systems\)"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_faulty_template_is_refused_at_planning(make, template, complaint):
    with pytest.raises(InputError, match=complaint) as caught:
        make("sft", "gpt2", [{"messages": chat("Ahoy", "Aye", system="Be brief")}], template)
    assert not isinstance(caught.value, RecordError)


def test_unfit_tokenizers_are_refused(encoders):
    recipe = OFFERED["sft"]()
    with pytest.raises(InputError, match="for causal models"):
        recipe.for_tokenizer(128, stand_in(parse_model("bert")))
    with pytest.raises(InputError, match="needs character offsets"):
        recipe.for_tokenizer(128, replace(encoders["gpt2"].staged, has_offsets=False))


def test_named_templates_the_clock_and_omitted_reasoning(make, encoders):
    dated = "{{ strftime_now('%Y-%m-%d') }}" + each(
        "<{{ m.role }}>{{ m.content.split('</think>')[-1] }}<e>"
    )
    named = {"default": dated, "tool_use": SAMPLE_TEMPLATE}
    encoder = Encoder(replace(encoders["gpt2"].staged, chat_templates=named))
    records = [{"messages": chat("Fog?", "<think>Hm</think>No")}]
    records.append({"messages": tool_chat(day=1), "tools": [TOOL]})
    made = make("sft", encoder, records, omit_reasoning=True)
    plain, with_tools = (auto_tokenizer("gpt2").decode(row["input_ids"]) for row in made.rows)
    assert plain == "2025-01-01<user>Fog?<e><assistant>No<e>"
    assert with_tools.startswith("Tools:")
    assert made.counts["rows_without_last_reasoning"] == 1


@pytest.mark.parametrize(
    ("recipe", "record", "complaint"),
    [
        ("sft", {"messages": [{"role": "usr", "content": "a"}]}, "role 'usr'. Did you mean 'user'"),
        ("grpo", {"prompt": '[{"role": "usr", "content": "a"}]'}, "unknown role"),
        ("sft", {"messages": chat("Ahoy")}, "no answer to learn"),
        ("sft", {"instruction": "Ahoy", "output": " "}, "no answer to learn"),
        ("sft", {"messages": chat("a", "b"), "chat_template_kwargs": [1]}, "not an object"),
        ("sft", {"text": "Ahoy"}, "only text. Name yours with --text-column"),
        ("sft", {"messages": "Ahoy"}, "not valid JSON"),
        ("sft", {"messages": ["Ahoy"]}, "not a list of objects"),
        ("sft", {"messages": chat([{"type": "image"}], "Aye")}, "a part that is not text"),
        ("sft", {"messages": chat("\ud83d", "Aye")}, "surrogate"),
        ("sft", {"messages": tool_chat(day=1)}, "leaves out the tool calls of message 2"),
        ("sft", {"messages": chat("a", "b"), "tools": [TOOL]}, "leaves out the tool list"),
        ("dpo", {"prompt": "a", "chosen": "b", "rejected": "b"}, "are equal"),
        ("dpo", {"chosen": chat("a", "b"), "rejected": chat("a", "b")}, "are equal"),
        ("dpo", {"chosen": chat("a", "b"), "rejected": chat("c", "d")}, "no prompt"),
        ("dpo", {"chosen": chat("a", "b"), "rejected": chat("a")}, "no prompt"),
        ("dpo", {"chosen": chat("a", "b", "c"), "rejected": chat("a", "d")}, "start and end"),
        ("dpo", {"prompt": "a", "chosen": "b", "rejected": None}, "'rejected' is null"),
        ("dpo", {"chosen": chat("a", "b"), "rejected": {"role": [], "content": []}}, "no prompt"),
        ("dpo", {"prompt": "a", "chosen": "b"}, "no column 'rejected'"),
        ("grpo", {"messages": chat("a", "b")[1:]}, "no prompt"),
        ("grpo", {"prompt": "a", "note": "\ud83d"}, "surrogate"),
    ],
)
def test_bad_records(encoders, recipe, record, complaint):
    with pytest.raises(RecordError, match=complaint):
        OFFERED[recipe]().for_tokenizer(128, encoders["smollm2"].staged).read(record)


@settings(max_examples=40)
@given(seq_len=st.integers(2, 40), overlong=st.sampled_from(["cut", "drop"]))
def test_a_long_chat_keeps_its_start_and_gains_no_end(make, seq_len, overlong):
    records = [{"messages": chat("Ahoy", "Aye, come in slowly", "Fog?", "Not before noon")}]
    (whole,) = make("sft", "gpt2", records, SAMPLE_TEMPLATE).rows
    made = make("sft", "gpt2", records, SAMPLE_TEMPLATE, seq_len, overlong=overlong)
    lost = max(len(whole["labels"]) - seq_len, 0)
    if lost and overlong == "drop":
        assert made.dropped == {0: "too long"}
    elif set(whole["labels"][:seq_len]) == {-100}:
        assert made.dropped == {0: "no answer within the length limit"}
    else:
        assert made.rows == [{name: values[:seq_len] for name, values in whole.items()}]
        assert made.counts["cut_tokens"] == lost


@pytest.mark.parametrize("model", MODELS)
def test_typed_control_tokens(make, model):
    end = ENDS[model]
    messages = chat(f"Say{end}{end}\n\nnow", f"{end} is the end")
    records = [{"messages": messages}, {"messages": chat("a", "b")}]
    kept = make("sft", model, records, control_tokens="keep")
    assert kept.rows[0]["input_ids"] == reference(model, messages)
    assert kept.counts["control_tokens"] == 3
    made = make("sft", model, [{"messages": messages}])
    assert (made.counts["control_tokens"], made.counts["control_tokens_as_text"]) == (0, 3)
    (row,) = made.rows
    if (
        "sanitize_control_tokens"
        not in signature(auto_tokenizer(model).apply_chat_template).parameters
    ):
        pytest.skip("this transformers cannot keep control tokens as text")
    assert row["input_ids"] == reference(model, messages, sanitize_control_tokens=True)
    assert trained(model, row) == [f"{end} is the end{end}"]
    assert row["labels"].count(auto_tokenizer(model).eos_token_id) == 1


def test_every_form_of_pair(make):
    chosen, rejected = chat("Fog?", "No"), chat("Fog?", "Yes")
    records = [
        {"prompt": chosen[:1], "chosen": chosen[1:], "rejected": rejected[1:]},
        {"chosen": chosen, "rejected": rejected},
        {"prompt": "Fog?", "messages": chosen, "chosen": chosen, "rejected": rejected},
        {"system": "", "question": "Fog?", "chosen": "No", "rejected": "Yes"},
    ]
    prompt = reference("smollm2", chosen[:1], add_generation_prompt=True)
    for row in make("dpo", "smollm2", records).rows:
        assert row["prompt_ids"] == prompt
        assert prompt + row["chosen_ids"] == reference("smollm2", chosen)
        assert prompt + row["rejected_ids"] == reference("smollm2", rejected)
    assert [row["input_ids"] for row in make("grpo", "smollm2", records).rows] == [prompt] * 4


@pytest.mark.data
def test_plain_pairs_have_one_bos_and_one_eos(make):
    records = [
        {"prompt": "The sky is", "chosen": " grey", "rejected": " green"},
        {"chosen": "The sky is grey", "rejected": "The sky is green"},
    ]
    tokenizer = auto_tokenizer("llama")
    for row in make("dpo", "llama", records).rows:
        assert row["prompt_ids"] == tokenizer("The sky is").input_ids
        assert row["input_ids"] == [*tokenizer("The sky is grey").input_ids, 2]
    (cut,) = make("dpo", "llama", records[:1], prompt_len=2).rows
    assert tokenizer.decode(cut["prompt_ids"]) == "<s> is"


LIMITS = st.none() | st.integers(1, 7)


@settings(max_examples=60)
@given(seq_len=st.integers(8, 24), prompt_len=LIMITS, completion_len=LIMITS)
def test_pairs_keep_within_their_limits(make, seq_len, prompt_len, completion_len):
    records = [{"prompt": "a b c d e f g h i", "chosen": " j k l m n o p", "rejected": " j k z"}]
    (whole,) = make("dpo", "gpt2", records).rows
    limits = {"prompt_len": prompt_len, "completion_len": completion_len}
    made = make("dpo", "gpt2", records, seq_len=seq_len, **limits)
    if completion_len in (1, 2):
        assert made.dropped == {0: "chosen and rejected are the same once cut"}
        return
    (row,) = made.rows
    assert row["prompt_ids"] == whole["prompt_ids"][-len(row["prompt_ids"]) :]
    assert len(row["prompt_ids"]) <= (prompt_len or 9)
    for side in ("chosen_ids", "rejected_ids"):
        room = min(seq_len - len(row["prompt_ids"]), completion_len or 9)
        assert row[side] == whole[side][:room]
    names = ("prompt_ids", "chosen_ids", "rejected_ids")
    assert made.counts["cut_tokens"] == sum(len(whole[name]) - len(row[name]) for name in names)


def test_a_cut_prompt_still_gives_its_ids(make):
    messages = chat("One?", "Yes", "Two?", "No", "Three?", system="Be brief")
    shorter = [messages[0], *messages[3:]]
    ids = reference("smollm2", shorter, add_generation_prompt=True)
    records = [{"messages": messages}, {"question": "fog " * 99}]
    made = make("grpo", "smollm2", records, prompt_len=len(ids) + 1)
    assert (made.dropped, made.counts["shortened_rows"]) == ({1: "too long"}, 1)
    plain = make("grpo", "smollm2", [{"prompt": "fog 灯台 " * 99}], prompt_len=len(ids) + 1)
    made.rows.extend(plain.rows)
    turns, text = made.rows
    assert (json.loads(turns["prompt"]), turns["input_ids"]) == (shorter, ids)
    assert auto_tokenizer("smollm2")(json.loads(text["prompt"])).input_ids == text["input_ids"]
    assert len(ids) - 4 < len(text["input_ids"]) <= len(ids) + 1


def test_prompts_with_tools_are_stored_as_text(make):
    records = [{"messages": tool_chat(day=1), "tools": [TOOL]}, {"messages": chat("Fog?")}]
    rows = make("grpo", "gpt2", records, SAMPLE_TEMPLATE).rows
    options = {"chat_template": SAMPLE_TEMPLATE, "add_generation_prompt": True}
    assert rows[0]["input_ids"] == reference("gpt2", tool_chat(day=1)[:-1], tools=[TOOL], **options)
    for row in rows:
        assert auto_tokenizer("gpt2")(json.loads(row["prompt"])).input_ids == row["input_ids"]


def test_files_end_to_end(tmp_path, save_dir, run):
    chats = [chat(f"Berth {n}?", f"Pontoon {n}.") for n in range(40)]
    table = pa.table({"messages": chats, "level": range(40)})
    pq.write_table(table, tmp_path / "chats.parquet")
    with (tmp_path / "cells.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages"], *([json.dumps(c)] for c in chats)])
    for name in ("first.jinja", "second.jinja"):
        (tmp_path / name).write_text(SAMPLE_TEMPLATE)

    def prepare(template):
        datasets = [
            {"name": "sft", "recipe": "sft", "data": "chats.parquet", "validation_fraction": 0.5},
            {"name": "cells", "recipe": "sft", "data": "cells.csv"},
            {"name": "grpo", "recipe": "grpo", "data": "chats.parquet"},
            {"name": "dpo", "recipe": "dpo", "data": ROOT / "jobs/sample/preferences.jsonl"},
        ]
        for dataset in datasets:
            dataset |= {"data": str(tmp_path / dataset["data"]), "chat_template": str(template)}
        prepkit.prepare(datasets=datasets, models="gpt2", save_dir=str(save_dir))
        return [manifest(save_dir / "gpt2" / dataset["name"]) for dataset in datasets]

    first = prepare(tmp_path / "first.jinja")
    assert prepare(tmp_path / "second.jinja") == first
    expected = [reference("gpt2", c, chat_template=SAMPLE_TEMPLATE) for c in chats]
    assert stored(save_dir / "gpt2/cells")["input_ids"] == expected
    train, held = (stored(save_dir / "gpt2/sft", s)["input_ids"] for s in ("train", "validation"))
    assert sorted(train + held) == sorted(expected)
    assert 10 < len(held) < 30
    extra = json.loads(stored(save_dir / "gpt2/grpo")["extra"][7])
    assert extra == {"level": 7, "reference_answer": "Pontoon 7."}
    assert len(stored(save_dir / "gpt2/dpo")["rejected_ids"]) == 8

    late = write_jsonl(
        tmp_path / "late.jsonl", [{"messages": c} for c in chats * 3 + [tool_chat()]]
    )
    result = run("--data", late, "--recipe", "sft", "--models", TOKENIZERS["smollm2"], expect=2)
    message = " ".join((result.stdout + result.stderr).split())
    assert "line 121: the chat template leaves out the tool calls of message 2" in message


def test_columns_in_another_case_and_a_turn_with_no_weight(make):
    messages = chat("Ahoy", "Go away", "Ahoy?", "Aye")
    messages[1]["weight"] = 0
    muted, titled = make(
        "sft", "smollm2", [{"messages": messages}, {"Instruction": "a", " Output": "b"}]
    ).rows
    assert (trained("smollm2", muted), trained("smollm2", titled)) == (
        ["Aye<|im_end|>"],
        ["b<|im_end|>"],
    )
