"""What prepkit asks of a file server, and how long ranks wait on one.

    python benchmarks/network.py WORK [--only calls,ranks] [--parts 5000]

It needs strace, the test cluster and its network file system. It exits 1 if a target is missed.
"""

import argparse
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import prepkit

PREPKIT = [sys.executable, "-m", "prepkit"]
STRACE = ["strace", "--seccomp-bpf", "-fe", "trace=%file"]
CURATED = ("--dedup", "near")
RANKS = 64
missed = []


def report(what, value, holds=True):
    print(f"| {what} | {value} |", flush=True)
    missed.extend([what] * (not holds))


def call(*words):
    return subprocess.run(list(map(str, words)), check=True, capture_output=True, text=True).stdout


def calls_in(trace, save_dir):
    with trace.open() as lines:
        return sum(f"{save_dir}/" in line for line in lines)


def job_of(work, parts):
    """Two documents in each part, with copies among them."""
    draws = (np.random.default_rng(n if n % 10 else n // 3) for n in range(2 * parts))
    lines = (" ".join(f"w{n}" for n in draw.integers(100, 999, 40)) for draw in draws)
    (data := work / "words.txt").write_text("".join(f"{line}\n" for line in lines))
    return "--data", data, "--recipe", "text", "--slice-mb", data.stat().st_size / parts / 2**20


_TICKS = """
import os, sys, pathlib
from prepkit.launch.run import Run
from prepkit.launch.status.monitor import Monitor
monitor = Monitor(Run(pathlib.Path(sys.argv[1])))
monitor.status()
os.access("TICK", 0)
monitor.status()
"""


def status_ticks(work, job):
    calls = {}
    for kind, flags in (("plain", ()), ("curated", CURATED)):
        where = "--save-dir", work / f"tick-{kind}"
        call(*PREPKIT, "submit", *job, *flags, "--sbatch", "hold", *where)
        trace = work / "trace"
        call(*STRACE, "-o", trace, sys.executable, "-c", _TICKS, where[1] / ".prepkit/runs/run-1")
        call(*PREPKIT, "cancel", *where)
        calls[kind] = trace.read_text().partition('"TICK"')[2].count(f'"{where[1]}/')
    report(
        "File calls of a status tick, plain and curated",
        f"{calls['plain']} and {calls['curated']}",
        0 < calls["curated"] <= 3 * calls["plain"],
    )


def _traced_run(work, job, way, elements):
    """Return the file calls of each array element of a curated run."""
    folder = work / f"{way}-{elements}"
    folder.mkdir()
    wrapper = folder / "python"
    trace = f"{shlex.quote(str(folder))}/trace-$SLURM_ARRAY_JOB_ID-$SLURM_ARRAY_TASK_ID"
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.join(STRACE)} -o {trace} {sys.executable} "$@"\n')
    wrapper.chmod(0o755)
    save_dir = folder / "out"
    flags = (*job, *CURATED, "--save-dir", save_dir, "--python", wrapper)
    flags += ("--max-jobs", elements, "--cpus", 1)
    if way == "submit":
        call(*PREPKIT, "submit", *flags, "--wait")
    else:
        (folder / "job.sh").write_text(call(*PREPKIT, "sbatch", *flags))
        call("sbatch", "--wait", "--output=/dev/null", folder / "job.sh")
    return [calls_in(path, save_dir) for path in folder.glob("trace-?*-?*")]


def calls(work, parts):
    job = job_of(work, parts)
    status_ticks(work, job)
    for way in ("submit", "sbatch"):
        few, many = (_traced_run(work, job, way, elements) for elements in (4, 16))
        report(
            f"File calls of the busiest element under {way}, in arrays of 4 and 16",
            f"{max(few):,} and {max(many):,}",
            max(many) <= max(few),
        )
        report("Those of all the elements together", f"{sum(few):,} and {sum(many):,}")


def ranks(work, _):
    """They are forked when all is imported, so that two cores can start 64 of them at once."""
    top = Path(os.environ["TESTCLUSTER_SHAREDFS"])
    clients = sorted((top / "mnt").iterdir())
    name = f"ranks-{os.getpid()}"
    lengths = np.random.default_rng(0).integers(1, 40, 2_000_000)
    (data := work / "short.txt").write_text("".join(" a" * length + "\n" for length in lengths))
    flags = ("--recipe", "lm", "--models", "gpt2", "--save-dir", top / "shared" / name)
    call(*PREPKIT, "run", "--data", data, *flags)
    load = prepkit.load

    reading, writing = os.pipe()
    started = time.monotonic()
    for rank in range(RANKS):
        if not os.fork():
            output = clients[rank % len(clients)] / name / "gpt2/short"
            if len(load(output, seq_len=512, pack="best_fit", numpy=True)):
                os.write(writing, f"{time.monotonic() - started}\n".encode())
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as times:
        ready = sorted(map(float, times))
    report(
        f"{len(ready)} ranks on {len(clients)} clients first use a packing: the first and last",
        f"{ready[0]:.1f} s and {ready[-1]:.1f} s",
        len(ready) == RANKS and ready[-1] - ready[0] < 5,
    )


if __name__ == "__main__":
    cases = {case.__name__: case for case in (calls, ranks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=lambda path: Path(path).resolve())
    parser.add_argument("--only", default=",".join(cases))
    parser.add_argument("--parts", type=int, default=5000)
    args = parser.parse_args()
    args.work.mkdir(parents=True)
    print("| What | Measured |\n|---|--:|")
    for case in args.only.split(","):
        cases[case](args.work, args.parts)
    print("\nMissed:" if missed else "\nEvery target holds.", *missed, sep="\n")
    sys.exit(bool(missed))
