"""Which split a record is in, and that held-out records stay apart and whole."""

import datasets
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import DATA, MIRROR, auto_tokenizer, manifest, prose, stored, write_jsonl
from support.chats import chat
from support.corpora import document, edited
from support.mirrors import write_split
from support.records import RECORDS, WHOLE_TEXTS, numbered_records

from prepkit.recipes import OFFERED

FEW = settings(max_examples=3, phases=[Phase.generate])


def numbers(output):
    return {split: stored(output, split)["n"] for split in manifest(output)["splits"]}


def numbered(start, count):
    return [{"text": text, "n": start + at} for at, text in enumerate(prose(count, start))]


def test_the_table_of_records_has_every_recipe():
    assert RECORDS.keys() == OFFERED.keys()


@pytest.mark.parametrize(
    "names",
    [
        ("train.jsonl", "validation.jsonl", "test.jsonl"),
        ("reviews_train.jsonl", "reviews-dev.jsonl", "reviews.test.jsonl"),
        ("train/a.jsonl", "val/a.jsonl", "testing/a.jsonl"),
        tuple(f"data/{split}-00000-of-00001.jsonl" for split in ("train", "validation", "test")),
    ],
)
def test_a_folders_names_give_the_splits_that_datasets_finds(build, tmp_path, names):
    folder = tmp_path / "corpus"
    for place, name in enumerate(names):
        write_jsonl(folder / name, numbered(10 * place, 3))
    expected = datasets.load_dataset(str(folder), cache_dir=tmp_path / "cache")
    made = build("lm", folder, "gpt2", keep_columns="n")
    assert numbers(made.path) == {split: list(rows["n"]) for split, rows in expected.items()}
    everything = build("lm", f"train={folder}", "gpt2")
    assert {split: info.rows for split, info in everything.manifest.splits.items()} == {"train": 9}


def test_a_file_that_names_no_split_among_others_is_asked_about(build, tmp_path):
    for name in ("train", "test", "extra"):
        write_jsonl(tmp_path / f"{name}.jsonl", prose(2))
    assert "extra.jsonl does not" in build.refusal("lm", tmp_path, "gpt2")


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_split_column_gives_the_splits(build, tmp_path, suffix):
    splits = ["train"] * 400 + ["Dev", "test", "train"]
    records = [r | {"split": split} for r, split in zip(numbered(0, 403), splits, strict=True)]
    if suffix == "parquet":
        write_split(tmp_path, "all.parquet", records)
    else:
        write_jsonl(tmp_path / "all.jsonl", records)
    made = build("lm", tmp_path / f"all.{suffix}", "gpt2", keep_columns="n", slice_mb=0.02)
    assert numbers(made.path) == {"train": [*range(400), 402], "validation": [400], "test": [401]}


def test_a_split_column_that_means_something_else_is_left_alone(build):
    made = build("lm", [{"text": text, "split": "2:1"} for text in prose(3)], "gpt2")
    assert list(made.manifest.splits) == ["train"]


def test_splits_are_chosen_and_renamed(build, tmp_path):
    for place, split in enumerate(("train_sft", "test_sft", "train_gen")):
        write_jsonl(tmp_path / f"data/{split}-00000-of-00001.jsonl", numbered(10 * place, 2))
    made = build("lm", tmp_path, "gpt2", keep_columns="n", splits="train=train_sft,test=test_sft")
    assert numbers(made.path) == {"train": [0, 1], "test": [10, 11]}
    assert "Did you mean 'train_sft'" in build.refusal("lm", tmp_path, splits="train=train_stf")


@pytest.mark.parametrize("name", ["devtest", "evaluation", "holdout", "testing", "challenge"])
def test_beside_train_every_split_is_held_out(build, tmp_path, name):
    data = {
        "train": write_jsonl(tmp_path / "a.jsonl", numbered(0, 4)),
        name: write_jsonl(tmp_path / "b.jsonl", numbered(3, 2)),
    }
    made = build("lm", data, "gpt2", keep_columns="n", dedup="exact")
    assert numbers(made.path) == {"train": [0, 1, 2], name: [3, 4]}


CURATION = st.fixed_dictionaries(
    {},
    optional={
        "dedup": st.sampled_from(["exact", "near"]),
        "quality": st.just("gopher"),
        "min_tokens": st.just(20),
        "max_tokens": st.just(250),
        "sample": st.just(0.8),
        "token_budget": st.just("1K"),
        "overlong": st.just("drop"),
    },
).filter(lambda flags: len(flags) > 2)


@pytest.mark.quick_one_in(5)
@pytest.mark.parametrize("recipe", RECORDS)
@FEW
@given(flags=CURATION, seed=st.integers(0, 999))
def test_a_held_out_split_has_the_same_rows_whatever_the_curation(
    build, tmp_path_factory, recipe, flags, seed
):
    text = document(seed, 60)
    held_out = [text, text, edited(text, 1), "Short", document(seed + 1, 330)]
    folder = tmp_path_factory.mktemp("splits")
    for split, texts in {"train": [document(n, 60) for n in range(8)], "test": held_out}.items():
        write_jsonl(folder / f"{split}.jsonl", numbered_records(recipe, [(t, "x") for t in texts]))
    takes = {option.name for option in OFFERED[recipe].options} | {"dedup", "min_tokens"}
    takes |= {"max_tokens", "sample", "token_budget", "quality"}
    flags = {name: value for name, value in flags.items() if name in takes}
    if recipe == "pretokenized":
        flags.pop("quality", None)
    options = {"model": RECORDS[recipe][0], "keep_columns": "n", "seq_len": 256}
    if recipe == "text":
        options |= {"seq_len": None}
        if flags.keys() & {"min_tokens", "max_tokens", "token_budget"}:
            flags["model"] = "gpt2"
    plain = stored(build(recipe, folder, **options).path, "test")
    assert sorted(set(plain["n"])) == [0, 1, 2, 3, 4]
    curated = stored(build(recipe, folder, **options | flags).path, "test")
    assert {name: curated[name] for name in plain} == plain


