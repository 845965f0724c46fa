"""Submission, on the real test cluster."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import (
    MIRROR,
    PREPKIT,
    ROOT,
    command,
    manifest,
    output_bytes,
    prose,
    wait_until,
    write_jsonl,
)
from support.cluster import job_ids, slurm, status_of
from support.formats import write
from support.mirrors import write_glue
from support.recording import checksums, without_squad

import prepkit

pytestmark = pytest.mark.slurm

SMALL = ("--tasks", "sst2", "--synthetic", "--format", "arrow")


@pytest.fixture
def save_dir(new_shared_save_dir):
    return new_shared_save_dir()


@pytest.mark.slow
@pytest.mark.data
def test_every_benchmark_and_tokenizer(cli, save_dir, tmp_path):
    local = Path(os.environ["TESTCLUSTER_DIR"])
    what = ("--all", "--data-root", MIRROR, "--limit", 100)
    cli("run", *what, "--save-dir", save_dir, "--dry-run")  # stages, so no cache is needed below
    caches = {
        name: str(tmp_path / name)
        for name in ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HOME")
    }
    submit = ("submit", *what, "--partition", "gpu", "--save-dir", save_dir)

    result = command(*submit, "--wait", env=caches)

    assert result.returncode == 0, result.stderr
    assert "done, 68 of 68 outputs done" in result.stdout
    assert "GPU not checked: torch" in result.stdout  # the cluster's GPUs are not real
    jobs = {step: slurm("scontrol", "show", "job", job) for step, job in job_ids(result).items()}
    assert jobs["tokenize"].count("ArrayTaskId=") > 1
    assert all("NodeList=g1" in shown for shown in jobs.values())
    assert [step for step, shown in jobs.items() if "gpu:1" in shown] == ["check"]
    logs = "".join(path.read_text() for path in save_dir.glob(".prepkit/runs/*/logs/*.out"))
    folders = re.findall(r"temporary files are in (\S+)", logs)
    assert len(set(folders)) == len(folders) == jobs["tokenize"].count("ArrayTaskId=") + 2
    assert {Path(folder).parent for folder in folders} == {local / "local"}
    assert list(tmp_path.iterdir()) == []
    wait_until(lambda: not list(local.glob("state/g1/local/*")))

    again = command(*submit, env={"PYTHONHASHSEED": "3"}, cwd=tmp_path)
    assert "Nothing to queue" in again.stdout
    assert not job_ids(again)

    released = without_squad(json.loads((ROOT / "tests/released/record.json").read_bytes())["real"])
    assert checksums({name: save_dir / name for name in released}) == released


@pytest.mark.slow
def test_every_recipe_gives_the_bytes_that_it_gives_here(save_dir, new_save_dir):
    sample, template = ROOT / "jobs/sample", {"chat_template": ROOT / "jobs/sample/chat.jinja"}
    jobs = {
        "bert": {
            "mlm": "logbook",
            "nsp": "logbook",
            "qa": "questions",
            "choice": "quiz",
            "ner": "sightings",
            "embed": "alike",
        },
        "t5": {"span": "logbook", "seq2seq": "summaries"},
        "gpt2": {
            "sft": "chats",
            "dpo": "preferences",
            "grpo": "chats",
            "kto": "preferences",
            "reward": "preferences",
        },
    }
    there, here, runs = save_dir, new_save_dir(), []
    for model, files in jobs.items():
        datasets = [
            {"recipe": recipe, "name": recipe, "data": sample / f"{name}.*"}
            for recipe, name in files.items()
        ]
        datasets += [{"recipe": "classify", "multi_label": True, "data": sample / "topics.csv"}] * (
            model == "bert"
        )
        options = {"datasets": datasets, "models": model, "format": "pt,parquet", "seq_len": 96}
        options |= template if model == "gpt2" else {}
        runs.append((prepkit.submit(save_dir=there, max_jobs=1, cpus=1, **options), options))
    for run, options in runs:
        for name, output in prepkit.prepare(save_dir=here, **options).items():
            assert output_bytes(output) == output_bytes(run.wait()[name])


@pytest.mark.slow
def test_giant_files_spread_over_more_work_than_an_array_holds(save_dir, new_save_dir, tmp_path):
    files = [write(tmp_path, name, prose(4000)) for name in ("a.jsonl", "b.jsonl.gz", "c.json")]
    options = {"data": files, "recipe": "lm", "name": "d", "slice_mb": 0.02, "format": "arrow,pt"}
    run = prepkit.submit(save_dir=save_dir, max_jobs=99, cpus=1, throttle=4, **options)
    assert [(job["step"], job["elements"]) for job in run.status()["jobs"]][:2] == [
        ("cut", 2),
        ("tokenize", 20),
    ]
    output = run.wait()["bert/d"]
    assert len(manifest(output)["splits"]["train"]["parts"]) > 60
    assert all(
        " Built " in log.read_text()
        for log in Path(run.status()["logs"]).glob(f"{run.job_ids[1]}_*.out")
    )
    assert output_bytes(output) == output_bytes(
        prepkit.prepare(save_dir=new_save_dir(), workers=1, **options)["bert/d"]
    )
    assert "GPU not checked: Slurm gives no GPU in the default partition" in run.status()["check"]


def requests_of(result, option):
    """What each job of a dry run asks for."""
    scripts = result.stdout.split("#!/bin/bash")[1:]
    return [next(iter(re.findall(f"#SBATCH --{option}=(.+)", script)), None) for script in scripts]


@pytest.mark.parametrize(
    ("flags", "gpus", "partitions", "told"),
    [
        ("--partition gpu", [None, None, "gpu:1"], ["gpu"] * 3, ""),
        ("--partition gpu --gpus 2", [None, None, "gpu:1"], ["gpu"] * 3, "none holds one"),
        ("--partition gpu --gres gpu:1", [None, None, "gpu:1"], ["gpu"] * 3, "none holds one"),
        ("--partition short --check-partition gpu", [None, None, "gpu:1"], ["short"] * 2, ""),
        ("--partition gpuonly", [None, None, "gpu:1"], [None, None], "the default partition"),
        ("--partition gpuonly --gpus 1", ["gpu:1"] * 3, ["gpuonly"] * 3, "so it gets one"),
        ("", [None, None, None], [None] * 3, "will run on the CPU"),
    ],
)
def test_no_job_holds_a_gpu_that_it_cannot_use(cli, save_dir, flags, gpus, partitions, told):
    result = cli("submit", *SMALL, *flags.split(), "--dry-run", "--save-dir", save_dir)
    assert requests_of(result, "gres") == gpus
    assert requests_of(result, "partition")[: len(partitions)] == partitions
    assert told in result.stderr
    assert ("GPU" in result.stderr) == bool(told)
    assert not (save_dir / ".prepkit/runs").exists()


def test_a_users_function_gets_the_gpus_that_are_asked_for(cli, save_dir, tmp_path):
    (tmp_path / "f.py").write_text("def f(record):\n    return record\n")
    job = ("--data", write_jsonl(tmp_path / "d.jsonl", prose(3)), "--recipe", "lm")
    job += ("--map", f"{tmp_path}/f.py:f", "--partition", "cpu", "--dry-run", "--gpus", 2)
    result = cli("submit", *job, "--check-partition", "gpu", "--save-dir", save_dir)
    assert requests_of(result, "gres") == ["gpu:2", None, None, "gpu:1"]
    assert requests_of(result, "partition") == ["gpu", "cpu", "cpu", "gpu"]
    refused = cli("submit", *job, "--save-dir", save_dir)
    assert (refused.returncode, "with --check-partition" in refused.stderr) == (2, True)


def test_the_arrays_memory_and_time_do_not_hold_up_the_seal_and_the_check(cli, save_dir):
    large = ("--mem", "14G", "--time", 600, "--dry-run", "--save-dir", save_dir)
    result = cli("submit", *SMALL, *large)
    assert requests_of(result, "mem") == ["14G", "4G", "4G"]
    assert requests_of(result, "time") == ["600", "15", "15"]
    cli("run", *SMALL, "--save-dir", save_dir)
    (save_dir / "bert/glue_sst2/manifest.json").unlink()
    assert requests_of(cli("submit", *SMALL, *large), "mem") == ["14G", "14G"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--partition", "gpus"], "Did you mean 'gpu'?"),
        (["--check-partition", "gpus"], "Did you mean 'gpu'?"),
        (["--partition", "short", "--time", "1:00:00"], "time limit"),
        (["--mem", "9T"], "Slurm refuses the tokenize job"),
        (["--mem", "lots"], "not a size"),
        (["--time", "soon"], "not a time limit"),
        (["--qos", "a\ntouch x"], "line break"),
        (["--sbatch", "comment=a\ntouch x"], "on one line"),
        (["--sbatch=--part=gpu"], "Use --partition"),
        (["--sbatch", "no-such-option=1"], "no-such-option"),
    ],
)
def test_what_slurm_would_refuse_queues_nothing(cli, save_dir, flags, message):
    result = cli("submit", *SMALL, *flags, "--save-dir", save_dir)
    assert (result.returncode, message in result.stderr) == (2, True), result
    assert not (save_dir / ".prepkit/runs").exists()


@pytest.mark.parametrize("name", ["50%j", "a\\b", "a\nb"])
def test_a_save_folder_that_slurm_cannot_log_to_is_refused(cli, tmp_path, name):
    assert "Slurm cannot write logs" in cli("submit", *SMALL, "--save-dir", tmp_path / name).stderr


def test_odd_text_stays_text_and_options_reach_the_jobs(new_save_dir, tmp_path):
    odd = 'it\'s "$(touch pwned)" `touch pwned` #1 ü'
    save_dir, data = new_save_dir(odd), write_jsonl(tmp_path / f"{odd} 5%\n.jsonl", prose(5))
    (tmp_path / "json.py").write_text("raise SystemExit('the working folder shadows a module')")
    flags = [
        "--data",
        data,
        "--recipe",
        "lm",
        "--name",
        odd,
        "--partition",
        "gpu",
        "--save-dir",
        save_dir,
    ]
    flags += [
        "--sbatch",
        f"comment={odd}",
        "--sbatch=--export=NONE",
        "--setup",
        f"export MINE={tmp_path}/mine",
        "--local-dir",
        "$MINE",
    ]
    words = [sys.executable, "-P", "-m", "prepkit", "submit", *flags, "--test"]
    result = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result
    assert "input_ids int64[1, 128]" in result.stdout
    assert f"Comment={odd}" in slurm("scontrol", "show", "job", job_ids(result)["seal"])
    assert manifest(save_dir / "bert" / odd)["splits"]["train"]["rows"] == 5
    assert (tmp_path / "mine").is_dir()
    assert not list(tmp_path.rglob("pwned"))


def test_submission_from_inside_an_array_element(cli, save_dir, tmp_path):
    inner = shlex.join(
        [
            *PREPKIT,
            "submit",
            *SMALL,
            "--partition",
            "cpu",
            "--max-jobs",
            "1",
            "--save-dir",
            str(save_dir),
        ]
    )
    outer = (
        "--wait",
        "--array=3",
        "--partition=gpu",
        "--gpus=1",
        "--mem-per-cpu=500",
        f"--output={tmp_path}/log",
    )
    slurm("sbatch", *outer, "--wrap", f"SBATCH_PARTITION=short srun {inner}")
    assert cli("status", "--watch", "--save-dir", save_dir).returncode == 0
    assert "Partition=cpu" in slurm(
        "scontrol", "show", "job", status_of(cli, save_dir)["jobs"][0]["id"]
    )


def test_a_bad_record_fails_one_output_and_the_remedy_mends_it(cli, save_dir, tmp_path):
    data = write_jsonl(tmp_path / "d.jsonl", prose(200))
    data.write_bytes(data.read_bytes() + b"{oops\n")
    flags = (
        "--tasks",
        "sst2",
        "--data-root",
        write_glue(tmp_path),
        "--data",
        data,
        "--recipe",
        "lm",
        "--format",
        "arrow",
    )
    queued = cli("submit", *flags, "--max-jobs", 4, "--save-dir", save_dir)
    assert f"Next: prepkit status run-1 --save-dir {save_dir} --watch" in queued.stdout
    watched = cli("status", "--watch", "--save-dir", save_dir)
    assert (watched.returncode, "\x1b" in watched.stdout) == (2, False)
    status = status_of(cli, save_dir)
    assert [output["state"] for output in status["outputs"]] == ["done", "failed"]
    (failure,) = status["failures"]
    assert (failure["cause"], "d.jsonl, line 201" in failure["message"]) == ("bad record", True)
    assert cli("logs", "--save-dir", save_dir).stdout.startswith(f"==> {failure['log']} (failed")
    assert cli(*shlex.split(failure["remedy"])[1:], "--wait").returncode == 0
    assert re.findall(r"run-\d +\S+ \S+ +(\w+)", cli("runs", "--save-dir", save_dir).stdout) == [
        "failed",
        "done",
    ]


def test_cancel_ends_this_runs_jobs_and_no_others(cli, new_save_dir):
    ours, theirs = new_save_dir(), new_save_dir()
    for save_dir in (ours, theirs):
        cli("submit", *SMALL, "--sbatch", "hold", "--save-dir", save_dir)
    assert "Nothing to queue: run-1" in cli("submit", *SMALL, "--save-dir", ours).stdout
    assert "Cancelled run-1" in cli("cancel", "--save-dir", ours).stdout
    assert (status_of(cli, ours)["state"], cli("status", "--save-dir", ours).returncode) == (
        "cancelled",
        1,
    )
    waiting = status_of(cli, theirs)
    assert (waiting["state"], waiting["jobs"][0]["reason"]) == ("pending", "JobHeldUser")
    queue = set(slurm("squeue", "-ho", "%F").split())
    assert queue >= {job["id"] for job in waiting["jobs"]}
    assert not queue & {job["id"] for job in status_of(cli, ours)["jobs"]}
    cli("cancel", "--save-dir", theirs)


def test_doctor(cli, save_dir, closed_port):
    result = command(
        "doctor", "--partition", "gpu", "--save-dir", save_dir, env={"HF_ENDPOINT": closed_port}
    )
    assert result.returncode == 0, result
    in_job = result.stdout.partition("In a job")[2]
    for finding in (
        "python",
        "scratch",
        "flock works between nodes",
        os.environ["TESTCLUSTER_DIR"],
        "hub",
        "CPU build",
    ):
        assert finding in in_job
    assert "up to 20 elements" in result.stdout


@pytest.mark.quick_one_in(3)
@pytest.mark.tools
@pytest.mark.parametrize(
    ("mode", "found"),
    [("hang", "hangs"), ("enolck", "fails with ENOLCK"), ("local", "locks nothing")],
)
def test_doctor_names_broken_locks_and_ram(new_save_dir, closed_port, broken_locks, mode, found):
    save_dir = new_save_dir()
    env = broken_locks(save_dir, mode) | {"HF_ENDPOINT": closed_port}
    shown = command(
        "doctor", "--local-dir", "/dev/shm", "--save-dir", save_dir, env=env, timeout=100
    ).stdout
    assert shown.count(f"flock {found}") == 2
    assert "is RAM" in shown


def test_doctor_sees_that_the_nodes_do_not_share_the_save_folder(closed_port):
    head_only = Path(os.environ["TESTCLUSTER_DIR"], "local", "out")
    result = command("doctor", "--save-dir", head_only, env={"HF_ENDPOINT": closed_port})
    assert (result.returncode, "could not write to the save folder" in result.stdout) == (1, True)
