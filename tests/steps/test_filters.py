"""--where, --quality, --language, and the amounts."""

import json
import random
from functools import partial

import pandas as pd
import pytest
from support import gpt2_documents, prose, write_jsonl
from support.corpora import document, drops, numbered

from prepkit.kernels import quality

RECORDS = [
    {"n": 0, "text": "a", "score": 3, "ok": True, "meta": {"lang": "en", "tags": ["x"]}},
    {"n": 1, "text": "bb", "score": 2.5, "ok": False, "meta": {"lang": "de", "tags": []}},
    {"n": 2, "text": "ccc", "score": 10, "ok": True, "meta": {"lang": "de", "tags": ["y", "x"]}},
    {"n": 3, "text": "d", "score": None, "ok": False, "meta": {"lang": None, "tags": ["z"]}},
]
CONDITIONS = {
    "score >= 3": [0, 2],
    "score >= 3 and meta.lang = 'de'": [2],
    "ok": [0, 2],
    "not ok or score > n + 7": [1, 2, 3],
    "meta.lang in ('en', 'fr') or meta.lang is null": [0, 3],
    "length(text) between 2 and 3 and text like 'c%'": [2],
    "Score == 2.5 -- a remark": [1],
}


@pytest.mark.parametrize("where", CONDITIONS)
@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_a_condition_means_the_same_in_every_format(build, tmp_path, where, suffix):
    path = write_jsonl(tmp_path / f"d.{suffix}", RECORDS)
    if suffix == "parquet":
        pd.DataFrame(RECORDS).to_parquet(path)
    elif suffix == "csv":
        pd.json_normalize(RECORDS).replace({None: float("nan")}).to_csv(path, index=False)
    made = build(
        "lm",
        path,
        "gpt2",
        where=where.replace("is null", "= ''" if suffix == "csv" else "is null"),
        keep_columns="n",
    )
    assert list(map(int, made.columns["n"])) == CONDITIONS[where]
    assert ("score" in made.manifest.reading.unused) == ("score" not in where.lower())


def test_lists_hive_folders_and_nulls(build, tmp_path):
    for folder in ("lang=en/year=2024", "lang=en/year=2019", "lang=de/year=2024"):
        write_jsonl(tmp_path / "c" / folder / "d.jsonl", RECORDS)
    where = "lang = 'en' and year > 2020 and list_contains(meta.tags, 'x')"
    assert build("lm", tmp_path / "c", "gpt2", where=where).columns["input_ids"] == gpt2_documents(
        ["a", "ccc"]
    )
    warnings = build("lm", RECORDS, "gpt2", where="score > 5").warnings
    assert "--where is null for 1 record" in warnings
    assert "the rule where takes most of the records (75%)" in warnings


REFUSED = [
    ({"where": "scor > 3"}, "Did you mean 'score'?"),
    ({"where": 'meta.lang = "en"'}, "single quotes: 'en'"),
    ({"where": "score >"}, "not valid SQL"),
    ({"where": "score + 1"}, "not a condition"),
    ({"where": "text > 3"}, "line 1: its 'text' is 'a'"),
    ({"where": "ok; select 1"}, "one condition"),
    ({"where": "ok from read_csv('d.csv')"}, "one condition"),
    ({"where": "exists (select 1 from read_csv('d.csv'))"}, "cannot use a subquery"),
    ({"where": "random() < 0.5"}, "cannot use the function random"),
    ({"where": "max(score) > 1"}, "cannot use the function max"),
    ({"where": "regexp_matches(text, '(')"}, "cannot be worked out"),
    ({"quality": "gofer"}, "Did you mean 'gopher'?"),
    ({"quality": "gopher", "thresholds": {"min_word": 3}}, "Did you mean 'min_words'?"),
    ({"thresholds": {"min_words": 3}}, "goes with --quality"),
    ({"language": "english"}, "Unknown language"),
    ({"decontaminate": "gsm"}, "Did you mean 'gsm8k'?"),
    ({"similarity": 0.9}, "goes with --dedup near"),
    ({"dedup": "near", "similarity": 80}, "from 0.6 to 1"),
    ({"sample": 10}, "at most 1"),
    ({"token_budget": "lots"}, "such as 500M or 10B"),
    ({"min_tokens": 5, "max_tokens": 4}, "no record could stay"),
    ({"against": "nowhere"}, "nowhere"),
]


@pytest.mark.parametrize(("options", "message"), REFUSED, ids=lambda value: str(value)[:40])
def test_bad_options_are_refused_before_any_work(build, options, message):
    assert message in build.refusal("lm", RECORDS, "gpt2", **options)


def test_a_value_of_another_type_deep_in_a_file_is_a_bad_record(build):
    records = [{"text": text, "score": 4} for text in prose(300)] + [{"text": "x", "score": "high"}]
    assert "line 301: its 'score' is 'high'" in build.refusal(
        "lm", records, "gpt2", where="score > 3"
    )
    made = build("lm", records, "gpt2", where="score > 3", skip_bad=True)
    assert made.manifest.splits["train"].dropped == {"malformed": 1}