def test_where_defines_a_held_out_split_too(build, tmp_path):
    for split in ("train", "test"):
        write_jsonl(tmp_path / f"{split}.jsonl", numbered(0, 4))
    made = build("lm", tmp_path, "gpt2", keep_columns="n", where="n > 1")
    assert numbers(made.path) == {"train": [2, 3], "test": [2, 3]}


def test_a_held_out_question_whose_answer_fits_no_window_stays(build, tmp_path):
    answer = document(0, 80)
    long = {"question": "What?", "context": answer, "answers": {"text": [answer]}, "n": 9}
    short = numbered_records("qa", [("A lamp.", "it")])
    for split in ("train", "test"):
        write_jsonl(tmp_path / f"{split}.jsonl", [*short, long])
    made = numbers(build("qa", tmp_path, "bert", seq_len=48, stride=8, keep_columns="n").path)
    assert (set(made["train"]), set(made["test"])) == ({0}, {0, 9})


@pytest.mark.slow
@pytest.mark.data
def test_the_catalogues_test_sets_keep_their_size_and_their_questions(run, save_dir):
    run("--tasks", "wnli", "--dedup", "near", "--data-root", MIRROR)
    assert manifest(save_dir / "bert/glue_wnli")["splits"]["test"]["rows"] == 146
    smollm2 = "smol=HuggingFaceTB/SmolLM2-135M-Instruct"
    run("--tasks", "gsm8k", "--models", smollm2, "--limit", 1100, "--data-root", MIRROR)
    (path,) = (DATA / "hub/openai/gsm8k/main").rglob("test*.parquet")
    questions = datasets.Dataset.from_parquet(str(path), cache_dir=save_dir / "cache")["question"]
    rows = stored(save_dir / "smol/qa_gsm8k", "test")["input_ids"]
    for row in (331, 1011, 1086):
        assert questions[row] in auto_tokenizer("smollm2").decode(rows[row])


@pytest.mark.quick_one_in(3)
@pytest.mark.parametrize("recipe", RECORDS)
@FEW
@given(seed=st.integers(0, 999), length=st.integers(4, 60))
def test_no_prompt_or_passage_is_on_both_sides_of_a_drawn_split(build, recipe, seed, length):
    prompts = [document(seed + n, length) for n in range(24)]
    answers = ["x"] * 3 if recipe in WHOLE_TEXTS else ["the lamp", "a boat at sea", "fog"]
    pairs = [(prompt, answer) for answer in answers for prompt in prompts]
    made = build(
        recipe,
        numbered_records(recipe, pairs),
        RECORDS[recipe][0],
        validation_fraction=0.4,
        keep_columns="n",
    )
    sides = [{pairs[n][0] for n in side} for side in numbers(made.path).values()]
    assert all(sides) and sides[0].isdisjoint(sides[1])
    assert sides[0] | sides[1] == set(prompts)


def test_one_chat_in_two_forms_stays_on_one_side(build):
    asked = prose(40)
    alpaca = [{"instruction": text, "output": "Yes.", "n": n} for n, text in enumerate(asked)]
    chats = [{"messages": chat(text, "No."), "n": n} for n, text in enumerate(asked)]
    made = numbers(build("sft", alpaca + chats, validation_fraction=0.3, keep_columns="n").path)
    assert made["validation"] and set(made["train"]).isdisjoint(made["validation"])


def test_queries_that_share_a_passage_stay_together(build):
    records = [
        {"query": f"Question {n}?", "positive": document(n % 20, 30), "n": n} for n in range(80)
    ]
    made = numbers(build("embed", records, "bert", validation_fraction=0.4, keep_columns="n").path)
    train, validation = ({n % 20 for n in side} for side in made.values())
    assert validation and train.isdisjoint(validation)


def test_a_shared_instruction_does_not_put_all_on_one_side(build):
    instruction = document(0, 50)
    records = [{"messages": chat(f"{instruction}\n\n{text}", "Yes.")} for text in prose(100)]
    made = build("sft", records, validation_fraction=0.2)
    assert 10 < made.manifest.splits["validation"].rows < 30


@pytest.mark.parametrize("change", [{"validation_fraction": 0.5}, {"split_key": "n"}])
def test_a_split_is_drawn_again_only_when_asked(build, tmp_path, change):
    path = write_jsonl(tmp_path / "notes.jsonl", numbered(0, 40))
    options = {"name": f"redrawn-{min(change)}", "validation_fraction": 0.2}
    build("lm", path, "gpt2", **options)
    assert "--overwrite" in build.refusal("lm", path, "gpt2", **options | change)
    assert build("lm", path, "gpt2", **options | change, overwrite=True).built


@pytest.mark.parametrize("less", [{"sample": 0.1}, {"token_budget": "1K"}])
def test_a_drawn_split_is_filtered_and_never_sampled(build, less):
    options = {"validation_fraction": 0.2, "keep_columns": "n", "where": "n >= 20"}
    whole = numbers(build("lm", numbered(0, 300), "gpt2", **options).path)
    sampled = numbers(build("lm", numbered(0, 300), "gpt2", **options, **less).path)
    assert sampled["validation"] == whole["validation"] and min(whole["validation"]) >= 20
    assert len(sampled["train"]) < len(whole["train"]) / 3
