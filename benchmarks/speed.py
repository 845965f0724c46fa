"""Steady CPU time for tokenizers x corpora and for the recipes, beside their peers and the limit.

    python benchmarks/speed.py WORK --data SAMPLES

WORK keeps the corpora, the tokenizers and the environment for tokenizers 1.0, which are made on
the first run. SAMPLES holds real rows, as for the tests. It prints the tables of
docs/performance.md, and exits 1 if ids differ or a target is missed.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import NamedTuple

import speed_inputs
from measure import measure

HERE = Path(__file__).parent
MIXED = ("english", "code", "cjk", "europe")
CORPORA = (*MIXED, "web", "short")
BYTE_LEVEL = ("llama3", "qwen2", "deepseek", "modernbert", "gpt2")
OTHERS = ("bert", "xlmr", "llama2")
ENGLISH_ONLY = {"roberta": 35, "t5": 8, "phobert": 4}  # with their targets against datasets
RECIPE_TARGETS = {"sft": 15, "dpo": 20, "classify": 20, "qa": 15}
MAX_TIME_OVER_ENGINE = 1.4
PEER_BYTES = 1_500_000  # datasets is slow and steady, so it gets the start of each corpus
missed = []


class Result(NamedTuple):
    """One tool on one case."""

    seconds: float  # of CPU time
    engine_seconds: float  # of those, the ones that prepkit spent inside its engine
    megabytes: float
    checksums: list[int]  # of each row's ids

    @property
    def seconds_per_megabyte(self):
        return self.seconds / self.megabytes

    @property
    def seconds_per_row(self):
        return self.seconds / len(self.checksums)


def as_ratio(ratio):
    if ratio < 2:
        return f"{ratio:.2f}×"
    return f"{ratio:.1f}×" if ratio < 10 else f"{ratio:.0f}×"


def checked(what, ratio, *, at_least=0, at_most=float("inf")):
    """Return a ratio as a table's cell, and note it if it misses its target."""
    if not at_least <= ratio <= at_most:
        missed.append(f"{what}: {ratio:.2f}×, and the target is {at_least or at_most}×")
    return as_ratio(ratio)


