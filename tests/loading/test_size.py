"""What a very large output needs, tried on a small one by lowering the thresholds."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import prose

import prepkit
from prepkit.loading import opening, packed_rows, packing, stored
from prepkit.store import index


@pytest.fixture(scope="module")
def many(build):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(index, "MANY_PARTS", 50)
        return build("lm", prose(300), "gpt2", slice_mb=0.0005).path


def tokens(rows):
    return [batch["input_ids"].tolist() for batch in prepkit.loader(rows, 4)]


def test_opening_reads_no_list_of_parts_and_mappings_are_bounded(many, monkeypatch):
    expected = tokens(prepkit.load(many, numpy=True))
    monkeypatch.setattr(index, "MANY_PARTS", 50)
    monkeypatch.setattr(index, "read_manifest", None)
    monkeypatch.setattr(stored, "MAX_MAPPED", 5)
    rows = prepkit.load(many, numpy=True)
    assert tokens(rows) == expected
    assert 0 < Path("/proc/self/maps").read_text().count(str(many)) <= 5 + 8


def test_a_damaged_part_is_named_when_it_is_first_read(many, tmp_path):
    copy = shutil.copytree(many, tmp_path / "copy")
    parts = sorted(copy.glob("train/*/data.arrow"))
    assert len(parts) > opening._MAX_PARTS_CHECKED_AT_OPENING
    parts[7].write_bytes(parts[7].read_bytes()[:-8])
    rows = prepkit.load(copy, numpy=True)
    with pytest.raises(prepkit.InputError, match=parts[7].parent.name):
        tokens(rows)


@pytest.mark.parametrize("pack", packing.PACKERS)
@pytest.mark.parametrize("is_writable", [True, False])
def test_a_stored_packing_is_the_one_made_in_memory(many, tmp_path, monkeypatch, pack, is_writable):
    copy = shutil.copytree(many, tmp_path / "copy", ignore=shutil.ignore_patterns(".index"))
    expected = tokens(prepkit.load(copy, seq_len=40, pack=pack, numpy=True))
    monkeypatch.setattr(packed_rows, "STORED_FROM", 1)
    monkeypatch.setattr(packed_rows, "_PIECES_IN_MEMORY", 64)
    monkeypatch.setenv("PREPKIT_CACHE", str(tmp_path / "cache"))
    if not is_writable:  # also for root
        (copy / ".index").touch()
    assert tokens(prepkit.load(copy, seq_len=40, pack=pack, numpy=True)) == expected
    (path,) = tmp_path.rglob("packing-*.npy")
    assert path.is_relative_to(copy) == is_writable
    monkeypatch.setitem(packing.PACKERS, pack, None)
    rows = prepkit.load(copy, seq_len=40, pack=pack, numpy=True)
    assert tokens(pickle.loads(pickle.dumps(rows))) == expected


def test_packed_rows_become_a_dataset_that_is_mapped(many):
    import pyarrow as pa

    rows, before = prepkit.load(many, seq_len=64, pack="best_fit"), pa.total_allocated_bytes()
    table = rows.to_hf().data.table
    assert not table["input_ids"].chunk(0).values.buffers()[1].is_mutable
    assert pa.total_allocated_bytes() - before < table.nbytes / 2
    assert np.array_equal(
        table["input_ids"][0].as_py(), rows[0]["input_ids"][: len(table["input_ids"][0])]
    )
