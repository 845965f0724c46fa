"""Steps judge what is trained, part by part."""

import json

import pytest
from support import gpt2_documents, plain_ids, stored, write_jsonl
from support.chats import TOOL, assistant, calling, chat, trl_template, user
from support.corpora import document, drops, edited, line_of, numbered

THINKING = {"chat_template": trl_template("qwen3")}
SPLITS_PAGES = """
def pages(record):
    return [{"text": text, "n": n} for n, text in enumerate(record["pages"])]
"""


def train(made):
    return made.manifest.splits["train"]


def test_each_result_of_a_map_is_a_document_of_its_own(build, tmp_path):
    (tmp_path / "pages.py").write_text(SPLITS_PAGES)
    page, other = document(1), document(2)
    records = [{"pages": [page, page, page]}, {"pages": ["Too short", other]}]

    def texts(**options):
        made = build("lm", records, "gpt2", map=f"{tmp_path}/pages.py:pages", **options)
        return made.columns["input_ids"]

    assert texts(where="n >= 1") == gpt2_documents([page, page, other])
    assert texts(quality="gopher") == gpt2_documents([page, page, page, other])
    assert texts(dedup="exact") == gpt2_documents([page, "Too short", other])


SHARED = document(0, 300)
DIFFERENT_EXAMPLES = {
    "sft": [{"messages": chat(f"What is {n}?", f"It is {n}.", system=SHARED)} for n in range(200)],
    "qa": [{"question": f"Where is {n}?", "context": SHARED, "answer": ""} for n in range(40)],
    "kto": [
        {"prompt": chat(SHARED), "completion": completion, "label": label}
        for completion, label in [("Yes.", True), ("No.", False), ("Yes.", False)]
    ],
    "embed": [{"anchor": query, "positive": SHARED} for query in ("tide times", "lamp oil")],
    "classify": [{"text": SHARED, "label": label} for label in (0, 1)],
}


@pytest.mark.parametrize("recipe", DIFFERENT_EXAMPLES)
def test_examples_that_share_one_long_part_are_no_copies(build, recipe):
    records = DIFFERENT_EXAMPLES[recipe]
    nearly = json.loads(json.dumps(records[0]).replace(SHARED, edited(SHARED, 1)))
    model = "smollm2" if recipe in ("sft", "kto") else "bert"
    made = build(recipe, [*records, nearly], model, dedup="near")
    assert (train(made).kept, train(made).dropped) == (len(records), {"near_duplicate": 1})


def test_a_short_part_must_be_the_same_in_its_symbols_too(build):
    texts = ["12 + 4", "12 - 4", "Loved it \N{THUMBS UP SIGN}", "Loved it \N{THUMBS DOWN SIGN}"]
    assert build("lm", texts, "gpt2", dedup="near").columns["input_ids"] == gpt2_documents(texts)
    chats = [{"messages": chat(text, document(3))} for text in texts]
    assert train(build("sft", chats, dedup="near")).kept == 4


def _reasoned(n):
    return {"messages": [user("When?"), assistant("Six.", reasoning_content=f"Step {n}.")]}


def _called(n):
    return {"messages": [user("When?"), calling(port=n)], "tools": [TOOL]}


def _offered(n):
    tool = json.loads(json.dumps(TOOL).replace("next tide", f"tide {n}"))
    return {"messages": chat("When?", "Six."), "tools": [tool]}


@pytest.mark.parametrize("record", [_reasoned, _called, _offered])
@pytest.mark.parametrize("dedup", ["exact", "near"])
def test_chats_are_copies_only_if_all_that_is_trained_is_the_same(build, record, dedup):
    made = build("sft", [*map(record, range(20)), record(7)], dedup=dedup, **THINKING)
    assert len({tuple(ids) for ids in made.columns["input_ids"]}) == 20
    assert train(made).dropped == {"duplicate": 1}


