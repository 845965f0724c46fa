"""A file as people save it gives what its clean form gives, or a message with the flag to add."""

import csv
import gzip
import io
import json
import re
import tempfile
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import auto_tokenizer, manifest, stored
from support.building import examples_of

import prepkit
from prepkit.job.options import DatasetOptions, Job
from prepkit.plan.dataset_steps import DatasetSteps
from prepkit.plan.inputs import PlanContext
from prepkit.plan.user_datasets import user_dataset
from prepkit.sources.formats import delimited
from prepkit.store.paths import SaveDir

TEXTS = ["Café, cheap; fine", 'He said "no"', "007", "NA", "null", "2024-01-02", "a\x85b\u2028c"]
LABELS = ["good", "bad", "bad", "good", "bad", "good", "good"]
ROWS = list(zip(TEXTS, LABELS, strict=True))
CLEAN = [([text], ["bad", "good"].index(label)) for text, label in ROWS]


def table(rows=ROWS, header=("text", "label"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header] * bool(header) + rows)
    return text.getvalue()


def records(make=lambda text, label: {"text": text, "label": label}):
    return [make(*row) for row in ROWS]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def save(folder, name, content):
    path = Path(folder, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def planned(folder, name, content, slice_bytes=1 << 20, **options):
    data = DatasetOptions(
        data=[str(save(folder, name, content))], **{"recipe": "classify"} | options
    )
    context = PlanContext(SaveDir.at(folder), None, slice_bytes)
    return user_dataset(data, context, DatasetSteps(Job(), context, []), download=False)


def examples(folder, *file, split="train", **options):
    """What the recipe makes of each record, short of tokenizing: None where it has no text."""
    made = planned(folder, *file, **options)
    return examples_of(made, split, SaveDir.at(folder).cuts)


def parquet(rows):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), sink)
    return sink.getvalue()


