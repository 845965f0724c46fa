"""Curation: what it finds, against brute force and datatrove, and its CPU time beside datatrove's.

    python benchmarks/curation.py WORK --data SAMPLES

WORK and SAMPLES are as for speed.py. It exits 1 if a target is missed.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import speed_inputs
from measure import measure
from prepkit.curation.plan import kept_file

from prepkit.job.options import Job
from prepkit.kernels import quality
from prepkit.launch.start import plan_job
from prepkit.stages import run_before_parts

WORD = re.compile(r"[\u3040-\u9fff]|(?:(?![\u3040-\u9fff])[^\W_])+")
missed = []


def report(what, value, holds=True):
    print(f"| {what} | {value} |", flush=True)
    missed.extend([what] * (not holds))


def texts_in(path):
    return [json.loads(line)["text"] for line in path.read_bytes().splitlines()]


def write(path, texts):
    path.write_text("".join(json.dumps({"text": t}, ensure_ascii=False) + "\n" for t in texts))
    return path


def curate(scratch, data, **options):
    """The CPU seconds of every stage before tokenizing, and the plan."""
    job = Job(
        data=[str(data)],
        recipe="lm",
        models=["gpt2"],
        save_dir=tempfile.mkdtemp(dir=scratch),
        **options,
    )
    plan, started = plan_job(job).plan, time.process_time()
    run_before_parts(plan)
    return time.process_time() - started, plan


def shingles(text):
    words = WORD.findall(text.casefold())
    return {tuple(words[at : at + 5]) for at in range(max(len(words) - 4, 1))}


def jaccard(first, second):
    return len(first & second) / len(first | second)


def against_brute_force(name, texts, scratch):
    """5,000 documents, then 2,000 copies with up to a twentieth of their words replaced."""
    draw, texts = random.Random(0), texts[:5000]
    for original in texts[:2000]:
        share = draw.random() ** 2 / 20
        texts.append(
            WORD.sub(
                lambda w, share=share: f" x{draw.random()} " if draw.random() < share else w[0],
                original,
            )
        )
    _, plan = curate(
        scratch, write(Path(scratch, f"{name}.jsonl"), texts), dedup="near", slice_mb=999
    )
    copies = np.load(kept_file(plan.save_dir, plan.curation.shares[0].copies))
    causes, sets = dict(copies[["record", "other"]].tolist()), list(map(shingles, texts))
    close = [
        n
        for n in range(len(texts) - 2000, len(texts))
        if jaccard(sets[n], sets[n - len(texts) + 2000]) > 0.9
    ]
    found = sum(n in causes for n in close) / len(close)
    least = min(jaccard(sets[record], sets[cause]) for record, cause in causes.items())
    report(f"{name}: of {len(close):,} copies above 0.9, dropped", f"{found:.1%}", found >= 0.99)
    report(
        f"{name}: of {len(causes):,} dropped, the least like its cause",
        f"{least:.2f}",
        least >= 0.7,
    )


def beside_datatrove(work, data, scratch):
    corpora, python = speed_inputs.corpora(work), work / "datatrove/bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
        packages = ("datatrove[processing]", "orjson", "regex", "spacy", "xxhash<4")
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
    head, web = speed_inputs.head(corpora["english"], 2_000_000), corpora["web"]
    command = [python, Path(__file__).with_name("curation_peer.py"), head, web]
    theirs = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    for family in quality.FAMILIES:
        same = np.mean((quality.judge(texts_in(web), (family,), {}).rules < 0) == theirs[family])
        report(f"{family}: C4 pages with datatrove's verdict", f"{same:.1%}", same >= 0.98)

    def speed(path, **options):
        """Less what one record costs, such as indexing the benchmarks."""
        one = write(Path(scratch, "one.jsonl"), ["fog"])
        fixed, whole = (
            min(curate(scratch, p, **options)[0] for _ in range(3)) for p in (one, path)
        )
        return path.stat().st_size / 1e6 / (whole - fixed)

    for what, ours, path, seconds in (
        ("--dedup near", speed(corpora["english"], dedup="near"), head, theirs["signing seconds"]),
        ("--quality", speed(web, quality=list(quality.FAMILIES)), web, theirs["quality seconds"]),
    ):
        peer = path.stat().st_size / 1e6 / seconds
        report(
            f"{what}: MB a CPU-second, and datatrove's",
            f"{ours:.0f} and {peer:.2f}: {ours / peer:.0f}×",
            ours >= 30 * peer,
        )
    scan = speed(corpora["english"], decontaminate=["mmlu,gsm8k"], data_root=str(data / "hub"))
    report("--decontaminate mmlu,gsm8k: MB a CPU-second", f"{scan:.0f}", scan >= 30)


def at_ten_times(work, scratch):
    """Short documents, a fifth of them copies, as they cost the most for their size."""
    lines, seconds = texts_in(speed_inputs.corpora(work)["short"]), []
    for count in (100_000, 1_000_000):
        draws = (random.Random(n if n % 5 else n // 2 + 1) for n in range(count))
        data = write(
            Path(scratch, f"{count}.jsonl"), (" ".join(d.choices(lines, k=3)) for d in draws)
        )
        spent, plan = curate(scratch, data, dedup="near")
        seconds.append(spent)
    flags = [
        "--recipe",
        "lm",
        "--models",
        "gpt2",
        "--dedup",
        "near",
        "--save-dir",
        f"{scratch}/run",
    ]
    peak = measure([sys.executable, "-m", "prepkit", "run", "--data", data, *flags]).peak_mb
    report(
        "Time for 1,000,000 documents over 100,000",
        f"{seconds[1] / seconds[0]:.1f}×",
        seconds[1] < 13 * seconds[0],
    )
    report("Peak MB of any process of that run", f"{peak:.0f}", peak < 1000)
    for name in ("curation", "matches"):
        size = sum(path.stat().st_size for path in (plan.save_dir.private / name).rglob("*.npy"))
        report(f"Bytes a document in .prepkit/{name}", f"{size / count:.0f}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("work", type=lambda path: Path(path).resolve())
    parser.add_argument("--data", type=lambda path: Path(path).resolve(), required=True)
    args = parser.parse_args()
    speed_inputs.make(args.work, args.data)
    os.environ["PREPKIT_CACHE"] = str(args.work / "cache")
    corpora = speed_inputs.corpora(args.work)
    print("| What | Measured |\n|---|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        beside_datatrove(args.work, args.data, scratch)
        at_ten_times(args.work, scratch)
        for name in ("english", "cjk"):
            pieces = (text[at : at + 3000] for text in texts_in(corpora[name]) for at in (0, 3000))
            against_brute_force(name, [piece for piece in pieces if len(piece) > 200], scratch)
    print("\nMissed:" if missed else "\nEvery target holds.", *missed, sep="\n")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
