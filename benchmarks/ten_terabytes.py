"""What 10 TB costs to open, pack, plan and watch, simulated with links and sparse files.

    python benchmarks/ten_terabytes.py WORK [--only opening,slow_disk,...]

It needs strace, Slurm, FUSE, and 6 GB and 500,000 inodes in WORK. It exits 1 if a target is missed.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import giant_outputs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from measure import measure

import prepkit

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import servers

PREPKIT = [sys.executable, "-m", "prepkit"]
PARTS, SEQ_LEN = 300_000, 4096
LOADING = {"batch_size": 4, "rank": 0, "world_size": 1024}
LM = ("--recipe", "lm", "--models", "gpt2")
CURATED = ("--dedup", "near", "--token-budget", "10B", "--min-tokens", 5)
missed = []


def report(what, value, holds=True):
    print(f"| {what} | {value} |", flush=True)
    missed.extend([what] * (not holds))


def script(output, pack, then):
    rows = f"prepkit.load({str(output)!r}, 'train', {SEQ_LEN}, {pack!r}, numpy=True)"
    return [
        sys.executable,
        "-c",
        f"import os, prepkit, time\nb = iter(prepkit.loader({rows}, **{LOADING}))\n{then}",
    ]


@cache
def small(work):
    (work / "small.txt").write_text("The lamp was lit at dusk, and the fog came in.\n" * 2000)
    options = {"recipe": "lm", "models": "gpt2", "save_dir": work / "small", "seq_len": 16}
    return next(iter(prepkit.prepare(data=work / "small.txt", **options).values()))


@cache
def giant(work):
    hundred_million = giant_outputs.linked(work / "packed", small(work), 10_000)
    cost = measure(script(hundred_million, "best_fit", ""))
    report(
        "Pack 100 million documents",
        f"{cost.wall:.0f} s, {cost.peak_mb:.0f} MB",
        cost.peak_mb < 2000,
    )
    output = giant_outputs.linked(work / "giant", small(work), PARTS)
    giant_outputs.store_sparse_packing(output, hundred_million, SEQ_LEN, **LOADING)
    shutil.rmtree(hundred_million)
    return output


def opening(work):
    for pack in (None, "best_fit"):
        command = script(
            giant(work), pack, "assert next(b)['input_ids'].any(); os.access('GIVEN', 0)"
        )
        cost, trace = min(measure(command) for _ in range(3)), work / "trace"
        subprocess.run(["strace", "-fye", "trace=%file,%desc", "-o", trace, *command], check=True)
        traced = trace.read_text().partition('"GIVEN"')[0].splitlines()
        calls = sum(f"{giant(work)}/" in line for line in traced)
        report(
            f"Open 10 TB and give the first batch, pack={pack}",
            f"{cost.wall:.1f} s, {cost.peak_mb:.0f} MB, {calls} calls",
            cost.wall < 2 and cost.peak_mb < 300 and calls < 200,
        )


def reporting(work):
    cost = measure([*PREPKIT, "report", giant(work), "--to", work / "report.html"])
    report("A report on 10 TB", f"{cost.wall:.1f} s, {cost.peak_mb:.0f} MB", cost.wall < 10)


def slow_disk(work):
    (mount := work / "mount").mkdir()
    server = subprocess.Popen(
        [sys.executable, Path(__file__).with_name("slow_disk.py"), giant(work), mount]
    )
    steps = (
        "for _ in range(50): next(b)\nt = time.time()\n"
        "for _ in range(200): next(b)\nprint(time.time() - t)"
    )
    try:
        while not mount.is_mount() and server.poll() is None:
            time.sleep(0.1)
        if server.poll() is not None:
            sys.exit("The slow disk could not be mounted.")
        for pack in (None, "best_fit"):
            seconds = float(subprocess.check_output(script(mount, pack, steps)))
            speed = 200 * LOADING["batch_size"] * SEQ_LEN / seconds
            report(f"Tokens a second at 5 ms a call, pack={pack}", f"{speed:,.0f}", speed > 100_000)
    finally:
        subprocess.run(["umount", mount], check=False)  # which ends the server
        server.wait()


def epoch(work):
    output = giant_outputs.numbered(work / "numbered", small(work), 70_000, 24)
    batches, started = prepkit.loader(prepkit.load(output, numpy=True), 64), time.monotonic()
    ids = np.concatenate([batch["input_ids"][batch["attention_mask"] == 1] for batch in batches])
    is_once = np.array_equal(np.sort(ids), np.arange(70_000 * 24))
    report(
        "An epoch over 70,000 files",
        f"every token once: {is_once}, {time.monotonic() - started:.0f} s",
        is_once,
    )
    shutil.rmtree(output)


_ELEMENT = """
import sys, pathlib
from prepkit.launch.run import Run
from prepkit.launch.worker import shares_of
from prepkit.plan.bundles import parts_of
run = Run(pathlib.Path(sys.argv[1]))
stage = next(stage for stage in run.stages if stage.is_array and stage.items)
work = stage.items[shares_of(stage, 4)[0][0]].work
parts_of(run.folder, work.bundle) if stage.is_main else stage.tasks(work)
"""


def _watching(save_dir):
    """The share of a core and the megabytes that `status --watch` takes, once it has started."""
    command = [*PREPKIT, "status", "--watch", "--save-dir", save_dir]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as watch:
        ticks = []
        for seconds in (4, 20):
            time.sleep(seconds)
            ticks.append(sum(map(int, Path(f"/proc/{watch.pid}/stat").read_text().split()[13:15])))
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{watch.pid}/status").read_text())
        watch.terminate()
    return (ticks[1] - ticks[0]) / os.sysconf("SC_CLK_TCK") / 20, int(peak[1]) / 1024


def _planning(work, kind, flags):
    line = "The lamp was lit at dusk, and the fog came in.\n"
    (data := work / "lines.txt").write_text(line * PARTS)
    starts = []
    for parts in (8, PARTS):
        where = ["--save-dir", work / f"{kind}-{parts}"]
        held = ["--slice-mb", data.stat().st_size / parts / 2**20, "--sbatch", "hold", *where]
        cost = measure([*PREPKIT, "submit", "--data", data, *LM, *flags, *held])
        run = where[1] / ".prepkit/runs/run-1"
        try:
            starts.append(min(measure([sys.executable, "-c", _ELEMENT, run]) for _ in range(3)))
            if parts == PARTS:
                report(
                    f"Plan and queue 300,000 {kind} parts",
                    f"{cost.wall:.0f} s, {cost.peak_mb:.0f} MB",
                    cost.wall < 60,
                )
                (run / "built").mkdir(exist_ok=True)
                for number in range(1000):
                    (run / f"built/{number}.json").touch()
                core, peak = _watching(where[1])
                report(
                    "status --watch on them",
                    f"{core:.1%} of a core, {peak:.0f} MB",
                    core < 0.05 and peak < 150,
                )
        finally:
            measure([*PREPKIT, "cancel", *where])
    seconds, megabytes = starts[1].wall - starts[0].wall, starts[1].peak_mb - starts[0].peak_mb
    report(
        "An element's start, over that on 8 parts",
        f"{seconds:+.2f} s, {megabytes:+.0f} MB",
        seconds < 1 and megabytes < 150,
    )


def planning(work):
    _planning(work, "plain", ())
    _planning(work, "curated", CURATED)


def file_calls(work):
    """Real runs, with ten documents in a part and a copy among them."""
    calls = {}
    for kind, flags, parts in (("plain", (), 300), *(("curated", CURATED, n) for n in (300, 3000))):
        draws = (np.random.default_rng(n if n % 10 else n // 3) for n in range(10 * parts))
        lines = (" ".join(f"w{n}" for n in draw.integers(100, 999, 60)) for draw in draws)
        (data := work / "words.txt").write_text("".join(f"the {line} of.\n" for line in lines))
        save_dir, trace = work / f"calls-{kind}-{parts}", work / "trace"
        size = ("--slice-mb", data.stat().st_size / parts / 2**20, "--save-dir", save_dir)
        command = [*PREPKIT, "run", "--data", data, *LM, *flags, *size]
        measure(["strace", "--seccomp-bpf", "-fe", "trace=%file", "-o", trace, *command])
        with trace.open() as traced:
            calls[kind, parts] = sum(f"{save_dir}/" in line for line in traced)
        report(f"File calls a part, on {parts:,} {kind} parts", f"{calls[kind, parts] / parts:.0f}")
    ratio = calls["curated", 3000] / calls["curated", 300]
    report("File calls for ten times the curated parts", f"{ratio:.1f}×", ratio <= 12)


def preview(work):
    (folder := work / "hub/keeper/logs").mkdir(parents=True)
    texts = [np.random.default_rng(n).bytes(500).hex() for n in range(6000)]
    pq.write_table(pa.table({"text": texts}), first := work / "first.parquet", row_group_size=1000)
    for number in range(1000):
        (folder / f"train-{number:05d}-of-01000.parquet").hardlink_to(first)
    flags = ("--dataset", "keeper/logs", *LM, "--save-dir", small(work).parents[1])
    with servers.serve(servers.Hub, root=work / "hub") as hub:
        measure([*PREPKIT, "preview", *flags], os.environ | {"HF_ENDPOINT": hub.url})
    spans = [json.loads(f"[{span[6:].replace('-', ',')}]") for _, span in hub.fetched]
    files, megabytes = {name for name, _ in hub.fetched}, sum(b - a for a, b in spans) / 1e6
    report(
        "preview --dataset on 1,000 files of 6 MB",
        f"{megabytes:.1f} MB of {len(files)} file",
        len(files) == 1 and megabytes < 5,
    )


def mixing(work):
    rows = prepkit.load(small(work), numpy=True)

    def seconds(count):
        names, started = list(map(str, range(count))), time.process_time()
        schedule = {0: dict.fromkeys(names, 1), 10_000: {name: 1 + int(name) % 7 for name in names}}
        mixed = prepkit.mix(
            dict.fromkeys(names, rows), schedule=schedule, interpolation="cosine", stop="all"
        )
        next(iter(prepkit.loader(mixed)))
        return time.process_time() - started

    few, many = (min(seconds(count) for _ in range(3)) for count in (100, 1000))
    report(
        "A cosine mixture of 1,000 sources, over 100",
        f"{many:.2f} s, {many / few:.1f}×",
        many < 12 * few,
    )


if __name__ == "__main__":
    cases = {
        case.__name__: case
        for case in (opening, reporting, slow_disk, epoch, planning, file_calls, preview, mixing)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=lambda path: Path(path).resolve())
    parser.add_argument("--only", default=",".join(cases))
    args = parser.parse_args()
    args.work.mkdir(parents=True)
    print("| What | Measured |\n|---|--:|")
    for name in args.only.split(","):
        cases[name](args.work)
    print("\nMissed:" if missed else "\nEvery target holds.", *missed, sep="\n")
    sys.exit(bool(missed))