CSV, JSONL = table(), lines(records())
BARE_TSV = "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS)
NESTED = records(lambda text, label: {"Doc": {"body": [text]}, "meta": {"label": label}})
NESTED_NAMES = {"text_column": "doc.body.0", "label_column": "meta.label"}
SPACED = records(lambda text, label: {" Review Text": text, "LABEL": label})
DRIFT = [1, "two", [3], float("nan"), "\ud800", {"six": None}, 10**30]
FORMS = {
    "bom.csv": ("\ufeff" + CSV, {}),
    "crlf.csv": (table(lineterminator="\r\n"), {}),
    "cr.csv": (table(lineterminator="\r"), {}),
    "blank-lines.csv": ("\n,\n" + CSV.replace("\n", "\n\n  \n"), {}),
    "empty-rows.csv": (CSV.replace("\n", "\n,\n,,,\n"), {}),
    "no-final-newline.csv": (CSV.rstrip(), {}),
    "semicolons.csv": (table(delimiter=";"), {}),
    "tabs.csv": (table(delimiter="\t"), {}),
    "pipes.csv": (table(delimiter="|"), {}),
    "colons.csv": (table(delimiter=":"), {"delimiter": ":"}),
    "excel-hint.csv": ("sep=:\n" + table(delimiter=":"), {}),
    "quote-all.csv": (table(quoting=csv.QUOTE_ALL), {}),
    "spaces.csv": (table(quoting=csv.QUOTE_ALL).replace('","', '", "'), {}),
    "header-case.csv": (table(header=("Text ", " LABEL")), {}),
    "no-header.csv": (table(header=()), {"columns": ["text,label"]}),
    "no-header-trailing-comma.csv": (
        table(header=(), lineterminator=",\n"),
        {"columns": ["text,label"]},
    ),
    "title.csv": ('"Reviews, 2024\n\n' + table(delimiter=";"), {"skip_lines": 1}),
    "utf-16.csv": (table(delimiter="\t").encode("utf-16"), {"encoding": "UTF16"}),
    "UPPER.CSV.GZ": (gzip.compress(CSV.encode("gb18030")), {"encoding": "gb18030"}),
    "bare.tsv": (BARE_TSV, {}),
    "quoted.tsv": (table(delimiter="\t"), {}),
    "quote-all.tsv": (table(delimiter="\t", quoting=csv.QUOTE_ALL), {}),
    "table.txt": (BARE_TSV, {"input_format": "tsv"}),
    "windows.jsonl": ("\ufeff" + JSONL.replace("\n", "\r\n\r\n").rstrip(), {}),
    "joined.jsonl": (JSONL.replace("\n{", "\n\ufeff{"), {}),
    "utf-16.jsonl": (JSONL.encode("utf-16-be"), {"encoding": "utf-16-be"}),
    "array.jsonl": (json.dumps(records(), indent=2), {}),
    "utf-16.json": (json.dumps(records()).encode("utf-16"), {"encoding": "utf-16"}),
    "lines.json": (JSONL, {}),
    "lines.txt": (JSONL, {}),
    "array.dat": (json.dumps(records(), indent=2), {}),
    "drift.json": (json.dumps([r | {"x": x} for r, x in zip(records(), DRIFT, strict=True)]), {}),
    "late.jsonl": (JSONL[:-2] + ', "late": "\\udc00", "score": NaN}', {}),
    "nested.jsonl": (lines(NESTED), NESTED_NAMES),
    "nested.parquet": (parquet(NESTED), NESTED_NAMES),
    "spaced.jsonl": (lines(SPACED), {"text_column": "review_text"}),
    "spaced.parquet": (parquet(SPACED), {"text_column": "review text"}),
    "my [new] (2) данные.csv": (CSV, {}),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("slice_bytes", [16, 1 << 20])
def test_each_form_reads_as_the_clean_one(tmp_path, name, slice_bytes):
    content, options = FORMS[name]
    assert list(filter(None, examples(tmp_path, name, content, slice_bytes, **options))) == CLEAN


def test_the_forms_give_the_reference_tokens_and_count_what_is_empty(save_dir, tmp_path):
    names = ["empty-rows.csv", "title.csv", "utf-16.csv", "quoted.tsv", "nested.parquet"]
    datasets = [
        {"data": save(tmp_path, name, FORMS[name][0]), "name": name, **FORMS[name][1]}
        for name in names
    ]
    outputs = prepkit.prepare(datasets=datasets, recipe="classify", save_dir=save_dir, workers=1)
    expected = auto_tokenizer("bert")(TEXTS).input_ids
    for name in names:
        rows = stored(outputs[f"bert/{name}"])
        assert (rows["input_ids"], rows["labels"]) == (expected, [label for _, label in CLEAN])
    assert manifest(outputs["bert/empty-rows.csv"])["splits"]["train"]["dropped"] == {"empty": 8}


def labelled(*labels):
    return table([[f"text {n}", label] for n, label in enumerate(labels)], delimiter=";")


LM = {"recipe": "lm"}
QUESTIONS = [
    ("d.csv", "text\na\ncafé".encode("cp1252"), LM, r"line 3: byte 0xe9 .* --encoding"),
    ("d.txt", "a\ncafé".encode("cp1252"), LM, r"line 2: byte 0xe9 .* --encoding"),
    ("d.txt", "abc".encode("utf-16"), LM, "line 1: .* --encoding utf-16"),
    ("d.txt", "abc".encode("utf-16-le"), LM, "line 1: .* --encoding utf-16-le"),
    ("d.txt", "abc".encode("utf-16"), LM | {"encoding": "latin1"}, "line 1: .* --encoding utf-16"),
    ("d.txt", "\ufeffabc", LM | {"encoding": "latin1"}, "line 1: .* Leave --encoding out"),
    ("d.txt", b"a\nb\n\x81", LM | {"encoding": "cp1252"}, "line 3: it is not cp1252"),
    ("d.txt", "a\nb".encode("utf-16")[:-1], LM | {"encoding": "utf-16"}, "line 2: it is not utf"),
    ("d.txt", "one\rtwo\r", LM, "line 1: its lines end with CR alone"),
    ("d.jsonl", '{"text": "a"}\r{"text": "b"}\r', LM, "line 1: its lines end with CR alone"),
    ("d.conll", "Ann B-PER\rsails O\r", {"recipe": "ner"}, "line 1: its lines end with CR alone"),
    ("d.csv", "Reviews\n" + CSV, {}, "line 2: it has 2 fields.* --skip-lines"),
    ("d.csv", "Reviews,\n,\n" + CSV, {}, "line 1: this looks like a title.* --skip-lines 2.$"),
    ("d.csv", table(header=()), {}, "line 2: it has no column 'text'.* --columns"),
    ("d.csv", CSV, {"columns": ["text,label"]}, "line 1: this is a header.* --skip-lines 1"),
    ("d.csv", "a, b;1\n", {"columns": ["text,label"]}, "line 1: ',' or ';' .* --delimiter"),
    ("d.csv", CSV + CSV, {}, "line 9: it repeats the header"),
    ("d.csv", 'text\na\n"b" c\n', LM, "line 3: broken CSV .* --quoting none"),
    ("d.csv", "Text,TEXT\na,b\n", LM, "line 2: 'text' may mean 'Text' or 'TEXT'"),
    ("d.tsv", 'id\ttext\n1\ta\n2\t"Go."\n', LM, "line 3: .* --quoting csv .* --quoting none"),
    ("d.tsv", 'id\ttext\n1\t"if a:\n\tb"\n', LM, "line 2: .* --quoting csv"),
    ("d.tsv", 'text\n"a\nb"\n', LM, "line 2: .* --quoting csv"),
    ("d.tsv", 'id\ttext\n1\t"a ""b"""\n2\t5" nail\n', LM, "line 2: .* --quoting csv"),
    ("d.jsonl", '{"a": {"b": "c"}}', LM | {"text_column": "a.c"}, "line 1: .* Choices: a.b"),
    ("d.jsonl", '{"text": "a"}\n{"text": "\\ud83d"}', LM, "line 2: .* surrogate .* --skip-bad"),
    ("d.json", f'[{{"text": "a", "n": {"9" * 5000}}}]', LM, "line 1: its JSON cannot be read"),
    ("d.csv", labelled("1", "3,800"), {}, "line 3: .* 3.8 or 3800.* --labels decimal-comma"),
    ("d.csv", labelled("3,800"), {"labels": ["regression"]}, "line 2: .* 3.8 or 3800"),
    ("d.csv", labelled("2,5", "1.234"), {}, "line 3: .* 1234 or 1.234"),
    ("d.csv", labelled("0.5", "1.5", "n/a"), {}, "line 4: .* --skip-bad --labels regression"),
    ("d.csv", labelled("0", "NA", "1"), {}, "line 3: .* --labels 0,1, or .* --labels 0,1,NA"),
    ("d.csv", labelled("ham", "Ham", "ham"), {}, "line 3: .* slip for 'ham'.* --labels Ham,ham"),
]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"), QUESTIONS, ids=lambda value: str(value)[:24]
)
def test_a_doubt_names_the_line_and_the_flag(tmp_path, name, content, options, message):
    with pytest.raises(prepkit.InputError, match=f"{name}, {message}"):
        examples(tmp_path, name, content, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoding": "ansi-ish"}, "Unknown --encoding"),
        ({"encoding": "hex"}, "Unknown --encoding"),
        ({"delimiter": "::"}, "--delimiter takes one"),
        ({"columns": "a,a"}, "names 'a' twice"),
        ({"skip_lines": 1}, "Add --input-format"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(tmp_path, options, message):
    with pytest.raises(prepkit.InputError, match=message):
        prepkit.source(save(tmp_path, "d.txt", "a"), **options)


@pytest.mark.parametrize(
    ("texts", "options"),
    [
        (['"Go," he said', '"Go."'], {}),
        (['a 5" nail', '"Go."'], {}),
        (['"Go."'], {"quoting": "none"}),
    ],
)
def test_stray_quotes_in_a_tsv_are_text(tmp_path, texts, options):
    content = "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts)
    assert examples(tmp_path, "d.tsv", content, **LM, **options) == texts


@pytest.mark.parametrize("content", ["", "text,label\n", "text,label\n,good\n"])
def test_a_table_with_no_text_says_so(tmp_path, content):
    with pytest.raises(prepkit.InputError, match=r"d.csv: the data has no record with text in"):
        examples(tmp_path, "d.csv", content)


def test_stray_quotes_that_pair_up_do_not_merge_rows(tmp_path, caplog):
    content = 'id\ttext\n1\t"The pie\n2\tdoes not fit."\n'
    assert examples(tmp_path, "d.tsv", content, **LM) == ['"The pie', 'does not fit."']
    assert caplog.text.count("line 2: quotes pair up across whole rows") == 1


def test_quoting_may_start_anywhere_in_a_tsv(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "_LOOKAHEAD_CHARS", 20)
    texts = ["plain"] * 50 + ['a "b"', "one\n" * 20]
    content = table([[1, text] for text in texts], ("id", "text"), delimiter="\t")
    assert examples(tmp_path, "d.tsv", content, **LM) == texts


@settings(max_examples=60)
@given(
    texts=st.lists(st.text('a ,;\t"\né\x85', max_size=8).map("{}x".format), min_size=1, max_size=6),
    name=st.sampled_from(["d.csv", "d.tsv"]),
    delimiter=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "latin1"]),
    slice_bytes=st.integers(8, 200),
)
def test_what_the_csv_module_writes_is_never_misread(texts, name, delimiter, encoding, slice_bytes):
    content = table([[1, text, 2] for text in texts], ("id", "text", "n"), delimiter=delimiter)
    file = (name, content.encode(encoding), slice_bytes)
    with tempfile.TemporaryDirectory() as folder:
        try:
            found = examples(folder, *file, **LM, encoding=encoding)
        except prepkit.InputError as error:
            assert "--quoting csv" in str(error)
            found = examples(folder, *file, **LM, encoding=encoding, quoting="csv")
    assert found == texts


