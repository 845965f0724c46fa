"""What holds for every recipe: --overlong, --control-tokens and held-out splits."""

import numpy as np
import pytest
from support import auto_tokenizer, prose, stored
from support.chats import assistant, chat

from prepkit.recipes import recipes_with_option


def record_of(recipe, text):
    pair = {"prompt": chat(text), "chosen": [assistant("No")], "rejected": [assistant("Yes")]}
    return {
        "nsp": {"text": f"Fog came. {text}"},
        "classify": {"text": text, "label": "a"},
        "ner": {"tokens": [text], "tags": ["O"]},
        "embed": {"anchor": "Fog", "positive": text},
        "seq2seq": {"source": text, "target": "Nebel"},
        "qa": {"question": text, "context": "Fog came.", "answer": "Fog"},
        "choice": {"question": text, "choices": ["Fog", "Sun"], "answer": 0},
        "sft": {"messages": chat("Fog?", text)},
        "grpo": {"prompt": text},
        **dict.fromkeys(("dpo", "kto", "reward"), pair),
    }.get(recipe, {"text": text})


def model_of(recipe):
    others = dict.fromkeys(("sft", "dpo", "kto", "reward", "grpo"), "smollm2")
    return (others | {"lm": "gpt2", "span": "t5", "seq2seq": "t5"}).get(recipe, "bert")


@pytest.mark.parametrize("recipe", recipes_with_option("overlong"))
def test_a_long_record_is_cut_or_dropped_and_counted(build, recipe):
    records = [record_of(recipe, text) for text in ("Fog", "fog " * 99)]
    cut = build(recipe, records, model_of(recipe), seq_len=48).manifest.splits["train"]
    assert (cut.kept, cut.counts["shortened_rows"] > 0) == (2, True)
    dropped = build(recipe, records, model_of(recipe), seq_len=48, overlong="drop").manifest.splits[
        "train"
    ]
    assert (dropped.dropped, "shortened_rows" in dropped.counts) == ({"too long": 1}, False)


@pytest.mark.parametrize("recipe", recipes_with_option("control_tokens"))
def test_a_typed_special_token_can_stay_text(build, recipe):
    tokenizer = auto_tokenizer(model := model_of(recipe))
    token = {"t5": "<extra_id_3>", "bert": "[MASK]"}.get(model, "<|endoftext|>")
    records = [record_of(recipe, f"Type {token} here.")] * 2
    for policy in ("keep", "text"):
        made = build(recipe, records, model, control_tokens=policy)
        lists = [cell for name, cell in made.rows[0].items() if name.endswith("input_ids")]
        ids = np.hstack(list(map(np.hstack, lists)))[:-1]  # without a document's own end token
        assert (tokenizer.convert_tokens_to_ids(token) in ids) == (policy == "keep")
        count = "control_tokens" if policy == "keep" else "control_tokens_as_text"
        assert made.manifest.splits["train"].counts[count]


def test_a_document_with_its_end_token_typed_in_it_equals_split_special_tokens(build):
    text = "Type <|endoftext|> to stop. " + "fog " * 200
    expected = auto_tokenizer("gpt2")(text, split_special_tokens=True).input_ids
    made = build("lm", [text], "gpt2", control_tokens="text")
    assert made.columns["input_ids"] == [[*expected, 50256]]


def sides(made, column):
    found = [{str(cell) for cell in stored(made.path, s)[column]} for s in ("train", "validation")]
    assert all(found)
    return found


def test_copies_stay_on_one_side_whatever_the_map(build, tmp_path):
    (tmp_path / "lower.py").write_text(
        "def f(r):\n    return {'text': r['body'].lower(), 'id': r['id']}"
    )
    texts = [form(text) for text in prose(40) for form in (str, str.upper, str)]
    records = [{"body": text, "id": n} for n, text in enumerate(texts)]
    made = build("lm", records, map=f"{tmp_path}/lower.py:f", validation_fraction=0.3)
    assert set.isdisjoint(*sides(made, "input_ids"))


@pytest.mark.parametrize("recipe", ["dpo", "kto", "reward", "grpo"])
@pytest.mark.parametrize("is_implicit", [False, True])
def test_a_prompts_pairs_stay_on_one_side(build, recipe, is_implicit):
    def pair(number, chosen):
        asked = f"\n\nHuman: Is {number} odd?\n\nAssistant:"
        if is_implicit:
            return {"chosen": asked + chosen, "rejected": f"{asked} It is not", "n": number}
        return {"prompt": chat(asked), "chosen": chosen, "rejected": "No", "n": number}

    records = [pair(n, chosen) for n in range(30) for chosen in (" It is so", " Yes", " It may be")]
    assert set.isdisjoint(
        *sides(build(recipe, records, validation_fraction=0.3, keep_columns="n"), "n")
    )


def test_a_split_key(build):
    records = [
        {"text": text, "author": [n % 20, str(n % 20)][n % 3 == 0]}
        for n, text in enumerate(prose(100))
    ]
    made = build("lm", records, validation_fraction=0.3, split_key="author", keep_columns="author")
    assert set.isdisjoint(*sides(made, "author"))
    assert made.manifest.reading.used["author"] == "split key"
    assert "Did you mean 'author'?" in build.refusal(
        "lm", records, validation_fraction=0.3, split_key="autor"
    )
    assert "goes with --validation-fraction" in build.refusal("lm", records, split_key="author")


@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks", "loss_mask"])
def test_a_mask_beside_ids_becomes_labels(build, name):
    ids = [10919, 318, 340, 30, 632, 318, 13, 50256]
    made = build("pretokenized", [{"input_ids": ids, name: [0] * 4 + [1] * 4}], "gpt2")
    assert (made.columns["labels"], made.warnings) == ([[-100] * 4 + ids[4:]], "")
