"""Kills, time limits, and lost and cut files, at seeded random. The bytes must never change.

Usage: random_faults.py FOLDER FAULTS [SHAREDFS FAULT...]. Each attempt is forked from this process,
which has imported everything, so that the moments fall in the work and not in start-up. On a
network file system, each attempt is made through another client.
"""

import json
import os
import random
import shutil
import signal
import subprocess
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
from prepkit.store import commit, network, switch
from support import ROOT
from support.purge import HARMS, content, varied_job

FAULTS_PER_ROUND = 5
folder, faults = Path(sys.argv[1]), int(sys.argv[2])
sharedfs = Path(sys.argv[3]) if sys.argv[3:] else None
remembers_listings = sharedfs and not (sharedfs / "pid/master").exists()  # sshfs does
network_faults = sorted(sys.argv[4:])
roots = (
    [path / "save" for path in sorted(sharedfs.glob("mnt/*"))] if sharedfs else [folder / "save"]
)
job_file, root = varied_job(folder), roots[0]
draw, seen = random.Random(0), Counter()
commit.HEARTBEAT_SECONDS, commit.STALE_SECONDS, switch._PATIENCE_SECONDS = 0.1, 0.5, 0.1
network.RETRY_SECONDS = 0.1
os.environ.update(PATH="", TMPDIR=str(folder))  # no scheduler is asked to requeue these ids


def here():
    prepkit.prepare(job_file, save_dir=root, workers=2)


def as_an_element():
    os.environ.update(SLURM_JOB_ID="1", SLURM_CPUS_PER_TASK="2")
    run = plan_job(overlay(read_job_file(job_file)[0], Job(save_dir=str(root)))).hand_over()
    perform(run, "tokenize")


def pid_of(name):
    return int((sharedfs / "pid" / name).read_text())


def freeze_client():
    os.kill(pid_of(root.parent.name), signal.SIGSTOP)
    time.sleep(2 * commit.STALE_SECONDS)
    os.kill(pid_of(root.parent.name), signal.SIGCONT)


def crash_server():
    os.kill(pid_of("master"), signal.SIGKILL)
    time.sleep(0.5)
    subprocess.run(
        ["/bin/bash", ROOT / "tests/tools/sharedfs", "up", "stale", sharedfs], check=True
    )


DISTURBANCES = {"frozen client": freeze_client, "server crash": crash_server}


def attempt(work, sent=None, after=0.0, disturb=None):
    """Whether the fault reached it, and the seconds that it took."""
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
    if disturb and is_running:  # the work must ride it out
        disturb()
    if sent and is_running:
        os.kill(child, sent)
        if sent == signal.SIGUSR2:  # Slurm's warning, and then its limit
            time.sleep(0.2)
        with suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)
    status = os.waitpid(child, 0)[1]
    assert (sent and is_running) or not status, seen
    return is_running, time.monotonic() - started


def let_caches_expire():
    """No client can know of a purge while it remembers the file."""
    if sharedfs:
        time.sleep(float(os.environ["SHAREDFS_CACHE"]) + 0.3)


def lose_the_outputs():
    if remembers_listings:
        let_caches_expire()
    shutil.rmtree(root / "bert", ignore_errors=True)
    if remembers_listings:
        let_caches_expire()


attempt(here)
clean, seconds = content(root), {}
for work in (here, as_an_element):
    lose_the_outputs()
    seconds[work] = attempt(work)[1]

while seen.total() < faults:
    if draw.random() < 0.5:
        lose_the_outputs()
    kinds = {"kill": 3, "time limit": 2} | dict.fromkeys([*HARMS, *network_faults], 1)
    for fault in draw.choices(list(kinds), kinds.values(), k=FAULTS_PER_ROUND):
        root = draw.choice(roots)
        if fault in HARMS:
            let_caches_expire()
            HARMS[fault](draw.choice(sorted(path for path in root.rglob("*") if path.is_file())))
            seen[fault] += 1
            let_caches_expire()
            continue
        if fault in DISTURBANCES:
            lose_the_outputs()
            after = draw.uniform(0, seconds[here] / 2)
            seen[fault] += attempt(here, None, after, DISTURBANCES[fault])[0]
            continue
        work = draw.choice([here, as_an_element]) if fault == "kill" else as_an_element
        sent = signal.SIGKILL if fault == "kill" else signal.SIGUSR2
        seen[fault] += attempt(work, sent, draw.uniform(0, seconds[work]))[0]
    root = draw.choice(roots)
    attempt(here)
    found = content(root)
    assert found == clean, ({n for n in {*found, *clean} if found.get(n) != clean.get(n)}, seen)
    for old in sorted(root.glob(".prepkit/runs/run-*"), key=lambda p: int(p.name[4:]))[:-2]:
        shutil.rmtree(old)
print(json.dumps(seen))