@pytest.mark.parametrize("document", ["line", "paragraph"])
@pytest.mark.parametrize("slice_bytes", [3, 1 << 20])
def test_text_in_another_encoding_does_not_depend_on_slicing(tmp_path, document, slice_bytes):
    texts = ["\u0a0a\u010a one", "two\u2028\x85 🙂", "three"]  # with bytes that are LF in UTF-8
    content = "\r\n\r\n".join(texts).encode("utf-16")
    options = LM | {"encoding": "utf-16", "document": document}
    assert list(filter(None, examples(tmp_path, "d.txt", content, slice_bytes, **options))) == texts


@pytest.mark.parametrize(
    ("written", "labels", "expected"),
    [
        (["4,5", "3,800", "2", "1.234,5", "-0,25"], None, [4.5, 3.8, 2, 1234.5, -0.25]),
        (["1,234.5", "2,000", "0.5"], None, [1234.5, 2000, 0.5]),
        (["0.5", "2,5"], None, [0.5, 2.5]),
        (["4,5", "2"], ["regression"], [4.5, 2]),
        (["3,800", "1.000"], ["decimal-comma"], [3.8, 1000]),
        (["3,800", "1.000"], ["decimal-point"], [3800, 1]),
        (["10", "2.0", " 2 "], None, [10, 2, 2]),
        (["1_2", "1_1"], None, [1, 0]),
        (["caf\xe9", "cafe\u0301", "tea"], None, [0, 0, 1]),
        (["ham", "Ham"], ["Ham,ham"], [1, 0]),
    ],
)
def test_labels_as_people_write_them(tmp_path, written, labels, expected):
    found = examples(tmp_path, "d.csv", labelled(*written), labels=labels)
    assert [label for _, label in found] == expected