GOOD = document(0)
LINES = [document(n, 12) for n in range(12)]
BREAKING = {
    "gopher_min_words": document(0, 40),
    "gopher_max_word_length": " ".join(word * 4 for word in GOOD.replace(".", "").split()),
    "gopher_max_hashes": GOOD.replace(" ", " #", 40),
    "gopher_max_bullet_lines": "\n".join(f"- {line}" for line in LINES),
    "gopher_max_ellipsis_lines": "\n".join(f"{line}.." for line in LINES),
    "gopher_min_letter_words": GOOD + " 1907" * 60,
    "gopher_min_stop_words": GOOD.upper(),
    "gopher_max_repeated_paragraphs": "\n\n".join([GOOD, "Yes.", "Yes.", "Yes."]),
    "gopher_max_repeated_line_text": "\n".join([*LINES[:4], *[document(77, 40)] * 2]),
    "gopher_max_top_2_gram": GOOD + "".join(f" harbour lamp w{n}" for n in range(40)),
    "gopher_max_repeated_5_grams": f"{GOOD} {GOOD[:400]}",
    "fineweb_min_ended_lines": "\n".join(line.rstrip(".") for line in LINES),
    "fineweb_max_short_lines": "\n".join([GOOD, "A.", "B.", "C."]),
    "fineweb_max_copied_line_text": "\n".join([*LINES, LINES[0]]),
}


def test_each_rule_takes_its_own_and_says_what_it_measured(build):
    made = build("lm", [GOOD, *BREAKING.values()], "gpt2", quality="gopher,fineweb")
    found = drops(made)
    assert [record.reason for record in found] == list(BREAKING)
    assert found[0].because == "40 words, and min_words is 50"
    lenient = build("lm", [document(0, 40)], "gpt2", quality="gopher", thresholds={"min_words": 30})
    assert lenient.manifest.splits["train"].kept == 1


def test_a_run_prints_every_rules_count_however_many_there_are(lm, tmp_path):
    data = write_jsonl(tmp_path / "d.jsonl", numbered([GOOD, *BREAKING.values()]))
    printed = lm(data, "--quality", "gopher,fineweb").stdout
    assert [rule for rule in BREAKING if f"records: {rule}" not in printed] == []


def test_a_texts_verdict_does_not_depend_on_its_neighbours():
    draw, marks = random.Random(0), [*".'-,@ \n", "...", "\u706f", "a", "1"]
    texts = [*BREAKING.values(), *("".join(draw.choices(marks, k=n)) for n in range(1, 90))]
    measure = partial(quality.measure_quality, stop_words=["the", "a"], with_ngrams=True)
    together = measure(texts)
    alone = [measure([text])[0].tolist() for text in texts]
    assert together.tolist() == alone


def test_languages_and_the_warning_that_the_rules_are_for_english(build):
    texts = [
        "The keeper of the lighthouse went down to the harbour, and waited for the boats. " * 3,
        "Der Wärter des Leuchtturms ging zum Hafen hinunter und wartete auf die Boote. " * 3,
        "Le gardien du phare est descendu au port, et il a attendu les bateaux du soir. " * 3,
    ]
    made = build("lm", numbered(texts), "gpt2", language="en,de", keep_columns="n")
    assert (made.columns["n"], drops(made)[0].because) == ([0, 1], "its language is fr")
    assert "made for English prose, and 2 of 3" in build.refusal(
        "lm", texts, "gpt2", quality="gopher"
    )


def test_limits_on_tokens_count_only_what_stays(build):
    records = [{"text": "fog " * n, "label": n % 2} for n in range(1, 40)]
    made = build("classify", records, "bert", min_tokens=5, max_tokens=8, seq_len=16)
    info = made.manifest.splits["train"]
    assert list(map(len, made.columns["input_ids"])) == [5, 6, 7, 8]
    assert (sum(info.label_counts.values()), "shortened_rows" in info.counts) == (4, False)
    assert "--overlong drop" in build.refusal("classify", records, "bert", max_tokens=600)


def test_a_sample_is_uniform_seeded_and_the_same_in_any_slices(build):
    def drawn(**options):
        return build("lm", numbered(prose(2000)), "gpt2", keep_columns="n", **options).columns["n"]

    some = drawn(sample=0.2)
    assert all(70 < sum(n // 500 == quarter for n in some) < 130 for quarter in range(4))
    assert some == drawn(sample=0.2, slice_mb=0.03) != drawn(sample=0.2, sample_seed=1)


@pytest.mark.parametrize("model", ["gpt2", "bert"])
def test_a_budget_is_filled_from_all_that_is_left_and_never_passed(build, model):
    records = numbered(prose(1500) * 2)
    options = {"keep_columns": "n", "dedup": "exact", "where": "n % 3 > 0", "token_budget": "10k"}
    made = build("lm", records, model, **options)
    assert 9900 < made.manifest.splits["train"].tokens <= 10_000
    assert 600 < sum(made.columns["n"]) / len(made.columns["n"]) < 900
    assert made.columns == build("lm", records, model, slice_mb=0.05, **options).columns
    assert "has only" in build("lm", records, model, token_budget=10**9).warnings


def test_preview_gives_each_rules_share(cli, save_dir, tmp_path):
    data = write_jsonl(tmp_path / "d.jsonl", numbered([GOOD, GOOD, "Short", document(1)]))
    flags = ("--data", data, "--recipe", "lm", "--models", "gpt2", "--save-dir", save_dir)
    printed = cli(
        "preview", *flags, "--quality", "gopher", "--dedup", "near", "--where", "n < 3"
    ).stdout
    assert "duplicate 25.0%, gopher_min_words 25.0%, where 25.0%" in printed


def test_skipping_many_records_stores_little(build, cli):
    made = build("lm", [{"text": "a"}] + [{"text": 1}] * 20_000, "gpt2", skip_bad=True)
    assert sum(path.stat().st_size for path in made.path.rglob("*")) < 150_000
    last = json.loads(cli("dropped", made.path, "--json").stdout.splitlines()[-1])
    assert (last["origin"][-10:], last["because"]) == (
        "line 20001",
        "'text' holds a value of type int, not text.",
    )
