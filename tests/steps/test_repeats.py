"""Which copy stays, how many it stands for, and how often a document comes."""

import json
import random
from collections import Counter
from itertools import chain, pairwise

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import gpt2_documents, prose, stored, write_jsonl
from support.chats import chat
from support.corpora import document, drops, edited, numbered

import prepkit
from prepkit.kernels.repeats import repeated_order
from prepkit.steps import duplicate_candidates
from prepkit.store import parts


def crawl(seed, is_near):
    draw = random.Random(seed)
    return [
        {
            "n": n,
            "page": (page := draw.randrange(25)),
            "text": edited(document(page), is_near, n),
            "dump": draw.choice(["2023-50", "2024-10"]),
            "date": draw.choice([None, *(f"2024-05-{day:02d}T01:00:00Z" for day in range(1, 9))]),
        }
        for n in range(100)
    ]


@pytest.mark.parametrize(
    ("mode", "within", "prefer", "slice_mb"),
    [
        ("exact", None, "date desc", 32),
        ("exact", "dump", "date", 0.01),
        ("near", "dump", None, 32),
        ("near", None, "date DESC", 0.01),
        ("near", "dump", "n % 5 desc", 0.01),
    ],
)
def test_the_preferred_copy_of_each_group_stays_and_counts_the_others(
    build, monkeypatch, mode, within, prefer, slice_mb
):
    monkeypatch.setattr(duplicate_candidates, "_KEYS_PER_SORT", 40)
    monkeypatch.setattr(duplicate_candidates, "_KEYS_PER_BATCH", 300)
    records = crawl(0, mode == "near")

    def order(record):
        if not prefer:
            return 0
        if prefer.startswith("n"):
            return -(record["n"] % 5)
        day = record["date"] and int(record["date"][8:10])
        return 99 if day is None else day if prefer == "date" else -day

    groups = {}
    for record in records:
        groups.setdefault((record["page"], within and record[within]), []).append(record)
    expected = {min(group, key=order)["n"]: len(group) for group in groups.values()}
    options = {"dedup": mode, "dedup_within": within, "prefer": prefer, "slice_mb": slice_mb}
    made = build("lm", records, "gpt2", keep_columns="n,copies", **options)
    assert dict(zip(made.columns["n"], made.columns["copies"], strict=True)) == expected
    assert {int(entry.because.rpartition(" ")[2]) - 1 for entry in drops(made)} <= expected.keys()


