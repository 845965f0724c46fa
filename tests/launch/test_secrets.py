"""Secrets stay with their owner, and only that owner decides what a job runs."""

import os
import stat
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from support import prose, write_jsonl
from support.corpora import document
from support.servers import Files, serve

SECRETS = st.from_regex(r"dummy[a-f0-9]{8}", fullmatch=True)
FEW = settings(
    max_examples=2,
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
PLACES = (
    *("--dataset", "--config", "--revision", "--name", "--data-root", "--map", "--map-file"),
    *("--against", "--tokenizer", "--models", "--chat-template", "--local-dir", "--save-dir"),
)


def assert_kept(secret, results, folder):
    for result in results:
        assert secret not in result.stdout + result.stderr
    for path in folder.rglob("*"):
        assert secret not in path.name
        if path.is_file() and path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH):
            assert secret.encode() not in path.read_bytes(), path


def signed(server, name, secret):
    return f"{server.url.replace('://', f'://keeper:{secret}@')}/{name}?signature={secret}"


@FEW
@given(secret=SECRETS)
def test_a_signed_url_is_used_and_never_shown(cli, new_save_dir, tmp_path, secret):
    save_dir, item = new_save_dir(), document(0, 40)
    write_jsonl(tmp_path / "crawl.jsonl", [item, *prose(5)])
    write_jsonl(tmp_path / "exam.jsonl", [{"question": item}])
    with serve(Files, root=tmp_path, token=secret) as server:
        job = ("--recipe", "lm", "--models", "gpt2", "--save-dir", save_dir, "--name", "crawl")
        job += ("--data", signed(server, "crawl.jsonl", secret))
        job += ("--decontaminate", signed(server, "exam.jsonl", secret))
        results = [cli("run", *job, "--dry-run"), cli("run", *job, "--workers", 1)]
        results += [cli(command, save_dir / "gpt2/crawl") for command in ("inspect", "dropped")]
        results += [cli("report", save_dir, "--to", save_dir / "report.html")]
        results += [cli("status", "--save-dir", save_dir), cli("logs", "--save-dir", save_dir)]
        assert [result.returncode for result in results] == [0] * 7, results
        assert "exam.jsonl" in results[3].stdout
        results += [cli("run", *job[:-1], signed(server, "missing.jsonl", secret))]
        assert results[-1].returncode
    assert_kept(secret, results, save_dir)


@pytest.mark.quick_one_in(3)
@pytest.mark.parametrize("command", ["run", "preview", "sbatch"])
@FEW
@given(secret=SECRETS)
def test_a_url_where_none_belongs_is_not_repeated(
    cli, save_dir, tmp_path, closed_port, monkeypatch, command, secret
):
    monkeypatch.chdir(tmp_path)
    url = f"{closed_port.replace('://', f'://keeper:{secret}@')}/a?signature={secret}"
    usual = {"--recipe": "sft", "--models": "gpt2", "--save-dir": save_dir}
    usual["--data"] = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Fog?", "completion": "No"}])
    results = [
        cli(command, *(word for pair in (usual | {flag: url}).items() for word in pair))
        for flag in PLACES
    ]
    results += [cli(command, url), cli("inspect", url), cli("report", "--to", f"{url}.html")]
    results += [cli("fetch", "--data-root", tmp_path, "--models", url)]
    results += [cli("export", save_dir, "--format", "pt", "--to", url)]
    assert all(result.returncode for result in results)
    assert_kept(secret, results, save_dir)
    assert_kept(secret, [], tmp_path)


@pytest.mark.slurm
def test_in_a_groups_folder_setup_lines_are_private_and_jobs_are_their_owners(
    cli, save_dir, tmp_path
):
    secret = "dummy0123abcd"
    save_dir.chmod(0o2775)
    job = ("--data", write_jsonl(tmp_path / "a.jsonl", prose(5)), "--recipe", "lm")
    job += ("--models", "gpt2", "--save-dir", save_dir, "--partition", "cpu")
    job += ("--setup", f"export HF_TOKEN={secret}", f"--sbatch=--export=ALL,API_KEY={secret}")
    umask = os.umask(0o002)
    try:
        results = [cli("submit", *job, "--dry-run"), cli("submit", *job, "--wait")]
    finally:
        os.umask(umask)
    assert [result.returncode for result in results] == [0, 0], results
    results += [cli("status", "--json", "--save-dir", save_dir), cli("sbatch", *job)]
    assert_kept(secret, results, save_dir)
    executed = [path for path in save_dir.rglob("*") if path.suffix in (".pkl", ".sh", ".sbatch")]
    executed += save_dir.glob(".prepkit/runs/*/plan*")
    assert len(executed) > 2 and not [path for path in executed if path.stat().st_mode & 0o022]


@pytest.mark.parametrize("change", ["mode", "owner"])
def test_a_job_refuses_a_pickle_that_another_user_could_have_written(tmp_path, change):
    import submitit

    from prepkit.launch.slurm.executor import Executor, runner

    if change == "owner" and os.getuid():
        pytest.skip("needs root")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(submitit.SlurmExecutor, "affinity", classmethod(lambda _: 2))
        Executor(tmp_path, lambda: "7").submit(os.mkdir, tmp_path / "ran")
    (pickle,) = tmp_path.glob("*.pkl")
    if change == "mode":
        pickle.chmod(0o664)
    else:
        os.chown(pickle, 4321, -1)
    environment = os.environ | {"SLURM_JOB_ID": "7"}
    result = subprocess.run(
        runner([sys.executable], tmp_path),
        shell=True,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert "is refused" in result.stderr and not (tmp_path / "ran").exists()
