"""Runs whose jobs someone queues by hand, on the real test cluster."""

import json
import os
import sys
from pathlib import Path

import pytest
from support import READY, ROOT, output_bytes, prose, wait_until
from support.cluster import quick_on, slurm
from support.formats import write

import prepkit

pytestmark = pytest.mark.slurm

RELEASED = ROOT / "tests/released/slurm_templates"


@pytest.fixture
def queue(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    return lambda *words: slurm("sbatch", "--parsable", "-c1", *words).strip()


@pytest.fixture
def planned(cli, new_save_dir):
    flags = ("--tasks", "wnli", "--synthetic", "--format", "arrow")
    return cli("plan", *flags, "--save-dir", new_save_dir("a b")).stdout.strip()


def status(cli, *words):
    return json.loads(cli("status", *words, "--json").stdout)


@quick_on("plain")
def test_a_job_that_dies_before_prepkit_starts(cluster, cli, queue, planned):
    assert "No job of this run is queued or running" in cli("status", planned).stdout
    job = queue("--array=0-1", READY / "modules.sbatch", planned)
    wait_until(lambda: job not in slurm("squeue", "-t", "all"))  # Slurm has forgotten it
    found = status(cli, planned)
    (failure,) = found["failures"]
    assert (found["state"], failure["cause"]) == ("failed", "did not start")
    assert "module: command not found" in Path(failure["log"]).read_text()
    assert "module: command not found" in cli("logs", planned).stdout


def test_a_script_with_no_start_mark_is_found_while_slurm_knows_it(cli, queue, planned):
    queue("--array=0", RELEASED / "modules.sbatch", os.path.relpath(planned))
    (failure,) = status(cli, planned, "--watch")["failures"]
    assert "module: command not found" in Path(failure["log"]).read_text()


def test_an_array_with_gaps_does_everything_and_cuts_a_file_once(
    cli, queue, new_save_dir, tmp_path
):
    data = write(tmp_path, "d.jsonl.gz", prose(4000))
    flags = ("--data", data, "--recipe", "lm", "--slice-mb", 0.01, "--save-dir", new_save_dir())
    folder = Path(cli("plan", *flags).stdout.strip())
    queue("--array=0,3,7", READY / "cpu-array.sbatch", folder)
    found = status(cli, folder, "--watch")
    assert (found["state"], found["jobs"][0]["states"]) == ("done", {"COMPLETED": 3})
    logs = "".join(path.read_text() for path in folder.glob("logs/*.out"))
    assert (logs.count(" Cut "), logs.count(" Built ")) == (1, found["outputs"][0]["parts"])
    (clean,) = prepkit.prepare(
        data=data, recipe="lm", slice_mb=0.01, save_dir=new_save_dir()
    ).values()
    assert output_bytes(Path(found["outputs"][0]["path"])) == output_bytes(clean)


def test_a_cancelled_runs_queued_jobs_do_nothing(cli, queue, planned):
    seen = queue("--hold", READY / "cpu-array.sbatch", planned)
    unseen = queue("--hold", "--array=0", "--job-name=mine", READY / "cpu-array.sbatch", planned)
    assert f"Cancelled run-1 (job {seen})" in cli("cancel", planned).stdout
    slurm("scontrol", "release", unseen)
    wait_until(lambda: not {seen, unseen} & set(slurm("squeue", "-ho", "%F").split()))
    found = status(cli, planned)
    assert (found["state"], found["outputs"][0]["parts_done"]) == ("cancelled", 0)
    assert "has been cancelled. To go on: prepkit retry run-1" in cli("logs", planned).stdout


@pytest.mark.quick_one_in(2)
@pytest.mark.parametrize("scripts", [READY, RELEASED], ids=["ready", "released"])
def test_the_watch_waits_for_a_check_that_is_queued(cli, queue, planned, scripts):
    array = queue("--array=0-1", scripts / "cpu-array.sbatch", planned)
    seal = queue(f"--dependency=afterany:{array}", scripts / "seal.sbatch", planned)
    queue("-p", "gpu", f"--dependency=afterany:{seal}", scripts / "gpu-check.sbatch", planned)
    found = status(cli, seal, "--watch")  # by an id alone, from another folder
    assert [job["step"] for job in found["jobs"]] == ["tokenize", "seal", "check"]
    assert (found["state"], found["check"][:23]) == ("done", "The loader check passed")
