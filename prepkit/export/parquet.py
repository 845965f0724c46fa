"""A split's stored rows as one Parquet file, which says what made its ids."""

import json
from pathlib import Path

import msgspec
import pyarrow.parquet as pq

from prepkit.loading.views import View
from prepkit.store.commit import new_file
from prepkit.store.reports import EXPORT_KEY, ExportNote
from prepkit.store.switch import features


def write(view: View, target: Path) -> None:
    manifest = view.manifest
    schema = view.stored.schema
    note = ExportNote(manifest.tokenizer, manifest.layout, manifest.seq_len, manifest.synthetic)
    for_datasets = {
        "info": {"features": features(schema, view.stored_columns, manifest.label_names)}
    }
    metadata = {EXPORT_KEY: msgspec.json.encode(note), "huggingface": json.dumps(for_datasets)}
    with (
        new_file(target) as path,
        path.open("wb") as file,
        pq.ParquetWriter(file, schema.with_metadata(metadata), compression="zstd") as writer,
    ):
        for batch in view.stored.record_batches():
            writer.write_batch(batch)
