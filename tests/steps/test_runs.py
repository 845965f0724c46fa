"""The whole command: on Slurm, killed in every stage, and with its files lost."""

import json
import signal

import pytest
from support import READY, command, manifest, output_bytes, write_jsonl
from support.cluster import job_ids
from support.corpora import document, edited
from support.faults import killed_in

from prepkit.launch.run import Run
from prepkit.store.paths import SaveDir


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
    stages = [stage.name for stage in Run.all(SaveDir(clean))[-1].stages if stage.items]
    return list(map(str, flags)), output_bytes(clean / "gpt2/crawl"), stages


def test_killed_in_every_stage(job, cli, save_dir, tmp_path):
    flags, clean, stages = job
    assert len(stages) >= 10
    for stage in stages[: stages.index("seal") + 1]:
        env = killed_in(stage, 3 if stage in ("measure", "tokenize") else 1, tmp_path)
        killed = command("run", *flags, "--workers", 1, "--save-dir", save_dir, env=env)
        assert killed.returncode == -signal.SIGKILL, (stage, killed)
        status = json.loads(cli("status", "--json", "--save-dir", save_dir).stdout)
        assert next(s["name"] for s in status["stages"] if s["done"] < s["items"]) == stage
    assert command("run", *flags, "--workers", 2, "--save-dir", save_dir).returncode == 0
    assert output_bytes(save_dir / "gpt2/crawl") == clean


@pytest.mark.slow
def test_lost_and_cut_files_are_made_again(job, run, save_dir):
    flags, clean, _ = job
    run(*flags)
    for turn in range(2):
        for path in sorted(save_dir.glob(".prepkit/curation/slices/*/*"))[turn::2]:
            path.write_bytes(path.read_bytes()[:-3]) if turn else path.unlink()
        sorted(save_dir.glob("gpt2/crawl/train/*/dropped.arrow"))[-turn].unlink()
        assert "1 of 4 parts to build" in run(*flags).stdout
        assert output_bytes(save_dir / "gpt2/crawl") == clean
    assert not list(save_dir.glob(".prepkit/shuffles/*"))


@pytest.mark.slurm
def test_on_slurm_neighbouring_stages_share_a_job(job, cli, new_shared_save_dir):
    flags, clean, _ = job
    save_dir = new_shared_save_dir()
    result = cli("submit", *flags, "--save-dir", save_dir, "--max-jobs", 2, "--cpus", 1, "--wait")
    assert result.returncode == 0, result
    jobs = list(job_ids(result))
    assert len(jobs) <= 8 and jobs[:2] == ["curate", "curate-2"]
    assert output_bytes(save_dir / "gpt2/crawl") == clean


@pytest.mark.slow
@pytest.mark.slurm
def test_under_plain_sbatch(job, cli, new_shared_save_dir, sbatch):
    flags, clean, _ = job
    save_dir = new_shared_save_dir()
    folder = cli("plan", *flags, "--save-dir", save_dir).stdout.strip()
    assert (
        sbatch("--array=0-1", "--cpus-per-task=1", "--mem=2G", READY / "cpu-array.sbatch", folder)
        == 0
    )
    assert output_bytes(save_dir / "gpt2/crawl") == clean
