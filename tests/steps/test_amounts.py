"""--sample-records, --dedup prompt and --fold."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import MIRROR, prose, stored, write_jsonl
from support.chats import chat

from prepkit.job.job_file import read_job_file


@settings(max_examples=8)
@given(st.integers(1, 45), st.sampled_from([0.0005, 32]))
def test_exactly_so_many_records_are_drawn_however_they_are_sliced(build, count, slice_mb):
    texts = [*prose(30), *prose(10)]  # some are equal, and so have one draw
    made = build("text", texts, None, sample_records=count, slice_mb=slice_mb)
    assert len(made.rows) == min(count, 40)
    assert ("only 40 of the" in made.warnings) == (count > 40)
    fewer = build("text", texts, None, sample_records=max(count // 2, 1))
    assert set(fewer.columns["text"]) <= set(made.columns["text"])


def test_a_record_that_gives_no_row_takes_no_place_and_a_test_set_stays_whole(build, tmp_path):
    chats = [{"messages": chat(f"Tide {n}?" + " fog" * 99 * (n % 2), "Six.")} for n in range(30)]
    for split in ("train", "test"):
        write_jsonl(tmp_path / f"{split}.jsonl", chats)
    made = build("sft", tmp_path, sample_records=12, seq_len=64, overlong="drop")
    assert {split: info.rows for split, info in made.manifest.splits.items()} == {
        "train": 12,
        "test": 30,
    }


def test_a_prompt_stays_once_whatever_its_form_and_answer(build, tmp_path):
    records = [
        {"messages": chat("When is high water?", "At six.")},
        {"instruction": "when is  high water?", "output": "Soon."},
        {"messages": chat("When is high water?", "Arr, six.", system="Be a pirate.")},
        {"messages": chat("When is high water?", "At six.", "And low?", "Noon.")},
        {"messages": chat("When is low water?", "At six.")},
        {"messages": chat("Is it foggy?", "No.")},
    ]
    write_jsonl(tmp_path / "train.jsonl", [r | {"n": n} for n, r in enumerate(records)])
    write_jsonl(tmp_path / "test.jsonl", [{"messages": chat("Is it foggy?", "Yes."), "n": 9}] * 2)
    made = build("sft", tmp_path, dedup="exact,prompt", keep_columns="n")
    assert made.columns["n"] == [0, 2, 3, 4]
    assert made.manifest.splits["train"].dropped == {"same_prompt": 2}
    assert made.manifest.splits["test"].rows == 2
    name = made.path.name
    assert made.manifest.originals == {f"{name}, train": 1, f"{name}, test": 1}
    assert (
        build("sft", tmp_path, dedup="prompt", prefer="n desc", keep_columns="n").columns["n"][0]
        == 1
    )
    assert "goes with the recipes sft" in build.refusal("lm", prose(3), dedup="prompt")


def test_folds_divide_the_records_and_keep_a_prompt_on_one_side(build):
    records = [{"messages": chat(f"Tide {n // 2}?", f"At {n}."), "n": n} for n in range(60)]
    folds = []
    for number in (1, 2, 3):
        made = build("sft", records, fold=f"{number}/3", keep_columns="n", name=f"fold-{number}")
        folds.append(stored(made.path, "validation")["n"])
        assert sorted(made.columns["n"] + folds[-1]) == list(range(60))
        assert all(n ^ 1 in folds[-1] for n in folds[-1]) and len(folds[-1]) > 6
    assert sorted(n for fold in folds for n in fold) == list(range(60))
    assert "one fold by another" in build.refusal("sft", records, fold="2/3", name="fold-1")
    for written in ("0/3", "4/3", "1/1", "2"):
        assert "--fold takes K/N" in build.refusal("sft", records, fold=written)


@pytest.mark.slow
@pytest.mark.data
def test_a_hub_dataset_is_a_benchmark(build, tmp_path):
    item = json.loads((MIRROR.parent / "original/gsm8k/test.jsonl").read_text().splitlines()[0])
    records = [{"messages": chat(question, "18")} for question in (item["question"], "Tide?")]
    made = build("sft", records, decontaminate="openai/gsm8k:main", data_root=MIRROR)
    assert made.manifest.splits["train"].dropped == {"contaminated": 1}
    (tmp_path / "job.toml").write_text('decontaminate = ["openai/gsm8k:main", "exams/a.jsonl"]')
    assert read_job_file(tmp_path / "job.toml")[0].decontaminate == [
        "openai/gsm8k:main",
        str(tmp_path / "exams/a.jsonl"),
    ]