def test_a_benchmark_item_is_found_in_reasoning_and_in_a_calls_arguments(build, tmp_path):
    item = document(5, 40)
    exam = write_jsonl(tmp_path / "exam.jsonl", [{"question": item}])
    chats = [
        [user("When?"), assistant("Six.", reasoning_content=f"Recall: {item}")],
        [user("When?"), calling(port=item.replace(" ", "\n"))],
        chat("When?", "Six."),
    ]
    made = build("sft", [{"messages": c} for c in chats], decontaminate=exam, **THINKING)
    assert train(made).dropped == {"contaminated": 2}


def test_the_copy_that_stays_is_one_that_is_trained(build):
    text = document(0, 300)
    longer = f"{text} {document(1, 6)}"
    most = len(gpt2_documents([text])[0])
    made = build("lm", [longer, text], "gpt2", dedup="near", max_tokens=most)
    assert made.columns["input_ids"] == gpt2_documents([text])

    rows = [{"text": text, "label": None}, {"text": text, "label": 1}, {"text": "x", "label": 0}]
    assert build("classify", rows, "bert", dedup="exact").columns["labels"] == [-1, 1, 0]

    chats = [{"messages": [user("When?"), assistant(text, weight=weight)]} for weight in (0, 1)]
    assert train(build("sft", chats, dedup="near")).kept == 1


def _two_datasets(run, save_dir, folder, first, second):
    (folder / "job.toml").write_text(
        'recipe = "lm"\nmodels = "gpt2"\ndedup = "exact"\nkeep_columns = "n"\n'
        f'[[datasets]]\nname = "a"\n{first}\n[[datasets]]\nname = "b"\n{second}'
    )
    run(folder / "job.toml")
    return [stored(save_dir / "gpt2" / name)["n"] for name in "ab"]


def test_a_whole_dataset_keeps_the_texts_that_it_shares_with_a_sampled_one(run, save_dir, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", numbered(document(n, 20) for n in range(200)))
    write_jsonl(tmp_path / "b.jsonl", numbered(document(n, 20) for n in range(100)))
    sampled, whole = _two_datasets(
        run, save_dir, tmp_path, 'data = "a.jsonl"\nsample = 0.2', 'data = "b.jsonl"'
    )
    assert whole == list(range(100))
    assert min(sampled) >= 100


def test_a_record_is_never_a_copy_of_itself(run, save_dir, tmp_path):
    records = [{"n": n, "text": document(n % 12, 20), "score": n % 4} for n in range(16)]
    write_jsonl(tmp_path / "d.jsonl", records)
    tiers = (f'data = "d.jsonl"\nwhere = "score >= {least}"' for least in (3, 2))
    assert _two_datasets(run, save_dir, tmp_path, *tiers) == [[3, 7, 11], [2, 3, 6, 7, 10, 11]]


def test_a_budget_is_filled_though_one_text_makes_up_the_corpus(build):
    made = build("lm", [document(0, 40)] * 2000, "gpt2", token_budget="20k", slice_mb=0.1)
    length = len(gpt2_documents([document(0, 40)])[0])
    assert train(made).tokens == 20_000 // length * length


def test_a_limit_on_tokens_holds_for_both_sides_of_a_pair(build):
    sides = [("Six.", document(0, 600)), (document(1, 600), "Six."), ("Six.", "Seven.")]
    assert len(plain_ids("smollm2", [sides[0][1]])[0]) > 500
    records = [{"prompt": chat("When?"), "chosen": c, "rejected": r} for c, r in sides]
    made = build("reward", records, max_tokens=500, seq_len=4096)
    assert [(r.reason, line_of(r.origin)) for r in drops(made)] == [
        ("max_tokens", 0),
        ("max_tokens", 1),
    ]


@pytest.mark.parametrize("line_end", ["\r\n", "\r\n\r\n", "\n \n", "\n\t\r\n"])
def test_prose_passes_the_rules_however_its_lines_end(build, line_end):
    texts = [line_end.join(document(9 * n + k, 39) for k in range(8)) for n in range(5)]
    made = build("lm", [*texts, "Too short"], "gpt2", quality="gopher,fineweb")
    assert made.columns["input_ids"] == gpt2_documents(texts)
