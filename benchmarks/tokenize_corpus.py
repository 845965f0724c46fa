"""prepkit beside the usual datasets recipe and datatrove, on one corpus, in one run.

    python benchmarks/make_corpus.py CORPUS
    python benchmarks/tokenize_corpus.py CORPUS --models gpt2,bert,llama=FOLDER,phobert=FOLDER

It prints the tables of docs/performance.md, and exits 1 if a target is missed.
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

import agreement
from measure import Cost, disk_mb, measure

from prepkit.tokenize.aliases import parse_model

STEADY_TARGETS = {"gpt2": 35, "roberta": 35, "bert": 10, "t5": 8, "llama": 6, "phobert": 4}
WALL_TARGET, DISK_TARGET, PEAK_TARGET_MB = 6, 15, 600
SAMPLE_BYTES = 1_000_000


class Result(NamedTuple):
    whole: Cost
    steady: float
    disk: float


def write_sample(corpus, sample):
    """1 MB from the start of every file, so that a tool starts as many workers as on the whole."""
    files = sorted(corpus.glob("*.jsonl"))
    sample.mkdir()
    for path in files:
        with path.open("rb") as file:
            (sample / path.name).write_bytes(b"".join(file.readlines(SAMPLE_BYTES // len(files))))


def command(tool, corpus, tokenizer, work, workers):
    if tool != "prepkit":
        return [
            sys.executable,
            Path(__file__).with_name("peers.py"),
            tool,
            corpus,
            tokenizer,
            work,
            workers,
        ]
    what = [
        "--data",
        corpus,
        "--recipe",
        "lm",
        "--name",
        "corpus",
        "--models",
        f"model={tokenizer}",
    ]
    return [sys.executable, "-m", "prepkit", "run", *what, "--save-dir", work, "--workers", workers]


def once(tool, corpus, tokenizer, work, workers):
    """From nothing: no cache, nothing staged."""
    shutil.rmtree(work, ignore_errors=True)
    env = os.environ | {"HF_HOME": str(work / "home"), "HF_HUB_OFFLINE": "1"}
    return measure(
        command(tool, corpus, tokenizer, work, workers), env | {"TOKENIZERS_PARALLELISM": "false"}
    )


def run_tool(tool, args, sample, tokenizer, work):
    def pair():
        start_up = once(tool, sample, tokenizer, work, args.workers)
        whole = once(tool, args.corpus, tokenizer, work, args.workers)
        return whole, whole.cpu - start_up.cpu

    # prepkit's figure is a small difference of two noisy ones, so it is a median.
    wholes, steadies = zip(
        *(pair() for _ in range(args.repeats if tool == "prepkit" else 1)), strict=True
    )
    return Result(Cost(*map(median, zip(*wholes, strict=True))), median(steadies), disk_mb(work))


def verdicts(label, ours, theirs):
    ratios = [("steady state", theirs.steady / ours.steady, STEADY_TARGETS.get(label, 1))]
    if label == "gpt2":
        ratios.append(
            ("wall time, nothing staged", theirs.whole.wall / ours.whole.wall, WALL_TARGET)
        )
        ratios.append(("disk left behind", theirs.disk / ours.disk, DISK_TARGET))
    found = [
        (f"{label}: {name}", f"{got:.1f}×", f"{least}×", got >= least)
        for name, got, least in ratios
    ]
    peak = ours.whole.peak_mb
    return [
        *found,
        (
            f"{label}: largest process",
            f"{peak:.0f} MB",
            f"{PEAK_TARGET_MB} MB",
            peak < PEAK_TARGET_MB,
        ),
    ]


def compare(model, args, scratch):
    from transformers import AutoTokenizer

    folder = scratch / "tokenizers" / model.label
    if model.is_folder and not AutoTokenizer.from_pretrained(model.name).is_fast:
        shutil.copytree(model.name, folder)
    else:  # every tool reads the same folder, and none the network
        AutoTokenizer.from_pretrained(model.name).save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    results = {}
    for tool in filter(None, ("prepkit", *args.peers.split(","))):
        if tool == "datatrove" and not tokenizer.is_fast:
            continue
        work = scratch / tool
        results[tool] = result = run_tool(tool, args, scratch / "sample", folder, work)
        if tool == "prepkit":
            ids = ours = agreement.of_prepkit(work / "model" / "corpus", tokenizer)
        elif tool == "datasets":
            ids = agreement.of_datasets(args.corpus, tokenizer, work, args.workers)
            if not agreement.ours_are_right(ours, ids, args.corpus, tokenizer):
                raise SystemExit(f"{model.label}: prepkit's ids differ from AutoTokenizer's")
        else:
            ids = agreement.of_datatrove(work, tokenizer)
        wall, cpu, peak = result.whole
        figures = f"{wall:.1f} | {cpu:.1f} | {result.steady:.2f} | {peak:.0f} | {result.disk:.0f}"
        print(
            f"| {model.label} | {tool} | {figures} | {agreement.share_equal(ours, ids):.1%} |",
            flush=True,
        )
    return (
        verdicts(model.label, results["prepkit"], results["datasets"])
        if "datasets" in results
        else []
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("corpus", type=lambda path: Path(path).resolve())
    parser.add_argument("--models", default="gpt2,roberta,bert,t5")
    parser.add_argument("--peers", default="datasets,datatrove")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print("| Tokenizer | Tool | Wall s | CPU s | Steady s | Peak MB | Disk MB | Same ids |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        write_sample(args.corpus, Path(name, "sample"))
        models = map(parse_model, args.models.split(","))
        found = [verdict for model in models for verdict in compare(model, args, Path(name))]
    print("\n| Against the datasets recipe | Measured | Target | |\n|---|--:|--:|---|")
    for what, got, target, holds in found:
        print(f"| {what} | {got} | {target} | {'holds' if holds else 'MISSED'} |")
    sys.exit(not all(holds for *_, holds in found))


if __name__ == "__main__":
    main()
