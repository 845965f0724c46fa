"""Faults on real clusters of these tests' own, one with accounting and one without.

Each case ends with the bytes of a clean run. Every case runs on both under `make test-all`.
"""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from support import PREPKIT, command, prose, wait_until, write_jsonl
from support.cluster import as_user, job_ids, quick_on, slurm
from support.faults import Gated
from support.marks import slow

pytestmark = pytest.mark.slurm


@quick_on("plain")
def test_kill_9(cluster, gated, cli):
    jobs = gated.held_job()
    gated.do("kill element")
    assert "2 of 5 parts are missing" in gated.ended()["outputs"][0]["error"]
    wait_until(lambda: jobs["tokenize"] not in slurm("squeue", "-t", "all"))
    assert [failure["cause"] for failure in gated.status()["failures"]] == ["killed"]
    gated.do("open")
    cli("submit", *gated.flags)
    gated.finishes()


@quick_on("accounting")
def test_a_worker_out_of_memory(cluster, gated, cli):
    gated.held_job("--mem", "1G")
    gated.do("kill worker")
    (failure,) = gated.ended()["failures"]
    assert (failure["cause"], failure["remedy"][-8:]) == ("out of memory", "--mem 2G")
    gated.do("open")
    jobs = job_ids(gated.paste(failure["remedy"]))
    assert "MinMemoryNode=2G" in slurm("scontrol", "show", "job", jobs["tokenize"])
    gated.finishes()


@quick_on("plain")
def test_scancel(cluster, gated, cli):
    slurm("scancel", *reversed(gated.held_job().values()))
    assert gated.ended()["state"] == "cancelled"
    assert not list(cluster.glob(f"state/*/local/*{gated.status()['jobs'][0]['id']}*"))
    gated.do("open")
    cli("retry", "--save-dir", gated.save_dir)
    gated.finishes()


@quick_on("accounting")
def test_scontrol_requeue(cluster, gated, cli):
    slurm("scontrol", "requeue", gated.held_job()["tokenize"])
    gated.wait_held()
    assert gated.status()["failures"] == []
    gated.finishes()


@quick_on("plain")
def test_a_real_time_limit_requeues(cluster, gated, cli):
    jobs = gated.held_job("--time", 1)
    gated.wait_held()
    assert "Restarts=1" in slurm("scontrol", "show", "job", jobs["tokenize"])
    gated.finishes()


@pytest.mark.slow
@quick_on("plain")
def test_one_element_of_four_runs_out_of_time_for_good(cluster, gated, cli):
    write_jsonl(gated.corpus / "3.jsonl", prose(200))
    array = job_ids(cli("submit", *gated.flags, "--max-jobs", 4, "--cpus", 1, "--time", 10))[
        "tokenize"
    ]
    for _ in range(2):  # the signal that Slurm sends near the limit, without the wait
        gated.wait_held()
        slurm("scancel", "--signal=USR2", f"{array}_0")
    status = gated.ended()
    assert status["jobs"][0]["states"] == {"COMPLETED": 3, "TIMEOUT": 1}
    (failure,) = status["failures"]
    assert (failure["cause"], failure["where"], failure["remedy"][-9:]) == (
        "time limit",
        [f"job {array}_0"],
        "--time 20",
    )
    gated.do("open")
    retried = gated.paste(failure["remedy"])
    assert "1 of 5 parts to build" in retried.stdout
    assert "an array" not in retried.stdout
    gated.finishes()


@quick_on("accounting")
@pytest.mark.parametrize("requeues", [True, slow(False)])
def test_a_node_crash(cluster, gated, cli, requeues):
    jobs = gated.held_job(*([] if requeues else ["--sbatch", "no-requeue"]))
    node = slurm("squeue", "-ho", "%N", "-j", jobs["tokenize"]).strip()
    os.kill(int((cluster / "pid" / node).read_text().split()[0]), signal.SIGKILL)
    if requeues:
        gated.wait_held()
    else:
        assert gated.ended()["failures"][0]["cause"] in ("dead node", "killed")
        gated.do("open")
        cli("retry", "--save-dir", gated.save_dir)
    gated.finishes()


