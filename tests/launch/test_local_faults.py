"""Kills, broken locks and competing writers, on the local pool."""

import os
import pathlib
import re
import signal
import stat
import subprocess
import sys

import pytest
import torch
from support import (
    PREPKIT,
    ROOT,
    command,
    gpt2_documents,
    output_bytes,
    prose,
    stored,
    wait_until,
    write_jsonl,
)
from support.marks import slow

import prepkit
from prepkit.job.options import Job
from prepkit.launch.start import plan_job
from prepkit.stages.seal import seal_output
from prepkit.store.commit import commit_folder


def start(gated, *flags, **options):
    quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(
        [*PREPKIT, "run", *gated.flags, "--workers", "1", *flags],
        start_new_session=True,
        # A shell's background job ignores Ctrl-C, and so would its children.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **quiet,
        **options,
    )


@pytest.mark.quick_one_in(3)
@pytest.mark.parametrize("fault", ["kill -9", "ctrl-c", "cancel", "kill worker", "kill element"])
def test_after_three_of_five_parts_only_two_are_done_again(gated, cli, tmp_path, fault):
    (tmp_path / "local").mkdir()
    process = start(gated, env=os.environ | {"TMPDIR": str(tmp_path / "local")})
    gated.wait_held()
    assert gated.status()["outputs"][0]["parts_done"] == 3
    if fault == "cancel":
        assert cli("cancel", "--save-dir", gated.save_dir).returncode == 0
    elif fault in ("kill -9", "ctrl-c"):
        os.killpg(process.pid, signal.SIGKILL if fault == "kill -9" else signal.SIGINT)
    else:
        gated.do(fault)
    printed = process.communicate(timeout=60)[0]
    assert process.returncode
    assert "Traceback" not in printed
    status = gated.status()
    assert status["state"] == ("cancelled" if fault in ("ctrl-c", "cancel") else "failed")
    if fault == "kill worker":
        assert status["failures"][0]["cause"] == "out of memory"
    if fault not in ("kill -9", "kill element"):
        assert list((tmp_path / "local").iterdir()) == []

    gated.do("open")
    assert "2 of 5 parts to build" in cli("retry", "--save-dir", gated.save_dir).stdout
    assert gated.parts_built() == 5
    gated.assert_clean_bytes()


def test_a_second_run_waits_for_the_first_and_repeats_nothing(gated):
    first = start(gated)
    gated.wait_held()
    second = start(gated)
    assert any("resumed" in second.stdout.readline() for _ in range(2))
    assert any("Waiting for run-1" in second.stdout.readline() for _ in range(3))
    gated.do("open")
    assert [process.communicate()[1] or process.returncode for process in (first, second)] == [0, 0]
    assert gated.parts_built() == 5
    gated.assert_clean_bytes()


@pytest.mark.quick_one_in(2)
@pytest.mark.tools
@pytest.mark.parametrize("mode", ["hang", slow("enosys"), "enolck", slow("local")])
def test_broken_locks_give_the_same_bytes(gated, broken_locks, mode):
    gated.do("open")
    result = command("run", *gated.flags, env=broken_locks(gated.save_dir, mode), timeout=100)
    assert result.returncode == 0, result.stderr
    gated.assert_clean_bytes()


@pytest.mark.slow
def test_two_workers_with_the_same_parts_leave_one_whole_copy(gated):
    gated.do("open")
    job = Job(data=[str(gated.corpus)], recipe="lm", slice_mb=0.001, save_dir=str(gated.save_dir))
    planned = plan_job(job)
    worker = [sys.executable, "-m", "prepkit.launch.worker", planned.hand_over().folder, "2"]
    worker.append("tokenize")
    rivals = [
        subprocess.Popen(worker, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) for _ in range(2)
    ]
    assert [rival.wait() for rival in rivals] == [0, 0]
    for rival in rivals:
        rival.stdin.close()
    assert seal_output(planned.plan, planned.plan.outputs[0]).splits["train"].rows == 251
    assert command("check", gated.output).returncode == 0
    assert not list(gated.output.rglob(".tmp-*"))


def test_a_rename_that_reports_failure_after_success_is_a_commit(tmp_path, monkeypatch):
    def lying_rename(source, target):
        os.rename(source, target)  # noqa: PTH104
        raise FileNotFoundError

    write_jsonl(tmp_path / "built/file", ["a"])
    monkeypatch.setattr(pathlib.Path, "rename", lying_rename)
    commit_folder(tmp_path / "built", tmp_path / "part", (tmp_path / "part/file").exists)
    with pytest.raises(FileNotFoundError):
        commit_folder(tmp_path / "built", tmp_path / "other", lambda: False)


@pytest.mark.parametrize("kills", [8, slow(210)])
def test_a_reader_never_sees_an_incomplete_output(tmp_path, save_dir, kills):
    script = [sys.executable, "-m", "support.random_kills", tmp_path, save_dir, str(kills)]
    result = subprocess.run(script, cwd=ROOT / "tests", capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-3000:]
    assert "'old'" in result.stdout
    print(result.stdout)


