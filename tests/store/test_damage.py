"""Any one file under the save folder can be lost or cut short, and the same command mends it."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from itertools import cycle

import pytest
from support import EVERYTHING, ROOT, gpt2_documents, output_bytes, prose, stored, write_jsonl
from support.marks import slow
from support.purge import HARMS, content, kind_of, varied_job

import prepkit
from prepkit.errors import InputError
from prepkit.job.options import Job
from prepkit.launch.start import plan_job
from prepkit.launch.status.monitor import Monitor
from prepkit.launch.worker import Worker


def test_the_same_command_mends_every_kind_of_file(cli, tmp_path):
    root = tmp_path / "save"
    command = ("run", varied_job(tmp_path), "--workers", 1, "--save-dir", root)
    assert cli(*command, "--test").returncode == 0
    clean, kinds = content(root), {kind_of(p, root) for p in root.rglob("*") if p.is_file()}
    for expected in ("origins.npy", "words-#.npy", "backend.json", "scans/#.json", "check.json"):
        assert any(kind.endswith(expected) for kind in kinds)
    shutil.copytree(root, tmp_path / "as it was")
    turns = cycle(HARMS)
    for kind in sorted(kinds if EVERYTHING else {k for k in kinds if "bert/classes" not in k}):
        for harm in HARMS if EVERYTHING else [next(turns)]:
            shutil.rmtree(root)
            shutil.copytree(tmp_path / "as it was", root)
            HARMS[harm](next(p for p in root.rglob("*") if kind_of(p, root) == kind))
            for words in (("runs",), ("logs",), ("clean", "--dry-run")):
                assert (result := cli(*words, "--save-dir", root)).returncode == 0, (kind, result)
            assert (result := cli(*command)).returncode == 0, (kind, harm, result)
            assert content(root) == clean, (kind, harm)
            assert cli("status", "--save-dir", root).returncode == 0, (kind, harm)


@pytest.mark.parametrize("harm", ["lost", slow("cut short")])
def test_without_its_manifest_an_output_is_neither_replaced_nor_cleaned(
    lm, cli, save_dir, corpus_output, tmp_path, harm
):
    ours, other = (write_jsonl(tmp_path / f"{n}.jsonl", prose(n)) for n in (5, 6))
    lm(ours)
    HARMS[harm](corpus_output / "manifest.json")
    assert "has lost its manifest.json" in lm(other, expect=2).stderr
    cli("clean", "--older-than", 0, "--save-dir", save_dir)
    assert "0 of 1 part to build" in lm(ours).stdout
    HARMS[harm](corpus_output / "manifest.json")
    lm(other, "--overwrite")
    assert stored(corpus_output)["input_ids"] == gpt2_documents(prose(6))


def test_someone_elses_manifest_is_kept(lm, corpus_output, tmp_path):
    write_jsonl(corpus_output / "manifest.json", ["mine"])
    refused = lm(write_jsonl(tmp_path / "d.jsonl", prose(5)), expect=2)
    assert "files that prepkit did not write" in refused.stderr


@pytest.mark.parametrize("name", ["plan.json", "launch.json"])
@pytest.mark.parametrize("harm", [slow("lost"), "emptied"])
def test_a_damaged_run_is_marked_and_cleaned(lm, cli, save_dir, tmp_path, name, harm):
    for count in (5, 6):
        lm(write_jsonl(tmp_path / "d.jsonl", prose(count)))
    HARMS[harm](save_dir / ".prepkit/runs/run-1" / name)
    listed = cli("runs", "--save-dir", save_dir).stdout
    assert re.findall(r" (damaged|done) ", listed) == ["damaged", "done"]
    assert f"{name} is lost or cut short" in cli("status", "run-1", "--save-dir", save_dir).stderr
    assert "damaged runs" in cli("clean", "--save-dir", save_dir).stdout
    assert [path.name for path in (save_dir / ".prepkit/runs").iterdir()] == ["run-2"]


@pytest.fixture
def waiting(tmp_path):
    """Plans a run, as if it then waited in the queue. Its tokenizer is its own, to be harmed."""
    text = varied_job(tmp_path).with_name("text")
    options = {"data": [str(text)], "recipe": "lm", "slice_mb": 0.004}
    return lambda **more: plan_job(Job(save_dir=str(tmp_path / "s"), **options, **more)).hand_over()


def do(run, *names):
    for stage in run.stages:
        if stage.name in names:
            assert stage.items
            for item in stage.items:  # in this process, which may not fork
                Worker(run)._try(stage, stage.items.index(item))
            if stage.is_final:
                Worker(run).do(stage)


def test_files_that_are_harmed_while_a_run_waits(waiting, cli, monkeypatch):
    monkeypatch.setattr("prepkit.stages.encoders.hide_torch", lambda: None)
    run = waiting()
    do(run, "cut")
    HARMS["cut short"](next(run.save_dir.cuts.iterdir()))
    do(run, "tokenize")
    shutil.rmtree(next(run.save_dir.root.glob("bert/text/train/*")))
    other = waiting(name="other")
    HARMS["cut short"](next(run.save_dir.tokenizers.glob("*/backend.json")))
    monkeypatch.setattr("prepkit.stages.encoders._loaded", {})  # as in a new process
    do(other, "tokenize")
    assert "it stages the tokenizer again" in other.failure("bert/other").message
    for harmed in (run, other):
        assert cli("retry", harmed.folder, "--workers", 1, "--dry-run").returncode == 0
    do(again := waiting(), "tokenize", "seal")
    assert Monitor(again).status().state == "done"
    assert len(stored(run.save_dir.root / "bert/text")["input_ids"]) == 80


def test_a_seal_leaves_the_cut_file_that_another_run_needs(waiting, monkeypatch):
    monkeypatch.setattr("prepkit.stages.encoders.hide_torch", lambda: None)
    first, second = waiting(), waiting(name="other")
    do(first, "cut", "tokenize", "seal")
    assert len(list(first.save_dir.cuts.iterdir())) == 1
    do(second, "tokenize", "seal")
    assert list(first.save_dir.cuts.iterdir()) == []
    built = [stored(first.save_dir.root / "bert" / name) for name in ("text", "other")]
    assert built[0] == built[1]


def test_an_edit_is_not_forgotten_with_the_list_of_edits(lm, save_dir, corpus_output, tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", ["fog"])
    lm(path)
    before = path.stat()
    os.utime(write_jsonl(path, ["fig"]), ns=(before.st_atime_ns, before.st_mtime_ns))
    lm(path, "--verify-inputs")
    HARMS["cut short"](save_dir / ".prepkit/edits.json")
    lm(path)
    assert stored(corpus_output)["input_ids"] == gpt2_documents(["fig"])


@pytest.mark.parametrize("kept", [slow(0), slow(0.02), 0.5])
def test_a_zeroed_part_is_named_and_its_remedy_works(lm, corpus_output, tmp_path, kept):
    path = write_jsonl(tmp_path / "d.jsonl", [f"{n}" for n in range(3000)])
    lm(path)
    clean, (part,) = output_bytes(corpus_output), corpus_output.glob("train/*/data.arrow")
    size = part.stat().st_size
    part.write_bytes(part.read_bytes()[: int(size * kept)].ljust(size, b"\0"))
    with pytest.raises(InputError, match=f"{part} is damaged. Run the command that made it again"):
        prepkit.load(corpus_output)[0]
    lm(path)
    assert output_bytes(corpus_output) == clean


@pytest.fixture
def small_disk(save_dir, tmp_path):
    """A save folder with few inodes, and the function that takes all but some of them."""
    disk = tmp_path / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "nr_inodes=90", "small", disk], check=True)
    shutil.copytree(save_dir, disk / "save", symlinks=True)

    def fill(spare):
        for path in disk.glob("filler-*"):
            path.unlink()
        for number in range(os.statvfs(disk).f_ffree - spare):
            (disk / f"filler-{number}").touch()

    yield disk / "save", fill
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.slow
@pytest.mark.slurm  # as the test cluster does, it needs root, here to mount a disk
def test_with_no_inode_left_the_disk_is_blamed_and_clean_frees_some(small_disk, cli, tmp_path):
    (root, fill), data = small_disk, tmp_path / "d.jsonl"
    command = ("run", "--data", data, "--recipe", "lm", "--workers", 1, "--save-dir", root)
    write_jsonl(data, prose(3))
    assert cli(*command).returncode == 0
    causes = set()
    for spare in range(0, 24, 1 if EVERYTHING else 3):
        write_jsonl(data, prose(4 + spare))
        fill(spare)
        result = cli(*command)
        assert not result.returncode or "No space left" in result.stderr, result
        fill(40)
        failures = json.loads(cli("status", "--json", "--save-dir", root).stdout)["failures"]
        causes |= {failure["cause"] for failure in failures}
        assert (
            cli(*(shlex.split(failures[0]["remedy"])[1:] if failures else command)).returncode == 0
        )
        fill(0)
        assert cli("clean", "--older-than", 0, "--versions", "--save-dir", root).returncode == 0
        assert os.statvfs(root).f_ffree
    assert causes == {"disk full"}


def random_faults(*arguments):
    script = [sys.executable, "-m", "support.random_faults", *map(str, arguments)]
    result = subprocess.run(script, cwd=ROOT / "tests", capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-3000:]
    print(result.stdout)
    return {fault for fault, count in json.loads(result.stdout).items() if count}


@pytest.mark.parametrize("faults", [15, slow(1000)])
def test_random_faults_never_change_the_bytes(tmp_path, faults):
    assert {"kill", "time limit", "lost"} <= random_faults(tmp_path, faults)


@pytest.mark.slow
@pytest.mark.sharedfs
@pytest.mark.parametrize(
    ("kind", "faults"), [("stale", {"frozen client", "server crash"}), ("sshfs", {"frozen client"})]
)
def test_random_faults_on_a_network_file_system_never_change_the_bytes(
    tmp_path, monkeypatch, kind, faults
):
    """The file system is the test's own, as other tests could not stand its faults."""
    tool, top = ROOT / "tests/tools/sharedfs", tmp_path / "fs"
    try:
        monkeypatch.setenv("SHAREDFS_CACHE", "2")
        subprocess.run([tool, "up", kind, top], check=True)
        assert {"kill", *faults} <= random_faults(tmp_path, 40, top, *faults)
    finally:
        subprocess.run([tool, "down", top], check=True)