@pytest.mark.slow
@quick_on("plain")
def test_concurrent_submissions(cluster, gated, cli):
    cli("submit", *gated.flags, "--dry-run")
    rivals = [
        subprocess.Popen([*PREPKIT, "submit", *gated.flags], stdout=subprocess.PIPE, text=True)
        for _ in range(3)
    ]
    assert sum("Queued job" in rival.communicate()[0] for rival in rivals) == 1
    overlapping = cli(
        "submit", *gated.flags, "--tasks", "wnli", "--synthetic-fallback", "--data-root", gated.gate
    )
    assert "is building some of the same outputs" in overlapping.stderr
    gated.do("open")
    assert gated.ended()["state"] == "done"
    assert gated.parts_built() == 5 + 3
    gated.assert_clean_bytes()


@pytest.mark.slow
@quick_on("plain")
def test_two_members_of_a_group(cluster, tmp_path_factory, new_save_dir, cli, monkeypatch):
    """Jobs of other users could not read this Python, so they run the local pool, on one node."""
    gated = Gated(tmp_path_factory.mktemp("group"), new_save_dir, cli, monkeypatch)
    cli("run", *gated.flags, "--dry-run")
    gated.gate.chmod(0o777)
    for folder in (gated.save_dir, gated.save_dir / ".prepkit"):
        os.chown(folder, 0, 4242)
        folder.chmod(0o2775)

    def as_member(uid, *flags):
        return subprocess.Popen(
            [*as_user(uid, 4242), *PREPKIT, "run", *gated.flags, *flags],
            umask=0o002,
            stderr=subprocess.PIPE,
            text=True,
        )

    first = as_member(4001)
    gated.wait_held()
    second = as_member(4002)
    assert any("Waiting for run-1" in second.stderr.readline() for _ in range(2))
    private = [path.stat() for path in Path("/tmp").glob("prepkit-job-*")]
    assert [found.st_mode & 0o777 for found in private if found.st_uid == 4001] == [0o700]
    gated.do("open")
    assert "Error" not in first.communicate()[1] + second.communicate()[1]
    assert (first.returncode, second.returncode) == (0, 0)
    assert gated.parts_built() == 5
    gated.assert_clean_bytes()
    assert (
        as_member(4002, "--seq-len", "32", "--format", "pt").wait() == 0
    )  # over the other's files
    assert not [path for path in Path("/tmp").glob("prepkit-job-*") if path.stat().st_uid > 4000]


@pytest.mark.tools
@quick_on("plain")
@pytest.mark.parametrize(
    "mode",
    ["hang", *map(slow, ("enosys", "enolck", "local"))],
)
def test_broken_locks(cluster, gated, broken_locks, mode):
    assert command("submit", *gated.flags, env=broken_locks(gated.save_dir, mode)).returncode == 0
    gated.finishes()


@pytest.mark.quick_one_in(2)
@pytest.mark.parametrize("cluster", ["accounting"], indirect=True)
@pytest.mark.parametrize(("limit", "elements"), [(3, [2, 1]), (1, [1])])
def test_more_work_than_the_qos_allows(cluster, gated, cli, limit, elements):
    slurm("sacctmgr", "-i", "add", "qos", f"few{limit}", f"MaxSubmitJobsPerUser={limit}")
    slurm("sacctmgr", "-i", "modify", "user", "root", "set", f"qos+=few{limit}")
    flags = ("submit", *gated.flags, "--qos", f"few{limit}", "--max-jobs", 5)
    wait_until(lambda: cli(*flags, "--dry-run").returncode == 0)
    assert f"Slurm allows only {limit}" in cli(*flags).stderr
    assert [job["elements"] for job in gated.status()["jobs"]] == elements
    gated.finishes()
