"""Slurm as sites set it up: hidden and closed partitions, preemption, scratch, wrappers."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import PREPKIT, READY, command, output_bytes, prose, wait_until, write_jsonl
from support.cluster import as_user, inside, job_ids, quick_on, slurm, status_of, wrap_tool

pytestmark = pytest.mark.slurm

SMALL = ("--tasks", "wnli", "--synthetic", "--format", "arrow", "--max-jobs", 1, "--cpus", 1)
NO_ANSWER = "echo 'error: Socket timed out on send/recv operation' >&2; exit 1"


def shown(job):
    return slurm("scontrol", "show", "job", job)


def queued_of(jobs):
    return set(jobs) & set(slurm("squeue", "--all", "-ho", "%F").split())


@pytest.mark.slow
@quick_on("plain")
def test_a_user_sees_and_cancels_jobs_in_a_hidden_partition(cluster, tmp_path):
    if (cluster / "slurmdbd.conf").exists():
        slurm("sacctmgr", "-i", "add", "user", "nobody", "account=root")
    tmp_path.chmod(0o777)

    def nobody(*words):
        words = [*inside(cluster), *as_user(65534, 65534), *map(str, words)]
        return subprocess.run(words, cwd=tmp_path, capture_output=True, text=True).stdout

    # Held, as that user's jobs could not read this Python.
    submit = (*PREPKIT, "submit", *SMALL, "--partition", "hidden", "--sbatch", "hold")
    wait_until(lambda: "Queued job" in nobody(*submit))
    assert nobody("squeue", "--noheader", "--me") == ""
    status = json.loads(nobody(*PREPKIT, "status", "--json"))
    ids = [job["id"] for job in status["jobs"]]
    assert (status["state"], len(queued_of(ids))) == ("pending", 3)
    assert "Nothing to queue: run-1" in nobody(*submit)
    assert "Cancelled run-1" in nobody(*PREPKIT, "cancel")
    assert not queued_of(ids)


@quick_on("plain")
@pytest.mark.slow
def test_preemption_with_a_grace_time_requeues(cluster, gated):
    job = gated.held_job("--partition", "spare")["tokenize"]
    slurm("sbatch", "--nodelist=n1", "--cpus-per-task=4", "--output=/dev/null", "--wrap=true")
    wait_until(lambda: not list(cluster.glob(f"state/n1/local/prepkit-job-{job}-*")))
    assert gated.status()["failures"] == []
    gated.wait_held()
    assert "Restarts=1" in shown(job)
    gated.finishes()


@pytest.fixture
def warns_of_preemption(cluster):
    """Slurm then sends a job's own warning signal in place of SIGTERM."""
    settings = cluster / "slurm.conf"
    usual = settings.read_text()
    settings.write_text(f"{usual}SlurmctldParameters=preempt_send_user_signal\n")
    slurm("scontrol", "reconfigure")
    yield
    settings.write_text(usual)
    slurm("scontrol", "reconfigure")


@pytest.mark.slow
@quick_on("plain")
def test_a_warning_of_preemption_is_no_time_limit(cluster, warns_of_preemption, gated):
    job = gated.held_job("--partition", "spare")["tokenize"]
    slurm("sbatch", "--nodelist=n1", "--cpus-per-task=4", "--output=/dev/null", "--wrap=true")
    wait_until(lambda: not list(cluster.glob(f"state/n1/local/prepkit-job-{job}-*")))
    gated.wait_held()
    logged = "".join(log.read_text() for log in gated.save_dir.glob(".prepkit/runs/*/logs/*.out"))
    assert "Preempted" in logged and "time limit" not in logged
    gated.finishes()


def test_a_job_whose_submission_got_no_answer_is_found_by_its_name(
    cli, save_dir, tmp_path, monkeypatch
):
    loses_answer = (
        f'[[ $* == *--test-only* ]] || {{ {shutil.which("sbatch")} "$@" >/dev/null; {NO_ANSWER}; }}'
    )
    wrap_tool(tmp_path / "bin", monkeypatch, "sbatch", before=loses_answer)
    result = cli("submit", *SMALL, "--sbatch", "hold", "--save-dir", save_dir)
    jobs = job_ids(result).values()
    assert (result.returncode, len(queued_of(jobs))) == (0, 3), result
    assert cli("cancel", "--save-dir", save_dir).returncode == 0
    assert not queued_of(jobs)


