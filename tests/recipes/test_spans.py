"""ner on annotation tools' exports, and on offsets that count in other ways than Python does."""

import csv
import json
import re

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT

from prepkit.recipes.span_offsets import AnnotatedText, infer_scheme
from prepkit.recipes.spans import EntitySpan

INPUTS = ROOT / "tests/inputs"
TEXT = "Ana Lee left Oslo"
SPANS = [(0, 7, "PER"), (13, 17, "LOC")]
TAGS = ["B-PER", "I-PER", "O", "B-LOC"]


def tags_of(output):
    names = output.manifest.label_names
    return [[names[tag] for tag in row if tag >= 0] for row in output.columns["labels"]]


def objects(*keys):
    return [dict(zip(keys, span, strict=True)) for span in SPANS]


def test_a_span_that_starts_inside_a_word_still_opens_with_b(build):
    output = build("ner", INPUTS / "span_inside_a_word.jsonl", "bert")
    assert tags_of(output) == [
        ["O", "O", "O", "B-ITEM", "I-ITEM", "I-ITEM", "O"],
        ["O", "B-ITEM", "I-ITEM", "O", "O"],
    ]
    assert re.search("1 span.* inside a word", output.warnings)


def test_an_entity_whose_first_word_has_no_token_opens_with_b(build):
    output = build("ner", [{"text": "see \u200bAna Lee", "spans": [[4, 12, "PER"]]}], "bert")
    assert tags_of(output) == [["O", "B-PER", "I-PER"]]


def test_offsets_in_utf16_units(build):
    (tags,) = tags_of(build("ner", INPUTS / "spans_in_utf16.jsonl", "bert"))
    assert tags == [*"OOOO", "B-PER", *"OOO", "B-LOC", *"OOOO"]


def test_an_accepted_record_without_spans_has_no_entity(build):
    output = build("ner", INPUTS / "prodigy_without_spans.jsonl", "bert")
    assert (tags_of(output), output.warnings) == ([["O", "B-DRUG", "O"], ["O", "O", "O"]], "")


def test_offsets_as_a_pair(build):
    output = build("ner", INPUTS / "spans_as_pairs.json", "bert")
    assert tags_of(output) == [["B-PER", "O", "O", "B-LOC"], ["O", "O"]]


def label_studio_task(*annotations):
    def results(spans):
        values = [{"start": s, "end": e, "text": TEXT[s:e], "labels": [n]} for s, e, n in spans]
        entities = [{"from_name": "label", "type": "labels", "value": value} for value in values]
        return [*entities, {"from_id": "a", "to_id": "b", "type": "relation"}]

    return {
        "data": {"text": TEXT},
        "annotations": [
            {"result": results(spans or []), "was_cancelled": spans is None}
            for spans in annotations
        ],
    }


EXPORTS = {
    "doccano": {"id": 1, "text": TEXT, "label": SPANS, "Comments": []},
    "doccano with data": {"data": TEXT, "label": SPANS},
    "doccano with relations": {
        "text": TEXT,
        "entities": objects("start_offset", "end_offset", "label"),
        "relations": [],
    },
    "label studio": label_studio_task(None, SPANS, SPANS[::-1]),
    "spacy's document": {
        "text": TEXT,
        "ents": objects("start", "end", "label"),
        "spans": {"sc": []},
        "tokens": [{"id": 0, "start": 0, "end": 3}],
    },
    "spacy's training data": {"text": TEXT, "gold": {"entities": SPANS}},
    "beside topics": {"text": TEXT, "tags": ["travel"], "found": objects("begin", "end", "type")},
    "tags beside a class": {"text": TEXT, "label": "travel", "slots": " ".join(TAGS)},
}


@pytest.mark.parametrize("tool", EXPORTS)
def test_each_tools_export_needs_no_flag(build, tool):
    assert tags_of(build("ner", [EXPORTS[tool]], "bert")) == [TAGS]