def test_a_pair_is_dropped_only_if_a_side_is_null_or_both_are_blank(tmp_path):
    pairs = [("a", "b"), ("a", ""), ("a", None), ("", " ")]
    content = lines({"Q 1": a, "q": {"two": b}, "label": "x"} for a, b in pairs)
    found = examples(tmp_path, "d.jsonl", content, text_column="q 1,q.two")
    assert found == [(["a", "b"], 0), (["a", ""], 0), None, None]


def test_class_names_are_found_under_a_loose_name(tmp_path):
    from datasets import ClassLabel, Dataset

    rows = Dataset.from_dict({"Text": ["a", "b"], "Label": [1, 0]})
    rows.cast_column("Label", ClassLabel(names=["stale", "fresh"])).to_parquet(sink := io.BytesIO())
    assert planned(tmp_path, "d.parquet", sink.getvalue()).recipe.labels == ("stale", "fresh")


def test_the_held_out_records_do_not_depend_on_the_name_of_their_column(build, tmp_path):
    def held_out(name, content, **options):
        made = build(
            "text", save(tmp_path, name, content), None, validation_fraction=0.5, **options
        )
        return stored(made.path, "validation")["text"]

    held = held_out("a.jsonl", JSONL)
    assert 0 < len(held) < len(TEXTS)
    assert held_out("b.csv", table(header=("TEXT", "label"))) == held
    assert held_out("c.pq", parquet(NESTED), text_column="doc.body.0") == held