def test_a_plain_script_may_work_on_a_run_that_was_submitted(cli, save_dir, sbatch):
    assert cli("submit", *SMALL, "--sbatch", "hold", "--save-dir", save_dir).returncode == 0
    folder = save_dir / ".prepkit/runs/run-1"
    small = ("--array=0", "--cpus-per-task=1", "--mem=2G")
    assert sbatch(*small, READY / "cpu-array.sbatch", folder) == 0
    status = status_of(cli, save_dir)
    assert [element["state"] for element in status["elements"]].count("COMPLETED") == 1
    assert "run-1" in cli("runs", "--save-dir", save_dir).stdout
    assert cli("cancel", "--save-dir", save_dir).returncode == 0


def test_a_job_that_can_never_start_is_named_with_a_remedy(cli, save_dir):
    jobs = job_ids(cli("submit", *SMALL, "--sbatch", "begin=now+1hour", "--save-dir", save_dir))
    slurm("scontrol", "update", f"job={jobs['tokenize']}", "Partition=short", "StartTime=now")
    wait_until(lambda: "Reason=PartitionTimeLimit" in shown(jobs["tokenize"]), 30)
    (warning,) = status_of(cli, save_dir)["warnings"]
    assert "will never start" in warning and "--time" in warning
    assert cli("cancel", "--save-dir", save_dir).returncode == 0


def test_a_run_that_has_ended_tells_what_it_used_and_where_its_outputs_are(cli, save_dir):
    where = ("--partition", "gpuonly", "--gpus", 1, "--save-dir", save_dir)
    assert cli("submit", *SMALL, *where).stdout
    shown = cli("status", "--watch", "--save-dir", save_dir).stdout
    assert shown.rstrip().endswith(str(save_dir / "bert/glue_wnli"))
    assert re.search(r"(?m)^tokenize +[\d.]+ s of [\d.]+ s +\d+ MB +2,048 MB +1$", shown), shown
    usages = {job["step"]: job["usage"] for job in status_of(cli, save_dir)["jobs"]}
    assert [usage["idle_gpus"] for usage in usages.values()] == [1, 1, 0]
    assert usages["check"]["peak_megabytes"] > usages["seal"]["peak_megabytes"] > 30  # with torch


# A container in little: another root, which has what Python needs, and a mark.
CONTAINER = """#!/bin/sh -e
[ "$1" = inside ] || exec unshare --mount "$0" inside "$@"
shift
root=$(mktemp -d /dev/shm/root.XXXXXX)
mount -t tmpfs root "$root"
for folder in /*/; do
    mkdir "$root$folder"
    mount --rbind "$folder" "$root$folder"
done
touch "$root/in-a-container"
exec chroot "$root" env PYTHONPATH={folder} "$@"
"""
NOTES_ITS_ROOT = """
import os
with open({notes!r}, "a") as notes:
    print(os.environ["SLURM_JOB_NAME"].split("-")[1], os.path.exists("/in-a-container"), file=notes)
"""


def test_a_profile_starts_every_jobs_python_in_its_container(cli, save_dir, tmp_path, monkeypatch):
    notes, wrapper = tmp_path / "notes", tmp_path / "my container"
    wrapper.write_text(CONTAINER.format(folder=tmp_path))
    wrapper.chmod(0o755)
    (tmp_path / "sitecustomize.py").write_text(NOTES_ITS_ROOT.format(notes=str(notes)))
    (tmp_path / "site.toml").write_text(f"[slurm]\npython = '\"{wrapper}\" {sys.executable}'")
    monkeypatch.setenv("PREPKIT_PROFILE", str(tmp_path / "site.toml"))
    result = cli("submit", *SMALL, "--wait", "--save-dir", save_dir)
    assert result.returncode == 0, result
    assert set(notes.read_text().splitlines()) == {"tokenize True", "seal True", "check True"}
    assert f"exec '{wrapper}' {sys.executable} -P -m prepkit work" in cli("sbatch").stdout


