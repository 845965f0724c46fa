"""Exact and near duplicates, against brute force."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import manifest, part_stamps, stored, write_jsonl
from support.chats import chat
from support.corpora import (
    document,
    drops,
    edited,
    jaccard,
    line_of,
    numbered,
    stage_items,
    stored_results,
)


def kept(build, texts, **options):
    return build("lm", numbered(texts), "gpt2", keep_columns="n", **options).columns["n"]


@pytest.mark.parametrize("chinese", [False, True])
def test_close_copies_go_and_each_names_a_kept_record_that_is_like_it(build, chinese):
    originals = [document(n, 60 + 5 * n, chinese) for n in range(150)]
    texts = originals + [edited(text, 1 + n % 25, n) for n, text in enumerate(originals)]
    made = build("lm", numbered(texts), "gpt2", dedup="near", keep_columns="n", slice_mb=0.05)
    gone = {line_of(record.origin): line_of(record.because) for record in drops(made)}
    assert sorted([*gone, *made.columns["n"]]) == list(range(300))
    close = [n + 150 for n in range(150) if jaccard(texts[n], texts[n + 150]) > 0.9]
    assert len(close) > 15
    assert gone.keys() >= set(close)
    assert all(
        cause == n - 150 and jaccard(texts[n], texts[cause]) > 0.7 for n, cause in gone.items()
    )


def test_exact_means_the_same_text_and_near_folds_case_punctuation_and_spacing(build):
    text = document(0)
    texts = [
        text,
        text,
        text.upper().replace(" ", " \n").replace(".", "!"),
        "Hi",
        "Ho",
        "hi!",
        "?",
        "!",
    ]
    assert kept(build, texts, dedup="exact") == [0, 2, 3, 4, 5, 6, 7]
    made = build("lm", texts, "gpt2", dedup="near")
    assert made.manifest.splits["train"].dropped == {"duplicate": 1, "near_duplicate": 2}


def test_a_chain_of_matches_never_takes_what_is_unlike_all_that_stays(build):
    texts = [document(0, 400)]
    for step in range(60):
        texts.append(edited(texts[-1], 3, step))
    staying = kept(build, texts, dedup="near")
    assert 10 < len(staying) < 40
    assert all(any(jaccard(text, texts[n]) > 0.7 for n in staying) for text in texts)


def test_a_long_footer_alone_makes_no_copy(build):
    texts = [f"{document(n, 100)} {document(-1, 300)}" for n in range(300)]
    assert kept(build, [*texts, edited(texts[170], 1)], dedup="near") == list(range(300))


@settings(max_examples=8)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 6)), min_size=1, max_size=30))
def test_what_stays_does_not_depend_on_the_slices(build, cases):
    texts = [edited(document(seed, 120), edits, edits) for seed, edits in cases]
    assert kept(build, texts, dedup="near") == kept(build, texts, dedup="near", slice_mb=0.002)


def test_held_out_splits_come_first_and_datasets_meet_each_other(run, save_dir, tmp_path):
    a, b, c, d = map(document, range(4))
    for name, texts in {"a": [a, b, c], "a-test": [edited(b, 1)], "b": [c, d]}.items():
        write_jsonl(tmp_path / f"{name}.jsonl", numbered(texts))
    (tmp_path / "job.toml").write_text(
        'recipe = "lm"\nmodels = ["gpt2", "bert"]\ndedup = "near"\nkeep_columns = "n"\n'
        '[[datasets]]\ndata = {train = "a.jsonl", test = "a-test.jsonl"}\n'
        '[[datasets]]\ndata = "b.jsonl"'
    )
    run(tmp_path / "job.toml")
    assert stage_items(save_dir).items() >= {"measure": 3, "tokenize": 6}.items()
    for model in ("gpt2", "bert"):
        found = [
            stored(save_dir / model / n, s)["n"]
            for n, s in (["a", "train"], ["a", "test"], ["b", "train"])
        ]
        assert found == [[0, 2], [0], [1]]


def test_no_near_copy_crosses_a_held_out_fraction(build):
    texts = [edited(document(n % 40), 1, n) for n in range(120)]
    made = build(
        "lm", numbered(texts), "gpt2", dedup="near", validation_fraction=0.3, keep_columns="n"
    )
    sides = [stored(made.path, split)["n"] for split in ("train", "validation")]
    assert sorted(n % 40 for side in sides for n in side) == list(range(40))
    assert sum(info.records for info in made.manifest.splits.values()) == 120
    assert len(sides[1]) > 20


@pytest.mark.slow
def test_a_new_shard_threshold_or_benchmark_signs_only_what_is_new(lm, corpus_output, tmp_path):
    for shard in range(2):
        write_jsonl(tmp_path / f"c/{shard}.jsonl", map(document, range(shard * 8, shard * 8 + 10)))

    def signed_and_built(*flags):
        save_dir = corpus_output.parents[1]
        before = stored_results(save_dir, "signature")
        lm(tmp_path / "c", "--dedup", "near", *flags)
        signed = stored_results(save_dir, "signature").items() - before.items()
        return [len(signed), stage_items(save_dir)["tokenize"]]

    assert signed_and_built() == [2, 2]
    before = part_stamps(corpus_output)
    write_jsonl(tmp_path / "c/2.jsonl", [document(3), document(99)])
    assert signed_and_built() == [1, 1]
    assert before.items() < part_stamps(corpus_output).items()
    items = write_jsonl(tmp_path / "items.jsonl", [{"question": document(5, 40)}])
    assert signed_and_built("--similarity", 0.7, "--decontaminate", items) == [0, 3]
    assert manifest(corpus_output)["splits"]["train"]["dropped"] == {
        "duplicate": 3,
        "contaminated": 1,
    }


@pytest.mark.parametrize("source_is_gone", [False, True])
def test_against_an_earlier_output(build, tmp_path, source_is_gone):
    old = write_jsonl(tmp_path / "old.jsonl", [document(0), document(1), "Dropped there"])
    earlier = build("lm", old, "gpt2", min_tokens=9).path
    if source_is_gone:
        old.unlink()
    texts = [document(1), edited(document(0), 1), document(2), document(2), "Dropped there"]
    assert kept(build, texts, against=earlier) == [1, 2, 3, 4]
    assert kept(build, texts, against=earlier, dedup="near") == [2, 4]


def test_every_kind_of_record_is_compared_by_its_text(build):
    asked, answer = document(0, 30), document(1)
    chats = [{"messages": chat(asked, answer)}, {"instruction": asked, "output": answer}]
    chats += [{"messages": chat(asked, document(2))}]
    assert build("sft", chats, dedup="exact").manifest.splits["train"].dropped == {"duplicate": 1}
    questions = [{"question": q, "context": answer, "answer": ""} for q in ("Who?", "Why?", "who")]
    assert build("qa", questions, "bert", dedup="near").manifest.splits["train"].kept == 2
    ids = [{"input_ids": [n % 2, 5, 6]} for n in range(3)]
    assert build("pretokenized", ids, "gpt2", dedup="exact").manifest.splits["train"].kept == 2


def test_dropped_shows_each_record_beside_its_cause(build, cli):
    made = build(
        "lm",
        ["Fog \x1b[2J at Wick", "", "Fog \x1b[2J at Wick", "x"],
        "gpt2",
        dedup="exact",
        min_tokens=3,
    )
    found = list(map(json.loads, cli("dropped", made.path, "--json").stdout.splitlines()))
    assert [(r["split"], r["reason"], line_of(r["origin"])) for r in found] == [
        ("train", "empty", 1),
        ("train", "duplicate", 2),
        ("train", "min_tokens", 3),
    ]
    assert (line_of(found[1]["because"]), found[2]["because"]) == (0, "it has 2 tokens")
    shown = cli("dropped", made.path, "--reason", "duplicate").stdout
    assert (shown.count("Fog \\x1b[2J at Wick"), "min_tokens" in shown) == (2, False)
    assert "Did you mean 'duplicate'?" in cli("dropped", made.path, "--reason", "duplicates").stderr


def test_against_an_output_that_a_map_has_rewritten(build, tmp_path):
    (tmp_path / "cut.py").write_text(
        "def cut(record):\n    return [{'text': t} for t in record['text'].split('|')]\n"
    )
    # This tokenizer loses case, so its ids could not give the texts back.
    earlier = build("lm", ["Fog|Rain", "Hail"], "bert", map=f"{tmp_path}/cut.py:cut").path
    assert kept(build, ["Rain", "Fog|Rain", "rain", "Hail"], against=earlier) == [1, 2]


def test_a_run_of_many_outputs_prints_a_table_of_what_went(run, tmp_path):
    def others(number):
        return ["Out", "Too short", *(document(100 * number + n + 10) for n in range(6))]

    tables = """where = "text != 'Out'"\n"""
    for number in range(5):
        write_jsonl(
            tmp_path / f"d{number}.jsonl", [*[document(number)] * (number + 2), *others(number)]
        )
        tables += f'[[datasets]]\ndata = "d{number}.jsonl"\n'
    (tmp_path / "job.toml").write_text(
        f'recipe = "text"\ndedup = "exact"\nquality = "gopher"\n{tables}'
    )
    printed = run(tmp_path / "job.toml").stdout
    for number in range(5):
        assert re.search(rf"(?m)^ *text/d{number} .* {number + 1}\b", printed), printed