def use_one_cpu():
    """Hold this process to one CPU, as tokie starts a thread for each that it may use."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


class Tool:
    """One tool's process, which is given its cases one at a time."""

    def __init__(self, command, folder, stack):
        work = stack.enter_context(tempfile.TemporaryDirectory())
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = subprocess.Popen([*command, folder, work], preexec_fn=use_one_cpu, **pipes)
        self._process = stack.enter_context(process)
        self._fixed_seconds = 0

    def warm_up(self, case, one_record):
        """Load the engine, and find what a run of one record costs, to take it off the others."""
        self.run(case | {"name": "warm-up"})
        small = [{"name": f"one-{n}", "recipe": "lm", "data": str(one_record)} for n in range(3)]
        self._fixed_seconds = min(self.run(small_case).seconds for small_case in small)

    def run(self, case):
        print(json.dumps(case), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        if not line:
            raise SystemExit(f"{self._process.args[1]} failed on {case['name']}")
        printed = json.loads(line)
        return Result(
            seconds=printed["seconds"] - self._fixed_seconds,
            engine_seconds=printed.get("engine_seconds", 0),
            megabytes=Path(case["data"]).stat().st_size / 1e6,
            checksums=printed.get("rows", []),
        )


def side_by_side(tools, folder):
    """Return the Results by tool and case. `tools` has commands, with cases that start small.

    A machine's speed drifts, so all the tools do one case before any does the next.
    """
    one_record = speed_inputs.corpora(folder.parents[1])["one"]
    results = {name: {} for name in tools}
    with ExitStack() as stack:
        running = {name: Tool(command, folder, stack) for name, (command, _) in tools.items()}
        for name, (_, cases) in tools.items():
            running[name].warm_up(cases[0], one_record)
        for turn in range(1, max(len(cases) for _, cases in tools.values())):
            for name, (_, cases) in tools.items():
                if turn < len(cases):
                    results[name][cases[turn]["name"]] = running[name].run(cases[turn])
    return results


def contender(tool):
    return [sys.executable, HERE / "contenders.py", tool]


def require_same(what, result, peer):
    if not peer.checksums or result.checksums[: len(peer.checksums)] != peer.checksums:
        raise SystemExit(f"{what}: the ids differ")


def corpus_cases(work, names, size=None):
    corpora = speed_inputs.corpora(work)
    # The peers take a typed <s> for that token, and prepkit by default takes it for text.
    options = {"recipe": "lm", "control_tokens": "keep"}
    return [
        options | {"name": name, "data": str(speed_inputs.head(corpora[name], size))}
        for name in ("warm-up", *names)
    ]


def target_against_datasets(tokenizer, corpus):
    if tokenizer in BYTE_LEVEL:
        return 15 if corpus == "short" else 25
    return ENGLISH_ONLY.get(tokenizer, 0)


def language_model(work, tokenizer, repeats):
    """Return a tokenizer's row in each of the two tables."""
    folder = work / "tokenizers" / tokenizer
    corpora = ["english"] if tokenizer in ENGLISH_ONLY else CORPORA
    mixed = [corpus for corpus in corpora if corpus in MIXED]
    tools = {
        "prepkit": (contender("prepkit"), corpus_cases(work, corpora)),
        "limit": ([sys.executable, HERE / "limit.py"], corpus_cases(work, mixed)),
        "datasets": (contender("datasets"), corpus_cases(work, corpora, PEER_BYTES)),
    }
    if tokenizer not in ENGLISH_ONLY:
        tools["1.0"] = [work / "one/bin/python", HERE / "bare.py"], corpus_cases(work, mixed)
    runs = [side_by_side(tools, folder) for _ in range(repeats)]

    def total(run, tool, what="seconds"):
        return sum(getattr(run[tool][corpus], what) for corpus in mixed)

    against_1_0 = ""
    if "1.0" in tools:
        for corpus in mixed:
            require_same(
                f"{tokenizer} on {corpus}", runs[0]["prepkit"][corpus], runs[0]["1.0"][corpus]
            )
        ratio = median(total(run, "1.0") / total(run, "prepkit") for run in runs)
        target = 1.5 if tokenizer in (*BYTE_LEVEL, "bert") else 0
        against_1_0 = checked(f"{tokenizer} against tokenizers 1.0", ratio, at_least=target)
    speed = median(total(run, "prepkit", "megabytes") / total(run, "prepkit") for run in runs)
    over_engine = median(
        total(run, "prepkit") / total(run, "prepkit", "engine_seconds") for run in runs
    )
    overhead_row = [
        f"{speed:.0f}",
        against_1_0,
        checked(f"{tokenizer} over its engine", over_engine, at_most=MAX_TIME_OVER_ENGINE),
        as_ratio(median(total(run, "prepkit") / total(run, "limit") for run in runs)),
    ]

    datasets_row = []
    for corpus in corpora:
        what = f"{tokenizer} on {corpus}"
        pairs = [(run["prepkit"][corpus], run["datasets"][corpus]) for run in runs]
        require_same(what, *pairs[0])
        ratio = median(
            peer.seconds_per_megabyte / ours.seconds_per_megabyte for ours, peer in pairs
        )
        target = target_against_datasets(tokenizer, corpus)
        datasets_row.append(checked(what, ratio, at_least=target))
    return overhead_row, datasets_row


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def language_models(work, tokenizers, repeats):
    print_row("Tokenizer", "MB/s", "Against tokenizers 1.0", "Over the engine", "Over the limit")
    print("|---|--:|--:|--:|--:|")
    against_datasets = {}
    for tokenizer in tokenizers:
        overhead_row, against_datasets[tokenizer] = language_model(work, tokenizer, repeats)
        print_row(tokenizer, *overhead_row)
    print()
    print_row("Against datasets", *CORPORA)
    print("|---|" + "--:|" * len(CORPORA))
    for tokenizer, row in against_datasets.items():
        print_row(tokenizer, *row)


def recipes(work, repeats):
    print("\n| Recipe | Data | Tokenizer | Rows a CPU-second | Against datasets |")
    print("|---|---|---|--:|--:|")
    for tokenizer, cases in speed_inputs.recipe_cases(work).items():
        folder = work / "tokenizers" / tokenizer
        quarters = [
            case | {"data": str(speed_inputs.quarter(Path(case["data"])))} for case in cases
        ]
        tools = {
            "prepkit": (contender("prepkit"), [quarters[0], *cases]),
            "datasets": (contender("datasets"), [quarters[0], *quarters]),
        }
        runs = [side_by_side(tools, folder) for _ in range(repeats)]
        for case in cases:
            name = case["name"]
            what = f"{name} with {tokenizer}"
            pairs = [(run["prepkit"][name], run["datasets"][name]) for run in runs]
            require_same(what, *pairs[0])
            ratio = median(peer.seconds_per_row / ours.seconds_per_row for ours, peer in pairs)
            speed = median(1 / ours.seconds_per_row for ours, _ in pairs)
            cell = checked(what, ratio, at_least=RECIPE_TARGETS[case["recipe"]])
            print_row(case["recipe"], name, tokenizer, f"{speed:,.0f}", cell)


def run_command(data, folder, save_dir):
    options = ["--data", data, "--recipe", "lm", "--tokenizer", folder, "--save-dir", save_dir]
    return [sys.executable, "-m", "prepkit", "run", *options]


def first_run(work, repeats):
    folder = work / "tokenizers/qwen2"
    data = work / "hundred.jsonl"
    with speed_inputs.corpora(work)["english"].open("rb") as english:
        data.write_bytes(b"".join(english.readlines(1 << 20)[:100]))
    case = json.dumps({"name": "d", "recipe": "lm", "data": str(data)})
    times = {"datasets": [], "first": [], "staged": []}
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as scratch:
            env = os.environ | {"PREPKIT_CACHE": f"{scratch}/cache"}
            peer = measure([*contender("datasets"), folder, scratch], stdin=case)
            times["datasets"].append(peer.wall)
            for turn in ("first", "staged"):
                times[turn].append(
                    measure(run_command(data, folder, f"{scratch}/{turn}"), env).wall
                )
    datasets, first, staged = map(median, times.values())
    print("\n| 100 records, Qwen | Wall s | Against datasets |\n|---|--:|--:|")
    print_row("datasets", f"{datasets:.2f}", "")
    ratio = checked("a first run", datasets / first, at_least=1.2)
    print_row("prepkit, the first time", f"{first:.2f}", ratio)
    ratio = checked("once staged", datasets / staged, at_least=4)
    print_row("prepkit, once staged", f"{staged:.2f}", ratio)


def memory(work):
    print("\n| Tokenizer | A worker's peak on CJK text, MB |\n|---|--:|")
    data = speed_inputs.corpora(work)["cjk"]
    for tokenizer in ("gpt2", "llama3", "xlmr"):
        with tempfile.TemporaryDirectory() as scratch:
            folder = work / "tokenizers" / tokenizer
            measure(run_command(data, folder, f"{scratch}/staging"))  # which takes more
            cost = measure([*run_command(data, folder, f"{scratch}/measured"), "--workers", 1])
        print_row(tokenizer, f"{cost.peak_mb:.0f}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("work", type=lambda path: Path(path).resolve())
    parser.add_argument("--data", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--models", default=",".join((*BYTE_LEVEL, *OTHERS, *ENGLISH_ONLY)))
    parser.add_argument("--only", default="lm,recipes,first-run,memory")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    speed_inputs.make(args.work, args.data)
    cache = args.work / "cache"
    os.environ["PREPKIT_CACHE"] = str(cache)
    shutil.rmtree(cache, ignore_errors=True)
    if "lm" in args.only:
        language_models(args.work, args.models.split(","), args.repeats)
    if "recipes" in args.only:
        recipes(args.work, args.repeats)
    if "first-run" in args.only:
        first_run(args.work, args.repeats)
    if "memory" in args.only:
        memory(args.work)
    print("\nMissed:" if missed else "\nEvery target holds.", *missed, sep="\n")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
