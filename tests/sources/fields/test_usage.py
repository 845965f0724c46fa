"""Every field of a record or a message is used, kept, or named as unused."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DATA, prose, stored, write_jsonl
from support.chats import assistant, chat, trl_template, user
from support.mirrors import write_split

import prepkit
from prepkit.recipes import OFFERED

PAIR = {"prompt": chat("Fog?"), "chosen": [assistant("No")], "rejected": [assistant("Yes")]}
RECORDS = {
    "lm": ("smollm2", {"text": "Fog."}),
    "clm": ("bert", {"text": "Fog."}),
    "mlm": ("bert", {"text": "Fog."}),
    "span": ("t5", {"text": "Fog."}),
    "text": (None, {"text": "Fog."}),
    "nsp": ("bert", {"text": "Fog came. It went."}),
    "classify": ("bert", {"text": "Fog.", "label": "a"}),
    "ner": ("bert", {"tokens": ["Fog"], "tags": ["O"]}),
    "embed": ("bert", {"anchor": "Fog", "positive": "Mist"}),
    "seq2seq": ("t5", {"source": "Fog", "target": "Nebel"}),
    "qa": ("bert", {"question": "What?", "context": "Fog came.", "answer": "Fog"}),
    "choice": ("bert", {"question": "What?", "choices": ["Fog", "Sun"], "answer": 0}),
    "sft": ("smollm2", {"messages": chat("Fog?", "No")}),
    "dpo": ("smollm2", PAIR),
    "reward": ("smollm2", PAIR),
    "kto": ("smollm2", {"messages": chat("Fog?", "No"), "label": True}),
    "grpo": ("smollm2", {"messages": chat("Fog?", "No", "Sure?")}),
    "pretokenized": ("smollm2", {"input_ids": [5, 6, 2]}),
}
NAMES = st.from_regex(r"x[a-zé_ ]{0,8}[a-z]", fullmatch=True)
PLACES = st.integers(0, 129)


def test_every_recipe_is_here():
    assert RECORDS.keys() == OFFERED.keys()


@pytest.mark.quick_one_in(3)
@pytest.mark.parametrize("recipe", RECORDS)
@settings(max_examples=3)
@given(name=NAMES, place=PLACES, text=st.sampled_from([*prose(3), "灯台の守り人が眠る夜"]))
def test_an_unknown_column_of_prose_is_used_or_named(build, recipe, name, place, text):
    model, record = RECORDS[recipe]
    records = [record] * 130
    records[129 - place] = record | {name: text}
    if recipe in ("embed", "seq2seq", "choice"):  # whose rows would be wrong without it
        assert f"the field {name!r} holds text" in build.refusal(recipe, records, model)
        return
    made = build(recipe, records, model)
    if recipe == "grpo":  # whose reward functions get it
        assert (made.manifest.reading.kept, text in made.rows[129 - place]["extra"]) == (
            [name],
            True,
        )
    else:
        assert made.manifest.reading.unused == {name: "prose"}
        assert f"the field {name!r} is not used: it holds text" in made.warnings


@pytest.mark.parametrize("recipe", ["sft", "dpo", "reward", "kto", "grpo"])
@settings(max_examples=4)
@given(name=NAMES, place=PLACES, value=st.booleans(), data=st.data())
def test_an_unknown_flag_in_a_message_is_named(build, recipe, name, place, value, data):
    model, record = RECORDS[recipe]
    records, odd = [record] * 130, copy.deepcopy(record)
    messages = [m for column in odd.values() if isinstance(column, list) for m in column]
    data.draw(st.sampled_from(messages))[name] = value
    records[129 - place] = odd
    assert f"'message.{name}' is not used: it may say" in build(recipe, records, model).warnings


@pytest.mark.parametrize("recipe", RECORDS)
def test_kept_columns_join_each_row_to_its_record_and_are_in_no_batch(build, recipe):
    model, record = RECORDS[recipe]
    more = [{"key": n, "meta": {"tags": ["a"] * n, "note": prose(1)[0]}} for n in range(3)]
    made = build(recipe, [record | m for m in more], model, keep_columns="key,meta.tags,meta.note")
    assert (made.columns["key"], made.columns["meta.tags"]) == ([0, 1, 2], [[], ["a"], ["a", "a"]])
    assert "is not used" not in made.warnings
    if recipe == "text":  # it has no batches
        return
    rows = prepkit.load(made.path)
    for batch in (next(iter(prepkit.loader(rows, 2))), rows.collate(list(rows.to_hf()))):
        assert not [name for name in batch if name == "key" or name.startswith("meta")]


def test_a_kept_column_follows_windows_drops_and_maps(build, tmp_path):
    (tmp_path / "twice.py").write_text("def f(r):\n    return [{'text': r['text']}] * 2")
    records = [{"text": text, "id": name} for text, name in (("a", 1.5), ("", 2), ("b", None))]
    made = build("lm", records, keep_columns="id", map=f"{tmp_path}/twice.py:f")
    assert made.columns["id"] == [1.5, 1.5, None, None]
    late = [{"text": "a", "id": n} for n in [*range(150), "x7"]]
    assert build.refusal("lm", late, keep_columns="id").count("--keep-columns id:text") == 1
    assert build("lm", late, keep_columns="id:text").columns["id"][-2:] == ["149", "x7"]
    assert "Did you mean 'id'?" in build.refusal("lm", late, keep_columns="idd")
    assert "stores a column of that name" in build.refusal(
        "pretokenized", [{"input_ids": [2]}], keep_columns="input_ids"
    )


def test_a_task_keeps_columns_too(run, save_dir, tmp_path):
    rows = [{"sentence": text, "label": 1, "idx": 7 + n} for n, text in enumerate(prose(3))]
    write_split(tmp_path, "nyu-mll/glue/sst2/train-00000-of-00001.parquet", rows)
    run("--tasks", "sst2", "--data-root", tmp_path, "--keep-columns", "idx", "--format", "arrow")
    assert stored(save_dir / "bert/glue_sst2")["idx"] == [7, 8, 9]


def test_ids_and_urls_are_only_listed_in_a_table_too(build, tmp_path):
    row = {"text": "Fog", "id": 3, "url": "https://a.example/b c", "doc": {"lang": "en"}}
    table = write_split(tmp_path, "d.parquet", [row | {"title": "A night in the fog"}])
    made = build("lm", table)
    assert made.manifest.notices == ["fields not used: id, url, doc"]
    assert "Use it with --text-column text,title" in made.warnings
    both = build("lm", table, text_column="text,title")
    assert both.warnings == ""
    assert both.columns == build("lm", ["Fog\n\nA night in the fog"]).columns


def test_a_key_that_the_template_writes_is_used(build, tmp_path):
    records = [{"messages": [user("Fog?", speaker="the keeper of lamps"), assistant("No")]}]
    assert "message.speaker" in build("sft", records).warnings
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages %}{{ m.role }} {{m.speaker}}:{{ m.content + eos_token }}{% endfor %}"
    )
    made = build("sft", records, chat_template=tmp_path / "t.jinja")
    assert (made.warnings, made.manifest.reading.used["message.speaker"]) == (
        "",
        "part of the chat",
    )


def test_preview_the_run_and_inspect_print_the_reading(cli, run, save_dir, tmp_path):
    data = write_jsonl(tmp_path / "d.jsonl", [{"Question": "Fog?", "answer": "No", "id": 1}])
    flags = ("--data", data, "--recipe", "sft", "--models", "HuggingFaceTB/SmolLM2-135M-Instruct")
    ran = run(*flags).stdout
    (output,) = save_dir.glob("[!.]*/d")
    for shown in (
        ran,
        cli("preview", *flags, "--save-dir", save_dir).stdout,
        cli("inspect", output).stdout,
    ):
        assert "Question as user turn; answer; unused: id" in shown
    tokens = len(stored(output)["input_ids"][0])
    assert ran.endswith(f"Ready: 1 row, {tokens} tokens: {output}\n")
    assert "GPU" not in ran


@pytest.mark.data
@pytest.mark.parametrize(
    ("recipe", "name"),
    [
        ("sft", "alpaca/alpaca_en_demo.json"),
        ("sft", "sharegpt/dummy_conversation.json"),
        ("sft", "sharegpt/glaive_toolcall_en_demo.json"),
        ("grpo", "sharegpt/glaive_toolcall_en_demo.json"),
        ("kto", "messages/kto_en_demo.json"),
        *((recipe, "preference/dpo_en_demo.json") for recipe in ("dpo", "reward", "kto")),
    ],
)
def test_real_chats_give_no_false_warning(build, recipe, name):
    template = {"chat_template": trl_template("qwen2_5")} if "glaive" in name else {}
    made = build(recipe, DATA / "original" / name, seq_len=16384, **template)
    assert made.warnings == ""
    assert made.manifest.splits["train"].kept == made.manifest.splits["train"].records > 80
