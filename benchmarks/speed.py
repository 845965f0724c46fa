"""Steady CPU time for tokenizers x corpora and for the recipes, beside datasets and tokenizers 1.0.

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
from pathlib import Path
from statistics import median

import speed_inputs
from measure import measure

HERE = Path(__file__).parent
TOGETHER = ("english", "code", "cjk", "europe")
BYTE_LEVEL = ("llama3", "qwen2", "deepseek", "modernbert", "gpt2")
OTHERS = ("bert", "xlmr", "llama2")
ENGLISH_ONLY = {"roberta": 35, "t5": 8, "phobert": 4}  # with their targets
RECIPE_TARGETS = {"sft": 8, "dpo": 8, "classify": 10, "qa": 8}
PEER_BYTES = 1_500_000  # datasets is slow and steady, so it gets the start of each corpus
missed = []


def judged(what, ratio, target):
    if target and ratio < target:
        missed.append(f"{what}: {ratio:.2f}×, and the target is {target}×")
    return f"{ratio:.1f}×" if ratio < 10 else f"{ratio:.0f}×"


def results(command, folder, cases, repeats=1):
    """By case: CPU seconds a megabyte, and the rows' checksums.

    The first case only warms up. What a run of one record costs is taken off the others.
    """
    one = {
        "name": "one",
        "recipe": "lm",
        "data": str(speed_inputs.corpora(Path(folder).parents[1])["one"]),
    }
    runs = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as work:
            words = [*map(str, (*command, folder, work)), json.dumps([cases[0], one, *cases[1:]])]
            done = subprocess.run(words, capture_output=True, text=True, check=False)
        if done.returncode:
            raise SystemExit(done.stderr[-3000:])
        _, fixed, *found = map(json.loads, done.stdout.splitlines())
        runs.append([run | {"seconds": run["seconds"] - fixed["seconds"]} for run in found])
    return {
        case["name"]: (
            median(run["seconds"] for run in own) / Path(case["data"]).stat().st_size * 1e6,
            own[0]["rows"],
        )
        for case, *own in zip(cases[1:], *runs, strict=True)
    }


def contender(tool):
    return [sys.executable, HERE / "contenders.py", tool]


def require_same(what, ours, theirs):
    if ours[: len(theirs)] != theirs:
        raise SystemExit(f"{what}: the ids differ")


def language_models(work, names, repeats):
    corpora = speed_inputs.corpora(work)

    def cases(corpus_names, size=None):
        paths = {n: speed_inputs.head(corpora[n], size) for n in ("warm-up", *corpus_names)}
        return [{"name": name, "recipe": "lm", "data": str(paths[name])} for name in paths]

    shown = [*TOGETHER, "web", "short"]
    print("| Tokenizer | MB/s | Against tokenizers 1.0 | " + " | ".join(shown) + " |")
    print("|---|" + "--:|" * (len(shown) + 2))
    for name in names:
        folder, own = work / "tokenizers" / name, ["english"] if name in ENGLISH_ONLY else shown
        ours = results(contender("prepkit"), folder, cases(own), repeats)
        theirs = results(contender("datasets"), folder, cases(own, PEER_BYTES))
        cells = []
        for corpus in own:
            require_same(f"{name} on {corpus}", ours[corpus][1], theirs[corpus][1])
            target = ENGLISH_ONLY.get(name) or (15 if corpus == "short" else 25) * (
                name in BYTE_LEVEL
            )
            ratio = theirs[corpus][0] / ours[corpus][0]
            cells.append(judged(f"{name} on {corpus}", ratio, target))
        speed, against = 1 / ours["english"][0], ""
        if name not in ENGLISH_ONLY:
            bare = results(
                [work / "one/bin/python", HERE / "bare.py"], folder, cases(TOGETHER), repeats
            )
            for corpus in TOGETHER:
                require_same(f"{name} on {corpus}, with 1.0", ours[corpus][1], bare[corpus][1])
            seconds = [sum(found[corpus][0] for corpus in TOGETHER) for found in (ours, bare)]
            speed = len(TOGETHER) / seconds[0]
            against = judged(f"{name} against tokenizers 1.0", seconds[1] / seconds[0], 1.5)
        print(f"| {name} | {speed:.0f} | {against} | {' | '.join(cells)} |", flush=True)


def recipes(work, repeats):
    print("\n| Recipe | Data | Tokenizer | Rows a CPU-second | Against datasets |")
    print("|---|---|---|--:|--:|")
    for name, cases in speed_inputs.recipe_cases(work).items():
        cases = [case | {"name": f"warm-up-{case['name']}"} for case in cases[:1]] + cases
        ours, theirs = (
            results(
                contender(tool),
                work / "tokenizers" / name,
                cases,
                repeats if tool == "prepkit" else 1,
            )
            for tool in ("prepkit", "datasets")
        )
        for case in cases[1:]:
            (seconds, rows), recipe = ours[case["name"]], case["recipe"]
            require_same(f"{recipe} with {name}", rows, theirs[case["name"]][1])
            speed = len(rows) / seconds / Path(case["data"]).stat().st_size * 1e6
            ratio = judged(
                f"{case['name']} with {name}",
                theirs[case["name"]][0] / seconds,
                RECIPE_TARGETS[recipe],
            )
            print(f"| {recipe} | {case['name']} | {name} | {speed:,.0f} | {ratio} |", flush=True)


def first_run(work, repeats):
    folder, times = work / "tokenizers/qwen2", {"datasets": [], "first": [], "staged": []}
    data = work / "hundred.jsonl"
    data.write_bytes(
        b"".join(speed_inputs.corpora(work)["english"].open("rb").readlines(1 << 20)[:100])
    )
    case = json.dumps([{"name": "d", "recipe": "lm", "data": str(data)}])
    ours = [
        sys.executable,
        "-m",
        "prepkit",
        "run",
        "--data",
        data,
        "--recipe",
        "lm",
        "--tokenizer",
        folder,
    ]
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as scratch:
            env = os.environ | {"PREPKIT_CACHE": f"{scratch}/cache"}
            times["datasets"].append(measure([*contender("datasets"), folder, scratch, case]).wall)
            for turn in ("first", "staged"):
                times[turn].append(measure([*ours, "--save-dir", f"{scratch}/{turn}"], env).wall)
    theirs, first, staged = map(median, times.values())
    print("\n| 100 records, Qwen | Wall s | Against datasets |\n|---|--:|--:|")
    print(f"| datasets | {theirs:.1f} | |")
    print(f"| prepkit, the first time | {first:.1f} | {judged('a first run', theirs / first, 1)} |")
    print(f"| prepkit, once staged | {staged:.1f} | {judged('once staged', theirs / staged, 3)} |")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("work", type=lambda path: Path(path).resolve())
    parser.add_argument("--data", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--models", default=",".join((*BYTE_LEVEL, *OTHERS, *ENGLISH_ONLY)))
    parser.add_argument("--only", default="lm,recipes,first-run")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    speed_inputs.make(args.work, args.data)
    os.environ["PREPKIT_CACHE"] = str(cache := args.work / "cache")
    shutil.rmtree(cache, ignore_errors=True)
    if "lm" in args.only:
        language_models(args.work, args.models.split(","), args.repeats)
    if "recipes" in args.only:
        recipes(args.work, args.repeats)
    if "first-run" in args.only:
        first_run(args.work, args.repeats)
    print("\nMissed:" if missed else "\nEvery target holds.", *missed, sep="\n")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