@pytest.mark.slow
def test_every_job_asks_for_the_scratch_that_it_uses(cli, save_dir, tmp_path, monkeypatch):
    (tmp_path / "site.toml").write_text(f"""
partition = "cpu"
check_partition = "gpu"
gres = "lscratch:20"
local_dir = "$LSCRATCH"
setup = ['! scontrol show job $SLURM_JOB_ID | grep lscratch:20 || export LSCRATCH={tmp_path}/l']
""")
    monkeypatch.setenv("PREPKIT_PROFILE", str(tmp_path / "site.toml"))
    result = cli("submit", *SMALL, "--wait", "--save-dir", save_dir)
    assert (result.returncode, "Warning: --" in result.stdout) == (0, False), result
    assert "gpu:1" in shown(job_ids(result)["check"])

    doctor = command("doctor", "--save-dir", save_dir, env={"HF_HUB_OFFLINE": "1"})
    in_job, _, in_check = doctor.stdout.partition("In a job in the check's partition")
    assert (doctor.returncode, doctor.stdout.count(f"local space: {tmp_path}/l")) == (0, 2), doctor
    assert ("cuda" in in_job, "CPU build" in in_check) == (False, True)
    assert "--check-partition" not in doctor.stdout


@quick_on("accounting")
def test_the_check_waits_for_a_drained_node_and_the_work_does_not(cluster, cli, save_dir):
    slurm("scontrol", "update", "nodename=g1", "state=drain", "reason=repair")
    try:
        jobs = job_ids(cli("submit", *SMALL, "--check-partition", "gpu", "--save-dir", save_dir))
        wait_until(lambda: status_of(cli, save_dir)["outputs"][0]["state"] == "done")
        wait_until(
            lambda: status_of(cli, save_dir)["jobs"][-1]["reason"] not in (None, "Dependency")
        )
        assert "gpu:1" in shown(jobs["check"])
        assert "prepkit-trial" not in slurm("squeue", "-ho", "%j")
    finally:
        slurm("scontrol", "update", "nodename=g1", "state=resume")
    assert "The loader check passed" in cli("status", "--watch", "--save-dir", save_dir).stdout


def test_with_a_closed_check_partition_the_check_runs_on_a_cpu(cli, save_dir):
    result = cli("submit", *SMALL, "--check-partition", "closed", "--wait", "--save-dir", save_dir)
    assert result.returncode == 0, result
    assert "GPU not checked: Slurm refuses the check job in partition closed: " in result.stdout


def test_a_check_that_cannot_be_queued_does_not_end_the_work(cli, save_dir, tmp_path, monkeypatch):
    reading = '[[ $* != */dev/stdin* ]] || { script=$(cat); exec <<<"$script"; }'
    refusal = f"[[ $script != *prepkit-check* ]] || {{ {NO_ANSWER}; }}"
    wrap_tool(tmp_path, monkeypatch, "sbatch", f"{reading}\n{refusal}")
    result = cli("submit", *SMALL, "--wait", "--save-dir", save_dir)
    assert (result.returncode, list(job_ids(result))) == (0, ["tokenize", "seal"]), result
    assert "the check was not run. sbatch failed: Socket timed out" in result.stdout


@pytest.mark.slow
@quick_on("plain")
def test_the_last_element_requeues_only_itself(cluster, gated, cli):
    write_jsonl(gated.corpus / "3.jsonl", ["held"])
    array = job_ids(cli("submit", *gated.flags, "--max-jobs", 5, "--cpus", 1))["tokenize"]
    gated.wait_held()
    assert f"JobId={array} " in shown(f"{array}_4")
    wait_until(lambda: gated.status()["jobs"][0]["states"].get("COMPLETED") == 4)
    slurm("scancel", "--signal=USR2", f"{array}_4")
    gated.wait_held()
    gated.finishes()
    logs = Path(gated.status()["logs"])
    starts = [(logs / f"{array}_{n}_0_log.out").read_text().count("of 5 on") for n in range(5)]
    assert starts == [1, 1, 1, 1, 2]


@pytest.mark.slow
def test_a_site_that_refuses_mem(cli, save_dir):
    flags = ("submit", *SMALL[:-2], "--partition", "whole", "--save-dir", save_dir)
    assert "must not ask for any" in cli(*flags, "--mem", "1G", "--omit", "mem").stderr
    by_itself = cli(*flags, "--dry-run")
    assert "so it names none" in by_itself.stderr
    assert "--mem" not in by_itself.stdout
    omit = ("--omit", "mem,time,cpus,gres,nodes,ntasks-per-node,requeue,signal,open-mode")
    script = cli(*flags, *omit, "--dry-run").stdout
    assert set(re.findall(r"#SBATCH --([a-z-]+)", script)) == {"job-name", "partition", "output"}
    assert cli(*flags, *omit, "--wait").returncode == 0
    assert "Did you mean 'mem'?" in cli(*flags, "--omit", "memory").stderr


