"""Packing into 2,048-token rows: prepkit beside TRL's `pack_dataset`, in one run.

    python benchmarks/packing.py CORPUS

It prints a table of docs/performance.md, and exits 1 if a target is missed.
"""

import shutil
import sys
import tempfile
import time
from functools import partial
from statistics import median

import datasets
import pyarrow.compute as pc
from trl import pack_dataset

import prepkit
from prepkit.store.paths import OutputDir

SEQ_LEN = 2048
FILL_TARGET = 0.999
PACKERS = ("greedy", "first_fit", "pool", "best_fit")


def timed(work):
    """Return the median seconds of three calls, and the last one's result."""
    times = []
    for _ in range(3):
        started = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - started)
    return median(times), result


def first_load(output, pack):
    """Load packed rows with no packing stored, so that it has to be worked out."""
    shutil.rmtree(OutputDir(output).index, ignore_errors=True)
    return prepkit.load(output, seq_len=SEQ_LEN, pack=pack)


def tokens_in(table):
    return pc.sum(pc.list_value_length(table.data["input_ids"])).as_py()


def main(corpus):
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        (output,) = prepkit.prepare(
            data=corpus, recipe="lm", models="gpt2", save_dir=folder
        ).values()
        documents = datasets.load_from_disk(output)["train"]
        results = {}
        for pack in PACKERS:
            opening, rows = timed(partial(first_load, output, pack))
            copying, table = timed(rows.to_hf)
            results[f"prepkit {pack}"] = opening, opening + copying, table
        # bfd_split is the strategy that, like prepkit, drops no token.
        for name, batch_size in (("in its batches of 1,000", 1000), ("all at once", None)):
            options = {
                "batch_size": batch_size,
                "keep_in_memory": True,
                "load_from_cache_file": False,
            }
            seconds, table = timed(partial(pack_dataset, documents, SEQ_LEN, "bfd_split", options))
            results[f"TRL bfd_split, {name}"] = seconds, seconds, table
        tokens = tokens_in(documents)
    print(f"{len(documents):,} documents, {tokens:,} tokens")
    print("| Packer | Ready to train, s | As a datasets table, s | Rows | Filled |")
    print("|---|--:|--:|--:|--:|")
    for name, (ready, as_table, table) in results.items():
        assert tokens_in(table) == tokens, f"{name} lost tokens"
        filled = tokens / len(table) / SEQ_LEN
        print(f"| {name} | {ready:.3f} | {as_table:.2f} | {len(table):,} | {filled:.3%} |")
    best_fit_seconds, _, table = results["prepkit best_fit"]
    trl_seconds = min(seconds for name, (seconds, *_) in results.items() if name.startswith("TRL"))
    return int(best_fit_seconds > trl_seconds or tokens / len(table) / SEQ_LEN < FILL_TARGET)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
