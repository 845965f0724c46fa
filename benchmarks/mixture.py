"""Opening a mixture of a million chats as a trainer's table, beside datasets' own way.

    python benchmarks/mixture.py WORK

The rows are ids with labels, which are stored as sft's are. It exits 1 if a target is missed.
"""

import sys
import time
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import prepkit

ROWS = {"large": 700_000, "middle": 250_000, "small": 50_000}
TOKENS_PER_ROW = 64


def prepared_job(work):
    lines = ['models = ["gpt2"]', 'recipe = "pretokenized"', 'save_dir = "out"']
    for name, rows in ROWS.items():
        ids = np.random.default_rng(rows).integers(0, 50_000, rows * TOKENS_PER_ROW, np.int32)
        column = pa.ListArray.from_arrays(np.arange(rows + 1) * TOKENS_PER_ROW, ids)
        pq.write_table(pa.table({"input_ids": column, "labels": column}), work / f"{name}.parquet")
        lines += ["[[datasets]]", f'data = "{name}.parquet"']
    (work / "job.toml").write_text("\n".join(lines))
    return work / "job.toml", prepkit.prepare(work / "job.toml").values()


if __name__ == "__main__":
    work = Path(sys.argv[1]).resolve()
    work.mkdir(parents=True)
    job, outputs = prepared_job(work)
    load_mix = prepkit.load_mix  # which imports it, before the clock starts

    allocated = pa.total_allocated_bytes()
    started = time.perf_counter()
    table = load_mix(job, numpy=True).to_hf()
    seconds = time.perf_counter() - started
    megabytes = (pa.total_allocated_bytes() - allocated) / 1e6

    started = time.perf_counter()
    sources = [datasets.load_from_disk(output)["train"] for output in outputs]
    datasets.concatenate_datasets(sources).shuffle(seed=0, keep_in_memory=True)
    datasets_seconds = time.perf_counter() - started

    print(f"{len(table):,} rows, {table.data.nbytes / 1e6:.0f} MB: opened in {seconds:.2f} s")
    print(f"Arrow allocated {megabytes:.0f} MB")
    print(f"datasets joins and shuffles them in {datasets_seconds:.2f} s")
    sys.exit(seconds >= 2 or megabytes > table.data.nbytes / 1e7)
