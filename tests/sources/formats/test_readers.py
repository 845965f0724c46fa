"""Every format gives the same records, and slicing never loses or repeats one."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import gpt2_documents, manifest, prose, stored, write_jsonl
from support.formats import write

import prepkit
from prepkit.sources.fields.parsing import fields_of
from prepkit.sources.formats import json_document
from prepkit.sources.read import SliceReader
from prepkit.sources.records import MAX_RECORD_BYTES, File
from prepkit.sources.slicing import slice_files
from prepkit.sources.storage import streams
from prepkit.sources.storage.files import pin_local


def read_sliced(path, slice_bytes, document="line"):
    slices = slice_files([pin_local(path)], document, slice_bytes)
    readers = (SliceReader(slice_, None, path.parent / "cuts") for slice_, _ in slices)
    return [fields_of(record)["text"] for reader in readers for record in reader]


NAMES = [
    f"d.{kind}" for kind in ("jsonl", "json", "txt", "csv", "tsv", "parquet", "arrow", "feather")
]
NAMES += ["d.jsonl.gz", "d.jsonl.zst", "d.json.bz2", "d.txt.xz", "D.CSV.GZ"]
LINES = st.text('ab "\\,é灯\x85\u2028', max_size=30).map("x{}".format)


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=25)
@given(texts=st.lists(LINES, min_size=1, max_size=30), slice_bytes=st.integers(8, 400))
def test_slicing_never_loses_or_repeats_a_record(name, texts, slice_bytes):
    with tempfile.TemporaryDirectory() as folder:
        assert read_sliced(write(Path(folder), name, texts), slice_bytes) == texts


@given(
    paragraphs=st.lists(st.lists(LINES, min_size=1, max_size=4).map("\n".join), min_size=1),
    gap=st.sampled_from(["\n\n", "\n \n", "\n\n\n\n"]),
    crlf=st.booleans(),
    slice_bytes=st.integers(1, 200),
)
def test_a_paragraph_is_never_split(paragraphs, gap, crlf, slice_bytes):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "d.txt")
        path.write_text(gap.join(paragraphs), "utf-8-sig", newline="\r\n" if crlf else "\n")
        assert read_sliced(path, slice_bytes, "paragraph") == paragraphs


@given(texts=st.lists(st.text(), max_size=6), block=st.integers(1, 40))
def test_a_json_array_is_read_across_any_block_boundary(texts, block):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_document, "_BLOCK_CHARS", block)
        assert read_sliced(write(Path(folder), "d.json", texts), 1 << 20) == texts


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=20)
@given(at=st.integers(0, 2000), noise=st.binary(max_size=8))
def test_damaged_bytes_give_records_or_one_message(name, at, noise):
    with tempfile.TemporaryDirectory() as folder:
        path = write(Path(folder), name, prose(4))
        data = path.read_bytes()
        path.write_bytes(data[: at % len(data)] + noise + data[at % len(data) + 4 :])
        try:
            assert all(isinstance(record, dict) for record in prepkit.source(path))
        except prepkit.InputError as error:
            assert name in str(error)


def test_every_format_gives_the_same_tokens(save_dir, tmp_path):
    texts = [*prose(600), "007", "NA", "null", "2024-01-02", 'a stray " quote']
    datasets = [{"data": write(tmp_path, name, texts), "name": name} for name in NAMES]
    outputs = prepkit.prepare(
        datasets=datasets, recipe="lm", models="gpt2", slice_mb=0.005, save_dir=save_dir
    )
    expected = gpt2_documents(texts)
    for name, output in outputs.items():
        assert stored(output)["input_ids"] == expected, name
    assert len(manifest(outputs["gpt2/d.jsonl.gz"])["splits"]["train"]["parts"]) > 2
    assert list((save_dir / ".prepkit/cuts").iterdir()) == []


@pytest.mark.parametrize(
    "name",
    ["d.jsonl.gz", "d.jsonl.zst", "d.jsonl.bz2", "d.txt.xz", "d.json", "d.parquet", "d.arrow"],
)
@pytest.mark.parametrize("missing", [8, 300])
def test_a_truncated_file_is_an_error_and_never_a_shorter_dataset(tmp_path, name, missing):
    path = write(tmp_path, name, prose(500))
    path.write_bytes(path.read_bytes()[:-missing])
    with pytest.raises(prepkit.InputError, match=f"{name}.*(truncated|damaged|cut short)"):
        list(prepkit.source(path))


def test_a_truncated_archive_fails_its_output_in_the_job(lm, corpus_output, tmp_path):
    path = write(tmp_path, "d.jsonl.gz", prose(9000))
    path.write_bytes(path.read_bytes()[:-20])
    assert "truncated" in lm(path, "--slice-mb", 0.01, "--skip-bad", expect=2).stderr
    assert not (corpus_output / "manifest.json").exists()


@pytest.mark.parametrize("name", ["d.jsonl.gz", "d.json", "d.txt", "d.csv"])
def test_a_record_past_the_limit_is_refused(tmp_path, name):
    path = write(tmp_path, name, ["short", "a" * (MAX_RECORD_BYTES + 100)])
    with pytest.raises(
        prepkit.InputError, match=r"line \d+: the record is over the limit of 32 MiB"
    ):
        list(prepkit.source(path))


def test_a_decompression_bomb_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "EXPANSION_FLOOR", 1 << 20)
    with pytest.raises(prepkit.InputError, match="expands past the limit"):
        list(prepkit.source(write(tmp_path, "d.txt.bz2", ["a" * 1000] * 5000)))


def test_folders_globs_and_odd_names(tmp_path, caplog):
    folder = tmp_path / "my [data] ü"
    for number in (10, 2, 1):
        write_jsonl(folder / f"lang=en/part-{number}.jsonl", [str(number)])
    for junk in ("README.txt", ".hidden.jsonl", "notes.md", ".git/x.json"):
        write_jsonl(folder / junk, ["junk"])
    for pattern in (folder, tmp_path / "**" / "*.jsonl", tmp_path / "my*"):
        assert [record["text"] for record in prepkit.source(pattern)] == ["1", "2", "10"]
    assert "Left out 2 files that are not data" in caplog.text
    source = prepkit.source(folder, document="file")
    assert list(source.open_shard(source.shard_names[1])) == [{"text": "2"}]


def test_a_name_that_is_not_utf8_is_named(tmp_path):
    (tmp_path / "caf\udce9.txt").write_text("a")
    with pytest.raises(prepkit.InputError, match="is not UTF-8"):
        prepkit.source(tmp_path)


def test_a_file_can_be_one_document(tmp_path):
    (tmp_path / "book.txt").write_bytes(b"One.\r\n\r\nTwo.\r\n")
    assert list(prepkit.source(tmp_path, document="file")) == [{"text": "One.\n\nTwo."}]


def test_many_tiny_files_make_few_parts_and_a_new_one_changes_few():
    files = [File(f"/corpus/{n:07d}.txt", 2000, "0", "text") for n in range(100_000)]
    before = {slice_ for slice_, _ in slice_files(files[:500] + files[501:], "file", 32 << 20)}
    after = [slice_ for slice_, _ in slice_files(files, "file", 32 << 20)]
    assert len(after) < len(files) / 500
    assert [piece.file for slice_ in after for piece in slice_.pieces] == files
    assert len(set(after) - before) <= 2


def test_datasets_objects_and_folders(save_dir, tmp_path):
    from datasets import ClassLabel, Dataset, DatasetDict

    rows = Dataset.from_dict({"text": prose(30), "label": [n % 2 for n in range(30)]})
    rows = rows.cast_column("label", ClassLabel(names=["stale", "fresh"])).shuffle(0)
    splits = DatasetDict(train=rows.select(range(20)), test=rows.select(range(20, 30)))
    splits.save_to_disk(tmp_path / "saved")
    options = {"recipe": "classify", "save_dir": save_dir}
    datasets = [{"data": splits, "name": "object"}, {"data": tmp_path / "saved"}]
    for output in prepkit.prepare(datasets=datasets, **options).values():
        assert manifest(output)["label_names"] == ["stale", "fresh"]
        assert stored(output, "test")["labels"] == list(splits["test"]["label"])
    created = manifest(save_dir / "bert/object")
    prepkit.prepare(data=splits, name="object", **options)
    assert manifest(save_dir / "bert/object") == created
    assert list(prepkit.source(splits, "test", save_dir=save_dir)) == splits["test"].to_list()
