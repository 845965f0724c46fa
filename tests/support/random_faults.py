"""Kills, time limits, and lost and cut files, at seeded random. The bytes must never change.

Usage: random_faults.py FOLDER FAULTS. Each attempt is forked from this process, which has
imported everything, so that the moments fall in the work and not in start-up.
"""

import os
import random
import shutil
import signal
import sys
import time
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path

import prepkit
import prepkit.export.pt
from prepkit.job.job_file import read_job_file
from prepkit.job.options import Job, overlay
from prepkit.launch.start import plan_job
from prepkit.launch.steps import perform
from prepkit.store import commit, switch
from support.purge import HARMS, content, varied_job

FAULTS_PER_ROUND = 5
folder, faults = Path(sys.argv[1]), int(sys.argv[2])
job_file, root = varied_job(folder), folder / "save"
draw, seen = random.Random(0), Counter()
commit.HEARTBEAT_SECONDS, commit.STALE_SECONDS, switch._PATIENCE_SECONDS = 0.1, 0.5, 0.1
os.environ.update(PATH="", TMPDIR=str(folder))  # no scheduler is asked to requeue these ids


def here():
    prepkit.prepare(job_file, save_dir=root, workers=2)


def as_an_element():
    os.environ.update(SLURM_JOB_ID="1", SLURM_CPUS_PER_TASK="2")
    run = plan_job(overlay(read_job_file(job_file)[0], Job(save_dir=str(root)))).hand_over()
    perform(run, "tokenize")


def attempt(work, sent=None, after=0.0):
    """Whether a signal reached it, and the seconds that it took."""
    started = time.monotonic()
    if not (child := os.fork()):
        status = 1
        try:
            os.setsid()
            work()
            status = 0
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(status)
    time.sleep(after)
    is_running = not os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if sent and is_running:
        os.kill(child, sent)
        if sent == signal.SIGUSR2:  # Slurm's warning, and then its limit
            time.sleep(0.2)
        with suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)
    status = os.waitpid(child, 0)[1]
    assert (sent and is_running) or not status, seen
    return is_running, time.monotonic() - started


def lose_the_outputs():
    shutil.rmtree(root / "bert", ignore_errors=True)


attempt(here)
clean, seconds = content(root), {}
for work in (here, as_an_element):
    lose_the_outputs()
    seconds[work] = attempt(work)[1]

while seen.total() < faults:
    if draw.random() < 0.5:
        lose_the_outputs()
    for fault in draw.choices(["kill", "time limit", *HARMS], [3, 2, 1, 1, 1], k=FAULTS_PER_ROUND):
        if fault in HARMS:
            HARMS[fault](draw.choice(sorted(path for path in root.rglob("*") if path.is_file())))
            seen[fault] += 1
            continue
        work = draw.choice([here, as_an_element]) if fault == "kill" else as_an_element
        sent = signal.SIGKILL if fault == "kill" else signal.SIGUSR2
        seen[fault] += attempt(work, sent, draw.uniform(0, seconds[work]))[0]
    attempt(here)
    found = content(root)
    assert found == clean, ({n for n in {*found, *clean} if found.get(n) != clean.get(n)}, seen)
    for old in sorted(root.glob(".prepkit/runs/run-*"), key=lambda p: int(p.name[4:]))[:-2]:
        shutil.rmtree(old)
print(dict(seen))