def test_a_test_record_stays_whatever_is_preferred(build, tmp_path):
    write_jsonl(
        tmp_path / "d/train.jsonl", [{"text": "Fog", "year": 2030}, {"text": "Rain", "year": 1}]
    )
    write_jsonl(tmp_path / "d/test.jsonl", [{"text": "Fog", "year": 1}] * 2)
    options = {"dedup": "exact", "prefer": "year desc", "keep_columns": "copies", "repeat": "2"}
    made = build("text", tmp_path / "d", None, **options)
    assert made.columns["text"] == ["Rain"]
    assert stored(made.path, "test") == {"text": ["Fog"] * 2, "copies": [1, 1]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefer": "date desc"}, "goes with --dedup"),
        ({"dedup": "exact", "prefer": "dump desc"}, "a number or a time"),
        ({"dedup": "exact", "prefer": "date desc, n"}, "--prefer"),
        ({"dedup": "exact", "dedup_within": "dumb"}, "Did you mean 'dump'?"),
        ({"dedup": "nearly"}, "Did you mean 'near'?"),
        ({"dedup": "exact,lines", "prefer": "token_count desc"}, "only known after its own step"),
        ({"repeat": "n > 3"}, "does not give a number"),
        ({"repeat": "n - 3"}, "line 1: --repeat is -3"),
        ({"repeat": "case when n > 3 then 2 end"}, "Give a case an else"),
        ({"repeat": "copies"}, "no column 'copies'"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_bad_options_are_refused(build, options, message):
    assert message in build.refusal("lm", crawl(0, False)[:9], "gpt2", **options)


@given(st.lists(st.integers(1, 6), max_size=40))
def test_repeats_lie_evenly_far_apart(repeats):
    order = repeated_order(np.array(repeats, np.int32)).tolist()
    assert Counter(order) == dict(enumerate(repeats))
    if len(repeats) > 6:
        assert all(first != second for first, second in pairwise(order))


TEXTS = prose(60)
TIMES = [n % 4 for n in range(60)]
EPOCH = Counter({tuple(ids): n for ids, n in zip(gpt2_documents(TEXTS), TIMES, strict=True) if n})


def documents_in(ids):
    ends = [at + 1 for at, token in enumerate(ids) if token == 50256]
    return Counter(tuple(ids[start:stop]) for start, stop in pairwise([0, *ends]))


@pytest.fixture(scope="module")
def repeated(build):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "CHUNK_BYTES", 1)
        options = {"repeat": "n % 4", "keep_columns": "n", "slice_mb": 0.003, "seq_len": 128}
        return build("lm", numbered(TEXTS), "gpt2", **options)


def test_a_repeated_document_is_stored_once(repeated):
    assert repeated.columns["repeats"] == list(filter(None, TIMES))
    train = repeated.manifest.splits["train"]
    assert (train.rows, train.repeats.rows, train.dropped) == (45, 90, {"repeat": 15})
    assert train.repeats.tokens == sum(map(len, EPOCH.elements())) and len(train.parts) > 2


def test_blocks_packed_rows_and_tables_hold_each_as_often_as_it_comes(repeated):
    blocks = prepkit.load(repeated.path, seq_len=17, numpy=True)
    ids = [
        row["input_ids"][row["attention_mask"] == 1].tolist()
        for row in map(blocks.__getitem__, range(len(blocks)))
    ]
    assert documents_in(list(chain(*ids))) == EPOCH
    assert list(blocks.to_hf()["input_ids"]) == ids
    packed = prepkit.load(repeated.path, pack="best_fit", numpy=True)
    assert documents_in(list(chain(*packed.to_hf()["input_ids"]))) == EPOCH
    for index in (0, 9, len(packed) - 1):
        origins = packed.origins(index)
        assert [origin["line"] - 1 for origin in origins] == [o["columns"]["n"] for o in origins]
        traced = gpt2_documents(TEXTS[origin["line"] - 1] for origin in origins)
        assert list(chain(*traced)) == packed.to_hf()[index]["input_ids"]


def test_a_loader_spreads_the_repeats_and_resumes(build):
    chats = [{"messages": chat(text, "Yes"), "n": n} for n, text in enumerate(TEXTS)]
    made = build("sft", chats, repeat="case when n = 7 then 20 else 1 end")
    often = made.columns["input_ids"][7]

    def loader():
        return prepkit.loader(prepkit.load(made.path, numpy=True), 1, seed=1)

    rows = [batch["input_ids"][0].tolist() for batch in loader()]
    places = [at for at, row in enumerate(rows) if row == often]
    assert (len(rows), len(places), places[0] < 20, places[-1] > 59) == (79, 20, True, True)
    first, second = loader(), loader()
    for _ in zip(range(30), first, strict=False):
        pass
    second.load_state_dict(first.state_dict())
    assert [batch["input_ids"][0].tolist() for batch in second] == rows[30:]


def test_exports_write_the_repeats(repeated, build, cli, tmp_path):
    for name in ("parquet", "megatron", "nanotron", "jsonl"):
        result = cli("export", repeated.path, "--format", name, "--to", tmp_path / name)
        assert result.returncode == 0, result
    table = pq.read_table(tmp_path / "parquet/train.parquet")
    assert Counter(map(tuple, table["input_ids"].to_pylist())) == EPOCH
    assert "repeats" not in table.column_names
    for file in ("megatron/train.bin", "nanotron/train/train.ds"):
        assert documents_in(np.fromfile(tmp_path / file, "<u2").tolist()) == EPOCH
    text = build("text", numbered(TEXTS), None, repeat="n % 4")
    cli("export", text.path, "--format", "jsonl", "--to", tmp_path / "text")
    for folder in ("jsonl", "text"):
        (shard,) = (tmp_path / folder).glob("*.jsonl")
        texts = [json.loads(line)["text"] for line in shard.read_text().splitlines()]
        assert Counter(map(tuple, gpt2_documents(texts))) == EPOCH
    for words in (("inspect",), ("check",), ("report", "--to", tmp_path / "report.html")):
        assert cli(words[0], repeated.path, *words[1:]).returncode == 0


def test_a_fraction_is_drawn_and_a_budget_counts_the_repeats(build):
    texts = prose(400)
    times = build("lm", texts, "gpt2", repeat="1.25").columns["repeats"]
    assert set(times) == {1, 2} and 470 < sum(times) < 530
    train = build("lm", texts, "gpt2", repeat=3, token_budget="9k").manifest.splits["train"]
    assert 8500 < train.repeats.tokens == 3 * train.tokens <= 9000
