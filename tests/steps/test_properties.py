"""What holds for every recipe, under random flags."""

import json

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import EVERYTHING, stored, write_jsonl
from support.corpora import document, drops, edited, line_of
from support.records import RECORDS, WHOLE_TEXTS, numbered_records

from prepkit.cli import main
from prepkit.export.documents import FORMATS

NOT_TRAINED = dict.fromkeys(("n", "example_id", "extra", "token_count", "copies", "references"))
WITH_TEXT = [recipe for recipe in RECORDS if recipe != "pretokenized"]
PASSAGES = st.builds(
    lambda seed, edits: edited(document(seed, 100), edits, edits),
    st.integers(0, 2),
    st.sampled_from([0, 0, 1]),
)
ANSWERS = st.sampled_from(["Six", "Seven", "six", document(9, 60)])
PAIRS = st.lists(st.tuples(PASSAGES, ANSWERS), min_size=2, max_size=10)
SLICES = st.sampled_from([0.002, 64])
NEUTRAL_FLAGS = st.fixed_dictionaries(
    {"slice_mb": SLICES}, optional={"where": st.just("n >= 0"), "min_tokens": st.just(1)}
)
FEW = settings(max_examples=6 if EVERYTHING else 2, phases=[Phase.generate])


def built(build, recipe, pairs, **options):
    records = numbered_records(recipe, pairs)
    if recipe == "embed":  # so that its two parts share nothing
        records = [r | {"positive": pair[1]} for r, pair in zip(records, pairs, strict=True)]
    counts_tokens = any(options.get(name) for name in ("min_tokens", "max_tokens", "token_budget"))
    model = RECORDS[recipe][0] or ("gpt2" if counts_tokens else None)
    seq_len = None if recipe == "text" else 512
    return build(recipe, records, model, keep_columns="n", seq_len=seq_len, **options)


def rows_by_record(made):
    found = {}
    for row in made.rows:
        found.setdefault(row["n"], []).append(json.dumps(row | NOT_TRAINED, sort_keys=True))
    return found


@pytest.mark.quick_one_in(3)
@pytest.mark.parametrize("recipe", RECORDS)
@FEW
@given(PAIRS, NEUTRAL_FLAGS)
def test_exact_copies_are_the_records_whose_rows_are_equal(build, recipe, pairs, flags):
    pairs = [*pairs, pairs[0], (document(50, 30), "Six")]
    rows = rows_by_record(built(build, recipe, pairs))
    made = built(build, recipe, pairs, dedup="exact", **flags)
    for record in drops(made):
        assert rows[line_of(record.origin)] == rows[line_of(record.because)]
    assert list(rows_by_record(made)) == sorted({pairs.index(pair) for pair in pairs})


@pytest.mark.parametrize("recipe", [r for r in WITH_TEXT if r not in WHOLE_TEXTS])
@FEW
@given(st.integers(0, 99), st.sampled_from([3, 40]), NEUTRAL_FLAGS)
def test_a_part_that_is_wholly_other_makes_no_near_copy(build, recipe, seed, words, flags):
    passage, answer = document(seed, 300), document(seed + 100, words)
    pairs = [
        (passage, answer),
        (passage, document(seed + 200, words)),
        (document(999, 300), answer),
    ]
    made = built(build, recipe, [*pairs, (edited(passage, 1), answer)], dedup="near", **flags)
    assert list(rows_by_record(made)) == [0, 1, 2]


@pytest.mark.parametrize("recipe", WITH_TEXT)
@FEW
@given(st.integers(0, 99), NEUTRAL_FLAGS)
def test_a_benchmark_item_is_found_in_any_part(build, tmp_path_factory, recipe, seed, flags):
    item, clean = document(seed, 30), document(999, 30)
    exam = write_jsonl(tmp_path_factory.mktemp("exam") / "exam.jsonl", [{"question": item}])
    pairs = [(f"{clean} {item}", "Six"), (clean, f"So: {item}"), (clean, "Six"), (clean, "Ten")]
    assert list(rows_by_record(built(build, recipe, pairs, decontaminate=exam, **flags))) == [2, 3]


@pytest.mark.quick_one_in(4)
@pytest.mark.parametrize("recipe", RECORDS)
@FEW
@given(PAIRS, st.sampled_from(["exact", "near"]), st.integers(2, 4), st.booleans(), SLICES)
def test_a_copy_names_a_record_that_only_sampling_can_remove(
    build, recipe, pairs, dedup, step, is_sampled, slice_mb
):
    pairs = [*pairs, *pairs, *((f"Other {n}", "Six") for n in range(20))]
    flags = {"where": f"n % {step} > 0", "slice_mb": slice_mb, "max_tokens": 240}
    made = built(build, recipe, pairs, dedup=dedup, sample=0.7 if is_sampled else None, **flags)
    reasons = {line_of(record.origin): record for record in drops(made)}
    assert sorted([*reasons, *rows_by_record(made)]) == list(range(len(pairs)))
    for record in reasons.values():
        if record.reason in ("duplicate", "near_duplicate"):
            original = reasons.get(line_of(record.because))
            assert original is None or original.reason == "sample"


@pytest.mark.quick_one_in(3)
@pytest.mark.parametrize("recipe", WITH_TEXT)
@FEW
@given(PAIRS, st.sampled_from(FORMATS), st.sampled_from(["exact", "near"]), SLICES)
def test_the_exported_documents_give_the_same_rows(
    build, tmp_path_factory, recipe, pairs, format_, dedup, slice_mb
):
    flags = {"dedup": dedup, "where": "n != 1", "slice_mb": slice_mb}
    direct = built(build, recipe, [*pairs, ("Last", "Seven"), ("Final", "Four")], **flags)
    folder = tmp_path_factory.mktemp("export")
    words = ["export", direct.path, "--format", format_, "--documents", "--to", folder]
    assert main(list(map(str, words))) == 0
    seq_len = None if recipe == "text" else 512
    again = build(recipe, folder, RECORDS[recipe][0], keep_columns="n", seq_len=seq_len)
    assert rows_by_record(again) == rows_by_record(direct)


@pytest.mark.quick_one_in(4)
@pytest.mark.parametrize("recipe", RECORDS)
@FEW
@given(PAIRS, st.sampled_from([None, 0.3]), st.sampled_from([None, "1k"]))
def test_the_result_does_not_depend_on_the_slices(build, recipe, pairs, fraction, budget):
    pairs = [*pairs, *((document(n, 30), "Six") for n in range(10, 30))]
    flags = {"dedup": "near", "validation_fraction": fraction, "token_budget": budget}
    whole, sliced = (built(build, recipe, pairs, slice_mb=mb, **flags) for mb in (64, 0.002))
    assert len(sliced.manifest.splits["train"].parts) > 1
    for split, info in whole.manifest.splits.items():
        assert sliced.manifest.splits[split].dropped == info.dropped
        if info.rows:
            assert stored(sliced.path, split)["n"] == stored(whole.path, split)["n"]
