"""Plans of many parts, files of awkward sizes, and small files that hold a great deal."""

import gzip
import json
import shutil
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import gpt2_documents, manifest, output_bytes, prose, stored, write_jsonl
from support.formats import write

import prepkit
from prepkit.plan import bundles
from prepkit.sources import slicing
from prepkit.sources.formats import lines
from prepkit.sources.formats.tables import parquet_batches
from prepkit.sources.records import Piece
from prepkit.sources.storage.files import pin_local

SMALL = ("--slice-mb", 0.002)


@pytest.fixture
def bundled(monkeypatch):
    monkeypatch.setattr(bundles, "MAX_BUNDLES", 5)


@pytest.fixture
def corpus(tmp_path):
    (folder := tmp_path / "corpus").mkdir()
    for name, count in {"a.jsonl": 300, "b.jsonl.gz": 3000, "c.jsonl.gz": 400}.items():
        write(folder, name, prose(count))
    return folder


@pytest.mark.slow
def test_a_plan_in_bundles_gives_the_same_output(lm, cli, corpus, corpus_output, save_dir, request):
    lm(corpus, *SMALL)
    expected, parts = (
        output_bytes(corpus_output),
        len(manifest(corpus_output)["splits"]["train"]["parts"]),
    )
    shutil.rmtree(corpus_output)
    request.getfixturevalue("bundled")
    lm(corpus, *SMALL)
    assert output_bytes(corpus_output) == expected
    assert b"a.jsonl" not in (save_dir / ".prepkit/runs/run-2/plan.json").read_bytes()
    assert not list(save_dir.glob(".prepkit/cuts/*"))
    (status,) = json.loads(cli("status", "--json", "--save-dir", save_dir).stdout)["outputs"]
    assert (status["parts"], status["parts_done"]) == (parts, parts)
    shutil.rmtree(min(corpus_output.glob("train/*/")))
    assert f"1 of {parts} parts to build" in lm(corpus, *SMALL).stdout
    assert output_bytes(corpus_output) == expected


@pytest.mark.slow
@pytest.mark.slurm
def test_bundles_are_shared_among_an_arrays_elements(bundled, corpus, save_dir):
    options = {"recipe": "lm", "models": "gpt2", "slice_mb": 0.002, "save_dir": save_dir}
    run = prepkit.submit(data=corpus, max_jobs=3, cpus=1, **options)
    run.wait()
    assert {"name": "tokenize", "items": 5, "done": 5} in run.status()["stages"]
    assert stored(save_dir / "gpt2/corpus")["input_ids"] == gpt2_documents(
        prose(300) + prose(3000) + prose(400)
    )


def test_files_of_a_middling_size_share_parts(build, tmp_path):
    paths = [write_jsonl(tmp_path / f"{n}.jsonl", prose(40, 1000 + 40 * n)) for n in range(115)]
    slice_bytes = 12 * paths[0].stat().st_size
    slices = slicing.slice_files(list(map(pin_local, paths)), "line", slice_bytes)
    sizes = [sum(piece.file.size for piece in own.slice.pieces) / slice_bytes for own in slices]
    assert 0.5 <= min(sizes[:-1]) <= max(sizes) < 1.7
    made = build("lm", tmp_path, "gpt2", slice_mb=slice_bytes / 2**20)
    assert (made.built, len(made.rows)) == (len(slices), 40 * 115)


@pytest.mark.parametrize("slices", [5, 20])
def test_a_giant_row_group_is_divided(build, tmp_path, slices):
    texts, path = prose(6000), tmp_path / "d.parquet"
    pq.write_table(pa.table({"text": texts, "day": [date(1900, 1, 1)] * 6000}), path)
    size = pq.read_metadata(path).row_group(0).total_byte_size
    built = build("lm", path, "gpt2", slice_mb=size / slices / 2**20)
    assert built.built >= slices and built.columns["input_ids"] == gpt2_documents(texts)
    rows = prepkit.load(built.path, pack="greedy", numpy=True)
    assert rows.origins(len(rows) - 1)[-1]["origin"] == f"{path}, row 6000"


@pytest.mark.parametrize("nested", [False, True])
def test_a_dictionary_that_expands_is_read_in_small_batches(tmp_path, nested):
    column = pa.DictionaryArray.from_arrays([0] * 500 + [1] * 500, ["fog", "fog " * (1 << 20)])
    column = pa.StructArray.from_arrays([column], ["body"]) if nested else column
    path = tmp_path / "d.parquet"
    pq.write_table(pa.table({"text": column}), path, compression="zstd", store_schema=False)
    batches = parquet_batches(Piece(pin_local(path), (480, 540)), None)
    assert max(batch.get_total_buffer_size() for _, batch in batches) < 64 << 20


@pytest.mark.parametrize("name", ["d.txt.gz", "d.jsonl.gz"])
def test_a_flood_of_blank_lines_is_refused(build, tmp_path, monkeypatch, name):
    monkeypatch.setattr(lines, "MAX_BLANK_LINES", 1000)
    (tmp_path / name).write_bytes(gzip.compress(b'{"text": "fog"}\n' + b"\n" * 10**6))
    assert "line 2: over 1,000 blank lines" in build.refusal("lm", tmp_path / name, "gpt2")
