"""prepkit, or the usual `datasets` code, on some cases in turn, in one process and on one thread.

It reads a case from each line of its input. For each it prints its CPU time from file to saved
output, the part of it that prepkit spent inside an engine, and a checksum of every row.
"""

import json
import os
import sys
import time
import zlib
from functools import cache
from pathlib import Path

import numpy as np
from peers import in_blocks

from prepkit.tokenize.engines import ENGINES, ENVIRONMENT

STRIDE = 128
engine_seconds = []  # of each call


def timed(load):
    """Return a function that loads an engine as `load` does, and times every call of it."""

    def load_timed(path):
        engine = load(path)

        def encode(texts):
            started = time.process_time()
            ids = engine(texts)
            engine_seconds.append(time.process_time() - started)
            return ids

        return encode

    return load_timed


def built_plan(folder, work, case):
    """Build a case in this process, and return its plan."""
    from prepkit.job.options import Job
    from prepkit.launch.start import plan_job
    from prepkit.stages import encoders

    encoders.MIN_ENGINE_BYTES = 0  # so that the small first case loads the engine for the others
    options = case | {"data": [case["data"]], "tokenizer": folder, "save_dir": str(work)}
    planned = plan_job(Job(**options))
    planned.build_in_process()
    return planned.plan


def with_prepkit(folder, work, case):
    from prepkit.store.manifest import read_manifest

    plan = built_plan(folder, work, case)
    (output,) = plan.outputs
    staged = plan.tokenizers[output.tokenizer]
    manifest = read_manifest(plan.output_dir(output))

    def rows():
        import pyarrow as pa

        is_framed = case["recipe"] == "lm"
        start = len(staged.single.prefix) if staged.info.family == "causal" else 0
        for part in manifest.splits["train"].parts:
            path = Path(plan.root, output.path, "train", part.name, "data.arrow")
            for row in pa.ipc.open_stream(path).read_all()["input_ids"]:
                ids = row.values.to_numpy()
                yield ids[start:-1] if is_framed else ids

    return rows


@cache
def tokenizer_of(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def windows(tokenizer, batch, seq_len):
    options = {"truncation": "only_second", "max_length": seq_len, "stride": STRIDE}
    options |= {"return_overflowing_tokens": True, "return_offsets_mapping": True}
    found = tokenizer(batch["question"], batch["context"], **options)
    spans = []
    for row, record in enumerate(found.pop("overflow_to_sample_mapping")):
        answers = batch["answers"][record]
        start = answers["answer_start"][0] if answers["text"] else 0
        edges = (start, start + len(answers["text"][0]) - 1) if answers["text"] else ()
        span = [found.char_to_token(row, at, sequence_index=1) for at in edges]
        spans.append(span if span and None not in span else (0, 0))
    found["start_positions"], found["end_positions"] = np.array(spans).T
    return found


def step_of(tokenizer, case):
    """The function for `Dataset.map`, and whether it takes batches."""
    template = case.get("chat_template") and Path(case["chat_template"]).read_text()

    def chat(messages, **options):
        return tokenizer.apply_chat_template(messages, chat_template=template, **options).input_ids

    def pair(row):  # as TRL prepares one
        prompt = chat(row["prompt"], add_generation_prompt=True)
        chosen, rejected = (chat(row["prompt"] + row[side]) for side in ("chosen", "rejected"))
        return {"prompt_ids": prompt, "input_ids": chosen, "rejected_ids": rejected[len(prompt) :]}

    def classes(batch):
        texts = map(batch.get, case["text_column"].split(","))
        return tokenizer(*texts, truncation=True, max_length=128) | {"labels": batch["label"]}

    def documents(batch):
        return tokenizer(batch["text"], add_special_tokens=False)

    return {
        "lm": (documents, True),
        "sft": (lambda row: {"input_ids": chat(row["messages"])}, False),
        "dpo": (pair, False),
        "classify": (classes, True),
        "qa": (lambda batch: windows(tokenizer, batch, case["seq_len"]), True),
    }[case["recipe"]]


def with_datasets(folder, work, case):
    import datasets

    datasets.disable_progress_bars()
    is_table = case["data"].endswith(".parquet")
    read = datasets.Dataset.from_parquet if is_table else datasets.Dataset.from_json
    raw = read(case["data"], cache_dir=str(work / "cache"))
    step, is_batched = step_of(tokenizer_of(folder), case)
    # A given fingerprint spares it the time that hashing the tokenizer takes.
    options = {"remove_columns": raw.column_names, "new_fingerprint": case["name"]}
    saved = rows = raw.map(step, batched=is_batched, **options)
    if case["recipe"] == "lm":
        saved = rows.map(in_blocks, batched=True)
    saved.save_to_disk(work / case["name"])
    return lambda: (row.values.to_numpy() for row in rows.data["input_ids"])


def main(tool, folder, work):
    os.environ.update(ENVIRONMENT, TRANSFORMERS_VERBOSITY="error")
    ENGINES.update({name: timed(load) for name, load in ENGINES.items()})
    for case in map(json.loads, sys.stdin):
        engine_seconds.clear()
        started = time.process_time()
        rows = {"prepkit": with_prepkit, "datasets": with_datasets}[tool](folder, Path(work), case)
        seconds = time.process_time() - started
        checksums = [zlib.crc32(ids.astype(np.uint32)) for ids in rows()]
        in_engine = sum(engine_seconds)
        print(
            json.dumps({"seconds": seconds, "engine_seconds": in_engine, "rows": checksums}),
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
