"""What a plan of 10,000 parts costs to submit and to look at. It needs Slurm.

    python benchmarks/many_parts.py CORPUS [--partition P]

The jobs are held and then cancelled. The parts are built here, so that status is also measured
with every one on disk. Each figure stands beside that of an 8-part plan from the same run.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from measure import measure

PREPKIT = [sys.executable, "-m", "prepkit"]
PARTS = 10_000


def costs(corpus, slice_mb, save_dir, slurm):
    where = ["--save-dir", save_dir]
    what = ["--data", corpus, "--recipe", "lm", "--models", "gpt2", "--slice-mb", slice_mb, *where]
    measure([*PREPKIT, "run", *what, "--dry-run"])  # stages the tokenizer
    submit = measure([*PREPKIT, "submit", *what, *slurm, "--sbatch", "hold"])
    queued = measure([*PREPKIT, "status", *where])
    measure([*PREPKIT, "cancel", *where])
    measure([*PREPKIT, "run", *what])
    done, again = (
        measure([*PREPKIT, "status", *where]),
        measure([*PREPKIT, "submit", *what, *slurm]),
    )
    parts = len(list(save_dir.glob("gpt2/*/train/*/receipt.json")))
    print(
        f"| {parts:,} | {submit.wall:.1f} | {queued.cpu:.2f} | {done.cpu:.2f} | {again.wall:.1f} |"
    )
    return submit.wall < 10 and max(queued.cpu, done.cpu) < 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    args, slurm = parser.parse_known_args()
    megabytes = sum(path.stat().st_size for path in args.corpus.iterdir()) / 2**20
    print("| Parts | Submit s | Status queued, CPU s | Status done, CPU s | Submit again s |")
    print("|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        costs(args.corpus, 32, Path(name, "few"), slurm)
        sys.exit(not costs(args.corpus, megabytes / PARTS, Path(name, "many"), slurm))
