"""Every recipe gives what release 0.1.0 gave: checksums, batches and loader states."""

import json

import pytest
from support import ROOT, recording

from prepkit.loading.stored import StoredSplit
from prepkit.store import older
from prepkit.store.manifest import read_manifest
from prepkit.store.paths import OutputDir

RECORD = json.loads((ROOT / "tests/released/record.json").read_bytes())


def without_qa_parts(record):
    """qa's parts have gained a column. Its .pt file, batches and table are as they were."""
    (name,) = (name for name in record if name.endswith("/qa"))
    qa = record[name]
    pt_files = {split: files[-1] for split, files in qa["files"].items()}
    return record | {name: qa | {"files": pt_files, "state": qa["state"] | {"data": None}}}


@pytest.mark.parametrize("model", list(recording.DATASETS))
def test_own_data(model, save_dir):
    assert without_qa_parts(recording.own_data(model, save_dir)) == without_qa_parts(RECORD[model])
    for output in map(OutputDir, save_dir.glob(f"{model}/*")):  # its manifests declare no columns
        manifest = read_manifest(output)
        schema = StoredSplit(output, "train", manifest.splits["train"]).schema
        assert older.columns_of(manifest, schema) == manifest.columns, output


def test_synthetic_tasks(save_dir):
    made = recording.synthetic_tasks(save_dir)
    assert recording.without_squad(made) == recording.without_squad(RECORD["synthetic"])
