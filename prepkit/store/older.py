"""All that exists only to open what earlier releases stored."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from prepkit.store.column_info import NUMBER, TEXT, ColumnInfo, Columns, Meaning
from prepkit.store.drops import Drop
from prepkit.store.manifest import Manifest
from prepkit.store.parts import Receipt
from prepkit.store.paths import PartDir

STAGES = ("cut", "tokenize", "seal", "check")  # the plans of 0.1.0 list none

# Earlier plans list these in place of the stage `curate`. Their runs are shown, and never run.
RETIRED_STAGES = ("screen", "sign", "sort", "match", "compare", "decide", "weigh", "budget")

# A tokenizer's digest has always held these. Without them, an earlier output could no longer be
# mixed with a new one of the same tokenizer.
TOKENIZER_DIGEST_CONSTANTS: dict[str, Any] = {
    "reference": "transformers",
    "engine": None,
    "guard": {"patterns": (), "non_ascii_patterns": (), "long_words": False},
    "cuts_at_spaces": False,
    "notices": [],
    "folder": "",
}


def columns_of(manifest: Manifest, schema: pa.Schema) -> Columns:
    """Return the columns of an output of 0.1.0, whose manifest declares none."""
    row_label: Meaning = "class" if manifest.label_names else "score"
    labels: Meaning = row_label
    if "labels" in schema.names and pa.types.is_large_list(schema.field("labels").type):
        labels = "target_ids" if manifest.tokenizer.family == "seq2seq" else "token_labels"
    is_multiple_choice = pa.types.is_large_list(schema.field(0).type.value_type)
    choices = len(manifest.label_names) if is_multiple_choice else 0
    known = {
        "input_ids": ColumnInfo("ids", mask="attention_mask", choices=choices),
        "token_type_ids": ColumnInfo("token_types", choices=choices),
        "offset_mapping": ColumnInfo("offsets", in_batch=False),
        "labels": ColumnInfo(labels),
        "source_label": ColumnInfo(row_label, in_batch=False),
        "start_positions": ColumnInfo("position"),
        "end_positions": ColumnInfo("position"),
        "prompt_ids": ColumnInfo("ids", in_batch=False),
        "chosen_ids": ColumnInfo("ids", in_batch=False),
        "rejected_ids": ColumnInfo("ids", in_batch=False),
        "b_start": NUMBER,
        "pair": NUMBER,
        "pairs": NUMBER,
    }
    return {name: known.get(name, TEXT) for name in schema.names}


def is_rewritten(manifest: Manifest) -> bool:
    """Return whether a rewrite made an output's documents. Older ones show it only as --map."""
    return manifest.rewritten or "map" in manifest.options


def dropped_records(part: PartDir, receipt: Receipt, manifest: Manifest) -> list[Drop] | None:
    """Work out what a part of 0.1.0 dropped, as it kept no list. Return None if it is uncertain."""
    if len(receipt.dropped) > 1 or "validation_fraction" in manifest.options:
        return None
    (reason,) = receipt.dropped
    kept = np.load(part.origins) if part.origins.exists() else np.arange(receipt.kept)
    positions = np.setdiff1d(np.arange(receipt.records), kept).tolist()
    return [Drop(position, reason, because="", value=math.nan, place=-1) for position in positions]
