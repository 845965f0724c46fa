"""--where, against DuckDB on the same file."""

import datetime
import random

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import write_jsonl
from support.corpora import document, drops, numbered

ROWS = 400


@pytest.fixture(scope="module")
def typed(tmp_path_factory):
    draw = random.Random(0)
    start = datetime.datetime(2023, 12, 30)
    days = [start + datetime.timedelta(days=n % 5) for n in range(ROWS)]
    table = pa.table(
        {
            "n": range(ROWS),
            "text": [f"Note {n}" for n in range(ROWS)],
            "id": [draw.getrandbits(62) for _ in range(ROWS)],
            "p": pa.array([(0.7, 0.2, 0.9)[n % 3] for n in range(ROWS)], pa.float32()),
            "ts": days,
            "day": [moment.date() for moment in days],
            "late": [None if n < 150 else n % 7 for n in range(ROWS)],
            "late_name": [None if n < 150 else "ab"[n % 2] for n in range(ROWS)],
            "digits": [str(n % 12) for n in range(ROWS)],
            "tags": [["x", "y"][: n % 3] for n in range(ROWS)],
            "meta": [{"stars": n % 5} for n in range(ROWS)],
        }
    )
    path = tmp_path_factory.mktemp("typed") / "d.parquet"
    pq.write_table(table, path, row_group_size=100)
    return path


TESTS = (
    "id % 2 = 0",
    "n // 100 = 1",
    "p >= 0.7",
    "ts <= '2024-01-01'",
    "day > DATE '2024-01-01'",
    "late > 2",
    "late is null",
    "late_name = 'a'",
    "cast(digits as integer) >= 9",
    "digits::int < 2",
    "list_contains(tags, 'y')",
    "meta.stars in (1, 4)",
    "year(ts) = 2023",
)


def assert_as_duckdb(build, path, where, **options):
    where = f"({where}) or n = 0"  # an output with no row is refused
    expected = duckdb.sql(f"select n from '{path}' where {where}").fetchall()
    made = build("text", path, None, where=where, keep_columns="n", **options)
    assert made.columns["n"] == [n for (n,) in expected]


@pytest.mark.parametrize("where", TESTS)
def test_a_typed_column_is_compared_as_its_type(build, typed, where):
    assert_as_duckdb(build, typed, where)


CONDITIONS = st.recursive(
    st.sampled_from(TESTS),
    lambda inner: (
        inner.map("not ({})".format)
        | st.builds("({}) {} ({})".format, inner, st.sampled_from(["and", "or"]), inner)
    ),
    max_leaves=4,
)


@settings(max_examples=25)
@given(CONDITIONS, st.sampled_from([0.002, 64]))
def test_any_condition_keeps_what_duckdb_keeps(build, typed, where, slice_mb):
    assert_as_duckdb(build, typed, where, slice_mb=slice_mb)


@pytest.mark.parametrize(
    "where",
    [
        "spans[1][3] > 0.5",
        "spans[-1][2] - spans[-1][1] >= 8",
        "list_max(flatten(spans)) > 9",
        "guesses[1].score > 0.5",
        "guesses[1]['code'] = 'en'",
        "meta['stars'] >= 2",
    ],
)
def test_nested_json_values_are_compared_as_their_types(build, tmp_path, where):
    spans = [[], [[0, 4, 1]], [[0, 9, 0.25], [9, 20, 1]], None, [[2, 12, 0.75], []]]
    guesses = [[], [{"code": "en", "score": 1}], [{"code": "de", "score": 0.25}], None]
    records = [
        {"n": n, "text": "x", "spans": spans[n % 5], "guesses": guesses[n % 4]}
        | {"meta": {"stars": n % 4} if n % 3 else {}}
        for n in range(20)
    ]
    assert_as_duckdb(build, write_jsonl(tmp_path / "nested.jsonl", records), where)


def test_a_list_that_mixes_numbers_and_texts_holds_texts(build):
    records = [{"text": code, "spans": [[0, 2, code]]} for code in ("en", "de")]
    where = "spans[1][3] = 'en' and spans[1][2]::int = 2"
    assert build("text", records, None, where=where).columns["text"] == ["en"]


def test_a_column_may_first_appear_deep_in_a_file(build):
    records = [{"n": n, "text": "x"} | ({"stars": n % 5} if n > 150 else {}) for n in range(200)]
    made = build("text", records, None, where="stars = 4", keep_columns="n")
    assert made.columns["n"] == list(range(154, 200, 5))


def test_other_spacing_builds_nothing(build, typed):
    assert build("text", typed, None, where="n >= 3 and p<0.8", name="spaced").built
    assert not build("text", typed, None, where="n>=3\n  AND p < 0.8", name="spaced").built


def test_a_long_condition_is_stored_once_and_one_past_the_limit_is_named(build, tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", numbered(["x"] * 15_001))
    listed = ", ".join(str(-n) for n in range(11_000))
    made = build("text", path, None, where=f"n in ({listed})")
    assert made.manifest.splits["train"].dropped == {"where": 15_000}
    assert sum(file.stat().st_size for file in made.path.rglob("*") if file.is_file()) < 2e6
    message = build.refusal("text", path, None, where=f"n in ({', '.join([listed] * 200)})")
    assert "limit" in message and "syntax" not in message


def test_it_sees_the_other_steps_columns(build):
    texts = [document(n, words) for n, words in enumerate((60, 200, 400))]
    made = build("text", texts, None, quality="gopher", where="gopher_words between 100 and 300")
    assert made.columns["text"] == texts[1:2]
    assert [record.reason for record in drops(made)] == ["where", "where"]
