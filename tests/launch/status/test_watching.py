"""What status shows of elements, from where, and whether its remedies work."""

import io
import json
import os
import pathlib
import re
import time
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from rich.console import Console
from support import wait_until
from support.cluster import job_ids, slurm
from support.marks import slow

from prepkit.cli import runs
from prepkit.job.options import Job
from prepkit.launch.start import plan_job
from prepkit.launch.status import elements
from prepkit.launch.status.monitor import Monitor


@pytest.mark.slow
@pytest.mark.slurm
def test_an_element_that_hangs_is_shown_and_marked_from_any_folder(gated, cli, monkeypatch):
    job = gated.held_job("--max-jobs", 2, "--time", 10)["tokenize"]
    hung = wait_until(
        lambda: [e for e in gated.status()["elements"] if "3.jsonl" in str(e["working_on"])]
    )[0]
    assert (hung["node"][0], hung["limit_seconds"], hung["stalled"]) == ("n", 600, False)
    assert 0 <= hung["seconds_since_part"] <= hung["elapsed_seconds"] + 2 < 100
    assert f"Starting on {hung['working_on'][0]}" in pathlib.Path(hung["log"]).read_text()

    monkeypatch.chdir("/")
    monkeypatch.setattr(elements, "time", SimpleNamespace(time=lambda: time.time() + 120))
    printed = slurm(
        "squeue", "--me", "-ho", "%i", "-j", ",".join(j["id"] for j in gated.status()["jobs"])
    )
    for name in [*printed.split(), job, f"{job}_[0-1%2]", f"{hung['id']}.0"]:
        shown = cli("status", name).stdout
        assert shown.startswith(f"In {gated.save_dir}\nrun-1: running")
    assert f"Stalled: {hung['id']} on {hung['node']}, no part for 2 min" in shown
    assert f"2 min of 10 min on {hung['node']}" in shown
    table = cli("status", job, "--elements").stdout
    assert re.search(rf"{hung['id']} +tokenize +stalled +{hung['node']} .*3.jsonl", table)
    assert "belongs to a run in" in cli("status", job, "--save-dir", gated.gate).stderr
    gated.finishes()


@pytest.mark.slow
@pytest.mark.slurm
@pytest.mark.parametrize("cluster", ["accounting"], indirect=True)
def test_a_job_that_slurm_has_purged_is_found_by_accounting(cluster, gated, cli):
    gated.do("open")
    job = job_ids(cli("submit", *gated.flags, "--wait"))["tokenize"]
    wait_until(lambda: job not in slurm("squeue", "-t", "all"))
    assert json.loads(cli("status", f"{job}_0", "--json").stdout)["state"] == "done"
    assert "Give the run's --save-dir" in cli("status", "1").stderr


@pytest.mark.slurm
@pytest.mark.parametrize(
    ("flags", "added"),
    [(("--mem", "20G"), "--mem 32000M"), slow(("--partition", "whole"), "--cpus 1")],
)
def test_the_remedy_for_memory_is_one_that_slurm_takes(gated, flags, added):
    gated.held_job(*flags)
    gated.do("kill worker")
    (failure,) = gated.ended()["failures"]
    assert failure["remedy"].endswith(added)
    gated.do("open")
    assert gated.paste(failure["remedy"]).returncode == 0
    gated.finishes()


@pytest.mark.slow
@pytest.mark.slurm
def test_the_remedy_for_time_keeps_to_the_partitions_limit(gated):
    job = gated.held_job("--partition", "short", "--sbatch", "no-requeue")["tokenize"]
    slurm("scancel", "--signal=USR2", job)
    (failure,) = gated.ended()["failures"]
    assert "That was the partition's limit" in failure["message"]
    gated.do("open")
    assert gated.paste(failure["remedy"]).returncode == 0
    gated.finishes()


def test_a_short_screen_shows_failures_and_live_work_first(save_dir):
    job = Job(all=True, models=["all"], synthetic=True, save_dir=str(save_dir))
    status = Monitor(plan_job(job).hand_over()).status()
    states = ["done"] * (len(status.outputs) - 2) + ["running", "failed"]
    outputs = [replace(o, state=state) for o, state in zip(status.outputs, states, strict=True)]
    monitor = SimpleNamespace(wait=lambda redraw: redraw(replace(status, outputs=outputs)))
    console = Console(file=io.StringIO(), force_terminal=True, width=80, height=10, no_color=True)
    runs._watch_live(monitor, console, lambda _: [])
    first_screen = console.file.getvalue().partition("...")[0]
    assert "failed*" in first_screen
    assert re.search(r"0/\d\*", first_screen)


@pytest.mark.with_check
def test_a_good_run_is_not_called_failed_while_nfs_denies_its_files(gated, cli, monkeypatch):
    """The head node goes on saying "no such file" until the folder is listed."""
    gated.do("open")
    cli("run", *gated.flags, "--test")
    run = gated.save_dir / ".prepkit/runs/run-1"
    denied = {
        run / "sealing.json",
        run / "check.json",
        gated.output.parent,
        gated.output / "manifest.json",
    }

    def denying(real, lists=False):
        def call(path, *rest, **options):
            if isinstance(path, os.PathLike | str):
                if denied & {(found := pathlib.Path(path)), *found.parents}:
                    raise FileNotFoundError(2, "cached", path)
                denied.difference_update([p for p in denied if lists and p.parent == found])
            return real(path, *rest, **options)

        return call

    for module, name in ((os, "stat"), (io, "open"), (os, "listdir"), (os, "scandir")):
        monkeypatch.setattr(module, name, denying(getattr(module, name), lists="dir" in name))
    assert not (gated.output / "manifest.json").exists()
    status = gated.status()
    assert (status["state"], status["check"][:23]) == ("done", "The loader check passed")
    assert not denied