def test_label_studios_table_as_windows_saves_it(build, tmp_path):
    spans = [{"start": 3, "end": 6, "text": "Ana", "labels": ["PER"], "hidden": False}]
    with (tmp_path / "d.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = [["annotation_id", "text", "label"], [1, "Hi\r\nAna", json.dumps(spans)]]
        csv.writer(file).writerows([*rows, [2, "It rains", ""]])
    assert tags_of(build("ner", tmp_path / "d.csv", "bert")) == [["O", "B-PER"], ["O", "O"]]


def test_rejected_and_skipped_records_are_dropped_and_exported_no_more(build, cli, tmp_path):
    answers = ("reject", "accept", "ignore")
    records = [{"text": TEXT, "spans": SPANS, "answer": answer} for answer in answers]
    output = build("ner", [*records, {"text": "It rains", "answer": "accept"}], "bert")
    assert tags_of(output) == [TAGS, ["O", "O"]]
    assert output.manifest.splits["train"].dropped == {"rejected in annotation": 2}
    assert cli("export", output.path, "--format", "jsonl", "--to", tmp_path / "o").returncode == 0
    assert build("ner", tmp_path / "o", "bert").columns == output.columns
    tasks = [label_studio_task(None), label_studio_task([]), label_studio_task()]
    assert tags_of(build("ner", [*tasks, label_studio_task(SPANS)], "bert")) == [
        [*"OOOO"],
        [],
        TAGS,
    ]


def test_annotators_who_disagree(build):
    tasks = [label_studio_task(SPANS, SPANS[:1])]
    assert "--label-column annotations.0.result" in build.refusal("ner", tasks, "bert")
    assert tags_of(build("ner", tasks, "bert", label_column="annotations.0.result")) == [TAGS]


LENGTHS = {
    "characters": len,
    "utf-16": lambda text: len(text.encode("utf-16-le")) // 2,
    "bytes": lambda text: len(text.encode()),
    "lf": lambda text: len(text.replace("\r\n", "\n")),
}


@settings(max_examples=60)
@given(
    unit=st.sampled_from(list(LENGTHS)),
    first=st.integers(0, 1),
    is_inclusive=st.booleans(),
    is_quoted=st.booleans(),
    leads=st.lists(
        st.lists(st.sampled_from(["🎉", "café", "so\r\n", "we"]), max_size=5), max_size=4
    ),
)
def test_every_way_of_counting_is_found(unit, first, is_inclusive, is_quoted, leads):
    def annotated(lead):
        before = "".join(f"{word} " for word in lead)
        start, end = (LENGTHS[unit](text) + first for text in (before, f"{before}Zoë Lindqvist"))
        span = EntitySpan(start, end - is_inclusive, "PER", "Zoë Lindqvist" * is_quoted)
        return AnnotatedText(f"{before}Zoë Lindqvist sails tomorrow", [span])

    sample = list(map(annotated, [["🎉", "we"], ["so\r\n", "café"], *leads]))
    scheme = infer_scheme(sample, "spans")
    for text in sample:
        (span,) = text.located(scheme)
        assert text.text[span.start : span.end] == "Zoë Lindqvist"


def test_the_unit_may_first_show_after_the_sample():
    scheme = infer_scheme([AnnotatedText(TEXT, [EntitySpan(*span) for span in SPANS])], "spans")
    (span,) = AnnotatedText("🎉 Ana sails", [EntitySpan(3, 6, "PER")]).located(scheme)
    assert (span.start, span.end) == (2, 5)


def test_one_bad_span_does_not_shift_the_others(build):
    records = [{"text": "我在北京工作", "spans": [[2, end, "LOC"]]} for end in (4, 4, 4, 4, 4, 2)]
    assert "--offsets" in build.refusal("ner", records, "bert")
    assert tags_of(build("ner", records, "bert", skip_bad=True))[0][2:5] == ["B-LOC", "I-LOC", "O"]
    stated = build("ner", records, "bert", offsets="inclusive")
    assert tags_of(stated)[0][2:5] == ["B-LOC", "I-LOC", "I-LOC"]


def test_offsets_that_fit_in_no_way_stop_the_run(build):
    span = {"start": 4, "end": 7, "text": "Oslo", "label": "LOC"}
    message = build.refusal("ner", [{"text": TEXT, "spans": [span]}], "bert")
    assert "its text is 'Oslo', but 'Lee' is at those offsets" in message
    by_words = [{"text": "Yesterday we saw Ana Lee", "spans": [[3, 5, "PER"]]}] * 5
    assert "may count words" in build.refusal("ner", by_words, "bert")
    assert len(build("ner", by_words, "bert", offsets="characters").rows) == 5
    message = build.refusal("ner", [{"text": TEXT, "spans": [{"at": 0, "kind": "PER"}]}], "bert")
    assert "start, end and one label. Convert it with --map" in message
    assert "--skip-bad" not in message


def test_lists_as_datasets_writes_them_to_csv(build, tmp_path):
    columns = {"tokens": [["Ana", "O'Lee", "left", "Oslo"]], "tags": [TAGS]}
    datasets.Dataset.from_dict(columns).to_csv(tmp_path / "d.csv")
    assert tags_of(build("ner", tmp_path / "d.csv", "bert")) == [TAGS]


def test_columns_that_are_not_what_they_are_taken_for(build):
    swapped = [{"tokens": TAGS, "tags": TEXT.split()}]
    assert "it holds tags" in build.refusal("ner", swapped, "bert")
    two = [{"tokens": TEXT.split(), "coarse": TAGS, "fine": TAGS}]
    assert "coarse and fine" in build.refusal("ner", two, "bert")
    rows = [{"words": word, "tags": tag} for word, tag in zip(TEXT.split(), TAGS, strict=True)]
    assert "Each record has one word" in build.refusal("ner", rows * 3, "bert")


def test_a_lone_records_bad_spans_are_not_taken_for_the_records(build):
    spans = [{"start": None, "end": 3, "text": "Ana", "label": "PER"}]
    assert build.refusal("ner", [{"text": TEXT, "spans": spans}], "bert")