@pytest.mark.slow
def test_the_lock_of_a_killed_sealer_is_taken_over(gated):
    code = """
import os, sys
from prepkit.store.commit import lock
from prepkit.store.paths import SaveDir
with lock(SaveDir.at(sys.argv[1]).locks, sys.argv[2]):
    os.kill(os.getpid(), 9)
"""
    assert subprocess.call([sys.executable, "-c", code, gated.save_dir, gated.output]) == -9
    gated.do("open")
    assert command("run", *gated.flags, timeout=90).returncode == 0


def test_a_rebuild_does_not_disturb_a_reader(lm, cli, save_dir, corpus_output, tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", prose(200))
    lm(path, "--slice-mb", 0.004, "--format", "arrow,pt")
    rows, saved = prepkit.load(corpus_output), torch.load(corpus_output / "train.pt", mmap=True)
    for old in corpus_output.rglob("*"):  # built long ago, and in use until now
        os.utime(old, (0, 0))
    lm(write_jsonl(path, ["new"]), "--format", "arrow,pt")
    assert cli("clean", "--save-dir", save_dir).returncode == 0
    (batch,) = prepkit.loader(rows, len(rows), shuffle=False)
    torch.testing.assert_close(batch, saved)
    assert stored(corpus_output)["input_ids"] == gpt2_documents(["new"])


def test_files_honour_the_umask_and_setgid_and_are_few(gated):
    gated.do("open")
    gated.save_dir.chmod(0o2775)
    assert start(gated, "--format", "pt", umask=0o002).wait() == 0
    made = [*gated.save_dir.glob("bert/**/*"), *gated.save_dir.glob(".prepkit/runs/**/*")]
    for path in made:
        file_mode = 0o644 if path.name in ("plan.json", "launch.json", "asked.json") else 0o664
        assert path.stat().st_mode & 0o777 == (0o775 if path.is_dir() else file_mode), path
    assert all(
        path.stat().st_mode & stat.S_ISGID for path in gated.output.rglob("*") if path.is_dir()
    )
    assert len(made) < 5 * 4 + 22


@pytest.mark.quick_one_in(2)
@pytest.mark.slurm  # as the test cluster does, it needs root, here to mount a small disk
@pytest.mark.parametrize("formats", ["arrow", "arrow,pt"])
def test_a_full_disk_is_a_clear_failure_that_keeps_the_previous_version(
    lm, cli, save_dir, corpus_output, tmp_path, formats
):
    disk = save_dir / "gpt2"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=300k", "small", disk], check=True)
    try:
        flags = (tmp_path / "d.jsonl", "--format", formats)
        lm(write_jsonl(flags[0], prose(5)), *flags[1:])
        before = output_bytes(corpus_output)
        write_jsonl(flags[0], prose(9000 if formats == "arrow" else 900))
        printed = lm(*flags, expect=1).stderr
        assert "Failed (disk full)" in printed
        assert "No space left on device" in printed
        assert output_bytes(corpus_output) == before
        assert not list(disk.rglob(".tmp-*"))
        subprocess.run(["mount", "-o", "remount,size=9m", disk], check=True)
        assert cli("retry", "--save-dir", save_dir).returncode == 0
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_clean_removes_only_what_is_prepkits_and_unused(gated, cli):
    def clean(*flags):
        return cli("clean", "--save-dir", gated.save_dir, "--versions", *flags).stdout

    gated.do("open")
    cli("run", *gated.flags)
    write_jsonl(gated.corpus / "0.jsonl", ["changed"])
    cli("run", *gated.flags)
    sealed = output_bytes(gated.output)
    mine = [write_jsonl(gated.output / name, ["mine"]) for name in ("notes", f"train/{'a' * 64}/x")]
    dead = write_jsonl(gated.output / f"train/.tmp-{'0' * 16}/data.arrow", ["dead"])

    assert "\nkept" in clean("--dry-run")
    report = clean("--dry-run", "--older-than", 0)
    assert [line.split()[-1] for line in report.splitlines() if "earlier version" in line] == ["5"]
    assert "\nkept" not in report
    assert dead.exists()

    (gated.gate / "open").unlink()  # a live run, with one new part built and not yet sealed
    for number in (2, 3):
        (gated.corpus / f"{number}.jsonl").touch()
    live = start(gated)
    gated.wait_held()
    assert not re.search("unused parts|earlier version", clean("--older-than", 0))
    assert output_bytes(gated.output) == sealed
    gated.do("open")
    assert live.communicate()[1] or live.returncode == 0

    wait_until(lambda: "Removed 0 bytes" in clean("--older-than", 0))
    assert len(list(gated.output.glob("train/*/data.arrow"))) == 5
    assert all(path.exists() for path in mine)
    assert not dead.exists()
    assert [path.name for path in (gated.save_dir / ".prepkit/runs").iterdir()] == ["run-3"]
    gated.assert_clean_bytes()