def test_a_glob_may_start_in_a_folder_with_brackets(tmp_path):
    save(tmp_path, "set [1]/a.CSV", CSV)
    assert [row["text"] for row in prepkit.source(tmp_path / "set [1]" / "*.CSV")] == TEXTS


def test_only_a_changed_reading_changes_what_names_a_part(tmp_path):
    def additions(*file, **options):
        made = planned(tmp_path, *file, **options)
        file = msgspec.to_builtins(made.splits["train"][0].slice.pieces[0].file.identity())
        return set(file) - {"path", "size", "stamp", "format"}

    assert additions("d.csv", CSV, encoding="UTF8", skip_lines=0) == set()
    assert additions("d.tsv", BARE_TSV) == set()
    assert additions("d.jsonl", JSONL, delimiter=";") == set()
    assert additions("d.csv", CSV, encoding="latin1", quoting="csv") == {"encoding", "quoting"}


_PIECES = [b"text", b"label", b"sep=", b'{"text":', b"\xff\xfe", b"\xef\xbb\xbf", b"\\ud800", b"1"]
_PIECES += [bytes([mark]) for mark in b'\n\r\t,;"[]{}. \0']
NOISE = st.lists(st.sampled_from(_PIECES) | st.binary(max_size=3), max_size=25).map(b"".join)


@pytest.mark.parametrize(
    "name", ["d.csv", "d.tsv", "d.json", "d.txt", "d.parquet", "d.arrow", "d.csv.gz"]
)
@settings(max_examples=40)
@given(
    start=st.sampled_from([b"", b"text,label\n", b"text\tlabel\n", b'[{"text":"a","label":1},']),
    noise=NOISE,
    options=st.sampled_from([{}, LM, {"encoding": "utf-16"}, {"encoding": "shift_jis"}]),
    slice_bytes=st.sampled_from([7, 1 << 20]),
)
def test_arbitrary_bytes_give_examples_or_a_message(name, start, noise, options, slice_bytes):
    with tempfile.TemporaryDirectory() as folder:
        try:
            examples(folder, name, start + noise, slice_bytes, **options)
        except prepkit.InputError as error:
            assert re.search(f"{name}|--label", str(error))
