"""The watch. Slurm's real answers are covered on the cluster; here its silence and its size are."""

import subprocess

import pytest
from msgspec.structs import replace
from support import PREPKIT

from prepkit.cli import status_view
from prepkit.errors import InputError
from prepkit.job.options import Job
from prepkit.launch import survey
from prepkit.launch.records import Launch, SlurmJob
from prepkit.launch.slurm import scheduler
from prepkit.launch.slurm.scheduler import Element
from prepkit.launch.start import plan_job
from prepkit.launch.status.monitor import Monitor


@pytest.fixture
def queued(save_dir):
    run = plan_job(
        Job(all=True, models=["all"], synthetic=True, save_dir=str(save_dir))
    ).hand_over()
    run.save_launch(
        Launch(kind="slurm", jobs=[SlurmJob("tokenize", "7", "ours", 2000)], checks=True)
    )
    return run


def test_watching_2000_elements_is_one_call_in_30_s_and_survives_a_failed_one(queued, monkeypatch):
    ours = [
        Element(f"7_{n}", "RUNNING" if n < 5 else "PENDING", "Resources", "ours")
        for n in range(2000)
    ]
    answers, calls = [[*ours, Element("7", "RUNNING", "None", "a reused id")], None, ours], []

    def queue(uid, cluster):
        calls.append("squeue")
        return answers.pop(0)

    monkeypatch.setattr(survey, "SCHEDULER_SECONDS", 30)
    monkeypatch.setattr(scheduler, "queue", queue)
    monitor = Monitor(queued)
    for _ in range(3):
        (job,) = monitor.status().jobs
    assert (job.states, job.reason, calls) == (
        {"RUNNING": 5, "PENDING": 1995},
        "Resources",
        ["squeue"],
    )
    monkeypatch.setattr(survey, "SCHEDULER_SECONDS", 0)
    assert not monitor.status().ended
    assert monitor.status().state == "running"
    assert calls == ["squeue"] * 3


def test_the_view_fits_80_columns(queued, monkeypatch):
    monkeypatch.setattr(scheduler, "queue", lambda uid, cluster: None)
    status = Monitor(queued).status()
    outputs = [
        replace(output, model=f"{output.model}-base-multilingual") for output in status.outputs
    ]
    lines = status_view.overview(replace(status, outputs=outputs))
    assert max(line.cell_len for line in lines) <= 80
    assert sum(line.plain.count("pending*") for line in lines) == 17 * 6


def test_throughput_and_time_left(gated):
    process = subprocess.Popen(
        [*PREPKIT, "run", *gated.flags, "--workers", "1"], stdout=subprocess.DEVNULL
    )
    gated.wait_held()
    status = gated.status()
    watch = [*PREPKIT, "status", "--watch", "--save-dir", gated.save_dir]
    watcher = subprocess.Popen(watch, stdout=subprocess.PIPE, text=True)
    assert "3/5 parts" in watcher.stdout.readline()
    gated.do("open")
    assert status["megabytes_per_second"] > 0 < status["seconds_left"]
    assert "done, 1 of 1 output done" in watcher.communicate()[0]
    assert (process.wait(), watcher.returncode) == (0, 0)


@pytest.mark.parametrize(
    ("text", "minutes"),
    [
        ("90", 90),
        ("1:30", 2),
        ("00:30:00", 30),
        ("1-0", 1440),
        ("1-2:30", 1590),
        ("2-00:00:01", 2881),
    ],
)
def test_slurms_forms_of_time(text, minutes):
    assert scheduler.parse_minutes(text) == minutes
    with pytest.raises(InputError):
        scheduler.parse_minutes(f"{text}x")
