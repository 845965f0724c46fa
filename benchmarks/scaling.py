"""One JSONL file and one ten times its size, each shared among an array. It needs Slurm.

    python benchmarks/scaling.py CORPUS [--partition P]

The large file is the corpus ten times over, which can only flatter an engine's word cache. Time
is the sum of the parts' own times in the elements' logs; memory is each job's largest process.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

from measure import measure

TOLERANCE = 1.2


def submit(corpus, times, folder, slurm):
    path = folder / f"x{times}.jsonl"
    with path.open("wb") as file:
        for part in sorted(corpus.glob("*.jsonl")) * times:
            file.write(part.read_bytes())
    save_dir = folder / f"out{times}"
    what = ["--data", path, "--recipe", "lm", "--models", "gpt2", "--save-dir", save_dir]
    size = ["--max-jobs", 2, "--cpus", 1, "--mem", "1G"]
    measure([sys.executable, "-m", "prepkit", "submit", *what, *size, *slurm, "--wait"])
    logs = [log.read_text() for log in sorted(save_dir.glob(".prepkit/runs/*/logs/*.out"))]
    built = [
        found for log in logs if (found := re.findall(r"Built .* in (\S+) s, peak (\d+) MB", log))
    ]
    megabytes = path.stat().st_size / 1e6
    pace = 1000 * sum(float(seconds) for found in built for seconds, _ in found) / megabytes
    peak = max(int(peak) for found in built for _, peak in found)
    shares = " + ".join(str(len(found)) for found in built)
    print(f"| {megabytes:,.0f} | {shares} | {pace:.1f} | {peak} |")
    return pace, peak


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    args, slurm = parser.parse_known_args()
    print("| MB | Parts by element | ms a MB | Peak MB |\n|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        small, large = (submit(args.corpus, times, Path(name), slurm) for times in (1, 10))
    sys.exit(any(big > TOLERANCE * little for little, big in zip(small, large, strict=True)))