@pytest.mark.parametrize("cluster", ["accounting"], indirect=True)
@pytest.mark.parametrize("way", ["variable", "flag", "neither"])
def test_every_command_asks_the_cluster_of_the_submission(
    cluster, cli, save_dir, tmp_path, monkeypatch, way
):
    for tool in ("squeue", "scancel"):
        wrap_tool(tmp_path, monkeypatch, tool, f'echo "$1" >>{tmp_path}/calls')
    monkeypatch.setenv(
        "SLURM_CLUSTERS", {"variable": "prepkit", "flag": "x", "neither": "x,y"}[way]
    )
    flags = ("--sbatch", "hold", *("--sbatch", "clusters=prepkit") * (way == "flag"))
    result = cli("submit", *SMALL, *flags, "--save-dir", save_dir)
    assert ("needs one cluster" in result.stderr) == (way == "neither")
    monkeypatch.setenv("SLURM_CLUSTERS", "elsewhere")
    assert status_of(cli, save_dir)["jobs"][0]["reason"] == "JobHeldUser"
    assert cli("cancel", "--save-dir", save_dir).returncode == 0
    named = {call == "--clusters=prepkit" for call in (tmp_path / "calls").read_text().split()}
    assert named == {way != "neither"}
    monkeypatch.delenv("SLURM_CLUSTERS")
    assert not queued_of(job_ids(result).values())


@pytest.mark.slow
def test_banners_and_unanswered_questions_end_no_work(cli, save_dir, tmp_path, monkeypatch):
    tools = tmp_path / "bin"
    banner = "echo '--- Welcome | 2026 | 1 | 2 ---'; echo 'Verifying your quota: 12'"
    wrap_tool(
        tools,
        monkeypatch,
        "sbatch",
        f"{banner}\n[[ $1 != --test-only ]] || {{ {NO_ANSWER}; }}",
        banner,
    )
    for tool in ("scontrol", "sinfo", "squeue", "sacct"):
        wrap_tool(tools, monkeypatch, tool, NO_ANSWER)
    where = ("--partition", "gpu", "--save-dir", save_dir)
    assert cli("submit", *SMALL, *where, "--wait").returncode == 0
    doctor = command("doctor", *where, env={"HF_HUB_OFFLINE": "1"})
    assert "the node reads and writes the save folder" in doctor.stdout

    jobs = job_ids(cli("submit", *SMALL, *where, "--seq-len", 9, "--sbatch", "hold"))
    assert "Slurm does not answer" in status_of(cli, save_dir)["warnings"][0]
    assert cli("cancel", "--save-dir", save_dir).returncode == 0
    (tools / "squeue").unlink()
    assert not queued_of(jobs.values())


@pytest.mark.slow
def test_other_data_for_an_output_under_way_is_refused_at_once(gated, cli, tmp_path):
    other = ("--data", write_jsonl(tmp_path / "d.jsonl", prose(3)), "--name", "corpus")
    other += ("--recipe", "lm", "--save-dir", gated.save_dir)
    unqueued = cli("plan", *other).stdout.strip()
    gated.held_job()
    for verb in ("submit", "run", "plan"):
        refused = cli(verb, *other)
        assert (refused.returncode, job_ids(refused)) == (2, {})
        assert "once run-2 has built that. Add --overwrite" in refused.stderr
    gated.finishes()

    # A run that was only planned is refused at its seal, and its remedy works.
    subprocess.run(["srun", *PREPKIT, "work", unqueued, "tokenize"], check=False)
    (failure,) = gated.status("run-1")["failures"]
    before = output_bytes(gated.output)
    assert gated.paste(failure["remedy"], "--wait").returncode == 0
    assert output_bytes(gated.output) != before


@pytest.mark.slow
def test_status_tells_of_a_setup_line_that_failed(cli, save_dir):
    lines = ["if true; then", "  export TOKEN=hush", "fi", "no-such-module hush && true", "true"]
    flags = [word for text in lines for word in ("--setup", text)]
    result = cli("submit", *SMALL, *flags, "--wait", "--save-dir", save_dir)
    (warning,) = status_of(cli, save_dir)["warnings"]
    assert warning.startswith("--setup line 4 failed with status 127 in job ")
    assert (result.returncode, warning in result.stdout, "hush" in result.stdout) == (
        0,
        True,
        False,
    )

    cli("submit", *SMALL, "--setup", "exit 3", "--seq-len", 9, "--wait", "--save-dir", save_dir)
    failure = status_of(cli, save_dir)["failures"][0]
    assert (failure["cause"], Path(failure["log"]).exists()) == ("did not start", True)
