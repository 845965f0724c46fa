"""The whole command: on Slurm, killed in every stage, and with its files lost."""

import os
import signal
import subprocess
import time

import pytest
from support import PREPKIT, READY, command, manifest, output_bytes, write_jsonl
from support.corpora import document, edited

STAGES = ("screen", "sign", "sort", "match", "compare", "decide", "weigh", "budget", "tokenize")


@pytest.fixture(scope="module")
def job(tmp_path_factory, new_save_dir):
    """Its flags, and the bytes of a clean run."""
    folder = tmp_path_factory.mktemp("crawl")
    texts = [edited(document(n % 150), n // 150, n) if n % 9 else "Too short" for n in range(400)]
    for shard in range(4):
        records = [{"text": text, "score": n % 7} for n, text in enumerate(texts[shard::4])]
        write_jsonl(folder / f"crawl/{shard}.jsonl", records)
    items = write_jsonl(folder / "items.jsonl", [{"question": document(n, 60)} for n in range(9)])
    flags = [
        "--data",
        folder / "crawl",
        "--recipe",
        "lm",
        "--models",
        "gpt2",
        "--where",
        "score >= 1",
    ]
    flags += [
        "--quality",
        "gopher",
        "--dedup",
        "near",
        "--decontaminate",
        items,
        "--token-budget",
        "20k",
    ]
    clean = new_save_dir()
    assert command("run", *flags, "--save-dir", clean).returncode == 0
    assert len(manifest(clean / "gpt2/crawl")["splits"]["train"]["dropped"]) >= 5
    return list(map(str, flags)), output_bytes(clean / "gpt2/crawl")


def test_killed_in_every_stage(job, save_dir):
    flags, clean = job
    for verb in (
        "Screened",
        "Signed",
        "Sorted",
        "Matched",
        "Compared",
        "Decided",
        "Weighed",
        "Built",
    ):
        before = set(save_dir.glob(".prepkit/runs/*/logs/*"))
        process = subprocess.Popen(
            [*PREPKIT, "run", *flags, "--workers", "1", "--save-dir", save_dir],
            start_new_session=True,
            stdout=subprocess.DEVNULL,
        )
        while process.poll() is None:
            logs = set(save_dir.glob(".prepkit/runs/*/logs/*")) - before
            if any(verb in log.read_text() for log in logs):
                os.killpg(process.pid, signal.SIGKILL)
            time.sleep(0.002)
    assert command("run", *flags, "--save-dir", save_dir).returncode == 0
    assert output_bytes(save_dir / "gpt2/crawl") == clean


def test_lost_and_cut_files_are_made_again(job, run, save_dir):
    flags, clean = job
    run(*flags)
    for turn in range(2):
        for path in sorted(save_dir.glob(".prepkit/curation/*/*"))[turn::2]:
            path.write_bytes(path.read_bytes()[:-3]) if turn else path.unlink()
        sorted(save_dir.glob("gpt2/crawl/train/*/dropped.arrow"))[-turn].unlink()
        assert "1 of 4 parts to build" in run(*flags).stdout
        assert output_bytes(save_dir / "gpt2/crawl") == clean
    assert not list(save_dir.glob(".prepkit/matches/*"))


@pytest.mark.slurm
def test_on_slurm_every_stage_is_a_job(job, cli, save_dir):
    flags, clean = job
    result = cli("submit", *flags, "--save-dir", save_dir, "--max-jobs", 2, "--cpus", 1, "--wait")
    assert result.returncode == 0, result
    assert all(f"({stage}" in result.stdout for stage in STAGES)
    assert output_bytes(save_dir / "gpt2/crawl") == clean


@pytest.mark.slurm
def test_under_plain_sbatch(job, cli, save_dir, sbatch):
    flags, clean = job
    folder = cli("plan", *flags, "--save-dir", save_dir).stdout.strip()
    assert (
        sbatch("--array=0-1", "--cpus-per-task=1", "--mem=2G", READY / "cpu-array.sbatch", folder)
        == 0
    )
    assert output_bytes(save_dir / "gpt2/crawl") == clean
